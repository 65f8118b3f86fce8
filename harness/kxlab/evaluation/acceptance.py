"""Separates the findings and missing results that the policy accepts from those that count."""

from collections.abc import Iterable
from dataclasses import dataclass

from msgspec.structs import replace

from kxlab.model.findings import Finding, MissingResult
from kxlab.model.policy import Policy
from kxlab.model.result import Target, Verdict

_BASE_FAILURE_REASON = "the target branch has this failure too"


@dataclass(frozen=True)
class Partition:
    """Its field names are those of a Target and of a Result."""

    findings: tuple[Finding, ...]
    accepted: tuple[Finding, ...]
    missing_results: tuple[MissingResult, ...]
    accepted_missing_results: tuple[MissingResult, ...]
    missing_result_messages: tuple[str, ...]

    @property
    def verdict(self) -> Verdict:
        if self.findings:
            return Verdict.FAIL
        return Verdict.UNJUDGED if self.missing_results else Verdict.PASS


def accept_base_failures(targets: Iterable[Target]) -> dict[str, str]:
    """Reasons by key, for the missing results that a failure of base causes."""
    keys: list[str] = []
    for target in targets:
        missing_results = [m for result in target.checks.values() for m in result.missing_results]
        if any(missing.base_fails for missing in missing_results):
            keys += (m.key for m in missing_results if m.base_fails or m.secondary)
    return dict.fromkeys(keys, _BASE_FAILURE_REASON)


def apply_acceptances(
    findings: Iterable[Finding],
    missing_results: Iterable[MissingResult],
    policy: Policy,
    has_other_findings: bool = False,
) -> Partition:
    """A secondary missing result counts only where nothing else does, since that explains it."""
    reasons = policy.acceptances
    findings = [
        replace(f, reason=reasons.get(f.key) or (policy.accept_growth if f.kind.is_growth else ""))
        for f in findings
    ]
    missing_results = [replace(m, reason=reasons.get(m.key, "")) for m in missing_results]
    open_findings = tuple(finding for finding in findings if not finding.reason)
    open_missing = [missing for missing in missing_results if not missing.reason]
    primary = [missing for missing in open_missing if not missing.secondary]
    if open_findings or has_other_findings or primary:
        open_missing = primary
    return Partition(
        open_findings,
        tuple(finding for finding in findings if finding.reason),
        tuple(open_missing),
        tuple(missing for missing in missing_results if missing.reason),
        tuple(dict.fromkeys(missing.message for missing in open_missing)),
    )
