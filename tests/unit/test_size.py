"""`kxlab size` on small programs that are padded as a kernel is."""

import json
import subprocess

import pytest

from kxlab.config.architecture import load_arches
from support.kernels import run_kxlab

LINKER_SCRIPT = """SECTIONS { . = 0x100000;
.text : { *(.text*) . = ALIGN(16384); } .rodata : { *(.rodata* .srodata*) . = ALIGN(16384); }
.data : { *(.data .sdata) . = ALIGN(16384); } .data..percpu : { *(.data..percpu) }
.bss : { *(.bss .sbss) } }"""
PROGRAM_TEMPLATE = """
const char *text(void) { return "%(text)s"; }
void work(void) { __asm__ volatile(".rept %(nops)d\\nnop\\n.endr"); }
void after(void) { work(); }
char zeros[%(bss)d];
char percpu_data[%(percpu)d] __attribute__((section(".data..percpu"))) = { 1 };
"""


def link_program(directory, arch, name, **overrides):
    values = {"text": "a", "nops": 1, "bss": 16, "percpu": 16} | overrides
    (directory / "link.lds").write_text(LINKER_SCRIPT)
    command = [f"{load_arches()[arch].kernel.cross_compile}gcc", "-O1", "-fno-inline", "-nostdlib"]
    command += ["-static", "-fno-pie", "-fno-asynchronous-unwind-tables", "-Wl,-e,work"]
    command += ["-Wl,-T,link.lds,--build-id=none", "-x", "c", "-", "-o", name]
    subprocess.run(command, input=PROGRAM_TEMPLATE % values, text=True, cwd=directory, check=True)
    return directory / name


@pytest.mark.parametrize("arch", load_arches())
def test_growth_is_measured_despite_padding(tmp_path, arch):
    base_program = link_program(tmp_path, arch, "old")
    patched_program = link_program(
        tmp_path, arch, "new", text="a" * 1001, nops=101, bss=316, percpu=56
    )
    size = json.loads(run_kxlab("size", base_program, patched_program, "--json").stdout)
    symbols = {delta["name"]: delta["patched"] - delta["base"] for delta in size["symbols"]}
    growth = {key: size[key]["patched"] - size[key]["base"] for key in ("bytes", "bss", "percpu")}
    assert symbols.keys() == {"work", "zeros", "percpu_data"}
    assert symbols["work"] in (100, 200, 400)
    assert growth == {
        "bytes": pytest.approx(symbols["work"] + 1000 + 40, abs=16),
        "bss": 300,
        "percpu": 40,
    }


def test_incomparable_files_are_rejected_with_the_cause(tmp_path):
    x86, arm64 = link_program(tmp_path, "x86_64", "x86"), link_program(tmp_path, "arm64", "arm64")
    (tmp_path / "cut").write_bytes(x86.read_bytes()[:5000])
    (tmp_path / "empty").touch()
    subprocess.run(["strip", x86, "-o", tmp_path / "stripped"], check=True)
    for invalid_program, expected_message in {
        arm64: "different architectures",
        tmp_path / "cut": "not a complete ELF",
        tmp_path / "empty": "not a complete ELF",
        tmp_path / "stripped": "no symbols",
        tmp_path / "absent": "No such file",
    }.items():
        completed = run_kxlab("size", x86, invalid_program)
        assert (completed.returncode, expected_message in completed.stderr) == (2, True)
