"""Reads and verifies a pull request's acceptances: its comments, and the growth label."""

from collections.abc import Iterator
from functools import cache, cached_property, partial
from urllib.parse import quote

from msgspec.structs import replace

from kxlab.gate import github
from kxlab.gate.acceptance import Acceptances, Comment, parse_comments
from kxlab.gate.github import IssueComment, Label, PullRequest, User, WorkflowRun
from kxlab.model.base import Record

LABEL = "kxlab-accept-growth"


class _IssueEvent(Record, frozen=True):
    event: str
    created_at: str
    actor: User | None = None
    label: Label | None = None


class _Collaborator(Record, frozen=True):
    permission: str


def read_acceptances(pull_request: PullRequest) -> Acceptances:
    history, head = _PullRequestHistory(pull_request), pull_request.head.sha
    acceptances = parse_comments(history.iterate_comments(), head)
    if not any(map(_is_growth_label, pull_request.labels)):
        return acceptances
    event = history.find_last_label_event()
    if not (event and event.event == "labeled" and event.actor):
        rejection = "it was removed"
    elif not (rejection := history.explain_rejection(event.actor, event.created_at)):
        reason = f"{event.actor.login} added the label {LABEL} at {head[:12]}"
        return replace(acceptances, growth_reason=reason)
    note = f"The label {LABEL} does not count: {rejection}."
    return replace(acceptances, notes=(note, *acceptances.notes))


class _PullRequestHistory:
    def __init__(self, pull_request: PullRequest) -> None:
        self._api, self._pull_request = github.open_api(), pull_request
        self._get_permission = cache(self._fetch_permission)

    def iterate_comments(self) -> Iterator[Comment]:
        path = f"issues/{self._pull_request.number}/comments"
        for comment in self._api.iterate_items(path, IssueComment):
            if comment.user:
                yield Comment(
                    comment.user.login,
                    comment.body,
                    comment.updated_at != comment.created_at,
                    partial(self.explain_rejection, comment.user, comment.created_at),
                )

    def find_last_label_event(self) -> _IssueEvent | None:
        events = [event for event in self._events if _is_growth_label(event.label)]
        return max(reversed(events), key=lambda event: event.created_at, default=None)

    def explain_rejection(self, user: User, timestamp: str) -> str:
        """Why an acceptance by `user` at `timestamp` does not count, or ""."""
        if user.id == self._pull_request.user.id:
            return "the pull request's author added it"
        # An author can often trigger a bot, with a comment or a file name.
        if user.type != "User":
            return "a bot added it"
        if self._get_permission(user.login) not in ("admin", "write"):
            return f"{user.login} has no write access"
        if any(e.event == "base_ref_changed" and e.created_at >= timestamp for e in self._events):
            return "the target branch has been changed since; add it again"
        if self._get_head_before(timestamp) != self._pull_request.head.sha:
            return "it is older than the last push; add it again"
        return ""

    @cached_property
    def _events(self) -> list[_IssueEvent]:
        path = f"issues/{self._pull_request.number}/events"
        return list(self._api.iterate_items(path, _IssueEvent))

    def _fetch_permission(self, login: str) -> str:
        path = f"collaborators/{quote(login)}/permission"
        return self._api.get_item(path, _Collaborator).permission

    def _get_head_before(self, timestamp: str) -> str:
        """The head SHA of the last run before `timestamp`. Commit dates can be forged."""
        branch = self._pull_request.head.ref
        query = {"event": "pull_request", "branch": branch, "created": f"<{timestamp}"}
        # The newest run is first.
        for run in self._api.iterate_items("actions/runs", WorkflowRun, "workflow_runs", **query):
            if run.matches_branch(self._pull_request) and run.created_at < timestamp:
                return run.head_sha
        return ""


def _is_growth_label(label: Label | None) -> bool:
    return label is not None and label.name.lower() == LABEL
