// SPDX-License-Identifier: GPL-2.0-only
/* Two real-time threads of one process yield to each other: the address space stays. */
#include <pthread.h>
#include <sched.h>

#include "guest.h"

static void *yield_forever(void *unused)
{
	for (;;)
		sched_yield();
	return unused;
}

static void yield_rounds(long rounds)
{
	while (rounds--)
		sched_yield();
}

TEST(bench_switch_thread, "switch-thread")
{
	pthread_t partner;

	pin_to_cpu(0);
	set_fifo_priority(1);
	CHECK(!pthread_create(&partner, NULL, yield_forever, NULL), "cannot start a thread");
	CHECK(count_switches(yield_rounds, 100) >= 100,
	      "sched_yield did not switch to the other thread");
	bench("switch-thread", "switch", 2, yield_rounds);
}
