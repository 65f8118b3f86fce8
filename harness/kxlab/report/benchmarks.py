"""Benchmark sections. Counted, simulated and timed results are always in separate tables."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from kxlab.model.base import Sides
from kxlab.model.language import Language, detect_language
from kxlab.model.measures import (
    SWITCH_BENCHMARKS,
    Bench,
    CacheComparison,
    CacheGeometry,
    CacheStatistics,
    Trend,
    extract_mitigations,
)
from kxlab.model.result import Result, Target
from kxlab.report import formatting, timing
from kxlab.report.formatting import (
    MISSING,
    format_base_and_delta,
    format_number,
    format_percent_change,
    join_truncated,
)
from kxlab.report.outline import Row, Section, create_list_section, create_table_section

LabeledBenchmarks = Sequence[tuple[str, Bench]]

_MAX_LOCATIONS = 6
_MAX_FUNCTIONS = 3
_TREND_LABELS = {Trend.MORE: "more", Trend.FEWER: "fewer", Trend.WITHIN_SPREAD: "within spread"}


def list_sections(result: Result, limit: int) -> list[Section]:
    targets, labels = result.targets, formatting.get_target_labels(result.targets)
    labeled_benchmarks = [
        (f"{labels[target.id]} {name}", bench)
        for target in targets
        for name, bench in target.bench.items()
        if bench.benchmark
    ]
    labeled_benchmarks.sort(key=lambda pair: pair[1].benchmark)
    timings = {f"{labels[t.id]} {name}": timed for t in targets for name, timed in t.timed.items()}
    executed_hunks = formatting.group_targets_by_value(
        targets, lambda target: _describe_executed_hunks(result, target)
    )
    mitigations = formatting.group_targets_by_value(
        targets, lambda target: _describe_mitigations(targets, target)
    )
    return [
        _create_instruction_section(labeled_benchmarks),
        _create_footprint_section(labeled_benchmarks),
        _create_miss_section(labeled_benchmarks),
        *timing.list_sections(timings),
        create_list_section(
            "What the benchmarks executed",
            (f"{target_labels}: {text}" for text, target_labels in executed_hunks),
            8 * limit,
        ),
        create_list_section(
            "Mitigations under emulation",
            (f"{target_labels}: {text}" for text, target_labels in mitigations),
            8 * limit,
        ),
    ]


def create_cause_section(targets: Sequence[Target], limit: int) -> Section:
    """The functions behind each count that moved, on the target where it moved most."""
    labels = formatting.get_target_labels(targets)
    moved = [
        (labels[target.id], name, bench)
        for target in targets
        for name, bench in target.bench.items()
        if bench.growth and bench.functions
    ]
    moved.sort(key=lambda row: -abs(row[2].growth) / (row[2].instructions.base or 1))
    names_by_cause: dict[str, list[str]] = {}
    for label, name, bench in moved:
        if not any(name in names for names in names_by_cause.values()):
            functions = join_truncated([x.description for x in bench.functions], _MAX_FUNCTIONS)
            names_by_cause.setdefault(f"on {label}: {functions}", []).append(name)
    lines = (f"{join_truncated(x, _MAX_LOCATIONS)} {cause}" for cause, x in names_by_cause.items())
    section = create_list_section("Functions that account for the counts", lines, limit)
    if all(bench.is_exact for _, _, bench in moved):
        return section
    return replace(section, note="~ marks a count that varies. Its change is a minimum.")


def list_path_sections(target: Target, limit: int) -> list[Section]:
    """Every path that `target` counted, and every function that moved in one."""
    paths = {
        name: bench
        for name, bench in target.bench.items()
        if not bench.benchmark and name not in SWITCH_BENCHMARKS
    }
    rows = [(name, formatting.format_instructions(bench)) for name, bench in paths.items()]
    lines = (f"{name}: {x.description}" for name, bench in paths.items() for x in bench.functions)
    return [
        create_table_section("Paths", ("path", "instructions: base (change)"), rows),
        create_list_section("Functions that moved in the paths", lines, limit),
    ]


def _add_notes(section: Section, *notes: str) -> Section:
    return replace(section, note=" ".join(notes)) if section.table or section.items else section


def _create_instruction_section(labeled_benchmarks: LabeledBenchmarks) -> Section:
    def format_instruction_count(comparison: CacheComparison) -> str:
        return format_base_and_delta(
            Sides(*(x.instructions for _, x in comparison.sides.items())), 1
        )

    rows = [
        (
            label,
            bench.unit,
            formatting.format_instructions(bench),
            format_percent_change(bench.instructions.base, bench.instructions.patched),
            *(
                (format_instruction_count(x.kernel), format_instruction_count(x.user))
                if (x := bench.simulation)
                else (MISSING,) * 2
            ),
        )
        for label, bench in labeled_benchmarks
    ]
    header = ("benchmark", "per", "instructions", "%", "kernel", "user")
    section = create_table_section("Counted under emulation", header, rows, text_column_count=2)
    metric_lines = [
        f"{label}: {metric_name} per {bench.unit}: {format_number(sides.base, 1)} on base, "
        f"{format_number(sides.patched, 1)} on patched"
        for label, bench in labeled_benchmarks
        for metric_name, sides in bench.figures.items()
    ]
    builds = {bench.benchmark: bench.build for _, bench in labeled_benchmarks if bench.build}
    notes = [f"{name} ran on builds with {description}." for name, description in builds.items()]
    if "a probe" in builds.values():
        notes.append(
            "A row that ends in -probe is the probe's own cost, which has been subtracted."
        )
    section = replace(section, items=create_list_section("", metric_lines, len(metric_lines)).items)
    return _add_notes(section, "Base (change).", formatting.COUNTS_NOTE, *notes)


def _create_footprint_section(labeled_benchmarks: LabeledBenchmarks) -> Section:
    def format_line_count(comparison: CacheComparison) -> str:
        return format_base_and_delta(
            Sides(comparison.sides.base.lines, comparison.sides.patched.lines)
        )

    rows = [
        (
            label,
            format_base_and_delta(Sides(bench.profile.base.calls, bench.profile.patched.calls), 1),
            format_line_count(bench.simulation.kernel),
            format_line_count(bench.simulation.user),
        )
        for label, bench in labeled_benchmarks
        if bench.profile and bench.simulation
    ]
    header = ("benchmark", "kernel calls", "kernel lines", "user lines")
    return _add_notes(
        create_table_section("Calls and footprint, counted under emulation", header, rows),
        "Calls are function entries per operation. Lines are the distinct cache lines of code run.",
    )


def _describe_geometry(geometry: CacheGeometry) -> str:
    return f"{geometry.size / 1024:g} KiB, {geometry.ways} ways, {geometry.line}-byte lines"


def _create_miss_row(label: str, comparison: CacheComparison) -> Row:
    base, patched = comparison.sides.base, comparison.sides.patched
    decimal_places = 2 if max(base.mean, patched.mean) < 100 else 0

    def format_miss_range(side: CacheStatistics) -> str:
        miss_statistics = side.mean, min(side.misses), max(side.misses)
        mean, low, high = (format_number(x, decimal_places) for x in miss_statistics)
        return mean if low == high else f"{mean} ({low}-{high})"

    rates = Sides(*(1000 * x.mean / (x.instructions or 1) for x in (base, patched)))
    rate = format_base_and_delta(rates, 1)
    change = format_percent_change(round(base.mean, 3), round(patched.mean, 3))
    return (
        label,
        _TREND_LABELS[comparison.trend],
        format_miss_range(base),
        format_miss_range(patched),
        change,
        rate,
    )


def _create_miss_section(labeled_benchmarks: LabeledBenchmarks) -> Section:
    simulations = [
        (label, bench.simulation) for label, bench in labeled_benchmarks if bench.simulation
    ]
    comparisons = [
        (f"{label} {code_kind}", comparison)
        for label, simulation in simulations
        for code_kind, comparison in (("kernel", simulation.kernel), ("user", simulation.user))
    ]
    rows = [
        _create_miss_row(label, comparison)
        for label, comparison in comparisons
        if any(comparison.sides.base.misses) or any(comparison.sides.patched.misses)
    ]
    header = ("benchmark", "misses", "base", "patched", "%", "per 1,000")
    section = create_table_section("Simulated L1i misses", header, rows, text_column_count=2)
    if not comparisons:
        return section
    geometries = "; ".join(dict.fromkeys(_describe_geometry(x.geometry) for _, x in simulations))
    notes = [f"From a model of a cache ({geometries}), not measured."]
    if rows:
        notes.append(
            f"Per operation: the mean and range over {len(comparisons[0][1].sides.base.misses)} "
            "placements of the kernel's code. A change is real only if the ranges are apart. The "
            "last column is base (change) per thousand instructions of that code."
        )
    if len(rows) < len(comparisons):
        notes.append(f"{'All other code' if rows else 'All code'} fits, and never misses.")
    return replace(section, note=" ".join(notes))


def _describe_executed_hunks(result: Result, target: Target) -> Iterator[str]:
    pairs = zip(result.change.hunks, target.coverage, strict=False)
    # Lines of Kconfig files and Makefiles are never executed.
    hunks = [x for x in pairs if not x[0].exempt and detect_language(x[0].path) is Language.C]
    for name, bench in target.bench.items():
        if bench.covered and hunks:
            locations = [
                formatting.format_hunk_location(hunk)
                for hunk, coverage in hunks
                if name in coverage.workloads
            ]
            yield (
                f"{name} ran "
                f"{join_truncated(locations, _MAX_LOCATIONS) or 'none of the changed lines'}"
            )


def _get_active_mitigations(target: Target) -> Sides[dict[str, str]] | None:
    if not (target.boots.base and target.boots.patched):
        return None
    return Sides(*(extract_mitigations(boots[0].facts) for _, boots in target.boots.items()))


def _describe_mitigations(targets: Sequence[Target], target: Target) -> Iterator[str]:
    """Describe the mitigations if `target` has requested benchmarks or any target has --append."""
    active = _get_active_mitigations(target)
    if not active or not (target.requested_benchmarks or any(other.append for other in targets)):
        return
    if active.base == target.mitigations_without:
        default_target = next(
            (t for t in targets if target.id.startswith(f"{t.id}-") and not t.append), None
        )
        same_counts = (
            default_target
            and default_target.bench
            and _get_rounded_counts(default_target) == _get_rounded_counts(target)
        )
        description = "nothing: no mitigation and no count" if same_counts else "no mitigation"
        yield f"{target.append} changed {description}"
    elif (default_mitigations := target.mitigations_without) is not None:
        changed_names = [
            x
            for x in active.base | default_mitigations
            if active.base.get(x) != default_mitigations.get(x)
        ]
        yield f"{target.append} changed {', '.join(changed_names)}"
    for name in active.base | active.patched:
        old, new = (side.get(name, "Not affected") for _, side in active.items())
        yield f"{name}: {new}" + f" (on base: {old})" * (old != new)
    if not (active.base or active.patched):
        yield "the kernel names no vulnerability of this processor"


def _get_rounded_counts(target: Target) -> dict[str, tuple[int, int]]:
    """Round to whole instructions: a longer kernel command line can shift a count fractionally."""
    return {
        name: (round(bench.instructions.base), round(bench.instructions.patched))
        for name, bench in target.bench.items()
    }
