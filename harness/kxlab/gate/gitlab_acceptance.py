"""Reads and verifies the acceptances in a merge request's comments."""

import os
from datetime import datetime, timedelta
from functools import partial

from kxlab.gate.acceptance import Acceptances, Comment, parse_comments
from kxlab.gate.rest import RestApi
from kxlab.model.base import Record

_DEVELOPER_ACCESS_LEVEL = 30  # the lowest role that can push
# A new note's two timestamps can differ by milliseconds.
_EDIT_THRESHOLD = timedelta(seconds=1)


class _User(Record, frozen=True):
    id: int
    username: str
    bot: bool = False  # only in the response to users/ID
    access_level: int = 0  # only in the responses about members


class _MergeRequest(Record, frozen=True):
    author: _User


class _DiffVersion(Record, frozen=True):
    """GitLab adds one for each push, and when the target branch is changed."""

    head_commit_sha: str
    created_at: datetime


class _Note(Record, frozen=True):
    body: str
    author: _User
    created_at: datetime
    updated_at: datetime
    system: bool = False  # GitLab wrote it in the name of `author`, and it may quote a commit


def read_acceptances() -> Acceptances:
    api = RestApi("GitLab", "{CI_API_V4_URL}", "KXLAB_GITLAB_TOKEN")
    project_path = f"projects/{os.environ['CI_MERGE_REQUEST_PROJECT_ID']}"
    request_path = f"{project_path}/merge_requests/{os.environ['CI_MERGE_REQUEST_IID']}"
    # GitLab sets the first variable only where the second is a merge commit.
    head = os.environ.get("CI_MERGE_REQUEST_SOURCE_BRANCH_SHA") or os.environ["CI_COMMIT_SHA"]
    author = api.get_item(request_path, _MergeRequest).author
    newest_version = next(api.iterate_items(f"{request_path}/versions", _DiffVersion), None)

    def explain_rejection(note: _Note) -> str:
        user = note.author
        if user.id == author.id:
            return "the merge request's author added it"
        if api.get_item(f"users/{user.id}", _User).bot:
            return "a bot added it"
        member = api.get_item(f"{project_path}/members/all/{user.id}", _User)
        if member.access_level < _DEVELOPER_ACCESS_LEVEL:
            return f"{user.username} has no write access"
        if not newest_version or newest_version.head_commit_sha != head:
            return "this pipeline is not of the last push"
        if note.created_at <= newest_version.created_at:
            return "it is older than the last push or change of the target branch; add it again"
        return ""

    comments = (
        Comment(
            note.author.username,
            note.body,
            note.updated_at - note.created_at > _EDIT_THRESHOLD,
            partial(explain_rejection, note),
        )
        for note in api.iterate_items(f"{request_path}/notes", _Note, sort="asc")
        if not note.system
    )
    return parse_comments(comments, head)
