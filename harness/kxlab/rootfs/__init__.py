"""Prepares the root filesystem to which kxlab's guest programs are added."""

from collections.abc import Iterable

from kxlab import process
from kxlab.cache import Cache
from kxlab.config.architecture import ROOTFS_DIRECTORY, Arch
from kxlab.errors import InputError
from kxlab.rootfs import buildroot, busybox, debian, file
from kxlab.rootfs.spec import ROOTFS_NAMES, ProgressReporter, RootFilesystem, RootSpec

__all__ = [
    "ROOTFS_NAMES",
    "RootFilesystem",
    "RootSpec",
    "check_packages",
    "explain_unavailable",
    "get_kernel_options",
    "prepare_rootfs",
    "validate_spec",
]

_DISTRIBUTIONS = ("debian", "buildroot")


def get_kernel_options(spec: RootSpec) -> str:
    """Kconfig lines that the userland needs beyond arches/guest.config."""
    if spec.name not in _DISTRIBUTIONS:
        return ""
    return (ROOTFS_DIRECTORY / "userland.config").read_text()


def explain_unavailable(spec: RootSpec, arch: Arch) -> str:
    """Why the rootfs `spec` is unavailable for `arch`, or "" if it is available."""
    if spec.name == "debian" and not arch.userland.debian:
        return f"Debian has no release for {arch.name}"
    if spec.name == "buildroot" and buildroot.find_defconfig(arch) is None:
        return f"there is no Buildroot defconfig for {arch.name}"
    return ""


def validate_spec(spec: RootSpec, arches: Iterable[Arch]) -> None:
    """Raise InputError if `spec` is invalid for any of `arches`, before anything is built."""
    if spec.packages and spec.name not in _DISTRIBUTIONS:
        raise InputError("--package needs --rootfs debian or --rootfs buildroot")
    if spec.buildroot and spec.name != "buildroot":
        raise InputError("--buildroot needs --rootfs buildroot")
    if spec.name == "debian":
        debian.validate_spec(spec)
    elif spec.name == "buildroot":
        buildroot.validate_spec(spec)
    elif spec.name not in ROOTFS_NAMES:
        for arch in arches:
            file.validate_spec(spec, arch)


def check_packages(spec: RootSpec, arch: Arch, cache: Cache) -> None:
    """Raise InputError if the distribution lacks one of `spec.packages`. This takes seconds."""
    if not spec.packages or explain_unavailable(spec, arch):
        return
    if spec.name == "debian":
        debian.check_packages(spec, arch, cache)
    else:
        buildroot.check_packages(spec, arch, cache)


def prepare_rootfs(
    spec: RootSpec,
    arch: Arch,
    cache: Cache,
    job_server: process.JobServer,
    report_progress: ProgressReporter = lambda _: None,
) -> RootFilesystem:
    """Build the rootfs or load it from `cache`. The caller must not hold a `job_server` slot."""
    if reason := explain_unavailable(spec, arch):
        raise InputError(reason)
    match spec.name:
        case "builtin":
            return RootFilesystem(spec.name, key=spec.name)
        case "busybox":
            return busybox.prepare_rootfs(arch, cache, job_server, report_progress)
        case "debian":
            return debian.prepare_rootfs(spec, arch, cache, report_progress)
        case "buildroot":
            return buildroot.prepare_rootfs(spec, arch, cache, job_server, report_progress)
        case _:
            return file.prepare_rootfs(spec, arch, cache)
