"""End-to-end runs of the shipped workflow YAML on the miniature kernel, up to the comment."""

import re
import subprocess

import pytest

from kxlab.model.result import load_result
from support import actions, mini
from support.github import AUTHOR, MAINTAINER, MINIMAL_ENV, run_git

STANDALONE_ACTION_JOBS = {
    "verdict": {
        "permissions": {"contents": "read"},
        "steps": [
            *actions.load_yaml(".github/workflows/gate.yml")["jobs"]["plan"]["steps"][:2],
            {"uses": "./kxlab", "with": {"tree": "linux"}},
        ],
    }
}


def create_settings(budget, allmodconfig=False):
    targets = mini.format_settings("x86_64", "arm64", allmodconfig=allmodconfig)
    return {"kxlab.toml": f"{targets}[budget]\nbytes = {budget}\n"}


def create_array_source(name, size, fill=1):
    """Return changes that define an array of `size` bytes in kernel/`name`.c."""
    return {f"kernel/{name}.c": f"const char gate_{name}[{size}] = {{ {fill} }};\n"}


@pytest.fixture
def ci(github, tmp_path):
    mini.write_tree(github.origin)
    makefile = (github.origin / "kernel/Makefile").read_text() + "obj-y += topic.o upstream.o\n"
    files = (
        {"kernel/Makefile": makefile}
        | create_array_source("topic", 64)
        | create_array_source("upstream", 64)
    )
    github.commit_files("main", files | create_settings(256))
    return actions.FakeActions(github, tmp_path)


def open_pull_request(github, files):
    github.commit_files("topic", files)
    return github.open_pull_request("topic")


def run_gate(ci, pull_request, jobs=None):
    """Return the verdict and finding kinds. Assert that status, summary and comment agree."""
    jobs_by_name = ci.run_pull_request(pull_request, jobs)
    result = load_result(ci.artifacts[ci.github.runs[-1]["id"], "kxlab-result"])
    print(*(job.log for job in jobs_by_name.values()))
    assert jobs_by_name["verdict"].status == {"pass": 0, "fail": 1, "unjudged": 3}[result.verdict]
    [comment] = ci.github.get_bot_comments(pull_request)
    assert pull_request["head"]["sha"] in comment
    for text in (comment, jobs_by_name["verdict"].summary):
        assert f"## kxlab {result.verdict.upper()}" in text
    return result.verdict, {
        finding.kind for target in result.targets for finding in target.findings
    }


def test_growth_fails_and_a_neutral_second_push_passes_in_the_same_comment(github, ci):
    pull_request = open_pull_request(github, create_array_source("topic", 4096))
    assert run_gate(ci, pull_request) == ("fail", {"size"})
    assert "gate_topic" in github.get_bot_comments(pull_request)[0]
    github.commit_files("topic", create_array_source("topic", 64, fill=2))
    assert run_gate(ci, pull_request) == ("pass", set())


def test_a_pull_request_cannot_raise_its_own_budget(github, ci):
    pull_request = open_pull_request(
        github, create_array_source("topic", 4096) | create_settings(100_000)
    )
    assert run_gate(ci, pull_request) == ("fail", {"size"})


def test_growth_of_the_target_branch_is_not_attributed_to_the_pull_request(github, ci):
    pull_request = open_pull_request(github, create_array_source("topic", 64, fill=2))
    github.commit_files("main", create_array_source("upstream", 4096))
    assert run_gate(ci, pull_request) == ("pass", set())


def test_each_object_target_is_run_by_one_shard(github, ci):
    github.commit_files("main", create_settings(256, allmodconfig=True))
    source = '_Static_assert(sizeof(long) == 8, "a 32-bit break");\n'
    pull_request = open_pull_request(github, {"drivers/extra.c": source})
    assert run_gate(ci, pull_request) == ("fail", {"build"})
    targets_by_shard = {
        name.removeprefix("kxlab-shard-"): {
            target.id: target.verdict
            for file in directory.rglob("result.json")
            for target in load_result(file.parent).targets
            if target.objects_only
        }
        for (_, name), directory in ci.artifacts.items()
        if name.startswith("kxlab-shard-")
    }
    assert targets_by_shard == {
        "x86_64": {
            "x86_64-gcc-objects": "pass",
            "x86_64-clang-objects": "pass",
            "i386-gcc-objects": "fail",
        },
        "arm64": {
            "arm64-gcc-objects": "pass",
            "arm64-clang-objects": "pass",
            "arm-gcc-objects": "fail",
        },
    }


def test_a_shard_prints_its_progress_with_workflow_commands_suspended(github, ci):
    pull_request = open_pull_request(github, create_array_source("topic", 64, fill=2))
    log = ci.run_pull_request(pull_request, STANDALONE_ACTION_JOBS)["verdict"].log
    progress_pattern = r"\[ *\d+ s\] x86_64-gcc-mini: building"
    assert re.search(progress_pattern, log)
    assert not re.search(progress_pattern, actions.remove_suspended_lines(log))


def test_a_missing_shard_gives_unjudged(github, ci):
    ci.lost_shards.add("arm64")
    assert run_gate(ci, open_pull_request(github, create_array_source("topic", 64, fill=2))) == (
        "unjudged",
        set(),
    )


def test_a_failed_plan_gives_unjudged(github, ci):
    github.commit_files("main", {"kxlab.toml": "[budgets]"})
    assert run_gate(ci, open_pull_request(github, create_array_source("topic", 64, fill=2))) == (
        "unjudged",
        set(),
    )


def test_the_action_alone_lets_a_maintainer_accept_growth_and_not_the_author(github, ci):
    pull_request = open_pull_request(github, create_array_source("topic", 4096))
    github.add_label_event(pull_request, AUTHOR)
    assert run_gate(ci, pull_request, STANDALONE_ACTION_JOBS) == ("fail", {"size"})
    assert "does not count" in github.get_bot_comments(pull_request)[0]
    github.add_label_event(pull_request, MAINTAINER)
    assert run_gate(ci, pull_request, STANDALONE_ACTION_JOBS) == ("pass", set())
    assert "Accepted" in github.get_bot_comments(pull_request)[0]


def test_the_gitlab_template_scripts_detect_growth(github, ci, tmp_path):
    base = github.commit_files("main", {})
    tree = github.check_out_commit(
        tmp_path / "build", github.commit_files("topic", create_array_source("topic", 4096))
    )
    actions.install_kxlab(tmp_path / "kxlab")
    template = actions.load_yaml("ci/gate/gitlab.yml")
    env = MINIMAL_ENV | {
        "GITLAB_CI": "true",
        "CI_MERGE_REQUEST_DIFF_BASE_SHA": base,
        "KXLAB_HOME": str(tmp_path / "kxlab"),
        "KXLAB_CACHE": str(tree / ".kxlab/cache"),
    }

    def run_job(name, **variables):
        script = "\n".join(template[name]["script"])
        return subprocess.call(["bash", "-ec", script], cwd=tree, env=env | variables)

    assert run_job("kxlab-plan") == 0
    for arch in template["kxlab-shard"]["parallel"]["matrix"][0]["KXLAB_SHARD"]:
        assert run_job("kxlab-shard", KXLAB_SHARD=arch) == 0
    assert run_job("kxlab-verdict") == 1
    junit = tree / template["kxlab-verdict"]["artifacts"]["reports"]["junit"]
    assert "gate_topic" in junit.read_text()


def test_invalid_settings_block_and_their_fix_passes(github, ci):
    invalid = {"kxlab.toml": "[budgets]"}
    assert run_gate(ci, open_pull_request(github, invalid)) == ("unjudged", set())
    github.commit_files("main", invalid)
    github.commit_files("fix", create_settings(256))
    assert run_gate(ci, github.open_pull_request("fix")) == ("pass", set())


def test_the_profile_auto_is_resolved_in_the_plan_job_and_leaves_no_empty_shard(github, ci):
    configuration = (
        'allmodconfig = false\narch = ["x86_64", "arm64"]\nprofile = "auto"\ncheck = "compile"\n'
    )
    github.commit_files("main", {"kxlab.toml": configuration})
    jobs_by_name = ci.run_pull_request(
        open_pull_request(github, create_array_source("topic", 64, fill=2))
    )
    assert "installed: setup x86_64 arm64" in jobs_by_name["plan"].log
    assert list(jobs_by_name) == ["plan", "x86_64", "verdict"]
    assert jobs_by_name["verdict"].ok, [job.log for job in jobs_by_name.values()]


def test_growth_in_a_submodule_fails_although_the_checkout_lacks_its_base(github, ci, tmp_path):
    vendor = tmp_path / "vendor"
    run_git(tmp_path, "init", "--quiet", vendor)

    def commit_table(size):
        (vendor / "table.h").write_text(f"const char gate_vendor[{size}] = {{ 1 }};\n")
        run_git(vendor, "add", "--all")
        run_git(vendor, "commit", "--quiet", "--message", f"Use {size} bytes")

    commit_table(64)
    allow_file = "-c", "protocol.file.allow=always"
    run_git(
        github.origin, *allow_file, "submodule", "add", "--quiet", vendor.as_uri(), "kernel/vendor"
    )
    github.commit_files("main", {"kernel/topic.c": '#include "vendor/table.h"\n'})
    for size in (1024, 2048, 4096):
        commit_table(size)
    run_git(github.origin / "kernel/vendor", "pull", "--quiet")
    assert run_gate(ci, open_pull_request(github, {})) == ("fail", {"size"})


def test_the_merge_queue_reports_and_carries_the_acceptances(github, ci):
    github.commit_files("main", {"kxlab.toml": mini.format_settings("x86_64")})
    source = mini.define_array("gate_topic", 4096) + "static int unused;\n"
    pull_request = open_pull_request(github, {"kernel/topic.c": source})
    github.start_run(pull_request)
    github.add_label_event(pull_request, MAINTAINER)
    assert ci.run_merge_group(pull_request)["verdict"].status == 1
    [finding] = load_result(ci.get_last_artifact("kxlab-result")).targets[0].findings
    github.add_comment(1, MAINTAINER, f"/kxlab accept {finding.key} The next patch uses it.")
    assert ci.run_merge_group(pull_request)["verdict"].ok
    assert ci.caches == {}


def test_a_commit_in_the_middle_of_a_pull_request_must_compile(github, ci):
    settings = 'check = "series"\n' + mini.format_settings("x86_64")
    github.commit_files("main", {"kxlab.toml": settings})
    github.commit_files("topic", {"kernel/topic.c": "int value = undeclared;\n"})
    pull_request = open_pull_request(github, create_array_source("topic", 64, fill=2))
    github.commit_files("main", create_array_source("upstream", 32))
    assert run_gate(ci, pull_request) == ("fail", {"build"})


def test_merge_requests_read_and_never_write_the_cache_of_the_protected_branch():
    template = actions.load_yaml("ci/gate/gitlab.yml")
    [cache] = [each for each in template["kxlab-shard"]["cache"] if "$CI_" not in each["key"]]
    variable = cache["policy"].removeprefix("$")
    policies = [rule["variables"][variable] for rule in template[".kxlab"]["rules"]]
    assert (cache["unprotect"], policies) == (True, ["pull", "pull-push"])


def test_the_documented_setup_adds_the_workflows_although_linux_ignores_dot_files(github):
    manual = (actions.REPOSITORY_ROOT / "docs/gate.md").read_text()
    github.commit_files("main", {".gitignore": ".*\n"})
    (github.origin / ".gitlab-ci.yml").touch()
    script = "".join(re.findall(r"(?s)```sh\n(.*?)```", manual))
    env = MINIMAL_ENV | {"KXLAB": str(actions.REPOSITORY_ROOT)}
    subprocess.run(["sh", "-ec", script], cwd=github.origin, env=env, check=True)
    assert run_git(github.origin, "diff", "--cached", "--name-only").split() == [
        ".github/workflows/kxlab-comment.yml",
        ".github/workflows/kxlab.yml",
        ".gitlab-ci.yml",
    ]
