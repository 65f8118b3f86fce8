"""Caches prepared root filesystems."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import msgspec

from kxlab.cache import Cache, compute_digest, compute_sha256
from kxlab.rootfs import archive
from kxlab.rootfs.spec import RootFilesystem
from kxlab.rootfs.tree import FileTree

_FORMAT_VERSION = 1  # increment when the same key inputs would produce different files


def ensure_rootfs(
    name: str,
    key_inputs: object,
    cache: Cache,
    populate_tree: Callable[[FileTree], None],
    *,
    unpack: bool = False,
) -> RootFilesystem:
    """The rootfs cached under `key_inputs`. On a miss, `populate_tree` supplies its files."""

    def populate_entry(entry: Path) -> None:
        cpio_path = entry / "root.cpio"
        with tempfile.TemporaryFile(dir=entry) as spool, cpio_path.open("wb") as output:
            tree = FileTree(spool)
            populate_tree(tree)
            tree.write_cpio(output)
        (entry / "root.json").write_bytes(
            msgspec.json.encode((compute_sha256(cpio_path)[:24], tree.compute_memory_size()))
        )
        if unpack:
            archive.extract_archive(cpio_path, entry / "root")

    entry = cache.ensure_entry("roots", compute_digest(_FORMAT_VERSION, key_inputs), populate_entry)
    key, size = msgspec.json.decode((entry / "root.json").read_bytes(), type=tuple[str, int])
    return RootFilesystem(name, key, entry / "root.cpio", entry / "root" if unpack else None, size)
