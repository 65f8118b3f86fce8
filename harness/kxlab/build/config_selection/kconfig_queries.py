"""Questions about the configs that a source's Kconfig files allow. Results are cached on disk."""

import re
from collections.abc import Callable, Collection, Iterator
from functools import cached_property, partial
from typing import Any

from kxlab.build.config_selection.kconfig_index import (
    KconfigIndex,
    compute_kconfig_key,
    load_solver,
)
from kxlab.build.config_selection.option_references import OptionReferences
from kxlab.build.config_selection.solver import Solver
from kxlab.build.kconfig import Options
from kxlab.config.architecture import Arch
from kxlab.source.kbuild.conditions import (
    TRUE,
    UNKNOWN,
    Condition,
    negate_condition,
    replace_options,
    require_all,
    require_any,
    require_option,
)
from kxlab.source.kbuild.kconfig_tree import MODULES, KconfigTree, ReverseDependency, Tristate
from kxlab.source.store import Source, SourceStore

_CACHE_KIND = "kconfig-answers"


class KconfigQueries:
    """Thread-safe. No Kconfig file is parsed until a result is missing from the cache."""

    def __init__(self, source_store: SourceStore, source: Source, arch: Arch) -> None:
        self._source_store, self._source, self._kernel = source_store, source, arch.kernel

    def is_satisfiable(self, condition: Condition) -> bool:
        """False proves that no config of this architecture satisfies `condition`."""
        return self._get_cached_result(
            ("satisfiable", condition), bool, lambda: self._solver.is_satisfiable(condition)
        )

    def propose_minimal_config(self, condition: Condition) -> Options | None:
        """A KCONFIG_ALLCONFIG for `make allnoconfig`, with EXPERT=y and few other options."""
        return self._get_cached_result(
            ("minimal", condition), Options | None, lambda: self._propose_config(condition)
        )

    def propose_modular_config(self, builtin: Condition, modular: Condition) -> Options | None:
        """Like `propose_minimal_config`, with `builtin` at y and `modular` at m where it can be.

        None if there is no such config, or if `builtin` forces `modular` to be built in. No
        select in it has unmet dependencies, which could separate a caller from its provider.
        """

        def propose_config() -> Options | None:
            required = require_all(require_option(MODULES), _require_builtin(builtin))
            is_not_builtin = negate_condition(_require_builtin(modular))
            propose = partial(self._propose_config, is_modular=True)
            if options := propose(require_all(required, modular, is_not_builtin)):
                return options
            if not propose(require_all(required, is_not_builtin)):
                return None
            return propose(require_all(required, modular))

        return self._get_cached_result(
            ("modular", builtin, modular), Options | None, propose_config
        )

    def list_unmet_select_conditions(self, option_names: Collection[str]) -> list[Condition]:
        """The satisfiable conditions under which a select violates its target's dependencies.

        Only the selects that involve one of `option_names` are considered.
        """

        def list_conditions() -> list[Condition]:
            conditions = _create_unmet_conditions(self._solver.tree, set(option_names))
            return list(filter(self._solver.is_satisfiable, dict.fromkeys(conditions)))

        if not option_names:
            return []
        return self._get_cached_result(
            ("unmet", sorted(option_names)), list[Condition], list_conditions
        )

    @cached_property
    def _solver(self) -> Solver:
        return load_solver(self._source_store, self._source, self._kernel.source, self._kernel.arch)

    @cached_property
    def _tree_key(self) -> tuple[str, str, str]:
        return compute_kconfig_key(self._source), self._kernel.source, self._kernel.arch

    def _get_cached_result[T](
        self, question: object, value_type: Any, compute: Callable[[], T]
    ) -> T:
        key_parts = (self._tree_key, repr(question))
        result: T = self._source_store.cache.get_or_compute(
            _CACHE_KIND, key_parts, value_type, compute
        )
        return result

    def _propose_config(self, condition: Condition, is_modular: bool = False) -> Options | None:
        expert = require_option("EXPERT") if "EXPERT" in self._solver.tree.entries else TRUE
        options = self._solver.propose_options(
            require_all(expert, condition),
            prefer_modules=is_modular,
            allow_unmet_selects=not is_modular,
        )
        return None if options is None else {"EXPERT": "y"} | options


def is_satisfiable_on_any_arch(
    source_store: SourceStore, source: Source, condition: Condition
) -> bool:
    """False proves that `condition` holds in no config of any directory under arch/."""
    index, references = KconfigIndex(source_store, source), OptionReferences(source_store, source)

    def replace_private_macro(test: Condition, _: bool) -> Condition:
        names = [test.name, f"{test.name}_MODULE"] if test.state == "module" else [test.name]
        if index.option_names.isdisjoint(names) and any(map(references.is_macro_defined, names)):
            return UNKNOWN
        return test

    def solve_condition() -> bool:
        matches = (re.fullmatch(r"arch/([^/]+)/Kconfig", path) for path in sorted(index.files))
        source_arches = [match[1] for match in matches if match and index.files[match[0]]]
        return any(
            load_solver(source_store, source, source_arch).is_satisfiable(kconfig_condition)
            for source_arch in source_arches or [""]
        )

    kconfig_condition = replace_options(condition, replace_private_macro)
    key_parts = (compute_kconfig_key(source), "any architecture", repr(kconfig_condition))
    return source_store.cache.get_or_compute(_CACHE_KIND, key_parts, bool, solve_condition)


def _require_builtin(condition: Condition) -> Condition:
    """`condition`, with y required wherever it accepts y or m."""

    def replace_test(test: Condition, is_negated: bool) -> Condition:
        if test.state == "enabled" and not is_negated:
            return require_option(test.name, "builtin")
        return test

    return replace_options(condition, replace_test)


def _create_unmet_conditions(tree: KconfigTree, option_names: set[str]) -> Iterator[Condition]:
    def has_option_name(expressions: list[str]) -> bool:
        return not option_names.isdisjoint(re.findall(r"\w+", " ".join(expressions)))

    for name, selectors in tree.selectors.items():
        # Kconfig ignores a select of anything else.
        if not tree.is_boolean(name) or name in tree.choices:
            continue
        alternatives = [tree.list_dependencies(entry) for entry in tree.entries[name]]
        if not all(alternatives):
            continue
        is_target_involved = name in option_names or any(map(has_option_name, alternatives))
        for selector in selectors:
            if is_target_involved or has_option_name(_list_select_terms(tree, selector)):
                selected = _parse_conjunction(tree, _list_select_terms(tree, selector))
                allowed = [_parse_conjunction(tree, each) for each in alternatives]
                condition = _require_unmet(selected.enabled, [each.enabled for each in allowed])
                if tree.get_type(name) == "tristate":
                    exceeds_module = _require_unmet(selected.builtin, [x.builtin for x in allowed])
                    condition = require_any(condition, exceeds_module)
                yield condition


def _list_select_terms(tree: KconfigTree, selector: ReverseDependency) -> list[str]:
    """The expressions whose minimum is the value that `selector` forces."""
    return [selector.entry.name, selector.condition, *tree.list_dependencies(selector.entry)]


def _parse_conjunction(tree: KconfigTree, expressions: list[str]) -> Tristate[Condition]:
    values = [tree.parse_expression(text) for text in expressions]
    return Tristate(
        require_all(*(each.enabled for each in values)),
        require_all(*(each.builtin for each in values)),
    )


def _require_unmet(selected: Condition, alternatives: list[Condition]) -> Condition:
    return require_all(selected, negate_condition(require_any(*alternatives)))
