"""Exact sizes and instruction counts, on real kernels for all five architectures."""

import hashlib
from pathlib import Path

import pytest

from faults import catalogue
from support import kernels
from support.kernels import DEFAULT_ARCHES, SCHED_CORE_PATH, insert_in_switch

SWITCH_BENCHMARKS = ("switch", "switch-pipe", "switch-idle", "switch-thread")
NOP_COUNT = 7
STRING_LENGTH = 1500
COMMENT = "Core kernel CPU scheduler code"


@pytest.fixture(scope="module")
def comment_change_run(tmp_path_factory):
    return kernels.run_with_edits(
        tmp_path_factory.mktemp("reworded"), (SCHED_CORE_PATH, COMMENT, "The scheduler's core")
    )


@pytest.fixture(scope="module")
def nop_run(tmp_path_factory):
    return kernels.run_with_edits(
        tmp_path_factory.mktemp("nops"), insert_in_switch(catalogue.emit_nops(NOP_COUNT))
    )


@pytest.mark.parametrize("arch", DEFAULT_ARCHES)
def test_a_reworded_comment_changes_nothing(comment_change_run, arch):
    target = comment_change_run.get_target(arch)
    assert (comment_change_run.status, target.verdict) == (0, "pass")
    for _, boots in target.boots.items():
        assert boots
        assert all(
            "ktap: # end" in (comment_change_run.output_directory / boot.log.path).read_text()
            for boot in boots
        )
    base, patched = (Path(build.output_directory) / "vmlinux" for _, build in target.build.items())
    assert base != patched
    assert (
        hashlib.sha256(base.read_bytes()).digest() == hashlib.sha256(patched.read_bytes()).digest()
    )
    assert target.size.bytes.base == target.size.bytes.patched > 10**6
    assert target.size.image.base == target.size.image.patched
    for name in SWITCH_BENCHMARKS:
        counts = target.bench[name].instructions
        assert counts.base == counts.patched > 500


def test_shifted_lines_give_no_finding(tmp_path):
    edit = SCHED_CORE_PATH, COMMENT, COMMENT + "\n *" * 3
    # `compile` compares the kernels' warnings. A comment gives it no single object to compile.
    run = kernels.run_with_edits(tmp_path, edit, compile_objects=True)
    assert run.status == 0
    assert {target.verdict for target in run.kernel_targets} == {"pass"}
    assert run.result.hunks_total == 0


@pytest.mark.parametrize("arch", DEFAULT_ARCHES)
def test_each_nop_is_one_more_instruction(nop_run, arch):
    for name in SWITCH_BENCHMARKS:
        counts = nop_run.get_target(arch).bench[name].instructions
        assert counts.patched - counts.base == NOP_COUNT, name
    bench = nop_run.get_target(arch).bench["switch"]
    assert bench.counter.patched - bench.counter.base == pytest.approx(NOP_COUNT, abs=0.1)


@pytest.mark.parametrize("arch", DEFAULT_ARCHES)
def test_the_plugin_agrees_with_the_guests_counter(nop_run, arch):
    bench = nop_run.get_target(arch).bench["switch"]
    assert bench.counter.base == pytest.approx(bench.instructions.base, abs=0.1)
    assert bench.counter.patched == pytest.approx(bench.instructions.patched, abs=0.1)


@pytest.mark.parametrize(
    ("arch", "nop_size"),
    [("x86_64", 1), ("arm64", 4), ("riscv64", 2), ("s390x", 4), ("sparc64", 4)],
)
def test_growth_within_alignment_padding_is_measured(nop_run, arch, nop_size):
    size = nop_run.get_target(arch).size
    growth = size.bytes.patched - size.bytes.base
    assert growth > 0
    assert growth == pytest.approx(NOP_COUNT * nop_size, abs=64)


@pytest.mark.parametrize("arch", DEFAULT_ARCHES)
def test_the_added_line_is_reported_as_executed(nop_run, arch):
    [coverage] = nop_run.get_target(arch).coverage
    assert coverage.level == "executed"
    assert {"boot", "switch"} <= set(coverage.workloads)


def test_asm_shows_the_nops_and_no_addresses(nop_run):
    output = kernels.run_kxlab(
        "asm", "finish_task_switch", nop_run.output_directory, "--arch", "arm64"
    ).stdout
    changed_lines = [line for line in output.splitlines()[3:] if line[0] in "+-"]
    assert changed_lines.count("+    nop") >= NOP_COUNT
    assert {line[1:].strip() for line in changed_lines} == {"nop"}


def test_growth_that_is_only_a_string_is_measured(tmp_path):
    run = kernels.run_with_edits(tmp_path, catalogue.inject_string_literal(STRING_LENGTH))
    for arch in DEFAULT_ARCHES:
        size = run.get_target(arch).size
        assert size.bytes.patched - size.bytes.base == pytest.approx(STRING_LENGTH, abs=64), arch
