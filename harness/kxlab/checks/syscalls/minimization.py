"""Shortens a program while its difference lasts. A boot is slow, so each tries many variants."""

from collections.abc import Sequence

from msgspec.structs import replace

from kxlab.checks.syscalls.intent import classify_difference
from kxlab.model.base import Sides
from kxlab.workloads.syscall_programs.abi import Abi
from kxlab.workloads.syscall_programs.comparison import Difference, find_differences
from kxlab.workloads.syscall_programs.outcomes import RESULT
from kxlab.workloads.syscall_programs.patch_constants import AddedInterface
from kxlab.workloads.syscall_programs.program import Program, list_references

_SHORT_CALL_COUNT = 5


class Minimizer:
    """Rounds alternate: which single calls can go, and then how many of those can go together."""

    def __init__(self, difference: Difference, abi: Abi, interface: AddedInterface) -> None:
        self.best, self._abi, self._interface = difference, abi, interface
        self._program = _remove_later_calls(difference)
        self._removable_indices: list[int] = []
        self._is_done = False

    def propose_programs(self) -> list[Program]:
        if self._is_done:
            return []
        program, indices = self._program, self._removable_indices
        if not indices:
            removals = [[index] for index in range(len(program.list_calls()))]
            removals += [[], _list_unrelated_calls(program)]
        else:
            step = len(indices) // 8 + 1
            removals = [indices[:count] for count in range(len(indices), 0, -step)]
            # Where either of two calls suffices, one of them has to stay.
            removals += ([x for x in indices if x != retained_index] for retained_index in indices)
        return [program.remove_calls(removal) for removal in removals]

    def record_outcomes(self, outcomes: Sequence[tuple[Program, Sides[bytes | None]]]) -> None:
        """`outcomes` are those of the last proposal, or empty if it was postponed."""
        if not outcomes:
            return
        differences = [self._find_same_difference(*pair) for pair in outcomes]
        call_count = len(self._program.list_calls())
        self.best = min([self.best, *filter(None, differences)], key=_count_calls)
        is_short = _count_calls(self.best) <= _SHORT_CALL_COUNT
        if self._removable_indices:
            self._program, self._removable_indices = self.best.program, []
            self._is_done = is_short
        else:
            self._removable_indices = [x for x in range(call_count) if differences[x]]
            self._is_done = len(self._removable_indices) <= 1 or _count_calls(self.best) <= 2

    def _find_same_difference(
        self, program: Program, outcomes: Sides[bytes | None]
    ) -> Difference | None:
        if not outcomes.base or not outcomes.patched:
            return None
        samples = Sides([outcomes.base], [outcomes.patched])
        field_names = {RESULT, *self.best.fields}
        # A shorter program must not turn a finding into an advisory, or the reverse.
        intent = classify_difference(self.best, self._interface)
        for each in find_differences(program, samples, self._abi):
            if (
                each.subject == self.best.subject
                and not field_names.isdisjoint(each.fields)
                and classify_difference(each, self._interface) is intent
            ):
                return each
        return None


def _count_calls(difference: Difference) -> int:
    return len(difference.program.list_calls())


def _remove_later_calls(difference: Difference) -> Program:
    program = difference.program
    return replace(program, calls=program.calls[: difference.position + 1])


def _list_unrelated_calls(program: Program) -> list[int]:
    """The indices of the calls that do not create a resource that the last call needs."""
    calls = program.list_calls()
    needed_variables, unrelated = set(list_references(calls[-1])) if calls else set(), []
    for index in reversed(range(len(calls) - 1)):
        if any(variable in needed_variables for variable, _ in calls[index].resources):
            needed_variables.update(list_references(calls[index]))
        else:
            unrelated.append(index)
    return unrelated
