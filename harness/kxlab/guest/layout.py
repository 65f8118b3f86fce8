"""The address ranges of kernel code, and perturbed layouts for the plugin's cache model.

A perturbed layout models growth in unrelated code: functions keep their order and alignment, and
one function in eight is preceded by a gap. The gap is a hash of the function's name, so both sides
get the same gaps, and an added function changes no other gap.
"""

from dataclasses import dataclass
from hashlib import blake2b
from pathlib import Path

import numpy as np

from kxlab.build.kernel_build import KernelBuild
from kxlab.cache import Cache, compute_digest
from kxlab.elf import Array, Elf
from kxlab.errors import HostError
from kxlab.model.measures import CacheGeometry

PERTURBED_LAYOUT_COUNT = 8  # in addition to the linker's layout
_MEAN_GAP_INTERVAL = 8

# A kernel below this address has an address space of its own, which user programs also start in.
_LOW_ADDRESS_LIMIT = 2**30
_SPLIT_ALIGNMENT = 2**28  # of a 32-bit kernel's PAGE_OFFSET
_MODULE_AREA_SIZE = 2**24  # below PAGE_OFFSET on arm; elsewhere, the top of the user stack


@dataclass(frozen=True)
class KernelAddresses:
    """The virtual addresses of a running kernel's code, by which the plugin identifies it."""

    text: range  # from _stext to _etext
    upper_start: int  # every address from here up is the kernel's: modules, init code, JIT output

    def __contains__(self, address: int) -> bool:
        return address in self.text or address >= self.upper_start


def overlaps_user_programs(elf: Elf, slide: int = 0) -> bool:
    """Whether a program that kxlab did not link may have code at an address of vmlinux `elf`."""
    return (elf.find_symbol_address("_stext") or 0) + slide < _LOW_ADDRESS_LIMIT


def get_kernel_addresses(elf: Elf, slide: int = 0) -> KernelAddresses:
    """The addresses of vmlinux `elf` when it runs `slide` bytes above its link address."""
    start, end = elf.find_symbol_address("_stext"), elf.find_symbol_address("_etext")
    if start is None or end is None:
        raise HostError(f"{elf.path} has no _stext or no _etext")
    text = range(start + slide, end + slide)
    is_32_bit = elf.symbol_table["value"].itemsize == 4
    if is_32_bit and not overlaps_user_programs(elf, slide):
        page_offset = text.start - text.start % _SPLIT_ALIGNMENT
        return KernelAddresses(text, page_offset - _MODULE_AREA_SIZE)
    return KernelAddresses(text, 2**63)


def compute_shifts(names: list[str], alignment: int, geometry: CacheGeometry) -> Array:
    """Each function's displacement in bytes in each layout. Column 0 is the linker's layout."""
    hashes = b"".join(
        blake2b(name.encode(), digest_size=4 * PERTURBED_LAYOUT_COUNT).digest() for name in names
    )
    random_values = (
        np.frombuffer(hashes, "<u4").reshape(-1, PERTURBED_LAYOUT_COUNT).astype(np.uint64)
    )
    gap_size_count = max(geometry.size // geometry.ways // alignment, 2)
    gaps = (
        (random_values % _MEAN_GAP_INTERVAL == 0)
        * (random_values // _MEAN_GAP_INTERVAL % gap_size_count)
        * alignment
    )
    shifts: Array = np.insert(gaps.cumsum(axis=0, dtype=np.uint64), 0, 0, axis=1)
    return shifts


def get_plugin_options(
    kernel: KernelBuild, geometry: CacheGeometry, cache: Cache
) -> tuple[str, ...]:
    """The plugin options that enable the cache model for `kernel` with `geometry`."""

    def write_layout(entry_directory: Path) -> None:
        elf = Elf(kernel.vmlinux)
        addresses = get_kernel_addresses(elf)
        text = addresses.text
        functions = [function for function in elf.functions if function.value in text]
        alignment = max(int(kernel.config.get("FUNCTION_ALIGNMENT", "0")), 4)
        shifts = compute_shifts([function.name for function in functions], alignment, geometry)
        offsets = np.array([function.value - text.start for function in functions], np.uint64)
        # The format that harness/plugin/icache.c reads, in the host's byte order.
        header = np.array(
            [len(text), addresses.upper_start, PERTURBED_LAYOUT_COUNT + 1, len(functions)],
            np.uint64,
        )
        (entry_directory / "layout").write_bytes(
            header.tobytes() + np.column_stack([offsets, shifts]).tobytes()
        )

    key = compute_digest(kernel.key, geometry, Path(__file__).read_bytes())
    layout_path = cache.ensure_entry("layouts", key, write_layout) / "layout"
    return f"icache={geometry.size}:{geometry.ways}:{geometry.line}", f"layout={layout_path}"
