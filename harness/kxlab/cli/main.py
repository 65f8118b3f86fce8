"""The entry point: registers the commands and maps exceptions to exit statuses."""

import gc
import importlib
import os
import pkgutil
import signal
import sys
from contextlib import suppress
from types import FrameType
from typing import Annotated
lazy from importlib.metadata import version

import typer

from kxlab.cli import bisect, commands, streams
from kxlab.cli.status import BAD_INPUT, UNJUDGED, print_error
from kxlab.errors import InputError, require_utf8

_FIRST_COMMAND_MODULES = ("run", "report", "blame", "doctor")  # in the help


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"kxlab {version('kxlab')}")
        raise typer.Exit


def _accept_global_options(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


def build_app() -> typer.Typer:
    app = typer.Typer(
        name="kxlab",
        help="Test a kernel patch on every architecture. Start with `kxlab run` in a kernel tree.",
        callback=_accept_global_options,
        no_args_is_help=True,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    names = [module.name for module in pkgutil.iter_modules(commands.__path__)]
    for name in dict.fromkeys([*_FIRST_COMMAND_MODULES, *names]):
        app.add_typer(importlib.import_module(f"{commands.__name__}.{name}").app)
    return app


def _exit_on_signal(signal_number: int, _: FrameType | None) -> None:
    sys.exit(128 + signal_number)


def _run_command() -> None:
    try:
        build_app()()
    except SystemExit as system_exit:
        # typer exits with status 1 on a broken pipe, but 1 means that the patch failed.
        if isinstance(system_exit.__context__, BrokenPipeError):
            sys.exit(128 + signal.SIGPIPE)
        if isinstance(system_exit.__context__, typer.TyperException) and bisect.is_bisecting():
            sys.exit(bisect.STOP_BISECTION)
        # Flush here, so that a report truncated by a full disk raises an error.
        with suppress(BrokenPipeError):
            sys.stdout.flush()
        raise
    except UnicodeEncodeError as error:
        # Results are JSON, which cannot encode the surrogates that represent undecodable bytes.
        require_utf8(error.object)
        raise


def _get_error_status(error: BaseException) -> int:
    """Python exits with status 1 on an uncaught exception, but 1 means that the patch failed."""
    if bisect.is_bisecting():
        return bisect.STOP_BISECTION if isinstance(error, InputError) else bisect.SKIP_COMMIT
    return BAD_INPUT if isinstance(error, InputError) else UNJUDGED


def main() -> None:
    streams.reopen_closed_streams()
    # numpy would start a thread for each CPU, although kxlab uses no linear algebra.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Traces and symbol tables are millions of small objects, with no cycles to collect.
    gc.set_threshold(200_000)
    for signal_number in (signal.SIGTERM, signal.SIGHUP):
        # nohup has set SIGHUP to be ignored.
        if signal.getsignal(signal_number) != signal.SIG_IGN:
            signal.signal(signal_number, _exit_on_signal)
    try:
        _run_command()
    except SystemExit:
        raise
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BaseException as error:
        print_error(error)
        sys.exit(_get_error_status(error))
    finally:
        streams.discard_unwritable_output()
