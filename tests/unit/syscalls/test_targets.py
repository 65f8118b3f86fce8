"""The kernels that `syscalls` and `sanitize` add to a run, and the calls that they prefer."""

from types import SimpleNamespace

import pytest

from kxlab.analysis.proximity import Proximity, weigh_workloads
from kxlab.checks.bench import BenchCheck
from kxlab.checks.sanitize import SanitizeCheck
from kxlab.checks.syscalls import SyscallsCheck
from kxlab.model.spec import TargetSpec

DEFAULT_TARGETS = [TargetSpec(x) for x in ("x86_64", "arm64", "riscv64", "s390x", "sparc64")]


def select_ids(check, targets, path="fs/open.c"):
    context = SimpleNamespace(targets=targets, changed_paths=[path])
    return sorted(spec.id for spec in check.select_targets(context))


def test_wide_kernels_replace_their_lean_ones():
    assert select_ids(SyscallsCheck(), DEFAULT_TARGETS) == [
        "arm64-gcc-lean",
        "riscv64-gcc-lean",
        "s390x-gcc-wide",
        "sparc64-gcc-lean",
        "x86_64-gcc-wide",
    ]


@pytest.mark.parametrize(
    ("targets", "path", "expected_arch"),
    [
        (DEFAULT_TARGETS[::-1], "fs/open.c", "x86_64"),
        (DEFAULT_TARGETS, "arch/riscv/mm/fault.c", "riscv64"),
        (DEFAULT_TARGETS, "arch/arm/mm/fault.c", "x86_64"),
        (DEFAULT_TARGETS[1:], "arch/x86/mm/fault.c", "arm64"),
    ],
)
def test_one_architecture_has_the_sanitizers_and_a_wide_kernel(targets, path, expected_arch):
    assert select_ids(SanitizeCheck(), targets, path) == [f"{expected_arch}-gcc-wide+sanitize"]
    assert f"{expected_arch}-gcc-wide" in select_ids(SyscallsCheck(), targets, path)


@pytest.mark.parametrize("check", [SyscallsCheck(), SanitizeCheck()])
def test_targets_that_do_not_boot_add_no_kernel(check):
    assert select_ids(check, [TargetSpec("x86_64", boot=False)]) == []


def test_user_target_named_wide_keeps_its_id():
    targets = [TargetSpec("x86_64", profile="defconfig", name="wide")]
    assert select_ids(SyscallsCheck(), targets) == ["x86_64-gcc-wide", "x86_64-gcc-wide.fixed"]


def test_rare_call_on_a_changed_line_weighs_most():
    weights = weigh_workloads(
        {
            ("a.c", 1): (Proximity.CHANGED_LINE, frozenset({"rare"})),
            ("a.c", 2): (Proximity.CHANGED_LINE, frozenset({"rare", "common"})),
            ("a.c", 9): (Proximity.SAME_FILE, frozenset({"distant"})),
        }
    )
    assert weights == {"rare": 9, "common": 3, "distant": 1}


@pytest.mark.parametrize(
    ("has_chosen_config", "checks", "has_wide_target"),
    [(False, ["bench"], True), (True, ["bench"], False), (True, ["bench", "syscalls"], True)],
)
def test_bench_builds_no_other_config_for_a_user_who_names_one(
    has_chosen_config, checks, has_wide_target
):
    context = SimpleNamespace(
        targets=DEFAULT_TARGETS,
        changed_paths=[],
        options=SimpleNamespace(benches=()),
        selected_checks=checks,
        has_chosen_config=has_chosen_config,
    )
    profiles = {spec.profile for spec in BenchCheck().select_targets(context)}
    assert ("wide" in profiles) == has_wide_target
