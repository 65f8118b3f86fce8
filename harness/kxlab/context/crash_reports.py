"""Adds to a kernel report its source lines, the test that was running and a gdb command."""

import re
import shlex
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial

import msgspec
from msgspec.structs import replace

from kxlab.analysis.stack_decoding import DecodedReport
from kxlab.analysis.symbols import Frame
from kxlab.build.kconfig import KconfigRequest
from kxlab.build.kernel_build import KernelBuild
from kxlab.cache import compute_digest
from kxlab.context.target_context import TargetContext
from kxlab.errors import KxlabError
from kxlab.guest.plan import BootPlan
from kxlab.model.base import Record
from kxlab.model.records import Diagnostic
from kxlab.model.spec import TargetSpec
from kxlab.source.outline import Outline
from kxlab.source.store import Source

_MAX_LISTED_TESTS = 5


class SavedBoot(Record, frozen=True, kw_only=True):
    """The file that `kxlab gdb --replay` reads. Its sources refer to a snapshot in the cache."""

    spec: TargetSpec
    kconfig_request: KconfigRequest
    base: Source
    source: Source
    root_archive: str  # the path of the root filesystem's cpio; empty for the built-in one
    plan: BootPlan
    report: Diagnostic


def decode_report(context: TargetContext, kernel: KernelBuild, problem: Diagnostic) -> Diagnostic:
    """`problem` with new `lines`. It is from a boot of `kernel` through `context.run_guest`."""

    def decode_lines() -> tuple[str, ...]:
        # A failure of addr2line must not lose the report.
        with suppress(KxlabError):
            report = DecodedReport(problem, context.load_symbols(kernel))
            return tuple(report.format_lines(_create_change_lookup(context, kernel)))
        return problem.lines

    task_key = "decoded report", kernel.key, problem.lines
    lines = [*context.workspace.submit_task(task_key, decode_lines).result()]
    if tests := [test for test in (problem.test, *problem.other_tests) if test]:
        omitted_count = len(tests) - _MAX_LISTED_TESTS
        suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
        lines.append(f"while running: {', '.join(tests[:_MAX_LISTED_TESTS])}{suffix}")
    if command := _save_boot(context, kernel, problem):
        lines.append(f"debug: {command}")
    return replace(problem, lines=tuple(lines))


def _create_change_lookup(context: TargetContext, kernel: KernelBuild) -> Callable[[Frame], str]:
    """A function that returns the marker for a frame of `kernel`, or "" for unchanged code."""
    job, source_store = context.job, context.host.source_store

    @cache
    def load_markers(path: str) -> dict[int, str]:
        hunks = [hunk for hunk in job.hunks if hunk.path == path and not hunk.exempt]
        read_file = partial(source_store.read_text, path=path)
        # Line numbers of the diff apply to neither base's file nor one with a probe added.
        if not hunks or (text := read_file(kernel.source)) != read_file(job.sources.patched):
            return {}
        outline = Outline(path, text)
        markers: dict[int, str] = {}
        for hunk in hunks:
            for line_number in _list_edit_lines(hunk.lines, hunk.patched_start):
                if function := outline.find_function(line_number):
                    markers |= dict.fromkeys(function.lines, "changed function")
        for hunk in hunks:
            markers |= {number: "changed line" for number, _ in hunk.get_changed_lines("+")}
        return markers

    return lambda frame: load_markers(frame.path).get(frame.line, "")


def _list_edit_lines(diff_lines: tuple[str, ...], line_number: int) -> list[int]:
    """The patched file's lines that `diff_lines` add, and those that follow a removed line."""
    edit_lines = []
    for line in diff_lines:
        # A removal at file scope, such as that of a whole function, does not change the next one.
        if line.startswith(("+", "-\t", "- ")):
            edit_lines.append(line_number)
        line_number += line.startswith((" ", "+"))
    return edit_lines


def _save_boot(context: TargetContext, kernel: KernelBuild, problem: Diagnostic) -> str:
    """Save the boot that reported `problem`, and return the command that replays it under gdb."""
    finished_runs = [
        future.result()
        for future in context.usage.guest_runs
        if future.done() and not future.exception()
    ]
    finished_runs.sort(key=lambda run: problem not in run.boot.problems)
    origins = (run.origins[problem.site] for run in finished_runs if problem.site in run.origins)
    if not (origin := next((x for x in origins if x.kernel_key == kernel.key), None)):
        return ""
    job = context.job
    saved_boot = SavedBoot(
        spec=job.spec,
        kconfig_request=kernel.configuration.kconfig_request,
        base=job.sources.base,
        source=kernel.source,
        root_archive=str(origin.rootfs.cpio or ""),
        plan=origin.plan,
        report=problem,
    )
    digest = compute_digest(kernel.key, origin.plan, problem.site)[:8]
    name = re.sub(r"[^\w.-]", "_", f"{origin.plan.name}-{digest}.replay")
    context.save_artifact(name, msgspec.json.encode(saved_boot).decode())
    arguments = ["kxlab", "gdb", "--replay", str(context.workspace.log_directory / name)]
    if not context.host.sandboxed:
        arguments.append("--unconfined")
    return shlex.join(arguments)
