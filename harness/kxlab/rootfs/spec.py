"""The requested root filesystem, and the prepared one."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from kxlab.model.base import Record

ROOTFS_NAMES = ("builtin", "busybox", "debian", "buildroot")

type ProgressReporter = Callable[[str], None]  # takes the name of the stage that begins


class RootSpec(Record, frozen=True):
    name: str = "builtin"  # one of NAMES, or a path in which {arch} is the architecture's name
    packages: tuple[str, ...] = ()
    buildroot: str = ""  # the user's Buildroot source directory


@dataclass(frozen=True)
class RootFilesystem:
    name: str
    key: str  # a hash of the contents
    cpio: Path | None = None  # newc, uncompressed and padded, so that another can follow it
    directory: Path | None = None  # the same files unpacked, for Debian only
    size: int = 0  # bytes that the files occupy in the guest's memory
