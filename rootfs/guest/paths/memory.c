// SPDX-License-Identifier: GPL-2.0-only
/* Mappings and page faults. */
#include <sys/mman.h>

#include "path.h"

/* Fixed and aligned, so that the page tables and the neighbouring mappings are always the same. */
#define AREA ((char *)0x50000000)
#define READ_WRITE (PROT_READ | PROT_WRITE)

static size_t page_size;

static long map_page(int index, int flags, int fd)
{
	return (long)mmap(AREA + index * page_size, page_size, READ_WRITE,
			  flags | MAP_FIXED | (fd < 0 ? MAP_ANONYMOUS : 0), fd, 0);
}

/* The fault is in the last instructions of a block, so the plugin counts it exactly. */
__attribute__((noinline)) static int write_area(void)
{
	return *(volatile char *)AREA = 1;
}

__attribute__((noinline)) static int read_area(void)
{
	return *(volatile unsigned char *)AREA;
}

/* Maps a page near AREA, which keeps their page table allocated. */
static void prepare_area(void)
{
	page_size = (size_t)getpagesize();
	*(volatile char *)TRY(map_page(8, MAP_PRIVATE, -1)) = 1;
}

static void measure_faults(int flags, int fd, int (*access_area)(void))
{
	prepare_area();
	while (next_sample()) {
		TRY(map_page(0, flags, fd));
		MEASURE(access_area());
		TRY(munmap(AREA, page_size));
	}
}

static void measure_mappings(int fd)
{
	int flags = MAP_PRIVATE | (fd < 0 ? MAP_ANONYMOUS : 0);

	prepare_area();
	while (next_sample())
		TRY(munmap((void *)MEASURE(mmap(NULL, page_size, READ_WRITE, flags, fd, 0)),
			   page_size));
}

PATH(path_mmap, "mmap")
{
	measure_mappings(-1);
}

PATH(path_mmap_file, "mmap-file")
{
	measure_mappings(create_file("file", IO_SIZE));
}

PATH(path_munmap, "munmap")
{
	prepare_area();
	while (next_sample()) {
		TRY(map_page(0, MAP_PRIVATE, -1));
		write_area();
		MEASURE(munmap(AREA, page_size));
	}
}

PATH(path_munmap_untouched, "munmap-untouched")
{
	prepare_area();
	while (next_sample()) {
		TRY(map_page(0, MAP_PRIVATE, -1));
		MEASURE(munmap(AREA, page_size));
	}
}

PATH(path_mprotect, "mprotect")
{
	prepare_area();
	TRY(map_page(0, MAP_PRIVATE, -1));
	write_area();
	while (next_sample()) {
		MEASURE(mprotect(AREA, page_size, PROT_READ));
		TRY(mprotect(AREA, page_size, READ_WRITE));
	}
}

PATH(path_mremap, "mremap")
{
	prepare_area();
	char *destination = AREA + 4 * page_size;

	while (next_sample()) {
		TRY(map_page(0, MAP_PRIVATE, -1));
		write_area();
		MEASURE(mremap(AREA, page_size, page_size, MREMAP_MAYMOVE | MREMAP_FIXED,
			       destination));
		TRY(munmap(destination, page_size));
	}
}

PATH(path_brk, "brk")
{
	char *end = sbrk(0);
	int size = getpagesize();

	while (next_sample()) {
		MEASURE(brk(end + size));
		TRY(brk(end));
	}
}

PATH(path_madvise, "madvise")
{
	prepare_area();
	TRY(map_page(0, MAP_PRIVATE, -1));
	REQUIRE(madvise(AREA, page_size, MADV_DONTNEED));
	while (next_sample()) {
		write_area();
		MEASURE(madvise(AREA, page_size, MADV_DONTNEED));
	}
}

PATH(path_fault_anonymous, "fault-anonymous")
{
	measure_faults(MAP_PRIVATE, -1, write_area);
}

PATH(path_fault_zero, "fault-zero")
{
	measure_faults(MAP_PRIVATE, -1, read_area);
}

PATH(path_fault_file, "fault-file")
{
	measure_faults(MAP_PRIVATE, create_file("file", IO_SIZE), read_area);
}

PATH(path_fault_file_write, "fault-file-write")
{
	measure_faults(MAP_SHARED, create_file("file", IO_SIZE), write_area);
}

PATH(path_fault_file_cow, "fault-file-cow")
{
	measure_faults(MAP_PRIVATE, create_file("file", IO_SIZE), write_area);
}

/* A write to a present, write-protected page, which is copied. */
PATH(path_fault_cow, "fault-cow")
{
	int fd = create_file("file", IO_SIZE);

	prepare_area();
	while (next_sample()) {
		TRY(map_page(0, MAP_PRIVATE, fd));
		read_area();
		MEASURE(write_area());
		TRY(munmap(AREA, page_size));
	}
}
