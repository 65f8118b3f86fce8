"""Compares a git work tree with a commit, through submodules and nested clones."""

import os
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from kxlab.errors import InputError
from kxlab.source import tarball_import
from kxlab.source.repository.commit_import import find_submodule
from kxlab.source.repository.git import SUBMODULE_MODE, Repository
from kxlab.source.store import LINK, File, Source, SourceStore, read_file


@dataclass
class WorktreeChanges:
    """Paths are relative to the top-level repository, and None is a deletion."""

    tracked: dict[str, File | None] = field(default_factory=dict)
    # Edits to skip-worktree and assume-unchanged files, which `git status` does not show.
    hidden: dict[str, File | None] = field(default_factory=dict)
    untracked_paths: list[str] = field(default_factory=list)


def read_worktree(
    repository: Repository, commit: str, committed: Source, source_store: SourceStore
) -> WorktreeChanges:
    """How the work tree differs from `commit`, whose files are `committed`."""
    scanner = _WorktreeScanner(committed, source_store)
    scanner.scan_repository(repository, commit, "")
    return scanner.changes


@dataclass(frozen=True)
class _Index:
    modes: dict[str, str]
    submodule_commits: dict[str, str]
    hidden_paths: set[str]


def _read_index(repository: Repository) -> _Index:
    index = _Index({}, {}, set())
    # Expanding a sparse index would update the mtime of its tree objects.
    for row in repository.read_records("ls-files", "-z", "-v", "--stage", "--sparse"):
        attributes, _, path = row.partition("\t")
        flag, mode, object_id, _ = attributes.split()
        index.modes[path] = mode
        if mode == SUBMODULE_MODE:
            index.submodule_commits[path] = object_id
        # A missing skip-worktree file is outside a sparse checkout, and not deleted.
        elif flag == "h" or (flag in "Ss" and os.path.lexists(repository.root / path)):
            index.hidden_paths.add(path)
    return index


def _list_untracked_paths(repository: Repository) -> list[str]:
    """Includes the files of nested clones, except another checkout of the kernel."""
    paths = []
    options = ("-z", "--others", "--exclude-standard", "--sparse")
    for path in repository.read_records("ls-files", *options):
        if not path.endswith("/"):
            paths.append(path)
        elif not tarball_import.is_kernel_tree(repository.root / path):
            paths += [path + name for name in _list_all_paths(Repository(repository.root / path))]
    return paths


def _list_all_paths(repository: Repository) -> list[str]:
    paths = _list_untracked_paths(repository)
    for path in repository.read_records("ls-files", "-z", "--deduplicate"):
        location = repository.root / path
        if (location / ".git").exists() and not location.is_symlink():
            paths += [f"{path}/{name}" for name in _list_all_paths(Repository(location))]
        elif location.is_symlink() or location.is_file():
            paths.append(path)
    return paths


class _WorktreeScanner:
    def __init__(self, committed: Source, source_store: SourceStore) -> None:
        self.changes = WorktreeChanges()
        self._source_store = source_store
        self._committed = committed

    def scan_repository(self, repository: Repository, commit: str, prefix: str) -> None:
        # In this order, a file that is added or committed meanwhile is in one of the listings.
        untracked_paths = _list_untracked_paths(repository)
        # Unlike diff-index, diff does not expand a sparse index.
        records = repository.read_records(
            *("-c", "diff.autoRefreshIndex=false", "diff", "-z", "--raw", "--no-abbrev"),
            *("--no-renames", "--ignore-submodules=dirty", commit, "--"),
        )
        index = _read_index(repository)

        modified_paths = set()
        submodule_commits = dict(index.submodule_commits)
        for attributes, path in zip(records[::2], records[1::2], strict=True):
            old_mode, new_mode, old_id, _, _ = attributes.removeprefix(":").split()
            if (
                old_mode == new_mode == SUBMODULE_MODE
                and (repository.root / path / ".git").exists()
            ):
                submodule_commits[path] = old_id
            elif SUBMODULE_MODE in (old_mode, new_mode):
                submodule_commits.pop(path, None)
                self._replace_submodule(repository, path, index, prefix)
            else:
                modified_paths.add(path)

        files = self._read_files(repository, modified_paths | index.hidden_paths, index, prefix)
        for path, file in files.items():
            changes = self.changes.tracked if path in modified_paths else self.changes.hidden
            changes[prefix + path] = file
        self.changes.untracked_paths += [prefix + path for path in untracked_paths]
        for path, submodule_commit in submodule_commits.items():
            if (repository.root / path / ".git").exists():
                submodule = find_submodule(repository, path, submodule_commit, prefix)
                self.scan_repository(submodule, submodule_commit, f"{prefix}{path}/")

    def _replace_submodule(
        self, repository: Repository, path: str, index: _Index, prefix: str
    ) -> None:
        """Record a submodule that was added or removed since the commit."""
        location = repository.root / path
        checked_out = (location / ".git").exists()
        if path in index.submodule_commits and location.is_dir() and not checked_out:
            raise InputError(
                f"the submodule {prefix}{path} has changed and is not checked out",
                "Run `git submodule update --init --recursive`.",
            )
        for committed_path in self._source_store.get_manifest(self._committed):
            if committed_path.startswith(f"{prefix}{path}/"):
                self.changes.tracked[committed_path] = None
        self.changes.tracked[prefix + path] = read_file(location)
        if checked_out and path in index.submodule_commits:
            submodule = Repository(location)
            empty_tree = submodule.read_output("hash-object", "-t", "tree", "--stdin")
            self.scan_repository(submodule, empty_tree, f"{prefix}{path}/")

    def _read_files(
        self, repository: Repository, paths: Collection[str], index: _Index, prefix: str
    ) -> dict[str, File | None]:
        """Those of `paths` that differ from the commit, as `git add` would store them."""
        read_setting = partial(repository.read_output, "config", "--bool")
        ignore_executable_bit = read_setting("core.fileMode") == "false"
        links_are_files = read_setting("core.symlinks") == "false"
        files: dict[str, File | None] = {}
        original_files = {
            path: self._source_store.get_file(self._committed, prefix + path) for path in paths
        }
        modes_to_convert: dict[str, str] = {}
        for path, original in original_files.items():
            file = read_file(repository.root / path)
            if file and file.mode != LINK and (mode := index.modes.get(path)):
                use_index_mode = links_are_files if mode == LINK else ignore_executable_bit
                if use_index_mode:
                    file = File(mode, file.data)
            if file == original:
                continue
            files[path] = file
            # git does not normalise the line endings of a file that was committed with CRLF.
            if file and file.mode != LINK and not (original and b"\r\n" in original.data):
                modes_to_convert[path] = file.mode
        with self._source_store.cache.create_scratch_directory() as directory:
            files |= _convert_files(repository, modes_to_convert, directory)
        return {path: file for path, file in files.items() if file != original_files[path]}


def _convert_files(
    repository: Repository, modes: dict[str, str], scratch_directory: Path
) -> dict[str, File]:
    """Apply core.autocrlf and the eol, ident, filter and working-tree-encoding attributes."""
    if not modes:
        return {}
    # With the existing objects visible, git would update the mtime of each one that it rewrites.
    store = repository.with_object_directory(scratch_directory / "objects", include_existing=False)
    quoted_paths = ("".join(f"\\{byte:03o}" for byte in os.fsencode(path)) for path in modes)
    blob_ids = store.run_command(
        *("-c", "core.safecrlf=false", "hash-object", "-w", "--stdin-paths"),
        input_bytes="".join(f'"{path}"\n' for path in quoted_paths).encode(),
    ).text.split()
    entries = [f"{mode} {blob_id}" for mode, blob_id in zip(modes.values(), blob_ids, strict=True)]
    return dict(zip(modes, store.read_blobs(entries, scratch_directory / "requests"), strict=True))
