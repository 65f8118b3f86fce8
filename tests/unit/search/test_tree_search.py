"""The search for identifiers in a whole tree, and its cache."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from kxlab.source.search import tree_search
from kxlab.source.search.tree_search import find_files_with_words
from kxlab.source.store import SourceStore

FILES = {
    "kernel/core.c": "int alpha, alpha_beta;\n",
    "kernel/other.c": "int alpha_beta, beta;\n",
    "arch/x86/entry.S": "call alpha\n",
    "drivers/tools/device.h": "int alpha;\n",
    "kernel/Makefile": "alpha\n",
    "tools/program.c": "int alpha;\n",
    "scripts/program.c": "int alpha;\n",
    "Documentation/example.c": "int alpha;\n",
}
ALPHA_PATHS = ["arch/x86/entry.S", "drivers/tools/device.h", "kernel/core.c"]


@pytest.fixture
def scanned_words(monkeypatch):
    """The words of each scan of the tree."""
    scans, grep_snapshot = [], tree_search.grep_snapshot

    def record_scan(source_store, snapshot, options, words):
        scans.append(words)
        return grep_snapshot(source_store, snapshot, options, words)

    monkeypatch.setattr(tree_search, "grep_snapshot", record_scan)
    return scans


def test_whole_identifiers_match_in_kernel_files_only(source_store, create_sources):
    source = create_sources(FILES).base
    words = ["alpha", "alpha_beta", "beta", "absent", "", "int alpha"]
    assert find_files_with_words(source_store, source, words) == {
        "alpha": ALPHA_PATHS,
        "alpha_beta": ["kernel/core.c", "kernel/other.c"],
        "beta": ["kernel/other.c"],
        "absent": [],
        "": [],
        "int alpha": [],
    }


def test_changed_files_replace_those_of_the_snapshot(source_store, create_sources):
    changes = {
        "kernel/core.c": "int alpha_beta;\n",
        "arch/x86/entry.S": None,
        "block/new.c": "int alpha;\n",
        "tools/new.c": "int alpha;\n",
    }
    sources = create_sources(FILES, changes)
    assert find_files_with_words(source_store, sources.patched, ["alpha"]) == {
        "alpha": ["block/new.c", "drivers/tools/device.h"]
    }
    assert find_files_with_words(source_store, sources.base, ["alpha"]) == {"alpha": ALPHA_PATHS}


def test_a_later_run_scans_only_uncached_words(source_store, create_sources, scanned_words):
    source = create_sources(FILES).base
    find_files_with_words(source_store, source, ["alpha", "absent"])
    words = ["alpha", "absent", "beta"]
    matches = find_files_with_words(SourceStore(source_store.cache), source, words)
    assert matches == {"alpha": ALPHA_PATHS, "absent": [], "beta": ["kernel/other.c"]}
    assert scanned_words == [["absent", "alpha"], ["beta"]]


def test_concurrent_requests_share_one_scan(source_store, create_sources, scanned_words):
    source = create_sources(FILES).base
    with ThreadPoolExecutor(9) as executor:
        futures = [
            executor.submit(find_files_with_words, source_store, source, ["alpha"])
            for _ in range(9)
        ]
    assert [future.result() for future in futures] == [{"alpha": ALPHA_PATHS}] * 9
    assert scanned_words == [["alpha"]]
