"""`sanitize`: with sanitizers on and allocations failing, the patch adds no kernel report."""

from collections import Counter
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from kxlab.checks import program_failures, wide_targets
from kxlab.checks.protocol import GuestCheck, PlanningContext
from kxlab.context import builds
from kxlab.context.builds import TargetUnaffected
from kxlab.context.kernel_pair import KernelPair
from kxlab.context.programs import runs
from kxlab.context.programs.corpus import Corpus
from kxlab.context.programs.search import WORKLOAD_NAME, search_programs
from kxlab.context.target_context import CheckBlocked, TargetContext
from kxlab.context.target_workspace import TargetWorkspace
from kxlab.guest.plan import BootPlan
from kxlab.model.base import Record
from kxlab.model.findings import (
    CheckResult,
    CheckStatus,
    create_missing_result,
    merge_check_results,
)
from kxlab.model.measures import CoverageLevel
from kxlab.model.policy import Policy
from kxlab.model.spec import TargetSpec
from kxlab.workloads import smoke
from kxlab.workloads.syscall_programs.program import Program

# A sanitized kernel runs about three programs a second, and a sweep runs its program several times.
_MAX_PROGRAM_COUNT, _MAX_SWEEP_COUNT = 24, 8
_MAX_SWEEPS_PER_NAME = 3
_MAX_FOCUS_COUNT = 100
_MIN_IDLE_TIMEOUT = 20
# A sanitized timer interrupt is long, so there should be more instructions between two of them.
_ICOUNT_SHIFT = 3
_KERNEL_PARAMETERS = (
    "kasan_multi_shot",
    # A leak scan holds the RCU read lock for over 20 s of the guest's time.
    "rcupdate.rcu_cpu_stall_timeout=300",
    # These fill tracefs and /sys/kernel/slab, which nothing reads, and take half of the boot.
    "initcall_blacklist=trace_eval_init,tracer_init_tracefs,slab_sysfs_init,slab_late_init",
)


class SanitizeEvidence(Record, frozen=True):
    result: CheckResult
    program_count: int = 0
    sweep_count: int = 0  # of calls whose allocations failed in turn


class SanitizeCheck(GuestCheck[SanitizeEvidence]):
    name = "sanitize"
    evidence_type = SanitizeEvidence

    def select_targets(self, context: PlanningContext) -> Sequence[TargetSpec]:
        spec = wide_targets.select_sanitizer_target(context)
        return [spec] if spec else []

    def collect_evidence(self, context: TargetContext) -> SanitizeEvidence:
        if not (kernels := program_failures.build_chosen_kernels(context)):
            return SanitizeEvidence(CheckResult(status=CheckStatus.NOT_REACHED))
        corpus = Corpus(kernels.reference, context.host.cache)
        programs = [replace(x, id=key) for key, x in enumerate(_select_programs(context, corpus))]
        encoded = corpus.encode_programs(programs)
        plan = _create_plan(context, kernels)
        context.report_progress("running programs", "with sanitizers")
        run = runs.trace_programs(context, kernels, plan, encoded, corpus.abis[0])
        coverage = context.measure_coverage(
            kernels, run.boots, {runs.PROGRAMS_STEP.name: WORKLOAD_NAME}
        )

        def create_plan(failure: runs.Failure, program_ids: Sequence[int]) -> BootPlan:
            # The programs that caused a failure need no smoke tests before them.
            needs_smoke_tests = not program_ids or program_ids == failure.batch
            steps = plan.steps if needs_smoke_tests else (runs.PROGRAMS_STEP,)
            environment = plan.environment | {"KXLAB_LEAK_SCAN": str(int(failure.is_leak))}
            repeat_plan = replace(plan, steps=steps, environment=environment)
            return runs.add_programs(repeat_plan, {key: encoded[key] for key in program_ids})

        result = program_failures.attribute_failures(
            context, kernels, corpus, run.failures, create_plan, programs.__getitem__
        )
        # The leak scan follows the last program.
        if programs[-1].id not in run.outcomes and not result.findings:
            message = "the programs did not run to their end, so there was no scan for leaks"
            missing_result = create_missing_result(
                self.name, "programs", message, base_fails=bool(result.known)
            )
            result = merge_check_results([result, CheckResult(missing_results=(missing_result,))])
        if all(hunk.level is not CoverageLevel.EXECUTED for hunk in coverage.result()):
            result = replace(result, status=CheckStatus.NOT_REACHED)
        sweep_count = sum(program.fault_call is not None for program in programs)
        return SanitizeEvidence(result, len(run.outcomes), sweep_count)

    def evaluate_target(self, evidence: SanitizeEvidence, policy: Policy) -> CheckResult:
        return evidence.result


def _create_plan(context: TargetContext, kernels: KernelPair) -> BootPlan:
    """The smoke tests, the programs and the leak scan, in one boot."""
    parameters = [context.job.options.append, *_KERNEL_PARAMETERS]
    if delay_loops := context.job.arch.qemu.delay_loops:
        # Sanitized interrupts are so slow that the second CPU's calibration takes many attempts.
        parameters.append(f"lpj={delay_loops // int(kernels.reference.config['HZ'])}")
    plan = smoke.create_smoke_plan(kernels.reference, " ".join(parameters))
    return replace(
        plan,
        name="sanitize",
        icount_shift=_ICOUNT_SHIFT,
        extra_memory=0,
        steps=(*plan.steps, runs.PROGRAMS_STEP),
        plugin_options=(*plan.plugin_options, runs.NO_BLOCKS_OPTION),
        environment=plan.environment | {"KXLAB_SANITIZERS": "1", "KXLAB_LEAK_SCAN": "1"},
        idle_timeout=max(plan.idle_timeout, _MIN_IDLE_TIMEOUT),
    )


def _select_programs(context: TargetContext, corpus: Corpus) -> list[Program]:
    selection: list[Program] = []
    sweep_counts, selected_ids = Counter[str](), set[int]()
    for program, call_index in _list_closest_calls(context):
        call = program.list_calls()[call_index]
        # Only the main task can arm a fault.
        is_swept = (
            sweep_counts.total() < _MAX_SWEEP_COUNT
            and sweep_counts[call.name] < _MAX_SWEEPS_PER_NAME
            and call in program.calls
        )
        if is_swept:
            sweep_counts[call.name] += 1
            selection.append(_create_sweep(program, call_index))
        if program.id not in selected_ids and len(selected_ids) < _MAX_PROGRAM_COUNT:
            selected_ids.add(program.id)
            selection.append(program)
    if selection:
        return selection
    # No call ran near the change, which may be to data or to a sanitizer: take a sample.
    weight = corpus.generator.total_weight
    ids = range(0, weight, max(weight // _MAX_PROGRAM_COUNT, 1))
    return [corpus.get_program(key) for key in ids]


def _create_sweep(program: Program, call_index: int) -> Program:
    """`program` up to `call_index`, and three further calls to meet what a failure left."""
    shortened = program.remove_calls(range(call_index + 4, len(program.list_calls())))
    return replace(shortened, fault_call=call_index)


def _list_closest_calls(context: TargetContext) -> Iterator[tuple[Program, int]]:
    """The search runs on the wide kernel, which has the same system calls and is much faster."""
    spec = replace(context.job.spec, profile=wide_targets.WIDE_PROFILE, name="")
    job = replace(context.job, spec=spec, label=SanitizeCheck.name)
    with (
        context.host.cache.create_scratch_directory() as log_directory,
        TargetWorkspace(job, context.host, lambda _: None, log_directory) as workspace,
    ):
        wide_context = TargetContext(workspace, SanitizeCheck.name)
        try:
            kernels = builds.build_kernels(wide_context)
        except TargetUnaffected, CheckBlocked:
            return
        wide_corpus = Corpus(kernels.reference, context.host.cache)
        search = search_programs(wide_context, kernels, wide_corpus)
    yield from search.resolve_foci(search.foci[:_MAX_FOCUS_COUNT], wide_corpus)
