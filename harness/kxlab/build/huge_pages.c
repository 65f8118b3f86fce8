// SPDX-License-Identifier: GPL-2.0-only
/*
 * Preloaded into builds. GCC maps its garbage-collected heap itself, and where transparent huge
 * pages require madvise(), it spends a tenth of its time in page faults and TLB misses.
 */
#define _GNU_SOURCE /* NOLINT: the C library's name */
#include <errno.h>
#include <sys/mman.h>

constexpr size_t HUGE_PAGE_SIZE = 2 << 20;

/* On other platforms, mmap64 is undefined or is an alias of mmap. */
#if defined(__GLIBC__) && defined(__LP64__)
void *mmap(void *addr, size_t len, int prot, int flags, int fd, off_t offset)
{
	void *mapping = mmap64(addr, len, prot, flags, fd, offset);
	int saved_errno = errno;

	if (mapping != MAP_FAILED && (flags & MAP_ANONYMOUS) && len >= HUGE_PAGE_SIZE)
		madvise(mapping, len, MADV_HUGEPAGE);
	errno = saved_errno;
	return mapping;
}
#endif
