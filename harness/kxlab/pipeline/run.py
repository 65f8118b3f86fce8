"""A whole run: select the sources, plan, execute the jobs, and compute the verdict."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from msgspec.structs import replace

from kxlab import output
from kxlab.cache import Cache, get_max_size_bytes
from kxlab.checks.registry import CHECKS
from kxlab.context.host_resources import open_host_resources
from kxlab.context.job import Job
from kxlab.evaluation import verdict
from kxlab.model.events import (
    EventHandler,
    ProgressEvent,
    ProvisionalResultEvent,
    RunStartedEvent,
    TargetFinishedEvent,
)
from kxlab.model.plan import RunPlan
from kxlab.model.result import Result, Target
from kxlab.pipeline import plan_file, planner, store, target_matrix
from kxlab.pipeline.executor import Executor, check_host, map_jobs, run_locally
from kxlab.pipeline.request import Request
from kxlab.pipeline.target_runner import TargetRunner
from kxlab.source.resolution import ResolvedSources


@dataclass(frozen=True)
class PlannedRun:
    """A request that has been validated and planned, with nothing built yet."""

    request: Request
    selection: ResolvedSources
    plan: RunPlan
    jobs: Sequence[Job]  # this shard's
    runner: TargetRunner

    def execute_jobs(self, executor: Executor = run_locally) -> Result:
        """The result, with its verdict. It is not saved yet."""
        runner, target_ids = self.runner, tuple(job.spec.id for job in self.jobs)
        if executor is run_locally:
            for job in self.jobs:
                check_host(job, runner.host)
        output.check_targets(runner.output_directory, target_ids)
        runner.event_handler(RunStartedEvent(self.selection.change, target_ids))
        targets = (
            self._run_preview() if self.request.preview and not self.request.each_patch else {}
        )
        remaining_jobs = [job for job in self.jobs if job.spec.id not in targets]
        targets |= {target.id: target for target in executor(remaining_jobs, runner)}
        return self.evaluate_targets([targets[name] for name in target_ids if name in targets])

    def evaluate_targets(self, targets: Sequence[Target]) -> Result:
        planned_checks = {name for target in self.plan.targets for name in target.checks}
        result = Result(
            kxlab=version("kxlab"),
            change=self.selection.change,
            policy=self.runner.policy,
            checks=tuple(name for name in CHECKS if name in planned_checks),
            skipped_checks=self.plan.skipped_checks,
            planned=tuple(target.spec.id for target in self.plan.targets),
            uncovered_hunks=self.plan.uncovered_hunks,
            targets=tuple(targets),
        )
        return verdict.evaluate_run(result)

    def save_result(self, result: Result) -> Result:
        store.publish_result(result, self.runner.output_directory)
        return result

    def _run_preview(self) -> dict[str, Target]:
        """Show the result of --quick. Returns the targets for which it is final already."""

        def run_quick_job(job: Job) -> Target:
            target = self.runner.run_target(replace(job, options=replace(job.options, quick=True)))
            self.runner.event_handler(
                ProgressEvent(target.id, "waiting")
                if target.provisional
                else TargetFinishedEvent(target)
            )
            return target

        targets = map_jobs(run_quick_job, self.jobs)
        if any(target.provisional for target in targets):
            self.runner.event_handler(ProvisionalResultEvent(self.evaluate_targets(targets)))
        return {target.id: target for target in targets if not target.provisional}


def run_request(
    request: Request, cache: Cache, event_handler: EventHandler, executor: Executor = run_locally
) -> Result:
    """The result, which is also saved in `request.out`."""
    with plan_run(request, cache, event_handler) as run:
        return run.save_result(run.execute_jobs(executor))


@contextmanager
def plan_run(request: Request, cache: Cache, event_handler: EventHandler) -> Iterator[PlannedRun]:
    """Every command that gives a verdict on a change starts here."""
    max_cache_bytes, output_directory = get_max_size_bytes(), Path(request.out).absolute()
    store.prepare_output_directory(output_directory)
    with open_host_resources(cache, request.jobs, sandboxed=not request.unconfined) as host:
        selection, settings = planner.select_sources(request, host)
        options = target_matrix.create_job_options(request, settings)
        runner = TargetRunner(
            host, target_matrix.create_policy(request, settings), event_handler, output_directory
        )
        revision_ids = planner.get_revision_ids(request, selection)
        if request.plan:
            plan = plan_file.load_plan(request, settings, options, revision_ids)
        else:
            changed_paths = [hunk.path for hunk in selection.change.hunks]
            plan = planner.compute_plan(
                request, settings, options, host, revision_ids, changed_paths, lambda: selection
            )
        jobs = planner.create_jobs(plan, request, selection, options, host)
        yield PlannedRun(request, selection, plan, jobs, runner)
    cache.prune_entries(max_cache_bytes)
