import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from kxlab.cache import Cache
from kxlab.pipeline import store
from support import mini

MEGABYTE = bytes(10**6)


def add_entry(cache, key):
    return cache.ensure_entry(
        "things", key, lambda directory: (directory / "data").write_bytes(MEGABYTE)
    )


@pytest.fixture
def populated_cache_root():
    """Return the root of a cache with three entries, of which "a" is least recently used."""
    with Cache() as cache:
        for last_used_time, key in enumerate("abc"):
            os.utime(add_entry(cache, key), (last_used_time, last_used_time))
    return cache.root


def test_pruning_evicts_least_recently_used_entries_down_to_the_size_limit(populated_cache_root):
    with Cache() as cache:
        cache.get_entry("things", "a")
    with Cache() as cache:
        cache.prune_entries(2_500_000)
        assert cache.list_keys("things") == ["a", "c"]


def test_pruning_skips_entries_in_use(populated_cache_root):
    with (
        Cache() as active_cache,
        active_cache.create_scratch_directory() as scratch,
        Cache() as other_cache,
    ):
        active_cache.get_entry("things", "b")
        other_cache.prune_entries(-1)
        assert (other_cache.list_keys("things"), scratch.exists()) == (["b"], True)
    with Cache() as cache:
        cache.prune_entries(-1)
    assert not list(populated_cache_root.glob("*/*"))


def test_pruning_follows_no_symlink_and_preserves_user_files(populated_cache_root, tmp_path):
    mini.edit_files(tmp_path, {"mine/directory/file": "mine", "cache/notes/directory/file": "mine"})
    for link in ("kind", "things/entry", "things/a/inner", "tmp/left"):
        (populated_cache_root / link).symlink_to(tmp_path / "mine")
    with Cache() as cache:
        cache.prune_entries(-1)
        assert not cache.list_entries()
    assert (tmp_path / "mine/directory/file").exists()
    assert (tmp_path / "cache/notes/directory/file").exists()


def test_concurrent_callers_create_an_entry_once():
    created_directories = []

    def ensure_entry(_):
        with Cache() as cache:
            return cache.ensure_entry("things", "one", created_directories.append)

    with ThreadPoolExecutor(8) as pool:
        assert len(set(pool.map(ensure_entry, range(8)))) == len(created_directories) == 1


def test_an_entry_whose_creation_failed_is_not_published():
    def write_partial_entry(directory):
        (directory / "half").touch()
        raise OSError("full")

    with Cache() as cache:
        with pytest.raises(OSError, match="full"):
            cache.ensure_entry("things", "one", write_partial_entry)
        assert cache.get_entry("things", "one") is None


def test_old_run_directories_are_removed_unless_active(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "MAX_RETAINED_RUNS", 1)
    mini.edit_files(tmp_path / "cache/kxlab-runs", {"20000101-000000-finished/result.json": ""})
    run_directories = {store.create_run_directory() for _ in range(3)}
    assert set((tmp_path / "cache/kxlab-runs").iterdir()) == run_directories


def test_the_command_shows_prunes_and_clears(populated_cache_root, tmp_path):
    def run_cache_command(*options, max_size_gb="0.0025"):
        return mini.run_kxlab(tmp_path, "cache", *options, env={"KXLAB_CACHE_GB": max_size_gb})

    assert run_cache_command().stdout.split()[:3] == ["things", "3", "entries"]
    assert " 2 entries" in run_cache_command("--prune").stdout
    assert "entries" not in run_cache_command("--clear").stdout
    completed = run_cache_command(max_size_gb="plenty")
    assert (completed.returncode, "KXLAB_CACHE_GB" in completed.stderr) == (2, True)
