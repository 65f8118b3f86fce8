"""Which addresses are the kernel's, for each kind of address space."""

import subprocess

import pytest

from kxlab.elf import Elf
from kxlab.guest.layout import get_kernel_addresses, overlaps_user_programs

TEXT_SIZE = 4096


def link_kernel(directory, bits, text_start):
    source = f".globl _stext, _etext\n_stext: .skip {TEXT_SIZE}\n_etext:\n"
    command = ["x86_64-linux-gnu-gcc", f"-m{bits}", "-nostdlib", "-static", "-xassembler", "-"]
    command += [f"-Wl,-e,_stext,--build-id=none,-Ttext={text_start:x}", "-o", directory / "vmlinux"]
    subprocess.run(command, input=source, text=True, check=True)
    return Elf(directory / "vmlinux")


@pytest.mark.parametrize(
    ("bits", "text_start", "module_address", "user_address"),
    [
        (64, 0xFFFFFFFF81000000, 0xFFFFFFFFA0000000, 0x7FFFF7FC0000),
        (32, 0xC0008000, 0xBF000000, 0xB6F00000),
        (32, 0xC1000000, 0xF8000000, 0xB7F00000),
        (32, 0x80008000, 0x7F000000, 0x76F00000),
    ],
    ids=["x86_64", "arm", "i386", "arm-2G"],
)
def test_a_shared_address_space_is_split(tmp_path, bits, text_start, module_address, user_address):
    elf = link_kernel(tmp_path, bits, text_start)
    addresses = get_kernel_addresses(elf)
    assert text_start in addresses
    assert text_start + TEXT_SIZE in addresses
    assert module_address in addresses
    assert user_address not in addresses
    assert not overlaps_user_programs(elf)


@pytest.mark.parametrize(
    ("bits", "slide", "expected_overlap"),
    [(64, 0, True), (32, 0, True), (64, 0x3FFE0000000, False)],
)
def test_a_separate_address_space_has_only_the_text(tmp_path, bits, slide, expected_overlap):
    elf = link_kernel(tmp_path, bits, 0x100000)
    addresses = get_kernel_addresses(elf, slide)
    assert 0x100000 + slide in addresses
    assert 0x100000 + slide + TEXT_SIZE not in addresses
    assert 0xF7F00000 not in addresses
    assert overlaps_user_programs(elf, slide) == expected_overlap
