"""Resolves references as the linker and modpost would, compiling as few providers as possible."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase

from kxlab.build.object_compiler.listing import KbuildObject
from kxlab.checks.compile.link.defect import Category, Defect
from kxlab.checks.compile.link.object_set import ObjectSet, describe_object, get_module_name
from kxlab.checks.compile.link.object_symbols import Export, Lifetime, Reference
from kxlab.checks.compile.link.undefined import UndefinedSymbolExplainer
from kxlab.source.search.symbol_providers import Site, SiteKind

# As in include/linux/license.h.
_GPL_COMPATIBLE_LICENSES = frozenset(
    {"GPL", "GPL v2", "GPL and additional rights", "Dual BSD/GPL", "Dual MIT/GPL", "Dual MPL/GPL"}
)
_MODULE_NAMESPACE_PREFIX = "module:"
_PROVIDING_KINDS = (SiteKind.EXPORT, SiteKind.DEFINITION, SiteKind.MACRO_ARGUMENT)


@dataclass(frozen=True)
class Use:
    caller: KbuildObject
    reference: Reference

    @property
    def name(self) -> str:
        return self.reference.name


def list_uses(objects: ObjectSet, callers: Iterable[KbuildObject]) -> list[Use]:
    return [
        Use(caller, reference)
        for caller in callers
        if caller in objects.symbols
        for reference in objects.symbols[caller].references
    ]


def select_provider_sites(sites: Iterable[Site]) -> list[Site]:
    return [site for site in sites if site.kind in _PROVIDING_KINDS]


class Resolver:
    def __init__(self, objects: ObjectSet, explainer: UndefinedSymbolExplainer) -> None:
        self._objects, self._explainer = objects, explainer
        self._guessed_modinfo: dict[tuple[str, str], set[str]] = {}

    def find_defects(self, uses: Collection[Use]) -> list[Defect]:
        """A use is looked up in the compiled objects, then among the exports, then in the tree."""
        search = self._objects.search
        pending = [use for use in uses if not self._find_provider(use)]
        exports = {use.name: search.find_exports(use.name) for use in pending}
        trusted_uses = self._trust_or_compile(pending, exports)

        pending = [use for use in pending if use not in trusted_uses]
        pending = [use for use in pending if not self._find_provider(use)]
        definitions = search.find_definitions({use.name for use in pending})
        trusted_uses |= self._trust_or_compile(pending, definitions)

        defects: list[Defect] = []
        for use in uses:
            if use in trusted_uses:
                continue
            if provider := self._find_provider(use):
                defects += self._check_provider(use, provider)
                continue
            sites = exports[use.name] + definitions[use.name]
            if defect := self._explainer.explain_symbol(use.caller, use.name, sites):
                defects.append(defect)
        return defects

    def _find_provider(self, use: Use) -> KbuildObject | None:
        """The compiled object that the linker or modpost would take the symbol from."""
        objects, name = self._objects, use.name
        providers = [each for each in objects.get_providers(name) if each != use.caller]
        siblings = [each for each in providers if each.module == use.caller.module]
        if definers := [each for each in siblings if name in objects.symbols[each].definitions]:
            return min(definers, key=lambda each: objects.symbols[each].definitions[name].is_weak)
        candidates = providers if use.caller.module else siblings
        return next((each for each in candidates if name in objects.symbols[each].exports), None)

    def _trust_or_compile(self, uses: list[Use], sites: dict[str, list[Site]]) -> set[Use]:
        """Return the uses that the text settles, and compile the possible providers of the rest."""
        objects = self._objects
        provider_sites = {name: select_provider_sites(each) for name, each in sites.items()}
        objects.find_site_objects(site for each in provider_sites.values() for site in each)
        trusted_uses = {use for use in uses if self._is_settled_by_text(use, sites[use.name])}
        objects.compile_objects(
            kbuild_object
            for use in uses
            if use not in trusted_uses
            for kbuild_object in objects.find_site_objects(provider_sites[use.name])
        )
        return trusted_uses

    def _is_settled_by_text(self, use: Use, sites: list[Site]) -> bool:
        objects, module = self._objects, use.caller.module
        may_mismatch = use.reference.lifetime and any(site.may_be_init for site in sites)
        for site in sites:
            if site.kind not in (SiteKind.EXPORT, SiteKind.DEFINITION):
                continue
            if site.condition.is_satisfied(objects.compiler.config, False):
                continue
            for provider in objects.find_site_objects([site]):
                if provider in objects.compiled:
                    continue
                if provider.module == module:
                    if not may_mismatch:
                        return True
                elif module and site.kind is SiteKind.EXPORT and site.namespace is not None:
                    export = Export(site.is_gpl_only, site.namespace)
                    if not any(self._guess_export_violations(use.caller, export)):
                        return True
        return False

    def _guess_modinfo(self, member: KbuildObject, tag: str) -> set[str]:
        key = member.module, tag
        if key not in self._guessed_modinfo:
            self._guessed_modinfo[key] = self._objects.guess_modinfo(member, tag)
        return self._guessed_modinfo[key]

    def _guess_export_violations(self, caller: KbuildObject, export: Export) -> Iterator[Category]:
        namespace = export.namespace
        if namespace.startswith(_MODULE_NAMESPACE_PREFIX):
            patterns = namespace.removeprefix(_MODULE_NAMESPACE_PREFIX).replace("-", "_").split(",")
            module_name = get_module_name(caller).replace("-", "_")
            if not any(fnmatchcase(module_name, pattern) for pattern in patterns):
                yield Category.NAMESPACE
        elif namespace and namespace not in self._guess_modinfo(caller, "import_ns"):
            yield Category.NAMESPACE
        if export.is_gpl_only and self._guess_modinfo(caller, "license") - _GPL_COMPATIBLE_LICENSES:
            yield Category.GPL_ONLY

    def _check_provider(self, use: Use, provider: KbuildObject) -> Iterator[Defect]:
        if provider.module == use.caller.module:
            yield from self._check_sections(use, provider)
            return
        export = self._objects.symbols[provider].exports[use.name]
        for category in self._guess_export_violations(use.caller, export):
            if category is Category.NAMESPACE:
                message = self._describe_missing_import(use, export.namespace)
            else:
                message = self._describe_incompatible_license(use)
            if message:
                yield Defect(category, use.name, use.caller, message, (provider,))

    def _describe_missing_import(self, use: Use, namespace: str) -> str:
        """Empty if the module's objects show that there is no fault."""
        module_name = get_module_name(use.caller)
        if namespace.startswith(_MODULE_NAMESPACE_PREFIX):
            return (
                f'module {module_name} uses symbol "{use.name}", which is exported only to '
                f"{namespace.removeprefix(_MODULE_NAMESPACE_PREFIX)}. Use another interface."
            )
        is_exhaustive = self._objects.may_import_indirectly(use.caller, namespace)
        namespaces = self._objects.confirm_modinfo(
            use.caller, "import_ns", is_exhaustive=is_exhaustive
        )
        if namespaces is None or namespace in namespaces:
            return ""
        return (
            f'module {module_name} uses symbol "{use.name}" from namespace {namespace}, '
            f"but does not import it. Add a MODULE_IMPORT_NS for {namespace}."
        )

    def _describe_incompatible_license(self, use: Use) -> str:
        """Empty if the module's objects show that there is no fault."""
        licenses = self._objects.confirm_modinfo(use.caller, "license") or set()
        if not (incompatible_licenses := licenses - _GPL_COMPATIBLE_LICENSES):
            return ""
        return (
            f"GPL-incompatible module {get_module_name(use.caller)} uses GPL-only symbol "
            f'"{use.name}". Its MODULE_LICENSE is "{min(incompatible_licenses)}", which '
            "include/linux/license.h does not list."
        )

    def _check_sections(self, use: Use, provider: KbuildObject) -> Iterator[Defect]:
        symbols = self._objects.symbols
        definition = symbols[provider].definitions.get(use.name)
        if not definition or not use.reference.lifetime:
            return
        if definition.lifetime in (Lifetime.PERMANENT, use.reference.lifetime):
            return
        annotation = f"__{definition.lifetime.name.lower()}"
        message = (
            f"section mismatch in reference in {describe_object(use.caller)}: "
            f"{symbols[use.caller].references[use.reference]} -> {use.name} "
            f"(section: {definition.section}, in {provider.path}). "
            f"Remove {annotation} from {use.name}, or refer to it only from {annotation} code."
        )
        yield Defect(Category.SECTION_MISMATCH, use.name, use.caller, message, (provider,))
