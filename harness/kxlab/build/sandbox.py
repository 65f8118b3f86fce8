"""Runs the programs of a source tree, which are untrusted, in a bubblewrap sandbox."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from kxlab import process
from kxlab.build import build_accelerators
from kxlab.errors import HostError
from kxlab.source.store import SourceOverlay

SOURCE_MOUNT_POINT, OUTPUT_MOUNT_POINT = Path("/kxlab/src"), Path("/kxlab/out")

_SYSTEM_DIRECTORIES = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/nix/store")
# /tmp is a tmpfs, and make buffers a command's output there until the command exits.
MAX_TMP_BYTES = 2 * 2**30
_MIN_BUBBLEWRAP_VERSION = (0, 7)  # for --size
_SYSTEM_CONFIG_PATHS = ("/etc/alternatives", "/etc/ld.so.cache")


@dataclass(frozen=True)
class Sandbox:
    """A read-only source tree, a writable output directory, and the system's programs."""

    source: SourceOverlay  # has overlay files only if `enabled`
    output_directory: Path
    enabled: bool = True
    toolchain_directories: tuple[Path, ...] = ()  # first on the PATH
    writable: bool = True
    accelerator_directory: Path | None = None

    @property
    def source_mount_point(self) -> Path:
        return SOURCE_MOUNT_POINT if self.enabled else self.source.lower_directory

    @property
    def output_mount_point(self) -> Path:
        return OUTPUT_MOUNT_POINT if self.enabled else self.output_directory

    @property
    def search_path(self) -> str:
        return ":".join(dict.fromkeys([*map(str, self.toolchain_directories), "/usr/bin", "/bin"]))

    def wrap_command(self, argv: Sequence[str | Path]) -> list[str | Path]:
        """The command that runs `argv` in the output directory."""
        # A compiler on the PATH may be ccache, whose cache directory is not mounted.
        variables = [f"PATH={self.search_path}", "CCACHE_DISABLE=1"]
        inner_command: list[str | Path] = ["env", "-C", self.output_mount_point, *variables, *argv]
        if not self.enabled:
            return inner_command
        mounts: list[str | Path] = []
        for directory in self.toolchain_directories:
            if not directory.is_relative_to("/usr"):
                mounts += _list_toolchain_mounts(directory)
        if self.accelerator_directory:
            mounts += [
                "--ro-bind",
                self.accelerator_directory,
                build_accelerators.MOUNT_POINT,
                "--setenv",
                "LD_PRELOAD",
                build_accelerators.PRELOAD_LIBRARY,
            ]
        mounts += ["--ro-bind", self.source.lower_directory, SOURCE_MOUNT_POINT]
        for path in self.source.paths:
            mounts += ["--ro-bind", self.source.upper_directory / path, SOURCE_MOUNT_POINT / path]
        mounts += [
            "--bind" if self.writable else "--ro-bind",
            self.output_directory,
            OUTPUT_MOUNT_POINT,
        ]
        return [*_create_bubblewrap_command(), *mounts, "--remount-ro", "/", "--", *inner_command]


def _list_toolchain_mounts(program_directory: Path) -> list[str | Path]:
    """Mount options for a toolchain's directories, but not its prefix, which may be $HOME."""
    prefix = program_directory.parent
    directories = [
        program_directory,
        *(prefix / name for name in ("lib", "lib64", "libexec", "include")),
    ]
    directories += prefix.glob("*-linux*/bin/..")
    return [
        argument
        for directory in directories
        for argument in ("--ro-bind-try", directory.resolve(), directory.resolve())
    ]


def _create_bubblewrap_command() -> list[str]:
    arguments = [
        "bwrap",
        "--unshare-all",
        "--die-with-parent",
        "--new-session",
        "--cap-drop",
        "ALL",
    ]
    arguments += ["--hostname", "kxlab"]
    for path in map(Path, _SYSTEM_DIRECTORIES + _SYSTEM_CONFIG_PATHS):
        if path.is_symlink() and str(path) in _SYSTEM_DIRECTORIES:
            arguments += ["--symlink", str(path.readlink()), str(path)]
        else:
            arguments += ["--ro-bind-try", str(path), str(path)]
    # If root is not remapped, a writable /proc would expose the host's sysctls.
    arguments += [
        "--proc",
        "/proc",
        "--remount-ro",
        "/proc",
        "--dev",
        "/dev",
        "--remount-ro",
        "/dev",
    ]
    return [*arguments, "--size", str(MAX_TMP_BYTES), "--tmpfs", "/tmp"]


@cache
def require_sandbox() -> None:
    """Raise HostError unless bubblewrap can create a sandbox on this host."""
    completed = process.run_command([*_create_bubblewrap_command(), "true"], check=False)
    if completed.status:
        _require_bubblewrap_version()
        raise HostError(
            f"bubblewrap cannot create a build sandbox on this host: {completed.stderr}",
            "On Ubuntu: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0\n"
            "Elsewhere, user.max_user_namespaces must be above 0, and a container needs "
            "--privileged.\n"
            "--unconfined builds without it: the patch's Makefiles then run with your privileges.",
        )


def _require_bubblewrap_version() -> None:
    output = process.run_command(["bwrap", "--version"], check=False).text
    version = re.search(r"(\d+)\.(\d+)\S*", output)
    if version and (int(version[1]), int(version[2])) < _MIN_BUBBLEWRAP_VERSION:
        minimum = ".".join(map(str, _MIN_BUBBLEWRAP_VERSION))
        raise HostError(
            f"bubblewrap {version[0]} is too old: kxlab needs {minimum} or later",
            f"Put bubblewrap {minimum} or later on the PATH, or use the Containerfile.",
        )
