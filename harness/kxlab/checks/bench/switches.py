"""Counts the four context switch benchmarks."""

from collections.abc import Sequence

from msgspec.structs import replace

from kxlab.analysis import counts
from kxlab.build.kernel_build import KernelBuild
from kxlab.checks.bench import comparison, paths
from kxlab.context import boots
from kxlab.context.target_context import CheckBlocked, TargetContext
from kxlab.errors import KxlabError
from kxlab.guest.session import BootArtifacts
from kxlab.model.base import Outcome, Sides
from kxlab.model.measures import SWITCH_BENCHMARKS, Bench


class SwitchBench:
    def __init__(self, context: TargetContext) -> None:
        self._context = context
        self._environment, [self._plan] = boots.start_core_boots(context, boots.COUNT_BOOT)

    def count_switches(self) -> tuple[dict[str, Bench], bool]:
        """The four counts, and whether base has any. If not, both sides of each are patched's."""
        context, environment, plan = self._context, self._environment, self._plan
        kernels, attempts = environment.kernels, boots.run_plan(context, environment, plan)
        base_run, patched_run = (
            _find_countable_run(attempts.base),
            _find_countable_run(attempts.patched),
        )
        if not patched_run:
            raise CheckBlocked("patched has no clean boot to count instructions in")
        context.measure_coverage(kernels, [patched_run])
        changed_code = paths.find_changed_code(context, kernels.both) if kernels.both else None
        results = {}
        with context.host.job_server.acquire_interpreter_slot():
            patched = context.load_trace(kernels.patched, [patched_run])
            base = context.load_trace(kernels.reference, [base_run]) if base_run else patched
            for name in SWITCH_BENCHMARKS:
                with context.catch_missing_result(name):
                    if not (bench := counts.compute_counts(Sides(base, patched), name)):
                        raise KxlabError(counts.explain_missing_count(Sides(base, patched), name))
                    if changed_code and (profile := bench.profile):
                        moved = comparison.list_moved_functions(
                            Sides(profile.base.functions, profile.patched.functions),
                            changed_code.is_changed,
                        )
                        bench = replace(bench, functions=moved)
                    results[name] = bench
        return results, bool(base_run)

    def count_revision(self, kernel: KernelBuild) -> dict[str, Bench]:
        """The counts of base against `kernel`, where they have a result."""
        context, environment, plan = self._context, self._environment, self._plan
        base = environment.kernels.reference
        base_run, run = (context.run_guest(x, environment, plan).result() for x in (base, kernel))
        if not (_find_countable_run([base_run]) and _find_countable_run([run])):
            return {}
        with context.host.job_server.acquire_interpreter_slot():
            traces = Sides(context.load_trace(base, [base_run]), context.load_trace(kernel, [run]))
            results = {name: counts.compute_counts(traces, name) for name in SWITCH_BENCHMARKS}
        return {name: bench for name, bench in results.items() if bench}


def _find_countable_run(attempts: Sequence[BootArtifacts]) -> BootArtifacts | None:
    """A kernel runs other code after a report, such as that of lockdep. A failed test is fine."""
    for run in attempts:
        passed_tests = {test.name for test in run.boot.tests if test.outcome is Outcome.PASS}
        if not run.boot.problems and passed_tests.issuperset(SWITCH_BENCHMARKS):
            return run
    return None
