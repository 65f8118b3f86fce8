"""A static BusyBox, cross-built from the distribution's source package."""

from pathlib import Path

from kxlab import process
from kxlab.build.toolchain import get_userland_compiler_identity
from kxlab.cache import Cache, remove_tree
from kxlab.config.architecture import ROOTFS_DIRECTORY, Arch
from kxlab.errors import HostError
from kxlab.rootfs import apt, file, kbuild, store
from kxlab.rootfs.spec import ProgressReporter, RootFilesystem
from kxlab.rootfs.tree import FileTree

_SHIM = ROOTFS_DIRECTORY / "static-glibc.c"
_SKELETON = {
    "etc/passwd": "root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/:/bin/false\n",
    "etc/group": "root:x:0:\nnogroup:x:65534:\n",
}


def prepare_rootfs(
    arch: Arch, cache: Cache, job_server: process.JobServer, report_progress: ProgressReporter
) -> RootFilesystem:
    requested_config = (ROOTFS_DIRECTORY / "busybox.config").read_text()
    compiler = get_userland_compiler_identity(arch)

    def populate_tree(tree: FileTree) -> None:
        report_progress("building BusyBox")
        source_directory = cache.ensure_entry("roots", "busybox-source", _fetch_source)
        with cache.create_scratch_directory() as output_directory, job_server.acquire_slot():
            _build_busybox(
                source_directory / "busybox",
                output_directory,
                requested_config,
                arch,
                job_server,
                cache.root,
            )
            file.load_rootfs(tree, output_directory / "_install", arch)
        for name, text in _SKELETON.items():
            tree.add_entry(name, 0o100644, text.encode())
        tree.add_entry("root", 0o40700)
        tree.add_entry("tmp", 0o41777)

    key_inputs = (arch.name, requested_config, compiler, _SHIM.read_bytes(), _SKELETON)
    return store.ensure_rootfs("busybox", key_inputs, cache, populate_tree)


def _fetch_source(entry: Path) -> None:
    (entry / "apt").mkdir()
    client = apt.AptClient(entry / "apt", apt.find_host_archive())
    if (completed := client.run_apt_get("source", "--download-only", "busybox")).status:
        raise HostError(f"cannot get BusyBox's source package: {apt.extract_errors(completed)}")
    # apt has checked the files against the archive's signed index.
    dsc_path = next(client.directory.glob("*.dsc"))
    process.run_command(
        ["dpkg-source", "--no-check", "--no-copy", "-x", dsc_path, entry / "busybox"]
    )
    remove_tree(client.directory)


def _build_busybox(
    source_directory: Path,
    output_directory: Path,
    requested_config: str,
    arch: Arch,
    job_server: process.JobServer,
    log_directory: Path,
) -> None:
    def run_make(target: str, stdin: process.Stream = process.DEVNULL) -> None:
        tool_variables = (f"CROSS_COMPILE={arch.kernel.cross_compile}", f"CC={arch.userland.cc}")
        kbuild.run_make(
            [
                "-C",
                source_directory,
                f"O={output_directory}",
                *tool_variables,
                "HOSTCFLAGS=-O0",
                target,
            ],
            f"busybox-{arch.name}",
            log_directory,
            env={"MAKEFLAGS": job_server.makeflags, "KCONFIG_NOTIMESTAMP": "1"},
            pass_fds=job_server.fds,
            stdin=stdin,
        )

    # This Kconfig ignores KCONFIG_ALLCONFIG's booleans, and keeps the first value that it reads.
    config_path = output_directory / ".config"
    run_make("allnoconfig")
    config_path.write_text(requested_config + config_path.read_text())
    # It has no olddefconfig either: empty lines accept the defaults.
    with process.spawn_process(["yes", ""]) as yes:
        run_make("oldconfig", yes.stdout)
    if dropped_symbols := kbuild.find_dropped_symbols(requested_config, config_path):
        raise HostError(f"this BusyBox does not accept {', '.join(dropped_symbols)}")
    process.run_command(
        [arch.userland.cc, "-O2", "-c", _SHIM, "-o", output_directory / "static-glibc.o"]
    )
    run_make("install")
