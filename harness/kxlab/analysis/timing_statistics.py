"""Tests whether a change in time is statistically significant.

A boot is one sample: batches within a boot share its memory layout, and are not independent.
Consecutive boots of the two sides form a pair, so that slow drift cancels. The confidence interval
is Student's t interval on the logarithms of the pairs' ratios.
"""

import math
import statistics
import zlib
from collections.abc import Mapping, Sequence

lazy from scipy.special import stdtrit

from kxlab.errors import InputError
from kxlab.model.base import SIDES, Side, Sides
from kxlab.model.measures import extract_mitigations
from kxlab.model.timing import (
    CONFIDENCE,
    MAX_BOOTS,
    MIN_BOOTS,
    Estimate,
    Platform,
    TimingResult,
    TimingVerdict,
)

Facts = Mapping[str, str]

# As in rootfs/guest/timed.c.
_FACT_PREFIX = "timed."
_COUNTERS = ("cycles", "instructions", "kernel-l1i-misses", "user-l1i-misses")

_POWER = 0.9
_UPPER_QUANTILE = (1 + CONFIDENCE) / 2


def validate_boot_count(boot_count: int) -> None:
    if not MIN_BOOTS <= boot_count <= MAX_BOOTS:
        raise InputError(
            f"a timing requires {MIN_BOOTS} to {MAX_BOOTS:,} boots per side, not {boot_count}"
        )


def get_boot_side(boot_number: int) -> Side:
    """The side of the 1-based `boot_number`: base, patched, patched, base, and so on.

    The order within a pair alternates, because the position in a pair can bias the time.
    """
    return SIDES[boot_number // 2 % 2]


def read_fact(facts: Facts, name: str, field: str) -> str | None:
    """The value of `field` for benchmark `name`, or None if it is absent or fails its CRC."""
    key = f"{_FACT_PREFIX}{name}.{field}"
    value, _, checksum = facts.get(key, "").rstrip().rpartition(" ")
    return value if checksum == f"{zlib.crc32(f'{key} {value}'.encode()):08x}" else None


def has_sample(facts: Facts, name: str) -> bool:
    """Whether `facts` contains a valid sample of benchmark `name`."""
    has_metadata = read_fact(facts, name, "unit") and read_fact(facts, name, "scale")
    return bool(has_metadata and _read_positive_number(facts, name, "time"))


def describe_coarse_clock(facts: Facts, name: str) -> str:
    """Why the guest's clock could not time benchmark `name`, or "" if it could."""
    clock_source = read_fact(facts, name, "clock") or ""
    if read_fact(facts, name, "scale") == "ns" and clock_source.endswith("jiffies"):
        return f"the clock source was {clock_source}, which only counts timer ticks"
    return ""


def evaluate_timing(
    name: str, boots: Sides[list[Facts]], platform: Platform, notes: Sequence[str] = ()
) -> TimingResult:
    """Evaluate benchmark `name`. The sides have equally many `boots`, each with a sample."""

    def collect_samples(field: str) -> Sides[tuple[float, ...]]:
        return Sides(
            *(
                tuple(_read_positive_number(f, name, field) for f in side)
                for _, side in boots.items()
            )
        )

    first_facts, time_estimate = boots.base[0], estimate_change(collect_samples("time"))
    counter_samples = {field: collect_samples(field) for field in _COUNTERS}
    verdict = (
        TimingVerdict.NO_RESULT
        if platform is Platform.EMULATION
        else classify_estimate(time_estimate)
    )
    return TimingResult(
        verdict,
        platform,
        read_fact(first_facts, name, "unit") or "",
        read_fact(first_facts, name, "scale") or "",
        time_estimate,
        estimate_required_boots(time_estimate) if verdict is TimingVerdict.INCONCLUSIVE else None,
        counters={
            k: estimate_change(v) for k, v in counter_samples.items() if all((*v.base, *v.patched))
        },
        machine=read_fact(first_facts, "boot", "machine") or "",
        mitigations=Sides(extract_mitigations(first_facts), extract_mitigations(boots.patched[0])),
        notes=tuple(notes),
    )


def estimate_change(samples: Sides[tuple[float, ...]]) -> Estimate:
    boot_count, (mean_log_ratio, standard_deviation) = (
        len(samples.base),
        _compute_log_ratio_statistics(samples),
    )
    margin = (
        _compute_t_quantile(boot_count - 1, _UPPER_QUANTILE)
        * standard_deviation
        / math.sqrt(boot_count)
    )
    change, low, high = (100 * math.expm1(mean_log_ratio + x) for x in (0, -margin, margin))
    mean = Sides(*(statistics.geometric_mean(side) for _, side in samples.items()))
    return Estimate(samples, mean, change, low, high)


def classify_estimate(time_estimate: Estimate) -> TimingVerdict:
    if time_estimate.high < 0:
        return TimingVerdict.FASTER
    return TimingVerdict.SLOWER if time_estimate.low > 0 else TimingVerdict.INCONCLUSIVE


def estimate_required_boots(time_estimate: Estimate) -> int | None:
    """The boots per side that detect the observed change with probability `_POWER`."""
    mean_log_ratio, standard_deviation = _compute_log_ratio_statistics(time_estimate.samples)
    for boot_count in range(len(time_estimate.samples.base) + 1, MAX_BOOTS + 1):
        quantile_sum = _compute_t_quantile(boot_count - 1, _UPPER_QUANTILE) + _compute_t_quantile(
            boot_count - 1, _POWER
        )
        if quantile_sum * standard_deviation < abs(mean_log_ratio) * math.sqrt(boot_count):
            return boot_count
    return None


def _compute_log_ratio_statistics(samples: Sides[tuple[float, ...]]) -> tuple[float, float]:
    """The mean and standard deviation of log(patched / base) over the pairs in `samples`."""
    log_ratios = [
        math.log(new / old) for old, new in zip(samples.base, samples.patched, strict=True)
    ]
    return statistics.fmean(log_ratios), statistics.stdev(log_ratios)


def _compute_t_quantile(degrees_of_freedom: int, probability: float) -> float:
    # SciPy is slow to load, and only a timing needs it.
    return float(stdtrit(degrees_of_freedom, probability))


def _read_positive_number(facts: Facts, name: str, field: str) -> float:
    """The value of `field` for benchmark `name`, or 0 unless it is a positive number."""
    try:
        value = float(read_fact(facts, name, field) or 0)
    except ValueError:
        return 0
    return value if 1e-30 < value < 1e30 else 0
