"""Which kernel files contain an identifier.

One scan of a snapshot covers all uncached words of a request, and becomes one cache entry.
"""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from weakref import WeakKeyDictionary

import msgspec

from kxlab.cache import Cache, compute_digest
from kxlab.source.search.kernel_files import IDENTIFIER, grep_snapshot, read_changed_files
from kxlab.source.store import Source, SourceStore

type _PathsByWord = dict[str, list[str]]

_CACHE_KIND = "word-matches"

_loaded_matches: WeakKeyDictionary[SourceStore, dict[str, _PathsByWord]] = WeakKeyDictionary()


def find_files_with_words(
    source_store: SourceStore, source: Source, words: Collection[str]
) -> dict[str, list[str]]:
    """For each of `words`, the sorted .c, .h and .S files that contain it, comments included.

    tools/, scripts/ and Documentation/ are excluded. A word that is no identifier has no files.
    A call with uncached words reads the whole tree, so pass all words in one call.
    """
    identifiers = {word for word in words if IDENTIFIER.fullmatch(word)}
    snapshot_matches = _get_snapshot_matches(source_store, source.snapshot, identifiers)
    matches: _PathsByWord = {word: [] for word in words}
    for word in identifiers:
        matches[word] = [path for path in snapshot_matches[word] if path not in source.changes]
    for path, text in read_changed_files(source).items():
        for word in identifiers.intersection(IDENTIFIER.findall(text)):
            matches[word].append(path)
    return {word: sorted(paths) for word, paths in matches.items()}


def _get_snapshot_matches(
    source_store: SourceStore, snapshot: str, words: set[str]
) -> _PathsByWord:
    """The matches in `snapshot` of at least `words`, from memory, the cache or a scan."""
    matches = _loaded_matches.setdefault(source_store, {}).setdefault(snapshot, {})
    if all(word in matches for word in words):
        return matches
    cache = source_store.cache
    with cache.lock_for_creation(_CACHE_KIND, snapshot):
        matches.update(_load_matches(cache, snapshot, words.difference(matches)))
        if uncached_words := sorted(words.difference(matches)):
            new_matches = _scan_snapshot(source_store, snapshot, uncached_words)
            _store_matches(cache, snapshot, new_matches)
            matches.update(new_matches)
    return matches


def _scan_snapshot(source_store: SourceStore, snapshot: str, words: list[str]) -> _PathsByWord:
    output = grep_snapshot(source_store, snapshot, ["-owF"], words)
    matches: _PathsByWord = {word: [] for word in words}
    for line in set(output.split("\n")):
        path, separator, word = line.partition("\0")
        if separator:
            matches[word].append(path)
    return {word: sorted(paths) for word, paths in matches.items()}


def _load_matches(cache: Cache, snapshot: str, words: set[str]) -> _PathsByWord:
    """The cached matches of `words`. Only the entries that hold one of them are verified."""
    matches: _PathsByWord = {}
    for entry in cache.list_entries(_CACHE_KIND, snapshot) if words else []:
        # Another run can prune the entry until `get_entry` locks it.
        with suppress(FileNotFoundError):
            stored_words = words.intersection((entry.path / "words").read_text().split())
            if stored_words.difference(matches) and cache.get_entry(_CACHE_KIND, entry.path.name):
                data = (entry.path / "matches").read_bytes()
                stored_matches = msgspec.msgpack.decode(data, type=dict[str, list[str]])
                matches.update((word, stored_matches[word]) for word in stored_words)
    return matches


def _store_matches(cache: Cache, snapshot: str, matches: _PathsByWord) -> None:
    def write_entry(directory: Path) -> None:
        (directory / "words").write_text("\n".join(matches))
        (directory / "matches").write_bytes(msgspec.msgpack.encode(matches))

    cache.ensure_entry(_CACHE_KIND, f"{snapshot}-{compute_digest(list(matches))}", write_entry)
