// SPDX-License-Identifier: GPL-2.0-only
/* The debugfs controls of fault injection and kmemleak. A kernel may lack either. */
#include <fcntl.h>

#include "programs.h"

#define DEBUGFS "/sys/kernel/debug/"
#define MAX_LEAK_REPORTS 12
/* kmemleak reports no object that is younger than 5 s. */
#define LEAK_AGE_MICROSECONDS 6000000

void enable_fault_injection(void)
{
	write_file(DEBUGFS "failslab/ignore-gfp-wait", "N");
	write_file(DEBUGFS "failslab/verbose", "0");
	write_file(DEBUGFS "fail_page_alloc/ignore-gfp-wait", "N");
	write_file(DEBUGFS "fail_page_alloc/ignore-gfp-highmem", "N");
	write_file(DEBUGFS "fail_page_alloc/min-order", "0");
	write_file(DEBUGFS "fail_page_alloc/verbose", "0");
}

static void copy_leak_reports(FILE *reports, int log_fd)
{
	char line[256], record[300], program_name[16] = "";
	int report_count = 0;

	while (fgets(line, sizeof(line), reports)) {
		if (!strncmp(line, "unreferenced object", 19)) {
			if (*program_name)
				attribute_reports(program_name);
			*program_name = '\0';
			if (++report_count > MAX_LEAK_REPORTS)
				return;
		}
		(void)!sscanf(line, " comm \"%15[^\"]", program_name);
		TRY(write(log_fd, record, snprintf(record, sizeof(record), "<5>%s", line)));
	}
	if (*program_name)
		attribute_reports(program_name);
}

void report_leaks(void)
{
	if (access(DEBUGFS "kmemleak", W_OK))
		return;
	/* A scan takes a lock for each object, and checking their order would triple its time. */
	write_file("/proc/sys/kernel/prove_locking", "0");
	sleep_microseconds(LEAK_AGE_MICROSECONDS);
	/* An object counts as leaked once two scans have found the same contents. */
	for (int scan = 1; scan <= 2; scan++) {
		printf("leak scan %d\n", scan);
		CHECK(write_file(DEBUGFS "kmemleak", "scan"), "kmemleak: %s", strerror(errno));
	}
	FILE *reports = fopen(DEBUGFS "kmemleak", "re");

	CHECK(reports, "cannot read kmemleak's reports: %s", strerror(errno));
	copy_leak_reports(reports, (int)TRY(open("/dev/kmsg", O_WRONLY)));
	fclose(reports);
}
