"""What git users type, the help, and what a run leaves in a terminal and in a log."""

import re
import threading
from importlib.metadata import version

import pexpect
import pytest
import typer

from kxlab.cache import Cache
from kxlab.cli import main, progress
from kxlab.cli.change_arguments import apply_change_arguments
from kxlab.model.events import ProgressEvent, RunStartedEvent, TargetFinishedEvent
from kxlab.pipeline.request import Request
from support import mini, results


@pytest.fixture
def commits(tree):
    additions = "int first;\n", "int second;\n"
    return [
        mini.commit_changes(
            tree, {"kernel/core.c": mini.CORE_SOURCE + "".join(additions[:count])}, f"Step {count}"
        )
        for count in (1, 2)
    ]


@pytest.mark.parametrize(
    ("argument", "base", "head"),
    [
        ("HEAD~2..", "HEAD~2", "HEAD"),
        ("@~2..@~1", "@~2", "@~1"),
        ("v1.0...topic/a", "v1.0", "topic/a"),
        ("HEAD~^!", "HEAD~^", "HEAD~"),
    ],
)
def test_a_range_names_both_sides(tree, commits, argument, base, head):
    mini.run_git(tree, "tag", "v1.0", commits[0])
    mini.run_git(tree, "branch", "topic/a")
    request = apply_change_arguments(Request(tree=str(tree)), [argument])
    assert (request.base, request.head, request.patches) == (base, head, ())


@pytest.mark.parametrize(
    "argument", ["../absent.patch", "a/../b", "-", "v1..v2.patch", "https://example.org/a..b@c"]
)
def test_a_path_or_a_link_is_a_patch(tree, tmp_path, argument):
    (tmp_path / "v1..v2.patch").touch()
    assert apply_change_arguments(Request(tree=str(tree)), [argument]).patches == (argument,)


def test_a_range_patch_files_and_an_mbox_give_the_same_change(tree, commits, tmp_path):
    files = mini.run_git(tree, "format-patch", "--base=HEAD~2", "-2", "-o", tmp_path / "p").split()
    mini.run_git(tree, "format-patch", "--base=HEAD~2", "-2", f"--output={tmp_path}/series.mbox")
    mini.edit_files(tree, {"kernel/core.c": "uncommitted"})
    changes = set()
    for arguments in (["HEAD~2.."], files, ["../series.mbox"]):
        run = mini.run_change(tmp_path, *arguments, "--check", "size", cwd=tree)
        assert run.status == 0
        assert "int second;" in (run.output_directory / "report.html").read_text()
        changes.add((run.result.change.base_id, run.result.change.patched_id))
    assert len(changes) == 1


@pytest.mark.parametrize(
    ("arguments", "expected_hint"),
    [
        (["run", "HEAD.."], "HEAD~3..HEAD"),
        (["run", "HEAD~"], "HEAD~.. for the commits after it"),
        (["blame", "mian.."], "git branch -a"),
        (["run", "HEAD~..", "--base", "HEAD"], "without --base"),
        (["run", "HEAD~..", "--tree", "kernel"], "--tree DIR"),
        (["run", "--patch", "a", "b"], "kxlab run 00*.patch"),
        (["run", "."], "--tree ."),
        (["run", "../fix.pach"], "Did you mean ../fix.patch?"),
        (["run", "../fix.patch", "--tree", "kernel"], "Makefile, Kconfig and arch/"),
        (["run", "HEAD~..", "--cc", "gcc-99"], "another --cc"),
        (["report", "kernel"], "--out directory of a run"),
    ],
    ids=str,
)
def test_an_error_says_what_to_type_next(tree, commits, tmp_path, arguments, expected_hint):
    mini.write_patch(tmp_path / "fix.patch", {"kernel/core.c": mini.CORE_SOURCE + "int a;\n"})
    completed = mini.run_kxlab(tmp_path, *arguments, cwd=tree)
    assert completed.returncode == (3 if "--cc" in arguments else 2)
    assert expected_hint in completed.stderr


def test_version(tmp_path):
    assert mini.run_kxlab(tmp_path, "--version").stdout == f"kxlab {version('kxlab')}\n"


def test_the_help_of_run_starts_with_five_common_options(tmp_path):
    text = mini.run_kxlab(tmp_path, "run", "--help").stdout
    groups = dict(re.findall(r"(?m)^(\w.*):\n((?:  .*\n)+)", text))
    assert list(groups)[:2] == ["Arguments", "Common options"]
    assert len(re.findall(r"(?m)^  -", groups["Common options"])) == 5
    assert len(re.findall(r"(?m)^  -", groups["Other options"])) == 1


@pytest.mark.parametrize("command", ["shell", "gdb", "exec"])
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--base HEAD~3", ("HEAD~3", False)),
        ("--base=HEAD~3 --unpatched", ("HEAD~3", True)),
        ("--base --base-rev HEAD~3 --", ("HEAD~3", True)),
        ("--arch s390x --base", ("", True)),
    ],
)
def test_base_takes_a_revision_in_the_guest_commands(command, arguments, expected):
    group = typer.main.get_command(main.build_app())
    parameters = group.commands[command].make_context(command, arguments.split()).params
    assert (parameters["base_rev"], parameters["base"]) == expected


def test_a_good_patch_leaves_at_most_15_lines_in_a_terminal(tree, commits, tmp_path):
    program, *arguments = mini.build_command("run", "HEAD~2..")
    env = mini.build_environment(tmp_path, {"TERM": "xterm"})
    child = pexpect.spawn(program, arguments, cwd=tree, env=env, timeout=300, encoding="utf-8")
    output = child.read()
    child.close()
    assert child.exitstatus == 0
    assert re.search(r"\d of \d targets done", output)
    cursor_up = "\x1b[1A"
    assert output.count("\n") - output.count(cursor_up) <= 15
    assert output.rstrip().endswith("/report.html")


def test_a_log_says_what_is_running_and_what_is_left(capsys, monkeypatch):
    result, printed_lines, has_status = results.create_passing_result(), [], threading.Event()

    def record_line(line):
        printed_lines.append(line)
        if "running: " in line and "1 of 5" in line:
            has_status.set()

    monkeypatch.setattr(progress, "_STATUS_INTERVAL_SECONDS", 0.01)
    monkeypatch.setattr(progress, "_print_message", record_line)
    with Cache() as cache, progress.show_progress(cache) as handle_event:
        handle_event(RunStartedEvent(result.change, tuple(t.id for t in result.targets)))
        handle_event(ProgressEvent("arm64-gcc-lean", "building base", "40 objects"))
        handle_event(TargetFinishedEvent(result.targets[0]))
        assert has_status.wait(60)
    text = "\n".join(printed_lines)
    assert "1 patch, 3 hunks, 5 targets" in text
    assert "x86_64-gcc-lean: pass (4 targets left)" in text
    assert (
        "running: arm64-gcc-lean (building base, 40 objects); 1 of 5 targets done; "
        "waiting: riscv64-gcc-lean, s390x-gcc-lean, sparc64-gcc-lean"
    ) in text
