"""Runs the corpus on patched, then mutates the programs that ran closest to the change."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cache, partial
from pathlib import Path
from random import Random

from msgspec.structs import replace

from kxlab import analysis
from kxlab.analysis.compiled_sources import SourceLocation
from kxlab.analysis.execution_trace import Workloads
from kxlab.analysis.proximity import Proximity, weigh_workloads
from kxlab.cache import compute_directory_digest
from kxlab.context.kernel_pair import KernelPair
from kxlab.context.programs import runs
from kxlab.context.programs.corpus import Corpus
from kxlab.context.target_context import TargetContext
from kxlab.guest import qemu
from kxlab.model.base import Record
from kxlab.model.measures import Coverage, CoverageLevel, merge_coverage
from kxlab.workloads.syscall_programs.mutation import mutate_program
from kxlab.workloads.syscall_programs.patch_constants import list_hints
from kxlab.workloads.syscall_programs.program import Program

WORKLOAD_NAME = "generated programs"
# Each round's programs, as a fraction of the corpus. A round that finds no new line is the last.
ROUND_SIZES = (0.3, 0.2)
_MAX_FOCUS_COUNT = 150
_CALL_MARK = re.compile(r"\d{1,9}\.\d{1,9}")


class Focus(Record, frozen=True):
    """A call that ran in or near the change."""

    program_id: int
    call_index: int
    weight: float


class SearchResult(Record, frozen=True):
    directed_programs: dict[int, Program]  # by id; the ids follow those of the corpus
    outcomes: dict[int, bytes]  # of patched, by program id
    failures: tuple[runs.Failure, ...]
    foci: tuple[Focus, ...]  # the closest first
    coverage: tuple[Coverage, ...]
    cache_instance_id: str = ""  # of the run that computed it

    @property
    def has_reached_change(self) -> bool:
        return any(hunk.level is CoverageLevel.EXECUTED for hunk in self.coverage)

    def get_program(self, program_id: int, corpus: Corpus) -> Program:
        return self.directed_programs.get(program_id) or corpus.get_program(program_id)

    def resolve_foci(self, foci: Iterable[Focus], corpus: Corpus) -> list[tuple[Program, int]]:
        """The program and the call index of each of `foci`. A corrupt guest may name no call."""
        get_program = cache(partial(self.get_program, corpus=corpus))
        calls = ((get_program(focus.program_id), focus.call_index) for focus in foci)
        return [(program, index) for program, index in calls if index < len(program.list_calls())]


def search_programs(context: TargetContext, kernels: KernelPair, corpus: Corpus) -> SearchResult:
    """The result is stored, so that two checks share one search.

    A failure may be the host's, such as a timeout under load, so a later run searches again.
    """
    job, patched = context.job, kernels.patched
    key = (
        compute_directory_digest(Path(__file__).parent, Path(analysis.__file__).parent),
        job.arch,
        [source.id for _, source in job.sources.items()],
        context.host.guest_runner.source_digest,
        qemu.get_version(job.arch.qemu.program),
        [kernel.key for _, kernel in kernels.list_sides()],
        runs.create_program_plan(context, patched),
        corpus.key,
        ROUND_SIZES,
    )
    store, search = context.host.cache, _Search(context, kernels, corpus)
    result = store.get_or_compute("searches", key, SearchResult, search.run_rounds)
    if not result.failures or result.cache_instance_id == store.instance_id:
        return result
    run_key = key, store.instance_id
    return store.get_or_compute("searches", run_key, SearchResult, search.run_rounds)


class _Search:
    def __init__(self, context: TargetContext, kernels: KernelPair, corpus: Corpus) -> None:
        self._context, self._kernels, self._corpus = context, kernels, corpus
        self._result = SearchResult({}, {}, (), (), (), context.host.cache.instance_id)
        self._lines: dict[SourceLocation, tuple[Proximity, Workloads]] = {}

    def run_rounds(self) -> SearchResult:
        context, corpus = self._context, self._corpus
        self._run_batch(corpus.encoded_programs)
        hunks = [hunk for hunk in context.job.hunks if not hunk.exempt]
        read_file = partial(context.host.source_store.read_text, context.job.sources.patched)
        hints = list_hints(hunks, corpus.abis[0].values, read_file)
        for fraction in ROUND_SIZES:
            if not self._result.foci:
                break
            line_count = self._count_close_lines()
            programs = self._mutate_programs(int(fraction * len(corpus.encoded_programs)), hints)
            self._result.directed_programs.update((program.id, program) for program in programs)
            self._run_batch(corpus.encode_programs(programs))
            if self._count_close_lines() == line_count:
                break
        return self._result

    def _count_close_lines(self) -> int:
        return sum(proximity > Proximity.SAME_FILE for proximity, _ in self._lines.values())

    def _mutate_programs(self, count: int, hints: list[int]) -> list[Program]:
        corpus, result = self._corpus, self._result
        first_id = len(corpus.encoded_programs) + len(result.directed_programs)
        random = Random(f"{corpus.seed} {first_id}")
        programs: list[Program] = []
        choices = choose_foci(result, corpus, random, count)
        for program_id, (parent, index) in enumerate(choices, first_id):
            calls = mutate_program(corpus.generator, parent, index, random, hints)
            programs.append(Program(program_id, parent.groups, calls))
        return programs

    def _run_batch(self, programs: runs.EncodedPrograms) -> None:
        context, patched, result = self._context, self._kernels.patched, self._result
        context.report_progress("running programs", f"{len(programs)} on patched")
        plan = runs.create_program_plan(context, patched, traces_calls=True)
        run = runs.trace_programs(context, self._kernels, plan, programs, self._corpus.abis[0])
        analyzer = context.get_coverage_analyzer(self._kernels)
        with context.host.job_server.acquire_interpreter_slot():
            coverage, lines = analyzer.measure_proximity(context.load_trace(patched, run.boots))
        for location, (proximity, workloads) in lines.items():
            if calls := frozenset(filter(_CALL_MARK.fullmatch, workloads)):
                _, earlier_calls = self._lines.get(location, (proximity, calls))
                self._lines[location] = proximity, calls | earlier_calls
        weights = weigh_workloads(self._lines)
        foci = (
            Focus(int(name.partition(".")[0]), int(name.partition(".")[2]), weights[name])
            for name in sorted(weights, key=lambda name: -weights[name])
        )
        coverages = [tuple(map(_rename_workloads, coverage)), *filter(None, [result.coverage])]
        self._result = replace(
            result,
            outcomes=result.outcomes | run.outcomes,
            failures=(*result.failures, *run.failures),
            foci=tuple(foci),
            coverage=merge_coverage(context.job.hunks, coverages),
        )


def choose_foci(
    result: SearchResult, corpus: Corpus, random: Random, count: int
) -> list[tuple[Program, int]]:
    """Calls of one kind share the weight of the closest, so a frequent one cannot take them all."""
    by_kind: dict[tuple[int, int], list[tuple[Program, int]]] = defaultdict(list)
    weights: dict[tuple[int, int], float] = {}
    focus_weights = {(x.program_id, x.call_index): x.weight for x in result.foci}
    for program, index in result.resolve_foci(result.foci[:_MAX_FOCUS_COUNT], corpus):
        kind, weight = program.list_calls()[index].origin, focus_weights[program.id, index]
        # The foci are sorted, and one that is much farther than its kind's first is left out.
        if weight >= weights.setdefault(kind, weight) / 2:
            by_kind[kind].append((program, index))
    kinds = random.choices(list(weights), list(weights.values()), k=count) if weights else []
    return [random.choice(by_kind[kind]) for kind in kinds]


def _rename_workloads(hunk: Coverage) -> Coverage:
    names = {x if x == "boot" else WORKLOAD_NAME for x in hunk.workloads}
    return replace(hunk, workloads=tuple(sorted(names)))
