"""End-to-end tests of timing and bundles, with emulation instead of KVM and hardware."""

import os
import subprocess
from pathlib import Path

import pytest

from kxlab.config.architecture import get_arch
from kxlab.guest import qemu
from kxlab.guest.plan import BootPlan, ExecutionMode
from kxlab.model.result import load_result
from kxlab.model.timing import Platform, TimingVerdict
from support import kernels

BOOT_COUNT = 3
NOP_EDIT = kernels.insert_in_switch('\tasm volatile("nop");\n')


@pytest.fixture(scope="module")
def timed_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("timed")
    output_directory, patch = (
        directory / "out",
        kernels.write_patch(directory / "nop.patch", NOP_EDIT),
    )
    arguments = [
        "--patch",
        patch,
        "--arch",
        "x86_64",
        "--accel",
        "tcg",
        "--boots",
        BOOT_COUNT,
        "--out",
        output_directory,
    ]
    completed = kernels.run_kxlab(
        "bench", "switch", *arguments, "--timed", "--export", directory / "a bundle", lean_only=True
    )
    return kernels.CompletedRun(
        completed.returncode,
        completed.stdout,
        completed.stderr,
        output_directory,
        load_result(output_directory),
    )


def assert_emulated_timing_is_complete(timing):
    assert (timing.platform, timing.verdict) == (Platform.EMULATION, TimingVerdict.NO_RESULT)
    assert (timing.unit, timing.scale) == ("switch", "ns")
    # The values depend on the host's load, so the sides are not compared.
    for _, samples in timing.time.samples.items():
        assert len(samples) == BOOT_COUNT
        assert min(samples) > 0


def test_an_emulated_timing_has_no_verdict(timed_run):
    assert_emulated_timing_is_complete(timed_run.get_target("x86_64").timed["switch"])
    assert "Rehearsed under emulation: not a result" in timed_run.stdout


def test_the_sides_alternate(timed_run):
    logs = sorted(
        timed_run.output_directory.glob("*/*-timed-*.log"), key=lambda log: log.stat().st_mtime_ns
    )
    assert "".join(log.name[0] for log in logs) == "bppbbp"


def run_next_boot(bundle, mode, env=None):
    command = [bundle / "next-boot", mode, "ttyS0"]
    return subprocess.run(command, env=env, capture_output=True, text=True)


def test_a_bundle_boots_restarts_and_is_imported(timed_run):
    bundle, console = timed_run.output_directory.parent / "a bundle", b""
    for _ in range(2 * BOOT_COUNT):
        boot_fields = dict(
            x.split(": ", 1) for x in run_next_boot(bundle, "print").stdout.splitlines()
        )
        files = Path(boot_fields["kernel"]), Path(boot_fields["initramfs"])
        machine = qemu.VirtualMachine(
            get_arch("x86_64"), BootPlan("", (), mode=ExecutionMode.EMULATE), *files
        )
        # QEMU exits when its guest restarts.
        command = [*machine.build_command()[:-1], boot_fields["command line"]]
        console += subprocess.check_output(command, stdin=subprocess.DEVNULL, timeout=300)
    assert "All 6 boots have been started" in run_next_boot(bundle, "print").stderr
    (bundle / "logs" / "serial.txt").write_bytes(console)

    output_directory = timed_run.output_directory.parent / "imported"
    assert (
        "not a result"
        in kernels.run_kxlab("bench", "--import", bundle, "--out", output_directory).stdout
    )
    timing = load_result(output_directory).targets[0].timed["switch"]
    assert_emulated_timing_is_complete(timing)
    assert timing.notes == ()


def test_shutdown_happens_only_after_a_kernel_is_loaded(timed_run, tmp_path):
    bundle, calls = tmp_path / "bundle", tmp_path / "calls"
    bundle.mkdir()
    for name, status in (("kexec", "$KEXEC_STATUS"), ("systemctl", 0), ("sync", 0)):
        (tmp_path / name).write_text(f'#!/bin/sh\necho {name} "$1" $2 >>"{calls}"\nexit {status}\n')
        (tmp_path / name).chmod(0o755)
    (bundle / "next-boot").hardlink_to(timed_run.output_directory.parent / "a bundle" / "next-boot")
    for kexec_status in "100":
        env = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "KEXEC_STATUS": kexec_status}
        assert run_next_boot(bundle, "kexec", env).returncode == int(kexec_status)
    shutdown_calls = ["sync ", "systemctl kexec"]
    load_base, load_patched = (f"kexec --load {side}/kernel" for side in ("base", "patched"))
    assert calls.read_text().splitlines() == [
        load_base,
        load_base,
        *shutdown_calls,
        load_patched,
        *shutdown_calls,
    ]
