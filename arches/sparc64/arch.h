/* SPDX-License-Identifier: GPL-2.0-only */
/* See rootfs/guest/guest.h for what this file provides. */

#define ARCH_COUNTER "%tick"

static inline uint64_t arch_counter(void)
{
	uint64_t now;

	__asm__ volatile("rd %%tick, %0" : "=r"(now) : : "memory");
	return now;
}

static inline void arch_emit_return(void *at, uint8_t value)
{
	const uint32_t code[] = { 0x81c3e008, 0x90102000 | value }; /* retl; mov value, %o0 */

	memcpy(at, code, sizeof(code));
}

/* A signal frame holds only the halves of the register file that the task has written to. */
#define ARCH_HAS_PARTIAL_FPU_STATE

static inline void arch_dirty_fpu(void)
{
	__asm__ volatile("fmovd %f0, %f0; fmovd %f32, %f32");
}
