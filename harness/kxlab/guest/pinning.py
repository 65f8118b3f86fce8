"""Pins each vCPU thread of QEMU to a dedicated host CPU."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from kxlab.errors import HostError
from kxlab.guest.console import Console

_VCPU_THREAD_NAME = re.compile(r"CPU (\d+)/(KVM|TCG)|ALL CPUs/TCG")
_SYSFS_CPU_DIRECTORY = Path("/sys/devices/system/cpu")


def select_host_cpus(cpu_count: int) -> list[int]:
    """Select `cpu_count` host CPUs, preferring distinct cores to SMT siblings.

    The order is descending, because CPU 0 handles most interrupts.
    """
    allowed_cpus = sorted(os.sched_getaffinity(0), reverse=True)
    if len(allowed_cpus) < cpu_count:
        raise HostError(f"the timing needs {cpu_count} CPUs, and kxlab may use {len(allowed_cpus)}")
    cores: dict[str, int] = {}
    for cpu in allowed_cpus:
        siblings_path = _SYSFS_CPU_DIRECTORY / f"cpu{cpu}/topology/thread_siblings_list"
        cores.setdefault(siblings_path.read_text() if siblings_path.exists() else str(cpu), cpu)
    return list(dict.fromkeys([*cores.values(), *allowed_cpus]))[:cpu_count]


def pin_threads(pid: int, cpus: Sequence[int]) -> None:
    """Pin vCPU n of process `pid` to `cpus[n]`, and its other threads to the remaining CPUs."""
    remaining_cpus, pinned_vcpus = os.sched_getaffinity(0) - set(cpus), set[int]()
    for task in Path(f"/proc/{pid}/task").iterdir():
        # A worker thread may exit during the iteration.
        with suppress(FileNotFoundError, ProcessLookupError):
            if vcpu := _VCPU_THREAD_NAME.fullmatch((task / "comm").read_text().strip()):
                os.sched_setaffinity(int(task.name), {cpus[int(vcpu[1] or 0)]})
                pinned_vcpus |= {int(vcpu[1])} if vcpu[1] else set(range(len(cpus)))
            elif remaining_cpus:
                os.sched_setaffinity(int(task.name), remaining_cpus)
    if len(pinned_vcpus) < len(cpus):
        raise HostError(f"found {len(pinned_vcpus)} of QEMU's {len(cpus)} vCPU threads to pin")


class PinningConsole(Console):
    """Pins the vCPUs on init's KTAP plan line, when every vCPU thread exists."""

    def __init__(
        self, planned_tests: Sequence[str], cpus: Sequence[int], scratch_directory: Path
    ) -> None:
        super().__init__(planned_tests)
        self._cpus, self._pidfile = cpus, scratch_directory / "pid"

    @property
    def qemu_options(self) -> list[str]:
        return ["-name", "kxlab,debug-threads=on", "-pidfile", str(self._pidfile)]

    def parse_line(self, raw_line: str) -> None:
        was_started = self.started
        super().parse_line(raw_line)
        if self.started and not was_started:
            pin_threads(int(self._pidfile.read_text()), self._cpus)
