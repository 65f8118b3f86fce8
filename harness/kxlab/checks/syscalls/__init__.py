"""`syscalls`: user space gets the same answers from both kernels."""

from collections import Counter
from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from kxlab.build.kconfig import LEAN
from kxlab.checks import program_failures, wide_targets
from kxlab.checks.protocol import GuestCheck, PlanningContext
from kxlab.checks.syscalls import confirmation, findings
from kxlab.context import builds
from kxlab.context.kernel_pair import KernelPair
from kxlab.context.programs import runs
from kxlab.context.programs.corpus import Corpus
from kxlab.context.programs.search import search_programs
from kxlab.context.target_context import TargetContext
from kxlab.guest.plan import BootPlan
from kxlab.model.base import Record, Sides
from kxlab.model.findings import (
    CheckResult,
    CheckStatus,
    create_missing_result,
    merge_check_results,
)
from kxlab.model.policy import Policy
from kxlab.model.spec import TargetSpec

# With fewer of its programs finished on both sides, a run is no evidence.
_MIN_FINISHED_FRACTION = 0.8


class SyscallsEvidence(Record, frozen=True):
    result: CheckResult
    program_count: int = 0  # those that finished on both sides


class SyscallsCheck(GuestCheck[SyscallsEvidence]):
    name = "syscalls"
    evidence_type = SyscallsEvidence

    def select_targets(self, context: PlanningContext) -> Sequence[TargetSpec]:
        """A wide kernel stands for its architecture's lean one."""
        wide_specs = wide_targets.select_wide_targets(context)
        lean_specs = [replace(spec, profile=LEAN, name="") for spec in wide_specs]
        own_specs = [spec for spec in super().select_targets(context) if spec not in lean_specs]
        return list(dict.fromkeys([*own_specs, *wide_specs]))

    def collect_evidence(self, context: TargetContext) -> SyscallsEvidence:
        base = builds.build_base(context)
        if base.ok:
            # Base's boot overlaps patched's build.
            start = partial(_run_base_corpus, context, KernelPair(base, base))
            context.workspace.submit_task("base corpus", start)
        if not (kernels := program_failures.build_chosen_kernels(context)):
            return SyscallsEvidence(CheckResult(status=CheckStatus.NOT_REACHED))
        return compare_kernels(context, kernels, Corpus(kernels.reference, context.host.cache))

    def evaluate_target(self, evidence: SyscallsEvidence, policy: Policy) -> CheckResult:
        return evidence.result


def _run_base_corpus(context: TargetContext, kernels: KernelPair) -> None:
    corpus = Corpus(kernels.reference, context.host.cache)
    _run_on_base(context, kernels, corpus, corpus.encoded_programs)


def _run_on_base(
    context: TargetContext, kernels: KernelPair, corpus: Corpus, programs: runs.EncodedPrograms
) -> runs.ProgramRun:
    if not kernels.base or not programs:
        return runs.ProgramRun()
    plan = runs.create_program_plan(context, kernels.base)
    return runs.run_programs(context, kernels.base, plan, programs, corpus.abis[0])


def compare_kernels(
    context: TargetContext, kernels: KernelPair, corpus: Corpus
) -> SyscallsEvidence:
    search = search_programs(context, kernels, corpus)
    context.record_coverage(search.coverage)
    directed = corpus.encode_programs(search.directed_programs.values())
    context.report_progress("running programs", "on base")
    base_runs = [
        _run_on_base(context, kernels, corpus, x) for x in (corpus.encoded_programs, directed)
    ]
    outcomes = Sides(base_runs[0].outcomes | base_runs[1].outcomes, search.outcomes)
    programs = corpus.encoded_programs | directed

    def create_plan(_: runs.Failure, program_ids: Sequence[int]) -> BootPlan:
        # With the marks of the search, patched replays its boot exactly.
        plan = runs.create_program_plan(context, kernels.reference, traces_calls=True)
        return runs.add_programs(plan, {key: programs[key] for key in program_ids})

    get_program = partial(search.get_program, corpus=corpus)
    failures = Sides([*base_runs[0].failures, *base_runs[1].failures], list(search.failures))
    failure_result = program_failures.attribute_failures(
        context, kernels, corpus, _drop_shared(failures), create_plan, get_program
    )
    finished_ids = sorted(outcomes.patched.keys() & (outcomes.base if kernels.base else programs))
    results = [failure_result]
    # A crash that the patch fixes excuses base alone.
    finished_count = len(outcomes.patched if failure_result.fixes else finished_ids)
    if finished_count < _MIN_FINISHED_FRACTION * len(programs):
        message = f"only {len(finished_ids)} of {len(programs)} programs finished on both sides"
        missing_result = create_missing_result(
            context.check, "programs", message, secondary=bool(failure_result.findings)
        )
        results.append(CheckResult(missing_results=(missing_result,)))
    if both := kernels.both:
        failed_ids = {failure.program_id for failure in (*failures.base, *failures.patched)}
        differing_programs = (
            get_program(key)
            for key in finished_ids
            if outcomes.base[key] != outcomes.patched[key] and key not in failed_ids
        )
        differences = confirmation.confirm_differences(
            context, both, corpus, differing_programs, outcomes
        )
        results += (findings.describe_difference(context, corpus, search, x) for x in differences)
    result = merge_check_results(results)
    if not search.has_reached_change:
        result = replace(result, status=CheckStatus.NOT_REACHED)
    return SyscallsEvidence(result, len(finished_ids))


def _drop_shared(failures: Sides[list[runs.Failure]]) -> list[runs.Failure]:
    """Without what both sides showed equally often in one program, which needs no further boot.

    Two reports from one function have the same subject.
    """
    base = Counter((x.subject, x.program_id) for x in failures.base)
    patched = Counter((x.subject, x.program_id) for x in failures.patched)
    return [
        x
        for x in (*failures.patched, *failures.base)
        if patched[x.subject, x.program_id] != base[x.subject, x.program_id]
    ]
