"""The cache keys of the programs that kxlab builds for the guest and for QEMU."""

import os
import subprocess
import sys

import pytest

from kxlab import process
from kxlab.build.toolchain import find_host_compiler
from kxlab.cache import Cache
from kxlab.config.architecture import get_arch
from kxlab.guest import programs

# Compiler identities are memoised, so each build runs in a new process.
BUILD_SCRIPT = """
from kxlab import process
from kxlab.config.architecture import get_arch
from kxlab.cache import Cache
from kxlab.guest import programs

with Cache() as cache:
    print({expression})
"""
BENCHMARK_EXPRESSION = (
    "programs.build_benchmark(get_arch('arm64'), b'int unused;', cache, process.JobServer(1))"
)
PLUGIN_EXPRESSION = "programs.build_plugin((7, 2), cache)"


@pytest.mark.parametrize(
    "expression", [BENCHMARK_EXPRESSION, PLUGIN_EXPRESSION], ids=["benchmark", "plugin"]
)
def test_a_changed_compiler_with_the_same_version_rebuilds(tmp_path, expression):
    compiler = find_host_compiler()
    if expression == BENCHMARK_EXPRESSION:
        compiler = process.find_program(get_arch("arm64").userland.cc)
    wrapper = tmp_path / compiler.name
    environment = os.environ | {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "KXLAB_CACHE": str(tmp_path / "cache"),
    }

    def build_with_flag(flag):
        wrapper.write_text(f'#!/bin/sh\nexec "{compiler}" "$@" {flag}\n')
        wrapper.chmod(0o755)
        command = [sys.executable, "-c", BUILD_SCRIPT.format(expression=expression)]
        return subprocess.check_output(command, env=environment)

    first_path = build_with_flag("-O1")
    assert build_with_flag("-O1") == first_path
    assert build_with_flag("-O0") != first_path


def test_qemu_8_2_gets_the_plugin_that_is_tested_on_7_2(tmp_path):
    with Cache(tmp_path / "cache") as cache:
        assert programs.build_plugin((8, 2, 2), cache) == programs.build_plugin((7, 2, 0), cache)
