"""Finds the files that are prose by their path and that a build reads nevertheless."""

import re
from collections.abc import Collection, Sequence
from functools import partial
from posixpath import basename, dirname

from msgspec.structs import replace

from kxlab.model.change import Hunk
from kxlab.model.language import Language, detect_language, get_code_lines
from kxlab.source.build_inputs.references import is_kconfig
from kxlab.source.kbuild.makefile_references import is_makefile
from kxlab.source.kbuild.makefiles import is_directory_listed
from kxlab.source.store import Source, SourceStore

# Searching the tree takes seconds, so it is not done for the usual documentation formats.
_INCLUDABLE_PATH = re.compile(r"Documentation/(?!ABI/).*(?<!\.rst)(?<!\.yaml)")
_INCLUDE_DIRECTIVE = r"(?m)^\s*(#\s*include|[-s]?include|o?r?source)\b.*{}|\.incbin\b.*{}"


def mark_referenced_prose(
    hunks: Sequence[Hunk], fragments: Collection[str], source: Source, source_store: SourceStore
) -> tuple[Hunk, ...]:
    """`hunks`, with no exemption for a file in `fragments`, a link's target or an included file."""
    prose_paths = {hunk.path for hunk in hunks if detect_language(hunk.path) is Language.PROSE}
    if not prose_paths:
        return tuple(hunks)
    links = source_store.get_symlinks(source)
    kconfig_links = [link for link in links if detect_language(link) is Language.KCONFIG]
    config_paths = _follow_links([*fragments, *kconfig_links], links)
    code_links = [link for link in links if detect_language(link) is not Language.PROSE]
    code_paths = _follow_links(code_links, links) & prose_paths
    build_paths = {path for path in prose_paths if find_build_includers(path, source, source_store)}
    other_paths = prose_paths - config_paths - build_paths
    code_paths |= {path for path in other_paths if _is_included_by_c(path, source, source_store)}

    def mark_hunk(hunk: Hunk) -> Hunk:
        if hunk.path in (prose_paths & config_paths) | build_paths:
            changed_text = "\n".join(
                text for sign in "+-" for _, text in hunk.get_changed_lines(sign)
            )
            only_comments = not "".join(get_code_lines("Makefile", changed_text)).strip()
            # In a makefile, a comment can end a continued line.
            is_continued = any(line.endswith("\\") for line in hunk.lines)
            return replace(hunk, exempt=bool(hunk.lines) and only_comments and not is_continued)
        return replace(hunk, exempt=False) if hunk.path in code_paths else hunk

    return tuple(map(mark_hunk, hunks))


def _follow_links(paths: Collection[str], links: dict[str, str]) -> set[str]:
    reachable_paths = set(paths)
    while targets := {links[path] for path in reachable_paths & links.keys()} - reachable_paths:
        reachable_paths |= targets
    return reachable_paths


def find_build_includers(
    path: str, source: Source, source_store: SourceStore, visited: frozenset[str] = frozenset()
) -> list[str]:
    """The makefiles and Kconfig files through which a build reads the prose file `path`.

    A directory's makefile that kbuild descends into is its own includer.
    """
    if detect_language(path) is not Language.PROSE or not _INCLUDABLE_PATH.fullmatch(path):
        return []
    is_directory_makefile = basename(path) in ("Makefile", "Kbuild")
    if is_directory_makefile and is_directory_listed(
        dirname(path), partial(source_store.read_text, source)
    ):
        return [path]
    candidates = [
        name
        for name in source_store.get_manifest(source).keys() - visited
        if is_makefile(name) or is_kconfig(name)
    ]
    siblings = [name for name in candidates if dirname(name) == dirname(path)]
    includers = _find_includers(path, candidates, source, source_store)
    includers += _find_includers(basename(path), siblings, source, source_store)
    return [
        name
        for name in includers
        if detect_language(name) is not Language.PROSE
        or find_build_includers(name, source, source_store, visited | {path})
    ]


def _is_included_by_c(path: str, source: Source, source_store: SourceStore) -> bool:
    if not _INCLUDABLE_PATH.fullmatch(path):
        return False
    candidates = [
        name for name in source_store.get_manifest(source) if detect_language(name) is Language.C
    ]
    return bool(_find_includers(path, candidates, source, source_store))


def _find_includers(
    operand: str, candidates: Collection[str], source: Source, source_store: SourceStore
) -> list[str]:
    directive = re.compile(_INCLUDE_DIRECTIVE.replace("{}", re.escape(operand)))
    matching_paths = source_store.find_files_with_word(source, operand, candidates)
    return [
        name for name in matching_paths if directive.search(source_store.read_text(source, name))
    ]
