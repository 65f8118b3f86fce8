"""The host's resources for building and booting, shared by all the jobs of a run."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from kxlab import process
from kxlab.build import kconfig, logs, sandbox, toolchain
from kxlab.build.builder import Builder
from kxlab.build.kernel_build import BuildConfiguration
from kxlab.cache import Cache
from kxlab.config.architecture import get_arch
from kxlab.errors import HostError, InputError
from kxlab.guest.session import GuestRunner
from kxlab.model.spec import TargetSpec
from kxlab.source.store import Source, SourceOverlay, SourceStore
from kxlab.user_text import decode_user_text


@dataclass(frozen=True)
class HostResources:
    cache: Cache
    source_store: SourceStore
    job_server: process.JobServer
    builder: Builder
    guest_runner: GuestRunner
    sandboxed: bool

    def create_build_configuration(
        self, spec: TargetSpec, source: Source, extra_options: str = ""
    ) -> BuildConfiguration:
        """`extra_options` is the Kconfig fragment of a variant other than the main one."""
        arch = get_arch(spec.arch)
        if spec.objects_only:
            has_version = toolchain.parse_compiler(spec.cc)[1]
            cc = spec.cc if has_version else toolchain.find_newest_compiler(arch, spec.cc)
            request = kconfig.create_allmodconfig_request()
            return BuildConfiguration(
                arch, toolchain.find_toolchain(spec.arch, cc), request, self.sandboxed
            )

        def read_file(path: str) -> str:
            return decode_user_text(
                self.source_store.read_bytes(source, path) or b"", errors="replace"
            )

        requested_config = kconfig.create_request(spec, arch, read_file, extra_options)
        return BuildConfiguration(
            arch, toolchain.find_toolchain(spec.arch, spec.cc), requested_config, self.sandboxed
        )

    def clean_tree(self, source_root: Path) -> None:
        """Remove build output from the cached copy at `source_root`, with its own Makefiles."""
        if self.sandboxed:
            sandbox.require_sandbox()
        built_arches = {path.parts[-3] for path in source_root.glob("arch/*/include/generated")}
        for arch in sorted(built_arches) or ["x86"]:
            command = sandbox.Sandbox(
                SourceOverlay(source_root), source_root, self.sandboxed
            ).wrap_command(["make", f"ARCH={arch}", "mrproper"])
            if (completed := process.run_command(command, check=False)).status:
                error_type = HostError if logs.find_host_fault(completed.stderr) else InputError
                raise error_type(
                    "the tree has been built in, and `make mrproper` fails", completed.stderr
                )


@contextmanager
def open_host_resources(
    cache: Cache, cpu_count: int = 0, *, sandboxed: bool = True
) -> Iterator[HostResources]:
    source_store, job_server = (
        SourceStore(cache),
        process.JobServer(cpu_count or os.process_cpu_count() or 1),
    )
    with ExitStack() as lifetime:
        lifetime.callback(job_server.close)
        builder, guest_runner = (
            Builder(source_store, job_server, lifetime),
            GuestRunner(cache, job_server, lifetime),
        )
        yield HostResources(cache, source_store, job_server, builder, guest_runner, sandboxed)
