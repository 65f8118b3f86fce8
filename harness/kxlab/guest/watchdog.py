"""Runs an emulator until its guest finishes, crashes, times out or exceeds the output limit."""

import os
import re
import signal
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

from kxlab import process
from kxlab.errors import HostError
from kxlab.guest.console import Console

MAX_CONSOLE_BYTES = 16 * 2**20
_MAX_LINE_LENGTH = 4096
_READ_DELAY_SECONDS = 0.005  # batches reads, since a serial port writes one byte at a time
_CRASH_DRAIN_SECONDS = 0.5  # how long output is still read after a fatal splat
_MAX_PENDING_WAIT_SECONDS = 5.0  # the run-queue wait that can carry over to later intervals
_TOTAL_TIMEOUT_FACTOR = 20  # the total timeout, as a multiple of idle_timeout

_HOST_FAULT = re.compile(
    r"terminating on signal|Cannot allocate memory|cannot set up guest memory|No space left"
    r"|Could not load plugin|Resource temporarily unavailable|-plugin: (unknown|invalid) option"
)
_EXTERNAL_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


class TerminationReason(Enum):
    """The values appear in the keys of findings."""

    FINISHED = "FINISHED"
    CRASHED = "DIED"
    IDLE_TIMEOUT = "SILENT"
    TOTAL_TIMEOUT = "ENDLESS"
    OUTPUT_LIMIT = "FLOOD"
    EXITED = "EXITED"


@dataclass(frozen=True)
class EmulatorResult:
    termination_reason: TerminationReason
    console_text: str
    stderr: str


class GuestClock:
    """Elapsed seconds, less the time that process `pid` waited for the host's CPUs or disks."""

    def __init__(self, pid: int) -> None:
        self._pid, self._last_sample_time, self._elapsed, self._pending_wait = (
            pid,
            time.monotonic(),
            0.0,
            0.0,
        )
        self._totals: dict[Path, tuple[float, float]] = {}

    def read_elapsed(self) -> float:
        now = time.monotonic()
        if now - self._last_sample_time >= 0.25:
            # A long interval means that this process was stopped, or the host was suspended.
            interval, self._last_sample_time = min(now - self._last_sample_time, 1), now
            run_time, wait_time = self._sample_usage(interval)
            # Serialised threads delay the guest by the sum of their waits. For threads that spin in
            # parallel that sum would stop the clock, so the largest run time always counts.
            excluded_time = min(self._pending_wait + wait_time, max(interval - run_time, 0))
            # schedstat reports a wait only after it ends, which may be several intervals later.
            self._pending_wait = min(
                self._pending_wait + wait_time - excluded_time, _MAX_PENDING_WAIT_SECONDS
            )
            self._elapsed += interval - excluded_time
        return self._elapsed

    def _sample_usage(self, interval: float) -> tuple[float, float]:
        """The largest run time of a thread, and the sum of all wait times, since the last call."""
        max_run_time, total_wait_time, tasks = (
            0.0,
            0.0,
            list(Path(f"/proc/{self._pid}/task").glob("*")),
        )
        for task in tasks:
            with suppress(OSError):
                run_time, wait_time = (
                    int(x) / 1e9 for x in (task / "schedstat").read_text().split()[:2]
                )
                previous_run_time, previous_wait_time = self._totals.get(task, (0, 0))
                max_run_time, total_wait_time = (
                    max(max_run_time, run_time - previous_run_time),
                    total_wait_time + wait_time - previous_wait_time,
                )
                self._totals[task] = run_time, wait_time
                # State D counts as waiting: disk I/O blocks the trace and a shared rootfs.
                total_wait_time += interval * (task / "stat").read_bytes().rpartition(b") ")[
                    2
                ].startswith(b"D")
                for child in (task / "children").read_text().split():
                    tasks += Path(f"/proc/{child}/task").glob("*")
        return max_run_time, total_wait_time


def run_emulator(
    command: process.Argv,
    console: Console,
    idle_timeout: float,
    env: Mapping[str, str] | None = None,
) -> EmulatorResult:
    """Run `command` and parse its standard output with `console`. Host faults raise HostError."""
    with process.spawn_process(command, env=env, stderr=process.PIPE) as child:
        assert child.stdout
        assert child.stderr
        buffers = {child.stdout.fileno(): bytearray(), child.stderr.fileno(): bytearray()}
        reason = _monitor_output(child, buffers, console, idle_timeout)
        status = (
            process.wait_for_exit(child, idle_timeout) if reason is TerminationReason.EXITED else 0
        )
    if status is None:
        reason, status = TerminationReason.IDLE_TIMEOUT, 0
    console_text, stderr = (data.decode(errors="replace") for data in buffers.values())
    if reason is TerminationReason.EXITED and (
        -status in _EXTERNAL_SIGNALS or _HOST_FAULT.search(stderr)
    ):
        raise HostError(f"{Path(command[0]).name} was stopped ({status})", stderr[-500:].strip())
    return EmulatorResult(reason, console_text.replace("\r", ""), stderr.strip())


def _monitor_output(
    child: process.ChildProcess,
    buffers: dict[int, bytearray],
    console: Console,
    idle_timeout: float,
) -> TerminationReason:
    (stdout_fd, _), clock, open_fds = buffers, GuestClock(child.pid), list(buffers)
    parsed_offset, last_line_time, crash_time = 0, 0.0, None
    while open_fds:
        for fd in process.wait_for_descriptors(open_fds, timeout=0.1):
            if data := os.read(fd, 1 << 16):
                buffers[fd] += data
                if len(data) < _MAX_LINE_LENGTH:
                    time.sleep(_READ_DELAY_SECONDS)
            else:
                open_fds.remove(fd)
        now = clock.read_elapsed()
        while (end := buffers[stdout_fd].find(b"\n", parsed_offset)) >= 0:
            line = buffers[stdout_fd][parsed_offset : min(end, parsed_offset + _MAX_LINE_LENGTH)]
            console.parse_line(line.decode(errors="replace"))
            parsed_offset, last_line_time = end + 1, now
        if console.crashed and crash_time is None:
            crash_time = now
        if console.ended:
            return TerminationReason.FINISHED
        if crash_time is not None and now - crash_time >= _CRASH_DRAIN_SECONDS:
            return TerminationReason.CRASHED
        if sum(map(len, buffers.values())) > MAX_CONSOLE_BYTES:
            return TerminationReason.OUTPUT_LIMIT
        if now - last_line_time > idle_timeout:
            return TerminationReason.IDLE_TIMEOUT
        if now > idle_timeout * _TOTAL_TIMEOUT_FACTOR:
            return TerminationReason.TOTAL_TIMEOUT
    return TerminationReason.CRASHED if console.crashed else TerminationReason.EXITED
