"""Which commits and work tree files become the two sides. The repository is never written."""

import os
import re
import subprocess
from itertools import count

import pytest

from kxlab.errors import HostError, InputError
from kxlab.pipeline.planner import select_sources
from kxlab.pipeline.request import Request
from kxlab.report import cover, html, junit, markdown, terminal
from kxlab.source.resolution import find_enclosing_tree
from kxlab.source.store import SourceStore
from support import mini

CORE = "kernel/core.c"
NEUTRAL = {CORE: mini.CORE_SOURCE.replace("+= SLICE", "-= SLICE")}
GROWTH = {CORE: mini.CORE_SOURCE + mini.define_array("large", 40_000)}
DOCUMENTATION = {"README": "New.\n"}
ALLOW_FILE_PROTOCOL = ("-c", "protocol.file.allow=always")


@pytest.fixture
def select_change(host):
    def select_unmodified(directory, **options):
        before = mini.snapshot_directory(directory)
        try:
            return select_sources(Request(tree=str(directory), **options), host)[0].change
        finally:
            assert mini.snapshot_directory(directory) == before

    return select_unmodified


def get_paths(change):
    return {hunk.path for hunk in change.hunks}


def clone_repository(origin, destination, *options):
    mini.run_git(origin, "clone", "-q", *options, f"file://{origin}", destination)
    return destination


@pytest.fixture
def fork_point(tree):
    """Checks out a topic that adds 40 KB, after main has added 50 KB."""
    commit = mini.run_git(tree, "rev-parse", "HEAD")
    mini.commit_changes(
        tree, {"kernel/main.c": mini.MAIN_SOURCE + mini.define_array("unrelated", 50_000)}
    )
    mini.run_git(tree, "switch", "-qc", "topic", commit)
    mini.commit_changes(tree, GROWTH)
    return commit


def test_a_diverged_base_is_replaced_by_the_merge_base(tree, fork_point, tmp_path):
    run = mini.run_change(tmp_path, "--tree", tree, "--base", "main")
    assert (run.status, run.result.change.base_commit) == (1, fork_point)
    assert "the merge base of main and HEAD" in run.stdout + run.stderr


def test_the_base_side_alone_is_also_the_merge_base(tree, fork_point, select_change):
    assert select_change(tree, base="main", base_only=True).base_commit == fork_point


def test_patches_apply_to_the_named_base(tree, fork_point, select_change, tmp_path):
    patch = str(mini.write_patch(tmp_path / "patch", DOCUMENTATION))
    change = select_change(tree, base="main", patches=(patch,))
    assert change.base_commit == mini.run_git(tree, "rev-parse", "main")


def test_an_ancestor_of_base_is_rejected_except_by_a_bisection(tree, fork_point, tmp_path):
    mini.run_git(tree, "checkout", "-q", fork_point)
    assert mini.run_change(tmp_path, "--tree", tree, "--base", "main").status == 2
    assert mini.run_change(tmp_path, "--tree", tree, "--base", "main", "--bisect").status == 0


def test_a_bisection_does_not_blame_a_side_branch(tree, tmp_path):
    start_commit = mini.commit_changes(tree, GROWTH)
    mini.commit_changes(tree, {CORE: mini.CORE_SOURCE})
    mini.run_git(tree, "switch", "-qc", "side", start_commit)
    mini.commit_changes(tree, DOCUMENTATION)
    assert mini.run_change(tmp_path, "--tree", tree, "--base", "main", "--bisect").status == 0


def test_a_shallow_clone_without_the_merge_base_is_rejected(
    tree, fork_point, select_change, tmp_path
):
    clone = clone_repository(tree, tmp_path / "clone", "--depth=1", "--no-single-branch")
    with pytest.raises(InputError, match="no common ancestor in this shallow clone"):
        select_change(clone, base="origin/main")


@pytest.mark.parametrize("remote_branch", ["topic", "for-review"])
def test_a_pushed_branch_is_tested_from_the_default_branch(
    tree, select_change, tmp_path, remote_branch
):
    clone = clone_repository(tree, tmp_path / "clone")
    mini.run_git(clone, "switch", "-qc", "topic")
    mini.commit_changes(clone, GROWTH)
    mini.run_git(clone, "push", "-qu", "origin", f"topic:{remote_branch}")
    mini.commit_changes(clone, DOCUMENTATION)
    assert get_paths(select_change(clone)) == {CORE, "README"}


def test_main_pushed_to_a_fork_is_tested_from_the_other_remote(tree, select_change, tmp_path):
    clone = clone_repository(tree, tmp_path / "clone")
    mini.run_git(
        clone, "remote", "add", "fork", clone_repository(tree, tmp_path / "fork", "--bare")
    )
    mini.commit_changes(clone, GROWTH)
    mini.run_git(clone, "push", "-qu", "fork", "main")
    mini.commit_changes(clone, DOCUMENTATION)
    assert get_paths(select_change(clone)) == {CORE, "README"}


def test_a_branch_pushed_from_another_clone_needs_a_base_unless_it_is_a_release(
    tree, fork_point, select_change, tmp_path
):
    mini.run_git(tree, "switch", "-q", "main")
    clone = clone_repository(tree, tmp_path / "clone", "--branch=topic")
    mini.commit_changes(clone, DOCUMENTATION)
    with pytest.raises(InputError, match="its own pushed copy"):
        select_change(clone)
    mini.run_git(clone, "tag", "-am", "Release", "v6.12.1", "origin/topic")
    assert get_paths(select_change(clone)) == {"README"}


def test_commits_on_the_default_branch_are_tested_from_its_upstream(tree, select_change, tmp_path):
    clone = clone_repository(tree, tmp_path / "clone")
    mini.commit_changes(clone, GROWTH)
    assert get_paths(select_change(clone)) == {CORE}


@pytest.mark.parametrize(
    "options", [["kernel"], ["--sparse-index", "kernel"], ["--no-cone", "/kernel/"]]
)
def test_a_sparse_checkout_without_the_arch_directory_is_supported(tree, select_change, options):
    mini.run_git(tree, "sparse-checkout", "set", *options)
    assert find_enclosing_tree(tree / "kernel") == tree
    assert get_paths(select_change(mini.edit_files(tree, GROWTH), base="HEAD")) == {CORE}


def test_a_commit_created_during_startup_is_included(tree, host, monkeypatch):
    load_source, call_numbers = SourceStore.get_or_import, count(1)

    def commit_before_loading(*arguments):
        if next(call_numbers) == 2:  # base is loaded first, then head
            mini.commit_changes(tree)
        return load_source(*arguments)

    monkeypatch.setattr(SourceStore, "get_or_import", commit_before_loading)
    request = Request(tree=str(mini.edit_files(tree, GROWTH)), base="HEAD")
    assert get_paths(select_sources(request, host)[0].change) == {CORE}


@pytest.mark.parametrize("object_filter", ["blob:none", "tree:0"])
def test_a_partial_clone_gains_no_objects(tree, select_change, tmp_path, object_filter):
    mini.commit_changes(tree, GROWTH)
    mini.run_git(tree, "config", "uploadpack.allowFilter", "true")
    clone = clone_repository(tree, tmp_path / "clone", f"--filter={object_filter}", "--sparse")
    tree.rename(tmp_path / "unreachable")
    with pytest.raises(HostError, match="partial clone"):
        select_change(clone, base="HEAD^")
    (tmp_path / "unreachable").rename(tree)
    assert get_paths(select_change(clone, base="HEAD^")) == {CORE}


@pytest.mark.parametrize(
    ("config", "attributes"),
    [
        ({"core.autocrlf": "true"}, ""),
        ({}, "*.c text eol=crlf"),
        ({}, "*.c ident"),
        ({}, "*.c working-tree-encoding=UTF-16"),
        ({"filter.case.smudge": "tr q Q", "filter.case.clean": "tr Q q"}, "*.c filter=case"),
    ],
)
def test_checkout_conversions_are_not_changes(tree, select_change, config, attributes):
    mini.commit_changes(tree, {CORE: "/* $Id$ q */\n" + mini.CORE_SOURCE, "crlf.txt": "one\r\n"})
    for name, value in config.items():
        mini.run_git(tree, "config", name, value)
    mini.edit_files(tree, {".git/info/attributes": attributes, CORE: None})
    mini.run_git(tree, "checkout", "-q", "--", CORE)
    for path in (CORE, "crlf.txt"):
        os.utime(tree / path, (1, 1))
    assert select_change(tree, base="HEAD").hunks == ()


def test_an_edit_under_autocrlf_changes_only_its_lines(tree, select_change):
    mini.run_git(tree, "config", "core.autocrlf", "true")
    mini.edit_files(tree, {CORE: NEUTRAL[CORE].replace("\n", "\r\n")})
    [hunk] = select_change(tree, base="HEAD").hunks
    assert [text for _, text in hunk.get_changed_lines("+")] == ["\tswitches -= SLICE;"]


def test_modes_that_git_ignores_are_not_changes(tree, select_change):
    (tree / "link").symlink_to("README")
    mini.commit_changes(tree)
    mini.run_git(tree, "config", "core.fileMode", "false")
    mini.run_git(tree, "config", "core.symlinks", "false")
    mini.edit_files(mini.edit_files(tree, {"link": None}), {"link": "README"})
    (tree / CORE).chmod(0o755)
    os.utime(tree / CORE, (1, 1))
    assert select_change(tree, base="HEAD").hunks == ()


@pytest.mark.parametrize("flag", ["--skip-worktree", "--assume-unchanged"])
def test_a_hidden_edit_counts_only_if_a_build_reads_it(tree, select_change, flag):
    mini.commit_changes(tree, {"notes.txt": "Notes.\n"})
    paths = ["notes.txt", "README", "scripts/kconfig.sh", CORE]
    mini.run_git(tree, "update-index", flag, *paths)
    mini.edit_files(tree, {path: (tree / path).read_text() + "edited\n" for path in paths})
    assert get_paths(select_change(tree, base="HEAD")) == {"scripts/kconfig.sh", CORE}


USES_HEADER = {
    CORE: f"#include <vendor/size.h>\n{mini.CORE_SOURCE}const char data[SIZE] = {{ 1 }};\n"
}
HEADER = "include/vendor/size.h"


def create_library(directory):
    mini.run_git(mini.edit_files(directory, {"size.h": "#define SIZE 8\n"}), "init", "-q")
    mini.commit_changes(directory)
    return directory


@pytest.fixture
def submodule(tree, tmp_path):
    library = create_library(tmp_path / "library")
    mini.run_git(tree, *ALLOW_FILE_PROTOCOL, "submodule", "add", "-q", library, "include/vendor")
    return tree / "include/vendor"


@pytest.mark.parametrize("state", ["edited", "committed in submodule", "bumped"])
def test_growth_in_a_submodule_is_a_finding(tree, submodule, run_pipeline, state):
    base = mini.commit_changes(tree, USES_HEADER)
    mini.edit_files(submodule, {"size.h": "#define SIZE 40000\n"})
    if state != "edited":
        mini.commit_changes(submodule)
    if state == "bumped":
        mini.commit_changes(tree)
    result = run_pipeline(tree, base=base)
    assert get_paths(result.change) == {HEADER}
    assert [finding.kind for finding in result.targets[0].findings] == ["size"]


def test_a_submodule_is_added_and_removed(tree, submodule, select_change):
    expected_paths = {".gitmodules", HEADER}
    assert get_paths(select_change(tree, base="HEAD")) == expected_paths
    base = mini.commit_changes(tree)
    mini.run_git(tree, "rm", "-q", "include/vendor")
    assert get_paths(select_change(tree, base=base)) == expected_paths


def test_an_uninitialised_submodule_is_rejected(tree, submodule, select_change, tmp_path):
    mini.commit_changes(tree)
    with pytest.raises(InputError, match="submodule include/vendor is not available"):
        select_change(clone_repository(tree, tmp_path / "clone"), base="HEAD^")


@pytest.fixture
def partial_checkout(tree, tmp_path):
    """A clone that has not fetched its submodule drivers/blobs."""
    library = create_library(tmp_path / "library")
    mini.run_git(tree, *ALLOW_FILE_PROTOCOL, "submodule", "add", "-q", library, "drivers/blobs")
    mini.commit_changes(tree)
    return clone_repository(tree, tmp_path / "clone")


def test_an_unused_submodule_is_not_required_until_it_is_fetched(partial_checkout, run_pipeline):
    assert run_pipeline(partial_checkout, NEUTRAL).verdict == "pass"
    mini.run_git(partial_checkout, *ALLOW_FILE_PROTOCOL, "submodule", "update", "--init")
    result = run_pipeline(
        partial_checkout, {CORE: f'#include "../drivers/blobs/size.h"\n{mini.CORE_SOURCE}'}
    )
    assert (result.verdict, get_paths(result.change)) == ("pass", {CORE})


@pytest.mark.parametrize(
    "changes",
    [
        {CORE: '#include "../drivers/blobs/size.h"\n'},
        {"drivers/Makefile": "obj-$(CONFIG_EXTRA) += blobs/\n"},
        {"drivers/Makefile": "-include $(wildcard $(src)/*/Makefile)\n"},
    ],
)
def test_an_unavailable_submodule_that_a_build_may_read_is_rejected(
    partial_checkout, select_change, changes
):
    mini.commit_changes(partial_checkout, changes)
    with pytest.raises(InputError, match=f"is not available, and {min(changes)} may read it"):
        select_change(mini.edit_files(partial_checkout, DOCUMENTATION), base="HEAD")


def test_a_bump_of_an_unavailable_submodule_is_rejected(partial_checkout, select_change):
    mini.run_git(
        partial_checkout, "update-index", "--cacheinfo", f"160000,{'1' * 40},drivers/blobs"
    )
    mini.run_git(partial_checkout, "commit", "-qm", "Bump the submodule")
    with pytest.raises(InputError, match="is not available, and the change modifies it"):
        select_change(partial_checkout, base="HEAD^")


@pytest.mark.parametrize("revision", ["HEAD", "HEAD^"], ids=["bumped", "added"])
def test_a_patch_to_a_submodule_commit_is_rejected(
    tree, submodule, select_change, tmp_path, revision
):
    mini.commit_changes(tree)
    mini.commit_changes(submodule, {"size.h": "#define SIZE 40000\n"})
    mini.commit_changes(tree)
    patch = mini.run_git(tree, "format-patch", "-1", "-o", tmp_path, revision)
    with pytest.raises(InputError, match="include/vendor: the patch changes a submodule's commit"):
        select_change(tree, base=f"{revision}^", patches=(patch,))


def test_the_verdict_line_names_a_missing_prerequisite(tree, run_pipeline, tmp_path):
    mini.commit_changes(tree, {"include/linux/new.h": "#define NEW 1\n"})
    mini.commit_changes(tree, {CORE: f"#include <linux/new.h>\n{mini.CORE_SOURCE}"})
    patch = mini.run_git(tree, "format-patch", "-1", "--base=HEAD~2", "-o", tmp_path)
    result = run_pipeline(tree, base="HEAD~2", patches=(patch,))
    [patch_id] = result.change.missing_prerequisite_ids
    assert result.verdict == "fail"
    for report in (cover, html, junit, markdown, terminal):
        text = " ".join(report.render_report(result).replace("`", "").split())
        assert re.search(rf"FAIL.{{,120}}missing prerequisite-patch-id {patch_id[:12]}", text)


def test_git_bisect_run_finds_the_commit_in_a_history_with_a_side_branch(tree, tmp_path):
    start_commit = mini.commit_changes(tree, GROWTH)
    good_commit = mini.commit_changes(tree, {CORE: mini.CORE_SOURCE})
    bad_commit = mini.commit_changes(
        tree, {"kernel/main.c": mini.MAIN_SOURCE + mini.define_array("other", 40_000)}
    )
    mini.run_git(tree, "switch", "-qc", "side", start_commit)
    side_commits = [mini.commit_changes(tree, {"README": f"{index}\n"}) for index in range(3)]
    mini.run_git(tree, "switch", "-q", "main")
    mini.run_git(tree, "merge", "-q", "--no-edit", "side")
    mini.run_git(tree, "bisect", "start", "HEAD", good_commit)
    command = [
        "git",
        "bisect",
        "run",
        *mini.build_command("run", "--bisect", "--base", good_commit),
    ]
    subprocess.run(command, cwd=tree, env=mini.build_environment(tmp_path), check=True)
    assert mini.run_git(tree, "rev-parse", "refs/bisect/bad") == bad_commit
    # Which commits of the side branch git tries depends on their ids.
    bisect_log = mini.run_git(tree, "bisect", "log")
    assert any(f"git bisect good {commit}" in bisect_log for commit in side_commits)


def test_a_header_in_a_nested_clone_is_included(tree, run_pipeline):
    create_library(tree / "include/vendor")
    assert run_pipeline(tree, USES_HEADER).verdict == "pass"


def test_set_up_recognises_a_sparse_checkout(tree, pytestconfig):
    mini.run_git(tree, "sparse-checkout", "set", "kernel")
    script = pytestconfig.rootpath / "ci/packages"
    command = [
        "bash",
        "-c",
        'eval "$(sed -n "/^is_inside_kernel_tree/,/^}/p" "$0")"; is_inside_kernel_tree',
        script,
    ]
    assert subprocess.call(command, cwd=tree / "kernel") == 0
    assert subprocess.call(command, cwd=tree.parent) == 1
