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

/* The switch probe compiles this file into the kernel, which has no errno. */
#ifndef __KERNEL__
#define ARCH_HAS_COMPAT_SYSCALL

/* An i386 system call. Like syscall(), it returns -1 and sets errno. */
static inline long arch_compat_syscall(long number, const long *arguments)
{
	register long sixth __asm__("r12") = arguments[5];

	__asm__ volatile("xchg %%r12, %%rbp; int $0x80; xchg %%r12, %%rbp"
			 : "+a"(number), "+r"(sixth)
			 : "b"(arguments[0]), "c"(arguments[1]), "d"(arguments[2]),
			   "S"(arguments[3]), "D"(arguments[4])
			 : "memory", "r8", "r9", "r10", "r11");
	if ((uint32_t)number < (uint32_t)-4095)
		return (long)(uint32_t)number;
	errno = -(int)number;
	return -1;
}
#endif
