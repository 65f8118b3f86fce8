"""Encodes Kconfig's rules as clauses, as scripts/kconfig/symbol.c evaluates them.

Every valid config is a model of the formula. An option is encoded only once a condition or another
option refers to it, and its variables are unconstrained until then.
"""

from collections.abc import Iterable
from itertools import combinations

from kxlab.source.kbuild.conditions import Condition
from kxlab.source.kbuild.kconfig import Entry
from kxlab.source.kbuild.kconfig_tree import MODULES, KconfigTree, ReverseDependency, Tristate

TRUE_LITERAL, FALSE_LITERAL = 1, -1

type Value = Tristate[int]  # a literal is a variable's number, negative if it is negated

_YES, _NO = Tristate(TRUE_LITERAL, TRUE_LITERAL), Tristate(FALSE_LITERAL, FALSE_LITERAL)


class Circuit:
    """Boolean gates in conjunctive normal form. Equal gates share a variable."""

    def __init__(self) -> None:
        self.clauses: list[list[int]] = [[TRUE_LITERAL]]
        self.variable_count = 1
        self._gates: dict[frozenset[int], int] = {}

    def create_variable(self) -> int:
        self.variable_count += 1
        return self.variable_count

    def encode_and(self, *literals: int) -> int:
        if FALSE_LITERAL in literals:
            return FALSE_LITERAL
        inputs = frozenset(literals) - {TRUE_LITERAL}
        if len(inputs) <= 1:
            return next(iter(inputs), TRUE_LITERAL)
        if not (output := self._gates.get(inputs)):
            output = self._gates[inputs] = self.create_variable()
            self.clauses += [[-output, each] for each in inputs]
            self.clauses.append([output, *[-each for each in inputs]])
        return output

    def encode_or(self, *literals: int) -> int:
        return -self.encode_and(*[-each for each in literals])

    def encode_minimum(self, *values: Value) -> Value:
        enabled, builtin = zip(_YES, *values, strict=True)
        literal = self.encode_and(*enabled)
        return Tristate(literal, literal if builtin == enabled else self.encode_and(*builtin))

    def encode_maximum(self, *values: Value) -> Value:
        if len(values) <= 1:
            return values[0] if values else _NO
        enabled, builtin = zip(*values, strict=True)
        return Tristate(self.encode_or(*enabled), self.encode_or(*builtin))

    def encode_guarded(self, guard: int, value: Value) -> Value:
        """`value` if `guard` is true, and otherwise n."""
        return self.encode_minimum(Tristate(guard, guard), value)

    def add_equivalence(self, left: int, right: int) -> None:
        self.clauses += [[-left, right], [left, -right]]


class KconfigFormula(Circuit):
    def __init__(self, tree: KconfigTree) -> None:
        super().__init__()
        self.tree = tree
        self.values: dict[str, Value] = {}  # for a number or a string, whether it is defined
        self.user_values: dict[str, Value] = {}  # of the options that have a prompt
        self.unknowns: dict[str, int] = {}  # by Kconfig expression
        # Each is true if a condition relies on one of its UNKNOWN operands.
        self.assumed_literals: list[int] = []
        # Each is true if an option is selected although its dependencies are unmet.
        self.unmet_literals: list[int] = []
        self.pending_names: list[str] = []
        self._expressions: dict[tuple[str, bool], Value] = {}
        self._dependencies: dict[Entry, Value] = {}
        self._encoded_choices: set[Entry] = set()

    def get_value(self, name: str) -> Value:
        if name not in self.values:
            if name not in self.tree.entries:
                return _NO
            self.values[name] = self._create_value(name)
            self.pending_names.append(name)
        return self.values[name]

    def _create_value(self, name: str) -> Value:
        enabled = self.create_variable()
        if self.tree.get_type(name) != "tristate":
            return Tristate(enabled, enabled)
        builtin = self.create_variable()
        self.clauses.append([-builtin, enabled])
        self.clauses.append([-enabled, builtin, self.get_value(MODULES).enabled])
        return Tristate(enabled, builtin)

    def encode_condition(self, condition: Condition, is_negated: bool = False) -> int:
        match condition.operator:
            case "option":
                return self._encode_option_test(condition)
            case "not":
                return -self.encode_condition(condition.operands[0], not is_negated)
            case "unknown" if condition.name:
                if condition.name not in self.unknowns:
                    self.unknowns[condition.name] = self.create_variable()
                return self.unknowns[condition.name]
            case "unknown":
                variable = self.create_variable()
                self.assumed_literals.append(-variable if is_negated else variable)
                return variable
        literals = [self.encode_condition(each, is_negated) for each in condition.operands]
        encode = self.encode_and if condition.operator == "all" else self.encode_or
        return encode(*literals)

    def _encode_option_test(self, test: Condition) -> int:
        if test.state == "module" and f"{test.name}_MODULE" in self.tree.entries:
            return self.get_value(f"{test.name}_MODULE").enabled
        value = self.get_value(test.name)
        if test.state == "module":
            return self.encode_and(value.enabled, -value.builtin)
        if test.state == "nonzero" and not self.tree.is_boolean(test.name):
            return self.encode_and(value.enabled, self.create_variable())
        return value.enabled if test.state == "enabled" else value.builtin

    def encode_pending_options(self) -> None:
        """Encode `pending_names`. The options that they refer to become pending."""
        names, self.pending_names = self.pending_names, []
        for name in names:
            if choice := self.tree.choices.get(name):
                self._encode_choice(choice)
            elif self.tree.is_boolean(name):
                self._encode_boolean_option(name)
            else:
                self._encode_scalar_option(name)

    def _encode_expression(self, text: str, is_value: bool = False) -> Value:
        if (text, is_value) not in self._expressions:
            enabled, builtin = self.tree.parse_expression(text, is_value)
            value = Tristate(self.encode_condition(enabled), self.encode_condition(builtin))
            self._expressions[text, is_value] = value
        return self._expressions[text, is_value]

    def _encode_dependencies(self, entry: Entry, condition: str = "y") -> Value:
        """The dependencies of `entry`, and `condition`, which belongs to one of its attributes."""
        if entry not in self._dependencies:
            values = map(self._encode_expression, self.tree.list_dependencies(entry))
            self._dependencies[entry] = self.encode_minimum(*values)
        if condition == "y":
            return self._dependencies[entry]
        return self.encode_minimum(self._dependencies[entry], self._encode_expression(condition))

    def _encode_visibility(self, name: str) -> Value:
        prompts = []
        for entry in self.tree.entries[name]:
            for condition in entry.prompt_conditions:
                value = self._encode_dependencies(entry, condition)
                if menu_conditions := self.tree.list_menu_conditions(entry):
                    value = self.encode_minimum(
                        value, *map(self._encode_expression, menu_conditions)
                    )
                prompts.append(value)
        return self.encode_maximum(*prompts)

    def _encode_reverse_dependencies(self, dependencies: Iterable[ReverseDependency]) -> Value:
        return self.encode_maximum(
            *(
                self.encode_minimum(
                    self.get_value(entry.name), self._encode_dependencies(entry, condition)
                )
                for entry, condition in dependencies
            )
        )

    def _encode_direct_dependencies(self, name: str) -> Value:
        return self.encode_maximum(*map(self._encode_dependencies, self.tree.entries[name]))

    def _encode_default(self, name: str) -> Value:
        """The value of option `name` while it has no visible prompt and nothing selects it."""
        values, is_undecided = [], TRUE_LITERAL
        for entry in self.tree.entries[name]:
            for text, condition in entry.defaults:
                is_active = self._encode_dependencies(entry, condition)
                value = self.encode_minimum(is_active, self._encode_expression(text, is_value=True))
                values.append(self.encode_guarded(is_undecided, value))
                is_undecided = self.encode_and(is_undecided, -is_active.enabled)
        default = self.encode_maximum(*values)
        if name not in self.tree.impliers:
            return default
        implied = self._encode_reverse_dependencies(self.tree.impliers[name])
        return self.encode_minimum(
            self.encode_maximum(default, implied), self._encode_direct_dependencies(name)
        )

    def _encode_boolean_option(self, name: str) -> None:
        value, visibility = self.values[name], self._encode_visibility(name)
        is_tristate = value.enabled != value.builtin
        terms = []
        if (default := self._encode_default(name)) != _NO:
            terms.append(self.encode_guarded(-visibility.enabled, default))
        if visibility.enabled != FALSE_LITERAL:
            self.user_values[name] = self._create_value(name)
            terms.append(self.encode_minimum(self.user_values[name], visibility))
        if name in self.tree.selectors:
            selected = self._encode_reverse_dependencies(self.tree.selectors[name])
            terms.append(selected)
            allowed = self._encode_direct_dependencies(name)
            self.unmet_literals.append(self.encode_and(selected.enabled, -allowed.enabled))
            if is_tristate:
                self.unmet_literals.append(self.encode_and(selected.builtin, -allowed.builtin))
        result = self.encode_maximum(*terms)
        self.add_equivalence(value.enabled, result.enabled)
        if is_tristate:
            # Without MODULES, `_create_value` turns m into y.
            modules = self.get_value(MODULES).enabled
            self.clauses.append([value.builtin, -result.builtin])
            self.clauses.append([-value.builtin, result.builtin, -modules])

    def _encode_scalar_option(self, name: str) -> None:
        """A number or a string is defined if it has a visible prompt or an active default."""
        defaults = (
            self._encode_dependencies(entry, condition).enabled
            for entry in self.tree.entries[name]
            for _, condition in entry.defaults
        )
        is_defined = self.encode_or(self._encode_visibility(name).enabled, *defaults)
        self.add_equivalence(self.values[name].enabled, is_defined)

    def _encode_choice(self, choice: Entry) -> None:
        """The enabled member is the user's, or else a default, or else the first visible one."""
        if choice in self._encoded_choices:
            return
        self._encoded_choices.add(choice)
        members = self.tree.choice_members[choice]
        is_visible = {name: self._encode_visibility(name).enabled for name in members}
        self.user_values |= {name: self._create_value(name) for name in members}
        requests = {name: self.user_values[name].enabled for name in members}
        self.clauses += [[-left, -right] for left, right in combinations(requests.values(), 2)]
        candidates = list(requests.items())
        if not choice.is_optional:
            candidates += [
                (name, self._encode_dependencies(choice, condition).enabled)
                for name, condition in choice.defaults
                if name in members
            ]
            candidates += [(name, TRUE_LITERAL) for name in members]
        terms: dict[str, list[int]] = {name: [] for name in members}
        is_undecided = TRUE_LITERAL
        for name, literal in candidates:
            is_eligible = self.encode_and(literal, is_visible[name])
            terms[name].append(self.encode_and(is_undecided, is_eligible))
            is_undecided = self.encode_and(is_undecided, -is_eligible)
        for name in members:
            self.add_equivalence(self.get_value(name).enabled, self.encode_or(*terms[name]))
