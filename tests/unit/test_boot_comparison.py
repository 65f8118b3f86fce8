"""Which side is responsible for a failure in a boot."""

from pathlib import Path

import pytest

from kxlab.analysis.boot_comparison import Blame, compare_boots, is_settled
from kxlab.guest import splats, tap
from kxlab.model.base import Outcome, Sides
from kxlab.model.records import Boot, Diagnostic, TestResult
from support.diffs import compute_hunks


def create_boot(results, *problems):
    """A boot from `results` such as "a=pass b=fail". A problem is a Diagnostic or its key."""
    pairs = (entry.rpartition("=") for entry in results.split())
    tests = tuple(TestResult(name, Outcome(outcome)) for name, _, outcome in pairs)
    outcomes = {test.outcome for test in tests}
    outcome = Outcome.FAIL if problems or Outcome.FAIL in outcomes else Outcome.PASS
    if outcomes & {Outcome.CRASH, Outcome.NOT_RUN}:
        outcome = Outcome.CRASH
    diagnostics = tuple(
        Diagnostic(problem, problem) if isinstance(problem, str) else problem
        for problem in problems
    )
    return Boot("smoke", outcome, problems=diagnostics, tests=tests)


def get_blames(base, patched, hunks=()):
    """The blame by subject. A single Boot counts as two identical attempts."""
    sides = ((side,) * 2 if isinstance(side, Boot) else tuple(side) for side in (base, patched))
    return {failure.subject: failure.blame for failure in compare_boots(Sides(*sides), hunks)}


def get_blamed_subjects(base, patched, hunks=()):
    blames = get_blames(base, patched, hunks)
    return [subject for subject, blame in blames.items() if blame is Blame.PATCH]


PASSED, FAILED = create_boot("a=pass b=pass"), create_boot("a=fail b=pass")
CRASHED = create_boot("a=crash b=pass", "panic")
BOOT_PANIC = create_boot("a=not-run b=not-run", "panic")


def test_a_failure_is_retried_and_a_flaky_one_reports_its_counts():
    assert is_settled([PASSED], [PASSED], ())
    assert not is_settled([PASSED], [FAILED], ())
    assert not is_settled([FAILED], [PASSED], ())
    assert is_settled([PASSED] * 2, [FAILED] * 2, ())
    assert not is_settled([PASSED] * 2, [FAILED, PASSED], ())
    [flaky] = compare_boots(Sides((PASSED,) * 5, (FAILED, FAILED, PASSED, PASSED, PASSED)), ())
    assert flaky.blame is Blame.FLAKY
    assert "2 of 5 patched boots, 0 of 5 base" in flaky.finding.message


@pytest.mark.parametrize(
    ("patched", "expected"),
    [
        (CRASHED, []),
        (create_boot("a=crash b=fail", "panic"), ["test b"]),
        (create_boot("a=pass b=fail"), ["test b"]),
        (create_boot("a=crash b=pass new=fail", "panic"), ["test new"]),
        (create_boot("a=crash b=skip", "panic"), ["skip b"]),
        (create_boot("a=crash b=pass", "panic", "WARNING"), ["log WARNING"]),
        (create_boot("a=crash b=crash", "panic", "oops in b"), ["log oops in b"]),
        (create_boot("a=crash b=crash", "panic"), ["crash b"]),
        (create_boot("a=crash b=crash", "oops"), ["log oops"]),
        (create_boot("a=crash b=pass", "oops"), ["log oops"]),
        (create_boot("a=pass b=crash", "oops"), ["crash b"]),
        # Base never ran the rest of its crashed test.
        (FAILED, []),
        (create_boot("a=pass a/2=fail b=pass"), []),
        (create_boot("a=pass b=pass", "WARNING"), []),
        # The same crash as on base, in a different test.
        (create_boot("a=pass b=crash", "panic"), []),
    ],
)
def test_a_crash_on_base_matches_only_the_same_crash(patched, expected):
    assert get_blamed_subjects(CRASHED, patched) == expected
    assert expected or Blame.BOTH in get_blames(CRASHED, patched).values()


def test_a_different_crash_is_not_blamed_if_the_crash_of_base_varies():
    base = [CRASHED, create_boot("a=crash b=pass", "oops")]
    assert get_blames(base, create_boot("a=crash b=pass", "BUG"))["log BUG"] is Blame.BOTH


def test_tests_that_base_never_reached_are_not_blamed():
    base = create_boot("a=crash b=not-run", "panic")
    patched = create_boot("a=crash b=fail new=fail", "panic", "WARNING")
    assert set(get_blames(base, patched).values()) == {Blame.BOTH}


@pytest.mark.parametrize(
    ("base", "patched", "expected"),
    [
        (FAILED, PASSED, {"test a": Blame.FIXED}),
        (CRASHED, PASSED, {"log panic": Blame.FIXED}),
        (BOOT_PANIC, PASSED, {"log panic": Blame.FIXED}),
        (BOOT_PANIC, FAILED, {"log panic": Blame.FIXED, "test a": Blame.BOTH}),
        (
            BOOT_PANIC,
            create_boot("a=crash b=crash", "oops"),
            {"log panic": Blame.FIXED, "log oops": Blame.BOTH},
        ),
        ([FAILED, PASSED], PASSED, {"test a": Blame.BASE}),
        (FAILED, create_boot("a=skip b=pass"), {"test a": Blame.BASE}),
        (FAILED, BOOT_PANIC, {"test a": Blame.BASE, "log panic": Blame.PATCH}),
        (FAILED, [PASSED, FAILED], {"test a": Blame.FLAKY}),
        (
            CRASHED,
            create_boot("a=crash b=pass", "oops"),
            {"log panic": Blame.BASE, "log oops": Blame.PATCH},
        ),
    ],
)
def test_a_fix_requires_a_reproducible_failure_that_patched_passes(base, patched, expected):
    assert get_blames(base, patched) == expected


@pytest.mark.parametrize(
    ("patched", "expected"),
    [([PASSED], []), ([FAILED], ["test a"]), ([PASSED, BOOT_PANIC], ["log panic"])],
)
def test_a_plan_that_only_patched_ran_is_never_blamed(patched, expected):
    assert get_blames([], patched) == dict.fromkeys(expected, Blame.BOTH)
    assert is_settled([], patched, ())


def create_kselftest_boot(*titles, program="pass"):
    """A title that starts with "!" is that of a failed case."""
    lines = [f"1..{len(titles)}"]
    for case_number, title in enumerate(titles, 1):
        lines.append(f"{'not ok' if title[0] == '!' else 'ok'} {case_number} {title.lstrip('!')}")
    boot = create_boot(f"machine=pass c:p={program}")
    cases = tap.parse_program_output("c:p", "\n".join(lines))
    return Boot("smoke", boot.outcome, tests=(*boot.tests, *cases))


def create_kunit_boot(*cases):
    lines = [f"    ok {case_number} {case}" for case_number, case in enumerate(cases, 1)]
    results = tap.parse_kunit_log(
        "s", ["    # Subtest: s", f"    1..{len(cases)}", *lines, "ok 1 s"]
    )
    return Boot("smoke", Outcome.PASS, tests=(*create_boot("machine=pass").tests, *results))


@pytest.mark.parametrize(
    ("patched", "expected"),
    [
        (create_kselftest_boot("a", "b"), ["absent c:p/3"]),
        (create_kselftest_boot("a", "c"), ["absent c:p/2"]),
        (create_kselftest_boot("a", "c", "new"), ["absent c:p/2"]),
        (create_kselftest_boot("a", "b", "new"), ["absent c:p/3"]),
        (create_kselftest_boot("a"), ["absent c:p/2", "absent c:p/3"]),
        (create_kselftest_boot("a", "b", "# SKIP"), ["skip c:p/3"]),
        (create_kselftest_boot("a", "b", "!c: EINVAL"), ["test c:p/3"]),
        (create_kselftest_boot("a", "b", program="fail"), ["test c:p", "absent c:p/3"]),
        (create_boot("c:p=skip"), ["skip c:p"]),
        (create_boot("c:other=pass"), ["absent c:p"]),
        (create_kselftest_boot("new", "a", "b", "c"), []),
        (create_kselftest_boot("c", "b", "a"), []),
    ],
)
def test_a_kselftest_case_that_passes_on_base_must_pass_on_patched(patched, expected):
    assert get_blamed_subjects(create_kselftest_boot("a", "b", "c"), patched) == expected


@pytest.mark.parametrize(
    ("patched", "expected"),
    [
        (create_kunit_boot("a"), ["absent kunit:s/b"]),
        (create_kunit_boot("a", "new"), ["absent kunit:s/b"]),
        (create_kunit_boot("a", "b # SKIP no"), ["skip kunit:s/b"]),
        (create_kunit_boot("a", "new", "b"), []),
        (create_boot("machine=not-run kunit:s/a=pass kunit:s=crash", "panic"), ["log panic"]),
    ],
)
def test_a_kunit_case_that_passes_on_base_must_pass_on_patched(patched, expected):
    assert get_blamed_subjects(create_kunit_boot("a", "b"), patched) == expected


def test_a_missing_case_is_blamed_if_its_program_fails_on_both_sides():
    base = create_kselftest_boot("!a", "b", program="fail")
    patched = create_kselftest_boot("!a", program="fail")
    assert get_blamed_subjects(base, patched) == ["absent c:p/2"]


@pytest.mark.parametrize(
    ("base", "patched"),
    [
        (create_kselftest_boot("a", "!b"), create_kselftest_boot("new", "a", "!b")),
        (create_kselftest_boot("pid 31"), create_kselftest_boot("pid 32")),
        ([create_kselftest_boot("xq"), create_kselftest_boot("zk")], create_kselftest_boot("wv")),
        (create_kunit_boot("a", "b # SKIP"), create_kunit_boot("a")),
        ([create_kunit_boot("a", "b"), create_kunit_boot("a")], create_kunit_boot("a")),
    ],
)
def test_a_case_that_is_renumbered_or_unstable_on_base_is_not_blamed(base, patched):
    assert get_blamed_subjects(base, patched) == []


@pytest.mark.parametrize("create_suite_boot", [create_kselftest_boot, create_kunit_boot])
def test_the_diff_distinguishes_a_rename_from_a_replacement(create_suite_boot):
    source = "TEST(read_empty)\n{\n\tfd = open(path);\n\tASSERT_EQ(0, read(fd));\n}\n"
    renamed, replaced = source.replace("empty", "eof"), "TEST(read_eof)\n{\n\tsync();\n}\n"
    base, patched = create_suite_boot("a", "read_empty"), create_suite_boot("a", "read_eof")
    assert not get_blamed_subjects(base, patched, compute_hunks({"t.c": source}, {"t.c": renamed}))
    assert get_blamed_subjects(base, patched, compute_hunks({"t.c": source}, {"t.c": replaced}))


def test_a_renamed_program_keeps_its_cases():
    hunks = compute_hunks({"Makefile": "PROGS += old\n"}, {"Makefile": "PROGS += new\n"})
    base = create_boot("c:old=pass c:old/1=pass c:old/2=pass")
    patched = create_boot("c:new=pass c:new/1=pass")
    assert get_blamed_subjects(base, patched, hunks) == ["absent c:old/2"]


WARN_LOG = (Path(__file__).parent / "spine" / "logs" / "riscv64-warn.log").read_text()
WARN_SYMBOL = "schedule_tail+0x56/0xaa"
WARN_HEADLINE = f"WARNING: CPU: 0 PID: 37 at {WARN_SYMBOL}"


def parse_reports(*logs):
    return splats.find_splats(
        [line.partition("] ")[2] for log in logs for line in log.splitlines()]
    )


def create_warning_boot(*symbols, lines=()):
    """The saved WARN at each symbol. With `lines`, as CONFIG_DEBUG_BUGVERBOSE prints it."""
    logs = [
        WARN_LOG.replace(WARN_SYMBOL, symbol).replace("schedule_tail", symbol.partition("+")[0])
        for symbol in symbols
    ]
    for index, line in enumerate(lines):
        logs[index] = logs[index].replace("PID: 37 at", f"PID: 37 at core.c:{line}")
    return create_boot("a=pass", *parse_reports(*logs))


SOURCE = "void first(void)\n{\n\tWARN_ON(a);\n}\n\nvoid second(void)\n{\n\tWARN_ON(b);\n}\n"
IN_FIRST, IN_SECOND = "first+0x8/0x20", "second+0x8/0x20"


def compute_source_hunks(patched_source):
    return compute_hunks({"core.c": SOURCE}, {"core.c": patched_source})


@pytest.mark.parametrize("has_lines", [True, False])
def test_different_warns_in_one_file_do_not_match(has_lines):
    base = create_warning_boot(IN_FIRST, lines=[3] * has_lines)
    for patched in (
        create_warning_boot(IN_SECOND, lines=[8] * has_lines),
        create_warning_boot(IN_FIRST, IN_SECOND, lines=[3, 8] * has_lines),
    ):
        [subject] = get_blamed_subjects(base, patched)
        assert subject.endswith(" in second")


@pytest.mark.parametrize("has_lines", [True, False])
def test_a_second_warn_in_one_function_is_blamed(has_lines):
    hunks = compute_source_hunks(SOURCE.replace("(a);\n", "(a);\n\tWARN_ON(c);\n"))
    base = create_warning_boot(IN_FIRST, lines=[3] * has_lines)
    patched = create_warning_boot(IN_FIRST, "first+0x18/0x30", lines=[3, 4] * has_lines)
    assert len(get_blamed_subjects(base, patched, hunks)) == 1


@pytest.mark.parametrize("has_lines", [True, False])
@pytest.mark.parametrize(
    ("patched_source", "symbols", "line"),
    [
        pytest.param("int a;\n" + SOURCE, ["first+0xc/0x40"], 4, id="shifted"),
        pytest.param(SOURCE.replace("first", "other"), ["other+0x8/0x20"], 3, id="renamed"),
        pytest.param(f"inline {SOURCE}", ["f+0x8/0x20", "g.isra.0+0x4/0x20"], 3, id="inlined"),
        pytest.param(SOURCE + "\n", ["ret_from_exception_end+0x4/0x40"], 3, id="in-caller"),
    ],
)
def test_a_warn_that_only_moved_is_not_blamed(patched_source, symbols, line, has_lines):
    base = create_warning_boot(IN_FIRST, lines=[3] * has_lines)
    patched = create_warning_boot(*symbols, lines=[line] * len(symbols) * has_lines)
    blames = get_blames(base, patched, compute_source_hunks(patched_source))
    assert list(blames.values()) == [Blame.BOTH]


def test_equal_oops_messages_in_different_functions_are_different_crashes():
    oops = WARN_LOG.replace(WARN_HEADLINE, "Oops [#1]")
    base = create_boot("a=crash", *parse_reports(oops), "panic")
    patched = create_boot("a=crash", *parse_reports(oops.replace("schedule_tail", "f")), "panic")
    assert get_blamed_subjects(base, base) == []
    assert get_blamed_subjects(base, patched) == ["log Oops [#] in f"]


def test_a_test_that_fails_during_a_new_report_is_its_consequence():
    warning = Diagnostic("WARNING", "WARNING", test="a", other_tests=("b",))
    base = create_boot("a=pass b=pass c=pass")
    assert get_blames(base, create_boot("a=fail b=fail c=fail", warning)) == {
        "log WARNING": Blame.PATCH,
        "test a": Blame.REPORT,
        "test b": Blame.REPORT,
        "test c": Blame.PATCH,
    }


def test_a_report_that_base_has_too_explains_no_failure():
    warning = Diagnostic("WARNING", "WARNING", test="a")
    base, patched = create_boot("a=pass", warning), create_boot("a=fail", warning)
    assert get_blamed_subjects(base, patched) == ["test a"]


def test_hangs_in_several_tests_are_one_finding():
    hangs = (Diagnostic(f"SILENT in {name}", f"hung, in {name}", test=name) for name in "ab")
    patched = create_boot("a=crash b=crash", *hangs)
    [failure] = compare_boots(Sides((PASSED,) * 2, (patched,) * 2), ())
    assert (failure.subject, failure.finding.message) == ("log SILENT", "hung, in a, b")
