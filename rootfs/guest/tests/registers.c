// SPDX-License-Identifier: GPL-2.0-only
/* A computation held in registers must give the same result however often it is preempted. */
#include "guest.h"

#define STEP_COUNT 5000
#define MIN_SWITCHES 50

static uint64_t expected;

__attribute__((noinline)) static uint64_t compute_checksum(unsigned long seed, long steps)
{
	unsigned long a = seed, b = ~seed, c = seed * 3, d = seed * 5, e = seed * 7, f = seed * 11;
	double w = (double)seed, x = w / 3, y = w / 5, z = w / 7;
	uint64_t bits;

	while (steps--) {
		a += b ^ c >> 3, b += c ^ d << 5, c += d ^ e >> 7;
		d += e ^ f << 2, e += f ^ a >> 1, f += a ^ b << 9;
		w += x - y, x += 0.25, y += 0.125, z += w;
	}
	memcpy(&bits, &z, sizeof(bits));
	return bits ^ a ^ b ^ c ^ d ^ e ^ f;
}

static void preempt_forever(long unused)
{
	static volatile uint64_t sink;

	(void)unused;
	set_fifo_priority(2);
	for (;;) {
		sleep_microseconds(300);
		sink = compute_checksum(sink | 1, 2);
	}
}

static void verify_checksum(long seed)
{
	/* Without the barrier, the compiler would reuse an earlier result. */
	__asm__ volatile("" : "+r"(seed));
	CHECK(compute_checksum(seed, STEP_COUNT) == expected,
	      "a register changed while the process was preempted");
}

TEST(test_registers, "post_lock_switch.registers")
{
	long seed = getpid(), switches = 0;

	pin_to_cpu(0);
	expected = compute_checksum(seed, STEP_COUNT);
	pid_t preempting_pid = spawn_process(preempt_forever, 0);

	while (switches < MIN_SWITCHES)
		switches += count_switches(verify_checksum, seed);
	kill_process(preempting_pid);
}
