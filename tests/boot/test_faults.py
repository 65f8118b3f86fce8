"""Each check fails on a real faulty kernel, and only on the affected architecture."""

import re
import subprocess

import pytest

from faults import catalogue
from support import kernels
from support.kernels import DEFAULT_ARCHES

ARM64_GCC_OPTIONS = ("--arch", "arm64", "--cc", "gcc")
FAULTS = {
    "build error": (
        catalogue.inject_build_error("S390"),
        "s390x",
        "build",
        "kxlab_no_such_variable",
    ),
    "warning": (catalogue.inject_compiler_warning("SPARC64"), "sparc64", "warning", "kxlab_unused"),
    "panic": (catalogue.inject_panic("SPARC64"), "sparc64", "boot", "Kernel panic"),
    "WARN": (catalogue.inject_warn_on("RISCV"), "riscv64", "boot", "WARNING"),
    # If QEMU schedules the other CPU, RCU reports a stall before the idle timeout expires.
    "hang": (catalogue.inject_hang("ARM64"), "arm64", "boot", "hung|detected stalls"),
    "size jump": (catalogue.inject_size_growth("X86"), "x86_64", "size", "kxlab_table"),
    "slower switch": (catalogue.inject_slowdown("ARM64"), "arm64", "bench", "finish_task_switch"),
    "preempt count": (catalogue.inject_preempt_imbalance("X86"), "x86_64", "boot", "atomic"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_fails_only_its_architecture(tmp_path, name):
    edit, arch, kind, expected_pattern = FAULTS[name]
    # To keep CI short, most faults run on only one unaffected architecture.
    arches = DEFAULT_ARCHES if kind == "size" else (arch, "x86_64" if arch == "arm64" else "arm64")
    options = ["--arch", ",".join(arches), "--cc", "gcc"]
    # Every check reports a failed build, but only `compile` compares warnings.
    run_edits = kernels.run_without_object_targets if kind == "warning" else kernels.run_with_edits
    run = run_edits(tmp_path, edit, options=options)
    assert run.status == 1
    # With preemption left off, page faults kill processes, also in tests that give no report.
    other_kinds = {"test"} if name == "preempt count" else set()
    assert {key: kinds - other_kinds for key, kinds in run.finding_kinds.items()} == {arch: {kind}}
    assert all(run.get_target(other).verdict == "pass" for other in arches if other != arch)
    findings = run.get_target(arch).findings
    finding_lines = (line for finding in findings for line in (finding.message, *finding.lines))
    assert re.search(expected_pattern, "\n".join(finding_lines))
    assert re.search(expected_pattern, run.stdout)
    if name in ("panic", "WARN"):
        [finding] = findings
        assert finding.lines[-1].startswith("debug: kxlab gdb --replay ")
    if name == "WARN":
        assert re.search(r"schedule_tail\S+ kernel/sched/core.c:\d+  <- changed line", run.stdout)
    if log := findings[0].log:
        assert (run.output_directory / log.path).stat().st_size
        assert log.replay


def test_a_base_that_does_not_build_is_unjudged(tmp_path):
    fault_edit = catalogue.inject_build_error("ARM64")
    prereq = kernels.write_patch(tmp_path / "broken.patch", fault_edit)
    patch = kernels.write_patch(
        tmp_path / "good.patch", catalogue.inject_size_growth("X86"), after=[fault_edit]
    )
    run = kernels.run_with_edits(
        tmp_path, options=["--arch", "arm64", "--prereq", prereq, "--patch", patch]
    )
    assert (run.status, run.finding_kinds) == (3, {})
    assert "base does not build" in run.get_target("arm64").missing_result_messages
    assert "kxlab_no_such_variable" in run.get_target("arm64").known[0].message


def test_a_kernel_warning_on_both_sides_is_unjudged(tmp_path):
    fault_edit = catalogue.inject_warn_on("ARM64")
    prereq = kernels.write_patch(tmp_path / "broken.patch", fault_edit)
    patch = kernels.write_patch(
        tmp_path / "good.patch",
        kernels.insert_in_switch(catalogue.emit_nops(1)),
        after=[fault_edit],
    )
    run = kernels.run_with_edits(
        tmp_path, options=["--arch", "arm64", "--prereq", prereq, "--patch", patch]
    )
    assert (run.status, run.finding_kinds) == (3, {})
    assert any("WARNING" in message for message in run.get_target("arm64").missing_result_messages)


def test_the_printed_command_replays_a_failed_boot(tmp_path):
    run = kernels.run_with_edits(
        tmp_path, catalogue.inject_panic("ARM64"), options=["--arch", "arm64"]
    )
    replay_command = run.get_target("arm64").findings[0].log.replay
    script = (
        f"timeout --foreground 60 {replay_command} </dev/null"
        " | { grep -m1 'Kernel panic'; kill 0; }"
    )
    completed = subprocess.run(["setsid", "-w", "sh", "-c", script], capture_output=True, text=True)
    assert "kxlab test" in completed.stdout


def test_a_warning_that_needs_w1_is_found(tmp_path):
    edit = kernels.insert_before(
        "#define CREATE_TRACE_POINTS\n", "static const int kxlab_unused = 1;\n"
    )
    run = kernels.run_without_object_targets(tmp_path, edit, options=ARM64_GCC_OPTIONS)
    assert run.finding_kinds == {"arm64": {"warning"}}
    assert "W=1" in run.get_target("arm64").findings[0].message


def test_an_inlined_export_may_refer_only_to_exports(tmp_path):
    run = kernels.run_without_object_targets(
        tmp_path, *catalogue.INLINE_NEEDS_EXPORT, options=ARM64_GCC_OPTIONS
    )
    assert run.finding_kinds == {"arm64": {"build"}}
    assert "cannot link to nr_running" in run.get_target("arm64").findings[0].message
