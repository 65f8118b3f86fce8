"""Parses the TAP output of kselftests and KUnit into one result for each test case."""

import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from kxlab.model.base import Outcome
from kxlab.model.records import TestResult

_RESULT_LINE = re.compile(r"(ok|not ok) (\d{1,6})\b *(?:- )?(.*)")
_PLAN_LINE = re.compile(r"1\.\.(\d{1,6})\b.*")
_VERSION_LINE = re.compile(r"K?TAP version \d+")
_SKIP_DIRECTIVE = re.compile(r"(?i)# *(SKIP|XFAIL|TODO)\b")
_KUNIT_INDENT = "    "
_SUITE_HEADER = f"{_KUNIT_INDENT}# Subtest: "
_MAX_CONTEXT_LINES = 20
_MAX_OMITTED_CASES = 1000


def parse_program_output(step_name: str, output: str) -> list[TestResult]:
    """Parse the cases in `output`. Each is named by its number: its description can vary.

    A script that runs several programs prints a TAP document for each.
    """
    documents: list[list[str]] = [[]]
    for line in output.splitlines():
        if _VERSION_LINE.fullmatch(line):
            documents.append([])
        documents[-1].append(line)
    documents = documents if _has_tap(documents[0]) else documents[1:]
    names = (
        [f"{step_name}/{n + 1}" for n in range(len(documents))] if documents[1:] else [step_name]
    )
    return [
        result
        for name, lines in zip(names, documents, strict=False)
        for result in _parse_cases(name, lines, by_title=False)
    ]


def parse_kunit_log(suite_glob: str, kernel_log: Sequence[str]) -> list[TestResult]:
    """Parse the cases of the suites that match `suite_glob`.

    A parameterised case has one result for all its parameters.
    """
    results = []
    for index, line in enumerate(kernel_log):
        suite = line.removeprefix(_SUITE_HEADER)
        if line.startswith(_SUITE_HEADER) and fnmatchcase(suite, suite_glob):
            results += _parse_suite(f"kunit:{suite}", kernel_log[index:])
    return results


def _parse_suite(name: str, kernel_log: Sequence[str]) -> list[TestResult]:
    """`kernel_log` starts with the suite's header."""
    lines: list[str] = []
    for line in kernel_log:
        if suite_result := _RESULT_LINE.fullmatch(line):
            cases = list(_parse_cases(name, lines, by_title=True))
            if suite_result[1] == "ok" or any(case.outcome is Outcome.FAIL for case in cases):
                return cases
            return [
                *cases,
                TestResult(name, Outcome.FAIL, "it failed", tuple(lines[-_MAX_CONTEXT_LINES:])),
            ]
        lines.append(line.removeprefix(_KUNIT_INDENT))
    unfinished = TestResult(
        name, Outcome.CRASH, "it never reported", tuple(lines[-_MAX_CONTEXT_LINES:])
    )
    return [*(t for t in _parse_cases(name, lines, by_title=True) if t.name != name), unfinished]


def _has_tap(lines: Sequence[str]) -> bool:
    return any(_RESULT_LINE.fullmatch(line) or _PLAN_LINE.fullmatch(line) for line in lines)


def _parse_cases(name: str, lines: Sequence[str], *, by_title: bool) -> Iterator[TestResult]:
    planned_count, reported_count, case_start = 0, 0, 0
    for index, line in enumerate(lines):
        context_lines = tuple(
            text[:500] for text in lines[max(case_start, index - _MAX_CONTEXT_LINES) : index + 1]
        )
        if plan := _PLAN_LINE.fullmatch(line):
            planned_count = int(plan[1])
        elif line.startswith("Bail out!"):
            yield TestResult(name, Outcome.FAIL, line[:500], context_lines)
            return
        elif result := _RESULT_LINE.fullmatch(line):
            reported_count, case_start, description = reported_count + 1, index + 1, result[3][:500]
            title = f"{name}/{description.partition(' #')[0] if by_title else result[2]}"
            if _SKIP_DIRECTIVE.search(description):
                yield TestResult(title, Outcome.SKIP, description)
            elif result[1] == "ok":
                yield TestResult(title, Outcome.PASS, "" if by_title else description)
            else:
                yield TestResult(
                    title, Outcome.FAIL, "it failed" if by_title else description, context_lines
                )
    # A kselftest that prints its totals has exited normally. membarrier plans SYNC_CORE tests and
    # omits them where it is unsupported. Omitted cases are recorded as skips, for comparison with
    # base.
    if any(line.startswith("# Totals:") for line in lines[case_start:]):
        for case_number in range(reported_count + 1, min(planned_count, _MAX_OMITTED_CASES) + 1):
            yield TestResult(f"{name}/{case_number}", Outcome.SKIP, "it was planned, but left out")
    elif reported_count < planned_count:
        message = f"only {reported_count} of its {planned_count} tests reported"
        yield TestResult(
            name, Outcome.FAIL, message, tuple(text[:500] for text in lines[-_MAX_CONTEXT_LINES:])
        )
