"""--kunit: finds a suite in the tree, and the options that build it."""

import re
from collections.abc import Sequence
from pathlib import Path

from kxlab import process
from kxlab.build import kconfig
from kxlab.build.config_selection.hunk_conditions import HunkConditionReader
from kxlab.cache import compute_digest
from kxlab.config.architecture import Arch
from kxlab.errors import InputError
from kxlab.source.store import Source, SourceStore


def get_kernel_options(
    suite: str, arch: Arch, sources: Sequence[Source], source_store: SourceStore
) -> str:
    """The Kconfig fragment that builds `suite`. Raises InputError if none of `sources` has it."""
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.+-]*", suite):
        raise InputError(f"{suite!r} is not the name of a KUnit suite")
    files = [
        (source, path) for source in sources for path in _find_files(source_store, source, suite)
    ]
    if not files:
        raise InputError(
            f"the tree has no KUnit suite called {suite}",
            "Give the .name of its struct kunit_suite, such as list-kunit-test.",
        )
    options: kconfig.Options = {}
    for source, path in files:
        if condition := HunkConditionReader(source, source_store).get_file_condition(path, arch):
            options |= condition.find_missing_options({}) or {}
    return kconfig.render_config(options)


def _find_files(source_store: SourceStore, source: Source, suite: str) -> list[str]:
    """The C files that define `suite`. Searching a snapshot takes seconds, so that is cached."""

    def search_snapshot(entry: Path) -> None:
        command = ["grep", "-rlF", "--include=*.c", "struct kunit_suite", "."]
        snapshot = source_store.get_view(Source("", source.snapshot))
        (entry / "files").write_text(process.run_command(command, cwd=snapshot, check=False).text)

    entry = source_store.cache.ensure_entry(
        "checks", compute_digest("kunit suites", source.snapshot), search_snapshot
    )
    paths = {line.removeprefix("./") for line in (entry / "files").read_text().splitlines()}
    paths |= {path for path in source.changes if path.endswith(".c")}
    definition = re.compile(
        rf'struct kunit_suite\s+\w+\s*=\s*\{{[^}}]*\.name\s*=\s*"{re.escape(suite)}"'
    )
    return [
        path for path in sorted(paths) if definition.search(source_store.read_text(source, path))
    ]
