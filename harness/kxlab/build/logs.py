"""Reads kbuild's log: its targets, and the diagnostics that each produced."""

import re
from collections.abc import Iterable, Iterator
from posixpath import normpath

from kxlab.model.records import Diagnostic

_PROGRESS_LINE = re.compile(r"  ([A-Z][A-Z0-9_-]+)(?: \[M\])? +(\S+).*")
_MAKE_STATUS = re.compile(
    r"make(\[\d+\])?: ((Entering|Leaving) directory|warning: .*jobserver)"
    r"|Kernel: \S+ is ready|#( .*)?$"
)
_WARNING = re.compile(r"(?:^|: )warning: ", re.IGNORECASE)
_ERROR = re.compile(
    r"(?:^|: )(?:fatal )?error: |undefined reference to|multiple definition of|: syntax error"
    r"|^\S+:\d+: \*\*\* |No rule to make target|Can't find default configuration",
    re.IGNORECASE,
)
_PREAMBLE = re.compile(r"In (?:function|file included)|At top level|^ +(?:inlined )?from ")
_SCOPE = re.compile(r"In function '(\w+)|: At top level:")
_CLANG_FRAME_FUNCTION = re.compile(r" exceeds limit \(\d+\) in '(\w+)'")
_LOCATION = re.compile(r"([^\s:<]+):(\d{1,9}):")
_SNIPPET = re.compile(r" *\d* \|")
# These messages indicate a failure of the host, whatever the source.
_HOST_FAULT = re.compile(
    r"No space left on device|Disk quota exceeded|Cannot allocate memory|memory exhausted"
    r"|out of memory allocating|(Killed|Terminated|Interrupt) signal terminated program"
    r"|\] (Killed|Terminated|Interrupt|Hangup|Error 1(29|30|37|43|52|53))$|command: Killed$"
    r"|^Killed$|(File size|CPU time) limit exceeded"
    r"|terminated with signal (9|15)|Resource temporarily unavailable|Input/output error"
    r"|Too many open files|^bwrap: "
)
# What varies for one diagnostic: lines, columns, offsets, compiler counters and frame sizes.
_VOLATILE_TEXT = re.compile(
    r":\d+(?=[:\s,]|$)|\+0x[0-9a-f]+|(?<=\w)\.\d+\b|(?<=_UNIQUE_ID_)\w+"
    r"|(?<=frame size of )\d+|(?<=frame size \()\d+"
)
_MAX_CONTEXT_LINES = 8


def split_by_target(log: str) -> Iterator[tuple[str, list[str]]]:
    """Each make target, and its output lines. make must run with -Otarget."""
    name, output = "", list[str]()
    for line in log.split("\n"):
        if step := _PROGRESS_LINE.fullmatch(line):
            yield name, output
            name, output = step[2], []
        elif line.strip() and not _MAKE_STATUS.match(line):
            output.append(line)
    yield name, output


def parse_warnings(lines: list[str]) -> list[Diagnostic]:
    return list(_parse_diagnostics(lines, _WARNING))


def parse_errors(log: str) -> list[Diagnostic]:
    """Every error of a failed build. Never empty."""
    if diagnostics := deduplicate_diagnostics(
        error for _, output in split_by_target(log) for error in _parse_diagnostics(output, _ERROR)
    ):
        return diagnostics
    lines = strip_progress_lines(log)
    message = next((line for line in lines if "***" in line), "make failed")
    return [
        Diagnostic(_VOLATILE_TEXT.sub("", message), message, tuple(lines[-_MAX_CONTEXT_LINES:]))
    ]


def find_host_fault(log: str) -> str:
    lines = (line for line in log.split("\n") if not _SNIPPET.match(line) and "#error" not in line)
    return next(
        (line for line in lines if _HOST_FAULT.search(line) and not _WARNING.search(line)), ""
    )


def strip_progress_lines(log: str) -> list[str]:
    return [line for _, output in split_by_target(log) for line in output]


def deduplicate_diagnostics(diagnostics: Iterable[Diagnostic]) -> list[Diagnostic]:
    """One of each: a header's warning comes from every file that includes it."""
    return list({(item.key, item.message): item for item in diagnostics}.values())


def _parse_diagnostics(lines: list[str], severity: re.Pattern[str]) -> Iterator[Diagnostic]:
    function = ""
    for index, line in enumerate(lines):
        if _SNIPPET.match(line):
            continue
        # gcc names a function once, before the first of its diagnostics.
        if scope := _SCOPE.search(line):
            function = scope[1] or ""
        if not severity.search(line):
            continue
        location = _LOCATION.match(line)
        frame = _CLANG_FRAME_FUNCTION.search(line)
        enclosing_function = frame[1] if frame else function
        yield Diagnostic(
            _VOLATILE_TEXT.sub("", line),
            line[:500],
            tuple(text[:500] for text in (line, *_select_context(lines, index))),
            path=normpath(location[1]) if location else "",
            line=int(location[2]) if location else 0,
            function=enclosing_function if location else "",
        )


def _select_context(lines: list[str], index: int) -> Iterator[str]:
    """The source snippet and the notes that follow the diagnostic `lines[index]`."""
    for line in lines[index + 1 : index + _MAX_CONTEXT_LINES]:
        starts_next = any(pattern.search(line) for pattern in (_WARNING, _ERROR, _PREAMBLE))
        if (starts_next or "***" in line) and not _SNIPPET.match(line):
            return
        yield line
