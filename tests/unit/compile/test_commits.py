"""Which commit a finding names, and the breaks that `series` finds between commits."""

import pytest

from support.driver_tree import (
    CARD,
    FILES,
    GADGET,
    HEADER,
    SYNTAX_ERROR,
    WIDGET,
    append_text,
    list_findings,
    replace_text,
)

RENAME_IN_HEADER = replace_text(HEADER, "WIDGET_COUNT", "WIDGET_TOTAL")
RENAME_IN_USER = replace_text(CARD, "WIDGET_COUNT", "WIDGET_TOTAL")


@pytest.mark.parametrize("fault", [SYNTAX_ERROR, "static int idle;\n"], ids=["error", "warning"])
def test_finding_names_the_commit_that_introduced_it(run_commits, fault):
    texts = ["extern int first;\n", fault, "extern int third;\n"]
    result = run_commits(*(append_text(WIDGET, "".join(texts[:end])) for end in (1, 2, 3)))
    [finding] = list_findings(result)
    assert finding.commit.startswith("patch 2 (")
    assert finding.commit.endswith('"Step 2")')
    assert (finding.path, finding.line) == (WIDGET, FILES[WIDGET].count("\n") + 2)
    assert all(target.compiler for target in result.targets if target.findings)


def test_finding_in_an_untouched_file_names_the_commit_to_its_header(run_commits):
    result = run_commits(append_text(GADGET, "extern int first;\n"), RENAME_IN_HEADER)
    [finding] = list_findings(result)
    assert finding.commit.startswith("patch 2 (")


@pytest.mark.parametrize(
    ("breaking_change", "repair"),
    [
        (append_text(WIDGET, SYNTAX_ERROR), {WIDGET: FILES[WIDGET]}),
        (RENAME_IN_HEADER, RENAME_IN_USER),
        ({CARD: None}, {"drivers/net/Makefile": "\n"}),
        (
            append_text("drivers/net/Makefile", "obj-$(CONFIG_CARD) += more.o\n"),
            {
                "drivers/net/more.c": FILES[CARD].replace(
                    "int probe_card", "static inline int probe"
                )
            },
        ),
    ],
    ids=["reverted", "header first", "deletion first", "Makefile first"],
)
def test_break_that_a_later_commit_repairs_names_both(run_commits, breaking_change, repair):
    result = run_commits(breaking_change, append_text(GADGET, "extern int spare;\n"), repair)
    [finding] = list_findings(result)
    assert (result.verdict, finding.check) == ("fail", "series")
    assert '"Step 1") breaks the build until patch 3' in finding.message


def test_series_whose_commits_all_compile_passes(run_commits):
    result = run_commits(RENAME_IN_HEADER | RENAME_IN_USER, append_text(GADGET, "extern int x;\n"))
    assert (result.verdict, result.targets[0].checks["series"].status) == ("pass", "pass")


def test_warning_between_commits_is_no_finding(run_commits):
    result = run_commits(
        append_text(WIDGET, "static int idle;\n"), append_text(WIDGET, "extern int idle;\n")
    )
    assert result.verdict == "pass"


def test_error_of_base_that_a_later_commit_fixes_is_no_finding(run_commits):
    result = run_commits(
        append_text(WIDGET, SYNTAX_ERROR + "extern int spare;\n"),
        append_text(WIDGET, "extern int spare;\n"),
        base=append_text(WIDGET, SYNTAX_ERROR),
    )
    assert result.verdict == "pass"
