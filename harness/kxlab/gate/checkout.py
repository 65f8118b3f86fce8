"""A CI job's git checkout, which may be shallow. Fetching adds objects, and moves no ref."""

import base64
import os
from collections.abc import Iterator
from pathlib import Path

from kxlab import process
from kxlab.errors import InputError
from kxlab.source.repository.git import SUBMODULE_MODE

_INFINITE_DEPTH = 2**31 - 1  # the depth that git uses for --unshallow
_FETCH_DEPTHS = (32, 256, 2048, _INFINITE_DEPTH)
_GIT_TIMEOUT_SECONDS = 3600


class Checkout:
    def __init__(self, tree: Path) -> None:
        self.tree = tree.absolute()
        completed = self._run_git("rev-parse", "--verify", "HEAD", check=False)
        if completed.status:
            raise InputError(f"{tree} is not a git checkout: {completed.stderr}", "Set --tree.")
        self.head = completed.text.strip()

    def get_parents(self, commit: str) -> list[str]:
        """Parse the commit object, because `rev-parse` hides the parents at a shallow boundary."""
        header = self._run_git("cat-file", "commit", commit).text.partition("\n\n")[0]
        return [line[7:] for line in header.split("\n") if line.startswith("parent ")]

    def ensure_commit(self, commit: str) -> str:
        """Fetch `commit` if it is missing, and return it."""
        if self._run_git("cat-file", "-e", f"{commit}^{{commit}}", check=False).status:
            self._fetch_commits(1, commit)
        return commit

    def fetch_submodules(self, commit: str) -> None:
        """Fetch the submodule commits that `commit` names: a shallow checkout has only HEAD's."""
        for _, submodule, submodule_commit in self._list_submodules(commit):
            submodule.fetch_submodules(submodule.ensure_commit(submodule_commit))

    def _list_submodules(self, commit: str) -> Iterator[tuple[str, Checkout, str]]:
        """The path, checkout and commit of each submodule of `commit` that is checked out."""
        for row in self._run_git("ls-tree", "-rdz", "--full-tree", commit).text.split("\0")[:-1]:
            attributes, _, path = row.partition("\t")
            mode, _, object_id = attributes.split()
            if mode == SUBMODULE_MODE and (self.tree / path / ".git").exists():
                yield path, Checkout(self.tree / path), object_id

    def read_file(self, commit: str, path: str) -> bytes | None:
        for directory, submodule, submodule_commit in self._list_submodules(commit):
            if path.startswith(f"{directory}/"):
                return submodule.read_file(submodule_commit, path.removeprefix(f"{directory}/"))
        if not self._run_git("ls-tree", "--full-tree", commit, "--", path).stdout:
            return None
        return self._run_git("cat-file", "blob", f"{commit}:{path}").stdout

    def list_changed_paths(self, commit: str) -> list[str]:
        """The files that differ between `commit` and HEAD."""
        completed = self._run_git("diff-tree", "-r", "-z", "--name-only", commit, self.head)
        return completed.text.split("\0")[:-1]

    def find_branch_merge_base(self, branch: str) -> str:
        """Return the merge base of HEAD and `branch` of the remote `origin`."""
        return self.fetch_merge_base(
            self.ensure_commit(self._get_branch_tip(branch)), f"the branch {branch}"
        )

    def fetch_merge_base(self, revision: str, description: str, head: str = "") -> str:
        """The merge base of `revision` and `head` or HEAD. A shallow checkout is deepened."""
        head = head or self.head
        tip = self._run_git("rev-parse", "--verify", f"{revision}^{{commit}}").text.strip()
        for depth in (0, *_FETCH_DEPTHS):
            if depth:
                self._fetch_commits(depth, tip, head)
            base = self._run_git("merge-base", tip, head, check=False).text.strip()
            if base and not self._is_history_truncated(tip, head, f"^{base}"):
                return base
            if not self._read_shallow_commits():
                break
        raise InputError(f"the checkout shares no history with {description}")

    def list_commits(self, base: str, head: str) -> dict[str, list[str]]:
        """The parents of each commit that `head` has and `base` lacks."""
        rows = self._run_git("rev-list", "--parents", head, f"^{base}").text.splitlines()
        return {commit: parents for commit, *parents in map(str.split, rows)}

    def get_tree(self, commit: str) -> str:
        return self._run_git("rev-parse", f"{commit}^{{tree}}").text.strip()

    def merge_commits(self, first: str, second: str) -> str:
        """The tree that merges `first` and `second`, or "" if they conflict."""
        completed = self._run_git("merge-tree", "--write-tree", first, second, check=False)
        return "" if completed.status else completed.text.strip()

    def copy_commit(self, commit: str, tree: str, parent: str) -> str:
        """Write `commit` with another `tree` and `parent`. Every job computes the same id."""
        original = self._run_git("cat-file", "commit", commit).stdout
        data = f"tree {tree}\nparent {parent}".encode() + original[original.index(b"\nauthor ") :]
        arguments = "hash-object", "-w", "-t", "commit", "--literally", "--stdin"
        return self._run_git(*arguments, input_bytes=data).text.strip()

    def _get_branch_tip(self, branch: str) -> str:
        ref = f"refs/heads/{branch}"
        for line in self._run_git("ls-remote", "origin", ref).text.splitlines():
            commit, _, name = line.partition("\t")
            if name == ref:
                return commit
        raise InputError(f"origin has no branch {branch!r}", "Check the target branch's name.")

    def _is_history_truncated(self, *revisions: str) -> bool:
        """Whether `revisions` reach a shallow boundary, which could hide a later merge base."""
        return not self._read_shallow_commits().isdisjoint(
            self._run_git("rev-list", *revisions).text.split()
        )

    def _read_shallow_commits(self) -> set[str]:
        file = self.tree / self._run_git("rev-parse", "--git-path", "shallow").text.rstrip("\n")
        return set(file.read_text().split()) if file.exists() else set()

    def _fetch_commits(self, depth: int, *commits: str) -> None:
        # --depth would make a full clone shallow.
        depth_options = [f"--depth={depth}"] if self._read_shallow_commits() else []
        fetch_options = ["--quiet", "--no-tags", "--no-write-fetch-head", "--no-recurse-submodules"]
        self._run_git(
            "fetch", *fetch_options, *depth_options, "--end-of-options", "origin", *commits
        )

    def _run_git(
        self, *args: str, check: bool = True, input_bytes: bytes = b""
    ) -> process.CompletedProcess:
        # The job's environment contains its proxy and git configuration.
        env = {**os.environ, "GIT_TERMINAL_PROMPT": "0", **_create_credential_environment()}
        argv: process.Argv = ["git", "-C", self.tree, *args]
        return process.run_command(
            argv, env=env, input_bytes=input_bytes, check=check, timeout=_GIT_TIMEOUT_SECONDS
        )


def _create_credential_environment() -> dict[str, str]:
    """Return git configuration variables that send GITHUB_TOKEN to GITHUB_SERVER_URL.

    Environment variables keep the token out of files.
    """
    token, server = os.environ.get("GITHUB_TOKEN"), os.environ.get("GITHUB_SERVER_URL")
    if not token or not server:
        return {}
    secret = base64.b64encode(f"x-access-token:{token}".encode()).decode()
    first_index = int(os.environ.get("GIT_CONFIG_COUNT") or 0)
    # The empty value resets a header that the checkout persisted; GitHub rejects duplicates.
    env = {"GIT_CONFIG_COUNT": str(first_index + 2)}
    for index, value in enumerate(["", f"Authorization: Basic {secret}"], first_index):
        env[f"GIT_CONFIG_KEY_{index}"] = f"http.{server}/.extraheader"
        env[f"GIT_CONFIG_VALUE_{index}"] = value
    return env
