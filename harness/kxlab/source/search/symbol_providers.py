"""Where the text of a tree exports or defines a symbol. Only a compiler can confirm a site."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property, lru_cache, partial
from posixpath import basename
from weakref import WeakKeyDictionary

from kxlab.model.language import get_code_lines
from kxlab.source.kbuild import makefiles
from kxlab.source.kbuild.conditions import TRUE, Condition, require_all
from kxlab.source.kbuild.preprocessor import Region, parse_conditionals
from kxlab.source.search.include_graph import IncludeGraph
from kxlab.source.search.kernel_files import grep_snapshot, read_changed_files
from kxlab.source.search.tree_search import find_files_with_words
from kxlab.source.store import Source, SourceStore

_INDEX_VERSION = 1
_MAX_INCLUDE_DEPTH = 2
_MAX_INCLUDER_COUNT = 20
_MAX_DECLARATION_LENGTH = 2000

_EXPORT = re.compile(r"EXPORT_(?:PER_CPU_)?SYMBOL(\w*)\(\s*(\w+)\s*(?:,\s*([^()]*))?\)")
_GREP_PATTERN = r"EXPORT_(?:PER_CPU_)?SYMBOL\w*\(\s*\K\w+(?=\s*[,)])"
_TRACEPOINT_PREFIX = "__tracepoint_"
_EVENT_MACRO = r"(?:(?:TRACE_EVENT|DECLARE_TRACE)\w*\(|DEFINE_EVENT\w*\(\s*\w+,)"
_PLAIN_EXPORT_SUFFIXES = ("", "_GPL", "_NS", "_NS_GPL")
_PARENTHESES = re.compile(r"\([^()]*\)")
_MACRO_CALL = re.compile(r"\s*\w+\(|.*\b[A-Z][A-Z0-9_]+\(", re.DOTALL)
_REGISTRATION_MACRO = re.compile(r"\s*(EXPORT_|MODULE_|module_|NOKPROBE_|ALLOW_|\w+_initcall)")
_INIT_ATTRIBUTE = re.compile(r"\b__(mem)?(init|exit)|\b__section\b|\b__\w+_(init|exit)(data)?\s")
_ALIAS_ATTRIBUTE = re.compile(r"\b(__)?alias(__)?\s*\(")
_ASSEMBLY_INIT_SECTION = re.compile(r"__INIT|\.(init|exit)\.")
_FUNCTION_OR_MACRO_START = re.compile(r"(?:#\s*define\s+|\w[^(]*?\b|)(\w+)\((?!\d)")


class SiteKind(Enum):
    EXPORT = auto()
    DEFINITION = auto()
    STATIC_DEFINITION = auto()
    MACRO_ARGUMENT = auto()  # of a macro or an assembler statement, which may define it
    DECLARATION = auto()
    LINKER_SCRIPT = auto()


@dataclass(frozen=True)
class Site:
    kind: SiteKind
    path: str  # the file to compile, which is an includer if the text is in an included file
    condition: Condition = TRUE  # of the enclosing #if directives
    may_be_init: bool = False  # whether the symbol may be in an init or exit section
    is_gpl_only: bool = False
    namespace: str | None = ""  # of an export; None if the text does not determine it


class _SiteCache:
    """What has been read from one source, shared by all targets."""

    def __init__(self) -> None:
        self.export_paths: dict[str, list[str]] | None = None
        self.exports: dict[str, list[Site]] = {}
        self.definitions: dict[str, list[Site]] = {}


_site_caches: WeakKeyDictionary[SourceStore, dict[str, _SiteCache]] = WeakKeyDictionary()


class ProviderSearch:
    """Finds sites in the files of every architecture, regardless of the config."""

    def __init__(self, source_store: SourceStore, source: Source) -> None:
        self._source_store, self._source = source_store, source
        self._read_file = partial(source_store.read_text, source)
        self._cache = _site_caches.setdefault(source_store, {}).setdefault(source.id, _SiteCache())

    def find_exports(self, name: str) -> list[Site]:
        """The EXPORT_SYMBOL lines that name `name`. They come from an index, so this is cheap."""
        if name not in self._cache.exports:
            self._cache.exports[name] = [
                compiled_site
                for path in self._get_export_paths().get(name, ())
                for site in self._parse_exports(name, path)
                for compiled_site in self._resolve_includers(site)
            ]
        return self._cache.exports[name]

    def find_definitions(self, names: Collection[str]) -> dict[str, list[Site]]:
        """The sites of each name other than exports. New names cost one search of the tree."""
        definitions = self._cache.definitions
        uncached_names = [name for name in names if name not in definitions]
        words = {name: name.removeprefix(_TRACEPOINT_PREFIX) for name in uncached_names}
        mentions = self.find_mentions(set(words.values()))
        for name, word in words.items():
            parse_sites = _parse_definitions if word == name else self._parse_tracepoint
            definitions[name] = [
                compiled_site
                for path in mentions[word]
                for site in parse_sites(word, path, self._read_file(path))
                for compiled_site in self._resolve_includers(site)
            ]
        return {name: definitions[name] for name in names}

    def find_mentions(self, names: Collection[str]) -> dict[str, list[str]]:
        return find_files_with_words(self._source_store, self._source, names) if names else {}

    def find_users(self, names: Collection[str]) -> dict[str, list[str]]:
        """The .c and .S files that use each name, or a header's function or macro that uses it."""
        words = {name: name.replace(_TRACEPOINT_PREFIX, "trace_") for name in names}
        mentions = self.find_mentions(set(words.values()))
        wrappers = {
            word: {
                wrapper
                for path in paths
                if path.endswith(".h")
                for wrapper in _find_wrappers(word, self._read_file(path))
            }
            for word, paths in mentions.items()
        }
        mentions |= self.find_mentions(set().union(*wrappers.values()))
        return {
            name: [
                path
                for each in (word, *sorted(wrappers[word]))
                for path in mentions[each]
                if not path.endswith(".h")
            ]
            for name, word in words.items()
        }

    @cached_property
    def _include_graph(self) -> IncludeGraph:
        return IncludeGraph(self._source_store, self._source)

    def _get_export_paths(self) -> dict[str, list[str]]:
        if self._cache.export_paths is None:
            snapshot = self._source.snapshot
            paths_by_name = self._source_store.cache.get_or_compute(
                "export-index",
                (_INDEX_VERSION, snapshot),
                dict[str, list[str]],
                partial(_index_exports, self._source_store, snapshot),
            )
            # An export that a changed file lost stays in the index, and is not found in its text.
            for path, text in read_changed_files(self._source).items():
                for match in _EXPORT.finditer(text):
                    if path not in (paths := paths_by_name.setdefault(match[2], [])):
                        paths.append(path)
            self._cache.export_paths = paths_by_name
        return self._cache.export_paths

    def _parse_exports(self, name: str, path: str) -> Iterator[Site]:
        file = _parse_file(self._read_file(path))
        for match in file.exports.get(name, ()):
            namespace: str | None = (match[3] or "").strip('" \t\n')
            if match[1] not in _PLAIN_EXPORT_SUFFIXES or (
                not namespace and self._may_set_default_namespace(path, file.code)
            ):
                namespace = None
            yield Site(
                SiteKind.EXPORT,
                path,
                file.get_condition(file.get_line_index(match.start())),
                is_gpl_only="GPL" in match[1],
                namespace=namespace,
            )

    def _parse_tracepoint(self, event: str, path: str, text: str) -> Iterator[Site]:
        """The file that includes an event's header after CREATE_TRACE_POINTS defines it."""
        if re.search(rf"EXPORT_TRACEPOINT_SYMBOL\w*\(\s*{event}\s*\)", text):
            yield Site(SiteKind.MACRO_ARGUMENT, path)
        if path.endswith(".h") and re.search(rf"{_EVENT_MACRO}\s*{event}\s*,", text):
            for includer, line_number in self._include_graph.list_includers(path):
                lines = self._read_file(includer).split("\n")[:line_number]
                if any(line.startswith("#define CREATE_TRACE_POINTS") for line in lines):
                    file = _parse_file(self._read_file(includer))
                    yield Site(SiteKind.DEFINITION, includer, file.get_condition(line_number - 1))

    def _may_set_default_namespace(self, path: str, code: str) -> bool:
        parts = path.split("/")
        makefile_texts = (
            self._read_file("/".join([*parts[:depth], name]))
            for depth in range(1, len(parts))
            for name in ("Makefile", "Kbuild")
        )
        return any("DEFAULT_SYMBOL_NAMESPACE" in text for text in (code, *makefile_texts))

    def _resolve_includers(self, site: Site, depth: int = 0) -> Iterator[Site]:
        """`site` itself and, if no Makefile lists its file, a site in each includer."""
        if site.kind in (SiteKind.DECLARATION, SiteKind.LINKER_SCRIPT):
            yield site
            return
        if not site.path.endswith(".h"):
            yield site
            if makefiles.has_object_rule(site.path, self._read_file):
                return
        includers = self._include_graph.list_includers(site.path)
        if depth < _MAX_INCLUDE_DEPTH and len(includers) <= _MAX_INCLUDER_COUNT:
            for path, line_number in includers:
                guard = _parse_file(self._read_file(path)).get_condition(line_number - 1)
                outer_site = replace(site, path=path, condition=require_all(guard, site.condition))
                yield from self._resolve_includers(outer_site, depth + 1)


class _ParsedFile:
    def __init__(self, text: str) -> None:
        self.code = "\n".join(get_code_lines("file.c", text))

    @cached_property
    def exports(self) -> dict[str, list[re.Match[str]]]:
        matches: dict[str, list[re.Match[str]]] = {}
        for match in _EXPORT.finditer(self.code):
            matches.setdefault(match[2], []).append(match)
        return matches

    def get_line_index(self, offset: int) -> int:
        return self.code.count("\n", 0, offset)

    def get_condition(self, line_index: int) -> Condition:
        return require_all(*(region.condition for region in self._regions[line_index]))

    @cached_property
    def _regions(self) -> list[tuple[Region, ...]]:
        return parse_conditionals(self.code.split("\n"))[0]


_parse_file = lru_cache(128)(_ParsedFile)


def _index_exports(source_store: SourceStore, snapshot: str) -> dict[str, list[str]]:
    paths_by_name: dict[str, list[str]] = {}
    output = grep_snapshot(source_store, snapshot, ["-oP"], [_GREP_PATTERN])
    for line in sorted(set(output.split("\n"))):
        path, separator, name = line.partition("\0")
        if separator:
            paths_by_name.setdefault(name, []).append(path)
    return paths_by_name


def _find_word(word: str, text: str) -> Iterator[re.Match[str]]:
    # A pattern that starts with a literal is searched much faster than one that starts with \b.
    return re.finditer(rf"{word}\b(?<!\w{word})", text)


def _get_line_start(text: str, offset: int) -> int:
    return text.rfind("\n", 0, offset) + 1


def _parse_definitions(name: str, path: str, text: str) -> Iterator[Site]:
    if basename(path).startswith("vmlinux") and ".lds" in path:
        yield Site(SiteKind.LINKER_SCRIPT, path)
        return
    classify = _classify_assembly_mention if path.endswith(".S") else _classify_c_mention
    # Most files only call the symbol, and are not worth stripping of comments.
    if not any(classify(text, match) for match in _find_word(name, text)):
        return
    file = _parse_file(text)
    for match in _find_word(name, file.code):
        if not (classification := classify(file.code, match)):
            continue
        kind, may_be_init = classification
        if kind is SiteKind.DECLARATION:
            yield Site(kind, path, may_be_init=may_be_init)
        elif kind is SiteKind.DEFINITION or not path.endswith(".h"):
            condition = file.get_condition(file.get_line_index(match.start()))
            yield Site(kind, path, condition, may_be_init)


def _classify_assembly_mention(code: str, match: re.Match[str]) -> tuple[SiteKind, bool]:
    prefix = code[_get_line_start(code, match.start()) : match.start()].strip()
    is_label = not prefix and code.startswith(":", match.end())
    if is_label or re.fullmatch(r"(SYM_\w+_START(_NOALIGN|_WEAK)?|ENTRY|_?GLOBAL)\(", prefix):
        return SiteKind.DEFINITION, bool(_ASSEMBLY_INIT_SECTION.search(code))
    return SiteKind.MACRO_ARGUMENT, True


def _classify_c_mention(code: str, match: re.Match[str]) -> tuple[SiteKind, bool] | None:
    """The kind of a mention at file scope, and whether it may place the symbol in an init section.

    In the kernel's coding style, only a statement at file scope starts in the first column.
    """
    line_start = _get_line_start(code, match.start())
    prefix = code[line_start : match.start()]
    suffix = code[match.end() : match.end() + _MAX_DECLARATION_LENGTH]
    if '"' in prefix:
        is_assembly_label = suffix.startswith(":") and prefix.endswith(('"', "\\n", "\\t"))
        is_global = re.search(r"\.globa?l\s+$", prefix)
        return (SiteKind.MACRO_ARGUMENT, True) if is_assembly_label or is_global else None
    if not re.match(r"[\w}]", code[line_start]):
        return None
    previous_line = code[_get_line_start(code, max(line_start - 1, 0)) : line_start]
    if re.fullmatch(r"\w[\w *]*\n", previous_line):
        prefix = previous_line + prefix
    specifiers = _PARENTHESES.sub("", _PARENTHESES.sub("", prefix))
    keywords = set(re.findall(r"\w+", specifiers))
    if "(" in specifiers and not re.fullmatch(r"[^(]*\(\s*\*[\w\s]*", specifiers):
        is_macro = _MACRO_CALL.match(specifiers) and not _REGISTRATION_MACRO.match(specifiers)
        is_global_macro = is_macro and keywords.isdisjoint(("static", "extern"))
        return (SiteKind.MACRO_ARGUMENT, True) if is_global_macro else None
    is_type_name = re.search(r"\b(struct|union|enum)\s+$", specifiers) or "typedef" in keywords
    if is_type_name or "=" in specifiers or suffix.startswith(":"):
        return None
    terminator = re.search(r"[{;=]|\Z", suffix)
    assert terminator
    declaration = f"{prefix} {suffix[: terminator.start()]}"
    may_be_init = bool(_INIT_ATTRIBUTE.search(declaration))
    if _ALIAS_ATTRIBUTE.search(declaration) and "static" not in keywords:
        return SiteKind.DEFINITION, True
    is_prototype = suffix.lstrip().startswith("(") and terminator[0] != "{"
    if is_prototype or "extern" in keywords:
        return SiteKind.DECLARATION, may_be_init
    if not keywords.isdisjoint(("static", "STATIC")):
        return SiteKind.STATIC_DEFINITION, may_be_init
    return SiteKind.DEFINITION, may_be_init


def _find_wrappers(name: str, text: str) -> Iterator[str]:
    """The inline functions and macros of a header whose bodies mention `name`."""
    lines = _parse_file(text).code.split("\n")
    enclosing_name = ""
    for line in lines:
        if start := _FUNCTION_OR_MACRO_START.match(line):
            enclosing_name = start[1]
        elif re.match(r"}|\w|#\s*define", line):
            enclosing_name = ""
        if enclosing_name not in ("", name) and name in line and any(_find_word(name, line)):
            yield enclosing_name
