"""The files to compile for the headers that a patch changes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from kxlab.model.base import Record, Sides
from kxlab.model.change import Hunk
from kxlab.source.search.changed_names import ChangeKind, find_changed_names
from kxlab.source.search.kernel_files import is_kernel_file
from kxlab.source.search.name_users import NameSearch, NameUserFinder
from kxlab.source.search.removed_includes import RemovedInclude, find_removed_includes, rank_users
from kxlab.source.search.source_queries import MODULE_MARKER, SourceQueries
from kxlab.source.store import Source, SourceStore

_SEARCH_VERSION = 1
_MIN_EARLY_MODULES = 8


class UserGroup(Record, frozen=True):
    """The .c and .S files of the patched tree that use one changed name of `header`."""

    header: str
    name: str  # empty for the files that include `header`
    paths: tuple[str, ...]  # in priority order
    total_count: int  # before `paths` was truncated


@dataclass(frozen=True)
class _ChangedHeader:
    path: str
    include_distances: Mapping[str, int]
    removed_includes: list[RemovedInclude]


def find_header_users(
    hunks: Iterable[Hunk], sources: Sides[Source], source_store: SourceStore
) -> tuple[UserGroup, ...]:
    """The users of the headers and included .c files that `hunks` change, highest risk first.

    A group without files is omitted.
    """
    paths = sorted({hunk.path for hunk in hunks if not hunk.exempt and is_kernel_file(hunk.path)})
    if not paths:
        return ()
    return source_store.cache.get_or_compute(
        "header-users",
        (_SEARCH_VERSION, sources.base.id, sources.patched.id, paths),
        tuple[UserGroup, ...],
        lambda: _compute_groups(
            paths,
            SourceQueries(source_store, sources.base),
            SourceQueries(source_store, sources.patched),
        ),
    )


def _compute_groups(
    paths: list[str], base: SourceQueries, patched: SourceQueries
) -> tuple[UserGroup, ...]:
    headers = [header for path in paths if (header := _read_changed_header(path, base, patched))]
    if not headers:
        return ()
    searches = [
        NameSearch(header.path, change.kind, change.declaration, header.include_distances)
        for header in headers
        for change in find_changed_names(
            base.get_declarations(header.path), patched.get_declarations(header.path)
        )
    ]
    extra_words = [
        name for header in headers for item in header.removed_includes for name in item.names
    ]
    NameUserFinder(patched, set(paths)).run_searches(searches, [MODULE_MARKER, *extra_words])
    groups: list[tuple[ChangeKind, UserGroup]] = []

    def add_group(kind: ChangeKind, header: str, name: str, ranks: Mapping[str, int]) -> None:
        if ranks:
            selected_paths = patched.select_paths(ranks)
            groups.append((kind, UserGroup(header, name, selected_paths, len(ranks))))

    for search in searches:
        add_group(search.kind, search.header, search.declaration.name, search.ranks)
    for header in headers:
        includer_ranks = _rank_includers(header, patched)
        user_ranks = rank_users(header.removed_includes, header.include_distances, patched)
        kind = ChangeKind.REMOVED_INCLUDE if header.removed_includes else ChangeKind.HEADER
        add_group(kind, header.path, "", includer_ranks | user_ranks)
    return tuple(group for _, group in sorted(groups, key=lambda item: item[0]))


def _rank_includers(header: _ChangedHeader, patched: SourceQueries) -> dict[str, int]:
    """The rank of an includer is its include distance."""
    ranks = {
        path: distance
        for path, distance in header.include_distances.items()
        if distance and patched.is_translation_unit(path)
    }
    # A header can compile differently with MODULE defined, and only distant modules may include it.
    module_ranks = {path: ranks[path] for path in patched.module_paths.intersection(ranks)}
    nearest_modules = patched.select_paths(module_ranks)[:_MIN_EARLY_MODULES]
    return ranks | dict.fromkeys(nearest_modules, min(ranks.values(), default=0))


def _read_changed_header(
    path: str, base: SourceQueries, patched: SourceQueries
) -> _ChangedHeader | None:
    """None if no file includes `path`."""
    if path in patched.paths:
        distances = patched.get_include_distances(path)
    else:
        distances = {
            file: distance
            for file, distance in base.get_include_distances(path).items()
            if file in patched.paths
        }
    if not any(distances.values()):
        return None
    return _ChangedHeader(path, distances, find_removed_includes(path, base, patched))
