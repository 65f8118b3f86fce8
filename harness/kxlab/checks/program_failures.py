"""Decides which side is to blame for the crashes and kernel reports of generated programs."""

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from kxlab.analysis.boot_comparison import Blame, BootFailure, compare_boots
from kxlab.cache import compute_digest
from kxlab.context import boots, builds
from kxlab.context.kernel_pair import BootEnvironment, KernelPair
from kxlab.context.programs.corpus import Corpus
from kxlab.context.programs.runs import Failure, list_failures
from kxlab.context.target_context import CheckBlocked, TargetContext
from kxlab.guest.plan import BootPlan
from kxlab.guest.session import BUILTIN_ROOTFS
from kxlab.model.base import Outcome
from kxlab.model.check_record import MAIN_VARIANT
from kxlab.model.findings import CheckResult, create_missing_result, make_key, merge_check_results
from kxlab.workloads.syscall_programs.program import Program
from kxlab.workloads.syscall_programs.reproducer import render_reproducer

_MAX_FAILURE_COUNT = 6  # that are repeated, once there is a finding


def build_chosen_kernels(context: TargetContext) -> KernelPair | None:
    """None if kxlab chose the target's config, and neither side builds with it."""
    try:
        return builds.build_kernels(context)
    except CheckBlocked:
        base = context.usage.builds[MAIN_VARIANT].base
        if not context.job.is_implicit or (base and base.outcome is Outcome.PASS):
            raise
    del context.usage.builds[MAIN_VARIANT]
    context.add_note(f"{context.check} did not run here: neither side builds with this config")
    return None


def attribute_failures(
    context: TargetContext,
    kernels: KernelPair,
    corpus: Corpus,
    failures: Sequence[Failure],
    create_plan: Callable[[Failure, Sequence[int]], BootPlan],
    get_program: Callable[[int], Program],
) -> CheckResult:
    """Repeat each failure on fresh boots of both sides. `create_plan` also takes program ids."""
    results, subjects_by_plan = list[CheckResult](), dict[str, set[str]]()

    def repeat_failure(failure: Failure, program_ids: list[int], batch: Sequence[int]) -> bool:
        """Whether running `batch` shows `failure` again, or another that is a finding."""
        plan = create_plan(failure, batch)
        plan = replace(plan, name=f"{plan.name}-{compute_digest(plan)[:6]}")
        if plan.name in subjects_by_plan:
            return failure.subject in subjects_by_plan[plan.name]
        boot_failures, subjects = _compare_sides(context, kernels, plan)
        # A report that both sides log in every boot is no repeat of another failure.
        if failure.subject not in subjects and all(
            x.blame is not Blame.PATCH for x in boot_failures
        ):
            return False
        subjects_by_plan[plan.name] = subjects
        lines = [_save_program(context, corpus, get_program(x)) for x in program_ids]
        results.extend(_convert_failure(context, x, lines) for x in boot_failures)
        return True

    for index, (failure, program_ids) in enumerate(_group_failures(failures)):
        # A failure may need the state that earlier programs left. After a finding, that state is
        # most likely the finding's own damage.
        has_finding = any(result.findings for result in results)
        batches = [program_ids] if has_finding else [program_ids, failure.batch]
        if has_finding and index >= _MAX_FAILURE_COUNT:
            message = f"a further kernel failure was not compared with base: {failure.subject}"
        elif any(repeat_failure(failure, program_ids, batch) for batch in batches):
            continue
        else:
            message = f"a kernel failure did not repeat: {failure.subject}"
        missing_result = create_missing_result(
            context.check, failure.subject, message, secondary=has_finding
        )
        results.append(CheckResult(missing_results=(missing_result,)))
    return merge_check_results(results)


def _group_failures(failures: Sequence[Failure]) -> list[tuple[Failure, list[int]]]:
    """One failure of each kind, and the programs that repeat it. One slow scan serves all leaks."""
    groups: dict[str | None, tuple[Failure, list[int]]] = {}
    subjects = set()
    for failure in failures:
        _, program_ids = groups.setdefault(
            None if failure.is_leak else failure.subject, (failure, [])
        )
        is_new = failure.subject not in subjects and failure.program_id not in program_ids
        if is_new and failure.program_id is not None:
            program_ids.append(failure.program_id)
        subjects.add(failure.subject)
    return list(groups.values())


def _compare_sides(
    context: TargetContext, kernels: KernelPair, plan: BootPlan
) -> tuple[list[BootFailure], set[str]]:
    """The failures with their blame, and each `Failure.subject` that either side showed."""
    boots_by_side = boots.run_plan(context, BootEnvironment(kernels, BUILTIN_ROOTFS, plan), plan)
    attempts = (*boots_by_side.base, *boots_by_side.patched)
    subjects = {x.subject for attempt in attempts for x in list_failures(attempt.boot, (), None)}
    # The context's own evaluation would make a missing result of what fails on both sides.
    return list(compare_boots(context.usage.boots.pop(plan.name), context.job.hunks)), subjects


def _save_program(context: TargetContext, corpus: Corpus, program: Program) -> str:
    comment = ["The kernel crashed, hung or logged a report during this program."]
    text = render_reproducer(program, context.job.arch, corpus.abis, comment)
    return f"program: {context.save_artifact(f'{context.check}-program-{program.id}.c', text)}"


def _convert_failure(
    context: TargetContext, failure: BootFailure, extra_lines: list[str]
) -> CheckResult:
    check, finding = context.check, failure.finding
    finding = replace(
        finding,
        check=check,
        key=make_key(check, failure.subject),
        lines=(*finding.lines, *extra_lines),
    )
    if failure.blame is Blame.PATCH:
        return CheckResult(findings=(finding,))
    if failure.blame is Blame.FIXED:
        return CheckResult(fixes=(finding,))
    # Without the failure on base, BOTH means that base did not run that far.
    if failure.blame in (Blame.FLAKY, Blame.REPORT) or not failure.is_on_base:
        missing_result = create_missing_result(
            check, failure.subject, finding.message, secondary=failure.blame is Blame.REPORT
        )
        return CheckResult(missing_results=(missing_result,))
    return CheckResult(known=(finding,))
