"""The Kconfig entries of one architecture, and the meaning of their expressions."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from kxlab.source.kbuild.conditions import (
    FALSE,
    TRUE,
    Condition,
    negate_condition,
    parse_operators,
    require_all,
    require_any,
    require_option,
)
from kxlab.source.kbuild.kconfig import Entry

MODULES = "MODULES"
_SYMBOL = r"""("[^"$]*"|'[^'$]*'|[\w-]+)"""
_OPERAND = re.compile(rf"{_SYMBOL}(?:\s*(!?=)\s*{_SYMBOL})?")


class Tristate[T](NamedTuple):
    """A value of n, m or y, as two Boolean terms."""

    enabled: T  # m or y
    builtin: T  # y


class ReverseDependency(NamedTuple):
    """A `select` or an `imply`."""

    entry: Entry  # the entry that has the attribute
    condition: str


_CONSTANTS = frozendict(n=Tristate(FALSE, FALSE), m=Tristate(TRUE, FALSE), y=Tristate(TRUE, TRUE))


class KconfigTree:
    """The entries of the root Kconfig file and of all the files that it sources.

    `variables` holds the macros whose values are known, such as SRCARCH.
    """

    def __init__(
        self, get_entries: Callable[[str], Sequence[Entry]], variables: Mapping[str, str]
    ) -> None:
        self.entries: dict[str, list[Entry]] = defaultdict(list)
        self.selectors: dict[str, list[ReverseDependency]] = defaultdict(list)
        self.impliers: dict[str, list[ReverseDependency]] = defaultdict(list)
        self.choices: dict[str, Entry] = {}  # by member
        self.choice_members: dict[Entry, list[str]] = defaultdict(list)
        self._variables = variables
        self._files: dict[str, Sequence[Entry]] = {"Kconfig": get_entries("Kconfig")}
        self._source_statements: dict[str, Entry] = {}  # by the path that they name
        self._expressions: dict[tuple[str, bool], Tristate[Condition]] = {}
        pending: list[tuple[Entry, Entry | None]] = []
        self._push_entries("Kconfig", None, pending)
        while pending:
            entry, choice = pending.pop()
            if entry.keyword == "config":
                self._add_option(entry, choice)
            elif (path := self._expand_variables(entry.name)) not in self._files:
                self._files[path], self._source_statements[path] = get_entries(path), entry
                self._push_entries(path, choice, pending)

    def _push_entries(
        self, path: str, outer_choice: Entry | None, pending: list[tuple[Entry, Entry | None]]
    ) -> None:
        """Push the file's config and source entries, each with the choice that encloses it."""
        choices: list[Entry | None] = []
        for entry in self._files[path]:
            inherited = outer_choice if entry.parent_index is None else choices[entry.parent_index]
            choices.append(entry if entry.keyword == "choice" else inherited)
        pairs = zip(self._files[path], choices, strict=True)
        pending += reversed([pair for pair in pairs if pair[0].name])

    def _add_option(self, entry: Entry, choice: Entry | None) -> None:
        self.entries[entry.name].append(entry)
        for name, condition in entry.selects:
            self.selectors[name].append(ReverseDependency(entry, condition))
        for name, condition in entry.implies:
            self.impliers[name].append(ReverseDependency(entry, condition))
        # Before Linux 6.11, a choice can have tristate members, which do not exclude each other.
        if choice and entry.value_type != "tristate" and entry.name not in self.choices:
            self.choices[entry.name] = choice
            self.choice_members[choice].append(entry.name)

    def _expand_variables(self, text: str) -> str:
        if "$" not in text:
            return text
        return re.sub(r"\$\((\w+)\)", lambda match: self._variables.get(match[1], match[0]), text)

    def _list_ancestors(self, entry: Entry) -> list[Entry]:
        """The blocks that enclose `entry`, and the statements that source its file."""
        ancestors = []
        while entry.parent_index is not None or entry.path in self._source_statements:
            if entry.parent_index is None:
                entry = self._source_statements[entry.path]
            else:
                entry = self._files[entry.path][entry.parent_index]
            ancestors.append(entry)
        return ancestors

    def list_dependencies(self, entry: Entry) -> list[str]:
        """The dependencies of `entry` and of the blocks that enclose it."""
        entries = (entry, *self._list_ancestors(entry))
        return [text for each in entries for text in each.dependencies]

    def list_menu_conditions(self, entry: Entry) -> list[str]:
        """The `visible if` conditions of the menus that enclose `entry`."""
        menus = (each for each in self._list_ancestors(entry) if each.keyword == "menu")
        return [text for menu in menus for text in menu.prompt_conditions]

    def get_type(self, name: str) -> str:
        """The type of option `name`; empty if it is undefined."""
        if name not in self.entries:
            return ""
        return next((each.value_type for each in self.entries[name] if each.value_type), "bool")

    def is_boolean(self, name: str) -> bool:
        return self.get_type(name) in ("bool", "tristate")

    def parse_expression(self, text: str, is_value: bool = False) -> Tristate[Condition]:
        """Parse a dependency or a condition or, if `is_value` is set, the value of a default."""
        if (text, is_value) not in self._expressions:
            expanded = self._expand_variables(text)
            self._expressions[text, is_value] = Tristate(
                parse_operators(expanded, partial(self._parse_operand, is_value, False)),
                parse_operators(expanded, partial(self._parse_operand, is_value, True)),
            )
        return self._expressions[text, is_value]

    def _parse_operand(
        self, is_value: bool, is_builtin: bool, text: str, is_negated: bool
    ) -> Condition:
        if not (match := _OPERAND.fullmatch(text)):
            return Condition("unknown", name=text)
        left, comparison, right = match.groups()
        if comparison:
            if not (is_equal := self._compare_symbols(left, right)):
                return Condition("unknown", name=text)
            return is_equal if comparison == "=" else negate_condition(is_equal)
        value = self._get_symbol_value(left) or _CONSTANTS["n"]
        if left == "m" and not is_value:
            value = Tristate(require_option(MODULES), FALSE)
        # !X is enabled unless X is y, and it is y unless X is enabled.
        return value.builtin if is_builtin != is_negated else value.enabled

    def _get_symbol_value(self, symbol: str) -> Tristate[Condition] | None:
        """None for a symbol whose value is a string or a number."""
        match self.get_type(symbol):
            case "bool":
                return Tristate(require_option(symbol), require_option(symbol))
            case "tristate":
                return Tristate(require_option(symbol), require_option(symbol, "builtin"))
        return _CONSTANTS.get(symbol.strip("\"'"))

    def _compare_symbols(self, left: str, right: str) -> Condition | None:
        """The condition under which two symbols are equal. None if that cannot be known."""
        left_value, right_value = self._get_symbol_value(left), self._get_symbol_value(right)
        if left_value and right_value:
            return require_all(*map(_require_equivalence, left_value, right_value, strict=True))
        if any(each in self.entries and not self.is_boolean(each) for each in (left, right)):
            return None
        # The value of an undefined symbol is its name, so it does not even equal n.
        return TRUE if left.strip("\"'") == right.strip("\"'") else FALSE


def _require_equivalence(left: Condition, right: Condition) -> Condition:
    if right in (TRUE, FALSE):
        return left if right == TRUE else negate_condition(left)
    return require_any(require_all(left, right), negate_condition(require_any(left, right)))
