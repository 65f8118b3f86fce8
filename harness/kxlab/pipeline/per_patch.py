"""--each-patch: compares every patch with the last step before it that builds."""

from collections.abc import Iterable

from msgspec.structs import replace

from kxlab.context.job import Job
from kxlab.model.base import Outcome
from kxlab.model.findings import Finding
from kxlab.model.result import PatchResult, Target
from kxlab.pipeline.target_runner import TargetRunner
from kxlab.source.store import Source


def run_steps(job: Job, whole_change: Target, runner: TargetRunner) -> list[PatchResult]:
    steps: list[PatchResult] = []
    before, before_number, broken_by = job.sources.base, 0, 0
    for number, commit in enumerate(job.series, 1):
        after, label = commit.source, f"patch{number}"
        is_from_base = before.id == job.sources.base.id
        if is_from_base and after.id == job.sources.patched.id:
            target = whole_change
        else:
            step_job = replace(job, series=job.series[before_number:number])
            target = runner.compare_revisions(step_job, before, after, label)
        build = target.build.patched
        is_built = build.outcome is Outcome.PASS if build else not target.missing_results
        inherits_build_failure = broken_by > before_number
        findings = [*target.findings, *target.accepted]
        if inherits_build_failure and not is_built:
            findings = []
        if not is_from_base:
            cumulative_job = replace(job, series=job.series[:number])
            findings = _drop_findings_of_base(findings, cumulative_job, after, label, runner)
        is_incomplete = bool(target.missing_results) or _has_breakage(target.findings)
        steps.append(
            PatchResult(
                number,
                commit.subject,
                commit.commit,
                before_number,
                unaffected=target.unaffected,
                bytes=target.size.bytes if target.size else None,
                instructions={name: bench.instructions for name, bench in target.bench.items()},
                findings=tuple(findings),
                missing_results=() if broken_by else target.missing_results,
                missing_result_messages=() if broken_by else target.missing_result_messages,
                broken_by=broken_by if is_incomplete else 0,
            )
        )
        if _has_breakage(findings):
            broken_by = number
        elif not is_incomplete and (inherits_build_failure or not target.unaffected):
            broken_by = 0
        if is_built:
            before_number = number
            # An unaffected step would give the same kernel, so the existing build is reused.
            before = before if target.unaffected else after
    return steps


def _has_breakage(findings: Iterable[Finding]) -> bool:
    return any(finding.kind.is_breakage for finding in findings)


def _drop_findings_of_base(
    findings: list[Finding], job: Job, after: Source, label: str, runner: TargetRunner
) -> list[Finding]:
    """A patch may restore the bytes, instructions or warnings that an earlier one removed."""
    if all(finding.kind.is_breakage for finding in findings):
        return findings
    cumulative = runner.compare_revisions(job, job.sources.base, after, f"{label}-and-before")
    if cumulative.missing_results:
        return findings
    keys = {finding.key for finding in (*cumulative.findings, *cumulative.accepted)}
    return [finding for finding in findings if finding.kind.is_breakage or finding.key in keys]
