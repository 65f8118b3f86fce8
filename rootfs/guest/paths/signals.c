// SPDX-License-Identifier: GPL-2.0-only
/* Signals. */
#include <signal.h>

#include "path.h"

static void ignore_signal(int signal_number)
{
	(void)signal_number;
}

static const struct sigaction action = { .sa_handler = ignore_signal };

/* Returns the set of SIGUSR1, which is then blocked and has a handler. */
static sigset_t block_signal(void)
{
	sigset_t signals;

	sigemptyset(&signals);
	sigaddset(&signals, SIGUSR1);
	TRY(sigaction(SIGUSR1, &action, NULL));
	TRY(sigprocmask(SIG_BLOCK, &signals, NULL));
	return signals;
}

PATH(path_sigaction, "sigaction")
{
	struct sigaction previous;

	while (next_sample())
		MEASURE(sigaction(SIGUSR1, &action, &previous));
}

PATH(path_sigprocmask, "sigprocmask")
{
	sigset_t signals = block_signal(), previous;

	while (next_sample()) {
		TRY(sigprocmask(SIG_UNBLOCK, &signals, NULL));
		MEASURE(sigprocmask(SIG_BLOCK, &signals, &previous));
	}
}

PATH(path_kill, "kill")
{
	sigset_t signals = block_signal();
	pid_t pid = getpid();

	reserve_pid_node();
	while (next_sample()) {
		MEASURE(kill(pid, SIGUSR1));
		TRY(sigwaitinfo(&signals, NULL));
	}
}

/* From tgkill() through the handler to sigreturn(). */
PATH(path_signal, "signal")
{
	pid_t pid = getpid();

	reserve_pid_node();
	TRY(sigaction(SIGUSR1, &action, NULL));
#ifdef ARCH_HAS_PARTIAL_FPU_STATE
	arch_dirty_fpu();
#endif
	while (next_sample())
		MEASURE(syscall(SYS_tgkill, pid, pid, SIGUSR1));
}
