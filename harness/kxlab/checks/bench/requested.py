"""Counts a benchmark that the user asked for, in a boot of its own."""

import re
from collections.abc import Mapping

from msgspec.structs import replace

from kxlab.analysis import counts, icache_simulation
from kxlab.analysis.execution_trace import ExecutionTrace
from kxlab.build.kernel_build import KernelBuild
from kxlab.checks.bench import preparation
from kxlab.context import boots
from kxlab.context.kernel_pair import BootEnvironment
from kxlab.context.target_context import CheckBlocked, TargetContext
from kxlab.errors import KxlabError
from kxlab.guest import layout, qemu
from kxlab.guest.plan import BootPlan, ExecutionMode
from kxlab.guest.session import BootArtifacts
from kxlab.model.base import Outcome, Sides
from kxlab.model.measures import Bench, CacheGeometry
from kxlab.model.spec import Benchmark
from kxlab.workloads import benchmark_catalog

Facts = Sides[dict[str, str]]

_NUMBER = re.compile(r"-?\d{1,15}\.\d{1,6}")
_SET_UP_MARK = "set-up"  # as in rootfs/guest/bench.c


def count_benchmark(
    context: TargetContext, benchmark: Benchmark, earlier_results: Mapping[str, Bench]
) -> dict[str, Bench]:
    """The results of `benchmark`, by name."""
    main_kernels = boots.require_clean_boot(context)
    environment = preparation.prepare_benchmark(context, benchmark)
    kernels, geometry = environment.kernels, context.job.options.icache
    plan = replace(environment.plan, cpus=1, mode=ExecutionMode.COUNT, trace=not benchmark.probe)
    if not benchmark.is_c:
        # Programs seed hashes from their addresses, and the two sides are to do the same work.
        plan = replace(plan, append=f"norandmaps {plan.append}".strip())

    def add_cache_model(kernel: KernelBuild) -> BootPlan:
        options = (
            layout.get_plugin_options(kernel, geometry, context.host.cache) if plan.trace else ()
        )
        return replace(plan, plugin_options=(*plan.plugin_options, *options))

    plans = Sides(add_cache_model(kernels.reference), add_cache_model(kernels.patched))
    runs = _run_cleanly(context, environment, plans)
    facts = _collect_facts(context, environment, benchmark, runs)
    context.report_progress("measuring", benchmark.name)
    with context.host.job_server.acquire_interpreter_slot():
        traces = Sides(
            context.load_trace(kernels.reference, [runs.base]),
            context.load_trace(kernels.patched, [runs.patched]),
        )
        results = {
            name: _read_result(traces, facts, name, geometry) for name in _list_result_names(facts)
        }
    # The plugin identifies kernel code by address, and a shell's code may overlap that range.
    is_ambiguous = layout.overlaps_user_programs(traces.patched.symbols.elf, traces.patched.slide)
    is_covered = plan.trace and (benchmark.is_c or not is_ambiguous)
    if is_covered:
        marks = _SET_UP_MARK, preparation.STEP_PREFIX + benchmark.name
        workload_names = dict.fromkeys(marks, f"{benchmark.name} {_SET_UP_MARK}")
        context.measure_coverage(kernels, [runs.patched], workload_names)
    build = "" if kernels.patched.key == main_kernels.patched.key else "further options"
    if benchmark.probe:
        build = "a probe"
    for name, result in results.items():
        if earlier := earlier_results.get(name):
            if earlier.benchmark or not benchmark.built_in:
                raise KxlabError(f"there is already a result called {name}")
            # Asking for a default benchmark must not change the count that is held to a budget.
            result = replace(earlier, simulation=result.simulation)
        results[name] = replace(result, benchmark=benchmark.name, build=build, covered=is_covered)
    return results


def _run_cleanly(
    context: TargetContext, environment: BootEnvironment, plan: BootPlan | Sides[BootPlan]
) -> Sides[BootArtifacts]:
    attempts = boots.run_plan(context, environment, plan)
    base, patched = boots.find_clean_run(attempts.base), boots.find_clean_run(attempts.patched)
    if not patched:
        raise CheckBlocked("patched has no clean boot of it")
    if not base:
        raise preparation.BaseUnavailable("base has no clean boot of it")
    for test in (*base.boot.tests, *patched.boot.tests):
        if test.outcome is Outcome.SKIP:
            raise KxlabError(test.message or "it exited with status 4 (skip)")
    return Sides(base, patched)


def _collect_facts(
    context: TargetContext,
    environment: BootEnvironment,
    benchmark: Benchmark,
    runs: Sides[BootArtifacts],
) -> Facts:
    """The facts of `runs`, with those that only a boot on several CPUs can give."""
    facts, plan = Sides(runs.base.boot.facts, runs.patched.boot.facts), environment.plan
    if not benchmark.is_c or benchmark.cpus == 1:
        return facts
    if plan.cpus == 1:
        context.add_note(f"{benchmark.name} lacks the figures that need several CPUs")
        return facts
    mode = qemu.select_execution_mode(environment.kernels.reference, plan.cpus)
    smp = _run_cleanly(
        context, environment, replace(plan, name=f"{plan.name}.smp", mode=mode, trace=False)
    )
    return Sides(smp.base.boot.facts | facts.base, smp.patched.boot.facts | facts.patched)


def _list_result_names(facts: Facts) -> list[str]:
    matches = (re.fullmatch(r"bench\.(.*)\.unit", key) for key in facts.base | facts.patched)
    names = [match[1] for match in matches if match]
    if not names:
        raise KxlabError("it measured nothing", "It must call bench(), or /kxlab/init --measure.")
    if invalid := [name for name in names if not benchmark_catalog.NAME_PATTERN.fullmatch(name)]:
        raise KxlabError(f"{invalid[0]!r:.80} cannot be a result's name")
    return names


def _read_numbers(facts: Facts, key: str) -> Sides[float] | None:
    base, patched = facts.base.get(key, ""), facts.patched.get(key, "")
    are_numbers = _NUMBER.fullmatch(base) and _NUMBER.fullmatch(patched)
    return Sides(float(base), float(patched)) if are_numbers else None


def _read_result(
    traces: Sides[ExecutionTrace], facts: Facts, name: str, geometry: CacheGeometry
) -> Bench:
    prefix = f"bench.{name}.figure."
    figures = {
        key.removeprefix(prefix): numbers
        for key in facts.base
        if key.startswith(prefix) and (numbers := _read_numbers(facts, key))
    }
    if instructions := _read_numbers(facts, f"bench.{name}.instructions"):
        return Bench(
            instructions, facts.base.get(f"bench.{name}.unit", "operation"), figures=figures
        )
    if not (result := counts.compute_counts(traces, name)):
        raise KxlabError(counts.explain_missing_count(traces, name))
    if not (simulation := icache_simulation.compare_simulations(traces, name, geometry)):
        raise KxlabError(f"the cache model did not run for {name}")
    return replace(result, simulation=simulation, figures=figures)
