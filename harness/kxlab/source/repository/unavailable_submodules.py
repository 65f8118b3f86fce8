"""Submodules whose commit was not fetched. One is omitted only if no build can read it."""

import posixpath
from collections.abc import Iterator
from fnmatch import fnmatchcase

from kxlab.errors import InputError
from kxlab.model.base import Sides
from kxlab.model.language import Language, detect_language
from kxlab.source.build_inputs.reference_index import find_references
from kxlab.source.store import Source, SourceStore

# The only file in the directory of an omitted submodule. It contains the submodule's commit id.
PLACEHOLDER_NAME = ".kxlab-unavailable-submodule"

# kbuild searches these directories without naming their subdirectories.
_SEARCHED_DIRECTORIES = ("include/", "arch/", "scripts/", "tools/testing/selftests/")


class SubmoduleUnavailableError(InputError):
    def __init__(self, path: str, commit: str, reason: str = "") -> None:
        super().__init__(
            f"commit {commit[:12]} of the submodule {path} is not available{reason}",
            "Run `git submodule update --init --recursive`, and fetch that commit there.",
        )
        self.path, self.commit = path, commit


def check_omitted_submodules(sources: Sides[Source], source_store: SourceStore) -> None:
    """Raise SubmoduleUnavailableError if an omitted submodule can affect the verdict."""
    for _, source in sources.items():
        for placeholder in source.changes:
            path, name = posixpath.split(placeholder)
            if name != PLACEHOLDER_NAME:
                continue
            commit = source_store.read_text(source, placeholder)
            changed_paths = source_store.get_changed_paths(sources.base, sources.patched)
            if any(f"{each}/".startswith(f"{path}/") for each in changed_paths):
                raise SubmoduleUnavailableError(path, commit, ", and the change modifies it")
            if reader := next(_find_possible_readers(path, source, source_store), None):
                raise SubmoduleUnavailableError(path, commit, f", and {reader} may read it")


def _find_possible_readers(path: str, source: Source, source_store: SourceStore) -> Iterator[str]:
    """The files that name the directory `path`, or have a glob that matches below it."""
    if path.startswith(_SEARCHED_DIRECTORIES):
        yield "kbuild"
    components = path.split("/")
    name = components[-1]
    yield from (
        link
        for link, target in source_store.get_symlinks(source).items()
        if name in target.split("/")
    )
    code_paths = [
        each
        for each in source_store.get_manifest(source)
        if detect_language(each) is not Language.PROSE
    ]
    yield from source_store.find_files_with_word(source, name, code_paths)
    yield from source_store.find_files_with_word(source, f"-I{name}", code_paths)
    for reference in find_references(source, ("Makefile", "Kbuild", "Kconfig"), source_store):
        for directory in reference.directories:
            pattern = posixpath.normpath(posixpath.join(directory, reference.pattern)).split("/")
            if len(pattern) > len(components) and all(
                map(fnmatchcase, components, pattern, strict=False)
            ):
                yield reference.referrer
