"""The parsed Kconfig files of a source, and the solvers that sources with equal files share."""

import threading
from collections.abc import Sequence
from functools import cached_property
from posixpath import basename
from weakref import WeakKeyDictionary

from kxlab.build.config_selection.solver import Solver
from kxlab.cache import compute_digest
from kxlab.model.language import Language, detect_language
from kxlab.source.kbuild.kconfig import Entry, parse_entries
from kxlab.source.kbuild.kconfig_tree import KconfigTree
from kxlab.source.store import Source, SourceStore

# Part of each cache key. Increment it when the parser, the formula or a preference changes.
MODEL_VERSION = 3
_MAX_CACHED_SOLVERS = 48


def is_kconfig_file(path: str) -> bool:
    """Whether `path` can be part of the kernel's Kconfig tree, unlike Kconfig's own test data."""
    return basename(path).startswith("Kconfig") and not path.startswith(
        ("tools/", "scripts/kconfig/")
    )


def compute_kconfig_key(source: Source) -> str:
    """Equal for sources that differ only in files that Kconfig cannot read."""
    entries = sorted(
        (path, file.entry if file else "")
        for path, file in source.changes.items()
        # A source statement can name a file that is not called Kconfig.
        if detect_language(path) in (Language.KCONFIG, Language.OTHER)
    )
    return compute_digest(MODEL_VERSION, source.snapshot, entries)


class _SharedState:
    """What the users of one SourceStore share."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.snapshot_files: dict[str, dict[str, list[Entry]]] = {}
        self.solvers: dict[tuple[str, str, str], Solver] = {}  # the least recently used first


_shared_states: WeakKeyDictionary[SourceStore, _SharedState] = WeakKeyDictionary()


class KconfigIndex:
    """The entries of the Kconfig files of all architectures."""

    def __init__(self, source_store: SourceStore, source: Source) -> None:
        self._source_store, self._source = source_store, source

    @cached_property
    def files(self) -> dict[str, list[Entry]]:
        changed_paths = filter(is_kconfig_file, self._source.changes)
        changed_files = {path: self._parse_file(self._source, path) for path in changed_paths}
        return self._load_snapshot_files() | changed_files

    @cached_property
    def option_names(self) -> set[str]:
        entries = (entry for entries in self.files.values() for entry in entries)
        return {entry.name for entry in entries if entry.keyword == "config"}

    def get_entries(self, path: str) -> Sequence[Entry]:
        return self.files.get(path) or self._parse_file(self._source, path)

    def _parse_file(self, source: Source, path: str) -> list[Entry]:
        data = self._source_store.read_bytes(source, path) or b""
        return parse_entries(path, data.decode(errors="replace"))

    def _load_snapshot_files(self) -> dict[str, list[Entry]]:
        snapshot = Source(self._source.snapshot, self._source.snapshot)

        def parse_files() -> dict[str, list[Entry]]:
            paths = filter(is_kconfig_file, self._source_store.get_manifest(snapshot))
            return {path: self._parse_file(snapshot, path) for path in paths}

        state = _shared_states.setdefault(self._source_store, _SharedState())
        with state.lock:
            if snapshot.id not in state.snapshot_files:
                state.snapshot_files[snapshot.id] = self._source_store.cache.get_or_compute(
                    "kconfig-entries",
                    (MODEL_VERSION, snapshot.id),
                    dict[str, list[Entry]],
                    parse_files,
                )
            return state.snapshot_files[snapshot.id]


def load_solver(
    source_store: SourceStore, source: Source, source_arch: str, make_arch: str = ""
) -> Solver:
    """The solver for arch/`source_arch`. Without `make_arch`, $(ARCH) may have any value."""
    key = (compute_kconfig_key(source), source_arch, make_arch)
    state = _shared_states.setdefault(source_store, _SharedState())
    with state.lock:
        if not (solver := state.solvers.pop(key, None)):
            # User-mode Linux has x86 as its only host architecture.
            variables = {"SRCARCH": source_arch, "HEADER_ARCH": "x86"}
            if make_arch:
                variables["ARCH"] = make_arch
            solver = Solver(KconfigTree(KconfigIndex(source_store, source).get_entries, variables))
        state.solvers[key] = solver
        if len(state.solvers) > _MAX_CACHED_SOLVERS:
            del state.solvers[next(iter(state.solvers))]
        return solver
