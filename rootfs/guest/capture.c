// SPDX-License-Identifier: GPL-2.0-only
/*
 * Copies a command's output to this process's own streams, through pipes. If those streams were
 * the command's, and are files, opening /dev/stdout or /dev/stderr would truncate them.
 */
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sys/ioctl.h>
#include <sys/wait.h>

#include "guest.h"

#define STREAM_COUNT 2
#define EXIT_NOT_FOUND 127
#define EXIT_SIGNAL 128

static void ignore_signal(int signal_number)
{
	(void)signal_number;
}

/* Copies what each pipe holds now, and stops polling a pipe that has no writer left. */
static void copy_pending_output(struct pollfd *pipes)
{
	FILE *streams[STREAM_COUNT] = { stdout, stderr };
	static char bytes[4096];

	for (int i = 0; i < STREAM_COUNT; i++) {
		int pending_size = 0;
		ssize_t size;

		if (pipes[i].fd < 0)
			continue;
		TRY(ioctl(pipes[i].fd, FIONREAD, &pending_size));
		if (!pending_size && pipes[i].revents & POLLHUP)
			pipes[i].fd = -1;
		for (; pending_size > 0; pending_size -= (int)size) {
			size = TRY(read(pipes[i].fd, bytes, sizeof(bytes)));
			fwrite(bytes, 1, size, streams[i]);
		}
		fflush(streams[i]);
	}
}

/* A process that the command left running must not get SIGPIPE, or block on a full pipe. */
static void discard_later_output(struct pollfd *pipes)
{
	if (TRY(fork()))
		return;
	int null_fd = (int)TRY(open("/dev/null", O_WRONLY | O_CLOEXEC));

	dup2(null_fd, STDOUT_FILENO);
	dup2(null_fd, STDERR_FILENO);
	while (pipes[0].fd >= 0 || pipes[1].fd >= 0)
		if (poll(pipes, STREAM_COUNT, -1) > 0)
			copy_pending_output(pipes);
	_exit(EXIT_SUCCESS);
}

int capture_command(char **command)
{
	struct sigaction on_child = { .sa_handler = ignore_signal };
	struct pollfd pipes[STREAM_COUNT];
	int pipe_fds[STREAM_COUNT][2], status;
	sigset_t sigchld_mask, previous_mask;

	for (int i = 0; i < STREAM_COUNT; i++)
		TRY(pipe2(pipe_fds[i], O_CLOEXEC));
	pid_t pid = (pid_t)TRY(fork());

	if (!pid) {
		dup2(pipe_fds[0][1], STDOUT_FILENO);
		dup2(pipe_fds[1][1], STDERR_FILENO);
		execvp(command[0], command);
		fprintf(stderr, "cannot run %s: %s\n", command[0], strerror(errno));
		_exit(EXIT_NOT_FOUND);
	}
	for (int i = 0; i < STREAM_COUNT; i++) {
		close(pipe_fds[i][1]);
		pipes[i] = (struct pollfd){ .fd = pipe_fds[i][0], .events = POLLIN };
	}
	sigemptyset(&sigchld_mask);
	sigaddset(&sigchld_mask, SIGCHLD);
	sigprocmask(SIG_BLOCK, &sigchld_mask, &previous_mask);
	sigaction(SIGCHLD, &on_child, NULL);
	while (!TRY(waitpid(pid, &status, WNOHANG)))
		if (ppoll(pipes, STREAM_COUNT, NULL, &previous_mask) > 0)
			copy_pending_output(pipes);
	copy_pending_output(pipes);
	discard_later_output(pipes);
	return WIFSIGNALED(status) ? EXIT_SIGNAL + WTERMSIG(status) : WEXITSTATUS(status);
}
