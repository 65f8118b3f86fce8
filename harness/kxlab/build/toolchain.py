"""Finds a target's toolchain, and the make variables that select it."""

import os
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from kxlab import process
from kxlab.build.compiler_identity import (
    get_compiler_identity,
    hash_programs,
    list_compiler_programs,
)
from kxlab.cache import compute_digest
from kxlab.config.architecture import Arch, get_arch
from kxlab.errors import HostError, InputError

MIN_HOST_GCC_VERSION = 16

# The programs that kbuild runs with LLVM=1.
_LLVM_PROGRAMS = (
    "clang",
    "ld.lld",
    *(f"llvm-{name}" for name in ("ar", "nm", "objcopy", "objdump", "readelf", "strip")),
)


@dataclass(frozen=True)
class Toolchain:
    version: str  # the first line of --version
    identity: str  # changes when the compiler, the assembler or the linker does
    make_variables: tuple[str, ...]  # for make
    directories: tuple[Path, ...]
    cflags: tuple[str, ...]  # they reduce compile time and do not change the code
    addr2line: Path
    nm: Path


def parse_compiler(name: str) -> tuple[str, str]:
    """The family, and the version suffix with its dash."""
    if match := re.fullmatch(r"(gcc|clang|llvm)(-\d+(?:\.\d+)*)?", name):
        return match[1], match[2] or ""
    raise InputError(
        f"unknown compiler {name!r}", "Use gcc, clang or llvm, or a version like clang-19."
    )


def explain_unsupported_compiler(arch: Arch, cc: str) -> str:
    if parse_compiler(cc)[0] != "gcc" and not arch.kernel.clang:
        return f"the kernel does not support clang on {arch.name}"
    return ""


@cache
def find_host_compiler() -> Path:
    """The GCC that builds kxlab's own C23 programs for this machine."""
    for name in ("gcc", f"gcc-{MIN_HOST_GCC_VERSION}"):
        if (path := shutil.which(name)) and _get_major_version(path) >= MIN_HOST_GCC_VERSION:
            return Path(path).absolute()
    raise HostError(
        f"kxlab needs GCC {MIN_HOST_GCC_VERSION} or later on the PATH, "
        f"as gcc or gcc-{MIN_HOST_GCC_VERSION}",
        "See docs/install.md.",
    )


def get_userland_compiler_identity(arch: Arch) -> str:
    """The part of a cache key that stands for the compiler of `arch`'s guest programs."""
    return get_compiler_identity(process.find_program(arch.userland.cc))


@cache
def find_toolchain(arch_name: str, cc: str) -> Toolchain:
    arch = get_arch(arch_name)
    prefix = arch.kernel.cross_compile
    family, kbuild_host_compiler = parse_compiler(cc)[0], _find_kbuild_host_compiler()
    llvm_variables = []
    if family == "llvm":
        suffix = _find_llvm_suffix(cc)
        compiler, *binutils = (process.find_program(name + suffix) for name in _LLVM_PROGRAMS)
        llvm_variables = [f"LLVM={suffix or 1}"]
    else:
        # GNU binutils link for clang too, so that the compiler is all that differs.
        binutils = [process.find_program(f"{prefix}{name}") for name in ("as", "ld")]
        compiler = _find_compiler(prefix, cc)
    cflags = ["-pipe"]
    if family == "gcc":
        cflags.append("--param=ggc-min-heapsize=262144")
    variables = (
        f"ARCH={arch.kernel.arch}",
        f"CROSS_COMPILE={Path(prefix + 'x').name[:-1]}",
        f"CC={compiler if compiler.name == 'gcc' else compiler.name}",
        f"HOSTCC={kbuild_host_compiler}",
        *llvm_variables,
        *arch.kernel.make_variables,
    )
    # A wrapper's driver may be anywhere. cc1 is reached through the driver's installation prefix.
    drivers = [path for path in list_compiler_programs(compiler) if path.name not in ("cc1", "as")]
    programs = (compiler, *binutils, *drivers, kbuild_host_compiler)
    directories = [path.parent for program in programs for path in (program, program.resolve())]
    if family != "gcc":
        directories += _find_gcc_installation(compiler)
    return Toolchain(
        version=process.run_command([compiler, "--version"]).text.partition("\n")[0],
        identity=compute_digest(
            get_compiler_identity(compiler),
            get_compiler_identity(kbuild_host_compiler),
            hash_programs(binutils),
        ),
        make_variables=variables,
        directories=tuple(dict.fromkeys(directories)),
        cflags=tuple(cflags),
        nm=process.find_program(f"{prefix}nm"),
        addr2line=process.find_program(f"{prefix}addr2line"),
    )


def find_newest_compiler(arch: Arch, family: str) -> str:
    """The `cc` name of the host's newest gcc or clang for `arch`, or `family` if it has none."""
    prefix = arch.kernel.cross_compile
    versions = list(_find_major_versions(f"{prefix}gcc" if family == "gcc" else family).values())
    # The native gcc may be newer than the one with the prefix. A prefix with a directory is the
    # user's choice of toolchain.
    if family == "gcc" and os.sep not in prefix:
        versions += [
            version
            for program, version in _find_major_versions("gcc").items()
            if version > max(versions, default=0)
            and _get_target_cpu(program) == _get_target_cpu(f"{prefix}gcc")
        ]
    return f"{family}-{max(versions)}" if versions else family


@cache
def _find_major_versions(stem: str) -> frozendict[str, int]:
    """The major version of each installed program named `stem` or `stem`-N."""
    stem_directory, stem_name = os.path.split(stem)
    pattern = re.compile(rf"{re.escape(stem_name)}-(\d+)")
    versions = {}
    for directory in [stem_directory] if stem_directory else os.get_exec_path():
        for match in filter(None, map(pattern.fullmatch, _list_file_names(directory))):
            if path := shutil.which(f"{stem}-{match[1]}"):
                versions[path] = int(match[1])
    if (path := shutil.which(stem)) and (version := _get_major_version(path)):
        versions[path] = version
    return frozendict(versions)


@cache
def _list_file_names(directory: str) -> tuple[str, ...]:
    with suppress(OSError):
        return tuple(os.listdir(directory))
    return ()


def _find_compiler(prefix: str, cc: str) -> Path:
    """The program for `cc`. One of the requested version need not have it in its name."""
    family, suffix = parse_compiler(cc)
    stem = f"{prefix}gcc" if family == "gcc" else family
    if suffix and not shutil.which(stem + suffix):
        for name in (family + suffix, stem, family):
            path = shutil.which(name)
            if not path or not f"-{_get_version(path)}.".startswith(f"{suffix}."):
                continue
            if family == "clang" or _get_target_cpu(path) == _get_target_cpu(f"{prefix}gcc"):
                return Path(path).absolute()
        raise HostError(
            f"{stem}{suffix} is not installed",
            "Install it, or give another --cc. `kxlab doctor` shows the default compilers.",
        )
    return process.find_program(stem + suffix)


def _find_llvm_suffix(cc: str) -> str:
    """The suffix, such as "-19" or "", with which every program of LLVM is installed for `cc`."""
    requested_suffix = parse_compiler(cc)[1]
    if requested_suffix:
        clang_name = _find_compiler("", f"clang{requested_suffix}").name
        suffixes = [clang_name.removeprefix("clang")]
    else:
        versions = sorted(set(_find_major_versions("clang").values()), reverse=True)
        suffixes = ["", *(f"-{version}" for version in versions)]
    missing_programs = {
        suffix: [name + suffix for name in _LLVM_PROGRAMS if not shutil.which(name + suffix)]
        for suffix in suffixes
    }
    for suffix, names in missing_programs.items():
        if not names:
            return suffix
    suffix = suffixes[0]
    raise HostError(
        f"--cc {cc} needs {', '.join(missing_programs[suffix])}",
        f"Debian's and Ubuntu's packages are clang{suffix}, lld{suffix} and llvm{suffix}.",
    )


def _find_gcc_installation(clang: Path) -> list[Path]:
    """The program directory of the GCC that `clang` is configured with, and fails without."""
    output = process.run_command([clang, "-v"], check=False).stderr
    prefixes = re.findall(r"Selected GCC installation: (.*)/lib\d*/gcc/", output)
    return [Path(os.path.normpath(prefix), "bin") for prefix in prefixes]


def _find_kbuild_host_compiler() -> Path:
    """The distribution's gcc: it matches libelf and OpenSSL, and is the same for every --cc."""
    return process.find_program(shutil.which("gcc", path="/usr/bin") or "gcc")


@cache
def _get_version(compiler: str) -> str:
    # clang ignores the first option, and GCC ignores the second.
    return process.run_command(
        [compiler, "-dumpfullversion", "-dumpversion"], check=False
    ).text.strip()


def _get_major_version(compiler: str) -> int:
    major = _get_version(compiler).partition(".")[0]
    return int(major) if major.isdecimal() else 0


@cache
def _get_target_cpu(compiler: str) -> str:
    """The first part of the compiler's target triple, or of its name if it is not installed."""
    installed = shutil.which(compiler)
    triple = (
        process.run_command([compiler, "-dumpmachine"]).text if installed else Path(compiler).name
    )
    return triple.partition("-")[0]
