"""The reason that a run gives for a hunk that was compiled and did not run."""

import pytest

from kxlab.analysis.coverage import NO_CODE_CHANGE
from kxlab.evaluation.verdict import evaluate_run
from kxlab.model.base import Outcome, Sides
from kxlab.model.change import Change, Hunk
from kxlab.model.measures import Coverage, CoverageLevel, require_arch, require_settings
from kxlab.model.records import Boot
from kxlab.model.result import Result, Target

BUILT = Coverage(CoverageLevel.BUILT)
OBJECT_TARGET = Target("objects", "x86_64", objects_only=True, bootable=False, coverage=(BUILT,))


def require_options(*names):
    return require_settings(dict.fromkeys(names, "y"))


def create_kernel_target(coverage, outcome=Outcome.PASS):
    """`coverage` is a Coverage, or the reason why the target did not build the hunk."""
    if isinstance(coverage, str):
        coverage = Coverage(CoverageLevel.NOT_BUILT, coverage)
    boots = (Boot("smoke", outcome),) if outcome else ()
    return Target(repr(coverage), "x86_64", boots=Sides(boots, boots), coverage=(coverage,))


def evaluate_hunk(path, *targets):
    change = Change("base", "1", "2", hunks=(Hunk(path),))
    result = evaluate_run(Result(change=change, targets=(OBJECT_TARGET, *targets)))
    assert result.verdict == "pass"
    return result.coverage[0]


@pytest.mark.parametrize(
    ("path", "coverages", "expected"),
    [
        ("fs/open.c", [BUILT], "not reached by any test"),
        ("fs/open.c", [BUILT, NO_CODE_CHANGE], "not reached by any test"),
        ("fs/open.c", [NO_CODE_CHANGE], NO_CODE_CHANGE.reason),
        ("ipc/msg.c", [require_options("SYSVIPC"), BUILT], "not reached by any test"),
        ("fs/open.c", [], "no kernel was booted"),
        ("fs/Makefile", [BUILT], "not kernel code, so nothing executes it"),
        (
            "net/sctp/input.c",
            [require_options("NET", "IP_SCTP"), require_options("IP_SCTP")],
            "CONFIG_IP_SCTP is off in the booted kernels",
        ),
        (
            "arch/x86/kvm/x86.c",
            [require_arch("x86_64"), require_options("VIRTUALIZATION", "KVM")],
            "CONFIG_VIRTUALIZATION, CONFIG_KVM are off in the booted kernels",
        ),
        ("arch/arm/mm/init.c", [require_arch("arm")], "no arm kernel was booted"),
        ("drivers/net/tun.c", [require_options("TUN")], "CONFIG_TUN is off in the booted kernels"),
        (
            "drivers/net/ethernet/intel/e1000/e1000_main.c",
            [require_options("E1000")],
            "not reached: a driver that needs its device; "
            "CONFIG_E1000 is off in the booted kernels",
        ),
        (
            "drivers/tty/serial/8250/8250_pci.c",
            [BUILT],
            "not reached: no test calls it, or the emulated machine has no such device",
        ),
        (
            "include/net/sctp/sm.h",
            ["no built file includes it"],
            "not in the booted kernels: no built file includes it",
        ),
    ],
)
def test_a_compiled_hunk_has_the_reason_why_it_did_not_run(path, coverages, expected):
    coverage = evaluate_hunk(path, *map(create_kernel_target, coverages))
    assert (coverage.level, coverage.reason) == ("built", expected)


@pytest.mark.parametrize(
    ("outcome", "expected"),
    [
        (None, "no kernel that contains it was booted"),
        (Outcome.CRASH, "not seen to run before the kernel crashed or hung"),
    ],
)
def test_not_reached_needs_a_boot_that_finished(outcome, expected):
    assert evaluate_hunk("fs/open.c", create_kernel_target(BUILT, outcome)).reason == expected


def test_a_hunk_that_ran_on_one_target_has_no_reason():
    executed = Coverage(CoverageLevel.EXECUTED, workloads=("boot",))
    assert evaluate_hunk("fs/open.c", *map(create_kernel_target, [BUILT, executed])) == executed
