"""`bench`: no hot path takes more instructions than its budget allows."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial

from msgspec.structs import replace

from kxlab.checks import budgets
from kxlab.checks.bench import fix_commits, preparation, requested
from kxlab.checks.bench.paths import PathBench, add_inlined_functions
from kxlab.checks.bench.switches import SwitchBench
from kxlab.checks.protocol import GuestCheck, PlanningContext
from kxlab.checks.wide_targets import select_wide_targets
from kxlab.context import boots, builds
from kxlab.context.job import SeriesCommit
from kxlab.context.kernel_pair import KernelPair
from kxlab.context.target_context import TargetContext
from kxlab.guest.plan import MACHINE_STEP
from kxlab.model.base import Outcome, Record, Sides
from kxlab.model.findings import (
    CheckResult,
    CheckStatus,
    Kind,
    Measurement,
    TargetDetails,
    create_finding,
    create_missing_result,
)
from kxlab.model.measures import SWITCH_BENCHMARKS, Bench, extract_mitigations
from kxlab.model.policy import DEFAULT_BUDGETS, Budget, Policy
from kxlab.model.spec import TargetSpec
from kxlab.rootfs import RootSpec

_MAX_LISTED_FUNCTIONS = 5


class BenchEvidence(Record, frozen=True):
    details: TargetDetails  # with the switches and the requested benchmarks
    patched_only: tuple[Measurement, ...] = ()  # counts for which base has no clean boot
    paths: dict[str, Bench] = {}  # apart, since a user's benchmark may have a path's name
    # For counts above the default budget: the growth that the series' fixes cause.
    fix_growth: dict[str, float] = {}
    inexact_paths: tuple[str, ...] = ()  # they ran, and have no figure


class BenchCheck(GuestCheck[BenchEvidence]):
    name = "bench"
    evidence_type = BenchEvidence

    def select_targets(self, context: PlanningContext) -> Sequence[TargetSpec]:
        specs = list(super().select_targets(context))
        # A user who names a benchmark or a config gets wide kernels only if they are built anyway.
        is_specific = context.options.benches or context.has_chosen_config
        if not is_specific or "syscalls" in context.selected_checks:
            specs += select_wide_targets(context)
        return list(dict.fromkeys(specs))

    def collect_evidence(self, context: TargetContext) -> BenchEvidence:
        # A target that only a check added leaves the switches to its architecture's own.
        switch_bench = None if context.job.is_implicit else SwitchBench(context)
        kernels = builds.build_kernels(context)
        path_bench = PathBench(context, kernels.both) if kernels.both else None
        counts, has_base = switch_bench.count_switches() if switch_bench else ({}, True)
        if not (has_base and path_bench):
            return _describe_patched_alone(context, counts)
        path_results: dict[str, Bench | None] = {}
        with context.catch_missing_result("paths"):
            path_results = path_bench.count_selected_paths()
        counts |= {name: bench for name, bench in path_results.items() if bench}
        if inexact_paths := tuple(name for name, bench in path_results.items() if not bench):
            context.add_note(
                f"no exact count, and no change beyond its variation: {', '.join(inexact_paths)}"
            )
        counts = add_inlined_functions(context, kernels.patched, counts)
        overruns = {
            name: bench.growth
            for name, bench in counts.items()
            if _describe_overrun(bench, budgets.find_instruction_budget(DEFAULT_BUDGETS, name))
        }
        measure_growth = partial(_measure_growth, context, switch_bench, path_bench)
        switch_counts = {name: x for name, x in counts.items() if name in SWITCH_BENCHMARKS}
        return BenchEvidence(
            _count_requested(context, kernels, switch_counts) if switch_bench else TargetDetails(),
            paths={name: x for name, x in counts.items() if name in path_results},
            fix_growth=fix_commits.measure_fix_growth(context.job.series, overruns, measure_growth),
            inexact_paths=inexact_paths,
        )

    def evaluate_target(self, evidence: BenchEvidence, policy: Policy) -> CheckResult:
        findings, advisories = [], []
        counted = evidence.details.bench
        budgeted = {name: counted[name] for name in SWITCH_BENCHMARKS if name in counted}
        for name, bench in (budgeted | evidence.paths).items():
            budget = budgets.find_instruction_budget(policy.budgets, name)
            if not budget or not (overrun := _describe_overrun(bench, budget)):
                continue
            message = f"{name} grew by {'' if bench.is_exact else 'at least '}{overrun}"
            lines = tuple(x.description for x in bench.functions[:_MAX_LISTED_FUNCTIONS])
            finding = create_finding(self.name, name, Kind.BENCH, message, lines)
            fix_growth = evidence.fix_growth.get(name, 0) if budget.is_default else 0
            if _describe_overrun(bench, budget, fix_growth):
                findings.append(finding)
            else:
                message += ", which does not apply to a fix, a revert or a backport"
                advisories.append(replace(finding, message=message))
        path_results = {name: x for name, x in evidence.paths.items() if name not in counted}
        has_counts = counted or evidence.paths or evidence.patched_only
        return CheckResult(
            status=CheckStatus.PASS if has_counts else CheckStatus.NOT_REACHED,
            findings=tuple(findings),
            advisories=tuple(advisories),
            missing_results=tuple(
                create_missing_result(self.name, name, f"{name} has a budget, but no exact count")
                for name in evidence.inexact_paths
                if any(budget.benchmark == name for budget in policy.budgets)
            ),
            metrics=evidence.patched_only,
            details=replace(evidence.details, bench=counted | path_results),
        )


def _measure_growth(
    context: TargetContext,
    switch_bench: SwitchBench | None,
    path_bench: PathBench,
    commit: SeriesCommit,
    names: Collection[str],
) -> dict[str, float]:
    """The growth of the counts `names` from base to `commit`, where they have a result."""
    kernel = context.build_kernel(commit.source, "", f"patch {commit.number}").result()
    if not kernel.ok:
        return {}
    results: dict[str, Bench] = {}
    if path_names := set(names).difference(SWITCH_BENCHMARKS):
        results |= path_bench.count_revision(kernel, path_names)
    if switch_bench and not set(names).isdisjoint(SWITCH_BENCHMARKS):
        results |= switch_bench.count_revision(kernel)
    return {name: bench.growth for name, bench in results.items()}


def _describe_overrun(bench: Bench, budget: Budget | None, exempt_growth: float = 0) -> str:
    values = Sides(bench.instructions.base, bench.instructions.patched - exempt_growth)
    unit = f"instructions {'a' if bench.unit == 'switch' else 'per'} {bench.unit}"
    return budgets.describe_overrun(values, budget, unit) if budget else ""


def _describe_patched_alone(context: TargetContext, counts: Mapping[str, Bench]) -> BenchEvidence:
    context.add_note("base has no clean boot, so patched's counts are compared with nothing")
    measurements = (
        Measurement(name, None, bench.instructions.patched, "instructions")
        for name, bench in counts.items()
    )
    return BenchEvidence(TargetDetails(), tuple(measurements))


def _count_requested(
    context: TargetContext, kernels: KernelPair, switch_counts: Mapping[str, Bench]
) -> TargetDetails:
    options, results = context.job.options, dict(switch_counts)
    for benchmark in options.benches:
        with context.catch_missing_result(benchmark.name, f"{benchmark.name} has no result: "):
            try:
                results |= requested.count_benchmark(context, benchmark, results)
            except preparation.BaseUnavailable as error:
                context.add_note(f"{benchmark.name} is not compared: {error}")
    return TargetDetails(
        bench=results,
        requested_benchmarks=tuple(benchmark.name for benchmark in options.benches),
        append=options.append,
        mitigations_without=_read_default_mitigations(context, kernels),
    )


def _read_default_mitigations(context: TargetContext, kernels: KernelPair) -> dict[str, str] | None:
    """What --append did to the mitigations shows in one more boot of base, without it."""
    if not context.job.options.append:
        return None
    plain = boots.create_environment(context, kernels, RootSpec())
    plan = replace(plain.plan, name="plain", steps=(MACHINE_STEP,), append="", trace=False)
    boot = context.run_guest(plain.kernels.reference, plain, plan).result().boot
    # A kernel may need its parameters in order to boot.
    return extract_mitigations(boot.facts) if boot.outcome is Outcome.PASS else None
