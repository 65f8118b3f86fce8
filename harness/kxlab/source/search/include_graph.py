"""Which files include a file, directly or transitively, under any config."""

import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, cached_property
from itertools import groupby
from posixpath import basename

from kxlab.model.base import Record
from kxlab.source.search.include_resolution import (
    IncludeResolver,
    get_arch_directory,
    list_compiling_arches,
)
from kxlab.source.search.kernel_files import grep_snapshot, is_kernel_file, read_changed_files
from kxlab.source.store import Source, SourceStore

MAX_INCLUDING_SOURCES = 2000

_INDEX_VERSION = 1
_GREP_PATTERN = "^[[:blank:]]*#[[:blank:]]*include"
_DIRECTIVE = re.compile(r'[ \t]*#[ \t]*include(?:_next)?[ \t]*([<"][^>"\0\n]+)[>"]')
_GREP_MATCH = re.compile(rf"(?m)^([^\0\n]+)\0(\d+):{_DIRECTIVE.pattern}")
_SHARED_HEADER = re.compile(r"(arch/[^/]+/)?include/")
# Makefiles pass these to the compiler with -include.
_FORCED_INCLUDES = (
    "include/linux/compiler-version.h",
    "include/linux/compiler_types.h",
    "include/linux/hidden.h",
    "include/linux/kconfig.h",
    "lib/vdso/",
)

type _Directive = tuple[str, int]  # the including file, and the line number


class _SnapshotIndex(Record, frozen=True):
    """Keys are base names. Each value is one string, so that loading creates few objects."""

    directives: dict[str, str]  # operand, including file and line number, separated by NULs
    paths: dict[str, str]  # separated by NULs
    arches: list[str]


class IncludeGraph:
    """The #include directives of the kernel files of `source`, regardless of conditionals."""

    def __init__(self, source_store: SourceStore, source: Source) -> None:
        self._source_store, self._source = source_store, source
        self._list_paths = cache(self._find_paths)
        self._get_includers_by_path = cache(self._resolve_directives)
        self._get_including_files = cache(self._find_including_files)

    def list_includers(self, path: str) -> list[tuple[str, int]]:
        """The file and line number of each directive that includes `path`, sorted."""
        return sorted(set(self._find_includers(path, exhaustive=False)))

    def list_included_files(self, path: str) -> set[str]:
        """The files that the directives of `path` include."""
        return {
            included_path
            for operand, _ in _parse_directives(self._source_store.read_text(self._source, path))
            for included_path in self._resolver.resolve_operand(
                operand, _get_directory(path), exhaustive=False
            )
        }

    def list_including_sources(self, path: str) -> set[str] | None:
        """A superset of the .c and .S files that include `path`, directly or transitively.

        None if there are more than MAX_INCLUDING_SOURCES, or if any file may include `path`.
        """
        if not is_kernel_file(path):
            return None
        source_paths: set[str] = set()
        for level in self.iterate_levels(path, exhaustive=True):
            for file in level:
                if file.startswith(_FORCED_INCLUDES):
                    return None
                if not file.endswith(".h"):
                    source_paths.add(file)
                elif not self._get_including_files(file, True):
                    # The header is unused, or a macro or a compiler option includes it.
                    if _SHARED_HEADER.match(file):
                        return None
                    source_paths.update(self._list_sources_below(_get_directory(file)))
                source_paths.discard(path)
                if len(source_paths) > MAX_INCLUDING_SOURCES:
                    return None
        return source_paths

    def iterate_levels(self, path: str, *, exhaustive: bool = False) -> Iterator[set[str]]:
        """`path`, its includers, their includers, and so on. Each file is in one level.

        With `exhaustive`, an ambiguous directive includes every file that it matches.
        """
        # The keys are the architecture whose build reads `path`, or "" if that can be any.
        frontiers = {get_arch_directory(path): {path}}
        visited_files: defaultdict[str, set[str]] = defaultdict(set)
        yielded_files: set[str] = set()
        while frontiers:
            level = set().union(*frontiers.values()) - yielded_files
            yield level
            yielded_files |= level
            next_frontiers: defaultdict[str, set[str]] = defaultdict(set)
            for arch, files in frontiers.items():
                visited_files[arch] |= files
                for file in files:
                    includers = self._get_including_files(file, exhaustive) - visited_files[arch]
                    if not arch:
                        next_frontiers[arch] |= includers
                        continue
                    for includer in includers:
                        arches = list_compiling_arches(includer)
                        if not arches or arch in arches:
                            next_frontiers[arch].add(includer)
                        elif get_arch_directory(file) == arch:
                            # Another architecture includes `file` by a relative path.
                            next_frontiers[get_arch_directory(includer)].add(includer)
            frontiers = {
                arch: new_files
                for arch, files in next_frontiers.items()
                if (new_files := files - visited_files[arch])
            }

    def _find_including_files(self, path: str, exhaustive: bool) -> frozenset[str]:
        return frozenset(file for file, _ in self._find_includers(path, exhaustive=exhaustive))

    def _find_includers(self, path: str, *, exhaustive: bool) -> list[_Directive]:
        return [
            directive
            for alias in (path, *self._symlinks_by_target.get(path, ()))
            for directive in self._get_includers_by_path(basename(alias), exhaustive).get(alias, ())
        ]

    def _resolve_directives(self, name: str, exhaustive: bool) -> dict[str, list[_Directive]]:
        """The directives that include each file with the base name `name`."""
        includers: defaultdict[str, list[_Directive]] = defaultdict(list)
        for operand, directives in self._find_directives(name).items():
            if common_path := self._resolver.resolve_common_operand(operand):
                includers[common_path] += directives
                continue
            for directory, group in groupby(directives, lambda each: _get_directory(each[0])):
                directory_directives = list(group)
                paths = self._resolver.resolve_operand(operand, directory, exhaustive=exhaustive)
                for path in paths:
                    includers[path] += directory_directives
        return includers

    def _find_directives(self, name: str) -> dict[str, list[_Directive]]:
        """The directives whose operand has the base name `name`, by operand."""
        directives = defaultdict(list)
        if packed_fields := self._index.directives.get(name):
            fields = packed_fields.split("\0")
            for operand, path, line in zip(fields[::3], fields[1::3], fields[2::3], strict=True):
                if path not in self._source.changes:
                    directives[operand].append((path, int(line)))
        for operand, directive in self._changed_directives.get(name, ()):
            directives[operand].append(directive)
        return directives

    def _find_paths(self, name: str) -> frozenset[str]:
        """The files with the base name `name`."""
        paths = {*self._index.paths.get(name, "").split("\0"), *self._changed_paths.get(name, ())}
        return frozenset(path for path in paths if path and self._source.changes.get(path, True))

    def _list_sources_below(self, directory: str) -> list[str]:
        return [path for path in self._source_paths if path.startswith(directory)]

    @cached_property
    def _index(self) -> _SnapshotIndex:
        snapshot = self._source.snapshot
        return self._source_store.cache.get_or_compute(
            "include-index",
            (_INDEX_VERSION, snapshot),
            _SnapshotIndex,
            lambda: _create_index(self._source_store, snapshot),
        )

    @cached_property
    def _resolver(self) -> IncludeResolver:
        arches = {*self._index.arches, *map(get_arch_directory, self._source.changes)} - {""}
        return IncludeResolver(self._list_paths, arches)

    @cached_property
    def _source_paths(self) -> list[str]:
        manifest = self._source_store.get_manifest(self._source)
        return [path for path in manifest if path.endswith((".c", ".S"))]

    @cached_property
    def _changed_paths(self) -> dict[str, list[str]]:
        paths = defaultdict(list)
        for path in self._source.changes:
            paths[basename(path)].append(path)
        return paths

    @cached_property
    def _changed_directives(self) -> dict[str, list[tuple[str, _Directive]]]:
        directives = defaultdict(list)
        for path, text in read_changed_files(self._source).items():
            for operand, line_number in _parse_directives(text):
                directives[basename(operand[1:])].append((operand, (path, line_number)))
        return directives

    @cached_property
    def _symlinks_by_target(self) -> dict[str, list[str]]:
        symlinks = defaultdict(list)
        for path, target in self._source_store.get_symlinks(self._source).items():
            symlinks[target].append(path)
        return symlinks


def _get_directory(path: str) -> str:
    """The directory of `path` with a trailing slash. Empty for the source root."""
    return path[: path.rfind("/") + 1]


def _parse_directives(text: str) -> Iterator[tuple[str, int]]:
    """The operand and line number of each #include in `text`."""
    for line_number, line in enumerate(text.split("\n"), 1):
        if match := _DIRECTIVE.match(line):
            yield match[1], line_number


def _create_index(source_store: SourceStore, snapshot: str) -> _SnapshotIndex:
    output = grep_snapshot(source_store, snapshot, ["-nE"], [_GREP_PATTERN])
    directives, paths = defaultdict(list), defaultdict(list)
    for path, line_number, operand in _GREP_MATCH.findall(output):
        directives[operand[1:].rpartition("/")[2]].append(f"{operand}\0{path}\0{line_number}")
    manifest = source_store.get_manifest(Source(snapshot, snapshot))
    for path in manifest:
        paths[path.rpartition("/")[2]].append(path)
    return _SnapshotIndex(
        {name: "\0".join(entries) for name, entries in directives.items()},
        {name: "\0".join(entries) for name, entries in paths.items()},
        sorted(set(map(get_arch_directory, manifest))),
    )
