"""kxlab doctor, on the real host and with stubs for failing tools."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from kxlab.workflows.doctor import HostCheck, create_advice, diagnose_host


@pytest.fixture
def run_doctor(tmp_path):
    def run_doctor(*arguments, **variables):
        path = f"{tmp_path}:{os.environ['PATH']}"
        return subprocess.run(
            [sys.executable, "-m", "kxlab", "doctor", *arguments],
            env={**os.environ, "PATH": path, "KXLAB_CACHE": str(tmp_path / "cache"), **variables},
            capture_output=True,
            text=True,
        )

    return run_doctor


def write_failing_tool(file, error_message, version="1.2"):
    file.write_text(
        f'#!/bin/sh\n[ "$1" = --version ] && echo {version} && exit\n'
        f'echo "{error_message}" >&2\nexit 1\n'
    )
    file.chmod(0o755)


def test_a_configured_host_passes(run_doctor):
    completed = run_doctor()
    assert completed.returncode == 0, completed.stdout
    assert completed.stdout.count("ok    QEMU plugins") == 5


def test_the_compile_checks_tools_are_listed(run_doctor):
    completed = run_doctor("--arch", "arm64", KXLAB_ARM_CROSS_COMPILE="absent-")
    assert completed.returncode == 3
    assert "ok    sparse" in completed.stdout
    assert re.search("ok    objects +arm64: .*clang version", completed.stdout)
    assert re.search("LACKS objects +arm: absent-as is not installed", completed.stdout)
    assert "--no-install-recommends gcc-arm-linux-gnueabi\n" in completed.stdout


def test_a_compile_only_architecture_needs_no_qemu(run_doctor):
    completed = run_doctor("--arch", "um,xtensa", KXLAB_XTENSA_CROSS_COMPILE="absent-")
    assert re.search("ok    objects +um: ", completed.stdout)
    assert "Set KXLAB_XTENSA_CROSS_COMPILE" in completed.stdout
    assert "QEMU" not in completed.stdout


def test_a_missing_compiler_lists_only_its_packages(run_doctor):
    completed = run_doctor("--arch", "S390,x86", KXLAB_S390X_CROSS_COMPILE="absent-")
    assert completed.returncode == 3
    assert "LACKS compiler      absent-gcc is not installed" in completed.stdout
    assert "--no-install-recommends gcc-s390x-linux-gnu" in completed.stdout
    assert "gcc-x86-64" not in completed.stdout


@pytest.mark.parametrize(
    ("program", "check_name", "advice"),
    [
        ("bwrap", "sandbox", "apparmor_restrict_unprivileged_userns"),
        ("qemu-system-s390x", "QEMU plugins", "--enable-plugins"),
        ("s390x-linux-gnu-gcc", "static libc", "libc6-dev-s390x-cross"),
    ],
)
def test_an_installed_but_failing_tool_is_reported(
    run_doctor, tmp_path, program, check_name, advice
):
    write_failing_tool(tmp_path / program, "not in this build")
    completed = run_doctor("--arch", "s390x")
    assert completed.returncode == 3
    assert re.search(f"LACKS {check_name} .*not in this build", completed.stdout)
    assert advice in completed.stdout


def test_an_old_host_compiler_is_reported(run_doctor, tmp_path):
    for name in ("gcc", "gcc-16"):
        (tmp_path / name).write_text("#!/bin/sh\necho 12.2.0\n")
        (tmp_path / name).chmod(0o755)
    completed = run_doctor("--arch", "s390x")
    assert completed.returncode == 3
    assert re.search("LACKS host GCC .*GCC 16 or later", completed.stdout)
    assert "micromamba" in completed.stdout


def test_an_old_bubblewrap_is_reported_by_its_version(run_doctor, tmp_path):
    write_failing_tool(tmp_path / "bwrap", "Unknown option --size", version="bubblewrap 0.6.1")
    completed = run_doctor("--arch", "um")
    assert completed.returncode == 3
    assert re.search(r"LACKS sandbox +bubblewrap 0\.6\.1 is too old.* 0\.7 ", completed.stdout)
    assert "apparmor" not in completed.stdout


def test_buildroots_programs_are_listed_but_not_required(monkeypatch):
    find_program = shutil.which
    monkeypatch.setattr(
        shutil, "which", lambda name: None if name == "wget" else find_program(name)
    )
    diagnosis = diagnose_host([], None)
    [check] = [check for check in diagnosis.groups["host"] if check.name == "Buildroot"]
    assert (check.ok, check.packages, diagnosis.ready) == (False, ("wget",), True)


def test_other_distributions_get_the_containerfile():
    (advice,) = create_advice([HostCheck("QEMU", False, "", ("qemu-system-x86",))], ["fedora"])
    assert "Containerfile" in advice
    assert "apt-get" not in advice


def test_the_native_libc_is_not_a_cross_package():
    host = subprocess.check_output(["dpkg", "--print-architecture"], text=True).strip()
    (advice,) = create_advice(
        [HostCheck("libc", False, "", (f"libc6-dev-{host}-cross",))], ["ubuntu"]
    )
    assert advice.endswith(" libc6-dev")
