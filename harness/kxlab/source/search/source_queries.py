"""Memoised queries about the files of one source, for the search for a header's users."""

import os
from collections import defaultdict
from collections.abc import Collection, Container, Mapping
from functools import cache, cached_property, partial
from pathlib import Path

from kxlab.model.language import get_code_lines
from kxlab.source.kbuild.makefiles import has_object_rule
from kxlab.source.search.declarations import Category, Declaration, parse_declarations
from kxlab.source.search.include_graph import MAX_INCLUDING_SOURCES, IncludeGraph
from kxlab.source.search.kernel_files import IDENTIFIER
from kxlab.source.search.path_order import select_paths
from kxlab.source.search.tree_search import find_files_with_words
from kxlab.source.store import Source, SourceStore

MODULE_MARKER = "MODULE_LICENSE"


class SourceQueries:
    def __init__(self, source_store: SourceStore, source: Source) -> None:
        self._source_store, self._source = source_store, source
        self.include_graph = IncludeGraph(source_store, source)
        self.read_text = cache(partial(source_store.read_text, source))
        self.read_code = cache(lambda path: "\n".join(get_code_lines(path, self.read_text(path))))
        self.get_declarations = cache(lambda path: parse_declarations(path, self.read_text(path)))
        self.get_declared_names = cache(self._collect_declared_names)
        self.get_words = cache(lambda path: frozenset(IDENTIFIER.findall(self.read_code(path))))
        self.get_dependent_declarations = cache(self._index_declarations_by_used_word)
        self.get_include_distances = cache(self._compute_include_distances)
        self.get_all_includers = cache(self._find_all_includers)
        self.is_translation_unit = cache(self._is_translation_unit)
        self.get_size = cache(self._read_size)

    @cached_property
    def paths(self) -> Container[str]:
        return self._source_store.get_manifest(self._source)

    @cached_property
    def module_paths(self) -> frozenset[str]:
        """The files that hold the metadata of a module."""
        return frozenset(self.find_files_with_words([MODULE_MARKER])[MODULE_MARKER])

    def select_paths(self, ranks: Mapping[str, int]) -> tuple[str, ...]:
        return select_paths(ranks, self.get_size, self.module_paths)

    def find_files_with_words(self, words: Collection[str]) -> dict[str, list[str]]:
        return find_files_with_words(self._source_store, self._source, words)

    def find_nearest_units(self, path: str, allowed_paths: Container[str]) -> list[str]:
        """The translation units among `allowed_paths` with the fewest includes down to `path`."""
        for level in self.include_graph.iterate_levels(path):
            if units := [
                file for file in level if file in allowed_paths and self.is_translation_unit(file)
            ]:
                return units
        return []

    def _compute_include_distances(self, path: str) -> dict[str, int]:
        """Each file that can include `path`, and the length of its shortest chain of includes."""
        distances: dict[str, int] = {}
        for distance, level in enumerate(self.include_graph.iterate_levels(path)):
            distances.update(dict.fromkeys(level, distance))
        return distances

    def _find_all_includers(self, path: str) -> set[str] | None:
        """The files that can include `path`. None if there are too many to be a useful filter."""
        includers: set[str] = set()
        for level in self.include_graph.iterate_levels(path):
            includers |= level
            if len(includers) > MAX_INCLUDING_SOURCES:
                return None
        return includers

    def _collect_declared_names(self, path: str) -> set[tuple[str, str]]:
        """The `parent_name` and `name` of each declaration in `path`."""
        return {(each.parent_name, each.name) for each in self.get_declarations(path)}

    def _index_declarations_by_used_word(self, path: str) -> dict[str, list[Declaration]]:
        """For each word, the declarations in `path` whose users depend on it."""
        index = defaultdict(list)
        for declaration in self.get_declarations(path):
            if declaration.category not in (Category.PROTOTYPE, Category.MEMBER):
                text = " ".join((declaration.signature, declaration.body, *declaration.conditions))
                for word in set(IDENTIFIER.findall(text)):
                    index[word].append(declaration)
        return dict(index)

    def _is_translation_unit(self, path: str) -> bool:
        """False for a header, and for a .c or .S file that is only included."""
        if path.endswith(".h"):
            return False
        return not self.include_graph.list_includers(path) or has_object_rule(path, self.read_text)

    def _read_size(self, path: str) -> int:
        if file := self._source.changes.get(path):
            return len(file.data)
        return os.lstat(f"{self._snapshot_root}/{path}").st_size

    @cached_property
    def _snapshot_root(self) -> Path:
        return self._source_store.get_view(Source(self._source.snapshot, self._source.snapshot))
