"""Finds the commit at which a series begins."""

import json
import re

from kxlab.errors import InputError
from kxlab.source.repository.git import Repository

_B4_MARKER = "--- b4-submit-tracking ---"
_DEFAULT_BRANCH_NAMES = ("main", "master")
_RELEASE_TAGS = "v[0-9]*.[0-9]*"
_BASE_HINT = "Name the commit before it, as in --base HEAD~3, or --base HEAD for uncommitted edits."


def find_merge_base(repository: Repository, base: str, head: str) -> str:
    """`base` if it is an ancestor of `head`, or else their merge base. Both are commit ids."""
    if base in repository.read_commit_header(head, "parent"):
        return base
    if merge_base := repository.read_output("merge-base", base, head):
        return merge_base
    message = f"base {base[:12]} and head {head[:12]} have no common ancestor"
    if repository.read_output("rev-parse", "--is-shallow-repository") == "true":
        raise InputError(
            f"{message} in this shallow clone",
            "Fetch more history, with `git fetch --deepen=N` or `git fetch --unshallow`.",
        )
    raise InputError(message, "To compare unrelated trees, give --base a directory or a tarball.")


def find_fork_point(repository: Repository, revision: str, head: str) -> str:
    """Where `revision`, whose commit is `head`, left the branch that it will be merged into."""
    branch = _resolve_ref_name(repository, revision).removeprefix("refs/heads/")
    upstream = _resolve_ref_name(repository, f"{branch}@{{upstream}}") if branch else ""
    is_pushed = bool(upstream) and _is_pushed_copy(repository, branch, upstream)
    if upstream and not is_pushed and _is_integration_branch(repository, branch, upstream):
        return find_merge_base(repository, repository.resolve_commit(upstream), head)
    if b4_base := _find_b4_base(repository, branch, head):
        return b4_base
    if is_pushed and (candidates := _list_merge_targets(repository, branch, upstream)):
        # A series on a stable branch begins at its release, which no default branch contains.
        release = repository.read_output("describe", "--abbrev=0", f"--match={_RELEASE_TAGS}", head)
        if merge_base := repository.read_output("merge-base", head, *candidates, *release.split()):
            return merge_base
    if upstream:
        raise InputError(
            f"cannot determine where the series begins: the upstream of {branch} is {upstream}, "
            "which may be its own pushed copy",
            "Name the branch that it will be merged into, as in --base origin/master, "
            "or give --base @{upstream}.",
        )
    raise InputError(
        "cannot determine where the series begins: the branch has no upstream and no b4 base",
        _BASE_HINT,
    )


def _resolve_ref_name(repository: Repository, revision: str) -> str:
    options = ("-q", "--verify", "--symbolic-full-name", "--end-of-options")
    return repository.read_output("rev-parse", *options, revision)


def _has_same_name(repository: Repository, branch: str) -> bool:
    return repository.read_output("config", f"branch.{branch}.merge") == f"refs/heads/{branch}"


def _read_reflog(repository: Repository, ref: str) -> list[tuple[str, str]]:
    """The commit id and the message of each entry."""
    options = ("--walk-reflogs", "--no-show-signature", "--format=%H %gs")
    lines = repository.read_output("log", *options, ref, "--").split("\n")
    return [line.partition(" ")[::2] for line in lines if line]


def _is_pushed_copy(repository: Repository, branch: str, upstream: str) -> bool:
    """Whether the reflogs show that `branch` was pushed to `upstream`."""
    pushed_commits = {
        commit for commit, message in _read_reflog(repository, upstream) if "by push" in message
    }
    if _has_same_name(repository, branch):
        return bool(pushed_commits)
    return any(
        commit in pushed_commits and not message.startswith("branch: Created")
        for commit, message in _read_reflog(repository, f"refs/heads/{branch}")
    )


def _is_integration_branch(repository: Repository, branch: str, upstream: str) -> bool:
    """A remote branch with the name of `branch` may have been pushed from another clone."""
    if not _has_same_name(repository, branch) or upstream in _list_default_branches(repository):
        return True
    return bool(
        repository.read_output("describe", "--exact-match", f"--match={_RELEASE_TAGS}", upstream)
    )


def _list_default_branches(repository: Repository) -> list[str]:
    """Each remote's main or master, and the branch that its HEAD names."""
    patterns = [f"refs/remotes/*/{name}" for name in ("HEAD", *_DEFAULT_BRANCH_NAMES)]
    ref_format = "--format=%(if)%(symref)%(then)%(symref)%(else)%(refname)%(end)"
    return repository.read_output("for-each-ref", ref_format, *patterns).split()


def _list_merge_targets(repository: Repository, branch: str, upstream: str) -> list[str]:
    """The branches into which `branch`, which was pushed to `upstream`, may be merged."""
    default_branches = _list_default_branches(repository)
    if other_branches := [ref for ref in default_branches if ref != upstream]:
        return other_branches
    if upstream.rpartition("/")[2] in _DEFAULT_BRANCH_NAMES or upstream in default_branches:
        return [upstream]
    local_branches = (f"refs/heads/{name}" for name in _DEFAULT_BRANCH_NAMES if name != branch)
    return [ref for ref in local_branches if repository.find_commit(ref)]


def _find_b4_base(repository: Repository, branch: str, head: str) -> str:
    options = ("--first-parent", "-1000", "--no-commit-header", "-F", "--since=2.years")
    cover_commits = repository.read_output("rev-list", *options, f"--grep={_B4_MARKER}", head)
    tracking = repository.read_output("config", f"branch.{branch}.b4-tracking")
    if cover_commit := cover_commits.partition("\n")[0]:
        # b4 keeps its cover letter as an empty commit, first in the series or at its tip.
        if cover_commit != head:
            return repository.resolve_commit(f"{cover_commit}^")
        tracking = repository.read_output("cat-file", "commit", cover_commit)
    if match := re.search(r'"base-branch": *("(?:[^"\\]|\\.)+")', tracking):
        return repository.read_output("merge-base", "--end-of-options", head, json.loads(match[1]))
    return ""
