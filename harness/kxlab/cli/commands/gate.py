"""kxlab merge, and the steps of the pull-request gate."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from kxlab.cli.status import STATUS_BY_VERDICT
from kxlab.errors import InputError
lazy from kxlab.cache import Cache
lazy from kxlab.cli import progress
lazy from kxlab.gate import github, jobs
lazy from kxlab.gate import plan as gate_plan
lazy from kxlab.gate.checkout import Checkout
lazy from kxlab.gate.comment import post_comment
lazy from kxlab.gate.jobs import evaluate_shards, write_reports
lazy from kxlab.gate.revisions import find_base
lazy from kxlab.gate.shards import collect_shards
lazy from kxlab.model.events import EventHandler
lazy from kxlab.model.result import Result
lazy from kxlab.pipeline.plan_file import save_plan
lazy from kxlab.report import terminal

app = typer.Typer()
gate = typer.Typer(help="The steps of the pull-request gate, for CI jobs.", no_args_is_help=True)
app.add_typer(gate, name="gate")

Tree = Annotated[Path, typer.Option(help="The kernel's git checkout.")]
Shard = Annotated[str, typer.Option(metavar="ARCH", help="Only this architecture's targets.")]
Branch = Annotated[
    str, typer.Option(help="What a plain branch is compared with. Default: the default branch.")
]
PlanPath = Annotated[
    str, typer.Option("--plan", metavar="FILE", help="The plan that `plan --out` wrote.")
]
OutputDirectory = Annotated[
    Path, typer.Option("--out", help="The directory for result.json, the reports and the logs.")
]


@app.command("merge")
def merge_shard_results(
    shards: Annotated[
        list[Path],
        typer.Argument(metavar="SHARD...", help="Output directories of `kxlab run --shard`."),
    ],
    output_directory: OutputDirectory,
) -> None:
    """Join the shards of one run into one result and one verdict."""
    jobs.accept_merge_directory(output_directory, shards)
    result = collect_shards(shards, output_directory)
    write_reports(result, output_directory)
    _exit_with_report(result, output_directory)


@gate.command("plan")
def plan_gate_run(
    tree: Tree = Path(),
    shard: Shard = "",
    target_branch: Branch = "",
    plan_path: PlanPath = "",
    output_path: Annotated[
        str, typer.Option("--out", metavar="FILE", help="Write the plan for the shards.")
    ] = "",
) -> None:
    """Choose base and head, and list the shards and the cache keys as step outputs."""
    checkout = Checkout(tree)
    request = gate_plan.create_request(
        checkout, find_base(checkout, target_branch), shard, plan_path
    )
    run_plan = gate_plan.get_plan(checkout, request, resolve_auto=bool(output_path))
    if output_path:
        save_plan(run_plan, Path(output_path))
    step_outputs = gate_plan.compute_step_outputs(run_plan, shard)
    github.set_outputs(step_outputs)
    for name, value in step_outputs.items():
        print(f"{name}:", *value.splitlines())


@gate.command("run")
def run_gate_shard(
    output_directory: Annotated[
        Path, typer.Option("--out", help="The directory of shards; this adds one to it.")
    ],
    tree: Tree = Path(),
    shard: Shard = "",
    base: Annotated[str, typer.Option(help="Default: the commit that `plan` chooses.")] = "",
    target_branch: Branch = "",
    plan_path: PlanPath = "",
    trim_cache: Annotated[
        bool, typer.Option("--trim-cache", help="Keep only the cache entries that CI should save.")
    ] = False,
) -> None:
    """Build, boot and measure. Exits 0 once there is a result: `verdict` judges it."""
    jobs.accept_shard_directory(output_directory, shard)
    checkout = Checkout(tree)
    base = base or find_base(checkout, target_branch)
    request = gate_plan.create_request(checkout, base, shard, plan_path)
    result = jobs.run_shard(checkout, request, output_directory, _show_progress, trim_cache)
    for target in result.targets if result else ():
        print(f"{target.id}: {target.verdict}")
    print(
        "The verdict comes once the shards are merged." if result else "No target for this shard."
    )


@gate.command("verdict")
def report_gate_verdict(
    shards_directory: Annotated[Path, typer.Argument(help="The directory of shards.")],
    output_directory: OutputDirectory,
    plan_path: PlanPath = "",
) -> None:
    """Merge the shards, apply acceptances, and write the job summary and annotations."""
    _exit_with_report(
        evaluate_shards(shards_directory, output_directory, plan_path), output_directory
    )


@gate.command("comment")
def post_gate_comment(
    result_directory: Annotated[
        Path, typer.Argument(help="The result of the run that has finished.")
    ],
) -> None:
    """Write or update the pull request's one comment, from a workflow_run job."""
    workflow_run = github.read_event().workflow_run
    if workflow_run is None:
        raise InputError("this is not a workflow_run job", "See docs/gate.md for the workflow.")
    print(post_comment(github.open_api(), workflow_run, result_directory))


@contextmanager
def _show_progress(cache: Cache) -> Iterator[EventHandler]:
    """Progress quotes the patch, so it must share a stream with the suspension of commands."""
    with (
        github.suspend_workflow_commands(),
        redirect_stderr(sys.stdout),
        progress.show_progress(cache) as event_handler,
    ):
        yield event_handler


def _exit_with_report(result: Result, output_directory: Path) -> NoReturn:
    with github.suspend_workflow_commands():
        print(terminal.render_report(result, output_directory), end="")
    raise typer.Exit(STATUS_BY_VERDICT[result.verdict])
