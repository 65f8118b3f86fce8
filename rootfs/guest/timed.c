// SPDX-License-Identifier: GPL-2.0-only
/* The guest side of a timing. harness/kxlab/analysis/timing_statistics.py reads its facts. */
#include <fcntl.h>
#include <linux/perf_event.h>
#include <sys/ioctl.h>
#include <sys/reboot.h>
#include <sys/syscall.h>
#include <time.h>

#include "guest.h"
#include "timed.h"

#define BATCH_COUNT 21
#define BATCH_NS 20000000
#define CHUNK_COUNT 100 /* clock reads per batch */
#define MAX_CPUS 64
#define CLOCK_SOURCE_PATH "/sys/devices/system/clocksource/clocksource0/current_clocksource"
#define ARRAY_SIZE(array) (sizeof(array) / sizeof((array)[0]))
#define L1I_MISSES                                                \
	(PERF_COUNT_HW_CACHE_L1I | PERF_COUNT_HW_CACHE_OP_READ << 8 | \
	 PERF_COUNT_HW_CACHE_RESULT_MISS << 16)

static const struct event {
	const char *name;
	uint32_t type, config;
	bool kernel, user;
} events[] = {
	{ "cycles", PERF_TYPE_HARDWARE, PERF_COUNT_HW_CPU_CYCLES, true, true },
	{ "instructions", PERF_TYPE_HARDWARE, PERF_COUNT_HW_INSTRUCTIONS, true, true },
	{ "kernel-l1i-misses", PERF_TYPE_HW_CACHE, L1I_MISSES, true, false },
	{ "user-l1i-misses", PERF_TYPE_HW_CACHE, L1I_MISSES, false, true },
};

static int counters[ARRAY_SIZE(events)][MAX_CPUS], cpu_count;
static int64_t start_time;

static uint32_t compute_crc32(const void *bytes, size_t size)
{
	uint32_t crc = ~0U;

	for (size_t i = 0; i < size; i++) {
		crc ^= ((const uint8_t *)bytes)[i];
		for (int bit = 0; bit < 8; bit++)
			crc = crc >> 1 ^ (crc & 1 ? 0xedb88320 : 0);
	}
	return ~crc;
}

/* With a checksum, since a serial line can lose a digit and leave a plausible number. */
static void report_with_checksum(const char *name, const char *figure_name, const char *value)
{
	char key[160], line[512];

	snprintf(key, sizeof(key), "timed.%s.%s", name, figure_name);
	snprintf(line, sizeof(line), "%s %s", key, value);
	report_fact(key, "%s %08x", value, compute_crc32(line, strlen(line)));
}

static void report_number(const char *name, const char *figure_name, double value)
{
	char text[32];

	snprintf(text, sizeof(text), "%.8g", value);
	report_with_checksum(name, figure_name, text);
}

static int64_t get_time_ns(void)
{
	struct timespec time;

	TRY(clock_gettime(CLOCK_MONOTONIC, &time));
	return (int64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

/* Starting on a clock edge keeps a coarse clock's granularity out of the result. */
static int64_t wait_for_clock_edge(void)
{
	int64_t before = get_time_ns(), after;

	while ((after = get_time_ns()) == before)
		;
	return after;
}

static void start_counters(void)
{
	cpu_count = get_online_cpu_count();
	CHECK(cpu_count <= MAX_CPUS, "a timing takes at most %d CPUs", MAX_CPUS);
	for (size_t i = 0; i < ARRAY_SIZE(events); i++) {
		struct perf_event_attr attr = {
			.size = sizeof(attr),
			.type = events[i].type,
			.config = events[i].config,
			.exclude_kernel = !events[i].kernel,
			.exclude_user = !events[i].user,
			.read_format = PERF_FORMAT_TOTAL_TIME_ENABLED |
				       PERF_FORMAT_TOTAL_TIME_RUNNING,
			.disabled = true,
		};

		for (int cpu = 0; cpu < cpu_count; cpu++)
			counters[i][cpu] = (int)syscall(SYS_perf_event_open, &attr, -1, cpu, -1,
							PERF_FLAG_FD_CLOEXEC);
	}
	for (size_t i = 0; i < ARRAY_SIZE(events); i++)
		for (int cpu = 0; cpu < cpu_count; cpu++)
			if (counters[i][cpu] >= 0)
				TRY(ioctl(counters[i][cpu], PERF_EVENT_IOC_ENABLE, 0));
}

/* The sum over all CPUs, or 0 if one lacks the event or multiplexed its counter. */
static uint64_t read_counter(const int *fds)
{
	uint64_t sum = 0;
	bool complete = true;

	for (int cpu = 0; cpu < cpu_count; cpu++) {
		struct {
			uint64_t value, enabled, running;
		} reading;

		if (fds[cpu] >= 0 && read(fds[cpu], &reading, sizeof(reading)) == sizeof(reading) &&
		    reading.running == reading.enabled)
			sum += reading.value;
		else
			complete = false;
	}
	return complete ? sum : 0;
}

static void report_counters(const char *name, double operations)
{
	uint64_t totals[ARRAY_SIZE(events)];

	for (size_t i = 0; i < ARRAY_SIZE(events); i++)
		totals[i] = read_counter(counters[i]);
	for (size_t i = 0; i < ARRAY_SIZE(events); i++) {
		for (int cpu = 0; cpu < cpu_count; cpu++)
			if (counters[i][cpu] >= 0)
				close(counters[i][cpu]);
		if (totals[i])
			report_number(name, events[i].name, (double)totals[i] / operations);
	}
}

void timed_report(const char *name, const char *unit, const char *scale, double time)
{
	char clock_source[64];

	/* After the measurement, since the kernel can abandon a clock source at any time. */
	if (read_file(CLOCK_SOURCE_PATH, clock_source, sizeof(clock_source)))
		report_with_checksum(name, "clock", clock_source);
	report_with_checksum(name, "unit", unit);
	report_with_checksum(name, "scale", scale);
	report_number(name, "time", time);
}

void timed_begin(void)
{
	start_counters();
	start_time = wait_for_clock_edge();
}

void timed_end(const char *name, const char *unit, long operations)
{
	int64_t elapsed = get_time_ns() - start_time;

	CHECK(start_time && operations > 0,
	      "timed_end needs a timed_begin and at least one operation");
	report_counters(name, (double)operations);
	timed_report(name, unit, "ns", (double)elapsed / (double)operations);
	start_time = 0;
}

/* Doubling up to BATCH_NS also warms the caches and the branch predictor. */
static long find_chunk_rounds(void (*run)(long))
{
	for (long rounds = 1;; rounds *= 2) {
		int64_t start = get_time_ns();

		run(rounds);
		if (get_time_ns() - start >= BATCH_NS)
			return rounds / CHUNK_COUNT + 1;
		CHECK(rounds < 1L << 30, "a round takes no time");
	}
}

static int compare_double(const void *left, const void *right)
{
	double a = *(const double *)left, b = *(const double *)right;

	return (a > b) - (a < b);
}

void bench_timed(const char *name, const char *unit, int per_round, void (*run)(long rounds))
{
	long chunk = find_chunk_rounds(run);
	double times[BATCH_COUNT], total_operations = 0;

	start_counters();
	for (int i = 0; i < BATCH_COUNT; i++) {
		int64_t start = wait_for_clock_edge(), elapsed;
		double operations = 0;

		do {
			run(chunk);
			operations += (double)chunk * per_round;
			elapsed = get_time_ns() - start;
		} while (elapsed < BATCH_NS);
		times[i] = (double)elapsed / operations;
		total_operations += operations;
	}
	report_counters(name, total_operations);
	/* The median excludes the batches in which the host preempted the vCPU. */
	qsort(times, BATCH_COUNT, sizeof(times[0]), compare_double);
	timed_report(name, unit, "ns", times[BATCH_COUNT / 2]);
}

/* A device tree names the board, and elsewhere /proc/cpuinfo names the processor. */
static void read_machine_name(char *name, size_t size)
{
	static const char *const labels[] = { "\nmodel name", "\nCPU part", "\nuarch", "\nmachine",
					      "\ncpu\t" };
	char info[8192] = "\n";

	if (read_file("/sys/firmware/devicetree/base/model", name, size))
		return;
	read_file("/proc/cpuinfo", info + 1, sizeof(info) - 1);
	for (size_t i = 0; i < ARRAY_SIZE(labels); i++) {
		const char *line = strstr(info, labels[i]);
		const char *value = line ? strpbrk(line, ":=") : NULL;

		if (value) {
			value += 1 + strspn(value + 1, " ");
			snprintf(name, size, "%.*s", (int)strcspn(value, "\n"), value);
			return;
		}
	}
}

/* Reports the kernel and the machine. The kernel's notes hold its build ID. */
TEST(timed_identify, "identify")
{
	char notes[4096], text[128] = "unknown";
	const char *bundle = getenv("KXLAB_BUNDLE");
	int fd = (int)TRY(open("/sys/kernel/notes", O_RDONLY | O_CLOEXEC));
	size_t size = (size_t)TRY(read(fd, notes, sizeof(notes)));

	close(fd);
	read_machine_name(text, sizeof(text));
	report_with_checksum("boot", "machine", text);
	snprintf(text, sizeof(text), "%08x", compute_crc32(notes, size));
	report_with_checksum("boot", "kernel", text);
	report_with_checksum("boot", "bundle", bundle ? bundle : "none");
	report_number("boot", "number", (double)get_parameter("KXLAB_BOOT", 0));
}

/* Restarts the machine once init has had time to write its closing record. */
TEST(timed_restart, "restart")
{
	int ready[2];

	CHECK(getppid() == 1 && getenv("KXLAB_BUNDLE"), "only a bundle may restart its machine");
	TRY(pipe(ready));
	if (TRY(fork())) {
		read_byte(ready[0]);
		return;
	}
	TRY(setsid());
	write_byte(ready[1]);
	sleep_microseconds(3000000);
	TRY(reboot(RB_AUTOBOOT));
}
