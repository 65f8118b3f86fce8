"""What all records share."""

from enum import StrEnum
from typing import Literal

import msgspec

Side = Literal["base", "patched"]
SIDES: tuple[Side, Side] = ("base", "patched")


class Record(msgspec.Struct, frozen=True):
    """An immutable, serialisable value."""


class Sides[T](Record, frozen=True):
    """One value for each side."""

    base: T
    patched: T

    def items(self) -> tuple[tuple[Side, T], tuple[Side, T]]:
        return (("base", self.base), ("patched", self.patched))


class Outcome(StrEnum):
    PASS = "pass"
    FAIL = "fail"
    SKIP = "skip"
    CRASH = "crash"
    TIMEOUT = "timeout"
    NOT_RUN = "not-run"


class Log(Record, frozen=True):
    """A log, and the command that reproduces it."""

    path: str = ""  # relative to the directory of result.json
    text: str = ""  # its tail, without progress lines
    replay: str = ""
