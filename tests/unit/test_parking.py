"""Old riscv64 firmware must not run on a secondary hart before the kernel starts that hart."""

import re
import socket
import subprocess

import pytest

from kxlab.cache import Cache
from kxlab.config.architecture import get_arch
from kxlab.guest import programs, qemu
from kxlab.guest.plan import BootPlan, ExecutionMode

PARK_STUB_ADDRESSES = range(0x2000, 0x2100)
SPIN_INSTRUCTION = bytes.fromhex("6f000000")


def read_program_counters(monitor):
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(monitor))
        connection.sendall(b"info registers -a\nquit\n")
        return [int(pc, 16) for pc in re.findall(r" pc +(\w+)", connection.makefile().read())]


def test_secondary_harts_wait_outside_the_firmware(tmp_path):
    arch, image, monitor = get_arch("riscv64"), tmp_path / "image", tmp_path / "m"
    if qemu.get_version(arch.qemu.program) >= (8, 1):
        pytest.skip("this QEMU's firmware has no such race")
    image.write_bytes(SPIN_INSTRUCTION)
    plan = BootPlan("none", (), cpus=4, mode=ExecutionMode.EMULATE)
    with Cache(tmp_path / "a, b") as cache:
        machine = qemu.VirtualMachine(
            arch, plan, image, image, park_stub=programs.build_park_stub(arch, plan, cache)
        )
        command = [
            "timeout",
            "120",
            *machine.build_command(),
            "-monitor",
            f"unix:{monitor},server,nowait",
        ]
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as child:
            assert any(b"Boot HART ID" in line for line in child.stdout)
            counters = read_program_counters(monitor)
    assert [pc in PARK_STUB_ADDRESSES for pc in counters] == [False, True, True, True]
