"""The GitHub Actions interface: the event payload, the output files, and the REST API."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import msgspec

from kxlab.gate.rest import RestApi
from kxlab.model.base import Record

COMMENT_LIMIT = 65_536
SUMMARY_LIMIT = 1 << 20
_QUEUE_BRANCH = re.compile(r"gh-readonly-queue/.+/pr-(\d+)-[0-9a-f]+$")


class User(Record, frozen=True):
    id: int
    login: str
    type: str = "User"


class GitHubRepository(Record, frozen=True):
    id: int
    owner: User | None = None
    default_branch: str = ""


class BranchReference(Record, frozen=True):
    ref: str
    sha: str
    repo: GitHubRepository | None = None  # None once a fork is deleted


class Label(Record, frozen=True):
    name: str


class PullRequest(Record, frozen=True):
    number: int
    user: User
    head: BranchReference
    base: BranchReference
    labels: tuple[Label, ...] = ()


class IssueComment(Record, frozen=True):
    id: int
    body: str = ""
    user: User | None = None
    created_at: str = ""
    updated_at: str = ""


class WorkflowRun(Record, frozen=True):
    id: int
    event: str
    head_sha: str
    created_at: str  # UTC in ISO 8601, so it sorts as text
    html_url: str
    head_branch: str | None = None
    head_repository: GitHubRepository | None = None
    conclusion: str | None = None

    def matches_branch(self, pull_request: PullRequest) -> bool:
        """Whether this run was for the head branch of `pull_request`, at any commit."""
        run_repository, pull_request_repository = self.head_repository, pull_request.head.repo
        return bool(
            run_repository
            and pull_request_repository
            and (run_repository.id, self.head_branch)
            == (pull_request_repository.id, pull_request.head.ref)
        )


class MergeGroup(Record, frozen=True):
    base_sha: str
    head_ref: str = ""


class WebhookEvent(Record, frozen=True):
    repository: GitHubRepository | None = None
    pull_request: PullRequest | None = None
    merge_group: MergeGroup | None = None
    workflow_run: WorkflowRun | None = None


def read_event() -> WebhookEvent:
    """Return the event that triggered this job; empty outside GitHub Actions."""
    path = os.environ.get("GITHUB_EVENT_PATH")
    return (
        msgspec.json.decode(Path(path).read_bytes(), type=WebhookEvent) if path else WebhookEvent()
    )


def set_outputs(outputs: Mapping[str, str]) -> None:
    delimiter = os.urandom(16).hex()
    _append_to_environment_file(
        "GITHUB_OUTPUT",
        "".join(f"{k}<<{delimiter}\n{v}\n{delimiter}\n" for k, v in outputs.items()),
    )


def add_summary(markdown: str) -> None:
    _append_to_environment_file("GITHUB_STEP_SUMMARY", markdown)


def _append_to_environment_file(variable: str, text: str) -> None:
    if path := os.environ.get(variable):
        with open(path, "a", encoding="utf-8") as file:
            file.write(text)


def open_api() -> RestApi:
    """The REST API of the job's own repository."""
    return RestApi("GitHub", "{GITHUB_API_URL}/repos/{GITHUB_REPOSITORY}", "GITHUB_TOKEN")


def find_pull_request(event: WebhookEvent) -> PullRequest | None:
    """The pull request that `event` tests. A merge group has only its number, in a branch name."""
    if event.merge_group and (match := _QUEUE_BRANCH.search(event.merge_group.head_ref)):
        return open_api().get_item(f"pulls/{match[1]}", PullRequest)
    return event.pull_request


@contextmanager
def suspend_workflow_commands() -> Iterator[None]:
    """Keep the runner from executing lines of standard output, which may quote a patch."""
    if not os.environ.get("GITHUB_ACTIONS"):
        yield
        return
    token = os.urandom(16).hex()
    print(f"::stop-commands::{token}")
    try:
        yield
    finally:
        print(f"::{token}::")
