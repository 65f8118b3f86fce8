"""Finds the global symbols and exports that a patch defines a second time."""

from collections import Counter
from collections.abc import Iterator

from kxlab.build.object_compiler.listing import KbuildObject
from kxlab.checks.compile.link.comparison import Comparison
from kxlab.checks.compile.link.defect import Category, Defect
from kxlab.checks.compile.link.object_set import ObjectSet, get_module_name
from kxlab.checks.compile.link.object_symbols import is_generated_for_module
from kxlab.checks.compile.link.resolver import select_provider_sites
from kxlab.source.search.kernel_files import IDENTIFIER

_MAX_RIVAL_COUNT = 8  # objects compiled for each symbol


def find_duplicates(comparison: Comparison) -> Iterator[Defect]:
    """A defect is unconfirmed if it takes a config that links both definitions into vmlinux."""
    objects = comparison.new
    old_definitions = _list_definitions(comparison.old, comparison.replaced_objects)
    new_definitions = _list_definitions(objects, comparison.changed_objects)
    added_definitions = _select_added(old_definitions, new_definitions)
    added_exports = _select_added(
        _list_exports(comparison.old, comparison.replaced_objects),
        _list_exports(objects, comparison.changed_objects),
    )
    searched_names = [name for name in added_definitions if not is_generated_for_module(name)]
    sites = objects.search.find_definitions(searched_names)
    for name in added_exports:
        sites[name] = objects.search.find_exports(name) + sites.get(name, [])
    sites = {name: select_provider_sites(each) for name, each in sites.items()}
    objects.find_site_objects(site for each in sites.values() for site in each)
    objects.compile_objects(
        rival
        for each in sites.values()
        for rival in objects.find_site_objects(each)[:_MAX_RIVAL_COUNT]
    )
    for name, definer in (added_exports | added_definitions).items():
        defects = [
            defect
            for rival in objects.get_providers(name)
            if rival.source_stem != definer.source_stem
            and (defect := _compare_providers(objects, name, definer, rival))
        ]
        if defects:
            yield max(defects, key=lambda defect: defect.is_confirmed)


def _compare_providers(
    objects: ObjectSet, name: str, definer: KbuildObject, rival: KbuildObject
) -> Defect | None:
    pair = [objects.symbols[definer], objects.symbols[rival]]
    paths = f"{objects.get_source_path(definer)} and {objects.get_source_path(rival)}"
    are_strong = all(_is_strong(objects, each, name) for each in (definer, rival))
    is_confirmed = True
    if are_strong and definer.module == rival.module:
        message = (
            f'multiple definition of "{name}" in {get_module_name(definer) or "vmlinux"}: '
            f"{paths} both define it. Make one static, or rename it."
        )
    elif all(name in symbols.exports for symbols in pair):
        message = f'"{name}" is exported twice, by {paths}. Remove one export, or rename it.'
    elif are_strong and not is_generated_for_module(name):
        is_confirmed = False
        message = (
            f'{paths} both define "{name}", which is a multiple definition in a config that '
            "builds both in. Make one static, or rename it."
        )
    else:
        return None
    return Defect(Category.DUPLICATE, name, definer, message, (rival,), is_confirmed)


def _is_strong(objects: ObjectSet, kbuild_object: KbuildObject, name: str) -> bool:
    definition = objects.symbols[kbuild_object].definitions.get(name)
    # The linker merges the copies of a thunk, each of which has a section of its own.
    return bool(
        definition
        and definition.section
        and not definition.is_weak
        and IDENTIFIER.fullmatch(name)
        and not (name.startswith("__") and definition.section.endswith(f".{name}"))
    )


type _Providers = list[tuple[str, KbuildObject]]


def _list_definitions(objects: ObjectSet, providers: list[KbuildObject]) -> _Providers:
    return [
        (name, provider)
        for provider in providers
        for name in objects.symbols[provider].definitions
        if _is_strong(objects, provider, name)
    ]


def _list_exports(objects: ObjectSet, providers: list[KbuildObject]) -> _Providers:
    return [(name, each) for each in providers for name in objects.symbols[each].exports]


def _select_added(old: _Providers, new: _Providers) -> dict[str, KbuildObject]:
    """The names of which a module, or vmlinux, has more than before, and a new provider of each."""
    old_counts, new_counts = (
        Counter((name, provider.module) for name, provider in side) for side in (old, new)
    )
    added_keys, old_pairs = new_counts - old_counts, set(old)
    return {
        name: provider
        for name, provider in new
        if (name, provider.module) in added_keys and (name, provider) not in old_pairs
    }
