"""Other compilers and configs."""

import pytest

from faults import catalogue
from support import kernels
from support.kernels import EXAMPLE_SERIES, insert_in_switch

# Compatible profiles are combined so that they share one build.
DEBUG_PROFILE = "debug+nopreempt+nohz+mitigations"


def test_the_example_with_both_compilers_at_both_levels(tmp_path):
    matrix = ["--arch", "x86_64,arm64", "--cc", "gcc,clang", "--profile", "lean,size"]
    run = kernels.run_with_edits(tmp_path, options=["--patch", EXAMPLE_SERIES, *matrix])
    assert [target.verdict for target in run.kernel_targets] == ["pass"] * 8


@pytest.mark.parametrize(
    ("arch", "profile"),
    [
        ("x86_64", DEBUG_PROFILE),
        ("x86_64", "defconfig"),
        ("riscv64", "rt+up+modules"),
    ],
)
def test_every_profile_boots(tmp_path, arch, profile):
    options = ["--arch", arch, "--profile", profile]
    run = kernels.run_with_edits(
        tmp_path, insert_in_switch(catalogue.emit_nops(1)), options=options
    )
    target = run.get_target(arch)
    assert (run.status, target.verdict) == (0, "pass")
    assert target.build.base.dropped == ()
    assert bool(target.size.module_bytes) == ("modules" in profile or profile == "defconfig")


def test_debug_profile_detects_a_sleeping_lock_in_the_switch(tmp_path):
    options = ["--arch", "x86_64", "--profile", DEBUG_PROFILE, "--accept-growth", "a test"]
    run = kernels.run_with_edits(tmp_path, catalogue.SLEEPING_LOCK, options=options)
    assert run.finding_kinds == {"x86_64": {"boot"}}
    assert any(
        "sleeping function" in finding.message for finding in run.get_target("x86_64").findings
    )


def test_an_impossible_combination_is_listed(tmp_path):
    options = ["--arch", "sparc64", "--cc", "gcc,clang", "--profile", "lean,rt"]
    run = kernels.run_with_edits(
        tmp_path, insert_in_switch(catalogue.emit_nops(1)), options=options
    )
    reasons = {target.id: target.impossible for target in run.result.targets}
    assert run.status == 0
    assert not reasons["sparc64-gcc-lean"]
    assert "CONFIG_PREEMPT_RT" in reasons["sparc64-gcc-rt"]
    assert "clang" in reasons["sparc64-clang-lean"]
