// SPDX-License-Identifier: GPL-2.0-only
/*
 * Counts how often each block of guest code runs, between marks that the guest sets.
 *
 * The guest emits a mark by calling into a page at MARK_PAGE, which has a slot for each
 * character; a newline ends it. That needs no register or memory reads, which old QEMUs lack.
 *
 * The output has one record per line:
 *	B ID ADDRESS HEX...	a block and the bytes of each of its instructions, before first use
 *	C ID RUNS TAKEN		since the last M or S; TAKEN runs did not fall through
 *	I KERNEL,USER...	with the cache model: a window's misses, for each placement
 *	S			a mark begins
 *	M TEXT			the mark has ended
 *
 * Options: out=FILE, and optionally retry=HEX, the instruction that returns from a trap to run the
 * trapped instruction again. With it, blocks that short traps interrupt are not counted twice.
 * firmware=START:END, in hex, is code that is not instrumented.
 * data=FILE receives the bytes that the guest sends through the slots after those of marks.
 * blocks=sample records only which blocks ran, each between a few of the marks: that is enough
 * for coverage, and bounds the output however many marks there are. blocks=none records none.
 * only=START:SIZE+..., in hex, records only the blocks that start in one of these ranges. Addresses
 * are compared modulo 256 MiB, so a kernel may be relocated by a multiple of that.
 * icache=SIZE:WAYS:LINE and layout=FILE turn on the cache model. It runs from each mark "open" to
 * the next mark, once a mark "text ADDRESS" has given the address of _stext.
 *
 * kxlab loads it only where one thread runs every vCPU, so nothing is locked. vCPUs are not
 * distinguished: on one thread, newer QEMUs pass the index of the vCPU that translated a block,
 * not of the one that runs it.
 */
#define _POSIX_C_SOURCE 200809L /* for putc_unlocked */
#include <arpa/inet.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "icache.h"
#include "qemu_api.h"

/* As in rootfs/guest/mark.c. */
constexpr uint64_t MARK_PAGE = 0x6b780000;
constexpr uint64_t MARK_SLOT_SIZE = 16;
constexpr uint64_t MARK_SLOT_COUNT = 128;
constexpr uint64_t DATA_SLOT_COUNT = 256;

/* As in harness/kxlab/context/programs/runs.py. */
constexpr uint64_t RANGE_MODULUS = 1 << 28;
constexpr size_t MAX_RANGE_COUNT = 256;

constexpr size_t MAX_INSTRUCTION_SIZE = 16;
constexpr unsigned int HISTORY_SIZE = 16;

struct instruction {
	uint8_t size;
	uint8_t bytes[MAX_INSTRUCTION_SIZE];
};

struct block {
	uint64_t start, end;
	struct block *next_executed;
	struct block *prefix; /* without the last instruction, for a run that ends early */
	bool ends_in_retry;
	bool executed;
	unsigned int id; /* 0 until its B record is written */
	unsigned int interval_count; /* how many intervals between marks it ran in */
	uint64_t run_count, taken_count;
	struct fetch fetch; /* with the cache model */
	size_t length;
	struct instruction code[];
};

EXPORTED int qemu_plugin_version = QEMU_API;

static FILE *output, *data_output;
static enum { COUNT_BLOCKS, SAMPLE_BLOCKS, IGNORE_BLOCKS } block_mode;
static struct block *executed_blocks;
static struct block *current; /* entered, and not yet counted */
static bool reached_last_instruction; /* of `current` */
static struct block *history[HISTORY_SIZE];
static unsigned int last_block_id, history_index;
static uint32_t retry_opcode;
static uint64_t firmware_start, firmware_end;
static struct {
	uint64_t start, size;
} ranges[MAX_RANGE_COUNT];
static size_t range_count;
static char mark_text[256];
static size_t mark_length;
static bool has_model, has_text_start, simulating;
static bool paused; /* from a mark "pause" until a mark other than "keep" */

static void write_block(struct block *block)
{
	block->id = ++last_block_id;
	fprintf(output, "B %u %" PRIx64, block->id, block->start);
	for (size_t i = 0; i < block->length; i++) {
		putc_unlocked(' ', output);
		for (size_t j = 0; j < block->code[i].size; j++) {
			putc_unlocked("0123456789abcdef"[block->code[i].bytes[j] >> 4], output);
			putc_unlocked("0123456789abcdef"[block->code[i].bytes[j] & 15], output);
		}
	}
	putc_unlocked('\n', output);
}

/* The first three intervals, and then the powers of two up to 1,024. */
static bool is_sampled(unsigned int interval_count)
{
	return interval_count <= 3 || 1024 % interval_count == 0;
}

static void write_counts()
{
	for (struct block *block = executed_blocks; block; block = block->next_executed) {
		if (!block->id)
			write_block(block);
		if (block->run_count &&
		    (block_mode == COUNT_BLOCKS || is_sampled(++block->interval_count)))
			fprintf(output, "C %u %" PRIu64 " %" PRIu64 "\n", block->id,
				block->run_count, block->taken_count);
		block->run_count = block->taken_count = 0;
		block->executed = false;
	}
	executed_blocks = nullptr;
	memset((void *)history, 0, sizeof(history));
}

static struct block *allocate_block(uint64_t start, size_t length)
{
	struct block *block = calloc(1, sizeof(*block) + length * sizeof(block->code[0]));

	if (!block)
		abort();
	block->length = length;
	block->start = block->end = start;
	return block;
}

static void count_run(struct block *block)
{
	block->run_count++;
	if (!block->executed) {
		block->executed = true;
		block->next_executed = executed_blocks;
		executed_blocks = block;
	}
}

/* Returns the longest prefix of `block` that ends at or before address `end`. */
static struct block *get_block_prefix(struct block *block, uint64_t end)
{
	while (block->end > end) {
		if (!block->prefix) {
			size_t length = block->length - 1;

			block->prefix = allocate_block(block->start, length);
			block->prefix->end = block->end - block->code[length].size;
			block->prefix->fetch = block->fetch;
			block->prefix->fetch.end = block->prefix->end;
			memcpy(block->prefix->code, block->code, length * sizeof(block->code[0]));
		}
		block = block->prefix;
	}
	return block;
}

/* Truncates the recent block that contains `address`, to which a trap handler has returned. */
static void truncate_trapped_block(uint64_t address)
{
	for (unsigned int age = 1; age <= HISTORY_SIZE; age++) {
		struct block **slot = &history[(history_index - age) % HISTORY_SIZE];
		struct block *trapped = *slot;

		if (!trapped || address < trapped->start || address >= trapped->end)
			continue;
		struct block *prefix = get_block_prefix(trapped, address);

		*slot = nullptr;
		trapped->run_count--;
		trapped->taken_count -= trapped->taken_count > 0;
		if (prefix->length) {
			count_run(prefix);
			prefix->taken_count++;
		}
		return;
	}
}

/*
 * Counts the part of the current block that ran, given that execution continues at `next_address`.
 *
 * QEMU can report more instructions than it executes. In 7.2, an x86 block lists the
 * page-crossing instruction that it ends before. With -icount, a device access abandons its block,
 * and the remainder becomes a new one. In both cases the last instruction's callback does not run.
 */
static void retire_current_block(uint64_t next_address)
{
	struct block *block = current;

	if (!block)
		return;
	current = nullptr;
	if (!reached_last_instruction) {
		bool continues_inside = next_address >= block->start && next_address < block->end;

		block = get_block_prefix(block, continues_inside ? next_address : block->end - 1);
		if (!block->length)
			return;
	}
	count_run(block);
	block->taken_count += block->end != next_address;
	history[history_index++ % HISTORY_SIZE] = block;
	if (simulating)
		icache_fetch(&block->fetch);
	if (block->ends_in_retry)
		truncate_trapped_block(next_address);
}

static void update_icache_state(const char *text)
{
	if (!strncmp(text, "text ", 5)) {
		icache_set_text_start(strtoull(text + 5, nullptr, 16));
		has_text_start = true;
	}
	simulating = has_text_start && !strcmp(text, "open");
}

static void on_mark_execution(unsigned int /* cpu */, void *data)
{
	const struct block *block = data;
	char character = (char)((block->start - MARK_PAGE) / MARK_SLOT_SIZE);

	retire_current_block(block->start);
	if (!mark_length) {
		write_counts();
		if (simulating)
			icache_write_misses(output);
		simulating = false;
		fputs("S\n", output);
	}
	if (character != '\n') {
		if (mark_length < sizeof(mark_text) - 1)
			mark_text[mark_length++] = character;
		return;
	}
	write_counts();
	mark_text[mark_length] = '\0';
	fprintf(output, "M %s\n", mark_text);
	if (has_model)
		update_icache_state(mark_text);
	paused = !strcmp(mark_text, "pause") || (paused && !strncmp(mark_text, "keep ", 5));
	mark_length = 0;
	/* The harness kills QEMU once the guest is done. */
	fflush(output);
	if (data_output)
		fflush(data_output);
}

static void on_data_execution(unsigned int /* cpu */, void *data)
{
	if (data_output)
		putc_unlocked((int)(uintptr_t)data, data_output);
}

static void on_sampled_block_execution(unsigned int /* cpu */, void *data)
{
	count_run(data);
}

static void on_block_execution(unsigned int /* cpu */, void *data)
{
	struct block *block = data;

	if (paused)
		return;
	retire_current_block(block->start);
	current = block;
	reached_last_instruction = block->length == 1;
}

static void on_last_instruction(unsigned int /* cpu */, void * /* data */)
{
	reached_last_instruction = true;
}

static void init_fetch(struct block *block, const struct qemu_plugin_tb *tb)
{
	struct fetch *fetch = &block->fetch;

	fetch->start = block->start;
	fetch->end = block->end;
	for (size_t i = 0; i < 2; i++) {
		const struct qemu_plugin_insn *insn =
			qemu_plugin_tb_get_insn(tb, i * (block->length - 1));
		uintptr_t host_address = (uintptr_t)qemu_plugin_insn_haddr(insn);

		fetch->host_offsets[i] =
			host_address ? host_address - qemu_plugin_insn_vaddr(insn) : 0;
	}
}

static bool is_recorded(uint64_t address)
{
	if (block_mode == IGNORE_BLOCKS || (address >= firmware_start && address < firmware_end))
		return false;
	for (size_t i = 0; i < range_count; i++)
		if ((address - ranges[i].start) % RANGE_MODULUS < ranges[i].size)
			return true;
	return !range_count;
}

static void instrument_block(TRANSLATION_PARAMETERS)
{
	size_t length = qemu_plugin_tb_n_insns(tb);
	uint64_t start = qemu_plugin_insn_vaddr(qemu_plugin_tb_get_insn(tb, 0));
	uint64_t slot = start % MARK_SLOT_SIZE ? UINT64_MAX : (start - MARK_PAGE) / MARK_SLOT_SIZE;
	bool is_mark = slot < MARK_SLOT_COUNT;

	if (!is_mark && slot < MARK_SLOT_COUNT + DATA_SLOT_COUNT) {
		qemu_plugin_register_vcpu_tb_exec_cb(tb, on_data_execution,
						     CALLBACK_READS_NO_REGISTERS,
						     (void *)(uintptr_t)(slot - MARK_SLOT_COUNT));
		return;
	}
	if (!is_mark && !is_recorded(start))
		return;
	struct block *block = allocate_block(start, length);

	for (size_t i = 0; i < length; i++) {
		const struct qemu_plugin_insn *insn = qemu_plugin_tb_get_insn(tb, i);
		size_t size = qemu_plugin_insn_size(insn);

		block->code[i].size = size < MAX_INSTRUCTION_SIZE ? size : MAX_INSTRUCTION_SIZE;
		copy_instruction(insn, block->code[i].bytes, block->code[i].size);
		block->end += size;
	}
	block->ends_in_retry = retry_opcode && !memcmp(block->code[length - 1].bytes, &retry_opcode,
						       sizeof(retry_opcode));
	if (has_model)
		init_fetch(block, tb);
	if (block_mode == SAMPLE_BLOCKS && !is_mark) {
		qemu_plugin_register_vcpu_tb_exec_cb(tb, on_sampled_block_execution,
						     CALLBACK_READS_NO_REGISTERS, block);
		return;
	}
	qemu_plugin_register_vcpu_tb_exec_cb(tb, is_mark ? on_mark_execution : on_block_execution,
					     CALLBACK_READS_NO_REGISTERS, block);
	if (length > 1)
		qemu_plugin_register_vcpu_insn_exec_cb(qemu_plugin_tb_get_insn(tb, length - 1),
						       on_last_instruction,
						       CALLBACK_READS_NO_REGISTERS, nullptr);
}

static const char *get_option(int argc, char **argv, const char *prefix)
{
	for (int i = 0; i < argc; i++)
		if (!strncmp(argv[i], prefix, strlen(prefix)))
			return argv[i] + strlen(prefix);
	return nullptr;
}

static void parse_ranges(const char *text)
{
	while (text && range_count < MAX_RANGE_COUNT) {
		char *end;

		ranges[range_count].start = strtoull(text, &end, 16);
		ranges[range_count++].size = *end == ':' ? strtoull(end + 1, &end, 16) : 0;
		text = *end == '+' ? end + 1 : nullptr;
	}
}

EXPORTED int qemu_plugin_install(uint64_t id, const void * /* info */, int argc, char **argv)
{
	const char *path = get_option(argc, argv, "out="),
		   *opcode = get_option(argc, argv, "retry=");
	const char *geometry = get_option(argc, argv, "icache=");
	const char *layout = get_option(argc, argv, "layout=");
	const char *firmware = get_option(argc, argv, "firmware=");
	const char *data_path = get_option(argc, argv, "data=");
	const char *blocks = get_option(argc, argv, "blocks=");

	if (blocks)
		block_mode = strcmp(blocks, "none") ? SAMPLE_BLOCKS : IGNORE_BLOCKS;
	if (firmware && strchr(firmware, ':')) {
		firmware_start = strtoull(firmware, nullptr, 16);
		firmware_end = strtoull(strchr(firmware, ':') + 1, nullptr, 16);
	}
	parse_ranges(get_option(argc, argv, "only="));
	if (opcode)
		retry_opcode = htonl(strtoul(opcode, nullptr, 16));
	has_model = geometry && layout && icache_open(geometry, layout);
	if (!path || (geometry && !has_model)) {
		fputs("kxlab plugin: expected out=FILE, and a layout with a valid icache=\n",
		      stderr);
		return 1;
	}
	output = fopen(path, "we");
	data_output = data_path ? fopen(data_path, "ae") : nullptr;
	if (!output || (data_path && !data_output)) {
		perror(output ? data_path : path);
		return 1;
	}
	register_translation_callback(id, instrument_block);
	return 0;
}
