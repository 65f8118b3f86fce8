/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * What a generated program needs besides system calls. The executor includes this file, and each
 * reproducer has a copy of it. The file that includes it defines report_signal().
 */
#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <setjmp.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <time.h>
#include <unistd.h>

/* As in harness/kxlab/workloads/syscall_programs/memory.py. An unmapped page follows the data. */
#define STACK_ADDRESS 0x1ffc0000
#define STACK_SIZE 0x8000
#define DATA_END 0x20120000

/* Ends a call that blocks. Programs never use this signal. */
#define INTERRUPT_SIGNAL 63
#define EXIT_BAD_ACCESS 99

static void report_signal(const siginfo_t *info);

static sigjmp_buf fault_target;
static volatile sig_atomic_t expects_fault;

static void handle_signal(int number, siginfo_t *info, void *context)
{
	(void)context;
	if (number != INTERRUPT_SIGNAL)
		report_signal(info);
	if ((number != SIGSEGV && number != SIGBUS) || info->si_code <= 0)
		return;
	if (!expects_fault)
		_exit(EXIT_BAD_ACCESS);
	siglongjmp(fault_target, 1);
}

static inline long install_handler(long number, long flags, long blocked_signal)
{
	struct sigaction action = { .sa_sigaction = handle_signal,
				    .sa_flags = (int)flags | SA_SIGINFO };

	if (blocked_signal)
		sigaddset(&action.sa_mask, (int)blocked_signal);
	return sigaction((int)number, &action, NULL);
}

static inline long prepare_process(void)
{
	static const int signals[] = { SIGUSR1, SIGUSR2, SIGALRM, SIGPIPE, SIGIO, SIGURG, SIGXFSZ,
				       SIGCHLD, SIGSEGV, SIGBUS,  34,	   35,	  INTERRUPT_SIGNAL };

	for (size_t i = 0; i < sizeof(signals) / sizeof(signals[0]); i++)
		install_handler(signals[i], 0, 0);
	return (long)mmap((void *)STACK_ADDRESS, DATA_END - STACK_ADDRESS, PROT_READ | PROT_WRITE,
			  MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
}

static inline long mount_tmpfs(const char *directory)
{
	return mount("work", directory, "tmpfs", 0, "size=1m,nr_inodes=256,mode=0777");
}

/* All tasks of a program have one real-time priority, so each runs until it blocks or yields. */
static inline void isolate_process(void)
{
	const struct sched_param parameters = { .sched_priority = 20 };

	setpgid(0, 0);
	unshare(CLONE_NEWIPC | CLONE_NEWUTS);
	sched_setscheduler(0, SCHED_FIFO, &parameters);
}

static inline void fill_pattern(uintptr_t address, size_t size, unsigned int seed)
{
	unsigned char *bytes = (unsigned char *)address;

	for (size_t i = 0; i < size; i++)
		bytes[i] = (unsigned char)(seed + i + (i >> 8));
}

/* Stores `value` unless it is negative, and returns the byte. A fault gives EFAULT. */
static inline long access_byte(long address, long value)
{
	if (sigsetjmp(fault_target, 1)) {
		expects_fault = 0;
		errno = EFAULT;
		return -1;
	}
	expects_fault = 1;
	if (value >= 0)
		*(volatile unsigned char *)address = (unsigned char)value;
	long result = *(volatile unsigned char *)address;

	expects_fault = 0;
	return result;
}

static inline long delay(long milliseconds)
{
	struct timespec remaining = { 0, milliseconds * 1000000 };

	while (nanosleep(&remaining, &remaining) && errno == EINTR)
		;
	return 0;
}

/* `number` replaces a "#" in `name`. Returns the length of `text`, which has no terminator. */
static inline long read_text(const char *name, long number, char *text, size_t size)
{
	const char *placeholder = strchr(name, '#');
	char path[128];
	size_t length = 0;
	ssize_t count = 0;

	if (placeholder)
		snprintf(path, sizeof(path), "%.*s%ld%s", (int)(placeholder - name), name, number,
			 placeholder + 1);
	int fd = open(placeholder ? path : name, O_RDONLY);

	if (fd < 0)
		return -1;
	while (length < size && (count = read(fd, text + length, size - length)) > 0)
		length += count;
	close(fd);
	return count < 0 ? -1 : (long)length;
}

/* Starts `body` on stack `task_index`, and lets it run until it blocks. `*id` is set first. */
static inline long spawn_task(int (*body)(void *), void *argument, long flags, long task_index,
			      long *id)
{
	void *stack_top = (void *)(STACK_ADDRESS + (task_index + 1) * STACK_SIZE);

	*id = clone(body, stack_top, (int)flags, argument, NULL, NULL, NULL);
	if (*id > 0) {
		/* The delay starts once the task has blocked, so its run time changes no order. */
		sched_yield();
		delay(1);
	}
	return *id;
}
