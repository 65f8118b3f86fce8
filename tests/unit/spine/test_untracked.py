"""An untracked file is part of the change only if a build reads it."""

import os

import pytest

from kxlab.errors import InputError
from kxlab.pipeline.planner import select_sources
from kxlab.pipeline.request import Request
from kxlab.source import store
from kxlab.source.build_inputs import untracked
from support import mini

SECRET = "private-text"
EDIT = {"kernel/core.c": mini.CORE_SOURCE + "int one;\n"}
UNREAD_PATHS = (
    *("notes.txt", "run.log", "main.c", "core.c", "all", "forward", "fix.patch", "my.config"),
    *("results/build.log", "patches/0001-a.patch", "kernel/notes.txt", "kernel/core.txt"),
    *("kernel/core.c.orig", "kernel/core.c.rej", "kernel/Makefile.orig", "kernel/core.patch"),
    *("backup/kernel/core.c", "backup/include/linux/sched.h", "sched.h", "scratch/Makefile"),
)
# Without a second tree, nothing distinguishes these from a plain directory's source files.
UNREAD_SOURCE_PATHS = (
    *("kernel/scratch.c", "drivers/core.c", "include/linux/unused.h", "kernel/notes"),
    *("kernel/Kconfig.unused", "scripts/unused.sh", "drivers/unused/Makefile"),
)
SELFTESTS = "tools/testing/selftests"

# Each case has the committed files, the edits to tracked files, and the untracked build inputs.
BUILD_INPUTS = {
    "c file": ({}, {"kernel/Makefile": "obj-y += new.o\n"}, {"kernel/new.c": ""}),
    "committed makefile": ({"kernel/Makefile": "obj-y += new.o\n"}, {}, {"kernel/new.S": ""}),
    "header chain": (
        {},
        {"kernel/core.c": '#include "a.h"\n'},
        {"kernel/a.h": "#include <linux/b.h>\n", "include/linux/b.h": ""},
    ),
    "shadowing header": ({}, {}, {"arch/x86/include/linux/sched.h": ""}),
    "optional header": ({"kernel/main.c": '#if __has_include("a.h")\n'}, {}, {"kernel/a.h": ""}),
    "computed include": (
        {"kernel/main.c": '#define A "a.h"\n#include A\n'},
        {},
        {"kernel/a.h": ""},
    ),
    "generic header": (
        {"kernel/main.c": "#include <asm/a.h>\n"},
        {},
        {"include/asm-generic/a.h": ""},
    ),
    "new search path": (
        {},
        {"kernel/Makefile": "TOP := $(srctree)/vendor\nccflags-y += -I$(TOP)/include\n"},
        {"vendor/include/linux/sched.h": ""},
    ),
    "computed search path": (
        {},
        {"kernel/core.c": "#include <a.h>\n", "kernel/Makefile": "ccflags-y += $(FLAGS)\n"},
        {"vendor/a.h": ""},
    ),
    "forced include": (
        {},
        {"kernel/Makefile": "ccflags-y += -include $(src)/a.h\n"},
        {"kernel/a.h": ""},
    ),
    "uapi header": ({}, {}, {"include/uapi/linux/new.h": ""}),
    "kconfig": (
        {},
        {"Kconfig": 'source "drivers/options"\n'},
        {"drivers/options": 'source "a/b"\n', "a/b": ""},
    ),
    "directory": (
        {},
        {"drivers/Makefile": "obj-$(CONFIG_NEW) += new/\n"},
        {"drivers/new/Makefile": "obj-y += a.o\na-y := b.o\n", "drivers/new/b.c": ""},
    ),
    "kbuild beside makefile": ({}, {}, {"kernel/Kbuild": "obj-y += a.o\n", "kernel/a.c": ""}),
    "included makefile": (
        {},
        {"kernel/Makefile": "include $(src)/rules\n"},
        {
            "kernel/rules": "obj-y += $(addprefix sub/,a.o) b_$(BITS).o\n",
            "kernel/sub/a.c": "",
            "kernel/b_64.c": "",
        },
    ),
    "script and data": (
        {},
        {"kernel/Makefile": "a.h: $(src)/table.txt\n\tsh $(srctree)/scripts/gen.sh $< > $@\n"},
        {
            "kernel/table.txt": "",
            "scripts/gen.sh": '. "$(dirname $0)/lib.sh"\n',
            "scripts/lib.sh": "",
        },
    ),
    "top-level data": (
        {},
        mini.create_build_hook("true") | {"drivers/Makefile": "a.h: $(srctree)/table\n"},
        {"table": ""},
    ),
    "data directory": (
        {},
        {"kernel/Makefile": "a:\n\tcp -r $(src)/data .\n"},
        {"kernel/data/a/b": ""},
    ),
    "wildcard": ({"kernel/Makefile": "a: $(wildcard $(src)/*.hex)\n"}, {}, {"kernel/key.hex": ""}),
    "pattern rule": (
        {},
        {"kernel/Makefile": "obj-y += a-table.o\n$(obj)/%-table.c: $(src)/%.tbl\n"},
        {"kernel/a.tbl": ""},
    ),
    "substitution": ({}, {"kernel/Makefile": "obj-y += $(patsubst %,%.o,a)\n"}, {"kernel/a.S": ""}),
    "host program": ({}, {"kernel/Makefile": "hostprogs := gen\n"}, {"kernel/gen.c": ""}),
    "binary": (
        {},
        {"kernel/core.c": 'asm(".incbin \\"kernel/a.bin\\"");\n'},
        {"kernel/a.bin": b"\0\1"},
    ),
    "rust": (
        {},
        {"kernel/Makefile": "obj-y += a.o\n"},
        {"kernel/a.rs": "mod b;\n", "kernel/b.rs": ""},
    ),
    "fragment": (
        {
            "kxlab.toml": mini.format_settings(
                "x86_64", extra='fragments = ["ci/a.cfg"]\ndefconfig = "a_defconfig"'
            )
        },
        {},
        {
            "ci/a.cfg": 'CONFIG_SYSTEM_TRUSTED_KEYS="a.pem"\n',
            "a.pem": "",
            "arch/x86/configs/a_defconfig": "",
        },
    ),
    "device tree": (
        {"arch/arm64/dts/Makefile": ""},
        {"arch/arm64/dts/Makefile": "dtb-y += a.dtb\n"},
        {"arch/arm64/dts/a.dts": '/include/ "b.dtsi"\n', "arch/arm64/dts/b.dtsi": ""},
    ),
    "selftest": (
        {},
        {},
        {
            f"{SELFTESTS}/new/Makefile": "TEST_GEN_PROGS := a\nTEST_PROGS := b.py\n",
            f"{SELFTESTS}/new/a.c": "",
            f"{SELFTESTS}/new/b.py": "import helper\n",
            f"{SELFTESTS}/new/helper.py": "",
            f"{SELFTESTS}/new/config": "",
        },
    ),
}


@pytest.fixture(params=["git", "plain"])
def create_tree(request, tmp_path):
    """Returns the root of a new tree, and the --base that has the same files."""

    def create_tree_and_base(committed_files=None):
        if request.param == "git":
            return mini.create_repository(tmp_path / "new", committed_files), "HEAD"
        base = mini.write_tree(tmp_path / "old", committed_files)
        return mini.write_tree(tmp_path / "new", committed_files), str(base)

    return create_tree_and_base


def select_changed_paths(host, root, base):
    selection, _ = select_sources(Request(tree=str(root), base=base), host)
    return {hunk.path for hunk in selection.change.hunks}


def find_files_containing(directory, text):
    files = (path for path in directory.rglob("*") if path.is_file())
    return [path for path in files if text.encode() in path.read_bytes()]


def test_unread_files_are_not_copied(create_tree, host, tmp_path):
    root, base = create_tree()
    mini.edit_files(root, EDIT | dict.fromkeys(UNREAD_PATHS + UNREAD_SOURCE_PATHS, SECRET))
    mini.edit_files(root, {os.fsdecode(b"caf\xe9.c"): SECRET, "dump.bin": b"\0" + SECRET.encode()})
    os.truncate(root / "dump.bin", 2**32)
    assert select_changed_paths(host, root, base) == set(EDIT)
    assert not find_files_containing(tmp_path / "cache", SECRET)


@pytest.mark.parametrize("case", BUILD_INPUTS)
def test_build_inputs_are_part_of_the_change(create_tree, host, case):
    committed_files, edits, new_files = BUILD_INPUTS[case]
    root, base = create_tree(committed_files)
    mini.edit_files(
        root, edits | new_files | dict.fromkeys(["notes.txt", "kernel/scratch.c"], SECRET)
    )
    assert select_changed_paths(host, root, base) == {*edits, *new_files}


def test_comments_and_outputs_are_not_references(create_tree, host):
    root, base = create_tree()
    makefile = (
        "# obj-y += old.o\nclean-files := a.txt\n"
        "b:\n\techo see c.txt; true > $(obj)/d.log; rm -f $(obj)/*.rej\n"
    )
    names = ("old.c", "a.txt", "c.txt", "d.log", "e.rej")
    mini.edit_files(
        root, {"kernel/Makefile": makefile} | {f"kernel/{name}": SECRET for name in names}
    )
    assert select_changed_paths(host, root, base) == {"kernel/Makefile"}


def test_symlinks_are_followed(create_tree, host):
    root, base = create_tree()
    edits = {"kernel/core.c": '#include "a.h"\n#include <vendor/b.h>\n'}
    mini.edit_files(
        root, edits | dict.fromkeys(["shared/one.h", "shared/b.h", "shared/unused.h"], "")
    )
    (root / "kernel/a.h").symlink_to("../shared/one.h")
    (root / "include/vendor").symlink_to("../shared")
    expected = {*edits, "kernel/a.h", "shared/one.h", "include/vendor", "shared/b.h"}
    assert select_changed_paths(host, root, base) == expected


def test_oversized_build_input_is_rejected(create_tree, host):
    root, base = create_tree()
    mini.edit_files(root, {"kernel/Makefile": "obj-y += new.o\n", "kernel/new.c": ""})
    os.truncate(root / "kernel/new.c", untracked.MAX_FILE_BYTES + 1)
    with pytest.raises(InputError, match=r"kernel/new\.c, which a build reads, is larger"):
        select_changed_paths(host, root, base)


def test_unread_files_may_grow_or_vanish_during_selection(create_tree, host, monkeypatch):
    root, base = create_tree()
    mini.edit_files(root, EDIT | {"run.log": "", "kernel/temporary": ""})
    compute_entry = store.File.entry.fget

    def modify_files_and_compute_entry(file):
        with (root / "run.log").open("a") as log:
            log.write("progress\n")
        (root / "kernel/temporary").unlink(missing_ok=True)
        return compute_entry(file)

    monkeypatch.setattr(store.File, "entry", property(modify_files_and_compute_entry))
    assert select_changed_paths(host, root, base) == set(EDIT)


def test_unread_files_of_a_base_directory_are_not_deletions(create_tree, host, tmp_path):
    root, _ = create_tree()
    base = mini.write_tree(
        tmp_path / "base", dict.fromkeys(UNREAD_PATHS + UNREAD_SOURCE_PATHS, SECRET)
    )
    mini.edit_files(root, {"notes.txt": "other text", "drivers/extra.c": None})
    assert select_changed_paths(host, root, str(base)) == {"drivers/extra.c"}
    assert not find_files_containing(tmp_path / "cache", SECRET)


def test_patched_directory_is_cached_without_unread_files(host, tmp_path):
    root = mini.write_tree(tmp_path / "plain", dict.fromkeys(UNREAD_PATHS, SECRET))
    before = {"drivers/design.txt": "old\n"}
    changes = EDIT | {"drivers/design.txt": "new\n"}
    patch = mini.write_patch(tmp_path / "a.patch", {"drivers/design.txt": "new\n"} | EDIT, before)
    selection, _ = select_sources(
        Request(tree=str(mini.edit_files(root, before)), patches=(str(patch),)), host
    )
    assert {hunk.path for hunk in selection.change.hunks} == set(changes)
    assert not find_files_containing(tmp_path / "cache", SECRET)


def test_run_records_no_unread_file(create_tree, tmp_path):
    root, base = create_tree()
    mini.edit_files(root, {"README": "New.\n", "private-notes.txt": SECRET, "run.log": SECRET})
    run = mini.run_change(tmp_path, "--tree", root, "--base", base)
    assert (run.status, [hunk.path for hunk in run.result.change.hunks]) == (0, ["README"])
    assert not find_files_containing(tmp_path / "out", "private-")


def test_untracked_header_that_shadows_another_fails_the_run(create_tree, run_pipeline):
    root, base = create_tree()
    result = run_pipeline(root, {"arch/x86/include/linux/sched.h": "#error shadowed\n"}, base=base)
    assert result.verdict == "fail"
