// SPDX-License-Identifier: GPL-2.0-only
/*
 * Runs a plan and reports in KTAP. The plan (/kxlab/plan or argv[1]) has one step per line:
 *	NAME=VALUE	sets the environment of later steps
 *	NAME		runs a built-in test
 *	NAME PATH	runs a program
 * For --measure, --capture and --prepare-root, see measure.c, capture.c and root.c.
 */
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <sys/wait.h>

#include "guest.h"
#include "ktap.h"

#define MAX_STEPS 4096
#define EXIT_NOT_FOUND 127

static struct test *tests;

void register_test(struct test *test)
{
	test->next = tests;
	tests = test;
}

__attribute__((noreturn)) static void exec_step(const char *name, const char *path, int output)
{
	setsid();
	dup2((int)TRY(open("/dev/null", O_RDONLY | O_CLOEXEC)), STDIN_FILENO);
	dup2(output, STDOUT_FILENO);
	dup2(output, STDERR_FILENO);
	if (path) {
		if (getenv("KXLAB_BENCH")) {
			dup2(STDOUT_FILENO, REPORT_FD);
			mark_kernel_text();
		}
		execl(path, path, NULL);
		printf("cannot run %s: %s\n", path, strerror(errno));
		exit(EXIT_NOT_FOUND);
	}
	for (struct test *test = tests; test; test = test->next) {
		if (!strcmp(test->name, name)) {
			test->run();
			exit(EXIT_SUCCESS);
		}
	}
	fail_test("no test is called %s", name);
}

static void ignore_signal(int signal_number)
{
	(void)signal_number;
}

/* Relays output until `pid` exits, not until EOF: its descendants may keep the pipe open. */
static int relay_output(pid_t pid, int input)
{
	struct pollfd readable = { .fd = input, .events = POLLIN };
	sigset_t sigchld_mask, previous_mask;
	char bytes[4096];
	ssize_t size;
	int status;

	sigemptyset(&sigchld_mask);
	sigaddset(&sigchld_mask, SIGCHLD);
	sigprocmask(SIG_BLOCK, &sigchld_mask, &previous_mask);
	while (!TRY(waitpid(pid, &status, WNOHANG))) {
		if (ppoll(&readable, 1, NULL, &previous_mask) < 1)
			continue;
		size = read(input, bytes, sizeof(bytes));
		if (size > 0)
			ktap_write_output(bytes, size);
		else
			readable.fd = -1;
	}
	sigprocmask(SIG_SETMASK, &previous_mask, NULL);
	kill(-pid, SIGKILL);
	fcntl(input, F_SETFL, O_NONBLOCK);
	while ((size = read(input, bytes, sizeof(bytes))) > 0)
		ktap_write_output(bytes, size);
	ktap_write_output(bytes, 0);
	return status;
}

static void run_step(int step_number, char *name)
{
	char *path = strchr(name, ' ');
	char label[256];
	int pipe_fds[2];

	if (path)
		*path++ = '\0';
	ktap_printf("# run %s", name);
	snprintf(label, sizeof(label), "run %s", name);
	emit_mark(label);
	TRY(pipe2(pipe_fds, O_CLOEXEC));
	pid_t pid = (pid_t)TRY(fork());

	if (!pid)
		exec_step(name, path, pipe_fds[1]);
	close(pipe_fds[1]);
	int status = relay_output(pid, pipe_fds[0]);

	close(pipe_fds[0]);
	if (WIFSIGNALED(status))
		ktap_printf("not ok %d %s # signal %d", step_number, name, WTERMSIG(status));
	else if (WEXITSTATUS(status) == EXIT_SKIP)
		ktap_printf("ok %d %s # SKIP", step_number, name);
	else if (WEXITSTATUS(status))
		ktap_printf("not ok %d %s # exit %d", step_number, name, WEXITSTATUS(status));
	else
		ktap_printf("ok %d %s", step_number, name);
}

static bool is_setting(const char *step)
{
	return step[strcspn(step, "= ")] == '=';
}

static void run_plan(const char *path)
{
	/* Aligned, so that the pages that fork() copies do not vary with a short plan's length. */
	static _Alignas(4096) char text[1 << 20], *steps[MAX_STEPS];
	int step_count = 0, test_count = 0, step_number = 0;

	CHECK(read_file(path, text, sizeof(text)), "cannot read %s: %s", path, strerror(errno));
	for (char *step = strtok(text, "\n"); step && step_count < MAX_STEPS;
	     step = strtok(NULL, "\n")) {
		steps[step_count++] = step;
		test_count += !is_setting(step);
	}
	ktap_printf("KTAP version 1");
	ktap_printf("1..%d", test_count);
	for (int i = 0; i < step_count; i++) {
		if (is_setting(steps[i]))
			putenv(steps[i]);
		else
			run_step(++step_number, steps[i]);
	}
}

int main(int argc, char **argv)
{
	/* As init, the arguments are the unrecognised kernel command-line parameters. */
	bool is_init = getpid() == 1;
	struct sigaction on_child = { .sa_handler = ignore_signal, .sa_flags = SA_RESTART };
	char tainted[32] = "unknown";

	setvbuf(stdout, NULL, _IOLBF, 0);
	if (!is_init && argc > 1 && !strcmp(argv[1], "--measure"))
		return measure_command(argc - 2, argv + 2);
	if (!is_init && argc > 2 && !strcmp(argv[1], "--capture"))
		return capture_command(argv + 2);
	if (!is_init && argc > 1 && !strcmp(argv[1], "--prepare-root")) {
		prepare_root();
		return 0;
	}
	if (is_init)
		prepare_root();
	setenv("PATH", "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", 1);
	sigaction(SIGCHLD, &on_child, NULL);
	ktap_open();
	mark_init();
	run_plan(!is_init && argc > 1 ? argv[1] : "/kxlab/plan");
	emit_mark("finish");
	read_file("/proc/sys/kernel/tainted", tainted, sizeof(tainted));
	ktap_printf("# end tainted=%s", tainted);
	/* Not every machine can power off. The harness kills QEMU once it has the closing record. */
	if (is_init)
		for (;;)
			pause();
	return 0;
}
