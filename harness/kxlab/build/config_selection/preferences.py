"""The weights that decide between the configs that satisfy a condition."""

import re
from collections.abc import Iterator, Mapping

from kxlab.build.config_selection.formula import KconfigFormula
from kxlab.source.kbuild.conditions import is_enabled
from kxlab.source.kbuild.kconfig_tree import MODULES, KconfigTree

type Preference = tuple[int, int]  # a literal, and the cost of a model in which it is false

_MINOR_COST, _OPTION_COST, _PLATFORM_COST, _ASSUMPTION_COST = 1, 2, 6, 30
_AVOIDED_COST, _UNLIKELY_COST, _MEASURED_COST = 100, 1000, 10_000

_PLATFORM_OPTION = re.compile(r"(ARCH|MACH|SOC|PLAT)_\w+")
# These options need a particular toolchain, or change how every object is compiled.
_AVOIDED_OPTION = re.compile(
    rf"{MODULES}|RUST|LTO|GCC_PLUGINS|CFI|CFI_CLANG|KASAN|KCSAN|KMSAN|UBSAN|KCOV|GCOV_KERNEL"
    r"|RANDSTRUCT|DEBUG_INFO|WERROR|XIP_KERNEL"
)
_TOOLCHAIN_TEST = re.compile(r"\$\(|\b(CC|AS|LD|TOOLCHAIN)_(HAS|IS|CAN)_|_VERSION\b")
_LLVM_OR_RUST = re.compile(r"clang|llvm|lld|rust|bindgen", re.IGNORECASE)
_VERSION_COMPARISON = re.compile(r"(\w+_VERSION)\s*(>|<|!=|=).*")


def list_preferences(
    formula: KconfigFormula, config: Mapping[str, str], prefer_modules: bool
) -> Iterator[Preference]:
    """Prefer few changes to `config`, and changes that the real Kconfig is likely to confirm."""
    for name, user_value in formula.user_values.items():
        cost = _get_change_cost(formula.tree, name)
        yield (user_value.enabled if is_enabled(name, config) else -user_value.enabled), cost
        if user_value.enabled == user_value.builtin:
            continue
        if is_enabled(name, config):
            yield (user_value.builtin if config[name] == "y" else -user_value.builtin), _MINOR_COST
        elif prefer_modules:
            yield -user_value.builtin, _MINOR_COST
        else:
            yield formula.encode_or(-user_value.enabled, user_value.builtin), _MINOR_COST
    for name, value in formula.values.items():
        if config and name not in formula.user_values and _is_toolchain_result(formula.tree, name):
            yield (value.enabled if is_enabled(name, config) else -value.enabled), _MEASURED_COST
        elif is_enabled(name, config):
            yield value.enabled, _OPTION_COST
        elif _AVOIDED_OPTION.fullmatch(name):
            yield -value.enabled, _AVOIDED_COST
        elif name in formula.user_values:
            # This makes an option's own prompt cheaper than that of an option that selects it.
            yield -value.enabled, _MINOR_COST
    for text, variable in formula.unknowns.items():
        if (result := _predict_toolchain_test(text)) is not None:
            yield (variable if result else -variable), _UNLIKELY_COST
    for literal in formula.assumed_literals:
        yield -literal, _ASSUMPTION_COST
    for literal in formula.unmet_literals:
        yield -literal, _AVOIDED_COST


def _get_change_cost(tree: KconfigTree, name: str) -> int:
    entries = tree.entries[name]
    if name == "COMPILE_TEST":
        return _MINOR_COST
    if any(_TOOLCHAIN_TEST.search(text) for entry in entries for text in entry.dependencies):
        return _ASSUMPTION_COST
    if _PLATFORM_OPTION.fullmatch(name) or entries[0].path.startswith("arch/"):
        return _PLATFORM_COST
    return _OPTION_COST


def _is_toolchain_result(tree: KconfigTree, name: str) -> bool:
    """Whether option `name` only records the result of a macro."""
    return all(
        not entry.dependencies and any("$(" in value for value, _ in entry.defaults)
        for entry in tree.entries[name]
    )


def _predict_toolchain_test(text: str) -> bool | None:
    """The likely value of expression `text` with a recent GCC. None if it tests no tool."""
    if comparison := _VERSION_COMPARISON.fullmatch(text):
        if comparison[2] in ("=", "!="):
            return comparison[2] == "!="
        # The version of a tool that is not in use is 0.
        return (comparison[2] == ">") != bool(_LLVM_OR_RUST.search(comparison[1]))
    if text.startswith("$("):
        return not _LLVM_OR_RUST.search(text)
    return None
