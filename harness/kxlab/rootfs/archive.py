"""Reads a cpio, a tar or a directory into a FileTree. libarchive detects the format."""

import stat
import tarfile
import tempfile
from collections.abc import Callable
from io import BytesIO
from pathlib import Path
from typing import IO

from kxlab import process
from kxlab.errors import InputError
from kxlab.rootfs import cpio
from kxlab.rootfs.tree import MAX_PATH, FileTree, Inode, decode_path, encode_path, read_exactly

_MAX_PADDING = 1 << 20
_TAR_KINDS = {
    tarfile.DIRTYPE: stat.S_IFDIR,
    tarfile.SYMTYPE: stat.S_IFLNK,
    tarfile.CHRTYPE: stat.S_IFCHR,
    tarfile.BLKTYPE: stat.S_IFBLK,
    tarfile.FIFOTYPE: stat.S_IFIFO,
}

type ArchiveReader = Callable[[FileTree, IO[bytes]], None]


def load_archive(tree: FileTree, path: Path) -> None:
    # newc is parsed directly, because conversion to tar loses the contents of its hard links.
    tar_command = ["bsdtar", "-cf", "-", "--format", "gnutar"]
    if path.is_dir():
        read_from_command(
            tree, [*tar_command, "--uid", "0", "--gid", "0", "-C", path, "."], read_tar
        )
    elif _read_magic(path) in cpio.MAGICS:
        read_from_command(tree, ["bsdcat", path], _read_newc)
    else:
        read_from_command(tree, [*tar_command, f"@{path}"], read_tar)
    if not tree.files:
        raise InputError("the archive or directory contains no files")


def extract_archive(path: Path, directory: Path) -> None:
    """Extract the archive at `path` into `directory`, which must not exist.

    bsdtar refuses a name that leaves `directory`, by itself or through a link. Without owners and
    exact permissions, nothing becomes setuid on the host.
    """
    directory.mkdir()
    options = ["--no-same-owner", "--no-same-permissions"]
    process.run_command(
        ["bsdtar", "-xf", path, *options, "-C", directory], env={"LC_ALL": "C.UTF-8"}
    )


def read_from_command(tree: FileTree, argv: process.Argv, reader: ArchiveReader) -> None:
    """Run `argv`, and read the archive on its standard output into `tree` with `reader`."""
    with (
        tempfile.TemporaryFile() as stderr_file,
        process.spawn_process(argv, env={"LC_ALL": "C.UTF-8"}, stderr=stderr_file) as child,
    ):
        assert child.stdout
        try:
            reader(tree, child.stdout)
            child.stdout.read(_MAX_PADDING)
            child.stdout.close()
            error_message = f"{argv[0]} failed" if child.wait() else ""
        except tarfile.TarError as error:
            error_message = str(error)
        if error_message:
            stderr_file.seek(0)
            raise InputError(
                stderr_file.read(500).decode(errors="replace").strip() or error_message
            )


def read_tar(tree: FileTree, stream: IO[bytes]) -> None:
    with tarfile.open(fileobj=stream, mode="r|") as tar:
        for member in tar:
            if member.islnk():
                link_target = tree.find_inode(member.linkname, follow=False)
                if link_target is None:
                    raise InputError(f"{member.name!r} is a hard link to a missing file")
                tree.add_inode(member.name, link_target)
                continue
            mode = _TAR_KINDS.get(member.type, stat.S_IFREG) | stat.S_IMODE(member.mode)
            inode = Inode(mode, member.uid, member.gid, (member.devmajor, member.devminor))
            if member.issym():
                target = encode_path(member.linkname)
                tree.store_contents(inode, BytesIO(target), len(target))
            elif contents := tar.extractfile(member):
                tree.store_contents(inode, contents, member.size)
            tree.add_inode(member.name, inode)


def _read_magic(path: Path) -> bytes:
    with process.spawn_process(["bsdcat", path], stderr=process.DEVNULL) as child:
        assert child.stdout
        return child.stdout.read(6)


def _read_newc(tree: FileTree, stream: IO[bytes]) -> None:
    """Read concatenated newc archives from `stream`, as the kernel does."""
    hard_links: dict[tuple[int, int, int], Inode] = {}
    name = ""
    while first_word := _skip_padding(stream):
        header = cpio.parse_header(first_word + stream.read(cpio.HEADER_SIZE - len(first_word)))
        if not header or header.name_size > MAX_PATH + 1:
            raise InputError("invalid cpio header: corrupt data, or mixed compression formats")
        padded_name = read_exactly(
            stream, header.name_size + -(cpio.HEADER_SIZE + header.name_size) % 4
        )
        name = decode_path(padded_name.partition(b"\0")[0])
        if name == cpio.TRAILER:
            hard_links.clear()
            continue
        inode = Inode(header.mode, header.uid, header.gid, (header.rdev_major, header.rdev_minor))
        if stat.S_ISREG(header.mode) and header.link_count > 1:
            identity = (header.inode_number, header.device_major, header.device_minor)
            inode = hard_links.setdefault(identity, inode)
        if header.file_size:
            tree.store_contents(inode, stream, header.file_size)
            read_exactly(stream, -header.file_size % 4)
        tree.add_inode(name, inode)
    if name != cpio.TRAILER:
        raise InputError("the cpio archive has no trailer entry")


def _skip_padding(stream: IO[bytes]) -> bytes:
    """The first non-zero 4-byte word of `stream`, or b"" at its end."""
    for _ in range(_MAX_PADDING // 4):
        word = stream.read(4)
        if not word or any(word):
            return word
    raise InputError(f"the archive exceeds the limit of {_MAX_PADDING >> 20} MiB of padding")
