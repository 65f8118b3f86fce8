"""KXLAB_CACHE may name a directory that contains user files."""

import shutil

import pytest

from kxlab.cache import Cache
from kxlab.pipeline import store
from support import mini


def add_entry(cache):
    return cache.ensure_entry(
        "builds", "one", lambda directory: (directory / "data").write_text("x")
    )


@pytest.mark.parametrize("arguments", [["run"], ["cache", "--clear"]], ids=" ".join)
@pytest.mark.parametrize(
    "path", ["v1/tmp/notes.txt", "v1/photos/2020/a.jpg", "v1", "latest", "kxlab-runs"]
)
def test_a_user_file_at_a_reserved_cache_path_is_rejected(tmp_path, path, arguments):
    before = mini.snapshot_directory(mini.edit_files(tmp_path / "cache", {path: "mine"}))
    completed = mini.run_kxlab(tmp_path, *arguments)
    assert (completed.returncode, "KXLAB_CACHE" in completed.stderr) == (2, True)
    assert mini.snapshot_directory(tmp_path / "cache") == before


def test_a_user_symlink_named_latest_is_rejected(tmp_path):
    mini.edit_files(tmp_path / "cache", {"release-2/file": "mine"})
    (tmp_path / "cache/latest").symlink_to(tmp_path / "cache/release-2")
    assert "KXLAB_CACHE" in mini.run_kxlab(tmp_path, "run").stderr
    assert (tmp_path / "cache/latest/file").read_text() == "mine"


def test_files_added_to_a_cache_survive_pruning(tmp_path, monkeypatch):
    paths = "v1/tmp/notes.txt", "v1/locks/mine", "v1/builds/mine/file", "kxlab-runs/0-mine/file"
    with Cache() as cache:
        add_entry(cache)
    mini.edit_files(tmp_path / "cache", dict.fromkeys(paths, "mine"))
    monkeypatch.setattr(store, "MAX_RETAINED_RUNS", 1)
    for _ in range(2):
        store.create_run_directory()
    with Cache() as cache:
        cache.prune_entries(-1)
    assert all((tmp_path / "cache" / path).exists() for path in paths)
    assert not (tmp_path / "cache/v1/builds/one").exists()


def test_entries_restored_by_ci_into_a_non_empty_directory_are_used(tmp_path):
    with Cache(tmp_path / "saved") as cache:
        add_entry(cache)
    mini.edit_files(tmp_path / "cache", {"tools/bin/uv": ""})
    shutil.copytree(tmp_path / "saved/v1/builds", tmp_path / "cache/v1/builds")
    with Cache() as cache:
        assert cache.get_entry("builds", "one")


def test_a_cache_of_0_1_0_is_recognised_and_pruned(tmp_path):
    files = {
        "v1/locks/tmp-0123456789abcdef": "",
        "v1/tmp/0123456789abcdef/tmpabc/file": "left by a killed run",
        "v1/busybox-arm64.log": "",
    }
    root = mini.edit_files(tmp_path / "cache", files)
    (root / "latest").symlink_to(tmp_path / "deleted")
    with Cache() as cache:
        cache.prune_entries(-1)
    assert not list((root / "v1/tmp").iterdir())
