"""Any number of named locks between processes, on one file descriptor.

Each name is hashed to one byte of a file. Open file description locks on those bytes conflict
between any two LockFile objects, in one process too, and are released when the process dies.
"""

import fcntl
import hashlib
import os
import struct
from pathlib import Path
from typing import Self

_FLOCK = struct.Struct("hhqqi0q")  # struct flock: type, whence, start, length, pid


class LockFile:
    """Holds its locks until it is closed."""

    def __init__(self, path: Path) -> None:
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        os.close(self._descriptor)
        self._descriptor = -1

    def try_lock(self, name: str, *, exclusive: bool) -> bool:
        """Acquire the lock `name` without blocking. Returns False on a conflict."""
        offset = int.from_bytes(hashlib.sha256(os.fsencode(name)).digest()[:7])
        lock_type = fcntl.F_WRLCK if exclusive else fcntl.F_RDLCK
        request = _FLOCK.pack(lock_type, os.SEEK_SET, offset, 1, 0)
        try:
            fcntl.fcntl(self._descriptor, fcntl.F_OFD_SETLK, request)
        except BlockingIOError:
            return False
        return True
