// SPDX-License-Identifier: GPL-2.0-only
/* Clocks and timers. */
#include <signal.h>
#include <sys/time.h>
#include <sys/timerfd.h>
#include <time.h>

#include "path.h"

/* Later than every timer of the kernel's own, so that the timer queue's order is fixed. */
#define TIMEOUT_SECONDS 1000000
#define SECOND_MARGIN_MICROSECONDS 50000

static const struct itimerspec timeout = { .it_value.tv_sec = TIMEOUT_SECONDS };

/* Through the vDSO, where the kernel has one. */
PATH(path_clock_gettime, "clock-gettime")
{
	struct timespec now;

	/* From the start of a second until the next tick, the call has a carry to add. */
	TRY(clock_gettime(CLOCK_MONOTONIC, &now));
	if (now.tv_nsec / 1000 > 1000000 - SECOND_MARGIN_MICROSECONDS)
		sleep_microseconds(SECOND_MARGIN_MICROSECONDS);
	while (next_sample())
		MEASURE(clock_gettime(CLOCK_MONOTONIC, &now));
}

PATH(path_timer_settime, "timer-settime")
{
	timer_t timer;

	REQUIRE(timer_create(CLOCK_BOOTTIME, NULL, &timer));
	while (next_sample())
		MEASURE(timer_settime(timer, TIMER_ABSTIME, &timeout, NULL));
}

PATH(path_timerfd_settime, "timerfd-settime")
{
	int fd = (int)REQUIRE(timerfd_create(CLOCK_BOOTTIME, 0));

	while (next_sample())
		MEASURE(timerfd_settime(fd, TFD_TIMER_ABSTIME, &timeout, NULL));
}
