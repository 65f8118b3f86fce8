"""Runs the planned jobs, and compares their outcomes on the two sides."""

import re
from collections.abc import Iterable, Iterator, Sequence
from posixpath import basename

from kxlab.build import logs
from kxlab.build.object_compiler.compiler import ObjectCompiler
from kxlab.checks.compile.fault import Fault, Severity
from kxlab.checks.compile.make_targets import paths
from kxlab.checks.compile.make_targets.diagnostics import is_dtc_warning
from kxlab.checks.compile.make_targets.job import BuildSystem, Job, JobOutcome
from kxlab.checks.compile.make_targets.planner import Plan
from kxlab.checks.compile.make_targets.runner import explain_unavailable, run_job
from kxlab.model.base import Record, Sides
from kxlab.model.change import Hunk
from kxlab.model.diagnostic_matching import find_new_diagnostics
from kxlab.model.findings import Kind
from kxlab.model.records import Diagnostic

_MISSING_HEADER = re.compile(r"fatal error: ((?!linux/|asm/)\S+): No such file")

type _Outcomes = dict[Job, JobOutcome]


class MakeTargetResult(Record, frozen=True):
    faults: tuple[Fault, ...] = ()
    built_paths: frozenset[str] = frozenset()  # including those whose build has a new error
    unbuilt_reasons: dict[str, str] = {}  # what would build each path
    unused_paths: frozenset[str] = frozenset()  # no make target uses them
    required_arches: dict[str, str] = {}  # for each path of another architecture


def compare_sides(
    compilers: Sides[ObjectCompiler], plan: Plan, hunks: Sequence[Hunk]
) -> MakeTargetResult:
    jobs = dict.fromkeys(job for jobs in plan.jobs_by_path.values() for job in jobs)
    obstacles = {job: explain_unavailable(compilers.patched, job) for job in jobs}
    patched = {job: run_job(compilers.patched, job) for job in jobs if not obstacles[job]}
    faults: dict[Job, list[Fault]] = {}
    # Code can move between directories, so a diagnostic of any job requires every job on base.
    if any(outcome.errors or outcome.warnings for outcome in patched.values()):
        base = {
            job: run_job(compilers.base, job)
            for job in patched
            if not explain_unavailable(compilers.base, job)
        }
        comparison = _Comparison(compilers, Sides(base, patched), hunks)
        faults = {job: list(comparison.find_faults(job)) for job in base}
    built_paths, unused_paths = set(plan.built_paths), set(plan.unused_paths)
    reasons = dict(plan.unbuilt_reasons)
    for path, path_jobs in plan.jobs_by_path.items():
        outcomes = {job: patched[job] for job in path_jobs if job in patched}
        obstacle = next(filter(None, map(obstacles.get, path_jobs)), "")
        if any(_is_built(path, outcomes[job], faults.get(job, ())) for job in outcomes):
            built_paths.add(path)
        elif reason := obstacle or _explain_failure(outcomes):
            reasons[path] = reason
        elif _is_unused(compilers.patched, path, path_jobs):
            unused_paths.add(path)
        elif paths.is_handled(path):
            reasons[path] = f"{path_jobs[0].directory} does not build it under this config"
    unique_faults = {(each.subject, each.message): each for job in faults for each in faults[job]}
    return MakeTargetResult(
        tuple(unique_faults.values()),
        frozenset(built_paths),
        reasons,
        frozenset(unused_paths),
        plan.required_arches,
    )


class _Comparison:
    def __init__(
        self, compilers: Sides[ObjectCompiler], outcomes: Sides[_Outcomes], hunks: Sequence[Hunk]
    ) -> None:
        self._compilers, self._outcomes = compilers, outcomes
        base, patched = outcomes.base.values(), outcomes.patched.values()
        self._new_errors = find_new_diagnostics(
            _merge_diagnostics(each.errors for each in base),
            _merge_diagnostics(each.errors for each in patched),
            hunks,
        )
        base_warnings = _merge_diagnostics(each.warnings for each in base)
        dtc_keys = {warning.key for warning in base_warnings if is_dtc_warning(warning)}
        patched_warnings = _merge_diagnostics(each.warnings for each in patched)
        self._new_warnings = find_new_diagnostics(
            base_warnings, [each for each in patched_warnings if each.key not in dtc_keys], hunks
        )
        self._changed_paths = {hunk.path for hunk in hunks}
        self._compiled_on_base = {path for each in base for path in each.compiled_paths}

    def find_faults(self, job: Job) -> Iterator[Fault]:
        base, patched = self._outcomes.base[job], self._outcomes.patched[job]
        for error in patched.errors:
            if error in self._new_errors and not self._lacks_host_library(patched, error):
                yield _create_fault(Kind.BUILD, Severity.FINDING, error, patched)
        has_same_goals = (
            base.make_arguments == patched.make_arguments
            and base.replay_command == patched.replay_command
        )
        if base.errors and not patched.errors and has_same_goals:
            yield _create_fault(Kind.BUILD, Severity.FIX, base.errors[0], base)
        new_warnings = [each for each in patched.warnings if each in self._new_warnings]
        default_keys = {warning.key for warning in new_warnings if not is_dtc_warning(warning)}
        if default_keys and job.build_system is BuildSystem.KBUILD:
            outcome = run_job(self._compilers.patched, job, extra_warnings=False)
            default_keys = {warning.key for warning in outcome.warnings}
        for warning in new_warnings:
            if self._may_be_preexisting(warning, base):
                severity = Severity.ADVISORY
            else:
                severity = Severity.FINDING if warning.key in default_keys else Severity.STYLE
            yield _create_fault(Kind.WARNING, severity, warning, patched)

    def _may_be_preexisting(self, warning: Diagnostic, base: JobOutcome) -> bool:
        """Whether base has the file of `warning`, but did not compile it.

        For example, a new board includes an unchanged .dtsi, or the patch fixes a build error.
        """
        if warning.path in self._compiled_on_base:
            return False
        if not self._compilers.base.read_file(warning.path):
            return False
        return warning.path not in self._changed_paths or bool(base.errors)

    def _lacks_host_library(self, outcome: JobOutcome, error: Diagnostic) -> bool:
        """Whether `error` may be caused by a development package that is not installed."""
        if not outcome.uses_host_libraries:
            return False
        if header := _MISSING_HEADER.search(error.message):
            is_changed = any(path.endswith(f"/{header[1]}") for path in self._changed_paths)
            return not is_changed and any(f"<{header[1]}>" in line for line in error.lines)
        return "cannot find -l" in error.message


def _merge_diagnostics(groups: Iterable[Sequence[Diagnostic]]) -> list[Diagnostic]:
    return logs.deduplicate_diagnostics(each for group in groups for each in group)


def _create_fault(
    kind: Kind, severity: Severity, diagnostic: Diagnostic, outcome: JobOutcome
) -> Fault:
    has_path = basename(diagnostic.path) in diagnostic.key
    return Fault(
        kind=kind,
        severity=severity,
        subject=diagnostic.key if has_path else f"{diagnostic.path}: {diagnostic.key}",
        message=diagnostic.message,
        lines=diagnostic.lines,
        path=diagnostic.path,
        line=diagnostic.line,
        make_arguments=outcome.make_arguments,
        replay_command=outcome.replay_command,
    )


def _is_built(path: str, outcome: JobOutcome, faults: Sequence[Fault]) -> bool:
    if any(each.kind is Kind.BUILD and each.severity is Severity.FINDING for each in faults):
        return True
    if paths.MAKEFILE.fullmatch(path):
        return not outcome.errors or bool(outcome.compiled_paths)
    return path in outcome.compiled_paths


def _explain_failure(outcomes: _Outcomes) -> str:
    for job, outcome in outcomes.items():
        if outcome.errors:
            # If only make reports an error, the output of the failed command precedes it.
            error = outcome.errors[0]
            cause = " ".join(error.lines[-2:]) if "] Error " in error.message else error.message
            return f"needs a fix for this error in {job.directory}: {cause}"
    return ""


def _is_unused(compiler: ObjectCompiler, path: str, jobs: Sequence[Job]) -> bool:
    """Whether `path` is deleted, or no config's Makefile can list a source that uses it."""
    if not compiler.builder.source_store.get_file(compiler.source, path):
        return paths.is_handled(path)
    if paths.DEVICE_TREE.fullmatch(path):
        # allmodconfig sets CONFIG_OF_ALL_DTBS.
        return path.endswith((".dts", ".dtso"))
    if not path.startswith("tools/") or path.endswith(".h"):
        return False
    stem = basename(path).partition(".")[0]
    directories = {path.rpartition("/")[0], *(job.directory for job in jobs)}
    return not any(
        stem in compiler.read_file(f"{directory}/{name}")
        for directory in directories
        for name in ("Makefile", "Build", "Kbuild")
    )
