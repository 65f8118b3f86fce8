/* SPDX-License-Identifier: GPL-2.0-only */
/* A model of a level-1 instruction cache, run for several placements of the kernel's code. */
#ifndef KXLAB_ICACHE_H
#define KXLAB_ICACHE_H

#include <stdint.h>
#include <stdio.h>

/* The bytes that one block of code is fetched from. */
struct fetch {
	uint64_t start, end;
	uint64_t host_offsets[2]; /* host less guest address, for its first and last page */
	const uint64_t *shifts; /* one for each placement; nullptr until first use */
	bool is_kernel;
};

/* `geometry` is SIZE:WAYS:LINE, and `layout` a file from harness/kxlab/guest/layout.py. */
[[nodiscard]] bool icache_open(const char *geometry, const char *layout);

/* Sets the address of _stext. It must be called before icache_fetch(). */
void icache_set_text_start(uint64_t text);

void icache_fetch(struct fetch *fetch);

/* Writes the misses since the last call. */
void icache_write_misses(FILE *output);

#endif
