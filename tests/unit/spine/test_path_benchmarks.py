"""Whole runs of the bench check, on a miniature kernel with three paths."""

import pytest

from support import fake_qemu, mini

PATHS_FILE = "kernel/paths.c"
FIXES_TAG = 'Fixes: 0123456789ab ("Add a bug")'


def define_paths(open_nops=0, stat_nops=0, repeat_count=1, extra=""):
    """`open` takes about 2,000 instructions, and `stat` and `close` about 100."""

    def emit_nops(count):
        return f'\tasm volatile(".rept {count}\\nnop\\n.endr");\n'

    return (
        f"int repeat_count = {repeat_count};\n"
        f"static inline __attribute__((always_inline)) void check_access(void)\n"
        f"{{\n{emit_nops(1000 + open_nops)}}}\n"
        f"__attribute__((noinline)) void do_open(void)\n{{\n\tcheck_access();\n}}\n"
        f"void path_open(void)\n{{\n\tdo_open();\n{emit_nops(1000)}}}\n"
        f"void path_stat(void)\n{{\n{emit_nops(100 + stat_nops)}}}\n"
        f"void path_close(void)\n{{\n{emit_nops(100)}}}\n{extra}"
    )


@pytest.fixture(scope="module")
def shared_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def run_commits(tmp_path, shared_cache):
    """Commits each (message, text of PATHS_FILE, (path, text)...), and runs the bench check."""

    def run_series(*commits, budget=""):
        base_files = {
            PATHS_FILE: define_paths(),
            "kernel/Makefile": mini.KERNEL_MAKEFILE + "obj-y += paths.o\n",
            "kxlab.toml": fake_qemu.get_files()["kxlab.toml"] + f"[budget]\n{budget}\n",
        }
        tree = fake_qemu.create_repository(tmp_path / "linux", base_files)
        for message, text, *other_changes in commits:
            changes = {PATHS_FILE: text} | dict(other_changes)
            mini.commit_changes(tree, changes, f"Change a path\n\n{message}")
        options = "--tree", tree, "--base", f"HEAD~{len(commits)}", "--check", "bench"
        run = fake_qemu.run_change(tmp_path, *options, env={"KXLAB_CACHE": str(shared_cache)})
        targets = {target.profile: target for target in run.result.targets}
        return run, targets["lean"], targets["wide"]

    return run_series


def list_keys(findings):
    return [finding.key for finding in findings]


def test_only_a_path_that_executes_the_change_runs_and_its_finding_names_the_function(run_commits):
    run, lean, wide = run_commits(("", define_paths(open_nops=100)))
    assert run.status == 1
    assert {name: bench.growth for name, bench in wide.bench.items()} == {"open": 100}
    assert {"switch", "open"} <= lean.bench.keys()
    [finding] = lean.findings
    assert finding.key == "bench:open"
    assert finding.lines == ("do_open +100.0 (changed by the patch, inlines check_access)",)


def test_changed_data_runs_every_path_and_a_gain_is_reported(run_commits):
    run, _, wide = run_commits(("", define_paths(stat_nops=-30, repeat_count=2)))
    assert run.status == 0
    growth = {name: bench.growth for name, bench in wide.bench.items()}
    assert growth == {"open": 0, "stat": -30, "close": 0}
    assert "path_stat -30.0 (changed by the patch)" in " ".join(run.stdout.split())


def test_code_that_never_runs_boots_no_path(run_commits):
    run, lean, wide = run_commits(("", define_paths(extra="void unused(void)\n{\n}\n")))
    assert (run.status, wide.bench, lean.plans) == (0, {}, ("count",))
    assert wide.checks["bench"].status == "not-reached"


def test_a_fix_gets_an_advisory_unless_the_path_has_a_budget(run_commits):
    commit = FIXES_TAG, define_paths(open_nops=100, stat_nops=100)
    _, lean, _ = run_commits(commit, budget="instructions.stat = 50")
    assert list_keys(lean.findings) == ["bench:stat"]
    assert list_keys(lean.checks["bench"].advisories) == ["bench:open"]


def test_a_fix_does_not_exempt_another_commit_of_the_series(run_commits):
    slower_switch = "kernel/core.c", fake_qemu.add_switch_instructions(50)
    _, lean, _ = run_commits(
        ("", define_paths(stat_nops=100)),
        (FIXES_TAG, define_paths(open_nops=100, stat_nops=101), slower_switch),
    )
    assert list_keys(lean.findings) == ["bench:stat"]
    assert {"bench:open", "bench:switch"} <= set(list_keys(lean.checks["bench"].advisories))
