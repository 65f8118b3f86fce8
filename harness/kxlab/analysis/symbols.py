"""Maps a running kernel's addresses to its functions and source lines."""

import re
import tempfile
from bisect import bisect_right
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import groupby, pairwise
from operator import attrgetter, methodcaller
from posixpath import normpath
from sys import intern
from typing import NamedTuple

from kxlab import process
from kxlab.build.kernel_build import KernelBuild
from kxlab.elf import Elf, Symbol
from kxlab.errors import HostError

_CLONE_SUFFIX = re.compile(r"(\.(isra|constprop|part|cold|lto_priv|llvm|localalias|\d+))+$")
_SOURCE_LOCATION = re.compile(r"(?:/kxlab/src/)?(.*):(\d+|\?)")


class Frame(NamedTuple):
    function: str
    path: str  # relative to the source root
    line: int


InlineChain = tuple[Frame, ...]  # the innermost inlined function first


def strip_clone_suffix(symbol: str) -> str:
    """The function name in `symbol` without a compiler clone suffix, such as `.isra.0`."""
    return _CLONE_SUFFIX.sub("", symbol) if "." in symbol else symbol


def find_symbol(symbols: Sequence[Symbol], address: int) -> Symbol | None:
    """The one of `symbols`, which are sorted by address, that contains `address`."""
    index = bisect_right(symbols, address, key=attrgetter("value")) - 1
    return (
        symbols[index]
        if index >= 0 and address - symbols[index].value < symbols[index].size
        else None
    )


class KernelSymbols:
    def __init__(self, kernel: KernelBuild) -> None:
        self.kernel, self.elf = kernel, Elf(kernel.vmlinux)
        self._code_ranges = [
            (s.address, s.address + s.size) for s in self.elf.sections if s.is_code
        ]

    def compute_slide(self, facts: dict[str, str]) -> int:
        """The runtime address of _stext in `facts` minus its link address, or 0 if unknown."""
        link_address, runtime_address = (
            self.elf.find_symbol_address("_stext"),
            facts.get("stext", ""),
        )
        return (
            int(runtime_address, 16) - link_address
            if link_address and re.fullmatch("[0-9a-f]+", runtime_address)
            else 0
        )

    def is_code(self, address: int) -> bool:
        return any(start <= address < end for start, end in self._code_ranges)

    def read_code(self, address: int, size: int) -> bytes:
        """Up to `size` bytes of vmlinux's code at `address`."""
        for start, code in self._code:
            if start <= address < start + len(code):
                return code[address - start : address - start + size]
        return b""

    @cached_property
    def _code(self) -> list[tuple[int, bytes]]:
        return [(s.address, self.elf.read_section(s)) for s in self.elf.sections if s.is_code]

    def get_code_ranges(self, names: Collection[str] | None) -> list[tuple[int, int]]:
        """Disjoint address ranges of code. If `names` is given, other functions are excluded."""
        if names is None:
            return self._code_ranges
        functions = self.elf.functions
        selected_addresses = {function.value for function in functions if function.name in names}
        # In assembly, one function can start inside another.
        next_addresses = dict(pairwise([*(function.value for function in functions), 2**64]))
        excluded_ranges = {
            function.value: min(function.value + function.size, next_addresses[function.value])
            for function in functions
            if function.value not in selected_addresses and self.is_code(function.value)
        }
        boundaries = sorted(
            boundary
            for address_range in (*self._code_ranges, *excluded_ranges.items())
            for boundary in address_range
        )
        return list(zip(boundaries[::2], boundaries[1::2], strict=True))

    @cached_property
    def function_sizes(self) -> Counter[str]:
        """The size in bytes of each function, including its clones."""
        sizes: Counter[str] = Counter()
        for function in self.elf.functions:
            sizes[strip_clone_suffix(function.name)] += function.size
        return sizes

    @cached_property
    def functions_by_name(self) -> dict[str, list[Symbol]]:
        functions: dict[str, list[Symbol]] = {}
        for function in self.elf.functions:
            functions.setdefault(function.name, []).append(function)
        return functions

    def find_function(self, address: int) -> Symbol | None:
        return find_symbol(self.elf.functions, address)

    def resolve_inline_chains(
        self, addresses: Collection[int]
    ) -> Iterator[tuple[int, InlineChain]]:
        """Yield each address and its inline chain. A large kernel's chains exceed memory."""
        if not addresses:
            return
        sorted_addresses, parse_frame, resolved_count = (
            sorted(addresses),
            lru_cache(4096)(_parse_frame),
            0,
        )
        program = self.kernel.configuration.toolchain.addr2line
        with tempfile.TemporaryFile() as input_file:
            input_file.writelines(b"%x\n" % address for address in sorted_addresses)
            input_file.seek(0)
            command = (program, "-afi", "-e", self.kernel.vmlinux)
            with process.spawn_process(command, stdin=input_file, stderr=process.DEVNULL) as child:
                assert child.stdout
                for is_address, group in groupby(child.stdout, methodcaller("startswith", b"0x")):
                    if not is_address:
                        lines = list(group)
                        yield (
                            sorted_addresses[resolved_count],
                            tuple(map(parse_frame, lines[::2], lines[1::2], strict=True)),
                        )
                        resolved_count += 1
                if child.wait() or resolved_count != len(sorted_addresses):
                    raise HostError(f"{program.name} failed on {self.kernel.vmlinux}")


def _parse_frame(*lines: bytes) -> Frame:
    function, location = (line.decode(errors="replace").strip() for line in lines)
    match = _SOURCE_LOCATION.match(location)
    path, line = (normpath(match[1]), match[2]) if match else ("", "?")
    return Frame(
        intern(strip_clone_suffix(function)), intern(path), int(line) if line != "?" else 0
    )
