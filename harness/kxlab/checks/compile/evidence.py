"""What `compile` records for one target."""

import msgspec

from kxlab.model.base import Record
from kxlab.model.findings import CheckResult
from kxlab.model.measures import Coverage


class UnbuiltBlock(Record, frozen=True):
    """Lines of a hunk that one target did not compile."""

    hunk_index: int
    line: int
    coverage: Coverage


class CompileEvidence(Record, frozen=True, kw_only=True):
    """Failed kernel builds are evaluated from the context's log, as for every check."""

    result: CheckResult = msgspec.field(default_factory=CheckResult)  # no policy applies to it
    coverage: tuple[Coverage, ...] = ()
    unbuilt_blocks: tuple[UnbuiltBlock, ...] | None = None  # None if the target links a kernel
    excused_paths: tuple[str, ...] = ()  # their compiler is a missing result already
