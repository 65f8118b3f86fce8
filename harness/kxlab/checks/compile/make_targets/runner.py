"""Runs a job with its build system, and caches the outcome."""

import shutil

from kxlab import process
from kxlab.build.compiler_identity import get_compiler_identity
from kxlab.build.object_compiler.compiler import ObjectCompiler
from kxlab.checks.compile.make_targets import kbuild_runner, tool_runner
from kxlab.checks.compile.make_targets.job import BuildSystem, Job, JobOutcome

_CACHE_FORMAT_VERSION = 6


class _UncacheableOutcomeError(Exception):
    """A job failed, and the cause may be a package that the user installs before the next run."""

    def __init__(self, outcome: JobOutcome) -> None:
        self.outcome = outcome


def explain_unavailable(compiler: ObjectCompiler, job: Job) -> str:
    """Why `job` cannot run. Empty if it can."""
    if not compiler.prepared.record.ok:
        return f"needs `make prepare` to succeed on {compiler.arch.name}"
    if job.build_system is BuildSystem.KBUILD:
        return ""
    program = tool_runner.find_compiler(compiler, job)
    return "" if shutil.which(program) else f"needs {program}"


def run_job(compiler: ObjectCompiler, job: Job, *, extra_warnings: bool = True) -> JobOutcome:
    """`extra_warnings` selects W=1, which only kbuild has."""
    key = [_CACHE_FORMAT_VERSION, compiler.prepared.key, compiler.source.id, job, extra_warnings]
    if job.build_system is not BuildSystem.KBUILD:
        program = process.find_program(tool_runner.find_compiler(compiler, job))
        key.append(get_compiler_identity(program))

    def compute_outcome() -> JobOutcome:
        if job.build_system is BuildSystem.KBUILD:
            outcome = kbuild_runner.run_job(compiler, job, extra_warnings)
        else:
            outcome = tool_runner.run_job(compiler, job)
        if outcome.errors and outcome.uses_host_libraries:
            raise _UncacheableOutcomeError(outcome)
        return outcome

    try:
        return compiler.builder.cache.get_or_compute(
            "make-targets", key, JobOutcome, compute_outcome
        )
    except _UncacheableOutcomeError as error:
        return error.outcome
