"""Boots a kernel with virtme-ng, in a rootfs that contains none of the user's files."""

import importlib.metadata
import os
import platform
import shlex
import sys
from pathlib import Path

from kxlab import process
from kxlab.build import sandbox
from kxlab.cache import compute_digest
from kxlab.config.architecture import ROOTFS_DIRECTORY, Arch
from kxlab.errors import HostError
from kxlab.guest import programs, qemu
from kxlab.guest.plan import ExecutionMode
from kxlab.guest.session import LaunchCommand, LaunchParameters
from kxlab.rootfs import RootFilesystem
from kxlab.user_text import read_user_text

# The host directories to share, and the empty mount points that virtme-ng's init requires.
_SYSTEM_DIRECTORIES = ("bin", "etc", "lib", "lib32", "lib64", "opt", "sbin", "usr")
_MOUNT_POINTS = ("dev", "home", "proc", "root", "run", "sys", "tmp", "var", "var/log", "var/tmp")

# The rootfs is mounted at a fixed path, because virtme-ng does not quote paths for QEMU.
_ROOT_MOUNT_POINT = Path("/tmp/kxlab-root")
_KERNEL_PARAMETERS = (
    "root=/dev/root",  # a kernel without block devices requires the 9p mount tag
    # Without a cache, every program reads its C library from the host again, a page at a time.
    "rootflags=version=9p2000.L,trans=virtio,access=any,msize=512000,cache=loose",
    # Before 2.37, s390x's glibc searches hundreds of nonexistent directories for each library.
    "LD_HWCAP_MASK=0",
)
_MEMORY_MIB = 512


def get_version() -> str:
    try:
        return importlib.metadata.version("virtme-ng")
    except importlib.metadata.PackageNotFoundError:
        raise HostError(
            "virtme-ng is not installed", "Install kxlab with its extra: kxlab[virtme]."
        ) from None


def require_virtme() -> None:
    get_version()
    sandbox.require_sandbox()


def is_native(arch: Arch) -> bool:
    return arch.userland.virtme == platform.machine()


def create_host_rootfs() -> RootFilesystem:
    # The host's files can change at any time, so a random key prevents reuse of cached boots.
    return RootFilesystem("host", f"host-{os.urandom(8).hex()}", directory=Path("/"))


def get_kernel_options(arch: Arch) -> str:
    files = ROOTFS_DIRECTORY / "virtme.config", arch.get_file_path("virtme.config")
    return "".join(read_user_text(file) + "\n" for file in files if file.exists())


def create_virtme_launch(parameters: LaunchParameters) -> LaunchCommand:
    arch = parameters.kernel.configuration.arch
    files = {**parameters.files, "virtme": programs.read_script("virtme")}

    def populate_entry(directory: Path) -> None:
        programs.write_guest_files(directory, files)

    assert parameters.rootfs.directory
    kxlab_directory = (
        parameters.cache.ensure_entry(
            "initramfs", f"folder-{compute_digest(dict(files))}", populate_entry
        )
        / "kxlab"
    )
    # The PID namespace terminates QEMU when virtme-run exits, which would otherwise orphan it.
    bwrap_command = ["bwrap", "--unshare-all", "--die-with-parent", "--ro-bind", "/", "/"]
    bwrap_command += ["--dev", "/dev", "--proc", "/proc", "--tmpfs", "/tmp"]
    if parameters.plan.mode is ExecutionMode.KVM:
        bwrap_command += ["--dev-bind-try", qemu.KVM_DEVICE, qemu.KVM_DEVICE]
    # These directories may be under the host's /tmp, which the tmpfs hides.
    for directory in (
        Path(sys.prefix),
        parameters.cache.root,
        process.find_program(arch.qemu.program).parent,
    ):
        bwrap_command += [
            "--bind" if directory == parameters.cache.root else "--ro-bind",
            *[str(directory)] * 2,
        ]
    bwrap_command += _get_root_mount_arguments(parameters.rootfs.directory, kxlab_directory)
    command = [*bwrap_command, "--", *_build_virtme_command(parameters)]
    # virtme-ng writes the kernel's console to standard error.
    redirected_command = [
        "sh",
        "-c",
        'exec "$@" 3>&1 1>&2 2>&3 3>&-',
        "sh",
        *command,
        *parameters.plugin_arguments,
    ]
    runner_name = f"virtme-ng {get_version()}, {qemu.get_display_name(arch)}"
    return LaunchCommand(
        redirected_command, f"{shlex.join(command)} </dev/null 2>&1 | cat", runner_name
    )


def _get_root_mount_arguments(rootfs_directory: Path, kxlab_directory: Path) -> list[str]:
    """bubblewrap's arguments for a read-only rootfs with `kxlab_directory` at /kxlab."""
    is_host_rootfs = rootfs_directory == Path("/")
    names = (
        _SYSTEM_DIRECTORIES
        if is_host_rootfs
        else sorted({p.name for p in rootfs_directory.iterdir()} - {"kxlab"})
    )
    arguments = ["--tmpfs", str(_ROOT_MOUNT_POINT)]
    for name in _MOUNT_POINTS:
        arguments += (
            ["--dir", str(_ROOT_MOUNT_POINT / name)] if name.partition("/")[0] not in names else []
        )
    for name in names:
        if (rootfs_directory / name).is_symlink():
            arguments += [
                "--symlink",
                str((rootfs_directory / name).readlink()),
                str(_ROOT_MOUNT_POINT / name),
            ]
        else:
            arguments += [
                "--ro-bind-try",
                str(rootfs_directory / name),
                str(_ROOT_MOUNT_POINT / name),
            ]
    home = Path.home().resolve()
    if is_host_rootfs and home.is_dir() and home.parts[1:] and home.parts[1] in _SYSTEM_DIRECTORIES:
        arguments += ["--tmpfs", str(_ROOT_MOUNT_POINT / home.relative_to("/"))]
    return [
        *arguments,
        "--ro-bind",
        str(kxlab_directory),
        str(_ROOT_MOUNT_POINT / "kxlab"),
        "--remount-ro",
        str(_ROOT_MOUNT_POINT),
    ]


def _build_virtme_command(parameters: LaunchParameters) -> list[str]:
    kernel, plan, arch = parameters.kernel, parameters.plan, parameters.kernel.configuration.arch
    arguments = [sys.executable, "-I", "-m", "virtme.commands.run"]
    arguments += ["--arch", arch.userland.virtme]
    arguments += ["--qemu-bin", str(process.find_program(arch.qemu.program))]
    arguments += ["--kimg", str(kernel.image), "--mods", "none"]
    arguments += ["--root", str(_ROOT_MOUNT_POINT)]
    # QEMU enforces read-only on 9p. With virtiofs only the guest would.
    arguments += ["--force-9p", "--disable-microvm"]
    # --qemu-opts selects the accelerator. virtme-ng's own choice falls back to emulation silently.
    arguments += ["--disable-kvm"]
    arguments += ["--cpus", arch.qemu.smp.format(cpus=plan.cpus)]
    arguments += ["--memory", f"{_MEMORY_MIB + plan.extra_memory}M"]
    arguments += ["--show-boot-console", "--verbose"]
    arguments += ["--script-sh", "exec /kxlab/virtme"]
    kernel_parameters = [
        *" ".join(qemu.get_kernel_parameters(arch, plan)).split(),
        *_KERNEL_PARAMETERS,
    ]
    arguments += [f"--kopt={parameter}" for parameter in kernel_parameters]
    park_stub = programs.build_park_stub(arch, plan, parameters.cache)
    return [*arguments, "--qemu-opts", *qemu.get_cpu_arguments(arch, plan, park_stub)]
