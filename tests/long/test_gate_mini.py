"""The gate's five pull requests on the miniature kernel, with the fake QEMU."""

from contextlib import closing

import pytest

from support import actions, fake_qemu, mini
from support.gate_scenarios import SCENARIOS, ScenarioEdits, ScenarioPlayer
from support.github import FakeGitHub

FILE_NAMES = ("first", "other", "second", "moved")
FIRST, OTHER, SECOND, MOVED = ((f"kernel/{name}.c", "{ 1 }", "{ 2 }") for name in FILE_NAMES)
EDITS = ScenarioEdits(
    driver_fix=("drivers/extra.c", "{ 1 }", "{ 2 }"),
    break_32_bit=("drivers/extra.c", "{ 1 };\n", '{ 1 }; _Static_assert(sizeof(long) == 8, "");\n'),
    growth=("kernel/first.c", "[64]", "[4096]"),
    architecture_break=("arch/arm64/switch.c", "next + 1", "undeclared"),
    broken_arch="arm64",
    first_push=(FIRST, OTHER),
    second_push=SECOND,
    branch_move=MOVED,
)


@pytest.fixture(scope="module")
def player(tmp_path_factory):
    directory = tmp_path_factory.mktemp("gate")
    files = {f"kernel/{name}.c": mini.define_array(name, 64) for name in FILE_NAMES}
    files["kernel/Makefile"] = mini.KERNEL_MAKEFILE + "".join(
        f"obj-y += {name}.o\n" for name in FILE_NAMES
    )
    files["kxlab.toml"] = (
        'arch = ["x86_64", "arm64"]\ncheck = ["compile", "series", "boot", "size"]\n'
    )
    mini.write_tree(directory / "origin", fake_qemu.get_files() | files)
    with closing(FakeGitHub(directory / "origin")) as github:
        ci = actions.FakeActions(github, directory, fake_qemu.install_launchers(directory))
        yield ScenarioPlayer(ci, EDITS)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_pull_request(player, scenario):
    player.play_scenario(scenario)
