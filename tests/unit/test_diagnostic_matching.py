"""Which warnings are new, on the output of real compilers."""

import os
import subprocess

import pytest

from kxlab.build import logs
from kxlab.model.diagnostic_matching import find_new_diagnostics
from support import mini
from support.diffs import compute_hunks

UNUSED = "\tint unused;\n"
SEPARATOR = "".join(f"int global{number};\n" for number in range(8))


def define_function(name, body=""):
    return f"int {name}(int {name}_argument)\n{{\n{body}\treturn {name}_argument;\n}}\n"


def create_source(*functions):
    return SEPARATOR.join(functions)


FIRST, SECOND = define_function("first"), define_function("second")
FIRST_WARNS, SECOND_WARNS = define_function("first", UNUSED), define_function("second", UNUSED)
BASE = create_source(FIRST_WARNS, SECOND)


@pytest.fixture(params=["x86_64-linux-gnu-gcc", "clang"])
def find_new_warnings(request, tmp_path):
    def compile_files(files):
        mini.edit_files(tmp_path, files)
        command = [request.param, "-Wall", "-O2", "-Wframe-larger-than=1024", "-c", *files]
        env = os.environ | {"LC_ALL": "C"}
        completed = subprocess.run(
            command, cwd=tmp_path, env=env, capture_output=True, text=True, check=True
        )
        warnings = logs.parse_warnings(completed.stderr.splitlines())
        assert warnings
        return warnings

    def compare_sources(base, patched):
        base_files = {"a.c": base}
        patched_files = patched if isinstance(patched, dict) else {"a.c": patched}
        hunks = compute_hunks(base_files, patched_files)
        new_warnings = find_new_diagnostics(
            compile_files(base_files), compile_files(patched_files), hunks
        )
        return [(warning.path, warning.line) for warning in new_warnings]

    return compare_sources


def test_a_fix_in_one_function_does_not_hide_a_warning_in_another(find_new_warnings):
    assert find_new_warnings(BASE, create_source(FIRST, SECOND_WARNS)) == [("a.c", 15)]


def test_a_fix_does_not_hide_a_warning_in_a_new_function(find_new_warnings):
    patched = create_source(FIRST, SECOND + define_function("third", UNUSED))
    assert find_new_warnings(BASE, patched) == [("a.c", 19)]


def test_of_two_equal_warnings_the_added_one_is_new(find_new_warnings):
    base, patched = create_source(FIRST, SECOND_WARNS), create_source(FIRST_WARNS, SECOND_WARNS)
    assert find_new_warnings(base, patched) == [("a.c", 3)]


@pytest.mark.parametrize(
    "patched",
    [
        pytest.param("int added;\n\n" + BASE, id="shifted"),
        pytest.param(BASE.replace("first", "renamed"), id="renamed"),
        pytest.param(BASE.replace("int unused", "long unused"), id="edited"),
        pytest.param(create_source(SECOND, FIRST_WARNS), id="reordered"),
        pytest.param({"a.c": create_source("", SECOND), "b.c": FIRST_WARNS}, id="other-file"),
        pytest.param(
            create_source(
                "int helper(int);\n" + define_function("first", "\thelper(1);\n"),
                SECOND + define_function("helper", UNUSED),
            ),
            id="extracted",
        ),
    ],
)
def test_a_warning_that_only_moved_is_not_new(find_new_warnings, patched):
    assert find_new_warnings(BASE, patched) == []


def test_a_warning_whose_function_is_merged_into_its_caller_is_not_new(find_new_warnings):
    base = create_source(FIRST_WARNS, define_function("second", "\tfirst(1);\n"))
    assert find_new_warnings(base, create_source("", SECOND_WARNS)) == []


def test_a_warning_that_names_a_renamed_function_is_not_new(find_new_warnings):
    base = f"static {FIRST}"
    assert find_new_warnings(base, base.replace("first", "renamed")) == []


@pytest.mark.parametrize("specifiers", ["extern inline long", "noinline int"])
def test_an_edited_inline_function_does_not_hide_a_warning_in_another(
    find_new_warnings, specifiers
):
    base = create_source(f"extern inline {FIRST_WARNS}", SECOND)
    patched = create_source(FIRST.replace("int", specifiers, 1), SECOND_WARNS)
    definition = "#define noinline __attribute__((noinline))\n"
    assert find_new_warnings(definition + base, definition + patched) == [("a.c", 16)]


def test_an_oversized_frame_that_inlining_moves_to_the_caller_is_not_new(find_new_warnings):
    base = (
        "#define noinline __attribute__((noinline))\n"
        "#define __always_inline inline __attribute__((always_inline))\n"
        "void use(char *);\n"
    ) + create_source(
        "static noinline " + define_function("first", "\tchar bytes[4000];\n\tuse(bytes);\n"),
        define_function("second", "\tfirst(1);\n"),
    )
    assert find_new_warnings(base, base.replace("static noinline", "static __always_inline")) == []


def test_a_smaller_oversized_frame_is_not_new(find_new_warnings):
    base = "void use(char *);\n" + define_function("first", "\tchar bytes[4000];\n\tuse(bytes);\n")
    assert find_new_warnings(base, base.replace("4000", "2000")) == []


@pytest.mark.parametrize(
    ("patched", "expected_kinds"),
    [
        pytest.param(create_source(FIRST, SECOND_WARNS), {"x86_64": {"warning"}}, id="exchanged"),
        pytest.param("int added;\n" + BASE.replace("first", "renamed"), {}, id="renamed"),
    ],
)
def test_a_run_matches_warnings_through_its_diff(tmp_path, patched, expected_kinds):
    tree = mini.create_repository(tmp_path / "linux", {"kernel/core.c": mini.CORE_SOURCE + BASE})
    mini.edit_files(tree, {"kernel/core.c": mini.CORE_SOURCE + patched})
    assert (
        mini.run_change(tmp_path, "--tree", tree, "--base", "HEAD").finding_kinds == expected_kinds
    )
