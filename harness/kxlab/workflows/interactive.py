"""One side of one target, for a shell, a debugger, a command or a pytest fixture."""

import dataclasses
import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec.structs import replace

from kxlab import rootfs
from kxlab.build import option_tools
from kxlab.build.kernel_build import KernelBuild
from kxlab.cache import Cache
from kxlab.config.architecture import parse_arches, require_bootable
from kxlab.config.settings import Settings
from kxlab.context.crash_reports import SavedBoot
from kxlab.context.host_resources import HostResources, open_host_resources
from kxlab.context.job import Job
from kxlab.errors import InputError, KxlabError
from kxlab.guest import guest_connection, terminal
from kxlab.guest.plan import MACHINE_STEP, BootPlan, ExecutionMode, TestStep
from kxlab.guest.session import BUILTIN_ROOTFS
from kxlab.model.base import Side
from kxlab.model.events import EventHandler, ProgressEvent
from kxlab.model.records import Diagnostic
from kxlab.pipeline import planner, target_matrix
from kxlab.pipeline.request import Request
from kxlab.source.resolution import ResolvedSources
from kxlab.source.store import Source, SourceStore
from kxlab.workloads import requirements, smoke
lazy from kxlab.analysis.stack_decoding import DecodedReport
lazy from kxlab.analysis.symbols import KernelSymbols  # numpy is slow to load

_REPEAT_HINT = "Repeat the run on this machine, and use the command that it prints."


@dataclass(frozen=True)
class InteractiveTarget:
    """A built kernel, and a root filesystem with a shell. Or a saved boot, to replay."""

    kernel: KernelBuild
    root: rootfs.RootFilesystem
    plan: BootPlan  # the smoke tests, or the saved plan
    host: HostResources
    report: Diagnostic | None = None  # of a saved boot: where the debugger stops

    def explain_dropped_options(self) -> list[str]:
        """A message for each tool whose absence made Kconfig drop a requested option."""
        request = self.kernel.configuration.kconfig_request
        return option_tools.explain_dropped_options(request, self.kernel.config)

    def boot_guest(self) -> AbstractContextManager[guest_connection.GuestConnection]:
        return guest_connection.boot_guest(
            self.kernel, self.plan, self.root, self.host.guest_runner
        )

    def run_shell(self) -> int:
        return terminal.run_shell(self.kernel, self.plan, self.root, self.host.guest_runner)

    def measure_slide(self) -> int | None:
        """The offset of the kernel's run-time address from its link address. May boot it."""
        symbols = KernelSymbols(self.kernel)
        if self.report and (slide := DecodedReport(self.report, symbols).find_slide()) is not None:
            return slide
        probe = replace(self.plan, name="address", steps=(MACHINE_STEP,))
        facts = self.host.guest_runner.run_plan(self.kernel, probe, self.root).boot.facts
        return symbols.compute_slide(facts) if "stext" in facts else None

    def run_debugger(self, command: str, log: Path, slide: int, gdb_commands: Sequence[str]) -> int:
        """Attach gdb. Once resumed, the guest runs `command`, or the plan if it is empty."""
        plan = self.plan
        if self.report:
            report = DecodedReport(self.report, KernelSymbols(self.kernel))
            gdb_commands = [*report.create_gdb_commands(slide), *gdb_commands]
        if command:
            files = {"command": os.fsencode(f"#!/bin/sh\n{command}\n")}
            plan = replace(
                plan, steps=(TestStep("command", "/kxlab/command"),), files=frozendict(files)
            )
        machine = self.host.guest_runner.create_machine(
            self.kernel, plan, self.root
        ).build_command()
        source = self.host.builder.get_source_directory(self.kernel)
        return terminal.run_debugger(machine, log, self.kernel.vmlinux, slide, source, gdb_commands)


@dataclass(frozen=True)
class BootableTargets:
    host: HostResources
    jobs: list[Job]

    def get_single_job(self) -> Job:
        if len(self.jobs) != 1:
            names = ", ".join(job.spec.id for job in self.jobs) or "none"
            raise InputError(f"this needs one target, and has {names}", "Choose it with --arch.")
        return self.jobs[0]

    def prepare_target(
        self, job: Job, side: Side, event_handler: EventHandler = lambda _: None
    ) -> InteractiveTarget:
        host, spec = self.host, job.options.root
        if reason := job.impossible_reason:
            raise InputError(reason)

        def report_progress(stage: str) -> None:
            event_handler(ProgressEvent(job.spec.id, stage))

        root = rootfs.prepare_rootfs(spec, job.arch, host.cache, host.job_server, report_progress)
        kernel = _build_kernel(job, side, host, event_handler)
        _require_built(kernel, f"{job.spec.id}: {side}")
        loops_per_jiffy = job.arch.qemu.delay_loops // int(kernel.config.get("HZ", "100"))
        append = (
            f"lpj={loops_per_jiffy} {job.options.append}" if loops_per_jiffy else job.options.append
        )
        plan = smoke.create_smoke_plan(kernel, append.strip())
        # An interactive guest's clock must follow the host's.
        return InteractiveTarget(
            kernel, root, replace(plan, mode=ExecutionMode.EMULATE, trace=False), host
        )


def _build_kernel(
    job: Job, side: Side, host: HostResources, event_handler: EventHandler
) -> KernelBuild:
    """Build only `side`. Unlike a check, this does not build base first."""
    source = getattr(job.sources, side)
    configuration = host.create_build_configuration(
        job.spec, source, rootfs.get_kernel_options(job.options.root)
    )

    def report_progress(detail: str) -> None:
        event_handler(ProgressEvent(job.spec.id, f"building {side}", detail))

    return host.builder.build_kernel(configuration, source, report_progress, (), job.sources.base)


def _require_built(kernel: KernelBuild, description: str) -> None:
    if not kernel.ok:
        build = kernel.metadata.build
        diagnostics = [line for error in build.errors for line in error.lines] or build.dropped
        raise KxlabError(f"{description} does not build", "\n".join(diagnostics))


def prepare_replay(
    path: Path, host: HostResources, event_handler: EventHandler
) -> InteractiveTarget:
    """The boot that a run saved at `path`. Its kernel is built again if the cache dropped it."""
    try:
        saved = msgspec.json.decode(path.read_bytes(), type=SavedBoot)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except msgspec.DecodeError as error:
        raise InputError(f"{path} is not a boot that kxlab saved: {error}") from error
    base, source = (_restore_source(x, host.source_store) for x in (saved.base, saved.source))
    root = BUILTIN_ROOTFS
    if saved.root_archive:
        root = dataclasses.replace(root, cpio=Path(saved.root_archive))
        if not os.path.isfile(saved.root_archive):
            raise InputError(f"the root {saved.root_archive} is not in this cache", _REPEAT_HINT)
    configuration = dataclasses.replace(
        host.create_build_configuration(saved.spec, source), kconfig_request=saved.kconfig_request
    )

    def report_progress(detail: str) -> None:
        event_handler(ProgressEvent(saved.spec.id, "building", detail))

    kernel = host.builder.build_kernel(configuration, source, report_progress, (), base)
    _require_built(kernel, saved.spec.id)
    plan = replace(saved.plan, trace=False)
    if plan.mode is ExecutionMode.KVM:
        # Under KVM, a breakpoint needs the kernel's code to be in memory already.
        plan = replace(plan, mode=ExecutionMode.EMULATE)
    return InteractiveTarget(kernel, root, plan, host, saved.report)


def _restore_source(saved: Source, source_store: SourceStore) -> Source:
    """The saved id and paths are not trusted, because the file may be a CI artifact."""
    if saved.snapshot not in source_store.cache.list_keys("snapshots"):
        raise InputError("the source tree of the saved boot is not in this cache", _REPEAT_HINT)
    return source_store.derive_source(Source(saved.snapshot, saved.snapshot), saved.changes)


@contextmanager
def open_targets(request: Request) -> Iterator[BootableTargets]:
    """The request's targets that boot. Without a change, their two sides are the same."""
    with (
        Cache() as cache,
        open_host_resources(cache, request.jobs, sandboxed=not request.unconfined) as host,
    ):
        selection, settings = _select_sources(host, request)
        options = target_matrix.create_job_options(request, settings)
        options = replace(options, root=requirements.add_shell(options.root))
        for arch in parse_arches(list(request.arch or settings.arch)):
            require_bootable(arch)
        specs = [spec for spec in target_matrix.plan_targets(request, settings) if spec.boot]
        jobs = [Job(spec, selection.sources, (), options) for spec in specs]
        rootfs.validate_spec(options.root, [job.arch for job in jobs])
        for job in jobs:
            rootfs.check_packages(options.root, job.arch, host.cache)
        yield BootableTargets(host, jobs)


def _select_sources(host: HostResources, request: Request) -> tuple[ResolvedSources, Settings]:
    """A git tree with no upstream, or no commits beyond it, still has a kernel to boot."""
    try:
        return planner.select_sources(request, host)
    except InputError:
        if not (request.base or request.head or request.patches):
            with suppress(InputError):
                return planner.select_sources(replace(request, base="HEAD"), host)
        raise
