"""A content-addressed store of directories, safe to share between runs.

An entry is KIND/KEY. It is published by a rename, so it is complete or absent, and is immutable. A
run holds a shared lock on each entry that it uses, and pruning removes only unlocked entries.
"""

import hashlib
import os
import re
import shutil
import stat
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any, Self

import msgspec
import platformdirs

from kxlab import process
from kxlab.errors import HostError, InputError, require_utf8
from kxlab.locks import LockFile
from kxlab.model.base import Record

DEFAULT_MAX_SIZE_GB = 10
LATEST_NAME = "latest"
RUNS_NAME = "kxlab-runs"
_STORE_NAME = "v1"
_LOCK_FILE_NAME = "kxlab.lock"
_LOCK_POLL_SECONDS = 0.05
_SCRATCH_NAME = re.compile(r"[0-9a-f]{16}")
# Buildroot writes this kind itself, so its entries have no metadata file.
_DOWNLOADS_KIND = "buildroot-dl"
_METADATA_NAME = ".seal"
_MARKER_CONTENTS = b"# kxlab made this folder.\n*\n"


class EntryMetadata(Record, frozen=True):
    file_count: int = msgspec.field(name="files")
    total_bytes: int = msgspec.field(name="length")
    disk_bytes: int = msgspec.field(name="disk")  # excludes files with further hard links


class CacheEntry(Record, frozen=True):
    path: Path
    disk_bytes: int
    last_used_time: float


def compute_digest(*parts: Any) -> str:
    """A cache key for any serialisable `parts`."""
    return hashlib.sha256(msgspec.msgpack.encode(parts, order="sorted")).hexdigest()[:24]


def compute_directory_digest(*directories: Path) -> str:
    """A cache key for the contents of small `directories`."""
    return compute_digest(
        [
            (str(file.relative_to(directory)), file.read_bytes())
            for directory in directories
            for file in sorted(directory.rglob("*"))
            if file.is_file() and file.suffix != ".pyc"
        ]
    )


def compute_sha256(path: Path) -> str:
    """The SHA-256 of the file at `path`, in hex."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def walk_directory(directory: Path | str) -> Iterator[os.DirEntry[str]]:
    """The entries below `directory`, in pre-order. Symbolic links are not followed."""
    with os.scandir(directory) as scan:
        items = list(scan)
    for item in items:
        yield item
        if item.is_dir(follow_symlinks=False):
            yield from walk_directory(item.path)


def create_marked_directory(directory: Path) -> None:
    """Create `directory` if it is missing, with a marker that excludes it from source trees."""
    if not directory.exists():
        directory.mkdir(parents=True, exist_ok=True)
        (directory / ".gitignore").write_bytes(_MARKER_CONTENTS)


def is_marked_directory(directory: Path) -> bool:
    marker_path = directory / ".gitignore"
    return (
        marker_path.is_file()
        and marker_path.stat().st_size == len(_MARKER_CONTENTS)
        and marker_path.read_bytes() == _MARKER_CONTENTS
    )


def remove_tree(directory: Path) -> None:
    """Delete `directory`, even if a build removed the owner's permissions inside it."""
    with suppress(FileNotFoundError):
        if not stat.S_ISDIR(directory.lstat().st_mode):
            directory.unlink()
            return
        try:
            shutil.rmtree(directory)
        except PermissionError:
            directory.chmod(0o700)
            for item in walk_directory(directory):
                if item.is_dir(follow_symlinks=False):
                    os.chmod(item.path, 0o700)
            shutil.rmtree(directory)


def get_default_cache_root() -> Path:
    return Path(os.environ.get("KXLAB_CACHE") or platformdirs.user_cache_dir("kxlab")).absolute()


def get_max_size_bytes() -> int:
    text = os.environ.get("KXLAB_CACHE_GB") or str(DEFAULT_MAX_SIZE_GB)
    try:
        return int(float(text) * 1e9)
    except ValueError, OverflowError:
        raise InputError(f"KXLAB_CACHE_GB must be a number of gigabytes, not {text!r}") from None


def prepare_root(root: Path) -> Path:
    """Initialise `root` as a cache. Raises InputError if a user's file has a reserved name."""
    require_utf8(str(root))
    try:
        if path := _find_foreign_path(root):
            raise InputError(
                f"cannot use {root} as the cache: kxlab did not write {path}",
                "Set KXLAB_CACHE to a new or empty directory.",
            )
        create_marked_directory(root)
        (root / _STORE_NAME / "tmp").mkdir(parents=True, exist_ok=True, mode=0o700)
        LockFile(root / _STORE_NAME / _LOCK_FILE_NAME).close()
    except OSError as error:
        raise HostError(
            f"cannot use the cache at {root}: {error.strerror}",
            "Set KXLAB_CACHE to a directory that you can write.",
        ) from error
    return root


def _find_foreign_path(root: Path) -> Path | None:
    store, latest = root / _STORE_NAME, root / LATEST_NAME
    for directory in (store, root / RUNS_NAME):
        if directory.exists(follow_symlinks=False) and not directory.is_dir():
            return directory
    if latest.is_symlink():
        if not latest.readlink().is_absolute():
            return latest
    elif os.path.isfile(latest) or latest.is_dir(follow_symlinks=False):
        return latest
    if _is_cache_root(root):
        return None
    # A CI system restores only entries with metadata into a new cache.
    unknown_paths = [path for path in store.glob("*") if not path.is_dir()]
    unknown_paths += [path for path in store.glob("*/*") if not _is_entry(path)]
    if latest.is_symlink() and not (latest / "result.json").is_file():
        unknown_paths.append(latest)
    # Another run may have initialised the cache during the scan.
    return unknown_paths[0] if unknown_paths and not _is_cache_root(root) else None


def _is_cache_root(root: Path) -> bool:
    store = root / _STORE_NAME
    if (store / _LOCK_FILE_NAME).is_file() or root == platformdirs.user_cache_path("kxlab"):
        return True
    # 0.1.0 had a directory of lock files.
    return (store / "locks").is_dir() and (store / "tmp").is_dir()


def _is_entry(path: Path) -> bool:
    if not path.is_dir(follow_symlinks=False) or path.parent.name == "tmp":
        return False
    return path.parent.name == _DOWNLOADS_KIND or (path / _METADATA_NAME).is_file()


class Cache:
    """Entries that a Cache returns are not pruned until it is closed."""

    def __init__(self, root: Path | None = None) -> None:
        self.root = prepare_root(root or get_default_cache_root()) / _STORE_NAME
        # Called with the entry's kind, and entered while another run blocks this one.
        self.report_wait: Callable[[str], AbstractContextManager[object]] = nullcontext
        self._shared_locks = self._open_lock_file()
        self._held_creation_locks: set[str] = set()  # held by this process's threads
        self._verified_paths: set[Path] = set()
        self._verification_locks: dict[Path, threading.Lock] = {}
        self._scratch_root = self._choose_scratch_path()
        self.acquire_shared_lock(self._scratch_root)

    @property
    def instance_id(self) -> str:
        """For the key of an entry that no later run may read."""
        return self._scratch_root.name

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        remove_tree(self._scratch_root)
        self._shared_locks.close()

    @contextmanager
    def create_scratch_directory(self) -> Iterator[Path]:
        """A temporary directory on the cache's file system."""
        # Created on first use, so that the cache can be pruned on a full disk.
        self._scratch_root.mkdir(exist_ok=True)
        directory = Path(tempfile.mkdtemp(dir=self._scratch_root))
        try:
            yield directory
        finally:
            remove_tree(directory)

    def acquire_shared_lock(self, path: Path) -> None:
        """Keep `path` from being pruned until the cache is closed."""
        self._acquire_lock(self._shared_locks, _get_lock_name(path), exclusive=False)

    def get_entry(self, kind: str, key: str, *, peek: bool = False) -> Path | None:
        """The entry's directory, or None. An entry with a wrong file count or size is discarded.

        With `peek`, the entry is not verified and its last-use time is not updated.
        """
        path = self.root / kind / key
        self.acquire_shared_lock(path)
        if peek or path in self._verified_paths:
            return path if path.is_dir() else None
        with self._verification_locks.setdefault(path, threading.Lock()):
            if not path.is_dir():
                return None
            if path not in self._verified_paths:
                recorded, actual = _read_entry_metadata(path), _compute_entry_metadata(path)
                if not recorded or (recorded.file_count, recorded.total_bytes) != (
                    actual.file_count,
                    actual.total_bytes,
                ):
                    self.discard_entry(path)
                    return None
                self._verified_paths.add(path)
                os.utime(path)
        return path

    def list_keys(self, kind: str, prefix: str = "") -> list[str]:
        """The keys of `kind` that start with `prefix`, the most recently used first."""
        return [entry.path.name for entry in reversed(self.list_entries(kind, prefix))]

    @contextmanager
    def lock_for_creation(self, kind: str, key: str) -> Iterator[None]:
        """Hold the exclusive lock for creating the entry `kind`/`key`."""
        name = f"{kind}/{key}.making"
        with self._open_lock_file() as lock_file:
            self._acquire_lock(lock_file, name, exclusive=True)
            self._held_creation_locks.add(name)
            try:
                yield
            finally:
                self._held_creation_locks.remove(name)

    def publish_entry(self, kind: str, key: str, directory: Path) -> Path:
        """Rename the scratch `directory` to the entry `kind`/`key`."""
        path = self.root / kind / key
        self.acquire_shared_lock(path)
        (directory / _METADATA_NAME).write_bytes(
            msgspec.json.encode(_compute_entry_metadata(directory))
        )
        path.parent.mkdir(exist_ok=True)
        directory.rename(path)
        self._verified_paths.add(path)
        return path

    def ensure_entry(self, kind: str, key: str, populate_entry: Callable[[Path], object]) -> Path:
        """The entry's directory. `populate_entry` is called to fill it if it is missing."""
        with self.lock_for_creation(kind, key):
            if path := self.get_entry(kind, key):
                return path
            with self.create_scratch_directory() as directory:
                populate_entry(directory)
                return self.publish_entry(kind, key, directory)

    def get_or_compute[T](
        self, kind: str, key_parts: object, value_type: type[T], compute: Callable[[], T]
    ) -> T:
        """The value stored under `key_parts`. On a cache miss, `compute` returns it."""
        entry = self.ensure_entry(
            kind,
            compute_digest(key_parts),
            lambda directory: (directory / "value").write_bytes(msgspec.msgpack.encode(compute())),
        )
        return msgspec.msgpack.decode((entry / "value").read_bytes(), type=value_type)

    def list_entries(self, kind: str = "*", prefix: str = "") -> list[CacheEntry]:
        """Entries, the least recently used first."""
        entries = []
        for path in self._glob_paths(f"{kind}/{prefix}*"):
            if _is_entry(path):
                with suppress(FileNotFoundError, NotADirectoryError):
                    metadata = _read_entry_metadata(path) or _compute_entry_metadata(path)
                    entries.append(CacheEntry(path, metadata.disk_bytes, path.stat().st_mtime))
        return sorted(entries, key=lambda entry: entry.last_used_time)

    def prune_entries(self, max_size_bytes: int) -> int:
        """Remove orphaned scratch directories, then the oldest entries above `max_size_bytes`.

        Returns the number of bytes freed.
        """
        for path in self._glob_paths("tmp/*"):
            if _SCRATCH_NAME.fullmatch(path.name) and path.is_dir(follow_symlinks=False):
                self._evict_entry(path)
        entries = self.list_entries()
        total_bytes, freed_bytes = sum(entry.disk_bytes for entry in entries), 0
        for entry in entries:
            if total_bytes - freed_bytes <= max_size_bytes:
                break
            if self._evict_entry(entry.path):
                freed_bytes += entry.disk_bytes
        return freed_bytes

    def _glob_paths(self, pattern: str) -> list[Path]:
        return [path for path in self.root.glob(pattern) if not path.parent.is_symlink()]

    def _evict_entry(self, path: Path) -> bool:
        trash = self._choose_scratch_path()
        with self._open_lock_file() as lock_file:
            if not lock_file.try_lock(_get_lock_name(path), exclusive=True):
                return False
            lock_file.try_lock(_get_lock_name(trash), exclusive=True)
            # A partly removed entry may lack its metadata file, but tmp/ is pruned by name.
            with suppress(OSError):
                path = path.rename(trash)
            remove_tree(path)
        return True

    def discard_entry(self, path: Path) -> None:
        with self.create_scratch_directory() as trash, suppress(FileNotFoundError):
            path.rename(trash / "entry")

    def _choose_scratch_path(self) -> Path:
        return self.root / "tmp" / os.urandom(8).hex()

    def _open_lock_file(self) -> LockFile:
        return LockFile(self.root / _LOCK_FILE_NAME)

    def _acquire_lock(self, lock_file: LockFile, name: str, *, exclusive: bool) -> None:
        """Polls, because a signal does not interrupt a blocking lock outside the main thread."""
        with ExitStack() as wait_report:
            is_reported = False
            while not lock_file.try_lock(name, exclusive=exclusive):
                was_held_here = name in self._held_creation_locks
                time.sleep(_LOCK_POLL_SECONDS)
                process.raise_if_cancelled()
                if is_reported or was_held_here or name in self._held_creation_locks:
                    continue
                if lock_file.try_lock(name, exclusive=exclusive):
                    return
                wait_report.enter_context(self.report_wait(name.partition("/")[0]))
                is_reported = True


def _get_lock_name(path: Path) -> str:
    return f"{path.parent.name}/{path.name}"


def _compute_entry_metadata(directory: Path) -> EntryMetadata:
    # A source tree has 90,000 files. Listing them in a subprocess releases the GIL.
    find_arguments = ("-mindepth", "1", "!", "-name", _METADATA_NAME, "-printf", r"%y %s %b %n\n")
    listing = process.run_command(["find", directory, *find_arguments], check=False).stdout
    file_count = total_bytes = disk_bytes = 0
    for row, count in Counter(listing.splitlines()).items():
        kind, size, block_count, link_count = row.split()
        if kind == b"d" or link_count == b"1":
            disk_bytes += count * int(block_count) * 512
        if kind != b"d":
            file_count, total_bytes = file_count + count, total_bytes + count * int(size)
    return EntryMetadata(file_count, total_bytes, disk_bytes)


def _read_entry_metadata(directory: Path) -> EntryMetadata | None:
    try:
        return msgspec.json.decode((directory / _METADATA_NAME).read_bytes(), type=EntryMetadata)
    except FileNotFoundError, msgspec.DecodeError:
        return None
