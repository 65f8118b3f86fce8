// SPDX-License-Identifier: GPL-2.0-only
/* Two processes on one CPU pass a byte back and forth: sleep and wakeup in the fair class. */
#include <sched.h>

#include "guest.h"

static int request_pipe[2], reply_pipe[2];

static void echo_bytes(long unused)
{
	(void)unused;
	for (;;) {
		read_byte(request_pipe[0]);
		write_byte(reply_pipe[1]);
	}
}

static void send_and_receive(long rounds)
{
	while (rounds--) {
		write_byte(request_pipe[1]);
		read_byte(reply_pipe[0]);
	}
}

TEST(bench_switch_pipe, "switch-pipe")
{
	/*
	 * Whether a wakeup preempts depends on a few nanoseconds of history, and changes the path.
	 * SCHED_BATCH is the fair class without wakeup preemption.
	 */
	struct sched_param zero_priority = { 0 };

	pin_to_cpu(0);
	TRY(sched_setscheduler(0, SCHED_BATCH, &zero_priority));
	TRY(pipe(request_pipe));
	TRY(pipe(reply_pipe));
	pid_t partner = spawn_process(echo_bytes, 0);

	bench("switch-pipe", "switch", 2, send_and_receive);
	kill_process(partner);
}
