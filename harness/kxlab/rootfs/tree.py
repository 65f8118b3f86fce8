"""A rootfs that is never extracted on the host: an index, and a spool file for the contents."""

import posixpath
import stat
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from io import BytesIO
from typing import IO

from kxlab.errors import InputError
from kxlab.rootfs import cpio

MAX_BYTES = 1 << 30
MAX_ENTRIES = 200_000
MAX_PATH = 4095
_PREFIX_SIZE = 20  # up to and including an ELF header's e_machine
_PAGE_SIZE = 4096
_CHUNK_SIZE = 1 << 20
_MAX_SYMLINKS = 40


@dataclass(eq=False)
class Inode:
    """Shared by hard links. In an archive, any one of the links may carry the contents."""

    mode: int
    uid: int = 0
    gid: int = 0
    device: tuple[int, int] = (0, 0)
    size: int = 0
    offset: int = 0  # in the spool
    prefix: bytes = b""  # the first bytes of a file, or the target of a symbolic link


class FileTree:
    """If `spool` is None, only the index is stored, which suffices to validate a rootfs."""

    def __init__(self, spool: IO[bytes] | None = None) -> None:
        self.files: dict[str, Inode] = {}
        self._spool = spool
        self._byte_count = self._entry_count = 0

    def add_inode(self, name: str, inode: Inode) -> None:
        """Add `inode` at `name`, resolving symlinks in its parent directories as the guest does."""
        self._entry_count += 1
        if max(self._entry_count, len(self.files)) > MAX_ENTRIES:
            raise InputError(f"the rootfs has more than {MAX_ENTRIES:,} entries (the limit)")
        if len(name) > MAX_PATH or ".." in name.split("/"):
            raise InputError(f"the entry {name[:200]!r} is not a path inside the root")
        path = self.resolve_path(name, follow=stat.S_ISDIR(inode.mode))
        # The kernel silently drops an entry whose parent directory is not in the archive.
        parent = posixpath.dirname(path)
        while parent and parent not in self.files:
            self.files[parent] = Inode(stat.S_IFDIR | 0o755)
            parent = posixpath.dirname(parent)
        if path:
            self.files[path] = inode

    def store_contents(self, inode: Inode, source: IO[bytes], size: int) -> None:
        """Store the next `size` bytes of `source` as the contents of `inode`."""
        self._byte_count += size
        if self._byte_count > MAX_BYTES:
            raise InputError(f"the rootfs unpacks to more than {MAX_BYTES >> 20} MiB (the limit)")
        inode.size, inode.offset = size, self._spool.seek(0, 2) if self._spool else 0
        for start in range(0, size, _CHUNK_SIZE):
            chunk = read_exactly(source, min(_CHUNK_SIZE, size - start))
            if not start:
                inode.prefix = chunk[: MAX_PATH if stat.S_ISLNK(inode.mode) else _PREFIX_SIZE]
            if self._spool:
                self._spool.write(chunk)

    def add_entry(self, name: str, mode: int, data: bytes = b"") -> None:
        inode = Inode(mode)
        self.store_contents(inode, BytesIO(data), len(data))
        self.add_inode(name, inode)

    def read_contents(self, inode: Inode) -> bytes:
        assert self._spool
        self._spool.seek(inode.offset)
        return self._spool.read(inode.size)

    def find_inode(self, name: str, *, follow: bool = True) -> Inode | None:
        return self.files.get(self.resolve_path(name, follow=follow))

    def resolve_path(self, name: str, *, follow: bool) -> str:
        """Resolve the symlinks in `name`. The last component is resolved only if `follow`."""
        pending_parts, path, symlink_count = _split_reversed(name), "", 0
        while pending_parts:
            part = pending_parts.pop()
            next_path = posixpath.dirname(path) if part == ".." else posixpath.join(path, part)
            inode = self.files.get(next_path)
            if inode and stat.S_ISLNK(inode.mode) and (pending_parts or follow):
                symlink_count += 1
                if symlink_count > _MAX_SYMLINKS:
                    raise InputError(f"the symbolic links to {name!r} form a loop")
                pending_parts += _split_reversed(decode_path(inode.prefix))
                next_path = "" if inode.prefix.startswith(b"/") else path
            path = next_path
        return path

    def compute_memory_size(self) -> int:
        """The guest memory in bytes that the files occupy, each rounded up to whole pages."""
        return sum(-(-inode.size // _PAGE_SIZE) * _PAGE_SIZE for inode in set(self.files.values()))

    def write_cpio(self, output: IO[bytes]) -> None:
        """Write a reproducible newc archive, independent of insertion order and timestamps."""
        cpio.write_archive(output, self._iterate_entries())

    def _iterate_entries(self) -> Iterator[tuple[str, cpio.Header, bytes]]:
        link_counts = Counter(self.files.values())
        inode_numbers: dict[Inode, int] = {}
        for name, inode in sorted(self.files.items()):
            data = (
                b""
                if inode in inode_numbers and stat.S_ISREG(inode.mode)
                else self.read_contents(inode)
            )
            inode_number = inode_numbers.setdefault(inode, len(inode_numbers) + 1)
            link_count = link_counts[inode] if stat.S_ISREG(inode.mode) else 1
            major, minor = inode.device
            header = cpio.Header(
                inode_number,
                inode.mode,
                inode.uid,
                inode.gid,
                link_count,
                rdev_major=major,
                rdev_minor=minor,
            )
            yield name, header, data


def read_exactly(source: IO[bytes], size: int) -> bytes:
    data = source.read(size)
    if len(data) != size:
        raise InputError("the archive is truncated within an entry")
    return data


def decode_path(name: bytes) -> str:
    return name.decode(errors="surrogateescape")


def encode_path(name: str) -> bytes:
    return name.encode(errors="surrogateescape")


def _split_reversed(name: str) -> list[str]:
    return [part for part in reversed(name.split("/")) if part not in ("", ".")]
