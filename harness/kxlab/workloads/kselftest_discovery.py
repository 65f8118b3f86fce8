"""Finds the kselftest programs that cover a change, among those in rootfs/kselftests.toml."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from fnmatch import fnmatchcase
from posixpath import dirname

from kxlab.guest.userland_compiler import SELFTESTS_DIRECTORY
from kxlab.model.base import Sides
from kxlab.source.store import Source, SourceStore
from kxlab.workloads import kselftest

_MAIN_FUNCTION = re.compile(r"\bmain\s*\(|\bTEST_HARNESS_MAIN\b")
# What a kselftest's build can read of a change.
_BUILD_INPUT = re.compile(
    rf"{SELFTESTS_DIRECTORY}/|tools/(arch|include)/|(arch/[^/]+/)?include/uapi/|.*\.tbl$"
)


@dataclass(frozen=True)
class Program:
    collection: str
    directory: str  # below tools/testing/selftests
    name: str

    @property
    def source_path(self) -> str:
        return f"{SELFTESTS_DIRECTORY}/{self.directory}/{self.name}.c"


def find_programs(
    source_store: SourceStore, sources: Sides[Source], changed_paths: Collection[str]
) -> list[Program]:
    """The quick programs of each collection that covers or has a changed file, and its new ones."""
    programs = []
    for name in kselftest.load_collections():
        collection = kselftest.get_collection(name)
        directory = f"{SELFTESTS_DIRECTORY}/{collection.directory}"
        own_paths = [path for path in changed_paths if dirname(path) == directory]
        is_covered = any(
            fnmatchcase(path, glob) for glob in collection.covered_paths for path in changed_paths
        )
        if not (collection.quick_programs and (is_covered or own_paths)):
            continue
        new_names = [
            path.removeprefix(f"{directory}/").removesuffix(".c")
            for path in own_paths
            if path.endswith(".c")
            and not source_store.get_file(sources.base, path)
            and _MAIN_FUNCTION.search(source_store.read_text(sources.patched, path))
        ]
        for program_name in dict.fromkeys((*collection.quick_programs, *new_names)):
            program = Program(name, collection.directory, program_name)
            if source_store.get_file(sources.patched, program.source_path):
                programs.append(program)
    return programs


def derive_test_source(source_store: SourceStore, sources: Sides[Source]) -> Source:
    """Base with patched's kselftests, and with the headers that those may need.

    It is base itself unless a kselftest changed, so that edits to the kernel recompile no test.
    """
    paths = source_store.get_changed_paths(sources.base, sources.patched)
    if not any(path.startswith(f"{SELFTESTS_DIRECTORY}/") for path in paths):
        return sources.base
    changes = {
        path: source_store.get_file(sources.patched, path)
        for path in filter(_BUILD_INPUT.match, paths)
    }
    return source_store.derive_source(sources.base, changes)
