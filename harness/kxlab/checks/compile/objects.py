"""Compiles a change's objects on one target: under allmodconfig, then under minimal configs."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress

from kxlab.build.config_selection.option_changes import find_undefined_options
from kxlab.build.object_compiler.compiler import CompiledObject, MakefileError
from kxlab.checks.compile import (
    diagnostics,
    kernel_doc,
    make_targets,
    targeted_configs,
)
from kxlab.checks.compile.config_build import ConfigBuild
from kxlab.checks.compile.evidence import CompileEvidence
from kxlab.checks.compile.further_configs import FurtherConfigs
from kxlab.checks.compile.object_coverage import ObjectCoverage
from kxlab.checks.compile.target_builds import TargetBuilds
from kxlab.context.builds import TargetUnaffected
from kxlab.context.object_configs import get_default_config
from kxlab.context.object_selection import interleave_paths
from kxlab.context.target_context import TargetContext
from kxlab.errors import HostError
from kxlab.model.change import Hunk
from kxlab.model.findings import CheckResult, Kind, Measurement, TargetDetails, merge_check_results
from kxlab.model.language import Language, detect_language
from kxlab.model.measures import Coverage, CoverageLevel, require_arch
lazy from kxlab.elf import Elf  # numpy is slow to load

# Untouched users of the changed headers, and files that changed rules govern.
_MAX_USERS_ON_FIRST_TARGET, _MAX_USERS_ON_OTHER_TARGETS = 40, 6
_MAX_SPARSE_USERS = 3
_MAX_DESCRIBED_NAMES = 3  # in the note on the users of a header that were left out


class ObjectCollector:
    """Collects one target's evidence."""

    def __init__(self, context: TargetContext) -> None:
        self._target, self._context, self._job = TargetBuilds(context), context, context.job
        self._selection = context.get_object_selection()

    def collect_evidence(self) -> CompileEvidence:
        spec = self._job.spec
        if spec.is_first_object_target:
            self._check_text()
        hunks = [hunk for hunk in self._selection.hunks if self._target.is_relevant(hunk)]
        if hunks:
            try:
                configuration = self._context.host.create_build_configuration(
                    spec, self._job.sources.patched
                )
            except HostError as error:
                return self._report_missing_compiler(error)
            self._compile_change(hunks)
            details = TargetDetails(compiler=configuration.toolchain.version)
            self._target.results.append(CheckResult(details=details))
        elif not (spec.is_first_object_target and (self._selection.hunks or self._target.results)):
            raise TargetUnaffected
        return ObjectCoverage(self._target).create_evidence()

    def _check_text(self) -> None:
        """The faults that no config is needed for."""
        context, job = self._context, self._job
        warnings = find_undefined_options(job.hunks, job.sources, context.host.source_store)
        faults = [diagnostics.create_fault(Kind.WARNING, warning, ()) for warning in warnings]
        if any(detect_language(hunk.path) is Language.C for hunk in job.hunks):
            with context.catch_missing_result("kernel-doc"):
                configuration = context.host.create_build_configuration(job.spec, job.sources.base)
                faults += kernel_doc.find_faults(
                    context.host.builder, configuration, job.sources, job.hunks
                )
        self._target.report_faults(None, faults)

    def _report_missing_compiler(self, error: HostError) -> CompileEvidence:
        with self._context.catch_missing_result("compiler"):
            raise error
        prefix = f"arch/{self._job.arch.kernel.source}/"
        excused_paths = {hunk.path for hunk in self._job.hunks if hunk.path.startswith(prefix)}
        return CompileEvidence(
            result=merge_check_results(self._target.results),
            excused_paths=tuple(sorted(excused_paths)),
        )

    def _compile_change(self, hunks: Sequence[Hunk]) -> None:
        selection, spec = self._selection, self._job.spec
        build = self._target.get_build(get_default_config(objects_only=True))
        limit = (
            _MAX_USERS_ON_FIRST_TARGET
            if spec.is_first_object_target
            else _MAX_USERS_ON_OTHER_TARGETS
        )
        touched_paths = list(filter(selection.is_available, selection.list_touched_sources()))
        owned_paths = list(filter(selection.is_owned, touched_paths)) if spec.peer_arches else []
        self._context.report_progress("compiling the touched files")
        build.compile_files(touched_paths, self._target.select_for_sparse(owned_paths))
        governed_paths = interleave_paths(map(selection.list_governed_files, hunks))
        governed_paths = list(filter(selection.is_available, governed_paths))[:limit]
        user_paths = selection.select_users(build.get_compiler("patched"), limit)
        sparse_users = user_paths[:_MAX_SPARSE_USERS] if spec.is_first_object_target else []
        build.compile_files(
            [*governed_paths, *user_paths], self._target.select_for_sparse(sparse_users)
        )
        if spec.peer_arches:
            self._compile_remaining_headers(build)
        self._target.report_faults(build.config, build.find_faults())
        if not build.get_compiler("patched").prepared.record.ok:
            return
        self._target.results.append(CheckResult(metrics=tuple(_measure_sizes(build, owned_paths))))
        if spec.is_first_object_target:
            self._describe_left_out_users(user_paths)
        if spec.peer_arches:
            self._build_make_targets(build)
            further_configs = FurtherConfigs(self._target)
            further_configs.check_selects()
            further_configs.check_defconfigs(hunks)
            further_configs.compile_goals(
                targeted_configs.list_goals(
                    selection,
                    self._target.blocks,
                    self._job.hunks,
                    governed_paths,
                    build.objects.patched,
                )
            )
            further_configs.check_providers(build)

    def _compile_remaining_headers(self, build: ConfigBuild) -> None:
        """Compile a user for each block of a header that the bound on users left out."""
        compiler = build.get_compiler("patched")
        for block in self._target.blocks:
            if self._target.is_compiled(block) or not block.condition.is_satisfied(compiler.config):
                continue
            paths = targeted_configs.list_compiling_files(self._selection, block.path)
            owner, _ = self._selection.find_owner(paths, block.condition, block.path) or (None, "")
            if owner == self._job.arch:
                with suppress(MakefileError):
                    found = compiler.find_objects(paths)
                    build.compile_files([p for p in found if p not in build.objects.patched][:1])

    def _describe_left_out_users(self, user_paths: Collection[str]) -> None:
        compiled_paths = {*user_paths, *self._selection.list_touched_sources()}
        if len(user_paths) < _MAX_USERS_ON_FIRST_TARGET:
            return
        counts_by_header: dict[str, dict[str, str]] = {}
        for group in self._selection.list_available_groups():
            count = len(compiled_paths.intersection(group.paths))
            if count < group.total_count:
                subject = f"users of {group.name}" if group.name else "includers"
                counts = counts_by_header.setdefault(group.header, {})
                counts.setdefault(subject, f"{count} of {group.total_count:,} {subject}")
        for header, counts in counts_by_header.items():
            text = ", ".join(list(counts.values())[:_MAX_DESCRIBED_NAMES])
            if (remaining_count := len(counts) - _MAX_DESCRIBED_NAMES) > 0:
                text += f", and some users of {remaining_count} more names"
            self._context.add_note(f"{header}: compiled {text}")

    def _build_make_targets(self, build: ConfigBuild) -> None:
        is_first = self._job.spec.is_first_object_target
        result = make_targets.build_make_targets(build.compilers, self._job.hunks, is_first)
        self._target.report_faults(build.config, result.faults)
        for path, reason in result.unbuilt_reasons.items():
            self._target.file_coverage[path] = Coverage(CoverageLevel.NOT_BUILT, reason)
            self._context.usage.uses_external_inputs = True
        for path, arch_name in result.required_arches.items():
            self._target.file_coverage[path] = require_arch(arch_name)
        unused = Coverage(CoverageLevel.NOT_BUILT, "no make target uses it", is_buildable=False)
        self._target.file_coverage |= dict.fromkeys(result.unused_paths, unused)
        self._target.file_coverage |= dict.fromkeys(
            result.built_paths, Coverage(CoverageLevel.BUILT)
        )


def _measure_sizes(build: ConfigBuild, paths: Iterable[str]) -> Iterator[Measurement]:
    """The code and data of each object of `paths`."""

    def measure_size(side: dict[str, list[CompiledObject]], path: str) -> int | None:
        files = [each.file for each in side.get(path, ())[:1] if each.record.ok]
        sections = [section for file in files for section in Elf(file).sections]
        return (
            sum(s.size for s in sections if s.loaded and not (s.is_bss or s.is_note))
            if files
            else None
        )

    for path in paths:
        if (size := measure_size(build.objects.patched, path)) is not None:
            name = f"{path.rpartition('.')[0]}.o"
            yield Measurement(name, measure_size(build.objects.base, path), size, "bytes")
