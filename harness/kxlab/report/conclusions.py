"""Sections for findings and missing results. No code here is specific to one check."""

import re
from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from kxlab.model.base import Log
from kxlab.model.change import Change
from kxlab.model.findings import Finding, MissingResult
from kxlab.model.result import Result, Target
from kxlab.report import formatting
from kxlab.report.finding_groups import FindingGroup, group_findings
from kxlab.report.outline import Item, Section, create_list_section, drop_empty_sections

_SOURCE_LOCATION = re.compile(r"(?<![\w./+-])([\w./+-]+):(\d{1,9})")


def list_sections(result: Result, limit: int) -> list[Section]:
    """Return the sections that decide the verdict."""
    findings = describe_findings(result, result.findings, lambda target: target.findings)
    return drop_empty_sections(
        [
            create_list_section("Findings", _drop_repeated_logs(findings), 20 * limit),
            create_list_section("Missing results", describe_missing_results(result), 8 * limit),
            create_list_section("Accepted", describe_accepted_items(result), 4 * limit),
        ]
    )


def describe_findings(
    result: Result,
    run_findings: Sequence[Finding],
    get_findings: Callable[[Target], Sequence[Finding]],
) -> list[Item]:
    """Return an item for each of `run_findings`, and one for each key among the targets."""
    items = [create_finding_item(finding, result.change) for finding in run_findings]
    items += (create_group_item(g, result) for g in group_findings(result.targets, get_findings))
    return items


def create_finding_item(finding: Finding, change: Change, target_names: str = "") -> Item:
    path, line_number = _locate_finding(finding, change)
    location = f"{path}:{line_number}" if line_number else path
    text = finding.message if location in finding.message else f"{location}: {finding.message}"
    check = finding.check or finding.kind
    notes = [f"check: {check}, on {target_names}" if target_names else f"check: {check}"]
    if finding.commit:
        notes.append(f"commit: {finding.commit}")
    notes += _describe_key(finding)
    lines = tuple(line for line in finding.lines if line != finding.message)
    return Item(text, lines, tuple(notes), finding.log, path, line_number)


def create_group_item(group: FindingGroup, result: Result) -> Item:
    """The group's finding, followed by each other message and the targets that have it."""
    names_by_message = {
        message: formatting.format_target_names(selected)
        for message, selected in group.targets_by_message.items()
    }
    first_names = names_by_message.pop(group.finding.message)
    item = create_finding_item(group.finding, result.change, first_names)
    other_notes = (f"also on {names}: {message}" for message, names in names_by_message.items())
    return replace(item, notes=(*item.notes, *other_notes))


def _locate_finding(finding: Finding, change: Change) -> tuple[str, int]:
    """The finding's own location, or else the first in its lines that is in a changed file."""
    if finding.path:
        return finding.path, finding.line
    changed_paths = {hunk.path for hunk in change.hunks}
    for match in _SOURCE_LOCATION.finditer("\n".join([finding.message, *finding.lines])):
        if match[1] in changed_paths:
            return match[1], int(match[2])
    return "", 0


def _describe_key(item: Finding | MissingResult) -> Iterator[str]:
    if item.key:
        yield f"key: {item.key}"
    if item.reason:
        yield f"reason: {item.reason}"


def _drop_repeated_logs(items: Sequence[Item]) -> Iterator[Item]:
    """One boot can fail many tests. Show its log and replay command only once."""
    shown_logs: set[Log | None] = set()
    for item in items:
        yield replace(item, log=None) if item.log in shown_logs else item
        shown_logs.add(item.log)


def describe_accepted_items(result: Result) -> list[Item]:
    items = describe_findings(result, result.accepted, lambda target: target.accepted)
    missing_results = list(result.accepted_missing_results)
    missing_results += (m for target in result.targets for m in target.accepted_missing_results)
    items += dict.fromkeys(Item(m.message, notes=tuple(_describe_key(m))) for m in missing_results)
    return items


def describe_missing_results(result: Result) -> Iterator[Item]:
    """Yield one item per distinct message, with its keys from all targets."""
    for missing in result.missing_results:
        yield Item(missing.message, notes=tuple(_describe_key(missing)))
    missing_results = [missing for target in result.targets for missing in target.missing_results]
    for message, target_labels in formatting.group_targets_by_value(
        result.targets, lambda target: target.missing_result_messages
    ):
        keys = (line for m in missing_results if m.message == message for line in _describe_key(m))
        yield Item(f"{target_labels}: {message}", notes=tuple(dict.fromkeys(keys)))
