"""Check selection, acceptance by key, fixes and the result cache, end to end on a fake QEMU."""

import pytest

from kxlab.model.result import load_result
from support import fake_qemu, mini

CORE = "kernel/core.c"
STEP = "sync_core.rewrite"
SETTINGS = fake_qemu.get_files()["kxlab.toml"]
NEUTRAL = mini.CORE_SOURCE.replace("+= SLICE", "+= SLICE + 1")
LARGE_TABLE = mini.define_array("large", 20 * 1024)


@pytest.fixture(scope="module")
def shared_cache(tmp_path_factory):
    """The guest's init and the plugin are compiled once for all tests."""
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def run_change(tmp_path, shared_cache):
    """Runs kxlab with `text` as kernel/core.c. The first call creates the tree with `base`."""
    tree = tmp_path / "linux"

    def run_kxlab(text, *options, base=None):
        if not tree.exists():
            fake_qemu.create_repository(tree, base)
        mini.edit_files(tree, {CORE: text})
        env = {"KXLAB_CACHE": str(shared_cache)}
        return fake_qemu.run_change(tmp_path, "--tree", tree, "--base", "HEAD", *options, env=env)

    return run_kxlab


def get_statuses(run):
    return {name: str(check.status) for name, check in run.get_target("x86_64").checks.items()}


def get_keys(items):
    return [item.key for item in items]


def test_every_check_runs_and_gives_the_same_result_alone(run_change, tmp_path):
    (tmp_path / "mine.c").write_text("int main(void) { return 0; }\n")
    text, test = fake_qemu.add_switch_instructions(50), ("--test", tmp_path / "mine.c")
    names = ["compile", "series", "boot", "size", "bench", "tests"]
    full_run = run_change(text, "--check", ",".join(names), *test)
    assert list(get_statuses(full_run)) == names
    assert [name for name, status in get_statuses(full_run).items() if status == "fail"] == [
        "bench"
    ]
    assert (full_run.result.hunks_built, full_run.result.hunks_executed) == (1, 1)
    for name in names[:-1]:
        # A comment makes this a new revision, so that no result comes from the cache.
        single_check_target = run_change(f"{text}/* {name} */\n", "--check", name).get_target(
            "x86_64"
        )
        assert single_check_target.checks == {name: full_run.get_target("x86_64").checks[name]}


def test_a_skipped_check_is_reported_and_starts_no_guest(run_change):
    run = run_change(NEUTRAL + fake_qemu.emit_panic(), "--skip", "Boot,bench")
    assert (run.status, run.get_target("x86_64").boots.patched) == (0, ())
    assert run.stdout.splitlines()[0].endswith("left out: boot, bench, syscalls, sanitize")


def test_the_bench_command_needs_no_hunk_of_another_architecture(tmp_path):
    settings = mini.format_settings("x86_64", allmodconfig=True)
    tree = mini.create_repository(tmp_path / "linux", {"kxlab.toml": settings})
    mini.edit_files(tree, {CORE: NEUTRAL, "arch/s390/switch.c": "int changed;\n"})
    options = "--tree", tree, "--base", "HEAD", "--arch", "x86_64", "--out", "out"
    completed = mini.run_kxlab(tmp_path, "bench", "switch", *options)
    result = load_result(tmp_path / "out")
    assert (completed.returncode, result.planned) == (0, ("x86_64-gcc-mini",))
    assert result.skipped_checks == ("compile", "series")


def test_the_settings_select_checks_and_accept_by_key(run_change):
    settings = SETTINGS.replace("skip = [", 'skip = ["bench", ')
    settings += '[accept]\n"size:bytes" = "a needed table"\n'
    run = run_change(mini.CORE_SOURCE + LARGE_TABLE, base={"kxlab.toml": settings})
    [accepted] = run.get_target("x86_64").accepted
    assert (run.status, run.result.skipped_checks) == (0, ("bench", "syscalls", "sanitize"))
    assert (accepted.key, accepted.reason) == ("size:bytes", "a needed table")
    assert list(get_statuses(run_change(NEUTRAL, "--check", "bench"))) == ["bench"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--check", "szie"], "Did you mean size?"),
        (["--check", "size", "--skip", "size"], "every check is left out"),
        (["--skip", "bench", "--bench", "syscall"], "leaves out what other options ask to run"),
        (["--accept", "bytes"], "is not the key of a finding"),
    ],
)
def test_an_invalid_check_selection_is_rejected(run_change, options, message):
    run = run_change(NEUTRAL, *options)
    assert run.status == 2
    assert message in run.stderr


def test_every_warning_has_a_key_that_accepts_it_alone(run_change):
    warnings = "".join(f"static int unused_{index};\n" for index in range(12))
    keys = get_keys(
        run_change(mini.CORE_SOURCE + warnings, "--check", "compile").get_target("x86_64").findings
    )
    assert len(set(keys)) == 12
    options = [argument for key in keys[1:] for argument in ("--accept", f"{key}=reviewed")]
    shifted_run = run_change(f"\n\n{mini.CORE_SOURCE}{warnings}", "--check", "compile", *options)
    assert (shifted_run.status, get_keys(shifted_run.get_target("x86_64").findings)) == (
        1,
        keys[:1],
    )
    assert f"key: {keys[0]}" in shifted_run.stdout
    assert run_change(mini.CORE_SOURCE + warnings, *options, "--accept", keys[0]).status == 0


def test_an_accepted_build_error_leaves_the_other_checks_without_a_result(run_change):
    broken_source = mini.CORE_SOURCE + "#error broken\n"
    run = run_change(broken_source)
    target = run.get_target("x86_64")
    assert (len(target.findings), target.missing_results) == (1, ())
    assert get_statuses(run) == {"compile": "fail"} | dict.fromkeys(
        ["boot", "size", "bench"], "unjudged"
    )
    run = run_change(broken_source, "--accept", target.findings[0].key)
    assert run.status == 3
    assert "boot:incomplete@x86_64-gcc-lean" in get_keys(run.get_target("x86_64").missing_results)


def test_a_missing_result_can_be_accepted(run_change):
    base = {CORE: mini.CORE_SOURCE + fake_qemu.emit_failure(STEP)}
    run = run_change(NEUTRAL + fake_qemu.emit_failure(STEP), base=base)
    [key] = get_keys(run.get_target("x86_64").missing_results)
    assert run.status == 3
    assert f"key: {key}" in run.stdout
    run = run_change(NEUTRAL + fake_qemu.emit_failure(STEP), "--accept", key)
    assert (run.status, get_keys(run.get_target("x86_64").accepted_missing_results)) == (0, [key])


@pytest.mark.parametrize(
    ("fault", "check"),
    [
        ("#error broken\n", "compile"),
        (fake_qemu.emit_panic(), "boot"),
        (fake_qemu.emit_warning("switch"), "boot"),
        (fake_qemu.emit_failure(STEP), "boot"),
    ],
    ids=["build", "panic", "warn", "test"],
)
def test_a_fix_passes(run_change, fault, check):
    run = run_change(NEUTRAL, base={CORE: mini.CORE_SOURCE + fault})
    target = run.get_target("x86_64")
    assert (run.status, {fix.check for fix in target.fixes}) == (0, {check})
    assert {boot.outcome for boot in target.boots.patched} == {"pass"}
    assert "Fixed by the patch" in run.stdout


@pytest.mark.parametrize(
    ("addition", "status"), [(fake_qemu.emit_panic(), 3), ("static int unused;\n", 1)]
)
def test_a_build_fix_is_still_checked(run_change, addition, status):
    assert (
        run_change(mini.CORE_SOURCE + addition, base={CORE: f"#error\n{mini.CORE_SOURCE}"}).status
        == status
    )


def test_counts_are_not_taken_from_a_boot_with_a_lockdep_report(run_change):
    run = run_change(mini.CORE_SOURCE + fake_qemu.emit_lockdep_report("switch"))
    assert (run.finding_kinds, run.get_target("x86_64").bench) == ({"x86_64": {"boot"}}, {})


def test_a_check_that_ran_none_of_the_change_is_not_reached(run_change):
    run = run_change(mini.CORE_SOURCE + "int never_called(void)\n{\n\treturn switches;\n}\n")
    assert (run.status, run.result.hunks_executed) == (0, 0)
    assert "boot: not reached" in run.stdout
    assert get_statuses(run)["compile"] == "pass"


def test_the_default_size_budget_grows_with_the_added_lines(run_change):
    feature = "".join(
        f"int feature_{index}(int value)\n{{\n\treturn schedule(value * {index}) + switches;\n}}\n"
        for index in range(2, 100)
    )
    run = run_change(mini.CORE_SOURCE + feature, "--check", "size")
    size = run.get_target("x86_64").size.bytes
    assert run.status == 0
    assert size.patched - size.base > 2000
    comments = "/* Not code. */\n\n" * 500 + "#if 0\n" + "int dropped;\n" * 500 + "#endif\n"
    assert run_change(mini.CORE_SOURCE + LARGE_TABLE + comments, "--check", "size").status == 1


def test_a_size_budget_that_the_user_sets_is_absolute(run_change):
    base = {"kxlab.toml": SETTINGS + '[budget]\nbytes = "0.1%"\n'}
    tables = "".join(mini.define_array(f"table_{index}", 16) for index in range(100))
    assert run_change(mini.CORE_SOURCE + tables, "--check", "size", base=base).status == 1


def test_a_failed_build_with_extra_options_preserves_the_other_findings(run_change):
    suite = 'struct kunit_suite suite = { .name = "toy" };\n#error broken\n'
    base = {"drivers/extra.c": suite}
    run = run_change(mini.CORE_SOURCE + "static int unused;\n", "--kunit", "toy", base=base)
    target = run.get_target("x86_64")
    assert (run.status, run.finding_kinds) == (1, {"x86_64": {"warning"}})
    assert {build.outcome for _, build in target.build.items()} == {"pass"}


def test_a_header_only_patch_is_compiled_with_w1(tree, run_pipeline):
    header = (tree / "include/linux/sched.h").read_text()
    result = run_pipeline(
        tree, {"include/linux/sched.h": header + "static inline void f(int new) {}\n"}
    )
    [finding] = result.targets[0].findings
    assert finding.message.endswith("unused parameter 'new' [-Wunused-parameter] (W=1)")


def test_results_are_cached_for_each_check(run_change):
    text = fake_qemu.add_switch_instructions(3)
    assert "booting" in run_change(text, "--check", "boot").stderr
    second_run = run_change(text, "--check", "boot,size")
    assert "booting" not in second_run.stderr
    assert "measuring" in second_run.stderr
    assert (
        (second_run.output_directory / second_run.get_target("x86_64").boots.patched[0].log.path)
        .stat()
        .st_size
    )


def test_a_run_completes_with_one_job_slot(run_change):
    assert run_change(fake_qemu.add_switch_instructions(5), "--jobs", "1").status == 0


def test_run_and_blame_plan_the_same_targets_for_two_append_options(
    run_change, tmp_path, shared_cache
):
    options = "--append", "a=1", "--append", "b=2"
    expected = run_change(NEUTRAL, *options).result.planned
    env = fake_qemu.install_launchers(tmp_path) | {"KXLAB_CACHE": str(shared_cache)}
    mini.run_kxlab(
        tmp_path, "blame", "--tree", "linux", "--base", "HEAD", *options, "--out", "b", env=env
    )
    assert (
        load_result(tmp_path / "b").planned
        == expected
        == ("x86_64-gcc-lean-a=1", "x86_64-gcc-lean-b=2", "x86_64-gcc-wide-a=1")
    )


def test_series_names_the_commit_that_breaks_the_build_and_the_one_that_fixes_it(
    tree, run_pipeline
):
    base = mini.run_git(tree, "rev-parse", "HEAD")
    texts = NEUTRAL, NEUTRAL + "#error broken\n", NEUTRAL + "int fixed;\n"
    _, broken, fixed = [mini.commit_changes(tree, {CORE: text})[:12] for text in texts]
    [finding] = run_pipeline(tree, base=base, checks=("series",)).targets[0].findings
    assert finding.message.startswith(
        f'patch 2 ({broken} "Change the kernel") breaks the build until patch 3 ({fixed} '
    )


def test_blame_names_the_commit_of_a_series_finding(tree, tmp_path):
    base = mini.run_git(tree, "rev-parse", "HEAD")
    texts = NEUTRAL, NEUTRAL + "#error broken\n", NEUTRAL, NEUTRAL + "int later;\n"
    commits = [mini.commit_changes(tree, {CORE: text}) for text in texts]
    blame = mini.run_kxlab(tmp_path, "blame", "--tree", tree, "--base", base, "--check", "series")
    assert f"Introduced by commit {commits[1][:12]}" in blame.stdout
