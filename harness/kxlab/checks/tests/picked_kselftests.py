"""Runs the kselftest programs that cover the change. Both kernels run the same executables."""

import dataclasses
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from kxlab import process
from kxlab.build.kernel_build import KernelBuild
from kxlab.checks.tests import picked, runners
from kxlab.context import builds
from kxlab.context.target_context import TargetContext
from kxlab.guest.plan import MACHINE_STEP, BootPlan
from kxlab.guest.userland_compiler import CompilationResult, UserlandCompiler
from kxlab.model.check_record import MAIN_VARIANT
from kxlab.source.store import Source
from kxlab.workloads import kselftest, kselftest_discovery
from kxlab.workloads.kselftest_discovery import Program

_PLAN_NAME = "picked-kselftests"
_COMPILER_THREAD_COUNT = 8

type _Executables = Mapping[Program, CompilationResult]


def run_programs(context: TargetContext, results: picked.PickedResults) -> None:
    job, source_store = context.job, context.host.source_store
    paths = job.list_touched_files(source_store)
    if not (programs := kselftest_discovery.find_programs(source_store, job.sources, paths)):
        return
    source = kselftest_discovery.derive_test_source(source_store, job.sources)
    if source.id == job.sources.base.id and not _is_kernel_affected(context):
        return
    picked.build_kernels(context, MAIN_VARIANT)
    kernels = picked.get_kernels(context)
    executables = originals = _compile_programs(context, kernels.patched, source, programs)
    if source.id != job.sources.base.id:
        old_programs = [
            x for x in programs if source_store.get_file(job.sources.base, x.source_path)
        ]
        originals = _compile_programs(context, kernels.patched, job.sources.base, old_programs)
    for program, compiled in executables.items():
        title = f"kselftest {program.collection}:{program.name}"
        if not compiled.ok:
            with picked.drop_on_error(context, title):
                original = originals.get(program, compiled)
                failure = runners.describe_compile_failure(context, title, original, compiled)
                results.compile_failures.append(failure)
    environment = picked.create_environment(context, kernels, _PLAN_NAME)
    plan = _add_programs(environment.plan, executables)
    if not plan.files:
        return
    collections = dict.fromkeys(program.collection for program in programs)
    context.add_note(f"picked kselftests of {', '.join(collections)}")
    runs = picked.run_plan(context, environment, plan).patched[:1]
    if originals is not executables:
        original_plan = _add_programs(environment.plan, originals)
        results.regressions += picked.find_regressions(
            context, plan.name, environment, original_plan
        )
        results.has_reached_change |= any(program.source_path in paths for program in programs)
    picked.note_inconclusive_failures(context, plan.name, results.regressions)
    step_names = {step.name for step in plan.steps if step.program}
    coverage = context.measure_coverage(kernels, runs).result()
    results.has_reached_change |= any(step_names.intersection(x.workloads) for x in coverage)


def _is_kernel_affected(context: TargetContext) -> bool:
    try:
        builds.build_base(context)
    except builds.TargetUnaffected:
        return False
    return True


def _compile_programs(
    context: TargetContext, kernel: KernelBuild, source: Source, programs: Sequence[Program]
) -> _Executables:
    """Compile the versions in `source`, for the architecture of `kernel`."""
    context.report_progress("compiling tests", "kselftests")
    compiler = UserlandCompiler(dataclasses.replace(kernel, source=source), context.host.builder)
    compiled = process.map_in_threads(
        lambda program: compiler.compile_selftest(program.directory, program.name),
        programs,
        _COMPILER_THREAD_COUNT,
    )
    return dict(zip(programs, compiled, strict=True))


def _add_programs(plan: BootPlan, executables: _Executables) -> BootPlan:
    files, steps = {}, [MACHINE_STEP]
    for program, compiled in executables.items():
        if data := compiled.files.get(program.name):
            path = f"kselftest/{program.directory}/{program.name}"
            files[path] = data
            steps.append(kselftest.create_step(program.collection, program.name, path))
    return replace(plan, steps=tuple(steps), files=frozendict(files))
