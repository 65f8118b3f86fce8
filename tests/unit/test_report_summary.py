"""What the terminal and the cover letter show by default, for a run of the default size."""

import pytest
from msgspec.structs import replace

from kxlab.cli.runs import render_terminal_report
from kxlab.model.base import Log, Sides
from kxlab.model.change import Change
from kxlab.model.findings import CheckResult, CheckStatus, Kind, Measurement, create_finding
from kxlab.model.measures import CodeDiff, Coverage, CoverageLevel, FunctionChange, HookStatus
from kxlab.model.result import Result, Target, Verdict
from kxlab.report import cover, terminal
from support import results
from support.results import ARCHES, create_bench, create_equal_sides

CHECKS = ("compile", "series", "boot", "size", "bench", "syscalls", "sanitize", "tests")
DRIVER_HUNK = results.HUNKS[2]
BUILT = Coverage(CoverageLevel.BUILT, "no booted kernel has the device")
VERSION_LINES = {
    "gcc": "aarch64-linux-gnu-gcc-12 (Debian 12.2.0-14) 12.2.0",
    "clang": "Debian clang version 22.1.0 (1~deb12u1)",
}
WARNING = create_finding(
    "compile",
    "toy",
    Kind.WARNING,
    "n is unused",
    tuple(f"frame {index}" for index in range(30)),
    Log(replay="make toy"),
    path="drivers/toy.c",
    line=8,
    commit='patch 2 ("toy: count")',
)


def create_kernel_target(arch, profile="lean", **changes):
    """It has the driver built in. Its counts shift by a fraction, as after any change of layout."""
    statuses = dict.fromkeys(CHECKS[2:], CheckStatus.NOT_REACHED)
    statuses |= dict.fromkeys(("compile", "size"), CheckStatus.PASS)
    function = FunctionChange("probe", Sides(8, 16), create_equal_sides(".text"), ("toy_init",))
    target = results.create_target(
        arch,
        id=f"{arch}-gcc-{profile}",
        profile=profile,
        bench={"switch": create_bench(700.0, 700.2), "getpid": create_bench(90.0, 90.0)},
        code=CodeDiff((function,)),
        coverage=(BUILT,),
        checks={name: CheckResult(status=status) for name, status in statuses.items()},
    )
    return replace(target, **changes)


def create_object_target(arch, cc, **changes):
    metrics = (Measurement("drivers/net/ethernet/vendor/toy/toy_main.o", 1000, 1016, "bytes"),)
    target = Target(
        f"{arch}-{cc}-objects",
        arch,
        cc,
        "objects",
        objects_only=True,
        compiler=VERSION_LINES[cc],
        coverage=(BUILT,),
        checks={"compile": CheckResult(metrics=metrics), "series": CheckResult()},
        verdict=Verdict.PASS,
    )
    return replace(target, **changes)


def create_driver_result(kernel_changes=None, object_changes=None, **changes):
    kernels = [(arch, "lean") for arch in ARCHES]
    kernels += [("x86_64", "wide"), ("s390x", "wide"), ("x86_64", "wide+sanitize")]
    objects = [(arch, "gcc") for arch in (*ARCHES, "i386", "arm")]
    objects += [("x86_64", "clang"), ("arm64", "clang")]
    change = Change(
        'abababababab ("Linux 6.12.7")',
        "b",
        "p",
        "6.12.7",
        "ab" * 20,
        ("toy: probe", "toy: count"),
        hunks=(DRIVER_HUNK,),
        patched_kernel="6.12.8-rc1",
        head_commit="cd" * 20,
    )
    result = Result(
        verdict=Verdict.PASS,
        summary="17 targets passed; 1 of 1 hunks built, 0 ran",
        checks=CHECKS,
        hunks_built=1,
        hunks_total=1,
        coverage=(BUILT,),
        kxlab="0.2.0",
        change=change,
        targets=(
            *(create_kernel_target(*pair, **kernel_changes or {}) for pair in kernels),
            *(create_object_target(*pair, **object_changes or {}) for pair in objects),
        ),
    )
    return replace(result, **changes)


def list_remarks(count):
    return tuple(
        replace(WARNING, key=f"compile:{index}", message=f"remark {index} " + "long " * 40)
        for index in range(count)
    )


def normalize_text(text):
    return " ".join(text.split())


@pytest.mark.parametrize("remark_count", [0, 1, 50])
def test_a_good_driver_patch_gets_15_lines_and_none_about_the_switch(tmp_path, remark_count):
    remarks = list_remarks(remark_count)
    notes = tuple(remark.message for remark in remarks)
    result = create_driver_result({"notes": notes}, {"fixes": remarks, "advisories": remarks})
    text = render_terminal_report(result, tmp_path, verbose=False, color=False)
    lines = text.splitlines()
    assert len(lines) <= 15
    assert max(map(len, lines)) <= 100
    assert lines[0].startswith("PASS: 17 targets passed")
    assert lines[1].startswith("Ready to send")
    assert not [word for word in ("switch", "hook", "sync_core") if word in text.lower()]
    assert [sum(f" {name}: " in line for line in lines) for name in CHECKS] == [1] * len(CHECKS)
    assert "1 of 1 compiled, 0 ran" in text
    assert ("fails before, passes after" in text) == ("Advisories" in text) == bool(remarks)


def test_the_summary_has_the_figures_and_why_a_hunk_did_not_run():
    text = normalize_text(terminal.render_report(create_driver_result()))
    assert "code and data -100 to +300 bytes" in text
    assert "toy_main.o +16 bytes" in text
    assert "did not run: drivers/toy.c:7: no booted kernel has the device" in text


def test_a_note_on_the_change_is_never_truncated():
    result = create_driver_result(object_changes={"fixes": list_remarks(5)})
    result = replace(result, change=replace(result.change, notes=("hunk 1 applied in remove",)))
    assert "hunk 1 applied in remove" in terminal.render_report(result)


def test_a_checks_note_is_in_the_summary():
    result = create_driver_result({"notes": ("the toy suite did not run",)})
    assert "Notes:  all targets: the toy suite did not run" in terminal.render_report(result)


def test_verbose_adds_the_rest():
    text = normalize_text(terminal.render_report(create_driver_result(), verbose=True))
    for expected in ("x86_64-gcc-wide pass", "700 (+0.2)", "sync_core.switch", "probe inlined"):
        assert expected in text


def test_a_changed_count_comes_forward():
    for name, other_name in (("switch", "getpid"), ("getpid", "switch")):
        bench = {name: create_bench(700.0, 703.0), other_name: create_bench(90.0, 90.0)}
        result = create_driver_result({"bench": bench})
        text = terminal.render_report(result)
        assert "700 (+3.0)" in text
        assert other_name not in text
        assert "Hooks" not in text
        assert f"    {name}: x86_64 +3, arm64 +3" in cover.render_report(result)


def test_a_change_to_code_of_the_switch_comes_forward_with_equal_counts():
    text = terminal.render_report(create_driver_result({"code": results.create_target().code}))
    assert all(title in text for title in ("Targets:", "Hooks:", "Code:"))


def test_a_hook_comes_forward_if_the_patch_names_it_or_its_status_changes():
    result = create_driver_result()
    hunk = replace(DRIVER_HUNK, lines=("+\tsync_core_before_usermode();",))
    named_result = replace(result, change=replace(result.change, hunks=(hunk,)))
    [hook] = result.targets[0].hooks
    evidence = replace(hook.evidence, base=replace(hook.evidence.base, status=HookStatus.FAILED))
    changed_result = create_driver_result({"hooks": (replace(hook, evidence=evidence),)})
    assert "Hooks:" in terminal.render_report(named_result)
    assert "Hooks:" in terminal.render_report(changed_result)


def test_a_failure_has_its_parts_in_order_and_its_finding_once():
    changes = {"findings": (WARNING,), "fixes": (replace(WARNING, message="old oops"),)}
    kernel_changes = changes | {"findings": (replace(WARNING, commit=""),)}
    result = create_driver_result(kernel_changes, changes, verdict=Verdict.FAIL)
    text = terminal.render_report(result)
    parts = (
        "FAIL: ",
        "Do not send it yet",
        "  drivers/toy.c:8: n is unused\n",
        "| frame 0\n",
        "| frame 29\n",
        'commit: patch 2 ("toy: count")',
        "key: compile:toy",
        "make toy",
        "(fails before, passes after): drivers/toy.c:8: old oops",
        "compile: pass",
        "1 of 1 compiled",
    )
    offsets = [text.index(part) for part in parts]
    assert offsets == sorted(offsets)
    assert text.count("n is unused") == 1
    assert "kxlab blame" not in text


@pytest.mark.parametrize(
    ("changes", "expected_text"),
    [
        ({"provisional": True}, "Run without --quick"),
        ({"skipped_checks": ("boot",)}, "Run the checks that were left out"),
        ({"verdict": Verdict.UNJUDGED}, "Not decided"),
        (
            {"verdict": Verdict.FAIL, "kernel_changes": {"findings": (results.PANIC,)}},
            "kxlab blame",
        ),
    ],
)
def test_only_a_complete_pass_is_ready_to_send(changes, expected_text):
    text = normalize_text(terminal.render_report(create_driver_result(**changes)))
    assert expected_text in text
    assert "Ready to send" not in text


def test_the_cover_letter_names_both_sides_and_what_was_done():
    text = cover.render_report(create_driver_result())
    assert len(text.splitlines()) <= 15
    assert "switch" not in text
    for expected in (
        "Base: Linux 6.12.7, commit abababababab",
        "Patched: Linux 6.12.8-rc1, commit cdcdcdcdcdcd, base plus 2 patches",
        "sparc64, i386, arm, with gcc 12.2.0, clang 22.1.0",
        "Booted: x86_64, arm64, riscv64, s390x, sparc64; config lean, wide, wide+sanitize; QEMU",
        "compile, series, size: pass; boot, bench, syscalls, sanitize, tests: not reached",
        "x86_64 +300, arm64 +200",
    ):
        assert expected in normalize_text(text)


def test_the_cover_letter_has_15_lines_whatever_the_result():
    remarks = list_remarks(50)
    changes = dict.fromkeys(("findings", "accepted", "fixes"), remarks)
    changes["bench"] = {f"path{index}": create_bench(700.0, 600.0) for index in range(20)}
    result = create_driver_result(changes | {"missing_result_messages": ("no KVM",)})
    lines = cover.render_report(result).splitlines()
    assert len(lines) == 15
    assert max(map(len, lines)) <= 72
    for label in ("Finding", "No result", "Accepted", "Fails before", "Built", "Booted"):
        assert any(line.startswith(f"  {label}") for line in lines)
