"""shell, gdb, exec and the pytest plugin, on the lean kernels and BusyBox."""

import os
import shlex
import subprocess
import sys
from contextlib import closing

import pexpect
import pytest

from faults import catalogue
from support import kernels
from support.kernels import DEFAULT_ARCHES

UNAME_MACHINES = dict(
    zip(DEFAULT_ARCHES, ("x86_64", "aarch64", "riscv64", "s390x", "sparc64"), strict=True)
)
BANNER_EDIT = kernels.insert_before("\tpsi_init();\n", '\tpr_info("kxlab: patched\\n");\n')


def spawn_kxlab(directory, *arguments):
    command = ["-m", "kxlab", *map(str, arguments)]
    env = {**os.environ, "TERM": "dumb"}
    child = pexpect.spawn(sys.executable, command, cwd=directory, env=env, timeout=900)
    child.logfile_read = sys.stdout.buffer
    return closing(child)


def wait_for_exit_status(child):
    child.expect(pexpect.EOF)
    child.close()
    return child.exitstatus


def run_pytest(directory, test_source, *arguments):
    (directory / "test_it.py").write_text(test_source)
    command = [sys.executable, "-m", "pytest", "-v", "-rs", *map(str, arguments)]
    completed = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    print(completed.stdout, completed.stderr)
    return completed


@pytest.mark.parametrize("arch", DEFAULT_ARCHES)
def test_shell(tmp_path, arch):
    with spawn_kxlab(tmp_path, "shell", "--arch", arch) as shell:
        shell.expect_exact(f"{arch} # ")
        shell.timeout = 120
        shell.sendline("(echo $((6 * 7))-$(uname -m); exec sleep 1000)")
        shell.expect_exact(f"42-{UNAME_MACHINES[arch]}")
        shell.sendcontrol("c")
        shell.expect_exact(f"{arch} # ")
        shell.sendline("exit 5")
        assert wait_for_exit_status(shell) == 5


def test_the_escape_key_exits_the_shell_during_boot(tmp_path):
    with spawn_kxlab(tmp_path, "shell", "--arch", "arm64") as shell:
        shell.expect_exact("Linux version")
        shell.sendcontrol("]")
        assert wait_for_exit_status(shell) == 0


@pytest.mark.parametrize("arch", DEFAULT_ARCHES)
def test_gdb(tmp_path, arch):
    with spawn_kxlab(tmp_path, "gdb", "--arch", arch, "--", "true") as gdb:
        gdb.expect_exact("(gdb) ")
        gdb.timeout = 120
        gdb.sendline("break schedule_tail")
        gdb.sendline("continue")
        gdb.expect(r"Breakpoint 1, [^\n]*schedule_tail \(\)\s+at [^\n]*kernel/sched/core.c:\d+")
        gdb.expect(r"\n\d+\t(?!in )")
        gdb.expect_exact("(gdb) ")
        gdb.sendline("delete")
        gdb.sendline("continue")
        gdb.expect_exact("Continuing.")
        gdb.sendcontrol("c")
        gdb.expect("SIGINT")
        gdb.sendline("quit")
        assert wait_for_exit_status(gdb) == 0


def test_exec_on_every_architecture(tmp_path):
    completed = kernels.run_kxlab("exec", "--arch", "all", "--", "uname", "-m", cwd=tmp_path)
    assert completed.returncode == 0
    assert completed.stdout.splitlines() == [
        f"{a}-gcc-lean: {name}" for a, name in UNAME_MACHINES.items()
    ]


def test_exec_preserves_streams_status_and_arguments(tmp_path):
    script = 'printf %s "$0"; echo oops >&2; exit 7'
    completed = kernels.run_kxlab(
        "exec", "--arch", "arm64", "--", "sh", "-c", script, "a 'b' $c", cwd=tmp_path
    )
    assert (completed.returncode, completed.stdout) == (7, "a 'b' $c")
    assert completed.stderr.endswith("oops\n")


def test_exec_selects_the_side(tmp_path):
    patch = kernels.write_patch(tmp_path / "p", BANNER_EDIT)
    for side, status in (([], 0), (["--unpatched"], 1), (["--base"], 1)):
        arguments = [
            "--arch",
            "arm64",
            "--patch",
            patch,
            *side,
            "--",
            "dmesg | grep 'kxlab: patched'",
        ]
        assert kernels.run_kxlab("exec", *arguments, cwd=tmp_path).returncode == status


def test_exec_times_out_on_a_long_running_command(tmp_path):
    completed = kernels.run_kxlab(
        "exec", "--arch", "arm64", "--timeout", 1, "--", "sleep 999", cwd=tmp_path
    )
    assert completed.returncode == 1
    assert "timed out after 1 s" in completed.stderr


FILE_TRANSFER_TEST = """\
import pytest

@pytest.mark.kxlab_needs("CONFIG_MEMBARRIER")
def test_files(guest, tmp_path):
    (tmp_path / "in").write_bytes(bytes(range(256)) * 40)
    guest.put(tmp_path / "in", "a file")
    guest.run("cat 'a file' 'a file' > twice; echo hello > /dev/kmsg")
    guest.get("twice", tmp_path / "out")
    assert (tmp_path / "out").read_bytes() == bytes(range(256)) * 80
    assert "hello" in guest.dmesg().splitlines()
"""


def test_a_pytest_test_runs_on_all_default_architectures(tmp_path):
    completed = run_pytest(tmp_path, FILE_TRANSFER_TEST, "-n", 2)
    assert completed.returncode == 0
    for arch in DEFAULT_ARCHES:
        assert f"PASSED test_it.py::test_files[{arch}-gcc-lean-base]" in completed.stdout


def test_pytest_runs_both_sides_and_continues_after_a_crash(tmp_path):
    test_source = """
import pytest
def test_crash(guest):
    guest.run("echo '<0>Kernel panic - not syncing: pretend' > /dev/kmsg; sleep 999")
def test_side(guest):
    assert ("kxlab: patched" in guest.dmesg()) == (guest.side == "patched")
def test_status(guest):
    guest.run(["false"])
@pytest.mark.kxlab_needs("CONFIG_BPF_SYSCALL", cpus=64)
def test_needs(guest):
    pass
"""
    patch = kernels.write_patch(tmp_path / "p", BANNER_EDIT)
    completed = run_pytest(tmp_path, test_source, "--kxlab-arch=arm64", f"--kxlab-patch={patch}")
    outcomes = {"crash": "FAILED", "side": "PASSED", "status": "FAILED", "needs": "SKIPPED"}
    for name, outcome in outcomes.items():
        for side in ("base", "patched"):
            assert f"test_{name}[arm64-gcc-lean-{side}] {outcome}" in completed.stdout
    assert "the kernel crashed" in completed.stdout
    assert "needs CONFIG_BPF_SYSCALL, 64 CPUs" in completed.stdout


def test_the_printed_gdb_command_stops_at_the_faulting_load(tmp_path):
    edit = catalogue.inject_null_dereference("X86")
    run = kernels.run_with_edits(tmp_path, edit, options=["--arch", "x86_64", "--check", "boot"])
    [finding] = run.get_target("x86_64").findings
    arguments = shlex.split(finding.lines[-1].removeprefix("debug: kxlab "))
    gdb = kernels.run_kxlab(*arguments, "--ex", "continue", "--ex", "quit")
    assert "READ_ONCE(*kxlab_pointer);" in gdb.stdout
    assert gdb.stdout.count("hit Breakpoint 1, ") == 1
    assert "hit Breakpoint 2, panic" in gdb.stdout
