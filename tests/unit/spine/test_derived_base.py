"""On a cold cache, base is derived from patched wherever that provably gives the same kernel."""

from pathlib import Path

import pytest

from kxlab.build.elf_comparison import read_loaded_sections
from kxlab.model.base import Sides
from kxlab.source.inline_edits import find_inline_edits, index_macros
from support import mini

PATH = "include/linux/helpers.h"
HEADER = """#define SHARED 5
#define JOIN(a, b) a##b
#define LOCATION __LINE__
int elsewhere(int value);

static inline int scaled(int value)
{
\treturn value * 7 + SHARED;
}

static inline void stub(int *value)
{
}

static inline int locate(void)
{
\treturn LOCATION;
}
"""
BODIES = {
    "inliner": "return scaled(x);",
    "caller": "return elsewhere(x) + 1;",
    "stubbed": "stub(&x);\n\treturn x;",
    "locator": "return locate() + x;",
    "bystander": "return x * SHARED;",
}
INCLUDE = "#include <linux/helpers.h>\n"


def define_function(name, body):
    return f"{INCLUDE}int {name}(int x)\n{{\n\t{body}\n}}\n"


STEMS = {*BODIES, "elsewhere"}
TREE_FILES = {
    PATH: HEADER,
    "kernel/Makefile": mini.KERNEL_MAKEFILE + "".join(f"obj-y += {x}.o\n" for x in sorted(STEMS)),
    "kernel/elsewhere.c": define_function("elsewhere", "return x + 2;"),
} | {f"kernel/{name}.c": define_function(name, body) for name, body in BODIES.items()}


def edit_header(old, new):
    assert HEADER.count(old) == 1
    return {PATH: HEADER.replace(old, new)}


BODY_EDIT = edit_header("value * 7", "value * value * 7")


@pytest.fixture
def tree(tmp_path):
    return mini.create_repository(tmp_path / "linux", TREE_FILES)


def get_compiled_stems(result, side):
    output_directory = Path(getattr(result.targets[0].build, side).output_directory)
    lines = (output_directory.parent / "build.log").read_text().splitlines()
    return {Path(line.split()[1]).stem for line in lines if line.startswith("  CC ")}


def read_base_sections(result):
    return read_loaded_sections(Path(result.targets[0].build.base.output_directory, "vmlinux"))


@pytest.mark.parametrize(
    ("changes", "expected_stems"),
    [
        (BODY_EDIT, {"inliner"}),
        (edit_header("*value)\n{\n", "*value)\n{\t++*value;\n"), {"stubbed"}),
        (edit_header("*value)\n{\n", "*value)\n{\n\t++*value;\n"), {"stubbed", "locator"}),
        (
            edit_header(
                "int elsewhere(int value);",
                "static inline int elsewhere(int value) { return value; }",
            )
            | {"kernel/elsewhere.c": INCLUDE},
            {"caller", "elsewhere"},
        ),
        (edit_header("SHARED 5", "SHARED 6"), STEMS | {"core"}),
    ],
    ids=["body", "stub", "shifted line", "extern to inline", "shared macro"],
)
def test_base_compiles_only_objects_that_can_differ_and_equals_a_clean_build(
    tree, run_pipeline, changes, expected_stems, tmp_path, monkeypatch
):
    result = run_pipeline(tree, changes)
    assert (result.verdict, result.provisional) == ("pass", False)
    assert get_compiled_stems(result, "base") & {*STEMS, "core"} == expected_stems
    monkeypatch.setenv("KXLAB_CACHE", str(tmp_path / "other"))
    mini.edit_files(tree, TREE_FILES)
    clean_result = run_pipeline(tree, {"kernel/core.c": mini.CORE_SOURCE + "int more;\n"})
    assert read_base_sections(result) == read_base_sections(clean_result)


def test_a_warning_of_an_object_that_reaches_no_edit_is_new(tree, run_pipeline):
    result = run_pipeline(tree, edit_header("value)\n{\n}", "value)\n{\tint unused;\n}"))
    assert [finding.kind for finding in result.targets[0].findings] == ["warning"]
    assert get_compiled_stems(result, "base") >= STEMS


def test_the_next_revision_reuses_both_sides(tree, run_pipeline):
    first = run_pipeline(tree, BODY_EDIT)
    second = run_pipeline(tree, {"kernel/core.c": mini.CORE_SOURCE + "int more;\n"})
    assert get_compiled_stems(second, "patched") == {"core"}
    first_base, second_base = (x.targets[0].build.base for x in (first, second))
    assert first_base.output_directory == second_base.output_directory


def test_another_patch_gets_no_object_with_this_one_s_header(tree, run_pipeline):
    run_pipeline(tree, BODY_EDIT)
    result = run_pipeline(tree, {PATH: HEADER, "kernel/core.c": mini.CORE_SOURCE + "int more;\n"})
    assert get_compiled_stems(result, "base") >= STEMS - {"inliner"}


def test_a_header_that_base_cannot_compile_is_a_fix(tree, run_pipeline):
    mini.commit_changes(tree, edit_header("*value)\n{\n", "*value)\n{\ttypo++;\n"))
    mini.commit_changes(tree, {"kernel/stubbed.c": INCLUDE})
    result = run_pipeline(tree, {PATH: HEADER})
    assert result.targets[0].build.base.outcome == "fail"


def test_base_takes_nothing_from_a_build_that_ran_a_changed_program(tree, run_pipeline):
    rules = (
        "kernel/core.o: kernel/generator\n"
        "kernel/generator: $(srctree)/kernel/generator.c\n"
        "\t@mkdir -p kernel; $(HOSTCC) -Wp,-MMD,kernel/.generator.d -o $@ $<;"
        " mv kernel/.generator.d kernel/.generator.cmd\n"
        "\t@$@ >kernel/generated\n"
    )
    program = '#include <stdio.h>\nint main(void) { puts("%s"); }\n'
    makefile = TREE_FILES["kernel/Makefile"] + rules
    mini.commit_changes(tree, {"kernel/Makefile": makefile, "kernel/generator.c": program % "base"})
    result = run_pipeline(tree, BODY_EDIT | {"kernel/generator.c": program % "patched"})
    assert get_compiled_stems(result, "base") >= {*STEMS, "core"}
    base_directory = Path(result.targets[0].build.base.output_directory)
    assert (base_directory / "kernel/generated").read_text() == "base\n"


def test_a_change_under_scripts_gets_a_base_of_its_own(tree, run_pipeline):
    mini.commit_changes(tree, {"scripts/basic/tool.c": "int version = 1;\n"})
    result = run_pipeline(tree, BODY_EDIT | {"scripts/basic/tool.c": "int version = 2;\n"})
    assert get_compiled_stems(result, "base") >= {*STEMS, "core"}


MACROS = index_macros(
    [
        HEADER,
        "#define CHECK(x) ASSERT(x, __COUNTER__)\n#define ONCE(x) CHECK(x)\n",
        "#define KEEP(x) static void *__attribute__((__used__)) kept = &x\n",
        "#define scaled renamed\n",
    ]
)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("value * 7", "ONCE(value) * 7"),
        ("value * 7", "JOIN(val, ue) * 7"),
        ("value * 7", "__COUNTER__"),
        ("\treturn value", "\tKEEP(value);\n\treturn value"),
        ("\treturn value", "\textern int count __weak;\n\treturn value"),
        ("\treturn value", "#undef SHARED\n\treturn value"),
        ("inline int scaled", "inline long scaled"),
        ("static inline int scaled", "inline int scaled"),
        ("static inline void stub", "#ifdef X\n#endif\nstatic inline void stub"),
        ("JOIN(a, b)", "JOIN (a, b)"),
        ("int elsewhere(int value);", "struct task { int id; };"),
    ],
)
def test_an_edit_with_an_effect_outside_its_function_has_no_proof(old, new):
    assert not find_inline_edits(PATH, Sides(HEADER, edit_header(old, new)[PATH]), MACROS)


def test_a_moved_declaration_that_holds_its_line_number_has_no_proof():
    text = "enum { HERE = LOCATION };\n"
    assert find_inline_edits(PATH, Sides(text, text + "\n"), MACROS)
    assert not find_inline_edits(PATH, Sides(text, "\n" + text), MACROS)


def test_a_function_that_a_macro_renames_is_edited_under_both_names():
    edits = find_inline_edits(PATH, Sides(HEADER, BODY_EDIT[PATH]), MACROS)
    assert edits.functions >= {"scaled", "renamed"}
