import itertools
import json

import msgspec
import pytest

from kxlab.evaluation.shard_merge import merge_shards
from kxlab.gate import github_acceptance, jobs
from kxlab.gate.github import PullRequest
from kxlab.model.findings import CheckResult, Kind, create_finding, create_missing_result
from kxlab.model.result import save_result
from support import results
from support.github import AUTHOR, BASE_REPOSITORY, BOT, MAINTAINER, TRIAGER


@pytest.fixture
def pull_request(github):
    github.commit_files("topic", {})
    new_pull_request = github.open_pull_request("topic")
    github.start_run(new_pull_request)
    return new_pull_request


def get_acceptance(github, pull_request):
    github.start_run(pull_request)
    return github_acceptance.read_acceptances(msgspec.convert(pull_request, PullRequest))


def get_rejection_reason(github, pull_request):
    acceptances = get_acceptance(github, pull_request)
    assert (acceptances.growth_reason, acceptances.reasons) == ("", {})
    return acceptances.notes[0]


@pytest.fixture(params=["label", "comment"])
def add_acceptance(request, github, pull_request):
    """Both ways of accepting follow the same rules."""
    if request.param == "label":
        return lambda user: github.add_label_event(pull_request, user)
    return lambda user: github.add_comment(1, user, "/kxlab accept size:bytes A new table.")


@pytest.fixture
def evaluate_shard(pull_request, tmp_path, monkeypatch):
    """Run the verdict job on a shard with two findings and a missing result."""
    findings = tuple(create_finding("compile", name, Kind.WARNING, name) for name in "ab")
    check = CheckResult(
        findings=findings, missing_results=(create_missing_result("compile", "c", "c"),)
    )
    target = results.create_target(checks={"compile": check})
    save_result(
        results.create_passing_result(planned=(target.id,), targets=(target,)),
        tmp_path / "shards/x86_64",
    )
    (tmp_path / "event").write_text(json.dumps({"pull_request": pull_request}))
    monkeypatch.setenv("GITHUB_EVENT_PATH", str(tmp_path / "event"))
    # A process keeps its output directory locked, so each call has its own.
    directories = (tmp_path / f"out-{index}" for index in itertools.count())
    return lambda: jobs.evaluate_shards(tmp_path / "shards", next(directories))


def test_a_maintainer_label_applies_to_later_runs_of_the_same_commit(github, pull_request):
    for _ in range(120):
        github.add_label_event(pull_request, AUTHOR, "another")
    github.add_label_event(pull_request, MAINTAINER)
    reason = f"maintainer added the label kxlab-accept-growth at {pull_request['head']['sha'][:12]}"
    assert [get_acceptance(github, pull_request).growth_reason for _ in range(2)] == [
        reason,
        reason,
    ]


def test_another_label_is_ignored(github, pull_request):
    github.add_label_event(pull_request, MAINTAINER, "another")
    assert get_acceptance(github, pull_request).growth_reason == ""


@pytest.mark.parametrize(
    ("actor", "expected_reason"), [(AUTHOR, "author"), (BOT, "a bot"), (TRIAGER, "no write access")]
)
def test_an_unauthorized_actor_is_rejected(
    github, pull_request, add_acceptance, actor, expected_reason
):
    github.add_label_event(pull_request, MAINTAINER)
    pull_request["labels"] = []
    add_acceptance(actor)
    assert expected_reason in get_rejection_reason(github, pull_request)


def test_unlabeling_revokes_the_acceptance(github, pull_request):
    github.add_label_event(pull_request, MAINTAINER)
    github.add_label_event(pull_request, MAINTAINER, event="unlabeled")
    assert "removed" in get_rejection_reason(github, pull_request)


def test_changing_the_target_branch_revokes_the_acceptance(github, pull_request, add_acceptance):
    add_acceptance(MAINTAINER)
    event = {"event": "base_ref_changed", "created_at": github.generate_timestamp()}
    github.events.setdefault(1, []).append(event)
    assert "target branch" in get_rejection_reason(github, pull_request)


def test_a_push_revokes_the_acceptance_even_for_a_previously_run_commit(
    github, pull_request, add_acceptance
):
    first_commit, second_commit = pull_request["head"]["sha"], github.commit_files("topic", {})
    github.start_run(pull_request)
    pull_request["head"]["sha"] = first_commit
    github.start_run(pull_request)
    github.start_run({"head": {"sha": second_commit, "ref": "topic", "repo": BASE_REPOSITORY}})
    add_acceptance(MAINTAINER)
    pull_request["head"]["sha"] = second_commit
    assert "older than the last push" in get_rejection_reason(github, pull_request)


def test_a_failing_api_accepts_nothing(github, add_acceptance, evaluate_shard, monkeypatch):
    add_acceptance(MAINTAINER)
    monkeypatch.setenv("GITHUB_TOKEN", "expired")
    result = evaluate_shard()
    assert (result.policy.accept_growth, dict(result.policy.acceptances)) == ("", {})
    assert "403" in result.change.notes[0]


def test_an_edited_comment_is_rejected(github, pull_request):
    comment = github.add_comment(1, MAINTAINER, "/kxlab accept size:bytes A new table.")
    comment["updated_at"] = github.generate_timestamp()
    assert "edited" in get_rejection_reason(github, pull_request)


def test_a_comment_without_a_reason_is_rejected(github, pull_request):
    github.add_comment(1, MAINTAINER, "/kxlab accept size:bytes\r\nThanks.")
    github.add_comment(1, MAINTAINER, "> /kxlab accept size:bytes A quotation.")
    assert "no reason" in get_rejection_reason(github, pull_request)


def test_each_command_accepts_only_its_own_key(github, evaluate_shard, tmp_path):
    github.add_comment(1, MAINTAINER, "/kxlab accept `compile:a` A false positive.")
    [target] = evaluate_shard().targets
    assert [finding.key for finding in target.findings] == ["compile:b"]
    assert "accept KEY REASON" in (tmp_path / "out-0/report.md").read_text()
    assert target.accepted[0].reason.startswith("maintainer at ")
    assert target.accepted[0].reason.endswith(": A false positive.")
    github.add_comment(1, MAINTAINER, "/kxlab accept compile:b Another.")
    assert evaluate_shard().verdict == "unjudged"
    github.add_comment(1, MAINTAINER, "Fine.\r\n/kxlab accept compile:c Tested on hardware.\r\n")
    assert evaluate_shard().verdict == "pass"


def test_a_run_without_any_shard_can_be_accepted():
    [missing] = merge_shards({}).missing_results
    assert merge_shards({}, acceptances={missing.key: "An outage."}).verdict == "pass"
