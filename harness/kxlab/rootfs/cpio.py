"""The newc cpio format, which is that of an initramfs."""

import posixpath
import re
import stat
from collections.abc import Iterable, Mapping
from io import BytesIO
from itertools import chain
from pathlib import PurePosixPath
from typing import IO, NamedTuple

TRAILER = "TRAILER!!!"
MAGICS = (b"070701", b"070702")  # without and with checksums
HEADER_SIZE = 110
_HEADER = re.compile(rb"07070[12]" + rb"([0-9a-fA-F]{8})" * 13)
_BLOCK_SIZE = 512


class Header(NamedTuple):
    """An entry's fields, in the order in which they are stored."""

    inode_number: int = 0
    mode: int = 0
    uid: int = 0
    gid: int = 0
    link_count: int = 1
    mtime: int = 0
    file_size: int = 0
    device_major: int = 0
    device_minor: int = 0
    rdev_major: int = 0
    rdev_minor: int = 0
    name_size: int = 0  # with the final NUL
    checksum: int = 0


def parse_header(data: bytes) -> Header | None:
    """None unless `data` is exactly one header."""
    match = _HEADER.fullmatch(data)
    return Header(*(int(field, 16) for field in match.groups())) if match else None


def write_archive(
    output: IO[bytes], entries: Iterable[tuple[str, Header, bytes]], *, uppercase: bool = False
) -> None:
    """Write each name, header and contents, and then the trailer. The sizes are filled in."""
    for name, header, data in chain(entries, [(TRAILER, Header(), b"")]):
        path = name.encode(errors="surrogateescape") + b"\0"
        fields = header._replace(file_size=len(data), name_size=len(path))
        digits = b"".join(b"%08x" % (field & 0xFFFFFFFF) for field in fields)
        for block in (MAGICS[0] + (digits.upper() if uppercase else digits) + path, data):
            output.write(block)
            output.write(bytes(-len(block) % 4))


def pack_executables(files: Mapping[str, bytes]) -> bytes:
    """An archive of `files`, by relative path, and their directories, all with mode 755.

    It has the bytes that `cpio -o -H newc --reproducible` writes on ext4.
    """
    directories = {str(parent) for name in files for parent in PurePosixPath(name).parents[:-1]}
    entries = []
    for inode_number, name in enumerate(sorted({*directories, *files})):
        if name in files:
            entries.append((name, Header(inode_number, stat.S_IFREG | 0o755), files[name]))
        else:
            link_count = 2 + sum(posixpath.dirname(other) == name for other in directories)
            entries.append(
                (name, Header(inode_number, stat.S_IFDIR | 0o755, link_count=link_count), b"")
            )
    archive = BytesIO()
    write_archive(archive, entries, uppercase=True)
    return archive.getvalue() + bytes(-archive.tell() % _BLOCK_SIZE)
