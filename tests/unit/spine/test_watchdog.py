"""Fake emulators that hang, crash or exceed the output limit are never reported as a clean boot."""

import os
import shlex
import sys
from contextlib import ExitStack

import pytest

from kxlab import process
from kxlab.errors import HostError
from kxlab.guest import watchdog
from kxlab.guest.console import Console
from kxlab.guest.watchdog import TerminationReason, run_emulator

START_RECORDS = "print_ktap 'KTAP version 1' 1..1 '# run one';"
END_RECORDS = "print_ktap 'ok 1 one' '# end tainted=0';"
LONG_TIMEOUT = 300


def run_fake_emulator(script, idle_timeout=LONG_TIMEOUT):
    console = Console(["one"])
    print_function = "print_ktap() { printf '[    0.100000] ktap: %s\\r\\n' \"$@\"; };"
    return run_emulator(["sh", "-c", print_function + script], console, idle_timeout), console


def test_a_guest_that_has_finished_is_not_waited_for():
    result, console = run_fake_emulator(f"{START_RECORDS} {END_RECORDS} sleep 1000")
    assert (result.termination_reason, console.find_problems()) == (TerminationReason.FINISHED, [])
    assert [(test.name, test.outcome) for test in console.results] == [("one", "pass")]


@pytest.mark.parametrize(
    ("script", "idle_timeout", "expected_reason"),
    [
        ("sleep 1000", 0.3, TerminationReason.IDLE_TIMEOUT),
        ("exec >&- 2>&-; sleep 1000", 0.3, TerminationReason.IDLE_TIMEOUT),
        ("while printf .; do sleep 0.05; done", 0.3, TerminationReason.IDLE_TIMEOUT),
        ("exit 0", LONG_TIMEOUT, TerminationReason.EXITED),
        (f"{START_RECORDS} print_ktap 'ok 1 one'", LONG_TIMEOUT, TerminationReason.EXITED),
        (f"{START_RECORDS} ulimit -c 0; kill -ABRT $$", LONG_TIMEOUT, TerminationReason.EXITED),
        (
            f"{START_RECORDS} echo 'Kernel panic - not syncing: x'; sleep 1000",
            LONG_TIMEOUT,
            TerminationReason.CRASHED,
        ),
        (
            "while echo 'WARNING: again'; do sleep 0.01; done",
            LONG_TIMEOUT,
            TerminationReason.CRASHED,
        ),
        ("yes", LONG_TIMEOUT, TerminationReason.OUTPUT_LIMIT),
        ("yes >&2", LONG_TIMEOUT, TerminationReason.OUTPUT_LIMIT),
        ("cat /dev/zero", LONG_TIMEOUT, TerminationReason.OUTPUT_LIMIT),
    ],
)
def test_an_unfinished_guest_has_the_expected_termination_reason(
    script, idle_timeout, expected_reason, monkeypatch
):
    monkeypatch.setattr(watchdog, "MAX_CONSOLE_BYTES", 100_000)
    result, console = run_fake_emulator(script, idle_timeout)
    assert (result.termination_reason, console.ended) == (expected_reason, False)


def test_continuous_output_reaches_the_total_timeout(monkeypatch):
    monkeypatch.setattr(watchdog, "_TOTAL_TIMEOUT_FACTOR", 0.001)
    assert (
        run_fake_emulator("while echo alive; do sleep 0.05; done")[0].termination_reason
        is TerminationReason.TOTAL_TIMEOUT
    )


@pytest.mark.parametrize(
    "script",
    [
        "kill -KILL $$",
        "echo 'qemu: terminating on signal 15 from pid 1' >&2",
        "echo \"qemu: cannot set up guest memory 'pc.ram'\" >&2; exit 1",
    ],
)
def test_an_emulator_terminated_by_the_host_raises_host_error(script):
    with pytest.raises(HostError):
        run_fake_emulator(START_RECORDS + script)


def test_guest_output_cannot_cause_a_host_error():
    assert (
        run_fake_emulator("echo 'No space left on device'")[0].termination_reason
        is TerminationReason.EXITED
    )


def test_invalid_utf8_does_not_affect_parsing():
    result, console = run_fake_emulator(
        rf"printf '\377\376\0\033[2J\n'; {START_RECORDS} print_ktap '# > \xff'; {END_RECORDS}"
    )
    assert (result.termination_reason, console.find_problems()) == (TerminationReason.FINISHED, [])
    assert console.outputs["one"] == b"\xff\n"


@pytest.mark.parametrize(
    "forged_command",
    [
        "print_ktap 'ok 1 one'",
        "print_ktap 'ok 2 two'",
        "print_ktap '# end tainted=0'",
        "print_ktap '# > [ 1.0] ktap: ok 1 one' '# > ktap: # end tainted=0'",
        "echo 'ok 1 one'",
    ],
)
def test_a_forged_line_does_not_hide_a_failure(forged_command):
    _, console = run_fake_emulator(
        f"{START_RECORDS} {forged_command}; print_ktap 'not ok 1 one # exit 1' '# end tainted=0'"
    )
    assert console.find_problems() or console.results[0].outcome == "fail"


# Four processes pass one token through a ring of pipes, like QEMU and its file server threads.
PIPE_RING_PROGRAM = """
import os, time
ring = [os.pipe() for _ in range(4)]
index = 2 * bool(os.fork()) + bool(os.fork())
if index == 3:
    os.write(ring[0][1], b"x")
for _ in range(60):
    os.read(ring[index][0], 1)
    deadline = time.process_time() + 0.002
    while time.process_time() < deadline:
        pass
    os.write(ring[(index + 1) % 4][1], b"x")
"""
BUSY_LOOP = "while :; do :; done"


@pytest.fixture
def busy_cpu_prefix():
    """Yield a command prefix that pins a program to a CPU shared with seven busy loops."""
    taskset_command = ["taskset", "-c", str(max(os.sched_getaffinity(0)))]
    with ExitStack() as exit_stack:
        for _ in range(7):
            exit_stack.enter_context(
                process.spawn_process([*taskset_command, "sh", "-c", BUSY_LOOP])
            )
        yield shlex.join(taskset_command)


def test_run_queue_wait_does_not_count_towards_the_idle_timeout(busy_cpu_prefix):
    """PIPE_RING_PROGRAM uses 0.5 s of CPU time and about 4 s of wall-clock time."""
    ring_command = shlex.join([sys.executable, "-IS", "-c", PIPE_RING_PROGRAM])
    result, _ = run_fake_emulator(
        f"{START_RECORDS} {busy_cpu_prefix} {ring_command}; {END_RECORDS}", idle_timeout=1.5
    )
    assert result.termination_reason is TerminationReason.FINISHED


def test_a_spinning_guest_on_a_busy_cpu_reaches_the_idle_timeout(busy_cpu_prefix):
    busy_loops = f"for cpu in 1 2 3; do {busy_cpu_prefix} sh -c '{BUSY_LOOP}' & done; wait"
    assert (
        run_fake_emulator(START_RECORDS + busy_loops, idle_timeout=0.2)[0].termination_reason
        is TerminationReason.IDLE_TIMEOUT
    )


def test_io_wait_does_not_count_towards_the_idle_timeout(tmp_path):
    """posix_spawn blocks in uninterruptible sleep, like disk I/O, until the FIFO is opened."""
    os.mkfifo(pipe := tmp_path / "pipe")
    file_actions = f"[(os.POSIX_SPAWN_OPEN, 9, {str(pipe)!r}, os.O_RDONLY, 0)]"
    blocking_program = (
        f"import os; os.posix_spawn('/bin/true', ['true'], {{}}, file_actions={file_actions})"
    )
    blocking_command = shlex.join([sys.executable, "-IS", "-c", blocking_program])
    result, _ = run_fake_emulator(
        f"{START_RECORDS} (sleep 3; : > {pipe}) & {blocking_command}; {END_RECORDS}",
        idle_timeout=1.5,
    )
    assert result.termination_reason is TerminationReason.FINISHED
