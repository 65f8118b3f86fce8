"""Attribution of a finding to one patch of a series, on a real kernel."""

from faults.catalogue import emit_nops
from support import kernels
from support.kernels import SCHED_CORE_PATH, insert_in_switch, wrap_in_ifdef


def write_series(directory, *edits):
    options = ["--arch", "s390x"]
    for index, edit in enumerate(edits):
        file = kernels.write_patch(directory / f"{index + 1}.patch", edit, after=edits[:index])
        options += ["--patch", file]
    return options


def test_a_series_that_breaks_s390x_and_repairs_it(tmp_path):
    fault = wrap_in_ifdef("S390", "\tno_such_function();\n")
    options = write_series(
        tmp_path,
        insert_in_switch(emit_nops(2)),
        insert_in_switch(fault),
        (SCHED_CORE_PATH, fault, emit_nops(3)),
    )
    assert kernels.run_with_edits(tmp_path, options=options).status == 0

    run = kernels.run_with_edits(tmp_path, options=[*options, "--each-patch"])
    target = run.get_target("s390x")
    assert (run.status, run.finding_kinds, target.missing_result_messages) == (
        1,
        {"s390x": {"build"}},
        (),
    )
    assert all(finding.message.startswith('patch 2 ("2.patch")') for finding in target.findings)
    first, _, third = (step.instructions.get("switch") for step in target.steps)
    assert (round(first.patched - first.base), round(third.patched - third.base)) == (2, 3)


def test_a_crash_that_a_later_patch_repairs_blames_one_patch(tmp_path):
    fault = "\tWARN_ON_ONCE(prev->pid > 1);\n"
    options = write_series(
        tmp_path,
        insert_in_switch(fault),
        insert_in_switch(emit_nops(2)),
        (SCHED_CORE_PATH, fault, ""),
    )
    run = kernels.run_with_edits(tmp_path, options=[*options, "--each-patch"])
    target = run.get_target("s390x")
    assert (run.status, run.finding_kinds, target.missing_result_messages) == (
        1,
        {"s390x": {"boot"}},
        (),
    )
    assert [bool(step.findings) for step in target.steps] == [True, False, False]


def test_blame_names_the_patch_that_causes_a_boot_warning(tmp_path):
    fault = "\tWARN_ON_ONCE(prev->pid > 1);\n"
    options = write_series(tmp_path, insert_in_switch(fault), insert_in_switch(emit_nops(2)))
    options += [*kernels.SKIP_SLOW_CHECKS, "--out", tmp_path / "out"]
    completed = kernels.run_kxlab("blame", *options, cwd=tmp_path, lean_only=True)
    assert completed.returncode == 1
    assert completed.stdout.endswith('Introduced by patch 1 of 2 ("1.patch")\n')
