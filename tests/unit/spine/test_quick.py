"""--quick compiles only objects that contain changed code, and marks its result provisional."""

from pathlib import Path

import pytest

from kxlab.cache import Cache
from kxlab.gate import shards
from kxlab.model.events import ProvisionalResultEvent
from kxlab.pipeline.request import Request
from kxlab.pipeline.run import run_request
from kxlab.report import cover, html, junit, markdown, terminal
from kxlab.source.definitions import find_edited_definitions
from support import mini

PATH = "include/linux/helpers.h"
HEADER = """#define SHARED 5
#define OWN 7
struct task {
\tint (*wake)(int);
};
int elsewhere(int value);

static inline int scaled(int value)
{
\treturn value * OWN + SHARED;
}

static inline void stub(int *value)
{
}
"""
INCLUDE = "#include <linux/helpers.h>\n"
TREE_FILES = {
    PATH: HEADER,
    "kernel/Makefile": mini.KERNEL_MAKEFILE + "obj-y += inliner.o caller.o callee.o bystander.o\n",
    "kernel/inliner.c": INCLUDE + "int inliner(int x)\n{\n\treturn scaled(x);\n}\n",
    "kernel/caller.c": INCLUDE + "int caller(int x)\n{\n\treturn elsewhere(x) + 1;\n}\n",
    "kernel/callee.c": INCLUDE + "int elsewhere(int x)\n{\n\treturn x + 2;\n}\n",
    "kernel/bystander.c": INCLUDE
    + "int bystander(int x)\n{\n\tstub(&x);\n\treturn x * SHARED;\n}\n",
}
DEPENDENT_STEMS = {"inliner", "caller", "callee", "bystander"}


def edit_header(old, new):
    assert HEADER.count(old) == 1
    return {PATH: HEADER.replace(old, new)}


BODY_EDIT = edit_header("value * OWN", "value * value * OWN")
INLINE_EDIT = edit_header(
    "int elsewhere(int value);", "static inline int elsewhere(int x)\n{\n\treturn x + 2;\n}"
) | {"kernel/callee.c": INCLUDE}


@pytest.fixture
def tree(tmp_path, run_pipeline):
    """Its base is cached. Otherwise base would be derived from a full build of patched."""
    tree = mini.create_repository(tmp_path / "linux", TREE_FILES)
    run_pipeline(tree, {"kernel/core.c": mini.CORE_SOURCE + "int first;\n"})
    mini.edit_files(tree, {"kernel/core.c": mini.CORE_SOURCE})
    return tree


def get_compiled_stems(result):
    log = (Path(result.targets[0].build.patched.output_directory).parent / "build.log").read_text()
    return {Path(line.split()[1]).stem for line in log.splitlines() if line.startswith("  CC ")}


def read_vmlinux(result):
    return Path(result.targets[0].build.patched.output_directory, "vmlinux").read_bytes()


@pytest.mark.parametrize(
    ("changes", "affected_stems"),
    [
        (BODY_EDIT, {"inliner"}),
        ({PATH: BODY_EDIT[PATH].replace("OWN 7", "OWN 1001")}, {"inliner"}),
        (edit_header("int elsewhere", "__attribute__((cold)) int elsewhere"), {"caller", "callee"}),
        (INLINE_EDIT, {"caller", "callee"}),
    ],
)
def test_the_full_build_compiles_only_skipped_objects_and_equals_a_clean_build(
    tree, run_pipeline, changes, affected_stems, tmp_path, monkeypatch
):
    quick_result = run_pipeline(tree, changes, quick=True)
    assert (quick_result.provisional, get_compiled_stems(quick_result)) == (True, affected_stems)
    full_result = run_pipeline(tree)
    assert (full_result.provisional, get_compiled_stems(full_result)) == (
        False,
        DEPENDENT_STEMS - affected_stems,
    )
    assert full_result.targets[0].size.bytes == quick_result.targets[0].size.bytes
    assert not run_pipeline(tree, quick=True).provisional
    monkeypatch.setenv("KXLAB_CACHE", str(tmp_path / "other"))
    assert read_vmlinux(full_result) == read_vmlinux(run_pipeline(tree))


@pytest.mark.parametrize(
    "changes",
    [
        edit_header("SHARED 5", "SHARED 6"),
        edit_header("(*wake)(int);", "(*wake)(int);\n\tint more;"),
        edit_header("*value)\n{\n", "*value)\n{\n\t++*value;\n"),
        edit_header("#define OWN", "#include <linux/sched.h>\n#define OWN"),
        BODY_EDIT | {"kernel/Makefile": TREE_FILES["kernel/Makefile"] + "UNUSED := 1\n"},
        BODY_EDIT | {"Kconfig": mini.KCONFIG + "\nconfig NEW\n\tbool\n"},
    ],
    ids=["shared macro", "type", "stub", "include", "Makefile", "Kconfig"],
)
def test_any_other_change_falls_back_to_the_full_build(tree, run_pipeline, changes):
    result = run_pipeline(tree, changes, quick=True)
    assert not result.provisional
    assert get_compiled_stems(result) >= DEPENDENT_STEMS


def test_a_failed_link_falls_back_to_the_full_build(tree, run_pipeline):
    # Token pasting hides this use of FAR_CALL from a text search.
    token_pasting_source = (
        INCLUDE + "#define GET(x) FAR_##x\nint caller(int x)\n{\n\treturn GET(CALL)(x);\n}\n"
    )

    def create_callee_changes(name):
        callee = f"int {name}(int x)\n{{\n\treturn x;\n}}\n"
        return {
            PATH: f"{HEADER}#define FAR_CALL {name}\nint far(int);\nint near(int);\n",
            "kernel/callee.c": callee,
        }

    mini.commit_changes(
        tree, create_callee_changes("far") | {"kernel/caller.c": token_pasting_source}
    )
    # It hides the use from coverage too.
    acceptances = (f"compile:unbuilt:{PATH}",)
    result = run_pipeline(tree, create_callee_changes("near"), quick=True, acceptances=acceptances)
    assert (result.verdict, result.provisional) == ("pass", False)


def test_a_compile_error_is_final(tree, run_pipeline):
    result = run_pipeline(tree, edit_header("value * OWN", "typo * OWN"), quick=True)
    assert (result.verdict, result.provisional) == ("fail", False)


def test_the_next_revision_inherits_the_skipped_objects(tree, run_pipeline, tmp_path, monkeypatch):
    run_pipeline(tree, BODY_EDIT, quick=True)
    second_result = run_pipeline(
        tree, {"kernel/core.c": mini.CORE_SOURCE + "int more;\n"}, quick=True
    )
    assert (second_result.provisional, get_compiled_stems(second_result)) == (True, {"core"})
    full_result = run_pipeline(tree)
    assert get_compiled_stems(full_result) == DEPENDENT_STEMS - {"inliner"}
    monkeypatch.setenv("KXLAB_CACHE", str(tmp_path / "other"))
    assert read_vmlinux(full_result) == read_vmlinux(run_pipeline(tree))


def test_the_full_run_detects_an_error_that_the_provisional_result_misses(tree, tmp_path):
    # The call is compiled, and then optimised away.
    dead_call_source = TREE_FILES["kernel/bystander.c"].replace(
        "stub(&x);", "if (0)\n\t\tscaled(x);"
    )
    mini.commit_changes(tree, {"kernel/bystander.c": dead_call_source})
    header_changes = edit_header("scaled(int value)", "scaled(int value, int unused)")
    mini.edit_files(
        tree,
        header_changes
        | {"kernel/inliner.c": TREE_FILES["kernel/inliner.c"].replace("(x)", "(x, 0)")},
    )
    events, request = (
        [],
        Request(tree=str(tree), base="HEAD", out=str(tmp_path / "o"), preview=True),
    )
    with Cache() as cache:
        result = run_request(request, cache, events.append)
    [provisional_result] = [
        event.result for event in events if isinstance(event, ProvisionalResultEvent)
    ]
    assert (provisional_result.verdict, provisional_result.provisional) == ("pass", True)
    assert (result.verdict, result.provisional) == ("fail", False)


def test_every_report_says_provisional_and_the_gate_rejects_it(tree, run_pipeline, tmp_path):
    result = run_pipeline(tree, BODY_EDIT, quick=True)
    for report in (cover, html, junit, markdown, terminal):
        assert "PROVISIONAL PASS" in report.render_report(result).replace("</span>", "")
    merged = shards.collect_shards([tmp_path / "out"], tmp_path / "merged")
    assert merged.verdict == "unjudged"
    assert "provisional" in merged.missing_result_messages[0]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("void (*hook)(int);\n", "void (*hook)(long);\n"),
        ("typedef int work_t(int);\n", "typedef int work_t(long);\n"),
        ("DECLARE_PER_CPU(int, count);\n", "DECLARE_PER_CPU(long, count);\n"),
        ("extern int count __aligned(8);\n", "extern int count __aligned(16);\n"),
        ("enum {\n\tA,\n\tB,\n};\n", "enum {\n\tB,\n\tA,\n};\n"),
        ("#include <a.h>\n#include <b.h>\n", "#include <b.h>\n#include <a.h>\n"),
        ("#ifdef A\nstruct s { int x; };\n#endif\n", "#ifdef B\nstruct s { int x; };\n#endif\n"),
        (
            "static inline int on(void) { return 0; }\n",
            "static inline int on(void) { return 1; }\n",
        ),
    ],
)
def test_edits_outside_function_definitions_are_unsupported(old, new):
    assert find_edited_definitions("x.h", old, new) is None


def test_comments_blank_lines_and_line_endings_are_no_edit():
    definitions = find_edited_definitions(
        "x.h", HEADER, "/* New. */\n\n" + HEADER.replace("\n", "\r\n")
    )
    assert (definitions.functions, definitions.macros) == (set(), set())
