"""What was timed on the two sides of a target. These figures are samples, never exact."""

from enum import StrEnum

from kxlab.model.base import Record, Sides

DEFAULT_BOOTS = 12  # of each side
MIN_BOOTS = 3
MAX_BOOTS = 10_000

# A report holds several intervals, and at 95% one of them would often mislead.
CONFIDENCE = 0.99


class Platform(StrEnum):
    KVM = "kvm"
    HARDWARE = "hardware"  # an imported bundle
    EMULATION = "emulation"  # a dry run: its times do not reflect the patch


class TimingVerdict(StrEnum):
    FASTER = "faster"
    SLOWER = "slower"
    INCONCLUSIVE = "inconclusive"
    NO_RESULT = "no-result"  # for any timing under emulation


class Estimate(Record, frozen=True):
    """One figure, per operation."""

    samples: Sides[tuple[float, ...]]  # one for each boot; the nth of each side are a pair
    mean: Sides[float]  # geometric
    change: float  # percent of base
    low: float  # the bounds of its confidence interval
    high: float


class TimingResult(Record, frozen=True):
    verdict: TimingVerdict
    platform: Platform
    unit: str  # one operation
    scale: str  # of `time`: "ns", or the ticks of a benchmark's own counter
    time: Estimate
    # If inconclusive, the boots per side required to resolve the observed change; None if that
    # exceeds MAX_BOOTS.
    boots_needed: int | None = None
    confidence: float = CONFIDENCE
    counters: dict[str, Estimate] = {}  # from the PMU, if every boot could read them
    machine: str = ""  # as the guest names it
    mitigations: Sides[dict[str, str]] | None = None  # by vulnerability, from the guest
    notes: tuple[str, ...] = ()

    @property
    def boots(self) -> int:
        """The number of boots of each side."""
        return len(self.time.samples.base)
