"""The detail sections of a report. Only the prominent ones are shown by default."""

from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from kxlab.model.base import Outcome
from kxlab.model.findings import CheckResult, Kind, Measurement
from kxlab.model.measures import SWITCH_BENCHMARKS, Bench, CoverageLevel
from kxlab.model.result import Result, Target
from kxlab.report import benchmarks, conclusions, formatting, patch_results, summary
from kxlab.report.formatting import (
    MISSING,
    compute_delta,
    describe_by_target,
    format_signed,
    group_targets_by_value,
    join_truncated,
)
from kxlab.report.outline import (
    Item,
    Row,
    Section,
    create_list_section,
    create_table_section,
    drop_empty_sections,
    set_prominence,
)

_MAX_NAMES = 6  # per line of a report


def list_all_sections(result: Result, limit: int) -> list[Section]:
    """Return the sections in display order. Each list's item limit is a multiple of `limit`."""
    return [
        *set_prominence(True, *conclusions.list_sections(result, limit)),
        *set_prominence(True, *summary.list_sections(result, limit)),
        *list_detail_sections(result, limit),
    ]


def list_detail_sections(result: Result, limit: int) -> list[Section]:
    targets = result.targets
    changed_benchmarks = formatting.list_changed_benchmarks(targets)
    changes_switch = any(map(_changes_switch_code, targets))
    shows_switch = changes_switch or any(name in SWITCH_BENCHMARKS for name in changed_benchmarks)
    has_request = any(t.requested_benchmarks or t.timed or t.append for t in targets)
    lists = {
        "Object targets": _describe_object_targets(targets),
        "Metrics": _describe_metrics(result),
        "Symbols that changed most, in bytes": describe_by_target(targets, _describe_symbols),
        "Modules, in bytes": describe_by_target(targets, _describe_modules),
        "Config options that the patch changes": describe_by_target(targets, _describe_config),
        "Further notes": _list_notes(result),
        "Already on base": describe_by_target(targets, _describe_preexisting_findings),
        "Hunks built or executed": _describe_coverage(result, limit),
        "Patches": result.change.patches,
        "Setup": _describe_setup(result),
        "Method": _describe_method(result),
    }
    return drop_empty_sections(
        [
            *set_prominence(
                # A result of 0.1.0 has no line for each check.
                shows_switch or not summary.get_check_statuses(result),
                _create_target_section(formatting.list_kernel_targets(targets)),
            ),
            *set_prominence(True, _create_count_section(targets, changed_benchmarks)),
            *set_prominence(True, benchmarks.create_cause_section(targets, 2 * limit)),
            *set_prominence(has_request, *benchmarks.list_sections(result, limit)),
            *set_prominence(True, *patch_results.list_sections(result, limit)),
            *set_prominence(
                changes_switch or _changes_hook(result),
                create_list_section("Hooks", _describe_hooks(targets), 8 * limit),
            ),
            *set_prominence(
                shows_switch,
                create_list_section("Code", _describe_code_changes(targets, limit), 8 * limit),
            ),
            *(create_list_section(title, items, 4 * limit) for title, items in lists.items()),
        ]
    )


def _changes_switch_code(target: Target) -> bool:
    """Whether the code of a function that a context switch executes differs from base."""
    changed_functions = (
        {function.name for function in target.code.functions} if target.code else set()
    )
    return any(
        changed_functions.intersection(profile.functions)
        for name, bench in target.bench.items()
        if name in SWITCH_BENCHMARKS and bench.profile
        for _, profile in bench.profile.items()
    )


def _changes_hook(result: Result) -> bool:
    """Whether a hook's status differs from base, or a hunk has its name."""
    hooks = [hook for target in result.targets for hook in target.hooks]
    if any(hook.evidence.base.status is not hook.evidence.patched.status for hook in hooks):
        return True
    names = {hook.name.partition(".")[0] for hook in hooks}
    lines = (line for hunk in result.change.hunks for line in (hunk.header, *hunk.lines))
    return any(name in line for line in lines for name in names)


def _create_count_section(targets: Sequence[Target], changed_benchmarks: Sequence[str]) -> Section:
    """The changed counts that are in neither the table of targets nor that of benchmarks."""
    labels = formatting.get_target_labels(targets)
    requested = {name for t in targets for name, bench in t.bench.items() if bench.benchmark}
    names = [name for name in changed_benchmarks if name not in (*SWITCH_BENCHMARKS, *requested)]
    columns = [target for target in targets if any(name in target.bench for name in names)]
    rows = [(name, *(_format_compact_count(t.bench.get(name)) for t in columns)) for name in names]
    header = ("benchmark", *(labels[target.id] for target in columns))
    section = create_table_section("Instruction counts that changed", header, rows)
    note = f"Per operation: base (change). {formatting.COUNTS_NOTE}"
    return replace(section, note=note) if rows else section


def _describe_metrics(result: Result) -> list[str]:
    def describe_checks(checks: Mapping[str, CheckResult]) -> list[str]:
        return [f"{name}: {_format_metric(m)}" for name in checks for m in checks[name].metrics]

    target_lines = describe_by_target(result.targets, lambda target: describe_checks(target.checks))
    return describe_checks(result.run_checks) + target_lines


def _format_metric(metric: Measurement) -> str:
    value = f"{metric.patched:,.10g} {metric.unit}".strip()
    base = "no figure" if metric.base is None else f"{metric.base:,.10g}"
    return f"{metric.name}: {value} (base: {base})"


def _describe_coverage(result: Result, limit: int) -> list[str]:
    """Return the coverage level of each hunk on the targets that built it."""

    def describe_hunks(target: Target) -> Iterator[tuple[str, str]]:
        for hunk, coverage in zip(result.change.hunks, target.coverage, strict=False):
            if coverage.level in (CoverageLevel.BUILT, CoverageLevel.EXECUTED):
                reason = f" ({coverage.reason})" if coverage.reason else ""
                yield formatting.format_hunk_location(hunk), f"{coverage.level}{reason}"

    locations_by_status: dict[str, list[str]] = {}
    for (location, level), target_labels in group_targets_by_value(result.targets, describe_hunks):
        locations_by_status.setdefault(f"{level} on {target_labels}", []).append(location)
    return [
        f"{status}: {join_truncated(locations, limit)}"
        for status, locations in locations_by_status.items()
    ]


def _describe_setup(result: Result) -> Iterator[str]:
    change = result.change
    values = {
        "Base kernel": change.kernel,
        "Base commit": change.base_commit,
        "Patched kernel": change.patched_kernel,
        "Patched commit": change.head_commit,
    }
    yield from (f"{label}: {value}" for label, value in values.items() if value)
    for describe_target in (_describe_profile, _list_compilers, _list_runners):
        yield from describe_by_target(result.targets, describe_target)


def _create_target_section(targets: Sequence[Target]) -> Section:
    labels = formatting.get_target_labels(targets)
    benchmark_names = [
        name for name in SWITCH_BENCHMARKS if any(name in target.bench for target in targets)
    ]

    def create_row(target: Target) -> Row:
        size = target.size
        return (
            labels[target.id],
            target.verdict.value,
            formatting.format_pass_count(target),
            format_signed(compute_delta(size.bytes)) if size else MISSING,
            format_signed(compute_delta(size.image)) if size else MISSING,
            *(_format_compact_count(target.bench.get(name)) for name in benchmark_names),
        )

    header = ("target", "verdict", "tests", "bytes", "image", *benchmark_names)
    section = create_table_section(
        "Targets", header, [create_row(target) for target in targets], text_column_count=2
    )
    variant = formatting.get_common_variant(targets)
    exception = "" if all(labels[t.id] == t.arch for t in targets) else ", unless named"
    notes = [f"Built as {variant}{exception}."] if variant else []
    notes += [f"Per switch: base (change). {formatting.COUNTS_NOTE}"] if benchmark_names else []
    return replace(section, note=" ".join(notes))


def _describe_object_targets(targets: Sequence[Target]) -> Iterator[str]:
    targets_by_status: dict[str, list[Target]] = {}
    for target in formatting.list_object_targets(targets):
        if target.findings:
            status = "with findings"
        elif target.missing_results or target.accepted_missing_results or target.host_error:
            status = "with missing results"
        elif target.unaffected or target.impossible or _has_built_nothing(target):
            continue
        else:
            status = "compiled"
        targets_by_status.setdefault(status, []).append(target)
    for status, selected in sorted(targets_by_status.items()):
        yield f"Objects {status} on: {formatting.format_architectures(selected)}"


def _has_built_nothing(target: Target) -> bool:
    levels = {coverage.level for coverage in target.coverage}
    return bool(levels) and CoverageLevel.BUILT not in levels


def _format_compact_count(bench: Bench | None) -> str:
    """Round the base count to an integer, so that four benchmarks fit on a line."""
    if not bench:
        return MISSING
    return (
        f"{formatting.mark_inexact(bench)}{formatting.format_number(bench.instructions.base)} "
        f"({format_signed(compute_delta(bench.instructions), 1)})"
    )


def _describe_hooks(targets: Sequence[Target]) -> list[str]:
    hook_groups = group_targets_by_value(
        targets, lambda t: [(h.name, formatting.describe_hook_results(h.evidence)) for h in t.hooks]
    )
    hook_groups.sort(key=lambda group: group[0][0])
    return [
        f"{name} on {target_labels}: {description}"
        for (name, description), target_labels in hook_groups
    ]


def _describe_code_changes(targets: Sequence[Target], limit: int) -> Iterator[Item | str]:
    # Changes common to all targets are the most informative, so list them first.
    move_lines = describe_by_target(targets, describe_code_moves)
    move_lines.sort(key=lambda line: not line.startswith("all targets"))
    yield from create_list_section("", move_lines, limit).items
    removed_symbols = group_targets_by_value(
        targets, lambda target: target.code.removed_symbols if target.code else ()
    )
    symbols_by_targets: dict[str, list[str]] = {}
    for name, target_labels in removed_symbols:
        symbols_by_targets.setdefault(target_labels, []).append(name)
    yield from create_list_section(
        "",
        (
            f"{target_labels}: vanished, so no longer traceable: "
            f"{join_truncated(names, _MAX_NAMES)}"
            for target_labels, names in symbols_by_targets.items()
        ),
        limit,
    ).items
    labels = formatting.get_target_labels(targets)
    call_deltas = {
        labels[target.id]: bench.profile.patched.calls - bench.profile.base.calls
        for target in targets
        if (bench := target.bench.get("switch")) and bench.profile
    }
    for direction, sign in (("saved", -1), ("added", 1)):
        if entries := [
            f"{name} {abs(delta):.1f}"
            for name, delta in call_deltas.items()
            if round(delta * sign, 1) > 0
        ]:
            yield f"calls {direction} per switch: {', '.join(entries)}"


def describe_code_moves(target: Target) -> Iterator[str]:
    for function in target.code.functions if target.code else ():
        name, section = function.name, function.section
        if function.inlined_into:
            yield f"{name} inlined into {join_truncated(sorted(function.inlined_into), _MAX_NAMES)}"
        if function.outlined_from:
            yield (
                f"{name} outlined from {join_truncated(sorted(function.outlined_from), _MAX_NAMES)}"
            )
        if section.base and section.patched and section.base != section.patched:
            yield f"{name} moved from {section.base} to {section.patched}"


def _describe_symbols(target: Target) -> Iterator[str]:
    # These names contain a line number, so moving a line removes one symbol and adds another.
    ignored_prefixes = ("__initcall__", "__UNIQUE_ID_")
    changed_symbols = target.size.symbols if target.size else ()
    if symbols := [
        symbol for symbol in changed_symbols if not symbol.name.startswith(ignored_prefixes)
    ]:
        yield ", ".join(f"{s.name} {format_signed(s.growth)}" for s in symbols[:3])


def _describe_modules(target: Target) -> Iterator[str]:
    if target.size and target.size.module_bytes and target.size.modules:
        module_deltas = [
            f"{module.name} {format_signed(module.growth)}" for module in target.size.modules
        ]
        yield (
            f"{formatting.format_base_and_delta(target.size.module_bytes)}: "
            f"{join_truncated(module_deltas, _MAX_NAMES)}"
        )


def _describe_config(target: Target) -> Iterator[str]:
    for name, value in target.config_changes.items():
        yield f"{name} {value.base or 'unset'} -> {value.patched or 'unset'}"


def _list_notes(result: Result) -> Iterator[str]:
    for subject in result.change.prereqs:
        yield f"applied to both sides: {subject}"
    yield from describe_by_target(result.targets, _list_target_notes)


def _list_target_notes(target: Target) -> Iterator[str]:
    if target.provisional:
        yield "only the objects with changed code were rebuilt; the others may no longer compile"
    if target.unaffected and not target.objects_only:
        yield "unaffected: the build reads nothing that the patch touches"
    elif not (target.bootable or target.objects_only or target.impossible):
        yield "built and sized, not booted"
    builds = [build for _, build in target.build.items() if build]
    if added := sorted({option for build in builds for option in build.added}):
        yield f"options added in order to boot: {', '.join(added)}"
    skipped: dict[str, dict[str, None]] = {}
    for test in (test for boot in target.boots.patched for test in boot.tests):
        if test.outcome is Outcome.SKIP:
            skipped.setdefault(test.message or "no reason given", {})[test.name] = None
    for reason, names in skipped.items():
        yield f"skipped {', '.join(names)}: {reason}"


def _describe_preexisting_findings(target: Target) -> list[str]:
    warnings = [finding for finding in target.known if finding.kind is Kind.WARNING]
    summarize_warnings = len(warnings) > _MAX_NAMES
    listed_findings = [
        finding for finding in target.known if not (summarize_warnings and finding in warnings)
    ]
    summary_lines = [
        f"{len(warnings)} build warnings, which result.json lists"
    ] * summarize_warnings
    return [f"{finding.kind}: {finding.message}" for finding in listed_findings] + summary_lines


def _describe_profile(target: Target) -> list[str]:
    return [] if target.objects_only else [f"config {target.profile}"]


def _list_compilers(target: Target) -> list[str]:
    compilers = [target.compiler, *(build.compiler for _, build in target.build.items() if build)]
    return list(filter(None, compilers))


def _list_runners(target: Target) -> list[str]:
    return [f"{boot.runner}, {boot.accel.upper()}" for boot in target.boots.patched if boot.runner]


def _describe_method(result: Result) -> Iterator[str]:
    yield (
        f"Measured by {f'kxlab {result.kxlab}'.strip()}. Both sides get the same requested "
        "config, paths, timestamps and version string."
    )
    if any(target.size for target in result.targets):
        yield (
            "Bytes are the code and data of vmlinux, strings included, without link padding, "
            "bss and kallsyms. Image is the boot image's file size, padding included."
        )
    if any(target.bench for target in result.targets):
        yield (
            "A QEMU plugin counts instructions on one CPU: the kernel's for a path such as open, "
            "and also the program's for a switch. switch is a yield "
            "loop, switch-pipe is sleep and wakeup, switch-idle goes through the idle task, and "
            "switch-thread is a yield loop within one process."
        )
