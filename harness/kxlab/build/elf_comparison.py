"""Compares the ELF files of two builds, ignoring debug information."""

import re
from collections.abc import Collection
from pathlib import Path

from kxlab.elf import Elf

# The note's header in either byte order, and its SHA-1. The vDSO has one of its own.
_BUILD_ID = re.compile(rb"\x14\0\0\0(?:\x03\0\0\0|\x03)GNU\0.{20}", re.DOTALL)


def objects_differ(first: Path, second: Path) -> bool:
    """Whether the objects differ in code, data or symbols, or only one of them exists."""
    if not (first.exists() and second.exists()):
        return first.exists() or second.exists()
    same_bytes = first.read_bytes() == second.read_bytes()
    return not same_bytes and _read_object_contents(Elf(first)) != _read_object_contents(
        Elf(second)
    )


def _read_object_contents(elf: Elf) -> list[object]:
    loaded_names = {section.name for section in elf.sections if section.loaded}
    sections = [
        s for s in elf.sections if s.loaded or re.sub(r"^\.rela?", "", s.name) in loaded_names
    ]
    return [(s.name, s.size, elf.read_section(s)) for s in sections] + [
        elf.get_symbol_names(elf.symbol_table)
    ]


def read_loaded_sections(vmlinux: Path) -> list[object]:
    """The sections that a boot loads, without build IDs."""
    elf = Elf(vmlinux)
    sections = (section for section in elf.sections if section.loaded)
    return [(s.name, s.address, s.size, _BUILD_ID.sub(b"", elf.read_section(s))) for s in sections]


def are_builds_equivalent(first: Path, second: Path, external_objects: Collection[str]) -> bool:
    """Whether two output directories have equivalent vmlinux files and `external_objects`."""
    if any(objects_differ(first / name, second / name) for name in external_objects):
        return False
    return read_loaded_sections(first / "vmlinux") == read_loaded_sections(second / "vmlinux")
