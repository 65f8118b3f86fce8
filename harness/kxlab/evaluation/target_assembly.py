"""Evaluates each check's record, and joins them into one target of result.json."""

from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from kxlab.checks import budgets
from kxlab.checks.registry import CHECKS
from kxlab.context.job import Job
from kxlab.evaluation import context_log, verdict
from kxlab.model.base import Sides
from kxlab.model.check_record import INCOMPLETE, MAIN_VARIANT, CheckRecord
from kxlab.model.findings import (
    CheckResult,
    CheckStatus,
    TargetDetails,
    make_key,
    merge_check_results,
)
from kxlab.model.measures import CoverageLevel, merge_coverage
from kxlab.model.policy import Policy
from kxlab.model.result import Target


def assemble_target(job: Job, records: Mapping[str, CheckRecord], policy: Policy) -> Target:
    """The target, with its verdict. `records` is by check."""
    spec = job.spec
    # No budget applies to a target that enables an option that the patch adds.
    target_budgets = () if spec.opts_in else budgets.select_budgets(policy.budgets, spec.arch)
    target_policy = replace(policy, budgets=target_budgets)
    results = {
        name: _evaluate_record(job, name, record, target_policy) for name, record in records.items()
    }
    empty_details = TargetDetails()
    details: dict[str, Any] = {}
    for result in results.values():
        values = msgspec.structs.asdict(result.details)
        details |= {k: v for k, v in values.items() if v != getattr(empty_details, k)}
    boots = {name: sides for record in records.values() for name, sides in record.boots.items()}
    builds = [r.builds[MAIN_VARIANT] for r in records.values() if MAIN_VARIANT in r.builds]
    coverage = [each for record in records.values() for each in record.coverage]
    host_errors = (
        missing.message
        for name, record in records.items()
        for missing in record.missing_results
        if missing.key == make_key(name, INCOMPLETE) and not missing.secondary
    )
    target = Target(
        spec.id,
        spec.arch,
        spec.cc,
        spec.name or spec.profile,
        unaffected=_is_unaffected(records, results),
        impossible=next(
            (record.impossible for record in records.values() if record.impossible), ""
        ),
        host_error="\n".join(dict.fromkeys(host_errors)),
        provisional=any(record.provisional for record in records.values()),
        bootable=spec.boot,
        objects_only=spec.objects_only,
        plans=tuple(boots),
        notes=tuple(dict.fromkeys(note for record in records.values() for note in record.notes)),
        build=max(builds, key=lambda sides: bool(sides.patched), default=Sides(None, None)),
        boots=Sides(
            tuple(boot for sides in boots.values() for boot in sides.base),
            tuple(boot for sides in boots.values() for boot in sides.patched),
        ),
        coverage=merge_coverage(job.hunks, coverage) if coverage else (),
        selected_options=spec.selected_options,
        opts_in=spec.opts_in,
        evidence={name: r.evidence for name, r in records.items() if r.evidence is not None},
        checks={name: replace(result, details=empty_details) for name, result in results.items()},
        **details,
    )
    return verdict.evaluate_target(target, policy)


def _is_unaffected(records: Mapping[str, CheckRecord], results: Mapping[str, CheckResult]) -> bool:
    """A check that found nothing to run has no evidence for or against it."""
    return any(record.unaffected for record in records.values()) and all(
        record.unaffected
        or (
            results[name].status is CheckStatus.NOT_REACHED
            and not record.coverage
            and not record.boots
        )
        for name, record in records.items()
    )


def _evaluate_record(job: Job, name: str, record: CheckRecord, policy: Policy) -> CheckResult:
    if record.unaffected or record.impossible:
        return CheckResult(status=CheckStatus.UNAFFECTED)
    check, result = CHECKS[name], CheckResult()
    if record.evidence is not None:
        result = check.evaluate_target(
            msgspec.convert(record.evidence, check.evidence_type), policy
        )
    parts = [context_log.evaluate_builds(*item, job.hunks) for item in record.builds.items()]
    for plan_name, boots in record.boots.items():
        for part in context_log.evaluate_boots(name, plan_name, boots, job.hunks):
            is_optional = plan_name in record.optional_plans
            parts.append(replace(part, missing_results=()) if is_optional else part)
    result = merge_check_results(
        [*parts, CheckResult(missing_results=record.missing_results), result]
    )
    # Accepting one target's missing result must not hide another's.
    missing_results = (replace(m, key=f"{m.key}@{job.spec.id}") for m in result.missing_results)
    result = replace(result, missing_results=tuple(missing_results))
    if result.status is CheckStatus.PASS and not _has_reached_change(record):
        return replace(result, status=CheckStatus.NOT_REACHED)
    return result


def _has_reached_change(record: CheckRecord) -> bool:
    """False only if coverage shows that the check compiled or, if it boots, ran none of it."""
    coverage_levels = {hunk.level for each in record.coverage for hunk in each} - {
        CoverageLevel.EXEMPT
    }
    return (
        not coverage_levels
        or CoverageLevel.EXECUTED in coverage_levels
        or (CoverageLevel.BUILT in coverage_levels and not record.boots)
    )
