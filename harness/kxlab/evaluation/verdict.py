"""Computes every verdict. The run's is computed last, and again whenever shards are merged."""

from collections import Counter
from collections.abc import Iterable, Sequence

import msgspec
from msgspec.structs import replace

from kxlab.checks.registry import CHECKS
from kxlab.evaluation.acceptance import apply_acceptances
from kxlab.evaluation.hunk_execution import compute_run_coverage
from kxlab.model.findings import (
    RUN,
    CheckResult,
    CheckStatus,
    Finding,
    MissingResult,
    create_missing_result,
)
from kxlab.model.measures import CoverageLevel
from kxlab.model.policy import Policy
from kxlab.model.result import PatchResult, Result, Target, Verdict

_VERDICT_LABELS = {
    Verdict.FAIL: "worse",
    Verdict.UNJUDGED: "unjudged",
    Verdict.PASS: "passed",
    Verdict.UNAFFECTED: "unaffected",
    Verdict.IMPOSSIBLE: "impossible",
}


def evaluate_target(target: Target, policy: Policy) -> Target:
    """Fill in the target's findings and verdict from its `checks` and `steps`."""
    if target.impossible:
        return replace(target, verdict=Verdict.IMPOSSIBLE)
    results = target.checks.values()
    # A step's finding replaces the whole change's with the same key, since it names the patch.
    findings = [
        replace(finding, message=f"{_describe_step(step)}: {finding.message}")
        for step in target.steps
        for finding in step.findings
    ]
    step_keys = {finding.key for finding in findings}
    findings += _deduplicate_by_key(
        f for r in results for f in r.findings if f.key not in step_keys
    )
    step_missing = (
        replace(missing, message=f"patch {step.number}: {missing.message}")
        for step in target.steps
        for missing in step.missing_results
    )
    check_missing = (missing for result in results for missing in result.missing_results)
    partition = apply_acceptances(
        findings, _deduplicate_by_key([*check_missing, *step_missing]), policy
    )
    is_unaffected = target.unaffected and partition.verdict is Verdict.PASS
    return replace(
        target,
        verdict=Verdict.UNAFFECTED if is_unaffected else partition.verdict,
        advisories=_deduplicate_by_key(f for result in results for f in result.advisories),
        fixes=_deduplicate_by_key(f for result in results for f in result.fixes),
        known=_deduplicate_by_key(f for result in results for f in result.known),
        checks={
            name: _update_status(name, result, policy) for name, result in target.checks.items()
        },
        **vars(partition),
    )


def evaluate_run(result: Result, shard_errors: Sequence[MissingResult] = ()) -> Result:
    """Fill in all that is computed. `shard_errors` say why shards could not be read."""
    policy, hunks = result.policy, result.change.hunks
    targets = tuple(evaluate_target(target, policy) for target in result.targets)
    verdicts = Counter(target.verdict for target in targets)
    run_checks = {name: _evaluate_check(name, result) for name in result.checks}
    missing_results = [*_find_missing_targets(result), *shard_errors]
    missing_results += (m for each in run_checks.values() for m in each.missing_results)
    findings = (finding for each in run_checks.values() for finding in each.findings)
    partition = apply_acceptances(findings, missing_results, policy, Verdict.FAIL in verdicts)
    worst = next(v for v in _VERDICT_LABELS if v in verdicts or v is partition.verdict)

    coverage = compute_run_coverage(hunks, targets)
    level_counts = Counter(
        hunk.level for hunk in coverage if hunk.level is not CoverageLevel.EXEMPT
    )
    executed_count = level_counts[CoverageLevel.EXECUTED]
    built_count = level_counts[CoverageLevel.BUILT] + executed_count
    hunk_summary = f"{built_count} of {level_counts.total()} hunks built, {executed_count} ran"
    summary = [_summarize_targets(verdicts), hunk_summary if level_counts else "no code changed"]
    if result.skipped_checks:
        summary.append(f"left out: {', '.join(result.skipped_checks)}")
    if missing_ids := result.change.missing_prerequisite_ids:
        remainder = f" and {len(missing_ids) - 1} more" if len(missing_ids) > 1 else ""
        summary.append(f"missing prerequisite-patch-id {missing_ids[0][:12]}{remainder}")
    return replace(
        result,
        verdict=worst,
        provisional=any(target.provisional for target in targets),
        summary="; ".join(summary),
        run_checks={
            name: _update_status(name, each, policy, Verdict.FAIL in verdicts)
            for name, each in run_checks.items()
        },
        hunks_built=built_count,
        hunks_executed=executed_count,
        hunks_total=level_counts.total(),
        coverage=coverage,
        targets=targets,
        **vars(partition),
    )


def _evaluate_check(name: str, result: Result) -> CheckResult:
    check = CHECKS[name]
    evidence_by_target = {
        target.id: msgspec.convert(target.evidence[name], check.evidence_type)
        for target in result.targets
        if name in target.evidence
    }
    return check.evaluate_run(evidence_by_target, result.change, result.policy)


def _find_missing_targets(result: Result) -> Iterable[MissingResult]:
    targets = {target.id: target for target in result.targets}
    has_steps = any(target.steps for target in result.targets)
    for name in dict.fromkeys([*result.planned, *targets]):
        if name not in targets:
            yield create_missing_result(RUN, f"shard:{name}", f"{name} has no result")
        elif has_steps and not (targets[name].steps or targets[name].impossible):
            message = f"{name} was run without --each-patch"
            yield create_missing_result(RUN, f"each-patch:{name}", message)


def _update_status(
    name: str, result: CheckResult, policy: Policy, has_other_findings: bool = False
) -> CheckResult:
    """Another check's finding, such as a failed build, leaves the check `name` without a result."""
    findings = (finding for finding in result.findings if finding.check == name)
    verdict = apply_acceptances(
        findings, result.missing_results, policy, has_other_findings
    ).verdict
    is_idle = result.status in (CheckStatus.NOT_REACHED, CheckStatus.UNAFFECTED)
    if verdict is Verdict.PASS and is_idle:
        return result
    return replace(result, status=CheckStatus(verdict.value))


def _deduplicate_by_key[ItemT: (Finding, MissingResult)](
    items: Iterable[ItemT],
) -> tuple[ItemT, ...]:
    """The first of each key: several checks report the same failed build or boot."""
    by_key: dict[str, ItemT] = {}
    for item in items:
        by_key.setdefault(item.key, item)
    return tuple(by_key.values())


def _describe_step(step: PatchResult) -> str:
    if step.baseline_patch_number + 1 < step.number:
        return f"patches {step.baseline_patch_number + 1} to {step.number} together"
    commit = f"{step.commit[:12]} " if step.commit else ""
    return f'patch {step.number} ({commit}"{step.subject}")'


def _summarize_targets(verdicts: Counter[Verdict]) -> str:
    parts = [(verdicts[v], label) for v, label in _VERDICT_LABELS.items() if v in verdicts]
    if not parts:
        return "no targets"
    (count, label), *others = parts
    noun = "target" if count == 1 else "targets"
    return ", ".join([f"{count} {noun} {label}", *(f"{n} {text}" for n, text in others)])
