"""Builds QEMU's command line."""

import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from kxlab import process
from kxlab.build.kernel_build import KernelBuild
from kxlab.config.architecture import Arch
from kxlab.errors import HostError
from kxlab.guest.plan import BootPlan, ExecutionMode

QemuVersion = tuple[int, ...]

KVM_DEVICE = "/dev/kvm"
_KHZ_PER_BOGOMIPS = 500

# In older versions, parallel vCPUs can execute stale code while the kernel patches its text, and
# under -icount a spinning first vCPU starves the second.
_MIN_RELIABLE_SMP_VERSION = (8, 1)

_KERNEL_PARAMETERS = (
    "printk.devkmsg=on",  # no rate limit on results
    "printk.time=1",
    "ignore_loglevel",  # `quiet` would hide a WARN
    "oops=panic",
    "nokaslr",
)


@cache
def get_version(program: str) -> QemuVersion:
    output = process.run_command([program, "--version"]).text
    if match := re.search(r"version (\d+)\.(\d+)\.(\d+)", output):
        return tuple(map(int, match.groups()))
    raise HostError(f"{program} is not QEMU: --version printed {output[:80]!r}")


def get_display_name(arch: Arch) -> str:
    return f"QEMU {'.'.join(map(str, get_version(arch.qemu.program)))}"


def select_execution_mode(kernel: KernelBuild, cpu_count: int) -> ExecutionMode:
    arch = kernel.configuration.arch
    spin_loops_yield = kernel.config.get(arch.qemu.spin_yields) == "y"
    is_scheduling_fair = (
        cpu_count == 1
        or spin_loops_yield
        or get_version(arch.qemu.program) >= _MIN_RELIABLE_SMP_VERSION
    )
    return ExecutionMode.COUNT if is_scheduling_fair else ExecutionMode.EMULATE


def needs_parking(arch: Arch, plan: BootPlan) -> bool:
    """Whether the firmware could start a secondary CPU at the wrong address."""
    is_affected = bool(arch.qemu.park_at) and plan.cpus > 1 and plan.mode is not ExecutionMode.KVM
    return is_affected and get_version(arch.qemu.program) < _MIN_RELIABLE_SMP_VERSION


def _read_host_timer_khz() -> int:
    """The rate of the counter that the host's udelay() reads, such as the TSC; 0 if unknown."""
    match = re.search(r"(?im)^bogomips\s*: ([\d.]+)$", Path("/proc/cpuinfo").read_text())
    return round(float(match[1]) * _KHZ_PER_BOGOMIPS) if match else 0


def get_kernel_parameters(arch: Arch, plan: BootPlan) -> list[str]:
    """The kernel parameters except console and root. kxlab's come last, to override the user's."""
    # Without -icount, a loaded host can deliver too few ticks, and x86's timer check panics.
    timer_parameter = "no_timer_check" if plan.mode is not ExecutionMode.COUNT else ""
    kvm_parameters = ""
    if plan.mode is ExecutionMode.KVM:
        kvm_parameters = arch.qemu.kvm_append.format(host_timer_khz=_read_host_timer_khz())
    parameters = (arch.qemu.append, kvm_parameters, plan.append, timer_parameter)
    return [parameter for parameter in (*parameters, *_KERNEL_PARAMETERS) if parameter]


def get_cpu_arguments(arch: Arch, plan: BootPlan, park_stub: Path | None) -> list[str]:
    if plan.mode is ExecutionMode.KVM:
        return ["-accel", "kvm", "-cpu", "host", *arch.qemu.kvm_args]
    # The plugin is not thread-safe.
    allows_parallel = not plan.trace and get_version(arch.qemu.program) >= _MIN_RELIABLE_SMP_VERSION
    thread_option = (
        "" if allows_parallel and plan.mode is ExecutionMode.EMULATE else ",thread=single"
    )
    arguments = [
        "-accel",
        f"tcg{thread_option}",
        *(["-cpu", arch.qemu.cpu] if arch.qemu.cpu else []),
    ]
    if plan.mode is ExecutionMode.COUNT:
        arguments += ["-icount", f"shift={plan.icount_shift},sleep=off"]
        arguments += ["-rtc", "base=2025-01-01T00:00:00,clock=vm"]
        arguments += ["-seed", "1"]
    for cpu in range(1, plan.cpus) if park_stub else ():
        arguments += ["-device", _join_suboptions("loader", f"file={park_stub}", f"cpu-num={cpu}")]
    return arguments


def get_plugin_arguments(plugin_path: Path, trace_path: Path, *options: str) -> list[str]:
    return ["-plugin", _join_suboptions(str(plugin_path), f"out={trace_path}", *options)]


def _join_suboptions(*parts: str) -> str:
    return ",".join(part.replace(",", ",,") for part in parts)


@dataclass(frozen=True)
class VirtualMachine:
    arch: Arch
    plan: BootPlan
    image: Path
    initramfs: Path
    dtb: Path | None = None
    park_stub: Path | None = None

    @property
    def memory(self) -> int:
        # During unpacking, both the archive and its files are in memory.
        initramfs_mib = 3 * (self.initramfs.stat().st_size >> 20)
        qemu = self.arch.qemu
        return min(qemu.memory + self.plan.extra_memory + initramfs_mib // 64 * 64, qemu.max_memory)

    def build_command(self, init_path: str = "/kxlab/init") -> list[str]:
        """A command with the console on its standard streams, and no network."""
        qemu = self.arch.qemu
        kernel_parameters = get_kernel_parameters(self.arch, self.plan)
        kernel_parameters += [f"console={qemu.console}", f"rdinit={init_path}"]
        arguments = [
            qemu.program,
            *qemu.args,
            *get_cpu_arguments(self.arch, self.plan, self.park_stub),
        ]
        arguments += ["-smp", qemu.smp.format(cpus=self.plan.cpus)]
        arguments += ["-m", str(self.memory)]
        arguments += ["-nodefaults", "-no-user-config", "-no-reboot"]
        arguments += ["-nic", "none"]
        arguments += ["-display", "none"]
        arguments += ["-serial", "stdio"]
        arguments += ["-kernel", str(self.image)]
        arguments += ["-initrd", str(self.initramfs)]
        arguments += ["-dtb", str(self.dtb)] if self.dtb else []
        return [*arguments, "-append", " ".join(kernel_parameters)]
