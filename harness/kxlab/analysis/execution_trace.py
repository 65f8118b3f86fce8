"""A kernel's symbols, with the traces and facts from all of its boots."""

from bisect import bisect
from collections.abc import Sequence
from functools import cache

from kxlab.analysis.symbols import KernelSymbols
from kxlab.guest.session import BootArtifacts
from kxlab.guest.trace import Window

Workloads = frozenset[str]
NO_WORKLOADS = Workloads()


@cache
def merge_workloads(first: Workloads, second: Workloads) -> Workloads:
    """Memoised, so that half a million instructions share a few hundred sets."""
    return first | second


class ExecutionTrace:
    def __init__(self, symbols: KernelSymbols, boot_artifacts: Sequence[BootArtifacts]) -> None:
        self.kernel, self.symbols, self.boot_artifacts = symbols.kernel, symbols, boot_artifacts
        self.traces = [trace for artifacts in boot_artifacts for trace in artifacts.parsed_traces]
        self.facts = {
            key: value
            for artifacts in boot_artifacts
            for key, value in artifacts.boot.facts.items()
        }
        self.slide = symbols.compute_slide(self.facts)

    def get_windows(self, name: str) -> list[Window]:
        return next((trace.windows[name] for trace in self.traces if name in trace.windows), [])

    def find_executed_addresses(
        self, address_ranges: Sequence[tuple[int, int]]
    ) -> dict[int, Workloads]:
        """The workloads that executed each link address, in blocks starting in `address_ranges`."""
        boundaries = sorted(
            boundary + self.slide for address_range in address_ranges for boundary in address_range
        )
        by_address: dict[int, Workloads] = {}
        for trace in self.traces:
            by_block = {
                block: NO_WORKLOADS
                for block, start_address in trace.blocks.iterate_start_addresses()
                if bisect(boundaries, start_address) % 2
            }
            for workload, blocks in trace.iterate_workloads():
                singleton = frozenset([workload])
                for block in blocks & by_block.keys():
                    by_block[block] = merge_workloads(by_block[block], singleton)
            for block, workloads in by_block.items():
                for address in trace.blocks.get_addresses(block, -self.slide) if workloads else ():
                    by_address[address] = merge_workloads(
                        by_address.get(address, NO_WORKLOADS), workloads
                    )
        return by_address
