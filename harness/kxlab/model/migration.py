"""Migrates a result of kxlab 0.1.0, which had no checks or keys, to the current fields."""

from collections.abc import Iterable

import msgspec
from msgspec.structs import replace

from kxlab.model.findings import RUN, CheckResult, Finding, Kind, create_missing_result, make_key
from kxlab.model.result import PatchResult, Result, Target

_CHECK_BY_KIND = {Kind.BUILD: "compile", Kind.WARNING: "compile", Kind.TEST: "boot"}


def add_checks(result: Result) -> Result:
    targets = tuple(_migrate_target(t, result.policy.accept_growth) for t in result.targets)
    return replace(_add_missing_results(result), checks=("compile",), targets=targets)


def _migrate_target(target: Target, growth_reason: str) -> Target:
    target = _add_missing_results(target)
    findings = _add_keys(target.findings)
    accepted = _add_keys(replace(finding, reason=growth_reason) for finding in target.accepted)
    steps = (
        replace(_add_missing_results(step), findings=_add_keys(step.findings))
        for step in target.steps
    )
    # The verdict can be computed again from these, as `kxlab merge` does.
    combined = CheckResult(
        findings=findings + accepted, known=target.known, missing_results=target.missing_results
    )
    return replace(
        target,
        findings=findings,
        accepted=accepted,
        steps=tuple(steps),
        checks={RUN: combined},
        evidence={"compile": {"coverage": msgspec.to_builtins(target.coverage)}},
    )


def _add_keys(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    with_checks = (
        replace(finding, check=_CHECK_BY_KIND.get(finding.kind, finding.kind.value))
        for finding in findings
    )
    return tuple(
        replace(finding, key=make_key(finding.check, finding.message)) for finding in with_checks
    )


def _add_missing_results[RecordT: (Result, Target, PatchResult)](record: RecordT) -> RecordT:
    missing_results = tuple(
        create_missing_result(RUN, message, message) for message in record.missing_result_messages
    )
    return replace(record, missing_results=missing_results)
