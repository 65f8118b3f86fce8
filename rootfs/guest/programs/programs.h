/* SPDX-License-Identifier: GPL-2.0-only */
/*
 * The executor of generated programs. harness/kxlab/workloads/syscall_programs/encoding.py writes
 * the programs, and outcomes.py reads the records.
 */
#ifndef KXLAB_PROGRAMS_H
#define KXLAB_PROGRAMS_H

#include "guest.h"

#define WORK_DIRECTORY "/work"
#define START_TIME 1700000000
#define MAX_VARIABLES 512
#define MAX_PROGRAM_WORDS 0x20000
#define MAX_TASKS 8
#define NO_CALL 0xffff

/* Record indices above those of calls. */
#define SIGNAL_RECORD 0xfff0
#define END_RECORD 0xfff1

struct program_header {
	uint32_t word_count;
	uint32_t id;
	uint32_t fault_call; /* the index of the call whose allocations fail in turn, or NO_CALL */
};

/* Shared by the executor and every task of the running program. */
struct program_state {
	uint32_t record_size; /* of all `records` */
	uint32_t step_count; /* grows whenever the main task starts a call */
	bool has_injected_fault;
	long task_ids[MAX_TASKS]; /* the main task comes first */
	int64_t variables[MAX_VARIABLES];
	unsigned char records[0x30000];
};

struct program {
	struct program_header header;
	const uint32_t *words;
	struct program_state *state;
	uint32_t fault_index; /* the allocation that fails, from 1; 0 for none */
	bool marks_calls; /* for coverage */
};

/* interpreter.c */
void prepare_interpreter(void);
void mount_work_directory(void);
__attribute__((noreturn)) void interpret_program(const struct program *program);
void interrupt_program(pid_t pid);

/* sanitizers.c */
void enable_fault_injection(void);
void report_leaks(void);

/* executor.c: ends the kernel's reports about the program `name`. */
void attribute_reports(const char *name);

#endif
