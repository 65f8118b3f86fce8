// SPDX-License-Identifier: GPL-2.0-only
/* Takes the samples of a path. Each is a window of the plugin that holds one operation. */
#include <linux/magic.h>
#include <signal.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <time.h>

#include "path.h"

#define WARM_UP_COUNT 3
#define MIN_SAMPLE_COUNT 15
#define MAX_SAMPLE_COUNT 192
/* A path takes more than MIN_SAMPLE_COUNT samples only within this much of the guest's time. */
#define SAMPLING_NANOSECONDS 5000000
#define TICK_MICROSECONDS 10000 /* at the lowest HZ */
#define GRACE_PERIOD_MICROSECONDS (6 * TICK_MICROSECONDS)
#define PIDS_PER_NODE 64

char io_buffer[IO_SIZE] __attribute__((aligned(IO_SIZE)));

static char run_mark[96], clean_mark[96], interrupted_mark[96];
static int sample_count = -WARM_UP_COUNT;
static long start_tick;
static int64_t deadline;

static int64_t get_nanoseconds(void)
{
	struct timespec now;

	TRY(clock_gettime(CLOCK_MONOTONIC, &now));
	return now.tv_sec * INT64_C(1000000000) + now.tv_nsec;
}

/* The switches, and what other tasks do meanwhile, are no part of the path's coverage. */
static void sleep_outside_path(long microseconds)
{
	/* After the warm-up the plugin is paused, and a mark would resume it. */
	bool is_traced = sample_count <= 0;

	if (is_traced)
		emit_mark("run set-up");
	sleep_microseconds(microseconds);
	if (is_traced)
		emit_mark(run_mark);
}

void run_path(const char *name, void (*body)(void))
{
	char directory[96];

	/* With init's handler, the size of each signal frame would depend on the FPU's state. */
	signal(SIGCHLD, SIG_DFL);
	snprintf(run_mark, sizeof(run_mark), "run %s", name);
	snprintf(clean_mark, sizeof(clean_mark), "keep path.%s 1", name);
	snprintf(interrupted_mark, sizeof(interrupted_mark), "keep path.%s.tick 1", name);
	snprintf(directory, sizeof(directory), "/tmp/%s", name);
	TRY(mkdir(directory, 0755));
	TRY(chdir(directory));
	set_fifo_priority(1);
	emit_mark(run_mark);
	body();
	emit_mark("run set-up");
}

bool next_sample(void)
{
	/* An access in a later tick than its file's creation updates the access time for good. */
	if (sample_count == 1 - WARM_UP_COUNT)
		sleep_outside_path(TICK_MICROSECONDS);
	if (!sample_count)
		deadline = get_nanoseconds() + SAMPLING_NANOSECONDS;
	if (sample_count < MIN_SAMPLE_COUNT)
		return true;
	return sample_count < MAX_SAMPLE_COUNT && get_nanoseconds() < deadline;
}

void begin_operation(void)
{
	start_tick = get_tick_time();
	window_open();
}

void end_operation(void)
{
	/* The trace holds all of the warm-up, and after that only the operations. */
	if (sample_count++ < 0) {
		emit_mark("warm-up");
		return;
	}
	emit_mark("pause");
	emit_mark(get_tick_time() == start_tick ? clean_mark : interrupted_mark);
}

long require_result(long result, const char *call)
{
	if (result == -1) {
		printf("%s: ", call);
		skip_test(strerror(errno));
	}
	return result;
}

void reserve_pid_node(void)
{
	for (;;) {
		pid_t pid = vfork(); /* NOLINT: it is faster than fork, and the child only exits */

		if (!pid)
			_exit(EXIT_SUCCESS);
		/* The zombie keeps its PID. */
		if (TRY(pid) % PIDS_PER_NODE == 0)
			return;
		reap_process(pid);
	}
}

void wait_for_deferred_work(void)
{
	static int fd = -1;

	sleep_outside_path(GRACE_PERIOD_MICROSECONDS);
	if (fd < 0)
		fd = open("/proc/sys/vm/stat_refresh", O_WRONLY);
	/* A kernel without SMP has neither the counters nor the file. */
	if (fd >= 0)
		TRY(pwrite(fd, "1", 1, 0));
}

void enter_tmpfs(void)
{
	struct statfs status;

	TRY(mkdir("tmpfs", 0755));
	REQUIRE(mount("tmpfs", "tmpfs", "tmpfs", 0, NULL));
	TRY(chdir("tmpfs"));
	REQUIRE(statfs(".", &status));
	if (status.f_type != TMPFS_MAGIC)
		skip_test("this kernel has no tmpfs");
}

int create_file(const char *name, size_t size)
{
	int fd = (int)TRY(open(name, O_RDWR | O_CREAT | O_EXCL, 0755));
	char *zeros = calloc(size + 1, 1);

	TRY(pwrite(fd, zeros, size, 0));
	free(zeros);
	return fd;
}
