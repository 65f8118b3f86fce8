"""Reports of runs with object targets, and of findings that several targets share."""

from functools import partial

import pytest
from junitparser import JUnitXml
from msgspec.structs import replace

from kxlab.model.base import Log
from kxlab.model.findings import (
    CheckResult,
    Kind,
    Measurement,
    create_finding,
    create_missing_result,
)
from kxlab.model.measures import Coverage, CoverageLevel
from kxlab.model.result import Target, Verdict
from kxlab.report import compare, cover, html, junit, markdown, terminal
from support.results import HUNKS, create_passing_result, create_target

render_verbose_terminal = partial(terminal.render_report, verbose=True)
RENDERERS = [
    render_verbose_terminal,
    markdown.render_report,
    partial(cover.render_report, verbose=True),
    html.render_report,
]
WARNING = create_finding(
    "compile", "toy", Kind.WARNING, "unused variable n", ("int excerpt;",), Log(replay="make toy")
)


def create_object_target(arch, cc="gcc", **changes):
    coverage = (Coverage(CoverageLevel.BUILT),) * len(HUNKS)
    target = Target(f"{arch}-{cc}-objects", arch, cc, "objects", objects_only=True, bootable=False)
    return replace(target, **{"coverage": coverage, "verdict": Verdict.PASS} | changes)


def create_result(**changes):
    """A passing result, and three object targets that have `changes`."""
    pairs = ("x86_64", "gcc"), ("x86_64", "clang"), ("i386", "gcc")
    object_targets = [create_object_target(arch, cc, **changes) for arch, cc in pairs]
    return create_passing_result(targets=(*create_passing_result().targets, *object_targets))


def render_text(result, render=render_verbose_terminal):
    return " ".join(render(result).replace("`", "").split())


@pytest.mark.parametrize("render", RENDERERS)
def test_object_targets_are_summarised_in_one_line(render):
    text = render_text(create_result(), render)
    assert "Objects compiled on: x86_64 (gcc, clang), i386" in text
    assert "Built as gcc-lean." in text
    assert "all targets: finish_task_switch inlined" in text
    assert "-objects" not in text
    assert "not booted" not in text


def test_unaffected_object_targets_change_no_line():
    result = create_result(unaffected=True, verdict=Verdict.UNAFFECTED)
    assert terminal.render_report(result) == terminal.render_report(create_passing_result())


def test_an_object_target_with_a_missing_result_is_not_listed_as_compiled():
    missing = create_missing_result("compile", "compiler", "no compiler")
    result = create_result(missing_results=(missing,), missing_result_messages=(missing.message,))
    text = render_text(result)
    assert "Objects compiled" not in text
    assert "all object targets: no compiler" in text
    assert text.count("key: compile:compiler") == 1


@pytest.mark.parametrize("render", RENDERERS)
@pytest.mark.parametrize("field", ["findings", "accepted", "advisories"])
def test_a_shared_finding_is_shown_once(render, field):
    text = render_text(create_result(**{field: (WARNING,)}), render)
    assert "check: compile, on objects for x86_64 (gcc, clang), i386" in text
    assert [text.count(part) for part in ("unused", "int excerpt;", "key: compile:toy")] == [1] * 3


def test_junit_has_one_case_for_a_shared_finding_and_fails_each_target():
    result = create_result(findings=(WARNING,), verdict=Verdict.FAIL)
    document = JUnitXml.fromstring(junit.render_report(result).encode())
    failures = {(s.name, case.name): case.result[0] for s in document for case in s if case.result}
    assert [name for _, name in failures] == ["verdict", "finding 1: warning", "verdict", "verdict"]
    assert "(gcc, clang), i386" in failures["x86_64-gcc-objects", "finding 1: warning"].text


def test_compare_lists_a_shared_finding_once():
    text = compare.render_report(create_result(), create_result(findings=(WARNING,)))
    assert "second only: objects for x86_64 (gcc, clang), i386: warning: unused" in text
    assert text.count("unused") == 1


def test_a_shared_key_keeps_each_targets_message():
    targets = tuple(
        create_target(arch, findings=(create_finding("size", "bytes", Kind.SIZE, message),))
        for arch, message in {
            "x86_64": "grew by 1",
            "arm64": "grew by 2",
            "s390x": "grew by 1",
        }.items()
    )
    assert (
        "grew by 1 check: size, on x86_64-gcc-lean, s390x-gcc-lean key: size:bytes "
        "also on arm64-gcc-lean: grew by 2"
    ) in render_text(create_passing_result(targets=targets))


def test_targets_share_the_line_of_an_equal_metric():
    def create_checks(base, patched):
        metrics = Measurement("a.o", base, patched, "bytes"), Measurement("b.o", 8, 9, "bytes")
        return {"compile": CheckResult(metrics=metrics)}

    targets = (
        create_object_target("x86_64", checks=create_checks(1000, 1016)),
        create_object_target("i386", checks=create_checks(None, 900)),
    )
    text = render_text(create_passing_result(targets=targets))
    assert "x86_64-gcc-objects: compile: a.o: 1,016 bytes (base: 1,000)" in text
    assert "i386-gcc-objects: compile: a.o: 900 bytes (base: no figure)" in text
    assert "all targets: compile: b.o: 9 bytes (base: 8)" in text
