"""The files that relied on an #include that a patch removes from a header."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from kxlab.source.search.declarations import Category
from kxlab.source.search.source_queries import SourceQueries

_MAX_NESTED_HEADERS = 12
_MAX_NAMES_PER_HEADER = 500
_MAX_USING_HEADERS = 40
# These precede the ranks of other includers, which are their include distances.
_UNDECLARED_RANK, _INDIRECT_INCLUDE_RANK = -2, -1


@dataclass(frozen=True)
class RemovedInclude:
    path: str
    names: tuple[str, ...]  # declared by `path`


def find_removed_includes(
    header: str, base: SourceQueries, patched: SourceQueries
) -> list[RemovedInclude]:
    """The files that only base's `header` includes, directly or through one other such file."""
    paths = base.include_graph.list_included_files(header)
    if not paths:
        return []
    paths -= patched.include_graph.list_included_files(header)
    nested_paths = {file for path in paths for file in base.include_graph.list_included_files(path)}
    unreachable_paths = [
        path
        for path in sorted(nested_paths - paths, key=_order_common_code_first)[:_MAX_NESTED_HEADERS]
        if header not in patched.get_include_distances(path)
    ]
    return [
        RemovedInclude(path, _list_names(path, base))
        for path in (*sorted(paths), *unreachable_paths)
    ]


def rank_users(
    removed_includes: Iterable[RemovedInclude],
    include_distances: Mapping[str, int],
    patched: SourceQueries,
) -> dict[str, int]:
    """The files of `include_distances` that use a name of a file that they do not include."""
    ranks: dict[str, int] = {}
    for removed_include in removed_includes:
        matches = patched.find_files_with_words(removed_include.names)
        remaining_distances = patched.get_include_distances(removed_include.path)
        user_ranks = {
            path: _INDIRECT_INCLUDE_RANK if path in remaining_distances else _UNDECLARED_RANK
            for path in set().union(*matches.values())
            if path in include_distances and remaining_distances.get(path) not in (0, 1)
        }
        headers = [path for path in user_ranks if not patched.is_translation_unit(path)]
        headers.sort(key=lambda path: (user_ranks[path], include_distances[path], path))
        for header in headers[:_MAX_USING_HEADERS]:
            for path in patched.find_nearest_units(header, include_distances):
                if path not in remaining_distances:
                    user_ranks[path] = _UNDECLARED_RANK
        for path, rank in user_ranks.items():
            if patched.is_translation_unit(path):
                ranks[path] = min(rank, ranks.get(path, rank))
    return ranks


def _order_common_code_first(path: str) -> tuple[bool, str]:
    return path.startswith("arch/"), path


def _list_names(path: str, base: SourceQueries) -> tuple[str, ...]:
    names = dict.fromkeys(
        declaration.name
        for declaration in base.get_declarations(path)
        if declaration.category is not Category.MEMBER
    )
    return tuple(names)[:_MAX_NAMES_PER_HEADER]
