"""Boots both sides of a target. A failure is repeated on both before either is blamed."""

from collections.abc import Sequence

from msgspec.structs import replace

from kxlab import rootfs
from kxlab.analysis import boot_comparison
from kxlab.context import builds, crash_reports
from kxlab.context.kernel_pair import BootEnvironment, KernelPair
from kxlab.context.target_context import CheckBlocked, TargetContext
from kxlab.guest import virtme
from kxlab.guest.plan import BootPlan, ExecutionMode
from kxlab.guest.session import BootArtifacts
from kxlab.model.base import Outcome, Side, Sides
from kxlab.model.records import Boot
from kxlab.rootfs import RootFilesystem, RootSpec
from kxlab.workloads import requirements, smoke
from kxlab.workloads.options import VIRTME

MAX_ATTEMPTS = 5
# Selections from `smoke.create_core_plans`.
ALL_CORE_BOOTS, SMOKE_BOOT, COUNT_BOOT = slice(None), slice(1), slice(-1, None)

Attempts = Sides[list[BootArtifacts]]  # base's list is empty if base did not build


def run_plan(
    context: TargetContext, environment: BootEnvironment, plan: BootPlan | Sides[BootPlan]
) -> Attempts:
    """Every attempt of both sides at `plan`. Their failures are evaluated for the check."""
    plans = plan if isinstance(plan, Sides) else Sides(plan, plan)
    name = plans.patched.name
    runs: dict[Side, list[BootArtifacts]] = {"base": [], "patched": []}
    boots: dict[Side, list[Boot]] = {"base": [], "patched": []}
    for attempt in range(MAX_ATTEMPTS):
        context.report_progress("booting", f"{name}, attempt {attempt + 1}" if attempt else name)
        futures = {
            side: context.run_guest(kernel, environment, getattr(plans, side), attempt)
            for side, kernel in environment.kernels.list_sides()
        }
        for side, future in futures.items():
            run = future.result()
            suffix = f"-{attempt + 1}" if attempt else ""
            log_path = context.save_artifact(f"{side}-{name}{suffix}.log", run.log_path)
            runs[side].append(run)
            kernel, log = getattr(environment.kernels, side), replace(run.boot.log, path=log_path)
            problems = (crash_reports.decode_report(context, kernel, x) for x in run.boot.problems)
            boots[side].append(replace(run.boot, log=log, problems=tuple(problems)))
        context.usage.boots[name] = Sides(tuple(boots["base"]), tuple(boots["patched"]))
        if boot_comparison.is_settled(boots["base"], boots["patched"], context.job.hunks):
            break
    return Sides(runs["base"], runs["patched"])


def find_clean_run(attempts: Sequence[BootArtifacts]) -> BootArtifacts | None:
    return next((run for run in attempts if run.boot.outcome is Outcome.PASS), None)


def start_core_boots(
    context: TargetContext, selection: slice
) -> tuple[BootEnvironment, list[BootPlan]]:
    """Build the main kernels, and start `selection` of the core plans as each side is built."""
    root_spec = context.job.options.root
    if rootfs.get_kernel_options(root_spec):
        root_spec = RootSpec()  # the main variant gets no options for a root filesystem
    base, append = builds.build_base(context), context.job.options.append
    context.build_kernel(context.job.sources.patched)
    if base.ok:
        environment = create_environment(context, KernelPair(base, base), root_spec)
        for plan in smoke.create_core_plans(base, append)[selection]:
            context.run_guest(base, environment, plan)
    environment = create_environment(context, builds.build_kernels(context), root_spec)
    plans = smoke.create_core_plans(environment.kernels.reference, append)[selection]
    for plan in plans:
        context.run_guest(environment.kernels.patched, environment, plan)
    return environment, plans


def require_clean_boot(context: TargetContext) -> KernelPair:
    """The main kernels, once patched has passed the smoke tests. Otherwise raises CheckBlocked."""
    environment, [plan] = start_core_boots(context, SMOKE_BOOT)
    if not find_clean_run(run_plan(context, environment, plan).patched):
        raise CheckBlocked("patched does not pass the smoke tests")
    return environment.kernels


def create_environment(
    context: TargetContext, kernels: KernelPair, root_spec: RootSpec
) -> BootEnvironment:
    """Plain QEMU, with the root `root_spec`."""
    root = _prepare_root(context, root_spec)
    plan = smoke.create_smoke_plan(kernels.reference, context.job.options.append)
    return BootEnvironment(kernels, root, plan)


def _prepare_root(context: TargetContext, root_spec: RootSpec) -> RootFilesystem:
    host = context.host
    return rootfs.prepare_rootfs(
        root_spec, context.job.arch, host.cache, host.job_server, context.report_progress
    )


def create_userland_environment(context: TargetContext) -> BootEnvironment:
    """The user's runner and root, with a shell, on kernels that have the options for them."""
    job, root_spec = context.job, context.job.options.root
    kernels = builds.build_kernels(context, job.get_userland_options(context.host.source_store))
    plan = smoke.create_smoke_plan(kernels.reference, job.options.append)
    plan = replace(plan, mode=ExecutionMode.EMULATE, trace=False)
    if job.options.kunit:
        plan = replace(plan, append=f"{plan.append} kunit.enable=0")
    if not job.options.uses_virtme(job.arch):
        root = _prepare_root(context, requirements.add_shell(root_spec))
        return BootEnvironment(kernels, root, replace(plan, name=root.name))
    if root_spec.name == "builtin" and virtme.is_native(job.arch):
        root = virtme.create_host_rootfs()
    else:
        root = _prepare_root(context, replace(root_spec, name="debian"))
    # virtme-ng's init loads many programs over 9p before it prints anything.
    plan = replace(plan, name=VIRTME, runner=VIRTME, idle_timeout=plan.idle_timeout * 4)
    return BootEnvironment(kernels, root, plan, virtme.create_virtme_launch)
