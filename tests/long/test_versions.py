"""The oldest and the newest kernel that kxlab supports, from Debian's packages."""

import subprocess

import pytest

from kxlab.build import kconfig
from kxlab.cache import Cache
from kxlab.context.host_resources import open_host_resources
from kxlab.model.spec import TargetSpec
from kxlab.rootfs.apt import AptArchive, AptClient, extract_errors, find_debian_archive
from kxlab.source.resolution import SourceOptions, resolve_sources
from support import kernels
from support.kernels import DEFAULT_ARCHES

PATCH = """--- a/kernel/sched/core.c
+++ b/kernel/sched/core.c
@@ -5135,2 +5135,3 @@
 \tfinish_arch_post_lock_switch();
+\tasm volatile("nop");
 \tkcov_finish_switch(current);
"""


def download_source_tarball(directory, version, suite):
    name = f"linux-source-{version}"
    # The package is architecture-independent, so any architecture's index lists it.
    apt = AptClient(directory, AptArchive("Debian", find_debian_archive().uri, suite), "amd64")
    completed = apt.run_apt_get("download", name)
    assert not completed.status, extract_errors(completed)
    [package] = directory.glob("*.deb")
    subprocess.run(["dpkg-deb", "-x", package, directory / "files"], check=True)
    return directory / "files" / "usr" / "src" / f"{name}.tar.xz"


def test_linux_6_1_keeps_the_options_of_the_default_kernels(tmp_path):
    specs = [TargetSpec(arch) for arch in DEFAULT_ARCHES]
    specs += [TargetSpec("s390x", profile="wide"), TargetSpec("x86_64", profile="wide+sanitize")]
    options = SourceOptions(str(download_source_tarball(tmp_path, "6.1", "bookworm")))
    dropped_options, output_directory = set(), tmp_path / "out"
    output_directory.mkdir()
    with Cache() as cache, open_host_resources(cache) as host:
        source = resolve_sources(options, host.source_store, host.clean_tree).sources.base
        for spec in specs:
            configuration = host.create_build_configuration(spec, source)
            config = host.builder.resolve_config(configuration, source, output_directory)
            requested = configuration.kconfig_request.options
            dropped_options.update(kconfig.find_unmet_options(requested, config))
    assert config["UBSAN_SANITIZE_ALL"] == "y"
    # Linux 6.1 has neither the system call nor the need for the fallback.
    assert dropped_options == {"CONFIG_CACHESTAT_SYSCALL=y", "CONFIG_RISCV_ISA_FALLBACK=y"}


@pytest.mark.parametrize(
    ("version", "suite", "arches"),
    [("7.3", "trixie-backports", DEFAULT_ARCHES), ("6.1", "bookworm", ("x86_64", "s390x"))],
)
def test_one_more_instruction_passes_and_is_counted(tmp_path, version, suite, arches):
    (tmp_path / "nop.patch").write_text(PATCH)
    options = ["--tree", download_source_tarball(tmp_path, version, suite), "--patch", "nop.patch"]
    run = kernels.run_with_edits(tmp_path, options=[*options, "--arch", ",".join(arches)])
    assert run.result.change.kernel.startswith(f"{version}.")
    assert {t.arch: t.verdict for t in run.kernel_targets} == dict.fromkeys(arches, "pass")
    for target in run.kernel_targets:
        counts = target.bench["switch"].instructions
        assert round(counts.patched - counts.base) == 1
        assert target.build.base.dropped == ()
