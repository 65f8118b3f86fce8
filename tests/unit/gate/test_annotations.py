from collections import Counter

import msgspec
import pytest
from msgspec.structs import replace

from kxlab.gate.annotations import print_annotations
from kxlab.gate.github import PullRequest, suspend_workflow_commands
from kxlab.model.change import Hunk
from kxlab.model.findings import Kind, create_finding
from support import actions, results

HUNK = Hunk("driver.c", patched_start=12, lines=("+bad",))


def create_located_finding(subject, path="driver.c", line=12, kind=Kind.BUILD, lines=()):
    return create_finding("compile", subject, kind, subject, lines, path=path, line=line)


@pytest.fixture
def annotate_findings(github, monkeypatch, capsys):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")

    def get_annotations(*findings, pull_request=None):
        targets = tuple(
            results.create_target(arch, findings=findings) for arch in ("x86_64", "arm64")
        )
        result = results.create_passing_result()
        change = replace(result.change, hunks=(HUNK,))
        print_annotations(replace(result, change=change, targets=targets), pull_request)
        return actions.parse_annotations(capsys.readouterr().out)

    return get_annotations


def test_a_finding_of_several_targets_has_one_annotation(annotate_findings):
    finding, unlocated = create_located_finding("error"), create_located_finding("size", path="")
    assert annotate_findings(finding, unlocated) == [
        {
            "level": "error",
            "file": "driver.c",
            "line": "12",
            "title": "kxlab compile",
            "message": "error\non x86_64-gcc-lean, arm64-gcc-lean\nkey: compile:error",
        }
    ]


def test_each_level_is_limited_and_changed_files_have_priority(annotate_findings):
    findings = [
        create_located_finding(f"{kind}{index}", "other.c", kind=kind)
        for kind in (Kind.BUILD, Kind.WARNING)
        for index in range(15)
    ]
    annotations = annotate_findings(*findings, create_located_finding("changed"))
    assert Counter(each["level"] for each in annotations) == {"error": 10, "warning": 10}
    assert annotations[0]["file"] == "driver.c"


def test_a_diagnostic_in_a_macro_is_put_on_its_expansion(annotate_findings):
    lines = ("driver.c:12:9: note: in expansion of macro 'dev_info'",)
    [annotation] = annotate_findings(create_located_finding("format", "printk.h", 5, lines=lines))
    assert (annotation["file"], annotation["line"]) == ("driver.c", "12")


def test_a_line_of_the_merge_commit_is_mapped_to_the_head(github, annotate_findings):
    github.commit_files("main", {"driver.c": "first\nlast\n"})
    github.commit_files("topic", {"driver.c": "first\nbad\nlast\n"})
    pull_request = msgspec.convert(github.open_pull_request("topic"), PullRequest)
    [annotation] = annotate_findings(create_located_finding("error"), pull_request=pull_request)
    assert annotation["line"] == "2"


def test_text_from_a_patch_is_no_workflow_command(annotate_findings, capsys):
    message, path = "%0A\n::error file=a::text", "a,line=1::b.c"
    [annotation] = annotate_findings(create_located_finding(message, path))
    assert annotation["file"] == path
    assert annotation["message"].startswith(message)
    with suspend_workflow_commands():
        print(message)
    assert actions.parse_annotations(capsys.readouterr().out) == []
