"""A rootfs that Buildroot builds from the bundled BR2_EXTERNAL tree."""

import os
import re
import shutil
import stat
from collections.abc import Callable
from pathlib import Path

from kxlab import process
from kxlab.cache import (
    Cache,
    compute_digest,
    compute_directory_digest,
    compute_sha256,
    walk_directory,
)
from kxlab.config.architecture import ROOTFS_DIRECTORY, Arch
from kxlab.errors import HostError, InputError
from kxlab.rootfs import apt, file, kbuild, release, store
from kxlab.rootfs.spec import ProgressReporter, RootFilesystem, RootSpec
from kxlab.rootfs.tree import FileTree
from kxlab.user_text import read_user_text

_PACKAGE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_-]*")
_UNSAFE_IN_PATH = re.compile(r"[\s@:$#%]")
# As in ">>> busybox 1.37.0 Building". A local package has no version, and TERM adds escape codes.
_STEP_LINE = re.compile(r"\S*>>> (?P<package>[\w.+-]+) \S* (?P<step>Downloading|Building)\b")
# Build outputs and version control data in a Buildroot directory.
NON_SOURCE_ENTRIES = (".git", "dl", "output")


def find_defconfig(arch: Arch) -> Path | None:
    """The buildroot.config in the directory of `arch`, or else the bundled defconfig, if any."""
    bundled_defconfig = ROOTFS_DIRECTORY / "buildroot" / "configs" / f"kxlab_{arch.name}_defconfig"
    return next(
        (
            path
            for path in (arch.get_file_path("buildroot.config"), bundled_defconfig)
            if path.is_file()
        ),
        None,
    )


def validate_spec(spec: RootSpec) -> None:
    for package in spec.packages:
        if not _PACKAGE_NAME.fullmatch(package):
            raise InputError(f"{package!r} is not the name of a Buildroot package")
    if directory := _get_user_directory(spec):
        if not all((directory / name).is_file() for name in ("Makefile", "package/pkg-generic.mk")):
            raise InputError(
                f"{directory} is not a Buildroot directory",
                "--buildroot takes Buildroot's source. For a finished image, use --rootfs FILE.",
            )
        _check_path(directory, "Move the Buildroot directory.")


def find_missing_programs() -> tuple[str, ...]:
    """The programs that Buildroot needs and the host lacks. Each name is a Debian package's too."""
    names = apt.read_package_list("buildroot-packages.txt")
    return tuple(name for name in names if not shutil.which(name))


def check_packages(spec: RootSpec, arch: Arch, cache: Cache) -> None:
    """Raise InputError unless Buildroot offers `spec.packages`. Only the config is resolved."""
    build = _BuildrootBuild(spec, arch, cache)

    def resolve_config(_: Path) -> None:
        with cache.create_scratch_directory() as work_directory:
            build.configure_tree(work_directory)

    cache.ensure_entry("roots", f"checked-{compute_digest(build.get_key_inputs())}", resolve_config)


def prepare_rootfs(
    spec: RootSpec,
    arch: Arch,
    cache: Cache,
    job_server: process.JobServer,
    report_progress: ProgressReporter,
) -> RootFilesystem:
    validate_spec(spec)
    build = _BuildrootBuild(spec, arch, cache)

    def report_step(line: str) -> None:
        if match := _STEP_LINE.match(line):
            report_progress(f"Buildroot: {match['step'].lower()} {match['package']}")

    def populate_tree(tree: FileTree) -> None:
        with cache.create_scratch_directory() as work_directory, job_server.acquire_slot():
            report_progress("configuring Buildroot")
            build.configure_tree(work_directory)
            build.run_make(work_directory, "all", handle_line=report_step)
            try:
                file.load_rootfs(tree, work_directory / "output" / "images" / "rootfs.cpio", arch)
            except InputError as error:
                raise HostError(f"Buildroot produced no usable image: {error}") from error

    return store.ensure_rootfs(spec.name, build.get_key_inputs(), cache, populate_tree)


class _BuildrootBuild:
    """Buildroot's source and the requested config, for one architecture."""

    def __init__(self, spec: RootSpec, arch: Arch, cache: Cache) -> None:
        self._arch, self._cache = arch, cache
        self._user_directory = _get_user_directory(spec)
        self._release = release.load_pinned_release()
        self._package_symbols = sorted(set(map(_get_package_symbol, spec.packages)))
        defconfig = find_defconfig(arch)
        assert defconfig
        package_lines = [f"{symbol}=y" for symbol in self._package_symbols]
        self._requested_config = "\n".join([read_user_text(defconfig), *package_lines, ""])
        self._download_directory = Path(
            os.environ.get("BR2_DL_DIR") or cache.root / "buildroot-dl"
        ).absolute()

    def get_key_inputs(self) -> tuple[str, ...]:
        input_digest = compute_directory_digest(
            ROOTFS_DIRECTORY / "buildroot", ROOTFS_DIRECTORY / "guest", Path(self._arch.directory)
        )
        source_digest = self._release.sha256
        if self._user_directory:
            source_digest = _compute_source_digest(self._user_directory)
        return self._arch.name, self._requested_config, input_digest, source_digest

    def configure_tree(self, work_directory: Path) -> None:
        """Resolve the config in `work_directory`. Raises an error unless it can be built."""
        _check_path(self._cache.root, "Set KXLAB_CACHE to another directory.")
        if names := " ".join(find_missing_programs()):
            raise HostError(
                f"Buildroot needs programs that are not installed: {names}",
                f"On Debian and Ubuntu: sudo apt-get install {names}",
            )
        _stage_files(work_directory, self._arch, self._requested_config)
        self.run_make(work_directory, f"BR2_DEFCONFIG={work_directory}/defconfig", "defconfig")
        config_path = work_directory / "output" / ".config"
        dropped_symbols = kbuild.find_dropped_symbols(self._requested_config, config_path)
        _check_dropped_symbols(dropped_symbols, self._package_symbols, self._arch)
        # Such a symbol survives, and selects BR2_LEGACY, which stops the build.
        if kbuild.parse_config(config_path.read_text()).get("BR2_LEGACY") == "y":
            suspects = ", ".join(self._package_symbols) or f"the defconfig for {self._arch.name}"
            raise InputError(
                f"Buildroot has removed or renamed an option in: {suspects}",
                "Its Config.in.legacy names the replacement, if there is one.",
            )

    def run_make(
        self,
        work_directory: Path,
        *arguments: str,
        handle_line: Callable[[str], None] = lambda _: None,
    ) -> None:
        source_directory = self._user_directory or release.fetch_release(
            self._release, self._download_directory, self._cache
        )
        directory_arguments = [
            "-C",
            str(source_directory),
            f"O={work_directory}/output",
            f"BR2_EXTERNAL={work_directory}/rootfs/buildroot",
        ]
        kbuild.run_make(
            [*directory_arguments, *arguments],
            f"buildroot-{self._arch.name}",
            self._cache.root,
            env=_build_environment(work_directory, self._download_directory),
            handle_line=handle_line,
        )


def _get_user_directory(spec: RootSpec) -> Path | None:
    return Path(os.path.expanduser(spec.buildroot)).resolve() if spec.buildroot else None


def _get_package_symbol(package: str) -> str:
    name = package.upper().replace("-", "_")
    return name if name.startswith("BR2_") else f"BR2_PACKAGE_{name}"


def _check_path(path: Path, hint: str) -> None:
    if match := _UNSAFE_IN_PATH.search(str(path)):
        raise InputError(f"Buildroot cannot work in {path}, which contains {match[0]!r}", hint)


def _stage_files(work_directory: Path, arch: Arch, requested_config: str) -> None:
    """Copy the bundled files into `work_directory`, whose path is valid for Buildroot."""
    for name in ("buildroot", "guest"):
        shutil.copytree(ROOTFS_DIRECTORY / name, work_directory / "rootfs" / name)
    shutil.copytree(arch.directory, work_directory / "arches" / arch.name)
    (work_directory / "defconfig").write_text(requested_config)


def _build_environment(work_directory: Path, download_directory: Path) -> dict[str, str]:
    # Buildroot rejects a PATH that contains whitespace or the current directory.
    path = [part for part in os.get_exec_path() if re.fullmatch(r"/\S*", part)]
    return {
        **apt.get_proxy_variables(),
        "PATH": os.pathsep.join(path),
        "HOME": str(work_directory),
        "BR2_DL_DIR": str(download_directory),
        # GNU tar's configure script refuses to run as root without it.
        "FORCE_UNSAFE_CONFIGURE": "1",
    }


def _check_dropped_symbols(
    dropped_symbols: list[str], package_symbols: list[str], arch: Arch
) -> None:
    if defconfig_symbols := [symbol for symbol in dropped_symbols if symbol not in package_symbols]:
        raise HostError(
            f"Buildroot dropped {', '.join(defconfig_symbols)} from the defconfig for {arch.name}",
            "The defconfigs are for Buildroot 2025.02, and their toolchains for x86_64 hosts.",
        )
    if dropped_symbols:
        raise InputError(
            f"Buildroot does not offer {', '.join(dropped_symbols)} for {arch.name}",
            "Check the name, and the `depends on` lines of the package's Config.in. "
            "--package also takes a BR2_ symbol that the package depends on.",
        )


def _compute_source_digest(directory: Path) -> str:
    top_level_paths = [
        top_level_path
        for top_level_path in directory.iterdir()
        if top_level_path.name not in NON_SOURCE_ENTRIES
    ]
    nested_paths = [
        Path(item.path)
        for top_level_path in top_level_paths
        if top_level_path.is_dir()
        for item in walk_directory(top_level_path)
    ]
    files = sorted(
        path for path in (*top_level_paths, *nested_paths) if stat.S_ISREG(path.lstat().st_mode)
    )
    return compute_digest(
        [(os.fsencode(path.relative_to(directory)), compute_sha256(path)) for path in files]
    )
