"""Real kernels on which QEMU's blocks, or the scheduler's clock, could distort a count."""

import pytest

from faults import catalogue
from kxlab.analysis import counts
from kxlab.model.measures import SWITCH_BENCHMARKS
from support.counting import compute_changes, trace_count_boots
from support.kernels import DEFAULT_ARCHES, insert_in_switch

# A jump, a nop, and a five-byte nop whose first two bytes are the last of a page.
PAGE_CROSSING = r"""
	asm volatile("jmp 1f; .balign 4096, 0xcc; .skip 4093, 0xcc;"
		"1: nop; .byte 0x0f, 0x1f, 0x44, 0x00, 0x00");
"""
# Reads the local APIC's version register in the middle of a block.
DEVICE_ACCESS = r"""
	asm volatile("movl (%0), %%eax; nop; nop; nop" :: "r"(APIC_BASE + APIC_LVR) : "eax");
"""
# The load faults and the fixup skips the nops, which the plugin cannot detect.
FAULT_INSIDE_BLOCK = r"""
	asm volatile("1: movl (%0), %%eax; .rept 20; nop; .endr; 2:" _ASM_EXTABLE(1b, 2b)
		:: "r"(1UL << 63) : "eax");
"""
INTERMITTENT_WORK = f"""
	static unsigned int kxlab_switch_count;

	if (++kxlab_switch_count % 10 == 0)
{catalogue.emit_nops(1000)}
"""
IRREGULAR_BENCHMARKS = r"""
#include <setjmp.h>
#include <signal.h>
#include <sys/mman.h>
#include "guest.h"

#define AREA_SIZE 65536

static volatile char *area;
static sigjmp_buf recovery_point;

static void sleep_briefly(long rounds)
{
	while (rounds--)
		usleep(500);
}

static void touch_new_page(long rounds)
{
	while (rounds--) {
		area = mmap(NULL, AREA_SIZE, PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
		area[0] = 1;
		munmap((void *)area, AREA_SIZE);
	}
}

static void recover_from_signal(int signal_number)
{
	siglongjmp(recovery_point, signal_number);
}

static void touch_unmapped_page(long rounds)
{
	for (volatile long round = 0; round < rounds; round++)
		if (!sigsetjmp(recovery_point, 1))
			area[0] = 1;
}

TEST(irregular, "irregular")
{
	signal(SIGSEGV, recover_from_signal);
	bench("sleep", "call", 1, sleep_briefly);
	bench("page-fault", "fault", 1, touch_new_page);
	bench("signal", "fault", 1, touch_unmapped_page);
}
"""


@pytest.mark.parametrize(
    ("code", "instruction_count"),
    [(PAGE_CROSSING, 3), (DEVICE_ACCESS, 5)],
    ids=["page-crossing", "device-access"],
)
def test_a_block_that_ends_early_is_counted_exactly(tmp_path, code, instruction_count):
    with trace_count_boots(tmp_path, "x86_64", insert_in_switch(code)) as sides:
        assert compute_changes(sides) == dict.fromkeys(SWITCH_BENCHMARKS, instruction_count)
        profile = counts.compute_counts(sides, "switch").profile
    base, patched = (side.functions["finish_task_switch"] for _, side in profile.items())
    assert patched - base == instruction_count


def test_a_count_that_mismatches_the_guest_counter_is_missing(tmp_path):
    with trace_count_boots(tmp_path, "x86_64", insert_in_switch(FAULT_INSIDE_BLOCK)) as sides:
        assert counts.compute_counts(sides, "switch") is None
        reason = counts.explain_missing_count(sides, "switch")
    assert reason.startswith("switch has no count: on patched, the QEMU plugin counted")


@pytest.mark.parametrize("arch", DEFAULT_ARCHES)
def test_sleeps_and_faults_in_a_benchmark_cause_no_counter_mismatch(tmp_path, arch):
    with trace_count_boots(tmp_path, arch, benchmark_source=IRREGULAR_BENCHMARKS) as sides:
        for name in ("sleep", "page-fault", "signal"):
            result = counts.compute_counts(sides, name)
            assert result, counts.explain_missing_count(sides, name)
            print(name, result.instructions.base, result.counter.base)


def test_work_on_every_tenth_switch_is_counted(tmp_path):
    with trace_count_boots(tmp_path, "x86_64", insert_in_switch(INTERMITTENT_WORK)) as sides:
        changes = compute_changes(sides)
    # A batch of switch-idle has fewer than ten switches.
    for name in ("switch", "switch-pipe", "switch-thread"):
        assert changes[name] == pytest.approx(105, abs=15), name
