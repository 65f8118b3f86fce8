"""Sections for timing results, kept separate from instruction counts in every format."""

from collections.abc import Iterator, Mapping

from kxlab.model.timing import MAX_BOOTS, Estimate, Platform, TimingResult, TimingVerdict
from kxlab.report.formatting import format_number, format_signed
from kxlab.report.outline import (
    Row,
    Section,
    create_list_section,
    create_table_section,
    drop_empty_sections,
)

_TITLES = {
    Platform.KVM: "Timed under KVM",
    Platform.HARDWARE: "Timed on hardware",
    Platform.EMULATION: "Rehearsed under emulation: not a result",
}
_EMULATION_NOTE = (
    "These are the emulator's times. They show that the timing runs, and nothing else."
)
_MAX_NOTES = 40


def list_sections(timings: Mapping[str, TimingResult]) -> list[Section]:
    """Return the sections for `timings`, or an empty list if it is empty.

    The keys of `timings` are the row labels, such as "TARGET NAME" for several targets. Pass the
    result to any renderer of `outline.Section`, such as `plain.render_sections`.
    """
    sections = []
    for platform, title in _TITLES.items():
        if platform_timings := {name: t for name, t in timings.items() if t.platform is platform}:
            interval_column = f"{next(iter(platform_timings.values())).confidence:.0%} interval"
            numeric_columns = ("base", "patched", "change", interval_column)
            time_rows = [
                (
                    name,
                    t.verdict.replace("-", " "),
                    f"{t.scale}/{t.unit}",
                    *_format_estimate_cells(t.time),
                )
                for name, t in platform_timings.items()
            ]
            counter_rows = [
                (name, f"{event}/{t.unit}", *_format_estimate_cells(count))
                for name, t in platform_timings.items()
                for event, count in t.counters.items()
            ]
            sections += [
                create_table_section(
                    title,
                    ("benchmark", "verdict", "unit", *numeric_columns),
                    time_rows,
                    text_column_count=3,
                ),
                create_table_section(
                    f"{title} (PMU)",
                    ("benchmark", "event", *numeric_columns),
                    counter_rows,
                    text_column_count=2,
                ),
                create_list_section(
                    "About the timing", dict.fromkeys(_list_notes(platform_timings)), _MAX_NOTES
                ),
            ]
    return drop_empty_sections(sections)


def summarize_timing(timed: TimingResult) -> str:
    """Summarize one benchmark's timing result, for a verdict line or a finding."""
    time = timed.time
    if timed.verdict is TimingVerdict.NO_RESULT:
        return "no result: it was timed under emulation"
    text = f"{timed.verdict}: {_format_percentage(time.change)} ({_format_interval(time)})"
    if timed.verdict is not TimingVerdict.INCONCLUSIVE:
        return text
    if timed.boots_needed is None:
        return f"{text}; even {MAX_BOOTS:,} boots a side would not decide a change this small"
    return f"{text}; about {timed.boots_needed:,} boots a side would decide a change of this size"


def _format_percentage(percent: float) -> str:
    return f"{format_signed(percent, 2)}%"


def _format_interval(estimate: Estimate) -> str:
    return f"{_format_percentage(estimate.low)} to {_format_percentage(estimate.high)}"


def _format_estimate_cells(estimate: Estimate) -> Row:
    means = (format_number(mean, 2) for _, mean in estimate.mean.items())
    return *means, _format_percentage(estimate.change), _format_interval(estimate)


def _list_notes(timings: Mapping[str, TimingResult]) -> Iterator[str]:
    for name, timed in timings.items():
        if timed.verdict is TimingVerdict.INCONCLUSIVE:
            yield f"{name} is {summarize_timing(timed)}."
    for timed in timings.values():
        if timed.platform is Platform.EMULATION:
            yield _EMULATION_NOTE
        yield f"{timed.boots} boots a side, on {timed.machine or 'an unnamed machine'}."
        yield from timed.notes
        yield from _describe_mitigations(timed)
    if not any(timed.counters for timed in timings.values()):
        yield "No PMU counts: the guest has no PMU, or its kernel lacks CONFIG_PERF_EVENTS."


def _describe_mitigations(timed: TimingResult) -> Iterator[str]:
    if not timed.mitigations:
        return
    base, patched = timed.mitigations.base, timed.mitigations.patched
    for name in sorted({*base, *patched}):
        old, new = (side.get(name, "Not affected") for side in (base, patched))
        yield f"{name}: {new}" + f" (on base: {old})" * (old != new)
