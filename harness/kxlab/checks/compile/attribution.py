"""Turns faults into findings, each with its commit, its config and the command that replays it."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import pairwise

from kxlab.checks.compile import diagnostics
from kxlab.checks.compile.fault import Fault, Severity
from kxlab.context.job import SeriesCommit
from kxlab.context.object_configs import ObjectConfig
from kxlab.context.target_context import TargetContext
from kxlab.model.base import Log
from kxlab.model.diagnostic_matching import get_diagnostic_subject
from kxlab.model.findings import CheckResult, Finding, Kind, create_finding

_MAX_BISECTED_FAULTS = 20  # for each config


def report_faults(
    context: TargetContext, config: ObjectConfig | None, faults: Iterable[Fault]
) -> CheckResult:
    """`config` is None for faults that no config is needed for."""
    lists: dict[Severity, list[Finding]] = {severity: [] for severity in Severity}
    for index, fault in enumerate(diagnostics.number_repeats(faults)):
        severity, message, lines, log = fault.severity, fault.message, fault.lines, None
        commit = None
        if severity is not Severity.FIX:
            can_bisect = config and index < _MAX_BISECTED_FAULTS
            commit = _find_commit(context, config if can_bisect else None, fault)
            if commit and commit.is_backport and _is_style(context, config, fault):
                severity = Severity.ADVISORY
            lines += (f"config: {config.description}",) if config else ()
            log = _create_log(context, config, fault)
        finding = create_finding(
            context.check,
            fault.subject,
            fault.kind,
            message,
            lines,
            log,
            path=fault.path,
            line=fault.line,
            commit=commit.description if commit else "",
        )
        lists[severity].append(finding)
    return CheckResult(
        findings=(*lists[Severity.FINDING], *lists[Severity.STYLE]),
        advisories=tuple(lists[Severity.ADVISORY]),
        fixes=tuple(lists[Severity.FIX]),
    )


def _create_log(context: TargetContext, config: ObjectConfig | None, fault: Fault) -> Log:
    patched = context.job.sources.patched
    if not (config or fault.replay_command):
        return Log()
    replay = context.format_object_replay(patched, config, fault.make_arguments)
    return Log(replay=f"{replay} && {fault.replay_command}" if fault.replay_command else replay)


def _find_commit(
    context: TargetContext, config: ObjectConfig | None, fault: Fault
) -> SeriesCommit | None:
    """The commit from which on the series has `fault`."""
    job, source_store = context.job, context.host.source_store
    if len(job.series) < 2:
        return next(iter(job.series), None)
    revisions = [job.sources.base, *(commit.source for commit in job.series)]
    changed_paths = [
        source_store.get_changed_paths(before, after) for before, after in pairwise(revisions)
    ]
    if config and fault.make_arguments[:1] in (("W=1",), ("C=2",)):
        index = bisect_left(
            job.series, True, key=lambda commit: _has_fault(context, config, commit, fault)
        )
        if index < len(job.series):
            return job.series[index]
    # No single compile shows the fault, so the text decides.
    lines = source_store.read_text(job.sources.patched, fault.path).split("\n")
    needle = lines[fault.line - 1] if 0 < fault.line <= len(lines) else ""
    candidates = [
        commit
        for commit, paths in zip(job.series, changed_paths, strict=True)
        if fault.path in paths and needle in source_store.read_text(commit.source, fault.path)
    ]
    return _select_candidate(candidates, bool(needle))


def _select_candidate(candidates: Sequence[SeriesCommit], has_line: bool) -> SeriesCommit | None:
    """The first commit that has the fault's line, or else the only one that changes its file."""
    return candidates[0] if candidates and (has_line or len(candidates) == 1) else None


def _has_fault(
    context: TargetContext, config: ObjectConfig, commit: SeriesCommit, fault: Fault
) -> bool:
    compiler = context.prepare_objects(commit.source, config).result()
    for compiled in compiler.compile_by_path(
        fault.make_arguments[-1], "C=2" in fault.make_arguments
    ):
        record = compiled.record
        subjects = map(
            get_diagnostic_subject, (*record.errors, *record.warnings, *record.sparse_warnings)
        )
        if any(fault.subject.startswith(subject) for subject in subjects):
            return True
    return False


def _is_style(context: TargetContext, config: ObjectConfig | None, fault: Fault) -> bool:
    """Whether only W=1, sparse or kernel-doc reports `fault`."""
    if fault.severity is Severity.STYLE:
        return True
    if not (config and fault.kind is Kind.WARNING and fault.make_arguments[:1] == ("W=1",)):
        return False
    compiler = context.prepare_objects(context.job.sources.patched, config).result()
    default_warnings = compiler.list_default_warnings(fault.make_arguments[-1])
    return not any(fault.subject.startswith(get_diagnostic_subject(x)) for x in default_warnings)
