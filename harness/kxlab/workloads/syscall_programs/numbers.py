"""Samplers of integers: listed values, and the wrong ones that test a kernel's validation."""

import ast
import operator
from collections.abc import Callable, Sequence

from kxlab.workloads.syscall_programs.draft import Draft
from kxlab.workloads.syscall_programs.program import Length, Number, Value

type Sampler = Callable[[Draft], Value]

BOUNDARY_VALUES = (
    *(0, 1, 2, -1, -2, 31, 32, 63, 64, 65, 255, 256, 1023, 1024, 4095, 4096, 4097, 0xFFFF),
    *(2**31 - 1, 2**31, 2**32 - 1, 2**32, 2**63 - 1, -(2**63)),
)
OPERATORS: dict[type[ast.operator], Callable[[int, int], int]] = {
    ast.BitOr: operator.or_,
    ast.BitAnd: operator.and_,
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.LShift: operator.lshift,
}
_DEVIATION_PROBABILITY = 0.04
_HINT_PROBABILITY = 0.15


def combine_values(operation: type[ast.operator], left: Value, right: Value) -> Value:
    if isinstance(left, Length) and isinstance(right, Number):
        return Length(left.in_elements, OPERATORS[operation](left.delta, right.value))
    if not isinstance(left, Number) or not isinstance(right, Number):
        raise TypeError(f"arithmetic needs numbers, not {left} and {right}")
    value = OPERATORS[operation](left.value, right.value)
    if operation is not ast.BitOr or not (left.label or right.label):
        return Number(value)
    parts = [part.label or hex(part.value) for part in (left, right) if part.label or part.value]
    return Number(value, " | ".join(parts), left.undescribed | right.undescribed)


def create_flags_sampler(flags: Sequence[Number]) -> Sampler:
    described_bits = 0
    for flag in flags:
        described_bits |= flag.value

    def sample_flags(draft: Draft) -> Value:
        random = draft.random
        count = min(random.choice((0, 0, 1, 1, 1, 1, 2, 2, 3, len(flags) // 2 + 1)), len(flags))
        chosen = random.sample(flags, count)
        extra = 0
        if draft.hints and draft.should_deviate(_HINT_PROBABILITY):
            extra = random.choice(draft.hints)
        elif draft.should_deviate(_DEVIATION_PROBABILITY):
            extra = 1 << random.randrange(32)
        result: Value = Number(extra, undescribed=extra & ~described_bits)
        for flag in chosen:
            result = combine_values(ast.BitOr, flag, result)
        return result

    return sample_flags


def add_deviations(sampler: Sampler, described: Sequence[Number] = ()) -> Sampler:
    """`described` are the commands that `sampler` chooses from, if it chooses commands."""
    described_values = {number.value for number in described}

    def sample_number(draft: Draft) -> Value:
        value, random = sampler(draft), draft.random
        if not isinstance(value, Number):
            return value
        if draft.hints and draft.should_deviate(_HINT_PROBABILITY):
            number = random.choice(draft.hints)
        elif not draft.should_deviate(_DEVIATION_PROBABILITY):
            return value
        elif draft.has_chance(0.5):
            number = random.choice(BOUNDARY_VALUES)
        else:
            number = value.value + random.choice((-1, 1))
        is_new_command = bool(described) and number not in described_values
        return Number(number, undescribed=number if is_new_command else 0)

    return sample_number


def create_range_sampler(low: int, high: int) -> Sampler:
    def sample_range(draft: Draft) -> Value:
        if draft.has_chance(0.2):
            return Number(draft.random.choice((low, high)))
        return Number(draft.random.randint(low, high))

    return sample_range
