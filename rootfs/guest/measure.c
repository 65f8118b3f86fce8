// SPDX-License-Identifier: GPL-2.0-only
/* Measures the whole machine while one command runs. KXLAB_BENCH names the result. */
#include <sys/wait.h>

#include "guest.h"
#include "timed.h"

#define EXIT_NOT_FOUND 127
#define EXIT_SIGNAL 128

/* Writing to the console would cost more than many workloads, so output is buffered. */
static FILE *output_buffers[2];

static int run_command(char **command)
{
	pid_t pid = (pid_t)TRY(fork());
	int status;

	if (!pid) {
		dup2(fileno(output_buffers[0]), STDOUT_FILENO);
		dup2(fileno(output_buffers[1]), STDERR_FILENO);
		execvp(command[0], command);
		fprintf(stderr, "cannot run %s: %s\n", command[0], strerror(errno));
		_exit(EXIT_NOT_FOUND);
	}
	TRY(waitpid(pid, &status, 0));
	return WIFSIGNALED(status) ? EXIT_SIGNAL + WTERMSIG(status) : WEXITSTATUS(status);
}

static int count_command(const char *name, const char *unit, long operations, char **command)
{
	counting_begin(name);
	window_open();
	int status = run_command(command);

	window_close();
	if (status)
		return status;
	window_keep(name, operations);
	window_open();
	window_close();
	window_keep(name, 0);
	counting_end(name, unit);
	return 0;
}

static int time_command(const char *name, const char *unit, long operations, char **command)
{
	timed_begin();
	int status = run_command(command);

	if (!status)
		timed_end(name, unit, operations);
	return status;
}

static void copy_output(FILE *source, FILE *destination)
{
	char bytes[4096];
	ssize_t size;

	TRY(lseek(fileno(source), 0, SEEK_SET));
	while ((size = read(fileno(source), bytes, sizeof(bytes))) > 0)
		fwrite(bytes, 1, size, destination);
	fflush(destination);
}

int measure_command(int argc, char **argv)
{
	const char *name = getenv("KXLAB_BENCH"), *unit = getenv("KXLAB_UNIT");
	/* The script may have redirected stdout, and facts must reach the harness. */
	FILE *output = fdopen((int)TRY(dup(STDOUT_FILENO)), "w");
	char *parse_end = NULL;
	long operations = argc > 1 ? strtol(argv[0], &parse_end, 10) : 0;

	CHECK(name && unit && dup2(REPORT_FD, STDOUT_FILENO) >= 0,
	      "--measure works only in a script that `kxlab bench` runs");
	CHECK(operations > 0 && !*parse_end, "usage: --measure OPERATIONS COMMAND...");
	output_buffers[0] = tmpfile();
	output_buffers[1] = tmpfile();
	CHECK(output && output_buffers[0] && output_buffers[1],
	      "cannot buffer the command's output: %s", strerror(errno));
	mark_init();
	/* Init may still be printing the script's earlier output. */
	sleep_microseconds(200000);
	int status = (get_parameter("KXLAB_TIMED", 0) ? time_command : count_command)(
		name, unit, operations, argv + 1);

	copy_output(output_buffers[0], output);
	copy_output(output_buffers[1], stderr);
	fclose(output);
	return status;
}
