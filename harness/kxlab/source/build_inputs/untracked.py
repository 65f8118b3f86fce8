"""Adds to a source the untracked files that a build reads, and opens no other untracked file.

The result is the closure of the references in the tracked files. It does not depend on a
configuration: a file counts if any configuration of any architecture reads it.
"""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cache, cached_property
from pathlib import Path

from kxlab.errors import InputError
from kxlab.source.build_inputs.reference_index import find_references, get_stem, is_glob, parse_file
from kxlab.source.build_inputs.references import Reference, ReferenceKind, get_ancestors
from kxlab.source.kbuild.makefile_references import is_global_makefile
from kxlab.source.store import File, Source, SourceStore, read_file

MAX_FILE_BYTES = 64 * 2**20  # Linux 6.12's largest file has 24 MB

BACKUP_SUFFIXES = (".orig", ".rej", ".bak", ".swp", "~")
_GLOB_SYNTAX = re.compile(r"[*?]|\[[^]]*\]?")
_DIRECTORY_MAKEFILES = ("Kbuild", "Makefile", "Build")
_OBJECT_SOURCE_SUFFIXES = (".c", ".S", ".rs", ".cc", ".l", ".y", ".asn1", ".dts", ".dtso")
_STANDARD_INCLUDE_DIRECTORY = re.compile(
    r"(arch/[^/]+/|tools/(arch/[^/]+/)?)?include(/uapi)?|scripts/dtc/include-prefixes"
)
# Files that kbuild or kxlab reads because of their location, with no reference to them.
_IMPLICIT_INPUT = re.compile(
    r"""kxlab\.toml | localversion[^/]*
    | (arch/[^/]+/)?include/uapi/.*\.h | (arch/[^/]+/)?include/(.*/)?Kbuild
    | arch/[^/]+/configs/defconfig
    | tools/testing/selftests/.*/(Makefile|config|settings)""",
    re.VERBOSE,
)


def add_build_inputs(
    source: Source,
    source_root: Path,
    untracked_paths: Collection[str],
    source_store: SourceStore,
    base: Source | None = None,
) -> Source:
    """`source` plus those of `untracked_paths`, relative to `source_root`, that a build reads."""
    if not untracked_paths:
        return source
    changed_paths = source_store.get_changed_paths(base, source) if base else set()
    closure = _Closure(source, source_root, untracked_paths, changed_paths, source_store)
    return source_store.derive_source(source, closure.compute_closure())


def _match_glob(path: str, pattern: str) -> bool:
    """As in the shell, `*` matches no slash."""
    if not is_glob(pattern):
        return path == pattern
    # Compiling a pattern is slow, so its literal ends are compared first.
    literals = _GLOB_SYNTAX.split(pattern)
    return (
        path.startswith(literals[0])
        and path.endswith(literals[-1])
        and path.count("/") == pattern.count("/")
        and fnmatchcase(path, pattern)
    )


@cache
def _join_path(directory: str, path: str) -> str:
    return posixpath.normpath(posixpath.join(directory, path))


class _Closure:
    def __init__(
        self,
        source: Source,
        source_root: Path,
        untracked_paths: Collection[str],
        changed_paths: set[str],
        source_store: SourceStore,
    ) -> None:
        self.source, self.source_root, self.source_store = source, source_root, source_store
        self.changed_paths = changed_paths
        self.tracked = source_store.get_manifest(source)
        self.untracked = set(untracked_paths) - self.tracked.keys()
        self.included: dict[str, File | None] = {}
        self.references: list[Reference] = []
        # The -I options, by the directory below which they apply.
        self.include_directories: dict[str, set[str]] = defaultdict(set)
        self.source_suffixes = set(_OBJECT_SOURCE_SUFFIXES)
        # Each path by which a build can open an untracked file, with the files that it needs.
        self.aliases = {path: {path} for path in self.untracked}
        self.add_symlink_aliases()
        self.aliases_by_stem: dict[str, list[str]] = defaultdict(list)
        self.aliases_by_directory: dict[str, list[str]] = defaultdict(list)
        self.aliases_by_name: dict[str, list[str]] = defaultdict(list)
        for alias in self.aliases:
            self.aliases_by_name[posixpath.basename(alias)].append(alias)
            self.aliases_by_stem[get_stem(alias)].append(alias)
            for directory in get_ancestors(alias):
                self.aliases_by_directory[directory].append(alias)
        self.stems = {*self.aliases_by_stem, *map(get_stem, self.aliases_by_directory)}

    def add_symlink_aliases(self) -> None:
        links = self.source_store.get_symlinks(self.source)
        for path in self.untracked:
            with suppress(OSError):  # not a link
                links[path] = _join_path(
                    posixpath.dirname(path), os.readlink(self.source_root / path)
                )
        for link, target in links.items():
            paths = [*self.untracked, *self.tracked] if link in self.untracked else self.untracked
            for path in paths:
                if path.startswith(f"{target}/"):
                    self.aliases[link + path.removeprefix(target)] = {link, path} & self.untracked

    def compute_closure(self) -> dict[str, File | None]:
        self.add_references(find_references(self.source, self.stems, self.source_store))
        for path in sorted(self.untracked):
            if self.is_implicit_input(path):
                self.include_alias(path, ReferenceKind.FILE)
        # A new makefile can extend the search path, so each pass resolves every reference again.
        while self.include_referenced() or self.include_unresolved():
            pass
        return self.included

    def is_implicit_input(self, path: str) -> bool:
        directory, name = posixpath.split(path)
        overrides_makefile = name in ("Kbuild", "GNUmakefile", "makefile")
        if overrides_makefile and posixpath.join(directory, "Makefile") in self.tracked:
            return True
        return bool(_IMPLICIT_INPUT.fullmatch(path)) and not path.endswith(BACKUP_SUFFIXES)

    def add_references(self, references: Iterable[Reference]) -> None:
        for reference in references:
            stem = get_stem(reference.pattern)
            if reference.kind is ReferenceKind.INCLUDE_DIRECTORY:
                self.add_include_directory(reference)
            elif reference.kind is ReferenceKind.SOURCE_SUFFIX:
                self.source_suffixes.add(reference.pattern)
            elif reference.kind is ReferenceKind.INCLUDE:
                if posixpath.basename(reference.pattern) in self.aliases_by_name:
                    self.references.append(reference)
            elif stem in self.stems or is_glob(stem):
                self.references.append(reference)

    def add_include_directory(self, option: Reference) -> None:
        is_architecture = option.referrer.startswith("arch/") and option.referrer.count("/") == 2
        is_global = is_architecture or is_global_makefile(option.referrer)
        makefile_directory = posixpath.dirname(option.referrer)
        for directory in option.directories:
            pattern = _join_path(directory, option.pattern)
            if pattern.startswith("*"):
                continue  # -I$(VARIABLE) would match every top-level directory
            # A makefile can compile another directory's files against its own headers.
            is_header_directory = not is_glob(pattern) and (
                "/include" in pattern or pattern.startswith(f"{makefile_directory}/")
            )
            scope = "" if is_global or is_header_directory else makefile_directory
            self.include_directories[scope].add(pattern)

    def include_alias(self, alias: str, kind: ReferenceKind) -> None:
        for path in self.aliases[alias] - self.included.keys():
            self.included[path] = file = self.read_untracked_file(path)
            self.changed_paths.add(path)
            if file:
                self.add_references(parse_file(path, file, kind))

    def read_untracked_file(self, path: str) -> File | None:
        """None if the file has been deleted since it was listed."""
        try:
            if (self.source_root / path).lstat().st_size > MAX_FILE_BYTES:
                raise InputError(
                    f"the untracked file {path}, which a build reads, "
                    f"is larger than {MAX_FILE_BYTES >> 20} MiB",
                    "Commit it, or remove the reference to it.",
                )
            return read_file(self.source_root / path)
        except FileNotFoundError:
            return None

    def include_referenced(self) -> bool:
        """Returns whether a file was added."""
        previous_count = len(self.included)
        for reference in self.references:  # include() appends to the list
            for alias in list(self.resolve_reference(reference)):
                self.include_alias(alias, reference.kind)
        return len(self.included) > previous_count

    def resolve_reference(self, reference: Reference) -> Iterator[str]:
        """The aliases that `reference` names."""
        if reference.kind is ReferenceKind.INCLUDE:
            for alias in self.aliases_by_name.get(posixpath.basename(reference.pattern), ()):
                if self.is_pending(alias) and self.is_include_target(reference, alias):
                    yield alias
            return
        for directory in reference.directories:
            path = _join_path(directory, reference.pattern)
            if reference.kind is ReferenceKind.DATA_DIRECTORY:
                if path in self.aliases_by_directory and path not in self.code_directories:
                    yield from self.list_directory(path)
            elif "/" not in path and directory and reference.referrer not in self.changed_paths:
                continue  # a computed ../ prefix that happens to reach the source root
            elif is_glob(path):
                yield from self.resolve_glob(reference, path)
            else:
                yield from self.aliases.keys() & self.list_source_paths(reference, path)

    def is_pending(self, alias: str) -> bool:
        return not self.aliases[alias] <= self.included.keys()

    def list_directory(self, directory: str) -> list[str]:
        aliases = self.aliases_by_directory.get(directory, ())
        return [alias for alias in aliases if not alias.endswith(BACKUP_SUFFIXES)]

    def resolve_glob(self, reference: Reference, pattern: str) -> Iterator[str]:
        prefix = _GLOB_SYNTAX.split(pattern)[0]
        is_changed_at_root = (
            reference.referrer in self.changed_paths and "/" not in reference.referrer
        )
        if not prefix and not is_changed_at_root:
            return  # it would match arbitrary top-level files
        if reference.referrer.startswith("tools/") and not prefix.startswith("tools/"):
            return  # such a glob lists headers to depend on, which are read only if included
        stem = get_stem(pattern)
        aliases = [
            alias
            for alias in self.list_directory(posixpath.dirname(prefix))
            if alias.startswith(prefix.partition(".")[0])
            and self.is_pending(alias)
            and (is_glob(stem) or f"/{stem}" in f"/{alias}")
        ]
        if aliases:
            for source_pattern in self.list_source_paths(reference, pattern):
                yield from (alias for alias in aliases if _match_glob(alias, source_pattern))

    def list_source_paths(self, reference: Reference, path: str) -> list[str]:
        """The files that make may read when it is asked for `path`."""
        paths = [path]
        if reference.kind is not ReferenceKind.MAKE_WORD or path.endswith("*"):
            return paths
        paths += [f"{path}/{name}" for name in _DIRECTORY_MAKEFILES]
        root, suffix = posixpath.splitext(path)
        if suffix in (".o", ".ko", ".s", ".so", ".dtb", ".dtbo"):
            # foo.asn1.o, foo.dtb.o and foo.lex.o have an intermediate suffix.
            for stem_path in {root, posixpath.splitext(root)[0]}:
                paths += [stem_path + source_suffix for source_suffix in self.source_suffixes]
        elif suffix:
            paths.append(f"{path}.S")
            if suffix in (".c", ".h", ".S"):
                generator_suffixes = self.source_suffixes - {".c", ".h", ".S", ".o"}
                paths += [root + source_suffix for source_suffix in generator_suffixes]
        elif "/" in path:
            paths += [f"{path}.c", f"{path}.rs"]  # a host program or a selftest
        return paths + [f"{each}_shipped" for each in paths]

    def is_include_target(self, reference: Reference, path: str) -> bool:
        """Whether `path` is `reference.pattern` in some directory of the include search path."""
        relative_path = posixpath.normpath(reference.pattern)
        if not f"/{path}".endswith("/" + re.sub(r"^(\.\./)+", "", relative_path)):
            return False
        ancestors = get_ancestors(reference.referrer)
        # kbuild adds -I$(src), the directory of the makefile, which may be any ancestor.
        directories = ancestors[:-1] or ancestors
        if "/" not in path and reference.referrer not in self.changed_paths:
            return _join_path(ancestors[0], relative_path) == path
        if any(_join_path(each, relative_path) == path for each in directories):
            return True
        if path == relative_path:
            return "/" in path  # .incbin, or -I$(srctree)
        directory = path.removesuffix(f"/{relative_path}")
        if _STANDARD_INCLUDE_DIRECTORY.fullmatch(directory):
            return True
        if any(directory in self.include_directories[scope] for scope in ancestors):
            return True
        patterns = [each for scope in ancestors for each in self.include_directories[scope]]
        if relative_path.startswith("../"):
            return any(_match_glob(path, _join_path(each, relative_path)) for each in patterns)
        return any(_match_glob(directory, each) for each in patterns)

    def include_unresolved(self) -> bool:
        """Match by name each reference that resolves to no file. Returns whether one was added.

        This covers paths and search paths that only make itself can compute.
        """
        previous_count = len(self.included)
        for reference in list(self.references):
            if reference.kind is ReferenceKind.DATA_DIRECTORY or is_glob(reference.pattern):
                continue
            aliases = [
                alias
                for alias in self.aliases_by_stem.get(get_stem(reference.pattern), ())
                if self.is_pending(alias) and self.matches_by_name(reference, alias)
            ]
            if aliases and not self.is_resolved(reference):
                for alias in aliases:
                    self.include_alias(alias, reference.kind)
        return len(self.included) > previous_count

    def matches_by_name(self, reference: Reference, alias: str) -> bool:
        is_include = reference.kind is ReferenceKind.INCLUDE
        directory = posixpath.dirname(reference.referrer)
        if is_include:
            directory = "/".join(directory.split("/")[:2])
        is_unrestricted = reference.referrer in self.changed_paths and (
            is_include or reference.has_unknown_prefix
        )
        if not is_unrestricted:
            is_searchable = is_include or reference.kind is ReferenceKind.MAKE_WORD
            if not is_searchable or "." not in reference.pattern:
                return False
            if not alias.startswith(f"{directory}/"):
                return False
        name = "/" + re.sub(r"^(\.\.?/)+", "", reference.pattern)
        return f"/{alias}".endswith(tuple(self.list_source_paths(reference, name)))

    def is_resolved(self, reference: Reference) -> bool:
        """Whether `reference` names a file that is part of the source already."""
        if reference.kind is ReferenceKind.INCLUDE:
            name = posixpath.basename(reference.pattern)
            paths = [*self.tracked_by_name.get(name, ()), *self.aliases_by_name.get(name, ())]
            return any(self.is_include_target(reference, path) for path in paths)
        return any(
            path in self.tracked or path in self.included
            for directory in reference.directories
            for path in self.list_source_paths(reference, _join_path(directory, reference.pattern))
        )

    @cached_property
    def tracked_by_name(self) -> dict[str, list[str]]:
        paths_by_name = defaultdict(list)
        for path in self.tracked:
            paths_by_name[posixpath.basename(path)].append(path)
        return paths_by_name

    @cached_property
    def code_directories(self) -> set[str]:
        """Directories with tracked code or any makefile below them. No command reads one whole."""
        paths = [path for path in self.tracked if path.endswith((".c", ".h", "/Makefile"))]
        paths += [path for path in self.untracked if path.endswith(("/Makefile", "/Kbuild"))]
        representatives = {posixpath.dirname(path): path for path in paths}.values()
        return {directory for path in representatives for directory in get_ancestors(path)}
