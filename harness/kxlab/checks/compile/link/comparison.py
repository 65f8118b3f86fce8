"""Which references and symbols of the given objects differ between the sides."""

import filecmp
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from kxlab.build.object_compiler.compiler import CompiledObject, ObjectCompiler
from kxlab.build.object_compiler.listing import KbuildObject
from kxlab.checks.compile.link.object_set import ObjectSet
from kxlab.checks.compile.link.object_symbols import Export, Lifetime
from kxlab.checks.compile.link.resolver import Use, list_uses
from kxlab.model.base import Sides
from kxlab.model.change import Hunk


@dataclass(frozen=True)
class LinkInputs:
    """One config."""

    compilers: Sides[ObjectCompiler]
    objects: Sides[Sequence[CompiledObject]]  # either side may lack some, or have failed ones
    reference: ObjectCompiler  # patched under allmodconfig, for a provider that this config lacks
    rules_changed: bool  # whether the patch changes a Kconfig file or a Makefile
    hunks: Sequence[Hunk]


@dataclass(frozen=True)
class Offer:
    """How an object provides a symbol."""

    module: str
    lifetime: Lifetime | None  # None if the object only exports the symbol
    export: Export | None


class Comparison:
    """The differences from `old` to `new`, among the objects that they hold at its creation."""

    def __init__(self, old: ObjectSet, new: ObjectSet) -> None:
        self.old, self.new = old, new
        self.callers = list(new.symbols)
        identical_objects = {
            each
            for each in old.symbols.keys() & new.symbols.keys()
            if filecmp.cmp(old.compiled[each].file, new.compiled[each].file, shallow=False)
        }
        self.changed_objects = [each for each in new.symbols if each not in identical_objects]
        self.replaced_objects = [each for each in old.symbols if each not in identical_objects]
        self._failed_paths = {each.path for each in new.compiled if new.has_failed(each)}
        self._old_offers = _list_offers(old, self.replaced_objects, self._failed_paths)
        self._new_offers = _list_offers(new, self.changed_objects, set())
        self.restricted_modules = self._find_restricted_modules()

    @cached_property
    def new_uses(self) -> list[Use]:
        """The references that the same module, or vmlinux, did not have."""
        old_uses = list_uses(self.old, self.replaced_objects)
        old_keys = {(use.caller.module, use.reference) for use in old_uses}
        return [
            use
            for use in list_uses(self.new, self.changed_objects)
            if (use.caller.module, use.reference) not in old_keys
        ]

    @cached_property
    def lost_symbols(self) -> list[str]:
        """The symbols that some callers may no longer reach."""
        return sorted(
            name
            for name, old_offers in self._old_offers.items()
            if not all(
                any(_is_superset(new, old) for new in self._new_offers.get(name, ()))
                for old in old_offers
            )
        )

    def list_endangered_uses(self) -> list[Use]:
        """The references to lost symbols, and those of modules that may import less."""
        if not self.lost_symbols and not self.restricted_modules:
            return []
        lost_symbols = set(self.lost_symbols)
        return [
            use
            for use in list_uses(self.new, self.callers)
            if use.name in lost_symbols or use.caller.module in self.restricted_modules
        ]

    def is_reachable_when_built_in(self, name: str) -> bool:
        """Whether built-in callers of the lost symbol `name` are unaffected."""
        return any(
            not offer.module and offer.lifetime is Lifetime.PERMANENT
            for offer in self._new_offers.get(name, ())
        )

    def _find_restricted_modules(self) -> dict[str, KbuildObject]:
        """A member of each module that lost a namespace import or changed its license."""
        members = {each.module: each for each in self.callers if each.module}

        def get_modinfo(module: str, tag: str) -> Sides[set[str]]:
            old, new = (side.get_compiled_modinfo(module, tag) for side in (self.old, self.new))
            return Sides(old, new)

        old_modules = {each.module for each in self.replaced_objects}
        restricted_modules = {}
        for module in sorted(old_modules.intersection(members)):
            imports, licenses = get_modinfo(module, "import_ns"), get_modinfo(module, "license")
            if imports.base - imports.patched or licenses.patched - licenses.base:
                restricted_modules[module] = members[module]
        return restricted_modules


def create_object_sets(inputs: LinkInputs) -> Sides[ObjectSet]:
    return Sides(
        ObjectSet(inputs.compilers.base, inputs.objects.base),
        ObjectSet(inputs.compilers.patched, inputs.objects.patched),
    )


def _list_offers(
    objects: ObjectSet, providers: list[KbuildObject], excluded_paths: set[str]
) -> dict[str, list[Offer]]:
    offers: dict[str, list[Offer]] = {}
    for provider in providers:
        if provider.path in excluded_paths:
            continue
        symbols = objects.symbols[provider]
        for name in symbols.definitions.keys() | symbols.exports.keys():
            definition = symbols.definitions.get(name)
            lifetime = definition.lifetime if definition else None
            offer = Offer(provider.module, lifetime, symbols.exports.get(name))
            offers.setdefault(name, []).append(offer)
    return offers


def _is_superset(new: Offer, old: Offer) -> bool:
    """Whether every caller that reaches `old` reaches `new`."""
    return (
        new.module == old.module
        and (old.lifetime is None or new.lifetime in (old.lifetime, Lifetime.PERMANENT))
        and old.export in (None, new.export)
    )
