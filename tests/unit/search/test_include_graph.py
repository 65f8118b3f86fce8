"""The resolution of #include directives, and the transitive includers of a file."""

import pytest

from kxlab.source.search import include_graph
from kxlab.source.search.include_graph import IncludeGraph
from kxlab.source.store import LINK, File


def create_includes(*operands):
    return "".join(f"#include {operand}\n" for operand in operands)


FILES = {
    "include/linux/api.h": create_includes("<uapi/linux/api.h>", "<asm/io.h>"),
    "include/uapi/linux/api.h": "",
    "include/uapi/linux/abi.h": "",
    "include/linux/string.h": "",
    "include/linux/alias.h": File(LINK, b"../uapi/linux/abi.h"),
    "include/asm-generic/io.h": "",
    "include/trace/events/core.h": create_includes("<trace/define_trace.h>"),
    "include/trace/define_trace.h": "#include TRACE_INCLUDE(TRACE_INCLUDE_FILE)\n",
    "arch/x86/include/asm/io.h": "",
    "arch/x86/include/uapi/asm/ptrace.h": "",
    "arch/x86/kernel/setup.c": create_includes("<asm/io.h>", "<asm/ptrace.h>"),
    "arch/x86/tools/host.c": create_includes("<string.h>"),
    "arch/s390/kernel/setup.c": create_includes("<asm/io.h>", "<linux/api.h>"),
    "arch/s390/kernel/entry.S": ' # include "../../x86/kernel/shared.h"\n',
    "arch/x86/kernel/shared.h": "",
    "kernel/core.c": create_includes(
        "<linux/api.h>", "<linux/abi.h>", '"part.c"', "<trace/events/core.h>"
    ),
    "kernel/part.c": create_includes('"linux/alias.h"'),
    "drivers/a/include/hw.h": "",
    "drivers/a/core/main.c": create_includes('"hw.h"'),
    "drivers/b/include/hw.h": "",
    "drivers/b/main.c": create_includes("<hw.h>"),
    "drivers/c/hw.h": "",
    "drivers/c/main.c": create_includes('"hw.h"'),
    "tools/program.c": create_includes("<linux/api.h>"),
}


@pytest.fixture
def create_graph(source_store, create_sources):
    return lambda changes=None: IncludeGraph(source_store, create_sources(FILES, changes).patched)


@pytest.mark.parametrize(
    ("path", "expected_includers"),
    [
        ("include/linux/api.h", [("arch/s390/kernel/setup.c", 2), ("kernel/core.c", 1)]),
        ("include/uapi/linux/api.h", [("include/linux/api.h", 1)]),
        ("include/uapi/linux/abi.h", [("kernel/core.c", 2), ("kernel/part.c", 1)]),
        ("arch/x86/include/asm/io.h", [("arch/x86/kernel/setup.c", 1), ("include/linux/api.h", 2)]),
        ("include/asm-generic/io.h", [("arch/s390/kernel/setup.c", 1), ("include/linux/api.h", 2)]),
        ("arch/x86/include/uapi/asm/ptrace.h", [("arch/x86/kernel/setup.c", 2)]),
        ("arch/x86/kernel/shared.h", [("arch/s390/kernel/entry.S", 1)]),
        ("kernel/part.c", [("kernel/core.c", 3)]),
        ("include/trace/events/core.h", [("kernel/core.c", 4)]),
        ("drivers/a/include/hw.h", [("drivers/a/core/main.c", 1)]),
        ("drivers/b/include/hw.h", [("drivers/b/main.c", 1)]),
        ("drivers/c/hw.h", [("drivers/c/main.c", 1)]),
        ("include/linux/string.h", []),
    ],
)
def test_direct_includers(create_graph, path, expected_includers):
    assert create_graph().list_includers(path) == expected_includers


def test_changed_files_alter_the_resolution_of_unchanged_directives(create_graph):
    graph = create_graph(
        {
            "arch/x86/include/asm/io.h": None,
            "arch/s390/include/asm/io.h": "",
            "include/linux/api.h": "\n\n#include <asm/io.h>\n",
        }
    )
    assert graph.list_includers("include/asm-generic/io.h") == [
        ("arch/x86/kernel/setup.c", 1),
        ("include/linux/api.h", 3),
    ]
    assert graph.list_includers("include/uapi/linux/api.h") == []


@pytest.mark.parametrize(
    ("path", "expected_paths"),
    [
        ("arch/x86/include/asm/io.h", {"arch/x86/kernel/setup.c", "kernel/core.c"}),
        ("include/uapi/linux/api.h", {"arch/s390/kernel/setup.c", "kernel/core.c"}),
        ("arch/x86/kernel/shared.h", {"arch/s390/kernel/entry.S"}),
        ("kernel/part.c", {"kernel/core.c"}),
        ("drivers/a/include/hw.h", {"drivers/a/core/main.c", "drivers/b/main.c"}),
    ],
)
def test_transitive_includers(create_graph, path, expected_paths):
    assert create_graph().list_including_sources(path) == expected_paths


def test_a_private_header_without_includers_can_affect_its_directory(create_graph):
    graph = create_graph({"drivers/c/computed.h": ""})
    assert graph.list_including_sources("drivers/c/computed.h") == {"drivers/c/main.c"}


@pytest.mark.parametrize("path", ["include/linux/computed.h", "lib/vdso/gettimeofday.c"])
def test_includers_are_unknown_if_no_directive_names_a_shared_file(create_graph, path):
    graph = create_graph({path: create_includes("<linux/abi.h>")})
    assert graph.list_including_sources("include/uapi/linux/abi.h") is None


def test_includers_are_unknown_above_the_limit(create_graph, monkeypatch):
    monkeypatch.setattr(include_graph, "MAX_INCLUDING_SOURCES", 1)
    assert create_graph().list_including_sources("include/linux/api.h") is None
    assert create_graph().list_including_sources("kernel/part.c") == {"kernel/core.c"}


def test_a_snapshot_is_scanned_once(create_graph, monkeypatch):
    create_graph().list_includers("kernel/part.c")
    monkeypatch.delattr(include_graph, "grep_snapshot")
    graph = create_graph({"mm/new.c": create_includes('"../kernel/part.c"')})
    assert graph.list_includers("kernel/part.c") == [("kernel/core.c", 3), ("mm/new.c", 1)]
