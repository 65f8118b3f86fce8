"""Small root filesystems for tests, and an independent reader of kxlab's cpio archives."""

import os
import struct
import subprocess

from kxlab import process, rootfs
from kxlab.cache import Cache
from kxlab.config.architecture import get_arch

_ELF_MACHINES = {"x86_64": ("<", 62), "arm64": ("<", 183), "s390x": (">", 22)}


def create_elf_header(arch):
    """Return the ELF header of an executable for `arch`."""
    byte_order, machine = _ELF_MACHINES[arch]
    ident = b"\x7fELF\2" + (b"\1" if byte_order == "<" else b"\2")
    return ident.ljust(16, b"\0") + struct.pack(f"{byte_order}HH", 2, machine) + bytes(44)


def create_rootfs_directory(directory, arch="x86_64"):
    """Create a rootfs with a merged /usr, an absolute symlink, a hard link and a non-ASCII name."""
    (directory / "usr/bin").mkdir(parents=True)
    (directory / "bin").symlink_to("usr/bin")
    (directory / "usr/bin/busybox").write_bytes(create_elf_header(arch))
    (directory / "usr/bin/busybox").chmod(0o755)
    (directory / "usr/bin/sh").symlink_to("/usr/bin/busybox")
    (directory / "usr/bin/ls").hardlink_to(directory / "usr/bin/busybox")
    (directory / "café").write_text("odd")
    return directory


def prepare_rootfs(spec, cache_root=None, arch="x86_64"):
    job_server = process.JobServer(2)
    try:
        with Cache(cache_root) as cache:
            return rootfs.prepare_rootfs(spec, get_arch(arch), cache, job_server)
    finally:
        job_server.close()


def get_debian_environment(arch):
    """Select Debian 12 for s390x, because not every mirror has Debian 13 for it."""
    name = "KXLAB_DEBIAN_SUITE"
    return {name: os.environ.get(name, "bookworm")} if arch == "s390x" else {}


def unpack_rootfs(root_filesystem, directory):
    directory.mkdir()
    subprocess.run(["bsdtar", "-xf", root_filesystem.cpio, "-C", directory], check=True)
    return directory


def list_rootfs_paths(root_filesystem):
    return subprocess.check_output(["bsdtar", "-tf", root_filesystem.cpio], text=True).splitlines()
