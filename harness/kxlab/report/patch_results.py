"""The sections of --each-patch and of --profile auto."""

from kxlab.model.measures import SWITCH_BENCHMARKS
from kxlab.model.result import PatchResult, Result, Target
from kxlab.report import formatting
from kxlab.report.formatting import MISSING, compute_delta, format_signed
from kxlab.report.outline import Row, Section, create_list_section, create_table_section


def list_sections(result: Result, limit: int) -> list[Section]:
    series_targets = [target for target in result.targets if target.steps]
    subjects = [f"{s.number}: {s.subject}" for target in series_targets[:1] for s in target.steps]
    option_lines = [
        f"{t.id}: {' '.join(t.selected_options)}" + " (a new option: no budget applies)" * t.opts_in
        for t in result.targets
        if t.selected_options
    ]
    return [
        create_list_section("Steps", subjects, 20 * limit),
        _create_patch_section(result, 100 * limit),
        create_list_section("Options that auto picked", option_lines, 4 * limit),
        create_list_section(
            "Code that auto found no target for", result.uncovered_hunks, 4 * limit
        ),
    ]


def _create_patch_section(result: Result, limit: int) -> Section:
    labels = formatting.get_target_labels(result.targets)
    pairs = [
        (target, patch_result)
        for target in result.targets
        for patch_result in target.steps
        # An object target has no figures.
        if not target.objects_only or patch_result.findings or patch_result.missing_result_messages
    ]
    pairs.sort(key=lambda pair: pair[1].number)
    benchmark_names = [
        name
        for name in SWITCH_BENCHMARKS
        if any(name in patch_result.instructions for _, patch_result in pairs)
    ]

    def create_row(target: Target, patch_result: PatchResult) -> Row:
        first_patch_number, counts = (
            patch_result.baseline_patch_number + 1,
            patch_result.instructions,
        )
        return (
            f"{first_patch_number}-{patch_result.number}"
            if first_patch_number < patch_result.number
            else str(patch_result.number),
            labels[target.id],
            _describe_outcome(patch_result),
            format_signed(compute_delta(patch_result.bytes)) if patch_result.bytes else MISSING,
            *(
                format_signed(compute_delta(counts[name]), 1) if name in counts else MISSING
                for name in benchmark_names
            ),
        )

    header = ("patch", "target", "found", "bytes", *benchmark_names)
    rows = [create_row(*pair) for pair in pairs]
    return create_table_section(
        "Each patch, against the step before", header, rows, limit, text_column_count=3
    )


def _describe_outcome(patch_result: PatchResult) -> str:
    if patch_result.findings:
        return ", ".join(dict.fromkeys(finding.kind.value for finding in patch_result.findings))
    if patch_result.broken_by:
        return f"after {patch_result.broken_by}'s fault"
    return (
        "no result"
        if patch_result.missing_result_messages
        else "unaffected"
        if patch_result.unaffected
        else "nothing"
    )
