"""End-to-end runs with a booted target, through the command line, on the fake QEMU."""

import re
from pathlib import Path

import msgspec
import pytest

from kxlab.context.crash_reports import SavedBoot
from kxlab.evaluation.verdict import evaluate_run
from kxlab.model.policy import Policy
from support import fake_qemu, mini
from support.kernels import DEFAULT_ARCHES

STEP = "sync_core.rewrite"
SWITCHES = ("switch", "switch-pipe", "switch-idle", "switch-thread")


@pytest.fixture(scope="module")
def shared_cache(tmp_path_factory):
    """The guest's init and the plugin are compiled once for all tests."""
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def run_change(tmp_path, shared_cache):
    def run_with_changes(changes, *options, base_changes=None, arches=(), env=None):
        tree = fake_qemu.create_repository(tmp_path / "linux", base_changes, arches)
        mini.edit_files(tree, changes)
        env = {"KXLAB_CACHE": str(shared_cache)} | (env or {})
        return fake_qemu.run_change(tmp_path, "--tree", tree, "--base", "HEAD", *options, env=env)

    return run_with_changes


def append_to_core(text):
    return {"kernel/core.c": mini.CORE_SOURCE + text}


def get_messages(run):
    return [finding.message for finding in run.get_target("x86_64").findings]


@pytest.mark.parametrize("arch", DEFAULT_ARCHES)
def test_a_harmless_patch_passes_with_counts_hooks_and_coverage(run_change, arch):
    run = run_change({"kernel/core.c": fake_qemu.add_switch_instructions(7)}, arches=[arch])
    target = run.get_target(arch)
    assert (run.status, target.id) == (0, f"{arch}-gcc-lean")
    for name in SWITCHES:
        counts = target.bench[name].instructions
        assert counts.patched - counts.base == 7
    assert {hook.evidence.patched.status for hook in target.hooks} & {"proved", "guard-only"}
    assert [coverage.level for coverage in target.coverage] == ["executed"]


def test_a_function_is_executed_only_if_an_entry_point_calls_it(run_change):
    body = "(void)\n{\n\tschedule(1);\n}\n"
    changes = append_to_core(f"void unused{body}")
    changes["kernel/main.c"] = f"{mini.MAIN_SOURCE}void on_sync_core_rewrite{body}"
    core, main = run_change(changes).get_target("x86_64").coverage
    assert (core.level, main.level, main.workloads) == ("built", "executed", (STEP,))


@pytest.mark.parametrize(
    ("fault", "kind", "expected_message"),
    [
        (fake_qemu.emit_panic(), "boot", "Kernel panic - not syncing: test"),
        (fake_qemu.emit_panic(STEP, "in a test"), "boot", "not syncing: in a test"),
        (fake_qemu.emit_warning(STEP), "boot", "kernel/core.c:12 schedule+"),
        (fake_qemu.emit_lockdep_report("switch"), "boot", "circular locking dependency"),
        (fake_qemu.emit_soft_lockup(STEP), "boot", "soft lockup"),
        (fake_qemu.emit_failure(STEP), "test", f"{STEP}: wrong result"),
        (fake_qemu.emit_skip(STEP), "test", f"{STEP} passes on base and is now skipped"),
    ],
    ids=["boot-panic", "test-panic", "warn", "lockdep", "soft-lockup", "failure", "skip"],
)
def test_a_fault_in_the_patched_kernel_is_a_finding(run_change, fault, kind, expected_message):
    run = run_change(append_to_core(fault))
    assert (run.status, run.finding_kinds) == (1, {"x86_64": {kind}})
    [message] = get_messages(run)
    assert expected_message in message


def test_a_fault_on_both_sides_is_unjudged(run_change):
    fault = fake_qemu.emit_warning(STEP)
    run = run_change(append_to_core(f"int added;\n{fault}"), base_changes=append_to_core(fault))
    assert (run.status, run.finding_kinds) == (3, {})


def test_a_different_crash_in_the_same_test_is_a_finding(run_change):
    base_changes = append_to_core(fake_qemu.emit_panic(STEP, "first"))
    run = run_change(append_to_core(fake_qemu.emit_panic(STEP, "other")), base_changes=base_changes)
    assert (run.status, get_messages(run)) == (1, ["Kernel panic - not syncing: other"])


def test_a_second_warn_in_the_same_file_is_a_finding(run_change):
    first, second = fake_qemu.emit_warning(STEP), fake_qemu.emit_warning(STEP, "second")
    run = run_change(append_to_core(second + first), base_changes=append_to_core(first))
    [message] = get_messages(run)
    assert (run.status, "second+0x" in message) == (1, True)


def test_instructions_over_the_budget_are_a_finding(run_change):
    run = run_change({"kernel/core.c": fake_qemu.add_switch_instructions(50)})
    assert (run.status, run.finding_kinds) == (1, {"x86_64": {"bench"}})


def test_a_removed_hook_is_a_finding(run_change):
    entry = fake_qemu.ENTRY_SOURCE.replace("\tsync_core();\n", "", 1)
    run = run_change({"arch/x86/entry.c": entry})
    [message] = get_messages(run)
    assert (run.status, message.partition(":")[0]) == (1, "sync_core.switch")


@pytest.fixture
def user_test(tmp_path):
    path = tmp_path / "mine.c"
    path.write_text('#include <stdio.h>\nint main(void) { puts("it ran"); return 0; }\n')
    return path


def test_a_user_test_runs_on_both_sides(run_change, user_test):
    run = run_change(append_to_core("int added;\n"), "--test", user_test)
    assert run.status == 0
    for _, boots in run.get_target("x86_64").boots.items():
        [result] = [test for boot in boots for test in boot.tests if test.name == "test:mine.c"]
        assert result.outcome == "pass"


def test_a_hang_without_output_is_a_finding(run_change, user_test):
    changes = append_to_core(fake_qemu.emit_hang("test:mine.c"))
    run = run_change(changes, "--test", user_test, env={"KXLAB_TEST_PATIENCE": "1"})
    [message] = get_messages(run)
    assert (run.status, message) == (1, "the guest hung: no output for 1 s, in test:mine.c")


def test_an_oops_in_two_tests_is_one_decoded_finding(run_change):
    oops = "\n".join(
        [
            "BUG: kernel NULL pointer dereference, address: 0000000000000020",
            "Oops: Oops: 0000 [#1] PREEMPT SMP",
            "RIP: 0010:on_fault+0x0/0x10",
            "Call Trace:",
            " sys_sched_yield+0x20/0x210",
            " schedule+0x1/0x40",
        ]
    )
    steps = "post_lock_switch.unmap", STEP
    source = fake_qemu.add_switch_instructions(1).replace("\tswitches += SLICE;\n", "")
    source += "void on_fault(void) { schedule(1); }\n"
    for step in steps:
        source += fake_qemu.emit_printk(
            step, f"{oops}\nKernel panic - not syncing: Fatal exception"
        )
    run = run_change({"kernel/core.c": source}, "--check", "boot")
    [finding] = run.get_target("x86_64").findings
    *_, changed, unchanged, in_changed_function, tests, command = finding.lines
    assert re.fullmatch(r"  on_fault\+0x0/0x10 kernel/core.c:\d+  <- changed line", changed)
    assert unchanged == "  sys_sched_yield+0x20/0x210 arch/x86/entry.c:6"
    assert re.fullmatch(r"  schedule\S+ kernel/core.c:\d+  <- changed \w+", in_changed_function)
    assert tests.startswith(f"while running: {steps[0]}")
    path = Path(command.removeprefix("debug: kxlab gdb --replay ").removesuffix(" --unconfined"))
    saved_boot = msgspec.json.decode(path.read_bytes(), type=SavedBoot)
    assert (saved_boot.report.function, saved_boot.plan.name) == ("on_fault", "smoke")


def test_each_of_two_crashes_is_replayed_from_its_own_boot(run_change):
    faults = fake_qemu.emit_panic("post_lock_switch.unmap", "first")
    run = run_change(
        append_to_core(faults + fake_qemu.emit_panic(STEP, "other")), "--check", "boot"
    )
    first_steps = {}
    for path in run.output_directory.glob("*/smoke-*.replay"):
        saved_boot = msgspec.json.decode(path.read_bytes(), type=SavedBoot)
        first_steps[saved_boot.report.test] = saved_boot.plan.steps[0].name
    assert first_steps == {"post_lock_switch.unmap": "machine", STEP: "post_lock_switch.user_copy"}


def test_accepting_a_report_does_not_hide_the_test_that_failed_during_it(run_change):
    faults = fake_qemu.emit_warning(STEP) + fake_qemu.emit_failure(STEP)
    run = run_change(append_to_core(faults), "--check", "boot")
    [finding] = run.get_target("x86_64").findings
    policy = Policy(acceptances={finding.key: "intended"})
    [target] = evaluate_run(msgspec.structs.replace(run.result, policy=policy)).targets
    assert target.missing_result_messages == (f"{STEP}: wrong result",)
