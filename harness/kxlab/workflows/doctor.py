"""Checks the host's prerequisites. Each tool is executed, since an installed one may not work."""

import platform
import re
import shlex
import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from kxlab import process
from kxlab.build import sandbox
from kxlab.build.toolchain import (
    MIN_HOST_GCC_VERSION,
    find_host_compiler,
    find_newest_compiler,
    find_toolchain,
)
from kxlab.cache import Cache
from kxlab.config.architecture import Arch, get_arch
from kxlab.errors import HostError
from kxlab.model.base import Record
from kxlab.rootfs import apt, buildroot
from kxlab.source.resolution import DISTRIBUTION_TARBALL

_PROGRAMS = ("make", "gcc", "flex", "bison", "bc", "perl", "cpio", "rsync", "xz", "git", "bsdtar")
_HEADERS = ("gelf.h", "openssl/opensslv.h")
_COMMAND_TIMEOUT = 60  # seconds
_SOURCE_HINT = f"Give --tree, or put a Linux 6.12 tarball at {DISTRIBUTION_TARBALL}."


class HostCheck(Record, frozen=True):
    name: str
    ok: bool
    detail: str
    packages: tuple[str, ...] = ()  # what to install if it is not ok
    advice: str = ""  # what to do if no package helps
    required: bool = True


class Diagnosis(Record, frozen=True):
    groups: dict[str, list[HostCheck]]  # "host", then each architecture
    advice: list[str]

    @property
    def ready(self) -> bool:
        return all(c.ok or not c.required for checks in self.groups.values() for c in checks)


def diagnose_host(arches: Sequence[Arch], cache: Cache) -> Diagnosis:
    distribution_ids = _read_distribution_ids()
    if not shutil.which("setpriv"):  # every other program is started through it
        groups = {"host": [HostCheck("setpriv", False, "not installed", ("util-linux",))]}
    else:
        with ThreadPoolExecutor() as pool:
            checks = {arch.name: pool.submit(_check_arch_tools, arch, cache) for arch in arches}
            groups = {
                "host": [
                    *_check_host_tools(),
                    _check_version("sparse", "sparse", ("sparse",)),
                    _check_bubblewrap(),
                    _check_source_tarball(distribution_ids),
                    _check_buildroot_tools(),
                ]
            }
            groups |= {name: future.result() for name, future in checks.items()}
    failed_checks = [check for checks in groups.values() for check in checks if not check.ok]
    return Diagnosis(groups, create_advice(failed_checks, distribution_ids))


def create_advice(failed_checks: Sequence[HostCheck], distribution_ids: Sequence[str]) -> list[str]:
    """Advice for `failed_checks`. `distribution_ids` is os-release's ID, then its ID_LIKE."""
    advice = list(dict.fromkeys(check.advice for check in failed_checks if check.advice))
    packages = list(dict.fromkeys(name for check in failed_checks for name in check.packages))
    if not packages:
        return advice
    if not {"debian", "ubuntu"} & set(distribution_ids):
        return [
            "kxlab knows only Debian's and Ubuntu's packages. Install what is lacking yourself, "
            "or use the Containerfile in kxlab's repository; see docs/install.md.",
            *advice,
        ]
    # The host's own C library is libc6-dev, and a cross copy of it would shadow that.
    native_cross_libc = (
        f"libc6-dev-{_try_command(['dpkg', '--print-architecture']).text.strip()}-cross"
    )
    names = shlex.join(
        dict.fromkeys("libc6-dev" if name == native_cross_libc else name for name in packages)
    )
    command = f"sudo apt-get satisfy --no-install-recommends {names}"
    return [f"To install what is lacking:\n  sudo apt-get update && {command}", *advice]


def _read_distribution_ids() -> list[str]:
    with suppress(OSError):
        release = platform.freedesktop_os_release()
        return [release["ID"], *release.get("ID_LIKE", "").split()]
    return ["unknown"]


def _try_command(argv: process.Argv, input_text: str = "") -> process.CompletedProcess:
    try:
        return process.run_command(
            argv, input_bytes=input_text.encode(), check=False, timeout=_COMMAND_TIMEOUT
        )
    except HostError as error:
        return process.CompletedProcess(127, b"", str(error))


def _describe_failure(completed: process.CompletedProcess) -> str:
    return completed.stderr.partition("\n")[0] or f"failed with status {completed.status}"


def _check_version(name: str, program: str, packages: tuple[str, ...]) -> HostCheck:
    completed = _try_command([program, "--version"])
    if completed.status:
        return HostCheck(name, False, _describe_failure(completed), packages)
    version_match = re.search(r"\d+\.\d+(\.\d+)?", completed.text)
    return HostCheck(name, True, f"{program} {version_match[0]}" if version_match else program)


def _check_host_tools() -> list[HostCheck]:
    packages = apt.read_package_list("packages.txt")
    missing_programs = [program for program in _PROGRAMS if not shutil.which(program)]
    missing_headers = [
        header
        for header in _HEADERS
        if _try_command(["gcc", "-fsyntax-only", "-xc", "-"], f"#include <{header}>\n").status
    ]
    return [
        # The package cannot be imported by an older interpreter.
        HostCheck("Python", True, platform.python_version()),
        _check_host_compiler(),
        HostCheck(
            "programs", not missing_programs, " ".join(missing_programs or _PROGRAMS), packages
        ),
        HostCheck("headers", not missing_headers, " ".join(missing_headers or _HEADERS), packages),
    ]


def _check_host_compiler() -> HostCheck:
    try:
        compiler = find_host_compiler()
    except HostError as error:
        advice = (
            f"Install GCC {MIN_HOST_GCC_VERSION}. In a checkout, `ci/just setup` installs it from "
            "the distribution, or with micromamba from conda-forge; see docs/install.md."
        )
        return HostCheck("host GCC", False, str(error), advice=advice)
    program = "#include <stdio.h>\nconstexpr int end_of_file = EOF;\n"
    completed = _try_command([compiler, "-std=c23", "-fsyntax-only", "-xc", "-"], program)
    if completed.status:
        advice = f"{compiler} must compile C23 with the C library's headers."
        return HostCheck("host GCC", False, _describe_failure(completed), advice=advice)
    return _check_version("host GCC", str(compiler), ())


def _check_bubblewrap() -> HostCheck:
    check = _check_version("sandbox", "bwrap", ("bubblewrap",))
    try:
        if check.ok:
            sandbox.require_sandbox()
    except HostError as error:
        return HostCheck("sandbox", False, str(error), advice=error.hint)
    return check


def _check_buildroot_tools() -> HostCheck:
    if missing_programs := buildroot.find_missing_programs():
        detail = f"{' '.join(missing_programs)}; needed only for --rootfs buildroot"
        return HostCheck("Buildroot", False, detail, missing_programs, required=False)
    return HostCheck("Buildroot", True, "has the programs that it needs")


def _check_source_tarball(distribution_ids: Sequence[str]) -> HostCheck:
    if DISTRIBUTION_TARBALL.is_file():
        return HostCheck("source", True, str(DISTRIBUTION_TARBALL))
    detail = f"{DISTRIBUTION_TARBALL}; not needed with a tree of your own"
    if distribution_ids[0] == "debian":
        return HostCheck("source", False, detail, ("linux-source-6.12",), required=False)
    return HostCheck("source", False, detail, advice=_SOURCE_HINT, required=False)


def _check_arch_tools(arch: Arch, cache: Cache) -> list[HostCheck]:
    object_checks = [
        _check_object_compiler(each, family)
        for each in (arch, *map(get_arch, arch.compile_with))
        for family in each.compile_compilers
    ]
    if not arch.is_bootable:
        return object_checks
    qemu = _check_version("QEMU", arch.qemu.program, arch.packages)
    return [
        _check_version("compiler", f"{arch.kernel.cross_compile}gcc", arch.packages),
        _check_static_libc(arch, cache),
        qemu,
        *([_check_qemu_plugins(arch)] if qemu.ok else []),
        *object_checks,
    ]


def _check_object_compiler(arch: Arch, family: str) -> HostCheck:
    """Check the toolchain that the compile check selects for `arch` and `family`."""
    try:
        toolchain = find_toolchain(arch.name, find_newest_compiler(arch, family))
    except HostError as error:
        # clang uses the binutils that the package of the architecture's gcc depends on.
        packages = (*arch.packages[:1], *(["clang"] if family == "clang" else []))
        variable = f"KXLAB_{arch.name.upper()}_CROSS_COMPILE"
        advice = "" if arch.packages else f"Set {variable} to the prefix of a toolchain."
        return HostCheck("objects", False, f"{arch.name}: {error}", packages, advice)
    return HostCheck("objects", True, f"{arch.name}: {toolchain.version}")


def _check_static_libc(arch: Arch, cache: Cache) -> HostCheck:
    program = '#include <stdio.h>\nint main(void) { return puts(""); }\n'
    with cache.create_scratch_directory() as directory:
        completed = _try_command(
            [arch.userland.cc, "-static", "-xc", "-", "-o", directory / "try"], program
        )
    detail = _describe_failure(completed) if completed.status else f"links with {arch.userland.cc}"
    return HostCheck("static libc", completed.status == 0, detail, arch.packages)


def _check_qemu_plugins(arch: Arch) -> HostCheck:
    # Only a QEMU with plugin support prints "could not load plugin".
    command = [arch.qemu.program, "-machine", "none", "-display", "none", "-plugin", "/dev/null"]
    completed = _try_command(command)
    if "could not load plugin" in completed.stderr.lower():
        return HostCheck("QEMU plugins", True, "supported")
    advice = "Set KXLAB_QEMU_DIR to the directory of a QEMU that was built with --enable-plugins."
    return HostCheck("QEMU plugins", False, _describe_failure(completed), advice=advice)
