"""`size`: growth is within budget."""

from collections.abc import Sequence

from kxlab.analysis import code_comparison, footprint
from kxlab.checks import budgets
from kxlab.checks.protocol import Check
from kxlab.context import builds
from kxlab.context.target_context import TargetContext
from kxlab.model.base import Record, Sides
from kxlab.model.findings import CheckResult, Kind, Measurement, TargetDetails, create_finding
from kxlab.model.measures import CodeDiff, Delta, Size
from kxlab.model.policy import Metric, Policy

_MAX_LISTED_NAMES = 5


class SizeEvidence(Record, frozen=True):
    size: Size
    code: CodeDiff | None = None
    added_line_count: int = 0
    has_base: bool = True  # if not, both sides of `size` are patched's


class SizeCheck(Check[SizeEvidence]):
    name = "size"
    evidence_type = SizeEvidence

    def collect_evidence(self, context: TargetContext) -> SizeEvidence:
        kernels = builds.build_kernels(context)
        context.report_progress("measuring")
        context.measure_coverage(kernels)
        analyzer = context.get_coverage_analyzer(kernels)
        objects = analyzer.changed_objects if kernels.base else []
        if len(objects) > code_comparison.MAX_OBJECTS:
            context.add_note(
                f"{len(objects)} objects differ; {code_comparison.MAX_OBJECTS} were disassembled"
            )
        symbols = Sides(
            context.load_symbols(kernels.reference), context.load_symbols(kernels.patched)
        )
        with context.host.job_server.acquire_interpreter_slot():
            size = footprint.measure_size(symbols, objects)
            if not kernels.base:
                return SizeEvidence(size, has_base=False)
            return SizeEvidence(
                size,
                code_comparison.compare_code(symbols, objects, analyzer.disassemble),
                analyzer.count_added_code_lines(),
            )

    def evaluate_target(self, evidence: SizeEvidence, policy: Policy) -> CheckResult:
        size = evidence.size
        if not evidence.has_base:
            return CheckResult(
                metrics=(Measurement("code and data", None, size.bytes.patched, "bytes"),)
            )
        findings = []
        for budget in policy.budgets:
            description, values = {
                Metric.BYTES: ("code and data", size.bytes),
                Metric.BSS: ("bss", size.bss),
                Metric.PERCPU: ("per-CPU data", size.percpu),
                Metric.IMAGE: ("the boot image", size.image),
                Metric.MODULES: ("modules", size.module_bytes),
                Metric.FUNCTION: (budget.function, size.functions.get(budget.function)),
            }.get(budget.metric, ("", None))
            if not values:
                continue
            if overrun := budgets.describe_overrun(
                values, budget, "bytes", evidence.added_line_count
            ):
                subject = f"function.{budget.function}" if budget.function else budget.metric.value
                message, lines = (
                    f"{description} grew by {overrun}",
                    _list_growth(size, budget.metric),
                )
                findings.append(create_finding(self.name, subject, Kind.SIZE, message, lines))
        return CheckResult(
            findings=tuple(findings), details=TargetDetails(size=size, code=evidence.code)
        )


def _list_growth(size: Size, metric: Metric) -> tuple[str, ...]:
    groups: dict[str, Sequence[Delta]] = {"modules": size.modules}
    if metric is not Metric.MODULES:
        groups = {"sections": size.sections, "objects": size.objects, "symbols": size.symbols}
    lines = []
    for title, deltas in groups.items():
        if entries := [f"{delta.name} {delta.growth:+,}" for delta in deltas if delta.growth > 0]:
            lines.append(f"{title}: {', '.join(entries[:_MAX_LISTED_NAMES])}")
    return tuple(lines)
