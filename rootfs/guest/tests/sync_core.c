// SPDX-License-Identifier: GPL-2.0-only
/*
 * membarrier's SYNC_CORE commands. An emulator never runs a stale instruction, so these tests also
 * set windows, in which the harness looks for the serialising instruction itself.
 */
#include <linux/membarrier.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include "guest.h"

#define SYNC MEMBARRIER_CMD_PRIVATE_EXPEDITED_SYNC_CORE
#define REGISTER MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED_SYNC_CORE
#define ROUNDS 16

static int request_pipe[2], reply_pipe[2];
static atomic_bool ready;
static char *code;

static long membarrier(int command)
{
	return syscall(SYS_membarrier, command, 0, 0);
}

static bool is_sync_core_supported(void)
{
	return TRY(membarrier(MEMBARRIER_CMD_QUERY)) & SYNC;
}

static void require_sync_core(void)
{
	if (!is_sync_core_supported())
		skip_test("membarrier does not offer SYNC_CORE here");
}

static void expect_error(int command, int expected_errno, const char *description)
{
	CHECK(membarrier(command) == -1, "%s was accepted", description);
	CHECK(errno == expected_errno, "%s failed with \"%s\", not \"%s\"", description,
	      strerror(errno), strerror(expected_errno));
}

TEST(test_contract, "sync_core.contract")
{
	if (!is_sync_core_supported()) {
		CHECK(!get_parameter("KXLAB_SYNC_CORE", 0), "membarrier does not offer SYNC_CORE");
		expect_error(REGISTER, EINVAL, "registering for a command that is not offered");
		expect_error(SYNC, EINVAL, "a command that is not offered");
		return;
	}
	CHECK(membarrier(MEMBARRIER_CMD_QUERY) & REGISTER, "SYNC_CORE has no way to register");
	expect_error(SYNC, EPERM, "SYNC_CORE before registration");
	TRY(membarrier(REGISTER));
	TRY(membarrier(SYNC));
}

static void start_thread(void *(*body)(void *))
{
	pthread_t thread;

	TRY(pipe(request_pipe));
	TRY(pipe(reply_pipe));
	pin_to_cpu(0);
	CHECK(!pthread_create(&thread, NULL, body, NULL), "cannot start a thread");
	while (!ready)
		sleep_microseconds(1000);
}

static void request_thread_round(void)
{
	write_byte(request_pipe[1]);
	read_byte(reply_pipe[0]);
}

static void *run_rewritten_code(void *unused)
{
	pin_to_cpu(get_online_cpu_count() > 1);
	ready = true;
	for (int round = 1; round <= ROUNDS; round++) {
		read_byte(request_pipe[0]);
		int value = ((int (*)(void))code)();

		CHECK(value == round, "ran version %d of the code after %d was written", value,
		      round);
		write_byte(reply_pipe[1]);
	}
	return unused;
}

TEST(test_rewrite, "sync_core.rewrite")
{
	require_sync_core();
	TRY(membarrier(REGISTER));
	code = map_anonymous(16, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE);
	start_thread(run_rewritten_code);
	for (int round = 1; round <= ROUNDS; round++) {
		arch_emit_return(code, round);
		__builtin___clear_cache(code, code + 16);
		TRY(membarrier(SYNC));
		request_thread_round();
	}
}

/* Runs one warm-up round, so that no page fault occurs in a window. */
static void trace_rounds(const char *name, void (*round)(void), void (*before_each)(void))
{
	round();
	for (int i = 0; i < ROUNDS; i++) {
		if (before_each)
			before_each();
		window_open();
		round();
		window_close();
		window_keep(name, 1);
	}
}

static void sleep_once(long unused)
{
	(void)unused;
	sleep_microseconds(2000);
}

static void switch_through_idle(void)
{
	while (!count_switches(sleep_once, 0))
		;
}

TEST(test_borrowed_mm, "sync_core.borrowed_mm")
{
	require_sync_core();
	pin_to_cpu(0);
	trace_rounds("sync_core.unregistered", switch_through_idle, NULL);
	TRY(membarrier(REGISTER));
	trace_rounds("sync_core.registered", switch_through_idle, NULL);
}

static void *spin_on_second_cpu(void *unused)
{
	pin_to_cpu(1);
	set_fifo_priority(1);
	for (;;)
		ready = true;
	return unused;
}

/* No IPI is expected while another task runs on CPU 1. */
static void wait_for_spinning_thread(void)
{
	for (ready = false; !ready;)
		sleep_microseconds(1000);
}

static void issue_sync_core(void)
{
	TRY(membarrier(SYNC));
}

TEST(test_other_cpu, "sync_core.other_cpu")
{
	require_sync_core();
	require_two_cpus();
	TRY(membarrier(REGISTER));
	pin_to_cpu(0);
	trace_rounds("sync_core.alone", issue_sync_core, NULL);
	start_thread(spin_on_second_cpu);
	trace_rounds("sync_core.ipi", issue_sync_core, wait_for_spinning_thread);
}

static int start_pipe[2];
static const char *volatile window_name;

/* Another process on CPU 1. Its windows contain mainly the switch to the test's thread. */
static void open_windows(long unused)
{
	(void)unused;
	pin_to_cpu(1);
	for (;;) {
		read_byte(start_pipe[0]);
		window_open();
		write_byte(request_pipe[1]);
		write_byte(reply_pipe[1]);
	}
}

static void *close_windows(void *unused)
{
	pin_to_cpu(1);
	set_fifo_priority(1);
	ready = true;
	for (;;) {
		read_byte(request_pipe[0]);
		window_close();
		window_keep(window_name, 1);
	}
	return unused;
}

static void trace_switch_back(const char *name, bool after_membarrier)
{
	window_name = name;
	for (int i = 0; i < ROUNDS; i++) {
		if (after_membarrier)
			issue_sync_core();
		write_byte(start_pipe[1]);
		read_byte(reply_pipe[0]);
	}
}

TEST(test_switch_back, "sync_core.switch_back")
{
	require_sync_core();
	require_two_cpus();
	TRY(membarrier(REGISTER));
	TRY(pipe(start_pipe));
	start_thread(close_windows);
	pid_t opener_pid = spawn_process(open_windows, 0);

	trace_switch_back("warm-up", false);
	trace_switch_back("sync_core.undisturbed", false);
	trace_switch_back("sync_core.deferred", true);
	kill_process(opener_pid);
}
