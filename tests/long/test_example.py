"""The example series, and bit-for-bit reproduction of a build from its replay command."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from kxlab.analysis.coverage import NO_CODE_CHANGE
from kxlab.build import elf_comparison
from kxlab.elf import Elf
from support import kernels
from support.kernels import DEFAULT_ARCHES, EXAMPLE_SERIES, replay_build

ARCH_DIRECTORIES = {
    "x86_64": "x86",
    "riscv64": "riscv",
    "s390x": "s390",
    "sparc64": "sparc",
    "arm": "arm",
}


@pytest.fixture(scope="module")
def example_run(tmp_path_factory):
    options = ["--patch", EXAMPLE_SERIES, "--arch", "all,arm"]
    return kernels.run_with_edits(tmp_path_factory.mktemp("example"), options=options)


@pytest.mark.parametrize("arch", [*DEFAULT_ARCHES, "arm"])
def test_the_report_shows_the_effects_of_the_series(example_run, arch):
    target = example_run.get_target(arch)
    assert (example_run.status, target.verdict) == (0, "pass")
    [tail] = [f for f in target.code.functions if f.name == "finish_task_switch"]
    assert tail.inlined_into == ("__schedule", "schedule_tail")
    assert "finish_task_switch" in target.code.removed_symbols
    profile = target.bench["switch"].profile
    assert profile.base.calls - profile.patched.calls >= 0.99
    for hunk, coverage in zip(example_run.result.change.hunks, target.coverage, strict=True):
        if hunk.path.startswith("arch/"):
            is_target_arch = hunk.path.split("/")[1] == ARCH_DIRECTORIES.get(arch)
            # The compiler may inline a function whether or not a hunk forces it to.
            if not (is_target_arch and coverage == NO_CODE_CHANGE):
                assert coverage.level == ("executed" if is_target_arch else "not-built")


@pytest.mark.parametrize("arch", DEFAULT_ARCHES)
def test_size_agrees_with_bloat_o_meter(example_run, arch):
    target = example_run.get_target(arch)
    files = [Path(build.output_directory) / "vmlinux" for _, build in target.build.items()]
    # S is the tree itself, or a temporary directory into which the tree is copied first.
    source = re.match(r"S=(?:\$\(mktemp -d\) && cp -a )?(\S+)", target.build.base.log.replay)[1]
    command = ["python3", f"{source}/scripts/bloat-o-meter", *files]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    expected_deltas = {
        name: int(n) for name, n in re.findall(r"(?m)^(\S+) +\S+ +\S+ +([+-]\d+)$", output)
    }
    symbol_deltas = json.loads(kernels.run_kxlab("size", *files, "--json").stdout)["symbols"]
    assert (
        {delta["name"]: delta["patched"] - delta["base"] for delta in symbol_deltas}
        == expected_deltas
        != {}
    )


def test_the_printed_command_gives_the_same_vmlinux_as_the_incremental_build(example_run, tmp_path):
    build = example_run.get_target("arm64").build.patched
    incremental_vmlinux = (Path(build.output_directory) / "vmlinux").read_bytes()
    is_identical = replay_build(build.log.replay, tmp_path).read_bytes() == incremental_vmlinux
    assert is_identical


def test_debug_data_changes_no_code_or_data(example_run, tmp_path):
    build = example_run.get_target("sparc64").build.patched
    assert "-g1" in build.log.replay
    elf_without_debug = Elf(replay_build(build.log.replay.replace("-g1", ""), tmp_path))
    elf_with_debug = Elf(Path(build.output_directory) / "vmlinux")
    assert not any(section.name == ".debug_info" for section in elf_without_debug.sections)
    is_identical = elf_comparison.read_loaded_sections(
        elf_with_debug.path
    ) == elf_comparison.read_loaded_sections(elf_without_debug.path)
    assert is_identical
