"""Faults in headers, each of which rebuilds most of a kernel."""

import pytest

from faults import catalogue
from support import kernels
from support.kernels import DEFAULT_ARCHES


def test_the_serialising_instruction_removed(tmp_path):
    run = kernels.run_with_edits(
        tmp_path, catalogue.X86_INSTRUCTION_REMOVED, catalogue.RISCV_INSTRUCTION_REMOVED
    )
    assert run.finding_kinds == {"x86_64": {"test"}, "riscv64": {"test"}}
    assert all(
        run.get_hook_result(arch, "sync_core.switch").patched.status == "failed"
        for arch in run.finding_kinds
    )


def test_riscv_prepare_sync_core_cmd_emptied(tmp_path):
    run = kernels.run_with_edits(tmp_path, catalogue.RISCV_PREPARE_EMPTIED)
    assert run.finding_kinds == {"riscv64": {"test"}}
    [finding] = run.get_target("riscv64").findings
    assert finding.message.startswith("sync_core.deferred")


@pytest.mark.parametrize(
    ("arch", "edit"), [("s390x", catalogue.S390_HOOK_EMPTIED), ("arm", catalogue.ARM_HOOK_EMPTIED)]
)
def test_the_post_lock_hook_emptied(tmp_path, arch, edit):
    run = kernels.run_with_edits(tmp_path, edit, options=["--arch", "all,arm"])
    assert run.finding_kinds.keys() == {arch}
    assert run.finding_kinds[arch] <= {"boot", "test"}
    assert all(
        run.get_target(other).verdict == "unaffected" for other in DEFAULT_ARCHES if other != arch
    )


def test_a_header_that_breaks_modules_fails_the_build(tmp_path):
    run = kernels.run_without_object_targets(tmp_path, catalogue.HEADER_BREAKS_MODULES)
    assert (run.status, run.finding_kinds) == (1, {"x86_64": {"build"}})
    assert "module code" in run.get_target("x86_64").findings[0].message
    assert all(run.get_target(arch).verdict == "unaffected" for arch in DEFAULT_ARCHES[1:])
