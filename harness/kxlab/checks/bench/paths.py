"""Counts the paths that a change can reach, and names the functions behind each difference."""

from collections.abc import Collection, Mapping
from functools import cache, cached_property
from pathlib import Path

from msgspec.structs import replace

from kxlab.analysis import footprint
from kxlab.analysis.symbols import strip_clone_suffix
from kxlab.build.kernel_build import KernelBuild
from kxlab.cache import compute_directory_digest
from kxlab.checks.bench import comparison, selection
from kxlab.checks.bench.changed_code import ChangedCode
from kxlab.checks.bench.samples import PathCount, PathCounter
from kxlab.checks.bench.selection import PathSurvey
from kxlab.config.path_catalog import list_path_names
from kxlab.context import boots
from kxlab.context.kernel_pair import KernelPair
from kxlab.context.target_context import CheckBlocked, TargetContext
from kxlab.errors import KxlabError
from kxlab.guest.plan import BootPlan
from kxlab.guest.session import BootArtifacts
from kxlab.model.base import Outcome, Sides
from kxlab.model.language import Language, detect_language
from kxlab.model.measures import Bench
from kxlab.rootfs import RootSpec
from kxlab.source.outline import Outline
from kxlab.workloads.smoke import PATH_STEP_PREFIX, create_path_plan

_MAX_RESOLVED_FUNCTIONS = 20


def find_changed_code(context: TargetContext, kernels: Sides[KernelBuild]) -> ChangedCode:
    """The result is not thread-safe: use it inside an interpreter slot."""
    analyzer = context.get_coverage_analyzer(KernelPair(kernels.base, kernels.patched))
    return ChangedCode(kernels, analyzer.changed_objects, analyzer.disassemble)


class PathBench:
    """The paths of one target. Base runs them all, once, and other kernels a selection."""

    def __init__(self, context: TargetContext, kernels: Sides[KernelBuild]) -> None:
        self._context, self._kernels = context, kernels
        self._environment = boots.create_environment(
            context, KernelPair(kernels.base, kernels.patched), RootSpec()
        )
        self._base_plan = self._create_plan(list_path_names())
        self._base_run = context.run_guest(kernels.base, self._environment, self._base_plan)

    def count_selected_paths(self) -> dict[str, Bench | None]:
        """A path's result is None if it has no exact count and no clear change."""
        context = self._context
        if self._base_run.result().boot.problems:
            # Only the same plan on both sides shows whose problem it is.
            boots.run_plan(context, self._environment, self._base_plan)
            context.add_note("base has no clean boot of the paths, so they are not compared")
            return {}
        changed_code, survey = find_changed_code(context, self._kernels), self._survey
        with context.host.job_server.acquire_interpreter_slot():
            changed_functions = None if self._changes_assembly() else changed_code.list_functions()
        if not (names := selection.select_paths(survey, changed_functions)):
            context.measure_coverage(self._environment.kernels)
            return {}
        plans = Sides(self._base_plan, self._create_plan(names))
        attempts = boots.run_plan(context, self._environment, plans).patched
        if not (run := next((run for run in attempts if not run.boot.problems), None)):
            raise CheckBlocked("patched has no clean boot to count the paths in")
        context.measure_coverage(self._environment.kernels, [run], _name_workloads(names))
        return self._compare_run(self._kernels.patched, run)

    def count_revision(self, kernel: KernelBuild, names: Collection[str]) -> dict[str, Bench]:
        """The paths `names` on base against `kernel`, where they have a result."""
        plan = self._create_plan([name for name in list_path_names() if name in names])
        run = self._context.run_guest(kernel, self._environment, plan).result()
        results = {} if run.boot.problems else self._compare_run(kernel, run)
        return {name: bench for name, bench in results.items() if bench}

    def _create_plan(self, names: Collection[str]) -> BootPlan:
        return create_path_plan(self._kernels.base, self._context.job.options.append, names)

    def _changes_assembly(self) -> bool:
        """Assembly need not be in a function."""
        return any(x.path.endswith(".S") and not x.exempt for x in self._context.job.hunks)

    @cached_property
    def _survey(self) -> PathSurvey:
        context, run = self._context, self._base_run.result()

        def read_survey() -> PathSurvey:
            with context.host.job_server.acquire_interpreter_slot():
                counter = PathCounter(context.load_trace(self._kernels.base, [run]))
                return PathSurvey(
                    _count_passed_paths(counter, run), counter.list_executed_functions()
                )

        if run.boot.outcome is not Outcome.PASS:
            return read_survey()
        key = run.directory.name, _identify_analysis(), context.job.arch.code
        return context.host.cache.get_or_compute("path-surveys", key, PathSurvey, read_survey)

    def _compare_run(self, kernel: KernelBuild, run: BootArtifacts) -> dict[str, Bench | None]:
        context, base_counts = self._context, self._survey.counts
        is_changed = cache(find_changed_code(context, Sides(self._kernels.base, kernel)).is_changed)
        with context.host.job_server.acquire_interpreter_slot():
            counts = _count_passed_paths(PathCounter(context.load_trace(kernel, [run])), run)
            return {
                name: comparison.compare_counts(Sides(base_counts[name], count), is_changed)
                for name, count in counts.items()
            }


@cache
def _identify_analysis() -> str:
    return compute_directory_digest(Path(__file__).parent, Path(footprint.__file__).parent)


def _name_workloads(names: Collection[str]) -> dict[str, str]:
    """A step's own mark covers only the start of its process."""
    return {PATH_STEP_PREFIX + name: "set-up" for name in names}


def _count_passed_paths(counter: PathCounter, run: BootArtifacts) -> dict[str, PathCount]:
    counts = {}
    for test in run.boot.tests:
        if test.name.startswith(PATH_STEP_PREFIX) and test.outcome is Outcome.PASS:
            name = test.name.removeprefix(PATH_STEP_PREFIX)
            if not (count := counter.count_path(name)):
                raise KxlabError(f"path {name} passed, but the trace has no sample of it")
            counts[name] = count
    return counts


def add_inlined_functions(
    context: TargetContext, kernel: KernelBuild, results: Mapping[str, Bench]
) -> dict[str, Bench]:
    """`results`, in which each changed symbol names the edited functions that it has inlined."""
    moved = dict.fromkeys(x.name for b in results.values() for x in b.functions if x.is_changed)
    names = list(moved)[:_MAX_RESOLVED_FUNCTIONS]
    edited = _list_edited_functions(context) if names else set()
    if not edited:
        return dict(results)
    symbols = context.load_symbols(kernel)
    name_by_address = {
        address: name
        for function in symbols.elf.functions
        if (name := strip_clone_suffix(function.name)) in names and edited != {name}
        for address in range(function.value, function.value + function.size, 2)
    }
    inlined: dict[str, set[str]] = {name: set() for name in names}
    for address, chain in symbols.resolve_inline_chains(name_by_address):
        name = name_by_address[address]
        inlined[name] |= edited.intersection(frame.function for frame in chain) - {name}
    return {
        name: replace(
            bench,
            functions=tuple(
                replace(x, inlined=tuple(sorted(inlined.get(x.name, ())))) for x in bench.functions
            ),
        )
        for name, bench in results.items()
    }


def _list_edited_functions(context: TargetContext) -> set[str]:
    job, source_store = context.job, context.host.source_store
    names = set()
    for path in job.list_touched_files(source_store):
        if detect_language(path) is Language.C:
            outline = Outline(path, source_store.read_text(job.sources.patched, path))
            for hunk in (x for x in job.hunks if x.path == path and not x.exempt):
                functions = map(outline.find_function, outline.locate_hunk(hunk)[0])
                names |= {function.name for function in functions if function and function.name}
    return names
