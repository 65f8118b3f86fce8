"""The faults that `compile` finds, and the good changes that it must not blame."""

import subprocess

import pytest

from support import mini
from support.driver_tree import (
    CARD,
    FILES,
    GADGET,
    HEADER,
    SYNTAX_ERROR,
    WIDGET,
    append_text,
    define_option,
    format_driver,
    list_failed_targets,
    list_findings,
    replace_text,
)

BACKPORT_MESSAGE = f"Fix the widget\n\ncommit {'1234abcd' * 5} upstream.\n"
DEFAULT_WARNING = "static int idle;\n"
EXTRA_WARNING = "int reset(int idle);\nint reset(int idle) { return 0; }\n"
USER_DEREFERENCE = "int peek(int __user *p);\nint peek(int __user *p) { return *p; }\n"
NEUTRAL_EDIT = replace_text(WIDGET, "index + 1", "index + 2")


def get_only_finding(result, name="findings"):
    [finding] = list_findings(result, name)
    return finding


def assert_fully_compiled_pass(result):
    assert (result.verdict, list_findings(result)) == ("pass", [])
    assert result.hunks_built == result.hunks_total > 0


def test_good_driver_change_passes_and_shows_its_size(run_commits):
    result = run_commits(
        append_text(WIDGET, "extern const char table[];\n" + mini.define_array("table", 64))
    )
    assert_fully_compiled_pass(result)
    [metric] = result.targets[0].checks["compile"].metrics
    assert (metric.name, metric.patched - metric.base) == ("drivers/widget.o", 64)


def test_error_in_a_driver_that_lean_leaves_out(run_commits):
    settings = {"kxlab.toml": mini.format_settings("riscv64", allmodconfig=True)}
    result = run_commits(append_text(WIDGET, SYNTAX_ERROR), base=settings, arch=(), cc=())
    assert {target.id: target.verdict for target in result.targets} == {
        "riscv64-gcc-mini": "unaffected",
        "riscv64-gcc-objects": "fail",
    }
    finding = get_only_finding(result)
    assert (finding.kind, finding.message.startswith(f"{WIDGET}:10:")) == ("build", True)
    assert not list_findings(result, "missing_results")


def test_warning_on_32_bits_only(run_commits):
    result = run_commits(replace_text(WIDGET, "index + 1", "(1L << 40) > index"), arch=("x86_64",))
    assert list_failed_targets(result) == ["i386-gcc-objects"]
    assert "shift-count-overflow" in get_only_finding(result).message


def test_warning_of_clang_only(run_commits):
    changes = replace_text(WIDGET, "return index", "index = index;\n\treturn index")
    result = run_commits(changes, arch=("x86_64",), cc=())
    assert list_failed_targets(result) == ["x86_64-clang-objects"]
    assert "-Wself-assign" in get_only_finding(result).message


def test_sparse_address_space_warning_is_a_finding(run_commits):
    finding = get_only_finding(run_commits(append_text(WIDGET, USER_DEREFERENCE)))
    assert finding.message.endswith("dereference of noderef expression (sparse)")


def test_other_sparse_warning_is_an_advisory(run_commits):
    result = run_commits(append_text(WIDGET, "extern int *slot;\nint *slot = 0;\n"))
    assert_fully_compiled_pass(result)
    assert "plain integer as NULL" in get_only_finding(result, "advisories").message


@pytest.mark.parametrize(
    "directive", ["#ifndef CONFIG_SMP", "#ifdef CONFIG_MODE_SLOW", "#ifndef MODULE"]
)
def test_branch_that_allmodconfig_drops(run_commits, directive):
    result = run_commits(append_text(WIDGET, f"{directive}\n{SYNTAX_ERROR}#endif\n"))
    finding = get_only_finding(result)
    assert any(line.startswith("config: allnoconfig plus") for line in finding.lines)
    assert_fully_compiled_pass(
        run_commits(append_text(WIDGET, f"{directive}\nextern int spare;\n#endif\n"))
    )


def test_error_with_an_option_switched_off(run_commits):
    finding = get_only_finding(run_commits(replace_text(WIDGET, "+ 1", "+ count_cpus()")))
    assert "implicit declaration of function 'count_cpus'" in finding.message
    assert any("CONFIG_SMP" in line for line in finding.lines)
    assert_fully_compiled_pass(run_commits(replace_text(GADGET, "cpus()", "cpus() + count_cpus()")))


def test_select_with_unmet_dependencies(run_commits):
    changes = replace_text("drivers/Kconfig", '"CARD"\n', '"CARD"\n\tselect GADGET\n')
    messages = [finding.message for finding in list_findings(run_commits(changes))]
    assert "WARNING: unmet direct dependencies detected for GADGET" in messages


def test_header_user_in_another_directory(run_commits):
    result = run_commits(replace_text(HEADER, "WIDGET_COUNT 4", "WIDGET_TOTAL 4"))
    assert get_only_finding(result).message.startswith(f"{CARD}:")
    assert_fully_compiled_pass(run_commits(replace_text(HEADER, "COUNT 4", "COUNT 5")))


def test_bound_on_header_users_is_reported(run_commits, monkeypatch):
    monkeypatch.setattr("kxlab.checks.compile.objects._MAX_USERS_ON_FIRST_TARGET", 1)
    result = run_commits(replace_text(HEADER, "COUNT 4", "COUNT 6"))
    assert result.verdict == "pass"
    assert f"{HEADER}: compiled 1 of 3 includers" in result.targets[0].notes


def test_change_to_a_makefile_alone(run_commits):
    result = run_commits(replace_text("drivers/Makefile", "CONFIG_GADGET", "CONFIG_WIDGET"))
    assert get_only_finding(result).message.startswith(f"{GADGET}:")
    assert_fully_compiled_pass(
        run_commits(replace_text("drivers/Makefile", "CONFIG_WIDGET", "CONFIG_GADGET"))
    )


def test_change_to_kconfig_alone(run_commits):
    result = run_commits(replace_text("drivers/Kconfig", "\tdepends on SMP\n", ""))
    assert get_only_finding(result).message.startswith(f"{GADGET}:")
    assert_fully_compiled_pass(
        run_commits(replace_text("drivers/Kconfig", "on SMP", "on SMP && WIDGET"))
    )


def test_makefile_that_does_not_parse(run_commits):
    result = run_commits(append_text("drivers/net/Makefile", "obj-y card.o\n"))
    assert "missing separator" in get_only_finding(result).message


def test_makefile_names_a_missing_source(run_commits):
    result = run_commits(append_text("drivers/net/Makefile", "obj-$(CONFIG_CARD) += absent.o\n"))
    assert "No rule to make target 'drivers/net/absent.o'" in get_only_finding(result).message


def test_deleted_file_that_a_makefile_still_lists(run_commits):
    result = run_commits({CARD: None})
    assert "No rule to make target 'drivers/net/card.o'" in get_only_finding(result).message
    assert_fully_compiled_pass(run_commits({CARD: None, "drivers/net/Makefile": "\n"}))


def test_new_driver_passes(run_commits):
    source = format_driver("probe_new(void);\nint probe_new(void)", "0")
    changes = (
        {"drivers/net/new.c": source}
        | append_text("drivers/net/Makefile", "obj-$(CONFIG_NEW) += new.o\n")
        | append_text("drivers/Kconfig", define_option("NEW"))
    )
    assert_fully_compiled_pass(run_commits(changes))


def test_renamed_file_keeps_its_warning_without_a_finding(run_commits):
    text = FILES[CARD] + DEFAULT_WARNING + EXTRA_WARNING
    changes = {CARD: None, "drivers/net/nic.c": text}
    changes |= replace_text("drivers/net/Makefile", "card.o", "nic.o")
    result = run_commits(changes, base={CARD: text})
    assert_fully_compiled_pass(result)
    assert not list_findings(result, "fixes")


def test_file_that_fails_on_base_too_is_unjudged(run_commits):
    result = run_commits(
        {WIDGET: NEUTRAL_EDIT[WIDGET] + SYNTAX_ERROR}, base=append_text(WIDGET, SYNTAX_ERROR)
    )
    assert (result.verdict, list_findings(result)) == ("unjudged", [])
    assert "fails to compile on base too" in get_only_finding(result, "missing_results").message


def test_repair_of_base_is_a_fix(run_commits):
    result = run_commits({WIDGET: FILES[WIDGET]}, base=append_text(WIDGET, SYNTAX_ERROR))
    assert_fully_compiled_pass(result)
    assert "expected expression" in get_only_finding(result, "fixes").message


def test_extra_warning_is_an_advisory_only_in_a_backport(run_commits):
    changes = append_text(WIDGET, EXTRA_WARNING)
    assert "unused parameter" in get_only_finding(run_commits(changes)).message
    result = run_commits((changes, BACKPORT_MESSAGE))
    assert_fully_compiled_pass(result)
    assert "unused parameter" in get_only_finding(result, "advisories").message


def test_default_warning_fails_a_backport(run_commits):
    result = run_commits((append_text(WIDGET, DEFAULT_WARNING), BACKPORT_MESSAGE))
    assert "'idle' defined but not used" in get_only_finding(result).message


@pytest.mark.parametrize(
    "changes",
    [
        append_text(WIDGET, SYNTAX_ERROR),
        append_text(WIDGET, EXTRA_WARNING),
        append_text(WIDGET, USER_DEREFERENCE),
        replace_text(WIDGET, "+ 1", "+ count_cpus()"),
    ],
    ids=["error", "W=1", "sparse", "minimal config"],
)
def test_replay_command_gives_the_diagnostic(run_commits, tmp_path, changes):
    finding = get_only_finding(run_commits(changes))
    assert finding.lines[0].removeprefix(WIDGET) in run_replay(finding, tmp_path)


def run_replay(finding, directory):
    env = mini.build_environment(directory, {"TMPDIR": str(directory), "LC_ALL": "C"})
    completed = subprocess.run(
        ["sh", "-c", finding.log.replay], env=env, capture_output=True, text=True
    )
    return completed.stdout + completed.stderr


@pytest.mark.parametrize("options", [{"unconfined": True}, {"jobs": 1}], ids=["unconfined", "jobs"])
def test_execution_options_keep_the_findings(run_commits, options):
    # The comment keeps the result cache from answering.
    comment = f"/* {options} */\n"
    result = run_commits(
        append_text(CARD, comment + DEFAULT_WARNING),
        replace_text(WIDGET, "+ 1", "+ count_cpus()"),
        **options,
    )
    paths = sorted(finding.message.partition(":")[0] for finding in list_findings(result))
    assert paths == [CARD, WIDGET]


@pytest.mark.parametrize(
    "name", ["a b", "$(shell touch marker)", "`touch marker`;'\"", "-x", "a=b", "%", "é\n"]
)
def test_path_with_special_characters_is_listed_and_hides_no_error(run_commits, name):
    odd_paths = [f"drivers/{name}.c", f"drivers/{name}/odd.c", f"include/linux/{name}.h"]
    result = run_commits(
        dict.fromkeys(odd_paths, "extern int odd;\n") | append_text(WIDGET, SYNTAX_ERROR)
    )
    assert get_only_finding(result).message.startswith(f"{WIDGET}:")
    assert (result.hunks_built, result.hunks_total) == (1, 4)
    assert [target.host_error for target in result.targets] == [""]
