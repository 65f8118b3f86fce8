"""Satisfiability, proposed configs, and changed or undefined options, on small Kconfig trees."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from kxlab.build.config_selection import kconfig_queries
from kxlab.build.config_selection.kconfig_index import load_solver
from kxlab.build.config_selection.kconfig_queries import KconfigQueries, is_satisfiable_on_any_arch
from kxlab.build.config_selection.option_changes import find_undefined_options, list_changed_options
from kxlab.cache import Cache
from kxlab.config.architecture import get_arch
from kxlab.model.base import Sides
from kxlab.source.hunks import diff_sources
from kxlab.source.kbuild.conditions import require_option
from kxlab.source.kbuild.preprocessor import parse_if_expression
from kxlab.source.store import REGULAR, File, SourceStore


def define_option(name, *attributes):
    return f"config {name}\n" + "".join(f"\t{attribute}\n" for attribute in attributes)


BOOL, TRISTATE = 'bool "Prompt, if any" # comment', 'tristate "Prompt"'
ROOT_KCONFIG = "".join(
    [
        'source "arch/$(SRCARCH)/Kconfig"\n',
        *(define_option(name, BOOL) for name in ("EXPERT", "MODULES", "COMPILE_TEST", "NET")),
        define_option("BROKEN", "bool"),
        define_option("OBSOLETE", BOOL, "depends on BROKEN"),
        define_option("FORCED", "bool", "depends on BROKEN"),
        define_option("FORCER", BOOL, "select FORCED if NET"),
        define_option("LIBRARY", TRISTATE),
        define_option("CLIENT", TRISTATE, "select LIBRARY"),
        define_option("DEPENDENT", TRISTATE, "depends on LIBRARY"),
        define_option("BOOL_DEPENDENT", BOOL, "depends on LIBRARY"),
        define_option("DEPENDENT_SELECTOR", TRISTATE, "depends on LIBRARY", "select DEPENDENT"),
        define_option("BOOL_SELECTOR", BOOL, "depends on LIBRARY != n", "select DEPENDENT"),
        define_option("ONLY_MODULE", TRISTATE, "depends on m"),
        define_option("FIRST_DEFAULT", "bool", "default n if NET", "default y"),
        define_option("IMPLIED", "bool", "depends on NET"),
        define_option("IMPLIER", BOOL, "imply IMPLIED"),
        define_option("PLATFORM_DRIVER", BOOL, "depends on ARCH_BOARD || COMPILE_TEST"),
        define_option("CC_IS_CLANG", 'def_bool $(success,test "$(cc-name)" = Clang)'),
        define_option("PORTABLE", BOOL, "depends on CC_IS_CLANG || (NET && LIBRARY)"),
        define_option("COUNT", 'int "Count"', "depends on NET", "default 4"),
        define_option("LARGE", "def_bool COUNT > 8"),
        define_option("ENDS_IN_MODULE", BOOL),
        'menu "Hidden"\n\tvisible if NET\n',
        define_option("MENU_DEFAULT", BOOL, "default y"),
        'endmenu\nchoice\n\tprompt "Tick"\n\tdefault FAST\n',
        define_option("SLOW", BOOL),
        define_option("FAST", BOOL),
        'endchoice\nif NET\nsource "net/Kconfig"\nendif\n',
    ]
)
NET_KCONFIG = define_option("INET", BOOL) + define_option("IPV6", TRISTATE, "depends on INET")
FILES = {
    "Kconfig": ROOT_KCONFIG,
    "net/Kconfig": NET_KCONFIG,
    "net/inet.c": "#ifdef CONFIG_IPV6_MODULE\n#endif\n#ifdef CONFIG_STALE\n#endif\n",
    "net/private.h": "#define CONFIG_PRIVATE 1\nenum { CONFIG_ENUMERATOR };\n",
    "net/Makefile": "ccflags-y += -DCONFIG_FLAG\nCONFIG_ASSIGNED := y\n",
    "tools/config.h": "#define CONFIG_TYPO 1\n#ifdef CONFIG_IPV6\n#endif\n",
    "arch/x86/Kconfig": define_option(
        "64BIT", 'bool "64-bit" if "$(ARCH)" = "x86"', 'default "$(ARCH)" != "i386"'
    )
    + define_option("ARCH_BOARD", BOOL),
    "arch/mips/Kconfig": define_option("MIPS", "def_bool y"),
}


def create_file(text):
    return File(REGULAR, text.encode())


@pytest.fixture
def source_store(tmp_path):
    with Cache(tmp_path / "cache") as cache:
        yield SourceStore(cache)


@pytest.fixture
def source(source_store):
    return source_store.import_files(FILES, lambda paths: [create_file(FILES[x]) for x in paths])


@pytest.fixture
def queries(source_store, source):
    return KconfigQueries(source_store, source, get_arch("x86_64"))


@pytest.fixture
def apply_changes(source_store, source):
    """Return a function from changed files to the hunks, the sources and the source store."""

    def apply_changes(changes):
        files = {path: create_file(text) for path, text in changes.items()}
        patched = source_store.derive_source(source, files)
        return diff_sources(source, patched, source_store), Sides(source, patched), source_store

    return apply_changes


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("CONFIG_OBSOLETE", False),
        ("CONFIG_UNDEFINED", False),
        ("CONFIG_FORCED", True),
        ("CONFIG_FORCED && !CONFIG_NET", False),
        ("CONFIG_CLIENT && !CONFIG_LIBRARY", False),
        ("CONFIG_CLIENT_MODULE && !CONFIG_LIBRARY", True),
        ("CONFIG_ONLY_MODULE_MODULE", True),
        ("IS_BUILTIN(CONFIG_FIRST_DEFAULT) && CONFIG_NET", False),
        ("!CONFIG_FIRST_DEFAULT && !CONFIG_NET", False),
        ("CONFIG_IMPLIER && CONFIG_NET && !CONFIG_IMPLIED", False),
        ("CONFIG_IMPLIED && !CONFIG_NET", False),
        ("!CONFIG_MENU_DEFAULT", True),
        ("!CONFIG_MENU_DEFAULT && !CONFIG_NET", False),
        ("CONFIG_SLOW && CONFIG_FAST", False),
        ("!CONFIG_SLOW && !CONFIG_FAST", False),
        ("CONFIG_INET && !CONFIG_NET", False),
        ("CONFIG_IPV6_MODULE && !CONFIG_MODULES", False),
        ("CONFIG_ENDS_IN_MODULE && !CONFIG_MODULES", True),
        ("CONFIG_CC_IS_CLANG && CONFIG_LARGE", True),
        ("!defined(CONFIG_COUNT) && CONFIG_NET", False),
        ("!CONFIG_COUNT && CONFIG_NET", True),
        ("BITS_PER_LONG == 32", False),
        ("defined(A) && !defined(B)", True),
    ],
)
def test_satisfiability_follows_the_rules_of_kconfig(queries, expression, expected):
    assert queries.is_satisfiable(parse_if_expression(expression)) == expected


def test_architectures_that_share_a_directory_differ_by_arch(source_store, source):
    solver = load_solver(source_store, source, "x86", "i386")
    assert not solver.is_satisfiable(require_option("64BIT"))


@pytest.mark.parametrize(
    ("expression", "expected_options"),
    [
        ("1", {}),
        ("CONFIG_IPV6", {"NET": "y", "INET": "y", "IPV6": "y"}),
        ("IS_ENABLED(CONFIG_LIBRARY)", {"LIBRARY": "y"}),
        ("CONFIG_PLATFORM_DRIVER", {"COMPILE_TEST": "y", "PLATFORM_DRIVER": "y"}),
        ("CONFIG_PORTABLE", {"NET": "y", "LIBRARY": "y", "PORTABLE": "y"}),
        ("IS_ENABLED(CONFIG_ONLY_MODULE)", {"MODULES": "y", "ONLY_MODULE": "m"}),
        ("CONFIG_FAST", {}),
        ("!CONFIG_FAST", {"SLOW": "y"}),
        ("defined(MACRO) || CONFIG_NET", {"NET": "y"}),
    ],
)
def test_minimal_configs(queries, expression, expected_options):
    options = queries.propose_minimal_config(parse_if_expression(expression))
    assert options == {"EXPERT": "y", **expected_options}


@pytest.mark.parametrize("expression", ["CONFIG_OBSOLETE", "!CONFIG_EXPERT"])
def test_no_minimal_config_is_proposed_for_an_impossible_condition(queries, expression):
    assert queries.propose_minimal_config(parse_if_expression(expression)) is None


@pytest.mark.parametrize("caller", ["NET", "BOOL_DEPENDENT"])
def test_a_modular_config_has_a_builtin_caller_and_a_modular_provider(queries, caller):
    options = queries.propose_modular_config(require_option(caller), require_option("LIBRARY"))
    assert options == {"EXPERT": "y", "MODULES": "y", caller: "y", "LIBRARY": "m"}


@pytest.mark.parametrize("caller", ["CLIENT", "DEPENDENT"])
def test_there_is_no_modular_config_if_the_caller_forces_its_provider(queries, caller):
    assert queries.propose_modular_config(require_option(caller), require_option("LIBRARY")) is None


@pytest.mark.parametrize("name", ["FORCER", "FORCED", "BROKEN"])
def test_a_select_with_unmet_dependencies_is_listed(queries, name):
    (condition,) = queries.list_unmet_select_conditions([name])
    assert queries.propose_minimal_config(condition) == {"EXPERT": "y", "FORCER": "y", "NET": "y"}


def test_a_select_is_unmet_if_it_forces_y_on_an_option_that_is_limited_to_m(queries):
    assert queries.list_unmet_select_conditions(["DEPENDENT_SELECTOR"]) == []
    (condition,) = queries.list_unmet_select_conditions(["BOOL_SELECTOR"])
    options = queries.propose_minimal_config(condition)
    assert (options["BOOL_SELECTOR"], options["LIBRARY"]) == ("y", "m")


def test_results_are_cached_until_a_kconfig_file_changes(queries, apply_changes, monkeypatch):
    def is_inet_satisfiable(changes):
        _, sources, source_store = apply_changes(changes)
        new_queries = KconfigQueries(source_store, sources.patched, get_arch("x86_64"))
        return new_queries.is_satisfiable(require_option("INET"))

    assert queries.is_satisfiable(require_option("INET"))
    assert not is_inet_satisfiable({"net/Kconfig": ""})
    monkeypatch.delattr(kconfig_queries, "load_solver")
    assert is_inet_satisfiable({"net/inet.c": "int a;\n"})


def test_threads_share_a_solver(queries):
    names = ["OBSOLETE", "IPV6", "BROKEN", "FORCED", "MIPS", "SLOW"]
    with ThreadPoolExecutor(len(names)) as executor:
        results = list(executor.map(queries.is_satisfiable, map(require_option, names)))
    assert results == [False, True, False, True, False, True]


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("CONFIG_MIPS", True),
        ("CONFIG_ARCH_BOARD && BITS_PER_LONG == 32", True),
        ("CONFIG_PRIVATE && defined(CONFIG_FLAG)", True),
        ("CONFIG_MIPS && CONFIG_ARCH_BOARD", False),
        ("CONFIG_OBSOLETE", False),
        ("CONFIG_UNDEFINED", False),
        ("0", False),
    ],
)
def test_dead_code_is_unsatisfiable_on_every_arch(source_store, source, expression, expected):
    condition = parse_if_expression(expression)
    assert is_satisfiable_on_any_arch(source_store, source, condition) == expected


@pytest.mark.parametrize(
    ("path", "old", "new", "expected_names"),
    [
        ("net/Kconfig", "depends on INET", "depends on NET", ["IPV6"]),
        ("net/Kconfig", "config IPV6", "config IPV7", ["IPV6", "IPV7"]),
        ("net/Kconfig", "config IPV6", "\thelp\n\t  Text.\n\nconfig IPV6", []),
        ("Kconfig", "visible if NET", "visible if EXPERT", ["MENU_DEFAULT"]),
        ("Kconfig", "default FAST", "default SLOW", ["FAST", "SLOW"]),
        ("Kconfig", "\nif NET", "\nif EXPERT", ["INET", "IPV6"]),
        ("Kconfig", 'source "arch/$(SRCARCH)/Kconfig"', "", ["64BIT", "ARCH_BOARD", "MIPS"]),
    ],
)
def test_changed_options(apply_changes, path, old, new, expected_names):
    changes = {path: FILES[path].replace(old, new)}
    assert list_changed_options(*apply_changes(changes)) == expected_names


@pytest.mark.parametrize(
    ("path", "added_line"),
    [
        ("net/inet.c", "#ifdef CONFIG_TYPO"),
        ("net/inet.c", "\tif (a && IS_ENABLED(CONFIG_TYPO))"),
        ("net/inet.c", "int a = CONFIG_TYPO;"),
        ("net/Makefile", "obj-$(CONFIG_TYPO) += a.o"),
        ("net/Makefile", "ifdef CONFIG_TYPO"),
        ("net/Kconfig", "\tselect TYPO if NET"),
        ("net/Kconfig", "\tdepends on $(cc-option,-DX) || TYPO"),
    ],
)
def test_a_new_use_of_an_undefined_option_is_reported(apply_changes, path, added_line):
    (diagnostic,) = find_undefined_options(*apply_changes({path: f"{FILES[path]}{added_line}\n"}))
    assert diagnostic.key == f"{path}: CONFIG_TYPO is undefined"
    assert (diagnostic.path, diagnostic.line) == (path, FILES[path].count("\n") + 1)


@pytest.mark.parametrize(
    ("path", "added_text"),
    [
        ("net/inet.c", "#if defined(CONFIG_MIPS) || defined(CONFIG_LIBRARY_MODULE)"),
        ("net/inet.c", "#if CONFIG_STALE || CONFIG_PRIVATE || CONFIG_FLAG"),
        ("net/inet.c", 'char *a = "IS_ENABLED(CONFIG_TYPO)"; /* = CONFIG_TYPO */'),
        ("net/inet.c", "#define HAS(x) IS_ENABLED(CONFIG_NET_##x)"),
        ("net/inet.c", "#define HAS(CONFIG_PARAMETER) IS_ENABLED(CONFIG_PARAMETER)"),
        ("net/inet.c", "int a = CONFIG_ENUMERATOR, b = READ_REGISTER(CONFIG_SIZE);"),
        ("net/inet.c", "#ifndef CONFIG_GUARD_H\n#define CONFIG_GUARD_H"),
        ("net/Makefile", "obj-$(CONFIG_ASSIGNED) += $(CONFIG_NET_$(BITS)) # $(CONFIG_TYPO)"),
        ("net/Kconfig", 'config BASE\n\thex "The BASE"\n\tdefault FF00 if MIPS\n\trange 0 0xFF'),
        ("net/Kconfig", "\tdefault N"),
        ("tools/config.h", "#ifdef CONFIG_HOST_FEATURE"),
    ],
)
def test_valid_uses_are_not_reported(apply_changes, path, added_text):
    assert find_undefined_options(*apply_changes({path: f"{FILES[path]}{added_text}\n"})) == []


def test_a_use_that_moves_to_another_file_is_not_new(apply_changes):
    changes = {"net/inet.c": "", "net/moved.c": FILES["net/inet.c"]}
    assert find_undefined_options(*apply_changes(changes)) == []


def test_the_remaining_uses_of_a_removed_option_are_reported(apply_changes):
    diagnostics = find_undefined_options(*apply_changes({"net/Kconfig": "config INET\n"}))
    assert [(each.path, each.line) for each in diagnostics] == [("net/inet.c", 1)]
    changes = {"net/Kconfig": "config INET\n", "net/inet.c": "#error CONFIG_IPV6 was removed\n"}
    assert find_undefined_options(*apply_changes(changes)) == []
