"""JUnit XML: a suite for the run and one for each target.

A failure is caused by the patch, an error is a missing result, and a skip affects no verdict.
"""

import io
from collections.abc import Iterable, Iterator

from junitparser import Error, Failure, JUnitXml, Skipped, TestCase, TestSuite

from kxlab.model.base import Outcome
from kxlab.model.findings import Finding, Kind
from kxlab.model.result import Result, Target, Verdict
from kxlab.report import conclusions, plain, terminal
from kxlab.report.escaping import escape_line, escape_text
from kxlab.report.finding_groups import group_findings
from kxlab.report.formatting import format_verdict_line
from kxlab.report.outline import Item

_CaseStatus = type[Failure] | type[Error] | type[Skipped] | None
_STATUS_BY_VERDICT: dict[Verdict, _CaseStatus] = {
    Verdict.PASS: None,
    Verdict.FAIL: Failure,
    Verdict.UNJUDGED: Error,
    Verdict.UNAFFECTED: Skipped,
    Verdict.IMPOSSIBLE: Skipped,
}


def render_report(result: Result) -> str:
    name = "provisional " * result.provisional + "verdict"
    run_case = _create_case(
        name,
        _STATUS_BY_VERDICT[result.verdict],
        format_verdict_line(result),
        result.missing_result_messages,
    )
    run_case.system_out = terminal.render_report(result, verbose=True)
    document = JUnitXml("kxlab")
    run_findings = [
        (each, conclusions.create_finding_item(each, result.change)) for each in result.findings
    ]
    document.add_testsuite(_create_suite("kxlab", [run_case, *_create_finding_cases(run_findings)]))
    groups = group_findings(result.targets, lambda target: target.findings)
    for target in result.targets:
        # A finding that several targets share is a case of the first one's suite.
        findings = [
            (group.finding, conclusions.create_group_item(group, result))
            for group in groups
            if group.target is target
        ]
        cases = [
            _create_verdict_case(target),
            *_create_finding_cases(findings),
            *_create_guest_test_cases(target),
        ]
        document.add_testsuite(_create_suite(target.id, cases))
    document.update_statistics()  # type: ignore[no-untyped-call]
    buffer = io.BytesIO()
    document.write(buffer)
    return buffer.getvalue().decode() + "\n"


def _create_suite(name: str, cases: list[TestCase]) -> TestSuite:
    suite = TestSuite(escape_line(name))
    for case in cases:
        case.classname = suite.name
    suite.add_testcases(cases)
    return suite


def _create_case(
    name: str, status: _CaseStatus, message: str, lines: Iterable[str] = ()
) -> TestCase:
    case = TestCase(escape_line(name))
    if status:
        outcome = status(escape_line(message))
        outcome.text = escape_text("\n".join(lines))
        case.result = [outcome]
    return case


def _create_verdict_case(target: Target) -> TestCase:
    reasons = [finding.message for finding in target.findings] or target.missing_result_messages
    message = "; ".join(reasons) or target.impossible or target.verdict.value
    message += " (provisional)" * target.provisional
    return _create_case(
        "verdict", _STATUS_BY_VERDICT[target.verdict], message, target.missing_result_messages
    )


def _create_finding_cases(findings: Iterable[tuple[Finding, Item]]) -> Iterator[TestCase]:
    for finding_number, (finding, item) in enumerate(findings, 1):
        lines = [item.text, *plain.render_item_details(item)]
        yield _create_case(
            f"finding {finding_number}: {finding.kind}", Failure, finding.message, lines
        )


def _create_guest_test_cases(target: Target) -> Iterator[TestCase]:
    has_runtime_finding = any(finding.kind in (Kind.TEST, Kind.BOOT) for finding in target.findings)
    passed_on_base = {
        (boot.name, test.name)
        for boot in target.boots.base
        for test in boot.tests
        if test.outcome is Outcome.PASS
    }
    attempt_counts: dict[str, int] = {}
    for boot in target.boots.patched:
        attempt = attempt_counts[boot.name] = attempt_counts.get(boot.name, 0) + 1
        for test in boot.tests:
            status: _CaseStatus = None
            if test.outcome is not Outcome.PASS:
                executed = test.outcome not in (Outcome.SKIP, Outcome.NOT_RUN)
                regressed = (
                    has_runtime_finding and executed and (boot.name, test.name) in passed_on_base
                )
                status = Failure if regressed else Skipped
            name = f"{boot.name}: {test.name}" + (f" (attempt {attempt})" if attempt > 1 else "")
            yield _create_case(name, status, f"{test.outcome}: {test.message}", test.output)
