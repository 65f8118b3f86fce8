"""Selects the base and head commits, so that the comparison includes only the change under test."""

import os

from kxlab.errors import InputError
from kxlab.gate import github
from kxlab.gate.checkout import Checkout
from kxlab.source.patches.files import MAX_PATCHES

# For these events a job has the repository's secrets and writes its default branch's cache.
_PRIVILEGED_EVENTS = ("pull_request_target", "workflow_run", "issue_comment")


def find_base(checkout: Checkout, target_branch: str = "") -> str:
    """The commit to compare the checkout's HEAD with. `target_branch` is for a plain branch."""
    if os.environ.get("GITLAB_CI"):
        return _find_gitlab_base(checkout, target_branch)
    if (event_name := os.environ.get("GITHUB_EVENT_NAME")) in _PRIVILEGED_EVENTS:
        raise InputError(
            f"the gate does not build under {event_name}: untrusted code would get write access",
            "Run it on pull_request, and comment from a second workflow.",
        )
    event = github.read_event()
    if event.pull_request:
        return _find_pull_request_base(checkout, event.pull_request)
    if event.merge_group:
        return checkout.ensure_commit(event.merge_group.base_sha)
    default_branch = event.repository.default_branch if event.repository else ""
    return _find_branch_base(checkout, target_branch or default_branch)


def resolve_base(checkout: Checkout, base: str) -> str:
    """`base` or its merge base with HEAD, with the history that proves it an ancestor."""
    checkout.ensure_commit(base)
    if base == checkout.head or base in checkout.get_parents(checkout.head):
        return base
    return checkout.fetch_merge_base(base, f"base {base}")


def resolve_head(checkout: Checkout, base: str) -> str:
    """HEAD or, if it merges a branch into `base`, that branch rebased onto `base`.

    Both have the same tree. A merge is a single revision, which would hide the commits from
    `series`, and the messages that mark them as backports.
    """
    parents = checkout.get_parents(checkout.head)
    if len(parents) != 2 or parents[0] != base:
        return checkout.head
    try:
        checkout.fetch_merge_base(base, f"base {base}", parents[1])
    except InputError:  # an unrelated history has no commits to rebase
        return checkout.head
    commits = _list_series(checkout.list_commits(base, parents[1]), parents[1])
    if not 0 < len(commits) <= MAX_PATCHES:
        return checkout.head
    head = base
    for commit in commits[:-1]:
        # A commit that conflicts with `base` becomes part of the next one.
        if tree := checkout.merge_commits(base, commit):
            head = checkout.copy_commit(commit, tree, head)
    return checkout.copy_commit(commits[-1], checkout.get_tree(checkout.head), head)


def _list_series(parents_by_commit: dict[str, list[str]], tip: str) -> list[str]:
    """The first-parent history of `tip`, oldest first, from its last merge of the target branch.

    Earlier commits were written for an older target branch, and need not compile on this one.
    """
    commits: list[str] = []
    while parents := parents_by_commit.get(tip):
        commits.append(tip)
        tip, *merged_commits = parents
        if any(commit not in parents_by_commit for commit in merged_commits):
            break
    return commits[::-1]


def _find_pull_request_base(checkout: Checkout, pull_request: github.PullRequest) -> str:
    if checkout.head == pull_request.head.sha:
        return checkout.find_branch_merge_base(pull_request.base.ref)
    # The event's base.sha can be older than the commit that GitHub merged into.
    parents = checkout.get_parents(checkout.head)
    if parents[1:] != [pull_request.head.sha]:
        raise InputError(
            f"the checkout is neither pull request {pull_request.number}'s head "
            "nor its merge commit",
            "Leave `ref` out of actions/checkout.",
        )
    return checkout.ensure_commit(parents[0])


def _find_gitlab_base(checkout: Checkout, target_branch: str) -> str:
    # GitLab sets the first variable only in merged-results pipelines and merge trains.
    for variable in ("CI_MERGE_REQUEST_TARGET_BRANCH_SHA", "CI_MERGE_REQUEST_DIFF_BASE_SHA"):
        if commit := os.environ.get(variable):
            return checkout.ensure_commit(commit)
    requested_branch = os.environ.get("CI_MERGE_REQUEST_TARGET_BRANCH_NAME")
    return _find_branch_base(
        checkout, requested_branch or target_branch or os.environ.get("CI_DEFAULT_BRANCH", "")
    )


def _find_branch_base(checkout: Checkout, target_branch: str) -> str:
    if not target_branch:
        raise InputError("there is no branch to compare with", "Name it with --target-branch.")
    return checkout.find_branch_merge_base(target_branch)
