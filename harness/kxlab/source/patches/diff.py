"""Finds the diff in a text, and checks that it is complete.

`git apply` ignores text that it does not recognise, so a corrupt patch can apply partially with no
error. The extracted diff contains only lines that git uses.
"""

import io
import re
from typing import NoReturn

from kxlab.errors import InputError
from kxlab.source.patches import prose
from kxlab.source.tarball_import import TOP_LEVEL_DIRECTORY_PATTERN

RAW_MAIL_HINT = (
    "Get the mail itself: give --patch its lore link or Message-ID, or the file behind the "
    "archive's `raw` or `mbox.gz` link. For your own change, use `git format-patch`."
)

_WEB_PAGE = re.compile(
    rb"\A\s*<(!doctype html|html|head|body|pre)\b"
    rb"|^ ?help / color / mirror / Atom feed|^Thread overview: \d+\+? messages"  # public-inbox
    rb"|^\[lkml\] |^Posted by .{1,200} ago\r?$",  # lkml.org, Patchew
    re.I | re.M,
)
_DIFF_START = re.compile(rb"^(diff --git |--- .*\n\+\+\+ )", re.M)
_HUNK = re.compile(rb"@@ -(\d{1,9})(?:,(\d{1,9}))? \+\d+(?:,(\d{1,9}))? @@")
_GIT_HEADER = re.compile(
    rb"(old|new|new file|deleted file) mode |(rename|copy) (from|to) |(dis)?similarity |index "
)
_NO_CONTENT = re.compile(rb"^(new mode|rename to|copy to|new file mode|deleted file mode) ", re.M)
# Either side of an `index` line, unless it is an absent or an empty file (SHA-1 or SHA-256).
_CONTENT = re.compile(rb"^index (\w+\.\.)?(?!0000000|e69de29|473a0f4)\w", re.M)
_SUBMODULE = re.compile(rb"^(index \S+|(old|new|new file|deleted file) mode) 160000$", re.M)
_FULL_INDEX_DELETION = re.compile(rb"^index \w{40,}\.\.0{40,}$", re.M)
_TOP_LEVEL_DIRECTORY = re.compile(f'"?({TOP_LEVEL_DIRECTORY_PATTERN})/'.encode())


def contains_diff(text: bytes) -> bool:
    return _DIFF_START.search(text) is not None


def reject_web_page(name: str, text: bytes, *, is_mail: bool) -> None:
    # A mail's message may quote anything, so only the text from the diff on is searched.
    if is_mail and (start := _DIFF_START.search(text)):
        text = text[start.start() :]
    if _WEB_PAGE.search(text):
        raise InputError(f"{name} is a saved web page, not a patch", RAW_MAIL_HINT)


def extract_diff(
    name: str, text: bytes, strip_level: int | None = None, *, is_mail: bool = False
) -> bytes:
    """The diff in `text`, for `git apply -p1`. `strip_level` is its current -p level, if known."""
    if not contains_diff(text):
        if b"\x1b[" in text:
            raise InputError(f"{name} has terminal colour codes", "Make it again with --no-color.")
        if re.search(rb"^(?:[ \t>]+diff --git |[ \t>]*@@ -\d)", text, re.M):
            raise InputError(
                f"{name}: the diff is indented or quoted, or lacks its file names", RAW_MAIL_HINT
            )
        raise InputError(f"{name} contains no patch: it has no unified diff", RAW_MAIL_HINT)
    return _DiffScanner(name, text, strip_level).scan_diff(is_mail)


class _DiffScanner:
    def __init__(self, name: str, text: bytes, strip_level: int | None) -> None:
        self.name, self.strip_level = name, strip_level
        self.lines = io.BytesIO(text if text.endswith(b"\n") else text + b"\n").readlines()
        self.line_index = 0
        self.has_crlf = False
        self.file_name = b""
        self.diff_lines: list[bytes] = []
        self.changed_line_count = 0
        self.roots: set[bytes] = set()  # the first path components, in diffs not made by git

    def scan_diff(self, is_mail: bool) -> bytes:
        blocks = [self.read_prose()]
        while self.peek_line():
            self.read_file_diff()
            blocks.append(self.read_prose())
        if defect := prose.find_defect(
            blocks, self.changed_line_count, self.roots, is_mail=is_mail
        ):
            self.file_name = defect.file
            self.reject_patch(defect.cause, defect.line, f"{defect.hint} {RAW_MAIL_HINT}".lstrip())
        return b"".join(self.diff_lines)

    def peek_line(self, offset: int = 0) -> bytes:
        index = self.line_index + offset
        line = self.lines[index] if index < len(self.lines) else b""
        return line[:-2] + b"\n" if self.has_crlf and line.endswith(b"\r\n") else line

    def consume_line(self) -> bytes:
        line = self.peek_line()
        self.line_index += 1
        return line

    def reject_patch(self, cause: str, line: bytes = b"", hint: str = RAW_MAIL_HINT) -> NoReturn:
        location = f" at {_format_excerpt(self.file_name)}" if self.file_name else ""
        excerpt = f": {_format_excerpt(line)!r}" if line else ""
        raise InputError(f"{self.name}{location}: {cause}{excerpt}", hint)

    def is_at_file_names(self) -> bool:
        return self.peek_line().startswith(b"--- ") and self.peek_line(1).startswith(b"+++ ")

    def is_at_file_diff(self) -> bool:
        """Whether git starts a file's diff at the current line. It skips an isolated header."""
        if self.peek_line().startswith(b"diff --git "):
            return bool(_GIT_HEADER.match(self.peek_line(1))) or self.peek_line(1).startswith(
                b"--- "
            )
        return self.is_at_file_names() and self.peek_line(2).startswith(b"@@ -")

    def read_prose(self) -> prose.ProseBlock:
        """The lines up to the next file's diff."""
        lines = []
        while self.peek_line() and not self.is_at_file_diff():
            lines.append(self.consume_line().rstrip(b"\r\n"))
        follows_added_line = bool(self.diff_lines) and self.diff_lines[-1].startswith(b"+")
        return prose.ProseBlock(self.file_name, tuple(lines), follows_added_line)

    def read_file_diff(self) -> None:
        """Validate one file's diff and append it to `diff_lines`."""
        # A diff of a CRLF file has CRs in its hunks alone. An editor or mailer added any others.
        self.has_crlf = self.lines[self.line_index].endswith(b"\r\n")
        header = []
        if self.peek_line().startswith(b"diff --git "):
            header.append(self.consume_line())
            while _GIT_HEADER.match(self.peek_line()):
                header.append(self.consume_line())
        if has_file_names := self.is_at_file_names():
            header += [self.consume_line(), self.consume_line()]
        self.file_name = _get_file_name(header)
        if header[0].endswith(b" \n"):
            self.reject_patch("whitespace damage: lines were padded with spaces", header[0])
        self.diff_lines += _normalize_strip_level(header, self.strip_level)
        if not header[0].startswith(b"diff --git "):
            self.roots.update(name.partition(b"/")[0] for name in _parse_file_names(header))
        header_text = b"".join(header)
        if _SUBMODULE.search(header_text):
            self.reject_patch(
                "the patch changes a submodule's commit, and contains none of its files",
                hint="Apply it with `git am`, update the submodule, and test that with --base.",
            )
        if has_file_names:
            self.read_hunk()
            while self.peek_line().startswith(b"@@"):
                self.read_hunk()
        elif self.peek_line() == b"GIT binary patch\n":
            self.read_binary_patch()
        elif self.peek_line().startswith(b"Binary files "):
            # git deletes a binary file by its full hash alone.
            if not _FULL_INDEX_DELETION.search(header_text):
                self.reject_patch(prose.CONTENT_OMITTED, self.peek_line(), prose.INCLUDE_CONTENT)
            self.diff_lines.append(self.consume_line())
        elif b"\ndeleted file mode " in header_text and _CONTENT.search(header_text):
            self.reject_irreversible_delete()
        elif _CONTENT.search(header_text) or not _NO_CONTENT.search(header_text):
            self.reject_patch("the file's diff is truncated or its header is damaged")

    def reject_irreversible_delete(self) -> NoReturn:
        self.reject_patch(
            "the diff omits the deleted lines, as `git format-patch -D` does",
            hint="git cannot apply it. Make the patch again without -D (--irreversible-delete).",
        )

    def read_hunk(self) -> None:
        header = self.consume_line()
        if header.startswith(b"@@ -?,? "):  # a rewrite, under -B -D
            self.reject_irreversible_delete()
        counts = _HUNK.match(header)
        if counts is None:
            self.reject_patch("the file's diff is truncated or has a damaged @@ line", header)
        old_count, new_count = int(counts[2] or 1), int(counts[3] or 1)
        if old_count == 0 and int(counts[1]):
            # git would add these lines at the end of the file.
            self.reject_patch(
                "a hunk has no context lines", header, "Make the diff again without -U0."
            )
        self.diff_lines.append(header)
        while old_count or new_count or self.peek_line().startswith(b"\\ "):
            line = self.consume_line()
            if line == b"\n":  # an empty context line whose space was trimmed
                line = b" \n"
            sign = line[:1]
            old_count -= sign in (b" ", b"-")
            new_count -= sign in (b" ", b"+")
            self.changed_line_count += sign in (b"+", b"-")
            if not line or line.startswith((b"@@ ", b"diff ")) or min(old_count, new_count) < 0:
                self.reject_patch("a hunk is truncated, or does not match its @@ line", header)
            if sign not in b" +-\\":
                if self.diff_lines[-1].rstrip() == b"--":
                    self.reject_patch("a hunk is truncated", header)
                self.reject_patch(
                    "whitespace damage: a line was wrapped or lost its first space", line
                )
            self.diff_lines.append(line)

    def read_binary_patch(self) -> None:
        self.diff_lines.append(self.consume_line())
        if not self.peek_line().startswith((b"literal ", b"delta ")):
            self.reject_patch("the binary patch is truncated")
        # git checks these blocks against their length and the file's hash.
        while self.peek_line().startswith((b"literal ", b"delta ")):
            while (line := self.consume_line()).strip():
                self.diff_lines.append(line)
            self.diff_lines.append(b"\n")


def _format_excerpt(text: bytes) -> str:
    return text[:100].decode(errors="replace").rstrip()


def _parse_file_names(header: list[bytes]) -> list[bytes]:
    lines = [line for line in header if line.startswith((b"--- ", b"+++ "))]
    names = [line[4:].split(b"\t")[0].strip() for line in lines]
    return [name for name in names if name != b"/dev/null"]


def _get_file_name(header: list[bytes]) -> bytes:
    return (_parse_file_names(header) or header[0].split())[-1].removeprefix(b"b/")


def _normalize_strip_level(header: list[bytes], strip_level: int | None) -> list[bytes]:
    """`header` rewritten for -p1. At another level, git creates new files at the wrong path."""
    is_git_diff = header[0].startswith(b"diff --git ")
    if is_git_diff and (paths := _parse_unprefixed_paths(header)):
        first_line = b"diff --git %s %s\n" % (
            _replace_path_prefix(paths[0], 0),
            _replace_path_prefix(paths[1], 0),
        )
        return [first_line, *(_replace_line_prefix(line, 0) for line in header[1:])]
    if strip_level is None and not is_git_diff:
        unprefixed_flags = (
            b"/" not in name or _TOP_LEVEL_DIRECTORY.match(name)
            for name in _parse_file_names(header)
        )
        strip_level = 0 if any(unprefixed_flags) else 1
    if is_git_diff or strip_level is None or strip_level == 1:
        return header
    return [_replace_line_prefix(line, strip_level) for line in header]


def _parse_unprefixed_paths(header: list[bytes]) -> list[bytes]:
    """The two paths of a header that git wrote with --no-prefix."""
    path_pair = header[0].removeprefix(b"diff --git ").rstrip(b"\n")
    renamed_paths = re.findall(rb"^(?:rename|copy) (?:from|to) (.*)", b"".join(header), re.M)
    paths = renamed_paths if len(renamed_paths) == 2 else [path_pair[: len(path_pair) // 2]] * 2
    return paths if path_pair == b" ".join(paths) else []


def _replace_line_prefix(line: bytes, strip_level: int) -> bytes:
    return (
        line[:4] + _replace_path_prefix(line[4:], strip_level)
        if _parse_file_names([line])
        else line
    )


def _replace_path_prefix(path: bytes, strip_level: int) -> bytes:
    quote = b'"' if path.startswith(b'"') else b""
    return quote + b"a/" + path.removeprefix(quote).split(b"/", strip_level)[-1]
