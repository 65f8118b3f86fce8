"""Loads the run that a command refers to, and publishes the reports of a new one."""

import os
import sys
from contextlib import suppress
from pathlib import Path

from kxlab.cache import LATEST_NAME, get_default_cache_root
from kxlab.errors import InputError
from kxlab.model.result import Result, load_result
lazy from kxlab import output
lazy from kxlab.pipeline import store
lazy from kxlab.report import html, terminal
lazy from kxlab.report.escaping import escape_line

_HTML_REPORT_NAME = "report.html"


def load_run(path: Path | None) -> tuple[Result, Path]:
    """Return the result at `path` (None: the latest run) and the directory of its logs."""
    if path is None:
        latest = get_default_cache_root() / LATEST_NAME
        if not latest.exists():
            raise InputError(
                f"there is no latest run in {latest.parent}",
                "Start one with `kxlab run`, or name a run's directory or its result.json.",
            )
        # The next run retargets the symlink, and printed log paths must remain valid.
        path = latest.resolve()
        if not (path / "result.json").exists():
            raise InputError(
                f"the latest run has no result in {path}",
                "It is still running, or it failed, was refused or was killed.",
            )
    return load_result(path), path if path.is_dir() else path.parent


def accept_output_directory(option: str) -> Path:
    """As `store.accept_output_directory`, and refuse a report.html that kxlab did not write."""
    directory = store.accept_output_directory(option)
    output.check_replaceable(directory, [_HTML_REPORT_NAME])
    return directory


def write_html_report(result: Result, directory: Path) -> None:
    """A command that fails here leaves no verdict, as for any other failure."""
    try:
        output.write_file(directory, _HTML_REPORT_NAME, html.render_report(result).encode())
    except BaseException:
        output.remove_verdict(directory)
        raise


def render_terminal_report(result: Result, directory: Path, verbose: bool, color: bool) -> str:
    """The report, and a last line that says where the rest is."""
    sources = [] if verbose else ["kxlab report --verbose"]
    if (directory / _HTML_REPORT_NAME).is_file():
        sources.append(escape_line(str(directory / _HTML_REPORT_NAME)))
    text = terminal.render_report(result, directory, color, verbose)
    return f"{text}More:   {', or '.join(sources)}\n" if sources else text


def publish_report(result: Result, directory: Path, verbose: bool) -> None:
    """Write report.html, and print the terminal report."""
    write_html_report(result, directory)
    color = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    text = render_terminal_report(result, directory, verbose, color)
    # The report's last line names the directory, but a redirected report is not seen.
    if not sys.stdout.isatty():
        print_directory(directory)
    print_text(text)


def print_directory(directory: Path) -> None:
    with suppress(BrokenPipeError):
        print(f"Result and logs: {directory}\n", file=sys.stderr)


def print_text(text: str) -> None:
    # A broken pipe affects neither the result nor the exit status.
    with (
        suppress(BrokenPipeError),
        open(sys.stdout.fileno(), "w", encoding="utf-8", closefd=False) as stream,
    ):
        stream.write(text)
