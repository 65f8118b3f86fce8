// SPDX-License-Identifier: GPL-2.0-only
/*
 * Linked into BusyBox in place of glibc's own function, which scales its limit by the size of the
 * stack. In a static sparc64 program with four or more arguments that limit is far too low, and
 * execvp() then fails with ENAMETOOLONG: "timeout 1 uname -m" cannot start uname.
 */
#include <stddef.h>

int __libc_alloca_cutoff(size_t size);

int __libc_alloca_cutoff(size_t size)
{
	return size <= 64 * 1024;
}
