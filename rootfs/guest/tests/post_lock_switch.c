// SPDX-License-Identifier: GPL-2.0-only
/*
 * finish_arch_post_lock_switch completes the change of address space. Here processes hold
 * different data at the same addresses, and check it after each of many kinds of switch.
 */
#include <sched.h>
#include <sys/mman.h>

#include "guest.h"

#define PROCESS_COUNT 3
#define AREA_SIZE ((size_t)64 << 10)
#define WORD_COUNT (AREA_SIZE / sizeof(long))
#define STRIDE (1024 / sizeof(long))

static volatile long *area;
static long expected_value;
static void (*perturb)(int round);
static int round_count;

static void fill_area(long value)
{
	expected_value = value;
	for (size_t i = 0; i < WORD_COUNT; i += STRIDE)
		area[i] = value + (long)i;
}

/* `value` comes from the caller's registers or stack, so another process's mm cannot match. */
static void verify_area(long value)
{
	for (size_t i = 0; i < WORD_COUNT; i += STRIDE)
		CHECK(area[i] == value + (long)i, "read %#lx where this process wrote %#lx",
		      area[i], value + (long)i);
}

static void run_worker(long unused)
{
	long pid = getpid();

	(void)unused;
	for (int round = 0; round < round_count; round++) {
		long value = pid << 22 | (long)round << 14;

		fill_area(value);
		sched_yield();
		verify_area(value);
		perturb(round);
		verify_area(value);
		CHECK(getpid() == pid, "process %ld runs on the memory of another", (long)getpid());
	}
}

static void run_workers(void (*perturbation)(int), int count)
{
	pid_t pids[PROCESS_COUNT];

	perturb = perturbation;
	round_count = count;
	area = map_anonymous(AREA_SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE);
	pin_to_cpu(0);
	/* At one real-time priority, every yield is a switch. */
	set_fifo_priority(1);
	for (int i = 0; i < PROCESS_COUNT; i++)
		pids[i] = spawn_process(run_worker, 0);
	for (int i = 0; i < PROCESS_COUNT; i++)
		reap_process(pids[i]);
}

static void yield_once(int round)
{
	(void)round;
	sched_yield();
}

TEST(test_address_spaces, "post_lock_switch.address_spaces")
{
	run_workers(yield_once, 200);
}

static void overwrite_area(long value)
{
	verify_area(value);
	fill_area(~value);
	sched_yield();
	verify_area(~value);
}

static void fork_and_exit(int round)
{
	(void)round;
	reap_process(spawn_process(overwrite_area, expected_value));
}

TEST(test_fork_exit, "post_lock_switch.fork_exit")
{
	run_workers(fork_and_exit, 6);
}

static void remap_area(int round)
{
	void *address = (void *)area;

	(void)round;
	TRY(munmap(address, AREA_SIZE));
	sched_yield();
	TRY(mmap(address, AREA_SIZE, PROT_READ | PROT_WRITE,
		 MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0));
	for (size_t i = 0; i < WORD_COUNT; i += STRIDE)
		CHECK(!area[i], "a new mapping shows old data: %#lx", area[i]);
	fill_area(expected_value);
}

TEST(test_unmap, "post_lock_switch.unmap")
{
	run_workers(remap_area, 10);
}

/* Some architectures reach user memory from the kernel through a dedicated register. */
static void copy_through_kernel(int round)
{
	static int pipe_fds[2];
	static long copy;

	if (!round)
		TRY(pipe(pipe_fds));
	sched_yield();
	TRY(write(pipe_fds[1], (void *)area, sizeof(long)));
	sched_yield();
	TRY(read(pipe_fds[0], &copy, sizeof(long)));
	CHECK(copy == expected_value, "the kernel copied %#lx where this process holds %#lx", copy,
	      expected_value);
}

TEST(test_user_copy, "post_lock_switch.user_copy")
{
	run_workers(copy_through_kernel, 50);
}

static void wait_for_kernel_threads(int round)
{
	/* This runs a kworker on every CPU. A sleep adds the idle task. */
	if (round % 2)
		CHECK(write_file("/proc/sys/vm/stat_refresh", "1") || errno == ENOENT,
		      "cannot refresh vmstat: %s", strerror(errno));
	sleep_microseconds(1000);
}

TEST(test_kernel_threads, "post_lock_switch.kernel_threads")
{
	run_workers(wait_for_kernel_threads, 10);
}

/* The other CPU may still have the old pages in its TLB. */
static void migrate_and_remap(int round)
{
	int cpu = (round + getpid()) % 2;

	pin_to_cpu(cpu);
	CHECK(sched_getcpu() == cpu, "did not move to CPU %d", cpu);
	verify_area(expected_value);
	remap_area(round);
}

TEST(test_migration, "post_lock_switch.migration")
{
	require_two_cpus();
	run_workers(migrate_and_remap, 3);
}

#define CPU1_ONLINE_PATH "/sys/devices/system/cpu/cpu1/online"

static void cycle_second_cpu(int round)
{
	cpu_set_t both_cpus;

	CPU_ZERO(&both_cpus);
	CPU_SET(0, &both_cpus);
	CPU_SET(1, &both_cpus);
	/* Leave this mm loaded on the CPU that goes down. */
	pin_to_cpu(1);
	TRY(sched_setaffinity(0, sizeof(both_cpus), &both_cpus));
	CHECK(write_file(CPU1_ONLINE_PATH, "0"), "cannot take CPU 1 offline: %s", strerror(errno));
	CHECK(get_online_cpu_count() == get_parameter("KXLAB_CPUS", 2) - 1,
	      "CPU 1 is still online");
	remap_area(round);
	/*
	 * riscv reports a CPU dead before its firmware has stopped it, and cannot start it until
	 * then. Where one thread runs both vCPUs, each sleep of this one lets the other run.
	 */
	for (int iteration = 0; iteration < 10; iteration++)
		sleep_microseconds(1000);
	CHECK(write_file(CPU1_ONLINE_PATH, "1"), "cannot bring CPU 1 back: %s", strerror(errno));
	pin_to_cpu(1);
}

TEST(test_cpu_hotplug, "post_lock_switch.cpu_hotplug")
{
	require_two_cpus();
	if (access(CPU1_ONLINE_PATH, F_OK))
		skip_test("this kernel cannot take a CPU offline");
	area = map_anonymous(AREA_SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE);
	perturb = cycle_second_cpu;
	round_count = 1;
	reap_process(spawn_process(run_worker, 0));
	run_workers(migrate_and_remap, 1);
}
