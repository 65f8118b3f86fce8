// SPDX-License-Identifier: GPL-2.0-only
/*
 * The step "programs": runs each program of /kxlab/programs in a process of its own, on a tmpfs of
 * its own, and sends the records to the QEMU plugin. The plan's settings:
 *	KXLAB_MARK_CALLS	1 to give each call a coverage mark
 *	KXLAB_DISTURBANCE	above 0, shifts the clock, the PIDs and the inode numbers
 *	KXLAB_SANITIZERS	1 to fail allocations; the records are then left out
 *	KXLAB_LEAK_SCAN		1 to scan for leaks at the end
 */
#include <fcntl.h>
#include <net/if.h>
#include <signal.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <time.h>

#include "programs.h"

/* Below the area that programs map and unmap, so that no range of theirs includes them. */
#define STATE_ADDRESS 0x21000000
#define WORDS_ADDRESS 0x22000000

#define POLL_NANOSECONDS 40000000
#define MAX_IDLE_POLLS 25
#define MAX_UNMOUNT_ATTEMPTS 8
#define MAX_FAULT_RUNS 240 /* in one boot; a fork alone has over 100 allocations */
#define POISONED_MEMORY_SIZE (24 << 20)
#define PROGRAMS_PER_HEARTBEAT 25

/* Precedes the records of a program. */
struct outcome_header {
	uint32_t id;
	uint32_t record_size;
	int32_t status; /* of the main task; -1 if no signal could end its call */
	int32_t unmount_error;
};

static int programs_fd, log_fd;

void attribute_reports(const char *name)
{
	char record[64];

	TRY(write(log_fd, record, snprintf(record, sizeof(record), "<5>kxlab-program: %s\n", name)));
}

/* Returns whether the kernel has logged an error or a warning since the last call. */
static bool drain_kernel_log(void)
{
	static char record[8192];
	bool has_report = false;

	while (read(log_fd, record, sizeof(record)) > 0 || errno == EPIPE) {
		has_report |= strtol(record, NULL, 10) <= 4;
		errno = 0;
	}
	return has_report;
}

/* Returns false on timeout. */
static bool wait_for_child_signal(void)
{
	const struct timespec timeout = { 0, POLL_NANOSECONDS };
	sigset_t signals;

	sigemptyset(&signals);
	sigaddset(&signals, SIGCHLD);
	return sigtimedwait(&signals, NULL, &timeout) > 0;
}

/* This process has no real-time priority, so it runs only while every task is blocked. */
static int supervise_program(pid_t pid, const struct program_state *state)
{
	int status, idle_polls = 0;

	while (waitpid(pid, &status, WNOHANG) != pid) {
		uint32_t step_count = state->step_count;

		if (wait_for_child_signal())
			continue;
		idle_polls = state->step_count == step_count ? idle_polls + 1 : 0;
		if (idle_polls > MAX_IDLE_POLLS)
			return -1;
		if (idle_polls)
			interrupt_program(pid);
	}
	return status;
}

/* A task that the kernel never releases is left behind. */
static void kill_remaining_tasks(void)
{
	static bool has_unkillable_task;
	int idle_polls = has_unkillable_task ? MAX_IDLE_POLLS - 1 : 0;
	pid_t pid;

	kill(-1, SIGKILL);
	while ((pid = waitpid(-1, NULL, WNOHANG | __WALL)) >= 0 && idle_polls < MAX_IDLE_POLLS)
		idle_polls += !pid && !wait_for_child_signal();
	has_unkillable_task = pid >= 0;
}

/* A reference that a call has leaked keeps the file system busy. Deferred work gets time to end. */
static int unmount_work_directory(void)
{
	for (int attempt = 0; attempt < MAX_UNMOUNT_ATTEMPTS; attempt++) {
		if (!umount(WORK_DIRECTORY))
			return 0;
		sleep_microseconds(500L << attempt);
	}
	while (!umount2(WORK_DIRECTORY, MNT_DETACH))
		;
	return EBUSY;
}

static void run_program(const struct program *program, bool has_sanitizers)
{
	struct outcome_header outcome = { .id = program->header.id };
	char name[16];

	snprintf(name, sizeof(name), "program-%u", program->header.id);
	program->state->record_size = 0;
	program->state->has_injected_fault = false;
	mount_work_directory();
	pid_t pid = (pid_t)TRY(fork());

	if (!pid) {
		close(programs_fd);
		close(log_fd);
		dup2(STDIN_FILENO, STDOUT_FILENO);
		dup2(STDIN_FILENO, STDERR_FILENO);
		/* kmemleak records the name of the task that allocates. */
		if (has_sanitizers)
			prctl(PR_SET_NAME, name);
		interpret_program(program);
	}
	outcome.status = supervise_program(pid, program->state);
	outcome.record_size = program->state->record_size;
	kill_remaining_tasks();
	outcome.unmount_error = unmount_work_directory();
	if (drain_kernel_log())
		attribute_reports(name);
	if (!has_sanitizers) {
		emit_data(&outcome, sizeof(outcome));
		emit_data(program->state->records, outcome.record_size);
	} else if (!program->fault_index) {
		outcome.record_size = 0;
		emit_data(&outcome, sizeof(outcome));
	}
	emit_mark("run programs");
}

/* The run without a fault comes last, since its outcome tells that the program has finished. */
static void sweep_allocations(struct program *program)
{
	static int run_count;

	for (uint32_t index = 1; run_count < MAX_FAULT_RUNS; index++, run_count++) {
		program->fault_index = index;
		run_program(program, true);
		printf("fault %u\n", index);
		if (!program->state->has_injected_fault)
			break;
	}
	program->fault_index = 0;
}

/* Pages that the kernel forgets to clear then differ from zero. */
static void poison_free_pages(void)
{
	void *memory = map_anonymous(POISONED_MEMORY_SIZE, PROT_READ | PROT_WRITE,
				     MAP_PRIVATE | MAP_POPULATE);

	memset(memory, 0x5a, POISONED_MEMORY_SIZE);
	munmap(memory, POISONED_MEMORY_SIZE);
}

static void exit_immediately(long argument)
{
	(void)argument;
}

static void disturb_machine(long disturbance)
{
	const struct timespec now = { START_TIME + disturbance * 4321, disturbance * 123456789 };
	int pipe_fds[2];

	TRY(clock_settime(CLOCK_REALTIME, &now));
	for (long i = 0; i < disturbance * 7; i++) {
		reap_process(spawn_process(exit_immediately, 0));
		TRY(pipe(pipe_fds));
		close(pipe_fds[0]);
		close(pipe_fds[1]);
	}
}

static void enable_loopback(void)
{
	struct ifreq request = { .ifr_name = "lo", .ifr_flags = IFF_UP };
	int fd = socket(AF_INET, SOCK_DGRAM, 0);

	/* The lean kernel has no network. */
	if (fd < 0)
		return;
	TRY(ioctl(fd, SIOCSIFFLAGS, &request));
	close(fd);
	/* A closed connection would keep its port from the next program. */
	write_file("/proc/sys/net/ipv4/tcp_max_tw_buckets", "0");
	write_file("/proc/sys/net/ipv4/icmp_ratemask", "0");
}

static void prepare_machine(void)
{
	const struct rlimit fixed_limit = { 500, 500 };
	sigset_t all_signals;

	/* kill_remaining_tasks() spares only init and this process. */
	CHECK(getppid() == 1, "the step programs runs only under kxlab's own init");
	pin_to_cpu(0);
	for (int fd = STDERR_FILENO + 1; fd < 16; fd++)
		close(fd);
	/* Their defaults depend on the size of the kernel. */
	TRY(setrlimit(RLIMIT_NPROC, &fixed_limit));
	TRY(setrlimit(RLIMIT_SIGPENDING, &fixed_limit));
	disturb_machine(get_parameter("KXLAB_DISTURBANCE", 0));
	TRY(prctl(PR_SET_CHILD_SUBREAPER, 1));
	sigfillset(&all_signals);
	sigprocmask(SIG_SETMASK, &all_signals, NULL);
	write_file("/proc/sys/kernel/sched_rt_runtime_us", "-1");
	write_file("/proc/sys/debug/exception-trace", "0");
	enable_loopback();
	mkdir(WORK_DIRECTORY, 0755);
	/* A program that leaves its directory cannot leave files for the next one. */
	mount(NULL, "/", NULL, MS_REMOUNT | MS_BIND | MS_RDONLY, NULL);
	programs_fd = (int)TRY(open("/kxlab/programs", O_RDONLY));
	log_fd = (int)TRY(open("/dev/kmsg", O_RDWR | O_NONBLOCK));
	lseek(log_fd, 0, SEEK_END);
	prepare_interpreter();
}

static void *map_fixed(uintptr_t address, size_t size, int flags)
{
	return (void *)TRY(mmap((void *)address, size, PROT_READ | PROT_WRITE,
				flags | MAP_ANONYMOUS | MAP_FIXED, -1, 0));
}

TEST(run_programs, "programs")
{
	bool has_sanitizers = get_parameter("KXLAB_SANITIZERS", 0);
	uint32_t *words = map_fixed(WORDS_ADDRESS, MAX_PROGRAM_WORDS * sizeof(*words), MAP_PRIVATE);
	struct program program = {
		.words = words,
		.state = map_fixed(STATE_ADDRESS, sizeof(struct program_state), MAP_SHARED),
		.marks_calls = get_parameter("KXLAB_MARK_CALLS", 0),
	};

	prepare_machine();
	if (has_sanitizers)
		enable_fault_injection();
	else
		poison_free_pages();
	for (long count = 1; TRY(read(programs_fd, &program.header, sizeof(program.header)));
	     count++) {
		CHECK(program.header.word_count <= MAX_PROGRAM_WORDS, "program %u has %u words",
		      program.header.id, program.header.word_count);
		TRY(read(programs_fd, words, program.header.word_count * sizeof(*words)));
		if (program.header.fault_call != NO_CALL)
			sweep_allocations(&program);
		run_program(&program, has_sanitizers);
		if (has_sanitizers || count % PROGRAMS_PER_HEARTBEAT == 0)
			printf("%ld\n", count);
	}
	if (get_parameter("KXLAB_LEAK_SCAN", 0))
		report_leaks();
}
