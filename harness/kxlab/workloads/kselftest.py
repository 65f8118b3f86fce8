"""--kselftest: the collections in tools/testing/selftests, and the plans that run them."""

import re
import shlex
from collections.abc import Sequence
from functools import cache

import msgspec
from msgspec.structs import replace

from kxlab.build import kconfig
from kxlab.config.architecture import ROOTFS_DIRECTORY
from kxlab.errors import InputError
from kxlab.guest.plan import MACHINE_STEP, BootPlan, TestStep
from kxlab.guest.userland_compiler import SELFTESTS_DIRECTORY, CompilationResult
from kxlab.model.base import Record
from kxlab.source.store import Source, SourceStore

_PATH_COMPONENT = r"[A-Za-z0-9_][A-Za-z0-9_.+-]*"


class Collection(Record, frozen=True):
    """An entry of rootfs/kselftests.toml."""

    directory: str = ""
    required_option: str = ""
    needs_icount: bool = False
    excluded_tests: dict[str, str] = {}  # with the reason for each
    covered_paths: tuple[str, ...] = ()  # globs
    quick_programs: tuple[str, ...] = ()


@cache
def load_collections() -> dict[str, Collection]:
    data = (ROOTFS_DIRECTORY / "kselftests.toml").read_bytes()
    return msgspec.toml.decode(data, type=dict[str, Collection])


def get_collection(name: str) -> Collection:
    collection = load_collections().get(name, Collection())
    return replace(collection, directory=collection.directory or name)


def has_collection(source_store: SourceStore, source: Source, name: str) -> bool:
    return bool(
        source_store.get_file(
            source, f"{SELFTESTS_DIRECTORY}/{get_collection(name).directory}/Makefile"
        )
    )


def get_kernel_options(name: str, sources: Sequence[Source], source_store: SourceStore) -> str:
    """The collection's Kconfig fragment. Raises InputError if none of `sources` has `name`."""
    if not re.fullmatch(rf"{_PATH_COMPONENT}(/{_PATH_COMPONENT})*", name):
        raise InputError(f"{name!r} is not the name of a directory in {SELFTESTS_DIRECTORY}")
    if not any(has_collection(source_store, source, name) for source in sources):
        raise InputError(f"the tree has no kselftests called {name}", f"See {SELFTESTS_DIRECTORY}.")
    fragments = (
        source_store.read_text(source, f"{SELFTESTS_DIRECTORY}/{name}/config") for source in sources
    )
    options = kconfig.parse_config("\n".join(fragments))
    # The guest loads no modules.
    return kconfig.render_config(
        {key: "y" if value == "m" else value for key, value in options.items()}
    )


def add_collection(plan: BootPlan, name: str, compiled: CompilationResult) -> BootPlan:
    """`plan`, with a step for each of the collection's programs in place of its own steps."""
    files = {f"kselftest/{path}": data for path, data in compiled.files.items()}
    steps = [MACHINE_STEP]
    for index, test in enumerate(compiled.tests):
        if test not in get_collection(name).excluded_tests:
            script = f"#!/bin/sh\ncd /kxlab/kselftest && exec {shlex.quote(f'./{test}')}\n"
            files[f"start/{index}"] = script.encode()
            steps.append(create_step(name, test, f"start/{index}"))
    return replace(plan, steps=tuple(steps), files=plan.files | files)


def create_step(name: str, test: str, path: str) -> TestStep:
    """A step for `test` of the collection `name`, which runs `path` below /kxlab."""
    label = re.sub(r"[^A-Za-z0-9._+/:-]", "_", f"{name}:{test}")[:200]
    return TestStep(label, f"/kxlab/{path}", is_user_test=True, emits_tap=True)
