"""The entries of Kconfig files. Macros such as $(shell) are never expanded."""

import re
from functools import lru_cache

import msgspec

from kxlab.model.language import get_code_lines

_ENTRY_KEYWORDS = ("config", "menuconfig")
_BLOCK_KEYWORDS = ("menu", "choice", "if")
_TYPE_KEYWORDS = ("bool", "tristate", "int", "hex", "string")
_EXPRESSION_KEYWORDS = (
    *_TYPE_KEYWORDS,
    *("if", "depends", "visible", "prompt", "select", "imply", "range"),
    *("default", "def_bool", "def_tristate"),
)
_MACRO = re.compile(r"\w*\$\([^()]*\)\w*")
# `default N` is a common misspelling of `default n`, and has the same effect.
_SYMBOL = re.compile(r"(?!0[xX]|N$)\w*[A-Z]\w*")
_STRING = re.compile(r""""(?:\\.|[^"\\])*"|'[^']*'""")
_CODE_BEFORE_COMMENT = re.compile(rf"(?:{_STRING.pattern}|[^#])*+")
_STRING_OR_DELIMITER = re.compile(rf"{_STRING.pattern}|[()]|\bif\b")
_LOGICAL_LINE = re.compile(r"^(?:.*\\\n)*.*", re.MULTILINE)

type Statement = tuple[int, str, str]  # line number, keyword, operands


@lru_cache(16)
def parse_statements(text: str) -> tuple[Statement, ...]:
    statements, line_number = [], 1
    for line in _LOGICAL_LINE.findall("\n".join(get_code_lines("Kconfig", text))):
        code = _CODE_BEFORE_COMMENT.findall(line)[0] if "#" in line else line
        if tokens := code.replace("\\\n", " ").split():
            statements.append((line_number, tokens[0], " ".join(tokens[1:])))
        line_number += line.count("\n") + 1
    return tuple(statements)


def find_defined_options(text: str, last_line: float = float("inf")) -> list[str]:
    """The options whose entries begin at or before `last_line`, in file order."""
    return [
        name
        for line_number, keyword, name in parse_statements(text)
        if keyword in _ENTRY_KEYWORDS and line_number <= last_line
    ]


def find_referenced_options(text: str) -> set[str]:
    """The option names in lines of a Kconfig file or a config fragment."""
    return set(re.findall(r"(?:CONFIG_)?([A-Z0-9_]{2,})", text))


class Entry(msgspec.Struct, eq=False, array_like=True, gc=False):
    """A config, menu, choice, if, comment or source statement, with its attributes.

    Expressions are kept as text. An attribute without an `if` has the condition "y".
    """

    keyword: str  # "config" for a menuconfig too
    name: str  # of the option, or the path of a source statement
    path: str
    parent_index: int | None  # of the enclosing block, among the entries of the same file
    statements: tuple[Statement, ...] = ()
    value_type: str = ""
    dependencies: tuple[str, ...] = ()
    prompt_conditions: tuple[str, ...] = ()  # for a menu, those of `visible if`
    defaults: tuple[tuple[str, str], ...] = ()  # value and condition
    selects: tuple[tuple[str, str], ...] = ()  # option and condition
    implies: tuple[tuple[str, str], ...] = ()
    is_optional: bool = False  # a choice that may have no enabled member


def parse_entries(path: str, text: str) -> list[Entry]:
    entries: list[Entry] = []
    block_indices: list[int] = []
    for statement in parse_statements(text):
        _, keyword, operands = statement
        if keyword in ("endmenu", "endchoice", "endif"):
            del block_indices[-1:]
            continue
        if keyword in (*_ENTRY_KEYWORDS, *_BLOCK_KEYWORDS, "comment", "source"):
            parent_index = block_indices[-1] if block_indices else None
            if keyword in _BLOCK_KEYWORDS:
                block_indices.append(len(entries))
            kind = "config" if keyword in _ENTRY_KEYWORDS else keyword
            name = operands.strip('"') if kind in ("config", "source") else ""
            entries.append(Entry(kind, name, path, parent_index))
        if entries:
            entries[-1].statements += (statement,)
            _add_attribute(entries[-1], keyword, operands)
    return entries


def _add_attribute(entry: Entry, keyword: str, operands: str) -> None:
    value, condition = _split_condition(operands)
    if keyword in _TYPE_KEYWORDS or keyword in ("def_bool", "def_tristate"):
        entry.value_type = keyword.removeprefix("def_")
    if keyword == "if":
        entry.dependencies += (operands,)
    elif keyword == "depends":
        value = value.removeprefix("on").strip()
        entry.dependencies += (value if condition == "y" else f"({value}) || !({condition})",)
    elif keyword == "visible" or (keyword in (*_TYPE_KEYWORDS, "prompt") and value):
        entry.prompt_conditions += (condition,)
    elif keyword in ("default", "def_bool", "def_tristate"):
        entry.defaults += ((value, condition),)
    elif keyword == "select":
        entry.selects += ((value, condition),)
    elif keyword == "imply":
        entry.implies += ((value, condition),)
    elif keyword == "optional":
        entry.is_optional = True


def _split_condition(operands: str) -> tuple[str, str]:
    """Split `operands` at the `if` that is outside strings and macros."""
    if "if" in operands:
        depth = 0
        for token in _STRING_OR_DELIMITER.finditer(operands):
            if token[0] == "if" and depth == 0:
                return operands[: token.start()].strip(), operands[token.end() :].strip()
            depth += (token[0] == "(") - (token[0] == ")")
    return operands, "y"


def find_expression_symbols(keyword: str, operands: str) -> list[str]:
    """The symbols that a statement refers to, apart from constants and the text of macros."""
    if keyword not in _EXPRESSION_KEYWORDS:
        return []
    code, replacement_count = _STRING.sub(" ", operands), 1
    while replacement_count:
        code, replacement_count = _MACRO.subn(" ", code)
    if "$" in code:
        return []
    return [word for word in re.findall(r"[\w-]+", code) if _SYMBOL.fullmatch(word)]
