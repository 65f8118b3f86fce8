// SPDX-License-Identifier: GPL-2.0-only
/* One process sleeps and is woken by its timer: to the idle task and back, with a borrowed mm. */
#include <time.h>

#include "guest.h"

static long microseconds;

static void sleep_briefly(long rounds)
{
	while (rounds--)
		sleep_microseconds(microseconds);
}

TEST(bench_switch_idle, "switch-idle")
{
	struct timespec tick_period;

	/* Long enough for the idle task to halt the CPU, and short enough to fit between ticks. */
	TRY(clock_getres(CLOCK_MONOTONIC_COARSE, &tick_period));
	microseconds = tick_period.tv_nsec > 3000000 ? 1000 : tick_period.tv_nsec / 3000;
	pin_to_cpu(0);
	set_fifo_priority(1);
	CHECK(count_switches(sleep_briefly, 10) >= 10,
	      "a sleep ended before the process left the CPU");
	bench("switch-idle", "switch", 2, sleep_briefly);
	/* Where the idle task spins, this lets the harness identify the busy-wait instructions. */
	window_open();
	sleep_microseconds(microseconds * 4);
	window_close();
	window_keep("switch-idle.longer", 2);
	/* The counter also runs while the CPU is halted, so it is not an instruction count. */
	report_fact("bench.switch-idle.counter", "none");
}
