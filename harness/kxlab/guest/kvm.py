"""Probes KVM with a boot, because /dev/kvm can be accessible on hosts where no guest boots."""

import os
import platform
from pathlib import Path

from kxlab.build.kernel_build import KernelBuild
from kxlab.cache import compute_digest
from kxlab.config.architecture import Arch
from kxlab.guest import qemu
from kxlab.guest.plan import MACHINE_STEP, BootPlan, ExecutionMode
from kxlab.guest.session import GuestRunner
from kxlab.model.base import Outcome

_PROBE_IDLE_TIMEOUT = 3  # seconds


def is_native(arch: Arch) -> bool:
    return arch.qemu.kvm_host == platform.machine()


def is_usable(bootable_kernel: KernelBuild, plan: BootPlan, guest_runner: GuestRunner) -> bool:
    """Whether `bootable_kernel` boots under KVM with the CPUs, memory and parameters of `plan`.

    The result is cached until the host reboots.
    """
    arch = bootable_kernel.configuration.arch
    if not is_native(arch) or not os.access(qemu.KVM_DEVICE, os.R_OK | os.W_OK):
        return False
    probe_plan = BootPlan(
        "kvm-trial",
        (MACHINE_STEP,),
        cpus=plan.cpus,
        mode=ExecutionMode.KVM,
        append=plan.append,
        idle_timeout=_PROBE_IDLE_TIMEOUT,
        extra_memory=plan.extra_memory,
    )

    def run_probe(entry_directory: Path) -> None:
        # A random attempt number bypasses the cache of boots, which outlives a reboot of the host.
        attempt = int.from_bytes(os.urandom(4))
        artifacts = guest_runner.run_plan(bootable_kernel, probe_plan, attempt=attempt)
        if artifacts.boot.outcome is Outcome.PASS:
            (entry_directory / "works").touch()

    host_boot_id = Path("/proc/sys/kernel/random/boot_id").read_text()
    key = compute_digest(
        host_boot_id,
        arch.qemu,
        qemu.get_version(arch.qemu.program),
        bootable_kernel.configuration.key,
        probe_plan,
    )
    return (guest_runner.cache.ensure_entry("probes", f"kvm-{key}", run_probe) / "works").exists()
