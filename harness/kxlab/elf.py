"""The sections and symbols of an ELF file, as arrays.

A defconfig kernel has some 200,000 symbols, which pyelftools takes ten seconds to read.
"""

import mmap
import struct
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import numpy.typing as npt

from kxlab.errors import InputError, create_read_error

Array = npt.NDArray[Any]

OBJECT, FUNCTION, SECTION, FILE = 1, 2, 3, 4
_SYMTAB, _NOTE, _NOBITS = 2, 7, 8
_ALLOC, _EXECUTABLE = 2, 4

# By ELF class: the layouts of the file header, a section header and a symbol.
_LAYOUTS = {
    1: ("18xH12xI12xHH", "6I16x", "name:u4 value:u4 size:u4 info:u1 other:u1 section:u2"),
    2: ("18xH20xQ12xHH", "2I4Q24x", "name:u4 info:u1 other:u1 section:u2 value:u8 size:u8"),
}


_LOW_BYTE_MASKS = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)


def mix_bits(values: Array) -> Array:
    """A bijective hash of 64-bit `values`."""
    for _ in range(2):
        values = (values ^ values >> np.uint64(32)) * np.uint64(0x9E3779B97F4A7C15)
    return values


@dataclass(frozen=True)
class Section:
    index: int
    name: str
    kind: int
    flags: int
    address: int
    offset: int
    size: int

    @property
    def loaded(self) -> bool:
        return bool(self.flags & _ALLOC)

    @property
    def is_code(self) -> bool:
        return bool(self.flags & _EXECUTABLE)

    @property
    def is_bss(self) -> bool:
        return self.kind == _NOBITS

    @property
    def is_note(self) -> bool:
        return self.kind == _NOTE


class Symbol(NamedTuple):
    name: str
    value: int
    size: int
    section: Section


class Elf:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with path.open("rb") as file:
                self._data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            self._read_headers()
        except OSError as error:
            raise create_read_error(path, error) from error
        except (ValueError, LookupError, struct.error) as error:
            raise InputError(
                f"{path} is not a complete ELF file", "Specify the vmlinux, not a boot image."
            ) from error

    def _read_headers(self) -> None:
        if self._data[:4] != b"\x7fELF":
            raise ValueError
        order = {1: "<", 2: ">"}[self._data[5]]
        self.byte_order: Literal["little", "big"] = "little" if order == "<" else "big"
        header, section, symbol = _LAYOUTS[self._data[4]]
        self.machine, table_offset, section_count, names_index = struct.unpack_from(
            order + header, self._data
        )
        table = self._data[
            table_offset : table_offset + section_count * struct.calcsize(order + section)
        ]
        rows = list(struct.iter_unpack(order + section, table))
        section_names = self._data[
            rows[names_index][4] : rows[names_index][4] + rows[names_index][5]
        ]
        self.sections = [
            Section(
                index,
                section_names[offset : section_names.index(0, offset)].decode(errors="replace"),
                *fields,
            )
            for index, (offset, *fields) in enumerate(rows)
        ]
        if any(s.offset + s.size > len(self._data) for s in self.sections if not s.is_bss):
            raise ValueError
        symtab = b"".join(self.read_section(s) for s in self.sections if s.kind == _SYMTAB)
        self._strings = b"".join(self.read_section(s) for s in self.sections if s.name == ".strtab")
        fields = [field.split(":") for field in symbol.split()]
        self.symbol_table: Array = np.frombuffer(
            symtab, [(name, order + kind) for name, kind in fields]
        )

    def read_section(self, section: Section) -> bytes:
        return b"" if section.is_bss else self._data[section.offset : section.offset + section.size]

    def read_ranges(self, section: Section, starts: Array, ends: Array) -> list[bytes]:
        """The byte ranges `starts` to `ends` of `section`, without copying the whole section."""
        data, offset = self._data, section.offset
        spans = zip((starts + offset).tolist(), (ends + offset).tolist(), strict=True)
        return [] if section.is_bss else [data[start:end] for start, end in spans]

    def get_symbol_names(self, rows: Array) -> list[bytes]:
        """The names of `rows` of `symbol_table`."""
        strings, find = self._strings, self._strings.find
        return [strings[offset : find(0, offset)] for offset in rows["name"].tolist()]

    def hash_symbol_names(self, rows: Array, terminator: bytes = b"\0") -> Array:
        """A 64-bit hash of each row's name, up to its end or to the first `terminator`."""
        padded = self._strings + bytes(8)
        strings = np.frombuffer(padded, np.uint8)
        words = np.ndarray((len(padded) - 7,), "<u8", padded, strides=(1,))
        terminator_offsets = np.flatnonzero((strings == 0) | (strings == terminator[0]))
        offset = rows["name"].astype(np.int64)
        remaining = terminator_offsets[np.searchsorted(terminator_offsets, offset)] - offset
        hashes, active = np.zeros(len(rows), np.uint64), np.arange(len(rows))
        while len(active):
            word = words[offset] & _LOW_BYTE_MASKS[np.minimum(remaining, 8)]
            hashes[active] = mix_bits(hashes[active] ^ word)
            is_unfinished = remaining > 8
            active, offset, remaining = (
                active[is_unfinished],
                offset[is_unfinished] + 8,
                remaining[is_unfinished] - 8,
            )
        return hashes

    def match_name_prefix(self, prefix: bytes, rows: Array) -> Array:
        """A mask of the `rows` whose name starts with `prefix`."""
        strings = np.frombuffer(self._strings + bytes(len(prefix)), np.uint8)
        indices = np.arange(len(rows))
        for index, byte in enumerate(prefix):
            indices = indices[strings[rows["name"][indices] + index] == byte]
        mask = np.zeros(len(rows), bool)
        mask[indices] = True
        return mask

    @cached_property
    def loaded_symbol_rows(self) -> Array:
        """The rows of `symbol_table` that are defined in a loaded section."""
        loaded = np.zeros(1 << 16, bool)
        loaded[[section.index for section in self.sections if section.loaded]] = True
        kinds = self.symbol_table["info"] & 15
        mask = loaded[self.symbol_table["section"]] & (kinds != SECTION) & (kinds != FILE)
        return self.symbol_table.compress(mask)

    def decode_symbols(self, rows: Array) -> list[Symbol]:
        columns = (rows[field].tolist() for field in ("value", "size", "section"))
        return [
            Symbol(name.decode(errors="replace"), value, size, self.sections[section])
            for name, value, size, section in zip(
                self.get_symbol_names(rows), *columns, strict=True
            )
        ]

    @cached_property
    def functions(self) -> list[Symbol]:
        """Sorted by address, without x86's __pfx_ and __cfi_ padding symbols."""
        rows = self.loaded_symbol_rows[
            (self.loaded_symbol_rows["info"] & 15 == FUNCTION)
            & (self.loaded_symbol_rows["size"] > 0)
        ]
        rows = rows[
            ~(self.match_name_prefix(b"__pfx_", rows) | self.match_name_prefix(b"__cfi_", rows))
        ]
        return self.decode_symbols(rows[np.argsort(rows["value"], kind="stable")])

    def find_symbol_address(self, name: str) -> int | None:
        rows = self.loaded_symbol_rows[
            self.match_name_prefix(name.encode() + b"\0", self.loaded_symbol_rows)
        ]
        return int(rows["value"][0]) if len(rows) else None
