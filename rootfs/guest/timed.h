/* SPDX-License-Identifier: GPL-2.0-only */
/* Times a benchmark by the guest's clock, and reads its PMU if it has one. A boot is one sample. */
#ifndef KXLAB_TIMED_H
#define KXLAB_TIMED_H

/* Called by bench() instead of counting when KXLAB_TIMED is set. */
void bench_timed(const char *name, const char *unit, int per_round, void (*run)(long rounds));

/* For a workload: one process calls both, and the interval is measured on all CPUs. */
void timed_begin(void);
void timed_end(const char *name, const char *unit, long operations);

/* For a benchmark that reads its own clock. `scale` is the unit of `time`, such as "ticks". */
void timed_report(const char *name, const char *unit, const char *scale, double time);

#endif
