// SPDX-License-Identifier: GPL-2.0-only
/* Checks that every CPU is online, and reports the kernel's view of the machine. */
#include <glob.h>
#include <sched.h>

#include "guest.h"

static void report_vulnerabilities(void)
{
	char key[128], text[512];
	glob_t matches;

	if (glob("/sys/devices/system/cpu/vulnerabilities/*", 0, NULL, &matches))
		return;
	for (size_t i = 0; i < matches.gl_pathc; i++) {
		snprintf(key, sizeof(key), "vulnerability.%s", basename(matches.gl_pathv[i]));
		if (read_file(matches.gl_pathv[i], text, sizeof(text)) &&
		    strcmp(text, "Not affected") != 0)
			report_fact(key, "%s", text);
	}
	globfree(&matches);
}

/* Some kernels do not run at the address that they were linked for. */
static void report_text_address(void)
{
	FILE *symbols = fopen("/proc/kallsyms", "re");
	char line[256];

	CHECK(symbols, "cannot open /proc/kallsyms: %s", strerror(errno));
	while (fgets(line, sizeof(line), symbols)) {
		if (strstr(line, " _stext\n")) {
			report_fact("stext", "%s", strtok(line, " "));
			break;
		}
	}
	fclose(symbols);
}

TEST(test_machine, "machine")
{
	long expected = get_parameter("KXLAB_CPUS", 1);

	report_vulnerabilities();
	report_text_address();
	CHECK(get_online_cpu_count() == expected, "%d of %ld CPUs came up", get_online_cpu_count(),
	      expected);
	for (int cpu = 0; cpu < expected; cpu++) {
		pin_to_cpu(cpu);
		CHECK(sched_getcpu() == cpu, "pinned to CPU %d but running on %d", cpu,
		      sched_getcpu());
	}
}
