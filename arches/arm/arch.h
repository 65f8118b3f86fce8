/* SPDX-License-Identifier: GPL-2.0-only */
/* See rootfs/guest/guest.h for what this file provides. */

/* ARMv5 has no counter that a program can read. */

static inline void arch_emit_return(void *at, uint8_t value)
{
	const uint32_t code[] = { 0xe3a00000 | value, 0xe12fff1e }; /* mov r0, #value; bx lr */

	memcpy(at, code, sizeof(code));
}
