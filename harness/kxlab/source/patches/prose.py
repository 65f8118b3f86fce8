"""Distinguishes notes from corrupt diff lines, in the text around a patch's file diffs.

git ignores that text. It is rejected only if it contains a part of the change, which git would
drop.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from itertools import takewhile

from kxlab.model.base import Record

CONTENT_OMITTED = "the diff omits a file's content"
INCLUDE_CONTENT = "Make it with `git format-patch`, `git diff --binary` or `diff -ruN`."
_SKIPPED_PART = "a part of the diff is damaged, and git would skip it"

_HUNK_HEADER = re.compile(rb"@@ -\d+(,\d+)? \+\d+(,\d+)? @@")
_FILE_HEADER = re.compile(rb"\s*(diff --git |\+\+\+ \S)")
_DIFF_SYNTAX = re.compile(
    rb"\s*(@@ -\d+(,\d+)? \+\d|diff --git )|\+\+\+ \S|--- \S+/|GIT binary patch"
)
_OMITTED_FILE = re.compile(
    rb"Only in (?P<root>[^/:]*).*: |(Binary files|Files) (?P<file_root>[^/ ]*).* and .* differ$"
)
_FILE_SEPARATOR = re.compile(rb"\s*$|diff |[Ii]ndex:? |={20}|Common subdirectories: ")
# What follows a signature, or format-patch's comparison with the previous revision, is no change.
_END_OF_DIFF = re.compile(rb"-- ?$|Interdiff|Range-diff")
_DIFFSTAT = re.compile(
    rb" (\d{1,9}) files? changed(?:, (\d{1,9}) insertions?\(\+\))?(?:, (\d{1,9}) deletion)?"
)


class ProseBlock(Record, frozen=True):
    """The lines before the first file's diff, or after any file's diff."""

    file: bytes  # the preceding file; empty for the first block
    lines: tuple[bytes, ...]
    follows_added_line: bool


class DiffDefect(Record, frozen=True):
    cause: str
    file: bytes = b""
    line: bytes = b""
    hint: str = ""


def find_defect(
    blocks: Sequence[ProseBlock],
    changed_line_count: int,
    roots: Collection[bytes],
    *,
    is_mail: bool,
) -> DiffDefect | None:
    """The first sign that the file diffs between `blocks` are not the whole change.

    `roots` are the directories that `diff -r` compared, if it made the patch.
    """
    description, *trailers = blocks
    actual = (len(trailers), changed_line_count)
    expected = _parse_diffstat(description)
    matches_diffstat = expected == actual
    is_truncated = expected is not None and (expected[0] > actual[0] or expected[1] > actual[1])

    defects = [each for block in blocks for each in _find_omissions(block, roots)]
    if not matches_diffstat:
        defects += _find_skipped_first_file(description, is_truncated)
        defects += (each for block in trailers for each in _find_skipped_parts(block))
    defects += (each for block in trailers for each in _find_excess_lines(block, matches_diffstat))
    defects += (each for block in trailers[:-1] for each in _find_interruptions(block, is_mail))
    # With no signature after the diff, only the diffstat can reveal truncation between hunks.
    if is_truncated and not any(line.strip() for line in blocks[-1].lines):
        cause = "the patch is truncated: its diffstat counts more than it contains"
        hint = "If you shortened it yourself, delete the diffstat."
        defects.append(DiffDefect(cause, blocks[-1].file, hint=hint))
    if not trailers:
        defects.append(DiffDefect("the file's diff is truncated or its header is damaged"))
    return defects[0] if defects else None


def _parse_diffstat(description: ProseBlock) -> tuple[int, int] | None:
    """The numbers of files and of changed lines in the last diffstat."""
    for line in reversed(description.lines):
        if match := _DIFFSTAT.match(line):
            file_count, added, removed = (int(count or 0) for count in match.groups())
            return file_count, added + removed
    return None


def _find_omissions(block: ProseBlock, roots: Collection[bytes]) -> Iterator[DiffDefect]:
    """Hunks with no file header, and files that `diff -r` only mentioned."""
    for line in block.lines:
        if _HUNK_HEADER.match(line):
            yield DiffDefect(_SKIPPED_PART, block.file, line)
        match = _OMITTED_FILE.match(line)
        if match and (match["root"] or match["file_root"] or b"") in roots:
            yield DiffDefect(CONTENT_OMITTED, block.file, line, INCLUDE_CONTENT)


def _find_skipped_first_file(description: ProseBlock, is_truncated: bool) -> Iterator[DiffDefect]:
    """A diff quoted in the notes has text before it and a blank line after it."""
    lines = description.lines
    headers = [line for line in lines if _FILE_HEADER.match(line)]
    if not headers:
        return
    starts_with_header = _FILE_HEADER.match(next(line for line in lines if line.strip()))
    if is_truncated or starts_with_header or lines[-1].strip():
        yield DiffDefect(_SKIPPED_PART, line=headers[0])


def _find_skipped_parts(block: ProseBlock) -> Iterator[DiffDefect]:
    for line in takewhile(lambda line: not _END_OF_DIFF.match(line), block.lines):
        if _DIFF_SYNTAX.match(line):
            yield DiffDefect(_SKIPPED_PART, block.file, line)


def _find_interruptions(block: ProseBlock, is_mail: bool) -> Iterator[DiffDefect]:
    """Text between two files. Outside a mail, it may separate the patches of a thread or a log."""
    for index, line in enumerate(block.lines):
        may_be_wrapped = index == 0 and block.follows_added_line
        if (may_be_wrapped or not is_mail) and not _FILE_SEPARATOR.match(line):
            yield DiffDefect("there is other text in the middle of the diff", block.file, line)


def _find_excess_lines(block: ProseBlock, matches_diffstat: bool) -> Iterator[DiffDefect]:
    """Added or removed lines that continue a hunk beyond its line counts."""
    for line in block.lines:
        if line.startswith((b"+", b"-")):
            if line.rstrip().strip(b"-"):
                yield DiffDefect("a hunk is longer than its @@ line says", block.file, line)
            return
        if line[:1].strip() or (matches_diffstat and not line):
            return
