"""The linked objects of one side under one config, compiled on demand."""

import re
from collections.abc import Collection, Iterable
from posixpath import basename, normpath

from kxlab.build.object_compiler.compiler import CompiledObject, ObjectCompiler
from kxlab.build.object_compiler.listing import KbuildObject
from kxlab.checks.compile.link.object_symbols import ObjectSymbols, read_object_symbols
from kxlab.model.language import get_code_lines
from kxlab.source.kbuild import makefiles
from kxlab.source.search.symbol_providers import ProviderSearch, Site

_MAX_COMPILED_MEMBER_COUNT = 30
_MODINFO_MACROS = frozendict(license="MODULE_LICENSE", import_ns="MODULE_IMPORT_NS")


def is_linked_unchanged(kbuild_object: KbuildObject) -> bool:
    """False too for an object such as NAME.stub.o, whose symbols objcopy renames."""
    return kbuild_object.is_linked and basename(kbuild_object.path).count(".") == 1


def get_module_name(kbuild_object: KbuildObject) -> str:
    return basename(kbuild_object.module).removesuffix(".o")


def describe_object(kbuild_object: KbuildObject) -> str:
    """Name the object's module or, if it is built in, the object itself."""
    return get_module_name(kbuild_object) or normpath(kbuild_object.path)


def _find_macro_arguments(macro: str, text: str) -> list[str]:
    if macro not in text:
        return []
    code = "\n".join(get_code_lines("file.c", text))
    return re.findall(rf'\b{macro}\s*\(\s*"?([^"()]+)"?\s*\)', code)


class ObjectSet:
    """`KbuildObject.module` identifies what an object is linked into; it is empty for vmlinux."""

    def __init__(self, compiler: ObjectCompiler, objects: Iterable[CompiledObject] = ()) -> None:
        self.compiler = compiler
        self.search = ProviderSearch(compiler.builder.source_store, compiler.source)
        self.compiled: dict[KbuildObject, CompiledObject] = {}
        self.symbols: dict[KbuildObject, ObjectSymbols] = {}  # of those that compiled
        self._providers: dict[str, list[KbuildObject]] = {}
        self._objects_by_path: dict[str, list[KbuildObject]] = {}
        self._add_objects(objects)

    def get_providers(self, name: str) -> list[KbuildObject]:
        """The objects compiled so far that define or export `name`."""
        return self._providers.get(name, [])

    def find_objects(self, paths: Collection[str]) -> list[KbuildObject]:
        """The config's objects for the source files in `paths`."""
        if new_paths := sorted(set(paths).difference(self._objects_by_path)):
            objects = self.compiler.find_objects(new_paths)
            for path in new_paths:
                self._objects_by_path[path] = list(
                    filter(is_linked_unchanged, objects.get(path, ()))
                )
        return list(dict.fromkeys(each for path in paths for each in self._objects_by_path[path]))

    def find_site_objects(self, sites: Iterable[Site]) -> list[KbuildObject]:
        return self.find_objects([site.path for site in sites])

    def compile_objects(self, objects: Iterable[KbuildObject]) -> None:
        if new_objects := [each for each in dict.fromkeys(objects) if each not in self.compiled]:
            self._add_objects(self.compiler.compile_objects(new_objects))

    def has_failed(self, kbuild_object: KbuildObject) -> bool:
        return kbuild_object in self.compiled and kbuild_object not in self.symbols

    def get_source_path(self, kbuild_object: KbuildObject) -> str:
        path = f"{kbuild_object.source_stem}.S"
        return path if self.compiler.read_file(path) else f"{kbuild_object.source_stem}.c"

    def list_members(self, member: KbuildObject) -> list[KbuildObject]:
        """All objects of `member`'s module."""
        listing = self.compiler.list_directories([member.directory])[member.directory]
        return [each for each in listing.objects if each.module == member.module] or [member]

    def get_compiled_modinfo(self, module: str, tag: str) -> set[str]:
        """The values of `tag` in the objects of `module` that have been compiled."""
        return {
            entry.removeprefix(f"{tag}=")
            for kbuild_object, symbols in self.symbols.items()
            if kbuild_object.module == module
            for entry in symbols.modinfo
            if entry.startswith(f"{tag}=")
        }

    def guess_modinfo(self, member: KbuildObject, tag: str) -> set[str]:
        """The values of `tag` in `member`'s module, from the text of the uncompiled objects."""
        values = self.get_compiled_modinfo(member.module, tag)
        for each in self.list_members(member):
            if each not in self.symbols:
                values.update(self._parse_modinfo(each, tag))
        return values

    def confirm_modinfo(
        self, member: KbuildObject, tag: str, *, is_exhaustive: bool = False
    ) -> set[str] | None:
        """The values of `tag` in `member`'s module, or None if an object of it does not compile.

        With `is_exhaustive`, it also compiles objects whose text has no value, since a header or a
        macro can supply one.
        """
        members = self.list_members(member)
        declaring_members = [each for each in members if self._parse_modinfo(each, tag)]
        other_members = members[:_MAX_COMPILED_MEMBER_COUNT] if is_exhaustive else []
        self.compile_objects([*declaring_members, *other_members])
        if any(map(self.has_failed, members)):
            return None
        return self.get_compiled_modinfo(member.module, tag)

    def may_import_indirectly(self, member: KbuildObject, namespace: str) -> bool:
        """Whether a file that `member`'s module may include imports `namespace`."""
        macro, read_file = _MODINFO_MACROS["import_ns"], self.compiler.read_file
        return any(
            namespace in _find_macro_arguments(macro, read_file(path))
            for path in self.search.find_mentions([macro])[macro]
            if path.endswith(".h")
            or (
                path.startswith(f"{member.directory}/")
                and not makefiles.has_object_rule(path, read_file)
            )
        )

    def _parse_modinfo(self, kbuild_object: KbuildObject, tag: str) -> list[str]:
        text = self.compiler.read_file(f"{kbuild_object.source_stem}.c")
        return _find_macro_arguments(_MODINFO_MACROS[tag], text)

    def _add_objects(self, objects: Iterable[CompiledObject]) -> None:
        for compiled in objects:
            kbuild_object = compiled.kbuild_object
            if kbuild_object in self.compiled or not is_linked_unchanged(kbuild_object):
                continue
            self.compiled[kbuild_object] = compiled
            if compiled.record.ok:
                symbols = self.symbols[kbuild_object] = read_object_symbols(compiled.file)
                for name in symbols.definitions.keys() | symbols.exports.keys():
                    self._providers.setdefault(name, []).append(kbuild_object)
