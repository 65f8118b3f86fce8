"""The built-in benchmarks on all five architectures, and scripts."""

import pytest

from kxlab.model.result import load_result
from support import kernels
from support.kernels import DEFAULT_ARCHES, SCHED_CORE_PATH

REQUESTED_BENCHMARKS = "switch,switch-tail,syscall,static-key"


@pytest.fixture(scope="module", params=DEFAULT_ARCHES)
def comment_change_target(request, tmp_path_factory):
    edit = (SCHED_CORE_PATH, "Core kernel CPU scheduler code", "The scheduler's core")
    options = ["--bench", REQUESTED_BENCHMARKS, "--arch", request.param]
    run = kernels.run_with_edits(tmp_path_factory.mktemp("reworded"), edit, options=options)
    assert run.status == 0
    return run.get_target(request.param)


def test_base_against_itself_shows_no_difference(comment_change_target):
    for name, result in comment_change_target.bench.items():
        assert result.instructions.base == result.instructions.patched > 0, name
        assert all(figure.base == figure.patched for figure in result.figures.values())
        if simulation := result.simulation:
            assert simulation.kernel.sides.base == simulation.kernel.sides.patched


def test_audit_and_static_key_benchmarks_execute_their_kernel_code(comment_change_target):
    audit_off, audit_on = (
        comment_change_target.bench[name].profile.base for name in ("syscall", "syscall-audit")
    )
    assert "__audit_syscall_exit" in audit_on.functions.keys() - audit_off.functions.keys()
    toggle = comment_change_target.bench["static-key"]
    assert any("jump_label" in name for name in toggle.profile.base.functions)
    assert ("IPIs" in toggle.figures) == (comment_change_target.arch != "sparc64")


def test_coverage_names_the_benchmark_that_ran_config_specific_code(tmp_path):
    anchor = "void __audit_syscall_exit(int success, long return_code)\n{\n"
    edit = ("kernel/auditsc.c", anchor, anchor + '\tasm volatile("nop");\n')
    run = kernels.run_with_edits(tmp_path, edit, options=["--bench", "syscall", "--arch", "x86_64"])
    [coverage] = run.get_target("x86_64").coverage
    assert (run.status, coverage.level) == (0, "executed")
    assert "syscall-audit" in coverage.workloads
    assert "syscall" not in coverage.workloads


def test_a_script_is_counted_and_timed_under_emulation(tmp_path):
    (tmp_path / "list.sh").write_text(
        "# unit: listing\nset -e\n"
        "/kxlab/init --measure 2 sh -c 'ls /proc; ls /proc' >/tmp/out\ngrep -q cpuinfo /tmp/out\n"
        'test -n "$KXLAB_TIMED" || grep -qx 0 /proc/sys/kernel/randomize_va_space\n'
        "KXLAB_BENCH=list-fails /kxlab/init --measure 1 false || test $? = 1\n"
    )
    arguments = ["list.sh", "--timed", "--boots", 3, "--accel", "tcg", "--arch", "x86_64"]
    completed = kernels.run_kxlab("bench", *arguments, "--out", "out", cwd=tmp_path, lean_only=True)
    assert completed.returncode == 0
    target = load_result(tmp_path / "out").targets[0]
    assert [name for name, result in target.bench.items() if result.benchmark] == ["list"]
    simulation = target.bench["list"].simulation
    assert min(simulation.kernel.sides.base.misses + simulation.user.sides.base.misses) > 100
    assert (target.timed["list"].verdict, target.timed["list"].unit) == ("no-result", "listing")
