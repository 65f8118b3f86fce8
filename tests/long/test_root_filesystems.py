"""Real BusyBox and Debian root filesystems, from the host's apt mirror, in the user's cache."""

import subprocess

import pytest

from kxlab import rootfs
from kxlab.config.architecture import get_arch, load_arches
from kxlab.errors import InputError
from kxlab.rootfs import RootSpec
from support import kernels
from support.roots import get_debian_environment, list_rootfs_paths, prepare_rootfs, unpack_rootfs


def run_in_rootfs(directory, script):
    sandbox = ["bwrap", "--unshare-all", "--uid", "1", "--ro-bind", directory, "/", "--dev", "/dev"]
    mounts = ["--proc", "/proc", "--tmpfs", "/tmp"]
    environment = ["--clearenv", "--setenv", "PATH", "/bin:/sbin:/usr/bin:/usr/sbin"]
    command = [*sandbox, *mounts, *environment, "/bin/sh", "-ec", script]
    return subprocess.check_output(command, text=True)


@pytest.mark.parametrize("arch", load_arches())
def test_busybox_is_built_for_each_architecture(arch):
    root_filesystem = prepare_rootfs(RootSpec("busybox"), arch=arch)
    assert {"bin/sh", "bin/cttyhack", "usr/bin/taskset", "etc/passwd"} <= set(
        list_rootfs_paths(root_filesystem)
    )
    other_arch = get_arch("arm64" if arch == "x86_64" else "x86_64")
    with pytest.raises(InputError, match=f"root for {arch}, not for {other_arch.name}"):
        rootfs.validate_spec(RootSpec(str(root_filesystem.cpio)), [other_arch])


def test_busybox_runs_scripts(tmp_path):
    directory = unpack_rootfs(prepare_rootfs(RootSpec("busybox")), tmp_path / "root")
    for name in ("dev", "proc"):
        (directory / name).mkdir()
    assert (
        run_in_rootfs(directory, "sleep 0.01; timeout 9 seq 3 | awk '{n += $1} END {print n}'")
        == "6\n"
    )


@pytest.mark.parametrize("arch", ["x86_64", "arm64", "riscv64", "s390x"])
def test_debian_has_what_virtme_ng_runs(arch, monkeypatch):
    for name, value in get_debian_environment(arch).items():
        monkeypatch.setenv(name, value)
    root_filesystem = prepare_rootfs(RootSpec("debian"), arch=arch)
    rootfs.validate_spec(RootSpec(str(root_filesystem.directory)), [get_arch(arch)])
    for name in ("bin/bash", "bin/udevadm", "bin/mount", "bin/ip", "sbin/poweroff", "etc/passwd"):
        assert (root_filesystem.directory / name).is_file()
    assert not (root_filesystem.directory / "usr/share/doc/bash").exists()
    assert not [
        path for path in root_filesystem.directory.rglob("*") if path.lstat().st_mode & 0o6000
    ]


def test_debian_packages_work():
    root_filesystem = prepare_rootfs(
        RootSpec("debian", ("nginx-light", "apache2-utils", "rocksdb-tools"))
    )
    script = """
        cd /tmp; echo hello > index.html
        temporary() { printf "%s_temp_path /tmp; " client_body proxy fastcgi uwsgi scgi; }
        cat > nginx.conf <<END
            pid /tmp/pid; error_log stderr; events {}
            http {
                access_log off; server { listen 127.0.0.1:8080; root /tmp; }
                $(temporary)
            }
END
        nginx -e stderr -c /tmp/nginx.conf -g 'master_process off;' >/dev/null 2>&1
        ab -n 5 http://127.0.0.1:8080/index.html | awk '/^HTML transferred/ {print $3}'
        db_bench --db=/tmp/db --benchmarks=fillseq --num=10 2>/dev/null | grep -o '^fillseq'
        nginx -e stderr -c /tmp/nginx.conf -s stop
    """
    assert run_in_rootfs(root_filesystem.directory, script).split() == ["30", "fillseq"]


def test_an_unknown_debian_package_is_refused_before_any_build(tmp_path):
    patch = kernels.write_patch(tmp_path / "nop.patch", kernels.insert_in_switch("\tbarrier();\n"))
    options = ["--rootfs", "debian", "--package", "kxlab-no-such-package", "--arch", "x86_64"]
    completed = kernels.run_kxlab("run", "--patch", patch, *options, cwd=tmp_path)
    assert completed.returncode == 2
    assert "kxlab-no-such-package" in completed.stderr
    assert "building" not in completed.stderr


@pytest.mark.parametrize("name", ["busybox", "debian"])
def test_a_root_has_the_standard_paths(tmp_path, name):
    script = """set -e
        echo 1; echo 2 >/dev/stdout; echo 3 >&2; echo 4 >/dev/stderr
        echo 5 | cat /dev/stdin; cat /dev/fd/3 3</proc/sys/kernel/ostype
        for name in tmp log lib cache run lock; do touch /var/$name/file; done
        stat -c %a /var/tmp
        taskset -c 1 grep Cpus_allowed_list /proc/self/status
        (sleep 1000; echo late) &
    """
    completed = kernels.run_kxlab(
        "exec", "--arch", "x86_64", "--rootfs", name, "--", script, cwd=tmp_path
    )
    assert completed.returncode == 0
    assert completed.stdout.split() == ["1", "2", "5", "Linux", "1777", "Cpus_allowed_list:", "1"]
    assert completed.stderr.endswith("3\n4\n")


def test_an_unknown_debian_package_is_bad_input():
    with pytest.raises(InputError, match="kxlab-no-such-package"):
        prepare_rootfs(RootSpec("debian", ("kxlab-no-such-package",)))
