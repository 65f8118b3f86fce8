// SPDX-License-Identifier: GPL-2.0-only
/* Processes and threads. A child has its parent's priority, and runs once the parent blocks. */
#include <link.h>
#include <sched.h>
#include <stddef.h>
#include <sys/wait.h>

#include "path.h"

#define THREAD_FLAGS \
	(CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_SIGHAND | CLONE_THREAD | CLONE_SYSVSEM)

static char child_stack[16384] __attribute__((aligned(16384)));

static int exit_task(void *unused)
{
	(void)unused;
	return 0;
}

static pid_t fork_exiting_child(void)
{
	return clone(exit_task, child_stack + sizeof(child_stack), SIGCHLD, NULL);
}

PATH(path_fork, "fork")
{
	reserve_pid_node();
	while (next_sample()) {
		wait_for_deferred_work();
		reap_process(MEASURE(fork_exiting_child()));
	}
}

/* The child starts and exits, and the parent reaps it. */
PATH(path_exit, "exit")
{
	reserve_pid_node();
	while (next_sample()) {
		wait_for_deferred_work();
		pid_t pid = (pid_t)TRY(fork_exiting_child());

		MEASURE(waitpid(pid, NULL, 0));
	}
}

static void exit_immediately(void)
{
	_exit(EXIT_SUCCESS);
}

/* Copies this program to `name`, with an entry point that skips the C library's start-up. */
static void create_program(const char *name)
{
	int source = (int)REQUIRE(open("/proc/self/exe", O_RDONLY)), fd = create_file(name, 0);
	ElfW(Addr) entry = (ElfW(Addr))exit_immediately;
	ssize_t size;

	while ((size = TRY(read(source, child_stack, sizeof(child_stack)))))
		TRY(write(fd, child_stack, size));
	TRY(pwrite(fd, &entry, sizeof(entry), offsetof(ElfW(Ehdr), e_entry)));
	close(fd);
}

static int exec_program(void *name)
{
	char *arguments[] = { name, NULL };

	return execve(name, arguments, arguments + 1);
}

static int run_program(char *name)
{
	int status;

	TRY(clone(exec_program, child_stack + sizeof(child_stack), CLONE_VM | CLONE_VFORK | SIGCHLD,
		  name));
	TRY(wait(&status));
	return status ? -1 : 0;
}

/* vfork(), execve() of a static program, its exit, and wait(). */
PATH(path_exec, "exec")
{
	create_program("program");
	/* On i386, _exit() needs the C library's start-up. */
	REQUIRE(run_program("program"));
	reserve_pid_node();
	while (next_sample()) {
		wait_for_deferred_work();
		MEASURE(run_program("program"));
	}
}

static int create_thread(void)
{
	return clone(exit_task, child_stack + sizeof(child_stack), THREAD_FLAGS, NULL);
}

PATH(path_thread_create, "thread-create")
{
	reserve_pid_node();
	while (next_sample()) {
		wait_for_deferred_work();
		MEASURE(create_thread());
		sched_yield();
	}
}

PATH(path_thread_exit, "thread-exit")
{
	reserve_pid_node();
	while (next_sample()) {
		wait_for_deferred_work();
		TRY(create_thread());
		MEASURE(sched_yield());
	}
}

PATH(path_sched_yield, "sched-yield")
{
	while (next_sample())
		MEASURE(sched_yield());
}
