"""Starts all subprocesses, with a minimal fixed environment, and kills them on exit."""

import os
import select
import shutil
import signal
import subprocess
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import IO

from kxlab.errors import HostError

Argv = Sequence[str | Path]
Stream = int | IO[bytes] | None
ChildProcess = subprocess.Popen[bytes]

PIPE, STDOUT, DEVNULL = subprocess.PIPE, subprocess.STDOUT, subprocess.DEVNULL

_SIGNAL_POLL_INTERVAL = 0.2  # seconds

_children: set[ChildProcess] = set()
_active_cancellations: list[None] = []  # one item for each active `cancel_processes` block


class RunCancelled(BaseException):
    """The run was cancelled, so the result of any child process is invalid."""


@dataclass(frozen=True)
class CompletedProcess:
    status: int
    stdout: bytes
    stderr: str

    @property
    def text(self) -> str:
        return self.stdout.decode(errors="replace")


def create_environment(extra_variables: Mapping[str, str] | None = None) -> dict[str, str]:
    return {"PATH": os.environ.get("PATH", os.defpath), "LC_ALL": "C", **(extra_variables or {})}


def find_program(program: str) -> Path:
    path = shutil.which(program)
    if path is None:
        raise HostError(f"{program} is not installed", "`kxlab doctor` shows what to install.")
    return Path(path).absolute()


def _add_parent_death_signal(argv: Argv) -> list[str]:
    """The command that runs `argv`, and kills it when this process dies."""
    arguments = ["setpriv", "--pdeathsig", "KILL", "--", find_program(str(argv[0])), *argv[1:]]
    return [os.fspath(argument) for argument in arguments]


@contextmanager
def spawn_process(
    argv: Argv,
    *,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
    stdin: Stream = DEVNULL,
    stdout: Stream = PIPE,
    stderr: Stream = STDOUT,
    pass_fds: Sequence[int] = (),
) -> Iterator[ChildProcess]:
    """Start `argv` in a process group that is killed when the block or this process exits."""
    raise_if_cancelled()
    with subprocess.Popen(
        _add_parent_death_signal(argv),
        cwd=cwd,
        env=create_environment(env),
        stdin=stdin,
        stdout=stdout,
        stderr=stderr,
        pass_fds=pass_fds,
        start_new_session=True,
    ) as child:
        _children.add(child)
        try:
            raise_if_cancelled()
            yield child
        finally:
            _children.discard(child)
            _kill_process_group(child)
    raise_if_cancelled()


def run_command(
    argv: Argv,
    *,
    cwd: Path | None = None,
    env: Mapping[str, str] | None = None,
    input_bytes: bytes = b"",
    check: bool = True,
    timeout: float | None = None,
) -> CompletedProcess:
    """Run `argv` to completion. With `check`, a non-zero exit status raises HostError."""
    name = Path(argv[0]).name
    with spawn_process(argv, cwd=cwd, env=env, stdin=PIPE, stderr=PIPE) as child:
        try:
            stdout, stderr = child.communicate(input_bytes, timeout)
        except subprocess.TimeoutExpired:
            raise HostError(f"{name} timed out after {timeout} s") from None
    completed = CompletedProcess(child.returncode, stdout, stderr.decode(errors="replace").strip())
    if completed.status < 0 or (check and completed.status):
        raise HostError(f"{name} failed with status {completed.status}: {completed.stderr[-2000:]}")
    return completed


def wait_for_exit(child: ChildProcess, timeout: float) -> int | None:
    """The exit status of `child`, or None if it is still running after `timeout` seconds."""
    with suppress(subprocess.TimeoutExpired):
        return child.wait(timeout)
    return None


def wait_for_descriptors(
    readers: Iterable[int], writers: Iterable[int] = (), timeout: float | None = None
) -> list[int]:
    """The descriptors that are ready or closed, or none after `timeout` seconds.

    This uses poll(), because select() fails for a descriptor of 1,024 or above.
    """
    poller = select.poll()
    for descriptor in readers:
        poller.register(descriptor, select.POLLIN)
    for descriptor in writers:
        poller.register(descriptor, select.POLLOUT)
    timeout_ms = None if timeout is None else timeout * 1000
    return [descriptor for descriptor, _ in poller.poll(timeout_ms)]


def run_interactive_command(argv: Argv, env: Mapping[str, str] | None = None) -> int:
    """Run a program on the user's terminal, in the user's environment."""
    return subprocess.call(_add_parent_death_signal(argv), env={**os.environ, **(env or {})})


@contextmanager
def cancel_processes() -> Iterator[None]:
    """Kill every child, and make each thread that starts or awaits one raise RunCancelled.

    The block must join those threads. After it, processes can be started again. If the block is
    interrupted, some threads may still be running, so the cancellation stays active.
    """
    _active_cancellations.append(None)
    for child in list(_children):
        _kill_process_group(child)
    yield
    _active_cancellations.pop()


def map_in_threads[T, R](
    function: Callable[[T], R], items: Iterable[T], thread_count: int
) -> list[R]:
    """Map `function` over `items`, in order. An exception or a signal kills every child process."""
    with ThreadPoolExecutor(thread_count) as pool:
        try:
            futures = [pool.submit(function, item) for item in items]
            return [wait_for_future(future) for future in futures]
        except BaseException:
            with cancel_processes():
                pool.shutdown(cancel_futures=True)
            raise


def wait_for_future[R](future: Future[R]) -> R:
    """The result of `future`, for a caller that may be the main thread.

    Python runs a signal's handler only in the main thread, and does not wake that thread if the
    kernel delivered the signal to another.
    """
    while not wait([future], _SIGNAL_POLL_INTERVAL).done:
        pass
    return future.result()


def raise_if_cancelled() -> None:
    """Raise RunCancelled if the run is being cancelled. Every wait loop calls this."""
    if _active_cancellations:
        raise RunCancelled


def _kill_process_group(child: ChildProcess) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, signal.SIGKILL)


@contextmanager
def _add_to_list[T](items: list[T], item: T) -> Iterator[None]:
    items.append(item)
    try:
        yield
    finally:
        items.remove(item)


class Priority(IntEnum):
    """A task gets a job slot only while none of a higher priority is waiting."""

    BULK = 0  # a make that holds its slot for minutes
    LOW = 1
    NORMAL = 2


class JobServer:
    """Limits the CPU use of a run: GNU make's jobserver, shared with kxlab's threads."""

    def __init__(self, token_count: int) -> None:
        self.fds = os.pipe()
        os.set_blocking(self.fds[0], False)
        os.write(self.fds[1], b"+" * token_count)
        self._overcommit_lock, self._interpreter_lock = threading.Lock(), threading.Lock()
        # Each has the priority of every such task.
        self._running_makes: list[Priority] = []
        self._waiting_tasks: list[Priority] = []

    @property
    def makeflags(self) -> str:
        return f"-j --jobserver-auth={self.fds[0]},{self.fds[1]}"

    @contextmanager
    def acquire_slot(
        self, *, for_make: bool = False, priority: Priority = Priority.NORMAL
    ) -> Iterator[None]:
        """Hold one job slot. A make that is started in the block uses it for its first job.

        A busy make reacquires each token before a waiting thread can. To avoid starvation, one task
        at a time may run without a token: any other task beside a make, and a short make beside a
        bulk one.
        """
        with ExitStack() as exit_stack:
            with _add_to_list(self._waiting_tasks, priority):
                while True:
                    is_next = priority == max(self._waiting_tasks)
                    if is_next and self._try_acquire_token(exit_stack, for_make, priority):
                        break
                    wait_for_descriptors([self.fds[0]] if is_next else [], timeout=0.02)
                    raise_if_cancelled()
            raise_if_cancelled()
            with _add_to_list(self._running_makes if for_make else [], priority):
                yield

    @contextmanager
    def acquire_interpreter_slot(self) -> Iterator[None]:
        """Hold a slot for CPU-bound Python code, which the GIL limits to one thread at a time."""
        with self._interpreter_lock, self.acquire_slot():
            yield

    def _try_acquire_token(self, exit_stack: ExitStack, for_make: bool, priority: Priority) -> bool:
        with suppress(BlockingIOError):
            os.read(self.fds[0], 1)
            exit_stack.callback(os.write, self.fds[1], b"+")
            return True
        if for_make:
            may_overcommit = priority > Priority.BULK and Priority.BULK in self._running_makes
        else:
            may_overcommit = bool(self._running_makes)
        if may_overcommit and self._overcommit_lock.acquire(blocking=False):
            exit_stack.callback(self._overcommit_lock.release)
            return True
        return False

    def close(self) -> None:
        for fd in self.fds:
            os.close(fd)
