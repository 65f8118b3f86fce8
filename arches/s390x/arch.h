/* SPDX-License-Identifier: GPL-2.0-only */
/* See rootfs/guest/guest.h for what this file provides. */

#define ARCH_COUNTER "stckf"

static inline uint64_t arch_counter(void)
{
	uint64_t now;

	__asm__ volatile("stckf %0" : "=Q"(now) : : "cc", "memory");
	return now;
}

static inline void arch_emit_return(void *at, uint8_t value)
{
	const uint8_t code[] = { 0xa7, 0x29, 0, value, 0x07, 0xfe }; /* lghi %r2, value; br %r14 */

	memcpy(at, code, sizeof(code));
}
