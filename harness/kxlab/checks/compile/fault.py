"""A difference between the sides under one config, before its commit and its log are added."""

from enum import Enum, auto

from kxlab.model.base import Record
from kxlab.model.findings import Kind


class Severity(Enum):
    FINDING = auto()
    STYLE = auto()  # an advisory in a backport, which its sender must not edit; else a finding
    ADVISORY = auto()
    FIX = auto()  # base has the fault, and patched does not


class Fault(Record, frozen=True, kw_only=True):
    kind: Kind
    severity: Severity = Severity.FINDING
    subject: str  # for the key: the same on every target, and without line numbers or amounts
    message: str
    lines: tuple[str, ...] = ()
    path: str = ""  # the source file that has the fault, if there is one
    line: int = 0
    # The replay command runs make with these arguments under the config, and then this shell
    # command, in which $S is the source tree and $O is the output directory.
    make_arguments: tuple[str, ...] = ()
    replay_command: str = ""
