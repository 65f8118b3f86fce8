# SPDX-License-Identifier: GPL-2.0-only
# make CC=... ARCH_DIR=../../arches/ARCH O=FOLDER [EXTRA=more.c]
# The goal FOLDER/alone is a program that runs what EXTRA defines, without init.

O ?= .
SOURCES := $(filter-out alone.c,$(sort $(wildcard *.c */*.c))) $(EXTRA)
LIBRARY := $(filter-out capture.c init.c ktap.c measure.c root.c,$(sort $(wildcard *.c)))
# C17 is the newest standard that Debian 12's cross compilers (GCC 12) support in full.
FLAGS := -std=gnu17 -O2 -fno-pie -Wall -Wextra -D_GNU_SOURCE -pthread -I. -I$(ARCH_DIR)

# sparc64 and s390 give the kernel an address space of its own, starting low. Linking high keeps
# this program's addresses apart from the kernel's, which is all that the plugin can tell them by.
LINK := -static -no-pie -Wl,-Ttext-segment=0x60000000

$(O)/init: $(SOURCES) $(wildcard *.h */*.h) $(ARCH_DIR)/arch.h
	$(CC) $(FLAGS) -Werror $(SOURCES) $(LINK) -s -o $@

$(O)/alone: $(LIBRARY) $(EXTRA) $(wildcard *.h) $(ARCH_DIR)/arch.h
	$(CC) $(FLAGS) $(LIBRARY) $(EXTRA) $(LINK) -lm -s -o $@
