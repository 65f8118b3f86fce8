"""Where C files and Makefiles use or define names that start with CONFIG_."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache, cached_property

from kxlab import process
from kxlab.model.language import Language, detect_language, get_code_lines
from kxlab.source.kbuild.conditions import find_option_names
from kxlab.source.store import Source, SourceStore

_NAME = re.compile(r"(?:\b|(?<=-D))CONFIG_(\w+)")
_C_STRING = re.compile(r""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'""")
# Each of these patterns is matched against the text of the logical line that precedes a name.
_C_DEFINITION = re.compile(r"\s*(#\s*define|\.set|\.equ)\s+(\w+\([^)]*)?$")
_C_NOT_CODE = re.compile(r"\s*#\s*(error|warning|pragma|include|undef)\b")
_C_TEST = re.compile(
    r"\s*#\s*(el)?if(n?def)?\b|.*\b(IS_(ENABLED|BUILTIN|MODULE|REACHABLE)|defined)\s*\(\s*$"
)
_C_VALUE = re.compile(r"[^(]*(\breturn|[=\[+/|?<]|\s[-*&>])\s*$")
_MAKE_TEST = re.compile(r"(.*\$[({]|\s*(else\s+)?ifn?def\s+)$")
# These are matched against the text that follows a name.
_MAKE_ASSIGNMENT = re.compile(r"\s*[:+?]*=")
_CONCATENATION = re.compile(r"\s*##|[$%\\]\S")
_MAX_CONTEXT_LENGTH = 2000


class Role(Enum):
    DEFINITION = auto()  # a macro or its parameter, a -D flag, or an assignment in a Makefile
    TEST = auto()  # a use that is silently false or empty if the name is undefined
    VALUE = auto()  # an operand in a C expression
    OTHER = auto()  # such as an enumerator, or a macro argument that may be pasted to a prefix


@dataclass(frozen=True)
class Reference:
    name: str  # without CONFIG_
    path: str
    line_number: int
    role: Role


def is_kernel_code(path: str) -> bool:
    """Whether `path` is C or a Makefile, apart from host programs, which have their own macros."""
    language = detect_language(path)
    if path.startswith("tools/") or (path.startswith("scripts/") and language is Language.C):
        return False
    return language in (Language.C, Language.MAKE)


def parse_references(path: str, text: str) -> Iterator[Reference]:
    """The names outside comments and strings, apart from those that are concatenated."""
    is_c = detect_language(path) is Language.C
    preceding_text = ""  # of the same logical line
    for line_number, line in enumerate(get_code_lines(path, text), 1):
        if "CONFIG_" in line:
            line = _C_STRING.sub('""', line) if is_c else re.sub(r"(?<!\\)#.*", "", line)
            for match in _NAME.finditer(line):
                prefix = (preceding_text + line[: match.start()])[-_MAX_CONTEXT_LENGTH:]
                suffix = line[match.end() :]
                if prefix.rstrip().endswith("##") or _CONCATENATION.match(suffix):
                    continue
                role = _get_c_role(prefix) if is_c else _get_make_role(prefix, suffix)
                if role:
                    yield Reference(match[1], path, line_number, role)
        preceding_text = f"{preceding_text}{line[:-1]} " if line.endswith("\\") else ""


def _get_c_role(prefix: str) -> Role | None:
    if _C_NOT_CODE.match(prefix):
        return None
    if _C_DEFINITION.match(prefix):
        return Role.DEFINITION
    if _C_TEST.match(prefix):
        return Role.TEST
    return Role.VALUE if _C_VALUE.match(prefix) else Role.OTHER


def _get_make_role(prefix: str, suffix: str) -> Role | None:
    if _MAKE_TEST.match(prefix):
        return Role.TEST
    if prefix.endswith(("-D", "-D ", "define ")) or _MAKE_ASSIGNMENT.match(suffix):
        return Role.DEFINITION
    return None


class OptionReferences:
    """Searches a whole source. The snapshot is scanned once, when it is first needed."""

    def __init__(self, source_store: SourceStore, source: Source) -> None:
        self._source_store, self._source = source_store, source
        self.list_file_references = cache(self._parse_file)

    def list_references(self, name: str) -> list[Reference]:
        return [
            reference
            for path in self._paths_by_name.get(name, [])
            for reference in self.list_file_references(path)
            if reference.name == name
        ]

    def is_macro_defined(self, name: str) -> bool:
        return any(each.role is Role.DEFINITION for each in self.list_references(name))

    def _parse_file(self, path: str) -> list[Reference]:
        return list(parse_references(path, self._source_store.read_text(self._source, path)))

    @cached_property
    def _paths_by_name(self) -> dict[str, list[str]]:
        """The files that may refer to each name."""
        paths_by_name = self._source_store.cache.get_or_compute(
            "option-references", self._source.snapshot, dict[str, list[str]], self._scan_snapshot
        )
        for path in filter(is_kernel_code, self._source.changes):
            for name in find_option_names(self._source_store.read_text(self._source, path)):
                if path not in paths_by_name.setdefault(name, []):
                    paths_by_name[name].append(path)
        return paths_by_name

    def _scan_snapshot(self) -> dict[str, list[str]]:
        snapshot = Source(self._source.snapshot, self._source.snapshot)
        # grep exits with status 1 if nothing matches.
        command = ["sh", "-c", "grep -raoZ 'CONFIG_[A-Za-z0-9_]*' . || test $? = 1"]
        output = process.run_command(command, cwd=self._source_store.get_view(snapshot)).text
        is_included = cache(is_kernel_code)
        paths_by_name = defaultdict(list)
        for path, name in sorted(set(re.findall(r"(?m)^\./([^\0\n]+)\0CONFIG_(\w+)$", output))):
            if is_included(path):
                paths_by_name[name].append(path)
        return paths_by_name
