"""The thresholds for findings. The result includes them, so any host can evaluate a shard."""

from enum import StrEnum

from kxlab.model.base import Record


class Metric(StrEnum):
    BYTES = "bytes"
    BSS = "bss"
    PERCPU = "percpu"
    IMAGE = "image"
    MODULES = "modules"
    FUNCTION = "function"
    INSTRUCTIONS = "instructions"


class Budget(Record, frozen=True):
    """The maximum growth of a metric."""

    metric: Metric
    limit: float
    percent: bool = False  # of base; otherwise in the metric's own unit
    arch: str = ""  # empty for all
    function: str = ""  # for Metric.FUNCTION
    per_added_line: float = 0  # further growth for each line of compiled code that the patch adds
    benchmark: str = ""  # for Metric.INSTRUCTIONS: a name, ALL_PATHS, or empty for the switches
    min_limit: float = 0  # in the metric's own unit, for a percentage of a small base
    is_default: bool = False  # a budget that nobody set does not hold a fix back


ALL_PATHS = "*"

DEFAULT_BUDGETS = (
    # Ordinary code takes less than this a line. A table, a macro or an inline that multiplies
    # takes more.
    Budget(Metric.BYTES, 0.1, percent=True, per_added_line=64),
    Budget(Metric.INSTRUCTIONS, 2, percent=True, is_default=True),
    Budget(Metric.INSTRUCTIONS, 2, True, benchmark=ALL_PATHS, min_limit=25, is_default=True),
)


class Policy(Record, frozen=True):
    # Among the budgets for one metric, an architecture-specific one has priority, then the last.
    budgets: tuple[Budget, ...] = DEFAULT_BUDGETS
    accept_growth: str = ""  # a maintainer's reason; size and bench findings become `accepted`
    require_coverage: bool = False  # also for scripts, data, and code that no config can build
    # Reasons, by the key of a finding or a missing result.
    acceptances: frozendict[str, str] = frozendict()
