"""Where jobs run. This module runs them on this machine; kxlab.cluster has the other executor."""

import os
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from kxlab import process
from kxlab.build import sandbox, toolchain
from kxlab.checks.protocol import GuestCheck
from kxlab.checks.registry import CHECKS
from kxlab.context.host_resources import HostResources
from kxlab.context.job import Job
from kxlab.evaluation import verdict
from kxlab.model.events import TargetFinishedEvent
from kxlab.model.result import Target
from kxlab.pipeline import per_patch
from kxlab.pipeline.target_runner import TargetRunner

type Executor = Callable[[Sequence[Job], TargetRunner], list[Target]]


def run_locally(jobs: Sequence[Job], runner: TargetRunner) -> list[Target]:
    # Single objects show an error soonest. The kernels that checks add show the most, and are the
    # slowest, so the others fill the CPUs beside them.
    ordered_jobs = sorted(jobs, key=lambda job: (not job.spec.objects_only, not job.is_implicit))
    return map_jobs(lambda job: run_job(job, runner), ordered_jobs)


def map_jobs[T](function: Callable[[Job], T], jobs: Sequence[Job]) -> list[T]:
    # Threads mostly wait for the job server. A few more than CPUs fill each other's serial phases.
    return process.map_in_threads(function, jobs, (os.process_cpu_count() or 1) + 3)


def run_job(job: Job, runner: TargetRunner) -> Target:
    """Run `job`'s target and, with --each-patch, each of its patches."""
    target = runner.run_target(job)
    if job.each_patch and not target.impossible:
        steps = tuple(per_patch.run_steps(job, target, runner))
        target = verdict.evaluate_target(replace(target, steps=steps), runner.policy)
    runner.event_handler(TargetFinishedEvent(target))
    return target


def check_host(job: Job, host: HostResources) -> bool:
    """Whether the job builds anything. Raises HostError for a tool that this machine lacks."""
    if job.impossible_reason or job.changes_only_prose:
        return False
    # The compile check reports a missing compiler itself, with a key that can be accepted.
    if not job.spec.objects_only:
        toolchain.find_toolchain(job.spec.arch, job.spec.cc)
    process.find_program("rsync")
    if any(isinstance(CHECKS[name], GuestCheck) for name in job.checks):
        process.find_program(job.arch.qemu.program)
    if host.sandboxed:
        sandbox.require_sandbox()
    return True
