"""Finds out why no object provides a symbol. Without a cause, the symbol is taken as generated.

Macros and the linker script define many symbols whose names no text search can find, such as
param_ops_int or __start___param.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from posixpath import dirname

from kxlab.build.object_compiler.listing import KbuildObject, get_source_stem
from kxlab.checks.compile.link.defect import Category, Defect
from kxlab.checks.compile.link.object_set import ObjectSet, describe_object, get_module_name
from kxlab.source.kbuild import makefiles
from kxlab.source.kbuild.conditions import Condition, require_all
from kxlab.source.search.symbol_providers import Site, SiteKind

_MAX_ABSENT_PROVIDER_COUNT = 4

# Functions that a compiler calls by itself, or that a header declares in order to break the link.
_HELPER_ADVICE = (
    (
        re.compile(r"__u?(div|mod|divmod)di[34]|__aeabi_u?ldivmod"),
        "Divide 64-bit values with div_u64(), div64_u64() or do_div(), from <linux/math64.h>.",
    ),
    (
        re.compile(
            r"__[a-z]+[sdtxh][fc][23]|__(fix|float)[a-z]*([sdtxh][fi]){2}"
            r"|__aeabi_(c?[df]\w+|u?[il]2[df])"
        ),
        "The kernel has no floating-point arithmetic: use integers.",
    ),
    (
        re.compile(r"__bad_[un]delay"),
        "The constant delay is too long: use mdelay() or a function that sleeps.",
    ),
    (
        re.compile(r"__bad_\w+|__\w+_(wrong_size|called_with_bad_pointer)|__(get|put)_user_bad"),
        "A macro calls it for an operand size that the architecture does not support.",
    ),
    (
        re.compile(r"__[a-z]+[sdt]i[234]|__aeabi_\w+|__(atomic|sync)_\w+_\d+"),
        "Use the kernel's own function for the operation that the compiler calls it for.",
    ),
)


def get_helper_advice(name: str) -> str:
    """Empty if `name` is not a compiler helper."""
    return next((advice for pattern, advice in _HELPER_ADVICE if pattern.fullmatch(name)), "")


def get_site_condition(site: Site, objects: ObjectSet) -> Condition:
    """The condition of the site's Makefiles and #if directives."""
    build_condition = makefiles.get_build_condition(site.path, objects.compiler.read_file)
    return require_all(build_condition, site.condition)


@dataclass(frozen=True)
class _Cause:
    description: str
    related_objects: tuple[KbuildObject, ...] = ()
    is_confirmed: bool = True


@dataclass(frozen=True)
class UndefinedSymbolExplainer:
    objects: ObjectSet
    reference: ObjectSet  # under allmodconfig
    base: ObjectSet | None  # None if `objects` is base's
    added_words: Collection[str]  # the identifiers in the lines that the patch adds

    def explain_symbol(
        self, caller: KbuildObject, name: str, sites: Sequence[Site]
    ) -> Defect | None:
        """Every object of the config that may provide `name` at `sites` has been compiled."""
        arch = self.objects.compiler.arch
        own_sites = [
            site
            for site in sites
            if site.kind is not SiteKind.DECLARATION and not makefiles.is_foreign(site.path, arch)
        ]
        if any(map(self.objects.has_failed, self.objects.find_site_objects(own_sites))):
            return None
        if any(site.kind is SiteKind.LINKER_SCRIPT for site in own_sites):
            cause = self._explain_linker_script_symbol(caller, name, own_sites)
        else:
            cause = (
                self._explain_unreachable_provider(caller, name, own_sites)
                or self._explain_missing_helper(name)
                or self._explain_absent_provider(caller, name, own_sites)
                or self._explain_static_definition(name, own_sites)
                or self._explain_removed_definition(name)
                or self._explain_missing_definition(name, sites)
            )
        if not cause:
            return None
        location = describe_object(caller) + ("" if caller.module else ", which is built in")
        message = f'"{name}" is undefined in {location}: {cause.description}'
        return Defect(
            Category.UNDEFINED, name, caller, message, cause.related_objects, cause.is_confirmed
        )

    def _explain_linker_script_symbol(
        self, caller: KbuildObject, name: str, sites: Sequence[Site]
    ) -> _Cause | None:
        if not caller.module:
            return None
        if cause := self._explain_unreachable_provider(caller, name, sites):
            return cause
        if name not in self.added_words:
            return None
        description = "the linker script seems to define it, and nothing exports it to modules."
        return _Cause(description, is_confirmed=False)

    def _explain_unreachable_provider(
        self, caller: KbuildObject, name: str, sites: Sequence[Site]
    ) -> _Cause | None:
        objects = self.objects
        definers = [
            each
            for each in objects.get_providers(name)
            if name in objects.symbols[each].definitions
        ]
        if not definers:
            return None
        provider = min(definers, key=lambda each: (bool(each.module), each.path))
        path = objects.get_source_path(provider)
        if not caller.module:
            condition = makefiles.get_build_condition(path, objects.compiler.read_file)
            config = objects.compiler.config
            options = [each for each in condition.list_option_names() if config.get(each) == "m"]
            settings = "".join(f", with CONFIG_{option}=m" for option in options[-1:])
            description = (
                f"{path} defines it in the module {get_module_name(provider)}{settings}. "
                "Make the caller's option depend on the provider's, or select it."
            )
        elif exports := [site for site in sites if site.kind is SiteKind.EXPORT]:
            description = (
                f"{path} defines it, but its export in {exports[0].path} is not compiled"
                f"{self._describe_requirement(exports[0])}. Export it wherever it is defined."
            )
        else:
            description = (
                f"{path} defines it, but nothing exports it on {objects.compiler.arch.name}. "
                "Add an EXPORT_SYMBOL_GPL, or use an exported function."
            )
        return _Cause(description, (provider,))

    def _explain_missing_helper(self, name: str) -> _Cause | None:
        compiler = self.objects.compiler
        if not (advice := get_helper_advice(name)):
            return None
        if "libgcc" in compiler.read_file(f"arch/{compiler.arch.kernel.source}/Makefile"):
            return None
        return _Cause(f"{compiler.arch.name} has no such helper. {advice}")

    def _explain_absent_provider(
        self, caller: KbuildObject, name: str, sites: Sequence[Site]
    ) -> _Cause | None:
        """The provider's file is not built, or an #if excludes its definition."""
        kinds = [SiteKind.EXPORT, SiteKind.DEFINITION, SiteKind.MACRO_ARGUMENT]
        candidates = sorted(
            (site for site in sites if site.kind in kinds),
            key=lambda site: (kinds.index(site.kind), dirname(site.path) != caller.directory),
        )
        for site in candidates[:_MAX_ABSENT_PROVIDER_COUNT]:
            site_objects = self.objects.find_site_objects([site])
            is_active = site.condition.is_satisfied(self.objects.compiler.config)
            if site_objects and is_active and site.kind is SiteKind.EXPORT:
                continue
            is_excluded = (
                site_objects and not is_active and site.kind is not SiteKind.MACRO_ARGUMENT
            )
            if is_excluded or self._is_defined_in_reference(name, site.path):
                description = (
                    f"its definition in {site.path} is not compiled"
                    f"{self._describe_requirement(site)}. Add a `select` or a `depends on` to "
                    "the caller's Kconfig entry, or a stub to the header."
                )
                return _Cause(description, tuple(site_objects))
        return None

    def _is_defined_in_reference(self, name: str, path: str) -> bool:
        reference = self.reference
        objects = reference.find_objects([path])
        if not objects and makefiles.has_object_rule(path, reference.compiler.read_file):
            # allmodconfig lacks the file too, but a single make target compiles any file.
            objects = [KbuildObject(f"{get_source_stem(path)}.o", dirname(path))]
        reference.compile_objects(objects)
        return any(
            each in reference.symbols and name in reference.symbols[each].definitions
            for each in objects
        )

    def _explain_static_definition(self, name: str, sites: Sequence[Site]) -> _Cause | None:
        objects = self.objects
        static_sites = [site for site in sites if site.kind is SiteKind.STATIC_DEFINITION]
        candidates = objects.find_site_objects(static_sites)[:1]
        if name not in self.added_words or not candidates:
            return None
        objects.compile_objects(candidates)
        symbols = objects.symbols.get(candidates[0])
        if not symbols or name not in symbols.local_names:
            return None
        path = objects.get_source_path(candidates[0])
        return _Cause(f"it is static in {path}. Make it global.", tuple(candidates))

    def _explain_removed_definition(self, name: str) -> _Cause | None:
        if not self.base:
            return None
        for provider in self.base.get_providers(name):
            if self.objects.has_failed(provider):
                return None
            if name in self.base.symbols[provider].definitions:
                path = self.base.get_source_path(provider)
                return _Cause(
                    f"{path} defines it on base, and nothing does with the patch. "
                    "Keep the definition, or update its users."
                )
        return None

    def _explain_missing_definition(self, name: str, sites: Sequence[Site]) -> _Cause | None:
        """Only for a name that the patch wrote, which a macro is unlikely to generate."""
        if not self.base or name not in self.added_words:
            return None
        if definitions := [site for site in sites if site.kind is SiteKind.DEFINITION]:
            description = (
                f"no definition was found in this config; there is one in {definitions[0].path}."
            )
        elif not self.base.search.find_mentions([name])[name]:
            description = "the patch declares it, but no definition was found."
        else:
            return None
        return _Cause(description, is_confirmed=False)

    def _describe_requirement(self, site: Site) -> str:
        condition = get_site_condition(site, self.objects)
        missing_options = condition.find_missing_options(self.objects.compiler.config) or {}
        settings = ", ".join(
            f"CONFIG_{option}={value}".removesuffix("=y")
            for option, value in missing_options.items()
        )
        return f", because it needs {settings}" if settings else " in this config"
