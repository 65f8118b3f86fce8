"""--test with C files, which need only the lean kernels and the built-in rootfs."""

from kxlab.model.base import Outcome
from support import kernels

# Only a user's test calls getsid(), and each of these arguments triggers one fault.
GETSID_ANCHOR = (
    "SYSCALL_DEFINE1(getsid, pid_t, pid)\n{\n"
    "\tstruct task_struct *p;\n\tstruct pid *sid;\n\tint retval;\n"
)
FAULT_EDIT = (
    "kernel/sys.c",
    GETSID_ANCHOR,
    GETSID_ANCHOR
    + '\n\tif (pid == -1)\n\t\tpanic("kxlab test");\n\tif (pid == -2)\n\t\treturn 0;\n',
)


def write_getsid_test(directory, name, pid):
    file = directory / name
    file.write_text(f"#include <unistd.h>\r\nint main(void) {{ return getsid({pid}) != -1; }}\r\n")
    return "--test", file


def test_a_guest_crash_fails_only_the_test_that_caused_it(tmp_path):
    pids = {"a.c": -1, "b.c": -1, "c.c": -1, "wrong answer.c": -2, "fine.c": -3}
    test_options = [
        argument
        for name, pid in pids.items()
        for argument in write_getsid_test(tmp_path, name, pid)
    ]
    run = kernels.run_with_edits(tmp_path, FAULT_EDIT, options=["--arch", "arm64", *test_options])
    assert run.status == 1
    target = run.get_target("arm64")
    boots = [boot for boot in target.boots.patched if boot.name == "tests"]
    assert len(boots) > 1
    assert {test.name: test.outcome for test in boots[0].tests} == {
        "machine": Outcome.PASS,
        "test:a.c": Outcome.CRASH,
        "test:b.c": Outcome.CRASH,
        "test:c.c": Outcome.CRASH,
        "test:wrong_answer.c": Outcome.FAIL,
        "test:fine.c": Outcome.PASS,
    }
    assert {(str(finding.kind), finding.message) for finding in target.findings} == {
        ("boot", "Kernel panic - not syncing: kxlab test"),
        ("test", "test:wrong_answer.c: exit 1"),
    }
    [panic] = [finding for finding in target.findings if finding.kind == "boot"]
    assert "while running: test:a.c, test:b.c, test:c.c" in panic.lines


def test_a_test_that_compiles_on_neither_side_is_unjudged(tmp_path):
    (tmp_path / "typo.c").write_text("int main(void) { return kxlab_typo; }\n")
    options = ["--arch", "arm64", "--test", "typo.c", *write_getsid_test(tmp_path, "fine.c", -3)]
    run = kernels.run_with_edits(tmp_path, FAULT_EDIT, options=options)
    target = run.get_target("arm64")
    assert (run.status, target.findings) == (3, ())
    [message] = target.missing_result_messages
    assert "typo.c compiles on neither side" in message
    assert "kxlab_typo" in message
    assert target.boots.patched[-1].tests[-1].name == "test:fine.c"
