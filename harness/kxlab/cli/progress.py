"""Shows what is running and what is left, on standard error.

A terminal gets a live table that leaves no line behind. Anything else gets a log.
"""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

lazy from rich.console import Console
lazy from rich.live import Live
lazy from rich.text import Text

from kxlab.cache import Cache
from kxlab.model.events import (
    EarlyErrorEvent,
    Event,
    EventHandler,
    ProgressEvent,
    ProvisionalResultEvent,
    RunStartedEvent,
    TargetFinishedEvent,
)
from kxlab.model.result import Result, Target, Verdict
from kxlab.report import terminal
from kxlab.report.escaping import escape_line, escape_text
from kxlab.report.formatting import format_count, format_verdict_line, join_truncated

# A log gets a status line at this interval, so that a long build does not look like a hang.
_STATUS_INTERVAL_SECONDS = 60.0
_MAX_LISTED_TARGETS = 3
_WAITING, _DONE = "waiting", "done"


class _LogDisplay:
    def __init__(self) -> None:
        self._start_time, self._lock = time.monotonic(), threading.RLock()
        self._target_ids: tuple[str, ...] = ()
        self._remaining_ids: list[str] = []
        self._running: dict[str, str] = {}  # the stage and its detail, by target or worker
        self._printed_stages: dict[str, str] = {}

    def __call__(self, event: Event) -> None:
        # A failure to write progress must not abort the run.
        with self._lock, suppress(OSError):
            match event:
                case RunStartedEvent(change, targets):
                    self._target_ids, self._remaining_ids = targets, list(targets)
                    self._show_note(f"Base: {change.base}, Linux {change.kernel}")
                    for subject in change.prereqs:
                        self._show_note(f"On both sides: {subject}")
                    for note in change.notes:
                        self._show_note(f"Note: {note}")
                    self._show_note(
                        f"{format_count(len(change.patches), 'patch', 'patches')}, "
                        f"{format_count(len(change.hunks), 'hunk', 'hunks')}, "
                        f"{format_count(len(targets), 'target', 'targets')}"
                    )
                case ProgressEvent(target, stage, detail):
                    self._running[target] = f"{stage}, {detail}" if detail else stage
                    if stage in (_WAITING, _DONE):
                        del self._running[target]
                    self._show_stage(target, stage)
                case EarlyErrorEvent(target, error):
                    _print_message(f"{target}: a touched file does not compile:")
                    _print_message("\n".join(f"    {line}" for line in error.lines))
                case ProvisionalResultEvent(result):
                    self._show_provisional_result(result)
                case TargetFinishedEvent(target):
                    self._running.pop(target.id, None)
                    self._remaining_ids = [
                        name for name in self._remaining_ids if name != target.id
                    ]
                    self._show_finished_target(target)

    @contextmanager
    def report_wait(self, kind: str) -> Iterator[None]:
        with self._lock, suppress(OSError):
            self._print_timed_message(_describe_wait(kind))
        yield

    def print_status_periodically(self, stop_event: threading.Event) -> None:
        while not stop_event.wait(_STATUS_INTERVAL_SECONDS):
            with self._lock, suppress(OSError):
                running = "; ".join(f"{name} ({stage})" for name, stage in self._running.items())
                prefix = f"running: {running}; " if running else ""
                self._print_timed_message(prefix + self._describe_totals())

    def _describe_totals(self) -> str:
        if not self._target_ids:
            return "preparing"
        total_count = len(self._target_ids)
        text = f"{total_count - len(self._remaining_ids)} of {total_count} targets done"
        if waiting_ids := [name for name in self._remaining_ids if name not in self._running]:
            text += f"; waiting: {join_truncated(waiting_ids, _MAX_LISTED_TARGETS)}"
        return text

    def _format_elapsed_time(self) -> str:
        return f"[{time.monotonic() - self._start_time:4.0f} s]"

    def _print_timed_message(self, text: str) -> None:
        _print_message(f"{self._format_elapsed_time()} {escape_line(text)}")

    def _show_note(self, text: str) -> None:
        _print_message(escape_line(text))

    def _show_stage(self, target: str, stage: str) -> None:
        if self._printed_stages.get(target) != stage:
            self._printed_stages[target] = stage
            self._print_timed_message(f"{target}: {stage}")

    def _show_provisional_result(self, result: Result) -> None:
        if result.verdict is not Verdict.PASS:
            _print_message(f"\n{terminal.render_report(result)}")
        self._show_note(f"{format_verdict_line(result)}. Confirming it with the full build.")

    def _show_finished_target(self, target: Target) -> None:
        remaining = format_count(len(self._remaining_ids), "target", "targets")
        self._print_timed_message(f"{_describe_outcome(target)} ({remaining} left)")


class _TableDisplay(_LogDisplay):
    def __init__(self) -> None:
        super().__init__()
        self._notes: list[str] = []
        self._awaited_kinds: list[str] = []

    @contextmanager
    def report_wait(self, kind: str) -> Iterator[None]:
        self._awaited_kinds.append(kind)
        try:
            yield
        finally:
            self._awaited_kinds.remove(kind)

    def render_table(self) -> str:
        # No lock: rich calls this under its own, which a thread that prints may be waiting for.
        running = self._running.copy()
        width = max(map(len, running), default=0)
        rows = [f"{self._format_elapsed_time()} {self._describe_totals()}"]
        rows += (f"  {name:{width}}  {stage}" for name, stage in running.items())
        rows += map(_describe_wait, sorted(set(self._awaited_kinds)))
        return "\n".join(map(escape_line, [*rows, *self._notes]))

    def _show_note(self, text: str) -> None:
        self._notes.append(text)

    def _show_stage(self, target: str, stage: str) -> None:
        """The table shows `self._running`."""

    def _show_finished_target(self, target: Target) -> None:
        if target.verdict in (Verdict.FAIL, Verdict.UNJUDGED):
            self._notes.append(_describe_outcome(target))


def _print_message(text: str) -> None:
    print(escape_text(text), file=sys.stderr, flush=True)


def _describe_outcome(target: Target) -> str:
    messages = [finding.message for finding in target.findings[:1]]
    return ": ".join([target.id, target.verdict, *messages])


def _describe_wait(kind: str) -> str:
    return f"waiting for another kxlab run, which holds a lock in the cache's {kind}"


def print_waits(cache: Cache) -> None:
    """Print lock waits on `cache`, for a command that shows no other progress."""
    cache.report_wait = _LogDisplay().report_wait


@contextmanager
def show_progress(cache: Cache) -> Iterator[EventHandler]:
    if not sys.stderr.isatty():
        log_display, stop_event = _LogDisplay(), threading.Event()
        cache.report_wait = log_display.report_wait
        thread = threading.Thread(target=log_display.print_status_periodically, args=[stop_event])
        thread.daemon = True
        thread.start()
        try:
            yield log_display
        finally:
            stop_event.set()
        return
    table_display = _TableDisplay()
    cache.report_wait = table_display.report_wait
    with Live(
        console=Console(stderr=True),
        get_renderable=lambda: Text(
            table_display.render_table(), no_wrap=True, overflow="ellipsis"
        ),
        transient=True,
        redirect_stdout=False,
    ):
        yield table_display
