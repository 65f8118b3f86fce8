"""The parsers for Makefiles, Kconfig files and #if directives."""

import itertools
import re
import subprocess

import pytest

from kxlab.build.config_selection.hunk_conditions import HunkConditionReader
from kxlab.cache import Cache
from kxlab.config.architecture import get_arch
from kxlab.source.kbuild import kconfig, makefiles
from kxlab.source.kbuild.preprocessor import parse_conditionals, parse_if_expression
from kxlab.source.resolution import SourceOptions, resolve_sources
from kxlab.source.store import SourceStore
from support import mini

MAKEFILE = """\
obj-$(CONFIG_A) += composite.o # comment.o
composite-$(CONFIG_B) += part.o
composite-objs += sub/nested.o \\
\t$(helpers-y)
helpers-$(CONFIG_C) := helper.o
unused := unused.o
ifdef CONFIG_A
obj-y += first.o both.o
else ifeq ($(CONFIG_B),y)
  ifneq ($(CONFIG_C),)
\tobj-y += second.o
  endif
else
obj-y += third.o both.o
endif
ifeq ($(CONFIG_A)$(CONFIG_B),yy)
obj-$(subst m,y,$(CONFIG_C)) += all.o
endif
ifneq ($(CONFIG_A)$(CONFIG_C),)
obj-$(CONFIG_B:m=y) += any.o
endif
obj-$(CONFIG_B) += twice.o
obj-$(CONFIG_C) += twice.o
"""
OBJECTS = re.findall(r"([\w/]+)\.o", MAKEFILE)


def create_reader(files):
    return lambda path: files.get(path, "")


@pytest.mark.parametrize("values", list(itertools.product("yn", repeat=3)))
def test_is_built_agrees_with_make(values):
    config = dict(zip("ABC", values, strict=True))
    variables = [f"CONFIG_{name}=y" for name in config if config[name] == "y"]
    rule = "all:;@echo $(foreach o,$(obj-y),$(o) $($(o:.o=-y)) $($(o:.o=-objs)))\n"
    command = ["make", "-sf", "-", *variables]
    expected = subprocess.check_output(command, input=MAKEFILE + rule, text=True).split()
    read_file, arch = create_reader({"net/Makefile": MAKEFILE}), get_arch("x86_64")
    built = {
        name for name in OBJECTS if makefiles.is_built(f"net/{name}.c", arch, config, read_file)
    }
    assert built == {name for name in OBJECTS if f"{name}.o" in expected}


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("net/core/tests/a.c", "CONFIG_NET && CONFIG_KUNIT && CONFIG_A_TEST"),
        ("net/core/tests/included.c", "CONFIG_NET && CONFIG_KUNIT"),
        ("arch/x86/pci/b.c", "CONFIG_PCI"),
    ],
)
def test_a_file_inherits_the_conditions_of_its_directories(path, expected):
    files = {
        "Kbuild": "obj-$(CONFIG_NET) += net/\n",
        "net/Makefile": "ifdef CONFIG_KUNIT\nobj-y += core/tests/\nendif\n",
        "net/core/tests/Makefile": "obj-$(CONFIG_A_TEST) += a.o\n",
        "arch/x86/Kbuild": "obj-y += kernel/\n",
        "arch/x86/Makefile": "drivers-$(CONFIG_PCI) += arch/x86/pci/\n",
        "arch/x86/pci/Makefile": "obj-y += b.o\n",
    }
    assert str(makefiles.get_build_condition(path, create_reader(files))) == expected


@pytest.mark.parametrize(
    ("text", "can_be_true", "can_be_false"),
    [
        ("defined(CONFIG_A) && !defined CONFIG_B", True, False),
        ("IS_ENABLED(CONFIG_B) || (defined(CONFIG_A) && 0)", False, True),
        ("defined(MODULE) && defined(CONFIG_A)", True, True),
        ("CONFIG_A > 4", True, True),
        ("(" * 500 + "CONFIG_B" + ")" * 500, True, True),
    ],
)
def test_if_expressions(text, can_be_true, can_be_false):
    condition, config = parse_if_expression(text), {"A": "y"}
    assert condition.is_satisfied(config) == can_be_true
    assert condition.is_satisfied(config, False) == can_be_false


@pytest.mark.parametrize(
    ("text", "expected_settings"),
    [
        ("defined(CONFIG_A)", "y"),
        ("IS_BUILTIN(CONFIG_A)", "y"),
        ("CONFIG_A", "y"),
        ("IS_ENABLED(CONFIG_A)", "my"),
        ("IS_MODULE(CONFIG_A)", "m"),
        ("defined CONFIG_A_MODULE", "m"),
        ("!defined(CONFIG_A) && !defined(CONFIG_A_MODULE)", "n"),
        ("IS_REACHABLE(CONFIG_A)", "my"),
        ("!IS_REACHABLE(CONFIG_A)", "nm"),
        ("defined(MODULE)", "nmy"),
        ("!defined(MODULE)", "nmy"),
        ("!((X) == (Y || CONFIG_A))", "nmy"),
        ("!(X ? Y : Z || CONFIG_A)", "nmy"),
    ],
)
def test_if_expressions_distinguish_modular_from_builtin(text, expected_settings):
    condition = parse_if_expression(text)
    assert "".join(x for x in "nmy" if condition.is_satisfied({"A": x})) == expected_settings


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("BITS_PER_LONG == 64", "CONFIG_64BIT"),
        ("(BITS_PER_LONG==32)", "!CONFIG_64BIT"),
        ("BITS_PER_LONG != 32", "CONFIG_64BIT"),
        ("64 > BITS_PER_LONG", "!CONFIG_64BIT"),
        ("BITS_PER_LONG == 128", "0"),
        ("BITS_PER_LONG_LONG == 64", "?"),
    ],
)
def test_bits_per_long_is_a_test_of_64bit(text, expected):
    assert str(parse_if_expression(text)) == expected


def test_elifdef_and_elifndef_start_branches():
    lines = ["#ifdef CONFIG_A", "#elifdef CONFIG_B", "#elifndef CONFIG_C", "code", "#endif"]
    regions, _ = parse_conditionals(lines)
    assert [str(each.condition) for each in regions[3]] == ["!CONFIG_A && !CONFIG_B && !CONFIG_C"]


def test_an_elif_requires_that_the_earlier_branches_are_not_taken():
    lines = ["#ifdef CONFIG_A", "#elif CONFIG_B && \\", "CONFIG_C", "code", "#endif"]
    regions, directive_indices = parse_conditionals(lines)
    assert [str(region.condition) for region in regions[3]] == ["!CONFIG_A && CONFIG_B && CONFIG_C"]
    assert directive_indices == {0, 1, 2, 4}


def test_options_are_located_by_line_and_help_text_defines_none():
    text = "config A\n\tdepends on \\\n\t\tX\n\thelp\n\t  config NO\nmenuconfig B # comment\n"
    assert kconfig.find_defined_options(text, 5) == ["A"]
    assert kconfig.find_defined_options(text, 6) == ["A", "B"]


def test_an_included_kunit_file_has_the_condition_of_its_include_directive(tmp_path):
    files = {
        "drivers/extra.c": '#ifdef CONFIG_EXTRA_TEST\n#include "tests/extra_kunit.c"\n#endif\n',
        "drivers/tests/extra_kunit.c": "int extra_suite;\n",
    }
    tree = mini.write_tree(tmp_path / "linux", files)
    with Cache(tmp_path / "cache") as cache:
        source_store = SourceStore(cache)
        source = resolve_sources(SourceOptions(tree=str(tree)), source_store, None).sources.base
        reader = HunkConditionReader(source, source_store)
        condition = reader.get_file_condition("drivers/tests/extra_kunit.c", get_arch("x86_64"))
    assert condition.find_missing_options({}) == {"EXTRA": "y", "EXTRA_TEST": "y"}
