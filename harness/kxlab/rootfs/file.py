"""A user-supplied rootfs: a cpio archive, a tar archive or a directory."""

import os
import stat
import tempfile
from pathlib import Path

from elftools.elf.enums import ENUM_E_MACHINE

from kxlab.cache import Cache, compute_sha256
from kxlab.config.architecture import Arch, load_arches
from kxlab.errors import InputError, suggest_name
from kxlab.rootfs import archive, store
from kxlab.rootfs.spec import ROOTFS_NAMES, RootFilesystem, RootSpec
from kxlab.rootfs.tree import FileTree

# These programs are checked first for the architecture. Firmware may be for any processor.
_PREFERRED_PROGRAMS = ("bin/sh", "bin/busybox", "sbin/init", "init")
_MACHINE_NAMES = {number: name for name, number in ENUM_E_MACHINE.items()}


def validate_spec(spec: RootSpec, arch: Arch) -> None:
    load_rootfs(FileTree(), _resolve_path(spec, arch), arch)


def prepare_rootfs(spec: RootSpec, arch: Arch, cache: Cache) -> RootFilesystem:
    path = _resolve_path(spec, arch)
    key_inputs = (arch.name, _compute_content_digest(path, arch, cache))
    return store.ensure_rootfs(
        spec.name, key_inputs, cache, lambda tree: load_rootfs(tree, path, arch)
    )


def load_rootfs(tree: FileTree, path: Path, arch: Arch) -> None:
    """Read `path` into `tree`. Raise InputError if its programs are not for `arch`."""
    try:
        archive.load_archive(tree, path)
        machine = _detect_elf_machine(tree)
    except InputError as error:
        raise InputError(
            f"cannot use {path} as a root: {error}",
            "--rootfs takes a cpio or tar archive, plain or compressed, or a directory.",
        ) from error
    if machine and machine != arch.code.machine:
        matching_names = (a.name for a in load_arches().values() if a.code.machine == machine)
        actual_arch = next(matching_names, _MACHINE_NAMES.get(machine, f"ELF machine {machine}"))
        raise InputError(
            f"{path} is a root for {actual_arch}, not for {arch.name}",
            "Choose its architecture with --arch, or put {arch} in the path for one root each.",
        )


def _resolve_path(spec: RootSpec, arch: Arch) -> Path:
    path = Path(os.path.expanduser(spec.name.replace("{arch}", arch.name))).absolute()
    if not spec.name or not (os.path.isfile(path) or os.path.isdir(path)):
        raise InputError(
            f"unknown root {spec.name!r}: there is no file or directory {path}",
            f"{suggest_name(spec.name, ROOTFS_NAMES)} --rootfs also takes a path.",
        )
    return path


def _compute_content_digest(path: Path, arch: Arch, cache: Cache) -> str:
    if path.is_file():
        return compute_sha256(path)
    with (
        cache.create_scratch_directory() as scratch_directory,
        tempfile.TemporaryFile(dir=scratch_directory) as spool,
    ):
        tree = FileTree(spool)
        load_rootfs(tree, path, arch)
        with (scratch_directory / "root.cpio").open("wb") as output:
            tree.write_cpio(output)
        return compute_sha256(scratch_directory / "root.cpio")


def _detect_elf_machine(tree: FileTree) -> int:
    """The ELF e_machine of the programs in `tree`, or 0 if it has no ELF program."""
    programs = [
        inode
        for name, inode in tree.files.items()
        if stat.S_ISREG(inode.mode) and inode.mode & 0o111 and "firmware/" not in name
    ]
    for inode in (*map(tree.find_inode, _PREFERRED_PROGRAMS), *programs):
        if inode and inode.prefix.startswith(b"\x7fELF"):
            big_endian = inode.prefix[5:6] == b"\2"
            return int.from_bytes(inode.prefix[18:20], "big" if big_endian else "little")
    return 0
