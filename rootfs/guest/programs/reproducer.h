/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * A reproducer's main(), and the functions that print its results. It follows runtime.h, and gives
 * the program the environment that kxlab's executor does.
 */
#include <net/if.h>
#include <stdarg.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#define STORE(type, address, value) memcpy((void *)(address), &(type){ (type)(value) }, sizeof(type))
#define WORK_DIRECTORY "/work"
#define STATE_ADDRESS 0x21000000
#define VARIABLE_COUNT 512
#define MAX_TASKS 8
#define MAX_PRINTED_BYTES 520
#define POLL_MILLISECONDS 40
#define MAX_IDLE_POLLS 25

/* Shared by all tasks. The parent prints `output`, since a program may close any descriptor. */
static struct {
	long task_ids[MAX_TASKS];
	long variables[VARIABLE_COUNT];
	int has_call_failed;
	size_t output_size;
	char output[0x100000];
} *state;
static long *v; /* the results of calls */

static void run_main_task(void);

__attribute__((format(printf, 1, 2))) static void print_output(const char *format, ...)
{
	size_t free_size = sizeof(state->output) - state->output_size;
	va_list arguments;

	va_start(arguments, format);
	size_t size = vsnprintf(state->output + state->output_size, free_size, format, arguments);

	va_end(arguments);
	if (size < free_size)
		state->output_size += size;
}

static void report_signal(const siginfo_t *info)
{
	print_output("signal %d, si_code %d\n", info->si_signo, info->si_code);
}

static inline void print_result(const char *label, long result, long *variable)
{
	state->has_call_failed = result == -1;
	if (state->has_call_failed) {
		print_output("%s: %s\n", label, strerror(errno));
		return;
	}
	print_output("%s: %ld\n", label, result);
	*variable = result;
}

static inline void load_resource(long resource, long *variable)
{
	if (!state->has_call_failed && resource >= 0)
		*variable = resource;
}

static inline void print_bytes(uintptr_t address, size_t size)
{
	const unsigned char *bytes = (unsigned char *)address;
	uint32_t hash = 0;

	for (size_t i = 0; i < size && i < MAX_PRINTED_BYTES; i++)
		print_output("%s%02x", i % 32 ? (i % 8 ? "" : " ") : (i ? "\n    " : "    "), bytes[i]);
	for (size_t i = MAX_PRINTED_BYTES; i < size; i++)
		hash = hash * 0x01000193 + bytes[i];
	if (size > MAX_PRINTED_BYTES)
		print_output(" (the hash of the rest is %08x)", hash);
	print_output("\n");
}

/* Prints the lines that start with one of the characters of `initials`, or all if it is NULL. */
static inline long print_text(const char *path, long number, const char *initials)
{
	static char text[0x10000];
	long length = read_text(path, number, text, sizeof(text));

	for (long i = 0, line_start = 0; i < length; i++) {
		if (!initials || strchr(initials, text[line_start]))
			print_output("%c", text[i]);
		if (text[i] == '\n')
			line_start = i + 1;
	}
	return length < 0 ? -1 : 0;
}

static inline void write_setting(const char *path, const char *value)
{
	int fd = open(path, O_WRONLY);

	if (fd < 0 || write(fd, value, strlen(value)) < 0)
		perror(path);
	close(fd);
}

/* Fails this task's allocation number `fault_index`, from 1. Needs debugfs to be mounted. */
static inline void arm_fault(const char *fault_index)
{
	if (!fault_index)
		return;
	if (strcmp(fault_index, "0") != 0) {
		write_setting("/sys/kernel/debug/failslab/ignore-gfp-wait", "N");
		write_setting("/sys/kernel/debug/fail_page_alloc/ignore-gfp-wait", "N");
		write_setting("/sys/kernel/debug/fail_page_alloc/min-order", "0");
	}
	write_setting("/proc/thread-self/fail-nth", fault_index);
}

static inline long start_task(int (*body)(void *), long flags, long task_index)
{
	if (task_index < MAX_TASKS)
		return spawn_task(body, NULL, flags, task_index, &state->task_ids[task_index]);
	errno = ENOSYS;
	return -1;
}

/* Not any hypervisor: a developer's own machine may be a cloud instance. */
static int is_qemu_guest(void)
{
	static const char *const markers[][2] = {
		{ "/proc/cpuinfo", "QEMU" },
		{ "/sys/class/dmi/id/sys_vendor", "QEMU" },
		{ "/proc/device-tree/compatible", "dummy-virt" },
		{ "/proc/device-tree/compatible", "riscv-virtio" },
		{ "/proc/sysinfo", "QEMU" },
	};
	static char text[0x4000];

	for (size_t i = 0; i < sizeof(markers) / sizeof(markers[0]); i++) {
		long length = read_text(markers[i][0], 0, text, sizeof(text));

		if (length > 0 && memmem(text, length, markers[i][1], strlen(markers[i][1])))
			return 1;
	}
	return 0;
}

/* Returns -1 if the program's mounts cannot be made private. The kernel may lack the rest. */
static int prepare_machine(void)
{
	const struct rlimit fixed_limit = { 500, 500 };
	struct ifreq loopback = { .ifr_name = "lo", .ifr_flags = IFF_UP };
	cpu_set_t cpus;

	mkdir(WORK_DIRECTORY, 0755);
	if (unshare(CLONE_NEWNS) || mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) ||
	    mount_tmpfs(WORK_DIRECTORY))
		return -1;
	mount(NULL, "/", NULL, MS_REMOUNT | MS_BIND | MS_RDONLY, NULL);
	unshare(CLONE_NEWNET);
	int fd = socket(AF_INET, SOCK_DGRAM, 0);

	ioctl(fd, SIOCSIFFLAGS, &loopback);
	close(fd);
	/* The order of the tasks is fixed only on one CPU. */
	CPU_ZERO(&cpus);
	CPU_SET(0, &cpus);
	sched_setaffinity(0, sizeof(cpus), &cpus);
	setrlimit(RLIMIT_NPROC, &fixed_limit);
	setrlimit(RLIMIT_SIGPENDING, &fixed_limit);
	return 0;
}

static void run_program(void)
{
	if (chdir(WORK_DIRECTORY) || prepare_process() == -1)
		_exit(EXIT_FAILURE);
	for (int fd = 0; fd < 1024; fd++)
		close(fd);
	dup2(open("/dev/null", O_RDONLY), STDOUT_FILENO);
	dup2(STDIN_FILENO, STDERR_FILENO);
	isolate_process();
	run_main_task();
	_exit(EXIT_SUCCESS);
}

/* Prints the output of the program `pid` until it ends, and interrupts a call that blocks. */
static void supervise_program(pid_t pid)
{
	size_t printed_size = 0;
	int status = 0, has_exited = 0;

	for (int idle_polls = 0; !has_exited && idle_polls <= MAX_IDLE_POLLS;) {
		delay(POLL_MILLISECONDS);
		has_exited = waitpid(pid, &status, WNOHANG);
		size_t size = state->output_size - printed_size;

		printed_size += fwrite(state->output + printed_size, 1, size, stdout);
		idle_polls = size ? 0 : idle_polls + 1;
		if (idle_polls && !has_exited)
			syscall(SYS_tgkill, pid, pid, INTERRUPT_SIGNAL);
	}
	if (!has_exited) {
		puts("the last call does not return");
		kill(pid, SIGKILL);
	} else if (status) {
		printf("the process ends with wait status %#x\n", status);
	}
	for (int i = 1; i < MAX_TASKS; i++) {
		if (state->task_ids[i] > 0)
			kill(state->task_ids[i], SIGKILL);
	}
}

int main(int argc, char **argv)
{
	if (!is_qemu_guest() && (argc != 2 || strcmp(argv[1], "--force") != 0)) {
		fputs("This program can damage the system that runs it, and found no sign of QEMU.\n"
		      "If this is a disposable virtual machine, pass --force.\n",
		      stderr);
		return EXIT_FAILURE;
	}
	setvbuf(stdout, NULL, _IONBF, 0);
	state = mmap((void *)STATE_ADDRESS, sizeof(*state), PROT_READ | PROT_WRITE,
		     MAP_SHARED | MAP_ANONYMOUS, -1, 0);
	if (state == MAP_FAILED || prepare_machine()) {
		perror("cannot mount a private tmpfs on " WORK_DIRECTORY);
		return EXIT_FAILURE;
	}
	v = state->variables;
	for (int i = 0; i < VARIABLE_COUNT; i++)
		v[i] = 9999999; /* neither a file descriptor nor a process */
	pid_t pid = fork();

	if (pid < 0) {
		perror("fork");
		return EXIT_FAILURE;
	}
	if (!pid)
		run_program();
	supervise_program(pid);
	delay(5 * POLL_MILLISECONDS);
	printf("umount: %s\n", umount(WORK_DIRECTORY) ? strerror(errno) : "0");
	return EXIT_SUCCESS;
}
