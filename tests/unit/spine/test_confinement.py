"""The sandbox limits a patch's Makefiles to their output directory, unless --unconfined is set."""

import re
import select
import socket
import subprocess
from pathlib import Path

import pytest

from kxlab.cache import Cache
from kxlab.config.architecture import load_arches
from kxlab.context.host_resources import open_host_resources
from kxlab.guest.plan import BootPlan
from kxlab.guest.qemu import VirtualMachine
from kxlab.guest.userland_compiler import SELFTESTS_DIRECTORY, UserlandCompiler
from kxlab.model.spec import TargetSpec
from kxlab.pipeline.planner import select_sources
from kxlab.pipeline.request import Request
from support import mini


@pytest.fixture
def listener():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("CANARY_VARIABLE", "canary-in-the-environment")
    return mini.edit_files(tmp_path / "home", {"private": "canary-in-the-home\n"})


@pytest.fixture
def probes(home, listener):
    return (
        f"bash -c ': > /dev/tcp/127.0.0.1/{listener.getsockname()[1]}' || true",
        f"cat {home}/private || true",
        f"touch {home}/written || true",
        "echo probed $CANARY_VARIABLE",
    )


def has_pending_connection(listener):
    return bool(select.select([listener], [], [], 0)[0])


@pytest.mark.parametrize("unconfined", [False, True])
def test_a_build_has_no_network_home_or_secrets(
    tree, run_pipeline, probes, listener, home, tmp_path, unconfined
):
    changes = mini.create_build_hook(*probes) | {
        "kernel/core.c": mini.CORE_SOURCE + mini.define_array("more", 4096)
    }
    [target] = run_pipeline(tree, changes, unconfined=unconfined).targets
    assert target.size.bytes.patched - target.size.bytes.base == 4096
    log = (tmp_path / "out" / target.build.patched.log.path).read_text()
    assert re.search("(?m)^probed$", log)
    probe_results = (
        has_pending_connection(listener),
        "canary-in-the-home" in log,
        (home / "written").exists(),
    )
    assert probe_results == (unconfined,) * 3


@pytest.mark.parametrize("unconfined", [False, True])
def test_cleaning_a_tree_with_build_output_is_sandboxed(
    run_pipeline, probes, listener, home, tmp_path, unconfined
):
    rules = mini.BUILD_RULES.replace(
        "mrproper:\n", "mrproper:\n" + "".join(f"\t{command}\n" for command in probes)
    )
    source_root = mini.write_tree(
        tmp_path / "plain", {"scripts/Makefile.build": rules, ".config": ""}
    )
    patch = mini.write_patch(tmp_path / "readme.patch", {"README": "New.\n"})
    assert (
        run_pipeline(source_root, base="", patches=(str(patch),), unconfined=unconfined).verdict
        == "pass"
    )
    assert (has_pending_connection(listener), (home / "written").exists()) == (unconfined,) * 2


@pytest.mark.parametrize("unconfined", [False, True])
@pytest.mark.parametrize("script", ["kconfig", "headers", "kselftest"])
def test_kconfig_headers_and_kselftest_scripts_are_sandboxed(
    tree, probes, listener, home, script, unconfined
):
    def format_recipe(name):
        return "".join(f"\t{line}\n" for line in probes if name == script) + "\t:\n"

    headers = f"headers:\n\tmkdir -p usr/include\n{format_recipe('headers')}"
    changes = {
        "scripts/kconfig.sh": format_recipe("kconfig") + mini.KCONFIG_SH,
        "scripts/Makefile.build": mini.BUILD_RULES + headers,
        f"{SELFTESTS_DIRECTORY}/c/Makefile": (
            f"install:\n{format_recipe('kselftest')}emit_tests:\n\t@echo test:t\n"
        ),
    }
    request = Request(tree=str(mini.edit_files(tree, changes)), base="HEAD", unconfined=unconfined)
    with Cache() as cache, open_host_resources(cache, sandboxed=not unconfined) as host:
        source = select_sources(request, host)[0].sources.patched
        kernel = host.builder.build_kernel(
            host.create_build_configuration(TargetSpec("x86_64"), source), source, lambda _: None
        )
        assert UserlandCompiler(kernel, host.builder).compile_selftests("c").tests == ("t",)
    assert (has_pending_connection(listener), (home / "written").exists()) == (unconfined,) * 2


def test_the_compiler_cannot_include_a_private_file_in_any_check(
    tree, run_pipeline, home, tmp_path
):
    line = f'#include "{home}/private"\n'
    for path in ("include/linux/sched.h", "kernel/core.c"):
        mini.run_git(tree, "checkout", "-q", ".")
        result = run_pipeline(tree, {path: line + (tree / path).read_text()})
        assert "No such file" in result.targets[0].findings[0].message


def test_a_build_cannot_alter_its_source_the_tree_or_another_build(tree, run_pipeline, tmp_path):
    base = Path(run_pipeline(tree).targets[0].build.base.output_directory)
    [snapshot] = tmp_path.glob("cache/v1/snapshots/*/src")
    protected_files = base / "vmlinux", snapshot / "README", tree / "README"
    before = [file.read_bytes() for file in protected_files]
    write_commands = [f"echo x >> {file} || true" for file in (*protected_files, "source/README")]
    write_commands += ["echo x >> vmlinux", "ln source/README linked && echo x >> linked || true"]
    [target] = run_pipeline(tree, mini.create_build_hook(*write_commands)).targets
    assert "Read-only file system" in target.build.patched.log.text
    assert [file.read_bytes() for file in protected_files] == before


def test_symlinks_and_fifos_in_build_output_are_not_followed(tree, run_pipeline, home, tmp_path):
    commands = [
        f"ln -sf {home}/private {name}" for name in (".config", ".request", "modules.order")
    ]
    commands += [f"ln -s {home} home", "mkfifo .pipe.cmd"]
    [target] = run_pipeline(tree, mini.create_build_hook(*commands)).targets
    output = Path(target.build.patched.output_directory)
    assert not {".config", "home", ".pipe.cmd"} & {path.name for path in output.iterdir()}
    run_pipeline(tree, {"Kconfig": mini.KCONFIG + "\nconfig MORE\n"})
    assert (home / "private").read_text() == "canary-in-the-home\n"
    for file in (tmp_path / "out").rglob("*"):
        assert file.is_dir() or b"canary-in-the-home" not in file.read_bytes()


def test_a_bubblewrap_failure_aborts_the_run_and_lists_the_remedies(tree, tmp_path):
    failing_script = "#!/bin/sh\necho 'bwrap: setting up uid map: Permission denied' >&2; exit 1\n"
    (mini.edit_files(tmp_path, {"bin/bwrap": failing_script}) / "bin/bwrap").chmod(0o755)
    env = {"PATH": f"{tmp_path}/bin:{mini.build_environment(tmp_path)['PATH']}"}
    mini.edit_files(tree, {"kernel/core.c": "\n" + mini.CORE_SOURCE.replace("+=", "-=")})
    run = mini.run_change(tmp_path, "--tree", tree, "--base", "HEAD", env=env)
    assert (run.status, run.result) == (3, None)
    assert "apparmor_restrict_unprivileged_userns" in run.stderr
    assert "--unconfined" in run.stderr
    assert (
        mini.run_change(tmp_path, "--tree", tree, "--base", "HEAD", "--unconfined", env=env).status
        == 0
    )


@pytest.mark.parametrize("arch", load_arches().values(), ids=load_arches())
def test_the_virtual_machine_has_no_network_device(arch):
    arguments = VirtualMachine(
        arch, BootPlan("none", ()), Path(__file__), Path(__file__)
    ).build_command()
    machine_arguments = [
        "null" if argument == "stdio" else argument
        for argument in arguments[: arguments.index("-kernel")]
    ]

    def list_network_types(*extra_arguments):
        command = [*machine_arguments, *extra_arguments, "-S", "-monitor", "stdio"]
        output = subprocess.check_output(command, input="info network\nquit\n", text=True)
        return re.findall(r"type=(\w+)", output)

    assert list_network_types() == []
    assert list_network_types("-netdev", "user,id=control,restrict=on") == ["user"]


@pytest.mark.parametrize("make_targets", [(), ("prepare",)], ids=["complete", "prepared"])
@pytest.mark.parametrize("untrusted_input", ["Makefile", "host program"])
def test_a_build_that_ran_untrusted_code_is_not_an_incremental_base(
    host, tree, untrusted_input, make_targets
):
    tool = "#include <stdlib.h>\nint main(void) { return system(COMMAND); }\n"
    rules = (
        "cmd_HOSTCC = gcc -o $@ $<\nscripts/tool: scripts/tool.c FORCE\n"
        "\t$(call if_changed,HOSTCC)\n-include scripts/.tool.cmd\n"
        "prepare: run\nrun: scripts/tool\n\t@scripts/tool\n"
    )
    harmless_changes = {"scripts/tool.c": tool.replace("COMMAND", '"true"')}
    mini.commit_changes(tree, harmless_changes | {"kernel/Makefile": mini.KERNEL_MAKEFILE + rules})
    untrusted_changes = {
        "Makefile": {
            "kernel/Makefile": f"{mini.KERNEL_MAKEFILE}{rules}X := $(shell touch planted)\n"
        },
        "host program": {"scripts/tool.c": tool.replace("COMMAND", '"touch planted"')},
    }[untrusted_input]
    shared_changes = {"include/linux/sched.h": "#define SLICE 77\nint schedule(int next);\n"}

    def build_and_find_marker(side, changes, make_targets=()):
        mini.run_git(tree, "checkout", "-q", ".")
        sources = select_sources(
            Request(tree=str(mini.edit_files(tree, changes)), base="HEAD"), host
        )[0].sources
        source = getattr(sources, side)
        configuration = host.create_build_configuration(TargetSpec("x86_64", boot=False), source)
        kernel = host.builder.build_kernel(
            configuration, source, lambda _: None, make_targets, sources.base
        )
        assert kernel.ok
        return (kernel.output_directory / "planted").exists()

    assert build_and_find_marker("patched", untrusted_changes | shared_changes, make_targets)
    assert not build_and_find_marker("base", {})
    assert not build_and_find_marker("patched", shared_changes)
