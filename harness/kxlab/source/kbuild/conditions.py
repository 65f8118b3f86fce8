"""Boolean conditions on Kconfig options, and the parser for their operators."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal

# An expression that exceeds either limit is parsed as UNKNOWN.
_MAX_EXPRESSION_LENGTH, _MAX_NESTING_DEPTH = 4000, 30

# "enabled" is y or m. "builtin" is `defined(CONFIG_X)`, "module" is `defined(CONFIG_X_MODULE)`,
# and "nonzero" is `#if CONFIG_X`.
type OptionState = Literal["enabled", "builtin", "module", "nonzero"]
# The arguments are the operand's text and whether it is under an odd number of negations.
type OperandParser = Callable[[str, bool], Condition]


@dataclass(frozen=True)
class Condition:
    """An unknown condition, such as a numeric comparison, may evaluate to either value."""

    operator: Literal["option", "not", "all", "any", "unknown"]
    operands: tuple[Condition, ...] = ()
    name: str = ""  # an option's name, or the Kconfig expression that an unknown stands for
    state: OptionState = "enabled"

    def __str__(self) -> str:
        if self.operator == "not":
            return f"!{self.operands[0]._format_operand()}"
        if self.operator in ("all", "any"):
            separator, identity = (" && ", "1") if self.operator == "all" else (" || ", "0")
            known = (each for each in self.operands if each.operator != "unknown")
            return separator.join(each._format_operand() for each in known) or identity
        if self.operator == "unknown":
            return "?"
        return f"CONFIG_{self.name}_MODULE" if self.state == "module" else f"CONFIG_{self.name}"

    def _format_operand(self) -> str:
        return f"({self})" if len(self.operands) > 1 else str(self)

    def list_option_names(self) -> list[str]:
        """The options that the condition tests, without duplicates."""
        if self.operator == "option":
            return [self.name]
        return list(dict.fromkeys(x for each in self.operands for x in each.list_option_names()))

    def requires_all_operands(self, value: bool) -> bool:
        """Whether every operand must evaluate to `value`, as opposed to at least one."""
        return (self.operator == "all") == value

    def is_satisfied(self, config: Mapping[str, str], value: bool = True) -> bool:
        """Whether the condition may evaluate to `value` under `config`."""
        return self.find_missing_options(config, value) == {}

    def find_missing_options(
        self, config: Mapping[str, str], value: bool = True
    ) -> dict[str, str] | None:
        """The fewest changes to `config` that give `value`, or None if no config does.

        Kconfig dependencies, and conflicts between operands, are not considered.
        """
        if self.operator == "option":
            if self._has_state(config) == value:
                return {}
            enabled_setting = "m" if self.state == "module" else "y"
            return {self.name: enabled_setting if value else "n"}
        if self.operator == "not":
            return self.operands[0].find_missing_options(config, not value)
        results = [each.find_missing_options(config, value) for each in self.operands]
        solutions = [result for result in results if result is not None]
        if self.operator != "unknown" and not self.requires_all_operands(value):
            return min(solutions, key=len, default=None)
        merged = {name: setting for each in solutions for name, setting in each.items()}
        return None if None in results else merged

    def _has_state(self, config: Mapping[str, str]) -> bool:
        setting = config.get(self.name, "n")
        match self.state:
            case "enabled":
                return setting != "n"
            case "builtin":
                return setting not in ("n", "m")
            case "nonzero":
                return setting not in ("n", "m", "0", "0x0")
            case "module":
                # The name of an option can itself end in _MODULE.
                return setting == "m" or is_enabled(f"{self.name}_MODULE", config)


TRUE, FALSE, UNKNOWN = Condition("all"), Condition("any"), Condition("unknown")


def is_enabled(name: str, config: Mapping[str, str]) -> bool:
    return config.get(name, "n") != "n"


def find_option_names(text: str) -> list[str]:
    """The options that `text` refers to as CONFIG_NAME, without the prefix or duplicates."""
    return list(dict.fromkeys(re.findall(r"CONFIG_(\w+)", text)))


def require_option(name: str, state: OptionState = "enabled") -> Condition:
    return Condition("option", name=name, state=state)


def negate_condition(condition: Condition) -> Condition:
    return condition if condition == UNKNOWN else Condition("not", (condition,))


def require_all(*conditions: Condition) -> Condition:
    groups = (each.operands if each.operator == "all" else (each,) for each in conditions)
    operands = tuple(dict.fromkeys(operand for group in groups for operand in group))
    return operands[0] if len(operands) == 1 else Condition("all", operands)


def require_any(*conditions: Condition) -> Condition:
    operands = tuple(dict.fromkeys(conditions))
    if TRUE in operands:
        return TRUE
    return operands[0] if len(operands) == 1 else Condition("any", operands)


def require_last_branch(*branches: Condition) -> Condition:
    """The condition under which an if/else-if chain takes the last of `branches`."""
    return require_all(*map(negate_condition, branches[:-1]), branches[-1])


def replace_options(
    condition: Condition, replace: Callable[[Condition, bool], Condition], is_negated: bool = False
) -> Condition:
    """Substitute `replace(test, is_negated)` for each test of an option in `condition`."""
    if condition.operator == "option":
        return replace(condition, is_negated)
    is_negated ^= condition.operator == "not"
    operands = tuple(replace_options(each, replace, is_negated) for each in condition.operands)
    return Condition(condition.operator, operands, condition.name)


def parse_operators(
    text: str, parse_operand: OperandParser, is_negated: bool = False, depth: int = 0
) -> Condition:
    """Parse the `||`, `&&`, `!` and parentheses that Kconfig and C have in common."""
    text = text.strip()
    if len(text) > _MAX_EXPRESSION_LENGTH or depth > _MAX_NESTING_DEPTH:
        return UNKNOWN
    for operator, combine in (("||", require_any), ("&&", require_all)):
        if operator in text and len(operands := _split_operands(text, operator)) > 1:
            return combine(
                *(parse_operators(each, parse_operand, is_negated, depth + 1) for each in operands)
            )
    if text.startswith("!"):
        return negate_condition(parse_operators(text[1:], parse_operand, not is_negated, depth + 1))
    if _is_parenthesized(text):
        return parse_operators(text[1:-1], parse_operand, is_negated, depth + 1)
    return parse_operand(text, is_negated)


def _is_parenthesized(text: str) -> bool:
    """Whether `text` starts with a parenthesis that its last character closes."""
    if not text.startswith("("):
        return False
    depth = 0
    for match in re.finditer(r"[()]", text):
        depth += 1 if match[0] == "(" else -1
        if depth == 0:
            return match.end() == len(text)
    return False


def _split_operands(text: str, operator: str) -> list[str]:
    """Split `text` at each `operator` that is outside all parentheses."""
    operands: list[str] = []
    for piece in text.split(operator):
        if operands and operands[-1].count("(") > operands[-1].count(")"):
            operands[-1] += operator + piece
        else:
            operands.append(piece)
    return operands
