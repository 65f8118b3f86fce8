// SPDX-License-Identifier: GPL-2.0-only
/* Signals the QEMU plugin by executing code at MARK_PAGE. Without the plugin, it has no effect. */
#include <sys/mman.h>

#include "guest.h"

/* As in harness/plugin/trace.c. */
#define MARK_PAGE 0x6b780000
#define MARK_SLOT_SIZE 16
#define MARK_SLOT_COUNT 128
#define DATA_SLOT_COUNT 256 /* they follow the slots of marks */

static char *mark_page;

static void call_slot(size_t index)
{
	((int (*)(void))(mark_page + index * MARK_SLOT_SIZE))();
}

void mark_init(void)
{
	size_t size = (size_t)(MARK_SLOT_COUNT + DATA_SLOT_COUNT) * MARK_SLOT_SIZE;

	mark_page = mmap((void *)MARK_PAGE, size, PROT_READ | PROT_WRITE | PROT_EXEC,
		    MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0);
	CHECK(mark_page != MAP_FAILED, "cannot map the mark page: %s", strerror(errno));
	for (size_t offset = 0; offset < size; offset += MARK_SLOT_SIZE)
		arch_emit_return(mark_page + offset, 0);
	__builtin___clear_cache(mark_page, mark_page + size);
}

void emit_mark(const char *text)
{
	while (*text)
		call_slot(*text++ & (MARK_SLOT_COUNT - 1));
	call_slot('\n');
}

void emit_data(const void *data, size_t size)
{
	for (size_t i = 0; i < size; i++)
		call_slot(MARK_SLOT_COUNT + ((const unsigned char *)data)[i]);
}

void mark_kernel_text(void)
{
	FILE *symbols = fopen("/proc/kallsyms", "re");
	char line[256] = "text ", *address = line + strlen(line);

	/* The step "machine" reports a missing /proc/kallsyms. */
	if (!symbols)
		return;
	while (fgets(address, 200, symbols)) {
		if (strstr(address, " _stext\n")) {
			*strchr(address, ' ') = '\0';
			emit_mark(line);
			break;
		}
	}
	fclose(symbols);
}

void window_open(void)
{
	emit_mark("open");
}

void window_close(void)
{
	emit_mark("close");
}

void window_keep(const char *name, long operations)
{
	char text[128];

	snprintf(text, sizeof(text), "keep %s %ld", name, operations);
	emit_mark(text);
}
