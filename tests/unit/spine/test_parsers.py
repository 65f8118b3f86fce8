"""The console, KTAP and warning parsers, on logs of real kernels and on seeded random input."""

import os
import re
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kxlab.build import logs
from kxlab.guest import splats, tap
from kxlab.guest.console import Console

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=60)


def read_saved_log(name):
    return (Path(__file__).parent / "logs" / name).read_text().splitlines()


SMOKE = read_saved_log("s390x-smoke.log")
KTAP_RECORD_INDEXES = [
    index for index, line in enumerate(SMOKE) if re.search("ktap: (?!KTAP|# [>+])", line)
]
SPLATS = [
    "WARNING: CPU: 0 PID: 1 at kernel/sched/core.c:5210 finish_task_switch+0x1c/0x2a0",
    "BUG: scheduling while atomic: init/1/0x00000002",
    "kernel BUG at mm/slub.c:553!",
    "Oops: general protection fault: 0000 [#1] PREEMPT SMP",
    "Internal error: Oops: 0000000096000004 [#1] PREEMPT SMP",
    "illegal operation: 0001 ilc:1 [#1] PREEMPT SMP",
    "Unable to handle kernel NULL pointer dereference",
    "WARNING: possible circular locking dependency detected",
    "rcu: INFO: rcu_preempt self-detected stall on CPU",
    "watchdog: BUG: soft lockup - CPU#0 stuck for 22s! [init:1]",
    "watchdog: Watchdog detected hard LOCKUP on cpu 1",
    "INFO: task init:1 blocked for more than 120 seconds.",
    "note: init[1] exited with preempt_count 1",
    "Kernel panic - not syncing: Attempted to kill init! exitcode=0x0000000b",
]
one_line = st.text(st.characters(codec="utf-8", exclude_characters="\n"))
any_index = st.integers(0, len(SMOKE))


def parse_console(lines, reference_log=SMOKE):
    text = "\n".join(reference_log)
    started_tests, count = (
        re.findall(r"ktap: # run (\S+)", text),
        re.findall(r"ktap: 1\.\.(\d+)", text),
    )
    console = Console(started_tests + ["not begun"] * (int(count[0]) - len(started_tests)))
    for line in lines:
        console.parse_line(line)
    return console


def is_clean(console):
    tests_pass = all(test.outcome in ("pass", "skip") for test in console.results)
    return console.ended and tests_pass and not console.find_problems()


def insert_lines(index, *lines):
    return [*SMOKE[:index], *lines, *SMOKE[index:]]


@pytest.mark.parametrize("name", ["s390x-smoke.log", "sparc64-smoke.log"])
def test_a_real_clean_boot_is_parsed_as_clean(name):
    console = parse_console((f"{line}\r" for line in read_saved_log(name)), read_saved_log(name))
    assert is_clean(console)
    assert [test.name for test in console.results] == console.planned_tests != []
    assert "stext" in console.facts


def test_a_real_warning_fails_a_boot_whose_tests_all_pass():
    console = parse_console(read_saved_log("riscv64-warn.log"), read_saved_log("riscv64-warn.log"))
    [problem] = console.find_problems()
    assert (console.ended, console.crashed) == (True, False)
    assert problem.message.startswith("WARNING: CPU: 0")
    assert any("[<" in line and "+0x" in line for line in problem.lines), "no call trace"


def test_a_real_panic_leaves_its_test_without_a_result():
    console = parse_console(
        read_saved_log("sparc64-panic.log"), read_saved_log("sparc64-panic.log")
    )
    assert [problem.message for problem in console.find_problems()] == [
        "Kernel panic - not syncing: kxlab test"
    ]
    assert (console.ended, console.crashed) == (False, True)
    assert console.running_test == console.planned_tests[len(console.results)]


@pytest.mark.parametrize("index", KTAP_RECORD_INDEXES)
def test_a_record_that_is_lost_repeated_or_last_is_never_clean(index):
    assert not is_clean(parse_console(SMOKE[:index] + SMOKE[index + 1 :]))
    assert not is_clean(parse_console(insert_lines(index, SMOKE[index])))
    assert not is_clean(parse_console(SMOKE[:index]))


@seeded
@given(any_index, one_line)
def test_kernel_messages_between_records_change_no_result(index, text):
    console = parse_console(insert_lines(index, f"[    1.000000] driver: {text}"))
    assert (console.ended, console.results) == (True, parse_console(SMOKE).results)


@seeded
@given(any_index, st.sampled_from(SPLATS), st.sampled_from(["", "[  1.5] ", "[ 1.5][   T12] "]))
def test_a_splat_is_detected_at_any_index(index, splat, timestamp):
    assert [
        problem.message
        for problem in parse_console(insert_lines(index, timestamp + splat)).find_problems()
    ] == [splat]


@pytest.mark.parametrize("splat", SPLATS)
def test_a_splat_key_ignores_numbers_and_is_unique(splat):
    renumbered_splat = re.sub(r"(?<=[1-9])\d", "7", splat)
    keys = {splats.find_splats([line])[0].key for line in [*SPLATS, renumbered_splat]}
    assert len(keys) == len(SPLATS)


def test_a_taint_reveals_a_warning_that_the_console_lost():
    assert not is_clean(parse_console(line.replace("tainted=0", "tainted=512") for line in SMOKE))


@seeded
@given(st.binary() | st.sampled_from([*SPLATS, "] ktap: ok 1 a", "\\x41"]).map(str.encode))
def test_output_round_trips_and_is_not_parsed_as_records(data):
    text = "".join(chr(b) if 32 <= b < 127 and b != ord("\\") else f"\\x{b:02x}" for b in data)
    records = ["1..1", "# run a", f"# + {text}", "not ok 1 a # exit 1", "# end tainted=0"]
    lines = [f"[ 1.0] ktap: {record}" for record in records]
    console = parse_console(lines, lines)
    assert (console.outputs["a"], console.find_problems()) == (data, [])
    assert [test.outcome for test in console.results] == ["fail"]


@seeded
@given(
    st.lists(
        one_line | one_line.map("ktap: ".__add__) | st.sampled_from(SMOKE[KTAP_RECORD_INDEXES[0] :])
    )
)
def test_random_input_is_never_a_clean_boot(lines):
    assert not is_clean(parse_console(lines[: len(KTAP_RECORD_INDEXES) - 1]))


RESULTS = {"pass": "ok {} a", "fail": "not ok {} a", "skip": "ok {} a # SKIP why"}
cases = st.lists(st.tuples(st.sampled_from(list(RESULTS)), st.text("ok 1.#\ufffd")), min_size=1)


def format_tap(results):
    """A plan, and for each case a comment and its result."""
    pairs = ((f"# {text}", RESULTS[kind].format(n)) for n, (kind, text) in enumerate(results, 1))
    return [f"1..{len(results)}", *(line for pair in pairs for line in pair)]


@seeded
@given(cases)
def test_tap_and_kunit_parsers_return_each_result_and_ignore_comments(results):
    expected, lines = [kind for kind, _ in results], format_tap(results)
    assert [test.outcome for test in tap.parse_program_output("p", "\n".join(lines))] == expected
    log = [*(f"    {line}" for line in ("# Subtest: s", *lines)), "ok 1 s"]
    assert [test.outcome for test in tap.parse_kunit_log("s", log)] == expected


@seeded
@given(cases, st.data())
def test_truncated_tap_is_never_clean(results, data):
    lines = format_tap(results)
    lines = lines[: data.draw(st.integers(1, len(lines) - 1))]
    assert tap.parse_program_output("p", "\n".join(lines))[-1].outcome == "fail"
    log = [f"    {line}" for line in ("# Subtest: s", *lines)]
    assert tap.parse_kunit_log("s", log)[-1].outcome == "crash"


def test_real_warnings_belong_to_their_make_target():
    log = "\n".join(read_saved_log("sparc64-build.log"))
    warnings = [
        (make_target, warning)
        for make_target, output in logs.split_by_target(log)
        for warning in logs.parse_warnings(output)
    ]
    assert len(warnings) == log.count(": warning: ") > 0
    assert all(make_target and warning.message in log for make_target, warning in warnings)


def test_every_error_is_recorded_with_its_location(tmp_path):
    source = "".join(f"int f{n}(void) {{ return missing{n}; }}\n" for n in range(1, 26))
    (tmp_path / "a.c").write_text(source)
    command = ["x86_64-linux-gnu-gcc", "-fsyntax-only", "./a.c"]
    env = os.environ | {"LC_ALL": "C"}
    log = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True).stderr
    locations = [(error.path, error.line, error.function) for error in logs.parse_errors(log)]
    assert locations == [("a.c", n, f"f{n}") for n in range(1, 26)]


@seeded
@given(st.text())
def test_a_failed_build_always_has_a_reason(log):
    assert logs.parse_errors(log)


@pytest.mark.parametrize(
    ("line", "is_host_fault"),
    [
        ("gcc: fatal error: Killed signal terminated program cc1", True),
        ("clang: error: unable to execute command: Killed", True),
        ("make[3]: *** [scripts/Makefile.build:229: a.o] Error 137", True),
        ("ld: final link failed: No space left on device", True),
        ("make[3]: *** [scripts/Makefile.build:229: a.o] Error 1", False),
        ('   12 |  pr_err("Cannot allocate memory");', False),
    ],
)
def test_host_faults_are_distinguished_from_build_errors(line, is_host_fault):
    assert bool(logs.find_host_fault(f"  CC      a.o\n{line}\n")) == is_host_fault
