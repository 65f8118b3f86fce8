"""Asks an architecture's compiler for the constants, layouts and call numbers of its ABIs."""

import ast
import errno
import signal
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from kxlab import process
from kxlab.build.toolchain import get_userland_compiler_identity
from kxlab.cache import Cache
from kxlab.config.architecture import Arch
from kxlab.elf import Elf
from kxlab.errors import HostError
from kxlab.model.base import Record
from kxlab.workloads.syscall_programs.descriptions import (
    Descriptions,
    load_descriptions,
    parse_statements,
)

WORD_SIZE = "sizeof(long)"
_SECTION = ".kxlab"


class Abi(Record, frozen=True):
    byte_order: Literal["little", "big"]
    values: dict[str, int]  # by C expression; a macro that this ABI lacks is absent

    def get_call_number(self, name: str) -> int | None:
        return self.values.get(f"__NR_{name}")

    def get_struct_size(self, name: str) -> int:
        return self.values[_format_struct_size(name)]

    def get_field_layout(self, name: str, field: str) -> tuple[int, int]:
        """The offset and the size of `field` in the struct `name`."""
        offset, size = _format_field_layout(name, field)
        return self.values[offset], self.values[size]


def load_abis(arch: Arch, cache: Cache, config: Mapping[str, str]) -> list[Abi]:
    """The native ABI, and the 32-bit one if a native process can use it under `config`."""
    descriptions = load_descriptions()

    def compile_tables() -> list[Abi]:
        flag_sets: list[tuple[str, ...]] = [()]
        if arch.userland.compat_flags:
            # The native headers serve both ABIs, but the flags drop them from the search path.
            triplet = process.run_command([arch.userland.cc, "-print-multiarch"]).text.strip()
            flag_sets.append((*arch.userland.compat_flags, f"-idirafter/usr/include/{triplet}"))
        with cache.create_scratch_directory() as directory:
            return [_compile_table(descriptions, arch, flags, directory) for flags in flag_sets]

    key = (
        descriptions.digest,
        arch,
        get_userland_compiler_identity(arch),
        Path(__file__).read_bytes(),
    )
    abis = cache.get_or_compute("programs", ("abis", key), list[Abi], compile_tables)
    return abis if config.get("COMPAT") == "y" else abis[:1]


def _format_struct_size(name: str) -> str:
    return f"sizeof(struct {name})"


def _format_field_layout(name: str, field: str) -> tuple[str, str]:
    return f"__builtin_offsetof(struct {name}, {field})", f"sizeof(((struct {name} *)0)->{field})"


def _list_macros(descriptions: Descriptions) -> list[str]:
    names = {"THREAD_FLAGS", *errno.errorcode.values()}
    names |= {each.name for each in signal.Signals if each < signal.SIGRTMIN}
    for text in descriptions.list_expressions():
        for node in (x for statement in parse_statements(text) for x in ast.walk(statement)):
            if isinstance(node, ast.Name) and node.id[0].isupper():
                names.add(node.id)
            elif isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
                names.add(f"__NR_{node.func.id}")
    return sorted(names)


def _compile_table(
    descriptions: Descriptions, arch: Arch, flags: tuple[str, ...], directory: Path
) -> Abi:
    macros, expressions = _list_macros(descriptions), [WORD_SIZE]
    for name, fields in descriptions.structs.items():
        expressions.append(_format_struct_size(name))
        expressions += (text for field in fields for text in _format_field_layout(name, field))
    # Each row says whether the value exists, and what it is.
    rows = [f"#ifdef {name}\n1, (long long)({name}),\n#else\n0, 0,\n#endif" for name in macros]
    rows += (f"1, {expression}," for expression in expressions)
    table = "\n".join(rows)
    source = (
        f"#define PAGE_SIZE {arch.code.page_size}\n{descriptions.declarations}\n"
        f'__attribute__((section("{_SECTION}"))) const long long table[] = {{\n{table}\n}};\n'
    )
    path = directory / "table.o"
    command = [arch.userland.cc, *flags, "-w", "-x", "c", "-c", "-", "-o", str(path)]
    completed = process.run_command(command, input_bytes=source.encode(), check=False)
    if completed.status:
        raise HostError(
            f"cannot compile the system call descriptions for {arch.name}: "
            f"{completed.stderr[:1500]}"
        )
    elf = Elf(path)
    [section] = (section for section in elf.sections if section.name == _SECTION)
    data = path.read_bytes()[section.offset : section.offset + section.size]
    pairs = struct.iter_unpack("<2q" if elf.byte_order == "little" else ">2q", data)
    named_pairs = zip([*macros, *expressions], pairs, strict=True)
    return Abi(elf.byte_order, {name: value for name, (exists, value) in named_pairs if exists})
