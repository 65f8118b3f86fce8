/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The API for tests and benchmarks. Each runs in its own process, and passes by returning. Its
 * output goes into the report.
 */
#ifndef KXLAB_GUEST_H
#define KXLAB_GUEST_H

#include <errno.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/types.h>
#include <unistd.h>

/*
 * Each architecture provides:
 *	arch_emit_return(address, value)	writes at most 16 bytes that return `value`
 *	ARCH_COUNTER, arch_counter()		the counter's name and value, if user-readable
 *	ARCH_HAS_COMPAT_SYSCALL, arch_compat_syscall()	a 32-bit call, if a process can make one
 *	ARCH_HAS_PARTIAL_FPU_STATE, arch_dirty_fpu()	makes a signal frame hold every FPU register
 */
#include "arch.h"

/* The exit status that means "skipped", as in kselftest. */
#define EXIT_SKIP 4

struct test {
	const char *name;
	void (*run)(void);
	const char *file;
	struct test *next;
};

void register_test(struct test *test);

#define TEST(function, test_name)                                          \
	static void function(void);                                        \
	__attribute__((constructor)) static void register_##function(void) \
	{                                                                  \
		static struct test test = { test_name, function, __FILE__, NULL }; \
		register_test(&test);                                      \
	}                                                                  \
	static void function(void)

__attribute__((noreturn, format(printf, 1, 2))) void fail_test(const char *format, ...);
__attribute__((noreturn)) void skip_test(const char *reason);

#define CHECK(condition, ...)                   \
	do {                                    \
		if (!(condition))               \
			fail_test(__VA_ARGS__); \
	} while (0)

/* For calls that return -1 and set errno. */
long check_result(long result, const char *call);
#define TRY(call) check_result((long)(call), #call)

/* Reports a value to the harness. `key` must not contain spaces. */
__attribute__((format(printf, 2, 3))) void report_fact(const char *key, const char *format, ...);

/* Returns the integer setting `name` from the plan, or `default_value` if it is unset. */
long get_parameter(const char *name, long default_value);

int get_online_cpu_count(void);
void require_two_cpus(void);
void pin_to_cpu(int cpu);
void set_fifo_priority(int priority);
void sleep_microseconds(long microseconds);
void *map_anonymous(size_t size, int protection, int flags);

/* Returns the number of context switches of this thread during run(rounds). */
long count_switches(void (*run)(long), long rounds);

/* Forks a process that runs `body` and exits. It is killed when its parent exits. */
pid_t spawn_process(void (*body)(long), long argument);
void reap_process(pid_t pid);
void kill_process(pid_t pid);

void write_byte(int fd);
void read_byte(int fd);

/* Both return false on an I/O error. read_file() strips the trailing newline. */
bool read_file(const char *path, char *text, size_t size);
bool write_file(const char *path, const char *text);

/*
 * The QEMU plugin counts what runs between window_open() and window_close(), on every CPU. The
 * counts are kept only if window_keep() follows.
 */
void mark_init(void);
void emit_mark(const char *text);
void emit_data(const void *data, size_t size); /* the plugin appends it to a file */
void mark_kernel_text(void);
void window_open(void);
void window_close(void);
void window_keep(const char *name, long operations);

/*
 * Measures `run`, which does `rounds` rounds of `per_round` operations each. `unit` names one
 * operation.
 */
void bench(const char *name, const char *unit, int per_round, void (*run)(long rounds));

/* The same, for a round that may not fit between two timer ticks. They are counted with it. */
void bench_long(const char *name, const char *unit, int per_round, void (*run)(long rounds));

/* Adds a number per operation to the result `name`. `figure_name` must not contain spaces. */
void figure(const char *name, const char *figure_name, double value);

/*
 * For a benchmark with custom measurement. Coverage attributes the code that runs between
 * counting_begin() and counting_end() to `name`. get_tick_time() changes with each timer tick.
 */
void counting_begin(const char *name);
void counting_end(const char *name, const char *unit);
long get_tick_time(void);
double calibrate_counter(void); /* arch_counter() increments per emulated instruction */

/* `init --measure OPERATIONS COMMAND...`. In a benchmark script, REPORT_FD is the step's output. */
#define REPORT_FD 9
int measure_command(int argc, char **argv);

/* `init --capture COMMAND...`. Returns the command's status, as a shell would. */
int capture_command(char **command);

/* `init --prepare-root`, for a boot in which another program is PID 1. */
void prepare_root(void);

#endif
