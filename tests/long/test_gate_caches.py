"""What the workflow saves and restores, on the miniature kernel."""

import re
import tarfile
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest

from kxlab.cache import CacheEntry
from kxlab.checks.size import SizeCheck
from kxlab.checks.wide_targets import select_sanitizer_target
from kxlab.cli.progress import show_progress
from kxlab.gate import cache_archives, jobs, plan
from kxlab.gate.checkout import Checkout
from support import actions, fake_qemu, mini
from support.github import FakeGitHub, run_git


@pytest.fixture
def github(tmp_path):
    with closing(FakeGitHub(tmp_path / "origin")) as fake_github:
        yield fake_github


def count_entries(ci):
    """Return the number of entries of each kind in the newest archive."""
    with tarfile.open(list(ci.caches.values())[-1]) as archive:
        paths = [Path(name) for name in archive.getnames()]
    return Counter(path.parts[0] for path in paths if len(path.parts) == 2)


def list_compiled_objects(ci, side):
    log = ci.get_last_artifact("kxlab-result") / f"x86_64-gcc-mini/{side}-build.log"
    return re.findall(r"(?m)^  CC +(\S+)", log.read_text())


def test_the_run_of_the_branch_saves_what_pull_requests_need_and_no_source(github, tmp_path):
    mini.write_tree(github.origin, fake_qemu.get_files())
    settings = 'arch = ["x86_64"]\ncc = ["gcc"]\ncheck = ["compile", "boot"]\n'
    github.commit_files("main", {"kxlab.toml": settings})
    ci = actions.FakeActions(github, tmp_path, fake_qemu.install_launchers(tmp_path))
    push_jobs = ci.run_push()
    assert push_jobs["verdict"].ok, [job.log for job in push_jobs.values()]
    counts = count_entries(ci)
    expected_kinds = {"builds", "boots", "configs", "tools", "include-index", "kconfig-entries"}
    assert counts.keys() >= expected_kinds
    assert (counts["prepared"], counts["snapshots"]) == (2, 0)  # x86_64 and i386


def test_each_shard_saves_the_sanitizer_kernel_of_its_own_architecture(
    github, tmp_path, monkeypatch
):
    def select_targets(_, context):
        return [*context.targets, select_sanitizer_target(context)]

    monkeypatch.setattr(SizeCheck, "select_targets", select_targets)
    monkeypatch.setenv("KXLAB_CACHE", str(tmp_path / "cache"))
    mini.write_tree(github.origin, {"kxlab.toml": 'arch = ["x86_64", "arm64"]\ncheck = "size"\n'})
    commit = github.commit_files("main", {})
    checkout = Checkout(github.origin)
    request = plan.create_request(checkout, commit, "arm64", "")
    jobs.run_shard(checkout, request, tmp_path / "shards", show_progress, trim_cache=True)
    configs = tmp_path.glob("cache/v1/builds/arm64-*/out/.config")
    assert sorted("CONFIG_KASAN=y" in file.read_text() for file in configs) == [False, True]


def test_only_the_move_of_the_branch_is_compiled_and_old_builds_are_dropped(github, tmp_path):
    def add_source(name):
        github.switch_branch("main")
        makefile = (github.origin / "kernel/Makefile").read_text() + f"obj-y += {name}.o\n"
        files = {"kernel/Makefile": makefile, f"kernel/{name}.c": f"int {name};\n"}
        github.commit_files("main", files)

    mini.write_tree(github.origin)
    github.commit_files("main", {})
    ci = actions.FakeActions(github, tmp_path)
    ci.run_push()
    add_source("first")
    ci.run_push()
    assert list_compiled_objects(ci, "base") == ["kernel/first.o"]
    assert count_entries(ci)["builds"] == 1
    # The pull request runs before the branch's own run, and the Makefile changes a second time.
    add_source("second")
    github.commit_files("topic", {"kernel/core.c": mini.CORE_SOURCE + "int added;\n"})
    assert ci.run_pull_request(github.open_pull_request("topic"))["verdict"].ok
    assert list_compiled_objects(ci, "base") == ["kernel/second.o"]
    assert list_compiled_objects(ci, "patched") == ["kernel/core.o"]
    assert count_entries(ci)["builds"] == 2


def test_an_archive_of_a_commit_that_is_gone_costs_only_time(github, tmp_path):
    mini.write_tree(github.origin)
    github.commit_files("main", {})
    ci = actions.FakeActions(github, tmp_path)
    ci.run_push()
    (github.origin / "README").write_text("Rewritten.\n")
    run_git(github.origin, "commit", "--quiet", "--all", "--amend", "--no-edit")
    run_git(github.origin, "reflog", "expire", "--expire=now", "--all")
    run_git(github.origin, "prune")
    push_jobs = ci.run_push()
    assert push_jobs["x86_64"].restored_cache_keys
    assert push_jobs["verdict"].ok, [job.log for job in push_jobs.values()]


def test_the_largest_entries_are_left_out_above_the_limit():
    entries = [CacheEntry(Path(str(size)), size, 0) for size in (5, 1, 9, 3)]
    assert cache_archives.limit_size(entries, 10) == [Path("1"), Path("3"), Path("5")]


def test_boots_are_left_out_before_builds():
    sizes = {"boots/a": 1, "boots/b": 3, "builds/c": 8, "builds/d": 9}
    entries = [CacheEntry(Path(name), size, 0) for name, size in sizes.items()]
    assert cache_archives.limit_size(entries, 10) == [Path("builds/c"), Path("boots/a")]
