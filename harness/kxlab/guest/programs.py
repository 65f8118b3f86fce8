"""Builds the bundled programs: the guest's init, the QEMU plugin and the CPU parking stub."""

from collections.abc import Mapping
from pathlib import Path

from kxlab import process
from kxlab.build.compiler_identity import get_compiler_identity
from kxlab.build.toolchain import find_host_compiler, get_userland_compiler_identity
from kxlab.cache import Cache, compute_digest, compute_directory_digest
from kxlab.config.architecture import DATA_DIRECTORY, ROOTFS_DIRECTORY, Arch
from kxlab.errors import HostError
from kxlab.guest.plan import BootPlan
from kxlab.guest.qemu import QemuVersion, needs_parking
from kxlab.rootfs.cpio import pack_executables

GUEST_SOURCE_DIRECTORY = (ROOTFS_DIRECTORY / "guest").resolve()
PLUGIN_SOURCE_DIRECTORY = (DATA_DIRECTORY / "plugin").resolve()

# Pairs of a minimum QEMU version and the newest plugin API version that it supports.
_PLUGIN_APIS = (((11, 1), 7), ((9, 1), 3), ((9, 0), 2), ((0, 0), 1))


def build_init(arch: Arch, cache: Cache, job_server: process.JobServer) -> Path:
    return _build_program("init", arch, cache, job_server)


def build_benchmark(
    arch: Arch, source_code: bytes, cache: Cache, job_server: process.JobServer
) -> Path:
    """Link the benchmark in `source_code` into a standalone program."""
    return _build_program("alone", arch, cache, job_server, source_code)


def check_benchmark_syntax(arch: Arch, name: str, source_code: bytes) -> str:
    """The compiler's errors for `source_code`, reported as file `name`, or "" if it compiles."""
    flags = [
        "-fsyntax-only",
        "-w",
        "-std=gnu17",
        "-D_GNU_SOURCE",
        f"-I{GUEST_SOURCE_DIRECTORY}",
        f"-I{arch.directory}",
    ]
    completed = process.run_command(
        [arch.userland.cc, *flags, "-x", "c", "-"], input_bytes=source_code, check=False
    )
    return completed.stderr.replace("<stdin>", name)[:1500].strip() if completed.status else ""


def _build_program(
    make_target: str,
    arch: Arch,
    cache: Cache,
    job_server: process.JobServer,
    benchmark_source: bytes = b"",
) -> Path:
    def populate_entry(directory: Path) -> None:
        # make does not support spaces in paths, so it runs on a copy with relative paths.
        process.run_command(["cp", "-r", GUEST_SOURCE_DIRECTORY, directory / "guest"])
        process.run_command(["cp", arch.get_file_path("arch.h"), directory])
        command = ["make", "-s", "-C", "guest", f"CC={arch.userland.cc}", "ARCH_DIR=..", "O=.."]
        if benchmark_source:
            (directory / "benchmark.c").write_bytes(benchmark_source)
            command.append("EXTRA=../benchmark.c")
        with job_server.acquire_slot():
            completed = process.run_command(
                [*command, f"../{make_target}"], cwd=directory, check=False
            )
        if completed.status:
            raise HostError(
                f"cannot build the guest programs for {arch.name}: {completed.stderr[-1500:]}",
                "" if benchmark_source else "`kxlab doctor` shows what to install.",
            )

    sources = (
        compute_directory_digest(GUEST_SOURCE_DIRECTORY),
        arch.get_file_path("arch.h").read_bytes(),
        benchmark_source,
    )
    key = compute_digest(sources, get_userland_compiler_identity(arch))
    return (
        cache.ensure_entry("tools", f"{make_target}-{arch.name}-{key}", populate_entry)
        / make_target
    )


def build_plugin(qemu_version: QemuVersion, cache: Cache) -> Path:
    api = next(api for min_version, api in _PLUGIN_APIS if qemu_version >= min_version)
    compiler = find_host_compiler()
    flags = ["-std=c23", "-O2", "-Wall", "-Wextra", "-Werror", f"-DQEMU_API={api}"]
    flags += ["-shared", "-fPIC", "-fvisibility=hidden"]

    def populate_entry(directory: Path) -> None:
        sources = sorted(PLUGIN_SOURCE_DIRECTORY.glob("*.c"))
        process.run_command([compiler, *flags, *sources, "-o", directory / "plugin.so"])

    key = compute_digest(
        compute_directory_digest(PLUGIN_SOURCE_DIRECTORY), flags, get_compiler_identity(compiler)
    )
    return cache.ensure_entry("tools", f"plugin-{key}", populate_entry) / "plugin.so"


def build_park_stub(arch: Arch, plan: BootPlan, cache: Cache) -> Path | None:
    """The entry code for secondary CPUs, or None if they can start in the firmware."""
    if not needs_parking(arch, plan):
        return None
    source = arch.get_file_path("park.S")
    flags = ["-nostdlib", "-static", f"-Wl,-N,--build-id=none,-Ttext={arch.qemu.park_at:x}"]

    def populate_entry(directory: Path) -> None:
        process.run_command([arch.userland.cc, *flags, source, "-o", directory / "park"])

    key = compute_digest(source.read_bytes(), flags, get_userland_compiler_identity(arch))
    return cache.ensure_entry("tools", f"park-{key}", populate_entry) / "park"


def read_script(name: str) -> bytes:
    return (ROOTFS_DIRECTORY / "scripts" / name).read_bytes()


def write_guest_files(root_directory: Path, files: Mapping[str, bytes]) -> None:
    """Write `files` as executables into the kxlab subdirectory of `root_directory`."""
    for name, data in files.items():
        path = root_directory / "kxlab" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        path.chmod(0o755)


def build_initramfs(files: Mapping[str, bytes], rootfs_archive: Path | None, cache: Cache) -> Path:
    """`rootfs_archive` followed by a cpio of `files` in /kxlab. The kernel unpacks both."""

    def populate_entry(directory: Path) -> None:
        if rootfs_archive:
            process.run_command(
                [
                    "cp",
                    "--reflink=auto",
                    "--no-preserve=mode",
                    rootfs_archive,
                    directory / "initramfs",
                ]
            )
        with (directory / "initramfs").open("ab") as archive:
            archive.write(pack_executables({f"kxlab/{name}": data for name, data in files.items()}))

    return (
        cache.ensure_entry(
            "initramfs", compute_digest(dict(files), str(rootfs_archive)), populate_entry
        )
        / "initramfs"
    )
