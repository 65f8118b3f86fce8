"""A pass requires complete evidence, and a failure that base shares is not a finding."""

import re

import msgspec
import pytest
from msgspec.structs import replace

from kxlab.checks.bench import BenchEvidence
from kxlab.checks.boot import BootEvidence
from kxlab.checks.compile import CompileEvidence
from kxlab.checks.size import SizeEvidence
from kxlab.context.job import Job
from kxlab.evaluation.target_assembly import assemble_target
from kxlab.evaluation.verdict import evaluate_run
from kxlab.model.base import Outcome, Sides
from kxlab.model.change import Change, Hunk
from kxlab.model.check_record import CheckRecord
from kxlab.model.findings import CheckResult, TargetDetails, create_missing_result, make_key
from kxlab.model.measures import (
    Bench,
    Coverage,
    CoverageLevel,
    Delta,
    Hook,
    HookResult,
    HookStatus,
    Size,
)
from kxlab.model.policy import DEFAULT_BUDGETS, Budget, Metric, Policy
from kxlab.model.records import Boot, Build, Diagnostic, TestResult
from kxlab.model.result import Result
from kxlab.model.spec import TargetSpec
from kxlab.workloads.options import JobOptions


def duplicate_sides(value):
    return Sides(value, value)


PASSED_BUILD = Build(Outcome.PASS)
FAILED_BUILD = Build(Outcome.FAIL, errors=(Diagnostic("e", "error"),))
PASSED_BOOT = Boot("smoke", Outcome.PASS, tests=(TestResult("t", Outcome.PASS),))
WARNING_BOOT = replace(
    PASSED_BOOT, outcome=Outcome.FAIL, problems=(Diagnostic("w", "WARNING: here"),)
)
FAILED_BOOT = Boot("smoke", Outcome.FAIL, tests=(TestResult("t", Outcome.FAIL, "wrong"),))
SIZE = Size(duplicate_sides(1_000_000), *[duplicate_sides(1)] * 5)
HUNKS = Hunk("a.c"), Hunk("b.c"), Hunk("scripts/c.py")
BUILT, UNBUILT = Coverage(CoverageLevel.BUILT), Coverage(CoverageLevel.NOT_BUILT, "needs CONFIG_X")
PASSED_BUILDS, PASSED_BOOTS = duplicate_sides(PASSED_BUILD), duplicate_sides((PASSED_BOOT,))


def evaluate_records(
    policy=None,
    planned=(),
    builds=PASSED_BUILDS,
    boots=PASSED_BOOTS,
    size=SIZE,
    added_line_count=0,
    switch_instructions=1000.0,
    hook_statuses=(HookStatus.PROVED, HookStatus.PROVED),
    coverage=(BUILT, BUILT, UNBUILT),
    missing_results=(),
):
    """The run's verdict and the kinds of its findings. The defaults are those of a passing run."""
    policy = policy or Policy()
    hook = Hook("sync_core.ipi", Sides(*(HookResult(status, "") for status in hook_statuses)))
    evidence = {
        "compile": CompileEvidence(result=CheckResult(), coverage=coverage),
        "boot": BootEvidence((hook,)),
        "size": SizeEvidence(size, added_line_count=added_line_count),
        "bench": BenchEvidence(
            TargetDetails(bench={"switch-idle": Bench(Sides(1000.0, switch_instructions))})
        ),
    }
    shared_record = CheckRecord(
        builds={"": builds}, boots={"smoke": boots}, missing_results=missing_results
    )
    records = {
        name: replace(shared_record, evidence=msgspec.to_builtins(value))
        for name, value in evidence.items()
    }
    job = Job(TargetSpec("arm64"), Sides(None, None), HUNKS, JobOptions())
    result = evaluate_run(
        Result(
            change=Change("base", "a", "b", hunks=HUNKS),
            policy=policy,
            planned=planned,
            checks=tuple(records),
            targets=(assemble_target(job, records, policy),),
        )
    )
    assert evaluate_run(result) == result
    return result.verdict, {str(finding.kind) for finding in result.targets[0].findings}


def test_full_evidence_passes():
    assert evaluate_records() == ("pass", set())


@pytest.mark.parametrize(
    "overrides",
    [
        {"builds": Sides(FAILED_BUILD, FAILED_BUILD)},
        {"builds": Sides(PASSED_BUILD, replace(PASSED_BUILD, dropped=("CONFIG_PREEMPT=y",)))},
        {"boots": duplicate_sides((WARNING_BOOT,) * 2)},
        {"boots": Sides((PASSED_BOOT,) * 5, (FAILED_BOOT, *[PASSED_BOOT] * 4))},
        {"boots": Sides((), (FAILED_BOOT,))},
        {"hook_statuses": (HookStatus.UNSEEN, HookStatus.UNSEEN)},
        {"hook_statuses": (HookStatus.UNSEEN, HookStatus.FAILED)},
        {"missing_results": (create_missing_result("boot", "incomplete", "the disk is full"),)},
        {"coverage": (UNBUILT, UNBUILT, UNBUILT)},
        {"coverage": (BUILT, UNBUILT, BUILT)},
        {"planned": ("s390x-gcc-lean",)},
        {"policy": Policy(require_coverage=True)},
    ],
    ids=lambda overrides: next(iter(overrides)),
)
def test_a_missing_result_is_unjudged(overrides):
    assert evaluate_records(**overrides) == ("unjudged", set())


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"builds": Sides(PASSED_BUILD, FAILED_BUILD)}, ("fail", {"build"})),
        ({"builds": Sides(FAILED_BUILD, PASSED_BUILD)}, ("pass", set())),
        ({"boots": Sides((PASSED_BOOT,) * 2, (FAILED_BOOT,) * 2)}, ("fail", {"test"})),
        ({"boots": Sides((WARNING_BOOT,) * 2, (PASSED_BOOT,) * 2)}, ("pass", set())),
        ({"hook_statuses": (HookStatus.PROVED, HookStatus.FAILED)}, ("fail", {"test"})),
        ({"hook_statuses": (HookStatus.FAILED, HookStatus.PROVED)}, ("pass", set())),
    ],
)
def test_only_a_failure_of_patched_alone_is_a_finding(overrides, expected):
    assert evaluate_records(**overrides) == expected


@pytest.mark.parametrize(
    ("growth", "added_line_count", "expected"),
    [(1000, 0, "pass"), (1001, 0, "fail"), (3000, 100, "pass"), (20 * 1024, 3, "fail")],
)
def test_the_default_size_budget(growth, added_line_count, expected):
    size = replace(SIZE, bytes=Sides(1_000_000, 1_000_000 + growth))
    assert evaluate_records(size=size, added_line_count=added_line_count)[0] == expected


@pytest.mark.parametrize(("patched", "expected"), [(1020.0, "pass"), (1020.1, "fail")])
def test_the_default_instruction_budget(patched, expected):
    assert evaluate_records(switch_instructions=patched)[0] == expected


def test_an_acceptance_hides_no_other_finding():
    grown = {
        "switch_instructions": 2000.0,
        "size": replace(SIZE, bytes=Sides(1_000_000, 2_000_000)),
    }
    policy = Policy(acceptances={"size:bytes": "needed"})
    assert evaluate_records(policy, **grown) == ("fail", {"bench"})


def test_keys_are_distinct_and_shell_safe():
    subjects = ["a b", "a-b", "a=b", "$(a)", "x" * 99, "x" * 100, "é"]
    keys = {make_key("boot", subject) for subject in subjects}
    assert len(keys) == len(subjects)
    assert all(re.fullmatch(r"boot:[\w-]{1,80}", key, re.ASCII) for key in keys)


def test_an_architecture_budget_takes_precedence_and_growth_can_be_accepted():
    grown = replace(SIZE, bytes=Sides(1_000_000, 1_000_100), symbols=(Delta("f", 0, 100),))
    arch_budget, general_budget = Budget(Metric.BYTES, 50, arch="arm64"), Budget(Metric.BYTES, 500)
    assert evaluate_records(Policy((arch_budget, general_budget)), size=grown) == ("fail", {"size"})
    assert (
        evaluate_records(Policy((replace(arch_budget, arch="s390x"), general_budget)), size=grown)[
            0
        ]
        == "pass"
    )
    assert evaluate_records(Policy((arch_budget,), accept_growth="intended"), size=grown) == (
        "pass",
        set(),
    )
    assert (
        evaluate_records(
            Policy(accept_growth="intended"), boots=Sides((PASSED_BOOT,), (WARNING_BOOT,))
        )[0]
        == "fail"
    )


@pytest.mark.parametrize(
    ("budget", "field"),
    [
        (Budget(Metric.BSS, 8), {"bss": Sides(0, 9)}),
        (Budget(Metric.PERCPU, 8), {"percpu": Sides(0, 9)}),
        (Budget(Metric.IMAGE, 1, percent=True), {"image": Sides(100, 102)}),
        (Budget(Metric.MODULES, 8), {"module_bytes": Sides(0, 9)}),
        (Budget(Metric.FUNCTION, 8, function="f"), {"functions": {"f": Sides(0, 9)}}),
    ],
)
def test_each_metric_has_a_budget(budget, field):
    assert evaluate_records(size=replace(SIZE, **field))[0] == "pass"
    assert (
        evaluate_records(Policy((*DEFAULT_BUDGETS, budget)), size=replace(SIZE, **field))[0]
        == "fail"
    )
