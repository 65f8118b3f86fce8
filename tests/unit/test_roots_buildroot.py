"""The Buildroot driver against a fake Buildroot that runs the bundled package's make rules."""

import functools
import hashlib
import http.server
import re
import shutil
import socket
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from kxlab.config.architecture import ROOTFS_DIRECTORY
from kxlab.errors import HostError, InputError
from kxlab.rootfs import RootSpec, buildroot, release
from support import fake_qemu, mini
from support.roots import list_rootfs_paths, prepare_rootfs, unpack_rootfs

# Implements Buildroot's command line. Like Kconfig, it drops unknown packages silently.
MAKEFILE = r"""
-include $(O)/.config
qstrip = $(subst ",,$(1))
BR2_EXTERNAL_$(shell sed -n 's/^name: //p' $(BR2_EXTERNAL)/external.desc)_PATH := $(BR2_EXTERNAL)
TARGET_CC = $(call qstrip,$(BR2_PACKAGE_KXLAB_GUEST_ARCH))-linux-gnu-gcc
TARGET_DIR = $(O)/target
INSTALL = install
include $(BR2_EXTERNAL)/external.mk

defconfig:
	mkdir -p $(O)
	grep -v -E '$(DROP)' $(BR2_DEFCONFIG) > $(O)/.config
	! grep -q BR2_PACKAGE_REMOVED $(O)/.config || echo BR2_LEGACY=y >> $(O)/.config

all: $(O)/build/guest/stamp
	cp $(O)/.config $(TARGET_DIR)/config
	mkdir -p $(O)/images $(BR2_DL_DIR)
	echo built >> $(BR2_DL_DIR)/builds
	bsdtar -cf $(O)/images/rootfs.cpio --format newc -C $(TARGET_DIR) .

$(O)/build/guest/stamp:
	mkdir -p $(@D) $(TARGET_DIR)
	@echo '>>> busybox 1.37.0 Downloading'; echo '>>> kxlab-guest  Building'
	$(if $(BR2_PACKAGE_BROKEN),@echo "error: broken.c for $(BR2_PACKAGE_KXLAB_GUEST_ARCH)"; false)
	$(if $(BR2_PACKAGE_COMPILE),cp -R $(KXLAB_GUEST_SITE)/. $(@D))
	$(if $(BR2_PACKAGE_COMPILE),$(KXLAB_GUEST_BUILD_CMDS))
	$(if $(BR2_PACKAGE_COMPILE),$(KXLAB_GUEST_INSTALL_TARGET_CMDS))

DROP = NO_SUCH
"""


@pytest.fixture
def source(tmp_path):
    directory = tmp_path / "buildroot-1"
    (directory / "package").mkdir(parents=True)
    (directory / "package/pkg-generic.mk").touch()
    (directory / "Makefile").write_text(MAKEFILE)
    return directory


@pytest.fixture(autouse=True)
def served_tarball(tmp_path, source, monkeypatch):
    """Serve the fake Buildroot on loopback, and pin it as the release."""
    (tmp_path / "site").mkdir()
    tarball = tmp_path / "site/buildroot-1.tar.xz"
    with tarfile.open(tarball, "w:xz") as tar:
        tar.add(source, source.name)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tarball.parent)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        pinned_release = release.BuildrootRelease(
            "1", hashlib.sha256(tarball.read_bytes()).hexdigest(), url
        )
        monkeypatch.setattr(release, "load_pinned_release", lambda: pinned_release)
        monkeypatch.delenv(release.URL_VARIABLE, raising=False)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("BR2_DL_DIR", str(tmp_path / "dl"))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield tarball
        server.shutdown()


@pytest.fixture
def build_rootfs(tmp_path):
    def build_rootfs(*packages, directory="", arch="x86_64"):
        return prepare_rootfs(
            RootSpec("buildroot", packages, str(directory)), tmp_path / "cache", arch
        )

    return build_rootfs


def count_builds(tmp_path):
    return len((tmp_path / "dl/builds").read_text().split())


def test_each_rootfs_is_built_once(build_rootfs, tmp_path):
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(lambda _: build_rootfs(), range(2))
    assert first == second
    assert count_builds(tmp_path) == 1
    assert build_rootfs(arch="s390x").key != first.key


def test_the_bundled_package_builds_the_guest_programs(build_rootfs):
    assert "usr/bin/kxlab-guest" in list_rootfs_paths(build_rootfs("compile", arch="s390x"))


def test_packages_are_enabled_in_the_config(build_rootfs, tmp_path):
    output_directory = unpack_rootfs(
        build_rootfs("stress-ng", "BR2_PACKAGE_STRACE"), tmp_path / "out"
    )
    lines = set((output_directory / "config").read_text().splitlines())
    assert {"BR2_x86_64=y", "BR2_PACKAGE_STRESS_NG=y", "BR2_PACKAGE_STRACE=y"} <= lines


def test_a_dropped_package_is_named_before_the_build(build_rootfs, tmp_path):
    with pytest.raises(InputError, match="does not offer BR2_PACKAGE_NO_SUCH for x86_64"):
        build_rootfs("no-such")
    assert not (tmp_path / "dl/builds").exists()


def test_a_dropped_bundled_symbol_is_a_host_error(build_rootfs, source):
    (source / "Makefile").write_text(MAKEFILE + "DROP = GLIBC\n")
    with pytest.raises(HostError, match="dropped BR2_TOOLCHAIN_EXTERNAL_BOOTLIN_X86_64_GLIBC"):
        build_rootfs(directory=source)


def test_a_failed_build_shows_its_error_and_keeps_its_log(build_rootfs, tmp_path):
    with pytest.raises(HostError, match=r"error: broken\.c") as exception_info:
        build_rootfs("broken")
    (log,) = (tmp_path / "cache").rglob("*.log")
    assert str(log) in exception_info.value.hint


def test_each_failed_build_has_its_own_log(build_rootfs, tmp_path):
    requests = [("x86_64", "broken"), ("x86_64", "broken", "strace"), ("s390x", "broken")]
    for arch, *packages in requests:
        with pytest.raises(HostError):
            build_rootfs(*packages, arch=arch)
    logs = [log.read_text() for log in (tmp_path / "cache").rglob("*.log")]
    assert sorted(re.search("broken.c for (.*)", log)[1] for log in logs) == sorted(
        arch for arch, *_ in requests
    )


def test_a_legacy_package_is_named_before_the_build(build_rootfs):
    with pytest.raises(InputError, match="removed or renamed an option in: BR2_PACKAGE_REMOVED"):
        build_rootfs("removed")


def test_a_missing_host_program_is_named_before_the_build(build_rootfs, monkeypatch):
    find_program = shutil.which
    monkeypatch.setattr(
        buildroot.shutil, "which", lambda name: None if name == "unzip" else find_program(name)
    )
    with pytest.raises(HostError, match="not installed: unzip"):
        build_rootfs()


@pytest.fixture
def run_command(tmp_path, source):
    """Runs a kxlab command on the miniature tree, with the fake Buildroot as --buildroot."""

    def run_command(command, *arguments):
        tree = fake_qemu.create_repository(tmp_path / "linux")
        mini.edit_files(tree, {"kernel/core.c": fake_qemu.add_switch_instructions(1)})
        options = ["--tree", tree, "--rootfs", "buildroot", "--buildroot", source]
        env = fake_qemu.install_launchers(tmp_path) | {"BR2_DL_DIR": str(tmp_path / "dl")}
        return mini.run_kxlab(tmp_path, command, *options, *arguments, env=env)

    return run_command


@pytest.mark.parametrize(
    "command", [("run", "--base", "HEAD"), ("exec", "true"), ("gdb", "true")], ids=lambda c: c[0]
)
def test_a_wrong_package_is_refused_before_any_kernel_is_built(run_command, tmp_path, command):
    completed = run_command(*command, "--package", "no-such")
    assert completed.returncode == 2
    assert "does not offer BR2_PACKAGE_NO_SUCH" in completed.stderr
    assert not list(tmp_path.glob("cache/*/builds/*"))


def test_exec_names_the_tool_of_a_dropped_option(run_command, tmp_path):
    (tmp_path / "lto.config").write_text("CONFIG_LTO_CLANG_THIN=y\n")
    stderr = run_command("exec", "--config", tmp_path / "lto.config", "true").stderr
    assert "Kconfig dropped CONFIG_LTO_CLANG_THIN: needs clang" in stderr


def test_shell_takes_a_buildroot_directory(tmp_path):
    assert "needs a terminal" in mini.run_kxlab(tmp_path, "shell", "--buildroot", ".").stderr


@pytest.mark.parametrize(
    "command", [("run", "--base", "HEAD", "--check", "boot"), ("exec", "true")], ids=lambda c: c[0]
)
def test_the_build_reports_its_progress(run_command, command):
    stderr = run_command(*command, "--package", "broken").stderr
    assert "x86_64-gcc-lean: Buildroot: downloading busybox\n" in stderr
    assert "x86_64-gcc-lean: Buildroot: building kxlab-guest\n" in stderr


def test_busybox_has_taskset_with_cpu_lists_in_every_root():
    for name in ("busybox.config", "buildroot/busybox.fragment"):
        lines = (ROOTFS_DIRECTORY / name).read_text().splitlines()
        assert "CONFIG_FEATURE_TASKSET_CPULIST=y" in lines


def test_the_user_directory_is_unmodified_and_keyed_by_content(
    build_rootfs, source, served_tarball, tmp_path
):
    served_tarball.unlink()
    original_paths = sorted(source.rglob("*"))
    build_rootfs(directory=source)
    build_rootfs(directory=source)
    assert (count_builds(tmp_path), sorted(source.rglob("*"))) == (1, original_paths)
    (source / "package/new.mk").write_text("# new")
    build_rootfs(directory=source)
    assert count_builds(tmp_path) == 2


def test_a_modified_tarball_is_rejected(build_rootfs, served_tarball):
    served_tarball.write_bytes(served_tarball.read_bytes() + b"\0")
    with pytest.raises(HostError, match="not the official release"):
        build_rootfs()


def test_a_tarball_in_the_download_directory_is_reused(build_rootfs, served_tarball, tmp_path):
    (tmp_path / "dl").mkdir()
    served_tarball.rename(tmp_path / "dl" / served_tarball.name)
    assert "config" in list_rootfs_paths(build_rootfs())


@pytest.mark.parametrize("is_listening", [False, True])
def test_a_failed_download_lists_the_alternatives(build_rootfs, monkeypatch, is_listening):
    monkeypatch.setattr(release, "_IDLE_TIMEOUT", 0.2)
    with socket.socket() as server_socket:
        server_socket.bind(("127.0.0.1", 0))
        if is_listening:
            server_socket.listen()
        monkeypatch.setenv(
            release.URL_VARIABLE, f"http://127.0.0.1:{server_socket.getsockname()[1]}"
        )
        with pytest.raises(HostError, match="cannot download") as exception_info:
            build_rootfs()
    for alternative in ("--buildroot DIR", "--rootfs busybox", "--rootfs FILE"):
        assert alternative in exception_info.value.hint


def test_a_cache_path_that_buildroot_does_not_support_is_rejected(tmp_path):
    with pytest.raises(InputError, match="contains ' '"):
        prepare_rootfs(RootSpec("buildroot"), tmp_path / "my cache")
