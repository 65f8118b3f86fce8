"""Compares the sizes of two builds: vmlinux, and the objects and modules in their directories."""

import msgspec

from kxlab.analysis import size
from kxlab.analysis.symbols import KernelSymbols
from kxlab.build.elf_comparison import objects_differ
from kxlab.build.kernel_build import KernelBuild
from kxlab.build.workspace import list_linked_objects, list_modules
from kxlab.model.base import Sides
from kxlab.model.measures import Size

MAX_LISTED_OBJECTS = 5000


def find_changed_objects(kernels: Sides[KernelBuild]) -> list[str]:
    """Linked objects whose code, data or symbols differ, or that only one side has."""
    base_objects, patched_objects = (
        list_linked_objects(kernels.base.output_directory),
        list_linked_objects(kernels.patched.output_directory),
    )
    base_directory, patched_directory = (
        kernels.base.output_directory,
        kernels.patched.output_directory,
    )
    return sorted(
        base_objects ^ patched_objects
        | {
            x
            for x in base_objects & patched_objects
            if objects_differ(base_directory / x, patched_directory / x)
        }
    )


def measure_size(symbols: Sides[KernelSymbols], changed_objects: list[str]) -> Size:
    base, patched = symbols.base.kernel, symbols.patched.kernel
    function_deltas = size.compute_deltas(
        symbols.base.function_sizes, symbols.patched.function_sizes
    )
    elf_files = Sides(symbols.base.elf, symbols.patched.elf)
    vmlinux_size = size.compare_sizes(elf_files, Sides(base.image, patched.image))
    object_sizes = (
        size.measure_objects((k.output_directory / n for n in changed_objects), k.output_directory)
        for k in (base, patched)
    )
    base_modules, patched_modules = (
        size.measure_objects(list_modules(k.output_directory), k.output_directory.resolve())
        for k in (base, patched)
    )
    return msgspec.structs.replace(
        vmlinux_size,
        objects=size.compute_deltas(*object_sizes)[:MAX_LISTED_OBJECTS],
        functions={delta.name: Sides(delta.base, delta.patched) for delta in function_deltas},
        module_bytes=Sides(sum(base_modules.values()), sum(patched_modules.values()))
        if base_modules or patched_modules
        else None,
        modules=size.compute_deltas(base_modules, patched_modules),
    )
