import json

import pytest

from kxlab.errors import InputError
from kxlab.gate.checkout import Checkout
from kxlab.gate.revisions import find_base, resolve_base, resolve_head
from support.github import BASE_REPOSITORY, run_git


@pytest.fixture
def find_event_base(github, tmp_path, monkeypatch):
    def check_out_and_find_base(commit, event_name, event=None, depth=1, branch=""):
        (tmp_path / "event").write_text(
            json.dumps({"repository": BASE_REPOSITORY, **(event or {})})
        )
        if event_name:
            monkeypatch.setenv("GITHUB_EVENT_NAME", event_name)
            monkeypatch.setenv("GITHUB_EVENT_PATH", str(tmp_path / "event"))
        tree = github.check_out_commit(tmp_path / "tree", commit, depth)
        base = find_base(Checkout(tree), branch)
        assert run_git(tree, "cat-file", "-t", f"{base}^{{tree}}") == "tree"
        assert run_git(tree, "for-each-ref") == ""
        assert depth or run_git(tree, "rev-parse", "--is-shallow-repository") == "false"
        return base

    return check_out_and_find_base


@pytest.fixture
def history(github):
    """Create diverged topic and main branches, and return the fork point and their tips."""
    return (
        github.commit_files("main", {}),
        github.commit_files("topic", {"a": "1"}),
        github.commit_files("main", {"b": "1"}),
    )


@pytest.mark.parametrize("depth", [0, 1, 2])
def test_a_merge_commit_is_compared_with_its_first_parent(github, history, find_event_base, depth):
    pull_request = github.open_pull_request("topic")
    merge = github.create_merge_commit(pull_request)
    github.commit_files("main", {})
    assert (
        find_event_base(merge, "pull_request", {"pull_request": pull_request}, depth) == history[2]
    )


def test_a_head_that_is_a_merge_commit_is_compared_with_the_merge_base(
    github, history, find_event_base
):
    github.commit_files("topic", {})
    run_git(github.origin, "merge", "--quiet", "--no-edit", "main")
    pull_request = github.open_pull_request("topic")
    assert (
        find_event_base(pull_request["head"]["sha"], "pull_request", {"pull_request": pull_request})
        == history[2]
    )


def test_a_checkout_of_an_unrelated_commit_is_rejected(github, history, find_event_base):
    with pytest.raises(InputError, match="neither pull request 1's head"):
        find_event_base(
            history[2], "pull_request", {"pull_request": github.open_pull_request("topic")}
        )


@pytest.mark.parametrize("depth", [0, 1])
def test_a_branch_is_compared_with_its_merge_base(github, history, find_event_base, depth):
    for _ in range(40):
        github.commit_files("main", {})
    assert find_event_base(history[1], "push", depth=depth) == history[0]


def test_an_older_ancestor_in_a_shallow_history_is_not_taken_for_the_merge_base(
    github, find_event_base
):
    github.commit_files("side", {"s": "1"})
    fork = [github.commit_files("main", {}) for _ in range(2)][-1]
    head = github.commit_files("topic", {"a": "1"})
    for _ in range(40):
        github.commit_files("main", {})
    run_git(github.origin, "merge", "--quiet", "--no-edit", "side")
    assert find_event_base(head, "push") == fork


def test_the_default_branch_is_compared_with_itself(history, find_event_base):
    assert find_event_base(history[2], "push") == history[2]


def test_a_merge_queue_entry_is_compared_with_the_one_before(history, find_event_base):
    event = {"merge_group": {"base_sha": history[0]}}
    assert find_event_base(history[1], "merge_group", event) == history[0]


@pytest.mark.parametrize(
    ("event_name", "branch", "expected_message"),
    [
        ("pull_request_target", "", "does not build under pull_request_target"),
        ("push", "nowhere", "no branch 'nowhere'"),
        ("", "", "no branch to compare with"),
    ],
)
def test_an_unsupported_event_or_missing_branch_is_rejected(
    history, find_event_base, event_name, branch, expected_message
):
    with pytest.raises(InputError, match=expected_message):
        find_event_base(history[1], event_name, branch=branch)


@pytest.mark.parametrize("kind", ["merged results", "detached", "branch"])
def test_gitlab_variables_select_the_base(github, history, find_event_base, monkeypatch, kind):
    fork, topic, main = history
    merged = kind == "merged results"
    monkeypatch.setenv("GITLAB_CI", "true")
    monkeypatch.setenv("CI_DEFAULT_BRANCH", "main")
    if kind != "branch":
        monkeypatch.setenv("CI_MERGE_REQUEST_DIFF_BASE_SHA", fork)
        monkeypatch.setenv("CI_MERGE_REQUEST_TARGET_BRANCH_SHA", main if merged else "")
    head = github.create_merge_commit(github.open_pull_request("topic")) if merged else topic
    assert find_event_base(head, "") == (main if merged else fork)


def test_a_diverged_explicit_base_resolves_to_the_merge_base(github, history, tmp_path):
    fork, topic, main = history
    checkout = Checkout(github.check_out_commit(tmp_path / "tree", topic, 1))
    assert resolve_base(checkout, main) == fork


def rebase_pull_request(github, directory):
    """Return the subjects of the rebased topic branch, oldest first, and its head."""
    merge = github.create_merge_commit(github.open_pull_request("topic"))
    checkout = Checkout(github.check_out_commit(directory, merge, 2))
    base = checkout.get_parents(merge)[0]
    head = resolve_head(checkout, base)
    assert checkout.get_tree(head) == checkout.get_tree(merge)
    return run_git(directory, "log", "--reverse", "--format=%s", f"{base}..{head}").split(), head


def test_a_merge_commit_is_expanded_to_the_same_series_in_every_job(github, tmp_path):
    github.commit_files("topic", {"a": "1"}, "first")
    tip = github.commit_files("topic", {"a": "2"}, "second")
    assert rebase_pull_request(github, tmp_path / "current") == (["first", "second"], tip)
    github.commit_files("main", {"b": "1"})
    subjects, head = rebase_pull_request(github, tmp_path / "plan")
    assert subjects == ["first", "second"]
    assert run_git(tmp_path / "plan", "show", f"{head}~:a", f"{head}~:b") == "11"
    assert rebase_pull_request(github, tmp_path / "shard") == (subjects, head)


def test_a_conflicting_commit_becomes_part_of_the_next(github, tmp_path):
    github.commit_files("topic", {"a": "1"}, "first")
    github.commit_files("topic", {"a": "2", "b": "1"}, "second")
    github.commit_files("main", {"a": "2"})
    assert rebase_pull_request(github, tmp_path / "tree")[0] == ["second"]


def test_the_series_starts_at_the_last_merge_of_the_target_branch(github, history, tmp_path):
    github.switch_branch("topic")
    run_git(github.origin, "merge", "--quiet", "--message", "merge", "main")
    github.commit_files("topic", {"a": "2"}, "last")
    assert rebase_pull_request(github, tmp_path / "tree")[0] == ["merge", "last"]
