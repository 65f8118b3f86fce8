"""One side of a diff: the lines that only that side has, and the C functions that contain them."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from kxlab.model.change import Hunk

# In kernel style, a definition starts in the first column and does not end in a semicolon.
_DEFINITION = re.compile(
    r"(?=[A-Za-z_])[^(=]*?(?:\bSYSCALL_DEFINE\d\((\w+)|\b(\w+)\()[^;]*(?:\{.*)?"
)


@dataclass(frozen=True)
class ChangedLine:
    text: str  # without white space
    function: str  # empty at file scope
    is_definition: bool  # the first line of `function`
    hunk_index: int


class DiffSide:
    def __init__(self, hunks: Sequence[Hunk], sign: Literal["-", "+"]) -> None:
        """`sign` is "-" for base and "+" for patched."""
        self._lines_by_path: dict[str, dict[int, ChangedLine]] = defaultdict(dict)
        for hunk_index, hunk in enumerate(hunks):
            function = _parse_definition(hunk.header.rpartition("@@")[2].strip())
            first_line_number = hunk.patched_start if sign == "+" else hunk.base_start
            side_lines = (line for line in hunk.lines if line[:1] in (" ", sign))
            for line_number, line in enumerate(side_lines, first_line_number):
                defined_function = _parse_definition(line[1:])
                function = defined_function or function
                if line[0] == sign:
                    self._lines_by_path[hunk.path][line_number] = ChangedLine(
                        "".join(line[1:].split()), function, bool(defined_function), hunk_index
                    )
                if line[1:].startswith("}"):
                    function = ""
        self.changed_lines = [
            line for lines in self._lines_by_path.values() for line in lines.values()
        ]
        self.definitions = {
            line.function: line for line in self.changed_lines if line.is_definition
        }

    def get_changed_line(self, path: str, line_number: int) -> ChangedLine | None:
        return self._get_file_lines(path).get(line_number)

    def get_common_index(self, path: str, line_number: int) -> int:
        """An unchanged line's index among the lines of `path` that both sides have."""
        return line_number - sum(changed < line_number for changed in self._get_file_lines(path))

    def has_changed_call(self, caller: str, callee: str) -> bool:
        """Whether a changed line of function `caller` calls function `callee`."""
        return any(
            line.function == caller and not line.is_definition and f"{callee}(" in line.text
            for line in self.changed_lines
        )

    def _get_file_lines(self, path: str) -> dict[int, ChangedLine]:
        """`path` is absolute in the WARNs of a kernel that is built without a macro prefix map."""
        if path.startswith("/"):
            suffixes = (name for name in self._lines_by_path if path.endswith(f"/{name}"))
            path = max(suffixes, key=len, default=path)
        return self._lines_by_path.get(path, {})


def _parse_definition(text: str) -> str:
    """The name of the function whose definition starts on line `text`, or ""."""
    definition = _DEFINITION.fullmatch(text)
    return definition[1] or definition[2] if definition else ""
