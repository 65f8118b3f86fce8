"""kxlab blame."""

import typer

from kxlab.cli import options as o
from kxlab.cli.command_classes import GroupedHelpCommand
from kxlab.cli.status import FAIL, STATUS_BY_VERDICT, UNJUDGED
lazy from kxlab.cache import Cache
lazy from kxlab.cli import progress, requests, runs
lazy from kxlab.report.escaping import escape_line
lazy from kxlab.report.formatting import format_verdict_line
lazy from kxlab.workflows.bisection import BisectionResult, blame_finding

app = typer.Typer()


@app.command("blame", cls=GroupedHelpCommand)
def blame_patch(
    change: o.Change = None,
    tree: o.Tree = "",
    base: o.Base = "",
    head: o.Head = "",
    patch: o.Patch = None,
    prereq: o.Prereq = None,
    arch: o.Arch = None,
    cc: o.Cc = None,
    profile: o.Profile = None,
    config: o.Config = "",
    append: o.AppendAxis = None,
    rootfs: o.Rootfs = "",
    package: o.Package = None,
    buildroot: o.Buildroot = "",
    runner: o.Runner = "",
    accel: o.Accel = "auto",
    test: o.Test = None,
    kselftest: o.Kselftest = None,
    kunit: o.Kunit = None,
    check: o.Check = None,
    skip: o.Skip = None,
    accept: o.Accept = None,
    accept_growth: o.AcceptGrowth = "",
    unconfined: o.Unconfined = False,
    jobs: o.Jobs = 0,
    out: o.OutputDirectory = "",
) -> None:
    """Find a failing target, and bisect the series or git range on it."""
    parameters = dict(locals())
    output_directory = runs.accept_output_directory(out)
    parameters["out"] = str(output_directory)
    request = requests.create_request(parameters)
    with Cache() as cache, progress.show_progress(cache) as event_handler:
        result, bisection = blame_finding(request, cache, event_handler)
    if bisection:
        lines, status = (
            _describe_blame(bisection),
            FAIL if len(bisection.candidates) == 1 else UNJUDGED,
        )
    else:
        missing_results = [
            *result.missing_result_messages,
            *(
                f"{t.id}: {message}"
                for t in result.targets
                for message in t.missing_result_messages
            ),
        ]
        lines = [
            *missing_results,
            format_verdict_line(result),
            "The change as a whole has no finding to blame.",
        ]
        status = STATUS_BY_VERDICT[result.verdict]
    runs.write_html_report(result, output_directory)
    runs.print_directory(output_directory)
    runs.print_text("".join(f"{escape_line(line)}\n" for line in lines))
    raise typer.Exit(status)


def _describe_blame(bisection: BisectionResult) -> list[str]:
    names = [f'{candidate.location} ("{candidate.subject}")' for candidate in bisection.candidates]
    finding_line = f"{bisection.target}: {bisection.finding.kind}: {bisection.finding.message}"
    if len(names) == 1:
        return [finding_line, f"Introduced by {names[0]}"]
    return [finding_line, "Some steps have no result, so it may be any of:", *names]
