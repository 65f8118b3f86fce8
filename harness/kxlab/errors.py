"""Errors, classified by cause. A failed build or boot is data, not an error."""

import difflib
import os
import re
import traceback
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path


class KxlabError(Exception):
    """An error that the user can correct. `hint` describes how."""

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message)
        self.hint = hint

    def format_message(self) -> str:
        return f"{self}\n{self.hint}" if self.hint else str(self)


class InputError(KxlabError):
    """The request is invalid, and nothing was run."""


class HostError(KxlabError):
    """The host failed or lacks a dependency. The error is unrelated to the patch."""


def require_utf8(text: str) -> None:
    """Raise InputError if `text`, a path or an argument, has bytes that are not UTF-8."""
    for line in text.splitlines():
        if re.search("[\udc80-\udcff]", line):
            escaped = line.encode(errors="surrogateescape").decode(errors="backslashreplace")
            raise InputError(
                f"result.json cannot record text that is not UTF-8: {escaped}",
                "Rename or re-encode it.",
            )


def format_error(error: BaseException) -> str:
    """The message that is shown to the user for `error`."""
    if isinstance(error, KxlabError):
        return error.format_message()
    if isinstance(error, OSError):
        return str(error)
    return "internal error\n" + "".join(traceback.format_exception(error))


def suggest_name(name: str, known_names: Collection[str], aliases: Collection[str] = ()) -> str:
    """The hint for an unknown `name`: the closest name or alias, and then all `known_names`."""
    matches = difflib.get_close_matches(name.lower(), [*known_names, *aliases], 1)
    suggestion = f"Did you mean {matches[0]}? " if matches else ""
    return f"{suggestion}Known: {', '.join(known_names)}."


def create_read_error(file: Path | str, error: OSError) -> InputError:
    """The error for a file that the user named. For a mistyped name, it suggests the closest."""
    path, hint = Path(file), ""
    if isinstance(error, FileNotFoundError):
        hint = "Give the path of an existing file, absolute or from the current directory."
        with suppress(OSError):
            if matches := difflib.get_close_matches(path.name, os.listdir(path.parent), 1):
                hint = f"Did you mean {path.parent / matches[0]}?"
    name = os.fsencode(path).decode(errors="replace")
    return InputError(f"cannot read {name}: {error.strerror}", hint)
