"""Builds the distribution's kernel with edits, and runs only the boots that count."""

from contextlib import contextmanager
from random import Random

from msgspec.structs import replace

from kxlab.analysis import counts
from kxlab.analysis.execution_trace import ExecutionTrace
from kxlab.analysis.symbols import KernelSymbols
from kxlab.cache import Cache
from kxlab.checks.bench.comparison import compare_counts
from kxlab.checks.bench.samples import PathCounter
from kxlab.config.architecture import get_arch
from kxlab.config.path_catalog import list_path_names
from kxlab.context.host_resources import open_host_resources
from kxlab.context.job import Job
from kxlab.guest import programs
from kxlab.guest.plan import MACHINE_STEP, SWITCH_COUNT_STEPS, ExecutionMode, TestStep
from kxlab.model.base import Sides
from kxlab.model.measures import SWITCH_BENCHMARKS
from kxlab.model.policy import Policy
from kxlab.model.spec import TargetSpec
from kxlab.pipeline.planner import select_sources
from kxlab.pipeline.request import Request
from kxlab.pipeline.target_runner import TargetRunner
from kxlab.workloads.options import JobOptions
from kxlab.workloads.smoke import create_path_plan, create_smoke_plan
from support.kernels import DEFAULT_ARCHES, write_patch

PATH_TARGETS = (
    *map(TargetSpec, DEFAULT_ARCHES),
    TargetSpec("x86_64", profile="wide"),
    TargetSpec("s390x", profile="wide"),
)


@contextmanager
def open_change(directory, edits=(), patch=None):
    """Yield the host's resources, and the sources of `edits` or of the file `patch`."""
    if edits:
        patch = write_patch(directory / "change.patch", *edits)
    with Cache() as cache, open_host_resources(cache) as host:
        yield host, select_sources(Request(patches=(str(patch),) if patch else ()), host)[0]


def build_side(host, spec, sources, source):
    configuration = host.create_build_configuration(spec, source)
    kernel = host.builder.build_kernel(configuration, source, print, base=sources.base)
    assert kernel.ok, kernel.metadata.build.log.text
    return kernel


def run_bench_check(directory, spec, *edits, patch=None):
    """Return the target `spec` with the bench check alone. No other target is built."""
    with open_change(directory, edits, patch) as (host, resolved):
        job = Job(spec, resolved.sources, resolved.change.hunks, JobOptions(), ("bench",))
        job = replace(job, is_implicit=spec.profile == "wide")
        return TargetRunner(host, Policy(), lambda _: None, directory / "out").run_target(job)


def count_every_path(directory, spec, *edits, seed=0, path_count=None):
    """Return each path's growth, or None if it has no exact count.

    `seed` changes the order of patched's paths and the size of its initramfs, and with them the
    state of the clocks and the allocators. Patched runs only the first `path_count` paths.
    """
    *names, last_name = list_path_names()
    Random(seed).shuffle(names)
    with open_change(directory, edits) as (host, resolved):
        sources = resolved.sources

        def count_side(source, path_names, files):
            kernel = build_side(host, spec, sources, source)
            plan = replace(create_path_plan(kernel, "", path_names), files=files)
            artifacts = host.guest_runner.run_plan(kernel, plan)
            assert artifacts.boot.outcome == "pass", artifacts.boot.log.text
            counter = PathCounter(ExecutionTrace(KernelSymbols(kernel), [artifacts]))
            return {name: count for name in path_names if (count := counter.count_path(name))}

        base = count_side(sources.base, list_path_names(), frozendict())
        filler = frozendict(filler=bytes(20_000 * seed))
        patched = count_side(sources.patched, [*names, last_name][:path_count], filler)
    growth = {}
    for name, count in patched.items():
        bench = compare_counts(Sides(base[name], count), lambda _: False)
        growth[name] = bench.growth if bench and bench.is_exact else None
        if growth[name] != 0:
            print(name, bench, count.unsteady_functions | base[name].unsteady_functions)
    return growth


@contextmanager
def trace_count_boots(directory, arch, *edits, benchmark_source=""):
    """Yield both sides' traces of `benchmark_source`, or by default of the switch benchmarks."""
    with open_change(directory, edits) as (host, resolved_sources):
        sources, steps, files = resolved_sources.sources, SWITCH_COUNT_STEPS, {}
        if benchmark_source:
            program = programs.build_benchmark(
                get_arch(arch), benchmark_source.encode(), host.cache, host.job_server
            )
            steps = (TestStep("benchmark", "/kxlab/benchmark"),)
            files = {"benchmark": program.read_bytes()}

        def trace_side(source):
            kernel = build_side(host, TargetSpec(arch), sources, source)
            plan = replace(
                create_smoke_plan(kernel, ""),
                name="count",
                steps=(MACHINE_STEP, *steps),
                files=files,
                cpus=1,
                mode=ExecutionMode.COUNT,
            )
            artifacts = host.guest_runner.run_plan(kernel, plan)
            assert artifacts.boot.outcome == "pass", artifacts.boot.log.text
            return ExecutionTrace(KernelSymbols(kernel), [artifacts])

        yield Sides(trace_side(sources.base), trace_side(sources.patched))


def compute_changes(sides):
    """Return patched minus base, in instructions per switch, for each switch benchmark."""
    changes = {}
    for name in SWITCH_BENCHMARKS:
        result = counts.compute_counts(sides, name)
        assert result, counts.explain_missing_count(sides, name)
        changes[name] = round(result.instructions.patched - result.instructions.base, 2)
    print("changes:", changes)
    return changes
