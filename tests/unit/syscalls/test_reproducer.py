"""The C files of findings. They are compiled here, and never run."""

import subprocess
from random import Random

import pytest
from msgspec.structs import replace

from kxlab.config.architecture import get_arch
from kxlab.workloads.syscall_programs.mutation import mutate_program
from kxlab.workloads.syscall_programs.program import Aggregate, Member, Number, Output, Pointer
from kxlab.workloads.syscall_programs.reproducer import render_reproducer
from support.syscall_calls import create_call, create_program, create_string

GUEST_TEXT = 'a */ int b; /*/ **// \n#error c\r\0\x1b\u202e " %n ??/\\'


@pytest.fixture
def render_calls(get_generator):
    def render_source(calls, arch_name="x86_64", comment_lines=()):
        abis = get_generator(arch_name).abis
        return render_reproducer(create_program(*calls), get_arch(arch_name), abis, comment_lines)

    return render_source


@pytest.mark.parametrize(("arch_name", "offset"), [("x86_64", 0), ("s390x", 4), ("arm", 8)])
def test_reproducer_compiles_without_warnings(get_generator, render_calls, arch_name, offset):
    generator, random = get_generator(arch_name), Random(0)
    calls = [
        create_call("chdir", create_string(GUEST_TEXT)),
        create_call("mmap", *[2**63 + 1] * 6),
        create_call("read_text", create_string("/proc/self/status"), 0, create_string("V")),
        *(create_call(name, -(2**63), 2**40, 2**32) for name in ("store", "install_handler")),
    ]
    if len(generator.abis) > 1:
        calls.append(replace(create_call("close", 2**64 - 1), is_compat=True))
    for program_id in range(offset, generator.total_weight, 12):
        program = generator.generate_program(0, program_id)
        calls += mutate_program(generator, program, 9, random, [2**40, 2**64 - 1])
    source = render_calls(calls, arch_name, [GUEST_TEXT])
    command = [get_arch(arch_name).userland.cc, "-Wall", "-Werror", "-fsyntax-only", "-xc", "-"]
    completed = subprocess.run(command, input=source, capture_output=True, text=True, check=False)
    assert (completed.returncode, completed.stderr) == (0, "")


def test_guest_text_stays_on_one_line_of_the_comment(render_calls):
    source = render_calls([], comment_lines=[GUEST_TEXT])
    header = source[: source.index("*/")]
    assert "THIS_FILE" in header
    assert "#error c" in header.splitlines()[1]
    assert header.isascii()
    assert "\x1b" not in header


def test_read_text_passes_its_initials(render_calls):
    call = create_call("read_text", create_string("/proc/self/status"), 0, create_string("V"))
    source = render_calls([call])
    assert 'memcpy((void *)0x20000040, "V\\000", 2);' in source
    assert ", 0L, (char *)(long)0x20000040)" in source


def test_wide_argument_is_one_long(render_calls):
    assert "(long)0x100000000, 7L," in render_calls([create_call("dup3", 2**32, 7)], "arm")


def test_returned_resource_is_loaded_with_its_size(render_calls):
    target = Aggregate(8, (Member("", 0, 8, Output(Number(0), variable=3)),))
    source = render_calls([create_call("io_setup", 1, Pointer(target, is_output=True))])
    assert "load_resource(*(int64_t *)0x20000000, &v[3]);" in source


def test_field_of_an_unusual_size_is_written(render_calls):
    target = Aggregate(3, (Member("", 0, 3, Number(0x414243)),))
    assert '"ABC", 3);' in render_calls([create_call("chdir", Pointer(target))], "s390x")
