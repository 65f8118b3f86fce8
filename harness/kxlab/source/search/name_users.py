"""The files that use a changed name, directly or through other headers' macros and functions."""

import re
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum, auto

from kxlab.source.search.changed_names import ChangeKind
from kxlab.source.search.declarations import Category, Declaration
from kxlab.source.search.path_order import MAX_PATHS
from kxlab.source.search.source_queries import SourceQueries

# Each level of indirection costs one scan of the tree, for all names together.
_MAX_SCAN_COUNT = 3
# Limits for one name.
_MAX_INSPECTED_HEADERS = 40
_MAX_DEPENDENT_WORDS = 100
_MAX_INSPECTED_FILES = 300
_MAX_INCLUDERS_PER_HEADER = 3
# Limits for all names together. The names with the highest risk are processed first.
_MAX_TOTAL_INSPECTED_HEADERS = 200
_MAX_TOTAL_INSPECTED_FILES = 1000
# Larger headers are generated lists of registers, which take seconds to parse.
_MAX_INSPECTED_HEADER_BYTES = 500_000


class Rank(IntEnum):
    """The evidence that a file uses a name, strongest first."""

    TYPED_ACCESS = auto()  # accesses the member through a variable of its struct's type
    DIRECT = auto()
    INDIRECT = auto()
    AMBIGUOUS = auto()  # contains a common member name, but not the struct's tag
    CHANGED = auto()  # the patch changes the file, so it is compiled in any case


@dataclass
class NameSearch:
    """The input and the results of the search for one name."""

    header: str
    kind: ChangeKind
    declaration: Declaration
    include_distances: Mapping[str, int]  # of the files that can include `header`
    ranks: dict[str, int] = field(default_factory=dict)  # by translation unit
    pending_words: dict[str, set[str]] = field(default_factory=dict)  # and their headers
    visited_words: set[tuple[str, str]] = field(default_factory=set)  # word and header
    inspected_headers: set[str] = field(default_factory=set)


class NameUserFinder:
    def __init__(self, patched: SourceQueries, changed_paths: set[str]) -> None:
        self._patched, self._changed_paths = patched, changed_paths
        self._inspected_headers: set[str] = set()
        self._inspected_files: set[str] = set()
        self._includers: dict[tuple[str, str], tuple[str, ...]] = {}

    def run_searches(self, searches: Sequence[NameSearch], extra_words: Iterable[str]) -> None:
        """Fill in the `ranks` of `searches`. The first scan also caches `extra_words`."""
        searches = sorted(searches, key=lambda search: search.kind)
        words = set(extra_words)
        for search in searches:
            declaration = search.declaration
            search.visited_words.add((declaration.name, search.header))
            self._add_pending_words(search, declaration.related_words, search.header)
            words.update((declaration.name, declaration.parent_name), search.pending_words)
        matches = self._patched.find_files_with_words(words)
        for search in searches:
            self._add_direct_users(search, matches)
        for scan_count in range(2, _MAX_SCAN_COUNT + 1):
            words = {word for search in searches for word in search.pending_words}
            matches = self._patched.find_files_with_words(words)
            for search in searches:
                self._add_indirect_users(search, matches, scan_count < _MAX_SCAN_COUNT)

    def _add_direct_users(self, search: NameSearch, matches: Mapping[str, list[str]]) -> None:
        declaration = search.declaration
        paths = matches[declaration.name]
        if declaration.category is Category.MEMBER and search.kind is ChangeKind.ADDED:
            # In any other file, the word has another meaning.
            paths = [path for path in paths if path in self._changed_paths]
        ambiguous_paths: set[str] = set()
        if declaration.parent_name:
            paths_without_tag = set(paths).difference(matches[declaration.parent_name])
            if len(paths_without_tag) > MAX_PATHS:
                ambiguous_paths = paths_without_tag
        unambiguous_paths = [path for path in paths if path not in ambiguous_paths]
        if search.kind is ChangeKind.REMOVED and self._is_declared_elsewhere(
            search, unambiguous_paths
        ):
            search.kind = ChangeKind.SIGNATURE
        units = [
            path
            for path in paths
            if path in search.include_distances and self._patched.is_translation_unit(path)
        ]
        units.sort(key=lambda path: (path in ambiguous_paths, search.include_distances[path]))
        for index, path in enumerate(units):
            rank = Rank.AMBIGUOUS if path in ambiguous_paths else Rank.DIRECT
            if (
                search.kind <= ChangeKind.SIGNATURE
                and index < _MAX_INSPECTED_FILES
                and _add_within_limit(self._inspected_files, path, _MAX_TOTAL_INSPECTED_FILES)
            ):
                if refined_rank := _refine_rank(self._patched.read_code(path), declaration, rank):
                    self._add_user(search, path, refined_rank)
            else:
                self._add_user(search, path, rank)
        if search.kind <= ChangeKind.SIGNATURE or len(units) < MAX_PATHS:
            self._inspect_headers(search, declaration.name, unambiguous_paths, Rank.DIRECT)

    def _add_indirect_users(
        self, search: NameSearch, matches: Mapping[str, list[str]], follow_headers: bool
    ) -> None:
        pending_words, search.pending_words = search.pending_words, {}
        for word, headers in pending_words.items():
            filters = [self._patched.get_all_includers(header) for header in headers]
            rank = Rank.DIRECT if word in search.declaration.related_words else Rank.INDIRECT
            for path in matches[word]:
                if (
                    path in search.include_distances
                    and any(includers is None or path in includers for includers in filters)
                    and self._patched.is_translation_unit(path)
                ):
                    self._add_user(search, path, rank)
        for word in pending_words:
            if follow_headers and len(search.ranks) < MAX_PATHS:
                self._inspect_headers(search, word, matches[word], Rank.INDIRECT)

    def _add_user(self, search: NameSearch, path: str, rank: Rank) -> None:
        if path in self._changed_paths and search.kind is not ChangeKind.REMOVED:
            rank = Rank.CHANGED
        search.ranks[path] = min(rank, search.ranks.get(path, rank))

    def _inspect_headers(self, search: NameSearch, word: str, paths: list[str], rank: Rank) -> None:
        """Follow the uses of `word` in those of `paths` that other files include."""
        for header in self._select_headers(search, paths):
            if not _add_within_limit(search.inspected_headers, header, _MAX_INSPECTED_HEADERS):
                continue
            # A macro's header need not include the header of the names that the macro uses.
            units = self._select_includers(search, header)
            if not units:
                continue
            if self._reserve_header(header):
                if word not in self._patched.get_words(header):
                    continue
                self._add_dependent_words(search, word, header)
            if header != search.header:
                # An inline function is compiled in each includer, even if nothing calls it.
                for unit in units:
                    self._add_user(search, unit, rank)

    def _select_includers(self, search: NameSearch, header: str) -> tuple[str, ...]:
        """A few translation units that can include both `header` and `search.header`."""
        key = (search.header, header)
        if key not in self._includers:
            units = self._patched.find_nearest_units(header, search.include_distances)
            ordered_units = self._patched.select_paths(dict.fromkeys(units, 0))
            self._includers[key] = ordered_units[:_MAX_INCLUDERS_PER_HEADER]
        return self._includers[key]

    def _select_headers(self, search: NameSearch, paths: list[str]) -> list[str]:
        """The included files among `paths`, nearest to the changed header first."""
        distances = search.include_distances
        headers = [
            path
            for path in paths
            if path.endswith(".h")
            or (path in distances and not self._patched.is_translation_unit(path))
        ]
        if len(headers) > _MAX_INSPECTED_HEADERS:
            headers = [path for path in headers if path in distances]
        headers.sort(key=lambda path: distances.get(path, len(distances)))
        return headers[:_MAX_INSPECTED_HEADERS]

    def _reserve_header(self, header: str) -> bool:
        """Count `header` as inspected. Returns False if that would exceed a limit."""
        if header in self._changed_paths:
            return True
        if self._patched.get_size(header) > _MAX_INSPECTED_HEADER_BYTES:
            return False
        return _add_within_limit(self._inspected_headers, header, _MAX_TOTAL_INSPECTED_HEADERS)

    def _add_dependent_words(self, search: NameSearch, word: str, header: str) -> None:
        """Queue the names in `header` that depend on `word`, directly or transitively."""
        index = self._patched.get_dependent_declarations(header)
        queue = deque(index.get(word, ()))
        while queue:
            declaration = queue.popleft()
            if declaration.category is Category.TYPE:
                # A type that embeds a changed type changes too. A member has its own type's group.
                if search.declaration.category is not Category.MEMBER:
                    self._add_pending_words(search, [declaration.name], header)
            elif self._add_pending_words(search, [declaration.name], header):
                self._add_pending_words(search, declaration.related_words, header)
                queue += index.get(declaration.name, ())

    def _add_pending_words(self, search: NameSearch, words: Iterable[str], header: str) -> bool:
        """Returns whether any of `words` is new."""
        previous_count = len(search.visited_words)
        for word in words:
            key = (word, header)
            if key not in search.visited_words and len(search.visited_words) < _MAX_DEPENDENT_WORDS:
                search.visited_words.add(key)
                search.pending_words.setdefault(word, set()).add(header)
        return len(search.visited_words) > previous_count

    def _is_declared_elsewhere(self, search: NameSearch, paths: list[str]) -> bool:
        """Whether a header among `paths` declares the name for some includer of `search.header`."""
        key = (search.declaration.parent_name, search.declaration.name)
        for header in self._select_headers(search, paths):
            if not self._select_includers(search, header) or not self._reserve_header(header):
                continue
            if key in self._patched.get_declared_names(header):
                return True
        return False


def _add_within_limit(paths: set[str], path: str, max_count: int) -> bool:
    """Add `path` unless `paths` has `max_count` items. Returns whether `paths` contains it."""
    if len(paths) < max_count:
        paths.add(path)
    return path in paths


def _refine_rank(code: str, declaration: Declaration, rank: Rank) -> Rank | None:
    """The rank of a file with `code`, which has no comments. None if it is not a user."""
    name = declaration.name
    if not re.search(rf"{name}\b(?<!\w{name})", code):
        return None
    if not declaration.parent_name:
        return rank
    variables = re.findall(rf"{declaration.parent_name}\b[\s*]+(\w+)", code)
    accesses = (
        f"{variable}{operator}{name}" for variable in set(variables) for operator in ("->", ".")
    )
    if any(access in code for access in accesses):
        return Rank.TYPED_ACCESS
    # A comma precedes the member in offsetof() and container_of().
    return rank if re.search(rf"[>.,]\s*{name}\b", code) else Rank.AMBIGUOUS
