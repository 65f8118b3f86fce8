"""--check, --skip and --accept, and their settings."""

from collections.abc import Iterable

from kxlab.checks.registry import CHECKS
from kxlab.config.settings import Settings
from kxlab.errors import InputError, suggest_name
from kxlab.model.findings import RUN
from kxlab.pipeline.request import Request

_DEFAULT_REASON = "accepted with --accept"


def list_requested_checks(request: Request, settings: Settings) -> list[str]:
    """The checks named by --check, or else by its setting."""
    return _parse_names(request.checks or settings.checks)


def select_checks(request: Request, settings: Settings) -> list[str]:
    """The checks that may run, in the registry's order. Options override the settings."""
    selected = set(list_requested_checks(request, settings) or CHECKS)
    selected -= set(_parse_names(settings.skipped_checks)) - set(_parse_names(request.checks))
    # A test or a benchmark that the user named must not be dropped silently.
    workloads_by_check = {
        "bench": request.benches or request.command,
        "tests": request.tests or request.kselftests or request.kunit,
    }
    selected |= {name for name, workloads in workloads_by_check.items() if workloads}
    for name in _parse_names(request.skipped_checks):
        if workloads_by_check.get(name):
            raise InputError(f"--skip {name} leaves out what other options ask to run")
        selected.discard(name)
    if not selected:
        raise InputError("every check is left out", f"The checks are {', '.join(CHECKS)}.")
    return [name for name in CHECKS if name in selected]


def parse_acceptances(request: Request, settings: Settings) -> dict[str, str]:
    """Reasons by key."""
    acceptances = dict(settings.acceptances)
    for argument in request.acceptances:
        key, _, reason = argument.partition("=")
        acceptances[key.strip()] = reason.strip() or _DEFAULT_REASON
    for key in acceptances:
        check, _, subject = key.partition(":")
        if not subject or check not in (*CHECKS, RUN):
            raise InputError(
                f"{key!r} is not the key of a finding or a missing result",
                "Copy it from the report. It has the form CHECK:SUBJECT, as in size:bytes.",
            )
    return acceptances


def _parse_names(names: Iterable[str]) -> list[str]:
    parsed = [name.strip().lower() for name in names]
    for name in parsed:
        if name not in CHECKS:
            raise InputError(f"unknown check {name!r}", suggest_name(name, CHECKS))
    return parsed
