"""kxlab doctor"""

from typing import Annotated

import typer

lazy from kxlab.cache import Cache
lazy from kxlab.cli.status import UNJUDGED
lazy from kxlab.config.architecture import parse_arches
lazy from kxlab.report.escaping import escape_text
lazy from kxlab.workflows.doctor import diagnose_host

app = typer.Typer()


@app.command("doctor")
def check_host(
    arch: Annotated[
        list[str] | None,
        typer.Option(metavar="A,B", help="Architectures to check.  [default: the default five]"),
    ] = None,
) -> None:
    """Show what each architecture has and lacks on this machine.

    Exits 3 if a run would lack something.
    """
    arches = parse_arches(",".join(arch or []).replace(",", " ").split() or ["all"])
    with Cache() as cache:
        diagnosis = diagnose_host(arches, cache)
    lines = []
    for group, checks in diagnosis.groups.items():
        lines.append(group)
        lines += [f"  {'ok' if c.ok else 'LACKS':<6}{c.name:<14}{c.detail}" for c in checks]
    lines += ["", *diagnosis.advice, "Ready." if diagnosis.ready else "Not ready."]
    print(escape_text("\n".join(lines)))
    if not diagnosis.ready:
        raise typer.Exit(UNJUDGED)
