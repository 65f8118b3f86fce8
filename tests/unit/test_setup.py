"""ci/just and the set-up scripts, in a copy, with stubs for the system's package tools."""

import os
import re
import shutil
import subprocess
import tomllib
from pathlib import Path

import pytest

REPOSITORY_ROOT = Path(__file__).parents[2]


def write_script(file, body):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(f"#!/bin/sh\n{body}\n")
    file.chmod(0o755)


class FakeHost:
    """A user without sudo, on an amd64 host with no package installed."""

    def __init__(self, directory):
        self.directory, self.bin_directory = directory, directory / "bin"
        self.checkout = directory / "it's a checkout"
        for name in ("ci", "arches"):
            shutil.copytree(REPOSITORY_ROOT / name, self.checkout / name)
        (self.checkout / "harness/kxlab/data").mkdir(parents=True)
        for name in ("justfile", "pyproject.toml", ".python-version"):
            shutil.copy(REPOSITORY_ROOT / name, self.checkout)
        for package_list in REPOSITORY_ROOT.glob("harness/kxlab/data/*.txt"):
            shutil.copy(package_list, self.checkout / "harness/kxlab/data")
        # A version manager's shim for just would put the real uv before the stub on PATH.
        just = subprocess.check_output(
            [REPOSITORY_ROOT / "ci/just", "--evaluate", "just"], text=True
        )
        self.bin_directory.mkdir()
        (self.bin_directory / "just").symlink_to(just)
        write_script(self.bin_directory / "id", "echo 1000")
        write_script(self.bin_directory / "sudo", "exit 1")
        write_script(self.bin_directory / "dpkg", "echo amd64")
        write_script(self.bin_directory / "dpkg-query", "")
        write_script(self.bin_directory / "apt-get", f'echo "apt-get $*" >>"{directory}/calls"')
        write_script(self.bin_directory / "uv", f'echo "uv $*" >>"{directory}/calls"')
        write_script(self.bin_directory / "apt-cache", "exit 100")
        write_script(self.bin_directory / "gcc", "echo 16.1.0")
        write_script(self.checkout / ".venv/bin/python", "echo Python 3.15.0")
        write_script(self.checkout / ".venv/bin/kxlab", 'pwd; printf "<%s>" "$@"; cat; exit 7')

    def run_just(self, *arguments, **variables):
        inherited = {key: value for key, value in os.environ.items() if "KXLAB" not in key}
        inherited["XDG_CACHE_HOME"] = str(self.directory / "cache")
        return subprocess.run(
            [self.checkout / "ci/just", *arguments],
            cwd=self.directory,
            env={**inherited, "PATH": f"{self.bin_directory}:{os.environ['PATH']}", **variables},
            input="input",
            capture_output=True,
            text=True,
        )

    def read_calls(self):
        file = self.directory / "calls"
        return file.read_text() if file.exists() else ""


@pytest.fixture
def host(tmp_path):
    return FakeHost(tmp_path)


@pytest.mark.parametrize(
    ("recipe", "expected_prefix"), [("kxlab", ""), ("test-all-arches", "<run><--example-if-idle>")]
)
def test_recipes_forward_arguments_stdin_and_exit_status(host, recipe, expected_prefix):
    (host.directory / "justfile").write_text("unrelated justfile")
    arguments = ["--patch", "a b", "$(echo x)", "it's", "*", "", "A=1", "{{x}}"]
    completed = host.run_just(recipe, *arguments, KXLAB_SKIP_PACKAGES="1")
    assert completed.returncode == 7
    assert (
        completed.stdout
        == f"{host.directory}\n{expected_prefix}{''.join(f'<{arg}>' for arg in arguments)}input"
    )
    assert "error" not in completed.stderr


def test_setup_without_root_exits_before_any_installation(host):
    completed = host.run_just("test-all-arches", "--arch", "X86,riscv", "--arch=s390")
    assert (completed.returncode, completed.stdout, host.read_calls()) == (3, "", "")
    assert "sudo apt-get update && sudo apt-get satisfy" in completed.stderr
    package_names = set(completed.stderr.split())
    assert {
        "flex",
        "qemu-system-x86",
        "gcc-riscv64-linux-gnu",
        "gcc-s390x-linux-gnu",
    } <= package_names
    assert not {"libc6-dev-amd64-cross", "gcc-aarch64-linux-gnu", "shellcheck"} & package_names


@pytest.mark.parametrize(("cc", "expected"), [("gcc,Clang", True), ("clang-19", False)])
def test_clang_is_installed_for_a_run_that_names_it(host, cc, expected):
    assert ("clang" in host.run_just("test-all-arches", "--cc", cc).stderr.split()) == expected


def offer_packages(host, *names, condition="true"):
    """Make apt-cache offer `names` whenever the shell command `condition` succeeds."""
    write_script(
        host.bin_directory / "apt-cache",
        f'{condition} || exit 100\n[ "$1" = policy ] && echo " 500 main amd64 Packages"\n'
        f"for name in {' '.join(names)}; do\n"
        '  case "$1 $3" in pkgnames*) echo $name ;; "show $name") echo "Package: $name" ;; esac\n'
        "done",
    )


def test_an_added_architecture_gets_only_its_kernel_compiler(host):
    package_names = set(host.run_just("setup", "x86_64", "arm64").stderr.split())
    assert {"gcc-arm-linux-gnueabi", "sparse"} <= package_names
    assert not {"libc6-dev-armel-cross", "gcc-i686-linux-gnu"} & package_names


def test_a_compile_only_architecture_gets_its_compiler_if_apt_offers_it(host):
    offer_packages(host, "gcc-powerpc64le-linux-gnu", "gcc-sh4-linux-gnu")
    completed = host.run_just("setup", "PPC", "loongarch", "xtensa")
    assert completed.returncode == 3
    assert re.findall(r"(?:gcc|qemu-system)-\S+", completed.stderr) == ["gcc-powerpc64le-linux-gnu"]


@pytest.mark.parametrize(
    ("arguments", "installed_clang", "expected_packages"),
    [
        (["setup", "arm64"], "clang-99", ["clang-100"]),
        (["setup", "arm64"], "clang-101", []),
        (["setup", "s390x"], "clang-99", []),
        (["setup", "s390x", "clang-100"], "clang-99", ["clang-100"]),
        (["test-all-arches", "--cc", "gcc"], "clang-99", []),
    ],
)
def test_the_newest_clang_is_installed(host, arguments, installed_clang, expected_packages):
    offer_packages(host, "clang-100", "clang-99", "clang-tidy-200")
    write_script(host.bin_directory / installed_clang, "")
    assert re.findall(r"clang\S*", host.run_just(*arguments).stderr) == expected_packages


def test_compilers_are_selected_after_the_package_lists_are_updated(host):
    write_script(host.bin_directory / "id", "echo 0")
    offer_packages(host, "clang-100", condition=f"grep -qs update {host.directory}/calls")
    assert host.run_just("setup", "x86_64", "loongarch").returncode == 0
    assert "clang-100" in host.read_calls().split()
    assert "loongarch" not in host.read_calls()


def test_the_test_recipe_requires_every_architecture_and_the_test_tools(host):
    package_names = set(host.run_just("test").stderr.split())
    for file in REPOSITORY_ROOT.glob("arches/*/arch.toml"):
        assert set(tomllib.loads(file.read_text())["packages"]) - package_names <= {
            "libc6-dev-amd64-cross"
        }
    assert "shellcheck" in package_names


def test_root_installs_only_what_is_missing(host):
    write_script(host.bin_directory / "id", "echo 0")
    write_script(
        host.bin_directory / "dpkg-query",
        "echo 'installed flex,'; echo 'config-files bison,'; "
        "echo 'installed qemu-system-misc,qemu-system-m68k (= 1), qemu-system-riscv64 (= 1)'",
    )
    assert host.run_just("setup", "riscv64").returncode == 0
    package_names = set(host.read_calls().split())
    assert {"satisfy", "bison", "libc6-dev-riscv64-cross"} <= package_names
    assert not {"flex", "qemu-system-riscv64"} & package_names


def test_a_failed_installation_is_a_host_error(host):
    write_script(host.bin_directory / "id", "echo 0")
    write_script(host.bin_directory / "apt-get", "exit 1")
    assert host.run_just("test-all-arches").returncode == 3
    write_script(host.bin_directory / "uv", "exit 1")
    assert host.run_just("kxlab").returncode == 3


def test_a_conflicting_package_is_named_and_not_removed(host):
    write_script(host.bin_directory / "id", "echo 0")
    write_script(
        host.bin_directory / "apt-get",
        'case " $* " in\n'
        '*" --simulate "*) echo "Remv gcc-multilib [4:13.2.0-7]" ;;\n'
        '*" --no-remove "*) exit 100 ;;\n'
        f'*" satisfy "*) touch "{host.directory}/removed" ;;\n'
        "esac",
    )
    completed = host.run_just("setup", "arm64")
    assert completed.returncode == 3
    assert "sudo apt-get remove gcc-multilib" in completed.stderr
    assert not (host.directory / "removed").exists()


@pytest.mark.parametrize(
    ("option", "expected_packages"),
    [("--rootfs=buildroot", {"unzip", "wget", "file"}), ("--cc=llvm", {"clang", "lld", "llvm"})],
)
def test_an_option_adds_the_packages_that_it_needs(host, option, expected_packages):
    assert expected_packages <= set(host.run_just("test-all-arches", option).stderr.split())


def test_setup_rejects_an_unknown_architecture(host):
    completed = host.run_just("setup", "vax")
    assert completed.returncode == 2
    assert "sparc64" in completed.stderr


def test_the_environment_is_synced_when_the_lock_changes(host):
    host.run_just("kxlab")
    host.run_just("kxlab")
    assert host.read_calls().count("uv pip sync") == 1
    with (host.checkout / "ci/locks/run.lock").open("a") as lock:
        lock.write("\n")
    host.run_just("kxlab")
    assert host.read_calls().count("uv pip sync") == 2


def get_synced_locks(host):
    return re.findall(r"^uv pip sync .* ci/locks/(\w+)\.lock -$", host.read_calls(), re.M)


@pytest.mark.parametrize(
    ("arguments", "expected_lock"),
    [
        (["test-all-arches"], "run"),
        (["setup"], "run"),
        (["kxlab", "doctor"], "run"),
        (["kxlab", "run", "--scheduler", "ADDRESS"], "cluster"),
        (["test-all-arches", "--scheduler=ADDRESS"], "cluster"),
        (["dask", "worker"], "cluster"),
        (["pytest"], "dev"),
        (["lint"], "dev"),
        (["test-long"], "dev"),
    ],
)
def test_a_recipe_installs_the_smallest_sufficient_lock(host, arguments, expected_lock):
    host.run_just(*arguments, KXLAB_SKIP_PACKAGES="1")
    assert get_synced_locks(host) == [expected_lock]
    assert "--only-binary :all:" in host.read_calls()


@pytest.mark.parametrize(
    ("recipe", "program", "lock_name"), [("dask", "dask", "cluster"), ("pytest", "mypy", "dev")]
)
def test_a_smaller_lock_keeps_the_packages_of_a_larger_one(host, recipe, program, lock_name):
    host.run_just("kxlab")
    host.run_just(recipe)
    write_script(host.checkout / ".venv/bin" / program, "")
    host.run_just("kxlab")
    assert get_synced_locks(host) == ["run", lock_name]
    with (host.checkout / "pyproject.toml").open("a") as project_file:
        project_file.write("\n")
    host.run_just("kxlab")
    assert get_synced_locks(host) == ["run", lock_name, lock_name]


def test_an_environment_with_an_older_python_is_replaced(host):
    write_script(host.checkout / ".venv/bin/python", "echo Python 3.11.2")
    host.run_just("kxlab")
    assert re.search(r"^uv venv .*--clear --python 3\.15 ", host.read_calls(), re.M)


def test_a_missing_python_is_a_host_error(host):
    write_script(host.checkout / ".venv/bin/python", "echo Python 3.11.2")
    write_script(host.bin_directory / "uv", "exit 1")
    completed = host.run_just("kxlab")
    assert completed.returncode == 3
    assert "Put python3.15 on PATH" in completed.stderr


@pytest.fixture
def host_without_gcc_16(host):
    write_script(host.bin_directory / "id", "echo 0")
    write_script(host.bin_directory / "gcc", "echo 12.2.0")
    # Set-up appends its own gcc-16 to PATH, so a mock of that name would hide it.
    search_path = [
        directory for directory in os.get_exec_path() if not shutil.which("gcc-16", path=directory)
    ]
    return host, os.pathsep.join([str(host.bin_directory), *search_path])


def test_gcc_is_installed_once_from_conda_forge(host_without_gcc_16):
    host, search_path = host_without_gcc_16
    write_script(host.directory / "new-gcc", "echo 16.2.0")
    write_script(
        host.bin_directory / "micromamba",
        f'echo "micromamba $*" >>"{host.directory}/calls"; mkdir -p "$5/bin"; '
        f'cp "{host.directory}/new-gcc" "$5/bin/$(uname -m)-conda-linux-gnu-gcc"',
    )
    write_script(host.checkout / ".venv/bin/kxlab", "gcc-16 -dumpfullversion")
    for _ in range(2):
        assert host.run_just("test-all-arches", PATH=search_path).stdout == "16.2.0\n"
    assert host.read_calls().count("--override-channels --channel conda-forge") == 1


def test_a_failed_gcc_installation_is_a_host_error(host_without_gcc_16):
    host, search_path = host_without_gcc_16
    write_script(host.bin_directory / "micromamba", "exit 1")
    completed = host.run_just("test-all-arches", PATH=search_path)
    assert completed.returncode == 3
    assert "GCC 16" in completed.stderr


def test_versioned_compilers_come_from_the_distribution_that_has_them(host_without_gcc_16):
    host, search_path = host_without_gcc_16
    write_script(host.bin_directory / "id", "echo 1000")
    write_script(host.bin_directory / "apt-cache", 'echo "Package: $3"')
    completed = host.run_just("test-all-arches", "--cc", "gcc,clang-99", PATH=search_path)
    assert {"gcc-16", "clang-99"} <= set(completed.stderr.split())


def test_the_lock_covers_the_project_and_contains_no_path_or_url():
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())
    groups = [
        project["project"]["dependencies"],
        project["dependency-groups"]["dev"],
        *project["project"]["optional-dependencies"].values(),
    ]
    required_packages = {
        re.split(r"[^\w-]", entry)[0].lower() for group in groups for entry in group
    }
    lock = (REPOSITORY_ROOT / "ci/locks/dev.lock").read_text()
    assert required_packages <= set(re.findall(r"^([\w-]+)==", lock, re.M)), "run `ci/just lock`"
    for lock_file in REPOSITORY_ROOT.glob("ci/locks/*.lock"):
        assert "/" not in lock_file.read_text().replace("ci/just lock", "")


def test_each_lock_is_a_subset_of_the_next():
    run, cluster, dev = (
        set(
            re.findall(
                r"^([\w-]+)==(\S+)", (REPOSITORY_ROOT / f"ci/locks/{name}.lock").read_text(), re.M
            )
        )
        for name in ("run", "cluster", "dev")
    )
    assert run < cluster < dev
    assert not {"mypy", "playwright", "dask"} & set(dict(run))
    # ci/setup recognises the installed lock by these two programs.
    assert "dask" in dict(cluster)
    assert "mypy" in dict(dev - cluster)
