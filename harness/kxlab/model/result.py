"""result.json: everything that any report shows."""

from enum import StrEnum
from pathlib import Path
from typing import Any, Literal

import msgspec

from kxlab.errors import InputError
from kxlab.model.base import Record, Sides
from kxlab.model.change import Change
from kxlab.model.findings import CheckResult, Finding, MissingResult
from kxlab.model.measures import Bench, CodeDiff, Coverage, Hook, Size
from kxlab.model.policy import Policy
from kxlab.model.records import Boot, Build
from kxlab.model.timing import TimingResult
lazy from kxlab.model import migration

SCHEMA_VERSION = 1


class Verdict(StrEnum):
    PASS = "pass"
    FAIL = "fail"
    UNJUDGED = "unjudged"
    # These two are for targets alone, and count neither way.
    UNAFFECTED = "unaffected"
    IMPOSSIBLE = "impossible"


class PatchResult(Record, frozen=True):
    """The result of one patch of the series on one target."""

    number: int  # from 1
    subject: str
    commit: str = ""
    # The last earlier patch that builds; 0 is base.
    baseline_patch_number: int = msgspec.field(name="against", default=0)
    unaffected: bool = False
    bytes: Sides[int] | None = None
    instructions: dict[str, Sides[float]] = {}  # by benchmark
    findings: tuple[Finding, ...] = ()  # those that it introduced, accepted growth included
    missing_results: tuple[MissingResult, ...] = ()
    # The messages of `missing_results`.
    missing_result_messages: tuple[str, ...] = msgspec.field(name="gaps", default=())
    broken_by: int = 0  # an earlier patch whose failure left this result incomplete


class Target(Record, frozen=True):
    id: str
    arch: str
    cc: str = "gcc"
    profile: str = "lean"

    # Recorded by the job.
    unaffected: bool = False  # its build reads nothing that the patch touches
    impossible: str = ""  # why this combination cannot exist
    host_error: str = ""
    provisional: bool = False  # from --quick: files that read the patch were not all rebuilt
    bootable: bool = True  # False for a build-and-size target
    objects_only: bool = False  # it compiles single objects, and has no size, boots or bench
    compiler: str = ""  # of an `objects_only` target: the first line of its --version
    plans: tuple[str, ...] = ()  # names of the boots expected on each side
    notes: tuple[str, ...] = ()
    build: Sides[Build | None] = Sides(None, None)
    boots: Sides[tuple[Boot, ...]] = Sides((), ())
    config_changes: dict[str, Sides[str]] = {}
    size: Size | None = None
    bench: dict[str, Bench] = {}  # counted under emulation
    timed: dict[str, TimingResult] = {}
    # Each must have a result.
    requested_benchmarks: tuple[str, ...] = msgspec.field(name="asked", default=())
    append: str = ""  # the user's kernel parameters
    mitigations_without: dict[str, str] | None = None  # base's, in a boot without those
    hooks: tuple[Hook, ...] = ()
    coverage: tuple[Coverage, ...] = ()  # in the order of `change.hunks`; empty if unknown
    code: CodeDiff | None = None
    steps: tuple[PatchResult, ...] = ()  # from --each-patch
    # The options that --profile auto set.
    selected_options: tuple[str, ...] = msgspec.field(name="picked", default=())
    opts_in: bool = False  # one of those is new, so no budget applies
    evidence: dict[str, Any] = {}  # by check
    checks: dict[str, CheckResult] = {}

    # Computed from `checks`, `steps` and the policy.
    verdict: Verdict = Verdict.UNJUDGED
    findings: tuple[Finding, ...] = ()
    accepted: tuple[Finding, ...] = ()
    advisories: tuple[Finding, ...] = ()
    fixes: tuple[Finding, ...] = ()
    known: tuple[Finding, ...] = ()  # findings that base has too
    missing_results: tuple[MissingResult, ...] = ()
    accepted_missing_results: tuple[MissingResult, ...] = ()
    # The messages of `missing_results`.
    missing_result_messages: tuple[str, ...] = msgspec.field(name="gaps", default=())


class Result(Record, frozen=True, kw_only=True):
    schema: Literal[1] = 1
    verdict: Verdict = Verdict.UNJUDGED
    provisional: bool = False  # True if any target is provisional
    summary: str = ""  # the rest of the verdict line
    # These five belong to no one target.
    findings: tuple[Finding, ...] = ()
    accepted: tuple[Finding, ...] = ()
    missing_results: tuple[MissingResult, ...] = ()
    accepted_missing_results: tuple[MissingResult, ...] = ()
    # The messages of `missing_results`.
    missing_result_messages: tuple[str, ...] = msgspec.field(name="gaps", default=())
    checks: tuple[str, ...] = ()  # those that have a target in the plan
    skipped_checks: tuple[str, ...] = ()  # left out by the user
    run_checks: dict[str, CheckResult] = {}  # each check's result for the run as a whole
    hunks_built: int = 0
    hunks_executed: int = 0
    hunks_total: int = 0  # without the exempt ones
    coverage: tuple[Coverage, ...] = ()  # each hunk's best over all targets
    kxlab: str = ""  # version
    change: Change
    policy: Policy = Policy()
    planned: tuple[str, ...] = ()  # ids of all targets, those of other shards too
    # Code for which --profile auto found no target, and why.
    uncovered_hunks: tuple[str, ...] = msgspec.field(name="left", default=())
    targets: tuple[Target, ...] = ()


class _SchemaHeader(Record, frozen=True):
    schema: int = SCHEMA_VERSION
    checks: object = None  # 0.1.0 wrote none


def load_result(path: Path) -> Result:
    """Read the result.json at `path`, or in the directory `path`."""
    file = path / "result.json" if path.is_dir() else path
    try:
        data = file.read_bytes()
        header = msgspec.json.decode(data, type=_SchemaHeader)
        if header.schema > SCHEMA_VERSION:
            raise InputError(
                f"{file} has schema {header.schema}, and this kxlab reads schema {SCHEMA_VERSION}",
                "Upgrade kxlab to open it.",
            )
        result = msgspec.json.decode(data, type=Result)
        return migration.add_checks(result) if header.checks is None else result
    except OSError as error:
        raise InputError(
            f"cannot read {file}: {error.strerror}",
            "Name the --out directory of a run, or its result.json.",
        ) from error
    except msgspec.DecodeError as error:
        raise InputError(f"{file} is not a kxlab result of schema 1: {error}") from error


def encode_result(result: Result) -> bytes:
    return msgspec.json.format(msgspec.json.encode(result), indent=1) + b"\n"


def save_result(result: Result, directory: Path) -> Path:
    directory.mkdir(parents=True, exist_ok=True)
    temporary_path = directory / ".result.json.partial"
    temporary_path.write_bytes(encode_result(result))
    return temporary_path.replace(directory / "result.json")
