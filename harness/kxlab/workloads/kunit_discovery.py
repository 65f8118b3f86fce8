"""Finds the KUnit suites that cover a change, from the text of the sources."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import IntEnum, auto
from functools import partial
from pathlib import PurePosixPath
from posixpath import basename, dirname

from kxlab.model.base import Sides
from kxlab.source.kbuild import makefiles
from kxlab.source.search.affected_names import PublicNames, find_public_names
from kxlab.source.search.kernel_files import is_kernel_file
from kxlab.source.store import Source, SourceStore
from kxlab.workloads import kunit_index
from kxlab.workloads.kunit_index import SuiteFile

# A name that more suite files use, such as kfree, is their infrastructure and not their subject.
_MAX_NEIGHBOUR_USERS, _MAX_DISTANT_USERS = 8, 3
# From a changed definition to a name that a suite in another directory uses.
_MAX_CALL_DISTANCE = 2
_TEST_DIRECTORY = re.compile(r"/(tests?|kunit_tests?)$")
_TEST_WORDS = frozenset(("test", "tests", "kunit"))


class Relation(IntEnum):
    """How a suite relates to a changed file, in descending order of relevance."""

    SAME_UNIT = auto()  # they are the same file, or one includes the other
    SAME_STEM = auto()  # as lib/sort.c and lib/test_sort.c
    NEIGHBOUR = auto()  # it uses an affected name, and is in the same directory or in its tests/
    SAME_OPTION = auto()  # it tests DIRECTORY/DIRECTORY.c, which is always built with the file
    USER = auto()  # it calls an affected function


@dataclass(frozen=True)
class SuiteMatch:
    file: SuiteFile
    relation: Relation
    changed_path: str


def find_suites(
    source_store: SourceStore, sources: Sides[Source], changed_paths: Collection[str]
) -> list[SuiteMatch]:
    """The best match for each of patched's suite files that has one, the most relevant first."""
    paths = sorted(filter(is_kernel_file, changed_paths))
    if not paths:
        return []
    indexed_files = kunit_index.list_suite_files(source_store, sources.patched)
    changed_files = kunit_index.parse_suite_files(source_store, sources.patched, paths)
    files = list({file.path: file for file in indexed_files + changed_files}.values())
    if not files:
        return []
    user_counts = Counter(name for file in files for name in file.identifiers)
    read_file = partial(source_store.read_text, sources.patched)
    matches = []
    for path in paths:
        changed_file = _ChangedFile(
            path,
            find_public_names(source_store, sources, path),
            kunit_index.list_included_names(read_file(path)),
            read_file,
        )
        for file in files:
            if relation := _find_relation(file, changed_file, user_counts):
                matches.append(SuiteMatch(file, relation, path))
    best_matches: dict[str, SuiteMatch] = {}
    for match in sorted(matches, key=lambda each: (each.relation, each.file.path)):
        best_matches.setdefault(match.file.path, match)
    return list(best_matches.values())


def select_test_paths(changed_paths: Collection[str], files: Sequence[SuiteFile]) -> list[str]:
    """Those of `changed_paths` that are one of `files` or a helper of one, and only test code."""
    suite_paths = {file.path for file in files}
    directories = set(filter(_TEST_DIRECTORY.search, map(dirname, suite_paths)))
    return [
        path
        for path in filter(is_kernel_file, changed_paths)
        if (path in suite_paths and kunit_index.has_test_name(path)) or dirname(path) in directories
    ]


@dataclass(frozen=True)
class _ChangedFile:
    path: str
    names: PublicNames
    included_names: frozenset[str]
    read_file: makefiles.FileReader

    def is_built_with_main_file(self) -> bool:
        """Whether the Makefile builds this file and DIRECTORY/DIRECTORY.c under one condition."""
        directory = dirname(self.path)
        paths = self.path, f"{directory}/{basename(directory)}.c"
        if not self.path.endswith(".c") or not self.read_file(paths[1]):
            return False
        return len({makefiles.get_build_condition(path, self.read_file) for path in paths}) == 1


def _find_relation(
    file: SuiteFile, changed: _ChangedFile, user_counts: Counter[str]
) -> Relation | None:
    is_neighbour = _get_subject_directory(file.path) == _get_subject_directory(changed.path)
    is_included = basename(file.path) in changed.included_names
    includes_source = changed.path.endswith(".c") and basename(changed.path) in file.included_names
    if file.path == changed.path or (is_neighbour and (is_included or includes_source)):
        return Relation.SAME_UNIT
    if _get_subject_words(file.path) == _get_subject_words(changed.path) and (
        is_neighbour or not file.identifiers.isdisjoint(changed.names.defined)
    ):
        return Relation.SAME_STEM
    used_names = file.identifiers & changed.names.distances.keys()
    if is_neighbour and any(user_counts[name] <= _MAX_NEIGHBOUR_USERS for name in used_names):
        return Relation.NEIGHBOUR
    tests_directory = _get_subject_words(file.path) == [basename(dirname(changed.path))]
    if is_neighbour and tests_directory and changed.is_built_with_main_file():
        return Relation.SAME_OPTION
    if any(
        user_counts[name] <= _MAX_DISTANT_USERS
        and changed.names.distances[name] <= _MAX_CALL_DISTANCE
        for name in used_names & changed.names.functions
    ) and not _is_private(changed.path, file):
        return Relation.USER
    return None


def _is_private(path: str, file: SuiteFile) -> bool:
    """Whether `path` is a header that `file` cannot see, so that an equal name is a coincidence."""
    is_shared = "include/" in path or basename(path) in file.included_names
    return path.endswith(".h") and not is_shared


def _get_subject_directory(path: str) -> str:
    return _TEST_DIRECTORY.sub("", dirname(path))


def _get_subject_words(path: str) -> list[str]:
    """The words of the file's stem, without those that mark a test."""
    words = re.split(r"[-_]", PurePosixPath(path).stem)
    return [word for word in words if word not in _TEST_WORDS] or [basename(dirname(path))]
