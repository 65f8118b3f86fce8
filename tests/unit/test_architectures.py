"""Compile-only architectures, and the compilers that the compile check selects."""

import os
import shutil
import subprocess
import sys
import time

import pytest

from kxlab.build import compiler_identity
from kxlab.build.toolchain import find_toolchain
from kxlab.cache import compute_sha256
from kxlab.config.architecture import find_arches_for_path, get_arch, load_arches
from support import mini

PRINT_NEWEST_COMPILER = """
import sys
from kxlab.build.toolchain import find_newest_compiler
from kxlab.config.architecture import get_arch
print(find_newest_compiler(get_arch(sys.argv[1]), sys.argv[2]))
"""


def test_a_compile_only_architecture_is_resolved_and_not_listed():
    arch = get_arch("PPC64le")
    assert (arch.name, arch.kernel.arch, arch.is_bootable) == ("powerpc", "powerpc", False)
    assert "powerpc" not in load_arches()
    assert all(arch.is_bootable for arch in load_arches().values())


def test_an_architectures_make_variables_are_part_of_its_toolchain(tmp_path, monkeypatch):
    monkeypatch.setenv("KXLAB_CACHE", str(tmp_path))
    assert {"ARCH=um", "SUBARCH=x86_64"} <= set(find_toolchain("um", "gcc").make_variables)


def test_compile_with_names_known_architectures():
    added_names = {
        arch.name: [get_arch(name).name for name in arch.compile_with]
        for arch in load_arches().values()
        if arch.compile_with
    }
    assert added_names == {"x86_64": ["i386"], "arm64": ["arm"]}


@pytest.mark.parametrize(
    ("path", "expected_names"),
    [
        ("arch/x86/kernel/process_32.c", ["x86_64", "i386"]),
        ("arch/x86/um/ldt.c", ["um"]),
        ("arch/arm/mm/fault.c", ["arm"]),
        ("arch/arm64/Kconfig", ["arm64"]),
        ("arch/powerpc/kernel/irq.c", ["powerpc"]),
        ("arch/Kconfig", []),
        ("arch/vax/a.c", []),
        ("tools/arch/x86/lib/insn.c", []),
    ],
)
def test_a_path_belongs_to_the_architectures_of_its_directory(path, expected_names):
    assert [arch.name for arch in find_arches_for_path(path)] == expected_names


@pytest.mark.parametrize("command", [["exec", "true"], ["gdb"]], ids=lambda c: c[0])
def test_a_compile_only_architecture_cannot_be_booted(tmp_path, command):
    tree = mini.create_repository(tmp_path / "tree")
    completed = subprocess.run(
        mini.build_command(command[0], "--tree", tree, "--arch", "ppc", *command[1:]),
        env=mini.build_environment(tmp_path),
        capture_output=True,
        text=True,
    )
    assert completed.returncode == 2
    assert "powerpc is a compile-only architecture" in completed.stderr


@pytest.mark.parametrize(
    ("arch", "family", "expected_cc"),
    [
        ("i386", "gcc", "gcc-16"),
        ("arm64", "gcc", "gcc-14"),
        ("arm64", "clang", "clang-22"),
        ("s390x", "gcc", "gcc-11"),
        ("powerpc", "gcc", "gcc"),
    ],
)
def test_the_newest_compiler_for_the_architecture_is_selected(tmp_path, arch, family, expected_cc):
    compilers = {
        "bin/gcc": ("x86_64", 16),
        "bin/x86_64-linux-gnu-gcc": ("x86_64", 12),
        "bin/aarch64-linux-gnu-gcc": ("aarch64", 9),
        "bin/aarch64-linux-gnu-gcc-14": ("aarch64", 14),
        "bin/s390x-linux-gnu-gcc": ("s390x", 15),
        "own/s390x-linux-gcc": ("s390x", 11),
        "bin/clang": ("x86_64", 14),
        "bin/clang-9": ("x86_64", 9),
        "bin/clang-22": ("x86_64", 22),
        "bin/clang-tidy-23": ("x86_64", 23),
    }
    for name, (cpu, version) in compilers.items():
        script = f'#!/bin/sh\n[ "$1" = -dumpmachine ] && echo {cpu}-linux || echo {version}.1.0\n'
        mini.edit_files(tmp_path, {name: script})
        (tmp_path / name).chmod(0o755)
    (tmp_path / "bin/clang-30").symlink_to("uninstalled")
    (tmp_path / "bin/setpriv").symlink_to(shutil.which("setpriv"))
    env = {
        "PATH": f"{tmp_path}/bin:{tmp_path}/missing",
        "KXLAB_S390X_CROSS_COMPILE": f"{tmp_path}/own/s390x-linux-",
    }
    command = [sys.executable, "-c", PRINT_NEWEST_COMPILER, arch, family]
    assert subprocess.check_output(command, env=env, text=True).strip() == expected_cc


def test_a_large_program_is_hashed_again_only_if_it_changed(tmp_path, monkeypatch):
    hashed_paths = []

    def record_hash(path):
        hashed_paths.append(path)
        return compute_sha256(path)

    monkeypatch.setenv("KXLAB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(compiler_identity, "compute_sha256", record_hash)
    monkeypatch.setattr(compiler_identity, "_MIN_MEMOIZED_AGE_SECONDS", 0.05)
    program = tmp_path / "cc1"
    for content in (b"a", b"b"):
        program.write_bytes(content * 2**24)
        os.utime(program, (0, 0))
        time.sleep(0.1)
        for _ in range(2):
            assert compiler_identity.hash_programs([program]) == [compute_sha256(program)]
    assert hashed_paths == [program, program]
