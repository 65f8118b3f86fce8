"""With no cached base, a kernel is skipped if, and only if, its build provably ignores a change."""

import pytest

from kxlab.cache import Cache
from kxlab.context import builds
from kxlab.context.host_resources import open_host_resources
from kxlab.context.job import Job
from kxlab.context.target_context import TargetContext
from kxlab.context.target_workspace import TargetWorkspace
from kxlab.model.base import Sides
from kxlab.model.spec import Fragment, TargetSpec
from kxlab.source.hunks import diff_sources
from kxlab.source.store import File
from kxlab.workloads.options import JobOptions
from support import mini

CODE = "int changed;\n"
DRIVERS_MAKEFILE = "obj-$(CONFIG_EXTRA) += extra.o\n"
HEADER = {"include/linux/extra.h": "int extra_probe(void);\n"}
HEADER_USER = {**HEADER, "drivers/extra.c": "#include <linux/extra.h>\n"}
HEADER_EDIT = {"include/linux/extra.h": CODE}
DRIVER_EDIT = {"drivers/extra.c": CODE}


class KernelBuildStarted(Exception):
    pass


def append_to_core(text):
    return {"kernel/core.c": mini.CORE_SOURCE + text}


def append_to_makefile(text):
    return {"kernel/Makefile": mini.KERNEL_MAKEFILE + text}


@pytest.fixture(scope="module")
def cache_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("unaffected") / "cache"


@pytest.fixture
def call_build_base(cache_directory, tmp_path, monkeypatch):
    """Returns the type of the exception that ends `build_base`. No kernel is built."""

    def raise_build_started(*_):
        raise KernelBuildStarted

    monkeypatch.setenv("KXLAB_CACHE", str(cache_directory))
    monkeypatch.setattr(TargetContext, "build_kernel", raise_build_started)

    def call_on_changes(base_changes, changes, options=JobOptions(), **spec_fields):  # noqa: B008
        with Cache() as cache, open_host_resources(cache) as host:
            store = host.source_store
            with cache.create_scratch_directory() as directory:
                mini.write_tree(directory / "src", base_changes)
                base = store.import_scratch_directory(directory)
            patched = store.derive_source(
                base,
                {path: text and File("100644", text.encode()) for path, text in changes.items()},
            )
            spec = TargetSpec(**{"arch": "x86_64", "cc": "gcc"} | spec_fields)
            job = Job(spec, Sides(base, patched), diff_sources(base, patched, store), options)
            with (
                TargetWorkspace(job, host, lambda _: None, tmp_path / "out") as workspace,
                pytest.raises((builds.TargetUnaffected, KernelBuildStarted)) as raised,
            ):
                builds.build_base(TargetContext(workspace, "size"))
            return raised.type

    return call_on_changes


UNAFFECTING_CHANGES = {
    "driver": ({}, DRIVER_EDIT | {"Documentation/sched.rst": "New.\n"}),
    "driver beside a vDSO's static pattern rule": (
        {"arch/x86/vdso/Makefile": "$(objects): %.o: %.S FORCE\n"},
        DRIVER_EDIT,
    ),
    "deleted driver": ({}, {"drivers/extra.c": None}),
    "header of a driver": (HEADER_USER, HEADER_EDIT),
    "header of disabled KVM code": (
        HEADER_USER | {"arch/x86/kvm/vmx.c": "#include <linux/extra.h>\n"},
        HEADER_EDIT,
    ),
    "C file that a driver includes": (
        {"drivers/part.c": "\n", "drivers/extra.c": '#include "part.c"\n'},
        {"drivers/part.c": CODE},
    ),
    "Makefile outside the descent": ({}, {"drivers/net/Makefile": "obj-y += net.o\n"}),
    "other architecture": ({}, {"arch/arm64/switch.c": CODE, "arch/s390/Makefile": "broken\n"}),
    "other architecture's header": ({}, {"arch/arm64/include/asm/switch.h": CODE}),
    "selftest": ({}, {"tools/testing/selftests/x/config": "CONFIG_X=y\n"}),
    "device tree": ({}, {"arch/x86/boot/dts/board.dts": "/dts-v1/;\n"}),
    "disabled option": ({}, {"Kconfig": mini.KCONFIG + 'config NEW\n\tbool "New"\n'}),
}

AFFECTING_CHANGES = {
    "no change": ({}, {}),
    "built file": ({}, DRIVER_EDIT | append_to_core(CODE)),
    "Makefile in the descent": ({}, {"drivers/Makefile": "obj-y += extra.o\n"}),
    "Kbuild beside a Makefile": ({}, {"drivers/Kbuild": "obj-y += extra.o\n"}),
    "included Makefile": (
        append_to_makefile("shared := net\ninclude $(srctree)/$(shared)/Makefile\n")
        | {"net/Makefile": "\n"},
        {"net/Makefile": "obj-y += more.o\n"},
    ),
    "object with a computed name": (
        {"drivers/Makefile": DRIVERS_MAKEFILE + "obj-y += $(addsuffix .o,extra)\n"},
        DRIVER_EDIT,
    ),
    "object of another directory": (
        append_to_makefile("obj-y += ../drivers/extra.o\n"),
        DRIVER_EDIT,
    ),
    "source of an explicit rule": (
        append_to_makefile("kernel/copy.o: $(srctree)/drivers/extra.c\n"),
        DRIVER_EDIT,
    ),
    "source of a pattern rule": (
        append_to_makefile("$(obj)/copy-%.o: $(srctree)/drivers/%.c\n\t@:\n"),
        DRIVER_EDIT,
    ),
    "C file that built code includes": (
        append_to_core('#include "../drivers/extra.c"\n'),
        DRIVER_EDIT,
    ),
    "header of built code": (
        HEADER_USER
        | {"include/linux/outer.h": "#include <linux/extra.h>\n"}
        | append_to_core("#include <linux/outer.h>\n"),
        HEADER_EDIT,
    ),
    "header of a file without an object rule": (
        HEADER_USER | {"kernel/bounds.c": "#include <linux/extra.h>\n"},
        HEADER_EDIT,
    ),
    "header of enabled KVM code": (
        HEADER_USER
        | {"arch/x86/kvm/vmx.c": "#include <linux/extra.h>\n"}
        | {"arch/x86/Makefile": "obj-y += $(addprefix kvm/,vmx.o)\n"},
        HEADER_EDIT,
    ),
    "header of a linker script": (
        HEADER_USER | {"arch/x86/vmlinux.lds.S": "#include <linux/extra.h>\n"},
        HEADER_EDIT,
    ),
    "header of a host program": (
        HEADER_USER | {"scripts/tool.c": '#include "../include/linux/extra.h"\n'},
        HEADER_EDIT,
    ),
    "header in a compiler option": (
        HEADER_USER | append_to_makefile("KBUILD_CFLAGS += -include linux/extra.h\n"),
        HEADER_EDIT,
    ),
    "header without includers": (HEADER, HEADER_EDIT),
    "header that shadows another": (
        {"include/local.h": "\n"} | append_to_core('#include "local.h"\n'),
        {"kernel/local.h": CODE},
    ),
    "library file": ({}, {"lib/sha256.c": CODE}),
    "boot code": ({}, {"arch/x86/boot/main.c": CODE}),
    "host program": ({}, {"scripts/tool.c": CODE}),
    "generator input": ({}, {"drivers/table.txt": "1\n"}),
    "system call table": ({}, {"arch/arm64/syscall.tbl": "0 read\n"}),
    "borrowed object of another architecture": (
        {"arch/x86/Makefile": "obj-y += ../arm64/switch.o\n"},
        {"arch/arm64/switch.c": CODE},
    ),
    "borrowed header of another architecture": (
        append_to_core('#include "../arch/arm64/outer.h"\n')
        | {"arch/arm64/outer.h": '#include "inner.h"\n', "arch/arm64/inner.h": "\n"},
        {"arch/arm64/inner.h": CODE},
    ),
    "included selftest header": (
        append_to_core('#include "../tools/testing/x.h"\n') | {"tools/testing/x.h": "\n"},
        {"tools/testing/x.h": CODE},
    ),
    "option that becomes enabled": ({}, {"Kconfig": mini.KCONFIG + "config NEW\n\tdef_bool y\n"}),
    "Makefile that does not parse": (append_to_makefile("broken\n"), DRIVER_EDIT),
}


@pytest.mark.parametrize("name", UNAFFECTING_CHANGES)
def test_kernel_is_skipped(call_build_base, name):
    assert call_build_base(*UNAFFECTING_CHANGES[name]) is builds.TargetUnaffected


@pytest.mark.parametrize("name", AFFECTING_CHANGES)
def test_kernel_is_built(call_build_base, name):
    assert call_build_base(*AFFECTING_CHANGES[name]) is KernelBuildStarted


def test_kernel_is_built_for_a_driver_that_only_kconfig_enables(call_build_base):
    kconfig = {"Kconfig": mini.KCONFIG + "config EXTRA\n\tdef_bool y\n"}
    assert call_build_base(kconfig, DRIVER_EDIT) is KernelBuildStarted


def test_kernel_is_built_for_a_file_in_its_initramfs(call_build_base):
    kconfig = {"Kconfig": mini.KCONFIG + 'config INITRAMFS_SOURCE\n\tstring "Source"\n'}
    config = Fragment("user", 'CONFIG_INITRAMFS_SOURCE="tools/testing/root"\n')
    changes = {"tools/testing/root/init": "true\n"}
    assert call_build_base(kconfig, changes, config=config) is KernelBuildStarted


def test_kernel_that_boots_with_a_device_tree_is_built_for_one(call_build_base):
    changes = {"arch/arm/boot/dts/board.dtsi": "/ {};\n"}
    assert call_build_base({}, changes, arch="arm") is KernelBuildStarted


def test_kernel_is_built_for_a_requested_benchmark(call_build_base):
    assert call_build_base({}, DRIVER_EDIT, JobOptions(benches=("switch",))) is KernelBuildStarted


def test_kconfig_does_not_run_for_a_built_file(call_build_base, monkeypatch):
    monkeypatch.delattr(TargetContext, "resolve_object_config")
    assert call_build_base({}, append_to_core(CODE)) is KernelBuildStarted


def test_run_names_the_missing_option_and_caches_no_build(tree, run_pipeline, tmp_path):
    result = run_pipeline(tree, DRIVER_EDIT)
    assert (result.targets[0].verdict, result.coverage[0].reason) == (
        "unaffected",
        "needs CONFIG_EXTRA",
    )
    assert not (tmp_path / "cache/v1/builds").exists()


def test_profile_with_a_missing_option_stays_impossible(tree, run_pipeline):
    settings = mini.format_settings("x86_64", extra='profile = "nohz"')
    mini.commit_changes(tree, {"kxlab.toml": settings, "init/Kconfig": "config SMP\n\tbool\n"})
    assert run_pipeline(tree, DRIVER_EDIT).targets[0].verdict == "impossible"
