"""kxlab size and kxlab asm."""

from pathlib import Path
from typing import Annotated

import typer
lazy import msgspec

from kxlab.cli import options as o
from kxlab.errors import InputError
lazy from kxlab.analysis.size import compare_sizes
lazy from kxlab.cli.runs import load_run
lazy from kxlab.config.architecture import parse_arches
lazy from kxlab.elf import Elf
lazy from kxlab.model.base import Sides
lazy from kxlab.report.escaping import escape_text
lazy from kxlab.report.size import render_report
lazy from kxlab.workflows.function_listing import diff_disassembly

app = typer.Typer()


@app.command("size")
def compare_kernel_sizes(
    old: Annotated[Path, typer.Argument(help="A vmlinux.")],
    new: Annotated[Path, typer.Argument(help="Another, of the same architecture.")],
    list_all: Annotated[
        bool, typer.Option("--all", help="List every symbol that changed.")
    ] = False,
    json: Annotated[
        bool, typer.Option("--json", help="Print `size` as result.json has it.")
    ] = False,
) -> None:
    """Compare two vmlinux files, without their padding."""
    sizes = compare_sizes(Sides(Elf(old), Elf(new)))
    print(
        msgspec.json.encode(sizes).decode()
        if json
        else render_report(sizes, None if list_all else 20).rstrip()
    )


@app.command("asm")
def show_disassembly(
    function: Annotated[str, typer.Argument(help="Its clones, such as .isra.0, are included.")],
    run: Annotated[
        Path | None, typer.Argument(help="A run's directory. Default: the latest.")
    ] = None,
    arch: o.Arch = None,
    context: Annotated[
        int, typer.Option("--context", "-U", min=0, help="Lines around a change.")
    ] = 3,
) -> None:
    """Show a function's disassembly on both sides as a diff, without addresses."""
    requested_arches = {
        architecture.name for architecture in parse_arches(list(o.split_values(arch)))
    }
    targets = [
        t
        for t in load_run(run)[0].targets
        if t.code and (not requested_arches or t.arch in requested_arches)
    ]
    diffs = {
        t.id: lines
        for t in targets
        if (lines := diff_disassembly(t, function, context)) is not None
    }
    if not diffs:
        raise InputError(
            f"no kernel of that run has a function called {function}",
            "If it is inlined on both sides, name its caller.",
        )
    for name, lines in diffs.items():
        print(escape_text("\n".join([f"== {name}: {function}", *(lines or ["no difference"])])))
