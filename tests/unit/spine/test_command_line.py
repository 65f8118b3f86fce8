"""Exit statuses and messages where the caller, the streams or the paths are unusual."""

import os
import shlex
import subprocess

import pytest

from support import mini

NEUTRAL = {"kernel/core.c": mini.CORE_SOURCE.replace("+= SLICE", "+= SLICE + 1")}
LATIN1_NAME = os.fsdecode(b"caf\xe9")


def run_in_shell(directory, redirection, *arguments):
    command = f"{shlex.join(mini.build_command(*arguments))} {redirection}"
    env = mini.build_environment(directory, {"PYTHONUNBUFFERED": ""})
    return subprocess.run(command, shell=True, env=env, capture_output=True, text=True)


@pytest.mark.parametrize(
    "arguments",
    [
        ["run", "--bisect", "--arhc", "arm64"],
        ["run", "--bisect", "--jobs", "many"],
        ["run", "--bisct"],
        ["rnu", "--bisect"],
        ["run", "--arhc", "arm64"],
        ["run", "--arch", "vax"],
    ],
    ids=" ".join,
)
def test_bad_input_stops_git_bisect_run(tree, tmp_path, arguments):
    good_commit = mini.run_git(tree, "rev-parse", "HEAD")
    commits = [mini.commit_changes(tree, {"README": f"{index}\n"}) for index in range(3)]
    mini.run_git(tree, "bisect", "start", commits[-1], good_commit)
    command = ["git", "bisect", "run", *mini.build_command(*arguments, "--base", good_commit)]
    assert subprocess.call(command, cwd=tree, env=mini.build_environment(tmp_path))
    assert mini.run_git(tree, "rev-parse", "refs/bisect/bad") == commits[-1]


@pytest.mark.parametrize(("option", "status"), [("--bisct", 128), ("--bas", 2)])
def test_only_a_mistyped_bisect_option_changes_the_usage_status(tmp_path, option, status):
    assert mini.run_kxlab(tmp_path, "run", option).returncode == status


def test_closed_streams_change_no_status(tree, tmp_path):
    options = "--tree", mini.edit_files(tree, NEUTRAL), "--base", "HEAD"
    assert run_in_shell(tmp_path, "<&- >&- 2>&-", "run", *options).returncode == 0
    completed = run_in_shell(tmp_path, ">&-", "report")
    assert (completed.returncode, completed.stderr) == (0, "")


def test_a_full_standard_output_is_an_error(tmp_path):
    completed = run_in_shell(tmp_path, ">/dev/full", "cache")
    assert (completed.returncode, completed.stderr) == (
        3,
        "kxlab: [Errno 28] No space left on device\n",
    )


@pytest.mark.parametrize("option", ["--out", "--config", "KXLAB_CACHE"])
def test_a_path_that_is_not_utf8_is_rejected_before_any_build(tree, tmp_path, option):
    path = tmp_path / LATIN1_NAME
    options = {"--tree": tree, "--patch": mini.write_patch(tmp_path / "a.patch", NEUTRAL)}
    env = {}
    if option == "--config":
        path.write_text("CONFIG_EXTRA=y\n")
    if option == "KXLAB_CACHE":
        env[option] = str(path)
    else:
        options[option] = path
    arguments = [argument for pair in options.items() for argument in pair]
    completed = mini.run_kxlab(tmp_path, "run", *arguments, env=env)
    assert completed.returncode == 2
    assert r"caf\xe9" in completed.stderr
    assert "Traceback" not in completed.stderr
    assert not list(tmp_path.glob("*/v1/builds"))
