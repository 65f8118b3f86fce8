"""`series`: at every commit, the series' own files and the users of its headers compile."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from kxlab.build.object_compiler.compiler import CompiledObject, MakefileError
from kxlab.checks.protocol import Check, PlanningContext
from kxlab.context.builds import TargetUnaffected
from kxlab.context.job import SeriesCommit
from kxlab.context.object_configs import ObjectConfig, get_default_config
from kxlab.context.object_selection import ObjectSelection, interleave_paths
from kxlab.context.target_context import TargetContext
from kxlab.errors import HostError, format_error
from kxlab.model.base import Log, Sides
from kxlab.model.diagnostic_matching import get_diagnostic_subject
from kxlab.model.findings import CheckResult, Finding, Kind, create_finding, create_missing_result
from kxlab.model.language import Language, detect_language
from kxlab.model.policy import Policy
from kxlab.model.records import Diagnostic
from kxlab.model.spec import TargetSpec
from kxlab.source.hunks import diff_sources
from kxlab.source.kbuild.conditions import require_all
from kxlab.source.store import Source

_MAX_USERS_PER_COMMIT = 6  # untouched files that use its headers, or that its rules govern
# For each target. After this many, a commit gets only the files that it changes itself.
_MAX_COMPILES = 500


@dataclass(frozen=True)
class _Error:
    diagnostic: Diagnostic
    make_goal: str


class SeriesCheck(Check[CheckResult]):
    name = "series"
    evidence_type = CheckResult

    def select_targets(self, context: PlanningContext) -> Sequence[TargetSpec]:
        if context.object_targets:
            return [spec for spec in context.object_targets if spec.peer_arches]
        return context.targets if self.name in context.requested_checks else ()

    def collect_evidence(self, context: TargetContext) -> CheckResult:
        job, config = context.job, get_default_config(context.job.spec.objects_only)
        selection, paths = context.get_object_selection(), _select_files(context)
        changes_rules = any(
            detect_language(hunk.path) in (Language.KCONFIG, Language.MAKE) for hunk in job.hunks
        )
        if not paths and not (changes_rules and job.spec.is_first_object_target):
            raise TargetUnaffected
        try:
            context.host.create_build_configuration(job.spec, job.sources.patched)
        except HostError as error:
            # With the key that `compile` gives it, one acceptance covers both checks.
            missing_result = create_missing_result("compile", "compiler", format_error(error))
            context.usage.missing_results.append(missing_result)
            return CheckResult()
        if job.series and job.series[-1].number > len(job.series):
            context.add_note(
                f"series compiled {len(job.series)} of the {job.series[-1].number} commits"
            )
        walk = _SeriesWalk(context, config, paths)
        findings = list(walk.find_breaks())
        left_out = [path for path in paths if path not in walk.compiled_paths]
        if left_out and job.spec.objects_only:
            condition, queries = require_all(), selection.get_queries()
            for path in left_out:
                extended = require_all(condition, selection.get_file_condition(path, job.arch))
                condition = extended if queries.is_satisfiable(extended) else condition
            if condition.list_option_names() and (
                options := queries.propose_minimal_config(condition)
            ):
                minimal_config = ObjectConfig.create_minimal(options)
                findings += _SeriesWalk(context, minimal_config, left_out).find_breaks()
        if any(finding.check != self.name for finding in findings):
            message = "the last commit does not compile"
            missing_result = create_missing_result(
                self.name, "last-commit", message, secondary=True
            )
            return CheckResult(findings=tuple(findings), missing_results=(missing_result,))
        return CheckResult(findings=tuple(findings))

    def evaluate_target(self, evidence: CheckResult, policy: Policy) -> CheckResult:
        return evidence


def _select_files(context: TargetContext) -> list[str]:
    """The source files that any commit may break, and that this target's architecture owns."""
    job, source_store = context.job, context.host.source_store
    paths, before = dict[str, None](), job.sources.base
    for commit in job.series:
        if len(job.series) == 1:
            selection = context.get_object_selection()
        else:
            hunks = diff_sources(before, commit.source, source_store)
            selection = ObjectSelection(job.spec, Sides(before, commit.source), hunks, source_store)
        groups = selection.list_available_groups()
        # The user of an architecture's header belongs to that architecture.
        headers = {
            path: group.header
            for group in sorted(groups, key=lambda group: group.header.startswith("arch/"))
            for path in group.paths
        }
        path_lists: list[Sequence[str]] = [group.paths for group in groups]
        path_lists += map(selection.list_governed_files, selection.hunks)
        users = list(filter(selection.is_available, interleave_paths(path_lists)))
        paths |= dict.fromkeys(filter(selection.is_owned, selection.list_touched_sources()))
        for path in users[:_MAX_USERS_PER_COMMIT]:
            if selection.is_owned(path, headers.get(path, "")):
                paths[path] = None
        before = commit.source
    return list(paths)


class _SeriesWalk:
    """Compiles `paths` at each commit, under one config."""

    def __init__(
        self, context: TargetContext, config: ObjectConfig, paths: Collection[str]
    ) -> None:
        self._context, self._config, self._paths = context, config, paths
        self.compiled_paths: set[str] = set()
        self._objects: dict[str, list[CompiledObject]] = {}  # the last results, by source file
        self._compile_count = 0

    def find_breaks(self) -> Iterator[Finding]:
        job = self._context.job
        # The errors of the previous commit that base lacks, by subject, and where each began.
        open_breaks: dict[str, tuple[_Error, SeriesCommit]] = {}
        before = job.sources.base
        for commit in job.series:
            self._context.report_progress("compiling each commit", commit.description)
            changed_paths = self._context.host.source_store.get_changed_paths(before, commit.source)
            errors, before = self._compile_revision(commit.source, changed_paths), commit.source
            for subject in [subject for subject in open_breaks if subject not in errors]:
                yield self._create_finding(subject, *open_breaks.pop(subject), commit)
            if errors.keys() - open_breaks.keys():
                failed_paths = [
                    p for p, xs in self._objects.items() if any(not x.record.ok for x in xs)
                ]
                base_walk = _SeriesWalk(self._context, self._config, failed_paths)
                base_errors = base_walk._compile_revision(job.sources.base, failed_paths)
                for subject, error in errors.items():
                    if subject not in base_errors:
                        open_breaks.setdefault(subject, (error, commit))
        for subject, (error, commit) in open_breaks.items():
            yield self._create_finding(subject, error, commit, None)

    def _compile_revision(
        self, source: Source, changed_paths: Collection[str]
    ) -> dict[str, _Error]:
        """The revision's errors, by subject. `changed_paths` differ from the previous revision."""
        compiler = self._context.prepare_objects(source, self._config).result()
        errors = [_Error(error, "prepare") for error in compiler.prepared.record.errors]
        try:
            stale_paths = [path for path in self._paths if self._is_stale(path, changed_paths)]
            objects_by_path = compiler.find_objects(stale_paths)
        except MakefileError as makefile_error:
            errors += (_Error(error, "vmlinux") for error in makefile_error.errors)
        else:
            objects = [each for found in objects_by_path.values() for each in found]
            results = dict(zip(objects, compiler.compile_objects(objects), strict=True))
            self._compile_count += len(objects)
            self.compiled_paths.update(objects_by_path)
            for path in stale_paths:
                self._objects[path] = [results[each] for each in objects_by_path.get(path, ())]
        for compiled in (each for objects in self._objects.values() for each in objects):
            errors += (
                _Error(error, compiled.kbuild_object.path) for error in compiled.record.errors
            )
        return {get_diagnostic_subject(error.diagnostic): error for error in errors}

    def _is_stale(self, path: str, changed_paths: Collection[str]) -> bool:
        """Whether the commit that changes `changed_paths` may change the errors of `path`."""
        records = [each.record for each in self._objects.get(path, ())]
        if path in changed_paths or not all(record.ok for record in records):
            return True
        if self._compile_count >= _MAX_COMPILES:
            self._context.add_note(
                f"after {_MAX_COMPILES} objects, series compiled only each commit's own files"
            )
            return False
        return any(
            detect_language(changed) not in (Language.C, Language.PROSE)
            or (not changed.endswith(".c") and not records)
            or any(changed in record.source_files for record in records)
            for changed in changed_paths
        )

    def _create_finding(
        self, subject: str, error: _Error, commit: SeriesCommit, fix: SeriesCommit | None
    ) -> Finding:
        """With no `fix`, patched has the error too. It then has the key that `compile` gives it."""
        diagnostic = error.diagnostic
        replay = self._context.format_object_replay(commit.source, self._config, (error.make_goal,))
        lines = (*diagnostic.lines, f"config: {self._config.description}")
        if not fix:
            return create_finding(
                "compile",
                subject,
                Kind.BUILD,
                diagnostic.message,
                lines,
                Log(replay=replay),
                path=diagnostic.path,
                line=diagnostic.line,
                commit=commit.description,
            )
        prefix = f"{commit.description} breaks the build until {fix.description}"
        message = f"{prefix}: {diagnostic.message}"
        # `diagnostic.line` is a line number of `commit`, and not of patched.
        return create_finding(
            SeriesCheck.name,
            subject,
            Kind.BUILD,
            message,
            lines,
            Log(replay=replay),
            path=diagnostic.path,
            commit=commit.description,
        )
