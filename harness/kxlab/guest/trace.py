"""Parses the QEMU plugin's trace file. harness/plugin/trace.c describes the format."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

BOOT_WORKLOAD = "boot"

_BLOCK_RECORD = re.compile(r"\nB (\d+) (.*)")
_COUNT_RECORD = re.compile(r"\nC (\d+) (\d+) (\d+)")
_EXECUTED_BLOCK = re.compile(r"\nC (\d+)")
_BOUNDARY_RECORD = re.compile(r"\n(S|M .*)(?=\n)")


class Instruction(NamedTuple):
    address: int
    code: str  # its bytes, in hex

    @property
    def size(self) -> int:
        return len(self.code) // 2


class BlockTable:
    """The blocks of one trace, decoded on demand."""

    def __init__(self, text: str) -> None:
        self._raw = raw = dict[str, str](_BLOCK_RECORD.findall(text))
        # Memoised, because every window of a benchmark has the same few hundred blocks.
        self.count_instructions = cache(lambda block: raw[block].count(" "))
        self.decode_instructions = cache(
            lambda block: list(map(Instruction, *_parse_block(raw[block]), strict=True))
        )
        self.find_opcode = cache(lambda block, opcodes: re.search(f" ({opcodes})( |$)", raw[block]))

    def iterate_start_addresses(self) -> Iterator[tuple[str, int]]:
        return ((block, int(raw[: raw.find(" ")], 16)) for block, raw in self._raw.items())

    def get_addresses(self, block: str, offset: int) -> list[int]:
        return _parse_block(self._raw[block], offset)[0]


def _parse_block(record: str, offset: int = 0) -> tuple[list[int], list[str]]:
    """The address plus `offset`, and the hex encoding, of each instruction in `record`."""
    start, *encodings = record.split(" ")
    sizes = [len(encoding) // 2 for encoding in encodings[:-1]]
    return list(accumulate(sizes, initial=int(start, 16) + offset)), encodings


@dataclass(frozen=True)
class Window:
    """The block execution counts between two marks."""

    operations: int
    text: str
    blocks: BlockTable

    @cached_property
    def rows(self) -> list[tuple[str, int, int]]:
        """Each block's ID, execution count, and count of exits to a non-sequential address."""
        return [
            (block, int(execution_count), int(taken_count))
            for block, execution_count, taken_count in _COUNT_RECORD.findall(self.text)
        ]

    def sum_weights(self, get_weight: Callable[[str], int]) -> int:
        """The sum over all blocks of `get_weight(block)` times the block's execution count."""
        return sum(get_weight(block) * execution_count for block, execution_count, _ in self.rows)

    @cached_property
    def instruction_count(self) -> int:
        return self.sum_weights(self.blocks.count_instructions)

    @cached_property
    def executions(self) -> Counter[Instruction]:
        counts: Counter[Instruction] = Counter()
        for block, execution_count, _ in self.rows:
            for instruction in self.blocks.decode_instructions(block):
                counts[instruction] = counts.get(instruction, 0) + execution_count
        return counts

    def filter_by_opcodes(self, opcodes: str) -> Window:
        """A window of the blocks with an instruction that matches the hex pattern `opcodes`."""
        rows = (
            row
            for row in _COUNT_RECORD.finditer(self.text)
            if self.blocks.find_opcode(row[1], opcodes)
        )
        return Window(self.operations, "".join(row[0] for row in rows), self.blocks)

    def count_transfers(self) -> Counter[Instruction]:
        """For each instruction, the number of control transfers to a non-sequential address."""
        counts: Counter[Instruction] = Counter()
        for block, _, taken_count in self.rows:
            if taken_count:
                counts[self.blocks.decode_instructions(block)[-1]] += taken_count
        return counts


class Trace:
    def __init__(self, trace_path: Path) -> None:
        # QEMU was killed, so the records after the last mark may be truncated.
        text = "\n" + trace_path.read_text(errors="replace")
        text = text[: text.find("\n", max(text.rfind("\nM "), 0) + 1) + 1]
        self.blocks = BlockTable(text)
        self.windows: dict[str, list[Window]] = defaultdict(list)
        self._segments: dict[str, list[str]] = defaultdict(list)
        workload, window_text, is_open = BOOT_WORKLOAD, "", False
        parts = _BOUNDARY_RECORD.split(_BLOCK_RECORD.sub("", text))
        for counts, boundary in zip(parts[::2], parts[1::2], strict=False):
            self._segments[workload].append(counts)
            match boundary.split(" "):
                case ["S"] if is_open:
                    window_text, is_open = counts, False
                case ["M", "open"]:
                    is_open = True
                case ["M", "run", name]:
                    workload = name
                case ["M", "keep", name, operations] if operations.isdecimal():
                    self.windows[name].append(Window(int(operations), window_text, self.blocks))

    def iterate_workloads(self) -> Iterator[tuple[str, set[str]]]:
        """Yield each workload's name (the boot or a step) and the IDs of its executed blocks."""
        for name, segments in self._segments.items():
            yield name, set(_EXECUTED_BLOCK.findall("".join(segments)))
