"""What a check concludes: findings, missing results and metrics, each identified by a key."""

import hashlib
import re
from collections.abc import Sequence
from enum import StrEnum
from typing import Any

import msgspec

from kxlab.model.base import Log, Record, Sides
from kxlab.model.measures import Bench, CodeDiff, Hook, Size

# Stands for the check in the key of a missing result that belongs to none, such as a lost shard.
RUN = "run"

_MAX_SUBJECT_LENGTH = 60


class Kind(StrEnum):
    BUILD = "build"
    WARNING = "warning"
    BOOT = "boot"
    TEST = "test"
    SIZE = "size"
    BENCH = "bench"
    SYSCALL = "syscall"

    @property
    def is_growth(self) -> bool:
        """Whether a budget decides it, so that --accept-growth covers it."""
        return self in (Kind.SIZE, Kind.BENCH)

    @property
    def is_breakage(self) -> bool:
        """Whether it keeps later revisions from giving complete results until it is fixed."""
        return self in (Kind.BUILD, Kind.BOOT, Kind.TEST)

    @property
    def needs_boot(self) -> bool:
        return self in (Kind.BOOT, Kind.TEST, Kind.BENCH, Kind.SYSCALL)


class Finding(Record, frozen=True):
    kind: Kind
    message: str
    lines: tuple[str, ...] = ()  # the deciding log lines, or what grew
    log: Log | None = None  # without its text
    check: str = ""
    key: str = ""  # the same on every target and revision that has this finding
    reason: str = ""  # why it was accepted
    path: str = ""  # the source file, if it is known
    line: int = 0  # the line number in `path` on patched, if it is known
    commit: str = ""  # for display: the patch of the series that introduced it, if it is known


class MissingResult(Record, frozen=True):
    message: str
    check: str = ""
    key: str = ""
    # True for a consequence of a finding or of another missing result. It counts only when all
    # of those are accepted.
    secondary: bool = False
    reason: str = ""  # why it was accepted
    base_fails: bool = False  # the cause is a failure that base has too


class Measurement(Record, frozen=True):
    """A figure that every report shows, without knowing the check that measured it."""

    name: str
    base: float | None  # None if base could not supply it
    patched: float
    unit: str = ""


class CheckStatus(StrEnum):
    """In order of precedence, for summarising a check over several targets."""

    FAIL = "fail"
    UNJUDGED = "unjudged"
    PASS = "pass"
    NOT_REACHED = "not-reached"  # it compiled or ran none of the change
    UNAFFECTED = "unaffected"


class TargetDetails(Record, frozen=True, kw_only=True, omit_defaults=True):
    """Values for the fields of the same names in `Target`, which scripts read."""

    compiler: str = ""
    config_changes: dict[str, Sides[str]] = {}
    size: Size | None = None
    code: CodeDiff | None = None
    hooks: tuple[Hook, ...] = ()
    bench: dict[str, Bench] = {}
    requested_benchmarks: tuple[str, ...] = msgspec.field(name="asked", default=())
    append: str = ""
    mitigations_without: dict[str, str] | None = None


class CheckResult(Record, frozen=True, kw_only=True):
    """One check's conclusion, before acceptances are applied."""

    status: CheckStatus = CheckStatus.PASS
    findings: tuple[Finding, ...] = ()
    advisories: tuple[Finding, ...] = ()  # reported, but without effect on the verdict
    fixes: tuple[Finding, ...] = ()  # failures of base that patched does not have
    known: tuple[Finding, ...] = ()  # findings that base has too
    missing_results: tuple[MissingResult, ...] = ()
    metrics: tuple[Measurement, ...] = ()
    details: TargetDetails = TargetDetails()  # moved into the Target before it is stored


def merge_check_results(results: Sequence[CheckResult]) -> CheckResult:
    """The items of all `results`, without duplicates, and the status and details of the last."""
    lists: dict[str, Any] = {
        name: tuple(dict.fromkeys(item for result in results for item in getattr(result, name)))
        for name in ("findings", "advisories", "fixes", "known", "missing_results", "metrics")
    }
    return msgspec.structs.replace(results[-1] if results else CheckResult(), **lists)


def make_key(check: str, subject: str) -> str:
    """CHECK:SUBJECT, as one shell word. A subject that had to be shortened ends in its hash."""
    sanitized = re.sub(r"[^A-Za-z0-9_./:+-]+", "-", subject).strip("-")
    if sanitized != subject or len(sanitized) > _MAX_SUBJECT_LENGTH:
        checksum = hashlib.sha256(subject.encode(errors="surrogatepass")).hexdigest()[:10]
        sanitized = f"{sanitized[:_MAX_SUBJECT_LENGTH].rstrip('-')}-{checksum}"
    return f"{check}:{sanitized}"


def create_finding(
    check: str,
    subject: str,
    kind: Kind,
    message: str,
    lines: tuple[str, ...] = (),
    log: Log | None = None,
    *,
    path: str = "",
    line: int = 0,
    commit: str = "",
) -> Finding:
    """`subject` identifies the finding, and so holds no line number, address or amount."""
    log_reference = log and Log(log.path, replay=log.replay)
    key = make_key(check, subject)
    return Finding(
        kind, message, lines, log_reference, check, key, path=path, line=line, commit=commit
    )


def create_missing_result(
    check: str, subject: str, message: str, *, secondary: bool = False, base_fails: bool = False
) -> MissingResult:
    return MissingResult(message, check, make_key(check, subject), secondary, base_fails=base_fails)
