"""What a check is. docs/development.md shows how to add one."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from kxlab.context.target_context import TargetContext
from kxlab.model.change import Change
from kxlab.model.findings import CheckResult
from kxlab.model.policy import Policy
from kxlab.model.spec import TargetSpec
from kxlab.workloads.options import JobOptions


@dataclass(frozen=True)
class PlanningContext:
    targets: Sequence[TargetSpec]  # those that the options and the settings ask for
    load_change: Callable[[], Change]  # in the gate's plan job, a call imports both trees
    options: JobOptions
    requested_checks: Sequence[str]  # named by --check or its setting
    selected_checks: Sequence[str]  # all that may run
    object_targets: Sequence[TargetSpec]  # they compile single objects, and are not in `targets`
    changed_paths: Collection[str]
    has_chosen_config: bool = False  # --profile or --config names that of `targets`


class Check[EvidenceT](Protocol):
    """A check that inherits from this class may leave out the two methods that have a body."""

    name: str
    evidence_type: type[EvidenceT]  # anything that msgspec can serialise

    def select_targets(self, context: PlanningContext) -> Sequence[TargetSpec]:
        return context.targets

    def collect_evidence(self, context: TargetContext) -> EvidenceT: ...

    def evaluate_target(self, evidence: EvidenceT, policy: Policy) -> CheckResult: ...

    def evaluate_run(
        self, evidence_by_target: Mapping[str, EvidenceT], change: Change, policy: Policy
    ) -> CheckResult:
        """For what belongs to no target. It is called again whenever shards are merged."""
        return CheckResult()


class GuestCheck[EvidenceT](Check[EvidenceT]):
    """A check that boots kernels, and so needs QEMU."""

    def select_targets(self, context: PlanningContext) -> Sequence[TargetSpec]:
        return [spec for spec in context.targets if spec.boot]
