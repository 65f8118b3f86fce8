"""The integers that a patch mentions, and those that it adds to the user-space headers."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from kxlab.model.change import Hunk
from kxlab.workloads.syscall_programs.program import Call, Number, iterate_values

# No 64-bit literal is longer, and int() raises ValueError for thousands of digits.
_INTEGER = r"\b(0[xX][0-9a-fA-F]{1,16}|\d{1,23})[uUlL]*"
_LITERAL = re.compile(rf"{_INTEGER}\b")
_MACRO_NAME = re.compile(r"\b_*[A-Z][A-Z0-9_]+\b")
# A macro, or an enumerator with a value.
_DEFINITION = re.compile(r"(?m)^[ \t]*(?:#[ \t]*define[ \t]+(\w+)[ \t]+|([A-Z]\w*)\s*=)(.*)")
_SHIFT = re.compile(rf"{_INTEGER}\s*<<\s*(\d\d?)\b|BIT\w*\((\d\d?)\)")
_ADDED_CALL = re.compile(r"\b(?:__NR_|sys_)(\w+)")
_USER_INTERFACE_PATH = re.compile(r"(arch/[^/]+/)?include/uapi/|(arch|scripts)/.*\.tbl$")
_MAX_HINT_COUNT = 48


def _parse_integer(text: str) -> int:
    is_octal = re.fullmatch("0[0-7]+", text)
    return int(text, 16 if text[:2] in ("0x", "0X") else 8 if is_octal else 10)


def parse_definitions(text: str) -> dict[str, int]:
    """The constants in C `text` whose values are a literal or a shift, possibly with a cast."""
    definitions = {}
    for macro, enumerator, body in _DEFINITION.findall(text):
        expression = re.split(r"/[*/]", body)[0]
        if shift := _SHIFT.search(expression):
            value = _parse_integer(shift[1] or "1") << int(shift[2] or shift[3])
        elif len(literals := _LITERAL.findall(expression)) == 1:
            value = _parse_integer(literals[0])
        else:
            continue
        definitions[macro or enumerator] = value
    return definitions


def list_hints(
    hunks: Sequence[Hunk], known_values: Mapping[str, int], read_file: Callable[[str], str]
) -> list[int]:
    """The values in the changed lines, then in their context, each with its two neighbours."""
    definitions = dict(known_values)
    for path in dict.fromkeys(hunk.path for hunk in hunks):
        definitions |= parse_definitions(read_file(path))
    lines = [line for hunk in hunks for line in hunk.lines]
    values: list[int] = []
    for line in sorted(lines, key=lambda line: line.startswith(" ")):
        values += parse_definitions(line[1:]).values()
        values += map(_parse_integer, _LITERAL.findall(line))
        # Error numbers are results, not arguments.
        names = (x for x in _MACRO_NAME.findall(line) if f"-{x}" not in line)
        values += (definitions[name] for name in names if name in definitions)
    hints = (value + delta for value in values if 1 < abs(value) < 2**64 for delta in (0, -1, 1))
    return list(dict.fromkeys(hints))[:_MAX_HINT_COUNT]


@dataclass(frozen=True)
class AddedInterface:
    """What a change adds to the user-space headers and the system call tables."""

    call_names: frozenset[str]
    constants: Mapping[str, int]

    @property
    def _flag_mask(self) -> int:
        return sum({value for value in self.constants.values() if value.bit_count() == 1})

    def is_passed_by(self, call: Call) -> bool:
        """Whether `call` passes one of `constants` as a flag or a command."""
        for number in _list_numbers(call):
            if not self.constants.keys().isdisjoint(number.label.split(" | ")):
                return True
            extra = number.undescribed
            if extra and (extra in self.constants.values() or not extra & ~self._flag_mask):
                return True
        return False

    def may_be_passed_by(self, call: Call) -> bool:
        """Whether any integer of `call`, which may as well be a size, has one of `constants`."""
        return any(
            number.value in self.constants.values() or number.value & self._flag_mask
            for number in _list_numbers(call)
            if number.value > 0
        )


def _list_numbers(call: Call) -> list[Number]:
    return [value for value in iterate_values(call.arguments) if isinstance(value, Number)]


def find_added_interface(hunks: Sequence[Hunk]) -> AddedInterface:
    hunks = [hunk for hunk in hunks if _USER_INTERFACE_PATH.match(hunk.path) and not hunk.exempt]
    added, removed = (
        "\n".join(line for hunk in hunks for _, line in hunk.get_changed_lines(sign))
        for sign in "+-"
    )
    call_names = frozenset(_ADDED_CALL.findall(added)) - set(_ADDED_CALL.findall(removed))
    old_constants = parse_definitions(removed)
    constants = {k: v for k, v in parse_definitions(added).items() if k not in old_constants}
    return AddedInterface(call_names, constants)
