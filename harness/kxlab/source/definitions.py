"""Which functions, prototypes and macros differ between two versions of a header."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto

from kxlab.source.outline import Outline

_ATTRIBUTE = re.compile(r"\b__(attribute__|aligned|section|printf|scanf) ?\(([^()]|\([^()]*\))*\)")
_PROTOTYPE = re.compile(r"(?!\s*typedef\b)[\w\s*]*\w[\s*]+(\w*[a-z]\w*) ?\((?! ?\*)[^{}=;]*;")
# An empty or constant body, which leaves no code in its callers' objects.
_STUB = re.compile(r"[^{]*\{ ?(return ?\(?(-?[\dA-Z]\w*|true|false)?\)? ?;)? ?\} ?;?")
_LINKAGE_BLOCK = re.compile(r'\s*extern\s+"C"')


class Kind(Enum):
    FUNCTION = auto()
    STUB = auto()
    PROTOTYPE = auto()
    MACRO = auto()
    OTHER = auto()


@dataclass(frozen=True)
class Definition:
    kind: Kind
    name: str
    text: str
    conditions: tuple[str, ...]
    lines: range = field(compare=False)


@dataclass(frozen=True)
class EditedDefinitions:
    functions: frozenset[str]  # includes functions whose prototype changed
    macros: frozenset[str]


def find_edited_definitions(path: str, old_text: str, new_text: str) -> EditedDefinitions | None:
    """None if another kind of definition differs, or if a stub's body has changed."""
    old_definitions, new_definitions = (
        Counter(parse_definitions(Outline(path, text))) for text in (old_text, new_text)
    )
    removed, added = (
        list(old_definitions - new_definitions),
        list(new_definitions - old_definitions),
    )
    if any(item.kind is Kind.OTHER for item in removed + added):
        return None
    added_stub_bodies = {
        (item.name, item.text.partition("{")[2]) for item in added if item.kind is Kind.STUB
    }
    if any(
        item.kind is Kind.STUB and (item.name, item.text.partition("{")[2]) not in added_stub_bodies
        for item in removed
    ):
        return None
    other_definitions = [
        [item for item in side if item.kind is Kind.OTHER]
        for side in (old_definitions, new_definitions)
    ]
    if other_definitions[0] != other_definitions[1]:
        return None  # the same #include lines, in another order
    return EditedDefinitions(
        frozenset(item.name for item in removed + added if item.kind is not Kind.MACRO),
        frozenset(item.name for item in removed + added if item.kind is Kind.MACRO),
    )


def parse_definitions(outline: Outline) -> Iterator[Definition]:
    """The top-level declarations and directives of a file, apart from its conditionals."""
    functions = {function.first_line: function for function in outline.functions if function.name}
    line_number, line_count = 1, len(outline.code)
    while line_number < line_count:
        first_line = line_number
        if first_line in outline.conditionals or not outline.code[first_line].strip():
            line_number += 1
            continue
        line_number = (
            functions[first_line].last_line
            if first_line in functions
            else _find_definition_end(outline, first_line)
        ) + 1
        text = " ".join(" ".join(outline.code[first_line:line_number]).split())
        if first_line in functions and not any(
            each in outline.macros for each in range(first_line, line_number)
        ):
            kind, name = (
                Kind.STUB if _STUB.fullmatch(text) else Kind.FUNCTION,
                functions[first_line].name,
            )
        elif first_line in outline.macros:
            kind, name = Kind.MACRO, outline.macros[first_line]
        elif match := _PROTOTYPE.fullmatch(_ATTRIBUTE.sub("", text)):
            kind, name = Kind.PROTOTYPE, match[1]
        else:
            kind, name = Kind.OTHER, ""
        yield Definition(
            kind,
            name,
            text,
            tuple(region.description for region in outline.get_regions(first_line)),
            range(first_line, line_number),
        )


def _find_definition_end(outline: Outline, first_line: int) -> int:
    """The last line of the directive or declaration that starts at `first_line`."""
    if _LINKAGE_BLOCK.match(outline.code[first_line]):
        return first_line
    is_directive, depth = outline.code[first_line].lstrip().startswith("#"), 0
    for line_number in range(first_line, len(outline.code)):
        line = outline.code[line_number].rstrip()
        depth += sum(map(line.count, "({")) - sum(map(line.count, ")}"))
        if (
            not line.endswith("\\")
            if is_directive
            else depth <= 0 and (not line or line[-1] in ";}")
        ):
            return line_number
    return len(outline.code) - 1
