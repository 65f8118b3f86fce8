"""Helpers for building BusyBox and Buildroot: a logged make, and a check of the final .config."""

import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path

from kxlab import process
from kxlab.errors import HostError

_SETTING = re.compile(r"^(?:(\w+)=(.*?)|# (\w+) is not set)\s*$", re.MULTILINE)
_TAIL_LINES = 25


def run_make(
    arguments: process.Argv,
    name: str,
    log_directory: Path,
    *,
    env: Mapping[str, str] | None = None,
    pass_fds: tuple[int, ...] = (),
    stdin: process.Stream = process.DEVNULL,
    handle_line: Callable[[str], None] = lambda _: None,
) -> None:
    """Run make with `arguments`. Its log, in `log_directory`, is deleted on success."""
    # Builds of the same `name` can run concurrently, for other packages or in another process.
    log_path = log_directory / f"{name}-{os.urandom(4).hex()}.log"
    with (
        log_path.open("wb", buffering=0) as log_file,
        process.spawn_process(
            ["make", *arguments], env=env, stdin=stdin, pass_fds=pass_fds
        ) as child,
    ):
        assert child.stdout
        for line in child.stdout:
            log_file.write(line)
            handle_line(line.decode(errors="replace"))
        status = child.wait()
    if status:
        tail = "\n".join(log_path.read_text(errors="replace").splitlines()[-_TAIL_LINES:])
        raise HostError(f"{name} failed to build:\n{tail}", f"The full log is {log_path}.")
    log_path.unlink()


def parse_config(text: str) -> dict[str, str]:
    return {
        set_name or unset_name: value if set_name else "n"
        for set_name, value, unset_name in _SETTING.findall(text)
    }


def find_dropped_symbols(requested_config: str, config_path: Path) -> list[str]:
    """The symbols in `requested_config` that have a different value in `config_path`."""
    final_values = parse_config(config_path.read_text())
    return [
        name
        for name, value in parse_config(requested_config).items()
        if final_values.get(name, "n") != value
    ]
