"""The services that checks share. Each takes a revision and returns a memoised future.

A check has a context of its own on the target's shared workspace. The context logs the builds,
boots and coverage that the check used, which are evaluated in the same way for every check, and
the inputs that its cached result depends on. Waiting on a future holds no job slot.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from kxlab.analysis import coverage
from kxlab.analysis.execution_trace import ExecutionTrace
from kxlab.analysis.symbols import KernelSymbols
from kxlab.build import derived_base, extra_warning_build, kconfig
from kxlab.build.kernel_build import BuildConfiguration, KernelBuild, format_source_command
from kxlab.build.object_compiler.compiler import ObjectCompiler
from kxlab.build.object_compiler.preparer import Preparer, ResolvedConfig
from kxlab.cache import compute_digest
from kxlab.context.kernel_pair import BootEnvironment, KernelPair
from kxlab.context.object_configs import ObjectConfig
from kxlab.context.object_selection import ObjectSelection
from kxlab.context.target_workspace import TargetWorkspace
from kxlab.errors import KxlabError, format_error
from kxlab.guest.plan import BootPlan
from kxlab.guest.session import BUILTIN_ROOTFS, BootArtifacts, create_qemu_launch
from kxlab.model.base import SIDES, Sides
from kxlab.model.findings import MissingResult, create_missing_result
from kxlab.model.measures import Coverage
from kxlab.model.records import Boot, Build, Diagnostic
from kxlab.source.store import Source


class CheckBlocked(KxlabError):
    """A build or a boot that the check needs has failed. That failure is reported by itself."""


@dataclass
class UsageLog:
    """What one check obtained from its context. Only that check's thread appends to it."""

    builds: dict[str, Sides[Build | None]] = field(default_factory=dict)
    boots: dict[str, Sides[tuple[Boot, ...]]] = field(default_factory=dict)
    # Plans in `boots` whose inconclusive failures are no missing results.
    optional_plans: list[str] = field(default_factory=list)
    coverage: list[Future[tuple[Coverage, ...]]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    missing_results: list[MissingResult] = field(default_factory=list)

    # For the result cache.
    kernels: list[Future[KernelBuild]] = field(default_factory=list)
    guest_runs: list[Future[BootArtifacts]] = field(default_factory=list)
    artifacts: set[str] = field(default_factory=set)
    uses_toolchain: bool = False
    # A root or a runner other than kxlab's has inputs that only preparing it would reveal.
    uses_external_inputs: bool = False


class TargetContext:
    def __init__(self, workspace: TargetWorkspace, check: str) -> None:
        self.workspace, self.check = workspace, check
        self.job, self.host = workspace.job, workspace.host
        self.report_progress = workspace.report_progress
        self.usage = UsageLog()

    def resolve_config(self, revision: Source, options: str = "") -> Future[kconfig.Options]:
        """The target's config plus the fragment `options`, as Kconfig resolves it."""
        self.usage.uses_toolchain = True
        configuration = self.host.create_build_configuration(self.job.spec, revision, options)

        def run_kconfig() -> kconfig.Options:
            with self.host.cache.create_scratch_directory() as build_directory:
                return self.host.builder.resolve_config(configuration, revision, build_directory)

        return self.workspace.submit_task(("config", configuration.key, revision.id), run_kconfig)

    def get_object_selection(self) -> ObjectSelection:
        job = self.job
        task = partial(ObjectSelection, job.spec, job.sources, job.hunks, self.host.source_store)
        return self.workspace.submit_task("object selection", task).result()

    def resolve_object_config(
        self, revision: Source, config: ObjectConfig
    ) -> Future[ResolvedConfig]:
        task = partial(
            self._preparer.resolve_config, self._configure_objects(revision, config), revision
        )
        return self.workspace.submit_task(("object config", config.name, revision.id), task)

    def prepare_objects(self, revision: Source, config: ObjectConfig) -> Future[ObjectCompiler]:
        """A compiler for single objects of `revision`. A failure to prepare is a result too."""
        configuration = self._configure_objects(revision, config)

        def create_compiler() -> ObjectCompiler:
            prepared = self._preparer.prepare_directory(configuration, revision)
            return ObjectCompiler(self.host.builder, prepared, revision)

        return self.workspace.submit_task(("prepared", config.name, revision.id), create_compiler)

    def format_object_replay(
        self, revision: Source, config: ObjectConfig | None, make_arguments: tuple[str, ...]
    ) -> str:
        """A shell command that sets $S to `revision`'s tree, and runs make in $O under `config`."""
        overlay = self.host.source_store.get_overlay(revision)
        if not config:
            return format_source_command(overlay)
        configuration = self._configure_objects(revision, config)
        # The request is saved, because there is no resolved config if Kconfig fails.
        text = kconfig.render_config(configuration.kconfig_request.options)
        name = f"{config.name}-{compute_digest(text)[:6]}.config"
        self.save_artifact(name, text)
        return configuration.format_replay_command(
            overlay, self.workspace.log_directory / name, make_arguments, is_request=True
        )

    def record_coverage(self, hunk_coverage: tuple[Coverage, ...]) -> None:
        """Merge `hunk_coverage`, which the check measured itself, into the target's."""
        future = self.workspace.submit_task(("own coverage", self.check), lambda: hunk_coverage)
        self.usage.coverage.append(future)

    @property
    def _preparer(self) -> Preparer:
        return Preparer(self.host.builder, self.job.sources.base, self.report_progress)

    def _configure_objects(self, revision: Source, config: ObjectConfig) -> BuildConfiguration:
        self.usage.uses_toolchain = True
        configuration = self.host.create_build_configuration(self.job.spec, revision)
        return dataclasses.replace(
            configuration, kconfig_request=config.request or configuration.kconfig_request
        )

    def compile_objects(
        self, revision: Source, objects: Sequence[str], prepared: KernelBuild
    ) -> Future[list[Diagnostic]]:
        """The warnings of `objects` at W=1, compiled in a copy of the build `prepared`."""
        self.usage.uses_toolchain = True
        task = partial(
            extra_warning_build.collect_warnings, self.host.builder, prepared, revision, objects
        )
        return self.workspace.submit_task(("objects", revision.id, *objects), task)

    def build_kernel(
        self,
        revision: Source,
        options: str = "",
        description: str = "",
        *,
        extends_main: bool = False,
    ) -> Future[KernelBuild]:
        """The target's kernel plus the fragment `options`. A failed build is a result too.

        With `extends_main`, it is built incrementally from the kernel without `options`.
        """
        job, builder = self.job, self.host.builder
        configuration, base = (
            self.host.create_build_configuration(job.spec, revision, options),
            job.sources.base,
        )
        parent = self.host.create_build_configuration(job.spec, revision) if extends_main else None
        is_base = revision.id == base.id
        stage = f"building {description or ('base' if is_base else 'patched')}"

        def build_revision() -> KernelBuild:
            if not is_base:
                base_future.result()  # other revisions are built incrementally from its output
            elif options and parent and not builder.has_incremental_base(configuration, base):
                builder.build_kernel(parent, base, partial(self.report_progress, "building base"))
            if not builder.get_cached_build(configuration, revision):
                if is_base and not parent and (kernel := self._derive_base(configuration, options)):
                    return kernel
                self.report_progress(stage)
            progress = partial(self.report_progress, stage)
            is_quick = job.options.quick and not is_base
            kernel = (
                builder.build_quick_kernel(configuration, revision, progress, base)
                if is_quick
                else None
            )
            return kernel or builder.build_kernel(
                configuration, revision, progress, (), base, parent
            )

        if not is_base:
            base_future = self.build_kernel(base, options, extends_main=extends_main)
        future = self.workspace.submit_task(
            ("kernel", configuration.key, revision.id), build_revision
        )
        self.usage.uses_toolchain = True
        self.usage.kernels.append(future)
        return future

    def _derive_base(self, configuration: BuildConfiguration, options: str) -> KernelBuild | None:
        job, host = self.job, self.host
        patched = host.create_build_configuration(job.spec, job.sources.patched, options)
        if patched.key != configuration.key:
            return None
        progress = Sides(*(partial(self.report_progress, f"building {side}") for side in SIDES))
        return derived_base.build_derived_base(host.builder, configuration, job.sources, progress)

    def run_guest(
        self, kernel: KernelBuild, environment: BootEnvironment, plan: BootPlan, attempt: int = 0
    ) -> Future[BootArtifacts]:
        root, runner = environment.root, environment.runner
        task = partial(self.host.guest_runner.run_plan, kernel, plan, root, attempt, runner)
        key = "guest", kernel.key, compute_digest(plan), root.key, attempt
        future = self.workspace.submit_task(key, task)
        self.usage.guest_runs.append(future)
        self.usage.uses_external_inputs |= (
            root.key != BUILTIN_ROOTFS.key or runner is not create_qemu_launch
        )
        return future

    def measure_coverage(
        self,
        kernels: KernelPair,
        runs: Sequence[BootArtifacts] = (),
        workload_names: Mapping[str, str] = frozendict(),
    ) -> Future[tuple[Coverage, ...]]:
        """Each hunk's coverage in patched's build and `runs`. It is merged into the target's.

        `workload_names` renames the workloads that the guest marked.
        """

        def measure_hunks() -> tuple[Coverage, ...]:
            analyzer = self.get_coverage_analyzer(kernels)
            with self.host.job_server.acquire_interpreter_slot():
                trace = self.load_trace(kernels.patched, runs) if runs else None
                hunks = analyzer.measure_coverage(trace)
            return tuple(
                replace(hunk, workloads=tuple(workload_names.get(x, x) for x in hunk.workloads))
                for hunk in hunks
            )

        key = "coverage", kernels.patched.key, *(run.directory for run in runs)
        future = self.workspace.submit_task(key, measure_hunks)
        self.usage.coverage.append(future)
        return future

    def get_coverage_analyzer(self, kernels: KernelPair) -> coverage.CoverageAnalyzer:
        """Not thread-safe: use it inside `host.job_server.acquire_interpreter_slot()`."""
        task = partial(
            coverage.CoverageAnalyzer,
            self.job.hunks,
            kernels.base,
            kernels.patched,
            self.host.builder,
        )
        return self.workspace.submit_task(("analyzer", kernels.patched.key), task).result()

    def load_symbols(self, kernel: KernelBuild) -> KernelSymbols:
        return self.workspace.submit_task(
            ("symbols", kernel.key), partial(KernelSymbols, kernel)
        ).result()

    def load_trace(self, kernel: KernelBuild, runs: Sequence[BootArtifacts]) -> ExecutionTrace:
        return ExecutionTrace(self.load_symbols(kernel), runs)

    def save_artifact(self, name: str, content: Path | str) -> str:
        """Store a file or a text among the logs. Returns its path from the output directory."""
        self.usage.artifacts.add(name)
        return self.workspace.save_artifact(name, content)

    def add_note(self, text: str) -> None:
        self.usage.notes.append(text)

    @contextmanager
    def catch_missing_result(self, subject: str, prefix: str = "") -> Iterator[None]:
        """Turn an error in the block into the missing result `subject`, and continue."""
        try:
            yield
        except (KxlabError, OSError) as error:
            is_blocked = isinstance(error, CheckBlocked)
            self.usage.missing_results.append(
                create_missing_result(
                    self.check, subject, prefix + format_error(error), secondary=is_blocked
                )
            )
