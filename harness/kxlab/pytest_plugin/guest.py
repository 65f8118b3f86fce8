"""The API of the `guest` fixture."""

import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from kxlab.config.architecture import parse_arches
from kxlab.context.job import Job
from kxlab.errors import KxlabError
from kxlab.guest.guest_connection import AgentReply, GuestConnection
from kxlab.model.base import Side
from kxlab.report.escaping import escape_text
from kxlab.workflows import interactive


@dataclass(frozen=True)
class CompletedCommand:
    status: int
    stdout: str
    stderr: str


class Guest:
    """A booted guest. A crash, hang or kernel error report fails the call that detects it."""

    def __init__(
        self, connection: GuestConnection, target: interactive.InteractiveTarget, side: Side
    ) -> None:
        self.arch, self.side, self.cpus = (
            target.kernel.configuration.arch.name,
            side,
            target.plan.cpus,
        )
        self.config = {f"CONFIG_{name}": value for name, value in target.kernel.config.items()}
        self._connection = connection

    def run(
        self, command: str | Sequence[str], *, check: bool = True, timeout: float = 60
    ) -> CompletedCommand:
        """Run `command`, a shell command line or an argument list, as root in /tmp."""
        __tracebackhide__ = True
        command_line = command if isinstance(command, str) else shlex.join(command)
        reply = self._run_command(command_line, check=check, timeout=timeout)
        return CompletedCommand(
            reply.status, *(x.decode(errors="replace") for x in (reply.stdout, reply.stderr))
        )

    def put(self, local: str | os.PathLike[str], remote: str) -> None:
        """Copy the host file `local` to the guest path `remote`, preserving its permissions."""
        __tracebackhide__ = True
        file, path = Path(local), shlex.quote(remote)
        mode = file.stat().st_mode & 0o777
        self._run_command(f"cat >{path} && chmod {mode:o} -- {path}", file.read_bytes())

    def get(self, remote: str, local: str | os.PathLike[str]) -> None:
        """Copy the guest file `remote` to the host path `local`."""
        __tracebackhide__ = True
        Path(local).write_bytes(self._run_command(f"cat <{shlex.quote(remote)}").stdout)

    def dmesg(self) -> str:
        """Return the kernel log since boot, without timestamps."""
        __tracebackhide__ = True
        self._run_command("true")
        return "".join(f"{line}\n" for line in self._connection.kernel_log)

    def _run_command(
        self, command_line: str, input_bytes: bytes = b"", check: bool = True, timeout: float = 60
    ) -> AgentReply:
        __tracebackhide__ = True
        try:
            reply = self._connection.run_command(command_line, input_bytes, timeout)
        except KxlabError as error:
            raise _create_failure(error.format_message()) from None
        if kernel_report := [
            text for problem in self._connection.find_problems() for text in problem.lines
        ]:
            raise _create_failure("\n".join(["the kernel reported a problem:", *kernel_report]))
        if check and reply.status:
            output = (reply.stdout + reply.stderr)[-2000:].decode(errors="replace")
            raise _create_failure(f"{command_line} exited with status {reply.status}\n{output}")
        return reply


@contextmanager
def start_guest(
    targets: interactive.BootableTargets,
    job: Job,
    side: Side,
    requirement_marks: Sequence[pytest.Mark],
) -> Iterator[Guest]:
    try:
        if reason := job.impossible_reason:
            pytest.skip(reason)
        for mark in requirement_marks:
            _check_requirements(targets, job, side, *mark.args, **mark.kwargs)
        target = targets.prepare_target(job, side)
        with target.boot_guest() as connection:
            yield Guest(connection, target, side)
    except KxlabError as error:
        raise _create_failure(error.format_message(), show_traceback=False) from None


def _check_requirements(
    targets: interactive.BootableTargets,
    job: Job,
    side: Side,
    *options: str,
    cpus: int = 1,
    arch: str | Sequence[str] = (),
) -> None:
    names = arch.split(",") if isinstance(arch, str) else list(arch)
    if names and job.arch not in parse_arches(names):
        pytest.skip(f"only for {', '.join(names)}")

    def list_unmet_requirements(checked_side: Side) -> list[str]:
        target = targets.prepare_target(job, checked_side)
        config = target.kernel.config
        disabled_options = [x for x in options if config.get(x.removeprefix("CONFIG_"), "n") == "n"]
        return disabled_options + [f"{cpus} CPUs"] * (target.plan.cpus < cpus)

    if missing := ", ".join(list_unmet_requirements(side)):
        # A skip must not hide an option or CPU that the patch removed.
        if side == "patched" and not list_unmet_requirements("base"):
            raise _create_failure(
                f"base has {missing}, and the patched kernel does not", show_traceback=False
            )
        pytest.skip(f"needs {missing}")


def _create_failure(text: str, show_traceback: bool = True) -> BaseException:
    return pytest.fail.Exception(escape_text(text), pytrace=show_traceback)
