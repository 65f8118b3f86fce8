"""Which further objects and configs can show a link fault of the patch."""

import re
from collections.abc import Collection, Iterator, Sequence
from itertools import zip_longest
from operator import itemgetter

from kxlab.checks.compile.link.comparison import Comparison, LinkInputs, create_object_sets
from kxlab.checks.compile.link.duplicates import find_duplicates
from kxlab.checks.compile.link.object_set import ObjectSet
from kxlab.checks.compile.link.object_symbols import is_generated_for_module
from kxlab.checks.compile.link.resolver import list_uses, select_provider_sites
from kxlab.checks.compile.link.undefined import get_helper_advice, get_site_condition
from kxlab.model.change import Hunk
from kxlab.model.language import Language, detect_language
from kxlab.source.kbuild import kconfig, makefiles
from kxlab.source.kbuild.conditions import Condition, negate_condition, require_all, require_any
from kxlab.source.search.kernel_files import IDENTIFIER
from kxlab.source.search.symbol_providers import Site, SiteKind

_MAX_USER_COUNT = 20
_MAX_CANDIDATE_COUNT = 200  # files whose objects are looked up
_DEPENDENCY_LINE = re.compile(r"\s*(select|depends|if)\s")


def list_users_of_lost_symbols(inputs: LinkInputs) -> list[str]:
    """Source files outside `inputs.objects` that may use a symbol which they no longer reach."""
    sides = create_object_sets(inputs)
    objects, comparison = sides.patched, Comparison(sides.base, sides.patched)
    known_stems = {each.source_stem for each in objects.compiled}
    names = [name for name in comparison.lost_symbols if not is_generated_for_module(name)]
    candidates = _interleave_groups(
        [
            [
                (name, path)
                for path in paths
                if path.rpartition(".")[0] not in known_stems
                and not makefiles.is_foreign(path, objects.compiler.arch)
            ]
            for name, paths in objects.search.find_users(names).items()
        ]
    )[:_MAX_CANDIDATE_COUNT]
    objects.find_objects([path for _, path in candidates])
    users = [
        path
        for name, path in candidates
        for user in objects.find_objects([path])
        if user.module or not comparison.is_reachable_when_built_in(name)
    ]
    groups = [users, _list_restricted_members(comparison)]
    return list(dict.fromkeys(_interleave_groups(groups)))[:_MAX_USER_COUNT]


def list_provider_conditions(inputs: LinkInputs) -> list[tuple[str, Condition]]:
    """Source paths, each with a condition without which the file may not link; likeliest first.

    Most are the condition of the provider of a symbol that the file newly needs, or that a
    changed Kconfig line may have stopped guaranteeing. For a new global symbol that another module
    defines too, it is the absence of that definition.
    """
    sides = create_object_sets(inputs)
    objects, comparison = sides.patched, Comparison(sides.base, sides.patched)
    kconfig_hunks = [
        hunk
        for hunk in inputs.hunks
        if not hunk.exempt and detect_language(hunk.path) is Language.KCONFIG
    ]
    changed_options = _find_changed_options(kconfig_hunks, objects)
    # A reference that only moved to another section needs the same provider as before.
    old_uses = list_uses(sides.base, comparison.replaced_objects)
    old_keys = {(use.caller.module, use.name) for use in old_uses}
    new_uses = [use for use in comparison.new_uses if (use.caller.module, use.name) not in old_keys]
    uses = list_uses(objects, comparison.callers) if changed_options else new_uses
    uses = [use for use in uses if not get_helper_advice(use.name)]
    conditions = {
        name: [get_site_condition(site, objects) for site in sites]
        for name, sites in find_provider_sites(objects, {use.name for use in uses}).items()
    }
    paths = {caller: objects.get_source_path(caller) for caller in {use.caller for use in uses}}
    caller_conditions = {
        caller: makefiles.get_build_condition(path, objects.compiler.read_file)
        for caller, path in paths.items()
    }
    removes_dependency = any(
        _DEPENDENCY_LINE.match(line)
        for hunk in kconfig_hunks
        for _, line in hunk.get_changed_lines("-")
    )
    ranked_results = []
    for use in uses:
        alternatives, caller_condition = conditions[use.name], caller_conditions[use.caller]
        if not alternatives or any(_is_implied(each, caller_condition) for each in alternatives):
            continue
        condition = require_any(*alternatives)
        options = set(condition.list_option_names()) - set(caller_condition.list_option_names())
        is_suspect = use in new_uses or not changed_options.isdisjoint(options)
        # Headers have stubs for most boolean options, and for few tristate ones.
        is_tristate = any(objects.compiler.config.get(option) == "m" for option in options)
        # A dependency also guarantees the options that it selects or depends on in turn.
        if condition.list_option_names() and (is_suspect or (removes_dependency and is_tristate)):
            rank = not is_suspect, not is_tristate
            ranked_results.append((rank, (paths[use.caller], condition)))
    ranked_results.sort(key=itemgetter(0))
    results = [*_list_rival_conditions(comparison), *(result for _, result in ranked_results)]
    return list(dict.fromkeys(results))


def find_provider_sites(objects: ObjectSet, names: Collection[str]) -> dict[str, list[Site]]:
    """The sites on this architecture that most probably provide each of `names`."""
    compiler = objects.compiler

    def select_sites(sites: list[Site]) -> list[Site]:
        own_sites = [
            site
            for site in select_provider_sites(sites)
            if not makefiles.is_foreign(site.path, compiler.arch)
            and makefiles.has_object_rule(site.path, compiler.read_file)
        ]
        certain_sites = [site for site in own_sites if site.kind is not SiteKind.MACRO_ARGUMENT]
        return certain_sites or own_sites

    sites = {name: select_sites(objects.search.find_exports(name)) for name in names}
    unexported_names = [name for name in names if not sites[name]]
    for name, definitions in objects.search.find_definitions(unexported_names).items():
        sites[name] = select_sites(definitions)
    return sites


def _list_rival_conditions(comparison: Comparison) -> Iterator[tuple[str, Condition]]:
    objects = comparison.new
    for defect in find_duplicates(comparison):
        if not defect.is_confirmed:
            rival_path = objects.get_source_path(defect.related_objects[0])
            condition = makefiles.get_build_condition(rival_path, objects.compiler.read_file)
            yield objects.get_source_path(defect.kbuild_object), negate_condition(condition)


def _is_implied(condition: Condition, premise: Condition) -> bool:
    """Whether `premise` has every conjunct of `condition`."""
    return require_all(premise, condition) == require_all(premise)


def _find_changed_options(hunks: Sequence[Hunk], objects: ObjectSet) -> set[str]:
    """The options that changed Kconfig lines name, and those of the entries that hold the lines."""
    options: set[str] = set()
    for hunk in hunks:
        for _, line in hunk.get_changed_lines("-") + hunk.get_changed_lines("+"):
            options |= kconfig.find_referenced_options(line)
        text = objects.compiler.read_file(hunk.path)
        for line_number, _ in hunk.get_changed_lines("+"):
            options.update(kconfig.find_defined_options(text, line_number)[-1:])
    return options


def _list_restricted_members(comparison: Comparison) -> list[str]:
    """The uncompiled members of restricted modules; first those that use a namespace."""
    objects = comparison.new
    paths = [
        objects.get_source_path(each)
        for member in comparison.restricted_modules.values()
        for each in objects.list_members(member)
        if each not in objects.compiled
    ]

    def uses_namespace(path: str) -> bool:
        words = set(IDENTIFIER.findall(objects.compiler.read_file(path)))
        return any(
            site.namespace != "" for word in words for site in objects.search.find_exports(word)
        )

    if len(paths) > _MAX_USER_COUNT:
        paths.sort(key=uses_namespace, reverse=True)
    return paths


def _interleave_groups[T](groups: list[list[T]]) -> list[T]:
    return [item for row in zip_longest(*groups) for item in row if item is not None]
