/* SPDX-License-Identifier: GPL-2.0-only */
/* See rootfs/guest/guest.h for what this file provides. */

#define ARCH_COUNTER "rdtime"

static inline uint64_t arch_counter(void)
{
	uint64_t now;

	__asm__ volatile("rdtime %0" : "=r"(now) : : "memory");
	return now;
}

static inline void arch_emit_return(void *at, uint8_t value)
{
	const uint32_t code[] = { 0x00000513 | value << 20, 0x00008067 }; /* li a0, value; ret */

	memcpy(at, code, sizeof(code));
}
