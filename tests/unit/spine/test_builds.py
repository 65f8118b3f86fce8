"""An incremental build must equal the build that a clean output directory would give."""

import os
import random
import shutil
import subprocess
from pathlib import Path

import pytest

from kxlab.build import build_accelerators
from kxlab.build.workspace import list_linked_objects
from kxlab.cache import Cache
from kxlab.context.host_resources import open_host_resources
from kxlab.model.spec import TargetSpec
from kxlab.pipeline.planner import select_sources
from kxlab.pipeline.request import Request
from support import mini

SPEC = TargetSpec("x86_64", name="mini", boot=False)
HEADER = "include/linux/sched.h"
GENERATOR = "kernel/core.o: made.h\nmade.h:\n\t@echo 'int made = 1;' > $@\n"


def format_header(slice_value):
    return f"#define SLICE {slice_value}\nint schedule(int next);\n"


def build_worktree(host, tree, changes=None, make_targets=()):
    """Apply `changes` to `tree`, and return the KernelBuild of its work tree."""
    mini.edit_files(tree, changes or {})
    source = select_sources(Request(tree=str(tree), base="HEAD"), host)[0].sources.patched
    return host.builder.build_kernel(
        host.create_build_configuration(SPEC, source), source, lambda _: None, make_targets
    )


def get_compiled_objects(kernel):
    lines = (kernel.entry_directory / "build.log").read_text().splitlines()
    return {line.split()[1] for line in lines if line.startswith("  CC ")}


def get_build_contents(kernel):
    warnings = sorted(warning.message for warning in kernel.metadata.build.warnings)
    return kernel.ok and (
        kernel.vmlinux.read_bytes(),
        list_linked_objects(kernel.output_directory),
        warnings,
    )


@pytest.fixture
def build_clean(tmp_path_factory):
    def build_with_empty_cache(tree):
        with Cache(tmp_path_factory.mktemp("clean")) as cache, open_host_resources(cache) as host:
            return get_build_contents(build_worktree(host, tree))

    return build_with_empty_cache


def test_only_objects_that_depend_on_a_changed_file_are_recompiled(host, tree):
    build_worktree(host, tree)
    assert get_compiled_objects(
        build_worktree(host, tree, {"kernel/core.c": mini.CORE_SOURCE + "\n"})
    ) == {"kernel/core.o"}
    assert get_compiled_objects(build_worktree(host, tree, {HEADER: format_header(4)})) == {
        "kernel/core.o",
        "kernel/main.o",
    }
    new_files = {"kernel/Makefile": "obj-y += main.o core.o new.o\n", "kernel/new.c": "int new;\n"}
    assert get_compiled_objects(build_worktree(host, tree, new_files)) == {"kernel/new.o"}


def apply_random_edit(tree, generator):
    number, makefile = generator.randrange(100), mini.KERNEL_MAKEFILE + "obj-y += new.o\n"
    edits = [
        {"kernel/core.c": f"{mini.CORE_SOURCE}static int unused_{number};\nint used = {number};\n"},
        {HEADER: format_header(number)},
        {f"arch/x86/{HEADER}": format_header(number)},
        {"kernel/Makefile": makefile, "kernel/new.c": f"static int idle;\nint new = {number};\n"},
        {"kernel/Makefile": f"{mini.KERNEL_MAKEFILE}KBUILD_CFLAGS += -O{number % 2}\n"},
        {"Kconfig": mini.KCONFIG.replace("config EXTRA\n", f"config EXTRA_{number}\n")},
    ]
    mini.edit_files(tree, generator.choice(edits))
    if generator.random() < 0.3:
        mini.commit_changes(tree)
    elif generator.random() < 0.4:
        mini.run_git(tree, "add", "-A")
        mini.run_git(
            tree,
            "reset",
            "-q",
            "--hard",
            generator.choice(mini.run_git(tree, "rev-list", "@").split()),
        )


@pytest.mark.parametrize("seed", [1, 2])
def test_incremental_build_equals_clean_build_after_random_edits_and_resets(
    host, tree, build_clean, seed
):
    generator, compiled_counts = random.Random(seed), set()
    for _ in range(10):
        kernel = build_worktree(host, tree)
        assert kernel.ok
        assert get_build_contents(kernel) == build_clean(tree)
        compiled_counts.add(len(get_compiled_objects(kernel)))
        apply_random_edit(tree, generator)
    assert len(compiled_counts) > 1, "no build was incremental"


@pytest.mark.parametrize("path", [f"arch/x86/{HEADER}", "kernel/local.h"])
def test_adding_and_removing_a_shadowing_header_rebuilds_its_dependents(
    host, tree, build_clean, path
):
    local_header_files = {
        "include/local.h": "",
        "kernel/core.c": f'#include "local.h"\n{mini.CORE_SOURCE}',
    }
    base = get_build_contents(build_worktree(host, tree, local_header_files))
    shadowed = get_build_contents(
        build_worktree(
            host, tree, {path: format_header(3) + "static char __attribute__((used)) x;\n"}
        )
    )
    assert base != shadowed == build_clean(tree)
    assert get_build_contents(build_worktree(host, tree, {path: None, "README": "New.\n"})) == base


def test_a_deleted_source_of_a_listed_object_fails_the_build(host, tree):
    assert build_worktree(host, tree).ok
    [error] = build_worktree(host, tree, {"kernel/core.c": None}).metadata.build.errors
    assert "kernel/core.o" in "".join(error.lines)


def test_a_deleted_rule_whose_output_is_included_fails_the_build(host, tree):
    including_source = {"kernel/core.c": mini.CORE_SOURCE + "#include <made.h>\n"}
    makefile = mini.KERNEL_MAKEFILE + "KBUILD_CFLAGS += -I.\n"
    assert build_worktree(
        host, tree, including_source | {"kernel/Makefile": makefile + GENERATOR}
    ).ok
    assert not build_worktree(host, tree, {"kernel/Makefile": makefile}).ok


def test_a_prepare_only_build_does_not_mask_a_header_change(host, tree, build_clean):
    readers = ("scripts/mod/empty.c", "arch/x86/switch.c")
    mini.commit_changes(
        tree, {p: f"#include <linux/sched.h>\n{(tree / p).read_text()}" for p in readers}
    )
    base = get_build_contents(build_worktree(host, tree))
    assert build_worktree(host, tree, {HEADER: format_header(99)}, make_targets=("prepare",)).ok
    assert base != get_build_contents(build_worktree(host, tree)) == build_clean(tree)


def test_a_file_edited_while_excluded_from_the_build_is_recompiled(host, tree, build_clean):
    module_changes = {"drivers/Makefile": "obj-y += extra.o\n"}
    build_worktree(host, tree, module_changes)
    build_worktree(
        host, tree, {"drivers/Makefile": "\n", "drivers/extra.c": mini.define_array("extra", 9)}
    )
    assert get_build_contents(build_worktree(host, tree, module_changes)) == build_clean(tree)


def test_a_symlink_replaced_by_a_file_is_rebuilt(host, tree, build_clean):
    mini.edit_files(tree, {"include/real.h": format_header(5), HEADER: None})
    (tree / HEADER).symlink_to("../real.h")
    build_worktree(host, tree)
    assert get_build_contents(
        build_worktree(host, tree, {"include/real.h": format_header(6)})
    ) == build_clean(tree)
    mini.edit_files(tree, {HEADER: None})
    assert get_build_contents(
        build_worktree(host, tree, {HEADER: format_header(7)})
    ) == build_clean(tree)


def test_a_change_to_a_symlink_target_affects_the_build(tree, run_pipeline):
    mini.edit_files(tree, {"include/real.h": format_header(5), HEADER: None})
    (tree / HEADER).symlink_to("../real.h")
    mini.commit_changes(tree)
    assert run_pipeline(tree, {"include/real.h": "#error broken\n"}).verdict == "fail"


def test_a_build_without_an_image_fails(host, tree):
    rules = mini.BUILD_RULES.replace("$(call if_changed,OBJCOPY)", "@:")
    [error] = build_worktree(host, tree, {"scripts/Makefile.build": rules}).metadata.build.errors
    assert "left no arch/x86/boot/bzImage" in error.message


def test_a_cached_build_without_output_is_not_an_incremental_base(tree, build_clean):
    for changes in ({}, {HEADER: format_header(4)}):
        with Cache() as cache, open_host_resources(cache) as host:
            kernel = build_worktree(host, tree, changes)
            assert get_build_contents(kernel) == build_clean(tree)
            shutil.rmtree(kernel.output_directory)


def test_the_shell_accelerator_builds_an_object_owned_by_another_directory(host, tree, build_clean):
    marker = ": obj=drivers need-builtin=1"
    rule = f"kernel/core.o: kernel/core.c FORCE\n\t$(call if_changed,CC,$(fixdep); {marker})\n"
    build_worktree(host, tree, {"kernel/Makefile": mini.KERNEL_MAKEFILE + rule})
    kernel = build_worktree(host, tree, {"kernel/core.c": mini.CORE_SOURCE + "int more = 1;\n"})
    assert get_compiled_objects(kernel) == {"kernel/core.o"}
    assert get_build_contents(kernel) == build_clean(tree)


def test_the_shell_accelerator_skips_unrelated_directories_and_caches_probes(tmp_path):
    (tmp_path / build_accelerators.PROBE_CACHE_NAME).mkdir()
    env = {
        "PATH": os.defpath,
        **build_accelerators.create_shell_environment(["kernel/sched/core.o"], tmp_path),
    }

    def run_shell(line):
        command = [
            "sh",
            Path(build_accelerators.__file__).with_name(build_accelerators.MAKE_SHELL.name),
            "-c",
            line,
        ]
        return subprocess.check_output(command, env=env, cwd=tmp_path, text=True)

    directories = [".", "./kernel", "kernel/sched", "kernel/sched2", "kernel/time", "mm"]
    assert [
        argument for argument in directories if run_shell(f"echo obj={argument} need-builtin=1")
    ] == directories[:3]
    assert run_shell("echo obj=arch/x86/boot")
    probe_template = "set -e; TMP=x; echo >> tried; if true; then echo {}; fi"
    assert [run_shell(probe_template.format(argument)) for argument in "aba"] == [
        "a\n",
        "b\n",
        "a\n",
    ]
    assert (tmp_path / "tried").read_text() == "\n\n"
