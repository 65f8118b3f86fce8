"""Compares the warnings of a target's two kernels, and measures which hunks they contain."""

from collections.abc import Iterable

from kxlab.build import kconfig
from kxlab.checks.compile import diagnostics, extra_warnings, headers
from kxlab.checks.compile.evidence import CompileEvidence
from kxlab.context import builds
from kxlab.context.kernel_pair import KernelPair
from kxlab.context.target_context import TargetContext
from kxlab.model.base import Log
from kxlab.model.check_record import MAIN_VARIANT
from kxlab.model.diagnostic_matching import find_new_diagnostics, select_on_added_lines
from kxlab.model.findings import CheckResult, Finding, Kind, TargetDetails, create_finding
from kxlab.model.measures import Coverage, CoverageLevel, merge_coverage
from kxlab.model.records import Diagnostic
from kxlab.workloads import requirements

CHECK_NAME = "compile"


def collect_evidence(context: TargetContext) -> CompileEvidence:
    job, host = context.job, context.host
    base = builds.build_base(context)
    # A stored build that differs in C files alone lets the probes run beside patched's build.
    configuration = host.create_build_configuration(job.spec, job.sources.patched)
    prepared = host.builder.find_compatible_build(
        configuration, job.sources.patched, job.sources.base
    )
    context.build_kernel(job.sources.patched)
    if prepared and base.ok:
        headers.start_probes(context, base, prepared)
        extra_warnings.start_touched_objects(context, prepared)
    kernels = builds.build_kernels(context)
    header_errors, header_log = headers.collect_errors(context, kernels)
    new_warnings = _select_new_warnings(context, kernels)
    old_warnings = (w for w in kernels.patched.metadata.build.warnings if w not in new_warnings)
    further_warnings = extra_warnings.find_new_warnings(context, kernels)
    patched_build = context.usage.builds[MAIN_VARIANT].patched
    assert patched_build
    # The sender of a backport must not edit it.
    is_backport = bool(job.series) and all(commit.is_backport for commit in job.series)
    advisories = further_warnings if is_backport else []
    warnings = new_warnings if is_backport else [*new_warnings, *further_warnings]
    config_changes = kconfig.diff_configs(kernels.reference.config, kernels.patched.config)
    result = CheckResult(
        findings=create_findings(Kind.BUILD, header_errors, header_log)
        + create_findings(Kind.WARNING, warnings, patched_build.log),
        advisories=create_findings(Kind.WARNING, advisories, patched_build.log),
        known=create_findings(Kind.WARNING, old_warnings, None),
        details=TargetDetails(config_changes=config_changes),
    )
    return CompileEvidence(result=result, coverage=_measure_built_hunks(context, kernels))


def create_findings(
    kind: Kind, new_diagnostics: Iterable[Diagnostic], log: Log | None
) -> tuple[Finding, ...]:
    faults = (diagnostics.create_fault(kind, diagnostic, ()) for diagnostic in new_diagnostics)
    return tuple(
        create_finding(
            CHECK_NAME,
            fault.subject,
            kind,
            fault.message,
            fault.lines,
            log,
            path=fault.path,
            line=fault.line,
        )
        for fault in diagnostics.number_repeats(faults)
    )


def _select_new_warnings(context: TargetContext, kernels: KernelPair) -> list[Diagnostic]:
    warnings = kernels.patched.metadata.build.warnings
    if kernels.base:
        return find_new_diagnostics(
            kernels.base.metadata.build.warnings, warnings, context.job.hunks
        )
    return select_on_added_lines(warnings, context.job.hunks)


def _measure_built_hunks(context: TargetContext, kernels: KernelPair) -> tuple[Coverage, ...]:
    """Where the main kernel lacks a hunk, a build for a test or a benchmark may have it."""
    job = context.job
    coverage = context.measure_coverage(kernels).result()
    variants = [job.get_userland_options(context.host.source_store)]
    if job.spec.boot:
        variants += (
            requirements.get_benchmark_options(job.options, b) for b in job.options.benches
        )
    for options in filter(None, dict.fromkeys(variants)):
        if any(hunk.level is CoverageLevel.NOT_BUILT for hunk in coverage):
            with context.catch_missing_result("further-options"):
                variant = context.measure_coverage(builds.build_kernels(context, options))
                coverage = merge_coverage(job.hunks, [coverage, variant.result()])
    return coverage
