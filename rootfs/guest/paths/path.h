/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * A path is one kernel operation whose instructions the bench check counts:
 *
 *	PATH(path_dup, "dup")
 *	{
 *		while (next_sample())
 *			close(MEASURE(dup(0)));
 *	}
 *
 * It runs in a process of its own, at SCHED_FIFO, in an empty directory. The harness finds the
 * names by the PATH lines of this directory.
 */
#ifndef KXLAB_PATH_H
#define KXLAB_PATH_H

#include <fcntl.h>
#include <sys/syscall.h>

#include "guest.h"

#define PATH(function, name)                \
	static void function(void);         \
	TEST(step_##function, "path." name) \
	{                                   \
		run_path(name, function);   \
	}                                   \
	static void function(void)

/* Counts `call` as one sample, and returns its result. A result of -1 fails the path. */
#define MEASURE(call)                           \
	({                                      \
		begin_operation();              \
		long result_ = (long)(call);    \
		end_operation();                \
		check_result(result_, #call);   \
	})

/* As TRY, for a feature that a kernel may lack: a result of -1 skips the path. */
#define REQUIRE(call) require_result((long)(call), #call)

void run_path(const char *name, void (*body)(void));
void begin_operation(void);
void end_operation(void);
long require_result(long result, const char *call);

/* Returns false once there are enough samples. */
bool next_sample(void);

/* Fixes the height of the PID tree, and allocates the node that the next 63 PIDs are in. */
void reserve_pid_node(void);

/* Sleeps until RCU has freed what earlier samples allocated, and folds the per-CPU counters. */
void wait_for_deferred_work(void);

/* Changes to a new tmpfs. Skips the path where tmpfs is only another name for ramfs. */
void enter_tmpfs(void);

/* Returns a read-write descriptor of a new file that holds `size` bytes. */
int create_file(const char *name, size_t size);

/* The size of a read, a write or a message. */
#define IO_SIZE 64
extern char io_buffer[IO_SIZE];

#endif
