"""Compares growth with a budget."""

from collections.abc import Iterable

from kxlab.model.base import Sides
from kxlab.model.measures import SWITCH_BENCHMARKS
from kxlab.model.policy import ALL_PATHS, Budget, Metric


def select_budgets(budgets: Iterable[Budget], arch: str) -> tuple[Budget, ...]:
    """One budget for each metric: the architecture's own, or else the last general one."""
    applicable = sorted((b for b in budgets if b.arch in ("", arch)), key=lambda b: bool(b.arch))
    return tuple({(b.metric, b.function, b.benchmark): b for b in applicable}.values())


def find_instruction_budget(budgets: Iterable[Budget], name: str) -> Budget | None:
    """The budget of benchmark `name`: its own, or else that of the switches or of the paths."""
    by_benchmark = {b.benchmark: b for b in budgets if b.metric is Metric.INSTRUCTIONS}
    return by_benchmark.get(name) or by_benchmark.get(
        "" if name in SWITCH_BENCHMARKS else ALL_PATHS
    )


def describe_overrun(
    values: Sides[int] | Sides[float], budget: Budget, unit: str, added_line_count: int = 0
) -> str:
    """The growth of `values` and the budget that it exceeds, or "" if it is within it."""
    growth = round(values.patched - values.base, 2)
    limit = values.base * budget.limit / 100 if budget.percent else budget.limit
    line_allowance = budget.per_added_line * added_line_count
    if growth <= max(limit, budget.min_limit) + line_allowance:
        return ""
    percentage = f" ({growth / values.base:+.2%})" if values.base else ""
    limit_text = f"{budget.limit:,.10g}{'%' if budget.percent else ''}"
    if budget.min_limit > limit:
        limit_text = f"{budget.min_limit:,.10g}"
    if line_allowance:
        limit_text += f" plus {line_allowance:,.10g} {unit} for the added lines"
    return f"{growth:,.10g} {unit}{percentage}; the budget is {limit_text}"
