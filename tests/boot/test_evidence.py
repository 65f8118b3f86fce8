"""Hook verification and coverage from the QEMU plugin, for faults that smoke tests miss."""

from faults import catalogue
from support import kernels
from support.kernels import (
    DEFAULT_ARCHES,
    SCHED_CORE_PATH,
    insert_before,
    insert_in_switch,
    wrap_in_ifdef,
)


def test_a_dropped_call_to_sync_core_fails_where_an_instruction_serialises(tmp_path):
    run = kernels.run_with_edits(tmp_path, catalogue.SYNC_CORE_NOT_CALLED)
    assert run.finding_kinds == {"x86_64": {"test"}, "riscv64": {"test"}}
    hook_results = run.get_hook_result("x86_64", "sync_core.switch")
    assert (hook_results.base.status, hook_results.patched.status) == ("proved", "failed")


def test_a_skipped_membarrier_ipi_fails_wherever_there_is_a_second_cpu(tmp_path):
    run = kernels.run_with_edits(tmp_path, catalogue.MEMBARRIER_IPI_SKIPPED)
    assert run.finding_kinds == {arch: {"test"} for arch in DEFAULT_ARCHES if arch != "sparc64"}


def test_a_dropped_call_to_the_post_lock_hook_fails_where_there_is_one(tmp_path):
    run = kernels.run_with_edits(
        tmp_path, catalogue.HOOK_NOT_CALLED, options=["--arch", "arm64,sparc64"]
    )
    assert run.finding_kinds == {"sparc64": {"test"}}


def test_hooks_that_are_renamed_and_moved_out_of_line_still_pass(tmp_path):
    run = kernels.run_with_edits(
        tmp_path, *catalogue.REFACTOR, options=["--accept-growth", "a test"]
    )
    assert (run.status, run.finding_kinds) == (0, {})
    hook_statuses = {
        (target.arch, hook.name): hook.evidence.patched.status
        for target in run.result.targets
        for hook in target.hooks
        if hook.evidence.patched.status != "absent"
    }
    assert hook_statuses == {
        **{(arch, "sync_core.ipi"): "proved" for arch in DEFAULT_ARCHES[:4]},
        ("x86_64", "sync_core.switch"): "proved",
        ("riscv64", "sync_core.switch"): "proved",
        ("riscv64", "sync_core.deferred"): "proved",
        ("s390x", "finish_arch_post_lock_switch"): "proved",
        ("sparc64", "finish_arch_post_lock_switch"): "guard-only",
    }
    [tail] = [f for f in run.get_target("x86_64").code.functions if f.name == "finish_task_switch"]
    assert "serialise_if_asked" in tail.calls_gained


def test_a_driver_that_is_not_configured_is_compiled_as_an_object(tmp_path):
    driver = "drivers/net/ethernet/intel/e1000/e1000_main.c"
    edit = insert_before('#include "e1000.h"\n', "#define KXLAB 1\n", driver)
    options = ["--arch", "arm64", "--cc", "gcc"]
    run = kernels.run_with_edits(tmp_path, edit, options=options, compile_objects=True)
    assert run.status == 0
    assert {target.id: target.verdict for target in run.result.targets} == {
        "arm64-gcc-lean": "unaffected",
        "arm64-gcc-objects": "pass",
        "arm-gcc-objects": "pass",
    }
    assert "1 of 1 hunks built" in run.result.summary
    [coverage] = run.get_target("arm64").coverage
    assert coverage.level == "not-built"
    assert "CONFIG_E1000" in coverage.reason


def test_each_kind_of_hunk_gets_its_coverage_level(tmp_path):
    idle_exit = "\tBUG_ON(cpu_online(smp_processor_id()));\n"
    edits = {
        "unused macro": insert_before("#define CREATE_TRACE_POINTS\n", "#define KXLAB_UNUSED 1\n"),
        "used macro": insert_before(
            "static inline void prepare_task(", "#define KXLAB_NOP() nop()\n"
        ),
        "macro use": insert_in_switch("\tKXLAB_NOP();\n"),
        "other option": insert_before(
            "\tcalculate_sigpending();\n", wrap_in_ifdef("KASAN", "\tnop();\n")
        ),
        "signature": (
            SCHED_CORE_PATH,
            "static void __sched notrace __schedule(",
            "static noinline void notrace __schedule(",
        ),
        "never run": insert_before(
            '\tif (oops_in_progress)\n\t\treturn;\n\n\tprintk(KERN_ERR "BUG: sch', "\tnop();\n"
        ),
        "hotplug": insert_before(idle_exit, "\tnop();\n"),
    }
    run = kernels.run_with_edits(tmp_path, *edits.values(), options=["--arch", "arm64"])
    assert (run.status, run.finding_kinds) == (0, {})
    assert run.result.hunks_total - run.result.hunks_built == 2

    def get_coverage(text):
        pairs = zip(run.result.change.hunks, run.get_target("arm64").coverage, strict=True)
        [matching_coverage] = [
            coverage for hunk, coverage in pairs if text in "\n".join(hunk.lines)
        ]
        return matching_coverage

    assert get_coverage("KXLAB_UNUSED").level == "not-built"
    assert get_coverage("#define KXLAB_NOP").level == "executed"
    assert get_coverage("CONFIG_KASAN").level == "not-built"
    assert "CONFIG_KASAN" in get_coverage("CONFIG_KASAN").reason
    assert get_coverage("+static noinline void notrace").level == "executed"
    assert get_coverage("oops_in_progress").level == "built"
    assert get_coverage("BUG_ON(cpu_online").workloads == ("post_lock_switch.cpu_hotplug",)


def test_a_32_bit_fix_is_no_code_change_on_64_bits_beside_a_hunk_that_executes(tmp_path):
    statement = "\trq->clock += delta;\n"
    cast = SCHED_CORE_PATH, statement, statement.replace("+= delta", "+= (long)delta")
    dead_branch = insert_before(
        "\tcalculate_sigpending();\n",
        "\tif (BITS_PER_LONG == 32)\n\t\tWARN_ON(READ_ONCE(prev->on_cpu));\n",
    )
    # All three hunks are in one object, and the added lines shift every later __LINE__.
    nop = insert_before("\tfire_sched_in_preempt_notifiers(current);\n", "\tnop();\n")
    run = kernels.run_with_edits(
        tmp_path, cast, nop, dead_branch, options=["--arch", "arm64,sparc64"]
    )
    for arch in ("arm64", "sparc64"):
        assert [
            (coverage.level, coverage.reason) for coverage in run.get_target(arch).coverage
        ] == [
            ("built", "no code change on this target"),
            ("executed", ""),
            ("built", "no code change on this target"),
        ]
