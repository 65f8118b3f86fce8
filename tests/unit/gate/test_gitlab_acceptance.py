import pytest

from kxlab.gate import jobs
from kxlab.model.findings import CheckResult, Kind, create_finding
from kxlab.model.result import save_result
from support import results
from support.github import READ_TOKEN, ApiServer

HEAD = "a" * 40
AUTHOR, MAINTAINER, REPORTER, BOT = USERS = [
    {"id": 1, "username": "author", "access_level": 40},
    {"id": 2, "username": "maintainer", "access_level": 40},
    {"id": 3, "username": "reporter", "access_level": 20},
    {"id": 4, "username": "bot", "access_level": 40, "bot": True},
]
EARLY, PUSH_TIME, LATE, LATEST = (f"2025-01-01T00:0{minute}:00.000Z" for minute in range(4))


@pytest.fixture
def evaluate_with_note(github, tmp_path, monkeypatch):
    """Run the verdict job on a size finding, for a merge request with one note."""
    request_path = "GET projects/7/merge_requests/5"
    responses = {
        request_path: {"author": AUTHOR},
        f"{request_path}/versions": [{"head_commit_sha": HEAD, "created_at": PUSH_TIME}],
    }
    for user in USERS:
        responses[f"GET users/{user['id']}"] = user
        responses[f"GET projects/7/members/all/{user['id']}"] = user
    server = ApiServer("/api/v4/", lambda request, *_: responses.get(request))
    variables = {
        "CI_API_V4_URL": f"{server.url}/api/v4",
        "CI_COMMIT_SHA": HEAD,
        "CI_MERGE_REQUEST_IID": "5",
        "CI_MERGE_REQUEST_PROJECT_ID": "7",
        "KXLAB_GITLAB_TOKEN": READ_TOKEN,
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    check = CheckResult(findings=(create_finding("size", "bytes", Kind.SIZE, "growth"),))
    target = results.create_target(checks={"size": check})
    shard = results.create_passing_result(planned=(target.id,), targets=(target,))
    save_result(shard, tmp_path / "shards/x86_64")

    def evaluate_shard(**fields):
        note = {"body": "/kxlab accept size:bytes A new table.", "author": MAINTAINER}
        note |= {"created_at": LATE, "updated_at": LATE}
        responses[f"{request_path}/notes"] = [note | fields]
        return jobs.evaluate_shards(tmp_path / "shards", tmp_path / "out")

    yield evaluate_shard
    server.close()


def test_a_maintainer_accepts_a_finding(evaluate_with_note):
    result = evaluate_with_note()
    assert result.verdict == "pass"
    assert result.targets[0].accepted[0].reason == f"maintainer at {HEAD[:12]}: A new table."


@pytest.mark.parametrize(
    ("fields", "expected_note"),
    [
        ({"author": AUTHOR}, "author added it"),
        ({"author": REPORTER}, "no write access"),
        ({"author": BOT}, "a bot"),
        ({"author": {"id": 9, "username": "visitor"}}, "could not be checked"),
        ({"created_at": EARLY, "updated_at": EARLY}, "older than the last push"),
        ({"updated_at": LATEST}, "edited"),
        ({"system": True}, "A maintainer can accept"),
    ],
)
def test_an_invalid_note_accepts_nothing(evaluate_with_note, fields, expected_note):
    result = evaluate_with_note(**fields)
    assert result.verdict == "fail"
    assert expected_note in result.change.notes[0]


def test_a_pipeline_of_an_earlier_push_accepts_nothing(evaluate_with_note, monkeypatch):
    monkeypatch.setenv("CI_MERGE_REQUEST_SOURCE_BRANCH_SHA", "b" * 40)
    assert evaluate_with_note().verdict == "fail"


def test_a_missing_token_is_named(evaluate_with_note, monkeypatch):
    monkeypatch.delenv("KXLAB_GITLAB_TOKEN")
    assert "KXLAB_GITLAB_TOKEN is not set" in evaluate_with_note().change.notes[0]
