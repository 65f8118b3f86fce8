"""Plain text for a cover letter or a tester's reply: 72 columns of ASCII.

All untrusted text is indented, so that `git am` and b4 parse no diff or trailer from it.
"""

import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from kxlab.model.base import Outcome
from kxlab.model.change import Change
from kxlab.model.measures import CoverageLevel
from kxlab.model.result import Result, Target
from kxlab.report import conclusions, formatting, plain, sections, summary, timing
from kxlab.report.escaping import escape_line, escape_text
from kxlab.report.formatting import compute_delta, format_signed, join_truncated
from kxlab.report.outline import Item

WIDTH, MAX_LINES = 72, 15
_ITEM_LIMIT = 5
# A compiler's version is the first number outside parentheses that has a dot.
_PARENTHESES = re.compile(r"\(.*?\)")
_VERSION = re.compile(r"\d+(\.\d+)+")


def render_report(result: Result, verbose: bool = False) -> str:
    verdict_lines = _wrap_line(f"kxlab {formatting.format_verdict_line(result)}")
    if verbose:
        lines = [*verdict_lines, "", *_render_all_sections(result)]
    else:
        entries = [
            [line for text in texts for line in _wrap_line(f"  {text}")]
            for texts in _list_entries(result)
            if texts
        ]
        lines = plain.fit_entries([verdict_lines, *entries], MAX_LINES, WIDTH)
    return "".join(f"{line}\n" for line in lines)


def _render_all_sections(result: Result) -> list[str]:
    report_sections = [
        # Log paths and replay commands are local, so they are useless on a mailing list.
        replace(section, items=tuple(replace(item, log=None) for item in section.items))
        for section in sections.list_all_sections(result, _ITEM_LIMIT)
    ]
    text = plain.render_sections(report_sections, WIDTH).expandtabs()
    return [line for long_line in text.splitlines() for line in _wrap_line(long_line) or [""]]


def _wrap_line(line: str) -> list[str]:
    text = escape_line(line).encode("ascii", "backslashreplace").decode()
    if len(text) <= WIDTH:
        return [text]
    # Reserve one column for the space that escape_text may insert.
    lines = textwrap.wrap(text, WIDTH - 1, subsequent_indent="      ", break_on_hyphens=False)
    return list(map(escape_text, lines))


def _list_entries(result: Result) -> list[Sequence[str]]:
    """Each entry gets a line at least. Earlier ones have priority for the remaining lines."""
    findings = conclusions.describe_findings(result, result.findings, lambda t: t.findings)
    return [
        [_describe_base(result.change)],
        [_describe_patched(result.change)],
        _label_items("Finding", findings),
        _label_items("No result", conclusions.describe_missing_results(result)),
        _label_items("Accepted", conclusions.describe_accepted_items(result)),
        _label_items("Fails before, passes after", summary.describe_fixes(result)),
        list(_describe_builds(result.targets)),
        list(_describe_boots(result.targets)),
        list(_describe_checks(result)),
        list(_describe_sizes(result)),
        list(_describe_counts(result.targets)),
        [text[0].upper() + text[1:] for text in summary.describe_untested_hunks(result)],
    ]


def _label_items(label: str, items: Iterable[Item]) -> list[str]:
    return [
        "; ".join([f"{label}: {item.text}", *(n for n in item.notes if n.startswith("reason: "))])
        for item in items
    ]


def _describe_base(change: Change) -> str:
    parts = [f"Linux {change.kernel}"] if change.kernel else []
    parts.append(f"commit {change.base_commit[:12]}" if change.base_commit else change.base)
    if change.prereqs:
        parts.append(f'plus "{join_truncated(change.prereqs, 1)}"')
    return f"Base: {', '.join(parts)}"


def _describe_patched(change: Change) -> str:
    parts = [f"Linux {change.patched_kernel}"] if change.patched_kernel else []
    if change.head_commit:
        parts.append(f"commit {change.head_commit[:12]}")
    parts.append(f"base plus {formatting.format_count(len(change.patches), 'patch', 'patches')}")
    return f"Patched: {', '.join(parts)}"


def _join_distinct(texts: Iterable[str]) -> str:
    return ", ".join(dict.fromkeys(filter(None, texts)))


def _describe_compiler(target: Target) -> str:
    version_line = target.build.patched.compiler if target.build.patched else target.compiler
    version = _VERSION.search(_PARENTHESES.sub("", version_line))
    return f"{target.cc.partition('-')[0]} {version[0]}" if version else target.cc


def _has_built(target: Target) -> bool:
    if build := target.build.patched:
        return build.outcome is Outcome.PASS and not target.unaffected
    return any(hunk.level is CoverageLevel.BUILT for hunk in target.coverage)


def _describe_builds(targets: Sequence[Target]) -> Iterator[str]:
    if built := list(filter(_has_built, targets)):
        arches = _join_distinct(target.arch for target in built)
        scope = "" if formatting.list_kernel_targets(built) else " (the affected objects)"
        yield f"Built{scope}: {arches}, with {_join_distinct(map(_describe_compiler, built))}"


def _describe_boots(targets: Sequence[Target]) -> Iterator[str]:
    boots = [(t, boot) for t in targets for boot in t.boots.patched if boot.outcome is Outcome.PASS]
    if boots:
        arches = _join_distinct(target.arch for target, _ in boots)
        configs = _join_distinct(target.profile for target, _ in boots)
        runners = _join_distinct(boot.runner for _, boot in boots)
        yield f"Booted: {arches}; config {configs}; {runners}"
    else:
        yield "Booted: no kernel"


def _describe_checks(result: Result) -> Iterator[str]:
    names_by_status: dict[str, list[str]] = {}
    for name, status in summary.get_check_statuses(result).items():
        names_by_status.setdefault(status.replace("-", " "), []).append(name)
    if parts := [f"{', '.join(names)}: {status}" for status, names in names_by_status.items()]:
        yield f"Compared with base by kxlab {result.kxlab}: {'; '.join(parts)}"


def _describe_sizes(result: Result) -> Iterator[str]:
    """Yield the change in each kernel's size, and the other checks' metrics that changed."""
    labels = formatting.get_target_labels(result.targets)
    deltas = {labels[t.id]: compute_delta(t.size.bytes) for t in result.targets if t.size}
    if texts := [f"{label} {format_signed(delta)}" for label, delta in deltas.items() if delta]:
        yield f"Code and data, in bytes: {', '.join(texts)}"
    for check in (check for check in result.checks if check != "size"):
        figures = summary.list_changed_figures(result, check)
        if figures and not (texts and check == "compile"):
            yield f"Figures of {check}: {join_truncated(figures, _ITEM_LIMIT)}"


def _describe_counts(targets: Sequence[Target]) -> Iterator[str]:
    labels = formatting.get_target_labels(targets)
    for target in targets:
        for name, timed in target.timed.items():
            yield f"Time of {name} on {labels[target.id]}: {timing.summarize_timing(timed)}"
    names = [name for t in targets for name, bench in t.bench.items() if bench.benchmark]
    names += formatting.list_changed_benchmarks(targets)
    if names:
        yield "Change in instructions per operation (emulated; not times):"
    for name in dict.fromkeys(names):
        deltas = (
            f"{labels[t.id]} {formatting.mark_inexact(t.bench[name])}"
            f"{format_signed(t.bench[name].growth)}"
            for t in targets
            if name in t.bench
        )
        yield f"  {name}: {', '.join(deltas)}"
