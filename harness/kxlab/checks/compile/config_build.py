"""Compiles source files on both sides under one config, and compares the results."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from kxlab.build import logs
from kxlab.build.object_compiler.compiler import (
    CompiledObject,
    CompileOptions,
    MakefileError,
    ObjectCompiler,
)
from kxlab.build.object_compiler.preparer import ResolvedConfig
from kxlab.checks.compile import diagnostics, link
from kxlab.checks.compile.fault import Fault, Severity
from kxlab.context.object_configs import ObjectConfig, get_default_config
from kxlab.context.target_context import TargetContext
from kxlab.model.base import SIDES, Side, Sides
from kxlab.model.diagnostic_matching import find_new_diagnostics
from kxlab.model.events import EarlyErrorEvent
from kxlab.model.findings import Kind, create_missing_result
from kxlab.model.language import Language, detect_language
from kxlab.model.records import Diagnostic


@dataclass
class ConfigBuild:
    context: TargetContext
    config: ObjectConfig
    traced_paths: tuple[str, ...]  # the files whose active lines are needed
    # By side and source file.
    objects: Sides[dict[str, list[CompiledObject]]] = field(default_factory=lambda: Sides({}, {}))
    _makefile_errors: Sides[list[Diagnostic]] = field(default_factory=lambda: Sides([], []))

    def get_compiler(self, side: Side) -> ObjectCompiler:
        source = getattr(self.context.job.sources, side)
        return self.context.prepare_objects(source, self.config).result()

    @property
    def compilers(self) -> Sides[ObjectCompiler]:
        return Sides(self.get_compiler("base"), self.get_compiler("patched"))

    def list_objects(self, side: Side) -> list[CompiledObject]:
        return [each for objects in getattr(self.objects, side).values() for each in objects]

    def compile_files(self, paths: Collection[str], sparse_paths: Collection[str] = ()) -> None:
        """Compile those of `paths` that the config builds, patched first."""
        paths = [path for path in paths if path not in self.objects.patched]
        for side in reversed(SIDES):
            compiler = self.get_compiler(side)
            try:
                objects_by_path = compiler.find_objects(paths)
            except MakefileError as error:
                getattr(self._makefile_errors, side).extend(error.errors)
                continue
            for use_sparse in (True, False):
                batch = [
                    (path, kbuild_object)
                    for path, objects in objects_by_path.items()
                    for kbuild_object in objects
                    if (path in sparse_paths) == use_sparse
                ]
                options = CompileOptions(use_sparse, self.traced_paths if side == "patched" else ())
                results = compiler.compile_objects([each for _, each in batch], options)
                for (path, _), compiled in zip(batch, results, strict=True):
                    getattr(self.objects, side).setdefault(path, []).append(compiled)
                errors = [error for each in results for error in each.record.errors]
                if errors and side == "patched":
                    event = EarlyErrorEvent(self.context.job.spec.id, errors[0])
                    self.context.workspace.event_handler(event)

    def find_faults(self) -> list[Fault]:
        """Every difference between the sides. It may compile further files."""
        hunks, compilers = self.context.job.hunks, self.compilers
        faults = list(self._compare_preparations())
        faults += compare_kconfig(Sides(*(each.prepared.config for _, each in compilers.items())))
        if self.objects.base or self.objects.patched:
            self.compile_files(link.list_users_of_lost_symbols(self.create_link_inputs()))
            inputs = self.create_link_inputs()
            faults += diagnostics.compare_objects(inputs.objects, hunks)
            faults += link.find_link_faults(inputs)
        return faults

    def create_link_inputs(self) -> link.LinkInputs:
        job = self.context.job
        languages = {detect_language(hunk.path) for hunk in job.hunks if not hunk.exempt}
        reference_config = get_default_config(job.spec.objects_only)
        return link.LinkInputs(
            compilers=self.compilers,
            objects=Sides(self.list_objects("base"), self.list_objects("patched")),
            reference=self.context.prepare_objects(job.sources.patched, reference_config).result(),
            rules_changed=not languages.isdisjoint((Language.KCONFIG, Language.MAKE)),
            hunks=job.hunks,
        )

    def _compare_preparations(self) -> Iterator[Fault]:
        """An error that both sides have is no fault."""
        hunks = self.context.job.hunks
        base, patched = (each.prepared.record for _, each in self.compilers.items())
        base_errors = [*base.errors, *self._makefile_errors.base]
        patched_errors = [*patched.errors, *self._makefile_errors.patched]
        for error in find_new_diagnostics(base_errors, patched_errors, hunks):
            goal = "prepare" if patched.errors else "vmlinux"
            yield diagnostics.create_fault(Kind.BUILD, error, ("W=1", goal))
        for error in () if patched_errors else base_errors:
            yield replace(diagnostics.create_fault(Kind.BUILD, error, ()), severity=Severity.FIX)
        if base_errors and patched_errors and not self.config.request:
            # Only a minimal config is dropped: others may be all that covers a compiler.
            message = f"{self.config.description} fails on base too: {base_errors[0].message}"
            self.context.usage.missing_results.append(
                create_missing_result(
                    self.context.check, self.config.name, message, base_fails=True
                )
            )
        if base.ok:
            kconfig_log = self.get_compiler("patched").prepared.config.log
            for warning in find_new_diagnostics(base.warnings, patched.warnings, hunks):
                if warning.message in kconfig_log:  # `make prepare` runs Kconfig again
                    continue
                fault = diagnostics.create_fault(Kind.WARNING, warning, ("prepare", "W=1"))
                yield replace(fault, severity=Severity.STYLE)


def compare_kconfig(configs: Sides[ResolvedConfig]) -> list[Fault]:
    """The warnings of Kconfig that only patched has, such as a select with unmet dependencies."""
    base, patched = (_parse_kconfig_warnings(config) for _, config in configs.items())
    return [
        diagnostics.create_fault(Kind.BUILD, warning, ())
        for warning in find_new_diagnostics(base, patched, ())
    ]


def _parse_kconfig_warnings(config: ResolvedConfig) -> Sequence[Diagnostic]:
    lines = [line for line in logs.strip_progress_lines(config.log) if ".request:" not in line]
    return logs.deduplicate_diagnostics(logs.parse_warnings(lines))
