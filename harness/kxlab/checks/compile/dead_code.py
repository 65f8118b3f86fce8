"""Finds code that only an edit to a macro would enable, such as that under #ifdef DEBUG."""

import re
from functools import cache, partial
from posixpath import basename, dirname

from kxlab.checks.compile.code_blocks import CodeBlock
from kxlab.model.language import get_code_lines
from kxlab.source.kbuild.preprocessor import Region
from kxlab.source.search.tree_search import find_files_with_words
from kxlab.source.store import Source, SourceStore

_MAX_FILES_WITH_MACRO = 2000


def find_dead_region(
    source_store: SourceStore, source: Source, block: CodeBlock, is_included: bool
) -> Region | None:
    """A region around `block` that the preprocessor drops under every config.

    `is_included` says whether another file includes that of `block`.
    """
    get_values = cache(partial(_find_macro_values, source_store, source, block.path, is_included))
    for region in block.regions:
        if region.resolve_macros(get_values).find_missing_options({}) is None:
            return region
    return None


def _find_macro_values(
    source_store: SourceStore, source: Source, user_path: str, is_included: bool, name: str
) -> set[int] | None:
    """The integers that the macro `name` can be defined as in the file at `user_path`.

    None if it has another definition, or if a Makefile defines it.
    """
    # An included file gets macros from any includer. Other files get them from headers.
    directory = dirname(user_path)
    paths = [
        path
        for path in find_files_with_words(source_store, source, [name])[name]
        if is_included
        or path == user_path
        or (path.endswith(".h") and _is_visible(path, directory))
    ]
    if len(paths) > _MAX_FILES_WITH_MACRO:
        return None
    definition = re.compile(rf"\s*#\s*define\s+{name}\b(.*)")
    replacements = {
        match[1].strip()
        for path in paths
        for line in get_code_lines(path, source_store.read_text(source, path))
        if (match := definition.match(line))
    }
    if not all(re.fullmatch(r"0|[1-9]\d{0,8}", text) for text in replacements):
        return None
    makefiles = [
        path
        for path in source_store.get_manifest(source)
        if basename(path).startswith(("Makefile", "Kbuild"))
        and (is_included or _is_visible(path, directory))
    ]
    if source_store.find_files_with_word(source, f"-D{name}", makefiles):
        return None
    return set(map(int, replacements))


def _is_visible(path: str, directory: str) -> bool:
    """Whether a header or a Makefile at `path` may apply to the source files in `directory`."""
    subsystem = "/".join(directory.split("/")[:3])
    return (
        path.startswith((f"{subsystem}/", "include/", "scripts/"))
        or f"{directory}/".startswith(f"{dirname(path)}/".lstrip("/"))
        or (path.startswith("arch/") and ("/include/" in path or path.count("/") == 2))
    )
