"""A cached result belongs to one compiler, and a cache fault is not attributed to the patch."""

import os
import shutil
import subprocess

import pytest
from msgspec.structs import replace

from kxlab.build import kconfig
from kxlab.config.architecture import get_arch
from kxlab.errors import InputError
from kxlab.model.result import load_result
from kxlab.model.spec import TargetSpec
from support import mini

NEUTRAL = {"kernel/core.c": mini.CORE_SOURCE.replace("+= SLICE", "+= SLICE + 1")}
GUARDED_ERROR = {
    "kernel/core.c": f"int x;\n#ifdef NEW_COMPILER\n#error\n#endif\n{mini.CORE_SOURCE}"
}
DRIVER = shutil.which("x86_64-linux-gnu-gcc")


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.mark.parametrize("changed_program", ["wrapper", "inner wrapper", "cc1"])
def test_a_changed_compiler_does_not_get_the_cached_pass(tree, tmp_path, changed_program):
    tools = tmp_path / "tools"
    cc1 = subprocess.check_output([DRIVER, "-print-prog-name=cc1"], text=True).strip()

    def install_compiler(macro):
        option = {changed_program: f"-D{macro}"}
        write_script(tools / "libexec/cc1", f'exec {cc1} {option.get("cc1", "")} "$@"')
        write_script(
            tools / "bin/inner",
            f'exec {DRIVER} -B{tools}/libexec/ {option.get("inner wrapper", "")} "$@"',
        )
        write_script(
            tools / "bin/x86_64-linux-gnu-gcc",
            f'exec {tools}/bin/inner {option.get("wrapper", "")} "$@"',
        )

    options = "--tree", mini.edit_files(tree, GUARDED_ERROR), "--base", "HEAD"
    env = {"PATH": f"{tools}/bin:{os.environ['PATH']}"}
    install_compiler("OLD_COMPILER")
    assert mini.run_change(tmp_path, *options, env=env).status == 0
    install_compiler("NEW_COMPILER")
    assert mini.run_change(tmp_path, *options, env=env).finding_kinds == {"x86_64": {"build"}}


def test_a_versioned_compiler_is_resolved_without_the_cross_prefix(tree, run_pipeline):
    major = subprocess.check_output(["gcc", "-dumpfullversion"], text=True).partition(".")[0]
    mini.commit_changes(
        tree, {"kxlab.toml": mini.format_settings("x86_64", extra=f'cc = "gcc-{major}"')}
    )
    [target] = run_pipeline(tree, NEUTRAL).targets
    assert target.verdict == "pass"
    assert f" {major}." in target.build.patched.compiler


def test_the_host_compiler_is_not_used_for_another_architecture(tree, tmp_path):
    major = subprocess.check_output(["gcc", "-dumpfullversion"], text=True).partition(".")[0]
    mini.commit_changes(
        tree, {"kxlab.toml": mini.format_settings("s390x", extra=f'cc = "gcc-{major}"')}
    )
    run = mini.run_change(tmp_path, "--tree", mini.edit_files(tree, NEUTRAL), "--base", "HEAD")
    assert run.status == 3
    assert f"s390x-linux-gnu-gcc-{major} is not installed" in run.stderr


@pytest.mark.parametrize("name", ["kernel/main.o", "include/generated/autoconf.h", "vmlinux"])
def test_a_corrupted_cached_file_of_unchanged_size_is_rebuilt(tree, run_pipeline, tmp_path, name):
    expected = run_pipeline(tree, NEUTRAL).targets[0].size
    for file in tmp_path.glob(f"cache/v1/builds/*/out/{name}"):
        file.write_bytes(b"@" * file.stat().st_size)
    result = run_pipeline(tree, {"kernel/core.c": NEUTRAL["kernel/core.c"] + "\n"})
    assert (result.verdict, result.targets[0].size) == ("pass", expected)


def test_a_link_failure_is_repeated_from_a_clean_build(tree, run_pipeline):
    undefined_call_source = "void absent(void);\nvoid caller(void) { absent(); }\n"
    [target] = run_pipeline(
        tree, {"kernel/core.c": mini.CORE_SOURCE + undefined_call_source}
    ).targets
    assert target.verdict == "fail"
    assert (
        "CC      kernel/main.o" in (tree.parent / "out" / target.build.patched.log.path).read_text()
    )


def test_an_unreadable_compile_command_is_a_missing_result(tree, run_pipeline):
    rules = mini.BUILD_RULES.replace("-c -o $@ $<", "-o $@ -c $<")
    mini.commit_changes(tree, {"scripts/Makefile.build": rules, "include/linux/extra.h": ""})
    mini.commit_changes(tree, {"kernel/core.c": f"#include <linux/extra.h>\n{mini.CORE_SOURCE}"})
    result = run_pipeline(tree, {"include/linux/extra.h": "#ifdef MODULE\n#error broken\n#endif\n"})
    assert result.verdict == "unjudged"
    assert "cannot read the compile command" in result.targets[0].missing_result_messages[0]


@pytest.mark.parametrize("cleanup", ["", "rm -f large.bin;"])
def test_a_full_cache_disk_is_detected_regardless_of_tool_output(tree, tmp_path, cleanup):
    fill_command = "head -c 3M /dev/zero > first.bin; cat first.bin first.bin first.bin > large.bin"
    mini.edit_files(
        tree,
        mini.create_build_hook(
            f"({fill_command}) 2>/dev/null || {{ {cleanup} echo 'I/O error'; false; }}"
        ),
    )
    run = mini.build_command("run", "--tree", tree, "--base", "HEAD", "--out", "out")
    script = 'mkdir cache && mount -t tmpfs -o size=10m none cache && exec "$@"'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh", *run]
    completed = subprocess.run(command, env=mini.build_environment(tmp_path), capture_output=True)
    assert completed.returncode == 3
    assert b"No space left" in completed.stdout + completed.stderr


def test_an_architecture_profile_may_start_with_a_byte_order_mark(tmp_path):
    directory = shutil.copytree(get_arch("x86_64").directory, tmp_path / "x86_64")
    (directory / "profiles/size.config").write_text("CONFIG_EXTRA=y\r\n", "utf-8-sig")
    arch = replace(get_arch("x86_64"), directory=str(directory))
    request = kconfig.create_request(TargetSpec("x86_64", profile="size"), arch, lambda _: "")
    assert request.options["EXTRA"] == "y"


def test_a_result_of_a_newer_schema_says_to_upgrade(tmp_path):
    (tmp_path / "result.json").write_text('{"verdict": {"new": "shape"}, "schema": 2}')
    with pytest.raises(InputError, match="has schema 2") as raised:
        load_result(tmp_path)
    assert "Upgrade kxlab" in raised.value.hint
