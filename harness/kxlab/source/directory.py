"""Imports a source directory that is not under git.

No index says which of its files are tracked, so that is inferred: from the other side of the
comparison, and from each file's name. The rest are treated like a work tree's untracked files.
"""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from kxlab.cache import compute_digest, is_marked_directory
from kxlab.errors import HostError, InputError
from kxlab.model.base import Sides
from kxlab.model.change import Patch
from kxlab.source.build_inputs import untracked
from kxlab.source.kbuild.makefile_references import is_makefile
from kxlab.source.store import REGULAR, File, Source, SourceStore, read_file, write_file
from kxlab.source.tarball_import import (
    TOP_LEVEL_DIRECTORY_PATTERN,
    TreeCleaner,
    has_build_output,
    import_tarball,
    is_kernel_tree,
)

_STANDARD_TOP_LEVEL_NAME = re.compile(
    rf"""COPYING|CREDITS|Kbuild|Kconfig|MAINTAINERS|Makefile|README|kxlab\.toml
    |{TOP_LEVEL_DIRECTORY_PATTERN}
    |\.(clang-format|clippy\.toml|cocciconfig|editorconfig|get_maintainer\.ignore|gitattributes
       |gitignore|mailmap|pylintrc|rustfmt\.toml)""",
    re.VERBOSE,
)
_SCRATCH_SUFFIXES = (
    *untracked.BACKUP_SUFFIXES,
    *(".log", ".patch", ".diff", ".mbox", ".eml", ".tmp", ".old", "/nohup.out", "/result.json"),
)
_DOCUMENT_SUFFIXES = (".txt", ".md", ".html")
_DIRECTORIES_WITH_DOCUMENTS = ("Documentation/", "LICENSES/", "scripts/", "tools/")
# `make mrproper` reads no file of these types.
_CODE_SUFFIXES = (".c", ".h", ".S", ".dts", ".dtsi", ".rst", ".yaml")


def import_tree(
    path: Path,
    source_store: SourceStore,
    clean_tree: TreeCleaner,
    patches: Sequence[Patch] = (),
    other_side: Source | None = None,
) -> Source:
    """Import the tarball or directory `path`, to apply `patches` or compare with `other_side`."""
    if path.is_file():
        return import_tarball(path, source_store, clean_tree)
    directory = SourceDirectory(path, source_store, clean_tree)
    if other_side:
        return directory.load_source(source_store.get_manifest(other_side), other_side)
    return directory.load_source(
        directory.list_source_paths() | directory.list_patched_paths(patches)
    )


def import_tree_pair(
    paths: Sides[Path], source_store: SourceStore, clean_tree: TreeCleaner, prereqs: Sequence[Patch]
) -> Sides[Source]:
    """Two tarballs or directories. A file that is in only one directory counts as untracked."""
    if paths.base.is_file():
        base = import_tarball(paths.base, source_store, clean_tree)
        return Sides(base, import_tree(paths.patched, source_store, clean_tree, other_side=base))
    if paths.patched.is_file():
        patched = import_tarball(paths.patched, source_store, clean_tree)
        return Sides(import_tree(paths.base, source_store, clean_tree, other_side=patched), patched)
    base_directory, patched_directory = (
        SourceDirectory(paths.base, source_store, clean_tree),
        SourceDirectory(paths.patched, source_store, clean_tree),
    )
    tracked_paths = base_directory.list_source_paths() & patched_directory.list_source_paths()
    tracked_paths |= base_directory.list_patched_paths(prereqs)
    base = base_directory.load_source(tracked_paths)
    # A file that base's build reads is tracked, so that it is not deleted with its last reference.
    return Sides(base, patched_directory.load_source(source_store.get_manifest(base), base))


class SourceDirectory:
    def __init__(self, root: Path, source_store: SourceStore, clean_tree: TreeCleaner) -> None:
        if not is_kernel_tree(root):
            problem = "is not the root of a kernel tree" if root.exists() else "does not exist"
            raise InputError(
                f"{root} {problem}",
                "Name the directory that has the kernel's Makefile, Kconfig and arch/.",
            )
        self.root, self._source_store = root, source_store
        self._file_stats = dict(_list_files(root, ""))
        self._scratch_paths = self._find_scratch_paths()
        if has_build_output(root):
            for path in self._find_build_products(clean_tree):
                del self._file_stats[path]

    def list_source_paths(self) -> set[str]:
        """The files that, by name and size, can be part of a kernel's source."""
        return self._file_stats.keys() - self._scratch_paths

    def list_patched_paths(self, patches: Sequence[Patch]) -> set[str]:
        """The files that `patches` modify, or that their lines name."""
        text = os.fsdecode(b"\n".join(patch.diff for patch in patches))
        headers = "\n".join(re.findall(r"(?m)^(?:---|diff|rename|copy) .*", text))
        headers = re.sub(r"(?m)^(?:rename|copy) from ", " a/", headers)
        added_lines = "\n".join(re.findall(r"(?m)^\+(?!\+\+ ).*", text))
        added_words = set(re.findall(r"[\w+-]+\.[\w.]+|(?<=/)[\w.+-]+", added_lines))
        return {
            path
            for path in self._scratch_paths & self._file_stats.keys()
            if path.rpartition("/")[2] in added_words
            or re.search(rf'(?m) "?([^/\s]+/){re.escape(path)}("|\s|$)', headers)
        }

    def load_source(self, tracked_paths: Collection[str], base: Source | None = None) -> Source:
        """Import the files in `tracked_paths`, and the untracked files that a build reads."""
        tracked = {
            path: file_stat for path, file_stat in self._file_stats.items() if path in tracked_paths
        }

        def copy_tracked_files() -> Source:
            with self._source_store.cache.create_scratch_directory() as scratch_directory:
                for path in tracked:
                    if file := read_file(self.root / path):
                        write_file(scratch_directory / "src" / path, file)
                if not tracked.items() <= set(_list_files(self.root, "")):
                    raise HostError(f"{self.root} changed while it was being read", "Run again.")
                return self._source_store.import_scratch_directory(scratch_directory)

        key = ("directory", str(self.root), compute_digest(tracked))
        source = self._source_store.get_or_import(key, copy_tracked_files)
        untracked_paths = self._file_stats.keys() - tracked.keys()
        return untracked.add_build_inputs(
            source, self.root, untracked_paths, self._source_store, base
        )

    def _find_scratch_paths(self) -> set[str]:
        top_level_files = (read_file(self.root / name) for name in ("Makefile", "Kbuild"))
        build_text = b"\n".join(file.data for file in top_level_files if file)
        # A vendor's tree can have top-level source directories of its own.
        source_names = {
            name
            for name in {path.partition("/")[0] for path in self._file_stats}
            if _STANDARD_TOP_LEVEL_NAME.fullmatch(name)
            or (f"{name}/Makefile" in self._file_stats and os.fsencode(f" {name}/") in build_text)
        }
        return {
            path
            for path, (size, _) in self._file_stats.items()
            if path.partition("/")[0] not in source_names
            or size > untracked.MAX_FILE_BYTES
            or path.endswith(_SCRATCH_SUFFIXES)
            or (
                path.endswith(_DOCUMENT_SUFFIXES)
                and not path.startswith(_DIRECTORIES_WITH_DOCUMENTS)
            )
        }

    def _find_build_products(self, clean_tree: TreeCleaner) -> list[str]:
        """The files that the tree's own `make mrproper` deletes from a copy of the tree."""
        # The other files are empty in the copy.
        copied_files = {
            path: file_stat
            for path, file_stat in self._file_stats.items()
            if not path.endswith(_CODE_SUFFIXES)
            and (path not in self._scratch_paths or is_makefile(path))
        }

        def write_product_list(entry: Path) -> None:
            with self._source_store.cache.create_scratch_directory() as copy_root:
                for path in self._file_stats:
                    file = read_file(self.root / path) if path in copied_files else None
                    write_file(copy_root / path, file or File(REGULAR, b""))
                clean_tree(copy_root)
                products = [
                    path for path in self._file_stats if not os.path.lexists(copy_root / path)
                ]
            (entry / "products").write_bytes(
                msgspec.msgpack.encode(list(map(os.fsencode, products)))
            )

        key = compute_digest(
            "build products",
            str(self.root),
            copied_files,
            sorted(map(os.fsencode, self._file_stats)),
        )
        entry = self._source_store.cache.ensure_entry("checks", key, write_product_list)
        return list(map(os.fsdecode, msgspec.msgpack.decode((entry / "products").read_bytes())))


def _list_files(root: Path, prefix: str) -> Iterator[tuple[str, tuple[int, int]]]:
    """The path, size and ctime of each file below `root`/`prefix` that still exists."""
    try:
        with os.scandir(root / prefix) as scan:
            entries = {entry.name: entry for entry in scan}
    except FileNotFoundError:
        return
    if prefix and "source" in entries and entries["source"].is_symlink():
        return  # the output of a build with O=
    if prefix and ".gitignore" in entries and is_marked_directory(root / prefix):
        return
    for name, entry in entries.items():
        if name in (".git", ".pc") or name.endswith((".o", ".ko", ".a")):
            continue
        if entry.is_dir(follow_symlinks=False):
            yield from _list_files(root, f"{prefix}{name}/")
        else:
            with suppress(FileNotFoundError):
                file_stat = entry.stat(follow_symlinks=False)
                yield prefix + name, (file_stat.st_size, file_stat.st_ctime_ns)
