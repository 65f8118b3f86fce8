// SPDX-License-Identifier: GPL-2.0-only
/*
 * What follows switch_to(), which is finish_task_switch, by a probe in the kernel.
 * probe: switch-tail.h
 */
#include <sched.h>

#include "guest.h"
#include "timed.h"

#ifdef ARCH_COUNTER

#define BATCH_COUNT 128
#define ROUNDS 50

struct totals {
	double switches, tail, overhead;
};

static double read_total(const char *name)
{
	char path[64], text[32];

	snprintf(path, sizeof(path), "/sys/module/kernel/parameters/kxlab_%s", name);
	CHECK(read_file(path, text, sizeof(text)), "the kernel has no probe: %s", strerror(errno));
	return strtod(text, NULL);
}

static struct totals read_probe(void)
{
	return (struct totals){ read_total("switches"), read_total("tail"), read_total("own") };
}

/* A coarse counter would sample every switch of a regular loop at the same phase. */
static void yield_with_jitter(long rounds)
{
	static unsigned int state = 1;

	while (rounds--) {
		state = state * 1103515245 + 12345;
		for (unsigned int i = (state >> 16) % 25; i; i--)
			__asm__ volatile("nop");
		sched_yield();
	}
}

/* Adds a batch to `sum`, unless a timer tick occurred: its interrupt is taken in the tail. */
static bool add_batch(struct totals *sum)
{
	long start_tick = get_tick_time();
	struct totals before = read_probe();

	yield_with_jitter(ROUNDS);
	struct totals after = read_probe();

	if (get_tick_time() != start_tick)
		return false;
	CHECK(after.switches - before.switches >= 2 * ROUNDS, "the probe missed switches");
	sum->switches += after.switches - before.switches;
	sum->tail += after.tail - before.tail;
	sum->overhead += after.overhead - before.overhead;
	return true;
}

static struct totals measure_per_switch(int batches)
{
	struct totals sum = { 0 };

	for (int attempt = 0, batch_count = 0; batch_count < batches; attempt++) {
		CHECK(attempt < batches * 20, "a batch does not fit between two timer ticks");
		batch_count += add_batch(&sum);
	}
	return (struct totals){ 1, (sum.tail - sum.overhead) / sum.switches,
				sum.overhead / sum.switches };
}

static void report_ticks(const char *name, double ticks)
{
	char key[64];

	if (get_parameter("KXLAB_TIMED", 0)) {
		timed_report(name, "switch", "ticks", ticks);
		return;
	}
	snprintf(key, sizeof(key), "bench.%s.instructions", name);
	report_fact(key, "%.1f", ticks / calibrate_counter());
	counting_end(name, "switch");
}

#endif

TEST(bench_switch_tail, "switch-tail")
{
#ifdef ARCH_COUNTER
	pin_to_cpu(0);
	set_fifo_priority(1);
	pid_t partner = spawn_process(yield_with_jitter, -1);

	yield_with_jitter(ROUNDS);
	struct totals averages =
		measure_per_switch(get_parameter("KXLAB_TIMED", 0) ? 4 * BATCH_COUNT : BATCH_COUNT);

	kill_process(partner);
	report_ticks("switch-tail", averages.tail);
	report_ticks("switch-tail-probe", averages.overhead);
#else
	skip_test("this architecture has no counter");
#endif
}
