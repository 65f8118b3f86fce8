"""A failure that the target branch has too does not block, and hides no new one."""

import pytest

from kxlab.gate import jobs
from support import fake_qemu, mini

ERROR_SOURCE = "int value = undeclared;\n"
MAKEFILE = {"kernel/Makefile": "obj-y += broken.o main.o core.o\n"}


@pytest.fixture
def evaluate_change(github, tmp_path):
    """Return the gate's result for `changes` on the bootable tree plus `base_files`."""

    def run_shard(base_files, changes, checks):
        tree = fake_qemu.create_repository(tmp_path / "linux", MAKEFILE | base_files)
        mini.commit_changes(tree, changes)
        options = "--tree", tree, "--base", "HEAD~", "--check", checks, "--jobs", "1"
        run = fake_qemu.run_change(tmp_path, *options)
        (tmp_path / "shards").mkdir()
        run.output_directory.rename(tmp_path / "shards/x86_64")
        return run.status, jobs.evaluate_shards(tmp_path / "shards", tmp_path / "verdict")

    return run_shard


def test_a_build_error_of_the_branch_blocks_only_a_plain_run(evaluate_change):
    changes = {"kernel/core.c": mini.CORE_SOURCE + "int added;\n"}
    status, result = evaluate_change({"kernel/broken.c": ERROR_SOURCE}, changes, "size,boot")
    assert (status, result.verdict) == (3, "pass")
    assert "target branch" in result.targets[0].accepted_missing_results[0].reason


def test_a_new_error_in_a_later_file_fails(evaluate_change):
    changes = {"include/linux/sched.h": "int schedule(int next);\n#define SLICE removed\n"}
    _, result = evaluate_change({"kernel/broken.c": ERROR_SOURCE}, changes, "size")
    assert result.verdict == "fail"
    assert all("removed" in finding.message for finding in result.targets[0].findings)


def test_an_error_that_a_fix_may_reveal_is_neither_blamed_nor_accepted(evaluate_change):
    main_source = mini.MAIN_SOURCE + "int absent(void);\nint call(void) { return absent(); }\n"
    base_files = {"kernel/broken.c": ERROR_SOURCE, "kernel/main.c": main_source}
    _, result = evaluate_change(base_files, {"kernel/broken.c": "int value;\n"}, "size")
    assert result.verdict == "unjudged"


def test_a_crash_of_the_branch_does_not_block(evaluate_change):
    changes = {"kernel/core.c": mini.CORE_SOURCE + "int added;\n"}
    status, result = evaluate_change({"kernel/broken.c": fake_qemu.emit_panic()}, changes, "boot")
    assert (status, result.verdict) == (3, "pass")


def test_a_crash_that_an_unbuildable_branch_cannot_show_blocks(evaluate_change):
    changes = {"kernel/broken.c": fake_qemu.emit_panic()}
    _, result = evaluate_change({"kernel/broken.c": ERROR_SOURCE}, changes, "boot")
    assert result.verdict == "unjudged"
