"""kxlab report and kxlab compare."""

import sys
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer
lazy from rich.console import Console

from kxlab.cli import options as o
from kxlab.errors import InputError
lazy from kxlab.cli.runs import load_run, render_terminal_report
lazy from kxlab.model import schema
lazy from kxlab.model.result import Result
lazy from kxlab.output import record_report
lazy from kxlab.report import cover, html, junit, markdown
lazy from kxlab.report.compare import render_report

app = typer.Typer()
_RUN_HELP = "A run's directory or its result.json."


class ReportFormat(StrEnum):
    TERMINAL = "terminal"
    MARKDOWN = "markdown"
    TEXT = "text"
    JUNIT = "junit"
    HTML = "html"
    SCHEMA = "schema"


@app.command("report")
def show_report(
    run: Annotated[
        Path | None, typer.Argument(help=f"{_RUN_HELP} Default: the latest run.")
    ] = None,
    report_format: Annotated[
        ReportFormat,
        typer.Option("--format", "-f", case_sensitive=False, help="text is for a cover letter."),
    ] = ReportFormat.TERMINAL,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write this file, not standard output.")
    ] = None,
    verbose: o.Verbose = False,
) -> None:
    """Show the result of a run, in any format."""
    text = _render_in_format(run, report_format, verbose, to_file=output is not None)
    if output is None:
        sys.stdout.buffer.write(text.encode())
        return
    try:
        output.write_text(text, encoding="utf-8")
    except OSError as error:
        raise InputError(f"cannot write {output}: {error.strerror}") from error
    record_report(output)


@app.command("compare")
def compare_runs(
    run1: Annotated[Path, typer.Argument(help=f"The earlier revision. {_RUN_HELP}")],
    run2: Annotated[Path, typer.Argument(help="The later revision.")],
) -> None:
    """Show what changed between the runs of two revisions of a series."""
    sys.stdout.buffer.write(render_report(load_run(run1)[0], load_run(run2)[0]).encode())


def _render_in_format(
    run: Path | None, report_format: ReportFormat, verbose: bool, to_file: bool
) -> str:
    if report_format is ReportFormat.SCHEMA:
        return schema.render_schema()
    result, result_directory = load_run(run)
    if report_format is ReportFormat.TERMINAL:
        console = Console()
        color = bool(console.color_system) and not console.no_color and not to_file
        return render_terminal_report(result, result_directory, verbose, color)
    if report_format is ReportFormat.TEXT:
        return cover.render_report(result, verbose)
    renderers: dict[ReportFormat, Callable[[Result], str]] = {
        ReportFormat.MARKDOWN: markdown.render_report,
        ReportFormat.JUNIT: junit.render_report,
        ReportFormat.HTML: html.render_report,
    }
    return renderers[report_format](result)
