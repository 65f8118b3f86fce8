"""Finds the functions whose machine code differs between two kernels."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cached_property
from pathlib import Path

from kxlab.analysis import disassembly
from kxlab.analysis.disassembly import FunctionBody
from kxlab.analysis.symbols import strip_clone_suffix
from kxlab.build.elf_comparison import read_loaded_sections
from kxlab.build.kernel_build import KernelBuild
from kxlab.elf import Elf
from kxlab.model.base import Sides

_MAX_COMPARED_OBJECTS = 30  # disassembling more takes longer than running every path
_BOOT_SECTION = re.compile(r"\.(init|head)\b")


class ChangedCode:
    def __init__(
        self,
        kernels: Sides[KernelBuild],
        changed_objects: Collection[str],
        disassemble: Callable[[Path], Mapping[str, FunctionBody]],
    ) -> None:
        self._kernels, self._objects, self._disassemble = kernels, changed_objects, disassemble

    def is_changed(self, function: str) -> bool:
        """Whether `function` has other instructions, apart from the addresses in them."""
        objects = sorted(self._objects_by_function.get(function, ()))
        base, patched = self._read_bodies(objects)
        return base[function] != patched[function]

    def list_functions(self) -> set[str] | None:
        """The functions that differ. None if the change can act on code that does not call them.

        Options, initialised data, boot code and assembly can: they are state, or they set it up.
        """
        base, patched = self._kernels.base, self._kernels.patched
        if base.config != patched.config or len(self._objects) > _MAX_COMPARED_OBJECTS:
            return None
        if not self._objects:
            is_same = read_loaded_sections(base.vmlinux) == read_loaded_sections(patched.vmlinux)
            return set() if is_same else None
        functions = set()
        for name in self._objects:
            if not (object_functions := self._compare_object(name)):
                return None
            functions |= object_functions
        return functions

    def _compare_object(self, name: str) -> set[str] | None:
        """The functions of object `name` that differ, or None if anything else may."""
        paths = [kernel.output_directory / name for _, kernel in self._kernels.items()]
        if not all(path.exists() for path in paths):
            return None
        arch = self._kernels.base.configuration.arch
        if disassembly.read_data(arch, paths[0]) != disassembly.read_data(arch, paths[1]):
            return None
        base, patched = (self._disassemble(path) for path in paths)
        absent = FunctionBody()
        functions = set()
        for function in base.keys() | patched.keys():
            old, new = base.get(function, absent), patched.get(function, absent)
            if (old, old.targets) != (new, new.targets):
                if _BOOT_SECTION.match(old.section) or _BOOT_SECTION.match(new.section):
                    return None
                functions.add(function)
        return functions

    def _read_bodies(self, objects: Iterable[str]) -> list[defaultdict[str, FunctionBody]]:
        return [
            disassembly.disassemble_functions(self._disassemble, kernel.output_directory, objects)
            for _, kernel in self._kernels.items()
        ]

    @cached_property
    def _objects_by_function(self) -> dict[str, set[str]]:
        objects = defaultdict[str, set[str]](set)
        for _, kernel in self._kernels.items():
            for name in self._objects:
                if (path := kernel.output_directory / name).exists():
                    for function in Elf(path).functions:
                        objects[strip_clone_suffix(function.name)].add(name)
        return objects
