/* SPDX-License-Identifier: GPL-2.0-only */
/* See rootfs/guest/guest.h for what this file provides. */

#define ARCH_COUNTER "cntvct_el0"

static inline uint64_t arch_counter(void)
{
	uint64_t now;

	__asm__ volatile("isb; mrs %0, cntvct_el0" : "=r"(now) : : "memory");
	return now;
}

static inline void arch_emit_return(void *at, uint8_t value)
{
	const uint32_t code[] = { 0x52800000 | value << 5, 0xd65f03c0 }; /* mov w0, #value; ret */

	memcpy(at, code, sizeof(code));
}
