"""A cached object is reused if, and only if, its inputs are unchanged."""

import pytest

from kxlab.build.object_compiler.compiler import ObjectCompiler
from support.driver_tree import (
    CARD,
    HEADER,
    SYNTAX_ERROR,
    WIDGET,
    append_text,
    list_findings,
    replace_text,
)

TABLE_USER = append_text(WIDGET, '#include "table.h"\n_Static_assert(TABLE_SIZE == 1, "size");\n')
TABLE_RULE = """KBUILD_CFLAGS += -Idrivers
$(obj)/widget.o: $(obj)/table.h
$(obj)/table.h: {prerequisite}
\t@echo '  {step} $@'; mkdir -p $(@D); {command} > $@
"""
# A generator's source, its step in make's output, and its command.
GENERATORS = {
    "host program": ("drivers/generate.c", "HOSTCC", "gcc -o $@.bin $< && $@.bin"),
    "script": ("drivers/generate.sh", "GEN", "sh $<"),
    "header": ("drivers/sizes.h", "GEN", "cat $<"),
}


def test_editing_one_file_of_two_recompiles_only_that_one(run_commits, monkeypatch):
    card_edit = append_text(CARD, "extern int unchanged;\n")
    assert run_commits(card_edit | append_text(WIDGET, "extern int first;\n")).verdict == "pass"
    compiled_paths, compile_and_store = set(), ObjectCompiler._compile_and_store

    def record_objects(self, objects, options):
        compiled_paths.update(each.path for each in objects)
        return compile_and_store(self, objects, options)

    monkeypatch.setattr(ObjectCompiler, "_compile_and_store", record_objects)
    assert run_commits(card_edit | append_text(WIDGET, "extern int second;\n")).verdict == "pass"
    assert compiled_paths == {"drivers/widget.o"}


def test_editing_a_header_invalidates_its_includer(run_commits):
    assertion = append_text(WIDGET, '_Static_assert(WIDGET_COUNT < 8, "count");\n')
    assert run_commits(assertion | replace_text(HEADER, "COUNT 4", "COUNT 7")).verdict == "pass"
    assert run_commits(assertion | replace_text(HEADER, "COUNT 4", "COUNT 8")).verdict == "fail"


def test_adding_a_header_that_shadows_another_invalidates_its_includer(run_commits):
    include = append_text(WIDGET, '#include "linux/sched.h"\n')
    assert run_commits(include).verdict == "pass"
    assert run_commits(include | {"drivers/linux/sched.h": "#error shadow\n"}).verdict == "fail"


@pytest.mark.parametrize("name", GENERATORS)
def test_editing_the_source_of_a_generator_invalidates_its_user(run_commits, name):
    path, step, command = GENERATORS[name]
    rule = TABLE_RULE.format(prerequisite=f"$(srctree)/{path}", step=step, command=command)
    base = append_text("drivers/Makefile", rule)
    assert run_commits(TABLE_USER, base=base).verdict == "pass"
    result = run_commits(TABLE_USER | replace_text(path, "SIZE 1", "SIZE 2"), base=base)
    [finding] = list_findings(result)
    assert "static assertion failed" in finding.message


def test_editing_a_source_invalidates_an_object_that_is_copied_from_its_own(run_commits):
    rule = "obj-y += copy.pi.o\n%.pi.o: %.o\n\t@echo '  OBJCOPY $@'; cp $< $@\n"
    base = {"drivers/copy.c": "\n"} | append_text("drivers/Makefile", rule)
    run_commits({"drivers/copy.c": "extern int spare;\n"}, base=base)
    [finding] = list_findings(run_commits({"drivers/copy.c": SYNTAX_ERROR}, base=base))
    assert finding.message.startswith("drivers/copy.c:1:")
