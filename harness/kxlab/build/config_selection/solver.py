"""Solves conditions with a SAT solver. The tree's own Kconfig must confirm a proposal."""

import threading
from collections import Counter
from collections.abc import Collection, Mapping

lazy from pysat.examples.rc2 import RC2Stratified
lazy from pysat.formula import WCNF
lazy from pysat.solvers import Minisat22

from kxlab.build.config_selection.formula import FALSE_LITERAL, TRUE_LITERAL, KconfigFormula, Value
from kxlab.build.config_selection.preferences import list_preferences
from kxlab.build.kconfig import Options
from kxlab.source.kbuild.conditions import Condition
from kxlab.source.kbuild.kconfig_tree import KconfigTree


class Solver:
    """Answers questions about one architecture's Kconfig tree. Thread-safe."""

    def __init__(self, tree: KconfigTree) -> None:
        self.tree = tree
        self._formula = KconfigFormula(tree)
        self._sat_solver = Minisat22()
        self._lock = threading.Lock()

    def is_satisfiable(self, condition: Condition) -> bool:
        """False proves that no config satisfies `condition`."""
        with self._lock:
            literal = self._formula.encode_condition(condition)
            # A partial formula admits more models, so a contradiction in it is already a proof.
            while True:
                self._sat_solver.append_formula(self._formula.clauses)
                self._formula.clauses.clear()
                if not self._sat_solver.solve([literal]):
                    return False
                if not self._formula.pending_names:
                    return True
                self._formula.encode_pending_options()

    def propose_options(
        self,
        condition: Condition,
        config: Mapping[str, str] = frozendict(),
        fixed_options: Collection[str] = (),
        *,
        prefer_modules: bool = False,
        allow_unmet_selects: bool = True,
    ) -> Options | None:
        """The cheapest changes to `config` that satisfy `condition`, or None if there are none.

        `fixed_options` keep their values. A prompt that `config` does not name is answered with n.
        """
        # A new formula makes the choice between equal costs independent of earlier questions.
        formula = KconfigFormula(self.tree)
        formula.clauses.append([formula.encode_condition(condition)])
        for name in sorted(filter(self.tree.is_boolean, fixed_options)):
            value, setting = formula.get_value(name), config.get(name, "n")
            formula.clauses.append([-value.enabled if setting == "n" else value.enabled])
            formula.clauses.append([value.builtin if setting == "y" else -value.builtin])
        while formula.pending_names:
            formula.encode_pending_options()
        if not allow_unmet_selects:
            formula.clauses += [[-literal] for literal in formula.unmet_literals]
        costs: Counter[int] = Counter()
        for literal, cost in list_preferences(formula, config, prefer_modules):
            costs[literal] += cost
        if (model := _find_cheapest_model(formula, costs)) is None:
            return None
        return {
            name: _decode_value(formula.values[name], model) if user_value.enabled in model else "n"
            for name, user_value in sorted(formula.user_values.items())
            if _decode_value(user_value, model) != config.get(name, "n")
        }


def _find_cheapest_model(formula: KconfigFormula, costs: Mapping[int, int]) -> set[int] | None:
    """The true literals of a model that minimizes the `costs` of the false ones."""
    problem = WCNF()
    problem.hard, problem.nv = formula.clauses, formula.variable_count
    # The constant is there because RC2Stratified finds no model without a soft clause.
    for literal, cost in {**costs, TRUE_LITERAL: 1}.items():
        if literal != FALSE_LITERAL:
            problem.append([literal], weight=cost)
    with RC2Stratified(problem, solver="minisat22") as maxsat_solver:
        model = maxsat_solver.compute()
    return None if model is None else set(model)


def _decode_value(value: Value, model: set[int]) -> str:
    if value.builtin in model:
        return "y"
    return "m" if value.enabled in model else "n"
