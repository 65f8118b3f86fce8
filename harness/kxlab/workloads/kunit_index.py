"""The files of a tree that define KUnit suites. The index of a snapshot is cached."""

import re
from collections.abc import Iterable
from posixpath import basename

from kxlab.model.base import Record
from kxlab.model.language import get_code_lines
from kxlab.source.search.kernel_files import IDENTIFIER, is_kernel_file
from kxlab.source.store import Source, SourceStore

_INDEX_VERSION = 1
_TEST_PATH = re.compile(r"test|kunit")
_SUITE_DEFINITION = re.compile(r"struct kunit_suite\s+[\w# ]+=\s*\{([^}]*)")
_SUITE_NAME = re.compile(r'\.name\s*=\s*"([^"]+)"\s*(?:,|$)')
_INCLUDE_OPERAND = re.compile(r'(?m)^\s*#\s*include\s*[<"]([^>"\n]+)')
_STRING_OR_MEMBER = re.compile(r'"(?:\\.|[^"\\\n])*"|(?:\.|->)\w+')


class SuiteFile(Record, frozen=True):
    path: str
    line_number: int  # of the first suite's definition
    suite_names: tuple[str, ...]  # "" for a name that is not a string literal
    identifiers: frozenset[str]  # without member names
    included_names: frozenset[str]  # base names


def has_test_name(path: str) -> bool:
    return bool(_TEST_PATH.search(path))


def list_included_names(text: str) -> frozenset[str]:
    return frozenset(map(basename, _INCLUDE_OPERAND.findall(text)))


def list_suite_files(source_store: SourceStore, source: Source) -> list[SuiteFile]:
    """A suite inside the code that it tests is listed only if `source.changes` has its file."""
    snapshot = Source(source.snapshot, source.snapshot)

    def index_snapshot() -> list[SuiteFile]:
        paths = filter(has_test_name, source_store.get_manifest(snapshot))
        return parse_suite_files(source_store, snapshot, paths)

    key = "kunit suite files", _INDEX_VERSION, source.snapshot
    indexed = source_store.cache.get_or_compute("listings", key, list[SuiteFile], index_snapshot)
    unchanged = [file for file in indexed if file.path not in source.changes]
    return unchanged + parse_suite_files(source_store, source, source.changes)


def parse_suite_files(
    source_store: SourceStore, source: Source, paths: Iterable[str]
) -> list[SuiteFile]:
    """Those of `paths` that define a suite."""
    files = []
    for path in filter(is_kernel_file, paths):
        text = source_store.read_text(source, path)
        code = "\n".join(get_code_lines(path, text)) if "kunit_suite" in text else ""
        if definitions := list(_SUITE_DEFINITION.finditer(code)):
            names = (_SUITE_NAME.search(definition[1]) for definition in definitions)
            files.append(
                SuiteFile(
                    path,
                    code.count("\n", 0, definitions[0].start()) + 1,
                    tuple(name[1] if name else "" for name in names),
                    frozenset(IDENTIFIER.findall(_STRING_OR_MEMBER.sub(" ", code))),
                    list_included_names(code),
                )
            )
    return files
