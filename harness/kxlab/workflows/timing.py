"""`kxlab bench --timed`, --export and --import: a run, and then timings with the machine idle."""

from pathlib import Path

from msgspec.structs import replace

from kxlab.analysis import timing_statistics
from kxlab.cache import Cache
from kxlab.checks.bench import BenchCheck, preparation
from kxlab.context.job import Job
from kxlab.context.target_context import TargetContext
from kxlab.errors import InputError, KxlabError
from kxlab.model.events import EventHandler
from kxlab.model.result import Result, Target, load_result, save_result
from kxlab.model.timing import TimingResult
from kxlab.pipeline import store
from kxlab.pipeline.request import Request
from kxlab.pipeline.run import PlannedRun, plan_run
from kxlab.workflows import timed_boots, timing_bundle


def run_with_timing(request: Request, cache: Cache, event_handler: EventHandler) -> Result:
    """The result, which is also saved in `request.out` and in each exported bundle."""
    timing_statistics.validate_boot_count(request.boots)
    if request.quick or request.scheduler:
        raise InputError("--timed and --export need full builds on this machine")
    if request.export:
        timing_bundle.validate_bundle_directory(Path(request.export))
    with plan_run(request, cache, event_handler) as run:
        bundles: list[Path] = []
        pairs = zip(run.jobs, run.execute_jobs().targets, strict=True)
        result = run.evaluate_targets([_time_target(run, *pair, bundles) for pair in pairs])
        for directory in bundles:
            save_result(result, directory)
        return run.save_result(result)


def import_timings(bundle: Path, output_directory: Path) -> Result:
    """The run that exported `bundle`, with the timings from the logs in it."""
    target_id, timings = (
        timing_bundle.read_manifest(bundle).target,
        timing_bundle.evaluate_logs(bundle),
    )
    result = load_result(bundle)
    targets = (
        replace(t, timed=t.timed | timings) if t.id == target_id else t for t in result.targets
    )
    result = replace(result, targets=tuple(targets))
    store.prepare_output_directory(output_directory)
    store.publish_result(result, output_directory)
    return result


def _time_target(run: PlannedRun, job: Job, target: Target, bundles: list[Path]) -> Target:
    """Time or export each benchmark that could be counted. Every kernel is in the cache by now."""
    if BenchCheck.name not in job.checks:
        return target
    request, timings = run.request, dict[str, TimingResult]()
    with run.runner.open_workspace(job) as workspace:
        context = TargetContext(workspace, BenchCheck.name)
        for benchmark in job.options.benches:
            names = [
                name for name, bench in target.bench.items() if bench.benchmark == benchmark.name
            ]
            if not names:
                continue
            subject = f"timing:{benchmark.name}:{target.id}"
            with context.catch_missing_result(subject, f"{benchmark.name} was not timed: "):
                environment = preparation.prepare_benchmark(context, benchmark)
                if request.export:
                    is_only_bundle = sum(len(x.options.benches) for x in run.jobs) == 1
                    directory = Path(
                        request.export, "" if is_only_bundle else f"{target.id}-{benchmark.name}"
                    )
                    timing_bundle.export_bundle(
                        context, environment, names, directory, request.boots
                    )
                    bundles.append(directory)
                    context.add_note(f"the bundle for {benchmark.name} is in {directory}")
                if request.timed:
                    emulate = request.accel == "tcg"
                    timings |= timed_boots.time_benchmarks(
                        context,
                        environment,
                        names,
                        request.boots,
                        job_count=request.jobs,
                        emulate=emulate,
                    )
                    if skipped := [name for name in names if name not in timings]:
                        raise KxlabError(f"{skipped[0]} exited with status 4 (skip)")
    result = target.checks[BenchCheck.name]
    result = replace(
        result, missing_results=(*result.missing_results, *context.usage.missing_results)
    )
    notes = (*target.notes, *context.usage.notes)
    return replace(
        target, timed=timings, notes=notes, checks=target.checks | {BenchCheck.name: result}
    )
