"""Compares the attempts that both sides made at each plan."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from msgspec.structs import replace

from kxlab.analysis.case_alignment import align_tests
from kxlab.model.base import Outcome, Sides
from kxlab.model.change import Hunk
from kxlab.model.diagnostic_matching import match_kernel_reports
from kxlab.model.findings import Finding, Kind
from kxlab.model.records import Boot, Diagnostic

# A failure is reproducible if it occurs in at least this fraction of a side's attempts.
_MIN_FAILURE_RATE = 0.8
_FATAL_OUTCOMES = (Outcome.CRASH, Outcome.TIMEOUT)
_MAX_OUTPUT_LINES = 8


class Blame(Enum):
    PATCH = auto()  # a finding
    REPORT = auto()  # a test that failed during a kernel report, which is the finding
    BOTH = auto()  # base fails too, or did not run that far: no finding, and no pass
    FLAKY = auto()  # not reproducible on patched, or intermittent on base: likewise
    FIXED = auto()  # reproducible on base, and patched always runs past that point without it
    BASE = auto()  # on base alone, without evidence of a fix


@dataclass(frozen=True)
class BootFailure:
    blame: Blame
    finding: Finding
    subject: str  # its stable identity in a plan: "log KEY", "test NAME", "absent NAME", ...
    tests: tuple[str, ...] = ()  # for "log KEY", those that were running
    is_on_base: bool = False  # at least one attempt of base has it


@dataclass(frozen=True)
class _Symptom:
    """One failure in one boot."""

    finding: Finding
    is_comparable: bool  # base ran far enough to show whether it has this too


def compare_boots(boots: Sides[tuple[Boot, ...]], hunks: Sequence[Hunk]) -> Iterator[BootFailure]:
    """The failures of every plan that patched ran. `hunks` is the diff from base to patched."""
    for plan_name in dict.fromkeys(boot.name for boot in boots.patched):
        base = [boot for boot in boots.base if boot.name == plan_name]
        patched = [boot for boot in boots.patched if boot.name == plan_name]
        yield from _merge_consequences(list(_compare_attempts(base, patched, hunks)))


def is_settled(base: Sequence[Boot], patched: Sequence[Boot], hunks: Sequence[Hunk]) -> bool:
    """Whether these attempts at one plan suffice. `base` is empty if only patched runs it."""
    blames = {failure.blame for failure in _compare_attempts(base, patched, hunks)}
    if not blames or not base:
        return True
    return len(patched) > 1 and Blame.FLAKY not in blames


def _merge_consequences(failures: Sequence[BootFailure]) -> Iterator[BootFailure]:
    """`failures` with one finding for each crash, hang or report, however many tests it fails."""
    reports = [failure for failure in failures if failure.blame is Blame.PATCH and failure.tests]
    affected_subjects = {f"test {name}" for report in reports for name in report.tests}
    hangs: dict[str, list[BootFailure]] = {}
    for failure in failures:
        # A hang has no site, so its key names the test. That matters only in comparing with base.
        if failure in reports and failure.subject.endswith(suffix := f" in {failure.tests[0]}"):
            hangs.setdefault(failure.subject.removesuffix(suffix), []).append(failure)
        elif failure.blame is Blame.PATCH and failure.subject in affected_subjects:
            yield BootFailure(Blame.REPORT, failure.finding, failure.subject)
        else:
            yield failure
    for subject, (first, *others) in hangs.items():
        message = ", ".join([first.finding.message, *(other.tests[0] for other in others)])
        yield BootFailure(Blame.PATCH, replace(first.finding, message=message), subject)


def _compare_attempts(
    base: Sequence[Boot], patched: Sequence[Boot], hunks: Sequence[Hunk]
) -> Iterator[BootFailure]:
    patched = [align_tests(boot, base, hunks) for boot in patched]
    base, patched = _align_problems(base, patched, hunks)
    # Patched need not pass a test that some attempts of base skip or omit.
    expected_tests = {name for boot in base for name in _select_tests(boot, Outcome.PASS)}
    for boot in base:
        expected_tests -= _select_tests(boot, Outcome.SKIP) | _find_absent(boot, expected_tests)
    base_symptoms = [_find_symptoms(boot, (), set()) for boot in base]
    patched_symptoms = [_find_symptoms(boot, base, expected_tests) for boot in patched]
    findings, comparable_subjects = {}, set()
    for symptoms in (*base_symptoms, *patched_symptoms):
        for subject, symptom in symptoms.items():
            findings[subject] = symptom.finding
            if symptom.is_comparable:
                comparable_subjects.add(subject)
    for subject, finding in findings.items():
        base_count = sum(subject in symptoms for symptoms in base_symptoms)
        patched_count = sum(subject in symptoms for symptoms in patched_symptoms)
        if not base:
            blame = Blame.BOTH
        elif not patched_count:
            failed_boots = [b for b, s in zip(base, base_symptoms, strict=True) if subject in s]
            is_fixed = _is_reproducible(subject, base_symptoms, patched_symptoms) and all(
                _runs_past_failure(subject, old, new) for old in failed_boots for new in patched
            )
            blame = Blame.FIXED if is_fixed else Blame.BASE
        elif not _is_reproducible(subject, patched_symptoms, base_symptoms):
            blame = Blame.FLAKY
        elif not base_count:
            blame = Blame.PATCH if subject in comparable_subjects else Blame.BOTH
        else:
            blame = Blame.BOTH if base_count == len(base) else Blame.FLAKY
        if patched_count not in (0, len(patched)) or base_count not in (0, len(base)):
            counts = f"{patched_count} of {len(patched)} patched boots"
            counts += f", {base_count} of {len(base)} base"
            finding = replace(finding, message=f"{finding.message} (flaky: {counts})")
        tests = (
            test
            for boot in patched
            for problem in boot.problems
            if subject == f"log {problem.key}"
            for test in (problem.test, *problem.other_tests)
        )
        test_names = tuple(filter(None, dict.fromkeys(tests)))
        yield BootFailure(blame, finding, subject, test_names, bool(base_count))


def _align_problems(
    base: Sequence[Boot], patched: Sequence[Boot], hunks: Sequence[Hunk]
) -> tuple[list[Boot], list[Boot]]:
    """Both sides with new problem keys, equal exactly where two problems are the same one."""
    base_problems, patched_problems = _list_problems(base), _list_problems(patched)
    repeat_counts = Counter[str]()

    def allocate_key(problem: Diagnostic) -> str:
        key = f"{problem.key} in {problem.function}" if problem.function else problem.key
        repeat_counts[key] += 1
        return key if repeat_counts[key] == 1 else f"{key} {repeat_counts[key]}"

    def replace_keys(boot: Boot, keys: dict[object, str]) -> Boot:
        problems = (replace(problem, key=keys[problem.site]) for problem in boot.problems)
        return replace(boot, problems=tuple(problems))

    base_keys: dict[object, str] = {p.site: allocate_key(p) for p in base_problems}
    patched_keys: dict[object, str] = {}
    matches = match_kernel_reports(base_problems, patched_problems, hunks)
    for index, problem in enumerate(patched_problems):
        if index in matches:
            patched_keys[problem.site] = base_keys[base_problems[matches[index]].site]
        else:
            patched_keys[problem.site] = allocate_key(problem)
    return (
        [replace_keys(boot, base_keys) for boot in base],
        [replace_keys(boot, patched_keys) for boot in patched],
    )


def _list_problems(boots: Sequence[Boot]) -> list[Diagnostic]:
    """One problem for each site, in an order that does not depend on the order of occurrence."""
    by_site = {problem.site: problem for boot in boots for problem in boot.problems}
    return [by_site[site] for site in sorted(by_site)]


def _is_reproducible(
    subject: str, side: Sequence[dict[str, _Symptom]], other_side: Sequence[dict[str, _Symptom]]
) -> bool:
    """A race can give a different symptom each time, so any counts if `other_side` has none."""
    if any(other_side):
        failure_count = sum(subject in symptoms for symptoms in side)
    else:
        failure_count = sum(map(bool, side))
    return failure_count >= _MIN_FAILURE_RATE * len(side)


def _runs_past_failure(subject: str, base: Boot, patched: Boot) -> bool:
    """Whether `patched` completed the part of the plan in which `base` had failure `subject`."""
    category, _, test_name = subject.partition(" ")
    if category == "test":
        return test_name in _select_tests(patched, Outcome.PASS)
    if _is_finished(patched):
        return True
    if not _has_started_tests(base):
        return _has_started_tests(patched)
    has_new_problem = bool(_get_problem_keys(patched) - _get_problem_keys(base))
    return _select_unfinished(patched) < _select_unfinished(base) and not has_new_problem


def _find_symptoms(
    boot: Boot, base: Sequence[Boot], expected_tests: set[str]
) -> dict[str, _Symptom]:
    """Every failure of `boot`, by subject."""
    log, symptoms = replace(boot.log, text=""), {}

    def add_symptom(
        subject: str, kind: Kind, message: str, lines: tuple[str, ...], is_comparable: bool
    ) -> None:
        symptoms[subject] = _Symptom(Finding(kind, message, lines, log), is_comparable)

    # A report in the kernel log may belong to any test.
    is_log_comparable = _base_ran_as_far(base, boot)
    for problem in boot.problems:
        subject = f"log {problem.key}"
        add_symptom(subject, Kind.BOOT, problem.message, problem.lines, is_log_comparable)
    base_keys = {key for attempt in base for key in _get_problem_keys(attempt)}
    has_new_problem = bool(_get_problem_keys(boot) - base_keys)
    # The same crash, gone from one test and new in another, may be base's at another time.
    is_crash_comparable = (has_new_problem and _has_stable_problems(base)) or any(
        _select_unfinished(attempt) <= _select_unfinished(boot) for attempt in base
    )
    for test in boot.tests:
        name, lines = test.name, test.output[-_MAX_OUTPUT_LINES:]
        is_fatal = test.outcome in _FATAL_OUTCOMES
        # A crash or a hang is normally among the problems too.
        if test.outcome is Outcome.FAIL or (is_fatal and not boot.problems):
            is_comparable = any(_completes_test(attempt, name) for attempt in base)
            add_symptom(f"test {name}", Kind.TEST, f"{name}: {test.message}", lines, is_comparable)
        elif is_fatal and name in expected_tests and not (is_log_comparable and has_new_problem):
            message = f"{name} passes on base, and now ends in a {test.outcome}"
            add_symptom(f"crash {name}", Kind.BOOT, message, lines, is_crash_comparable)
        elif test.outcome is Outcome.SKIP and name in expected_tests:
            message = f"{name} passes on base and is now skipped: {test.message}"
            add_symptom(f"skip {name}", Kind.TEST, message, (), True)
    absent_tests = _find_absent(boot, expected_tests)
    descriptions = {test.name: test.message for attempt in base for test in attempt.tests}
    for name in sorted(absent_tests):
        if not _get_parents(name) & absent_tests:
            title = f"{name} ({descriptions[name]})" if descriptions[name] else name
            message = f"{title} passes on base, and did not run with the patch"
            add_symptom(f"absent {name}", Kind.TEST, message, (), True)
    if not symptoms and boot.outcome is not Outcome.PASS:
        message = f"the {boot.name} boot ended as {boot.outcome}"
        add_symptom("outcome", Kind.BOOT, message, (), is_log_comparable)
    return symptoms


def _base_ran_as_far(base: Sequence[Boot], patched: Boot) -> bool:
    """Whether an attempt of base finished, or `patched` stopped wherever that attempt did."""
    for attempt in base:
        if _is_finished(attempt):
            return True
        stops_at_same_point = (
            not _is_finished(patched)
            and _has_started_tests(attempt) >= _has_started_tests(patched)
            and _select_unfinished(attempt) <= _select_unfinished(patched)
            and _select_tests(attempt, Outcome.NOT_RUN) <= _select_tests(patched, Outcome.NOT_RUN)
        )
        # If base's crash varies between attempts, a different crash is no evidence.
        repeats_crash = _get_problem_keys(attempt) <= _get_problem_keys(patched)
        if (
            attempt.problems
            and stops_at_same_point
            and (repeats_crash or _has_stable_problems(base))
        ):
            return True
    return False


def _completes_test(base: Boot, name: str) -> bool:
    """Whether `base` ran test `name` to its end, or would have if it had that test."""
    if any(test.name == name for test in base.tests):
        return name not in _select_unfinished(base)
    started_all = bool(base.tests) and not _select_tests(base, Outcome.NOT_RUN)
    return _is_finished(base) or (started_all and not _get_parents(name) & _select_unfinished(base))


def _find_absent(boot: Boot, names: set[str]) -> set[str]:
    """The tests in `names` that have no result, although their program or suite ran to its end."""
    present_tests = {test.name for test in boot.tests}
    incomplete_tests = _select_unfinished(boot) | _select_tests(boot, Outcome.SKIP)
    # A collection that ran no test at all is reported as a missing result by its runner.
    collections = {name.partition(":")[0] for name in present_tests}
    return {
        name
        for name in names - present_tests
        if name.partition(":")[0] in collections and not _get_parents(name) & incomplete_tests
    }


def _has_stable_problems(attempts: Sequence[Boot]) -> bool:
    return len({frozenset(_get_problem_keys(attempt)) for attempt in attempts}) == 1


def _get_problem_keys(boot: Boot) -> set[str]:
    return {problem.key for problem in boot.problems}


def _select_tests(boot: Boot, *outcomes: Outcome) -> set[str]:
    return {test.name for test in boot.tests if test.outcome in outcomes}


def _select_unfinished(boot: Boot) -> set[str]:
    return _select_tests(boot, *_FATAL_OUTCOMES, Outcome.NOT_RUN)


def _has_started_tests(boot: Boot) -> bool:
    return any(test.outcome is not Outcome.NOT_RUN for test in boot.tests)


def _is_finished(boot: Boot) -> bool:
    return boot.outcome in (Outcome.PASS, Outcome.FAIL)


def _get_parents(name: str) -> set[str]:
    """The program or suite that test `name` is a case of, and those above it."""
    return {name[:index] for index, character in enumerate(name) if character == "/"}
