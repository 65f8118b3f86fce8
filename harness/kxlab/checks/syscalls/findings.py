"""Words a confirmed difference as a finding, or as an advisory if it was intended."""

import re

from kxlab.checks.syscalls.intent import Intent, classify_difference
from kxlab.context.programs.corpus import Corpus
from kxlab.context.programs.search import SearchResult
from kxlab.context.target_context import TargetContext
from kxlab.model.base import Log
from kxlab.model.change import Hunk
from kxlab.model.findings import CheckResult, Kind, create_finding
from kxlab.model.measures import CoverageLevel
from kxlab.workloads.syscall_programs.comparison import Difference
from kxlab.workloads.syscall_programs.listing import format_program
from kxlab.workloads.syscall_programs.outcomes import RESULT, UNMOUNT
from kxlab.workloads.syscall_programs.patch_constants import find_added_interface
from kxlab.workloads.syscall_programs.reproducer import render_reproducer

_MAX_LISTED_CALLS, _MAX_LISTED_FIELDS, _MAX_VALUE_LENGTH = 16, 4, 80
_VERSION_LINE = re.compile(r"(VERSION|PATCHLEVEL|SUBLEVEL|EXTRAVERSION|NAME) *=")


def describe_difference(
    context: TargetContext, corpus: Corpus, search: SearchResult, difference: Difference
) -> CheckResult:
    subject = difference.subject
    name, values = next(iter(difference.fields.items()))
    title = subject if name == RESULT else f"{subject} ({name})"
    message = (
        f"user-visible change: {title} gives {_shorten_value(values.patched)}, "
        f"where base gives {_shorten_value(values.base)}"
    )
    lines = _format_listing(difference)
    text = render_reproducer(
        difference.program, context.job.arch, corpus.abis, [message, "", *lines]
    )
    file_name = re.sub(r"\W+", "-", subject).strip("-")
    path = context.save_artifact(f"{context.check}-{file_name}.c", text)
    if len(lines) > _MAX_LISTED_CALLS:
        start = max(difference.call_index + 1 + _MAX_LISTED_FIELDS - _MAX_LISTED_CALLS, 0)
        lines = [*lines[start : start + _MAX_LISTED_CALLS], "(the C file has every call)"]
    if reason := _explain_intent(context, search, difference):
        message = f"{message}; {reason}"
    finding = create_finding(
        context.check, subject.replace("#", "N"), Kind.SYSCALL, message, tuple(lines), Log(path)
    )
    return CheckResult(advisories=(finding,)) if reason else CheckResult(findings=(finding,))


def _shorten_value(value: str) -> str:
    return value if len(value) <= _MAX_VALUE_LENGTH else f"{value[:_MAX_VALUE_LENGTH]}..."


def _format_listing(difference: Difference) -> list[str]:
    """The calls, with both sides' results below the one that differs."""
    lines, index = format_program(difference.program), difference.call_index
    if index == len(lines):
        lines.append(f"{UNMOUNT}(the tmpfs in which the program ran)")
    results = [
        f"  -> {name}: base {_shorten_value(values.base)}, patched {_shorten_value(values.patched)}"
        for name, values in list(difference.fields.items())[:_MAX_LISTED_FIELDS]
    ]
    return [*lines[: index + 1], *results, *lines[index + 1 :]]


def _explain_intent(context: TargetContext, search: SearchResult, difference: Difference) -> str:
    """Why `difference` is no finding, or ""."""
    interface = find_added_interface(context.job.hunks)
    if classify_difference(difference, interface) is Intent.ADDED_INTERFACE:
        return "the patch adds this to the user-space headers"
    return "the change is a backport" if _is_backported(context, search) else ""


def _changes_only_version(hunk: Hunk) -> bool:
    """A stable release ends with a commit that raises the version in the top Makefile."""
    lines = (line for sign in "+-" for _, line in hunk.get_changed_lines(sign))
    return hunk.path == "Makefile" and all(map(_VERSION_LINE.match, lines))


def _is_backported(context: TargetContext, search: SearchResult) -> bool:
    """Whether the series has backports, and no other commit changes what this kernel builds."""
    job, source_store = context.job, context.host.source_store
    built_paths = {
        hunk.path
        for hunk, coverage in zip(job.hunks, search.coverage, strict=True)
        if coverage.level in (CoverageLevel.BUILT, CoverageLevel.EXECUTED)
        and not _changes_only_version(hunk)
    }
    previous_source, previous_number = job.sources.base, 0
    for commit in job.series:
        is_adjacent = commit.number == previous_number + 1
        is_backport = commit.is_backport and (is_adjacent or commit.skips_only_backports)
        changed_paths = source_store.get_changed_paths(previous_source, commit.source)
        if not is_backport and not built_paths.isdisjoint(changed_paths):
            return False
        previous_source, previous_number = commit.source, commit.number
    return any(commit.is_backport for commit in job.series)
