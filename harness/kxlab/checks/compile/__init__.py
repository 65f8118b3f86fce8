"""`compile`: every hunk is compiled, with no new error or warning."""

from collections.abc import Iterator, Mapping, Sequence

from kxlab.checks.compile import kernels, unbuilt
from kxlab.checks.compile.evidence import CompileEvidence
from kxlab.checks.compile.objects import ObjectCollector
from kxlab.checks.protocol import Check, PlanningContext
from kxlab.context.target_context import TargetContext
from kxlab.model.change import Change, Hunk
from kxlab.model.findings import CheckResult, create_missing_result
from kxlab.model.measures import Coverage, CoverageLevel, merge_coverage
from kxlab.model.policy import Policy
from kxlab.model.spec import TargetSpec


class CompileCheck(Check[CompileEvidence]):
    name = kernels.CHECK_NAME
    evidence_type = CompileEvidence

    def select_targets(self, context: PlanningContext) -> Sequence[TargetSpec]:
        """A lean kernel adds little to the objects, and so is not built for this check alone."""
        if context.object_targets and {self.name, "series"}.issuperset(context.selected_checks):
            kernel_targets = [
                spec
                for spec in context.targets
                if spec != TargetSpec(spec.arch, spec.cc, append=spec.append)
            ]
            return [*kernel_targets, *context.object_targets]
        return [*context.targets, *context.object_targets]

    def collect_evidence(self, context: TargetContext) -> CompileEvidence:
        if context.job.spec.objects_only:
            return ObjectCollector(context).collect_evidence()
        return kernels.collect_evidence(context)

    def evaluate_target(self, evidence: CompileEvidence, policy: Policy) -> CheckResult:
        return evidence.result

    def evaluate_run(
        self, evidence_by_target: Mapping[str, CompileEvidence], change: Change, policy: Policy
    ) -> CheckResult:
        evidence = list(evidence_by_target.values())
        excused_paths = {path for each in evidence for path in each.excused_paths}
        locations = [
            (hunk, coverage)
            for hunk, coverage in _list_unbuilt_code(evidence, change)
            if hunk.path not in excused_paths
            and (policy.require_coverage or (coverage.is_buildable and unbuilt.must_be_built(hunk)))
        ]
        # A failed build explains what it left uncompiled.
        missing_results = (
            create_missing_result(self.name, f"unbuilt:{subject}", message, secondary=True)
            for subject, message in unbuilt.list_unbuilt_subjects(locations)
        )
        return CheckResult(missing_results=tuple(missing_results))


def _list_unbuilt_code(
    evidence: Sequence[CompileEvidence], change: Change
) -> Iterator[tuple[Hunk, Coverage]]:
    """Each hunk that no target compiled, or of which some conditional block is left."""
    object_evidence = [each for each in evidence if each.unbuilt_blocks is not None]
    object_coverage = merge_coverage(change.hunks, [each.coverage for each in object_evidence])
    coverage = merge_coverage(change.hunks, [each.coverage for each in evidence])
    blocks_by_target = [
        {(block.hunk_index, block.line): block.coverage for block in each.unbuilt_blocks or ()}
        for each in object_evidence
    ]
    for index, hunk in enumerate(change.hunks):
        if coverage[index].level is CoverageLevel.NOT_BUILT:
            yield hunk, coverage[index]
        elif object_coverage[index].level is CoverageLevel.BUILT:
            for location in (each for each in blocks_by_target[0] if each[0] == index):
                if all(location in blocks for blocks in blocks_by_target):
                    candidates = [[blocks[location]] for blocks in blocks_by_target]
                    yield hunk, merge_coverage([hunk], candidates)[0]
