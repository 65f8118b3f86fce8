"""Everything that one check collected on one target. This is what the result cache stores."""

from typing import Any

from kxlab.model.base import Record, Sides
from kxlab.model.findings import MissingResult
from kxlab.model.measures import Coverage
from kxlab.model.records import Boot, Build

# The variant of the kernels that are sized. Others have further options or a probe.
MAIN_VARIANT = ""
# The subject of the missing result of a check that could not finish.
INCOMPLETE = "incomplete"


class CheckRecord(Record, frozen=True, kw_only=True):
    evidence: Any = None  # the check's own, as built-in types; None if it did not finish
    unaffected: bool = False  # the target's build reads nothing that the patch touches
    impossible: str = ""  # why the target cannot exist
    provisional: bool = False

    # What the check obtained from its TargetContext.
    builds: dict[str, Sides[Build | None]] = {}  # by variant
    boots: dict[str, Sides[tuple[Boot, ...]]] = {}  # every attempt, by plan name
    optional_plans: tuple[str, ...] = ()  # their inconclusive failures are no missing results
    coverage: tuple[tuple[Coverage, ...], ...] = ()  # each in the order of the hunks
    notes: tuple[str, ...] = ()
    missing_results: tuple[MissingResult, ...] = ()
