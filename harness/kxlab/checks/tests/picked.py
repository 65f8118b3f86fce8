"""Builds and boots for the tests that kxlab picked. Those never cause a missing result."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from msgspec.structs import replace

from kxlab.analysis.boot_comparison import Blame, BootFailure, compare_boots
from kxlab.checks.tests.runners import CompileFailure
from kxlab.context import boots, builds
from kxlab.context.kernel_pair import BootEnvironment, KernelPair
from kxlab.context.target_context import TargetContext
from kxlab.errors import KxlabError, format_error
from kxlab.guest.plan import MACHINE_STEP, BootPlan, ExecutionMode
from kxlab.model.base import Outcome, Record, Sides
from kxlab.model.findings import Finding
from kxlab.model.records import Boot, Build
from kxlab.rootfs import RootSpec
from kxlab.workloads.options import get_idle_timeout

_MAX_LISTED_FAILURES = 5


class TestRegression(Record, frozen=True):
    """A changed test that fails on both kernels, although base's version passes on base."""

    subject: str
    finding: Finding


@dataclass
class PickedResults:
    """What the context's log of builds and boots does not hold."""

    compile_failures: list[CompileFailure] = field(default_factory=list)
    regressions: list[TestRegression] = field(default_factory=list)
    has_reached_change: bool = False


@contextmanager
def drop_on_error(context: TargetContext, title: str) -> Iterator[None]:
    """Turn an error in the block into a note, and continue."""
    usage = context.usage
    try:
        yield
    except (KxlabError, OSError) as error:
        context.add_note(f"dropped {title}: {format_error(error)}")
        usage.kernels = [future for future in usage.kernels if not future.exception()]
        usage.coverage = [future for future in usage.coverage if not future.exception()]
        usage.uses_external_inputs = True  # the next run tries again


def build_kernels(context: TargetContext, variant: str, options: str = "") -> Sides[Build]:
    """Build both sides. A failure of patched alone becomes a finding of `variant`."""
    records = []
    for side, source in context.job.sources.items():
        description = f"{side} with KUnit suites" if options else side
        kernel = context.build_kernel(source, options, description, extends_main=True).result()
        name = f"{side}-{variant}" if variant else side
        records.append(builds.describe_build(context, kernel, name))
    base, patched = records
    if base.outcome is Outcome.PASS and (not options or patched.outcome is Outcome.FAIL):
        context.usage.builds[variant] = Sides(base, patched)
    return Sides(base, patched)


def get_kernels(context: TargetContext, options: str = "") -> KernelPair:
    """The results of `build_kernels`. Raises KxlabError if patched failed."""
    base, patched = (
        context.build_kernel(source, options).result() for _, source in context.job.sources.items()
    )
    if not patched.ok:
        raise KxlabError("patched does not build" if base.ok else "neither side builds")
    return KernelPair(base if base.ok else None, patched)


def create_environment(context: TargetContext, kernels: KernelPair, name: str) -> BootEnvironment:
    """One CPU whose clock counts instructions, so that the host's load cannot fail a test."""
    environment = boots.create_environment(context, kernels, RootSpec())
    plan = replace(
        environment.plan,
        name=name,
        steps=(MACHINE_STEP,),
        cpus=1,
        mode=ExecutionMode.COUNT,
        idle_timeout=get_idle_timeout(),
    )
    return BootEnvironment(kernels, environment.root, plan)


def run_plan(
    context: TargetContext, environment: BootEnvironment, plan: BootPlan
) -> boots.Attempts:
    context.usage.optional_plans.append(plan.name)
    attempts = boots.run_plan(context, environment, plan)
    sides = context.usage.boots[plan.name]
    context.usage.boots[plan.name] = Sides(_remove_absent_tests(sides), sides.patched)
    return attempts


def note_inconclusive_failures(
    context: TargetContext, plan_name: str, regressions: Sequence[TestRegression]
) -> None:
    regressed_subjects = {regression.subject for regression in regressions}
    failures = _compare_sides(context, plan_name)
    for blame, reason in ((Blame.BOTH, "base does not pass either"), (Blame.FLAKY, "flaky")):
        messages = [
            failure.finding.message
            for failure in failures
            if failure.blame is blame and failure.subject not in regressed_subjects
        ]
        if messages:
            omitted_count = len(messages[_MAX_LISTED_FAILURES:])
            suffix = f"; and {omitted_count} more" if omitted_count else ""
            listing = "; ".join(messages[:_MAX_LISTED_FAILURES])
            context.add_note(f"dropped ({reason}): {listing}{suffix}")


def find_regressions(
    context: TargetContext, plan_name: str, environment: BootEnvironment, original_plan: BootPlan
) -> list[TestRegression]:
    """The tests of `plan_name` that fail on both sides, but pass in base's version.

    `original_plan` runs that version on the base kernel of `environment`.
    """
    failures = [x for x in _compare_sides(context, plan_name) if x.blame is Blame.BOTH]
    if not (failures and environment.kernels.base):
        return []
    original = context.run_guest(environment.kernels.base, environment, original_plan).result()
    patched_boots = context.usage.boots[plan_name].patched
    sides = Sides((replace(original.boot, name=plan_name),), patched_boots)
    passed_subjects = {f"test {x.name}" for x in original.boot.tests if x.outcome is Outcome.PASS}
    return [
        TestRegression(failure.subject, failure.finding)
        for failure in compare_boots(sides, context.job.hunks)
        if failure.blame is Blame.PATCH and failure.subject in passed_subjects
    ]


def _compare_sides(context: TargetContext, plan_name: str) -> list[BootFailure]:
    return list(compare_boots(context.usage.boots[plan_name], context.job.hunks))


def _remove_absent_tests(sides: Sides[tuple[Boot, ...]]) -> tuple[Boot, ...]:
    """Base's boots without the passes that patched lacks, after a crash or a deleted test."""
    names = {test.name for boot in sides.patched for test in boot.tests}
    return tuple(
        replace(
            boot,
            tests=tuple(x for x in boot.tests if x.name in names or x.outcome is not Outcome.PASS),
        )
        for boot in sides.base
    )
