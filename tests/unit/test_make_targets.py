"""Stand-alone Makefiles, dtc's diagnostics and kernel-doc, on trees of a few files."""

import pytest

from kxlab.build import kconfig, toolchain
from kxlab.build.kernel_build import BuildConfiguration
from kxlab.build.object_compiler.compiler import ObjectCompiler
from kxlab.build.object_compiler.preparer import PreparedDirectory, PrepareRecord, ResolvedConfig
from kxlab.cache import Cache
from kxlab.checks.compile import kernel_doc
from kxlab.checks.compile.make_targets import MakeTargetResult, build_make_targets, is_handled
from kxlab.checks.compile.make_targets.diagnostics import parse_log
from kxlab.checks.compile.make_targets.planner import MAX_BOARD_COUNT, plan_jobs
from kxlab.config.architecture import get_arch
from kxlab.context.host_resources import open_host_resources
from kxlab.model.base import Sides
from kxlab.source.hunks import diff_sources
from kxlab.source.store import EXECUTABLE, File

PROGRAM = '#include "value.h"\nint main(void)\n{\n\treturn VALUE;\n}\n'
BROKEN_PROGRAM = PROGRAM.replace("VALUE", "undeclared")
UNUSED_VARIABLE = "static int unused;\n"
MAKEFILE = "CFLAGS = -Wall\nall: first second\n"
FIRST, SECOND, HEADER = (f"tools/demo/{name}" for name in ("first.c", "second.c", "value.h"))
TOOL = {
    "tools/demo/Makefile": MAKEFILE,
    FIRST: PROGRAM,
    SECOND: PROGRAM,
    HEADER: "#define VALUE 0\n",
}
# It reports each line that contains "undocumented".
KERNEL_DOC = """#!/bin/sh
awk '/undocumented/ { print FILENAME ":" NR ": warning: " $2 " not described" }' "$2" >&2
"""


class Change:
    """Two sources, with an empty prepared directory."""

    def __init__(self, host, directory, base_files, changes):
        def create_file(text):
            return None if text is None else File(EXECUTABLE, text.encode())

        store = host.source_store
        base = store.import_files(
            list(base_files), lambda paths: [create_file(base_files[path]) for path in paths]
        )
        patched = store.derive_source(base, {path: create_file(changes[path]) for path in changes})
        self.builder, self.sources = host.builder, Sides(base, patched)
        self.hunks = diff_sources(base, patched, store)
        self.configuration = BuildConfiguration(
            get_arch("x86_64"), toolchain.find_toolchain("x86_64", "gcc"), kconfig.KconfigRequest()
        )
        prepared = PreparedDirectory(
            "key", self.configuration, ResolvedConfig("", ""), directory, PrepareRecord(True, "")
        )
        self.compilers = Sides(
            *(ObjectCompiler(host.builder, prepared, each) for each in (base, patched))
        )

    def build_targets(self, is_first_arch=True):
        return build_make_targets(self.compilers, self.hunks, is_first_arch)

    def find_kernel_doc_faults(self):
        return kernel_doc.find_faults(self.builder, self.configuration, self.sources, self.hunks)


@pytest.fixture
def create_change(tmp_path):
    (tmp_path / "prepared").mkdir()
    with Cache(tmp_path / "cache") as cache, open_host_resources(cache) as host:
        yield lambda files, changes: Change(host, tmp_path / "prepared", files, changes)


def list_faults(result):
    return [(fault.path, str(fault.kind), fault.severity.name) for fault in result.faults]


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("arch/arm64/boot/dts/arm/juno.dts", True),
        ("arch/x86/boot/compressed/misc.c", True),
        ("arch/x86/kernel/vmlinux.lds.S", True),
        ("scripts/kconfig/conf.c", True),
        ("tools/testing/selftests/net/tls.c", True),
        ("arch/x86/entry/vdso/vgetcpu.c", False),
        ("drivers/of/unittest-data/testcases.dtso", False),
        ("include/dt-bindings/gpio/gpio.h", False),
        ("include/uapi/linux/acct.h", False),
        ("scripts/dtc/libfdt/fdt.c", False),
    ],
)
def test_is_handled(path, expected):
    assert is_handled(path) is expected


def test_only_the_changed_program_is_built(create_change):
    change = create_change(TOOL | {SECOND: BROKEN_PROGRAM}, {FIRST: PROGRAM + "int value;\n"})
    assert change.build_targets() == MakeTargetResult(built_paths=frozenset({FIRST}))
    assert change.build_targets(is_first_arch=False) == MakeTargetResult()


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({FIRST: BROKEN_PROGRAM}, {(FIRST, "build", "FINDING")}),
        ({FIRST: PROGRAM + UNUSED_VARIABLE}, {(FIRST, "warning", "FINDING")}),
        ({HEADER: "#define OTHER 0\n"}, {(path, "build", "FINDING") for path in (FIRST, SECOND)}),
        ({FIRST: None}, {("", "build", "FINDING")}),
    ],
)
def test_new_diagnostic_is_a_finding(create_change, changes, expected):
    assert set(list_faults(create_change(TOOL, changes).build_targets())) == expected


def test_warning_of_base_is_no_fault(create_change):
    text = PROGRAM + UNUSED_VARIABLE
    result = create_change(TOOL | {FIRST: text}, {FIRST: "int value;\n" + text}).build_targets()
    assert result == MakeTargetResult(built_paths=frozenset({FIRST}))


def test_library_that_both_sides_lack_is_the_reason(create_change):
    files = TOOL | {"tools/demo/Makefile": MAKEFILE + "LDLIBS = -lkxlab_missing\n"}
    result = create_change(files, {FIRST: PROGRAM + "int value;\n"}).build_targets()
    assert (result.faults, result.built_paths) == ((), frozenset())
    assert "-lkxlab_missing" in result.unbuilt_reasons[FIRST]


def test_missing_system_header_is_the_reason(create_change):
    result = create_change(TOOL, {FIRST: "#include <kxlab_missing.h>\n" + PROGRAM}).build_targets()
    assert (result.faults, result.built_paths) == ((), frozenset())
    assert "kxlab_missing.h" in result.unbuilt_reasons[FIRST]


def test_source_without_a_target_is_built_by_the_default_goal(create_change):
    makefile = "all:\n\t$(CC) -c first.c\n\t$(CC) -c second.c\n"
    files = TOOL | {"tools/demo/Makefile": makefile, SECOND: BROKEN_PROGRAM}
    result = create_change(files, {FIRST: PROGRAM + "int value;\n"}).build_targets()
    assert result == MakeTargetResult(built_paths=frozenset({FIRST}))


def test_shared_source_is_built_through_one_program(create_change):
    path = "tools/demo/shared.c"
    files = TOOL | {"tools/demo/Makefile": MAKEFILE + "first second: shared.c\n", path: "int a;\n"}
    [fault] = create_change(files, {path: "int a = undeclared;\n"}).build_targets().faults
    assert fault.replay_command.endswith(" -k first")


def test_error_of_base_alone_is_a_fix(create_change):
    change = create_change(TOOL | {FIRST: BROKEN_PROGRAM}, {FIRST: PROGRAM + UNUSED_VARIABLE})
    assert (FIRST, "build", "FIX") in list_faults(change.build_targets())


def test_new_tool_is_no_fix(create_change):
    change = create_change({"README": "A tree.\n"}, TOOL | {FIRST: PROGRAM + UNUSED_VARIABLE})
    assert list_faults(change.build_targets()) == [(FIRST, "warning", "FINDING")]


def test_unlisted_source_and_script_are_unused(create_change):
    changes = {"tools/demo/third.c": PROGRAM, "tools/demo/run.sh": "true\n"}
    assert create_change(TOOL, changes).build_targets().unused_paths == set(changes)


def test_boards_of_an_include_are_bounded_and_varied(create_change):
    directory = "arch/x86/boot/dts"
    files = {f"{directory}/Makefile": "\n#\n", f"{directory}/soc.dtsi": "/ { };\n"}
    files[f"{directory}/module.dtsi"] = '#include "soc.dtsi"\n'
    files[f"{directory}/rare-board.dts"] = '/include/ "module.dtsi"\n'
    files |= {f"{directory}/common-{index}.dts": '#include "soc.dtsi"\n' for index in range(20)}
    change = create_change(files, {f"{directory}/soc.dtsi": "/ { node { }; };\n"})
    [[job]] = plan_jobs(change.compilers.patched, change.hunks, False).jobs_by_path.values()
    assert len(job.sources) == MAX_BOARD_COUNT
    assert f"{directory}/rare-board.dts" in job.sources


def test_dtc_diagnostics():
    log = """  DTC     a.dtb
a.dtsi:12.3-14.5: Warning (reg_format): /node: bad length
a.dtb: Warning (pci_device_reg): Failed prerequisite 'reg_format'
Error: b.dts:7.1-2 syntax error
FATAL ERROR: Unable to parse input tree
make: *** [scripts/Makefile.dtbs:131: b.dtb] Error 1
"""
    [error], [warning] = parse_log(log, False, str)
    assert (error.path, error.line, error.key) == ("b.dts", 7, "dtc: syntax error")
    assert (warning.path, warning.line) == ("a.dtsi", 12)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"a.c": "/**\n * old undocumented\n * new undocumented\n */\n"}, [("a.c", 3)]),
        ({"a.c": None, "b.c": "\n/**\n * old undocumented\n */\n"}, []),
        ({"a.c": "/**\n * renamed undocumented\n */\n"}, []),
        ({"b.c": "/**\n * old undocumented\n */\n"}, [("b.c", 2)]),
        ({"b.c": "/*\n * new undocumented\n */\n"}, []),
        ({"tools/b.c": "/**\n * new undocumented\n */\n"}, []),
    ],
)
def test_kernel_doc_reports_new_warnings(create_change, changes, expected):
    files = {"scripts/kernel-doc": KERNEL_DOC, "a.c": "/**\n * old undocumented\n */\n"}
    faults = create_change(files, changes).find_kernel_doc_faults()
    assert [(fault.path, fault.line) for fault in faults] == expected
