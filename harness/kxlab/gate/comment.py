"""Creates or updates the gate's single comment on a pull request.

This runs with write access, on an untrusted directory that the pull request's workflow run created.
It therefore queries GitHub for the pull request, and renders the text from result.json.
"""

import re
from pathlib import Path

from kxlab.errors import InputError
from kxlab.evaluation.shard_merge import create_unjudged_result
from kxlab.gate import shards
from kxlab.gate.github import COMMENT_LIMIT, IssueComment, PullRequest, WorkflowRun
from kxlab.gate.rest import RestApi
from kxlab.model.findings import RUN, create_missing_result
from kxlab.report import markdown

PULL_REQUEST_FILE_PREFIX = "pull-request"
_BOT_LOGIN = "github-actions[bot]"
_COMMENT_MARKER = re.compile(r"<!-- kxlab gate, run (\d+) -->")


def post_comment(api: RestApi, run: WorkflowRun, result_directory: Path) -> str:
    """Create or update the comment for the finished `run`. Return a status message."""
    if run.event != "pull_request" or run.conclusion in ("cancelled", "skipped", "action_required"):
        return "No comment: the run did not judge a pull request."
    pull_request = _find_pull_request(api, run, result_directory)
    if pull_request is None:
        return "No comment: the run's commit is not the head of one open pull request."
    body = {"body": _render_comment(run, result_directory)}
    comments_path = f"issues/{pull_request.number}/comments"
    for comment in api.iterate_items(comments_path, IssueComment):
        marker = _COMMENT_MARKER.match(comment.body)
        if marker and comment.user and comment.user.login == _BOT_LOGIN:
            if int(marker[1]) > run.id:
                return "No comment: a later run has written it."
            api.send_request("PATCH", f"issues/comments/{comment.id}", body)
            return f"Updated the comment on pull request {pull_request.number}."
    api.send_request("POST", comments_path, body)
    return f"Commented on pull request {pull_request.number}."


def _find_pull_request(
    api: RestApi, run: WorkflowRun, result_directory: Path
) -> PullRequest | None:
    """Search by head branch, because the event omits pull requests from forks."""
    if run.head_repository is None or run.head_repository.owner is None:
        return None
    head = f"{run.head_repository.owner.login}:{run.head_branch}"
    open_pull_requests = api.iterate_items("pulls", PullRequest, state="open", head=head)
    pull_requests = [
        pull_request
        for pull_request in open_pull_requests
        if run.matches_branch(pull_request) and pull_request.head.sha == run.head_sha
    ]
    # One branch can have several pull requests. The untrusted artifact may only select among them.
    if named_pull_requests := [
        pull_request
        for pull_request in pull_requests
        if (result_directory / f"{PULL_REQUEST_FILE_PREFIX}-{pull_request.number}").is_file()
    ]:
        pull_requests = named_pull_requests
    return pull_requests[0] if len(pull_requests) == 1 else None


def _render_comment(run: WorkflowRun, result_directory: Path) -> str:
    marker = f"<!-- kxlab gate, run {run.id} -->\n\n"
    footer = f"\n\nCommit {run.head_sha}. [Logs and the full report]({run.html_url})\n"
    limit = COMMENT_LIMIT - len((marker + footer).encode())
    try:
        report = markdown.render_report(shards.read_shard_result(result_directory), limit=limit)
    # A forged result can be inconsistent, and an earlier passing comment must still be replaced.
    except InputError, ArithmeticError, LookupError, ValueError:
        missing_result = create_missing_result(RUN, "result", "the run left no readable result")
        report = markdown.render_report(create_unjudged_result([missing_result]), limit=limit)
    return marker + report + footer
