"""kxlab bench."""

import textwrap
from pathlib import Path
from typing import Annotated

import typer

from kxlab.cli import options as o
from kxlab.cli.command_classes import GroupedHelpCommand
from kxlab.cli.status import STATUS_BY_VERDICT
from kxlab.errors import InputError
lazy from kxlab.cli import requests, runs
lazy from kxlab.cli.commands.run import execute_request
lazy from kxlab.config.path_catalog import list_path_names
lazy from kxlab.workflows import timing
lazy from kxlab.workloads import benchmark_catalog

app = typer.Typer()


@app.command("bench", cls=GroupedHelpCommand)
def run_benchmarks(
    bench: Annotated[
        o.OptionValues,
        typer.Argument(
            metavar="[NAME|FILE]...", help="None lists the built-in ones.", show_default=False
        ),
    ] = None,
    command: Annotated[
        str, o.create_option("--command", "TEXT", "Measure a shell command in the guest.")
    ] = "",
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
    icache: o.Icache = "",
    timed: Annotated[
        bool, typer.Option("--timed", help="Also time them under KVM; --accel tcg is a dry run.")
    ] = False,
    boots: Annotated[
        int | None, o.create_option("--boots", "N", "Timed boots of each side. Default: 12.")
    ] = None,
    export: Annotated[
        str, o.create_option("--export", "DIR", "Write a bundle to time on real hardware.")
    ] = "",
    bundle: Annotated[
        str,
        o.create_option("--import", "DIR", "Judge the console logs in a bundle's logs directory."),
    ] = "",
    accel: o.Accel = "auto",
    accept_growth: o.AcceptGrowth = "",
    unconfined: o.Unconfined = False,
    jobs: o.Jobs = 0,
    out: o.OutputDirectory = "",
    verbose: o.Verbose = False,
) -> None:
    """Run benchmarks on both sides of a change, or on one kernel against itself."""
    parameters = {k: v for k, v in locals().items() if k != "bundle" and v is not None}
    if not (
        bundle or o.split_values(bench) or command or patch or timed or export or boots is not None
    ):
        _print_benchmarks()
        return
    if bundle and out and Path(out).resolve() == Path(bundle).resolve():
        raise InputError("--out must not be the bundle itself")
    output_directory = runs.accept_output_directory(out)
    if bundle:
        if bench or command or patch or timed or export:
            raise InputError(
                "--import takes a bundle alone", "It records the benchmarks that were run."
            )
        result = timing.import_timings(Path(bundle), output_directory)
        runs.publish_report(result, output_directory, verbose)
        raise typer.Exit(STATUS_BY_VERDICT[result.verdict])
    if boots is not None and not (timed or export):
        raise InputError("--boots needs --timed or --export")
    if not (o.split_values(bench) or command):
        raise InputError("name a benchmark", "`kxlab bench` alone lists them.")
    parameters["out"] = str(output_directory)
    # A measurement on one architecture must not need the hunks of the others compiled.
    parameters["skip"] = ["compile", "series", "syscalls", "sanitize", "tests"]
    request = requests.create_request(parameters, require_change=False)
    raise typer.Exit(execute_request(request, verbose))


def _print_benchmarks() -> None:
    for benchmark in benchmark_catalog.load_built_in_benchmarks():
        print(f"{benchmark.name:<14} {benchmark.summary}")
    paths = f"Paths, which run where a patch reaches them: {', '.join(list_path_names())}."
    print(f"\n{textwrap.fill(paths, break_on_hyphens=False)}")
