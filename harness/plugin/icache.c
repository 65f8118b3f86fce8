// SPDX-License-Identifier: GPL-2.0-only
/*
 * Set-associative, with true LRU and no prefetch. The virtual address selects the set. User lines
 * are tagged by their host address, so that processes share the lines of a shared library only.
 */
#include "icache.h"

#include <inttypes.h>
#include <stdlib.h>

constexpr uint64_t MAX_PLACEMENTS = 32;
constexpr uint64_t MIN_PAGE_SIZE = 4096;

/* From `offset` into the kernel's text until the next segment, code moves by `shifts`. */
struct segment {
	uint64_t offset;
	uint64_t shifts[MAX_PLACEMENTS];
};

static const struct segment unshifted;
static struct segment *segments;
static uint64_t segment_count, placement_count, text_start, text_size;
static uint64_t upper_start; /* KernelAddresses.upper_start in harness/kxlab/guest/layout.py */
static uint64_t set_count, way_count, line_bits;
static uint64_t *tags; /* by placement and set, the most recently used first; 0 is empty */
static uint64_t misses[MAX_PLACEMENTS][2];

static bool read_number(FILE *file, uint64_t *number)
{
	return fread(number, sizeof(*number), 1, file) == 1;
}

static bool read_layout(FILE *file)
{
	if (!read_number(file, &text_size) || !read_number(file, &upper_start) ||
	    !read_number(file, &placement_count) || !read_number(file, &segment_count) ||
	    !placement_count || placement_count > MAX_PLACEMENTS)
		return false;
	segments = calloc(segment_count + 1, sizeof(*segments));
	for (uint64_t i = 1; segments && i <= segment_count; i++) {
		if (!read_number(file, &segments[i].offset) ||
		    fread(segments[i].shifts, sizeof(uint64_t), placement_count, file) !=
			    placement_count)
			return false;
	}
	return segments;
}

bool icache_open(const char *geometry, const char *layout)
{
	char *parse_end;
	uint64_t size = strtoull(geometry, &parse_end, 10);

	way_count = *parse_end ? strtoull(parse_end + 1, &parse_end, 10) : 0;
	uint64_t line = *parse_end ? strtoull(parse_end + 1, &parse_end, 10) : 0;

	if (!way_count || !line)
		return false;
	set_count = size / way_count / line;
	line_bits = __builtin_ctzll(line);
	if (__builtin_popcountll(set_count) != 1 || __builtin_popcountll(line) != 1)
		return false;
	FILE *file = fopen(layout, "re");

	if (!file)
		return false;
	if (read_layout(file))
		tags = calloc(placement_count * set_count * way_count, sizeof(*tags));
	fclose(file);
	return tags;
}

void icache_set_text_start(uint64_t text)
{
	text_start = text;
}

static void classify_fetch(struct fetch *fetch)
{
	uint64_t offset = fetch->start - text_start, low = 0, high = segment_count + 1;

	fetch->is_kernel = offset < text_size || fetch->start >= upper_start;
	while (high - low > 1) {
		uint64_t middle = (low + high) / 2;

		*(segments[middle].offset <= offset ? &low : &high) = middle;
	}
	fetch->shifts = offset < text_size ? segments[low].shifts : unshifted.shifts;
}

/* Makes `tag` the set's most recent line, and returns whether it was a hit. */
static inline bool access_set(uint64_t *set, uint64_t tag)
{
	uint64_t displaced_tag = tag;

	for (uint64_t way = 0; way < way_count; way++) {
		uint64_t current_tag = set[way];

		set[way] = displaced_tag;
		if (current_tag == tag)
			return true;
		displaced_tag = current_tag;
	}
	return false;
}

void icache_fetch(struct fetch *fetch)
{
	if (!fetch->shifts)
		classify_fetch(fetch);
	for (uint64_t placement = 0; placement < placement_count; placement++) {
		uint64_t shift = fetch->shifts[placement];
		uint64_t *cache = tags + placement * set_count * way_count;
		uint64_t last = (fetch->end - 1 + shift) >> line_bits;

		for (uint64_t line = (fetch->start + shift) >> line_bits; line <= last; line++) {
			uint64_t address = line << line_bits;

			if (!fetch->is_kernel)
				address += fetch->host_offsets[(address ^ fetch->start) >=
							       MIN_PAGE_SIZE];
			if (!access_set(cache + (line & (set_count - 1)) * way_count, address | 1))
				misses[placement][!fetch->is_kernel]++;
		}
	}
}

void icache_write_misses(FILE *output)
{
	fputc('I', output);
	for (uint64_t placement = 0; placement < placement_count; placement++) {
		uint64_t *pair = misses[placement];

		fprintf(output, " %" PRIu64 ",%" PRIu64, pair[0], pair[1]);
		pair[0] = pair[1] = 0;
	}
	fputc('\n', output);
}
