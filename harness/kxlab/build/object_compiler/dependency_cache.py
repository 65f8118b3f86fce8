"""Cache entries that remain valid for every source in which their dependencies are unchanged."""

from collections.abc import Collection, Iterator
from pathlib import Path

import msgspec

from kxlab.cache import Cache, compute_digest
from kxlab.source.store import Source

_DEPENDENCIES_NAME = "dependencies"
_MAX_CANDIDATES = 16

# Source paths. None stands for every file of the tree.
type Dependencies = frozenset[str] | None


def find_entries(cache: Cache, kind: str, prefix: str, source: Source) -> Iterator[Path]:
    """The entries that are valid for `source`, and whose own prefix starts with `prefix`."""
    for key in cache.list_keys(kind, prefix)[:_MAX_CANDIDATES]:
        if not (candidate := cache.get_entry(kind, key, peek=True)):
            continue
        try:
            dependencies = _read_dependencies(candidate)
        except FileNotFoundError, msgspec.DecodeError:
            continue
        is_valid = key.endswith(_compute_key("", source, dependencies))
        if is_valid and (entry := cache.get_entry(kind, key)):
            yield entry


def publish_entry(
    cache: Cache,
    kind: str,
    prefix: str,
    source: Source,
    dependencies: Collection[str] | None,
    directory: Path,
) -> Path:
    """Store the scratch `directory`, which was built from the `dependencies` in `source`."""
    paths = None if dependencies is None else frozenset(dependencies)
    (directory / _DEPENDENCIES_NAME).write_bytes(msgspec.msgpack.encode(paths))
    key = _compute_key(prefix, source, paths)
    with cache.lock_for_creation(kind, key):
        return cache.get_entry(kind, key) or cache.publish_entry(kind, key, directory)


def _read_dependencies(entry: Path) -> Dependencies:
    data = (entry / _DEPENDENCIES_NAME).read_bytes()
    paths: Dependencies = msgspec.msgpack.decode(data, type=frozenset[str] | None)
    return paths


def _compute_key(prefix: str, source: Source, dependencies: Dependencies) -> str:
    if dependencies is None:
        return f"{prefix}-{compute_digest(source.id)}"
    entries = {path: entry for path, entry in source.entries.items() if path in dependencies}
    return f"{prefix}-{compute_digest(source.snapshot, sorted(dependencies), entries)}"
