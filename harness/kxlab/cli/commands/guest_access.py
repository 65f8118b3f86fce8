"""kxlab shell, gdb and exec."""

import shlex
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from pathlib import Path
from typing import Annotated

import typer

from kxlab.cli import options as o
from kxlab.cli.command_classes import GuestCommand
from kxlab.cli.status import FAIL, UNJUDGED
from kxlab.errors import InputError, KxlabError
lazy from kxlab.cache import Cache
lazy from kxlab.cli import progress
lazy from kxlab.context.host_resources import open_host_resources
lazy from kxlab.context.job import Job
lazy from kxlab.guest import terminal
lazy from kxlab.guest.guest_connection import AgentReply, GuestConnectionError
lazy from kxlab.model.events import Event, ProgressEvent
lazy from kxlab.pipeline.executor import map_jobs
lazy from kxlab.pipeline.request import Request
lazy from kxlab.report.escaping import escape_text
lazy from kxlab.workflows.interactive import (
    BootableTargets,
    InteractiveTarget,
    open_targets,
    prepare_replay,
)

app = typer.Typer()

SingleArch = Annotated[
    o.OptionValues,
    typer.Option("--arch", metavar="A", help="The architecture.", show_default=False),
]
UseBase = Annotated[
    bool, typer.Option("--unpatched", help="Boot the base kernel, not the patched one.")
]
BaseRev = Annotated[
    str,
    typer.Option(
        "--base", "--base-rev", metavar="REV", help="As for `kxlab run`.", show_default=False
    ),
]
Rootfs = Annotated[
    str,
    typer.Option(
        metavar="NAME|FILE", help="As for `kxlab run`. Default: busybox.", show_default=False
    ),
]
Command = Annotated[
    o.OptionValues,
    typer.Argument(
        metavar="-- CMD...",
        help="A program with its arguments, or one argument that is a shell command.",
        show_default=False,
    ),
]


@app.command("shell", cls=GuestCommand)
def open_shell(
    context: typer.Context,
    arch: SingleArch = None,
    base: UseBase = False,
    tree: o.Tree = "",
    base_rev: BaseRev = "",
    head: o.Head = "",
    patch: o.Patch = None,
    prereq: o.Prereq = None,
    cc: o.Cc = None,
    profile: o.Profile = None,
    config: o.Config = "",
    append: o.Append = None,
    rootfs: Rootfs = "",
    package: o.Package = None,
    buildroot: o.Buildroot = "",
    unconfined: o.Unconfined = False,
) -> None:
    """Open a shell in the patched kernel, or in base."""
    if not sys.stdin.isatty():
        raise InputError("kxlab shell needs a terminal", "`kxlab exec` runs a command without one.")
    with _open_requested_targets(context) as targets:
        status = _prepare_target(targets, targets.get_single_job(), base).run_shell()
    raise typer.Exit(status)


@app.command("gdb", cls=GuestCommand)
def debug_kernel(
    context: typer.Context,
    command: Command = None,
    arch: SingleArch = None,
    ex: Annotated[
        o.OptionValues, typer.Option(metavar="TEXT", help="A gdb command to run first. Repeatable.")
    ] = None,
    replay: Annotated[
        str,
        typer.Option(
            metavar="FILE",
            help="Repeat a boot that a run saved, and stop at its kernel report.",
            show_default=False,
        ),
    ] = "",
    base: UseBase = False,
    tree: o.Tree = "",
    base_rev: BaseRev = "",
    head: o.Head = "",
    patch: o.Patch = None,
    prereq: o.Prereq = None,
    cc: o.Cc = None,
    profile: o.Profile = None,
    config: o.Config = "",
    append: o.Append = None,
    rootfs: Rootfs = "",
    package: o.Package = None,
    buildroot: o.Buildroot = "",
    unconfined: o.Unconfined = False,
) -> None:
    """Start a kernel stopped, under gdb. It goes on to run CMD, or else the smoke tests."""
    terminal.find_debugger()
    with (
        _open_debug_target(context) as target,
        target.host.cache.create_scratch_directory() as scratch_directory,
    ):
        if (slide := target.measure_slide()) is None:
            _print_message(
                "This kernel does not reach init, so its symbols stay at their link addresses."
            )
        log_path = scratch_directory / "console.log"
        _print_message(f"The guest's console: tail -f {shlex.quote(str(log_path))}")
        status = target.run_debugger(
            _join_command_line(command or []), log_path, slide or 0, ex or []
        )
    raise typer.Exit(status)


@app.command("exec", cls=GuestCommand)
def execute_command(
    context: typer.Context,
    command: Command = None,
    arch: o.Arch = None,
    timeout: Annotated[int, typer.Option(min=1, metavar="SECONDS", help="For each guest.")] = 60,
    base: UseBase = False,
    tree: o.Tree = "",
    base_rev: BaseRev = "",
    head: o.Head = "",
    patch: o.Patch = None,
    prereq: o.Prereq = None,
    cc: o.Cc = None,
    profile: o.Profile = None,
    config: o.Config = "",
    append: o.Append = None,
    rootfs: Rootfs = "",
    package: o.Package = None,
    buildroot: o.Buildroot = "",
    unconfined: o.Unconfined = False,
) -> None:
    """Run a command on each architecture, and return its output and status."""
    if not (command_line := _join_command_line(command or [])).strip():
        raise InputError("there is no command to run", "For example: kxlab exec -- uname -m")
    with _open_requested_targets(context) as targets:
        jobs = [job for job in targets.jobs if not job.impossible_reason]
        for job in targets.jobs:
            if job not in jobs:
                _print_message(f"{job.spec.id}: skipped, since {job.impossible_reason}")
        if not jobs:
            raise InputError("no target is left to run on")
        progress.print_waits(targets.host.cache)
        replies = map_jobs(
            lambda j: _execute_on_target(targets, j, base, command_line, timeout), jobs
        )
    for job, reply in zip(jobs, replies, strict=True):
        _print_command_output(reply, job.spec.id if len(targets.jobs) > 1 else "")
    raise typer.Exit(next((reply.status for reply in replies if reply.status), 0))


@contextmanager
def _open_debug_target(context: typer.Context) -> Iterator[InteractiveTarget]:
    parameters = context.params
    if not parameters["replay"]:
        with _open_requested_targets(context) as targets:
            yield _prepare_target(targets, targets.get_single_job(), parameters["base"])
        return
    if any(parameters[name] for name in parameters.keys() - {"replay", "ex", "unconfined"}):
        raise InputError(
            "--replay takes only --ex and --unconfined",
            "The saved boot has its own source, config and tests.",
        )
    with (
        Cache() as store,
        open_host_resources(store, sandboxed=not parameters["unconfined"]) as host,
    ):
        with progress.show_progress(store) as event_handler:
            target = prepare_replay(Path(parameters["replay"]), host, event_handler)
        yield target


def _open_requested_targets(context: typer.Context) -> AbstractContextManager[BootableTargets]:
    parameters = context.params
    return open_targets(
        Request(
            **{
                name: parameters[name]
                for name in ("tree", "head", "config", "rootfs", "buildroot", "unconfined")
            },
            arch=o.split_values(parameters["arch"]),
            cc=o.split_values(parameters["cc"]),
            profile=o.split_values(parameters["profile"]),
            base=parameters["base_rev"],
            base_only=parameters["base"],
            patches=tuple(parameters["patch"] or ()),
            prereqs=tuple(parameters["prereq"] or ()),
            append=tuple(parameters["append"] or ()),
            packages=o.split_values(parameters["package"]),
        )
    )


def _prepare_target(targets: BootableTargets, job: Job, use_base: bool) -> InteractiveTarget:
    with progress.show_progress(targets.host.cache) as event_handler:
        target = targets.prepare_target(job, "base" if use_base else "patched", event_handler)
    _print_dropped_options(job, target)
    return target


def _print_dropped_options(job: Job, target: InteractiveTarget) -> None:
    for message in target.explain_dropped_options():
        _print_message(f"{job.spec.id}: {message}")


def _join_command_line(arguments: list[str]) -> str:
    return arguments[0] if len(arguments) == 1 else shlex.join(arguments)


def _execute_on_target(
    targets: BootableTargets, job: Job, use_base: bool, command_line: str, timeout: int
) -> AgentReply:
    print_once = cache(_print_message)

    def print_stage(event: Event) -> None:
        if isinstance(event, ProgressEvent):
            print_once(f"{job.spec.id}: {event.stage}")

    try:
        target = targets.prepare_target(job, "base" if use_base else "patched", print_stage)
        _print_dropped_options(job, target)
        with target.boot_guest() as guest:
            reply, problems = (
                guest.run_command(command_line, timeout=timeout),
                guest.find_problems(),
            )
    except InputError:
        raise
    except KxlabError as error:
        status = FAIL if isinstance(error, GuestConnectionError) else UNJUDGED
        return AgentReply(status, b"", f"kxlab: {error.format_message()}\n".encode())
    kernel_report = "".join(f"kernel: {text}\n" for problem in problems for text in problem.lines)
    return AgentReply(
        reply.status or FAIL * bool(problems), reply.stdout, reply.stderr + kernel_report.encode()
    )


def _print_command_output(reply: AgentReply, target_id: str) -> None:
    """Write `reply` unchanged to a pipe or file if `target_id` is empty; otherwise escape it."""
    for data, stream in ((reply.stdout, sys.stdout), (reply.stderr, sys.stderr)):
        if target_id or stream.isatty():
            lines = escape_text(data.decode(errors="replace")).splitlines()
            data = "".join(
                f"{target_id}{': ' * bool(target_id)}{line}\n" for line in lines
            ).encode()
        stream.buffer.write(data)
        stream.flush()
    if target_id and reply.status:
        _print_message(f"{target_id}: exit status {reply.status}")


def _print_message(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
