"""Where a patch's hunks were applied, or why they were rejected, from `git apply --verbose`."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from itertools import takewhile

from unidiff.errors import UnidiffParseError
from unidiff.patch import Hunk, PatchSet

from kxlab.model.base import Record
from kxlab.model.change import Patch
from kxlab.model.language import Language, detect_language
from kxlab.source.kbuild.kconfig import find_defined_options
from kxlab.source.store import Changes

_MAX_QUOTED_LENGTH = 120
_CHECKING = re.compile(r"Checking patch (.+?)(?: => .+)?\.\.\.")
_OFFSET = re.compile(r"Hunk #(\d+) succeeded at (\d+) ")
_FAILURE = re.compile(r"^error: patch failed: (.+):(\d+)$", re.M)
_FILE_ERROR = re.compile(r"^error: (?!while searching|patch failed|.*does not apply$)(.+)", re.M)
# The lines that git repeats after @@ for C: those that start in the first column, except labels.
_HEADING = re.compile(r"(?!\w+:\s*($|/[/*]))[A-Za-z_]")
_DEFINITION_NAMES = (
    re.compile(r"^([A-Z][A-Z\d_]*\(\w+)"),  # SYSCALL_DEFINE3(read
    re.compile(r"\b(?!__(?:printf|scanf|attribute__|aligned|section)\b)(\w+)\("),
    re.compile(r"(\w+)(?:\[\w*\])*(?: __\w+)*(?: =)? \{"),  # a type or an initialiser
)


class _Hunk(Record, frozen=True):
    """A hunk in the direction in which it is applied."""

    number: int
    header: str
    heading: str  # the text after the second @@
    old_start: int
    new_start: int
    old_lines: tuple[str, ...]
    new_line_count: int
    leading_context: tuple[str, ...]


def find_misplaced_hunks(patch: Patch, files_before: Changes, git_output: str) -> Iterator[str]:
    """Describe each hunk that was applied in another definition than its @@ line names."""
    positions = _parse_positions(git_output)
    for path, hunks in _parse_hunks(patch).items():
        if detect_language(path) not in (Language.C, Language.KCONFIG):
            continue
        lines = _get_lines(files_before, path)
        # git's positions count the lines of earlier hunks. This maps them to indexes of `lines`.
        origins = list(range(len(lines) + 1))
        # In reverse, the @@ lines have the names from before the patch, which it may have changed.
        edited_names = _get_edited_names(hunks) if patch.reverse else set()
        for hunk in hunks:
            position = max(positions.get((path, hunk.number), hunk.new_start) - 1, 0)
            if position >= len(origins):
                break
            index = origins[position]
            origins[position : position + len(hunk.old_lines)] = [index] * hunk.new_line_count
            expected = _parse_definition_name(hunk.heading)
            if not expected or any(map(_HEADING.match, hunk.leading_context)):
                continue
            heading = next(filter(_HEADING.match, reversed(lines[:index])), "")
            actual = _parse_definition_name(heading)
            if actual and actual != expected and actual not in edited_names:
                yield (
                    f"hunk {hunk.number} of {path} names {expected} in its @@ line, "
                    f"but was applied in {actual}, at line {index + 1}"
                )


def describe_rejections(patch: Patch, files_before: Changes, git_output: str) -> list[str]:
    """For each file that git rejected, the first hunk that failed and the line that differs."""
    hunks_by_path = _parse_hunks(patch)
    descriptions = []
    for path, line_number in _FAILURE.findall(git_output):
        hunks = [each for each in hunks_by_path.get(path, []) if each.old_start == int(line_number)]
        if hunks:
            mismatch = _describe_mismatch(hunks[0], _get_lines(files_before, path))
            descriptions.append(f"{path}, hunk {hunks[0].number} ({hunks[0].header}): {mismatch}")
        else:
            descriptions.append(f"{path}, the hunk at line {line_number}")
    return descriptions + _FILE_ERROR.findall(git_output) or [git_output]


def _describe_mismatch(hunk: _Hunk, lines: list[str]) -> str:
    start = _find_closest_match(hunk, lines)
    for index, expected in enumerate(hunk.old_lines, start):
        if index >= len(lines):
            return (
                f"the file ends at line {len(lines)}, and the patch expects {_quote_line(expected)}"
            )
        if lines[index] != expected:
            actual = _quote_line(lines[index])
            return f"line {index + 1} is {actual}, and the patch expects {_quote_line(expected)}"
    # git anchors a hunk at line 1 to the start, and one with no trailing context to the end.
    end = start + len(hunk.old_lines)
    if hunk.old_start <= 1 and start:
        return (
            f"line 1 is {_quote_line(lines[0])}, "
            f"and the patch expects {_quote_line(hunk.old_lines[0])}"
        )
    if end < len(lines):
        return (
            f"line {end + 1} is {_quote_line(lines[end])}, "
            "and the patch expects the end of the file"
        )
    return "its lines overlap an earlier hunk, or the newline at the end of the file differs"


def _find_closest_match(hunk: _Hunk, lines: list[str]) -> int:
    """The index in `lines` at which most of the hunk matches, nearest to its own line number."""
    indexes = defaultdict(list)
    for index, line in enumerate(lines):
        indexes[line.strip()].append(index)
    stated_start = max(hunk.old_start - 1, 0)
    votes = Counter({stated_start: 0})
    for offset, line in enumerate(hunk.old_lines):
        if line.strip():
            votes.update(index - offset for index in indexes[line.strip()] if index >= offset)
    start = max(votes, key=lambda each: (votes[each], -abs(each - stated_start)))
    # Lines added to the file inside the hunk shift its tail. Align on its head if that is near.
    head = list(hunk.old_lines[:2])
    if lines[start : start + len(head)] != head:
        nearby = range(max(start - len(hunk.old_lines), 0), start + len(hunk.old_lines))
        matches = [index for index in nearby if lines[index : index + len(head)] == head]
        return min(matches, key=lambda index: abs(index - start), default=start)
    return start


def _quote_line(line: str) -> str:
    return repr(line[:_MAX_QUOTED_LENGTH])


def _parse_definition_name(heading: str) -> str:
    """The name of the function, type or Kconfig symbol that `heading` opens; empty if none."""
    if heading.rstrip().endswith(";"):
        return ""
    if options := find_defined_options(heading):
        return options[0]
    for pattern in _DEFINITION_NAMES:
        if match := pattern.search(heading):
            return f"{match[1]})" if "(" in match[1] else match[1]
    return ""


def _get_edited_names(hunks: list[_Hunk]) -> set[str]:
    """The definitions whose first line is inside one of `hunks`."""
    lines = (line for hunk in hunks for line in hunk.old_lines)
    return {_parse_definition_name(line) for line in lines if _HEADING.match(line)}


def _get_lines(files: Changes, path: str) -> list[str]:
    file = files.get(path)
    if file is None or not file.data:
        return []
    return file.data.decode(errors="replace").removesuffix("\n").split("\n")


def _parse_positions(git_output: str) -> Mapping[tuple[str, int], int]:
    """The line number of each hunk that git applied at an offset, by path and hunk number."""
    positions = {}
    path = ""
    for line in git_output.split("\n"):
        if match := _CHECKING.fullmatch(line):
            path = match[1]
        elif match := _OFFSET.match(line):
            positions[path, int(match[1])] = int(match[2])
    return positions


def _parse_hunks(patch: Patch) -> dict[str, list[_Hunk]]:
    """The hunks by the path that they read. A path with several diffs has no one preimage."""
    try:
        files = PatchSet(patch.diff.decode(errors="replace"))
    except UnidiffParseError:  # git accepts more than unidiff does
        return {}
    paths = [
        (file.target_file if patch.reverse else file.source_file).partition("/")[2].rstrip()
        for file in files
    ]
    diff_counts = Counter(paths)
    return {
        path: [_orient_hunk(hunk, number, patch.reverse) for number, hunk in enumerate(file, 1)]
        for path, file in zip(paths, files, strict=True)
        if diff_counts[path] == 1
    }


def _orient_hunk(hunk: Hunk, number: int, reverse: bool) -> _Hunk:
    old_start, new_start = hunk.source_start, hunk.target_start
    old_lines, new_lines = list(hunk.source_lines()), list(hunk.target_lines())
    if reverse:
        old_start, new_start = new_start, old_start
        old_lines, new_lines = new_lines, old_lines
    return _Hunk(
        number=number,
        header=str(hunk).partition("\n")[0],
        heading=hunk.section_header,
        old_start=old_start,
        new_start=new_start,
        old_lines=tuple(line.value.removesuffix("\n") for line in old_lines),
        new_line_count=len(new_lines),
        leading_context=tuple(line.value for line in takewhile(lambda x: x.is_context, hunk)),
    )
