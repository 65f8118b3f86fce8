"""pytest's `guest` fixture. Every pytest run loads this file, so it imports kxlab only on use."""

# pytest inspects the fixtures, and evaluating their annotations would resolve the lazy imports.
from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack
from types import LazyImportType

import pytest

lazy from kxlab.context.job import Job
lazy from kxlab.errors import KxlabError
lazy from kxlab.model.base import Side
lazy from kxlab.pipeline.request import Request
lazy from kxlab.pytest_plugin.guest import Guest, start_guest
lazy from kxlab.workflows.interactive import BootableTargets, open_targets

_TARGETS_KEY = pytest.StashKey["BootableTargets"]()
_SINGLE_VALUE_OPTIONS = ("tree", "base", "head", "config", "rootfs", "buildroot")
_REPEATED_OPTIONS = ("patch", "prereq", "append")
_COMMA_SEPARATED_OPTIONS = ("arch", "cc", "profile", "package")


def __dir__() -> list[str]:
    """pytest reads each attribute that this lists, which would resolve the lazy imports."""
    return [name for name, value in globals().items() if not isinstance(value, LazyImportType)]


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("kxlab", "kernels for the `guest` fixture")
    for name in _SINGLE_VALUE_OPTIONS:
        group.addoption(f"--kxlab-{name}", default="", help=f"As `kxlab run --{name}`.")
    for name in (*_REPEATED_OPTIONS, *_COMMA_SEPARATED_OPTIONS):
        group.addoption(f"--kxlab-{name}", action="append", help=f"As `kxlab run --{name}`.")
    group.addoption("--kxlab-side", choices=("base", "patched"), help="Default: both.")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "kxlab_needs(*options, cpus=1, arch=()): skip where the guest lacks these CONFIG_ options "
        "or CPUs, or is of another architecture.",
    )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    # A project's own fixture called `guest` does not request kxlab_target.
    if "kxlab_target" not in metafunc.fixturenames:
        return
    side, cases = metafunc.config.getoption("kxlab_side"), []
    for job in _get_targets(metafunc.config).jobs:
        changed = job.sources.base.id != job.sources.patched.id
        sides = [side] if side else ["base", "patched"] if changed else ["base"]
        cases += [pytest.param((job, name), id=f"{job.spec.id}-{name}") for name in sides]
    metafunc.parametrize("kxlab_target", cases, indirect=True)


@pytest.fixture
def kxlab_target(request: pytest.FixtureRequest) -> tuple[Job, Side]:
    """The target and the side that `guest` boots."""
    target: tuple[Job, Side] = request.param
    return target


@pytest.fixture
def guest(request: pytest.FixtureRequest, kxlab_target: tuple[Job, Side]) -> Iterator[Guest]:
    """A freshly booted kernel, once for each target and side."""
    requirement_marks = request.node.iter_markers("kxlab_needs")
    with start_guest(
        _get_targets(request.config), *kxlab_target, list(requirement_marks)
    ) as booted_guest:
        yield booted_guest


def _get_targets(config: pytest.Config) -> BootableTargets:
    def get_option_values(name: str) -> tuple[str, ...]:
        values = config.getoption(f"kxlab_{name}") or ()
        items = (
            (x.strip() for v in values for x in v.split(","))
            if name in _COMMA_SEPARATED_OPTIONS
            else values
        )
        return tuple(filter(None, items))

    if _TARGETS_KEY not in config.stash:
        request = Request(
            **{name: config.getoption(f"kxlab_{name}") for name in _SINGLE_VALUE_OPTIONS},
            arch=get_option_values("arch"),
            cc=get_option_values("cc"),
            profile=get_option_values("profile"),
            patches=get_option_values("patch"),
            prereqs=get_option_values("prereq"),
            append=get_option_values("append"),
            packages=get_option_values("package"),
        )
        stack = ExitStack()
        config.add_cleanup(stack.close)
        try:
            config.stash[_TARGETS_KEY] = stack.enter_context(open_targets(request))
        except KxlabError as error:
            raise pytest.fail.Exception(f"kxlab: {error.format_message()}", pytrace=False) from None
    return config.stash[_TARGETS_KEY]
