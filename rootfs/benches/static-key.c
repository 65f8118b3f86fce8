// SPDX-License-Identifier: GPL-2.0-only
/*
 * One toggle of the static key sched_schedstats, and the IPIs that it sends.
 * config: CONFIG_JUMP_LABEL=y CONFIG_SCHEDSTATS=y
 * cpus: 2
 */
#include <fcntl.h>
#include <regex.h>

#include "guest.h"

#define ATTEMPT_COUNT 9
/* How the architectures describe IPIs in /proc/interrupts. */
#define IPI_ROW "^ *IPI[0-9]*:|Function call|Rescheduling|TLB shootdown|External Call|Emergency Signal"

static int key_fd;

static void toggle_key(long rounds)
{
	while (rounds--) {
		TRY(pwrite(key_fd, "1", 1, 0));
		TRY(pwrite(key_fd, "0", 1, 0));
	}
}

/* Returns the number of IPIs that all CPUs have received. */
static long read_ipi_total(const regex_t *row_pattern)
{
	FILE *table = fopen("/proc/interrupts", "re");
	int cpu_count = get_online_cpu_count(), row_count = 0;
	char line[1024];
	long sum = 0;

	CHECK(table, "cannot open /proc/interrupts: %s", strerror(errno));
	while (fgets(line, sizeof(line), table)) {
		char *cursor = strchr(line, ':');

		if (!cursor++ || regexec(row_pattern, line, 0, NULL, 0))
			continue;
		row_count++;
		for (int cpu = 0; cpu < cpu_count; cpu++)
			sum += strtol(cursor, &cursor, 10);
	}
	fclose(table);
	CHECK(row_count, "/proc/interrupts has no row of IPIs");
	return sum;
}

/* Other work can only add IPIs, so the minimum over several attempts is the toggle's. */
static void count_ipis(void)
{
	long minimum = -1;
	regex_t row_pattern;

	CHECK(!regcomp(&row_pattern, IPI_ROW, REG_EXTENDED | REG_NOSUB), "out of memory");
	for (int i = 0; i < ATTEMPT_COUNT; i++) {
		sleep_microseconds(20000);
		long before = read_ipi_total(&row_pattern);

		toggle_key(1);
		long sent = read_ipi_total(&row_pattern) - before;

		if (minimum < 0 || sent < minimum)
			minimum = sent;
	}
	figure("static-key", "IPIs", (double)minimum / 2);
}

TEST(bench_static_key, "static-key")
{
	pin_to_cpu(0);
	key_fd = (int)TRY(open("/proc/sys/kernel/sched_schedstats", O_WRONLY | O_CLOEXEC));
	toggle_key(1);
	if (get_online_cpu_count() > 1)
		count_ipis();
	bench_long("static-key", "toggle", 2, toggle_key);
}
