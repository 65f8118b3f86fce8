"""Inspects the processes of a run that a test has started."""

import time
from contextlib import suppress
from pathlib import Path


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not (value := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return value


def list_descendants(pid):
    descendant_pids = []
    for task in Path(f"/proc/{pid}/task").glob("*"):
        with suppress(OSError):
            for child in map(int, (task / "children").read_text().split()):
                descendant_pids += [child, *list_descendants(child)]
    return descendant_pids


def read_command_line(pid):
    """Return the arguments of process `pid`, or [""] if it has exited."""
    with suppress(OSError):
        return Path(f"/proc/{pid}/cmdline").read_text().split("\0")
    return [""]


def read_program_name(pid):
    return read_command_line(pid)[0].rpartition("/")[2]
