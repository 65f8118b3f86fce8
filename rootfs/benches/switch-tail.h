/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * Kernel code. harness/kxlab/run/bench/probe.py puts it into kernel/sched/core.c, after the
 * architecture's arch.h, and KXLAB_PROBE right after switch_to().
 */
#include <linux/moduleparam.h>

static unsigned long long kxlab_switches, kxlab_tail, kxlab_own;
core_param(kxlab_switches, kxlab_switches, ullong, 0444);
core_param(kxlab_tail, kxlab_tail, ullong, 0444);
core_param(kxlab_own, kxlab_own, ullong, 0444);

/* A second, back-to-back reading measures the probe's own overhead. */
static __always_inline void kxlab_probe_end(const u64 *start)
{
	u64 end = arch_counter();
	u64 second_end = arch_counter();

	if (raw_smp_processor_id() == 0) {
		kxlab_switches++;
		kxlab_tail += end - *start;
		kxlab_own += second_end - end;
	}
}

/* The probe ends with its scope, so it need not know what is called there, or how. */
#define KXLAB_PROBE u64 kxlab_start __attribute__((__cleanup__(kxlab_probe_end))) = arch_counter()
