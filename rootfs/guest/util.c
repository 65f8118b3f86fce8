// SPDX-License-Identifier: GPL-2.0-only
/* Small helpers that fail the running test if a system call fails. */
#include <fcntl.h>
#include <sched.h>
#include <signal.h>
#include <stdarg.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>

#include "guest.h"

void fail_test(const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	vprintf(format, arguments);
	va_end(arguments);
	putchar('\n');
	exit(EXIT_FAILURE);
}

void skip_test(const char *reason)
{
	puts(reason);
	exit(EXIT_SKIP);
}

long check_result(long result, const char *call)
{
	CHECK(result != -1, "%s: %s", call, strerror(errno));
	return result;
}

void report_fact(const char *key, const char *format, ...)
{
	va_list arguments;

	printf("kxlab-fact %s ", key);
	va_start(arguments, format);
	vprintf(format, arguments);
	va_end(arguments);
	putchar('\n');
}

long get_parameter(const char *name, long default_value)
{
	const char *text = getenv(name);

	return text ? strtol(text, NULL, 0) : default_value;
}

int get_online_cpu_count(void)
{
	return (int)TRY(sysconf(_SC_NPROCESSORS_ONLN));
}

void require_two_cpus(void)
{
	if (get_online_cpu_count() < 2)
		skip_test("this machine has one CPU");
}

void pin_to_cpu(int cpu)
{
	cpu_set_t set;

	CPU_ZERO(&set);
	CPU_SET(cpu, &set);
	TRY(sched_setaffinity(0, sizeof(set), &set));
}

void set_fifo_priority(int priority)
{
	struct sched_param param = { .sched_priority = priority };

	TRY(sched_setscheduler(0, SCHED_FIFO, &param));
}

void sleep_microseconds(long microseconds)
{
	struct timespec length = { microseconds / 1000000, microseconds % 1000000 * 1000 };

	TRY(nanosleep(&length, NULL));
}

long count_switches(void (*run)(long), long rounds)
{
	struct rusage before, after;

	TRY(getrusage(RUSAGE_THREAD, &before));
	run(rounds);
	TRY(getrusage(RUSAGE_THREAD, &after));
	return after.ru_nvcsw + after.ru_nivcsw - before.ru_nvcsw - before.ru_nivcsw;
}

void *map_anonymous(size_t size, int protection, int flags)
{
	void *address = mmap(NULL, size, protection, flags | MAP_ANONYMOUS, -1, 0);

	CHECK(address != MAP_FAILED, "mmap: %s", strerror(errno));
	return address;
}

pid_t spawn_process(void (*body)(long), long argument)
{
	pid_t pid = (pid_t)TRY(fork());

	if (pid)
		return pid;
	TRY(prctl(PR_SET_PDEATHSIG, SIGKILL));
	body(argument);
	exit(EXIT_SUCCESS);
}

void reap_process(pid_t pid)
{
	int status;

	TRY(waitpid(pid, &status, 0));
	CHECK(!WIFSIGNALED(status), "a process died of signal %d", WTERMSIG(status));
	/* The child has already printed the cause. */
	if (WEXITSTATUS(status))
		exit(EXIT_FAILURE);
}

void kill_process(pid_t pid)
{
	int status;

	TRY(kill(pid, SIGKILL));
	TRY(waitpid(pid, &status, 0));
	CHECK(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL, "a helper process ended early");
}

void write_byte(int fd)
{
	CHECK(write(fd, "", 1) == 1, "cannot write to a pipe: %s", strerror(errno));
}

void read_byte(int fd)
{
	char byte;

	CHECK(read(fd, &byte, 1) == 1, "cannot read from a pipe: %s", strerror(errno));
}

bool read_file(const char *path, char *text, size_t size)
{
	int fd = open(path, O_RDONLY | O_CLOEXEC);

	if (fd < 0)
		return false;
	ssize_t length = read(fd, text, size - 1);

	close(fd);
	if (length < 0)
		return false;
	text[length && text[length - 1] == '\n' ? length - 1 : length] = '\0';
	return true;
}

bool write_file(const char *path, const char *text)
{
	int fd = open(path, O_WRONLY | O_CLOEXEC);

	if (fd < 0)
		return false;
	bool written = write(fd, text, strlen(text)) == (ssize_t)strlen(text);

	close(fd);
	return written;
}
