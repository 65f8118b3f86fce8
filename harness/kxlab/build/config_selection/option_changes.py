"""The options that a patch changes, and the undefined ones that it leaves in use."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase

from kxlab.build.config_selection.kconfig_index import KconfigIndex, is_kconfig_file
from kxlab.build.config_selection.option_references import (
    OptionReferences,
    Reference,
    Role,
    is_kernel_code,
)
from kxlab.model.base import Sides
from kxlab.model.change import Hunk
from kxlab.model.records import Diagnostic
from kxlab.source.kbuild.kconfig import Entry, find_expression_symbols
from kxlab.source.store import Source, SourceStore

# The statements of an entry and of the blocks that enclose it, without line numbers.
type _Definition = list[tuple[str, str]]


def list_changed_options(
    hunks: Sequence[Hunk], sources: Sides[Source], source_store: SourceStore
) -> list[str]:
    """The options whose entries, or enclosing blocks, differ between the sides. Sorted."""
    paths = sorted({hunk.path for hunk in hunks if is_kconfig_file(hunk.path)})
    indexes = [KconfigIndex(source_store, source) for _, source in sources.items()]
    base, patched = (_collect_definitions(index, paths) for index in indexes)
    names = set()
    for key in base.keys() | patched.keys():
        if base.get(key) != patched.get(key):
            keyword, name = key
            if keyword == "config":
                names.add(name)
            else:
                names.update(*(_find_sourced_options(index, name) for index in indexes))
    return sorted(names)


def _collect_definitions(
    index: KconfigIndex, paths: Iterable[str]
) -> dict[tuple[str, str], list[tuple[str, _Definition]]]:
    """The path and definition of each config and source entry, by its keyword and name."""
    definitions_by_key = defaultdict(list)
    for path in paths:
        definitions: list[_Definition] = []
        for entry in index.get_entries(path):
            inherited = [] if entry.parent_index is None else definitions[entry.parent_index]
            definitions.append(inherited + [statement[1:] for statement in entry.statements])
            if entry.name:
                definitions_by_key[entry.keyword, entry.name].append((path, definitions[-1]))
    return definitions_by_key


def _find_sourced_options(index: KconfigIndex, sourced_path: str) -> set[str]:
    """The options of `sourced_path` and of the files that it sources, on any architecture."""
    names, pending, visited_paths = set(), [sourced_path], set()
    while pending:
        if (path := pending.pop()) in visited_paths:
            continue
        visited_paths.add(path)
        if (pattern := re.sub(r"\$\(\w+\)", "*", path)) != path:
            pending += [each for each in index.files if fnmatchcase(each, pattern)]
        for entry in index.get_entries(path):
            if entry.keyword == "config":
                names.add(entry.name)
            elif entry.keyword == "source":
                pending.append(entry.name)
    return names


def find_undefined_options(
    hunks: Sequence[Hunk], sources: Sides[Source], source_store: SourceStore
) -> list[Diagnostic]:
    """The new uses of names that nothing defines, and the remaining uses of removed options.

    There is one diagnostic for each name and file.
    """
    base, patched = (_OptionUses(source_store, source) for _, source in sources.items())
    paths = sorted({hunk.path for hunk in hunks})
    diagnostics: dict[str, Diagnostic] = {}

    def add_diagnostic(use: Reference, problem: str) -> None:
        message = f"CONFIG_{use.name} {problem}"
        key = f"{use.path}: CONFIG_{use.name} is undefined"
        log_line = f"{use.path}:{use.line_number}: {message}"
        diagnostics.setdefault(
            key, Diagnostic(key, message, (log_line,), use.path, use.line_number)
        )

    for name in sorted(base.find_option_names(paths) - patched.find_option_names(paths)):
        if name not in patched.index.option_names:
            for use in patched.list_tree_uses(name):
                if not patched.is_defined(use):
                    add_diagnostic(use, "is still used, but its Kconfig entry was removed")
    # All changed files count, because a use can move from one to another.
    base_names = {use.name for path in paths for use in base.list_file_uses(path)}
    for path in paths:
        for use in patched.list_file_uses(path):
            is_new_use = use.role in (Role.TEST, Role.VALUE) and use.name not in base_names
            if is_new_use and not patched.is_defined(use):
                add_diagnostic(use, "is used, but no Kconfig file defines it")
    return list(diagnostics.values())


class _OptionUses:
    """The definitions and the uses of options on one side."""

    def __init__(self, source_store: SourceStore, source: Source) -> None:
        self.index = KconfigIndex(source_store, source)
        self._references = OptionReferences(source_store, source)

    def find_option_names(self, paths: Iterable[str]) -> set[str]:
        """The options that the Kconfig files among `paths` define."""
        entries = (
            x for path in filter(is_kconfig_file, paths) for x in self.index.get_entries(path)
        )
        return {entry.name for entry in entries if entry.keyword == "config"}

    def list_file_uses(self, path: str) -> list[Reference]:
        if is_kconfig_file(path):
            return [use for entry in self.index.get_entries(path) for use in _parse_uses(entry)]
        return self._references.list_file_references(path) if is_kernel_code(path) else []

    def list_tree_uses(self, name: str) -> list[Reference]:
        kconfig_uses = [
            use
            for entries in self.index.files.values()
            for entry in entries
            if any(name in operands for _, _, operands in entry.statements)
            for use in _parse_uses(entry)
            if use.name == name
        ]
        code_uses = map(self._references.list_references, (name, f"{name}_MODULE"))
        return kconfig_uses + [use for uses in code_uses for use in uses]

    def is_defined(self, use: Reference) -> bool:
        if use.name in self.index.option_names:
            return True
        if is_kconfig_file(use.path):
            return False
        if use.name.removesuffix("_MODULE") in self.index.option_names:
            return True
        roles = {each.role for each in self._references.list_references(use.name)}
        # A value can also be an enumerator or a variable, whose declaration has the role OTHER.
        return Role.DEFINITION in roles or (use.role is Role.VALUE and Role.OTHER in roles)


def _parse_uses(entry: Entry) -> Iterator[Reference]:
    for line_number, keyword, operands in entry.statements:
        if keyword == "default" and entry.value_type in ("string", "hex"):
            # Such a value can be a constant without quotes or a prefix.
            operands = operands.partition(" if ")[2]
        for name in find_expression_symbols(keyword, operands):
            yield Reference(name, entry.path, line_number, Role.TEST)
