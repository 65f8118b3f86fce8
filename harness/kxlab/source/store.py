"""Source trees in the cache.

A snapshot is a complete tree on disk. A source is a snapshot and the files that differ from it, so
a patch, or a similar base, stores only those files. A view is a source materialized as hard links.
An overlay needs no links: the sandbox mounts the changed files over those of the snapshot.
"""

import hashlib
import os
import re
import stat
import threading
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

import msgspec

from kxlab import process
from kxlab.cache import Cache, compute_digest, walk_directory
from kxlab.errors import HostError, InputError
from kxlab.model.base import Record

REGULAR, EXECUTABLE, LINK = "100644", "100755", "120000"

# The mtimes that make compares: of sources, of cached build output, and of modified sources.
SOURCE_TIME, OUTPUT_TIME, MODIFIED_TIME = 1_000_000_000, 1_100_000_000, 1_200_000_000

# A tree that differs from every snapshot in more files than this is stored as a new snapshot.
MAX_CHANGED_FILES = 2000

# The messages of tar and git for a full disk, which is a host error and not an input error.
DISK_FULL = re.compile(r"No space left|Disk quota exceeded|Wrote only \d+ of")

_SURROGATE_ESCAPE = re.compile("[\udc80-\udcff]")
_MAX_SYMLINK_DEPTH = 8
_MAX_OVERLAY_FILES = 256
_WRITER_THREAD_COUNT = 4

# Path to "MODE BLOB-ID", as in git, so that a commit can be matched without reading its files.
Manifest = dict[str, str]


class File(Record, frozen=True):
    mode: str
    data: bytes

    @property
    def entry(self) -> str:
        blob = hashlib.sha1(b"blob %d\0" % len(self.data) + self.data, usedforsecurity=False)
        return f"{self.mode} {blob.hexdigest()}"


Changes = Mapping[str, File | None]


class Source(Record, frozen=True):
    id: str  # depends on the contents alone
    snapshot: str
    changes: dict[str, File | None] = {}

    @property
    def entries(self) -> Manifest:
        return {path: file.entry if file else "" for path, file in self.changes.items()}


@dataclass(frozen=True)
class SourceOverlay:
    """A complete tree, in which `paths` are replaced by the files in `upper_directory`."""

    lower_directory: Path
    upper_directory: Path = Path()
    paths: tuple[str, ...] = ()


def read_file(path: Path | str) -> File | None:
    """A file or a link, as git would record it."""
    try:
        mode = os.lstat(path).st_mode
    except FileNotFoundError, NotADirectoryError:
        return None
    if stat.S_ISLNK(mode):
        return File(LINK, os.readlink(os.fsencode(path)))
    if not stat.S_ISREG(mode):
        return None
    with open(path, "rb") as file:
        return File(EXECUTABLE if mode & stat.S_IXUSR else REGULAR, file.read())


def write_file(path: Path, file: File, mtime: int | None = None) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    _create_file(str(path), file, mtime)


def _create_file(path: str, file: File, mtime: int | None) -> None:
    if file.mode == LINK:
        os.symlink(file.data, path)
    else:
        with open(path, "xb") as stream:
            stream.write(file.data)
            os.fchmod(stream.fileno(), 0o755 if file.mode == EXECUTABLE else 0o644)
    if mtime:
        os.utime(path, (mtime, mtime), follow_symlinks=False)


def check_path(path: str) -> None:
    if {"", ".", "..", ".git"} & set(path.lower().split("/")):
        raise InputError(f"the path {path!r} is outside the source tree")
    if _SURROGATE_ESCAPE.search(path):
        raise InputError(f"the file name {os.fsencode(path)!r} is not UTF-8")


def check_parents(path: str, manifest: Collection[str]) -> None:
    if any(str(parent) in manifest for parent in Path(path).parents):
        raise InputError(f"the path {path!r} has a parent that is a symbolic link or a file")


def find_differing_paths(first: Mapping[str, str], second: Mapping[str, str]) -> set[str]:
    return {path for path, _ in first.items() ^ second.items()}


class SourceStore:
    def __init__(self, cache: Cache) -> None:
        self.cache = cache
        self._manifests: dict[str, Manifest] = {}
        self._links: dict[str, Manifest] = {}  # by snapshot
        self._importers: dict[str, Callable[[], Source]] = {}  # by snapshot
        self._lock = threading.RLock()

    def get_or_import(self, identity: object, import_source: Callable[[], Source]) -> Source:
        """The source cached under `identity`. On a cache miss, `import_source` creates it."""
        key = compute_digest(identity)
        with self.cache.lock_for_creation("sources", key):
            if entry := self.cache.get_entry("sources", key):
                source = msgspec.msgpack.decode((entry / "source").read_bytes(), type=Source)
                # A run that builds nothing does not need to verify the snapshot's files.
                if self._read_manifest(source.snapshot):
                    self._importers.setdefault(source.snapshot, import_source)
                    return source
                self.cache.discard_entry(entry)
            source = import_source()
            with self.cache.create_scratch_directory() as directory:
                (directory / "source").write_bytes(msgspec.msgpack.encode(source))
                self.cache.publish_entry("sources", key, directory)
            return source

    def derive_from_similar_snapshot(
        self, manifest: Manifest, read_files: Callable[[list[str]], list[File]]
    ) -> Source | None:
        """`manifest` as changes to a cached snapshot, or None if each differs in too many files."""
        for key in self.cache.list_keys("snapshots"):
            if not self.cache.get_entry("snapshots", key):
                continue
            paths = find_differing_paths(self._get_snapshot_manifest(key), manifest)
            if len(paths) <= min(MAX_CHANGED_FILES, len(manifest) // 2):
                present_paths = sorted(paths & manifest.keys())
                files = dict(zip(present_paths, read_files(present_paths), strict=True))
                return self.derive_source(
                    Source(key, key), {path: files.get(path) for path in paths}
                )
        return None

    def import_scratch_directory(self, directory: Path) -> Source:
        """Import `directory`/src. `directory` is a scratch directory, and may be moved."""
        source_root, manifest = directory / "src", {}
        for entry in walk_directory(source_root):
            if file := read_file(entry.path):
                check_path(path := entry.path[len(str(source_root)) + 1 :])
                manifest[path] = file.entry
            elif not entry.is_dir():
                os.unlink(entry.path)
                continue
            os.utime(entry.path, (SOURCE_TIME, SOURCE_TIME), follow_symlinks=False)
        return self._publish_snapshot(directory, manifest)

    def import_files(
        self, paths: Collection[str], read_files: Callable[[list[str]], Iterable[File]]
    ) -> Source:
        """Import `paths`. Several threads call `read_files`, each with one batch of `paths`."""

        def write_batch(batch: list[str]) -> Manifest:
            batch_manifest = {}
            for path, file in zip(batch, read_files(batch), strict=True):
                _create_file(f"{source_root}/{path}", file, SOURCE_TIME)
                batch_manifest[path] = file.entry
            return batch_manifest

        for path in paths:
            check_path(path)
        parents = {path.rpartition("/")[0] for path in paths}
        for path in {path.rpartition("/")[0]: path for path in paths}.values():
            check_parents(path, paths)
        with self.cache.create_scratch_directory() as directory:
            source_root = directory / "src"
            for parent in {"", *parents}:
                (source_root / parent).mkdir(parents=True, exist_ok=True)
            batches = list(
                map(list, batched(paths, len(paths) // _WRITER_THREAD_COUNT + 1, strict=False))
            )
            batch_manifests = process.map_in_threads(write_batch, batches, _WRITER_THREAD_COUNT)
            manifest = {
                path: entry
                for batch_manifest in batch_manifests
                for path, entry in batch_manifest.items()
            }
            for subdirectory, _, _ in os.walk(source_root):
                os.utime(subdirectory, (SOURCE_TIME, SOURCE_TIME))
            return self._publish_snapshot(directory, manifest)

    def _publish_snapshot(self, directory: Path, manifest: Manifest) -> Source:
        source_root = directory / "src"
        key = compute_digest(manifest)
        with self.cache.lock_for_creation("snapshots", "any"):
            if source := self.derive_from_similar_snapshot(
                manifest, lambda paths: [_read_required_file(source_root / path) for path in paths]
            ):
                return source
            (directory / "manifest").write_bytes(msgspec.msgpack.encode(manifest))
            self.cache.publish_entry("snapshots", key, directory)
        return Source(key, key)

    def derive_source(self, source: Source, changes: Changes) -> Source:
        """`source` with the files in `changes` replaced, added or, for None, deleted."""
        if not changes:
            return source
        snapshot_manifest = self._get_snapshot_manifest(source.snapshot)
        effective_changes = {
            path: file
            for path, file in {**source.changes, **changes}.items()
            if (file.entry if file else None) != snapshot_manifest.get(path)
        }
        for path in effective_changes:
            check_path(path)
        source_without_id = Source("", source.snapshot, effective_changes)
        key = compute_digest(source.snapshot, source_without_id.entries)

        def write_source_id(directory: Path) -> None:
            manifest = self.get_manifest(source_without_id)
            for path in (path for path, file in effective_changes.items() if file):
                check_parents(path, manifest)
            (directory / "id").write_text(compute_digest(manifest))

        entry = self.cache.ensure_entry("ids", key, write_source_id)
        return Source((entry / "id").read_text(), source.snapshot, effective_changes)

    def get_manifest(self, source: Source) -> Manifest:
        merged = self._get_snapshot_manifest(source.snapshot) | source.entries
        for path, file in source.changes.items():
            if file is None:
                del merged[path]
        return merged

    def get_changed_paths(self, first: Source, second: Source) -> set[str]:
        if first.snapshot == second.snapshot:
            return find_differing_paths(first.entries, second.entries)
        return find_differing_paths(self.get_manifest(first), self.get_manifest(second))

    def get_symlinks(self, source: Source) -> dict[str, str]:
        """The target of each symbolic link, relative to the source root."""
        with self._lock:
            if source.snapshot not in self._links:
                entries = self._get_snapshot_manifest(source.snapshot).items()
                self._links[source.snapshot] = {
                    path: entry for path, entry in entries if entry.startswith(LINK)
                }
        return {
            path: os.path.normpath(
                os.path.join(os.path.dirname(path), self.read_text(source, path))
            )
            for path, entry in (self._links[source.snapshot] | source.entries).items()
            if entry.startswith(LINK)
        }

    def get_file(self, source: Source, path: str) -> File | None:
        if path in source.changes:
            return source.changes[path]
        if not (entry := self._get_snapshot_manifest(source.snapshot).get(path)):
            return None
        directory = self.cache.get_entry("snapshots", source.snapshot, peek=True)
        if directory and (file := read_file(directory / "src" / path)) and file.entry == entry:
            return file
        return _read_required_file(self._get_snapshot_directory(source.snapshot) / "src" / path)

    def read_text(self, source: Source, path: str) -> str:
        """The text of `path`; empty if there is no such file."""
        file = self.get_file(source, path)
        return file.data.decode(errors="replace") if file else ""

    def read_bytes(self, source: Source, path: str) -> bytes | None:
        """The contents of `path`, following symbolic links within the tree."""
        for _ in range(_MAX_SYMLINK_DEPTH):
            file = self.get_file(source, path)
            if not file or file.mode != LINK:
                return file.data if file else None
            link, path = path, os.path.join(os.path.dirname(path), os.fsdecode(file.data))
            if not self.get_file(source, path := os.path.normpath(path)):
                raise InputError(f"{link} is a link to {path}, which is not a file of the tree")
        raise InputError(f"{path} has more than {_MAX_SYMLINK_DEPTH} levels of symbolic links")

    def get_view(self, source: Source, modified_paths: Collection[str] = ()) -> Path:
        """`source` as a directory. Only `modified_paths` are newer than cached build output."""
        snapshot_root = self._get_snapshot_directory(source.snapshot) / "src"
        if not source.changes and not modified_paths:
            return snapshot_root

        def create_view(directory: Path) -> None:
            source_root = directory / "src"
            process.run_command(["cp", "-al", snapshot_root, source_root])
            paths = sorted({*source.changes, *modified_paths})
            for path in self._get_snapshot_manifest(source.snapshot).keys() & paths:
                (source_root / path).unlink()
            self._write_files(source, paths, modified_paths, source_root)

        return (
            self.cache.ensure_entry(
                "views", f"{source.id}-{compute_digest(sorted(modified_paths))}", create_view
            )
            / "src"
        )

    def get_overlay(self, source: Source, modified_paths: Collection[str] = ()) -> SourceOverlay:
        """Like `get_view`, but far cheaper if only the contents of a few files have changed."""
        paths, manifest = (
            sorted({*source.changes, *modified_paths}),
            self._get_snapshot_manifest(source.snapshot),
        )
        entries = [
            entry for path in paths for entry in (manifest.get(path), source.changes.get(path, ""))
        ]
        modes = {
            entry.mode if isinstance(entry, File) else entry and entry[: len(LINK)]
            for entry in entries
        }
        if not paths or len(paths) > _MAX_OVERLAY_FILES or modes & {None, LINK}:
            return SourceOverlay(
                self.get_view(source, modified_paths)
                if modified_paths
                else self.get_any_view(source)
            )
        key = f"{source.id}-{compute_digest(sorted(modified_paths))}"
        cache_entry = self.cache.ensure_entry(
            "stacks",
            key,
            lambda directory: self._write_files(source, paths, modified_paths, directory / "src"),
        )
        return SourceOverlay(
            self._get_snapshot_directory(source.snapshot) / "src", cache_entry / "src", tuple(paths)
        )

    def _write_files(
        self, source: Source, paths: list[str], modified_paths: Collection[str], source_root: Path
    ) -> None:
        for path in paths:
            if file := self.get_file(source, path):
                if (source_root / path).is_dir():
                    process.run_command(["find", source_root / path, "-type", "d", "-delete"])
                write_file(
                    source_root / path,
                    file,
                    MODIFIED_TIME if path in modified_paths else SOURCE_TIME,
                )

    def find_files_with_word(self, source: Source, word: str, paths: Collection[str]) -> list[str]:
        """The files among `paths` that may contain `word`."""
        snapshot_paths = "\0".join(path for path in paths if path not in source.changes).encode()
        command = ["xargs", "-0r", "grep", "-lswF", "--", word]
        source_root = self._get_snapshot_directory(source.snapshot) / "src"
        matches = process.run_command(
            command, cwd=source_root, input_bytes=snapshot_paths, check=False
        ).text.split("\n")[:-1]
        changed_paths = (path for path in paths if path in source.changes)
        return matches + [path for path in changed_paths if word in self.read_text(source, path)]

    def get_any_view(self, source: Source) -> Path:
        """`source` as a directory, for callers that do not depend on modification times."""
        for key in self.cache.list_keys("views", source.id):
            if directory := self.cache.get_entry("views", key):
                return directory / "src"
        return self.get_view(source)

    def _get_snapshot_directory(self, key: str) -> Path:
        """The verified cache entry of snapshot `key`. A corrupt entry is imported again."""
        with self._lock:
            if not self.cache.get_entry("snapshots", key) and key in self._importers:
                self._importers.pop(key)()
            if directory := self.cache.get_entry("snapshots", key):
                return directory
        raise HostError(f"source snapshot {key} is missing from the cache", "Run again.")

    def _get_snapshot_manifest(self, key: str) -> Manifest:
        if key not in self._manifests and not self._read_manifest(key):
            raise HostError(f"source snapshot {key} is missing from the cache", "Run again.")
        return self._manifests[key]

    def _read_manifest(self, key: str) -> bool:
        if key not in self._manifests and (
            directory := self.cache.get_entry("snapshots", key, peek=True)
        ):
            with suppress(FileNotFoundError, msgspec.DecodeError):
                data = (directory / "manifest").read_bytes()
                self._manifests[key] = msgspec.msgpack.decode(data, type=Manifest)
                os.utime(directory)
        return key in self._manifests


def _read_required_file(path: Path) -> File:
    if file := read_file(path):
        return file
    raise HostError(f"{path} no longer exists")
