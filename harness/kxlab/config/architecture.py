"""Architecture definitions, under arches/ or the user's config directory.

A bootable architecture has a directory. The others are tables of compile-only.toml.
"""

import os
from functools import cache
from pathlib import Path

import msgspec
import platformdirs

from kxlab.errors import InputError, suggest_name
from kxlab.user_text import read_user_text

DATA_DIRECTORY = Path(__file__).parents[1] / "data"
ROOTFS_DIRECTORY = DATA_DIRECTORY / "rootfs"


class _ArchTable(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    pass


class KernelSettings(_ArchTable, frozen=True, kw_only=True):
    arch: str  # make's ARCH=
    source: str  # its directory under arch/
    cross_compile: str
    targets: tuple[str, ...]  # for make
    image: str  # relative to the output directory
    dtb: tuple[str, ...] = ()  # the first that exists; kernel versions differ
    defconfig: str = "defconfig"
    clang: bool = True
    extra_sources: tuple[str, ...] = ()  # its subdirectories in another directory under arch/
    make_variables: tuple[str, ...] = ()  # NAME=VALUE, in addition to ARCH


class Userland(_ArchTable, frozen=True, kw_only=True):
    cc: str
    compat_flags: tuple[str, ...] = ()  # for the 32-bit calls of arch_compat_syscall() in arch.h
    debian: str = ""  # Debian's name, if it is a release architecture
    virtme: str = ""  # virtme-ng's name, if it has one


class Qemu(_ArchTable, frozen=True, kw_only=True):
    program: str
    args: tuple[str, ...]
    cpu: str = ""  # under emulation
    console: str
    max_cpus: int
    smp: str = "{cpus}"
    spin_yields: str = ""  # an option with which busy-waits hand the emulator to the next vCPU
    park_at: int = 0  # free ROM for park.S, in which an old QEMU's secondary CPUs start
    memory: int = 256  # MiB
    max_memory: int = 4096
    append: str = ""
    smoke_shift: int = 4  # a small kernel's instruction takes 2^this ns in a two-CPU smoke boot
    path_append: str = ""  # kernel parameters that shorten the boot that counts the paths
    delay_loops: int = 0  # per second; lets an interactive boot skip delay calibration
    kvm_host: str = ""  # `uname -m` of a host that can run it under KVM
    kvm_args: tuple[str, ...] = ()
    kvm_append: str = ""  # added to `append` under KVM; may contain {host_timer_khz}


class Code(_ArchTable, frozen=True, kw_only=True):
    machine: int  # ELF's number for it, in kernels and in programs
    page_size: int = 4096
    call: str  # matches objdump's line for a direct call or jump
    retry: str = ""  # in hex: the 4-byte return from a trap, where traps are part of hot paths
    firmware: str = ""  # in hex, "START:END" of code that runs only during boot, and is not traced
    fill: str = ""  # matches, in hex, one instruction that the tools pad code with
    return_offset: int = 1  # subtracted from an address in a call trace, to get into the call
    trap_offset: int = 0  # subtracted from the program counter of a WARN or a BUG, likewise
    # Matches, in hex, two instructions that the linker makes one if their target is near enough.
    far_call: str = ""


class SyncCore(_ArchTable, frozen=True, kw_only=True):
    supported: bool = True
    explicit: bool = False  # False: the return from an exception serialises
    opcodes: str = ""  # matches the serialising instruction's bytes, in hex
    instruction: str = ""  # its name, for reports
    deferred: bool = False  # a CPU that ran another mm flushes on switching back
    # Guest facts under which the explicit instruction is skipped.
    unless: frozendict[str, str] = frozendict()
    note: str = ""  # why there is nothing to prove


class PostLockSwitch(_ArchTable, frozen=True, kw_only=True):
    present: bool = False
    unless: tuple[str, ...] = ()  # Kconfig options under which it is not defined
    work: str = ""  # matches the bytes of the instruction that does its work
    note: str = ""  # what that instruction does, or why it is out of reach


class Arch(_ArchTable, frozen=True, kw_only=True):
    name: str = ""
    directory: str = msgspec.field(name="folder", default="")
    aliases: tuple[str, ...] = ()
    default: bool = False
    order: int = 100
    wide: bool = False  # whether each run on it also gets a kernel with the profile `wide`
    packages: tuple[str, ...] = ()  # Debian's and Ubuntu's; the first is the kernel's compiler
    compile_with: tuple[str, ...] = ()  # the architectures that it adds to the compile check
    compile_compilers: tuple[str, ...] = ("gcc",)  # the compiler families of that check
    kernel: KernelSettings
    userland: Userland
    qemu: Qemu
    code: Code
    sync_core: SyncCore = SyncCore(supported=False)
    post_lock_switch: PostLockSwitch = PostLockSwitch()

    @property
    def is_bootable(self) -> bool:
        """If false, `userland`, `qemu` and `code` are empty."""
        return bool(self.qemu.program)

    def get_file_path(self, name: str) -> Path:
        return Path(self.directory) / name


class _CompileOnlyEntry(_ArchTable, frozen=True, kw_only=True):
    aliases: tuple[str, ...] = ()
    packages: tuple[str, ...] = ()
    compile_compilers: tuple[str, ...] = ("gcc",)
    cross_compile: str
    clang: bool = False
    extra_sources: tuple[str, ...] = ()
    make_variables: tuple[str, ...] = ()


def list_arch_directories() -> list[Path]:
    """The search path for architectures and profiles. A later directory has priority."""
    user_directory = (
        os.environ.get("KXLAB_ARCHES") or platformdirs.user_config_path("kxlab") / "arches"
    )
    return [(DATA_DIRECTORY / "arches").resolve(), Path(user_directory).absolute()]


@cache
def load_arches() -> dict[str, Arch]:
    """The bootable architectures."""
    files = {
        file.parent.name.lower(): file
        for directory in list_arch_directories()
        for file in directory.glob("*/arch.toml")
    }
    arches = sorted(map(_load_arch, files.values()), key=lambda arch: (arch.order, arch.name))
    return {arch.name: arch for arch in arches}


@cache
def load_compile_only_arches() -> dict[str, Arch]:
    """The compile-only architectures, except those for which the user defined a bootable one."""
    files = [directory / "compile-only.toml" for directory in list_arch_directories()]
    return {
        name.lower(): _create_compile_only_arch(name.lower(), entry, file.parent)
        for file in files
        if file.is_file()
        for name, entry in _decode_file(file, dict[str, _CompileOnlyEntry]).items()
        if name.lower() not in load_arches()
    }


def list_default_arches() -> list[Arch]:
    return [arch for arch in load_arches().values() if arch.default]


def get_arch(spelling: str) -> Arch:
    """The bootable or compile-only architecture with the name or alias `spelling`."""
    # A user's architecture is often a copy of a bundled one, including its aliases. Bundled
    # architectures sort last, so that they keep their aliases.
    bundled_directory = list_arch_directories()[0]
    bootable_arches = sorted(
        load_arches().values(), key=lambda arch: (bundled_directory / arch.name).is_dir()
    )
    arches = [*load_compile_only_arches().values(), *bootable_arches]
    arches_by_name = {alias.lower(): arch for arch in arches for alias in arch.aliases}
    arches_by_name |= {arch.name: arch for arch in arches}
    requested_name = spelling.strip().lower()
    if requested_name not in arches_by_name:
        raise InputError(
            f"unknown architecture {spelling!r}",
            suggest_name(requested_name, load_arches(), aliases=arches_by_name),
        )
    return arches_by_name[requested_name]


def require_bootable(arch: Arch) -> None:
    if not arch.is_bootable:
        raise InputError(
            f"{arch.name} is a compile-only architecture: kxlab cannot build or boot its kernel",
            f"Use `kxlab run --check compile --arch {arch.name}`, "
            f"or one of {', '.join(load_arches())}.",
        )


def find_arches_for_path(path: str) -> list[Arch]:
    """The architectures whose directory holds `path`, which is relative to the source root.

    The innermost directory decides: arch/x86/um/ belongs to um, and not to x86_64.
    """
    arches_by_directory: dict[str, list[Arch]] = {}
    for arch in (*load_arches().values(), *load_compile_only_arches().values()):
        for source in (arch.kernel.source, *arch.kernel.extra_sources):
            if path.startswith(f"arch/{source}/"):
                arches_by_directory.setdefault(source, []).append(arch)
    return arches_by_directory.get(max(arches_by_directory, key=len, default=""), [])


def parse_arches(names: list[str]) -> list[Arch]:
    """The architectures that `names` specify. "all" expands to the default architectures."""
    arches = [
        arch
        for name in names
        for arch in (list_default_arches() if name.strip().lower() == "all" else [get_arch(name)])
    ]
    return list({arch.name: arch for arch in arches}.values())


def _decode_file[T](file: Path, value_type: type[T]) -> T:
    try:
        return msgspec.toml.decode(read_user_text(file), type=value_type)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise InputError(f"{file}: {error}") from error


def _get_override(arch_name: str, variable: str, default: str) -> str:
    return os.environ.get(f"KXLAB_{arch_name.upper()}_{variable}") or default


def _load_arch(file: Path) -> Arch:
    arch, name = _decode_file(file, Arch), file.parent.name.lower()
    replace = msgspec.structs.replace
    prefix = _get_override(name, "CROSS_COMPILE", arch.kernel.cross_compile)
    qemu = os.path.join(os.environ.get("KXLAB_QEMU_DIR", ""), arch.qemu.program)
    return replace(
        arch,
        name=name,
        directory=str(file.parent),
        kernel=replace(arch.kernel, cross_compile=prefix),
        userland=replace(arch.userland, cc=_get_override(name, "USER_CC", arch.userland.cc)),
        qemu=replace(arch.qemu, program=_get_override(name, "QEMU", qemu)),
    )


def _create_compile_only_arch(name: str, entry: _CompileOnlyEntry, parent_directory: Path) -> Arch:
    return Arch(
        name=name,
        directory=str(parent_directory / name),
        aliases=entry.aliases,
        packages=entry.packages,
        compile_compilers=entry.compile_compilers,
        kernel=KernelSettings(
            arch=name,
            source=name,
            cross_compile=_get_override(name, "CROSS_COMPILE", entry.cross_compile),
            targets=(),
            image="",
            clang=entry.clang,
            extra_sources=entry.extra_sources,
            make_variables=entry.make_variables,
        ),
        userland=Userland(cc=""),
        qemu=Qemu(program="", args=(), console="", max_cpus=0),
        code=Code(machine=0, call=""),
    )
