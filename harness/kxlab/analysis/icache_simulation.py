"""Parses the cache model's records into a benchmark's kernel and user-space statistics."""

import re
from collections.abc import Sequence

from kxlab.analysis import counts
from kxlab.analysis.execution_trace import ExecutionTrace
from kxlab.guest import layout
from kxlab.guest.trace import Window
from kxlab.model.base import Sides
from kxlab.model.measures import CacheComparison, CacheGeometry, CacheStatistics, Simulation, Trend

_MISS_RECORD = re.compile(r"\nI ([\d, ]+)")
_BATCH_RANK = 3  # the same rank as in counts.py


def compare_simulations(
    traces: Sides[ExecutionTrace], name: str, geometry: CacheGeometry
) -> Simulation | None:
    if not (samples := counts.select_samples(traces, name)):
        return None
    base = _compute_statistics(traces.base, name, samples.base, geometry)
    patched = _compute_statistics(traces.patched, name, samples.patched, geometry)
    if not base or not patched:
        return None
    kernel, user = (
        CacheComparison(Sides(old, new), classify_trend(old.misses, new.misses))
        for old, new in zip(base, patched, strict=True)
    )
    return Simulation(geometry, kernel, user)


def classify_trend(base: Sequence[float], patched: Sequence[float]) -> Trend:
    if min(patched) > max(base):
        return Trend.MORE
    return Trend.FEWER if max(patched) < min(base) else Trend.WITHIN_SPREAD


def _compute_statistics(
    trace: ExecutionTrace, name: str, sample: counts.Sample, geometry: CacheGeometry
) -> list[CacheStatistics]:
    """The kernel and user-space statistics, or [] if the cache model was not enabled."""
    windows = trace.get_windows(name)
    if not all(_MISS_RECORD.search(window.text) for window in windows):
        return []
    kernel_addresses = layout.get_kernel_addresses(trace.symbols.elf, trace.slide)
    instructions, cache_lines = [0.0, 0.0], [set[int](), set[int]()]
    for instruction, execution_count in sample.executions.items():
        space_index = 0 if instruction.address in kernel_addresses else 1
        instructions[space_index] += execution_count
        # A negative count is of code that only the empty batch runs.
        if execution_count >= 0:
            end_addresses = instruction.address, instruction.address + instruction.size - 1
            cache_lines[space_index].update(address // geometry.line for address in end_addresses)
    operations = max(window.operations for window in windows)
    measured_misses, overhead_misses = (
        _select_miss_counts([w for w in windows if w.operations == n]) for n in (operations, 0)
    )
    misses = [
        round(max(a - b, 0) / operations, 3)
        for a, b in zip(measured_misses, overhead_misses, strict=True)
    ]
    rates = [round(max(count, 0) / sample.operations, 2) for count in instructions]
    return [CacheStatistics(rates[n], len(cache_lines[n]), tuple(misses[n::2])) for n in (0, 1)]


def _select_miss_counts(windows: Sequence[Window]) -> list[int]:
    """Alternating kernel and user miss counts for each layout, at `_BATCH_RANK` in `windows`."""
    records = [re.split("[ ,]", _MISS_RECORD.findall(window.text)[0]) for window in windows]
    return [sorted(map(int, column))[:_BATCH_RANK][-1] for column in zip(*records, strict=True)]
