"""Orders files so that any prefix of the list covers many directories."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Container, Mapping
from itertools import zip_longest

from kxlab.source.search.include_resolution import get_arch_directory

MAX_PATHS = 200

_MIN_PATHS_PER_ARCH = 3
# Most code in these directories cannot be modular.
_BUILT_IN_DIRECTORIES = ("arch/", "block/", "init/", "io_uring/", "ipc/", "kernel/", "mm/")


def select_paths(
    ranks: Mapping[str, int], get_size: Callable[[str], int], module_paths: Container[str]
) -> tuple[str, ...]:
    """At most MAX_PATHS keys of `ranks`, lowest rank first, with some of each architecture.

    Within a rank, `module_paths`, built-in code and other code alternate.
    """
    paths_by_rank = defaultdict(list)
    for path, rank in ranks.items():
        paths_by_rank[rank].append(path)
    ordered_paths: list[str] = []
    for _, paths in sorted(paths_by_rank.items()):
        if len(ordered_paths) >= MAX_PATHS:
            ordered_paths += _interleave_directories(
                [path for path in paths if path.startswith("arch/")], 0, get_size
            )
            continue
        modular_paths, built_in_paths, other_paths = [], [], []
        for path in paths:
            if path in module_paths:
                modular_paths.append(path)
            elif path.startswith(_BUILT_IN_DIRECTORIES):
                built_in_paths.append(path)
            else:
                other_paths.append(path)
        ordered_paths += _interleave_lists(
            [
                _interleave_directories(partition, 0, get_size)
                for partition in (modular_paths, built_in_paths, other_paths)
            ]
        )
    return _truncate_paths(ordered_paths)


def _interleave_lists(lists: list[list[str]]) -> list[str]:
    return [path for row in zip_longest(*lists) for path in row if path]


def _interleave_directories(
    paths: Collection[str], prefix_length: int, get_size: Callable[[str], int]
) -> list[str]:
    """Round-robin over the subdirectories of the directory that ends at `prefix_length`."""
    paths_by_directory = defaultdict(list)
    for path in paths:
        paths_by_directory[path[: path.find("/", prefix_length) + 1]].append(path)
    lists = [
        _interleave_directories(directory_paths, len(directory), get_size)
        if directory
        else sorted(directory_paths, key=lambda path: (get_size(path), path))
        for directory, directory_paths in paths_by_directory.items()
    ]
    lists.sort(key=lambda each: (-len(each), get_size(each[0]), each[0]))
    return _interleave_lists(lists)


def _truncate_paths(paths: list[str]) -> tuple[str, ...]:
    selected_paths: set[str] = set()
    counts_by_arch: Counter[str] = Counter()
    for path in paths:
        if (arch := get_arch_directory(path)) and counts_by_arch[arch] < _MIN_PATHS_PER_ARCH:
            counts_by_arch[arch] += 1
            selected_paths.add(path)
    for path in paths:
        if len(selected_paths) >= MAX_PATHS:
            break
        selected_paths.add(path)
    return tuple(path for path in paths if path in selected_paths)[:MAX_PATHS]
