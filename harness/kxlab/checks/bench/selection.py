"""Selects the paths whose count a change can move, from what base executed."""

from collections.abc import Mapping, Set

from kxlab.checks.bench.samples import PathCount
from kxlab.model.base import Record

# What these alone execute sets up the state that every other path's process starts with.
_PROCESS_CREATION_PATHS = ("fork", "exec", "thread-create")


class PathSurvey(Record, frozen=True):
    """One boot of base with every path."""

    counts: dict[str, PathCount]  # of the paths that passed, in the order in which they ran
    functions: dict[str, set[str]]  # by workload: a path with its set-up, the boot or a step


def select_paths(survey: PathSurvey, changed_functions: Set[str] | None) -> list[str]:
    """`changed_functions` is None if the change is not confined to functions.

    Base's coverage suffices: patched executes what base does until it enters a changed function.
    """
    if changed_functions is None or changed_functions & _list_set_up_functions(survey):
        return list(survey.counts)
    return [name for name in survey.counts if changed_functions & survey.functions[name]]


def _list_set_up_functions(survey: PathSurvey) -> set[str]:
    """The functions that run before the paths, and are no part of an ordinary operation."""
    counts: Mapping[str, PathCount] = survey.counts
    earlier = (names for workload, names in survey.functions.items() if workload not in counts)
    measured = (x.medians for name, x in counts.items() if name not in _PROCESS_CREATION_PATHS)
    return set[str]().union(*earlier).difference(*measured)
