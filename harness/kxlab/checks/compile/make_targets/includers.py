"""Guesses which files include a file, in directories that are not kernel code."""

import re
from collections import defaultdict
from collections.abc import Iterator
from posixpath import basename, dirname, normpath

from kxlab.source.store import Source, SourceStore

_INDEXED_FILE = re.compile(r".+(\.([chS]|cc|cpp|dts[io]?)|/Build)")
_DIRECTIVE = re.compile(r'(?m)^[ \t]*(?:#[ \t]*include|/include/)[ \t]*[<"]([^>"\n]+)')
# A Build file of tools/ has a rule for each source that it takes from another directory.
_BORROWED_SOURCE = re.compile(r"\.\./([\w/-]+\.c)\b")


class IncluderIndex:
    """The include directives of the files whose path starts with a match of the regex `scope`."""

    def __init__(self, source_store: SourceStore, source: Source, scope: str) -> None:
        snapshot = Source(source.snapshot, source.snapshot)

        def parse_files(tree: Source, paths: list[str]) -> dict[str, list[str]]:
            return {
                path: _parse_operands(path, source_store.read_text(tree, path))
                for path in paths
                if re.match(scope, path) and _INDEXED_FILE.fullmatch(path)
            }

        self._operands = source_store.cache.get_or_compute(
            "listings",
            ("include directives", source.snapshot, scope),
            dict[str, list[str]],
            lambda: parse_files(snapshot, list(source_store.get_manifest(snapshot))),
        ) | parse_files(source, list(source.changes))
        self._directives: dict[str, list[tuple[str, str]]] = defaultdict(list)
        for path, operands in sorted(self._operands.items()):
            for operand in operands:
                self._directives[basename(operand)].append((path, operand))

    def list_includers(self, path: str) -> list[str]:
        """The transitive includers of `path`, in breadth-first order."""
        queue, visited = [path], {path}
        for included_path in queue:
            for includer in self._find_direct_includers(included_path):
                if includer not in visited:
                    visited.add(includer)
                    queue.append(includer)
        return queue[1:]

    def _find_direct_includers(self, path: str) -> Iterator[str]:
        # scripts/dtc/include-prefixes/ARCH is a link to arch/ARCH/boot/dts.
        search_path = "/" + path.replace("/boot/dts/", "/")
        for includer, operand in self._directives.get(basename(path), ()):
            sibling = normpath(f"{dirname(includer)}/{operand}")
            if sibling == path or (
                sibling not in self._operands and search_path.endswith(f"/{operand}")
            ):
                yield includer


def _parse_operands(path: str, text: str) -> list[str]:
    return (_BORROWED_SOURCE if path.endswith("/Build") else _DIRECTIVE).findall(text)
