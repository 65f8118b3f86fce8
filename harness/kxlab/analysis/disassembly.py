"""Disassembles an object's functions into address-free text, so that builds can be compared.

Unlike vmlinux, an object has relocations, which name the symbol that each instruction references.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from kxlab import process
from kxlab.analysis.symbols import find_symbol, strip_clone_suffix
from kxlab.config.architecture import Arch
from kxlab.elf import OBJECT, Elf, Symbol

_OBJDUMP_LINE = re.compile(
    r"^(?:Disassembly of section (\S+):| *([0-9a-f]+):\t(.*)|\t+[0-9a-f]+: R_\w+\t(.*))$",
    re.MULTILINE,
)
_BRANCH_TARGET = re.compile(r"\b([0-9a-f]+) <[^>]*>")
_COMMENT = re.compile(r"\s+(# |// |! |@ |; ).*")
_REFERENCE = re.compile(r"(.*?)(?:([+-])0x([0-9a-f]+))?")
_UNNAMED_REFERENCE = re.compile(r"\*ABS\*|\.L(\d|tmp|BB|pcrel)")
_RELOCATION_LINE = re.compile(r"(?m)^([0-9a-f]+) +R_\w+ +(.*)$")
# An addend is biased by the relocation's offset in its instruction: 4 on x86, -2 on s390.
_ADDEND_SKEWS = (0, 4, -2)


@dataclass
class FunctionBody:
    section: str = ""
    lines: list[str] = field(default_factory=list)
    calls: set[str] = field(default_factory=set)
    # What `lines` omits: the symbol or section, and the offset, of each branch and data reference.
    targets: list[tuple[str, int]] = field(default_factory=list, compare=False)


class _FunctionIndex:
    def __init__(self, elf: Elf) -> None:
        self._by_section: dict[str, list[Symbol]] = defaultdict(list)
        for function in elf.functions:
            self._by_section[function.section.name].append(function)
        # The compiler's local symbols, whose names contain serial numbers.
        self._labels = {
            x.name: x for x in elf.decode_symbols(elf.loaded_symbol_rows) if "." in x.name
        }

    def find_function(self, section: str, offset: int) -> Symbol | None:
        return find_symbol(self._by_section.get(section, ()), offset)

    def resolve_name(self, reference: str) -> str:
        """The name of the symbol that `reference`, a relocation's `symbol+addend`, resolves to."""
        name, offset = _parse_reference(reference)
        if name not in self._by_section:
            return re.sub(r"\.\d+|(?<=^\.L[A-Z])\w*", "", strip_clone_suffix(name))
        candidates = [
            (self.find_function(name, offset + skew), offset + skew) for skew in _ADDEND_SKEWS
        ]
        exact_matches = (
            function for function, address in candidates if function and function.value == address
        )
        match = next(exact_matches, candidates[1][0])
        return strip_clone_suffix(match.name) if match else name

    def resolve_target(self, reference: str) -> tuple[str, int]:
        """A relocation's symbol or section, and the offset in it unless that is a code address."""
        name, offset = _parse_reference(reference)
        if label := self._labels.get(name):
            name, offset = label.section.name, label.value + offset
        return name, 0 if name in self._by_section else offset


def _parse_reference(reference: str) -> tuple[str, int]:
    match = _REFERENCE.fullmatch(reference.strip())
    assert match
    return match[1], int(f"{match[2]}{match[3]}", 16) if match[2] else 0


def read_data(arch: Arch, object_path: Path) -> list[object]:
    """The sections of an object that hold initialised variables or code outside any function.

    The result is equal for two objects if only their functions differ.
    """
    elf = Elf(object_path)
    rows = elf.loaded_symbol_rows
    variable_sections = set(rows["section"][rows["info"] & 15 == OBJECT].tolist())
    function_sections = {function.section.index for function in elf.functions}
    sections = [
        section
        for section in elf.sections
        if section.loaded and section.size and not section.is_bss
        if section.index not in function_sections
        if section.is_code or section.index in variable_sections
    ]
    if not sections:
        return []
    command = [f"{arch.kernel.cross_compile}objdump", "-r", str(object_path)]
    command += [f"--section={section.name}" for section in sections]
    function_index = _FunctionIndex(elf)
    relocations = [
        (offset, function_index.resolve_name(target), function_index.resolve_target(target))
        for offset, target in _RELOCATION_LINE.findall(process.run_command(command).text)
    ]
    return [*((section.name, elf.read_section(section)) for section in sections), *relocations]


def find_defining_objects(output_directory: Path, objects: Iterable[str], name: str) -> list[str]:
    return [
        x
        for x in objects
        if any(strip_clone_suffix(f.name) == name for f in Elf(output_directory / x).functions)
    ]


def disassemble_functions(
    disassemble: Callable[[Path], Mapping[str, FunctionBody]],
    output_directory: Path,
    objects: Iterable[str],
) -> defaultdict[str, FunctionBody]:
    """Function bodies by name. Clones, and static functions of the same name, are merged."""
    bodies = defaultdict[str, FunctionBody](FunctionBody)
    for file in filter(Path.exists, (output_directory / name for name in objects)):
        for name, body in disassemble(file).items():
            bodies[name].section = body.section
            bodies[name].lines += body.lines
            bodies[name].calls |= body.calls
    return bodies


def disassemble_object(arch: Arch, object_path: Path) -> dict[str, FunctionBody]:
    bodies: dict[str, FunctionBody] = defaultdict(FunctionBody)
    call_pattern = re.compile(arch.code.call)
    function_index = _FunctionIndex(Elf(object_path))
    resolve_name, resolve_target = (
        cache(function_index.resolve_name),
        cache(function_index.resolve_target),
    )
    normalize_text = cache(lambda text: " ".join(_COMMENT.sub("", text).split()))
    command = [f"{arch.kernel.cross_compile}objdump", "-dr", "--no-show-raw-insn", str(object_path)]
    rows: list[tuple[str, int, str, list[str]]] = []
    section = ""
    for section_header, offset, text, reference in _OBJDUMP_LINE.findall(
        process.run_command(command).text
    ):
        section = section_header or section
        if offset:
            rows.append((section, int(offset, 16), text, []))
        elif reference and rows:
            rows[-1][3].append(reference)
    for section, address, text, relocations in rows:
        if not (function := function_index.find_function(section, address)):
            continue
        function_name = strip_clone_suffix(function.name)
        body = bodies[function_name]
        if address == function.value:
            body.lines.append(f"{re.sub(r'[.][0-9]+', '', function.name)}:")
            body.section = section if function.name == function_name else body.section or section
        text = normalize_text(text)
        body.targets += map(resolve_target, relocations)
        references = [resolve_name(x) for x in relocations if not _UNNAMED_REFERENCE.match(x)]
        target = references[0] if references else ""
        if (jump := "<" in text and _BRANCH_TARGET.search(text)) and not references:
            target_function = function_index.find_function(section, int(jump[1], 16))
            direction = "forward" if int(jump[1], 16) > address else "back"
            target = (
                strip_clone_suffix(target_function.name)
                if target_function and target_function is not function
                else f".{direction}"
            )
            body.targets.append((target, int(jump[1], 16) - (target_function or function).value))
        if (
            target
            and not target.startswith(".")
            and target != function_name
            and call_pattern.match(text + " ")
        ):
            body.calls.add(target)
        formatted_text = (
            _BRANCH_TARGET.sub(f"<{target}>", text)
            if jump
            else f"{text} <{target}>"
            if target
            else text
        )
        body.lines.append(f"    {formatted_text}")
    return dict(bodies)
