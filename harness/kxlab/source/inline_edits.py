"""Proves that two versions of a header differ only inside some inline functions.

A file that includes the header and reaches none of those functions then compiles to the same code
and data. That fails if an edit has an effect outside its function: it may advance `__COUNTER__`,
declare or emit a variable, or move a line whose number is compiled in. Whatever could, through any
definition of any macro, counts as doing so.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass

from kxlab.model.base import Sides
from kxlab.source.definitions import Kind, parse_definitions
from kxlab.source.outline import Outline

type MacroBodies = Mapping[str, Set[str]]  # for each macro, the tokens of all its definitions

_TOKEN = re.compile(r""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|\w+|##|[-+*/%&|^<>=!]+|\S""")
_DEFINE = re.compile(r"^[ \t]*#[ \t]*define[ \t]+(\w+)((?:.*\\\n)*.*)", re.MULTILINE)
_MACRO_TOKEN = re.compile(r"[A-Za-z_]\w*|##")
_INLINE_KEYWORDS = frozenset({"inline", "__inline__", "__always_inline"})
_LINKAGE_KEYWORDS = _INLINE_KEYWORDS | {"static", "extern"}
# Pasting can form the name of any macro.
_POSITION_TOKENS = frozenset({"__COUNTER__", "__LINE__", "__builtin_LINE", "_Pragma", "##"})
_DECLARATION_TOKENS = frozenset(
    {"static", "extern", "used", "__used__", "constructor", "__constructor__"}
)


@dataclass(frozen=True)
class InlineEdits:
    functions: frozenset[str]  # an object that reaches one of these may differ
    unpaired_functions: frozenset[str]  # those that only one version declares
    changes_only_inlining: bool
    moves_declarations: bool  # a macro among them may define a function of any name


@dataclass(frozen=True)
class _Item:
    """A top-level declaration, definition or directive."""

    name: str  # of a prototype or a static inline function, and otherwise empty
    tokens: tuple[str, ...]
    position: tuple[object, ...]  # its first line's number, and its lines as they are written
    is_directive: bool = False
    has_directive: bool = False

    @property
    def signature(self) -> tuple[str, ...]:
        end = self.tokens.index("{") if "{" in self.tokens else -1
        return tuple(token for token in self.tokens[:end] if token not in _LINKAGE_KEYWORDS)

    @property
    def body(self) -> tuple[str, ...]:
        return self.tokens[self.tokens.index("{") :] if "{" in self.tokens else ()


def index_macros(texts: Iterable[str]) -> MacroBodies:
    bodies: dict[str, set[str]] = defaultdict(set)
    for text in texts:
        for name, body in _DEFINE.findall(text):
            bodies[name].update(_MACRO_TOKEN.findall(body))
    return dict(bodies)


def find_inline_edits(path: str, texts: Sides[str], macros: MacroBodies) -> InlineEdits | None:
    """None if there is no proof. `macros` must have every macro that the header can expand."""
    items = Sides(_parse_items(path, texts.base), _parse_items(path, texts.patched))
    effect_tokens = _add_using_macros(_POSITION_TOKENS | _DECLARATION_TOKENS, macros)
    base_effects, patched_effects = (
        list(_list_outside_effects(side, effect_tokens)) for _, side in items.items()
    )
    if base_effects != patched_effects:
        return None
    base_others, patched_others = ([x for x in side if not x.name] for _, side in items.items())
    moved = [
        old
        for old, new in zip(base_others, patched_others, strict=True)
        if old.position != new.position and not old.is_directive
    ]
    position_tokens = _add_using_macros(_POSITION_TOKENS, macros)
    if any(position_tokens.intersection(item.tokens) for item in moved):
        return None

    functions, unpaired_functions, changes_only_inlining = set[str](), set[str](), True
    base_groups, patched_groups = _group_by_name(items.base), _group_by_name(items.patched)
    for name in base_groups.keys() | patched_groups.keys():
        old, new = base_groups[name], patched_groups[name]
        if [x.position for x in old] == [x.position for x in new]:
            continue
        if not old or not new:
            unpaired_functions.add(name)
        elif {x.signature for x in old} != {x.signature for x in new}:
            return None  # sizeof and typeof see it, and do not reach the function
        if name in macros.keys() & position_tokens:
            return None
        if name in macros:  # the macro may give the function another name
            functions |= _expand_macros(name, macros)
            functions.update(token for item in old + new for token in item.signature)
        functions.add(name)
        changes_only_inlining &= [_strip_inlining(x) for x in old] == [
            _strip_inlining(x) for x in new
        ]
    return InlineEdits(
        frozenset(functions), frozenset(unpaired_functions), changes_only_inlining, bool(moved)
    )


def _parse_items(path: str, text: str) -> list[_Item]:
    outline, written_lines = Outline(path, text), ["", *text.split("\n")]
    definitions = {definition.lines.start: definition for definition in parse_definitions(outline)}
    items, line_number = [], 1
    while line_number < len(outline.code):
        definition = definitions.get(line_number)
        lines = definition.lines if definition else range(line_number, line_number + 1)
        line_number = lines.stop
        code = outline.code[lines.start : lines.stop]
        if not (tokens := tuple(_TOKEN.findall("\n".join(code)))):
            continue
        name = ""
        if definition and definition.kind is Kind.PROTOTYPE:
            name = definition.name
        elif definition and definition.kind in (Kind.FUNCTION, Kind.STUB):
            name = definition.name if _is_static_inline(tokens) else ""
        is_directive = not definition or tokens[0] == "#"
        has_directive = any(line.lstrip().startswith("#") for line in code)
        if has_directive:
            tokens = tuple(x for line in code for x in (*_TOKEN.findall(line), "\n"))
        if is_directive:
            tokens = (*tokens, *(" ".join(line.split()) for line in code))  # "F (x)" is not "F(x)"
        position = lines.start, *written_lines[lines.start : lines.stop]
        items.append(_Item(name, tokens, position, is_directive, has_directive))
    return items


def _is_static_inline(tokens: tuple[str, ...]) -> bool:
    """Whether `tokens` are one such function and nothing else."""
    if tokens[0] != "static" or not _INLINE_KEYWORDS.intersection(tokens[: tokens.index("{")]):
        return False
    return tokens[_find_closing_index(tokens, tokens.index("{")) + 1 :] in ((), (";",))


def _find_closing_index(tokens: tuple[str, ...], opening_index: int) -> int:
    """The index of the bracket that closes the one at `opening_index`, or else the last index."""
    opening = tokens[opening_index]
    closing, depth = {"(": ")", "{": "}"}[opening], 0
    for index in range(opening_index, len(tokens)):
        depth += (tokens[index] == opening) - (tokens[index] == closing)
        if not depth:
            return index
    return len(tokens) - 1


def _list_outside_effects(items: list[_Item], effect_tokens: Set[str]) -> Iterator[object]:
    """The parts of `items` that can have an effect outside a function, in order."""
    for item in items:
        if not item.name:
            yield item.tokens
            continue
        tokens = (*item.signature, *item.body)
        if item.has_directive or _DECLARATION_TOKENS.intersection(tokens):
            yield tokens
            continue
        for index, token in enumerate(tokens):
            if token in effect_tokens:
                has_arguments = tokens[index + 1 : index + 2] == ("(",)
                end = _find_closing_index(tokens, index + 1) if has_arguments else index
                yield item.name, tokens[index : end + 1]


def _group_by_name(items: list[_Item]) -> dict[str, list[_Item]]:
    groups: dict[str, list[_Item]] = defaultdict(list)
    for item in items:
        if item.name:
            groups[item.name].append(item)
    return groups


def _strip_inlining(item: _Item) -> tuple[object, ...]:
    first_line, *lines = item.position
    return first_line, len(lines), lines[1:], item.signature, item.body


def _add_using_macros(tokens: Set[str], macros: MacroBodies) -> set[str]:
    """`tokens`, and each macro whose expansion may contain one."""
    found, added = set(tokens), set(tokens)
    while added := {
        name for name, body in macros.items() if name not in found and not added.isdisjoint(body)
    }:
        found |= added
    return found


def _expand_macros(name: str, macros: MacroBodies) -> set[str]:
    """`name`, and every token that its expansion may contain."""
    found, pending = set[str](), [name]
    while pending:
        if (token := pending.pop()) not in found:
            found.add(token)
            pending += macros.get(token, ())
    return found
