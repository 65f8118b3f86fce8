"""Output parsing and option validation for user tests, kselftests and KUnit."""

import subprocess
import sys

import pytest

from kxlab.context.job import Job
from kxlab.errors import InputError
from kxlab.guest import tap
from kxlab.model.base import Sides
from kxlab.model.spec import TargetSpec
from kxlab.rootfs import RootSpec
from kxlab.source.store import Source
from kxlab.workloads import requirements
from kxlab.workloads.options import JobOptions


def get_outcomes(results):
    return {result.name: str(result.outcome) for result in results}


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("no TAP at all\n", {}),
        (
            "TAP version 13\n1..3\nok 1 a\nnot ok 2 got 17\nok 3 # SKIP c\n",
            {"t/1": "pass", "t/2": "fail", "t/3": "skip"},
        ),
        ("TAP version 13\n1..2\nok 1 a\nSegmentation fault\n", {"t/1": "pass", "t": "fail"}),
        ("1..2\nok 1 a\n# Totals: pass:1 fail:0\n", {"t/1": "pass", "t/2": "skip"}),
        ("TAP version 13\n1..2\nBail out! no\n", {"t": "fail"}),
        ("not ok 1 # TODO later\n1..1\n", {"t/1": "skip"}),
        (
            "noise\nTAP version 13\n1..1\nnot ok 1 a\nTAP version 13\n1..1\nok 1 a\n",
            {"t/1/1": "fail", "t/2/1": "pass"},
        ),
    ],
)
def test_kselftest_output_is_parsed_per_case(output, expected):
    assert get_outcomes(tap.parse_program_output("t", output)) == expected


KUNIT_LOG = """KTAP version 1
1..1
    KTAP version 1
    # Subtest: s
    1..3
    ok 1 first
random: crng init done
        KTAP version 1
        # Subtest: second
        ok 1 small
    # second: EXPECTATION FAILED at lib/s.c:9
        not ok 2 large
    not ok 2 second
    ok 3 third # SKIP not here
not ok 1 s""".splitlines()


def test_a_kunit_log_is_parsed_per_case():
    results = tap.parse_kunit_log("s", KUNIT_LOG)
    assert get_outcomes(results) == {
        "kunit:s/first": "pass",
        "kunit:s/second": "fail",
        "kunit:s/third": "skip",
    }
    assert "# second: EXPECTATION FAILED at lib/s.c:9" in results[1].output


def test_a_kunit_suite_requires_a_passing_result_line():
    assert tap.parse_kunit_log("other", KUNIT_LOG) == []
    assert get_outcomes(tap.parse_kunit_log("s", KUNIT_LOG[:6])) == {
        "kunit:s/first": "pass",
        "kunit:s": "crash",
    }
    assert get_outcomes(tap.parse_kunit_log("s", [*KUNIT_LOG[:4], "not ok 1 s"])) == {
        "kunit:s": "fail"
    }


def validate_options(**options):
    sources = Sides(Source("", ""), Source("", ""))
    job = Job(TargetSpec("arm64", "gcc", "lean"), sources, (), JobOptions(**options))
    requirements.validate_options(job.options, job.arch)
    job.get_userland_options(source_store=None)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"tests": {"a.c": b" \n"}}, "a.c is empty"),
        ({"tests": {"a.sh": "true".encode("utf-16")}}, "not UTF-8 text"),
        ({"tests": {"notes.txt": b"true"}}, "neither a C file nor a script"),
        ({"tests": {"a.py": b"#!/usr/bin/env python3\r\n"}}, "needs python3, which"),
        ({"tests": {"a b.sh": b"true", "a_b.sh": b"true"}}, "differ only"),
        ({"kselftests": ("../../x",)}, "not the name of a directory"),
        ({"kunit": ("a init=/x",)}, "not the name of a KUnit suite"),
        ({"runner": "virtme-ng", "root": RootSpec("busybox")}, "needs bash and udev"),
    ],
)
def test_invalid_options_are_rejected_before_the_build(options, expected_message):
    with pytest.raises(InputError, match=expected_message):
        validate_options(**options)


def test_the_plugin_does_not_affect_unrelated_pytest_runs(tmp_path):
    (tmp_path / "test_it.py").write_text("""
import sys, pytest
@pytest.fixture
def guest():
    return "user fixture"
def test_it(guest):
    assert guest == "user fixture"
    assert [name for name in sys.modules if name.startswith("kxlab.")] == ["kxlab.pytest_plugin"]
""")
    command = [sys.executable, "-m", "pytest", "-q"]
    completed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "1 passed" in completed.stdout
