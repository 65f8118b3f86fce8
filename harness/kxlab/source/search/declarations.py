"""The names that a C file declares at file scope, found without preprocessing it."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import groupby

from kxlab.source.definitions import Definition, Kind, parse_definitions
from kxlab.source.outline import Outline
from kxlab.source.search.kernel_files import IDENTIFIER

_TOKEN = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])'|\w+|\S""")
_MACRO_SIGNATURE = re.compile(r"\s*#\s*define\s+\w+(\([^)]*\))?")
_ATTRIBUTE = re.compile(
    r"_+(attribute\w*|aligned|\w*cacheline\w*|packed|section|read_mostly|ro_after_init|init\w*"
    r"|\w*randomize_layout|\w+_unused|used|counted_by\w*|nonstring|weak|deprecated|printf|scanf"
    r"|acquires|releases|must_hold|\w*alloc_size)|_*typeof_*|CRYPTO_MINALIGN_ATTR"
)
_MEMBER_GROUP = re.compile(r"_*struct_group\w*")
_TRACE_MACRO = re.compile(r"(DECLARE|DEFINE)_(\w+_)?(EVENT|TRACE)\w*|TRACE_EVENT\w*")
_AGGREGATE_KEYWORDS = ("struct", "union", "enum")
_SPECIFIERS = ("static", "extern", "const", "typedef")
_OPENING_BRACKETS, _CLOSING_BRACKETS = frozenset("([{"), frozenset(")]}")
_MAX_NESTING_DEPTH = 16
_MAX_ENUM_SEARCH_WORDS = 8


class Category(Enum):
    CODE = auto()  # a function or a macro
    PROTOTYPE = auto()
    TYPE = auto()  # a struct, union or enum tag
    MEMBER = auto()
    OTHER = auto()  # an enum constant, a typedef, a variable, or what a macro call declares


@dataclass(frozen=True)
class Declaration:
    category: Category
    name: str
    signature: str  # the text that every use depends on
    body: str
    conditions: tuple[str, ...]
    parent_name: str = ""  # a member's outermost struct or union
    related_words: tuple[str, ...] = ()  # identify users that do not contain `name`


@dataclass(frozen=True, slots=True)
class _Token:
    text: str
    conditions: tuple[str, ...]
    children: Sequence[_Token] = ()  # the tokens between an opening bracket and its match


def parse_declarations(path: str, text: str) -> list[Declaration]:
    outline = Outline(path, text)
    declarations = list(_parse_macros(outline))
    for definition in parse_definitions(outline):
        name, conditions = definition.name, definition.conditions
        if definition.kind in (Kind.FUNCTION, Kind.STUB):
            signature, _, body = definition.text.partition("{")
            declarations.append(Declaration(Category.CODE, name, signature, body, conditions))
        elif definition.kind is Kind.PROTOTYPE:
            declarations.append(
                Declaration(Category.PROTOTYPE, name, definition.text, "", conditions)
            )
        elif definition.kind is Kind.OTHER:
            for statement in _split_tokens(_tokenize_definition(outline, definition), ";"):
                declarations += _parse_statement(statement, None)
    return declarations


def _get_conditions(outline: Outline, line_number: int) -> tuple[str, ...]:
    return tuple(region.description for region in outline.get_regions(line_number))


def _parse_macros(outline: Outline) -> Iterator[Declaration]:
    """Includes the macros that are defined inside a struct, an enum or a function."""
    for line_number, name in outline.macros.items():
        if line_number - 1 in outline.macros and outline.code[line_number - 1].endswith("\\"):
            continue
        lines = [outline.code[line_number]]
        while lines[-1].endswith("\\") and line_number + len(lines) < len(outline.code):
            lines.append(outline.code[line_number + len(lines)])
        text = " ".join(" ".join(line.removesuffix("\\") for line in lines).split())
        if signature := _MACRO_SIGNATURE.match(text):
            conditions = _get_conditions(outline, line_number)
            yield Declaration(
                Category.CODE, name, signature[1] or "", text[signature.end() :], conditions
            )


def _tokenize_definition(outline: Outline, definition: Definition) -> list[_Token]:
    """The tokens of `definition` without its directives, nested by brackets."""
    stack: list[list[_Token]] = [[]]
    for line_number in definition.lines:
        line = outline.code[line_number]
        if (
            line_number in outline.macros
            or line_number in outline.conditionals
            or line.lstrip().startswith("#")
        ):
            continue
        conditions = _get_conditions(outline, line_number)
        for text in _TOKEN.findall(line):
            if text in _OPENING_BRACKETS and len(stack) < _MAX_NESTING_DEPTH:
                children: list[_Token] = []
                stack[-1].append(_Token(text, conditions, children))
                stack.append(children)
            elif text not in _CLOSING_BRACKETS:
                stack[-1].append(_Token(text, conditions))
            elif len(stack) > 1:
                stack.pop()
    return stack[0]


def _split_tokens(tokens: Sequence[_Token], separator: str) -> list[list[_Token]]:
    groups = groupby(tokens, lambda token: token.text == separator)
    return [list(group) for is_separator, group in groups if not is_separator]


def _join_tokens(tokens: Sequence[_Token]) -> str:
    """A text that differs whenever `tokens` differ, or the conditionals among them."""
    parts: list[str] = []
    for index, token in enumerate(tokens):
        if index and token.conditions != tokens[index - 1].conditions:
            parts += token.conditions
        parts.append(token.text)
        if token.text in _OPENING_BRACKETS:
            parts += (_join_tokens(token.children), ")")
    return " ".join(parts)


def _remove_attributes(tokens: Sequence[_Token]) -> list[_Token]:
    return [
        token
        for index, token in enumerate(tokens)
        if not _ATTRIBUTE.fullmatch(token.text)
        and not (token.text == "(" and index and _ATTRIBUTE.fullmatch(tokens[index - 1].text))
    ]


def _parse_statement(statement: list[_Token], parent_name: str | None) -> Iterator[Declaration]:
    """`parent_name` is None at file scope, and otherwise names the enclosing struct or union."""
    conditions = statement[0].conditions
    tokens = [token for token in _remove_attributes(statement) if token.text not in _SPECIFIERS]
    texts = [token.text for token in tokens]
    if parent_name is not None and texts[1:2] == ["("] and _MEMBER_GROUP.fullmatch(texts[0]):
        for member in _split_tokens(tokens[1].children, ";"):
            yield from _parse_statement(member, parent_name)
        return
    if len(texts) == 2 and texts[0] in _AGGREGATE_KEYWORDS and texts[1] != "{":
        return  # a forward declaration
    signature, body = _join_tokens(statement), ""
    if "{" in texts[1:3] and texts[0] in _AGGREGATE_KEYWORDS:
        body_index = texts.index("{")
        declarators = tokens[body_index + 1 :]
        names = _find_declared_names(declarators)
        tag = texts[1] if body_index == 2 else ""
        if texts[0] == "enum":
            constants = list(_parse_enum_constants(tokens[body_index].children))
            # A switch statement can depend on the set of constants without naming the type.
            related_words = tuple(item.name for item in constants[:_MAX_ENUM_SEARCH_WORDS])
            yield from constants
        else:
            related_words = ()
            for member in _split_tokens(tokens[body_index].children, ";"):
                yield from _parse_statement(member, parent_name or tag or next(iter(names), ""))
        if tag:
            yield Declaration(
                Category.TYPE, tag, texts[0], signature, conditions, "", related_words
            )
        signature, body = _join_tokens([*tokens[:body_index], *declarators]), signature
    elif texts[1:2] == ["("] and _TRACE_MACRO.fullmatch(texts[0]):
        yield from _parse_trace_event(texts[0], tokens[1].children)
        return
    else:
        names = _find_declared_names(tokens)
    category = Category.OTHER if parent_name is None else Category.MEMBER
    for name in names:
        yield Declaration(category, name, signature, body, conditions, parent_name or "")


def _parse_enum_constants(tokens: Sequence[_Token]) -> Iterator[Declaration]:
    for name, *initializer in _split_tokens(tokens, ","):
        yield Declaration(Category.OTHER, name.text, "", _join_tokens(initializer), name.conditions)


def _parse_trace_event(macro_name: str, tokens: Sequence[_Token]) -> Iterator[Declaration]:
    arguments = _split_tokens(tokens, ",")
    # DEFINE_EVENT's first argument is the event class.
    name_index = 1 if macro_name.startswith("DEFINE_EVENT") else 0
    if len(arguments) <= name_index:
        return
    name = arguments[name_index][0]
    prototype = next((each for each in arguments if each[0].text == "TP_PROTO"), [])
    yield Declaration(
        Category.CODE,
        name.text if macro_name.endswith("_CLASS") else f"trace_{name.text}",
        _join_tokens(prototype),
        _join_tokens(tokens),
        name.conditions,
        # Only the file that defines this macro compiles the event's body.
        related_words=("CREATE_TRACE_POINTS",),
    )


def _find_declared_names(tokens: Sequence[_Token]) -> list[str]:
    names = map(_find_declarator_name, _split_tokens(tokens, ","))
    return [name for name in names if IDENTIFIER.fullmatch(name)]


def _find_declarator_name(tokens: Sequence[_Token]) -> str:
    name = ""
    for index, token in enumerate(tokens):
        if token.text in ("=", ":", "[", "{"):
            break
        if token.text == "(":
            is_followed_by_parameters = index + 1 < len(tokens) and tokens[index + 1].text == "("
            if token.children and (token.children[0].text == "*" or is_followed_by_parameters):
                return _find_declarator_name(token.children)
            if index == 1 and not name.isupper():
                return ""  # a statement such as static_assert()
            if index == 1:
                # A macro call, such as DECLARE_BITMAP(name, 8) or DECLARE_PER_CPU(int, name).
                arguments = _split_tokens(token.children, ",")
                name_index = 1 if "PER_CPU" in name or "FLEX_ARRAY" in name else 0
                if len(arguments) > name_index:
                    return _find_declarator_name(arguments[name_index])
            break
        if token.text != "*":
            name = token.text
    return name
