import json
import re
from functools import partial
from pathlib import Path

import jsonschema
import msgspec
import pytest
from junitparser import Error, Failure, JUnitXml, Skipped
from msgspec.structs import replace

from kxlab.model import schema
from kxlab.model.base import Outcome, Sides
from kxlab.model.findings import Finding, Kind
from kxlab.model.measures import Hook, HookResult, HookStatus
from kxlab.model.records import Boot, TestResult
from kxlab.model.result import Result, Verdict
from kxlab.report import compare, cover, formatting, html, junit, markdown, size, terminal
from support import results
from support.results import (
    create_equal_sides,
    create_failing_result,
    create_passing_result,
    create_target,
)

render_verbose_terminal = partial(terminal.render_report, verbose=True)
render_verbose_cover = partial(cover.render_report, verbose=True)
RENDERERS = [
    render_verbose_terminal,
    markdown.render_report,
    render_verbose_cover,
    junit.render_report,
    html.render_report,
]


def normalize_text(text):
    return " ".join(text.replace("`", "").split())


def create_smoke_boots(*outcomes):
    return tuple(
        Boot("smoke", outcome, tests=(TestResult("sync_core", outcome),)) for outcome in outcomes
    )


def test_the_report_of_a_switch_patch_fits_40_lines_and_100_columns():
    lines = terminal.render_report(create_passing_result()).splitlines()
    assert lines[0] == "PASS: 5 targets, 2 of 3 hunks built"
    assert "        not compiled: drivers/toy.c:7: needs CONFIG_TOY" in lines
    assert len(lines) <= 40
    assert max(map(len, lines)) <= 100


@pytest.mark.parametrize(
    "expected_text",
    [
        "x86_64 pass 2/2 +300 0 700 (-20.0) 2,400 (-20.0) 3,100 (-6.0)",
        "instructions under emulation, not times",
        "sync_core.switch on arm64, s390x, sparc64: no such hook: the return to user mode",
        "all targets: finish_task_switch inlined into __schedule, schedule_tail",
        "no longer traceable: finish_task_switch",
        "calls saved per switch: x86_64 3.0,",
    ],
)
def test_the_terminal_report_contains_the_expected_text(expected_text):
    assert expected_text in normalize_text(terminal.render_report(create_passing_result()))


@pytest.mark.parametrize("render", RENDERERS)
def test_every_format_has_every_section(render):
    text = normalize_text(render(create_failing_result()))
    for expected_text in (
        "needs CONFIG_TOY",
        "getpid",
        "toy.ko +64",
        "CONFIG_NEW unset",
        "Kconfig dropped: CONFIG_LOST=y",
        "in order to boot: CONFIG_TTY=y",
        "both sides: sparc: fix the build",
        "cannot exist: no back end",
        "warning: unused variable",
        "the table is worth it",
        "base does not build",
        "no result for arm-gcc-lean",
        "the kernel panicked",
        "check: boot, on arm64-gcc-lean",
        "x86_64: finish_task_switch -520, __schedule +480",
        "Kernel panic - not syncing: toy",
    ):
        assert expected_text in text


@pytest.mark.parametrize("render", RENDERERS)
def test_a_run_with_no_targets_still_has_its_verdict(render):
    assert "UNJUDGED" in render(Result(change=create_passing_result().change))


def test_a_finding_shows_its_log_path_and_an_unwrapped_command():
    command = "qemu " + "-device thing " * 20 + "-kernel Image"
    finding = replace(results.PANIC, log=replace(results.PANIC.log, replay=command))
    text = terminal.render_report(
        create_passing_result(targets=(create_target(findings=(finding,)),)), Path("/runs/7")
    )
    assert "log: /runs/7/arm64/smoke.log\n" in text
    assert f" {command}\n" in text


def test_truncation_of_findings_hides_no_other_target():
    findings = tuple(Finding(Kind.WARNING, f"warning {index}") for index in range(500))
    targets = (create_target(findings=findings), create_target("arm64", findings=(results.PANIC,)))
    text = terminal.render_report(create_passing_result(targets=targets))
    assert "the kernel panicked" in text
    assert "and 401 more" in text


def test_colour_changes_no_text():
    colored_text = terminal.render_report(create_failing_result(), color=True)
    assert "\x1b[31mfail\x1b[0m" in colored_text
    assert re.sub(r"\x1b\[[\d;]+m", "", colored_text) == terminal.render_report(
        create_failing_result()
    )


def test_long_target_names_move_columns_below():
    targets = (create_target(), create_target("arm64", id="arm64-clang-defconfig+size+nohz+audit"))
    text = terminal.render_report(create_passing_result(targets=targets))
    assert max(map(len, text.splitlines())) <= 100
    assert "3,100 (-4.0)" in text


def test_a_regressed_hook_shows_its_base_status():
    hook = Hook(
        "h", Sides(HookResult(HookStatus.PROVED, "ran"), HookResult(HookStatus.FAILED, "never ran"))
    )
    text = terminal.render_report(create_passing_result(targets=(create_target(hooks=(hook,)),)))
    assert "h on x86_64: FAILED: never ran (on base: proved)" in text


def test_a_test_that_failed_once_has_not_passed():
    assert (
        formatting.format_pass_count(
            create_target(boots=create_equal_sides(create_smoke_boots(Outcome.FAIL, Outcome.PASS)))
        )
        == "0/1"
    )


def test_a_skipped_test_is_not_counted_and_is_named():
    text = normalize_text(
        render_verbose_terminal(
            create_passing_result(
                targets=(create_target(boots=create_equal_sides(create_smoke_boots(Outcome.SKIP))),)
            )
        )
    )
    assert "1/1" not in text
    assert "x86_64: skipped sync_core" in text


@pytest.mark.parametrize("render", [markdown.render_report, render_verbose_cover])
def test_hunks_are_grouped_by_coverage_level(render):
    text = normalize_text(render(create_passing_result()))
    assert "executed on all targets: lib/tail.c:9" in text
    assert "built on x86_64: arch/x86/hook.h:4" in text


def test_number_formatting():
    assert formatting.format_signed(-0.04, 1) == "0"
    assert formatting.format_percent_change(3_000_000, 3_000_003) == "+0.0001%"
    assert [formatting.format_percent_change(0, 4), formatting.format_percent_change(4, 0)] == [
        "new",
        "gone",
    ]


def test_the_verbose_text_has_base_commit_compilers_and_method():
    text = normalize_text(render_verbose_cover(create_passing_result()))
    for expected_text in (
        "Base commit: " + "ab" * 20,
        "s390x-gcc 12.2.0",
        "config lean",
        "link padding",
    ):
        assert expected_text in text
    assert "3,100 (+2.0)" in text
    assert "smoke.log" not in render_verbose_cover(create_failing_result())


def test_markdown_starts_with_the_verdict_and_collapses_only_details():
    visible_text, _, collapsed_text = markdown.render_report(create_failing_result()).partition(
        "<details>"
    )
    assert visible_text.startswith("## kxlab FAIL")
    assert "the kernel panicked" in visible_text
    assert "toy.ko" in collapsed_text
    assert "Shortened" not in collapsed_text


@pytest.mark.parametrize("limit", [30, 300, 9000, markdown.COMMENT_LIMIT])
def test_markdown_is_truncated_to_its_limit(limit):
    findings = tuple(
        Finding(Kind.WARNING, f"warning {index}", ("é" * 900,) * 9) for index in range(300)
    )
    large_result = create_failing_result()
    large_result = replace(
        large_result,
        summary="s" * 70_000,
        targets=(create_target(findings=findings), *large_result.targets[1:]),
    )
    text = markdown.render_report(large_result, limit)
    assert len(text.encode()) <= limit < 65_536
    assert text.startswith("## kxlab FAIL")
    assert text.count("```") % 2 == 0
    assert text.count("<details>") == text.count("</details>")
    assert ("Shortened" in text) == (limit >= 300)
    assert ("the kernel panicked" in text) == (limit >= 9000)


def get_junit_outcomes(result):
    document = JUnitXml.fromstring(junit.render_report(result).encode())
    return {
        (suite.name, case.name): [type(entry) for entry in case.result]
        for suite in document
        for case in suite
    }


def test_junit_distinguishes_failures_from_missing_results():
    case_outcomes = get_junit_outcomes(create_failing_result())
    assert case_outcomes["kxlab", "verdict"] == [Failure]
    assert case_outcomes["x86_64-gcc-lean", "verdict"] == []
    assert case_outcomes["arm64-gcc-lean", "finding 1: boot"] == [Failure]
    assert case_outcomes["riscv64-gcc-lean", "verdict"] == [Error]
    assert case_outcomes["s390x-gcc-lean", "verdict"] == [Skipped]
    assert not any(get_junit_outcomes(create_passing_result()).values())
    assert get_junit_outcomes(create_passing_result(verdict=Verdict.UNJUDGED))[
        "kxlab", "verdict"
    ] == [Error]


@pytest.mark.parametrize(("base", "status"), [(Outcome.PASS, Failure), (Outcome.FAIL, Skipped)])
def test_junit_blames_a_test_only_if_base_passed_it(base, status):
    boots = Sides(create_smoke_boots(base), create_smoke_boots(Outcome.FAIL, Outcome.FAIL))
    case_outcomes = get_junit_outcomes(
        create_passing_result(targets=(create_target(boots=boots, findings=(results.PANIC,)),))
    )
    assert case_outcomes["x86_64-gcc-lean", "smoke: sync_core"] == [status]
    assert case_outcomes["x86_64-gcc-lean", "smoke: sync_core (attempt 2)"] == [status]


def test_the_published_schema_is_current():
    schema_path = Path(__file__).parents[2] / "docs/result.schema.json"
    assert schema_path.read_text() == schema.render_schema(), (
        f"kxlab report -f schema -o {schema_path}"
    )


def test_the_schema_accepts_a_valid_result_and_rejects_an_invalid_one():
    json_schema, data = (
        json.loads(schema.render_schema()),
        json.loads(msgspec.json.encode(create_failing_result())),
    )
    jsonschema.validate(data, json_schema)
    data["targets"][0]["size"]["bytes"]["base"] = "many"
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(data, json_schema)


def test_size_table():
    text = normalize_text(
        size.render_report(replace(results.create_size(300), image=create_equal_sides(0)), 2)
    )
    assert "code and data 3,000,000 3,000,300 +300 +0.01%" in text
    assert "finish_task_switch 520 0 -520 gone" in text
    assert text.endswith("+480 +32.00% and 1 more")
    assert "boot image" not in text


def test_compare_shows_only_what_differs():
    text = normalize_text(compare.render_report(create_passing_result(), create_failing_result()))
    assert "x86_64-gcc-lean bytes +300 +9,000 +8,700" in text
    assert "arm64-gcc-lean verdict pass fail" in text
    assert "arm64-gcc-lean switch -23.0 -" in text
    assert "second only: arm64-gcc-lean: boot: the kernel panicked" in text
    assert "first only: sparc64-gcc-lean" in text
    assert "x86_64-gcc-lean: the compilers differ" in text
    assert "arm64-gcc-lean bytes" not in text


def test_compare_warns_of_different_bases():
    assert compare.render_report(create_passing_result(), create_passing_result()).startswith(
        "Changes:\n  None"
    )
    rebased = create_passing_result(
        change=replace(create_passing_result().change, base="v6.13", base_id="other")
    )
    assert "the base trees differ: v6.12, then v6.13" in compare.render_report(
        create_passing_result(), rebased
    )
