"""Imports a commit's files into the cache, with those of its submodules."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from uuid import uuid4

from kxlab.errors import HostError
from kxlab.source.repository.git import SUBMODULE_MODE, Repository
from kxlab.source.repository.unavailable_submodules import (
    PLACEHOLDER_NAME,
    SubmoduleUnavailableError,
)
from kxlab.source.store import REGULAR, File, Manifest, Source, SourceStore


def import_commit(repository: Repository, commit: str, source_store: SourceStore) -> Source:
    """A submodule that is not available gets a placeholder: see `check_omitted_submodules`."""
    placeholders: dict[str, File] = {}

    def import_tree() -> Source:
        with source_store.cache.create_scratch_directory() as scratch_directory:
            reader = _CommitReader(scratch_directory, placeholders)
            reader.add_commit(repository, commit, "")
            source = source_store.derive_from_similar_snapshot(
                reader.manifest, lambda paths: list(reader.read_files(paths))
            )
            return source or source_store.import_files(reader.manifest, reader.read_files)

    [tree] = repository.read_commit_header(commit, "tree")
    while True:
        # The key names the omitted submodules, so one that is fetched later is imported.
        key = ("git tree", tree, *placeholders)
        try:
            return source_store.derive_source(
                source_store.get_or_import(key, import_tree), placeholders
            )
        except SubmoduleUnavailableError as error:
            placeholders[f"{error.path}/{PLACEHOLDER_NAME}"] = File(REGULAR, error.commit.encode())


def find_submodule(parent: Repository, path: str, commit: str, prefix: str) -> Repository:
    """The repository that has `commit` of the submodule at `path`. `parent` is at `prefix`."""
    if (parent.root / path / ".git").exists():
        checked_out_repository = Repository(parent.root / path)
        if checked_out_repository.find_commit(commit):
            return checked_out_repository
    # A submodule that was moved, removed or deinitialised keeps its git directory.
    for directory, subdirectories, files in parent.get_git_path("modules").walk():
        if "HEAD" in files:
            subdirectories.clear()
            stored_repository = Repository(directory, frozendict(GIT_DIR=".", GIT_WORK_TREE="."))
            if stored_repository.find_commit(commit):
                return stored_repository
    raise SubmoduleUnavailableError(prefix + path, commit)


@dataclass(frozen=True, eq=False)
class _ObjectStore:
    """A repository's objects. Those that a partial clone lacks go to a temporary directory."""

    repository: Repository
    promisor_remotes: Sequence[str]
    missing_blobs: frozenset[str] = frozenset()

    def list_missing_objects(self, commit: str, *options: str) -> frozenset[str]:
        arguments = ("rev-list", "--objects", "--quiet", "--missing=print", *options, commit)
        return frozenset(self.repository.run_command(*arguments).text.replace("?", "").split())

    def fetch_objects(self, object_ids: frozenset[str]) -> None:
        if not object_ids:
            return
        stderr = ""
        for remote in self.promisor_remotes:
            completed = self.repository.run_command(
                *("-c", "fetch.negotiationAlgorithm=noop", "-c", "fetch.writeCommitGraph=false"),
                *("fetch", "--no-tags", "--no-write-fetch-head", "--no-recurse-submodules"),
                *("--no-auto-maintenance", "--filter=blob:none", "--stdin", "--", remote),
                input_bytes="\n".join(object_ids).encode(),
                check=False,
            )
            if not completed.status:
                return
            stderr = completed.stderr
        raise HostError(
            f"cannot fetch {len(object_ids)} objects that the partial clone "
            f"{self.repository.root} lacks",
            stderr,
        )


def _open_object_store(repository: Repository, commit: str, directory: Path) -> _ObjectStore:
    settings = repository.read_output("config", "--bool", "--get-regexp", r"^remote\..*\.promisor$")
    remotes = [
        line.removeprefix("remote.").removesuffix(".promisor true")
        for line in settings.split("\n")
        if line.endswith(" true")
    ]
    remotes += repository.read_output("config", "extensions.partialClone").split()
    if not remotes:
        return _ObjectStore(repository, ())
    redirected = repository.with_object_directory(directory, include_existing=True)
    store = _ObjectStore(redirected, remotes)
    # Fetching a tree also fetches its subtrees, so one request completes the listing.
    store.fetch_objects(store.list_missing_objects(commit, "--no-walk", "--filter=blob:none"))
    return _ObjectStore(redirected, remotes, store.list_missing_objects(commit, "--no-walk"))


class _CommitReader:
    def __init__(self, scratch_directory: Path, placeholder_paths: Collection[str]) -> None:
        self._placeholder_paths = placeholder_paths
        self.manifest: Manifest = {}
        self._scratch_directory = scratch_directory
        self._stores: dict[str, _ObjectStore] = {}  # by path

    def add_commit(self, repository: Repository, commit: str, prefix: str) -> None:
        store = _open_object_store(repository, commit, self._create_temporary_path())
        for row in store.repository.read_records("ls-tree", "-r", "-z", "--full-tree", commit):
            attributes, _, path = row.partition("\t")
            mode, _, object_id = attributes.split()
            if mode != SUBMODULE_MODE:
                self.manifest[prefix + path] = f"{mode} {object_id}"
                self._stores[prefix + path] = store
            elif f"{prefix}{path}/{PLACEHOLDER_NAME}" not in self._placeholder_paths:
                submodule = find_submodule(repository, path, object_id, prefix)
                self.add_commit(submodule, object_id, f"{prefix}{path}/")

    def read_files(self, paths: list[str]) -> Iterator[File]:
        for store, group in groupby(paths, self._stores.__getitem__):
            entries = [self.manifest[path] for path in group]
            store.fetch_objects(store.missing_blobs & {entry.split()[1] for entry in entries})
            yield from store.repository.read_blobs(entries, self._create_temporary_path())

    def _create_temporary_path(self) -> Path:
        return self._scratch_directory / uuid4().hex
