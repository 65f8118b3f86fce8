"""Decides what a CI system saves of the cache, and under which keys.

Each shard has two archives, which are extracted into one cache. The target branch's own run saves
the `branch` archive. A pull request saves the `change` archive, with only what that one lacks.
Entries have their own keys, so a stale archive costs time but never causes a wrong result.
"""

import os
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import msgspec

from kxlab.build.kernel_build import read_build_metadata
from kxlab.cache import Cache, CacheEntry, compute_digest
from kxlab.errors import KxlabError
from kxlab.gate.checkout import Checkout
from kxlab.model.base import Record, Sides
from kxlab.pipeline.run import PlannedRun
from kxlab.source.repository.commit_import import import_commit
from kxlab.source.repository.git import Repository
from kxlab.source.store import Source, SourceStore

BRANCH, CHANGE = "branch", "change"
# For all shards together. GitHub keeps 10 GB for a repository, after zstd has reduced the archives
# to about a quarter. The shard with the sanitizers needs over 1 GB for a change to its kernels.
MAX_ARCHIVE_BYTES = frozendict({BRANCH: 12 * 10**9, CHANGE: 8 * 10**9})

_INDEX_KIND = "archives"
# Source trees are faster to import than to download. The other kinds describe one runner.
_UNSAVED_KINDS = ("snapshots", "sources", "stacks", "views", "program-hashes", "probes", "results")


class _ArchiveIndex(Record, frozen=True):
    # Builds are keyed by a snapshot, and are reused only for sources that are derived from it.
    snapshot_commit: str
    built_commits: tuple[str, ...]
    entry_names: frozenset[str]


def compute_keys(name: str, commits: Sides[str]) -> dict[str, str]:
    """The step outputs that name the archives of the shard `name`. An empty one skips its step."""
    # An archive cannot be replaced, and a new runner image may have other compilers.
    tools_id = compute_digest(version("kxlab"), os.environ.get("ImageVersion"))  # noqa: SIM112
    branch_prefix, change_prefix = f"kxlab-{name}-{BRANCH}-", f"kxlab-{name}-{CHANGE}-"
    branch_key = f"{branch_prefix}{commits.base}-{tools_id}"
    change_key = f"{change_prefix}{commits.base}-{commits.patched}-{tools_id}"
    save_key = change_key
    if commits.base == commits.patched:
        change_key, save_key = "", branch_key
    elif os.environ.get("GITHUB_EVENT_NAME") == "merge_group":
        change_key = save_key = ""  # no later run can read a queue branch's archive
    return {
        "branch-key": branch_key,
        "branch-prefixes": f"{branch_prefix}{commits.base}-\n{branch_prefix}",
        "change-key": change_key,
        "change-prefix": change_prefix,
        "save-key": save_key,
    }


class RestoredArchives:
    """Create it before any tree is imported: the first import determines the snapshot."""

    def __init__(self, cache: Cache, checkout: Checkout) -> None:
        self._cache, self._checkout = cache, checkout
        self._restored_entries = set(cache.list_entries())
        self._source_store = SourceStore(cache)
        indexes = {name: index for name in (BRANCH, CHANGE) if (index := self._read_index(name))}
        self._branch_entry_names = indexes[BRANCH].entry_names if BRANCH in indexes else frozenset()
        commits = [index.snapshot_commit for index in indexes.values()][:1]
        commits += (commit for index in indexes.values() for commit in index.built_commits)
        self._sources: dict[str, Source] = {}  # by commit
        for commit in dict.fromkeys(commits):
            # After a forced push the commit may be gone, and then fewer builds are reused.
            with suppress(KxlabError):
                checkout.fetch_submodules(checkout.ensure_commit(commit))
                repository = Repository(checkout.tree)
                self._sources[commit] = import_commit(repository, commit, self._source_store)

    @property
    def built_sources(self) -> Collection[Source]:
        """The sources of the restored builds."""
        return self._sources.values()

    def select_entries(self, run: PlannedRun) -> list[Path]:
        """The entries of the archive that `run` saves, including its new index."""
        request, sources = run.request, run.selection.sources
        name = BRANCH if request.base == request.head else CHANGE
        # Using an entry updates its time, so it then differs from the restored one.
        entries = [
            entry
            for entry in self._cache.list_entries()
            if entry not in self._restored_entries
            and entry.path.parent.name not in (*_UNSAVED_KINDS, _INDEX_KIND)
        ]
        superseded_paths = _find_superseded_builds(entries, sources)
        entries = [entry for entry in entries if entry.path not in superseded_paths]
        if name == CHANGE:
            entries = [e for e in entries if _get_name(e.path) not in self._branch_entry_names]
        shard_count = len(run.plan.list_architectures()) if request.shard else 1
        paths = limit_size(entries, MAX_ARCHIVE_BYTES[name] // shard_count)
        snapshot_commit = next(
            (commit for commit, each in self._sources.items() if each.id == sources.base.snapshot),
            request.base,
        )
        # A rebased head exists only in this job, and the checkout's HEAD has the same tree.
        commits = request.base, self._checkout.head
        index = _ArchiveIndex(snapshot_commit, commits, frozenset(map(_get_name, paths)))
        return [*paths, self._write_index(name, index)]

    def _read_index(self, name: str) -> _ArchiveIndex | None:
        if entry := self._cache.get_entry(_INDEX_KIND, name):
            with suppress(msgspec.DecodeError):
                return msgspec.json.decode((entry / "index").read_bytes(), type=_ArchiveIndex)
        return None

    def _write_index(self, name: str, index: _ArchiveIndex) -> Path:
        if previous_entry := self._cache.get_entry(_INDEX_KIND, name):
            self._cache.discard_entry(previous_entry)
        data = msgspec.json.encode(index)
        return self._cache.ensure_entry(
            _INDEX_KIND, name, lambda directory: (directory / "index").write_bytes(data)
        )


def remove_other_entries(saved_paths: Collection[Path]) -> None:
    """Empty the cache, apart from `saved_paths` and the entries that another run is using."""
    with Cache() as cache:
        for path in saved_paths:
            cache.acquire_shared_lock(path)
        cache.prune_entries(-1)


def limit_size(entries: Sequence[CacheEntry], max_bytes: int) -> list[Path]:
    """The paths of those `entries` that fit in `max_bytes`, the smallest first.

    Boots come last, since their traces are large and take only seconds to repeat.
    """
    paths, total_bytes = [], 0
    for entry in sorted(entries, key=lambda x: (x.path.parent.name == "boots", x.disk_bytes)):
        if total_bytes + entry.disk_bytes <= max_bytes:
            total_bytes += entry.disk_bytes
            paths.append(entry.path)
    return paths


def _find_superseded_builds(entries: Sequence[CacheEntry], sources: Sides[Source]) -> set[Path]:
    """The builds of other sources, in each configuration that has a build of patched.

    Where patched does not build, an older build remains as an incremental base.
    """
    builds_by_prefix = defaultdict(list)
    for path in (entry.path for entry in entries if entry.path.parent.name == "builds"):
        builds_by_prefix[path.name.rpartition("-")[0]].append(path)
    superseded_paths = set()
    for paths in builds_by_prefix.values():
        changes = {path: read_build_metadata(path).changes for path in paths}
        if sources.patched.entries in changes.values():
            current = sources.base.entries, sources.patched.entries
            superseded_paths |= {path for path in paths if changes[path] not in current}
    return superseded_paths


def _get_name(path: Path) -> str:
    return f"{path.parent.name}/{path.name}"
