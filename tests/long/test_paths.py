"""The bench check finds planted instructions in the paths that execute them, and in no other."""

import pytest

from faults import catalogue
from kxlab.model.spec import TargetSpec
from support import kernels
from support.counting import PATH_TARGETS, count_every_path, run_bench_check
from support.kernels import DEFAULT_ARCHES, insert_before

NOPS = catalogue.emit_nops(7)
NOP_EDITS = (
    insert_before("\ttmp = getname(filename);\n\tif (IS_ERR(tmp))\n", NOPS, "fs/open.c"),
    insert_before("\t/* File mapping without ->vm_ops ? */\n", NOPS, "mm/memory.c"),
    insert_before("\tif (k->sa.sa_flags & SA_IMMUTABLE) {\n", NOPS, "kernel/signal.c"),
    insert_before("\t/*\n\t * Reject writing to watch queue pipes", NOPS, "fs/pipe.c"),
    insert_before("\t/*\n\t * Don't allow sharing the root directory", NOPS, "kernel/fork.c"),
)
NOP_PATHS = (
    *("open", "create"),
    *("fault-anonymous", "fault-zero"),
    "sigaction",
    "pipe-write",
    *("fork", "thread-create"),
)

SIGPROCMASK_START = "\t/* Lockless, only current can change ->blocked"
LOOP = '\tfor (int kxlab_i = 0; kxlab_i < 34; kxlab_i++)\n\t\tasm volatile("nop");\n'
# By path: the function that the finding must name, and the edit.
LOOP_EDITS = {
    "open": ("do_sys_openat2", insert_before(NOP_EDITS[0][1], LOOP, "fs/open.c")),
    "sigprocmask": ("sigprocmask", insert_before(SIGPROCMASK_START, LOOP, "kernel/signal.c")),
    "lseek": (
        "ksys_lseek",
        insert_before(
            "\tretval = -EINVAL;\n\tif (whence <= SEEK_MAX) {\n", LOOP, "fs/read_write.c"
        ),
    ),
}
INTERMITTENT_WORK = f"""
	static unsigned int kxlab_call_count;

	if (++kxlab_call_count % 16 == 0)
{catalogue.emit_nops(2000)}
"""
SYSCALL_EXIT_EXAMPLE = kernels.EXAMPLE_SERIES.with_name("inline-syscall-exit")


def get_moved_counts(target):
    assert not target.missing_results
    moved = {name: bench.growth for name, bench in target.bench.items() if bench.growth}
    print(len(target.bench), "counts; moved:", moved, target.notes)
    return moved


@pytest.mark.parametrize("spec", PATH_TARGETS, ids=lambda spec: spec.id)
def test_base_against_itself_moves_no_count(tmp_path, spec):
    for seed, path_count in enumerate((None, 12, 12, 12), 1):
        growth = count_every_path(tmp_path, spec, seed=seed, path_count=path_count)
        assert growth == dict.fromkeys(growth, 0)


@pytest.mark.parametrize("arch", DEFAULT_ARCHES)
def test_seven_nops_add_seven_instructions_to_their_paths(tmp_path, arch):
    target = run_bench_check(tmp_path, TargetSpec(arch), *NOP_EDITS)
    moved = get_moved_counts(target)
    expected = dict.fromkeys((*NOP_PATHS, "switch-pipe"), 7)
    assert {name: moved.get(name) for name in expected} == expected
    # Other paths with page faults execute the edited function, or the one that inlines it.
    for name in moved.keys() - expected.keys():
        functions = target.bench[name].functions
        assert all(function.is_changed for function in functions)
        assert {x.name for x in functions} <= {
            "do_anonymous_page",
            "__handle_mm_fault",
            "copy_process",
        }
    assert not target.findings


def test_a_loop_in_a_system_call_is_a_finding_that_names_the_function(tmp_path):
    edits = [edit for _, edit in LOOP_EDITS.values()]
    target = run_bench_check(tmp_path, TargetSpec("x86_64"), *edits)
    findings = {finding.key: finding for finding in target.findings}
    print(*findings.values(), sep="\n")
    for name, (function, _) in LOOP_EDITS.items():
        assert function in findings[f"bench:{name}"].lines[0]
        assert "changed by the patch" in findings[f"bench:{name}"].lines[0]
    assert set(get_moved_counts(target)) == {*LOOP_EDITS, "create"}
    assert "poll" not in target.bench


def test_work_in_every_sixteenth_call_is_a_finding_without_an_exact_count(tmp_path):
    edit = insert_before(SIGPROCMASK_START, INTERMITTENT_WORK, "kernel/signal.c")
    target = run_bench_check(tmp_path, TargetSpec("x86_64"), edit)
    assert [finding.key for finding in target.findings] == ["bench:sigprocmask"]
    assert not target.bench["sigprocmask"].is_exact


def test_the_syscall_exit_example_moves_only_the_audited_call(tmp_path):
    spec = TargetSpec("x86_64", profile="wide")
    moved = get_moved_counts(run_bench_check(tmp_path, spec, patch=SYSCALL_EXIT_EXAMPLE))
    assert list(moved) == ["syscall-audit"]
    assert moved["syscall-audit"] < 0
