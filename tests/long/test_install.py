"""An installed kxlab works outside the checkout. Installing needs the package index."""

import os
import subprocess
from pathlib import Path

import pytest

from faults import catalogue
from kxlab.model.result import load_result
from support import kernels
from support.walkthrough import check_walkthrough

REPOSITORY_ROOT = Path(__file__).parents[2]
INSTALLERS = {"uv": ["uv", "tool", "install"], "pipx": ["uv", "tool", "run", "pipx", "install"]}


@pytest.mark.parametrize("origin", ["wheel", "git"])
@pytest.mark.parametrize("installer", INSTALLERS)
def test_tool_install(tmp_path, installer, origin):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    env |= dict.fromkeys(("UV_TOOL_DIR", "PIPX_HOME"), str(tmp_path / "tools"))
    env |= dict.fromkeys(("UV_TOOL_BIN_DIR", "PIPX_BIN_DIR", "PIPX_MAN_DIR"), str(tmp_path / "bin"))

    def run_command(*command):
        return subprocess.check_output(command, cwd=tmp_path, env=env, text=True)

    source = f"git+{REPOSITORY_ROOT.as_uri()}"
    if origin == "wheel":
        run_command("git", "clone", "--quiet", REPOSITORY_ROOT, "clone")
        run_command("uv", "build", "--wheel", "--out-dir", tmp_path, "clone")
        (source,) = tmp_path.glob("*.whl")
    run_command(*INSTALLERS[installer], source)

    kxlab = tmp_path / "bin/kxlab"
    assert run_command(kxlab, "doctor").count("ok    QEMU plugins") == 5
    (data_directory,) = tmp_path.glob("tools/**/kxlab/lib/*/site-packages/kxlab/data")
    tracked_paths = run_command(
        "git", "-C", REPOSITORY_ROOT, "ls-tree", "-r", "--name-only", "HEAD"
    ).splitlines()
    data_prefixes = ("arches/", "rootfs/", "examples/", "harness/plugin/")
    expected = [
        name.removeprefix("harness/") for name in tracked_paths if name.startswith(data_prefixes)
    ]
    assert expected
    assert [name for name in expected if not (data_directory / name).is_file()] == []
    assert not any(path.is_symlink() for path in data_directory.rglob("*"))

    (tmp_path / "walkthrough").mkdir()
    check_walkthrough(tmp_path / "walkthrough", kxlab.parent)

    patch = kernels.write_patch(
        tmp_path / "nop.patch", kernels.insert_in_switch(catalogue.emit_nops(1))
    )
    cache_miss_options = ["--append", f"kxlab.test={os.urandom(4).hex()}"]
    options = ["--arch", "x86_64", "--patch", patch, *kernels.SKIP_SLOW_CHECKS]
    run_command(kxlab, "run", *options, *cache_miss_options, "--out", "out")
    target, wide_target = load_result(tmp_path / "out").targets
    assert (wide_target.id, wide_target.verdict) == ("x86_64-gcc-wide", "pass")
    instructions = target.bench["switch"].instructions
    assert (target.verdict, instructions.patched - instructions.base) == (
        "pass",
        pytest.approx(1, abs=0.1),
    )
