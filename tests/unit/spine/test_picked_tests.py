"""The tests that kxlab picks, end to end on a fake QEMU."""

import pytest

from support import fake_qemu, mini

HEADER, SUITE = "include/linux/sum.h", "drivers/sum_kunit.c"
SELFTESTS = "tools/testing/selftests/membarrier"
PROGRAM = "membarrier_test_single_thread"
MEMBARRIER = "kernel/sched/membarrier.c"
MEMBARRIER_SOURCE = "int membarrier(void)\n{\n\treturn 0;\n}\n"
OPTION = '\nconfig SUM_TEST\n\ttristate "Test sum"\n\tdepends on KUNIT && EXTRA\n'
RULE = "obj-$(CONFIG_SUM_TEST) += sum_kunit.o\n"
TREE = mini.get_files() | fake_qemu.get_files()


def format_suite(condition):
    """Return a suite whose only case passes if the preprocessor's `condition` is true."""

    def emit_result(result):
        lines = ["    # Subtest: sum", "    1..1", f"    {result} 1 total", f"{result} 1 sum"]
        return fake_qemu.emit_printk(fake_qemu.BOOT, "\n".join(lines))

    return (
        "#include <linux/sum.h>\nstruct kunit_suite { const char *name; };\n"
        'struct kunit_suite sum_suite = {\n\t.name = "sum",\n};\n'
        f"#if {condition}\n{emit_result('ok')}#else\n{emit_result('not ok')}#endif\n"
    )


def define_total(value):
    return {HEADER: f"#define SUM_TOTAL {value}\n"}


def add_suite(text):
    return {
        SUITE: text,
        "Kconfig": TREE["Kconfig"] + OPTION,
        "drivers/Makefile": TREE["drivers/Makefile"] + RULE,
    }


BASE = define_total(3) | add_suite(format_suite("SUM_TOTAL == 3"))
SELFTEST_BASE = {
    MEMBARRIER: MEMBARRIER_SOURCE,
    "kernel/Makefile": f"{mini.KERNEL_MAKEFILE}obj-y += sched/membarrier.o\n",
    f"{SELFTESTS}/Makefile": "$(OUTPUT)/%: %.c\n\t$(CC) $< -o $@\n",
    f"{SELFTESTS}/{PROGRAM}.c": "int main(void) { return 0; }\n",
}


@pytest.fixture(scope="module")
def shared_cache(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def run_change(tmp_path, shared_cache):
    """Runs the check on `changes` to a tree with `base`. Returns the run and its wide target."""

    def run_check(base, changes, *options, cache=shared_cache):
        tree = mini.edit_files(fake_qemu.create_repository(tmp_path / "linux", base), changes)
        mini.commit_changes(tree)
        options = "--tree", tree, "--base", "HEAD^", "--check", "tests", *options
        run = fake_qemu.run_change(tmp_path, *options, env={"KXLAB_CACHE": str(cache)})
        [target] = [each for each in run.result.targets if each.id == "x86_64-gcc-wide"]
        return run, target

    return run_check


def get_keys(findings):
    return [finding.key for finding in findings]


def test_a_suite_outside_the_config_fails_a_broken_change(run_change):
    run, target = run_change(BASE, define_total(4))
    assert (run.status, get_keys(target.findings)[0][:26]) == (1, "tests:test-kunit:sum/total")
    config = (run.output_directory / target.id / "base-kunit.config").read_text()
    assert "CONFIG_SUM_TEST=y" in config
    assert "CONFIG_EXTRA=y" in config


def test_the_build_with_suites_starts_from_the_wide_kernel(run_change, tmp_path):
    # As in kbuild, no object depends on the whole of autoconf.h.
    fixdep = mini.FIXDEP_AWK.replace("$i !~ /:$/", "$i !~ /:$|autoconf.h$/")
    base = BASE | {"scripts/fixdep.awk": fixdep}
    run, target = run_change(base, define_total("(1 + 2)"), cache=tmp_path / "cache")
    log = (run.output_directory / target.id / "base-kunit-build.log").read_text()
    assert (run.status, "sum_kunit.o" in log, "kernel/core.o" in log) == (0, True, False)


def test_a_suite_that_fails_on_both_sides_is_dropped(run_change):
    run, target = run_change(BASE | define_total(5), define_total(4))
    assert (run.status, target.missing_results) == (0, ())
    assert "dropped (base does not pass either): kunit:sum/total: it failed" in target.notes


def test_a_new_test_that_fails_on_base_is_a_fix(run_change):
    run, target = run_change(define_total(5), BASE)
    assert run.status == 0
    assert [fix.message for fix in target.fixes] == ["kunit:sum/total: it failed"]


def test_a_test_that_does_not_compile_on_base_can_fail_patched(run_change):
    suite = format_suite("SUM_TOTAL == 3") + "int limit = SUM_LIMIT;\n"
    header = {HEADER: "#define SUM_TOTAL 4\n#define SUM_LIMIT 9\n"}
    run, target = run_change(define_total(3), header | add_suite(suite))
    assert run.status == 1
    assert any("ran on patched alone" in note for note in target.notes)


def test_a_change_to_the_test_does_not_hide_a_failure(run_change):
    run, target = run_change(BASE, define_total(4) | {SUITE: format_suite("SUM_TOTAL == 5")})
    [finding] = target.findings
    assert run.status == 1
    assert finding.message.endswith("(base's version of the test passes on base)")


def test_a_suite_that_compiles_on_neither_side_is_dropped(run_change):
    run, target = run_change(BASE | {SUITE: f"{BASE[SUITE]}#error broken\n"}, define_total(4))
    assert (run.status, target.checks["tests"].status) == (0, "not-reached")
    assert target.notes == (f"dropped the KUnit suites of {SUITE}: it compiles on neither side",)


def test_a_change_that_breaks_the_build_of_a_suite_fails(run_change):
    run, target = run_change(BASE, define_total("3 +"))
    assert (run.status, {finding.kind for finding in target.findings}) == (1, {"build"})


def test_a_change_without_tests_builds_nothing(run_change):
    run, target = run_change(BASE, {"kernel/core.c": fake_qemu.add_switch_instructions(1)})
    assert (run.status, target.checks["tests"].status) == (0, "not-reached")
    assert "building" not in run.stderr


def test_a_kselftest_fails_a_broken_change_and_user_tests_stay_on_their_target(
    run_change, tmp_path
):
    (tmp_path / "mine.c").write_text("int main(void) { return 0; }\n")
    source = MEMBARRIER_SOURCE + fake_qemu.emit_failure(f"membarrier:{PROGRAM}")
    run, target = run_change(SELFTEST_BASE, {MEMBARRIER: source}, "--test", tmp_path / "mine.c")
    assert (run.status, target.plans) == (1, ("picked-kselftests",))
    assert [each.message for each in target.findings] == [f"membarrier:{PROGRAM}: wrong result"]
    assert "tests" in run.get_target("x86_64").plans
