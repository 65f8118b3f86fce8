"""Hunks that change no code, and the count of added lines, on the miniature kernel."""

from contextlib import ExitStack

import pytest

from kxlab import process
from kxlab.analysis.coverage import NO_CODE_CHANGE, CoverageAnalyzer
from kxlab.build import kconfig, toolchain
from kxlab.build.builder import Builder
from kxlab.build.kernel_build import BuildConfiguration
from kxlab.cache import Cache
from kxlab.config.architecture import get_arch
from kxlab.model.spec import TargetSpec
from kxlab.source.hunks import diff_sources
from kxlab.source.resolution import SourceOptions, resolve_sources
from kxlab.source.store import REGULAR, File, SourceStore
from support import mini

CORE_PATH, HEADER_PATH = "kernel/core.c", "include/linux/sched.h"
SEPARATOR = "\n" * 8  # keeps adjacent edits in separate hunks
BASE_FILES = {
    HEADER_PATH: SEPARATOR.join(
        [
            mini.get_files()[HEADER_PATH],
            "#define LIMIT 7\n",
            "static inline int get_inner(void) { return 20; }\n",
            "static inline int get_constant(void) { return get_inner(); }\n",
            "#define CALL(name) pasted_##name()\n",
            "static inline int pasted_value(void) { return 30; }\n",
            "static inline long scale(long x) { return x * 3; }\n",
        ]
    ),
    CORE_PATH: SEPARATOR.join(
        [
            mini.CORE_SOURCE,
            "int table[2] = { 1, 2 };\n",
            "long second(long y)\n{\n\ty += 11;\n",
            "\treturn y ^ __LINE__;\n}\n",
            "int first(long x)\n{\n\tx += LIMIT + get_constant();\n",
            "\tx ^= scale(switches);\n",
            "\treturn x + table[0];\n}\n",
            'const char *get_name(void) { return "abc"; }\n',
            "int get_line(void) { return __LINE__; }\n",
            "int get_pasted(void) { return CALL(value); }\n",
            "int get_element(void) { return table[1]; }\n",
            "void *get_pointer(void) { return schedule; }\n",
        ]
    ),
}
DEAD_BRANCH = CORE_PATH, "\ty += 11;\n", "\tif (sizeof(long) == 4)\n\t\ty = 0;\n\ty += 11;\n"


@pytest.fixture(scope="module")
def create_analyzer(tmp_path_factory):
    directory = tmp_path_factory.mktemp("coverage")
    tree = mini.write_tree(directory / "linux", BASE_FILES)
    with Cache(directory / "cache") as cache, ExitStack() as exit_stack:
        source_store, job_server, arch = (
            SourceStore(cache),
            process.JobServer(2),
            get_arch("x86_64"),
        )
        exit_stack.callback(job_server.close)
        builder = Builder(source_store, job_server, exit_stack)
        base = resolve_sources(SourceOptions(tree=str(tree)), source_store, None).sources.base
        request = kconfig.create_request(TargetSpec("x86_64", "gcc"), arch, lambda _: "")

        def create_analyzer(*edits, has_base=True, sandboxed=True):
            texts = {}
            for path, old, new in edits:
                text = texts.get(path, source_store.read_text(base, path))
                assert text.count(old) == 1
                texts[path] = text.replace(old, new)
            patched = source_store.derive_source(
                base, {file_path: File(REGULAR, texts[file_path].encode()) for file_path in texts}
            )
            configuration = BuildConfiguration(
                arch, toolchain.find_toolchain("x86_64", "gcc"), request, sandboxed
            )
            old, new = (
                builder.build_kernel(configuration, source, lambda _: None)
                for source in (base, patched)
            )
            assert new.ok
            old = old if has_base else None
            return CoverageAnalyzer(diff_sources(base, patched, source_store), old, new, builder)

        yield create_analyzer


def get_neutral_flags(analyzer):
    coverage = analyzer.measure_coverage(None)
    assert {hunk_coverage.level for hunk_coverage in coverage} == {"built"}
    return [hunk_coverage == NO_CODE_CHANGE for hunk_coverage in coverage]


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        ((CORE_PATH, "scale(switches)", "scale(switches) + 1"), [True, False]),
        ((CORE_PATH, "{ 1, 2 }", "{ 1, 3 }"), [False, True]),
        ((CORE_PATH, '"abc"', '"abd"'), [True, False]),
        ((CORE_PATH, "return schedule;", "return arch_switch;"), [True, False]),
        ((HEADER_PATH, "LIMIT 7", "LIMIT 8"), [False, True]),
        ((HEADER_PATH, "x * 3", "x * 5"), [False, True]),
        ((HEADER_PATH, "x * 3", "(long long)x * 3"), [True, True]),
        ((HEADER_PATH, "return 20", "return 22"), [False, True]),
        ((HEADER_PATH, "return 30", "return 31"), [False, False]),
        ((CORE_PATH, "return table[1]", "return table[0]"), [True, False]),
        ((CORE_PATH, "return y ^", "return y |"), [False, False]),
        ((CORE_PATH, "\tx ^= scale(switches);\n", ""), [True, False]),
    ],
    ids=[
        "other function",
        "data",
        "string",
        "relocation",
        "macro",
        "inline function",
        "cast",
        "constant equal to the line shift",
        "token pasting",
        "addend",
        "shared function",
        "deletion",
    ],
)
def test_each_hunk_is_evaluated_separately(create_analyzer, edit, expected):
    assert get_neutral_flags(create_analyzer(DEAD_BRANCH, edit)) == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [({"has_base": False}, [False, False]), ({"sandboxed": False}, [True, False])],
)
def test_without_a_base_kernel_or_a_sandbox(create_analyzer, options, expected):
    analyzer = create_analyzer(DEAD_BRANCH, (CORE_PATH, '"abc"', '"abd"'), **options)
    assert get_neutral_flags(analyzer) == expected


def test_only_added_lines_that_are_compiled_are_counted(create_analyzer):
    table = "int table[2] = { 1, 2 };\n"
    added = "/* a\n comment */\n\nint one;\n#ifdef CONFIG_EXTRA\nint no;\n#else\nint two;\n#endif\n"
    analyzer = create_analyzer(
        (CORE_PATH, table, ""),
        (CORE_PATH, "int switches;\n", f"int switches;\n{added}  {table}"),
        (CORE_PATH, "int get_line", "int three;\nint get_line"),
        ("drivers/extra.c", "const", "int not_built;\nconst"),
    )
    assert analyzer.count_added_code_lines() == 3


def test_the_report_gives_the_reason(tmp_path):
    tree = mini.create_repository(tmp_path / "linux")
    mini.edit_files(tree, {CORE_PATH: mini.CORE_SOURCE.replace("(next)", "((long)next)")})
    outcome = mini.run_change(tmp_path, "--tree", tree, "--base", "HEAD")
    assert (outcome.status, outcome.result.coverage) == (0, (NO_CODE_CHANGE,))
    for name in ("markdown", "text", "html"):
        report = mini.run_kxlab(tmp_path, "report", outcome.output_directory, "--format", name)
        assert "no code change on this target" in " ".join(report.stdout.split())
