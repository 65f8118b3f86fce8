"""A minimal Debian rootfs. Packages are unpacked without running their maintainer scripts."""

import re
import stat
from pathlib import Path

import msgspec

from kxlab.cache import Cache, compute_digest
from kxlab.config.architecture import ROOTFS_DIRECTORY, Arch
from kxlab.errors import HostError, InputError
from kxlab.model.base import Record
from kxlab.rootfs import apt, archive, store
from kxlab.rootfs.spec import ProgressReporter, RootFilesystem, RootSpec
from kxlab.rootfs.tree import FileTree

_USR_MERGED_DIRECTORIES = ("bin", "sbin", "lib", "lib64")
# apt would read a final "-" as "remove".
_PACKAGE_NAME = re.compile(r"[a-z0-9][a-z0-9+.-]*[a-z0-9+]")
_NOT_INSTALLABLE = re.compile("Unable to locate|no installation candidate|Unable to correct")


class _DebianConfiguration(Record, frozen=True):
    packages: tuple[str, ...]
    excluded_prefixes: tuple[str, ...] = msgspec.field(name="without")
    directories: tuple[str, ...] = msgspec.field(name="folders")
    copies: frozendict[str, str]
    links: frozendict[str, str]
    files: frozendict[str, str]


def validate_spec(spec: RootSpec) -> None:
    for package in spec.packages:
        if not _PACKAGE_NAME.fullmatch(package.lower()):
            raise InputError(f"{package!r} is not the name of a Debian package")


def check_packages(spec: RootSpec, arch: Arch, cache: Cache) -> None:
    """Raise InputError unless apt can install `spec.packages`. Only the index is downloaded."""
    packages = _list_packages(spec, _load_configuration())

    def simulate_installation(_: Path) -> None:
        with cache.create_scratch_directory() as scratch_directory:
            _run_installation(scratch_directory, arch, packages, "--simulate")

    key = compute_digest(apt.get_debian_suite(), arch.userland.debian, packages)
    cache.ensure_entry("roots", f"checked-{key}", simulate_installation)


def prepare_rootfs(
    spec: RootSpec, arch: Arch, cache: Cache, report_progress: ProgressReporter
) -> RootFilesystem:
    validate_spec(spec)
    configuration = _load_configuration()
    packages = _list_packages(spec, configuration)

    def populate_tree(tree: FileTree) -> None:
        report_progress("fetching Debian's packages")
        # Create the merged-/usr symlinks first, so that package paths resolve through them.
        for name in _USR_MERGED_DIRECTORIES:
            tree.add_entry(f"usr/{name}", stat.S_IFDIR | 0o755)
            tree.add_entry(name, stat.S_IFLNK | 0o777, f"usr/{name}".encode())
        with cache.create_scratch_directory() as scratch_directory:
            _run_installation(scratch_directory, arch, packages, "--download-only")
            for deb in sorted(scratch_directory.glob("archives/*.deb")):
                try:
                    archive.read_from_command(
                        tree, ["dpkg-deb", "--fsys-tarfile", deb], archive.read_tar
                    )
                except InputError as error:
                    raise InputError(f"cannot add {deb.name} to the rootfs: {error}") from error
        _configure_tree(tree, configuration)

    key_inputs = (apt.get_debian_suite(), arch.userland.debian, packages, configuration)
    return store.ensure_rootfs(spec.name, key_inputs, cache, populate_tree, unpack=True)


def _load_configuration() -> _DebianConfiguration:
    text = (ROOTFS_DIRECTORY / "debian.toml").read_bytes()
    return msgspec.toml.decode(text, type=_DebianConfiguration)


def _list_packages(spec: RootSpec, configuration: _DebianConfiguration) -> list[str]:
    return sorted({*configuration.packages, *map(str.lower, spec.packages)})


def _run_installation(directory: Path, arch: Arch, packages: list[str], mode_option: str) -> None:
    client = apt.AptClient(directory, apt.find_debian_archive(), arch.userland.debian)
    completed = client.run_apt_get("install", mode_option, "--", *packages)
    if completed.status:
        message = f"cannot get Debian's packages for {arch.name}: {apt.extract_errors(completed)}"
        if _NOT_INSTALLABLE.search(completed.stderr):
            raise InputError(message, "--package takes the names of packages in Debian's main.")
        raise HostError(
            message,
            f"Set {apt.MIRROR_VARIABLE} for another mirror, or {apt.SUITE_VARIABLE} for a release.",
        )


def _configure_tree(tree: FileTree, configuration: _DebianConfiguration) -> None:
    """Apply `configuration` in place of maintainer scripts. No packaged file is overwritten."""
    tree.files = {
        name: inode
        for name, inode in tree.files.items()
        if not name.startswith(configuration.excluded_prefixes)
        # Device nodes cannot be unpacked without root, and the guest mounts devtmpfs.
        and not (stat.S_ISCHR(inode.mode) or stat.S_ISBLK(inode.mode))
    }
    copies = {name: tree.find_inode(source) for name, source in configuration.copies.items()}
    additions = [
        *((name, stat.S_IFDIR | 0o755, b"") for name in configuration.directories),
        *((name, stat.S_IFREG | 0o644, tree.read_contents(i)) for name, i in copies.items() if i),
        *(
            (name, stat.S_IFLNK | 0o777, target.encode())
            for name, target in configuration.links.items()
        ),
        *(
            (name, stat.S_IFREG | 0o644, text.encode())
            for name, text in configuration.files.items()
        ),
    ]
    for name, mode, data in additions:
        if tree.find_inode(name, follow=False) is None:
            tree.add_entry(name, mode, data)
