"""Patches that only pad or reorder system call code give no finding."""

from random import Random

import pytest

from faults import catalogue
from kxlab.source.outline import Outline
from support import kernels, programs

PATHS = (
    *(f"fs/{name}.c" for name in ("open", "read_write", "fcntl", "file", "namei", "pipe")),
    *(f"fs/{name}.c" for name in ("eventfd", "timerfd", "select", "locks")),
    *(f"kernel/{name}.c" for name in ("sys", "signal", "groups")),
    *(f"mm/{name}.c" for name in ("mmap", "mprotect", "mremap", "madvise")),
    *(f"ipc/{name}.c" for name in ("msg", "sem", "mqueue")),
)
MAX_NOP_COUNT = 2000


def list_system_calls(text, path):
    """The definitions of `path`'s system calls that no #if surrounds."""
    outline, lines = Outline(path, text), ["", *text.splitlines(keepends=True)]
    definitions = (
        "".join(lines[function.first_line : function.last_line + 1])
        for function in outline.functions
        if not outline.get_regions(function.first_line)
    )
    return [definition for definition in definitions if definition.startswith("SYSCALL_DEFINE")]


def create_edit(seed):
    """An even `seed` puts nops in each system call of a file. An odd one moves the calls."""
    path, generator = PATHS[seed], Random(seed)
    text = new_text = kernels.read_original_source(path)
    definitions = list_system_calls(text, path)
    generator.shuffle(definitions)
    for definition in definitions:
        if seed % 2:
            new_text = f"{new_text.replace(definition, '')}\n{definition}"
        else:
            nops = catalogue.emit_nops(generator.randrange(1, MAX_NOP_COUNT))
            new_text = new_text.replace(definition, definition.replace("\n{", f"\n{{\n{nops}", 1))
    assert new_text != text
    return path, text, new_text


@pytest.mark.parametrize("seed", range(len(PATHS)))
def test_padded_or_reordered_system_calls_pass(tmp_path, seed):
    run = programs.run_checks(tmp_path, create_edit(seed), checks="syscalls,sanitize")
    assert run.status == 0
    assert [target.known for target in run.result.targets] == [(), ()]
