"""Detects a file's language from its path, and strips comments and help text."""

import re
from enum import Enum, auto
from posixpath import basename


class Language(Enum):
    PROSE = auto()
    C = auto()  # any input of the C preprocessor
    KCONFIG = auto()
    MAKE = auto()
    OTHER = auto()


_PROSE = re.compile(
    r"""(Documentation|LICENSES|\.github)/.* | MAINTAINERS | CREDITS | COPYING | kxlab\.toml
    | \.[^/]+ | (.*/)?(README[^/]*|TODO|\.gitignore) | .*\.(rst|md)""",
    re.VERBOSE,
)
_C_COMMENT = re.compile(
    r"""("(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])')|/\*.*?\*/|//(?:\\\n|[^\n])*""", re.DOTALL
)


def detect_language(path: str) -> Language:
    name = basename(path)
    # A target's fragment can be in any directory, including the documentation.
    if name.startswith("Kconfig") or name.endswith(("defconfig", ".config")):
        return Language.KCONFIG
    if _PROSE.fullmatch(path):
        return Language.PROSE
    if name.endswith((".c", ".h", ".S", ".dts", ".dtsi")):
        return Language.C
    if name.startswith(("Makefile", "Kbuild")):
        return Language.MAKE
    return Language.OTHER


def get_code_lines(path: str, text: str) -> list[str]:
    """The file's lines with comments and help texts blanked; line N is at index N - 1."""
    language = detect_language(path)
    if language is Language.C:
        return _C_COMMENT.sub(
            lambda match: match[1] or " " + "\n" * match[0].count("\n"), text
        ).split("\n")
    lines = text.split("\n")
    if language is Language.KCONFIG:
        lines = _blank_help_text(lines)
    if language in (Language.KCONFIG, Language.MAKE):
        return [
            "" if re.match(r"\s*#(?! CONFIG_\w+ is not set).*(?<!\\)$", line) else line
            for line in lines
        ]
    return lines


def _blank_help_text(lines: list[str]) -> list[str]:
    result_lines: list[str] = []
    in_help, help_indent = False, 0
    for line in lines:
        indent = len(line.expandtabs()) - len(line.expandtabs().lstrip())
        if in_help and line.strip():
            help_indent = help_indent or indent
            in_help = indent >= help_indent > 0
        if line.strip() == "help" and not in_help:
            in_help, help_indent = True, 0
        result_lines.append("" if in_help else line)
    return result_lines
