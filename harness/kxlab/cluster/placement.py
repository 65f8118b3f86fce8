"""Selects the worker that runs a target."""

from collections.abc import Sequence
from dataclasses import dataclass

from kxlab.cluster.messages import WorkerCapability

# Seconds that a target waits for a busy worker with its base cached, before another rebuilds it.
AFFINITY_TIMEOUT = 120


@dataclass(frozen=True)
class WorkerCandidate:
    """A worker that can run the target."""

    address: str
    capability: WorkerCapability
    running_count: int
    slot_count: int
    has_failed: bool = False  # an earlier attempt at this target failed on this worker


def select_worker(candidates: Sequence[WorkerCandidate], wait_seconds: float) -> str | None:
    """The selected worker's address, or None if the target must stay queued."""
    candidates = [candidate for candidate in candidates if not candidate.has_failed] or candidates
    if wait_seconds < AFFINITY_TIMEOUT:
        candidates = [
            candidate for candidate in candidates if candidate.capability.cache_score
        ] or candidates
    available = [
        candidate for candidate in candidates if candidate.running_count < candidate.slot_count
    ]
    ranked = sorted(
        available,
        key=lambda candidate: (
            -candidate.capability.cache_score,
            (candidate.running_count + 1) / candidate.slot_count,
        ),
    )
    return ranked[0].address if ranked else None
