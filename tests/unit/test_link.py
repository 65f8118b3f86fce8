"""Link faults, found from the symbols of real objects."""

import os
import subprocess

import pytest

from kxlab.cache import Cache
from kxlab.checks.compile.fault import Severity
from kxlab.checks.compile.link import (
    find_link_faults,
    list_provider_conditions,
    list_users_of_lost_symbols,
)
from kxlab.checks.compile.link.object_symbols import Export, ObjectSymbols
from kxlab.source.store import SourceStore
from support.link import create_link_inputs

LICENSE = 'MODULE_LICENSE("GPL");\n'
DIVISION = "unsigned long long divide(unsigned long long a, unsigned b)\n{\n\treturn a / b;\n}\n"


def define_function(name, export="", specifiers="int"):
    return f"{specifiers} {name}(void)\n{{\n\treturn 1;\n}}\n" + (export and f"{export}({name});\n")


def define_caller(callee, name="call_function", specifiers="int"):
    return f"int {callee}(void);\n{specifiers} {name}(void)\n{{\n\treturn {callee}() + 1;\n}}\n"


CORE = (
    define_function("exported", "EXPORT_SYMBOL")
    + define_function("gpl_only", "EXPORT_SYMBOL_GPL")
    + define_function("internal")
    + define_function("early_setup", specifiers="int __init")
    + define_function("late_teardown", specifiers="int __exit")
    + define_function("overridable", specifiers="int __weak")
    + define_function("private", specifiers="static __attribute__((used)) int")
    + define_function("namespaced")
    + "EXPORT_SYMBOL_NS(namespaced, CORE);\n"
    + define_function("reserved")
    + 'EXPORT_SYMBOL_GPL_FOR_MODULES(reserved, "kvm,dri*");\n'
    + define_function("sometimes_exported")
    + "#ifdef CONFIG_FEATURE\nEXPORT_SYMBOL(sometimes_exported);\n"
    + define_function("feature_only", "EXPORT_SYMBOL")
    + '#include "included.c"\n'
    + "#endif\n"
    + "#define GENERATE(name) int generated_##name(void) { return 1; }\nGENERATE(function)\n"
)
FILES = {
    "kernel/Makefile": "obj-y += core.o caller.o\n",
    "kernel/core.c": CORE,
    "kernel/included.c": define_function("included"),
    "kernel/caller.c": "int caller_data;\n",
    "lib/Makefile": "obj-$(CONFIG_CRC) += crc.o\n",
    "lib/crc.c": define_function("crc", "EXPORT_SYMBOL") + LICENSE,
    "drivers/Kconfig": "config DRIVER\n\ttristate\n\tselect CRC\n",
    "drivers/Makefile": (
        "obj-$(CONFIG_DRIVER) += driver.o\nobj-$(CONFIG_OTHER) += other.o\n"
        "driver-y += main.o sibling.o\ndriver-$(CONFIG_DEBUG) += debug.o\n"
    ),
    "drivers/main.c": "int main_data;\n",
    "drivers/sibling.c": define_function("sibling") + LICENSE,
    "drivers/debug.c": define_function("debug"),
    "drivers/other.c": LICENSE,
    "arch/x86/lib/Makefile": "obj-y += helpers.o\n",
    "arch/x86/lib/helpers.S": "",
    "arch/x86/kernel/vmlinux.lds.S": "_etext = .;\n",
    "arch/s390/lib/Makefile": "obj-y += s390.o\n",
    "arch/s390/lib/s390.c": (
        "EXPORT_SYMBOL(internal);\n"
        + define_function("__udivdi3", "EXPORT_SYMBOL")
        + define_function("s390_only")
    ),
}
CONFIG = {"DRIVER": "m", "OTHER": "m", "CRC": "m"}
MODULE, BUILT_IN = "drivers/main.c", "kernel/caller.c"


@pytest.fixture
def create_inputs(tmp_path):
    with Cache(tmp_path / "cache") as cache:

        def create_with_defaults(changes, files=frozendict(), config=frozendict(), **options):
            return create_link_inputs(
                SourceStore(cache),
                tmp_path,
                FILES | dict(files),
                changes,
                CONFIG | dict(config),
                **options,
            )

        yield create_with_defaults


def get_message(inputs, severity=Severity.FINDING):
    [fault] = find_link_faults(inputs)
    assert fault.severity is severity
    return fault.message


@pytest.mark.parametrize(
    ("path", "callee", "config", "expected"),
    [
        (MODULE, "internal", {}, "in driver: kernel/core.c defines it, but nothing exports it"),
        (MODULE, "sometimes_exported", {}, "is not compiled, because it needs CONFIG_FEATURE"),
        (MODULE, "feature_only", {}, "is not compiled, because it needs CONFIG_FEATURE"),
        (MODULE, "crc", {"CRC": "n"}, "lib/crc.c is not compiled, because it needs CONFIG_CRC"),
        (MODULE, "debug", {}, "drivers/debug.c is not compiled, because it needs CONFIG_DEBUG"),
        (MODULE, "namespaced", {}, "from namespace CORE, but does not import it"),
        (MODULE, "__bad_udelay", {}, "use mdelay()"),
        (MODULE, "__adddf3", {}, "no floating-point arithmetic"),
        ("drivers/other.c", "reserved", {}, "exported only to kvm,dri*"),
        ("drivers/other.c", "sibling", {}, "nothing exports it"),
        (BUILT_IN, "crc", {}, "defines it in the module crc, with CONFIG_CRC=m"),
        (BUILT_IN, "crc", {"CRC": "n"}, "in kernel/caller.o, which is built in: its definition"),
        (BUILT_IN, "included", {}, "because it needs CONFIG_FEATURE"),
        (BUILT_IN, "private", {}, "it is static in kernel/core.c"),
        (BUILT_IN, "early_setup", {}, "call_function (section: .text) -> early_setup"),
        (BUILT_IN, "late_teardown", {}, "Remove __exit from late_teardown"),
    ],
)
def test_unreachable_symbol_is_a_finding(create_inputs, path, callee, config, expected):
    inputs = create_inputs({path: FILES[path] + define_caller(callee)}, config=config)
    message = get_message(inputs)
    assert callee in message
    assert expected in message


@pytest.mark.parametrize(
    ("path", "callee", "config"),
    [
        (MODULE, "exported", {}),
        (MODULE, "gpl_only", {}),
        (MODULE, "crc", {}),
        (MODULE, "sibling", {}),
        (MODULE, "feature_only", {"FEATURE": "y"}),
        (MODULE, "__SCT__might_resched", {}),
        (BUILT_IN, "internal", {}),
        (BUILT_IN, "namespaced", {}),
        (BUILT_IN, "overridable", {}),
        (BUILT_IN, "included", {"FEATURE": "y"}),
        (BUILT_IN, "crc", {"CRC": "y"}),
        (BUILT_IN, "_etext", {}),
    ],
)
def test_reachable_symbol_needs_no_compile(create_inputs, path, callee, config):
    header = {"include/api.h": f"int {callee}(void);\n"}
    inputs = create_inputs({path: define_caller(callee)}, header, config)
    assert find_link_faults(inputs) == []
    assert inputs.compilers.patched.compiled_paths == []


@pytest.mark.parametrize(
    ("path", "text"),
    [
        (MODULE, define_caller("reserved")),
        (MODULE, define_caller("namespaced") + "MODULE_IMPORT_NS(CORE);\n"),
        (MODULE, "int __weak internal(void);\n" + define_caller("internal")),
        (BUILT_IN, define_caller("generated_function")),
        (BUILT_IN, define_caller("early_setup", specifiers="int __init")),
        (BUILT_IN, "int early_setup(void);\nvoid *board_ops = early_setup;\n"),
        (BUILT_IN, define_function("overridable")),
        (BUILT_IN, define_function("private")),
    ],
)
def test_valid_change_has_no_fault(create_inputs, path, text):
    header = {"include/api.h": "int generated_function(void);\n"}
    assert find_link_faults(create_inputs({path: text}, header)) == []


@pytest.mark.parametrize(
    ("path", "callee"), [(BUILT_IN, "s390_only"), (BUILT_IN, "nowhere"), (MODULE, "_etext")]
)
def test_symbol_without_compiled_provider_is_an_advisory(create_inputs, path, callee):
    assert callee in get_message(create_inputs({path: define_caller(callee)}), Severity.ADVISORY)


def test_alias_provides_a_symbol_that_an_absent_file_defines_too(create_inputs):
    files = {
        "kernel/core.c": CORE + 'int crc(void)\n\t__weak __attribute__((alias("internal")));\n'
    }
    inputs = create_inputs({BUILT_IN: define_caller("crc")}, files, {"CRC": "n"})
    assert find_link_faults(inputs) == []


def test_division_helper_is_missing_only_on_32_bits(create_inputs):
    message = get_message(create_inputs({MODULE: DIVISION}))
    assert message.startswith('"__udivdi3" is undefined in driver: i386 has no such helper')
    assert find_link_faults(create_inputs({MODULE: DIVISION}, arch="x86_64")) == []


def test_division_helper_is_reported_on_the_line_that_divides(create_inputs):
    [fault] = find_link_faults(create_inputs({MODULE: DIVISION}))
    assert (fault.path, " / " in DIVISION.split("\n")[fault.line - 1]) == (MODULE, True)


def test_helper_that_the_architecture_defines_must_be_exported_to_modules(create_inputs):
    files = {"arch/x86/lib/helpers.S": ".globl __udivdi3\n__udivdi3:\n\tret\n"}
    assert find_link_faults(create_inputs({BUILT_IN: DIVISION}, files)) == []
    assert "nothing exports it" in get_message(create_inputs({MODULE: DIVISION}, files))


def test_architecture_that_links_libgcc_has_every_helper(create_inputs):
    files = {"arch/x86/Makefile": "libs-y += $(shell $(CC) -print-libgcc-file-name)\n"}
    assert find_link_faults(create_inputs({BUILT_IN: DIVISION}, files)) == []


def test_removed_helper_call_is_a_fix(create_inputs):
    inputs = create_inputs({MODULE: FILES[MODULE]}, {MODULE: DIVISION})
    assert "__udivdi3" in get_message(inputs, Severity.FIX)


@pytest.mark.parametrize("base_caller", [MODULE, "drivers/sibling.c"])
def test_fault_that_base_has_in_the_module_is_not_reported(create_inputs, base_caller):
    files = {base_caller: FILES[base_caller] + define_caller("crc", "old_caller")}
    inputs = create_inputs({MODULE: define_caller("crc")}, files, {"CRC": "n"})
    assert find_link_faults(inputs) == []


def test_fault_in_a_renamed_module_is_not_reported(create_inputs):
    text = define_caller("internal") + LICENSE
    changes = {
        "drivers/other.c": None,
        "drivers/renamed.c": text,
        "drivers/Makefile": FILES["drivers/Makefile"].replace("other", "renamed"),
    }
    assert find_link_faults(create_inputs(changes, {"drivers/other.c": text})) == []


def test_import_in_a_sibling_or_in_its_header_counts(create_inputs):
    for text in ("MODULE_IMPORT_NS(CORE);\n", '#include "imports.h"\n'):
        files = {
            "drivers/sibling.c": LICENSE + text,
            "drivers/imports.h": "MODULE_IMPORT_NS(CORE);\n",
        }
        assert find_link_faults(create_inputs({MODULE: define_caller("namespaced")}, files)) == []


def test_gpl_only_symbol_in_a_proprietary_module(create_inputs):
    files = {"drivers/sibling.c": 'MODULE_LICENSE("Proprietary");\n'}
    message = get_message(create_inputs({MODULE: define_caller("gpl_only")}, files))
    assert message.startswith('GPL-incompatible module driver uses GPL-only symbol "gpl_only"')


@pytest.mark.parametrize(
    ("callee", "path", "old", "new", "expected"),
    [
        ("exported", "kernel/core.c", "EXPORT_SYMBOL(exported);", "", "nothing exports it"),
        ("exported", "kernel/core.c", "_SYMBOL(exported)", "_SYMBOL_NS(exported, NEW)", "NEW"),
        ("crc", "lib/crc.c", "crc", "crc_v2", "lib/crc.c defines it on base"),
        ("sibling", "drivers/sibling.c", "int sibling", "int __init sibling", "section mismatch"),
        ("gpl_only", "drivers/sibling.c", '"GPL"', '"GPLv2"', "GPL-incompatible"),
        ("namespaced", "drivers/sibling.c", "MODULE_IMPORT_NS(CORE);", "", "does not import"),
    ],
)
def test_untouched_user_of_a_lost_symbol(create_inputs, callee, path, old, new, expected):
    files = FILES | {MODULE: define_caller(callee)}
    files["drivers/sibling.c"] += "MODULE_IMPORT_NS(CORE);\n"
    changes = {path: files[path].replace(old, new)}
    users = list_users_of_lost_symbols(create_inputs(changes, files))
    assert users == [MODULE]
    assert expected in get_message(create_inputs(changes, files, also=users))


def test_users_of_a_lost_export_are_modules_and_may_call_an_inline_wrapper(create_inputs):
    files = {
        "drivers/api.h": define_caller("exported", "wrapper", "static inline int"),
        MODULE: '#include "api.h"\nint call_function(void)\n{\n\treturn wrapper();\n}\n',
        BUILT_IN: define_caller("exported"),
    }
    changes = {"kernel/core.c": CORE.replace("EXPORT_SYMBOL(exported);", "")}
    assert list_users_of_lost_symbols(create_inputs(changes, files)) == [MODULE]


def test_moved_definition_is_neither_lost_nor_duplicated(create_inputs):
    function = define_function("exported", "EXPORT_SYMBOL")
    changes = {"kernel/core.c": CORE.replace(function, ""), BUILT_IN: function}
    inputs = create_inputs(changes, {MODULE: define_caller("exported")})
    assert list_users_of_lost_symbols(inputs) == []
    assert find_link_faults(inputs) == []


def test_provider_that_fails_to_compile_gives_no_link_fault(create_inputs):
    changes = {"lib/crc.c": FILES["lib/crc.c"] + "error", MODULE: define_caller("crc")}
    assert find_link_faults(create_inputs(changes)) == []


def test_export_without_its_definition(create_inputs):
    text = f"#ifdef CONFIG_FEATURE\n{define_function('optional')}#endif\nEXPORT_SYMBOL(optional);\n"
    assert "needs CONFIG_FEATURE" in get_message(create_inputs({BUILT_IN: text}))


def test_removed_select_loses_the_provider(create_inputs):
    changes = {"drivers/Kconfig": "config DRIVER\n\ttristate\n"}
    files = {MODULE: define_caller("crc") + define_caller("debug", "call_debug")}
    inputs = create_inputs(changes, files, {"DEBUG": "y"}, also=[MODULE])
    assert [(path, str(each)) for path, each in list_provider_conditions(inputs)] == [
        (MODULE, "CONFIG_CRC")
    ]
    inputs = create_inputs(changes, files, {"CRC": "n"}, base_config=CONFIG, also=[MODULE])
    assert '"crc" is undefined in driver' in get_message(inputs)


def test_removed_select_may_have_selected_the_provider_in_turn(create_inputs):
    files = {MODULE: define_caller("crc"), "drivers/Kconfig": "config DRIVER\n\tselect BUS\n"}
    inputs = create_inputs({"drivers/Kconfig": "config DRIVER\n"}, files, also=[MODULE])
    assert [str(condition) for _, condition in list_provider_conditions(inputs)] == ["CONFIG_CRC"]


def test_provider_conditions_omit_providers_that_the_caller_implies(create_inputs):
    callees = ("exported", "sibling", "crc", "feature_only", "debug")
    text = "".join(define_caller(callee, f"call_{callee}") for callee in callees)
    conditions = list_provider_conditions(create_inputs({MODULE: text}))
    first, *others = [str(condition) for _, condition in conditions]
    assert first == "CONFIG_CRC"
    assert set(others) == {"CONFIG_DRIVER && CONFIG_DEBUG", "CONFIG_FEATURE"}


def test_removed_license(create_inputs):
    inputs = create_inputs({"drivers/sibling.c": define_function("sibling")})
    assert get_message(inputs).startswith("missing MODULE_LICENSE() in driver")


def test_new_module_needs_a_license(create_inputs):
    changes = {"lib/Makefile": FILES["lib/Makefile"] + "obj-m += new.o\n", "lib/new.c": "int a;\n"}
    assert get_message(create_inputs(changes)).startswith("missing MODULE_LICENSE() in new")
    assert find_link_faults(create_inputs(changes | {"lib/new.c": LICENSE})) == []


def test_license_that_base_lacks_too_is_not_reported(create_inputs):
    changes = {"drivers/other.c": "int b;\n", "drivers/Kconfig": "\n"}
    assert find_link_faults(create_inputs(changes, {"drivers/other.c": "int a;\n"})) == []


@pytest.mark.parametrize(
    ("path", "text", "expected"),
    [
        (BUILT_IN, define_function("internal"), '"internal" in vmlinux'),
        (MODULE, define_function("sibling"), '"sibling" in driver'),
        (MODULE, define_function("crc", "EXPORT_SYMBOL"), "exported twice"),
    ],
)
def test_second_definition(create_inputs, path, text, expected):
    assert expected in get_message(create_inputs({path: text}))


def test_second_definition_in_another_module_needs_both_built_in(create_inputs):
    changes = {MODULE: define_function("crc")}
    inputs = create_inputs(changes)
    assert find_link_faults(inputs) == []
    [(path, condition)] = list_provider_conditions(inputs)
    assert (path, str(condition)) == (MODULE, "!CONFIG_CRC")
    inputs = create_inputs(changes, config={"DRIVER": "y", "CRC": "y"})
    assert 'multiple definition of "crc" in vmlinux' in get_message(inputs)


def test_tracepoint_must_be_exported_to_modules(create_inputs):
    header = """
#undef TRACE_EVENT
#ifdef CREATE_TRACE_POINTS
#define TRACE_EVENT(event, unused) int __tracepoint_##event;
#else
#define TRACE_EVENT(event, unused) extern int __tracepoint_##event; \\
\tstatic inline int trace_##event(void) { return __tracepoint_##event; }
#endif
TRACE_EVENT(wakeup, 0)
"""
    definition = '#define CREATE_TRACE_POINTS\n#include "../include/events.h"\n'
    user = '#include "../include/events.h"\nint call(void)\n{\n\treturn trace_wakeup();\n}\n'
    files = {"include/events.h": header, BUILT_IN: definition}
    assert "nothing exports it" in get_message(create_inputs({MODULE: user}, files))
    files[BUILT_IN] += "EXPORT_TRACEPOINT_SYMBOL(wakeup);\n"
    assert find_link_faults(create_inputs({MODULE: user}, files)) == []
    inputs = create_inputs({BUILT_IN: definition}, files | {MODULE: user})
    assert list_users_of_lost_symbols(inputs) == [MODULE]


@pytest.mark.parametrize(
    ("path", "text", "expected_words"),
    [
        (MODULE, DIVISION, ["__udivdi3", "*UND*"]),
        (MODULE, define_caller("namespaced"), ["__export_symbol_namespaced"]),
        (BUILT_IN, define_caller("early_setup"), ["*UND*", ".init.text"]),
        ("drivers/other.c", "int a;\n", ["missing MODULE_LICENSE()"]),
    ],
)
def test_replay_command_shows_the_symbols(create_inputs, path, text, expected_words):
    inputs = create_inputs({path: text})
    [fault] = find_link_faults(inputs)
    assert fault.make_arguments[0] == path.replace(".c", ".o")
    environment = os.environ | {"O": str(inputs.compilers.patched.output_directory)}
    completed = subprocess.run(
        ["sh", "-c", fault.replay_command], env=environment, capture_output=True, text=True
    )
    assert completed.returncode == 0
    assert all(word in completed.stdout for word in expected_words)


def test_exports_of_linux_6_1_are_read(tmp_path):
    assembly = """
        .section __ksymtab_strings, "aMS", %progbits, 1
        __kstrtabns_plain: .asciz ""
        __kstrtabns_restricted: .asciz "CORE"
        .section "___ksymtab+plain", "a"
        .section "___ksymtab_gpl+restricted", "a"
    """
    file = tmp_path / "exports.o"
    subprocess.run(["as", "-o", file], input=assembly, text=True, check=True)
    assert ObjectSymbols(file).exports == {
        "plain": Export(False, ""),
        "restricted": Export(True, "CORE"),
    }
