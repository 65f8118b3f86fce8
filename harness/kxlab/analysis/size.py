"""Measures a kernel without its padding, which masks growth in `size` and in the image.

Every byte within a symbol counts. So do the bytes between symbols (strings, tables, code without a
size), except for alignment padding.
"""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from kxlab.config.architecture import load_arches
from kxlab.elf import Array, Elf, Section, mix_bits
from kxlab.errors import InputError
from kxlab.model.base import Sides
from kxlab.model.measures import Delta, Size

# The symbols that scripts/bloat-o-meter excludes, and the suffixes that it strips from names.
_GENERATED_PREFIXES = (b"__mod_", b"__se_sys", b"__se_compat_sys", b"__addressable_")
_VERSION_SYMBOLS = (b"linux_banner", b"vermagic")
_NUMERIC_SUFFIX = re.compile(rb"\.[0-9]+")

# More than 64 consecutive zeros or x86 int3 bytes are padding at any position. The pattern starts
# with a literal, so that the regex engine uses its fast prefix search.
_PADDING_RUNS = [re.compile(byte * 64 + byte + b"*") for byte in (b"\x00", b"\xcc")]
_DISCARDED_SECTION = re.compile(r"\.discard|\.export_symbol|\.modinfo|\.note|\.exitcall|\.eh_frame")


@dataclass
class SizeBreakdown:
    sections: Counter[str] = field(default_factory=Counter)
    bss: int = 0
    kallsyms: int = 0
    padding: int = 0

    @property
    def total(self) -> int:
        return self.sections.total()

    @property
    def percpu(self) -> int:
        return sum(size for name, size in self.sections.items() if "percpu" in name)


def compare_sizes(vmlinux: Sides[Elf], images: Sides[Path] | None = None) -> Size:
    old, new = vmlinux.base, vmlinux.patched
    if old.machine != new.machine:
        raise InputError(f"{old.path} and {new.path} are for different architectures")
    # numpy releases the GIL, so the two computations run in parallel.
    with ThreadPoolExecutor() as pool:
        symbols = pool.submit(_find_changed_symbols, old, new)
        base_size, patched_size = compute_size_breakdown(old), compute_size_breakdown(new)
    return Size(
        bytes=Sides(base_size.total, patched_size.total),
        image=Sides(images.base.stat().st_size, images.patched.stat().st_size)
        if images
        else Sides(0, 0),
        bss=Sides(base_size.bss, patched_size.bss),
        percpu=Sides(base_size.percpu, patched_size.percpu),
        kallsyms=Sides(base_size.kallsyms, patched_size.kallsyms),
        padding=Sides(base_size.padding, patched_size.padding),
        sections=compute_deltas(base_size.sections, patched_size.sections),
        symbols=compute_deltas(*symbols.result()),
    )


def compute_deltas(base: Mapping[str, int], patched: Mapping[str, int]) -> tuple[Delta, ...]:
    names = {name for name, _ in base.items() ^ patched.items()}
    deltas = (Delta(name, base.get(name, 0), patched.get(name, 0)) for name in names)
    return tuple(sorted((d for d in deltas if d.growth), key=lambda d: (-abs(d.growth), d.name)))


def measure_objects(files: Iterable[Path], root_directory: Path) -> dict[str, int]:
    """The code and data size of each relocatable file, by path below `root_directory`."""
    return {
        str(file.relative_to(root_directory)): sum(
            section.size
            for section in Elf(file).sections
            if section.loaded and not section.is_bss and not _DISCARDED_SECTION.match(section.name)
        )
        for file in files
        if file.exists()
    }


def compute_size_breakdown(elf: Elf) -> SizeBreakdown:
    if not len(elf.symbol_table):
        raise InputError(f"{elf.path} has no symbols", "Specify a vmlinux that is not stripped.")
    fill_patterns = [
        arch.code.fill for arch in load_arches().values() if arch.code.machine == elf.machine
    ]
    fill_pattern = re.compile(f"(?:{'|'.join([*filter(None, fill_patterns), '00'])})*+")
    breakdown, rows = SizeBreakdown(), elf.loaded_symbol_rows.copy()
    is_kallsyms = (rows["size"] == 0) & elf.match_name_prefix(b"kallsyms_", rows)
    rows["size"][is_kallsyms] = _compute_kallsyms_sizes(elf, rows[is_kallsyms])
    for section in elf.sections:
        if section.loaded and section.size:
            in_section = rows["section"] == section.index
            table_bytes = int(rows["size"][in_section & is_kallsyms].sum())
            used_bytes = _count_used_bytes(elf, section, rows[in_section], fill_pattern)
            if section.is_bss:
                breakdown.bss += used_bytes
            else:
                breakdown.sections[section.name] += used_bytes - table_bytes
                breakdown.kallsyms += table_bytes
                breakdown.padding += section.size - used_bytes
    return breakdown


def _compute_kallsyms_sizes(elf: Elf, table_rows: Array) -> list[int]:
    """The kallsyms tables have no sizes, and strings follow the last one with no symbol."""
    symbols = elf.decode_symbols(table_rows)
    symbol_count = 0
    for symbol in (symbol for symbol in symbols if symbol.name == "kallsyms_num_syms"):
        offset = symbol.value - symbol.section.address
        symbol_count = int.from_bytes(
            elf.read_section(symbol.section)[offset : offset + 4], elf.byte_order
        )
    # Each of these is the last table in some kernel version.
    known_sizes = {
        "seqs_of_names": 3 * symbol_count,
        "offsets": 4 * symbol_count,
        "token_index": 512,
    }
    return [
        known_sizes.get(symbol.name.removeprefix("kallsyms_"))
        or min((o.value - symbol.value for o in symbols if o.value > symbol.value), default=0)
        for symbol in symbols
    ]


def _count_used_bytes(
    elf: Elf, section: Section, rows: Array, fill_pattern: re.Pattern[str]
) -> int:
    """The size of `section` without its padding."""
    if section.name.startswith(("__ksymtab", "__kcrctab")):
        return section.size  # packed tables, whose zeros are parts of offsets
    starts = np.minimum(rows["value"] - section.address, section.size).astype(np.int64)
    ends = np.minimum(starts + rows["size"].astype(np.int64), section.size)
    order = np.argsort(starts, kind="stable")
    # A gap extends from the highest end address so far to the start of the next symbol.
    gap_starts = np.concatenate(([0], np.maximum.accumulate(ends[order])))
    gap_ends = np.concatenate((starts[order], [section.size]))
    is_nonempty = gap_ends > gap_starts
    gap_starts, gap_ends = gap_starts[is_nonempty], gap_ends[is_nonempty]
    symbol_bytes = section.size - int((gap_ends - gap_starts).sum())
    gaps = Counter(elf.read_ranges(section, gap_starts, gap_ends))
    return symbol_bytes + sum(
        _count_gap_bytes(gap, section, fill_pattern) * gap_count for gap, gap_count in gaps.items()
    )


def _count_gap_bytes(gap: bytes, section: Section, fill_pattern: re.Pattern[str]) -> int:
    if section.is_note:
        return len(gap)
    if (
        section.is_code
        and gap.count(gap[-1:]) == len(gap)
        and fill_pattern.fullmatch(gap[-1:].hex())
    ):
        return 0
    if section.is_code and fill_pattern.fullmatch(gap.hex()):
        return 0
    if section.is_code and len(gap) % 4 == 0 and fill_pattern.fullmatch(gap[-4:].hex()):
        while gap.endswith(gap[-4:] * 2):
            gap = gap[:-4]
    for padding_pattern in _PADDING_RUNS if len(gap) >= 64 else ():
        gap = padding_pattern.sub(b"", gap)
    return len(gap.strip(b"\0").rstrip(b"\xcc" if section.is_code else b""))


def _find_candidate_rows(old: Elf, new: Elf) -> list[Array]:
    """Each side's rows whose name stem (up to any dot) has a symbol that the other side lacks.

    Only these rows' names are decoded, which keeps the comparison of large kernels fast.
    """

    def hash_symbols(elf: Elf) -> tuple[Array, Array, Array]:
        rows = elf.loaded_symbol_rows.compress(elf.loaded_symbol_rows["size"] > 0)
        return (
            rows,
            elf.hash_symbol_names(rows, b"."),
            mix_bits(elf.hash_symbol_names(rows) + rows["size"].astype(np.uint64)),
        )

    with ThreadPoolExecutor() as pool:
        sides = list(pool.map(hash_symbols, (old, new)))
    stems = np.concatenate([stem for _, stem, _ in sides])
    order = np.argsort(stems)
    starts = np.flatnonzero(np.concatenate(([True], np.diff(stems[order]) != 0)))[: len(stems)]
    hash_difference = np.add.reduceat(np.concatenate((sides[0][2], -sides[1][2]))[order], starts)
    differs = np.empty(len(stems), bool)
    differs[order] = np.repeat(hash_difference != 0, np.diff(starts, append=len(stems)))
    masks = np.split(differs, [len(sides[0][0])])
    return [rows.compress(mask) for (rows, _, _), mask in zip(sides, masks, strict=True)]


def _find_changed_symbols(old: Elf, new: Elf) -> tuple[Counter[str], Counter[str]]:
    """Each side's size for the symbol names whose sizes differ, summed as in bloat-o-meter."""

    def sum_sizes(elf: Elf, rows: Array) -> dict[bytes, int]:
        totals: dict[bytes, int] = {}
        names = _NUMERIC_SUFFIX.sub(b"", b"\0".join(elf.get_symbol_names(rows))).split(b"\0")
        for name, size in zip(names, rows["size"].tolist(), strict=False):
            totals[name] = totals.get(name, 0) + size
        return totals

    base, patched = map(sum_sizes, (old, new), _find_candidate_rows(old, new), strict=True)
    changed = [name for name, size in base.items() if patched.get(name) != size]
    changed += patched.keys() - base.keys()
    reported_names = [
        name
        for name in changed
        if not name.startswith(_GENERATED_PREFIXES) and name not in _VERSION_SYMBOLS
    ]
    base_sizes, patched_sizes = (
        Counter({name.decode(errors="replace"): side.get(name, 0) for name in reported_names})
        for side in (base, patched)
    )
    return base_sizes, patched_sizes
