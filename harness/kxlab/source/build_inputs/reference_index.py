"""The references of a whole source tree, indexed by the stem of the file that they name."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path

import msgspec

from kxlab import process
from kxlab.cache import compute_digest
from kxlab.errors import HostError
from kxlab.source.build_inputs import references
from kxlab.source.build_inputs.references import Reference, ReferenceKind
from kxlab.source.kbuild import kconfig, makefile_references, makefiles
from kxlab.source.store import EXECUTABLE, LINK, File, Source, SourceStore

# The index key of references that can apply to a file of any name.
ANY_STEM = "*"

_PREPROCESSED_SUFFIXES = (".c", ".h", ".S", ".dts", ".dtsi", ".dtso", ".inc", ".lds", ".l", ".y")
_CONTEXT_KINDS = (ReferenceKind.INCLUDE_DIRECTORY, ReferenceKind.SOURCE_SUFFIX)


def is_glob(pattern: str) -> bool:
    return "*" in pattern or "?" in pattern or "[" in pattern


def get_stem(path: str) -> str:
    return path.rpartition("/")[2].partition(".")[0].removesuffix("_shipped")


def parse_file(path: str, file: File, kind: ReferenceKind = ReferenceKind.FILE) -> set[Reference]:
    """The references in `file`. `kind` says how it was referenced, if its name does not."""
    if file.mode == LINK:
        target, directories = os.fsdecode(file.data), (posixpath.dirname(path),)
        return {Reference(path, ReferenceKind.FILE, target, directories)}
    if b"\0" in file.data:
        return set()
    text = file.data.decode(errors="replace")
    parsed_references = set(references.parse_includes(path, text))
    if path.endswith(_PREPROCESSED_SUFFIXES):
        return parsed_references
    if kind is ReferenceKind.MAKEFILE or makefile_references.is_makefile(path):
        parsed_references.update(makefile_references.parse_makefile(path, text))
    elif kind is ReferenceKind.KCONFIG or references.is_kconfig(path):
        parsed_references.update(references.parse_kconfig(path, text))
    elif path.endswith(".rs"):
        parsed_references.update(references.parse_rust(path, text))
    elif references.is_script(path) or text.startswith("#!"):
        parsed_references.update(references.parse_script(path, text))
    elif references.is_config(path) or "CONFIG_" in text:
        parsed_references.update(references.parse_config(path, text))
    return parsed_references


def find_references(
    source: Source, stems: Collection[str], source_store: SourceStore
) -> list[Reference]:
    """The references in `source` that may name a file with one of `stems`."""
    snapshot = Source(source.snapshot, source.snapshot)

    def write_index(entry: Path) -> None:
        index = defaultdict(list)
        for reference in _scan_snapshot(snapshot, source_store):
            index[_get_index_key(reference)].append(reference)
        (entry / "index").write_bytes(msgspec.msgpack.encode(index))

    parser_paths = (
        __file__,
        references.__file__,
        makefile_references.__file__,
        makefiles.__file__,
        kconfig.__file__,
    )
    key = compute_digest(
        "references", snapshot.id, [Path(path).read_bytes() for path in parser_paths]
    )
    data = (source_store.cache.ensure_entry("checks", key, write_index) / "index").read_bytes()
    encoded_index = msgspec.msgpack.decode(data, type=dict[str, msgspec.Raw])
    keys = {ANY_STEM, *stems}
    matches = [
        reference
        for stem in keys & encoded_index.keys()
        for reference in msgspec.msgpack.decode(encoded_index[stem], type=list[Reference])
        if reference.referrer not in source.changes
    ]
    for path, file in source.changes.items():
        if file and _can_refer(path, file.mode):
            matches += [each for each in parse_file(path, file) if _get_index_key(each) in keys]
    return matches


def _get_index_key(reference: Reference) -> str:
    stem = get_stem(reference.pattern)
    return ANY_STEM if reference.kind in _CONTEXT_KINDS or is_glob(stem) else stem


def _can_refer(path: str, mode: str) -> bool:
    """Whether a tracked file is of a type that makes a build read other files."""
    return (
        path.endswith((*_PREPROCESSED_SUFFIXES, ".rs"))
        or mode in (EXECUTABLE, LINK)
        or makefile_references.is_makefile(path)
        or references.is_kconfig(path)
        or references.is_config(path)
        or references.is_script(path)
    )


def _scan_snapshot(snapshot: Source, source_store: SourceStore) -> Iterator[Reference]:
    preprocessed_paths = []
    for path, entry in source_store.get_manifest(snapshot).items():
        mode = entry.partition(" ")[0]
        if mode != LINK and path.endswith(_PREPROCESSED_SUFFIXES):
            preprocessed_paths.append(path)
        elif _can_refer(path, mode) and (file := source_store.get_file(snapshot, path)):
            yield from parse_file(path, file)
    # These are nine tenths of a tree's bytes, so grep selects the relevant text.
    grep = process.run_command(
        ["xargs", "-0r", "grep", "-aoHZP", "--", references.INCLUDE_PATTERN],
        cwd=source_store.get_view(snapshot),
        env={"LC_ALL": "C"},
        input_bytes="\0".join(preprocessed_paths).encode(),
        check=False,
    )
    # xargs exits with 123 both for no match and for an error; only an error writes to stderr.
    if grep.stderr or grep.status not in (0, 123):
        raise HostError("grep failed to search the source tree for #include lines", grep.stderr)
    for path, directive in re.findall(r"([^\0]+)\0(.*)\n", grep.text):
        yield from references.parse_includes(path, directive)
