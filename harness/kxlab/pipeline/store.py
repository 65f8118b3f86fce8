"""Where results go: --out, or a directory in the cache. The link `latest` names the last one."""

import fcntl
import os
import re
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from kxlab import output
from kxlab.cache import LATEST_NAME, RUNS_NAME, get_default_cache_root, prepare_root, remove_tree
from kxlab.errors import require_utf8
from kxlab.model.result import Result, encode_result

MAX_RETAINED_RUNS = 30
_RUN_NAME = re.compile(r"\d{8}-\d{6}-[a-z0-9_]{8}")


def accept_output_directory(option: str) -> Path:
    """The directory for a command whose --out is `option`, locked and with no earlier verdict.

    A command calls this before it validates anything, so that an error leaves no stale pass.
    """
    try:
        if option:
            directory = Path(option).absolute()
            require_utf8(str(directory))
            output.create_directory(directory)
            output.lock_directory(directory)
            output.remove_verdict(directory)
    finally:
        (prepare_root(get_default_cache_root()) / LATEST_NAME).unlink(missing_ok=True)
    if not option:
        directory = create_run_directory()
    _update_latest_link(directory)
    return directory


def create_run_directory() -> Path:
    """A new directory in the cache, locked against removal until this process exits."""
    runs_directory = prepare_root(get_default_cache_root()) / RUNS_NAME
    runs_directory.mkdir(exist_ok=True)
    earlier_runs = sorted(
        path for path in runs_directory.iterdir() if _RUN_NAME.fullmatch(path.name)
    )
    for run_directory in earlier_runs[:-MAX_RETAINED_RUNS]:
        with suppress(OSError):
            _remove_if_idle(run_directory)
    directory = tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=runs_directory)
    fcntl.flock(os.open(directory, os.O_RDONLY), fcntl.LOCK_SH)
    return Path(directory)


def _remove_if_idle(directory: Path) -> None:
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        remove_tree(directory)
    finally:
        os.close(descriptor)


def prepare_output_directory(output_directory: Path) -> None:
    """Create `output_directory`, and remove any earlier run's verdict from it."""
    output.create_directory(output_directory)
    output.remove_verdict(output_directory)


def publish_result(result: Result, output_directory: Path) -> None:
    _update_latest_link(output_directory)
    output.write_file(output_directory, output.RESULT_NAME, encode_result(result))


def _update_latest_link(directory: Path) -> None:
    root = prepare_root(get_default_cache_root())
    link = root / f".latest-{os.urandom(4).hex()}"
    link.symlink_to(directory)
    link.replace(root / LATEST_NAME)
