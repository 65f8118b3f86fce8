"""Benchmarks on a real kernel: expected cache model results, and attribution of failures."""

import pytest

from faults import catalogue
from support import kernels
from support.kernels import SCHED_CORE_PATH, insert_in_switch

NOP_COUNT = 7
CACHE_LINE_BENCHMARK = r"""/* Calls functions that have a cache line each. */
#include <sys/mman.h>
#include "guest.h"

static char *code;
static long count, stride;

static void call_all(long rounds)
{
	while (rounds--)
		for (long i = 0; i < count; i++)
			((int (*)(void))(code + i * stride))();
}

static void bench_lines(const char *name, long line_count, long stride_bytes)
{
	count = line_count;
	stride = stride_bytes;
	bench(name, "round", 1, call_all);
}

TEST(known, "known")
{
	code = map_anonymous(1 << 16, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE);
	for (long offset = 0; offset < 1 << 16; offset += 64)
		arch_emit_return(code + offset, 0);
	__builtin___clear_cache(code, code + (1 << 16));
	bench_lines("fits", 384, 64);
	bench_lines("thrashes", 1024, 64);
	bench_lines("fits-a-set", 7, 4096);
	bench_lines("thrashes-a-set", 9, 4096);
}
"""
CRASHING_BENCHMARK = r"""
#include <sys/syscall.h>
#include "guest.h"

TEST(odd, "odd")
{
	syscall(SYS_sched_get_priority_max, 12345);
}
"""


def run_benchmarks(directory, names, *edits, arch="x86_64", options=()):
    options = ["--bench", ",".join(map(str, names)), "--arch", arch, *options]
    return kernels.run_with_edits(directory, *edits, options=options)


@pytest.fixture(scope="module")
def comment_change_target(tmp_path_factory):
    directory = tmp_path_factory.mktemp("reworded")
    (directory / "known.c").write_text(CACHE_LINE_BENCHMARK)
    edit = (SCHED_CORE_PATH, "Core kernel CPU scheduler code", "The scheduler's core")
    run = run_benchmarks(directory, ["known.c", "switch-pipe"], edit)
    assert run.status == 0
    return run.get_target("x86_64")


@pytest.mark.parametrize(
    ("name", "lines", "misses"),
    [("fits", 384, 0), ("thrashes", 1024, 1024), ("fits-a-set", 7, 0), ("thrashes-a-set", 9, 9)],
)
def test_cache_model_gives_the_expected_miss_count(comment_change_target, name, lines, misses):
    simulation = comment_change_target.bench[name].simulation
    user, kernel = simulation.user.sides.base, simulation.kernel.sides.base
    # Each batch also fetches its own first and last few lines.
    assert user.misses == pytest.approx([misses] * 9, rel=0.001, abs=0.02)
    assert lines < user.lines < lines + 16
    assert user.instructions == comment_change_target.bench[name].instructions.base
    assert not any((kernel.instructions, *kernel.misses))


def test_base_against_itself_shows_no_difference(comment_change_target):
    simulated_results = [
        result for result in comment_change_target.bench.values() if result.simulation
    ]
    assert len(simulated_results) == 5
    for result in simulated_results:
        assert result.instructions.base == result.instructions.patched
        for comparison in (result.simulation.kernel, result.simulation.user):
            assert comparison.sides.base == comparison.sides.patched


@pytest.fixture(scope="module")
def nop_run(tmp_path_factory):
    options = ["--icache", "4K:2:64", "--append", "", "--append", "spectre_v2_user=on"]
    edit = insert_in_switch(catalogue.emit_nops(NOP_COUNT))
    return run_benchmarks(
        tmp_path_factory.mktemp("nops"), ["switch-tail", "switch"], edit, options=options
    )


def test_probe_counts_each_nop_and_its_overhead(nop_run):
    results = nop_run.result.targets[0].bench
    tail, probe_overhead = (
        results["switch-tail"].instructions,
        results["switch-tail-probe"].instructions,
    )
    assert tail.patched - tail.base == pytest.approx(NOP_COUNT, abs=0.2)
    assert 0 < probe_overhead.base == probe_overhead.patched < 10
    function_count = results["switch"].profile.base.functions["finish_task_switch"]
    assert function_count <= tail.base < results["switch"].instructions.base / 4


def test_code_placement_changes_the_misses_of_a_small_cache(nop_run):
    kernel = nop_run.result.targets[0].bench["switch"].simulation.kernel
    assert len(set(kernel.sides.base.misses)) > 3
    assert kernel.trend == "within-spread"


def test_an_option_without_effect_is_reported(nop_run):
    default_target, appended_target = nop_run.kernel_targets
    assert appended_target.id == f"{default_target.id}-spectre_v2_user=on"
    assert (
        default_target.build.patched.output_directory
        == appended_target.build.patched.output_directory
    )
    assert "spectre_v2_user=on" in appended_target.boots.patched[0].log.replay
    assert "spectre_v2_user=on" not in default_target.boots.patched[0].log.replay
    assert "spectre_v2_user=on changed no" in nop_run.stdout
    assert "spectre_v2: Vulnerable" in nop_run.stdout


def test_patched_crash_is_a_finding_and_no_measurement_is_a_missing_result(tmp_path):
    (tmp_path / "odd.c").write_text(CRASHING_BENCHMARK)
    anchor = "SYSCALL_DEFINE1(sched_get_priority_max, int, policy)\n{\n\tint ret = -EINVAL;\n"
    crash_edit = ("kernel/sched/syscalls.c", anchor, anchor + "\tBUG_ON(policy == 12345);\n")
    run = run_benchmarks(tmp_path, ["odd.c"], crash_edit)
    assert run.status == 1
    [finding] = run.get_target("x86_64").findings
    assert "while running: bench:odd" in finding.lines
    run = run_benchmarks(tmp_path, ["odd.c"], insert_in_switch(catalogue.emit_nops(NOP_COUNT)))
    assert run.status == 3
    assert (
        "odd has no result: it measured nothing"
        in run.get_target("x86_64").missing_result_messages[0]
    )
