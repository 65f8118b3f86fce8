"""What an object defines, exports and references, as the linker and modpost see it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property, lru_cache
from pathlib import Path

import numpy as np

from kxlab.elf import FILE, SECTION, Array, Elf, Section

_LOCAL, _GLOBAL = 0, 1
_UNDEFINED_INDEX = 0
_REL, _RELA = 9, 4
_MIPS = 8
_ELF32_SYMBOL_SIZE = 16

_PADDING_PREFIXES = ("__pfx_", "__cfi_")  # of the symbols that precede each function on x86
_EXPORT_LABEL = "__export_symbol_"
_KSYMTAB_SECTION = re.compile(r"___ksymtab(_gpl)?\+(.+)")  # before Linux 6.5
_KSYMTAB_NAMESPACE_LABEL = "__kstrtabns_"

# These follow the `sectioncheck` table and `secref_whitelist` of scripts/mod/modpost.c.
_DATA_SECTIONS = (".data", ".data.rel")
_TEXT_SECTION = re.compile(r"\.l?text(\..*)?|\.(sched|kprobes|cpuidle|noinstr)\.text")
_EXEMPT_DATA_SYMBOL = re.compile(r"__param.*|.*_(ops|probe|console)")


class Lifetime(Enum):
    """How long a section stays in memory."""

    PERMANENT = auto()
    INIT = auto()
    EXIT = auto()


@dataclass(frozen=True)
class Definition:
    section: str  # empty for an absolute or a common symbol
    is_weak: bool

    @property
    def lifetime(self) -> Lifetime:
        return _get_lifetime(self.section)


@dataclass(frozen=True)
class Export:
    is_gpl_only: bool
    namespace: str


@dataclass(frozen=True)
class Reference:
    """A relocation against a symbol that the object does not define."""

    name: str
    lifetime: Lifetime | None  # of the referrer; None if modpost lets it refer to any section


class ObjectSymbols:
    def __init__(self, file: Path) -> None:
        self._file = file
        elf = Elf(file)
        table = elf.symbol_table
        self._names = [name.decode(errors="replace") for name in elf.get_symbol_names(table)]
        self.definitions: dict[str, Definition] = {}  # global and weak symbols
        self.local_names: set[str] = set()
        rows = zip(self._names, table["info"].tolist(), table["section"].tolist(), strict=True)
        for name, info, index in rows:
            if index == _UNDEFINED_INDEX or name.startswith(_PADDING_PREFIXES):
                continue
            if info >> 4 == _LOCAL:
                self.local_names.add(name)
            else:
                section = elf.sections[index].name if index < len(elf.sections) else ""
                self.definitions[name] = Definition(section, info >> 4 != _GLOBAL)
        self.exports = dict(self._read_exports(elf))
        modinfo = b"".join(elf.read_section(s) for s in elf.sections if s.name == ".modinfo")
        self.modinfo = frozenset(modinfo.decode(errors="replace").split("\0"))  # TAG=VALUE

    @cached_property
    def references(self) -> dict[Reference, str]:
        """Each reference that is not weak, and a description of its first referrer."""
        elf = Elf(self._file)
        table = elf.symbol_table
        is_required = (table["section"] == _UNDEFINED_INDEX) & (table["info"] >> 4 == _GLOBAL)
        references: dict[Reference, str] = {}
        for target, offsets, indices in _iterate_relocations(elf):
            mask = is_required[indices]
            referrers = self._find_enclosing_symbols(table, target, offsets[mask])
            for index, referrer in dict.fromkeys(
                zip(indices[mask].tolist(), referrers, strict=True)
            ):
                reference = Reference(self._names[index], _classify_referrer(referrer, target.name))
                references.setdefault(reference, f"{referrer} (section: {target.name})")
        return references

    def list_relocations(self, name: str) -> list[tuple[str, int]]:
        """The section name and the offset of each reference to the symbol `name`."""
        symbol_indices = [index for index, each in enumerate(self._names) if each == name]
        return [
            (target.name, offset)
            for target, offsets, indices in _iterate_relocations(Elf(self._file))
            for offset in offsets[np.isin(indices, symbol_indices)].tolist()
        ]

    def _find_enclosing_symbols(self, table: Array, section: Section, offsets: Array) -> list[str]:
        if not len(offsets):
            return []
        is_named = ~np.isin(table["info"] & 15, (SECTION, FILE)) & (table["size"] > 0)
        indices = np.flatnonzero((table["section"] == section.index) & is_named)
        indices = indices[np.argsort(table["value"][indices])]
        names = ["?", *(self._names[index] for index in indices.tolist())]
        positions = np.searchsorted(table["value"][indices], offsets, side="right")
        return [names[position] for position in positions.tolist()]

    def _read_exports(self, elf: Elf) -> Iterator[tuple[str, Export]]:
        def read_strings(label: str) -> list[str]:
            if label not in labels:
                return ["", ""]
            row = elf.symbol_table[labels[label]]
            start = row["value"].astype(np.int64).reshape(1)
            [data] = elf.read_ranges(elf.sections[row["section"]], start, start + 512)
            return data.decode(errors="replace").split("\0")

        labels = {
            name: index
            for index, name in enumerate(self._names)
            if name.startswith((_EXPORT_LABEL, _KSYMTAB_NAMESPACE_LABEL))
        }
        for label in labels:
            if label.startswith(_EXPORT_LABEL):
                license_name, namespace, *_ = *read_strings(label), ""
                yield label.removeprefix(_EXPORT_LABEL), Export(license_name == "GPL", namespace)
        for section in elf.sections:
            if match := _KSYMTAB_SECTION.fullmatch(section.name):
                namespace = read_strings(_KSYMTAB_NAMESPACE_LABEL + match[2])[0]
                yield match[2], Export(bool(match[1]), namespace)


# A file in the cache never changes.
read_object_symbols = lru_cache(1024)(ObjectSymbols)


def is_generated_for_module(name: str) -> bool:
    """Whether `name` comes from a macro such as module_init(), and is global only in a module."""
    return name in ("init_module", "cleanup_module") or name.startswith("__mod_")


def _get_lifetime(section: str) -> Lifetime:
    if section.startswith(".init."):
        return Lifetime.INIT
    return Lifetime.EXIT if section.startswith(".exit.") else Lifetime.PERMANENT


def _classify_referrer(symbol: str, section: str) -> Lifetime | None:
    lifetime = _get_lifetime(section)
    if section in _DATA_SECTIONS:
        return None if _EXEMPT_DATA_SYMBOL.fullmatch(symbol) else lifetime
    if lifetime is Lifetime.PERMANENT and not _TEXT_SECTION.fullmatch(section):
        return None
    return None if ".constprop." in symbol else lifetime


def _iterate_relocations(elf: Elf) -> Iterator[tuple[Section, Array, Array]]:
    """Each section that reaches the kernel image, with `_read_relocations` of its relocations."""
    sections = {section.name: section for section in elf.sections}
    for section in elf.sections:
        if section.kind not in (_REL, _RELA):
            continue
        target = sections.get(re.sub(r"^\.rela?", "", section.name))
        if target and target.loaded and not target.name.startswith(".discard"):
            yield target, *_read_relocations(elf, section)


def _read_relocations(elf: Elf, section: Section) -> tuple[Array, Array]:
    """The offset and the symbol index of each relocation in `section`."""
    is_32_bit = elf.symbol_table.itemsize == _ELF32_SYMBOL_SIZE
    word_type = ("<" if elf.byte_order == "little" else ">") + ("u4" if is_32_bit else "u8")
    words = np.frombuffer(elf.read_section(section), word_type)
    rows = words.reshape(-1, 3 if section.kind == _RELA else 2)
    if is_32_bit:
        return rows[:, 0], rows[:, 1] >> 8
    if elf.machine == _MIPS and elf.byte_order == "little":
        return rows[:, 0], rows[:, 1] & 0xFFFFFFFF
    return rows[:, 0], rows[:, 1] >> 32
