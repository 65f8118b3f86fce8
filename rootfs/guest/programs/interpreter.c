// SPDX-License-Identifier: GPL-2.0-only
/* Runs one generated program in the calling process, and records what each call returns. */
#include <stddef.h>
#include <sys/syscall.h>

#include "programs.h"
#include "runtime.h"

#define ARGUMENT_COUNT 6
#define MAX_RECORD_SIZE 0x3000
#define MAX_TEXT_SIZE 0x10000
#define MAX_HEAD_SIZE 32
#define INVALID_RESOURCE 999999 /* neither a file descriptor nor a process */
#define FIRST_NORMALIZED_PID 1000000
#define MAP_AREA 0x30000000
#define MAP_AREA_SIZE 0x10000000
#define POISON 0xa5
#define FAULT_FD 63

/* Each is followed by its operands, one word apiece. */
enum operation {
	OPERATION_WRITE, /* address, size, bytes... */
	OPERATION_PATTERN, /* address, size, seed */
	OPERATION_POISON, /* address, size */
	OPERATION_STORE, /* address, size, variable */
	OPERATION_CALL, /* struct call */
	OPERATION_LOAD, /* address, size, variable */
	OPERATION_NORMALIZE, /* address, size, normalizer */
	OPERATION_OUTPUT, /* address, size */
	OPERATION_DIGEST, /* address, size */
	OPERATION_COMMIT,
	OPERATION_RETURN,
};

enum call_kind {
	CALL_NATIVE,
	CALL_COMPAT,
	CALL_SPAWN, /* its number is the word count of the body, which follows the call's commit */
	CALL_MAP,
	CALL_LOAD,
	CALL_STORE,
	CALL_DELAY,
	CALL_READ_TEXT,
	CALL_INSTALL_HANDLER,
};

enum normalizer { RAW, IGNORED, NONZERO, TIMESTAMP, DURATION, PROCESS_ID, ADDRESS };

struct call {
	uint32_t index, kind, number, normalizer;
	uint32_t variable; /* receives the result; variable 0 is never read */
	uint32_t reference_mask; /* the arguments that are indices of variables */
	uint32_t arguments[ARGUMENT_COUNT][2]; /* low word, high word */
};

struct record {
	uint16_t index, size;
	int32_t error;
	int64_t value;
	unsigned char data[MAX_RECORD_SIZE];
};

static const struct program *program;
static struct program_state *state;
static long task_count;

static void commit_record(const struct record *record)
{
	size_t size = offsetof(struct record, data) + record->size;
	uint32_t offset = state->record_size;

	if (offset + size > sizeof(state->records))
		return;
	/* Tasks do not preempt each other. */
	memcpy(state->records + offset, record, size);
	state->record_size = offset + size;
}

static void append_data(struct record *record, const void *data, size_t size)
{
	if (record->size + size > sizeof(record->data))
		return;
	memcpy(record->data + record->size, data, size);
	record->size += size;
}

static void append_digest(struct record *record, const unsigned char *data, size_t size)
{
	uint32_t hash = 0;

	append_data(record, data, size < MAX_HEAD_SIZE ? size : MAX_HEAD_SIZE);
	for (size_t i = MAX_HEAD_SIZE; i < size; i++)
		hash = hash * 0x01000193 + data[i];
	append_data(record, &hash, sizeof(hash));
}

/* Rounds to one significant digit, so that time that has passed does not show. */
static int64_t round_duration(int64_t value)
{
	int64_t unit = 100;

	while (value / unit >= 10)
		unit *= 10;
	return value < 50 ? value : (int64_t)((((uint64_t)value + unit / 2) / unit) * unit);
}

/* A negative `value` is a process group. */
static int64_t normalize_process_id(int64_t value)
{
	for (int i = 0; i < MAX_TASKS; i++) {
		if (value && value == state->task_ids[i])
			return FIRST_NORMALIZED_PID + i;
		if (value && value == -state->task_ids[i])
			return -FIRST_NORMALIZED_PID - i;
	}
	return value > 2 && value < INVALID_RESOURCE ? FIRST_NORMALIZED_PID + MAX_TASKS : value;
}

/* Replaces what may differ between two correct kernels. Implausible values are kept. */
static int64_t normalize_value(enum normalizer normalizer, int64_t value)
{
	switch (normalizer) {
	case IGNORED:
		return 0;
	case NONZERO:
		return value != 0;
	case TIMESTAMP:
		return value >= START_TIME && value < START_TIME + 10000000 ? 1 : value;
	case DURATION:
		return round_duration(value);
	case PROCESS_ID:
		return normalize_process_id(value);
	case ADDRESS:
		return value >= MAP_AREA && value < MAP_AREA + MAP_AREA_SIZE ? value : value != 0;
	case RAW:
		break;
	}
	return value;
}

static int64_t load_integer(const void *address, size_t size)
{
	union {
		int8_t i8;
		int16_t i16;
		int32_t i32;
		int64_t i64;
	} value = { .i64 = 0 };

	memcpy(&value, address, size);
	return size == 1 ? value.i8 : size == 2 ? value.i16 : size == 4 ? value.i32 : value.i64;
}

static void store_integer(void *address, size_t size, int64_t value)
{
	size_t offset = __BYTE_ORDER__ == __ORDER_BIG_ENDIAN__ ? sizeof(value) - size : 0;

	memcpy(address, (char *)&value + offset, size);
}

static void normalize_field(unsigned char *address, size_t size, enum normalizer normalizer)
{
	/* A field that the kernel did not write stays poisoned. */
	if (normalizer == IGNORED && size > sizeof(int64_t))
		memset(address, 0, size);
	else if (normalizer == IGNORED || size == 1 || address[0] != POISON ||
		 memcmp(address, address + 1, size - 1) != 0)
		store_integer(address, size,
			      normalize_value(normalizer, load_integer(address, size)));
}

static void report_signal(const siginfo_t *info)
{
	/* The handler may run on a small alternate stack. */
	static struct record record;
	bool is_fault = info->si_code > 0 && (info->si_signo == SIGSEGV || info->si_signo == SIGBUS);
	int64_t details[2] = { 0, 0 };

	if (is_fault) {
		details[0] = normalize_value(ADDRESS, (intptr_t)info->si_addr);
	} else if (info->si_code == SI_TIMER) {
		details[1] = info->si_value.sival_int;
	} else if (info->si_code <= 0 || info->si_signo == SIGCHLD) {
		details[0] = normalize_value(PROCESS_ID, info->si_pid);
		details[1] = (int64_t)info->si_uid << 32 | (uint32_t)info->si_status;
	} else {
		details[0] = info->si_band;
		details[1] = info->si_fd;
	}
	record.index = SIGNAL_RECORD;
	record.size = 0;
	record.error = info->si_code;
	record.value = info->si_signo;
	append_data(&record, details, sizeof(details));
	commit_record(&record);
}

static void interpret_words(const uint32_t *words, bool is_main_task);

static int run_task(void *words)
{
	interpret_words(words, false);
	for (;;)
		pause();
	return 0;
}

/* Records the lines that start with one of the characters of `initials`, or all if it is NULL. */
static long record_text(struct record *record, const char *name, long number, const char *initials)
{
	static char text[MAX_TEXT_SIZE];
	long length = read_text(name, number, text, sizeof(text));

	for (long start = 0, end; start < length; start = end) {
		const char *newline = memchr(text + start, '\n', length - start);

		end = newline ? newline + 1 - text : length;
		if (!initials || strchr(initials, text[start]))
			append_data(record, text + start, end - start);
	}
	return length < 0 ? -1 : 0;
}

static long dispatch_call(const struct call *call, const long *arguments, struct record *record)
{
	switch ((enum call_kind)call->kind) {
	case CALL_NATIVE:
		return syscall(call->number, arguments[0], arguments[1], arguments[2], arguments[3],
			       arguments[4], arguments[5]);
	case CALL_COMPAT:
#ifdef ARCH_HAS_COMPAT_SYSCALL
		return arch_compat_syscall(call->number, arguments);
#endif
		break;
	case CALL_SPAWN:
		if (++task_count >= MAX_TASKS)
			break;
		return spawn_task(run_task, (uint32_t *)(call + 1) + 1, arguments[0], task_count,
				  &state->task_ids[task_count]);
	case CALL_MAP:
		return (long)mmap((void *)arguments[0], arguments[1], (int)arguments[2],
				  (int)arguments[3], (int)arguments[4], arguments[5]);
	case CALL_LOAD:
		return access_byte(arguments[0], -1);
	case CALL_STORE:
		return access_byte(arguments[0], arguments[1] & 0xff);
	case CALL_DELAY:
		return delay(arguments[0]);
	case CALL_READ_TEXT:
		return record_text(record, (char *)arguments[0], arguments[1], (char *)arguments[2]);
	case CALL_INSTALL_HANDLER:
		return install_handler(arguments[0], arguments[1], arguments[2]);
	}
	errno = ENOSYS;
	return -1;
}

static void arm_fault(uint32_t fault_index)
{
	char text[16];

	(void)!write(FAULT_FD, text, snprintf(text, sizeof(text), "%u", fault_index));
}

/* Returns whether an allocation has failed since arm_fault(). */
static bool disarm_fault(void)
{
	char remaining = 0;

	(void)!pread(FAULT_FD, &remaining, 1, 0);
	arm_fault(0);
	return remaining == '0';
}

static void execute_call(const struct call *call, struct record *record, bool is_main_task)
{
	bool injects_fault = program->fault_index && call->index == program->header.fault_call;
	long arguments[ARGUMENT_COUNT];
	char label[32];

	for (int i = 0; i < ARGUMENT_COUNT; i++) {
		uint64_t value = (uint64_t)call->arguments[i][1] << 32 | call->arguments[i][0];

		arguments[i] = call->reference_mask >> i & 1 ? (long)state->variables[value] :
							       (long)value;
	}
	if (program->marks_calls) {
		snprintf(label, sizeof(label), "run %u.%u", program->header.id, call->index);
		emit_mark(label);
	}
	state->step_count += is_main_task;
	record->index = call->index;
	record->size = 0;
	if (injects_fault)
		arm_fault(program->fault_index);
	long result = dispatch_call(call, arguments, record);

	record->error = result == -1 ? errno : 0;
	if (injects_fault)
		state->has_injected_fault = disarm_fault();
	record->value = record->error ? 0 : normalize_value(call->normalizer, result);
	if (!record->error)
		state->variables[call->variable] = result;
}

/* Executes an operation on memory, and returns the next operation. */
static const uint32_t *execute_memory_operation(const uint32_t *words, struct record *record)
{
	unsigned char *address = (unsigned char *)(uintptr_t)words[1];
	uint32_t size = words[2], operand = words[3];
	/* After EFAULT, how much was copied depends on the implementation. */
	bool has_output = record->error != EFAULT;

	switch (words[0]) {
	case OPERATION_WRITE:
		memcpy(address, words + 3, size);
		return words + 3 + (size + 3) / 4;
	case OPERATION_PATTERN:
		fill_pattern((uintptr_t)address, size, operand);
		return words + 4;
	case OPERATION_POISON:
		memset(address, POISON, size);
		return words + 3;
	case OPERATION_STORE:
		store_integer(address, size, state->variables[operand]);
		return words + 4;
	case OPERATION_LOAD:
		if (!record->error && load_integer(address, size) >= 0)
			state->variables[operand] = load_integer(address, size);
		return words + 4;
	case OPERATION_NORMALIZE:
		normalize_field(address, size, operand);
		return words + 4;
	case OPERATION_OUTPUT:
		if (has_output)
			append_data(record, address, size);
		return words + 3;
	default:
		if (has_output)
			append_digest(record, address, size);
		return words + 3;
	}
}

static void interpret_words(const uint32_t *words, bool is_main_task)
{
	struct record record;
	uint32_t body_word_count = 0;

	record.size = 0;
	record.error = 0;
	while (*words != OPERATION_RETURN) {
		if (*words == OPERATION_CALL) {
			const struct call *call = (const struct call *)(words + 1);

			execute_call(call, &record, is_main_task);
			body_word_count = call->kind == CALL_SPAWN ? call->number : 0;
			words = (const uint32_t *)(call + 1);
		} else if (*words == OPERATION_COMMIT) {
			commit_record(&record);
			words += 1 + body_word_count;
			/* The tasks that the call has woken run before the next call. */
			if (is_main_task && task_count)
				sched_yield();
		} else {
			words = execute_memory_operation(words, &record);
		}
	}
}

void prepare_interpreter(void)
{
	TRY(prepare_process());
}

void mount_work_directory(void)
{
	TRY(mount_tmpfs(WORK_DIRECTORY));
}

void interrupt_program(pid_t pid)
{
	syscall(SYS_tgkill, pid, pid, INTERRUPT_SIGNAL);
}

void interpret_program(const struct program *new_program)
{
	static struct record end = { .index = END_RECORD };
	sigset_t no_signals;

	program = new_program;
	state = program->state;
	memset(state->task_ids, 0, sizeof(state->task_ids));
	state->task_ids[0] = getpid();
	for (int i = 0; i < MAX_VARIABLES; i++)
		state->variables[i] = INVALID_RESOURCE;
	if (program->fault_index) {
		int fd = open("/proc/thread-self/fail-nth", O_RDWR);

		dup2(fd, FAULT_FD);
		close(fd);
	}
	(void)!chdir(WORK_DIRECTORY);
	isolate_process();
	sigemptyset(&no_signals);
	sigprocmask(SIG_SETMASK, &no_signals, NULL);
	interpret_words(program->words, true);
	commit_record(&end);
	_exit(EXIT_SUCCESS);
}
