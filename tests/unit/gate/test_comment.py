import msgspec
import pytest

from kxlab.gate import comment, shards
from kxlab.gate.github import WorkflowRun, open_api
from kxlab.model.findings import Kind, create_finding, create_missing_result
from kxlab.model.result import Verdict, save_result
from support import results
from support.github import AUTHOR, BASE_REPOSITORY, WRITE_TOKEN


@pytest.fixture
def pull_request(github):
    github.commit_files("topic", {})
    return github.open_pull_request("topic")


@pytest.fixture
def artifact_directory(tmp_path):
    return save_result(results.create_passing_result(), tmp_path / "artifact").parent


@pytest.fixture
def post_comment(github, artifact_directory, monkeypatch):
    monkeypatch.setenv("GITHUB_TOKEN", WRITE_TOKEN)
    return lambda run: comment.post_comment(
        open_api(), msgspec.convert(run, WorkflowRun), artifact_directory
    )


def test_the_bot_comment_is_updated_and_forged_markers_are_ignored(
    github, pull_request, artifact_directory, post_comment
):
    forged_marker = "<!-- kxlab gate, run 999 -->"
    for _ in range(120):
        github.add_comment(1, AUTHOR, forged_marker)
    post_comment(github.start_run(pull_request))
    save_result(results.create_failing_result(), artifact_directory)
    post_comment(github.start_run(pull_request))
    [body] = github.get_bot_comments(pull_request)
    assert "kxlab FAIL" in body
    assert [posted_comment["body"] for posted_comment in github.comments[:-1]] == [
        forged_marker
    ] * 120


def test_an_older_run_that_ends_later_changes_nothing(
    github, pull_request, artifact_directory, post_comment
):
    older, newer = github.start_run(pull_request), github.start_run(pull_request)
    post_comment(newer)
    save_result(results.create_failing_result(), artifact_directory)
    post_comment(older)
    assert "kxlab PASS" in github.get_bot_comments(pull_request)[0]


@pytest.mark.parametrize(
    "run_overrides",
    [
        {"head_sha": "0" * 40},
        {"head_repository": {**BASE_REPOSITORY, "owner": AUTHOR}},
        {"head_repository": None},
        {"event": "push"},
        {"conclusion": "cancelled"},
    ],
)
def test_a_mismatched_or_cancelled_run_posts_no_comment(
    github, pull_request, post_comment, run_overrides
):
    assert post_comment(github.start_run(pull_request) | run_overrides).startswith("No comment")
    assert github.comments == []


def test_the_artifact_cannot_select_an_unrelated_pull_request(
    github, pull_request, artifact_directory, post_comment
):
    github.commit_files("other", {})
    github.open_pull_request("other")
    (artifact_directory / "pull-request-2").touch()
    post_comment(github.start_run(pull_request))
    assert [posted_comment["on"] for posted_comment in github.comments] == [1]


def test_the_artifact_selects_between_two_pull_requests_from_one_branch(
    github, pull_request, artifact_directory, post_comment
):
    github.open_pull_request("topic")
    (artifact_directory / "pull-request-2").touch()
    post_comment(github.start_run(pull_request))
    assert [posted_comment["on"] for posted_comment in github.comments] == [2]


@pytest.mark.parametrize("corruption", ["missing", "garbage", "link", "huge"])
def test_a_bad_artifact_replaces_an_earlier_pass(
    github, pull_request, artifact_directory, post_comment, corruption, monkeypatch
):
    post_comment(github.start_run(pull_request))
    file = artifact_directory / "result.json"
    moved_file = file.rename(artifact_directory / "moved")
    if corruption == "garbage":
        file.write_text("{")
    elif corruption == "link":
        file.symlink_to(moved_file)
    elif corruption == "huge":
        moved_file.rename(file)
        monkeypatch.setattr(shards, "MAX_RESULT_BYTES", 100)
    post_comment(github.start_run(pull_request))
    [body] = github.get_bot_comments(pull_request)
    assert "kxlab UNJUDGED" in body


def test_artifact_text_is_escaped_and_truncated(
    github, pull_request, artifact_directory, post_comment
):
    save_result(
        results.create_passing_result(
            summary="@everyone <img>", missing_result_messages=("x " * 100_000,)
        ),
        artifact_directory,
    )
    (artifact_directory / "report.md").write_text("planted")
    post_comment(github.start_run(pull_request))
    [body] = github.get_bot_comments(pull_request)
    assert "`@everyone` `<img>`" in body
    assert "planted" not in body


def test_the_comment_lists_the_keys_of_run_findings_and_missing_results(
    github, pull_request, artifact_directory, post_comment
):
    finding = create_finding("compile", "symbol", Kind.BUILD, "a symbol is undefined")
    missing = create_missing_result("run", "shard:arm64-gcc-lean", "arm64-gcc-lean has no result")
    result = results.create_passing_result(
        verdict=Verdict.FAIL,
        findings=(finding,),
        missing_results=(missing,),
        missing_result_messages=(missing.message,),
    )
    save_result(result, artifact_directory)
    post_comment(github.start_run(pull_request))
    [body] = github.get_bot_comments(pull_request)
    for expected in (finding.key, finding.message, missing.key, missing.message):
        assert expected in body.replace("`", "")
