"""Applies patches with git, to temporary copies of only the files that they name."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from kxlab import process
from kxlab.errors import HostError, InputError
from kxlab.model.change import Patch
from kxlab.source.patches import placement
from kxlab.source.store import (
    DISK_FULL,
    Changes,
    File,
    Source,
    SourceStore,
    check_path,
    read_file,
    write_file,
)


@dataclass(frozen=True)
class _ApplyAttempt:
    """One run of `git apply`. `files_after` is None if git rejected the patch."""

    patch: Patch
    files_before: Changes
    files_after: Changes | None
    git_output: str

    def find_misplaced_hunks(self) -> list[str]:
        return list(placement.find_misplaced_hunks(self.patch, self.files_before, self.git_output))


class _PatchedFiles:
    """A source, and the files that patches have changed in it so far."""

    def __init__(self, source: Source, source_store: SourceStore) -> None:
        self._source = source
        self._source_store = source_store
        self.changes: dict[str, File | None] = {}

    def try_patch(self, patch: Patch, *options: str) -> _ApplyAttempt:
        """Apply `patch` to copies of the current files. `changes` is not updated."""
        with self._source_store.cache.create_scratch_directory() as directory:
            files_before = {
                path: self._get_file(path) for path in _list_patch_paths(patch, directory)
            }
            for path, file in files_before.items():
                if file and not any(files_before.get(str(parent)) for parent in Path(path).parents):
                    write_file(directory / path, file)
            direction = ("--reverse",) if patch.reverse else ()
            completed = _run_git_apply(patch, directory, "--verbose", *direction, *options)
            if completed.status and DISK_FULL.search(completed.stderr):
                raise HostError(f"cannot apply {patch.name}", completed.stderr)
            if completed.status:
                return _ApplyAttempt(patch, files_before, None, completed.stderr)
            files_after = {path: _read_file_within(directory, path) for path in files_before}
            return _ApplyAttempt(patch, files_before, files_after, completed.stderr)

    def try_revert(self, patch: Patch) -> Changes | None:
        """The files without `patch`, or None if they do not contain it."""
        attempt = self.try_patch(msgspec.structs.replace(patch, reverse=not patch.reverse))
        if attempt.files_after is None or attempt.find_misplaced_hunks():
            return None
        return attempt.files_after

    def _get_file(self, path: str) -> File | None:
        if path in self.changes:
            return self.changes[path]
        return self._source_store.get_file(self._source, path)


def apply_patches(source: Source, patches: Sequence[Patch], source_store: SourceStore) -> Source:
    """`source` with `patches` applied completely and without fuzz. Raises InputError otherwise."""
    return apply_with_notes(source, patches, source_store)[0]


def apply_with_notes(
    source: Source, patches: Sequence[Patch], source_store: SourceStore, notes: tuple[str, ...] = ()
) -> tuple[Source, tuple[str, ...]]:
    """Like `apply_patches`, and adds a note for each hunk applied in an unexpected function.

    If a patch is rejected, `notes` go into the error's hint, since they may explain it.
    """
    patched_files = _PatchedFiles(source, source_store)
    try:
        attempts = _apply_queue(patched_files, patches)
    except InputError as error:
        error.hint = "\n".join((*notes, error.hint)).strip()
        raise
    notes += tuple(
        f"{_format_name(attempt.patch)}: {description}"
        for attempt in attempts
        for description in attempt.find_misplaced_hunks()
    )
    return source_store.derive_source(source, patched_files.changes), notes


def apply_incrementally(
    source: Source, patches: Sequence[Patch], source_store: SourceStore
) -> Iterator[Source]:
    """Yield the source after each of `patches`."""
    for attempt in _apply_queue(_PatchedFiles(source, source_store), patches):
        source = source_store.derive_source(source, attempt.files_after or {})
        yield source


def _apply_queue(patched_files: _PatchedFiles, patches: Sequence[Patch]) -> list[_ApplyAttempt]:
    """Apply `patches` in order. The InputError names every one that git rejects."""
    attempts = []
    failures: dict[int, str] = {}  # by index in `patches`
    applied_indexes = set()
    for index, patch in enumerate(patches):
        attempt = patched_files.try_patch(patch)
        attempts.append(attempt)
        if attempt.files_after is not None:
            patched_files.changes |= attempt.files_after
        elif patched_files.try_revert(patch) is not None:
            applied_indexes.add(index)
        else:
            failures[index] = _describe_failure(patched_files, attempt)
    if not failures and not applied_indexes:
        return attempts
    # A patch whose lines a later one changed is recognised only after that one is reverted.
    for index in reversed(range(min(failures, default=len(patches)), len(patches))):
        if (reverted := patched_files.try_revert(patches[index])) is not None:
            patched_files.changes |= reverted
            if failures.pop(index, None):
                applied_indexes.add(index)
    raise _build_queue_error(attempts, failures, applied_indexes)


def _describe_failure(patched_files: _PatchedFiles, attempt: _ApplyAttempt) -> str:
    lines = placement.describe_rejections(attempt.patch, attempt.files_before, attempt.git_output)
    if patched_files.try_patch(attempt.patch, "--ignore-whitespace").files_after is not None:
        lines.append("Only its whitespace differs: a mail client or web page may have changed it.")
    return "\n  ".join(lines)


def _build_queue_error(
    attempts: list[_ApplyAttempt], failures: dict[int, str], applied_indexes: set[int]
) -> InputError:
    lines = []
    rejected_by_path: dict[str, str] = {}  # the last patch for each path that does not apply
    for index in sorted({*failures, *applied_indexes}):
        patch, paths = attempts[index].patch, attempts[index].files_before.keys()
        if index in applied_indexes:
            lines.append(f"{_format_name(patch)} is already applied")
        else:
            lines.append(f"{_format_name(patch)} does not apply: {failures[index]}")
            if shared_paths := sorted(paths & rejected_by_path.keys()):
                earlier_patch = rejected_by_path[shared_paths[0]]
                lines.append(
                    f"  It may depend on {earlier_patch}, which also changes {shared_paths[0]}."
                )
            rejected_by_path |= dict.fromkeys(paths, patch.name)
        if patch.same_number_as:
            lines.append(f"  {patch.same_number_as} has the same number: one of them may be stale.")
    if len(attempts) > 1:
        lines.append(
            f"Of {len(attempts)} patches: {len(failures)} rejected, "
            f"{len(applied_indexes)} already applied."
        )
    hints = []
    if failures:
        hints.append(
            "Name the tree that it was made for with --base, or what it needs with --prereq."
        )
    if applied_indexes:
        hints.append(
            "Omit a patch that is already applied, or name the commit before it with --base."
        )
    return InputError("\n".join(lines), "\n".join(hints))


def _format_name(patch: Patch) -> str:
    if patch.name.endswith(patch.subject):
        return patch.name
    return f'{patch.name} ("{patch.subject}")'


def _read_file_within(directory: Path, path: str) -> File | None:
    if any((directory / parent).is_symlink() for parent in Path(path).parents):
        return None
    return read_file(directory / path)


def _run_git_apply(patch: Patch, directory: Path, *options: str) -> process.CompletedProcess:
    # Without GIT_CEILING_DIRECTORIES, git skips every file if the cache is inside a repository.
    environment = {"GIT_CEILING_DIRECTORIES": str(directory.parent), "GIT_CONFIG_NOSYSTEM": "1"}
    command = ["git", "-c", "core.quotePath=false", "apply", "--whitespace=nowarn", *options]
    return process.run_command(
        command, cwd=directory, env=environment, input_bytes=patch.diff, check=False
    )


def _list_patch_paths(patch: Patch, directory: Path) -> set[str]:
    # git lists only a renamed file's new name, so the old one comes from the reverse.
    rename_match = re.search(rb"(?m)^(rename|copy) from ", patch.diff)
    paths = set()
    for direction in ((), ("--reverse",)) if rename_match else ((),):
        completed = _run_git_apply(patch, directory, "--numstat", "-z", *direction)
        if completed.status:
            raise InputError(f"{patch.name} is not a valid patch", completed.stderr)
        paths |= {row.split("\t", 2)[2] for row in os.fsdecode(completed.stdout).split("\0")[:-1]}
    for path in paths:
        check_path(path)
    return paths
