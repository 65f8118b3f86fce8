"""Device trees, tools, boot code and kernel-doc, on the distribution's kernel."""

import os
import shlex
import subprocess
from dataclasses import dataclass

import pytest

from kxlab.build import kconfig, toolchain
from kxlab.build.kernel_build import BuildConfiguration
from kxlab.build.object_compiler.compiler import ObjectCompiler
from kxlab.build.object_compiler.preparer import Preparer
from kxlab.cache import Cache
from kxlab.checks.compile import kernel_doc
from kxlab.checks.compile.fault import Severity
from kxlab.checks.compile.make_targets import build_make_targets
from kxlab.config.architecture import get_arch, list_arch_directories
from kxlab.context.host_resources import HostResources, open_host_resources
from kxlab.model.base import Sides
from kxlab.model.findings import Kind
from kxlab.source.hunks import diff_sources
from kxlab.source.resolution import DISTRIBUTION_TARBALL, SourceOptions, resolve_sources
from kxlab.source.store import REGULAR, File, Source

C_ERROR = "int kxlab_value = kxlab_undeclared;\n"
HARMLESS_C = "extern int kxlab_value;\n"
SELFTESTS = "tools/testing/selftests"
BOARD = "arch/arm64/boot/dts/arm/juno.dts"
BOARD_INCLUDE = "arch/arm64/boot/dts/arm/juno-base.dtsi"


@dataclass
class Tree:
    host: HostResources
    base: Source

    def read_text(self, path):
        return self.host.source_store.read_text(self.base, path)

    def append_text(self, additions):
        """Return the sources and the hunks of a patch that appends text to each path."""
        changes = {
            path: File(REGULAR, (self.read_text(path) + text).encode())
            for path, text in additions.items()
        }
        patched = self.host.source_store.derive_source(self.base, changes)
        return Sides(self.base, patched), diff_sources(self.base, patched, self.host.source_store)

    def build_additions(self, additions, arch_name="x86_64"):
        sources, hunks = self.append_text(additions)
        preparer = Preparer(self.host.builder, self.base, print)
        configuration = create_configuration(arch_name)
        base, patched = (
            ObjectCompiler(self.host.builder, preparer.prepare_directory(configuration, each), each)
            for _, each in sources.items()
        )
        return build_make_targets(Sides(base, patched), hunks, True), patched

    def replay_fault(self, fault, compiler, output_directory):
        """Return the output of the fault's replay command, in an empty `output_directory`."""
        source_root = self.host.source_store.get_view(compiler.source)
        (output_directory / ".config").write_text(compiler.prepared.config.text)
        configuration = compiler.prepared.configuration
        make = ["make", "-C", str(source_root), f"O={output_directory}", "-j2", "-s"]
        make += [*configuration.toolchain.make_variables, "olddefconfig", *fault.make_arguments]
        script = f"S={source_root} O={output_directory}; {shlex.join(make)}; {fault.replay_command}"
        directories = [*map(str, configuration.toolchain.directories), os.environ["PATH"]]
        env = {"PATH": ":".join(directories), "LC_ALL": "C"}
        return subprocess.run(["sh", "-c", script], env=env, capture_output=True, text=True).stderr


def create_configuration(arch_name):
    compiler_name = toolchain.find_newest_compiler(get_arch(arch_name), "gcc")
    options = kconfig.parse_config((list_arch_directories()[0] / "objects.config").read_text())
    return BuildConfiguration(
        get_arch(arch_name),
        toolchain.find_toolchain(arch_name, compiler_name),
        kconfig.KconfigRequest("allmodconfig", options=frozendict(options)),
    )


def list_faults(result):
    return sorted((fault.path, str(fault.kind), fault.severity.name) for fault in result.faults)


@pytest.fixture(scope="module")
def tree():
    with Cache() as cache, open_host_resources(cache) as host:
        options = SourceOptions(tree=str(DISTRIBUTION_TARBALL))
        yield Tree(host, resolve_sources(options, host.source_store, None).sources.base)


@pytest.mark.parametrize(
    "path",
    [
        f"{SELFTESTS}/timers/nanosleep.c",
        "tools/mm/page_owner_sort.c",
        "tools/gpio/gpio-utils.h",
        "samples/pidfd/pidfd-metadata.c",
        "lib/gen_crc32table.c",
        "scripts/recordmcount.c",
        "arch/x86/boot/tty.c",
        "arch/x86/boot/compressed/misc.c",
        "arch/x86/boot/compressed/sev.c",
        "arch/x86/realmode/rm/wakemain.c",
    ],
)
def test_c_file_is_built_and_its_error_is_found(tree, path):
    result, _ = tree.build_additions({path: HARMLESS_C})
    assert (result.faults, result.unbuilt_reasons, result.built_paths) == ((), {}, {path})
    result, _ = tree.build_additions({path: C_ERROR})
    assert list_faults(result) == [(path, "build", "FINDING")]
    assert "kxlab_undeclared" in result.faults[0].message


@pytest.mark.parametrize(
    "path",
    ["arch/x86/kernel/vmlinux.lds.S", "arch/x86/boot/header.S", "include/uapi/linux/acct.h"],
)
def test_preprocessed_file_is_built_and_its_error_is_found(tree, path):
    result, _ = tree.build_additions({path: "#define KXLAB_VALUE 1\n"})
    assert (result.faults, result.unbuilt_reasons, result.built_paths) == ((), {}, {path})
    result, _ = tree.build_additions({path: "#error kxlab\n"})
    assert list_faults(result) == [(path, "build", "FINDING")]


def test_warning_that_needs_extra_warnings_is_style(tree):
    path = "arch/x86/boot/tty.c"
    code = "static int unused_variable;\n#if KXLAB_UNDEFINED\n#endif\n"
    result, _ = tree.build_additions({path: code})
    assert {("KXLAB_UNDEFINED" in each.message, each.severity) for each in result.faults} == {
        (False, Severity.FINDING),
        (True, Severity.STYLE),
    }


def test_device_tree_include_is_built_through_its_boards(tree):
    result, _ = tree.build_additions({BOARD_INCLUDE: "/ { kxlab { }; };\n"}, "arm64")
    assert (result.faults, result.built_paths) == ((), {BOARD_INCLUDE})
    result, _ = tree.build_additions({BOARD_INCLUDE: "/ { kxlab@1 { }; };\n"}, "arm64")
    assert list_faults(result) == [(BOARD_INCLUDE, "warning", "STYLE")]


@pytest.mark.parametrize("code", ["/ { kxlab = <&missing>; };\n", "/ { kxlab = <1> };\n"])
def test_device_tree_error(tree, code):
    result, _ = tree.build_additions({BOARD: code}, "arm64")
    assert [(each.kind, each.severity) for each in result.faults] == [
        (Kind.BUILD, Severity.FINDING)
    ]


def test_new_device_tree_is_not_blamed_for_its_includes(tree):
    board, makefile = (f"arch/arm64/boot/dts/arm/{name}" for name in ("kxlab.dts", "Makefile"))
    additions = {board: tree.read_text(BOARD), makefile: "dtb-y += kxlab.dtb\n"}
    result, _ = tree.build_additions(additions, "arm64")
    assert result.built_paths == {board, makefile}
    assert {each.severity for each in result.faults if each.path != board} <= {Severity.ADVISORY}


@pytest.mark.parametrize(
    "path", ["arch/x86/boot/compressed/misc.c", f"{SELFTESTS}/size/get_size.c"]
)
def test_replay_gives_the_diagnostic(tree, tmp_path, path):
    result, compiler = tree.build_additions({path: C_ERROR})
    assert "'kxlab_undeclared' undeclared" in tree.replay_fault(
        result.faults[0], compiler, tmp_path
    )


def test_kernel_doc_reports_only_new_warnings(tree):
    path = "lib/sort.c"
    code = "/**\n * kxlab() - Do nothing.\n */\nvoid kxlab(int count);\n"
    arguments = tree.host.builder, create_configuration("x86_64")
    [fault] = kernel_doc.find_faults(*arguments, *tree.append_text({path: code}))
    assert (fault.path, fault.severity) == (path, Severity.STYLE)
    assert "'count' not described" in fault.message
    assert not kernel_doc.find_faults(*arguments, *tree.append_text({path: "/* Text. */\n"}))
