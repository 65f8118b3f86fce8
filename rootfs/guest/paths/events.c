// SPDX-License-Identifier: GPL-2.0-only
/* Pipes, readiness and futexes. */
#include <linux/futex.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/select.h>

#include "path.h"

static int pipe_fds[2], futex_word;

/* Returns the read end of a pipe that holds one byte. */
static int create_readable_pipe(void)
{
	TRY(pipe(pipe_fds));
	write_byte(pipe_fds[1]);
	return pipe_fds[0];
}

PATH(path_pipe_write, "pipe-write")
{
	TRY(pipe(pipe_fds));
	while (next_sample()) {
		MEASURE(write(pipe_fds[1], io_buffer, IO_SIZE));
		TRY(read(pipe_fds[0], io_buffer, IO_SIZE));
	}
}

PATH(path_pipe_read, "pipe-read")
{
	TRY(pipe(pipe_fds));
	while (next_sample()) {
		TRY(write(pipe_fds[1], io_buffer, IO_SIZE));
		MEASURE(read(pipe_fds[0], io_buffer, IO_SIZE));
	}
}

PATH(path_poll, "poll")
{
	struct pollfd request = { .fd = create_readable_pipe(), .events = POLLIN };

	while (next_sample())
		MEASURE(poll(&request, 1, -1));
}

PATH(path_select, "select")
{
	int fd = create_readable_pipe();
	fd_set readable;

	FD_ZERO(&readable);
	FD_SET(fd, &readable);
	while (next_sample())
		MEASURE(select(fd + 1, &readable, NULL, NULL, NULL));
}

PATH(path_epoll_ctl, "epoll-ctl")
{
	int epoll_fd = (int)REQUIRE(epoll_create1(0)), fd = create_readable_pipe();
	struct epoll_event event = { .events = EPOLLIN };

	while (next_sample()) {
		MEASURE(epoll_ctl(epoll_fd, EPOLL_CTL_ADD, fd, &event));
		TRY(epoll_ctl(epoll_fd, EPOLL_CTL_DEL, fd, NULL));
	}
}

/* A write makes the pipe ready, and epoll_wait() reports it. */
PATH(path_epoll_wait, "epoll-wait")
{
	int epoll_fd = (int)REQUIRE(epoll_create1(0));
	struct epoll_event event = { .events = EPOLLIN | EPOLLET };

	TRY(pipe(pipe_fds));
	TRY(epoll_ctl(epoll_fd, EPOLL_CTL_ADD, pipe_fds[0], &event));
	while (next_sample()) {
		MEASURE((write_byte(pipe_fds[1]), epoll_wait(epoll_fd, &event, 1, -1)));
		read_byte(pipe_fds[0]);
	}
}

PATH(path_eventfd_write, "eventfd-write")
{
	int fd = (int)REQUIRE(eventfd(0, 0));

	while (next_sample())
		MEASURE(eventfd_write(fd, 1));
}

PATH(path_eventfd_read, "eventfd-read")
{
	int fd = (int)REQUIRE(eventfd(0, 0));
	eventfd_t value;

	while (next_sample()) {
		TRY(eventfd_write(fd, 1));
		MEASURE(eventfd_read(fd, &value));
	}
}

static long call_futex(int operation, int value)
{
	return syscall(SYS_futex, &futex_word, operation, value, NULL);
}

static void *wait_forever(void *unused)
{
	for (;;)
		call_futex(FUTEX_WAIT_PRIVATE, 0);
	return unused;
}

static void *stay_runnable(void *unused)
{
	TRY(sched_setscheduler(0, SCHED_OTHER, &(struct sched_param){ 0 }));
	for (;;)
		sched_yield();
	return unused;
}

/* The waiter has this thread's priority, so it runs only when this one yields. */
static void start_waiter(void)
{
	pthread_t thread;

	REQUIRE(call_futex(FUTEX_WAKE_PRIVATE, 1));
	/* Enqueueing a second runnable task costs more than a third, and a worker may be one. */
	for (int i = 0; i < 2; i++)
		CHECK(!pthread_create(&thread, NULL, stay_runnable, NULL), "cannot start a thread");
	CHECK(!pthread_create(&thread, NULL, wait_forever, NULL), "cannot start a thread");
	sched_yield();
}

PATH(path_futex_wake, "futex-wake")
{
	start_waiter();
	while (next_sample()) {
		MEASURE(call_futex(FUTEX_WAKE_PRIVATE, 1));
		sched_yield();
	}
}

/* The other thread returns from one wait and blocks in the next. */
PATH(path_futex_wait, "futex-wait")
{
	start_waiter();
	while (next_sample()) {
		TRY(call_futex(FUTEX_WAKE_PRIVATE, 1));
		MEASURE(sched_yield());
	}
}
