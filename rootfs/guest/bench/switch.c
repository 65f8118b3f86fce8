// SPDX-License-Identifier: GPL-2.0-only
/* Two real-time processes on one CPU yield to each other: the shortest path through a switch. */
#include <sched.h>

#include "guest.h"

static void yield_forever(long unused)
{
	(void)unused;
	for (;;)
		sched_yield();
}

static void yield_rounds(long rounds)
{
	while (rounds--)
		sched_yield();
}

TEST(bench_switch, "switch")
{
	pin_to_cpu(0);
	set_fifo_priority(1);
	pid_t partner = spawn_process(yield_forever, 0);

	CHECK(count_switches(yield_rounds, 100) >= 100,
	      "sched_yield did not switch to the other process");
	bench("switch", "switch", 2, yield_rounds);
	kill_process(partner);
}
