// SPDX-License-Identifier: GPL-2.0-only
/*
 * Measures a benchmark in batches that contain no timer tick.
 *
 * Each batch is a window for the plugin and is timed with the architecture's counter. Empty
 * batches give the measurement overhead, which is subtracted.
 */
#include <time.h>

#include "guest.h"
#include "timed.h"

#define BATCH_COUNT 15
#define RANK 3 /* as in harness/kxlab/measure/counts.py */
#define MAX_ROUNDS 128
#define LONG_BATCH_COUNT 5
#define LONG_ROUNDS 4
#define NOP_COUNT 1000
#define STRINGIFY(x) #x
#define RUN_NOPS(count) __asm__ volatile(".rept " STRINGIFY(count) "\nnop\n.endr")

#ifndef ARCH_COUNTER
#define arch_counter() 0
#endif

/* The coarse clock advances only when a tick is handled. */
long get_tick_time(void)
{
	struct timespec now;

	TRY(clock_gettime(CLOCK_MONOTONIC_COARSE, &now));
	return now.tv_nsec;
}

/* Returns false if a timer tick occurred during the batch. */
__attribute__((noinline)) static bool run_batch(void (*run)(long), long rounds, uint64_t *elapsed)
{
	long start_tick = get_tick_time();

	window_open();
	uint64_t start = arch_counter();

	run(rounds);
	*elapsed = arch_counter() - start;
	window_close();
	return get_tick_time() == start_tick;
}

/* Returns the largest round count that fits between two ticks with a 25% margin. */
static long find_round_count(void (*run)(long))
{
	uint64_t elapsed;

	for (long rounds = MAX_ROUNDS; rounds > 1; rounds /= 2)
		for (int attempt = 0; attempt < 3; attempt++)
			if (run_batch(run, rounds + rounds / 4, &elapsed))
				return rounds;
	return 1;
}

static int compare_uint64(const void *left, const void *right)
{
	uint64_t a = *(const uint64_t *)left, b = *(const uint64_t *)right;

	return (a > b) - (a < b);
}

/*
 * Returns the counter's increment over the RANK-th shortest batch. A coarse counter measures a
 * batch as either of two adjacent values, and their mean has a finer resolution than one increment.
 */
static double sample_batches(void (*run)(long), long rounds, const char *name, int per_round)
{
	uint64_t elapsed[BATCH_COUNT], sum = 0;
	int batch_count = 0, averaged_count = 0;

	for (int attempt = 0; batch_count < BATCH_COUNT; attempt++) {
		CHECK(attempt < BATCH_COUNT * 20, "a round does not fit between two timer ticks");
		if (!run_batch(run, rounds, &elapsed[batch_count]))
			continue;
		batch_count++;
		if (name)
			window_keep(name, rounds * per_round);
	}
	qsort(elapsed, BATCH_COUNT, sizeof(elapsed[0]), compare_uint64);
	for (int i = 0; i < BATCH_COUNT; i++) {
		if (elapsed[i] + 1 >= elapsed[RANK - 1] && elapsed[i] <= elapsed[RANK - 1] + 1) {
			sum += elapsed[i];
			averaged_count++;
		}
	}
	return (double)sum / averaged_count;
}

#ifdef ARCH_COUNTER
static void run_one_nop(void)
{
	RUN_NOPS(1);
}

static void run_many_nops(void)
{
	RUN_NOPS(1);
	RUN_NOPS(NOP_COUNT);
}

/* One loop runs both, since a compiler may unroll only the shorter of two. */
static void (*volatile nop_function)(void);

static void repeat_nops(long rounds)
{
	while (rounds--)
		nop_function();
}

static long calibration_nop_count;

/* Under -icount the counter advances with instructions, at a rate that varies with the QEMU. */
double calibrate_counter(void)
{
	nop_function = run_many_nops;
	long rounds = find_round_count(repeat_nops);
	double long_elapsed = sample_batches(repeat_nops, rounds, NULL, 0);

	nop_function = run_one_nop;
	calibration_nop_count = rounds * NOP_COUNT;
	return (long_elapsed - sample_batches(repeat_nops, rounds, NULL, 0)) /
	       (double)calibration_nop_count;
}
#endif

static void report_number(const char *name, const char *prefix, const char *suffix, double value)
{
	char key[192];

	snprintf(key, sizeof(key), "bench.%s.%s%s", name, prefix, suffix);
	report_fact(key, "%.3f", value);
}

void figure(const char *name, const char *figure_name, double value)
{
	report_number(name, "figure.", figure_name, value);
}

/* Only a benchmark with a dedicated boot separates its set-up from the measured code. */
static void mark_workload(const char *name)
{
	char text[128];

	snprintf(text, sizeof(text), "run %s", name);
	if (getenv("KXLAB_BENCH"))
		emit_mark(text);
}

void counting_begin(const char *name)
{
	mark_workload(name);
}

void counting_end(const char *name, const char *unit)
{
	char key[128];

	mark_workload("set-up");
	snprintf(key, sizeof(key), "bench.%s.unit", name);
	report_fact(key, "%s", unit);
}

/* Returns true if this boot does not count: it is timed, or is an SMP boot for figure() only. */
static bool run_uncounted_mode(const char *name, const char *unit, int per_round, void (*run)(long))
{
	if (get_parameter("KXLAB_TIMED", 0)) {
		bench_timed(name, unit, per_round, run);
		return true;
	}
	return getenv("KXLAB_BENCH") && get_online_cpu_count() > 1;
}

void bench(const char *name, const char *unit, int per_round, void (*run)(long rounds))
{
	if (run_uncounted_mode(name, unit, per_round, run))
		return;
	counting_begin(name);
	long rounds = find_round_count(run);
	double elapsed = sample_batches(run, rounds, name, per_round) -
			 sample_batches(run, 0, name, per_round);

	counting_end(name, unit);
#ifdef ARCH_COUNTER
	double rate = calibrate_counter(), operations = (double)(rounds * per_round);
	double instructions = elapsed / operations / rate;
	/* The batch and the calibration each subtract two readings with an error of up to 1. */
	double resolution =
		2 / rate * (1 / operations + instructions / (double)calibration_nop_count);

	report_number(name, "", "counter", instructions);
	report_number(name, "", "resolution", resolution);
#else
	(void)elapsed;
#endif
}

void bench_long(const char *name, const char *unit, int per_round, void (*run)(long rounds))
{
	uint64_t elapsed;

	if (run_uncounted_mode(name, unit, per_round, run))
		return;
	counting_begin(name);
	run_batch(run, 1, &elapsed);
	for (int i = 0; i < LONG_BATCH_COUNT; i++) {
		run_batch(run, LONG_ROUNDS, &elapsed);
		window_keep(name, (long)LONG_ROUNDS * per_round);
	}
	sample_batches(run, 0, name, per_round);
	counting_end(name, unit);
}
