"""kxlab run."""

import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import typer
lazy from msgspec.structs import replace

from kxlab.cli import options as o
from kxlab.cli.bisect import SKIP_COMMIT, is_bisect_command
from kxlab.cli.command_classes import GroupedHelpCommand
from kxlab.cli.status import STATUS_BY_VERDICT, UNJUDGED
from kxlab.errors import InputError
lazy from kxlab.cache import Cache
lazy from kxlab.cli import progress, requests, runs
lazy from kxlab.cluster import access, dispatch
lazy from kxlab.pipeline import plan_file
lazy from kxlab.pipeline.request import Request
lazy from kxlab.pipeline.run import plan_run, run_request
lazy from kxlab.workflows import timing

app = typer.Typer()


@app.command("run", cls=GroupedHelpCommand)
def evaluate_change(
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
    bench: o.Bench = None,
    icache: o.Icache = "",
    require_coverage: Annotated[
        bool,
        typer.Option(
            "--require-coverage",
            help="Scripts, data and dead code that nothing built make the run unjudged too.",
        ),
    ] = False,
    check: o.Check = None,
    skip: o.Skip = None,
    accept: o.Accept = None,
    accept_growth: o.AcceptGrowth = "",
    each_patch: Annotated[
        bool, typer.Option("--each-patch", help="Also judge every step of the series.")
    ] = False,
    bisect: Annotated[
        bool, typer.Option("--bisect", help="Exit as `git bisect run` expects. Needs --base.")
    ] = False,
    shard: Annotated[
        str,
        typer.Option(
            metavar="ARCH",
            help="Run one architecture's targets, for `kxlab merge`.",
            show_default=False,
        ),
    ] = "",
    plan: Annotated[
        str,
        typer.Option(
            metavar="FILE",
            help="Write the plan to FILE and stop. With --shard, run the plan in FILE.",
            show_default=False,
        ),
    ] = "",
    quick: Annotated[
        bool,
        typer.Option("--quick", help="Rebuild only changed code, for a provisional result."),
    ] = False,
    unconfined: o.Unconfined = False,
    jobs: o.Jobs = 0,
    scheduler: Annotated[
        str,
        typer.Option(metavar="ADDRESS", help="Run targets on a Dask cluster.", show_default=False),
    ] = "",
    out: o.OutputDirectory = "",
    verbose: o.Verbose = False,
    example_if_idle: Annotated[bool, typer.Option(hidden=True)] = False,
) -> None:
    """Test a change, and say whether it is ready to send.

    Exits 0 for a pass, 1 for a finding, 2 for bad input and 3 for a missing result.
    """
    parameters = {k: v for k, v in locals().items() if k != "example_if_idle"}
    parameters["out"] = str(runs.accept_output_directory(out))
    if bisect and not base:
        raise InputError("--bisect needs a fixed --base", "Add --base with the good commit.")
    if quick and (bisect or each_patch):
        raise InputError("--bisect and --each-patch need full builds", "Leave out --quick.")
    parameters["preview"] = sys.stderr.isatty() and not (
        quick or bisect or shard or scheduler or bench
    )
    request = requests.create_request(parameters, example_if_idle)
    if plan and not shard:
        _write_plan(replace(request, plan=""), Path(plan))
        return
    status = execute_request(request, verbose)
    if status == UNJUDGED and (bisect or is_bisect_command()):
        status = SKIP_COMMIT
    raise typer.Exit(status)


def _write_plan(request: Request, path: Path) -> None:
    """Save the plan, and print its shards one per line."""
    if request.bisect or is_bisect_command():
        raise InputError("--plan without --shard gives no verdict, so it cannot bisect")
    with Cache() as cache, plan_run(request, cache, lambda _: None) as planned_run:
        plan_file.save_plan(planned_run.plan, path)
        print(*planned_run.plan.list_architectures(), sep="\n")


def execute_request(request: Request, verbose: bool) -> int:
    with Cache() as cache, progress.show_progress(cache) as event_handler:
        if request.timed or request.export:
            result = timing.run_with_timing(request, cache, event_handler)
        elif request.scheduler:
            access.validate_scheduler(request.scheduler)
            result = run_request(
                request, cache, event_handler, partial(dispatch.run_on_cluster, request)
            )
        else:
            result = run_request(request, cache, event_handler)
    runs.publish_report(result, Path(request.out), verbose)
    return STATUS_BY_VERDICT[result.verdict]
