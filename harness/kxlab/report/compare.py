"""Compares the results of two revisions of a series."""

from collections.abc import Callable, Iterable, Iterator

from msgspec.structs import replace

from kxlab.model.measures import CoverageLevel
from kxlab.model.result import Result, Target
from kxlab.report import formatting, plain, sections
from kxlab.report.finding_groups import group_findings
from kxlab.report.formatting import MISSING, compute_delta, format_signed
from kxlab.report.outline import (
    Row,
    Section,
    create_list_section,
    create_table_section,
    drop_empty_sections,
)

_ITEM_LIMIT = 40
_TargetPairs = list[tuple[Target, Target]]


def render_report(first: Result, second: Result) -> str:
    second_targets = {target.id: target for target in second.targets}
    pairs = [
        (target, second_targets[target.id])
        for target in first.targets
        if target.id in second_targets
    ]
    verdicts = [
        f"first: {formatting.format_verdict_line(first)}",
        f"second: {formatting.format_verdict_line(second)}",
    ]
    readers_by_title: dict[str, Callable[[Result], Iterable[str]]] = {
        "Patches": lambda result: result.change.patches,
        "Targets": lambda result: [target.id for target in result.targets],
        "Hunks that no target built": _describe_unbuilt_hunks,
        "Hooks": _apply_per_target(_describe_hooks),
        "Code": _apply_per_target(sections.describe_code_moves),
        "Missing results": lambda run: [
            *run.missing_result_messages,
            *_apply_per_target(lambda t: t.missing_result_messages)(run),
        ],
    }
    changes = drop_empty_sections(
        [
            _compare_metrics(pairs),
            *(
                _create_difference_section(title, read_entries(first), read_entries(second))
                for title, read_entries in readers_by_title.items()
            ),
            _compare_findings(first, second),
        ]
    )
    return plain.render_sections(
        drop_empty_sections(
            [
                create_list_section(
                    "Not like for like",
                    _describe_setup_differences(first, second, pairs),
                    _ITEM_LIMIT,
                ),
                *(changes or [Section("Changes", note="None in any figure or finding.")]),
                create_list_section("Verdicts", verdicts, _ITEM_LIMIT),
            ]
        )
    )


def _describe_setup_differences(
    first: Result, second: Result, pairs: _TargetPairs
) -> Iterator[str]:
    if first.change.base_id != second.change.base_id:
        yield f"the base trees differ: {first.change.base}, then {second.change.base}"
    if first.policy != second.policy:
        yield "the budgets or the evaluation settings differ"
    for old, new in pairs:
        before, after = old.build.base, new.build.base
        if before and after and before.compiler != after.compiler:
            yield f"{old.id}: the compilers differ: {before.compiler}, then {after.compiler}"


def _apply_per_target(
    describe_target: Callable[[Target], Iterable[str]],
) -> Callable[[Result], list[str]]:
    return lambda result: [
        f"{t.id}: {entry}" for t in result.targets for entry in describe_target(t)
    ]


def _compare_findings(first: Result, second: Result) -> Section:
    """Compare findings by key, so that a finding whose line number changed still matches."""

    return _create_difference_section(
        "Findings",
        _describe_unmatched_findings(first, second),
        _describe_unmatched_findings(second, first),
    )


def _describe_unmatched_findings(result: Result, other: Result) -> Iterator[str]:
    """Describe the findings of `result` whose key `other` lacks on the same target."""
    other_run_keys = {finding.key for finding in other.findings}
    for finding in result.findings:
        if finding.key not in other_run_keys:
            yield f"the run: {finding.kind}: {finding.message}"
    other_keys = {(target.id, f.key) for target in other.targets for f in target.findings}
    for group in group_findings(
        result.targets, lambda t: [f for f in t.findings if (t.id, f.key) not in other_keys]
    ):
        for message, selected in group.targets_by_message.items():
            target_names = formatting.format_target_names(selected)
            yield f"{target_names}: {group.finding.kind}: {message}"


def _describe_unbuilt_hunks(result: Result) -> Iterator[str]:
    for hunk, coverage in zip(result.change.hunks, result.coverage, strict=False):
        if coverage.level is CoverageLevel.NOT_BUILT:
            location = formatting.format_hunk_location(hunk)
            yield f"{location}: {coverage.reason}" if coverage.reason else location


def _describe_hooks(target: Target) -> list[str]:
    return [
        f"{hook.name}: {formatting.format_hook_status(hook.evidence.patched)}"
        for hook in target.hooks
    ]


def _create_difference_section(title: str, first: Iterable[str], second: Iterable[str]) -> Section:
    old, new = dict.fromkeys(first), dict.fromkeys(second)
    removed = create_list_section(
        title, [f"first only: {entry}" for entry in old if entry not in new], _ITEM_LIMIT
    )
    added = create_list_section(
        title, [f"second only: {entry}" for entry in new if entry not in old], _ITEM_LIMIT
    )
    return Section(title, removed.items + added.items)


def _get_metric_deltas(target: Target) -> dict[str, tuple[float, int]]:
    """Map each metric name to (patched minus base, decimal places to display)."""
    count_deltas = {
        name: (compute_delta(bench.instructions), 1) for name, bench in target.bench.items()
    }
    if size := target.size:
        sizes = {"bytes": size.bytes, "image": size.image, "bss": size.bss, "per-CPU": size.percpu}
        sizes |= {"modules": size.module_bytes} if size.module_bytes else {}
        return {name: (compute_delta(sides), 0) for name, sides in sizes.items()} | count_deltas
    return count_deltas


def _compare_metrics(pairs: _TargetPairs) -> Section:
    rows: list[Row] = []
    for old, new in pairs:
        if old.verdict is not new.verdict:
            rows.append((old.id, "verdict", old.verdict.value, new.verdict.value, ""))
        before, after = _get_metric_deltas(old), _get_metric_deltas(new)
        for name in before | after:
            old_delta, new_delta = before.get(name), after.get(name)
            cells = [
                format_signed(*delta) if delta else MISSING for delta in (old_delta, new_delta)
            ]
            if cells[0] != cells[1]:
                rows.append(
                    (
                        old.id,
                        name,
                        *cells,
                        format_signed(new_delta[0] - old_delta[0], old_delta[1])
                        if old_delta and new_delta
                        else "",
                    )
                )
    header = ("target", "figure", "first", "second", "difference")
    section = create_table_section("Figures that differ", header, rows, text_column_count=2)
    note = f"Each is the change from that run's own base. {formatting.COUNTS_NOTE}"
    return replace(section, note=note) if rows else section
