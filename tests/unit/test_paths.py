"""The rules of the path benchmarks: selection, comparison, budgets and fixes."""

import pytest

from kxlab.checks import budgets
from kxlab.checks.bench import BenchCheck, BenchEvidence
from kxlab.checks.bench.comparison import compare_counts
from kxlab.checks.bench.fix_commits import measure_fix_growth
from kxlab.checks.bench.samples import PathCount
from kxlab.checks.bench.selection import PathSurvey, select_paths
from kxlab.config.path_catalog import list_path_names
from kxlab.config.settings import parse_settings
from kxlab.context.job import SeriesCommit
from kxlab.errors import InputError
from kxlab.model.base import Sides
from kxlab.model.findings import TargetDetails
from kxlab.model.measures import Bench
from kxlab.model.policy import Policy
from kxlab.source.patches.backports import is_fix_message


def create_count(
    medians,
    *,
    excess=(0, 0, 0),
    excess_function="refill",
    unsteady=(),
    calls=None,
    has_clean_samples=True,
):
    """`excess` is each group's mean in a function that most operations do not call."""
    groups = tuple(medians | {excess_function: x} for x in excess)
    calls = dict.fromkeys(medians, 1) | (calls or {})
    return PathCount(has_clean_samples, set(unsteady), calls, medians, groups)


BASE_FUNCTIONS = {"do_open": 900, "kmem_cache_free": 100}


def compare_with_base(patched, changed_functions=()):
    return compare_counts(
        Sides(create_count(BASE_FUNCTIONS), patched), changed_functions.__contains__
    )


def test_the_catalog_has_distinct_names_and_runs_the_audited_call_last():
    names = list_path_names()
    assert len(set(names)) == len(names) >= 40
    assert names[-1] == "syscall-audit"


@pytest.mark.parametrize(
    ("changed_functions", "expected"),
    [
        ({"do_open"}, ["open", "read"]),  # in the set-up of `read`
        ({"vfs_read"}, ["read"]),
        ({"driver_ioctl"}, []),
        ({"mount_root"}, ["open", "read", "fork"]),
        ({"copy_process"}, ["open", "read", "fork"]),
        (None, ["open", "read", "fork"]),
    ],
)
def test_selection_follows_coverage_and_shared_state(changed_functions, expected):
    measured = {"open": "do_open", "read": "vfs_read", "fork": "copy_process"}
    functions = {name: {function} for name, function in measured.items()}
    functions |= {"read": {"vfs_read", "do_open"}, "boot": {"mount_root", *measured.values()}}
    counts = {name: create_count({function: 1}) for name, function in measured.items()}
    assert select_paths(PathSurvey(counts, functions), changed_functions) == expected


@pytest.mark.parametrize(
    ("changed_functions", "call_count", "expected_growth"),
    [((), 1, 0), (("kmem_cache_free",), 1, 2), ((), 2, 2)],
)
def test_an_allocator_moves_only_with_its_code_or_its_calls(
    changed_functions, call_count, expected_growth
):
    functions, calls = BASE_FUNCTIONS | {"kmem_cache_free": 102}, {"kmem_cache_free": call_count}
    bench = compare_with_base(create_count(functions, calls=calls), changed_functions)
    assert (bench.growth, bench.is_exact) == (expected_growth, True)


@pytest.mark.parametrize(
    ("patched", "expected_growth"),
    [
        (create_count(BASE_FUNCTIONS | {"kmem_cache_free": 400}), 300),
        (create_count(BASE_FUNCTIONS, excess=(120, 100, 130)), 100),
        (create_count(BASE_FUNCTIONS, excess=(60, 50, 70), unsteady=["do_open"]), 50),
        (create_count({"do_open": 901_000}, has_clean_samples=False), 900_000),
    ],
    ids=["allocator", "intermittent", "unsteady", "longer than a tick"],
)
def test_irregular_growth_is_bounded_and_not_called_exact(patched, expected_growth):
    bench = compare_with_base(patched)
    assert (bench.growth, bench.is_exact) == (expected_growth, False)


@pytest.mark.parametrize(("changed_functions", "growth"), [((), 0), (("blake2s_update",), 300)])
def test_entropy_mixing_in_every_group_counts_only_if_its_code_changed(changed_functions, growth):
    patched = create_count(BASE_FUNCTIONS, excess=(300,) * 3, excess_function="blake2s_update")
    assert compare_with_base(patched, changed_functions).growth == growth


def test_an_outlier_moves_no_count_and_an_unsteady_count_has_no_figure():
    assert compare_with_base(create_count(BASE_FUNCTIONS, excess=(0, 900, 0))).growth == 0
    assert compare_with_base(create_count(BASE_FUNCTIONS, unsteady=["do_open"])) is None


@pytest.mark.parametrize(
    ("settings", "base", "growth", "expected_names"),
    [
        ("", 100, 25, ["switch"]),
        ("", 100, 26, ["switch", "open", "stat"]),
        ("", 2000, 40, []),
        ("", 2000, 41, ["switch", "open", "stat"]),
        ("instructions = 0", 2000, 1, ["switch"]),
        ("instructions.open = 0", 2000, 1, ["open"]),
        ('instructions = 50\n"instructions.open" = "9%"', 2000, 41, ["stat"]),
        ("instructions.switch = 0", 2000, 1, ["switch"]),
        ("instructions.open = 9\n[budget.arch.arm64]\ninstructions.open = 0", 2000, 1, ["open"]),
    ],
)
def test_instruction_budgets(settings, base, growth, expected_names):
    all_budgets = parse_settings(f"[budget]\n{settings}\n".encode()).budgets
    bench = Bench(Sides(base, base + growth))
    evidence = BenchEvidence(
        TargetDetails(bench={"switch": bench}), paths={"open": bench, "stat": bench}
    )
    policy = Policy(budgets.select_budgets(all_budgets, "arm64"))
    findings = BenchCheck().evaluate_target(evidence, policy).findings
    assert [finding.key for finding in findings] == [f"bench:{name}" for name in expected_names]


@pytest.mark.parametrize(
    ("settings", "expected_hint"),
    [("instructions.opne = 1", "open"), ("instructions = 1\ninstructions.open = 1", "quote")],
)
def test_a_wrong_budget_key_is_refused_with_a_hint(settings, expected_hint):
    with pytest.raises(InputError) as error:
        parse_settings(f"[budget]\n{settings}\n".encode())
    assert expected_hint in error.value.hint


@pytest.mark.parametrize(
    ("subject", "message", "expected"),
    [
        ("fs: check", 'Fixes: 0123456789ab ("fs: add")', True),
        ("fs: undo", "This reverts commit 0123456789abcdef.", True),
        ('Revert "fs: add"', "", True),
        ("fs: check", "[ Upstream commit 0123456789abcdef ]", True),
        ("fs: fix a leak", "This fixes: the leak.\nFixes: the leak", False),
        ("fs: revert to polling", "> Fixes: 0123456789ab", False),
    ],
)
def test_a_fix_is_recognised_by_its_message(subject, message, expected):
    assert is_fix_message(subject, f"{subject}\n\n{message}\n") is expected


@pytest.mark.parametrize(
    ("fix_flags", "growth_by_number", "expected"),
    [
        ((False, False), {}, 0),
        ((True, True), {}, 100),
        ((False, True, True, False), {1: 10, 3: 70}, 60),
        ((False, True), {1: None}, 0),  # the first commit does not build
    ],
)
def test_only_measured_growth_is_attributed_to_fixes(fix_flags, growth_by_number, expected):
    series = [SeriesCommit("", None, number=n, is_fix=x) for n, x in enumerate(fix_flags, 1)]

    def measure_growth(commit, names):
        growth = growth_by_number[commit.number]
        return {} if growth is None else dict.fromkeys(names, growth)

    assert measure_fix_growth(series, {"open": 100}, measure_growth).get("open", 0) == expected


def test_a_path_with_a_budget_and_no_exact_count_is_a_missing_result():
    evidence = BenchEvidence(TargetDetails(), inexact_paths=("open", "stat"))
    policy = Policy(parse_settings(b"[budget]\ninstructions.open = 5\n").budgets)
    missing_results = BenchCheck().evaluate_target(evidence, policy).missing_results
    assert [missing.key for missing in missing_results] == ["bench:open"]
