"""Splits the hunks of C and assembly files into blocks that are compiled or dropped as a whole."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from kxlab.build.object_compiler.compiler import ObjectRecord
from kxlab.model.change import Hunk
from kxlab.model.language import Language, detect_language
from kxlab.source.kbuild.conditions import Condition, find_option_names, require_all, require_option
from kxlab.source.kbuild.preprocessor import Region
from kxlab.source.outline import Outline

# A name on more lines of its file than this says little about where its declaration is.
_MAX_OCCURRENCES = 12


@dataclass(frozen=True)
class CodeBlock:
    """The lines of one hunk that are in the same conditional region."""

    hunk_index: int
    path: str
    line_numbers: tuple[int, ...]
    regions: tuple[Region, ...]  # outermost first, without an include guard
    outline: Outline

    @property
    def condition(self) -> Condition:
        return require_all(*(region.condition for region in self.regions))

    def is_compiled_in(self, record: ObjectRecord) -> bool:
        """`record` must have the active lines of `path` if the block has `regions`."""
        if not self.regions:
            return self.path in record.source_files
        return any(
            self.regions[-1] in self.outline.get_regions(line_number)
            for line_number in record.active_lines.get(self.path, ())
        )

    def list_related_conditions(self, hunk: Hunk) -> list[Condition]:
        """The options that `hunk` names, and the regions of the file that share a name with it.

        A fault may need one of these, together with every other option off.
        """
        changed_text = "\n".join(line for sign in "+-" for _, line in hunk.get_changed_lines(sign))
        conditions = [require_option(name) for name in find_option_names(changed_text)]
        for name in dict.fromkeys(re.findall(r"\b[a-z]\w*_\w+", changed_text)):
            line_numbers = [
                line_number
                for line_number, line in enumerate(self.outline.code)
                if name in line and re.search(rf"\b{name}\b", line)
            ]
            for line_number in line_numbers if len(line_numbers) <= _MAX_OCCURRENCES else ():
                regions = _get_regions(self.outline, line_number)
                conditions.append(require_all(*(region.condition for region in regions)))
        return [each for each in dict.fromkeys(conditions) if each.list_option_names()]


def list_code_blocks(hunks: Sequence[Hunk], read_file: Callable[[str], str]) -> list[CodeBlock]:
    """`read_file` reads the patched side. A deleted file has no block."""
    blocks: list[CodeBlock] = []
    outlines: dict[str, Outline] = {}
    for hunk_index, hunk in enumerate(hunks):
        if hunk.exempt or detect_language(hunk.path) is not Language.C or not read_file(hunk.path):
            continue
        if hunk.path not in outlines:
            outlines[hunk.path] = Outline(hunk.path, read_file(hunk.path))
        outline, lines_by_regions = outlines[hunk.path], dict[tuple[Region, ...], list[int]]()
        for line_number in (*outline.locate_hunk(hunk)[0], *_locate_deletions(hunk, outline)):
            lines_by_regions.setdefault(_get_regions(outline, line_number), []).append(line_number)
        blocks += (
            CodeBlock(hunk_index, hunk.path, tuple(line_numbers), regions, outline)
            for regions, line_numbers in lines_by_regions.items()
        )
    return blocks


def _locate_deletions(hunk: Hunk, outline: Outline) -> Iterator[int]:
    """For each run of removed lines that nothing replaces, a line of code next to it."""
    line_number = hunk.patched_start
    for previous_line, line in zip((" ", *hunk.lines), hunk.lines, strict=False):
        if previous_line[0] == "-" and line[0] == " ":
            neighbours = (n for n in (line_number, line_number - 1) if 0 < n < len(outline.code))
            for neighbour in neighbours:
                if outline.code[neighbour].strip() and neighbour not in outline.conditionals:
                    yield neighbour
                    break
        line_number += line[0] != "-"


def _get_regions(outline: Outline, line_number: int) -> tuple[Region, ...]:
    regions = outline.get_regions(line_number)
    if regions and (guard := regions[0].guard_macro):
        following_lines = range(regions[0].start + 1, regions[0].start + 4)
        is_first = not "".join(outline.code[: regions[0].start]).strip()
        if is_first and any(outline.macros.get(n) == guard for n in following_lines):
            return regions[1:]
    return regions
