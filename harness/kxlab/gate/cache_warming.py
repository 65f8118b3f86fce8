"""Computes, in the target branch's own run, what its pull requests need of base."""

import sys
from collections.abc import Iterator

from msgspec.structs import replace

from kxlab.build.config_selection.kconfig_index import KconfigIndex
from kxlab.checks.boot import BootCheck
from kxlab.config.architecture import get_arch
from kxlab.context import boots
from kxlab.context.job import Job
from kxlab.context.kernel_pair import KernelPair
from kxlab.context.object_configs import get_default_config
from kxlab.context.target_context import TargetContext
from kxlab.errors import KxlabError, format_error
from kxlab.gate import plan
from kxlab.gate.checkout import Checkout
from kxlab.pipeline.executor import map_jobs
from kxlab.pipeline.run import PlannedRun
from kxlab.rootfs import RootSpec
from kxlab.source.search.include_graph import IncludeGraph
from kxlab.workloads import smoke


def warm_cache(checkout: Checkout, run: PlannedRun) -> None:
    """`run` compares a commit with itself, so its checks have skipped nearly all their work."""

    def warm_job(job: Job) -> None:
        try:
            with run.runner.open_workspace(job) as workspace:
                _warm_target(TargetContext(workspace, "cache"))
        except KxlabError as error:
            print(f"{job.spec.id} is not cached: {format_error(error)}", file=sys.stderr)

    source_store, source = run.runner.host.source_store, run.selection.sources.base
    # A query builds the index of the whole tree.
    KconfigIndex(source_store, source).get_entries("Kconfig")
    IncludeGraph(source_store, source).list_includers("include/linux/sched.h")
    jobs = {job.spec: job for job in (*_iterate_architecture_jobs(checkout, run), *run.jobs)}
    map_jobs(warm_job, [job for job in jobs.values() if not job.impossible_reason])


def _iterate_architecture_jobs(checkout: Checkout, run: PlannedRun) -> Iterator[Job]:
    """Each shard's jobs for a change to its own directory, which moves the sanitizers there."""
    request = replace(run.request, plan="")
    for shard, job in {job.spec.shard: job for job in run.jobs}.items():
        path = f"arch/{get_arch(shard).kernel.source}/Makefile"
        for target in plan.get_plan(checkout, request, assumed_paths=[path]).targets:
            if target.spec.shard == shard and not target.spec.auto:
                yield replace(job, spec=target.spec, checks=target.checks)


def _warm_target(context: TargetContext) -> None:
    job, source = context.job, context.job.sources.base
    if job.spec.objects_only:
        context.prepare_objects(source, get_default_config(objects_only=True)).result()
        return
    kernel = context.build_kernel(source).result()
    if kernel.ok and BootCheck.name in job.checks:
        environment = boots.create_environment(context, KernelPair(kernel, kernel), RootSpec())
        for boot_plan in smoke.create_core_plans(kernel, job.options.append):
            context.run_guest(kernel, environment, boot_plan).result()
