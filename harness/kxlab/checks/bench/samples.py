"""Reduces the samples of a path, each of which is one operation, to one kernel's count."""

import re
from collections import defaultdict
from collections.abc import Sequence
from functools import cache

import numpy as np

from kxlab.analysis.counts import UNNAMED_FUNCTION
from kxlab.analysis.execution_trace import ExecutionTrace
from kxlab.analysis.symbols import strip_clone_suffix
from kxlab.elf import Array
from kxlab.guest.trace import Window
from kxlab.model.base import Record
from kxlab.workloads.smoke import PATH_STEP_PREFIX

# The guest's program and its mark page, as in rootfs/guest/Makefile and mark.c.
_PROGRAM_ADDRESSES = range(0x6000_0000, 0x6C00_0000)
_OUTSIDE_VMLINUX = "(vDSO or firmware)"

_MIN_SAMPLE_COUNT = 8  # without a timer tick
# A function is steady if each instruction has its median count in this fraction of the samples.
_MIN_AGREEMENT = 0.6
_GROUP_COUNT = 3
# No timer tick takes this many instructions, with the deferred work that it starts.
_MAX_TICK_INSTRUCTIONS = 100_000


class PathCount(Record, frozen=True):
    """Instructions per operation, on one kernel."""

    has_clean_samples: bool  # enough operations fit between two timer ticks
    unsteady_functions: set[str]
    calls: dict[str, int | None]  # by function; None if the number varies
    medians: dict[str, int]  # by function: the sum of its instructions' median counts
    # The means by function of each third of the samples. Recurring work is in all three.
    groups: tuple[dict[str, float], ...]

    @property
    def instructions(self) -> int:
        return sum(self.medians.values())


class PathCounter:
    """Counts the paths of one boot. `trace` must hold a single trace file."""

    def __init__(self, trace: ExecutionTrace) -> None:
        self._trace, self._blocks = trace, trace.traces[0].blocks
        self._far_call = re.compile(trace.kernel.configuration.arch.code.far_call)
        self._function_addresses = {function.value for function in trace.symbols.elf.functions}
        self._get_addresses = cache(self._list_counted_addresses)
        self.get_function_name = cache(self._find_function_name)

    def count_path(self, name: str) -> PathCount | None:
        """None if the boot has no sample of path `name`."""
        clean = self._trace.get_windows(PATH_STEP_PREFIX + name)
        interrupted = self._trace.get_windows(f"{PATH_STEP_PREFIX}{name}.tick")
        if not clean and not interrupted:
            return None
        addresses, executions = self.tabulate_executions([*clean, *interrupted])
        has_clean_samples = len(clean) >= _MIN_SAMPLE_COUNT
        samples = executions[: len(clean)] if has_clean_samples else executions
        medians = np.sort(samples, axis=0)[(len(samples) - 1) // 2]
        agreement = (samples == medians).mean(axis=0)
        # An operation that is sometimes very slow always meets a tick then.
        remaining = executions[len(samples) :]
        slow = remaining[remaining.sum(axis=1) > medians.sum() + _MAX_TICK_INSTRUCTIONS]
        group_means = (
            np.concatenate([group, slow[index::_GROUP_COUNT]]).mean(axis=0)
            for index, group in enumerate(np.array_split(samples, _GROUP_COUNT))
        )
        is_steady = agreement >= _MIN_AGREEMENT
        calls = {
            self.get_function_name(address): int(medians[index]) if is_steady[index] else None
            for index, address in enumerate(addresses)
            if address in self._function_addresses
        }
        return PathCount(
            has_clean_samples,
            {self.get_function_name(addresses[i]) for i in np.flatnonzero(~is_steady)},
            calls,
            {k: round(v) for k, v in self._sum_by_function(addresses, medians).items()},
            tuple(self._sum_by_function(addresses, means) for means in group_means),
        )

    def tabulate_executions(self, windows: Sequence[Window]) -> tuple[list[int], Array]:
        """Link addresses, and their execution counts: a row per window, a column per address."""
        distinct_windows = {window.text: window for window in windows}
        block_counts = defaultdict[str, list[int]](lambda: [0] * len(distinct_windows))
        for row_index, window in enumerate(distinct_windows.values()):
            for block, execution_count, _ in window.rows:
                block_counts[block][row_index] = execution_count
        block_indices = [i for i, x in enumerate(block_counts) for _ in self._get_addresses(x)]
        all_addresses = [a for block in block_counts for a in self._get_addresses(block)]
        columns = {address: index for index, address in enumerate(dict.fromkeys(all_addresses))}
        # QEMU's blocks overlap, so several may hold one instruction.
        counts = np.zeros((len(columns), len(distinct_windows)), np.int64)
        if columns:
            by_block = np.array(list(block_counts.values()), np.int64)
            np.add.at(counts, [columns[a] for a in all_addresses], by_block[block_indices])
        row_indices = {text: index for index, text in enumerate(distinct_windows)}
        return list(columns), counts.T[[row_indices[window.text] for window in windows]]

    def list_executed_functions(self) -> dict[str, set[str]]:
        """The functions that each workload executed. A path's workload includes its set-up."""
        return {
            workload: {
                self.get_function_name(address)
                for block in blocks
                for address in (*self._get_addresses(block)[:1], *self._get_addresses(block)[-1:])
            }
            for workload, blocks in self._trace.traces[0].iterate_workloads()
        }

    def _list_counted_addresses(self, block: str) -> list[int]:
        addresses = self._blocks.get_addresses(block, -self._trace.slide)
        if addresses[0] + self._trace.slide in _PROGRAM_ADDRESSES:
            return []
        if not self._far_call.pattern:
            return addresses
        return [address for address in addresses if not self._starts_far_call(address)]

    def _starts_far_call(self, address: int) -> bool:
        """A call counts as one instruction, however far apart the linker put its two ends."""
        return bool(self._far_call.match(self._trace.symbols.read_code(address, 8).hex()))

    def _find_function_name(self, address: int) -> str:
        symbols = self._trace.symbols
        if function := symbols.find_function(address):
            return strip_clone_suffix(function.name)
        return UNNAMED_FUNCTION if symbols.is_code(address) else _OUTSIDE_VMLINUX

    def _sum_by_function(self, addresses: Sequence[int], counts: Array) -> dict[str, float]:
        sums = defaultdict[str, float](float)
        for address, count in zip(addresses, counts.tolist(), strict=True):
            if count:
                sums[self.get_function_name(address)] += count
        return dict(sums)
