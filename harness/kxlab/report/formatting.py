"""Number and text formatting shared by all report formats."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from kxlab.model.base import Outcome, Sides
from kxlab.model.change import Hunk
from kxlab.model.measures import Bench, HookResult, HookStatus
from kxlab.model.result import Result, Target

COUNTS_NOTE = "Counts are instructions under emulation, not times."
MISSING = "-"
# Timer interrupts and code placement can shift a count by a fraction of an instruction.
_MIN_COUNT_CHANGE = 0.5

_HOOK_STATUS_LABELS = {
    HookStatus.PROVED: "proved",
    HookStatus.GUARD_ONLY: "guard only",
    HookStatus.ABSENT: "no such hook",
    HookStatus.FAILED: "FAILED",
    HookStatus.UNSEEN: "not seen",
}


def format_number(value: float, decimal_places: int = 0) -> str:
    return f"{value:,.{decimal_places}f}"


def format_count(count: int, singular: str, plural: str) -> str:
    return f"{count:,} {singular if count == 1 else plural}"


def format_signed(value: float, decimal_places: int = 0) -> str:
    return f"{value:+,.{decimal_places}f}" if round(value, decimal_places) else "0"


def compute_delta(sides: Sides[int] | Sides[float]) -> float:
    return sides.patched - sides.base


def format_percent_change(base: float, patched: float) -> str:
    """Format the delta as a percentage of `base`. A nonzero delta is never rounded to 0%."""
    if base == patched:
        return "0%"
    if not base or not patched:
        return "gone" if base else "new"
    percentage = 100 * (patched - base) / base
    return f"{percentage:+,.2f}%" if abs(percentage) >= 0.01 else f"{percentage:+.1g}%"


def format_base_and_delta(sides: Sides[int] | Sides[float], decimal_places: int = 0) -> str:
    return (
        f"{format_number(sides.base, decimal_places)} "
        f"({format_signed(compute_delta(sides), decimal_places)})"
    )


def mark_inexact(bench: Bench) -> str:
    return "" if bench.is_exact else "~"


def format_instructions(bench: Bench | None) -> str:
    return mark_inexact(bench) + format_base_and_delta(bench.instructions, 1) if bench else MISSING


def join_truncated(names: Sequence[str], limit: int) -> str:
    joined = ", ".join(names[:limit])
    return f"{joined} and {len(names) - limit:,} more" if len(names) > limit else joined


def format_verdict(result: Result) -> str:
    return "PROVISIONAL " * result.provisional + result.verdict.upper()


def format_verdict_line(result: Result) -> str:
    verdict = format_verdict(result)
    return f"{verdict}: {result.summary}" if result.summary else verdict


def format_pass_count(target: Target) -> str:
    """Format passed/total for the patched side.

    A retried test counts once, and passes only if every attempt passed. Skipped tests are excluded;
    the notes list them.
    """
    passed: dict[tuple[str, str], bool] = {}
    for boot in target.boots.patched:
        for test in (test for test in boot.tests if test.outcome is not Outcome.SKIP):
            key = boot.name, test.name
            passed[key] = passed.get(key, True) and test.outcome is Outcome.PASS
    return f"{sum(passed.values())}/{len(passed)}" if passed else MISSING


def format_hook_status(hook_result: HookResult) -> str:
    return _HOOK_STATUS_LABELS[hook_result.status]


def describe_hook_results(sides: Sides[HookResult]) -> str:
    text = f"{format_hook_status(sides.patched)}: {sides.patched.message}"
    if sides.base.status is not sides.patched.status:
        text += f" (on base: {format_hook_status(sides.base)})"
    return text


def format_hunk_location(hunk: Hunk) -> str:
    return f"{hunk.path}:{hunk.patched_start}" if hunk.patched_start else hunk.path


def list_changed_benchmarks(targets: Sequence[Target]) -> list[str]:
    """The names of the benchmarks whose instruction count differs from base on any target."""
    names = (
        name
        for target in targets
        for name, bench in target.bench.items()
        if abs(compute_delta(bench.instructions)) > _MIN_COUNT_CHANGE
    )
    return list(dict.fromkeys(names))


def list_kernel_targets(targets: Sequence[Target]) -> list[Target]:
    return [target for target in targets if not target.objects_only]


def list_object_targets(targets: Sequence[Target]) -> list[Target]:
    return [target for target in targets if target.objects_only]


def get_common_variant(targets: Sequence[Target]) -> str:
    """Return the compiler and profile of the majority of kernel targets, or "" if there is none."""
    counts = Counter(map(_get_variant, list_kernel_targets(targets)))
    return next((variant for variant, count in counts.items() if 2 * count > counts.total()), "")


def _get_variant(target: Target) -> str:
    return target.id.removeprefix(f"{target.arch}-")


def get_target_labels(targets: Sequence[Target]) -> dict[str, str]:
    """Map each target ID to its shortest unambiguous label."""
    common_variant = get_common_variant(targets)
    return {
        target.id: target.arch if _get_variant(target) == common_variant else target.id
        for target in targets
    }


def format_architectures(targets: Sequence[Target]) -> str:
    """Format `targets` as "x86_64 (gcc, clang), i386". A bare name stands for gcc alone."""
    compilers_by_arch: dict[str, dict[str, None]] = {}
    for target in targets:
        compilers_by_arch.setdefault(target.arch, {})[target.cc] = None
    return ", ".join(
        arch if list(compilers) == ["gcc"] else f"{arch} ({', '.join(compilers)})"
        for arch, compilers in compilers_by_arch.items()
    )


def format_target_names(selected: Sequence[Target]) -> str:
    """Name each of `selected`. Several object targets are abbreviated."""
    object_targets = list_object_targets(selected)
    if len(object_targets) < 2:
        return ", ".join(target.id for target in selected)
    kernel_ids = [target.id for target in list_kernel_targets(selected)]
    return ", ".join([*kernel_ids, f"objects for {format_architectures(object_targets)}"])


def summarize_targets(selected: Sequence[Target], targets: Sequence[Target]) -> str:
    """The shortest label for `selected`, a subset of `targets`."""
    if len(selected) == len(targets) > 1:
        return "all targets"
    kernel_targets, object_targets = list_kernel_targets(selected), list_object_targets(selected)
    if len(kernel_targets) == len(list_kernel_targets(targets)) > 1:
        parts = ["all kernel targets" if object_targets else "all targets"]
    else:
        labels = get_target_labels(targets)
        parts = [labels[target.id] for target in kernel_targets]
    if len(object_targets) == len(list_object_targets(targets)) > 1:
        parts.append("all object targets")
    elif object_targets:
        parts.append(format_target_names(object_targets))
    return ", ".join(parts)


def group_targets_by_value[T](
    targets: Sequence[Target], get_values: Callable[[Target], Iterable[T]]
) -> list[tuple[T, str]]:
    """Pair each distinct value from `get_values` with the labels of the targets that have it."""
    targets_by_value: dict[T, list[Target]] = {}
    for target in targets:
        for value in dict.fromkeys(get_values(target)):
            targets_by_value.setdefault(value, []).append(target)
    return [
        (value, summarize_targets(selected, targets))
        for value, selected in targets_by_value.items()
    ]


def describe_by_target(
    targets: Sequence[Target], describe_target: Callable[[Target], Iterable[str]]
) -> list[str]:
    return [
        f"{target_labels}: {description}"
        for description, target_labels in group_targets_by_value(targets, describe_target)
    ]
