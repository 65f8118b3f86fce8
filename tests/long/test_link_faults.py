"""Link faults that `compile` reports without a link, each confirmed by linking a small kernel."""

import os
import subprocess
from dataclasses import dataclass

import pytest

from kxlab.cache import Cache
from kxlab.source.resolution import DISTRIBUTION_TARBALL, SourceOptions, resolve_sources
from kxlab.source.store import SourceStore
from support import kernels

MODULE_PATH = "drivers/char/hangcheck-timer.c"
BUILT_IN_PATH = "lib/bcd.c"

# On top of allnoconfig. CRC_ITU_T stays off, and so does SECTION_MISMATCH_WARN_ONLY.
KERNEL_OPTIONS = """
CONFIG_EXPERT=y
CONFIG_CC_OPTIMIZE_FOR_SIZE=y
CONFIG_SLUB_TINY=y
CONFIG_MODULES=y
CONFIG_HANGCHECK_TIMER=m
CONFIG_CRC7=m
"""


@dataclass(frozen=True)
class LinkFault:
    edits: list
    finding: str  # part of kxlab's message
    link_error: str  # part of the output of the real link


def edit_module(header, statement):
    return [
        kernels.insert_before(
            "#include <linux/hrtimer.h>\n", f"#include <{header}>\n", MODULE_PATH
        ),
        kernels.insert_before(
            "\tif (tsc_diff > hangcheck_tsc_margin) {\n", f"\t{statement}\n", MODULE_PATH
        ),
    ]


def edit_built_in_file(header, code, anchor="\treturn (t << 4) | (val - t * 10);\n"):
    return [
        kernels.insert_before(
            "#include <linux/export.h>\n", f"#include <{header}>\n", BUILT_IN_PATH
        ),
        kernels.insert_before(anchor, code, BUILT_IN_PATH),
    ]


RESTART_EXPORT = "EXPORT_SYMBOL_GPL(emergency_restart);\n"
LICENSE = 'MODULE_LICENSE("GPL");\n'

FAULTS = {
    "compiler-helper": LinkFault(
        edit_module("linux/math.h", "tsc_diff /= hangcheck_tsc_margin;"),
        '"__udivdi3" is undefined in hangcheck-timer',
        '"__udivdi3" [drivers/char/hangcheck-timer.ko] undefined',
    ),
    "not-exported": LinkFault(
        edit_module("linux/kmod.h", "ctrl_alt_del();"),
        '"ctrl_alt_del" is undefined in hangcheck-timer',
        '"ctrl_alt_del" [drivers/char/hangcheck-timer.ko] undefined',
    ),
    "export-under-false-if": LinkFault(
        [("kernel/reboot.c", RESTART_EXPORT, kernels.wrap_in_ifdef("64BIT", RESTART_EXPORT))],
        '"emergency_restart" is undefined in hangcheck-timer',
        '"emergency_restart" [drivers/char/hangcheck-timer.ko] undefined',
    ),
    "absent-provider": LinkFault(
        edit_module("linux/crc-itu-t.h", "tsc_diff += crc_itu_t(0, (u8 *)&cur_tsc, 8);"),
        '"crc_itu_t" is undefined',
        '"crc_itu_t" [drivers/char/hangcheck-timer.ko] undefined',
    ),
    "modular-provider": LinkFault(
        edit_built_in_file("linux/crc7.h", "\tval = crc7_be(0, (u8 *)&val, 1);\n"),
        "lib/crc7.c defines it in the module crc7",
        "undefined reference to `crc7_be'",
    ),
    "namespace-not-imported": LinkFault(
        edit_module("linux/ioport.h", "insert_resource_expand_to_fit(&iomem_resource, NULL);"),
        "from namespace CXL, but does not import it",
        "uses symbol insert_resource_expand_to_fit from namespace CXL, but does not import it",
    ),
    "gpl-only-symbol": LinkFault(
        [(MODULE_PATH, LICENSE, 'MODULE_LICENSE("GPLv2");\n')],
        'GPL-incompatible module hangcheck-timer uses GPL-only symbol "emergency_restart"',
        "GPL-incompatible module hangcheck-timer.ko uses GPL-only symbol 'emergency_restart'",
    ),
    "missing-license": LinkFault(
        [(MODULE_PATH, LICENSE, "")],
        "missing MODULE_LICENSE() in hangcheck-timer",
        "missing MODULE_LICENSE() in drivers/char/hangcheck-timer.o",
    ),
    "section-mismatch": LinkFault(
        edit_built_in_file("linux/extable.h", "\tsort_main_extable();\n"),
        "-> sort_main_extable (section: .init.text",
        "-> sort_main_extable (section: .init.text)",
    ),
    "multiple-definition": LinkFault(
        edit_built_in_file(
            "linux/reboot.h", "void ctrl_alt_del(void)\n{\n}\n\n", "unsigned _bcd2bin("
        ),
        'multiple definition of "ctrl_alt_del" in vmlinux',
        "multiple definition of `ctrl_alt_del'",
    ),
}


def run_make(source_root, output_directory, *arguments, replaced_files=()):
    """Run make at fixed paths, with each (file, path) of `replaced_files` mounted on the source."""
    mounts = [
        argument
        for file, path in replaced_files
        for argument in ("--ro-bind", file, f"/tmp/source/{path}")
    ]
    command = [
        *("bwrap", "--ro-bind", "/", "/", "--dev", "/dev", "--tmpfs", "/tmp"),
        *("--ro-bind", source_root, "/tmp/source", "--bind", output_directory, "/tmp/output"),
        *mounts,
        *("make", "-s", "-C", "/tmp/source", "O=/tmp/output", "ARCH=i386"),
        *(f"-j{os.process_cpu_count()}", *arguments),
    ]
    return subprocess.run(
        command,
        env={"PATH": os.environ["PATH"]},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


@pytest.fixture(scope="module")
def source_root():
    with Cache() as cache:
        source_store = SourceStore(cache)
        options = SourceOptions(tree=str(DISTRIBUTION_TARBALL))
        yield source_store.get_view(resolve_sources(options, source_store, None).sources.base)


@pytest.fixture(scope="module")
def base_output_directory(source_root, tmp_path_factory):
    directory = tmp_path_factory.mktemp("base")
    (directory / "options").write_text(KERNEL_OPTIONS)
    for arguments in (["KCONFIG_ALLCONFIG=options", "allnoconfig"], ["vmlinux", "modules"]):
        completed = run_make(source_root, directory, *arguments)
        assert completed.returncode == 0, completed.stdout
    return directory


@pytest.mark.parametrize("name", FAULTS)
def test_compile_reports_the_fault(tmp_path, name):
    options = ["--check", "compile", "--arch", "x86_64", "--cc", "gcc"]
    run = kernels.run_with_edits(tmp_path, *FAULTS[name].edits, options=options)
    assert run.status == 1
    messages = [finding.message for target in run.result.targets for finding in target.findings]
    assert any(FAULTS[name].finding in message for message in messages), messages


@pytest.mark.parametrize("name", FAULTS)
def test_a_real_link_fails(tmp_path, source_root, base_output_directory, name):
    texts = {}
    for path, old, new in FAULTS[name].edits:
        text = texts.get(path) or kernels.read_original_source(path)
        assert text.count(old) == 1
        texts[path] = text.replace(old, new)
    replaced_files = [(tmp_path / path.replace("/", "-"), path) for path in texts]
    for file, path in replaced_files:
        file.write_text(texts[path])
    output_directory = tmp_path / "output"
    subprocess.run(["cp", "-a", base_output_directory, output_directory], check=True)
    completed = run_make(
        source_root, output_directory, "vmlinux", "modules", replaced_files=replaced_files
    )
    assert completed.returncode != 0
    assert FAULTS[name].link_error in completed.stdout
