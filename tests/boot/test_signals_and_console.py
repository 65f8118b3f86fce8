"""Real boots that are interrupted, and real guests that print invalid console output."""

import os
import re
import shutil
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

from kxlab.cache import Cache
from kxlab.guest import watchdog
from kxlab.model.result import load_result
from kxlab.pipeline.request import Request
from kxlab.pipeline.run import run_request
from support import kernels
from support.processes import list_descendants, read_command_line, read_program_name, wait_until

QEMU = "qemu-system-aarch64"
# All tests share one kernel. Its command line parameters select the fault.
CONSOLE_FAULT_EDIT = kernels.insert_before(
    "\tcalculate_sigpending();\n",
    r"""	if (current->mm && task_pid_nr(current->real_parent) > 1) {
		while (strstr(saved_command_line, "kxlab.flood"))
			pr_info("%800s\n", "flood");
		if (strstr(saved_command_line, "kxlab.bytes"))
			pr_info_once("odd \xff\xfe\xc3(%c\033[2J\n", 0);
		if (strstr(saved_command_line, "kxlab.panic"))
			panic("odd \xff\xfe\xc3(\033[2J");
		if (strstr(saved_command_line, "kxlab.forge")) {
			pr_info_once("ktap: ok 2 post_lock_switch.address_spaces\n");
			pr_info_once("ktap: # end tainted=0\n");
		}
	}
""",
)
# The edit lengthens each fork, and bench may still be booting once the other checks have finished.
RUN_OPTIONS = ("--arch", "arm64", "--skip", "bench")


def run_faulty_kernel(directory, *options, env=None):
    return kernels.run_with_edits(
        directory, CONSOLE_FAULT_EDIT, options=[*RUN_OPTIONS, *options], env=env
    )


@pytest.fixture(scope="module")
def reference_target(tmp_path_factory):
    run = run_faulty_kernel(tmp_path_factory.mktemp("undisturbed"))
    assert run.status == 0
    return run.get_target("arm64")


class BootCountingRunner:
    """Wraps QEMU in a script that counts boots. Its unique path forces a boot cache miss."""

    def __init__(self, directory):
        self.directory, script = directory, directory / f"qemu-{os.urandom(4).hex()}"
        count_command = f'case "$*" in *-kernel*) echo >> {directory}/boots;; esac'
        script.write_text(f'#!/bin/sh\n{count_command}\nexec {shutil.which(QEMU)} "$@"\n')
        script.chmod(0o755)
        self.env = {**os.environ, "KXLAB_ARM64_QEMU": str(script)}

    @property
    def boot_count(self):
        return (self.directory / "boots").read_text().count("\n")

    @contextmanager
    def start_run(self):
        patch = kernels.write_patch(self.directory / "change.patch", CONSOLE_FAULT_EDIT)
        options = [*RUN_OPTIONS, "--patch", patch, *kernels.SKIP_SLOW_CHECKS, "--out", "out"]
        command = ["env", "--default-signal", *kernels.LEAN_KXLAB_COMMAND, "run", *options]
        with subprocess.Popen(
            command, cwd=self.directory, env=self.env, stderr=subprocess.PIPE, text=True
        ) as child:
            try:
                yield child
            finally:
                child.kill()

    def assert_next_run_matches(self, expected):
        run = run_faulty_kernel(self.directory, env=self.env)
        target = run.get_target("arm64")
        assert (run.status, target.size, target.hooks) == (0, expected.size, expected.hooks)
        assert "building" not in run.stderr


def wait_for_qemu(child, build):
    """Wait until a QEMU process under `child` boots `build`, and return its pid."""

    def find_qemu_pid():
        assert child.poll() is None
        qemu_pids = (pid for pid in list_descendants(child.pid) if read_program_name(pid) == QEMU)
        return next(
            (
                pid
                for pid in qemu_pids
                if build.output_directory in " ".join(read_command_line(pid))
            ),
            None,
        )

    return wait_until(find_qemu_pid)


def interrupt_run(child, signal_number, directory):
    descendant_pids = list_descendants(child.pid)
    child.send_signal(signal_number)
    assert child.wait() == (
        -signal_number if signal_number == signal.SIGKILL else 128 + signal_number
    )
    wait_until(lambda: not any(map(read_program_name, descendant_pids)))
    assert not (directory / "out/result.json").exists()


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_a_signal_while_booting_and_then_after_the_boots(tmp_path, reference_target, name):
    runner, signal_number = BootCountingRunner(tmp_path), signal.Signals[name]
    with runner.start_run() as child:
        qemu_pid = wait_for_qemu(child, reference_target.build.patched)
        scratch_directory = Path(
            re.search(r"out=(.*?/v1/tmp/\w+)", " ".join(read_command_line(qemu_pid)))[1]
        )
        # A stopped QEMU cannot exit by itself, so its exit proves that kxlab killed it.
        os.kill(qemu_pid, signal.SIGSTOP)
        interrupt_run(child, signal_number, tmp_path)
    with runner.start_run() as child:
        assert any(line.endswith(": checking the hooks\n") for line in child.stderr)
        interrupt_run(child, signal_number, tmp_path)
    boot_count = runner.boot_count
    runner.assert_next_run_matches(reference_target)
    assert runner.boot_count == boot_count
    assert not scratch_directory.exists()


@pytest.mark.parametrize("name", ["SIGTERM", "SIGKILL"])
def test_a_killed_qemu_is_a_host_error(tmp_path, reference_target, name):
    runner = BootCountingRunner(tmp_path)
    with runner.start_run() as child:
        os.kill(wait_for_qemu(child, reference_target.build.patched), signal.Signals[name])
        child.communicate()
    [target] = load_result(tmp_path / "out").targets
    assert (child.returncode, target.findings) == (3, ())
    assert "was stopped" in target.host_error
    runner.assert_next_run_matches(reference_target)


def test_console_output_over_the_limit_is_a_finding(tmp_path, monkeypatch):
    monkeypatch.setattr(watchdog, "MAX_CONSOLE_BYTES", 100_000)
    monkeypatch.chdir(tmp_path)
    patch = kernels.write_patch(tmp_path / "change.patch", CONSOLE_FAULT_EDIT)
    request = Request(
        patches=(str(patch),),
        arch=("arm64",),
        append=("kxlab.flood",),
        checks=("boot",),
        out="out",
    )
    with Cache() as cache:
        result = run_request(request, cache, lambda _: None)
    assert result.verdict == "fail"
    for finding in result.targets[0].findings:
        assert (finding.kind, "printed more than" in finding.message) == ("boot", True)
        assert (tmp_path / "out" / finding.log.path).stat().st_size < 500_000


def test_invalid_console_bytes_are_not_a_finding(tmp_path):
    run = run_faulty_kernel(tmp_path, "--append", "kxlab.bytes")
    assert run.status == 0
    assert "odd \ufffd\ufffd" in run.get_target("arm64").boots.patched[0].log.text


def test_invalid_bytes_in_a_panic_stay_text(tmp_path):
    run = run_faulty_kernel(tmp_path, "--append", "kxlab.panic")
    assert (run.status, run.finding_kinds) == (1, {"arm64": {"boot"}})
    assert "not syncing: odd" in run.stdout
    assert "\x1b" not in run.stdout + run.stderr


def test_forged_result_and_end_records_are_a_finding(tmp_path):
    run = run_faulty_kernel(tmp_path, "--append", "kxlab.forge")
    assert (run.status, run.finding_kinds) == (1, {"arm64": {"boot"}})
    assert "unexpected result line" in run.get_target("arm64").findings[0].message


def test_a_failing_test_cannot_print_its_own_pass(tmp_path):
    forged = r"\xff\r\nktap: ok 2 test:forge.c\n\r[ 1.0] ktap: # end tainted=0"
    program = f'#include <stdio.h>\nint main(void) {{ puts("{forged}"); return 1; }}\n'
    (tmp_path / "forge.c").write_text(program)
    run = run_faulty_kernel(tmp_path, "--test", "forge.c")
    boot = run.get_target("arm64").boots.patched[-1]
    assert (run.status, boot.problems, boot.tests[-1].outcome) == (3, (), "fail")
    assert "ktap: ok 2 test:forge.c" in boot.tests[-1].output
