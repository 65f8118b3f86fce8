"""Distinguishes a build failure caused by the host from one caused by the source."""

import os
import tempfile
from pathlib import Path

from kxlab.build import logs
from kxlab.cache import walk_directory
from kxlab.errors import HostError

_MIN_FREE_BYTES = 64 * 1024


def check_host_failure(log: str, output_directory: Path) -> None:
    """Raise HostError if the command that wrote `log` may have failed because of the machine."""
    if line := logs.find_host_fault(log):
        raise HostError(f"the machine failed during a build: {line.strip()}")
    # A tool deletes the file that it could not finish, so the disk may have some space again.
    sizes = [item.stat(follow_symlinks=False).st_size for item in walk_directory(output_directory)]
    check_disk_space(output_directory, 2 * max(sizes, default=0))


def check_disk_space(directory: Path, required_bytes: int = 0) -> None:
    """Raise HostError unless a file of `required_bytes` can be created in `directory`.

    An allocation, unlike statvfs, also meets quotas, the inode limit and `ulimit -f`.
    """
    try:
        with tempfile.TemporaryFile(dir=directory) as file:
            os.posix_fallocate(file.fileno(), 0, max(required_bytes, _MIN_FREE_BYTES))
    except OSError as error:
        raise HostError(
            f"the machine failed during a build: {directory}: {error.strerror}",
            "Free some disk space, for example with `kxlab cache --clear`, or set KXLAB_CACHE.",
        ) from error
