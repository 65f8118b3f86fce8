"""Host faults cause no false verdict, leak no process, and do not affect the next run."""

import os
import pty
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from itertools import product
from pathlib import Path

import pytest

from kxlab.build import workspace
from kxlab.model.result import load_result, save_result
from support import mini, results
from support.processes import list_descendants, read_program_name, wait_until

GROWTH = {"kernel/core.c": mini.CORE_SOURCE + mini.define_array("more", 4096)}
NEUTRAL = {"kernel/core.c": mini.CORE_SOURCE.replace("+= SLICE", "+= SLICE + 1")}


@pytest.fixture
def start_run(tree, tmp_path):
    @contextmanager
    def spawn_kxlab(output_directory="out", wrapper_command=(), env=None, **streams):
        command = [
            *wrapper_command,
            *mini.build_command("run", "--tree", tree, "--base", "HEAD", "--out", output_directory),
        ]
        with subprocess.Popen(
            command, env=mini.build_environment(tmp_path, env), **streams
        ) as child:
            try:
                yield child
            finally:
                child.kill()

    return spawn_kxlab


class Barrier:
    """Blocks a build in `wait_command` while `file` exists in the toolchain directory."""

    def __init__(self, directory):
        self.file = directory / "tools/bin/hold"
        self.file.parent.mkdir(parents=True)
        self.file.touch()
        for tool in ("gcc", "as", "ld", "nm", "addr2line"):
            name = f"x86_64-linux-gnu-{tool}"
            (self.file.parent / name).symlink_to(shutil.which(name))
        self.path = f"{self.file.parent}:{os.environ['PATH']}"
        self.wait_command = f"while test -e {self.file}; do sleep 0.1; done"

    def wrap_program(self, program, argument_text):
        """Make the host's `program` block when its arguments contain `argument_text`."""
        script = (
            f'case "$*" in *"{argument_text}"*) {self.wait_command};; esac\n'
            f'exec {shutil.which(program)} "$@"'
        )
        (self.file.parent / program).write_text(f"#!/bin/sh\n{script}\n")
        (self.file.parent / program).chmod(0o755)

    def wait_for_arrival(self, child):
        """Wait until `child` blocks at the barrier, and return the PIDs of its descendants."""

        def find_blocked_processes():
            assert child.poll() is None
            descendants = list_descendants(child.pid)
            return "sleep" in map(read_program_name, descendants) and descendants

        return wait_until(find_blocked_processes)

    def release_processes(self):
        self.file.unlink()


@pytest.fixture
def barrier(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", (new_barrier := Barrier(tmp_path)).path)
    return new_barrier


@pytest.mark.parametrize(
    ("signal_number", "stage"),
    [
        *product(
            (signal.SIGINT, signal.SIGTERM, signal.SIGKILL),
            ("sources", "configuring", "base", "patched"),
        ),
        (signal.SIGHUP, "configuring"),
    ],
)
def test_a_signal_leaves_no_process_or_result_and_the_next_run_succeeds(
    tree, start_run, barrier, tmp_path, signal_number, stage
):
    if stage == "sources":
        barrier.wrap_program("git", "cat-file --batch")
    elif stage == "configuring":
        mini.commit_changes(
            tree, {"scripts/kconfig.sh": f"{barrier.wait_command}\n{mini.KCONFIG_SH}"}
        )
    else:
        (mini.commit_changes if stage == "base" else mini.edit_files)(
            tree, mini.create_build_hook(barrier.wait_command)
        )
    save_result(results.create_passing_result(), tmp_path / "out")
    before = mini.snapshot_directory(mini.edit_files(tree, GROWTH))
    with start_run(wrapper_command=["env", "--default-signal"]) as child:
        descendants = barrier.wait_for_arrival(child)
        child.send_signal(signal_number)
        assert child.wait() == (
            -signal_number if signal_number == signal.SIGKILL else 128 + signal_number
        )
    wait_until(lambda: not any(map(read_program_name, descendants)))
    assert not (tmp_path / "out/result.json").exists()
    assert "the latest run has no result" in mini.run_kxlab(tmp_path, "report").stderr
    cached_inodes = {
        path: path.stat().st_ino for path in tmp_path.glob("cache/v1/builds/*/out/vmlinux")
    }
    assert len(cached_inodes) == (stage == "patched")

    barrier.release_processes()
    assert mini.run_change(tmp_path, "--tree", tree, "--base", "HEAD").finding_kinds == {
        "x86_64": {"size"}
    }
    assert all(path.stat().st_ino == inode for path, inode in cached_inodes.items())
    assert not list(tmp_path.glob("cache/v1/tmp/*"))
    assert mini.snapshot_directory(tree) == before


def test_a_run_blocked_by_another_reports_progress_and_can_be_interrupted(tree, start_run, barrier):
    mini.edit_files(tree, GROWTH | mini.create_build_hook(barrier.wait_command))
    with start_run("first") as first:
        barrier.wait_for_arrival(first)
        with start_run("second", ["env", "--default-signal"], stderr=subprocess.PIPE) as second:
            assert any(b"waiting for another kxlab run" in line for line in second.stderr)
            second.send_signal(signal.SIGINT)
            assert second.wait(timeout=30) == 128 + signal.SIGINT
        assert first.poll() is None


def test_an_output_directory_that_is_in_use_is_rejected(tree, start_run, barrier):
    mini.edit_files(tree, GROWTH | mini.create_build_hook(barrier.wait_command))
    with start_run() as first:
        barrier.wait_for_arrival(first)
        with start_run(stderr=subprocess.PIPE) as second:
            assert b"another kxlab command is writing" in second.communicate(timeout=30)[1]
            assert second.returncode == 2


def test_a_nohup_run_survives_sighup_an_edit_a_second_run_and_a_cleared_cache(
    tree, start_run, barrier, tmp_path
):
    mini.edit_files(tree, GROWTH | mini.create_build_hook(barrier.wait_command))
    with start_run("first", wrapper_command=["nohup"], stdout=subprocess.DEVNULL) as first:
        barrier.wait_for_arrival(first)
        first.send_signal(signal.SIGHUP)
        with start_run("second", stderr=subprocess.PIPE, text=True) as second:
            assert any("Base: " in line for line in second.stderr)
            mini.edit_files(tree, {"kernel/core.c": "edited meanwhile"})
            assert mini.run_kxlab(tmp_path, "cache", "--clear").returncode == 0
            barrier.release_processes()
            second.communicate()
            assert (first.wait(), second.returncode) == (1, 1)
    [first_target], [second_target] = (
        load_result(tmp_path / output_directory).targets for output_directory in ("first", "second")
    )
    assert [finding.kind for finding in first_target.findings] == ["size"]
    assert (first_target.size, first_target.build.patched.output_directory) == (
        second_target.size,
        second_target.build.patched.output_directory,
    )


@pytest.mark.parametrize("killed_program", ["cc1", "x86_64-linux-gnu-gcc", "make", "bwrap"])
def test_a_killed_compiler_or_make_is_a_host_error(tree, start_run, tmp_path, killed_program):
    rules = (
        mini.KERNEL_MAKEFILE + "kernel/core.o: | stuck\nstuck:\n\t@mkfifo $@.c\n\t@$(CC) -c $@.c\n"
    )
    mini.edit_files(tree, NEUTRAL | {"kernel/Makefile": rules})

    def find_blocked_compiler():
        descendants = list_descendants(child.pid)
        with suppress(OSError):
            lines = (Path(f"/proc/{pid}/cmdline").read_text() for pid in descendants)
            return any("cc1\0" in line and "stuck.c" in line for line in lines) and descendants
        return None

    with start_run() as child:
        descendants = wait_until(find_blocked_compiler)
        os.kill(
            [pid for pid in descendants if read_program_name(pid) == killed_program][-1],
            signal.SIGKILL,
        )
        assert child.wait() == 3
    wait_until(lambda: not any(map(read_program_name, descendants)))
    [target] = load_result(tmp_path / "out").targets
    assert target.host_error
    assert not target.findings


@pytest.mark.parametrize("kibibytes", [64, 1024, 1600])
def test_a_full_cache_disk_is_a_host_error(tree, tmp_path, kibibytes):
    """The disk fills while the source is copied, while base is built, or while patched is."""
    run_command = mini.build_command(
        "run", "--tree", mini.edit_files(tree, NEUTRAL), "--base", "HEAD", "--out", "out"
    )
    script = f"""mkdir cache && mount -t tmpfs -o size={kibibytes}k none cache || exit
        "$@"; echo "full $?"
        mount --options-mode ignore -o remount,size=64m cache && "$@"; echo "resized $?" """
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh", *run_command]
    completed = subprocess.run(
        command, env=mini.build_environment(tmp_path), capture_output=True, text=True
    )
    print(completed.stderr, completed.stdout)
    assert "full 3\n" in completed.stdout
    assert "No space left" in completed.stderr + completed.stdout
    assert completed.stdout.endswith("resized 0\n")


@pytest.mark.parametrize(
    "pattern",
    [
        "builds/*/out/vmlinux",
        "builds/*/state",
        "snapshots/*/src/kernel/main.c",
        "snapshots/*/manifest",
        "sources/*/source",
        "*/*/.seal",
    ],
)
def test_a_truncated_cache_entry_is_recreated(tree, run_pipeline, tmp_path, pattern):
    first = run_pipeline(tree, GROWTH)
    files = list((tmp_path / "cache/v1").glob(pattern))
    assert files
    for file in files:
        os.truncate(file, file.stat().st_size // 2)
    second_result = run_pipeline(tree, {"kernel/core.c": GROWTH["kernel/core.c"] + "\n"})
    assert (second_result.verdict, second_result.targets[0].size) == ("fail", first.targets[0].size)


def test_environment_variables_and_unusual_paths_do_not_change_the_result(
    tree, run_pipeline, tmp_path
):
    expected = run_pipeline(tree, {"kernel/core.c": "#warning café \n" + GROWTH["kernel/core.c"]})
    unusual_directory = tmp_path / "a b, 'c' $d"
    source_root = shutil.copytree(tree, unusual_directory / "my, linux")
    conflicting_variables = {
        "ARCH": "mips",
        "CC": "false",
        "CROSS_COMPILE": "none-",
        "KBUILD_OUTPUT": str(tmp_path / "elsewhere"),
        "KCFLAGS": "-w",
        "KCONFIG_CONFIG": "/dev/null",
        "MAKEFLAGS": "-n -i W=1",
        "GIT_DIR": str(tmp_path / "elsewhere"),
        "GIT_INDEX_FILE": str(tmp_path / "elsewhere"),
        "TAR_OPTIONS": "--version",
        "LANGUAGE": "de",
        # Python then reads and writes ASCII by default.
        "LC_ALL": "C",
        "PYTHONUTF8": "0",
        "PYTHONCOERCECLOCALE": "0",
    }
    run = mini.run_change(
        unusual_directory, "--base", "HEAD", env=conflicting_variables, cwd=source_root / "kernel"
    )
    assert (run.status, run.finding_kinds) == (1, {"x86_64": {"size", "warning"}})
    [first_target], [second_target] = expected.targets, run.result.targets
    assert [finding.message for finding in first_target.findings] == [
        finding.message for finding in second_target.findings
    ]
    kernels = (
        Path(target.build.patched.output_directory, "vmlinux")
        for target in (first_target, second_target)
    )
    assert len({file.read_bytes() for file in kernels}) == 1
    assert not (tmp_path / "elsewhere").exists()


@pytest.fixture
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


@pytest.mark.parametrize(("changes", "status"), [(NEUTRAL, 0), ({"kxlab.toml": "[typo]"}, 2)])
def test_a_closed_pipe_does_not_change_the_status(tree, start_run, closed_pipe, changes, status):
    (mini.commit_changes if status else mini.edit_files)(tree, changes)
    with start_run(stdout=closed_pipe, stderr=closed_pipe) as child:
        assert child.wait() == status


def test_a_closed_pipe_exits_with_the_sigpipe_status(tmp_path, closed_pipe):
    env = mini.build_environment(tmp_path, {"PYTHONUNBUFFERED": "1"})
    assert subprocess.call(mini.build_command("cache"), env=env, stdout=closed_pipe) == 141


def test_output_to_a_terminal_has_escape_sequences(tree, start_run):
    mini.edit_files(tree, GROWTH)
    master_fd, slave_fd = pty.openpty()
    output = b""
    with start_run(stdout=slave_fd, stderr=slave_fd, env={"TERM": "xterm"}) as child:
        os.close(slave_fd)
        with suppress(OSError), open(master_fd, "rb", buffering=0) as terminal:
            while data := terminal.read(4096):
                output += data
        assert child.wait() == 1
    assert b"\x1b[" in output
    assert b"1 target worse" in output


def test_a_non_root_user_can_test_a_read_only_tree(tree, start_run, tmp_path):
    read_only_changes = mini.create_build_hook("mkdir -p locked/in", "chmod 500 locked", "false")
    before = mini.snapshot_directory(mini.edit_files(tree, read_only_changes))
    wrapper_command = [
        "bwrap",
        "--unshare-user",
        "--uid",
        "1000",
        "--gid",
        "1000",
        "--cap-drop",
        "ALL",
    ]
    wrapper_command += ["--dev-bind", "/", "/", "--ro-bind", str(tree), str(tree)]
    probe = [sys.executable, "-c", "import os; print(os.getuid(), os.access('linux', os.W_OK))"]
    assert subprocess.check_output([*wrapper_command, *probe], text=True) == "1000 False\n"
    with start_run(wrapper_command=wrapper_command) as child:
        assert child.wait() == 1
    assert [finding.kind for finding in load_result(tmp_path / "out").targets[0].findings] == [
        "build"
    ]
    assert not list(tmp_path.glob("cache/v1/tmp/*"))
    assert mini.snapshot_directory(tree) == before


@pytest.mark.parametrize(
    ("limit", "value", "command", "message"),
    [
        ("MAX_LOG_BYTES", 2**20, "yes | head -c 2000000", "printed more than 1 MiB"),
        ("IDLE_TIMEOUT_SECONDS", 0.5, "sleep 1000", "timed out after 0.5 s without output"),
    ],
)
def test_exceeding_the_build_log_limit_or_idle_timeout_is_a_host_error(
    tree, run_pipeline, monkeypatch, limit, value, command, message
):
    run_pipeline(tree)
    monkeypatch.setattr(workspace, limit, value)
    result = run_pipeline(tree, mini.create_build_hook(command))
    assert result.verdict == "unjudged"
    assert message in result.targets[0].host_error


def test_a_signal_that_a_worker_thread_receives_ends_the_wait():
    code = """
import signal, threading, time
from kxlab import process

def interrupt_this_thread(_):
    time.sleep(0.2)
    signal.pthread_kill(threading.get_ident(), signal.SIGINT)
    process.run_command(["sleep", "1000"])

process.map_in_threads(interrupt_this_thread, [None], 1)
"""
    command = ["env", "--default-signal", sys.executable, "-c", code]
    assert (
        "KeyboardInterrupt"
        in subprocess.run(command, capture_output=True, text=True, timeout=60).stderr
    )


def test_a_signal_ends_a_bisection_step(tree, barrier, tmp_path):
    base = mini.run_git(tree, "rev-parse", "HEAD")
    mini.commit_changes(tree, mini.create_build_hook(barrier.wait_command))
    mini.commit_changes(tree, GROWTH | {"kernel/Makefile": mini.KERNEL_MAKEFILE})
    command = [
        "env",
        "--default-signal",
        *mini.build_command("blame", "--tree", tree, "--base", base),
    ]
    with subprocess.Popen(command, env=mini.build_environment(tmp_path)) as child:
        try:
            barrier.wait_for_arrival(child)
            child.send_signal(signal.SIGINT)
            assert child.wait(60) == 128 + signal.SIGINT
        finally:
            child.kill()
