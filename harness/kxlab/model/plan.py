"""The targets of a run and the checks on each. Shards and workers receive it as it is."""

from kxlab.model.base import Record, Sides
from kxlab.model.spec import TargetSpec


class PlannedTarget(Record, frozen=True):
    spec: TargetSpec
    checks: tuple[str, ...]
    is_implicit: bool = False  # a check added it; no option or setting asks for it


class RunPlan(Record, frozen=True, kw_only=True):
    revision_ids: Sides[str]  # the commits that it was computed for, or else content hashes
    options_id: str  # a hash of the kxlab version and of the options that affect planning
    targets: tuple[PlannedTarget, ...]
    skipped_checks: tuple[str, ...] = ()  # left out by the user
    uncovered_hunks: tuple[str, ...] = ()  # code for which --profile auto found no target, and why

    def list_architectures(self) -> list[str]:
        """Those that have a target. Each is one shard."""
        return list(dict.fromkeys(target.spec.shard for target in self.targets))
