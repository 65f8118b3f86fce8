"""An architecture and a profile from the user's configuration directory."""

import shutil

import pytest

from kxlab.config.architecture import get_arch
from support import mini

GROWTH = {"kernel/core.c": mini.CORE_SOURCE + mini.define_array("more", 4096)}


@pytest.mark.parametrize(
    ("variable", "subdirectory"), [("KXLAB_ARCHES", "."), ("XDG_CONFIG_HOME", "kxlab/arches")]
)
def test_a_user_architecture_and_profile_are_used(tree, tmp_path, variable, subdirectory):
    arches_directory = tmp_path / "mine" / subdirectory
    shutil.copytree(get_arch("arm64").directory, arches_directory / "board")
    mini.edit_files(arches_directory, {"profiles/extra.config": "CONFIG_EXTRA=y\n"})
    mini.commit_changes(
        tree, {"kxlab.toml": mini.format_settings("board", extra='profile = "extra"')}
    )
    mini.edit_files(tree, {"drivers/extra.c": mini.define_array("extra", 5000)})
    options = "--tree", tree, "--base", "HEAD"
    assert mini.run_change(tmp_path, *options).status == 2
    run = mini.run_change(tmp_path, *options, env={variable: str(tmp_path / "mine")})
    assert (run.status, run.finding_kinds) == (1, {"board": {"size"}})


def test_a_copied_architecture_does_not_override_the_aliases_of_its_original(tree, tmp_path):
    shutil.copytree(get_arch("arm64").directory, tmp_path / "mine/board")
    mini.commit_changes(tree, {"kxlab.toml": mini.format_settings("aarch64")})
    env = {"KXLAB_ARCHES": str(tmp_path / "mine")}
    run = mini.run_change(
        tmp_path, "--tree", mini.edit_files(tree, GROWTH), "--base", "HEAD", env=env
    )
    assert run.finding_kinds == {"arm64": {"size"}}


def test_an_architecture_directory_with_uppercase_letters_can_be_selected(tree, tmp_path):
    shutil.copytree(get_arch("arm64").directory, tmp_path / "mine/MyBoard")
    mini.commit_changes(tree, {"kxlab.toml": mini.format_settings("MyBoard")})
    env = {"KXLAB_ARCHES": str(tmp_path / "mine")}
    run = mini.run_change(
        tmp_path, "--tree", mini.edit_files(tree, GROWTH), "--base", "HEAD", env=env
    )
    assert run.finding_kinds == {"myboard": {"size"}}


def test_an_unknown_key_error_names_the_file_and_key(tree, tmp_path):
    text = get_arch("arm64").get_file_path("arch.toml").read_text().replace("max_cpus", "most_cpus")
    env = {"KXLAB_ARCHES": str(mini.edit_files(tmp_path / "mine", {"board/arch.toml": text}))}
    run = mini.run_change(tmp_path, "--tree", tree, "--base", "HEAD", env=env)
    assert run.status == 2
    assert "board/arch.toml" in run.stderr
    assert "most_cpus" in run.stderr
