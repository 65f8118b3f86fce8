"""What follows the findings in every report: fixes, a line for each check, hunks, base, notes."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from kxlab.model.change import Change
from kxlab.model.findings import CheckStatus, Measurement
from kxlab.model.language import Language, detect_language
from kxlab.model.measures import CoverageLevel
from kxlab.model.result import Result, Target, Verdict
from kxlab.report import conclusions, formatting
from kxlab.report.finding_groups import group_findings
from kxlab.report.formatting import join_truncated
from kxlab.report.outline import Item, Section, create_list_section, drop_empty_sections

CHECKS_TITLE = "Checks"
_MAX_NAMED_ARCHES = 5
_MAX_LISTED_FIGURES = 2
_MAX_LISTED_HUNKS = 3


def is_complete_pass(result: Result) -> bool:
    return result.verdict is Verdict.PASS and not (result.provisional or result.skipped_checks)


def describe_next_step(result: Result) -> str:
    if result.verdict is Verdict.UNJUDGED:
        return "Not decided. Remove the cause of each missing result, or use --accept KEY=REASON."
    if result.verdict is Verdict.FAIL:
        text = "Do not send it yet. Fix each finding, or accept it with --accept KEY=REASON."
        groups = group_findings(result.targets, lambda t: () if t.steps else t.findings)
        if len(result.change.patches) > 1 and not all(group.finding.commit for group in groups):
            text += " `kxlab blame` finds the patch that caused it."
        return text
    if not is_complete_pass(result):
        cause = "without --quick" if result.provisional else "the checks that were left out"
        return f"Nothing to fix so far. Run {cause} before you send it."
    if result.hunks_total and not result.hunks_executed:
        return "Ready to send, though none of the change ran here."
    return "Ready to send."


def list_sections(result: Result, limit: int) -> list[Section]:
    run_advisories = [each for check in result.run_checks.values() for each in check.advisories]
    advisories = conclusions.describe_findings(result, run_advisories, lambda t: t.advisories)
    notes = [*result.change.notes, *formatting.describe_by_target(result.targets, _list_notes)]
    return drop_empty_sections(
        [
            create_list_section(
                "Fixed by the patch (fails before, passes after)", describe_fixes(result), 4 * limit
            ),
            create_list_section(
                "Advisories", [replace(item, log=None) for item in advisories], 4 * limit
            ),
            create_list_section(CHECKS_TITLE, _describe_checks(result), 8 * limit),
            create_list_section("Hunks", _describe_hunks(result), 4 * limit),
            create_list_section("Base", [_describe_base(result.change)], 1),
            create_list_section("Notes", notes, 4 * limit),
        ]
    )


def describe_fixes(result: Result) -> list[Item]:
    """A fix has base's line numbers, so it gets no location in the patch."""
    run_fixes = [fix for check in result.run_checks.values() for fix in check.fixes]
    items = conclusions.describe_findings(result, run_fixes, lambda target: target.fixes)
    return [replace(item, log=None, path="", line_number=0) for item in items]


def get_check_statuses(result: Result) -> dict[str, CheckStatus]:
    """Each check's most severe status among the targets."""
    worst_statuses = {}
    for name in result.checks:
        statuses = [t.checks[name].status for t in result.targets if name in t.checks]
        if name in result.run_checks and result.run_checks[name].status is not CheckStatus.PASS:
            statuses.append(result.run_checks[name].status)
        if statuses:
            worst_statuses[name] = min(statuses, key=list(CheckStatus).index)
    return worst_statuses


def _describe_checks(result: Result) -> Iterator[str]:
    for name, status in get_check_statuses(result).items():
        text = f"{name}: {status.replace('-', ' ')}"
        targets = [
            t for t in result.targets if name in t.checks and t.checks[name].status is status
        ]
        if targets and status is not CheckStatus.UNAFFECTED:
            text += f" on {_describe_targets(targets)}"
        if figures := list_changed_figures(result, name):
            text += f"; {join_truncated(figures, _MAX_LISTED_FIGURES)}"
        yield text
    for name in result.skipped_checks:
        yield f"{name}: left out"


def _describe_targets(targets: Sequence[Target]) -> str:
    arches = list(dict.fromkeys(target.arch for target in targets))
    compilers = list(dict.fromkeys(target.cc for target in targets))
    text = f"{len(arches)} architectures" if len(arches) > _MAX_NAMED_ARCHES else ", ".join(arches)
    return text if compilers == ["gcc"] else f"{text}, with {' and '.join(compilers)}"


def list_changed_figures(result: Result, check: str) -> list[str]:
    """The check's metrics that differ from base, each as a range over the targets."""
    results = [result.run_checks.get(check), *(t.checks.get(check) for t in result.targets)]
    metrics = [metric for each in results if each for metric in each.metrics]
    metrics += (
        Measurement("code and data", t.size.bytes.base, t.size.bytes.patched, "bytes")
        for t in result.targets
        if t.size and check == "size"
    )
    groups: dict[tuple[str, str, bool], list[float]] = {}
    for metric in metrics:
        key = metric.name, metric.unit, metric.base is not None
        groups.setdefault(key, []).append(metric.patched - (metric.base or 0))
    figures = []
    for (name, unit, is_delta), values in groups.items():
        if any(values):
            bounds = dict.fromkeys([min(values), max(values)])
            texts = (f"{x:+,.10g}" if x and is_delta else f"{x:,.10g}" for x in bounds)
            figures.append(f"{name} {' to '.join(texts)} {unit}".strip())
    return figures


def _describe_hunks(result: Result) -> Iterator[str]:
    if result.hunks_total:
        yield f"{result.hunks_built} of {result.hunks_total} compiled, {result.hunks_executed} ran"
    yield from describe_untested_hunks(result)


def describe_untested_hunks(result: Result) -> Iterator[str]:
    """Yield a line for each reason why hunks were not compiled, and then why they did not run."""
    groups: dict[tuple[bool, str], list[str]] = {}
    for hunk, coverage in zip(result.change.hunks, result.coverage, strict=False):
        is_built = coverage.level is CoverageLevel.BUILT
        could_run = is_built and detect_language(hunk.path) is Language.C
        if coverage.level is CoverageLevel.NOT_BUILT or could_run:
            location = formatting.format_hunk_location(hunk)
            groups.setdefault((is_built, coverage.reason), []).append(location)
    for is_built, reason in sorted(groups, key=lambda key: key[0]):
        # Where nothing ran, a list without a reason adds nothing to the count.
        if reason or result.hunks_executed or not is_built:
            locations = join_truncated(groups[is_built, reason], _MAX_LISTED_HUNKS)
            text = f"{'did not run' if is_built else 'not compiled'}: {locations}"
            yield f"{text}: {reason}" if reason else text


def _describe_base(change: Change) -> str:
    label = f"{change.base} ({change.kernel})" if change.kernel else change.base
    return f"{label} + {join_truncated(change.prereqs, 1)}" if change.prereqs else label


def _list_notes(target: Target) -> Iterator[str]:
    if target.impossible:
        yield f"cannot exist: {target.impossible}"
    yield from target.notes
    builds = [build for _, build in target.build.items() if build]
    if dropped := sorted({option for build in builds for option in build.dropped}):
        yield f"requested options that Kconfig dropped: {', '.join(dropped)}"
