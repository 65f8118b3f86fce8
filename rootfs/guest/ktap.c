// SPDX-License-Identifier: GPL-2.0-only
/*
 * KTAP through the kernel log. The kernel writes each record to the console atomically, so
 * kernel messages never split a KTAP line.
 */
#include <fcntl.h>
#include <stdarg.h>

#include "guest.h"
#include "ktap.h"

/* The kernel accepts slightly less than 1,024 bytes per record. */
#define MAX_RECORD_SIZE 960
#define MAX_OUTPUT_LENGTH 800

static int log_fd;

void ktap_open(void)
{
	log_fd = (int)TRY(open("/dev/kmsg", O_WRONLY | O_CLOEXEC));
}

void ktap_printf(const char *format, ...)
{
	char text[MAX_RECORD_SIZE - 16], record[MAX_RECORD_SIZE];
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(text, sizeof(text), format, arguments);
	va_end(arguments);
	TRY(write(log_fd, record, snprintf(record, sizeof(record), "<5>ktap: %s\n", text)));
}

/* "# > " starts a complete line of output, and "# + " a fragment without a newline. */
void ktap_write_output(const char *bytes, size_t size)
{
	static char line[MAX_OUTPUT_LENGTH + 8];
	static int length;

	for (size_t i = 0; i < size; i++) {
		unsigned char byte = bytes[i];

		if (byte >= ' ' && byte <= '~' && byte != '\\')
			line[length++] = (char)byte;
		else if (byte != '\n')
			length += snprintf(line + length, 5, "\\x%02x", byte);
		if (byte == '\n' || length >= MAX_OUTPUT_LENGTH) {
			ktap_printf("# %c %.*s", byte == '\n' ? '>' : '+', length, line);
			length = 0;
		}
	}
	if (!size && length) {
		ktap_printf("# + %.*s", length, line);
		length = 0;
	}
}
