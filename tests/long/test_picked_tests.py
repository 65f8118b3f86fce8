"""The tests check finds the tree's own tests of a change, with no option."""

import pytest

from support import kernels

OPTIONS = ["--check", "tests", "--arch", "x86_64"]


@pytest.mark.parametrize(
    ("edit", "failed_test"),
    [
        pytest.param(
            ("lib/cmdline.c", "if (**str == '-')", "if (**str == '+')"),
            "kunit:cmdline/",
            id="kunit-in-the-wide-config",
        ),
        pytest.param(
            ("lib/linear_ranges.c", "r->max_sel - r->min_sel + 1;", "r->max_sel - r->min_sel;"),
            "kunit:linear-ranges-test/",
            id="kunit-outside-the-wide-config",
        ),
        pytest.param(
            (
                "fs/eventfd.c",
                "\tflags |= O_RDWR;\n",
                "\tflags = (flags & ~O_NONBLOCK) | O_RDWR;\n",
            ),
            "filesystems/eventfd:eventfd_test/",
            id="kselftest",
        ),
    ],
)
def test_a_broken_function_fails_the_test_that_covers_it(tmp_path, edit, failed_test):
    run = kernels.run_with_edits(tmp_path, edit, options=OPTIONS)
    [target] = run.result.targets
    assert (run.status, target.id) == (1, "x86_64-gcc-wide")
    assert any(finding.message.startswith(failed_test) for finding in target.findings)
    assert not target.missing_results


def test_a_correct_change_passes_the_suite_that_executes_it(tmp_path):
    edit = "lib/linear_ranges.c", "r->min_sel + 1;", "READ_ONCE(r->min_sel) + 1;"
    run = kernels.run_with_edits(tmp_path, edit, options=OPTIONS)
    [target] = run.result.targets
    assert (run.status, target.checks["tests"].status) == (0, "pass")
    assert run.result.hunks_executed == 1


def test_a_change_without_tests_builds_no_kernel(tmp_path):
    edit = kernels.insert_in_switch("\tbarrier();\n")
    run = kernels.run_with_edits(tmp_path, edit, options=OPTIONS)
    [target] = run.result.targets
    assert (run.status, target.checks["tests"].status) == (0, "not-reached")
    assert "building" not in run.stderr
