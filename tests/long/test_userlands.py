"""Other root filesystems, virtme-ng, kselftest and KUnit, on real kernels."""

import os
import shutil
from pathlib import Path

import pytest

from kxlab.guest.plan import SMOKE_STEPS
from kxlab.model.base import Outcome
from kxlab.rootfs import RootSpec
from support import kernels
from support.kernels import DEFAULT_ARCHES
from support.roots import get_debian_environment, prepare_rootfs

NOP_EDIT = kernels.insert_in_switch('\tbarrier();\n\tasm volatile("nop");\n')
# With the same options, all these runs share one more build of each base.
USERLAND_OPTIONS = [
    "--runner",
    "virtme-ng",
    "--kselftest",
    "membarrier",
    "--kunit",
    "list-kunit-test",
]
LIST_TEST = "lib/list-test.c"
MEMBARRIER_TEST = "tools/testing/selftests/membarrier/membarrier_test_single_thread.c"


def run_userland_tests(directory, arch, *edits, extra_options=()):
    env = {**os.environ, **get_debian_environment(arch)}
    return kernels.run_with_edits(
        directory, *edits, options=["--arch", arch, *USERLAND_OPTIONS, *extra_options], env=env
    )


def find_boot(target, name, side="patched"):
    return next(boot for boot in getattr(target.boots, side) if boot.name == name)


def get_passed_tests(boot):
    return {test.name for test in boot.tests if test.outcome is Outcome.PASS}


def test_the_smoke_tests_and_a_script_pass_on_a_busybox_cpio(tmp_path):
    for arch in DEFAULT_ARCHES:
        shutil.copyfile(
            prepare_rootfs(RootSpec("busybox"), arch=arch).cpio, tmp_path / f"{arch}.cpio"
        )
    (tmp_path / "root.sh").write_bytes(b"\xef\xbb\xbfset -e\r\nbusybox echo $KXLAB_ARCH\r\n")
    (tmp_path / "uapi.c").write_text(
        "#include <linux/version.h>\nint main(void) { return LINUX_VERSION_PATCHLEVEL != 12; }\n"
    )
    options = ["--rootfs", "{arch}.cpio", "--test", "root.sh", "--test", "uapi.c"]
    run = kernels.run_with_edits(tmp_path, NOP_EDIT, options=options)
    assert run.status == 0
    for arch in DEFAULT_ARCHES:
        assert "post_lock_switch.address_spaces" in get_passed_tests(
            find_boot(run.get_target(arch), "smoke")
        )
        _, script, program = find_boot(run.get_target(arch), "tests").tests
        assert (script.output, program.outcome) == ((arch,), Outcome.PASS)


@pytest.mark.parametrize("arch", DEFAULT_ARCHES)
def test_virtme_ng_membarrier_and_kunit(tmp_path, arch):
    run = run_userland_tests(tmp_path, arch, NOP_EDIT)
    assert run.status == 0
    target = run.get_target(arch)
    for side in ("base", "patched"):
        assert get_passed_tests(find_boot(target, "kselftest-membarrier", side)) >= {
            f"membarrier:membarrier_test_{kind}_thread/1" for kind in ("single", "multi")
        }
        suite = find_boot(target, "kunit-list-kunit-test", side)
        assert "kunit:list-kunit-test/list_test_list_add" in get_passed_tests(suite)
        if arch != "sparc64":
            smoke = find_boot(target, "virtme-ng", side)
            assert smoke.runner.startswith("virtme-ng ")
            assert get_passed_tests(smoke) >= {step.name for step in SMOKE_STEPS}
    assert (arch == "sparc64") == any("ran under QEMU" in note for note in target.notes)


def test_rseq_and_futex(tmp_path):
    run = run_userland_tests(
        tmp_path, "x86_64", NOP_EDIT, extra_options=["--kselftest", "rseq,futex"]
    )
    assert run.status == 0
    target = run.get_target("x86_64")
    assert {"rseq:basic_test", "rseq:param_test"} <= get_passed_tests(
        find_boot(target, "kselftest-rseq")
    )
    assert {"futex:futex_wait/3", "futex:run.sh/1/1"} <= get_passed_tests(
        find_boot(target, "kselftest-futex")
    )


def test_under_virtme_ng_the_host_is_read_only_and_has_no_home(tmp_path):
    (tmp_path / "mounts.sh").write_text(f"""set -ex
        test -x /usr/bin/make
        test -z "$(ls -A {Path.home()})"
        test ! -e {tmp_path}
        touch /tmp/scratch
        if touch /kxlab/scratch; then exit 1; fi
        grep ' / 9p ro' /proc/mounts
    """)
    run = run_userland_tests(
        tmp_path,
        os.uname().machine.replace("aarch64", "arm64"),
        NOP_EDIT,
        extra_options=["--test", "mounts.sh"],
    )
    assert run.status == 0
    [target] = run.kernel_targets
    assert "test:mounts.sh" in get_passed_tests(find_boot(target, "tests"))


def inject_under_virtme_ng(statement):
    """Return an edit that executes `statement` only under virtme-ng, when init starts a test."""
    condition = 'strstr(saved_command_line, "virtme") && !strcmp(current->comm, "init")'
    condition += " && current->pid > 1"
    code = f"\tif ({condition}) {{\n\t\t{statement}\n\t}}\n"
    return kernels.insert_before("\tcalculate_sigpending();\n", code)


def read_command_lines():
    for file in Path("/proc").glob("[0-9]*/cmdline"):
        try:
            yield file.read_bytes()
        except OSError:
            continue


@pytest.mark.parametrize(
    ("statement", "expected_message"),
    [
        ('panic("kxlab test");', "Kernel panic - not syncing: kxlab test"),
        ("set_current_state(TASK_UNINTERRUPTIBLE);\n\t\tschedule();", "the guest hung"),
    ],
    ids=["panic", "hang"],
)
def test_a_fault_under_virtme_ng_is_a_boot_finding(tmp_path, statement, expected_message):
    tag = f"kxlab.test={os.urandom(4).hex()}"
    run = run_userland_tests(
        tmp_path, "x86_64", inject_under_virtme_ng(statement), extra_options=["--append", tag]
    )
    assert (run.status, run.finding_kinds) == (1, {"x86_64": {"boot"}})
    for finding in run.get_target("x86_64").findings:
        assert expected_message in finding.message
        assert "virtme.commands.run" in finding.log.replay
        assert tag in finding.log.replay
    assert not [line for line in read_command_lines() if tag.encode() in line]


def test_failures_inside_suites_are_named(tmp_path):
    test_anchor = "static void list_test_list_add(struct kunit *test)\n{\n"
    kunit_edit = LIST_TEST, test_anchor, test_anchor + '\tKUNIT_FAIL(test, "kxlab test");\n'
    syscall_anchor = "SYSCALL_DEFINE3(membarrier, int, cmd, unsigned int, flags, int, cpu_id)\n{\n"
    membarrier_edit = (
        "kernel/sched/membarrier.c",
        syscall_anchor,
        syscall_anchor + "\tif (cmd == -1)\n\t\treturn 0;\n",
    )
    run = run_userland_tests(tmp_path, "x86_64", kunit_edit, membarrier_edit)
    assert (run.status, run.finding_kinds) == (1, {"x86_64": {"test"}})
    names = {finding.message.partition(": ")[0] for finding in run.get_target("x86_64").findings}
    assert "kunit:list-kunit-test/list_test_list_add" in names
    assert "membarrier:membarrier_test_single_thread" in names


def test_a_kselftest_that_no_longer_compiles_is_a_build_finding(tmp_path):
    typo_edit = kernels.insert_before(
        "\tksft_print_header();\n", "\tkxlab_typo++;\n", MEMBARRIER_TEST
    )
    run = run_userland_tests(tmp_path, "x86_64", NOP_EDIT, typo_edit)
    assert (run.status, run.finding_kinds) == (1, {"x86_64": {"build"}})
    assert "kselftest membarrier no longer compiles" in run.get_target("x86_64").findings[0].message


def test_a_suite_that_runs_no_test_is_unjudged(tmp_path):
    rename_edit = LIST_TEST, '.name = "list-kunit-test"', '.name = "renamed"'
    run = run_userland_tests(tmp_path, "x86_64", NOP_EDIT, rename_edit)
    assert run.status == 3
    assert "list-kunit-test ran no test" in run.get_target("x86_64").missing_result_messages[0]
