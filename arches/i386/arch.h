/* SPDX-License-Identifier: GPL-2.0-only */
/* See rootfs/guest/guest.h for what this file provides. */

#define ARCH_COUNTER "rdtsc"

static inline uint64_t arch_counter(void)
{
	uint32_t low, high;

	__asm__ volatile("lfence; rdtsc" : "=a"(low), "=d"(high) : : "memory");
	return (uint64_t)high << 32 | low;
}

static inline void arch_emit_return(void *at, uint8_t value)
{
	const uint8_t code[] = { 0xb8, value, 0, 0, 0, 0xc3 }; /* mov $value, %eax; ret */

	memcpy(at, code, sizeof(code));
}
