"""The gate's five pull requests on a git repository of the whole kernel, with default settings.

The jobs run one after another, each from an empty runner. `pytest -s` shows each scenario's time
and the size of the caches.
"""

import subprocess
from contextlib import closing

import pytest

from kxlab.config.architecture import get_arch
from kxlab.source.resolution import DISTRIBUTION_TARBALL
from support import actions, kernels
from support.gate_scenarios import SCENARIOS, ScenarioEdits, ScenarioPlayer
from support.github import FakeGitHub, run_git

DRIVER = "drivers/hwmon/lm77.c"
PROBE_ANCHOR = "\tmutex_init(&data->update_lock);\n"


def add_variable(path, anchor, name, size=4):
    """Return an edit that adds `size` bytes of constant data before `anchor`."""
    return kernels.insert_before(
        anchor, f"static const char {name}[{size}] __used = {{ 1 }};\n", path
    )


EDITS = ScenarioEdits(
    driver_fix=kernels.insert_before(PROBE_ANCHOR, "\tdata->valid = false;\n", DRIVER),
    break_32_bit=kernels.insert_before(PROBE_ANCHOR, "\tdata->last_updated = 1UL << 40;\n", DRIVER),
    growth=add_variable("lib/sort.c", "EXPORT_SYMBOL(sort);\n", "gate_table", 64 * 1024),
    architecture_break=kernels.insert_before(
        "#include <linux/kernel.h>\n", "#error broken\n", "arch/riscv/kernel/process.c"
    ),
    broken_arch="riscv64",
    first_push=(
        add_variable("lib/sort.c", "EXPORT_SYMBOL(sort);\n", "gate_first"),
        add_variable("lib/bsearch.c", "EXPORT_SYMBOL(bsearch);\n", "gate_other"),
    ),
    second_push=add_variable("lib/list_sort.c", "EXPORT_SYMBOL(list_sort);\n", "gate_second"),
    branch_move=add_variable("lib/llist.c", "EXPORT_SYMBOL_GPL(llist_add_batch);\n", "gate_moved"),
)


class HardLinkingGitHub(FakeGitHub):
    """Starts each checkout from hard links to the first, since a fresh one takes a minute."""

    def check_out_commit(self, directory, commit, depth=1):
        template = self.origin.with_name("template")
        if not template.exists():
            super().check_out_commit(template, commit)
            run_git(template, "config", "core.trustctime", "false")  # a new link changes it
            run_git(template, "update-ref", "refs/template", commit)  # fetch offers only refs
        subprocess.run(["cp", "-al", template, directory], check=True)
        run_git(directory, "fetch", "--quiet", f"--depth={depth}", "origin", commit)
        run_git(directory, "checkout", "--quiet", commit)
        return directory


@pytest.fixture(scope="module")
def player(tmp_path_factory):
    directory = tmp_path_factory.mktemp("gate")
    origin = directory / "origin"
    origin.mkdir()
    subprocess.run(
        ["tar", "-xf", DISTRIBUTION_TARBALL, "--strip-components=1"], cwd=origin, check=True
    )
    with closing(HardLinkingGitHub(origin)) as github:
        for fix in sorted(get_arch("sparc64").get_file_path("fixes").glob("*.patch")):
            # It does not apply once the distribution's source has it.
            subprocess.run(["git", "apply", fix], cwd=origin)
        github.commit_files("main", {})
        yield ScenarioPlayer(actions.FakeActions(github, directory), EDITS)


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_pull_request(player, scenario):
    player.play_scenario(scenario)
