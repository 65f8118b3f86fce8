"""Parses the log of a make target, which can contain the output of dtc."""

import re
from collections.abc import Callable

from msgspec.structs import replace

from kxlab.build import logs
from kxlab.model.records import Diagnostic

_DTC_LOCATION = r"(?P<path>[^\s:]+)(?::(?P<line>\d{1,9})\.[\d.-]+)?"
_DTC_WARNING = re.compile(rf"{_DTC_LOCATION}: (?P<text>Warning \(\w+\): .*)")
_DTC_CHECK_ERROR = re.compile(rf"{_DTC_LOCATION}: (?P<text>ERROR \(\w+\): .*)")
_DTC_PARSE_ERROR = re.compile(rf"(?:Lexical e|E)rror: {_DTC_LOCATION}(?<=\d) (?P<text>.*)")
# These lines only repeat that an earlier diagnostic was printed.
_SUMMARY_LINE = re.compile(
    r"\): Failed prerequisite '|^ERROR: Input tree has errors"
    r"|^FATAL ERROR: (Unable to parse|Syntax error parsing) input tree"
)
# Neither is a diagnostic of the code: perf compares its copies of headers with the kernel's.
_NOTICE_LINE = re.compile(r"^Warning: Kernel ABI header|^make(\[\d+\])?: warning: ")
_TEMPORARY_FILE = re.compile(r"/tmp/cc\w{6}\b")
_MISSING_LIBRARY = re.compile(r"(?m)^\S*ld(?:\.\w+)?: (cannot find -l)")


def parse_log(
    log: str, ok: bool, resolve_path: Callable[[str], str]
) -> tuple[tuple[Diagnostic, ...], tuple[Diagnostic, ...]]:
    """The errors and the warnings. `resolve_path` makes a path relative to the source root."""
    log = _MISSING_LIBRARY.sub(r"ld: error: \1", _TEMPORARY_FILE.sub("/tmp/cc", log))
    errors, warnings, other_lines = [], [], []
    for line in log.split("\n"):
        if _SUMMARY_LINE.search(line) or _NOTICE_LINE.search(line):
            continue
        if match := _DTC_WARNING.fullmatch(line):
            warnings.append(_create_dtc_diagnostic(match))
        elif match := _DTC_CHECK_ERROR.fullmatch(line) or _DTC_PARSE_ERROR.fullmatch(line):
            errors.append(_create_dtc_diagnostic(match))
        else:
            other_lines.append(line)
    other_log = "\n".join(other_lines)
    for _, lines in logs.split_by_target(other_log):
        warnings += logs.parse_warnings(lines)
    if not ok:
        errors += logs.parse_errors(other_log)
    # make's and the compiler driver's exit messages matter only if nothing names the cause.
    causes = [each for each in errors if not re.match(r"collect2: |make.*\] Error \d", each.key)]

    def resolve_paths(diagnostics: list[Diagnostic]) -> tuple[Diagnostic, ...]:
        return tuple(
            replace(each, path=resolve_path(each.path)) if each.path else each
            for each in logs.deduplicate_diagnostics(diagnostics)
        )

    return resolve_paths(causes or errors), resolve_paths(warnings)


def is_dtc_warning(diagnostic: Diagnostic) -> bool:
    return diagnostic.key.startswith("dtc: Warning (")


def _create_dtc_diagnostic(match: re.Match[str]) -> Diagnostic:
    """The key has no path: a check's message names the node, which can move between files."""
    message = match[0][:500]
    key = f"dtc: {match['text']}"
    return Diagnostic(key, message, (message,), match["path"], int(match["line"] or 0))
