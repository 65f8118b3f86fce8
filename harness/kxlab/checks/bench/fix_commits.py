"""Separates the growth that fixes cause from that of a series' other commits."""

from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import groupby

from kxlab.context.job import SeriesCommit

# The growth of some counts from base to a commit. A count that the commit lacks is left out.
type GrowthMeasurer = Callable[[SeriesCommit, Collection[str]], Mapping[str, float]]


def measure_fix_growth(
    series: Sequence[SeriesCommit], growth: Mapping[str, float], measure_growth: GrowthMeasurer
) -> dict[str, float]:
    """The part of each count's `growth` that the fixes in `series` cause.

    The counts are measured wherever the series changes between fixes and other commits. A span
    that lacks a count at either end is not attributed to a fix.
    """
    if not growth or not any(commit.is_fix for commit in series):
        return {}
    last_commits = [list(span)[-1] for _, span in groupby(series, lambda commit: commit.is_fix)]
    fix_growth = dict.fromkeys(growth, 0.0)
    before: Mapping[str, float] = dict.fromkeys(growth, 0.0)
    for commit in last_commits:
        after = growth if commit is last_commits[-1] else measure_growth(commit, growth)
        if commit.is_fix:
            for name in growth.keys() & before.keys() & after.keys():
                fix_growth[name] += after[name] - before[name]
        before = after
    return fix_growth
