"""Computes instructions per operation, and their profile, from a benchmark's windows."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from statistics import median_low

from kxlab.analysis.execution_trace import ExecutionTrace
from kxlab.analysis.symbols import strip_clone_suffix
from kxlab.guest.trace import Instruction, Window
from kxlab.model.base import Sides
from kxlab.model.measures import SWITCH_BENCHMARKS, Bench, Profile

_CACHE_LINE_SIZE = 64
# The third shortest batch contains no periodic work and is not an outlier. As in bench.c.
_BATCH_RANK = 3
_MIN_SPIN_COUNT = 10  # executions per operation, below which code is not a busy-wait
UNNAMED_FUNCTION = "(assembly without a symbol size)"

_SWITCHES_PER_ROUND = 2  # as in rootfs/guest/bench/
# An execution rate this close to a half could be rounded up on one side and down on the other.
_ROUNDING_MARGIN = 0.1
# The smallest difference in intermittent work that is reported, as a fraction of the count.
_MIN_INTERMITTENT_CHANGE = 0.001

_COUNTER_TOLERANCE = 0.1  # instructions per operation, in addition to the counter's resolution
# The plugin cannot see where in a block a fault occurred. Only the switch benchmarks take none.
_FAULT_TOLERANCE = 0.05  # as a fraction of the count
_IDLE_FUNCTION = "schedule_idle"


@dataclass(frozen=True)
class Sample:
    """Execution counts, by instruction, for `operations` operations."""

    operations: int
    executions: Mapping[Instruction, float]
    transfers: Mapping[Instruction, float]  # executions that did not continue at the next address

    @property
    def instructions(self) -> float:
        return sum(self.executions.values()) / self.operations


@dataclass(frozen=True)
class Batches:
    """One side's windows of a benchmark."""

    windows: Sequence[Window]  # sorted by instruction count
    empty_window: Window  # of no operations: the measurement overhead
    spin_instructions: frozenset[
        Instruction
    ]  # of an idle loop that spins, where the CPU cannot halt

    @cached_property
    def short_sample(self) -> Sample:
        """The batch that the guest's counter also measures."""
        return self._make_sample(self.windows[:_BATCH_RANK][-1])

    @cached_property
    def steady_sample(self) -> Sample | None:
        """The path that every round of a switch benchmark takes. None if it is ambiguous.

        The scheduler decays load averages and ends time slices by the clock. How often that
        happens in a batch depends on the clock's phase, which any change to the kernel shifts.
        Rounding each instruction's executions per round to an integer removes that work.
        """
        samples = [self._make_sample(window) for window in self.windows]
        operations = samples[0].operations
        round_count = operations / _SWITCHES_PER_ROUND
        execution_rates = _compute_median_rates([s.executions for s in samples], round_count)
        if any(0 < abs(rate % 1 - 0.5) < _ROUNDING_MARGIN for rate in execution_rates.values()):
            return None
        transfer_rates = _compute_median_rates([s.transfers for s in samples], round_count)
        return Sample(
            _SWITCHES_PER_ROUND, _round_rates(execution_rates), _round_rates(transfer_rates)
        )

    @property
    def long_sample(self) -> Sample:
        return self._make_sample(self.windows[-_BATCH_RANK:][0])

    def _make_sample(self, window: Window) -> Sample:
        executions = window.executions.copy()
        executions.subtract(self.empty_window.executions)
        transfers = window.count_transfers()
        for instruction in self.spin_instructions:
            del executions[instruction], transfers[instruction]
        return Sample(window.operations, executions, transfers)


def _compute_median_rates(
    batches: Sequence[Mapping[Instruction, float]], round_count: float
) -> dict[Instruction, float]:
    """Each instruction's count per round, as the median over `batches`."""
    return {
        instruction: median_low([batch.get(instruction, 0) for batch in batches]) / round_count
        for instruction in set[Instruction]().union(*batches)
    }


def _round_rates(rates: Mapping[Instruction, float]) -> dict[Instruction, float]:
    """Rates rounded to integers, without zeros. Exact halves come from unrolled loops and stay."""
    rounded = {i: rate if rate % 1 == 0.5 else round(rate) for i, rate in sorted(rates.items())}
    return {instruction: rate for instruction, rate in rounded.items() if rate}


def read_batches(trace: ExecutionTrace, name: str) -> Batches | None:
    windows = sorted(trace.get_windows(name), key=lambda window: window.instruction_count)
    measured_windows, empty_windows = (
        [w for w in windows if w.operations],
        [w for w in windows if not w.operations],
    )
    if (
        not measured_windows
        or not empty_windows
        or measured_windows[0].instruction_count <= empty_windows[0].instruction_count
    ):
        return None
    spin_instructions = _find_spin_instructions(
        measured_windows[0], trace.get_windows(f"{name}.longer")
    )
    if spin_instructions:
        decode_instructions = measured_windows[0].blocks.decode_instructions
        count_work_instructions = cache(
            lambda block: sum(i not in spin_instructions for i in decode_instructions(block))
        )
        measured_windows.sort(key=lambda window: window.sum_weights(count_work_instructions))
    return Batches(measured_windows, empty_windows[:_BATCH_RANK][-1], spin_instructions)


def _find_spin_instructions(
    normal_window: Window, longer_windows: list[Window]
) -> frozenset[Instruction]:
    """The instructions whose count per operation increases when the operation sleeps longer."""
    counts = normal_window.executions
    return frozenset(
        instruction
        for window in longer_windows
        for instruction, execution_count in window.executions.items()
        if execution_count / window.operations
        > 2 * counts[instruction] / normal_window.operations
        > 2 * _MIN_SPIN_COUNT
    )


def select_samples(traces: Sides[ExecutionTrace], name: str) -> Sides[Sample] | None:
    """The sample from which each side's counts for benchmark `name` are computed."""
    base, patched = read_batches(traces.base, name), read_batches(traces.patched, name)
    if not base or not patched:
        return None
    if name in SWITCH_BENCHMARKS and base.steady_sample and patched.steady_sample:
        steady = Sides(base.steady_sample, patched.steady_sample)
        if not _intermittent_work_differs(Sides(base, patched), steady):
            return steady
    return Sides(base.short_sample, patched.short_sample)


def _intermittent_work_differs(batches: Sides[Batches], steady: Sides[Sample]) -> bool:
    """Whether the work outside the steady path differs by more than it varies between batches."""
    minima, maxima = [], []
    for side, sample in ((batches.base, steady.base), (batches.patched, steady.patched)):
        minima.append(side.short_sample.instructions - sample.instructions)
        maxima.append(side.long_sample.instructions - sample.instructions)
    return max(minima) - min(maxima) > _MIN_INTERMITTENT_CHANGE * steady.base.instructions


def compute_counts(traces: Sides[ExecutionTrace], name: str) -> Bench | None:
    """The counts of benchmark `name`. If None, `explain_missing_count` gives the reason."""
    if explain_missing_count(traces, name):
        return None
    samples = select_samples(traces, name)
    assert samples
    base_counter = _compute_counter_figure(traces.base, name, samples.base)
    patched_counter = _compute_counter_figure(traces.patched, name, samples.patched)
    counter = None
    if base_counter is not None and patched_counter is not None:
        counter = Sides(base_counter, patched_counter)
    return Bench(
        instructions=Sides(
            round(samples.base.instructions, 2), round(samples.patched.instructions, 2)
        ),
        unit=traces.base.facts.get(f"bench.{name}.unit", "operation"),
        counter=counter,
        profile=Sides(
            _compute_profile(traces.base, samples.base),
            _compute_profile(traces.patched, samples.patched),
        ),
    )


def explain_missing_count(traces: Sides[ExecutionTrace], name: str) -> str:
    """Why `compute_counts` returns None for benchmark `name`, or "" if it returns a result."""
    for side, trace in traces.items():
        batches = read_batches(trace, name)
        if not batches:
            return f"{name} was not counted on {side}"
        counter = _read_number(trace, f"bench.{name}.counter")
        if counter is None:
            continue
        sample = batches.short_sample
        tolerance = _COUNTER_TOLERANCE + (_read_number(trace, f"bench.{name}.resolution") or 0)
        if name not in SWITCH_BENCHMARKS:
            tolerance += _FAULT_TOLERANCE * sample.instructions
        if abs(sample.instructions - counter) <= tolerance:
            continue
        # The counter also advances while the CPU is halted.
        if _IDLE_FUNCTION not in _compute_profile(trace, sample).functions:
            return (
                f"{name} has no count: on {side}, the QEMU plugin counted "
                f"{sample.instructions:,.2f} instructions per operation and the guest's counter "
                f"{counter:,.2f}, which differ by more than {tolerance:,.2f}"
            )
    return ""


def _read_number(trace: ExecutionTrace, key: str) -> float | None:
    text = trace.facts.get(key, "")
    return float(text) if re.fullmatch(r"-?\d+\.\d+", text) else None


def _compute_counter_figure(trace: ExecutionTrace, name: str, sample: Sample) -> float | None:
    """The counter's figure for the short batch, less the work that `sample` omits from it."""
    counter = _read_number(trace, f"bench.{name}.counter")
    batches = read_batches(trace, name)
    if counter is None or not batches:
        return None
    return round(counter - (batches.short_sample.instructions - sample.instructions), 3)


def _compute_profile(trace: ExecutionTrace, sample: Sample) -> Profile:
    symbols, slide = trace.symbols, trace.slide
    functions = defaultdict[str, float](float)
    call_count, executed_addresses = 0.0, set()
    for instruction, execution_count in sample.executions.items():
        address = instruction.address - slide
        if not symbols.is_code(address):
            continue
        function = symbols.find_function(address)
        functions[strip_clone_suffix(function.name) if function else UNNAMED_FUNCTION] += (
            execution_count
        )
        call_count += execution_count if function and function.value == address else 0
        executed_addresses |= {address, address + instruction.size - 1}
    taken_count = sum(n for i, n in sample.transfers.items() if symbols.is_code(i.address - slide))

    def divide_by_operations(count: float) -> float:
        return round(count / sample.operations, 2)

    page_size = trace.kernel.configuration.arch.code.page_size
    sorted_functions = sorted(functions.items(), key=lambda item: -item[1])
    return Profile(
        functions={
            name: divide_by_operations(count)
            for name, count in sorted_functions
            if divide_by_operations(count)
        },
        calls=divide_by_operations(call_count),
        taken_branches=divide_by_operations(taken_count),
        icache_lines=len({address // _CACHE_LINE_SIZE for address in executed_addresses}),
        pages=len({address // page_size for address in executed_addresses}),
    )
