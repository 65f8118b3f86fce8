"""Runs commands in a booted guest, one at a time. rootfs/scripts/agent is the server."""

import base64
import os
import re
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from msgspec.structs import replace

from kxlab import process
from kxlab.build.kernel_build import KernelBuild
from kxlab.errors import InputError, KxlabError
from kxlab.guest import programs
from kxlab.guest.console import Console
from kxlab.guest.plan import BootPlan, TestStep
from kxlab.guest.session import GuestRunner
from kxlab.guest.watchdog import MAX_CONSOLE_BYTES, GuestClock
from kxlab.model.records import Diagnostic
from kxlab.rootfs import RootFilesystem

MAX_INPUT_BYTES = 4 * 2**20

_AGENT_STEP = TestStep("agent", "/kxlab/agent")
# In base64, a chunk fits the tty's input buffer, so the serial port needs no flow control.
_CHUNK_SIZE = 3000
_REPLY_HEADER = re.compile(rb"(\d+) +(\d+) +(\d+)\n")
_CRASH_DRAIN_SECONDS = 0.5


class GuestConnectionError(KxlabError):
    """The guest crashed, hung or stopped."""


@dataclass(frozen=True)
class AgentReply:
    status: int
    stdout: bytes
    stderr: bytes


class GuestConnection:
    def __init__(self, child: process.ChildProcess, idle_timeout: float) -> None:
        assert child.stdin
        assert child.stdout
        self._input_fd, self._output_fd = child.stdin.fileno(), child.stdout.fileno()
        self._console, self._clock = Console([_AGENT_STEP.name]), GuestClock(child.pid)
        self._idle_timeout, self._partial_line, self._disconnected = idle_timeout, b"", False

    @property
    def kernel_log(self) -> list[str]:
        """The lines of the kernel log received so far."""
        return self._console.kernel_log

    def find_problems(self) -> list[Diagnostic]:
        return self._console.find_problems()

    def run_command(
        self, command: str, input_bytes: bytes = b"", timeout: float = 60
    ) -> AgentReply:
        """Run the shell `command` in /tmp. Exceeding `timeout` disconnects the guest."""
        if self._disconnected:
            raise GuestConnectionError("the guest disconnected during an earlier command")
        if len(input_bytes) > MAX_INPUT_BYTES:
            raise InputError(f"the input of a guest command exceeds {MAX_INPUT_BYTES >> 20} MiB")
        for name, data in (("command", os.fsencode(command) + b"\n"), ("input", input_bytes)):
            for start in range(0, len(data), _CHUNK_SIZE):
                encoded_chunk = base64.b64encode(data[start : start + _CHUNK_SIZE])
                os.write(
                    self._input_fd, f"take {name} {len(encoded_chunk)}\n".encode() + encoded_chunk
                )
                self.expect_line(b"taken\n")
        os.write(self._input_fd, b"run\n")
        return self._wait_for_output(_parse_reply, timeout)

    def expect_line(self, line: bytes) -> None:
        self._wait_for_output(lambda output: output.endswith(line) or None, self._idle_timeout)

    def _wait_for_output[T](
        self, parse_output: Callable[[bytearray], T | None], timeout: float
    ) -> T:
        console, deadline, received_bytes = self._console, self._clock.read_elapsed() + timeout, 0
        reason = f"the guest timed out after {timeout:g} s"
        while self._clock.read_elapsed() < deadline:
            if process.wait_for_descriptors([self._output_fd], timeout=0.1):
                data = os.read(self._output_fd, 1 << 16)
                received_bytes += len(data)
                if not data or received_bytes > MAX_CONSOLE_BYTES:
                    reason = (
                        "the guest exceeded the output limit" if data else "the machine stopped"
                    )
                    break
                *lines, self._partial_line = (self._partial_line + data).split(b"\n")
                for line in lines:
                    console.parse_line(line.decode(errors="replace"))
            output = console.outputs.get(_AGENT_STEP.name, bytearray())
            if console.crashed:
                reason, deadline = (
                    "the kernel crashed",
                    min(deadline, self._clock.read_elapsed() + _CRASH_DRAIN_SECONDS),
                )
            elif (result := parse_output(output)) is not None:
                output.clear()
                return result
            elif console.results:
                reason = f"the guest's agent exited: {console.results[0].message}"
                break
        self._disconnected = True
        report_lines = [line for problem in self.find_problems() for line in problem.lines]
        raise GuestConnectionError(reason, "\n".join(report_lines or self.kernel_log[-6:]))


def _parse_reply(output: bytearray) -> AgentReply | None:
    if not (header := _REPLY_HEADER.match(output)):
        return None
    stdout_end = header.end() + int(header[2])
    stderr_end = stdout_end + int(header[3])
    if len(output) <= stderr_end:
        return None
    return AgentReply(
        int(header[1]),
        bytes(output[header.end() : stdout_end]),
        bytes(output[stdout_end:stderr_end]),
    )


@contextmanager
def boot_guest(
    kernel: KernelBuild, plan: BootPlan, rootfs: RootFilesystem, guest_runner: GuestRunner
) -> Iterator[GuestConnection]:
    """Boot `kernel` and connect to its agent. `rootfs` must have sh, stty, head and base64."""
    plan = replace(
        plan, steps=(_AGENT_STEP,), files=frozendict(agent=programs.read_script("agent"))
    )
    command = guest_runner.create_machine(kernel, plan, rootfs).build_command()
    with suppress(BrokenPipeError), process.spawn_process(command, stdin=process.PIPE) as child:
        connection = GuestConnection(child, plan.idle_timeout * 4)
        connection.expect_line(b"ready\n")
        yield connection
        return
    raise GuestConnectionError("the machine stopped", shlex.join(command))
