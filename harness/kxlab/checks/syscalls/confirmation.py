"""Repeats the programs that differ on fresh, disturbed boots, and shortens those that still do."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, zip_longest

from msgspec.structs import replace

from kxlab import process
from kxlab.build.kernel_build import KernelBuild
from kxlab.checks.syscalls.intent import Intent, classify_difference
from kxlab.checks.syscalls.minimization import Minimizer
from kxlab.context.programs import runs
from kxlab.context.programs.corpus import Corpus
from kxlab.context.target_context import TargetContext
from kxlab.model.base import SIDES, Side, Sides
from kxlab.workloads.syscall_programs.abi import Abi
from kxlab.workloads.syscall_programs.comparison import Difference, find_differences
from kxlab.workloads.syscall_programs.patch_constants import find_added_interface
from kxlab.workloads.syscall_programs.program import Program

_MAX_CANDIDATE_COUNT = 60
_MAX_CANDIDATES_PER_SUBJECT = 8
# Copies in one boot meet the timer tick, the PIDs and the allocators in different states.
_COPY_COUNT = 3
_MAX_MINIMIZATION_ROUNDS = 4
_MAX_PROGRAMS_PER_ROUND = 160


@dataclass(frozen=True)
class _Sampler:
    context: TargetContext
    kernels: Sides[KernelBuild]
    corpus: Corpus

    def sample_outcomes(
        self, programs: Sequence[Program], disturbance: int, side: Side
    ) -> list[bytes | None]:
        """The outcome of each of `programs` in one fresh boot, or None if it did not finish."""
        kernel, corpus = getattr(self.kernels, side), self.corpus
        encoded = corpus.encode_programs(replace(x, id=index) for index, x in enumerate(programs))
        plan = runs.create_program_plan(self.context, kernel, disturbance)
        outcomes = runs.run_programs(self.context, kernel, plan, encoded, corpus.abis[0]).outcomes
        return [outcomes.get(index) for index in range(len(programs))]

    def sample_both_sides(
        self, programs: Sequence[Program], disturbance: int
    ) -> list[Sides[bytes | None]]:
        sample = partial(self.sample_outcomes, programs, disturbance)
        return list(map(Sides, *process.map_in_threads(sample, SIDES, len(SIDES)), strict=True))


def confirm_differences(
    context: TargetContext,
    kernels: Sides[KernelBuild],
    corpus: Corpus,
    programs: Iterable[Program],
    outcomes: Sides[dict[int, bytes]],
) -> list[Difference]:
    """One difference for each subject. `outcomes` are those of the first run of `programs`."""
    sampler, abi = _Sampler(context, kernels, corpus), corpus.abis[0]
    interface = find_added_interface(context.job.hunks)

    def get_sort_key(difference: Difference) -> tuple[Intent, int]:
        return classify_difference(difference, interface), difference.call_index

    def is_superseded(difference: Difference) -> bool:
        other = confirmed.get(difference.subject)
        return other is not None and get_sort_key(other)[0] <= get_sort_key(difference)[0]

    untested: list[Difference] = []
    for program in programs:
        untested += find_differences(program, _get_first_samples(program, outcomes), abi)
    untested.sort(key=get_sort_key)
    confirmed: dict[str, Difference] = {}
    count_per_subject = _MAX_CANDIDATES_PER_SUBJECT
    # Noise may take all of a subject's candidates, so a subject ends only with its programs.
    while candidates := _select_candidates(untested, count_per_subject):
        for difference in sorted(_repeat_programs(sampler, candidates, outcomes), key=get_sort_key):
            if not is_superseded(difference):
                confirmed[difference.subject] = difference
        tested_ids = {program.id for program in candidates}
        untested = [x for x in untested if x.program.id not in tested_ids and not is_superseded(x)]
        count_per_subject = _MAX_CANDIDATE_COUNT
    return _minimize_programs(sampler, [Minimizer(x, abi, interface) for x in confirmed.values()])


def _get_first_samples(program: Program, outcomes: Sides[dict[int, bytes]]) -> Sides[list[bytes]]:
    return Sides([outcomes.base[program.id]], [outcomes.patched[program.id]])


def _repeat_programs(
    sampler: _Sampler, programs: list[Program], outcomes: Sides[dict[int, bytes]]
) -> list[Difference]:
    """The differences of `programs` that remain after a disturbed boot of each side."""
    samples = {program.id: _get_first_samples(program, outcomes) for program in programs}
    abi, differences = sampler.corpus.abis[0], list[Difference]()
    for side in SIDES:
        progress = f"{len(programs)} programs on {side}"
        sampler.context.report_progress("confirming differences", progress)
        copies = programs * _COPY_COUNT
        for program, outcome in zip(copies, sampler.sample_outcomes(copies, 1, side), strict=True):
            getattr(samples[program.id], side).extend([outcome] if outcome else [])
        differences = [
            x for each in programs for x in find_differences(each, samples[each.id], abi)
        ]
        if not (programs := list({x.program.id: x.program for x in differences}.values())):
            break
    return differences


def _select_candidates(differences: Sequence[Difference], count_per_subject: int) -> list[Program]:
    """The programs of the first `differences`, taken from each subject in turn."""
    by_subject: dict[str, dict[int, Program]] = defaultdict(dict)
    for difference in differences:
        by_subject[difference.subject][difference.program.id] = difference.program
    columns = (list(x.values())[:count_per_subject] for x in by_subject.values())
    programs = {x.id: x for x in chain.from_iterable(zip_longest(*columns)) if x}
    return list(programs.values())[:_MAX_CANDIDATE_COUNT]


def _minimize_programs(sampler: _Sampler, minimizers: list[Minimizer]) -> list[Difference]:
    """The first round has another disturbance, and drops the differences that vanish under it."""
    abi = sampler.corpus.abis[0]
    for round_index in range(_MAX_MINIMIZATION_ROUNDS):
        controls = [] if round_index else [x.best.program for x in minimizers] * _COPY_COUNT
        proposals: dict[Minimizer, list[Program]] = {}
        for minimizer in minimizers:
            has_room = sum(map(len, proposals.values())) < _MAX_PROGRAMS_PER_ROUND
            proposals[minimizer] = minimizer.propose_programs() if has_room else []
        if not (programs := [*controls, *chain.from_iterable(proposals.values())]):
            break
        sampler.context.report_progress("shortening programs", f"round {round_index + 1}")
        outcomes = sampler.sample_both_sides(programs, 0 if round_index else 2)
        control_outcomes, remaining = outcomes[: len(controls)], iter(outcomes[len(controls) :])
        if controls:
            minimizers = [
                minimizer
                for index, minimizer in enumerate(minimizers)
                if _is_repeated(minimizer.best, control_outcomes[index :: len(minimizers)], abi)
            ]
        for minimizer, proposed in proposals.items():
            minimizer.record_outcomes([(program, next(remaining)) for program in proposed])
    return [minimizer.best for minimizer in minimizers]


def _is_repeated(difference: Difference, outcomes: Sequence[Sides[bytes | None]], abi: Abi) -> bool:
    """True too if a side has no outcome: a crash does not refute the difference."""
    sides = Sides([x.base for x in outcomes if x.base], [x.patched for x in outcomes if x.patched])
    if not sides.base or not sides.patched:
        return True
    subjects = (each.subject for each in find_differences(difference.program, sides, abi))
    return difference.subject in subjects
