"""The approximate structure of a C file: its functions, macros and conditional regions.

The parser relies on the kernel's coding style, in which a function's braces are in the first
column.
"""

import re
from dataclasses import dataclass

from kxlab.model.change import Hunk
from kxlab.model.language import Language, detect_language, get_code_lines
from kxlab.source.kbuild.preprocessor import Region, parse_conditionals

_DEFINE = re.compile(r"\s*#\s*define\s+(\w+)")
_ANNOTATION = re.compile(
    r"__(printf|scanf|attribute__|section|aligned|\w*alloc_size|acquires|releases|must_hold"
    r"|cond_\w+|diagnose_as)$"
)
_SINGLE_LINE_FUNCTION = re.compile(r"\w.*\)\s*\{.*\}\s*;?\s*$")


@dataclass(frozen=True)
class Function:
    name: str  # empty if a macro defines the function
    first_line: int
    body_line: int  # the line of the opening brace
    last_line: int

    @property
    def lines(self) -> range:
        return range(self.first_line, self.last_line + 1)


class Outline:
    """Lines are numbered from 1."""

    def __init__(self, path: str, text: str) -> None:
        self.code = ["", *get_code_lines(path, text)]
        self.macros: dict[int, str] = {}  # each line of a definition, and the macro's name
        is_preprocessed = detect_language(path) is Language.C
        self._regions, self.conditionals = parse_conditionals(
            self.code if is_preprocessed else [""]
        )
        self.functions: list[Function] = []
        self._directives: set[int] = set()
        self._read_directives()
        self._read_functions()

    def get_regions(self, line_number: int) -> tuple[Region, ...]:
        """The conditional regions around a line, outermost first."""
        return self._regions[min(line_number, len(self._regions) - 1)]

    def locate_hunk(self, hunk: Hunk) -> tuple[list[int], bool]:
        """The lines that represent `hunk`, and whether it adds no code besides conditionals.

        A deletion is represented by the line that follows it.
        """
        added_lines = [
            line_number
            for line_number, _ in hunk.get_changed_lines("+")
            if line_number < len(self.code) and self.code[line_number].strip()
        ]
        code_line_numbers = [
            line_number for line_number in added_lines if line_number not in self.conditionals
        ]
        offset = next((index for index, line in enumerate(hunk.lines) if line[0] != " "), 0)
        following_line = min(max(hunk.patched_start + offset, 1), len(self.code) - 1)
        return code_line_numbers or added_lines or [following_line], not code_line_numbers

    def find_function(self, line_number: int) -> Function | None:
        return next(
            (
                function
                for function in self.functions
                if function.first_line <= line_number <= function.last_line
            ),
            None,
        )

    def get_statement_lines(self, line_number: int) -> range:
        """`line_number`, and the preceding lines whose open parenthesis it continues."""
        first_line, depth = line_number, 0
        for previous_line in range(line_number - 1, max(line_number - 12, 0), -1):
            text = self.code[previous_line].strip()
            if text.endswith((";", "{", "}")):
                break
            depth += text.count("(") - text.count(")")
            if depth > 0:
                first_line, depth = previous_line, 0
        return range(first_line, line_number + 1)

    def _read_directives(self) -> None:
        is_continuation, macro = False, ""
        for line_number, line in enumerate(self.code):
            if not is_continuation:
                macro = define[1] if (define := _DEFINE.match(line)) else ""
            if macro:
                self.macros[line_number] = macro
            if is_continuation or line.lstrip().startswith("#"):
                self._directives.add(line_number)
            is_continuation = line_number in self._directives and line.endswith("\\")

    def _read_functions(self) -> None:
        first_line = body_line = 0
        for line_number, line in enumerate(self.code):
            if body_line:
                if line.startswith("}"):
                    self._add_function(first_line, body_line, line_number)
                    first_line = body_line = 0
            elif not line.strip() or line_number in self._directives:
                first_line = 0
            else:
                first_line = first_line or line_number
                if _SINGLE_LINE_FUNCTION.match(line) or (line.startswith("{") and "}" in line):
                    self._add_function(first_line, line_number, line_number)
                    first_line = 0
                elif line.startswith("{") or re.match(r"\w.*\)\s*\{\s*$", line):
                    body_line = line_number
                elif line.rstrip().endswith((";", "{", "}")):
                    first_line = 0

    def _add_function(self, first_line: int, body_line: int, last_line: int) -> None:
        names = re.findall(r"(\w+)\s*\(", " ".join(self.code[first_line : body_line + 1]))
        name = next((name for name in names if not _ANNOTATION.match(name)), "")
        self.functions.append(
            Function("" if name.isupper() else name, first_line, body_line, last_line)
        )
