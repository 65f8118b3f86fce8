"""`syscalls` on a lean kernel. tests/long/test_system_calls.py has the wide ones."""

import subprocess

import pytest

from support import kernels

# dup3 ignores its flag. The call itself returns what it should.
IGNORED_FLAG_EDIT = (
    "fs/file.c",
    "\treturn do_dup2(files, file, newfd, flags);\n",
    "\treturn do_dup2(files, file, newfd, 0);\n",
)


@pytest.fixture(scope="module")
def faulty_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("syscalls")
    options = ["--check", "syscalls", "--arch", "x86_64"]
    return kernels.run_with_edits(directory, IGNORED_FLAG_EDIT, options=options, lean_only=True)


def test_a_later_query_shows_an_ignored_flag(faulty_run):
    [target] = faulty_run.result.targets
    assert (faulty_run.status, target.id) == (1, "x86_64-gcc-lean")
    assert faulty_run.result.hunks_executed == 1
    assert {str(finding.kind) for finding in target.findings} == {"syscall"}
    assert "syscalls:fcntl" in [finding.key for finding in target.findings]


def test_a_finding_has_a_short_program_that_compiles(faulty_run, tmp_path):
    [finding] = [x for x in faulty_run.result.targets[0].findings if x.key == "syscalls:fcntl"]
    assert len(finding.lines) <= 8
    assert any("dup3(" in line and "O_CLOEXEC" in line for line in finding.lines)
    source = faulty_run.output_directory / finding.log.path
    subprocess.run(
        ["x86_64-linux-gnu-gcc", "-static", source, "-o", tmp_path / "program"], check=True
    )
