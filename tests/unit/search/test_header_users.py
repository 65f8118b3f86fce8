"""The files that are selected for a changed header, and their order."""

import pytest

from kxlab.source.hunks import diff_sources
from kxlab.source.search import header_users
from kxlab.source.search.header_users import find_header_users
from kxlab.source.search.path_order import MAX_PATHS, select_paths

HEADER = "include/linux/api.h"
INCLUDE = "#include <linux/api.h>\n"


@pytest.fixture
def find_groups(source_store, create_sources):
    def find_groups_by_name(files, changes):
        sources = create_sources(files, changes)
        hunks = diff_sources(sources.base, sources.patched, source_store)
        return {group.name: group for group in find_header_users(hunks, sources, source_store)}

    return find_groups_by_name


def test_users_must_be_able_to_include_the_header(find_groups):
    files = {
        HEADER: "int restart(int a);\n",
        "drivers/net/private.h": INCLUDE,
        "drivers/net/user.c": '#include "private.h"\nint x = restart(1);\n',
        "fs/unrelated.c": "static int restart;\n",
        "fs/comment.c": INCLUDE + "/* restart */\n",
        "kernel/api.c": INCLUDE + "int restart(int a);\n",
    }
    groups = find_groups(
        files,
        {HEADER: "int restart(long a);\n", "kernel/api.c": INCLUDE + "int restart(long a);\n"},
    )
    assert list(groups) == ["restart", ""]
    assert groups["restart"].paths == ("drivers/net/user.c", "kernel/api.c")
    assert groups[""].paths == ("kernel/api.c", "fs/comment.c", "drivers/net/user.c")


def test_users_are_found_through_macros_and_inline_functions(find_groups):
    files = {
        HEADER: "#define LOW(a) a\n",
        "include/linux/middle.h": "#define MIDDLE(a) LOW(a)\n",
        "include/linux/top.h": INCLUDE + "#include <linux/middle.h>\n#define TOP() MIDDLE(1)\n",
        "include/linux/inline.h": INCLUDE + "static inline int unused(void)\n{\n\tLOW(1);\n}\n",
        "fs/private.h": "#include <linux/top.h>\n",
        "fs/user.c": '#include "private.h"\nint x = TOP();\n',
        "fs/other.c": '#include "private.h"\n',
        "fs/nearest.c": "#include <linux/top.h>\n",
        "mm/includer.c": "#include <linux/inline.h>\n",
    }
    group = find_groups(files, {HEADER: "#define LOW(a, b) a\n"})["LOW"]
    assert group.paths == ("mm/includer.c", "fs/nearest.c", "fs/user.c")


def test_a_name_removed_from_the_tree_precedes_moved_and_changed_names(find_groups):
    names = ["BODY", "moved", "changed", "removed"]
    files = {f"fs/{name}.c": f"{INCLUDE}int x = {name};\n" for name in [*names, "added"]}
    files[HEADER] = (
        "#include <linux/new.h>\n#define BODY 1\nint moved;\nint changed;\nint removed;\n"
    )
    changes = {
        HEADER: "#include <linux/new.h>\nint added;\n#define BODY 2\nlong changed;\n",
        "include/linux/new.h": "int moved;\n",
    }
    groups = find_groups(files, changes)
    assert list(groups) == ["removed", "moved", "changed", "BODY", "", "added"]
    assert groups["removed"].paths == ("fs/removed.c",)


def test_users_of_a_common_member_name_are_ranked_by_their_use_of_the_struct(find_groups):
    files = {f"drivers/d{index}/a.c": INCLUDE + "p->flags;\n" for index in range(MAX_PATHS + 1)}
    files |= {
        HEADER: "struct item {\n\tint flags;\n\tint count;\n};\n",
        "fs/typed.c": INCLUDE + "void f(struct item *item)\n{\n\titem->flags = 1;\n}\n",
        "fs/tag.c": INCLUDE + "struct item *p;\nq->flags;\n",
        "fs/unrelated.c": "struct item *p;\np->flags;\n",
    }
    group = find_groups(files, {HEADER: "struct item {\n\tint count;\n};\n"})["flags"]
    assert group.paths[:2] == ("fs/typed.c", "fs/tag.c")
    assert (len(group.paths), group.total_count) == (MAX_PATHS, MAX_PATHS + 3)


def test_an_architecture_header_has_no_users_in_other_architectures(find_groups):
    header = "arch/x86/include/asm/hook.h"
    files = {header: "#define HOOK 1\n", "arch/s390/include/asm/hook.h": "#define HOOK 1\n"}
    files[HEADER] = "#include <asm/hook.h>\n"
    files |= dict.fromkeys(["arch/x86/a.S", "arch/s390/a.c", "fs/a.c"], INCLUDE + "HOOK\n")
    group = find_groups(files, {header: "#define HOOK 2\n"})["HOOK"]
    assert group.paths == ("arch/x86/a.S", "fs/a.c")


@pytest.mark.parametrize("name", ["allocate", "nested"])
def test_files_that_relied_on_a_removed_include_come_first(find_groups, name):
    files = {
        HEADER: "#include <linux/slab.h>\nint api;\n",
        "include/linux/slab.h": "#include <linux/nested.h>\nint allocate(void);\n",
        "include/linux/nested.h": "int nested(void);\n",
        "fs/private.h": INCLUDE,
        "fs/reliant.c": f'#include "private.h"\nint x = {name}();\n',
        "fs/explicit.c": f"{INCLUDE}#include <linux/slab.h>\nint x = {name}();\n",
        "fs/other.c": INCLUDE,
    }
    group = find_groups(files, {HEADER: "int api;\n"})[""]
    assert (group.paths[0], group.total_count) == ("fs/reliant.c", 3)


def test_a_deleted_header_has_its_remaining_includers(find_groups):
    files = {HEADER: "int value;\n", "fs/stale.c": INCLUDE, "fs/deleted.c": INCLUDE + "value;\n"}
    groups = find_groups(files, {HEADER: None, "fs/deleted.c": None})
    assert {name: group.paths for name, group in groups.items()} == {"": ("fs/stale.c",)}


def test_an_included_source_file_is_represented_by_its_includer(find_groups):
    files = {
        HEADER: "int api;\n",
        "kernel/part.c": "static int get_value(void)\n{\n\treturn api;\n}\n",
        "kernel/all.c": INCLUDE + '#include "part.c"\n',
    }
    assert find_groups(files, {HEADER: "long api;\n"})["api"].paths == ("kernel/all.c",)
    assert find_groups(files, {"kernel/part.c": "int value;\n"})[""].paths == ("kernel/all.c",)
    assert find_groups(files, {"kernel/all.c": "int value;\n"}) == {}


def test_a_trace_event_is_used_by_the_file_that_instantiates_it(find_groups):
    event = "TRACE_EVENT(wake,\n\tTP_PROTO(int cpu),\n\tTP_printk({})\n);\n"
    files = {
        HEADER: event.format("1"),
        "fs/trace.c": "#define CREATE_TRACE_POINTS\n" + INCLUDE,
        "fs/caller.c": INCLUDE + "trace_wake(1);\n",
        "mm/trace.c": "#define CREATE_TRACE_POINTS\n",
    }
    group = find_groups(files, {HEADER: event.format("2")})["trace_wake"]
    assert set(group.paths) == {"fs/trace.c", "fs/caller.c"}


def test_a_distant_module_is_among_the_first_includers(find_groups):
    files = {f"kernel/{index}.c": INCLUDE for index in range(MAX_PATHS)}
    files |= {
        HEADER: "int value;\n",
        "arch/x86/kvm/private.h": INCLUDE,
        "arch/x86/kvm/vmx.c": '#include "private.h"\nMODULE_LICENSE("GPL");\n',
    }
    group = find_groups(files, {HEADER: "long value;\n"})[""]
    assert group.paths[0] == "arch/x86/kvm/vmx.c"


def test_comment_changes_have_no_users(find_groups):
    files = {HEADER: "int api;\n", "fs/a.c": INCLUDE}
    assert find_groups(files, {HEADER: "/* text */\nint api;\n"}) == {}


def test_groups_are_cached(find_groups, monkeypatch):
    files, changes = {HEADER: "int api;\n", "fs/a.c": INCLUDE}, {HEADER: "long api;\n"}
    expected_groups = find_groups(files, changes)
    monkeypatch.delattr(header_users, "SourceQueries")
    assert find_groups(files, changes) == expected_groups != {}


def test_paths_alternate_between_directories_with_small_files_first():
    sizes = {
        "drivers/net/large.c": 9,
        "drivers/net/small.c": 1,
        "drivers/usb/a.c": 5,
        "fs/a.c": 5,
        "kernel/a.c": 5,
    }
    assert select_paths(dict.fromkeys(sizes, 0), sizes.get, ()) == (
        "kernel/a.c",
        "drivers/net/small.c",
        "fs/a.c",
        "drivers/usb/a.c",
        "drivers/net/large.c",
    )


def test_truncation_keeps_files_of_each_architecture():
    ranks = {f"drivers/{index}.c": 0 for index in range(MAX_PATHS * 2)}
    ranks |= {"arch/s390/a.c": 1, "arch/sparc/a.c": 2}
    paths = select_paths(ranks, len, ())
    assert (len(paths), paths[-2:]) == (MAX_PATHS, ("arch/s390/a.c", "arch/sparc/a.c"))
