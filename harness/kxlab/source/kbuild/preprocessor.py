"""The conditional directives of a file that goes through the C preprocessor."""

import operator
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from kxlab.source.kbuild.conditions import (
    FALSE,
    TRUE,
    UNKNOWN,
    Condition,
    negate_condition,
    parse_operators,
    require_all,
    require_any,
    require_last_branch,
    require_option,
)

_DIRECTIVE = re.compile(r"\s*#\s*((?:el)?if(?:n?def)?|else|endif)\b(.*)")
_OPTION_TEST = re.compile(
    r"(?:(defined|IS_ENABLED|IS_BUILTIN|IS_MODULE|IS_REACHABLE)\b)?[\s(]*CONFIG_(\w+)[\s)]*"
)
_WORD_SIZE_TEST = re.compile(r"(BITS_PER_LONG|\d{1,3})\s*([=!<>]=|[<>])\s*(BITS_PER_LONG|\d{1,3})")
_MACRO_TEST = re.compile(
    r"(?P<defined>defined\b)?[\s(]*(?P<name>[A-Z]\w*)[\s)]*"
    r"(?:(?P<comparison>[=!<>]=|[<>])\s*(?P<number>0|[1-9]\d{0,8}))?"
)
_COMPARISONS = frozendict(
    {
        "==": operator.eq,
        "!=": operator.ne,
        "<": operator.lt,
        "<=": operator.le,
        ">": operator.gt,
        ">=": operator.ge,
    }
)


# The integers that a macro is defined as: none if nothing defines it, and None if they are unknown.
type MacroLookup = Callable[[str], Collection[int] | None]


@dataclass(frozen=True)
class Region:
    """One branch of a conditional: lines that the preprocessor keeps or drops together."""

    start: int
    description: str
    tests: tuple[str, ...]  # the #if expression of each branch, up to and including this one

    @cached_property
    def condition(self) -> Condition:
        return self.resolve_macros(lambda _: None)

    @property
    def guard_macro(self) -> str:
        """The macro that the region requires to be undefined, as an include guard does."""
        match = re.fullmatch(r"!\s*defined[\s(]+(\w+)[\s)]*", self.tests[0])
        return match[1] if match and len(self.tests) == 1 else ""

    def resolve_macros(self, get_values: MacroLookup) -> Condition:
        """The condition, in which a test is FALSE or TRUE if `get_values` decides it."""
        return require_last_branch(*(parse_if_expression(x, get_values) for x in self.tests))


def parse_if_expression(text: str, get_values: MacroLookup = lambda _: None) -> Condition:
    """Parse the operand of an #if. `get_values` decides tests of macros that are not options."""
    if "?" in text:  # the conditional operator has a lower precedence than || and &&
        return UNKNOWN
    return parse_operators(text, lambda operand, _: _parse_operand(operand, get_values))


def _parse_operand(text: str, get_values: MacroLookup) -> Condition:
    if text in ("0", "1"):
        return TRUE if text == "1" else FALSE
    if match := _WORD_SIZE_TEST.fullmatch(text):
        return _parse_word_size_test(*match.groups())
    if match := _OPTION_TEST.fullmatch(text):
        return _parse_option_test(match[1], match[2])
    if match := _MACRO_TEST.fullmatch(text):
        return _parse_macro_test(match, get_values)
    return UNKNOWN


def _parse_macro_test(test: re.Match[str], get_values: MacroLookup) -> Condition:
    name = test["name"]
    values = None if name.startswith("CONFIG_") or name == "MODULE" else get_values(name)
    if values is None:
        return UNKNOWN
    if test["defined"]:
        return UNKNOWN if values or test["comparison"] else FALSE
    if test["comparison"] and not values:
        return UNKNOWN  # under -Wundef, such a macro is in a generated header
    compare = _COMPARISONS[test["comparison"] or "!="]
    # Where none of its definitions is in effect, a macro is 0.
    outcomes = {compare(value, int(test["number"] or 0)) for value in (0, *values)}
    if len(outcomes) > 1:
        return UNKNOWN
    return TRUE if outcomes.pop() else FALSE


def _parse_option_test(macro: str | None, name: str) -> Condition:
    if macro == "IS_MODULE":
        return require_option(name, "module")
    if name.endswith("_MODULE"):
        return require_option(name.removesuffix("_MODULE"), "module")
    if macro == "IS_ENABLED":
        return require_option(name)
    if macro == "IS_REACHABLE":
        # A module is reachable only if the file that tests it is itself compiled as a module.
        is_reachable_module = require_all(require_option(name, "module"), UNKNOWN)
        return require_any(require_option(name, "builtin"), is_reachable_module)
    return require_option(name, "builtin" if macro else "nonzero")


def _parse_word_size_test(left: str, comparison: str, right: str) -> Condition:
    def evaluate_test(bit_count: str) -> bool:
        values = (int(each.replace("BITS_PER_LONG", bit_count)) for each in (left, right))
        return bool(_COMPARISONS[comparison](*values))

    if evaluate_test("32") == evaluate_test("64"):
        return TRUE if evaluate_test("64") else FALSE
    is_64_bit = require_option("64BIT")
    return is_64_bit if evaluate_test("64") else negate_condition(is_64_bit)


def parse_conditionals(lines: Sequence[str]) -> tuple[list[tuple[Region, ...]], set[int]]:
    """The regions around each of `lines`, outermost first, and the indices of the directives.

    `lines` must be free of comments.
    """
    regions: list[tuple[Region, ...]] = []
    directive_indices: set[int] = set()
    stack: tuple[Region, ...] = ()
    while (start := len(regions)) < len(lines):
        end = start + 1
        while lines[end - 1].endswith("\\") and end < len(lines):
            end += 1
        text = " ".join(line.removesuffix("\\") for line in lines[start:end])
        directive = _DIRECTIVE.match(text)
        previous = None
        if directive and stack and not directive[1].startswith("if"):
            previous, stack = stack[-1], stack[:-1]
        regions += [stack] * (end - start)
        if directive:
            directive_indices.update(range(start, end))
            if directive[1] != "endif":
                stack += (_create_region(start, directive, previous),)
    return regions, directive_indices


def _create_region(start: int, directive: re.Match[str], previous: Region | None) -> Region:
    """`previous` is the preceding branch of the same conditional."""
    if directive[1] == "else" and previous:
        return Region(start, f"the #else of {previous.description}", (*previous.tests, "1"))
    test = directive[2].strip()
    if directive[1].endswith("def"):
        test = f"{'!' if directive[1].endswith('ndef') else ''}defined {test}"
    tests = (*previous.tests, test) if previous else (test,)
    return Region(start, " ".join(directive[0].split()), tests)
