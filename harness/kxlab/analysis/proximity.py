"""Weighs workloads by how close to a change they ran."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from enum import IntEnum

from kxlab.analysis.compiled_sources import SourceLocation
from kxlab.analysis.execution_trace import Workloads


class Proximity(IntEnum):
    """Each value is the total weight of the workloads that ran such lines."""

    SAME_FILE = 1
    SAME_FUNCTION = 8
    CHANGED_LINE = 12


type NearbyLines = Mapping[SourceLocation, tuple[Proximity, Workloads]]


def weigh_workloads(lines: NearbyLines) -> dict[str, float]:
    """Each line shares its weight among its workloads, so a rarely executed one counts more."""
    line_counts = Counter(proximity for proximity, _ in lines.values())
    weights: dict[str, float] = defaultdict(float)
    for proximity, workloads in lines.values():
        for workload in workloads:
            weights[workload] += proximity / line_counts[proximity] / len(workloads)
    return dict(sorted(weights.items()))
