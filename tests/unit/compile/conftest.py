import shutil

import pytest

from kxlab.cache import Cache
from kxlab.pipeline.request import Request
from kxlab.pipeline.run import run_request
from support import driver_tree, mini


@pytest.fixture(scope="session")
def shared_directory(tmp_path_factory):
    """Holds a repository, and the cache that all tests share."""
    directory = tmp_path_factory.mktemp("compile")
    mini.create_repository(directory / "linux", driver_tree.FILES)
    return directory


@pytest.fixture
def run_commits(shared_directory, tmp_path, monkeypatch):
    """Runs `compile` and `series` in this process, by default on riscv64's gcc target alone.

    Each of `commits` is a dict of changes, or a pair of one and a commit message. `base` has
    changes for both sides.
    """
    monkeypatch.setenv("KXLAB_CACHE", str(shared_directory / "cache"))
    monkeypatch.delenv("KXLAB_CACHE_GB", raising=False)
    monkeypatch.chdir(tmp_path)

    def run_on_commits(*commits, base=None, **options):
        tree = tmp_path / "linux"
        shutil.rmtree(tree, ignore_errors=True)
        shutil.copytree(shared_directory / "linux", tree)
        if base:
            mini.commit_changes(tree, base)
        for number, commit in enumerate(commits, 1):
            changes, message = commit if isinstance(commit, tuple) else (commit, f"Step {number}")
            mini.commit_changes(tree, changes, message)
        defaults = {"arch": ("riscv64",), "cc": ("gcc",), "checks": ("compile", "series")}
        request = Request(
            tree=str(tree),
            base=f"HEAD~{len(commits)}",
            head="HEAD",
            out=str(tmp_path / "out"),
            **defaults | options,
        )
        with Cache() as cache:
            return run_request(request, cache, lambda _: None)

    return run_on_commits
