/* SPDX-License-Identifier: GPL-2.0-only */
#ifndef KXLAB_KTAP_H
#define KXLAB_KTAP_H

#include <stddef.h>

void ktap_open(void);
__attribute__((format(printf, 1, 2))) void ktap_printf(const char *format, ...);

/* Writes a program's output as diagnostic lines. A `size` of 0 flushes the last line. */
void ktap_write_output(const char *bytes, size_t size);

#endif
