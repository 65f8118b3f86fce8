"""The KVM trial boot and the checks of a timing, on a fake QEMU."""

import re
from pathlib import Path

import pytest

from kxlab.analysis import timing_statistics
from kxlab.config.architecture import get_arch
from kxlab.guest import qemu
from kxlab.guest.plan import BootPlan, ExecutionMode
from kxlab.model.result import load_result
from support import fake_qemu, mini, nested_kvm
from support.timings import create_timing_facts

SMP_KCONFIG = fake_qemu.get_files()["Kconfig"] + "\nconfig SMP\n\tdef_bool y\n"
# Emulates a KVM boot with up to `max_cpus` vCPUs, and fails one with more.
KVM_LAUNCHER = """#!/bin/bash
[[ " $* " == *" -accel kvm "* && " $* " != *" -smp "[1-{max_cpus}],* ]] && exit 1
exec "{program}" "${{@/#kvm/tcg}}"
"""


@pytest.mark.parametrize(("max_cpus", "expected_accels"), [(1, {"tcg"}), (2, {"tcg", "kvm"})])
def test_kvm_is_used_only_if_it_boots_the_real_cpu_count(tmp_path, max_cpus, expected_accels):
    tree = fake_qemu.create_repository(tmp_path / "linux", {"Kconfig": SMP_KCONFIG})
    mini.edit_files(tree, {"kernel/core.c": fake_qemu.add_switch_instructions(1)})
    program = Path(fake_qemu.install_launchers(tmp_path)["KXLAB_QEMU_DIR"], "qemu-system-x86_64")
    launcher = tmp_path / program.name
    launcher.write_text(KVM_LAUNCHER.format(max_cpus=max_cpus, program=program))
    launcher.chmod(0o755)
    completed = nested_kvm.run_kxlab(
        *("run", "--tree", tree, "--base", "HEAD", "--check", "boot", "--out", tmp_path / "out"),
        env=mini.build_environment(tmp_path, {"KXLAB_QEMU_DIR": str(tmp_path)}),
    )
    [target] = load_result(tmp_path / "out").targets
    assert completed.returncode == 0
    assert max(boot.cpus for boot in target.boots.patched) == 2
    assert {boot.accel for boot in target.boots.patched} == expected_accels


@pytest.mark.parametrize("mode", ExecutionMode)
def test_an_x86_guest_keeps_its_tsc_under_kvm(mode):
    parameters = qemu.get_kernel_parameters(get_arch("x86_64"), BootPlan("", (), mode=mode))
    keeps_tsc = re.search(r"tsc=reliable tsc_early_khz=\d+ ", " ".join(parameters))
    assert bool(keeps_tsc) == (mode is ExecutionMode.KVM)


@pytest.mark.parametrize(
    ("clock", "scale", "is_coarse"),
    [("refined-jiffies", "ns", True), ("tsc", "ns", False), ("jiffies", "ticks", False)],
)
def test_the_timer_tick_is_too_coarse_for_a_time(clock, scale, is_coarse):
    facts = create_timing_facts(clock=clock, scale=scale)
    assert bool(timing_statistics.describe_coarse_clock(facts, "switch")) == is_coarse
