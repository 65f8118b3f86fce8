"""Kernel versions, `--cc llvm`, and options that need a tool of the host."""

import os
import shutil

import pytest

from kxlab.build import option_tools, toolchain
from kxlab.build.kconfig import KconfigRequest
from kxlab.errors import HostError, InputError
from kxlab.model.spec import Fragment, TargetSpec
from kxlab.source import resolution
from support import mini

NEUTRAL = {"kernel/core.c": mini.CORE_SOURCE.replace("+= SLICE", "+= SLICE + 1")}


def set_version(version, patchlevel):
    makefile = mini.get_files()["Makefile"]
    header = f"VERSION = {version}\nPATCHLEVEL = {patchlevel}\n"
    return {"Makefile": makefile.replace("VERSION = 6\nPATCHLEVEL = 12\n", header)}


@pytest.mark.parametrize("version", [(5, 15), (6, 0)])
@pytest.mark.parametrize("create_tree", [mini.create_repository, mini.write_tree])
def test_an_old_tree_is_refused_before_its_import(tmp_path, host, create_tree, version):
    tree = create_tree(tmp_path / "old", set_version(*version))
    options = resolution.SourceOptions(str(tree), base="HEAD" if (tree / ".git").exists() else "")
    expected_message = rf"is Linux {version[0]}\.{version[1]}\.0-mini, and kxlab needs 6\.1"
    with pytest.raises(InputError, match=expected_message):
        resolution.resolve_sources(options, host.source_store, host.clean_tree)
    assert not host.cache.list_entries("snapshots")


def test_an_old_tarball_is_refused(tmp_path, host):
    mini.write_tree(tmp_path / "old", set_version(4, 19))
    tarball = shutil.make_archive(tmp_path / "linux", "tar", tmp_path, "old")
    with pytest.raises(InputError, match=r"is Linux 4\.19"):
        resolution.resolve_sources(resolution.SourceOptions(tarball), host.source_store, None)


@pytest.mark.parametrize("version", [(6, 1), (7, 0)])
def test_a_supported_tree_is_accepted(tmp_path, host, version):
    options = resolution.SourceOptions(str(mini.write_tree(tmp_path / "t", set_version(*version))))
    change = resolution.resolve_sources(options, host.source_store, host.clean_tree).change
    assert change.kernel == "{}.{}.0-mini".format(*version)


def test_llvm_builds_with_the_llvm_variable(tree, run_pipeline):
    makefile = mini.get_files()["Makefile"] + "$(if $(filter 1,$(LLVM)),,$(error LLVM is unset))\n"
    settings = mini.format_settings("x86_64", extra='cc = "llvm"')
    mini.commit_changes(tree, {"Makefile": makefile, "kxlab.toml": settings})
    [target] = run_pipeline(tree, NEUTRAL).targets
    assert (target.id, target.verdict) == ("x86_64-llvm-mini", "pass")
    assert "clang version" in target.build.patched.compiler


def test_llvm_of_a_version_uses_that_suffix_and_names_a_missing_program(tmp_path, monkeypatch):
    for name in toolchain._LLVM_PROGRAMS:
        (tmp_path / f"{name}-98").symlink_to(shutil.which(name))
    (tmp_path / "clang-99").symlink_to(shutil.which("clang"))
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert "LLVM=-98" in toolchain.find_toolchain("arm64", "llvm-98").make_variables
    with pytest.raises(HostError, match=r"needs ld\.lld-99, llvm-ar-99"):
        toolchain.find_toolchain("arm64", "llvm-99")


def test_the_report_names_the_tool_of_a_dropped_option(tree, run_pipeline, tmp_path):
    fragment = tmp_path / "tools.config"
    fragment.write_text("CONFIG_DEBUG_INFO_BTF=y\nCONFIG_SAMPLES_RUST=y\nCONFIG_LTO_CLANG_THIN=y\n")
    result = run_pipeline(tree, NEUTRAL, config=str(fragment), arch=("x86_64",), checks=("size",))
    notes = "\n".join(result.targets[0].notes)
    assert "CONFIG_DEBUG_INFO_BTF: needs pahole" in notes
    assert "CONFIG_SAMPLES_RUST: needs rustc and bindgen" in notes
    assert "CONFIG_LTO_CLANG_THIN: needs clang, ld.lld" in notes


@pytest.mark.parametrize(("pahole_version", "message_count"), [("0", 1), ("124", 0)])
def test_a_tool_is_named_only_if_kconfig_did_not_find_it(pahole_version, message_count):
    request = KconfigRequest(complete_config="CONFIG_DEBUG_INFO_BTF=y\nCONFIG_HAVE_RUST=y\n")
    messages = option_tools.explain_dropped_options(request, {"PAHOLE_VERSION": pahole_version})
    assert len(messages) == message_count


def test_installing_a_tool_changes_only_the_keys_of_builds_that_need_it(
    tree, host, tmp_path, monkeypatch
):
    options = resolution.SourceOptions(str(tree), base="HEAD")
    source = resolution.resolve_sources(options, host.source_store, host.clean_tree).sources.base

    def compute_keys():
        return [
            host.create_build_configuration(TargetSpec("x86_64", config=config), source).key
            for config in (None, Fragment("btf", "CONFIG_DEBUG_INFO_BTF=y"))
        ]

    monkeypatch.setattr(option_tools, "_SYSTEM_PREFIX", tmp_path)
    plain_key, btf_key = compute_keys()
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/pahole").touch()
    assert compute_keys()[0] == plain_key
    assert compute_keys()[1] != btf_key
