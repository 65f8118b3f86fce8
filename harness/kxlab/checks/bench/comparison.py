"""Compares the counts of a path on two kernels."""

import re
from collections.abc import Callable, Mapping

from kxlab.checks.bench.samples import PathCount
from kxlab.model.base import Sides
from kxlab.model.measures import Bench, FunctionCount

# These run by the clock, when the entropy pool's buffer is full, or by the per-CPU free lists.
_IRREGULAR_FUNCTION = re.compile(
    r"_*update_\w*load_avg\w*|decay_load|__accumulate_pelt_segments|blake2s_\w+"
    r"|_*schedule_delayed_monitor_work|pcpu_\w+|tcp_ack"
)
# What a call of these costs depends on the addresses and the free lists that the allocators have.
_ALLOCATOR_FUNCTION = re.compile(
    r"_*(pi_)?(mem(set|cpy|move)(_\w+)?|bzero)|kmem_cache_free\w*|kfree|_*ksize"
    r"|__zone_watermark_ok|free_(unref|frozen)_page_commit|alloc_pid"
)
# The per-CPU allocator searches its free lists with these.
_BITMAP_FUNCTION = re.compile(
    r"_*(bitmap_(set|clear)|find_(next|first|last)_(zero_)?bit|f[fl]s(64)?|c[lt]z[sd]i2)"
)
# Work outside the median counts must differ by more than both of these to be reported.
_MIN_IRREGULAR_INSTRUCTIONS, _MIN_IRREGULAR_FRACTION = 25, 0.01
_MIN_FUNCTION_CHANGE = 0.05

type ChangePredicate = Callable[[str], bool]
type _Group = Mapping[str, float]  # mean instructions by function


def compare_counts(counts: Sides[PathCount], is_changed: ChangePredicate) -> Bench | None:
    """None if the count is not exact, and has not moved by more than it varies."""
    base, patched = counts.base, counts.patched
    functions, is_exact = (
        dict(patched.medians),
        base.has_clean_samples and patched.has_clean_samples,
    )
    unsteady = base.unsteady_functions | patched.unsteady_functions
    differing = {name for name, _ in base.medians.items() ^ patched.medians.items()}
    for name in unsteady | differing:
        if _differs_by_state(name, counts) and not is_changed(name):
            functions[name] = base.medians.get(name, 0)
        elif name in unsteady:
            is_exact = False
    growth = sum(functions.values()) - base.instructions if is_exact else 0
    if groups := _find_irregular_change(_level_groups(counts, is_changed), growth):
        return Bench(
            Sides(*(round(sum(group.values()), 1) for _, group in groups.items())),
            "operation",
            is_exact=False,
            functions=list_moved_functions(groups, is_changed),
        )
    if not is_exact:
        return None
    return Bench(
        Sides(float(base.instructions), float(base.instructions + growth)),
        "operation",
        functions=list_moved_functions(Sides(base.medians, functions), is_changed),
    )


def _is_irregular(function: str, base: PathCount) -> bool:
    if _BITMAP_FUNCTION.fullmatch(function):
        return any(name.startswith("pcpu_") for name in base.medians)
    return bool(_IRREGULAR_FUNCTION.fullmatch(function))


def _differs_by_state(function: str, counts: Sides[PathCount]) -> bool:
    """Whether a difference in `function`, if its code is the same, says nothing of the patch."""
    if _is_irregular(function, counts.base):
        return True
    base_calls, patched_calls = (side.calls.get(function, 0) for _, side in counts.items())
    has_other_calls = None not in (base_calls, patched_calls) and base_calls != patched_calls
    return bool(_ALLOCATOR_FUNCTION.fullmatch(function)) and not has_other_calls


def _level_groups(counts: Sides[PathCount], is_changed: ChangePredicate) -> Sides[list[_Group]]:
    """Each side's groups, cheapest first. An unchanged irregular function has base's median."""
    base = counts.base
    names = set[str]().union(*base.groups, *counts.patched.groups)
    levels = {
        name: base.medians.get(name, 0)
        for name in names
        if _is_irregular(name, base) and not is_changed(name)
    }

    def level_side(count: PathCount) -> list[_Group]:
        return sorted((group | levels for group in count.groups), key=lambda x: sum(x.values()))

    return Sides(level_side(base), level_side(counts.patched))


def _find_irregular_change(
    groups: Sides[list[_Group]], exact_growth: float
) -> Sides[_Group] | None:
    """The sides' closest groups, if they differ by clearly more than `exact_growth`."""
    base, patched = ([sum(group.values()) for group in side] for _, side in groups.items())
    margin = max(
        _MIN_IRREGULAR_INSTRUCTIONS,
        _MIN_IRREGULAR_FRACTION * base[0],
        min(base[-1] - base[0], patched[-1] - patched[0]),
    )
    if patched[0] - base[-1] - exact_growth > margin:
        return Sides(groups.base[-1], groups.patched[0])
    if base[0] - patched[-1] + exact_growth > margin:
        return Sides(groups.base[0], groups.patched[-1])
    return None


def list_moved_functions(
    functions: Sides[Mapping[str, float]], is_changed: ChangePredicate
) -> tuple[FunctionCount, ...]:
    """The functions whose instructions per operation differ, the largest difference first."""
    moved = []
    for name in sorted({*functions.base, *functions.patched}):
        base, patched = (round(side.get(name, 0), 2) for _, side in functions.items())
        if abs(patched - base) >= _MIN_FUNCTION_CHANGE:
            moved.append(FunctionCount(name, Sides(base, patched), is_changed(name)))
    return tuple(sorted(moved, key=lambda function: -abs(function.growth)))
