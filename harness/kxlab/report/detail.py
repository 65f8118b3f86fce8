"""The tables and bar charts that only the HTML report has."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from kxlab.model.base import Log, Record, Sides
from kxlab.model.change import Change
from kxlab.model.measures import SWITCH_BENCHMARKS, Bench, CodeDiff, Profile
from kxlab.model.result import Result, Target
from kxlab.report import benchmarks, formatting, size
from kxlab.report.conclusions import create_finding_item
from kxlab.report.formatting import compute_delta, format_number, format_signed
from kxlab.report.outline import (
    Row,
    Section,
    create_list_section,
    create_table_section,
    drop_empty_sections,
)

_ITEM_LIMIT = 200
_MAX_BARS = 12


class Bar(Record, frozen=True):
    label: str
    text: str
    relative_length: float  # fraction of the longest bar; negative for a decrease


class Chart(Record, frozen=True):
    title: str
    bars: tuple[Bar, ...]


def list_sections(target: Target, change: Change) -> list[Section]:
    sections = size.list_sections(target.size, _ITEM_LIMIT) if target.size else []
    for name, bench in target.bench.items():
        if bench.profile or bench.benchmark or name in SWITCH_BENCHMARKS:
            sections += _list_profile_sections(name, bench)
    sections += benchmarks.list_path_sections(target, _ITEM_LIMIT)
    if target.code:
        sections += _list_code_sections(target.code)
    preexisting_items = [create_finding_item(finding, change) for finding in target.known]
    return drop_empty_sections(
        [
            *sections,
            _create_test_section(target),
            _create_guest_fact_section(target),
            create_list_section("Already on base", preexisting_items, _ITEM_LIMIT),
        ]
    )


def list_detailed_targets(result: Result) -> list[Target]:
    """The targets that have a section or a log."""
    return [t for t in result.targets if any(list_logs(t)) or list_sections(t, result.change)]


def list_logs(target: Target) -> Iterator[tuple[str, Log]]:
    for side, build in target.build.items():
        if build:
            yield f"build, {side}: {build.outcome}", build.log
    for side, boots in target.boots.items():
        for boot in boots:
            yield f"{boot.name} boot, {side}: {boot.outcome}", boot.log


def _create_row(name: str, base: float, patched: float, decimal_places: int) -> Row:
    return (
        name,
        format_number(base, decimal_places),
        format_number(patched, decimal_places),
        format_signed(patched - base, decimal_places),
    )


def _list_profile_sections(name: str, bench: Bench) -> list[Section]:
    total_rows = [
        _create_row("instructions", bench.instructions.base, bench.instructions.patched, 1)
    ]
    if counter := bench.counter:
        total_rows.append(
            _create_row("the same, by the guest's counter", counter.base, counter.patched, 1)
        )
    function_rows = []
    if bench.profile:
        base, patched = bench.profile.base, bench.profile.patched
        total_rows += [
            _create_row("calls", base.calls, patched.calls, 1),
            _create_row("taken branches", base.taken_branches, patched.taken_branches, 1),
            _create_row("distinct i-cache lines", base.icache_lines, patched.icache_lines, 0),
            _create_row("distinct pages of code", base.pages, patched.pages, 0),
        ]
        function_rows = [_create_row(*counts, 1) for counts in _list_function_counts(bench.profile)]
    header = ("base", "patched", "change")
    profile = create_table_section(f"Profile of {name}", (f"per {bench.unit}", *header), total_rows)
    return [
        replace(profile, note=formatting.COUNTS_NOTE),
        create_table_section(
            f"Instructions of {name} by function", ("function", *header), function_rows, _ITEM_LIMIT
        ),
    ]


def _list_code_sections(code: CodeDiff) -> list[Section]:
    rows = [
        (
            f.name,
            ", ".join(f.calls_gained),
            ", ".join(f.calls_lost),
            format_signed(compute_delta(f.size)),
        )
        for f in code.functions
    ]
    header = ("function", "calls gained", "calls lost", "bytes")
    return [
        create_table_section(
            "Functions whose code differs", header, rows, _ITEM_LIMIT, text_column_count=3
        ),
        create_list_section("Vanished symbols", code.removed_symbols, _ITEM_LIMIT),
        create_list_section("New symbols", code.added_symbols, _ITEM_LIMIT),
    ]


def _create_test_section(target: Target) -> Section:
    rows = [
        (boot.name, test.name, side, test.outcome.value, test.message)
        for side, boots in target.boots.items()
        for boot in boots
        for test in boot.tests
    ]
    rows.sort(key=lambda row: row[:2])
    return create_table_section(
        "Tests", ("boot", "test", "side", "outcome", "message"), rows, text_column_count=5
    )


def _create_guest_fact_section(target: Target) -> Section:
    boots = target.boots
    facts = Sides(*({k: v for b in side for k, v in b.facts.items()} for _, side in boots.items()))
    rows = [
        (
            name,
            facts.base.get(name, formatting.MISSING),
            facts.patched.get(name, formatting.MISSING),
        )
        for name in facts.base | facts.patched
    ]
    return create_table_section(
        "What the guest saw", ("fact", "base", "patched"), rows, _ITEM_LIMIT, text_column_count=3
    )


def create_target_charts(targets: Sequence[Target]) -> list[Chart]:
    labels = formatting.get_target_labels(targets)
    sizes = [(labels[t.id], t.size.bytes.base, t.size.bytes.patched) for t in targets if t.size]
    charts = [_create_chart("Code and data, in bytes", sizes, 0)]
    units = {name: bench.unit for target in targets for name, bench in target.bench.items()}
    for name, unit in units.items():
        counts = [(labels[t.id], t.bench[name].instructions) for t in targets if name in t.bench]
        values = [(label, sides.base, sides.patched) for label, sides in counts]
        charts.append(_create_chart(f"{name}: instructions per {unit}", values, 1))
    return [chart for chart in charts if any(bar.relative_length for bar in chart.bars)]


def create_function_charts(target: Target) -> list[Chart]:
    symbols = target.size.symbols[:_MAX_BARS] if target.size else ()
    charts = [_create_chart("Symbols, in bytes", [(s.name, s.base, s.patched) for s in symbols], 0)]
    for name, bench in target.bench.items():
        if bench.profile:
            changed_counts = [
                row for row in _list_function_counts(bench.profile) if round(row[2] - row[1], 1)
            ]
            charts.append(
                _create_chart(
                    f"{name}: instructions per {bench.unit}", changed_counts[:_MAX_BARS], 1
                )
            )
    return [chart for chart in charts if chart.bars]


def _list_function_counts(profile: Sides[Profile]) -> list[tuple[str, float, float]]:
    """Return (name, base, patched) rows, by descending absolute delta, then patched count."""
    base, patched = profile.base.functions, profile.patched.functions
    rows = [(name, base.get(name, 0), patched.get(name, 0)) for name in base | patched]
    return sorted(rows, key=lambda row: (-round(abs(row[2] - row[1]), 1), -row[2], row[0]))


def _create_chart(
    title: str, values: Sequence[tuple[str, float, float]], decimal_places: int
) -> Chart:
    max_delta = max(
        (abs(round(patched - base, decimal_places)) for _, base, patched in values), default=0
    )
    bars = []
    for label, base, patched in values:
        delta = round(patched - base, decimal_places)
        text = formatting.format_signed(delta, decimal_places)
        if delta:
            text += f" ({formatting.format_percent_change(base, patched)})"
        bars.append(Bar(label, text, delta / max_delta if delta else 0))
    return Chart(title, tuple(bars))
