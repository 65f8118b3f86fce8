"""Builds test programs against the headers of the tree under test, inside the build sandbox."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kxlab import process
from kxlab.build.builder import Builder
from kxlab.build.host_failure import check_host_failure
from kxlab.build.kernel_build import KernelBuild
from kxlab.build.sandbox import Sandbox
from kxlab.build.toolchain import get_userland_compiler_identity
from kxlab.build.workspace import BuildWorkspace
from kxlab.cache import compute_digest, remove_tree, walk_directory
from kxlab.config.architecture import ROOTFS_DIRECTORY
from kxlab.errors import HostError

SELFTESTS_DIRECTORY = "tools/testing/selftests"
MAX_OUTPUT_BYTES = 128 * 2**20

# The same flags as for init; rootfs/guest/Makefile gives the reason.
_STATIC_LINK_FLAGS = ("-static", "-no-pie", "-Wl,-Ttext-segment=0x60000000")
# kselftests link dynamically, and the rootfs may have a different C library, or none.
_SHARED_LIBRARIES = (
    "libc.so.6",
    "libm.so.6",
    "libgcc_s.so.1",
    "libpthread.so.0",
    "librt.so.1",
    "libdl.so.2",
)


class _CompilationError(Exception):
    """A kernel header or a test source failed to compile. The argument is the build log."""


@dataclass(frozen=True)
class CompilationResult:
    files: frozendict[str, bytes] = frozendict()
    tests: tuple[str, ...] = ()  # the test names of a kselftest collection
    log: str = ""  # the build log on failure, otherwise empty

    @property
    def ok(self) -> bool:
        return not self.log


@dataclass(frozen=True)
class UserlandCompiler:
    """Compiles test programs against the headers of `kernel`."""

    kernel: KernelBuild
    builder: Builder

    def compile_program(self, name: str, source_code: bytes) -> CompilationResult:
        """Link `source_code` into one static program, stored in `files["program"]`."""
        shim = (ROOTFS_DIRECTORY / "static-glibc.c").read_bytes()

        def run_compiler(sandbox: Sandbox) -> None:
            (sandbox.output_directory / "test").mkdir()
            (sandbox.output_directory / "test" / name).write_bytes(source_code)
            (sandbox.output_directory / "glibc.c").write_bytes(shim)
            flags = ["-O2", "-s", "-pthread", "-isystem", "include", *_STATIC_LINK_FLAGS]
            flags += ["-I", f"{sandbox.source_mount_point}/{SELFTESTS_DIRECTORY}"]
            sources = ["-x", "c", f"test/{name}", "glibc.c"]
            self._run_sandboxed(sandbox, [self._cc, *flags, *sources, "-lm", "-o", "made/program"])

        return self._compile_cached((name, source_code, shim), run_compiler)

    def compile_selftests(self, collection: str) -> CompilationResult:
        """Build the kselftest `collection`, and return the files that `make install` writes."""
        loader, *_ = self.read_libraries()

        def install_collection(sandbox: Sandbox) -> None:
            (sandbox.output_directory / "objects").mkdir()
            output = sandbox.output_mount_point
            link_flags = (
                f"-s -Wl,--dynamic-linker=/kxlab/{loader},--disable-new-dtags,-rpath,/kxlab/lib"
            )
            command = self._create_make_command(sandbox, collection, link_flags)
            command += [f"OUTPUT={output}/objects", f"INSTALL_PATH={output}/made"]
            command += [
                f"SRC_PATH={sandbox.source_mount_point}/{SELFTESTS_DIRECTORY}",
                f"OBJ_PATH={output}/made",
            ]
            self._run_sandboxed(sandbox, [*command, "install"])
            test_listing = self._run_sandboxed(
                sandbox, [*command, "-s", "COLLECTION=test", "emit_tests"]
            )
            self._create_workspace(sandbox).write_file(
                "made.tests", "\n".join(re.findall(r"(?m)^test:(\S+)$", test_listing))
            )

        return self._compile_cached(collection, install_collection)

    def compile_selftest(self, collection: str, program: str) -> CompilationResult:
        """Link one program of the kselftest `collection` statically, as `files[program]`."""

        def run_make(sandbox: Sandbox) -> None:
            output = f"{sandbox.output_mount_point}/made"
            link_flags = " ".join(("-s", *_STATIC_LINK_FLAGS))
            command = self._create_make_command(sandbox, collection, link_flags)
            # A collection names the libraries and sanitizers that any of its programs needs.
            command += ["LDLIBS=-pthread -lm", "USERCFLAGS=-fno-sanitize=all"]
            self._run_sandboxed(sandbox, [*command, f"OUTPUT={output}", f"{output}/{program}"])

        return self._compile_cached((collection, program), run_make)

    def read_libraries(self) -> frozendict[str, bytes]:
        """The compiler's shared C libraries by path below /kxlab, with the loader first."""
        driver_output = process.run_command([self._cc, "-###", "-x", "c", os.devnull]).stderr
        loader = re.search(r'-dynamic-linker"? "?([^\s"]+)', driver_output)
        # The loader may be in lib64, a sibling of the directory that the compiler searches.
        library_paths = [
            Path(process.run_command([self._cc, f"-print-file-name={name}"]).text.strip())
            for name in ((f"..{loader[1]}", *_SHARED_LIBRARIES) if loader else ())
        ]
        if not (library_paths and library_paths[0].is_absolute()):
            raise HostError(f"{self._cc} has no dynamic loader, which kselftests need")
        return frozendict(
            {f"lib/{file.name}": file.read_bytes() for file in library_paths if file.is_absolute()}
        )

    @property
    def _cc(self) -> str:
        return self.kernel.configuration.arch.userland.cc

    def _create_make_command(self, sandbox: Sandbox, collection: str, link_flags: str) -> list[str]:
        kernel = self.kernel.configuration.arch.kernel
        directory = f"{sandbox.source_mount_point}/{SELFTESTS_DIRECTORY}/{collection}"
        return [
            *("make", "--no-print-directory", "-C", directory),
            *(f"ARCH={kernel.source}", f"CROSS_COMPILE={kernel.cross_compile}"),
            f"CC={self._cc} {link_flags}",
            f"KHDR_INCLUDES=-isystem {sandbox.output_mount_point}/include",
        ]

    def _create_sandbox(self, output_directory: Path) -> Sandbox:
        configuration = self.kernel.configuration
        directories = (*configuration.toolchain.directories, process.find_program(self._cc).parent)
        return replace(
            self.builder.create_sandbox(configuration, self.kernel.source, output_directory),
            toolchain_directories=directories,
        )

    def _create_workspace(self, sandbox: Sandbox) -> BuildWorkspace:
        return BuildWorkspace(
            self.kernel.configuration, sandbox, self.builder.job_server, lambda _: None
        )

    def _run_sandboxed(self, sandbox: Sandbox, command: Sequence[str]) -> str:
        job_server = self.builder.job_server
        env = {"MAKEFLAGS": job_server.makeflags}
        with (
            job_server.acquire_slot(),
            process.spawn_process(
                sandbox.wrap_command(command), env=env, pass_fds=job_server.fds
            ) as child,
        ):
            assert child.stdout
            output = child.stdout.read(MAX_OUTPUT_BYTES).decode(errors="replace")
            child.stdout.close()
            status = child.wait()
        output = output.replace(f"{sandbox.source_mount_point}/", "")
        if status:
            check_host_failure(output, sandbox.output_directory)
            raise _CompilationError(output or f"error: {command[0]} failed with status {status}")
        return output

    def _install_headers(self) -> Path:
        """Run `make headers` and return the include directory.

        Trees that differ only in the kernel's C files share one cache entry.
        """

        def populate_entry(entry_directory: Path) -> None:
            workspace = self._create_workspace(self._create_sandbox(entry_directory))
            ok = workspace.run_make("headers")
            workspace.sanitize_output()
            if not ok:
                raise _CompilationError(workspace.log_text)

        header_inputs = {
            path: entry
            for path, entry in self.builder.source_store.get_manifest(self.kernel.source).items()
            if not path.endswith(".c") or path.startswith("scripts/") or "/tools/" in path
        }
        key = compute_digest(self.kernel.configuration.arch.kernel.arch, header_inputs)
        return (
            self.builder.cache.ensure_entry("tools", f"headers-{key}", populate_entry)
            / "usr/include"
        )

    def _compile_cached(
        self, key_inputs: object, run_build: Callable[[Sandbox], None]
    ) -> CompilationResult:
        def populate_entry(entry: Path) -> None:
            process.run_command(["cp", "-r", self._install_headers(), entry / "include"])
            (entry / "made").mkdir()
            sandbox = self._create_sandbox(entry)
            run_build(sandbox)
            remove_tree(entry / "include")
            self._create_workspace(sandbox).sanitize_output()

        arch = self.kernel.configuration.arch
        identity = get_userland_compiler_identity(arch), Path(__file__).read_bytes()
        key = compute_digest(key_inputs, self.kernel.source.id, arch.name, identity)
        try:
            entry = self.builder.cache.ensure_entry("tools", f"test-{key}", populate_entry)
        except _CompilationError as error:
            return CompilationResult(log=str(error))
        files = [Path(item.path) for item in walk_directory(entry / "made") if item.is_file()]
        if sum(file.stat().st_size for file in files) > MAX_OUTPUT_BYTES:
            raise HostError(f"the compiled tests exceed {MAX_OUTPUT_BYTES >> 20} MiB")
        contents = {str(file.relative_to(entry / "made")): file.read_bytes() for file in files}
        test_list_path = entry / "made.tests"
        return CompilationResult(
            frozendict(contents),
            tuple(test_list_path.read_text().split()) if test_list_path.exists() else (),
        )
