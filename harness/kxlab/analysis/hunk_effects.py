"""Finds the hunks that a target compiles and that change none of its code or data.

An object that differs from base's holds several hunks, and an added line changes every later
__LINE__, so the comparison is by function. An undecidable hunk is assumed to change code.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path

from kxlab.analysis.compiled_sources import CompiledSources
from kxlab.analysis.disassembly import FunctionBody
from kxlab.build.elf_comparison import objects_differ
from kxlab.elf import Elf
from kxlab.model.base import Sides
from kxlab.model.change import Hunk
from kxlab.source.outline import Outline

_MAX_OBJECTS_PER_HUNK, _MAX_NAMES_PER_HUNK = 32, 40
_NUMBER = re.compile(r"\b(0x[0-9a-f]+|[1-9]\d*)\b")
_EXPANDS_LINE = re.compile(r"__LINE__|WARN|BUG|ASSERT|assert|might_|cant_|cond_resched")
# Inline assembly can emit code and tables that the function's instructions do not refer to.
_ASSEMBLY = re.compile(r"\b_*asm|(?i:alternative)|\\n\\t")


class HunkEffectAnalyzer:
    def __init__(
        self,
        hunks: Sequence[Hunk],
        sources: Sides[CompiledSources],
        disassemble: Callable[[Path], Mapping[str, FunctionBody]],
        known_changes: Mapping[str, bool],
    ) -> None:
        """`known_changes` gives, for the objects compared so far, whether they differ."""
        self._hunks = [hunk for hunk in hunks if not hunk.exempt]
        self._sources, self._disassemble, self._known_changes = sources, disassemble, known_changes
        self._is_changed = cache(self._compare_output)
        self._get_differences = cache(self._compare_object)
        self._can_affect = cache(self._trace_hunk)

    def is_neutral(self, hunk: Hunk) -> bool:
        """Whether `hunk`, a compiled C hunk, changes no code or data."""
        objects = sorted(filter(self._is_changed, self._sources.patched.get_readers(hunk.path)))
        return len(objects) <= _MAX_OBJECTS_PER_HUNK and not any(
            self._can_affect(hunk, x) or self._has_unexplained_difference(x) for x in objects
        )

    def _has_unexplained_difference(self, object_path: str) -> bool:
        """Whether the object differs and no hunk accounts for it, as after token pasting."""
        return bool(self._get_differences(object_path)) and not any(
            self._can_affect(hunk, object_path)
            for hunk in self._hunks
            if object_path in self._sources.patched.get_readers(hunk.path)
        )

    def _get_files(self, output_path: str) -> list[Path]:
        return [side.kernel.output_directory / output_path for _, side in self._sources.items()]

    def _compare_output(self, output_path: str) -> bool:
        if output_path in self._known_changes:
            return self._known_changes[output_path]
        old, new = self._get_files(output_path)
        if output_path.endswith(".o"):
            return objects_differ(old, new)
        return not (old.is_file() and new.is_file() and old.read_bytes() == new.read_bytes())

    def _trace_hunk(self, hunk: Hunk, object_path: str) -> bool:
        """Whether a function that differs in `object_path` may contain code from `hunk`.

        This follows references in the source, because an inline function that is folded to a
        constant appears in no inline chain.
        """
        old_file, new_file = self._get_files(object_path)
        is_comparable = object_path.endswith(".o") and old_file.exists()
        if not is_comparable or _ASSEMBLY.search("\n".join(hunk.lines)):
            return True
        pending: list[tuple[Outline, int]] = []
        for sign, (_, side) in zip("-+", self._sources.items(), strict=True):
            outline = side.get_outline(hunk.path)
            pending += [
                (outline, n) for n, _ in hunk.get_changed_lines(sign) if outline.code[n].strip()
            ]
        visited: set[str] = set()
        while pending:
            outline, line_number = pending.pop(0)
            function, macro = outline.find_function(line_number), outline.macros.get(line_number)
            # Data, types and signatures can affect anything in the object.
            name = macro or (
                function.name if function and line_number >= function.body_line else ""
            )
            if not name or name in self._get_differences(object_path):
                return True
            body = self._disassemble(new_file).get(name)
            if name in visited or (not macro and body and f"{name}:" in body.lines):
                continue
            visited.add(name)
            if len(visited) > _MAX_NAMES_PER_HUNK:
                return True
            for path, n in self._sources.patched.find_references(name, object_path):
                outline = self._sources.patched.get_outline(path)
                # In the first column, a function's name is its declaration or definition.
                if macro or not re.match(rf"\w[^{{]*\b{name}\(|{name}\(", outline.code[n]):
                    pending.append((outline, n))
        return False

    def _compare_object(self, object_path: str) -> set[str]:
        """The names of the functions and data sections that differ, __LINE__ values apart."""
        files = self._get_files(object_path)
        old_data, new_data = (_read_data_sections(Elf(file)) for file in files)
        sections = {name for name, _ in old_data.items() ^ new_data.items()}
        old, new = map(self._disassemble, files)
        return sections.union(
            old.keys() ^ new.keys(),
            (x for x in old.keys() & new.keys() if self._bodies_differ(old[x], new[x], sections)),
        )

    def _bodies_differ(
        self, old: FunctionBody, new: FunctionBody, changed_sections: Collection[str]
    ) -> bool:
        return (
            (old.section, old.targets, len(old.lines)) != (new.section, new.targets, len(new.lines))
            or any(name in changed_sections for name, _ in new.targets)
            or any(map(self._instructions_differ, old.lines, new.lines, strict=True))
        )

    def _instructions_differ(self, old: str, new: str) -> bool:
        if old == new:
            return False
        old_parts, new_parts = _NUMBER.split(old), _NUMBER.split(new)
        # SPARC loads a constant above 4095 with sethi, and its low 10 bits with `or`.
        is_low_part = new.split()[0] == "or"
        return old_parts[::2] != new_parts[::2] or any(
            a != b and (int(a, 0), int(b, 0), is_low_part) not in self._shifted_lines
            for a, b in zip(old_parts[1::2], new_parts[1::2], strict=True)
        )

    @cached_property
    def _shifted_lines(self) -> set[tuple[int, int, bool]]:
        """Base's and patched's value of each __LINE__, and whether they are the low 10 bits."""
        pairs: list[tuple[int, int]] = []
        for path in {hunk.path for hunk in self._hunks}:
            old_lines, new_lines = (
                [
                    n
                    for n, line in enumerate(side.get_outline(path).code)
                    if _EXPANDS_LINE.search(line)
                    and not any(
                        x.path == path and n in dict(x.get_changed_lines(sign)) for x in self._hunks
                    )
                ]
                for sign, (_, side) in zip("-+", self._sources.items(), strict=True)
            )
            pairs += zip(old_lines, new_lines, strict=False)
        low_parts = {(old % 1024, new % 1024, True) for old, new in pairs if new > 4095}
        return low_parts | {(old, new, False) for old, new in pairs}


def _read_data_sections(elf: Elf) -> dict[str, tuple[int, bytes]]:
    """The size, and the contents with relocations, of each loaded section that is not code."""
    contents = {section.name: elf.read_section(section) for section in elf.sections}
    return {
        x.name: (x.size, b"".join(contents.get(p + x.name, b"") for p in ("", ".rel", ".rela")))
        for x in elf.sections
        # The entries of __bug_table contain line numbers.
        if x.loaded and not x.is_code and x.name != "__bug_table"
    }
