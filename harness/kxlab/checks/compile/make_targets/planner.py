"""Selects the make jobs that compile the changed files, from the text of the tree."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import islice, zip_longest
from posixpath import basename, commonpath, dirname, splitext

from kxlab.build.object_compiler.compiler import ObjectCompiler
from kxlab.build.object_compiler.listing import is_safe_path, list_ancestors
from kxlab.checks.compile.make_targets import paths
from kxlab.checks.compile.make_targets.includers import IncluderIndex
from kxlab.checks.compile.make_targets.job import BuildSystem, Job
from kxlab.checks.compile.make_targets.kbuild_runner import UAPI_DIRECTORY
from kxlab.checks.compile.make_targets.tool_runner import PERF_DIRECTORY, SUBTARGETS_VARIABLE
from kxlab.config.architecture import load_arches, load_compile_only_arches
from kxlab.guest.userland_compiler import SELFTESTS_DIRECTORY
from kxlab.model.change import Hunk
from kxlab.source.kbuild import makefiles

# The limits apply to the includers of one changed file.
MAX_BOARD_COUNT = 12
MAX_INCLUDER_COUNT = 4

_SOURCE_SUFFIXES = (".c", ".S", ".cc", ".cpp", ".l", ".y", "/Build")
_PROGRAM_VARIABLE = re.compile(r"(?m)^(?:host|user)progs\b")
_EXTERNAL_MODULE = re.compile(r"(?m)^obj-(?:m|\$\(CONFIG_\w+\))\s*[:+]?=")
_PERF_BPF_DIRECTORY = f"{PERF_DIRECTORY}/util/bpf_skel/"
_LARGE_TOOLS = (f"{PERF_DIRECTORY}/", f"{SELFTESTS_DIRECTORY}/bpf/", "tools/bpf/")

type _Location = tuple[BuildSystem, str]  # and the directory in which make runs


@dataclass
class Plan:
    jobs_by_path: dict[str, list[Job]] = field(default_factory=dict)
    built_paths: set[str] = field(default_factory=set)  # by `make prepare`
    unbuilt_reasons: dict[str, str] = field(default_factory=dict)
    required_arches: dict[str, str] = field(default_factory=dict)  # by path
    unused_paths: set[str] = field(default_factory=set)


def plan_jobs(compiler: ObjectCompiler, hunks: Sequence[Hunk], is_first_arch: bool) -> Plan:
    """`compiler` is that of the patched side."""
    return _Planner(compiler, hunks, is_first_arch).create_plan()


class _Planner:
    def __init__(
        self, compiler: ObjectCompiler, hunks: Sequence[Hunk], is_first_arch: bool
    ) -> None:
        self._compiler, self._is_first_arch = compiler, is_first_arch
        self._hunks = [hunk for hunk in hunks if not hunk.exempt]
        self._arch_directory = f"arch/{compiler.arch.kernel.source}/"
        self._plan = Plan()
        self._get_index = cache(
            lambda scope: IncluderIndex(compiler.builder.source_store, compiler.source, scope)
        )

    def create_plan(self) -> Plan:
        sources_by_location: dict[_Location, set[str]] = defaultdict(set)
        locations_by_path: dict[str, set[_Location]] = defaultdict(set)
        for path in dict.fromkeys(hunk.path for hunk in self._hunks):
            for source in self._select_sources(path):
                if location := self._locate_source(source):
                    sources_by_location[location].add(source)
                    locations_by_path[path].add(location)
        for path, locations in locations_by_path.items():
            self._plan.jobs_by_path[path] = [
                Job(*location, tuple(sorted(sources_by_location[location])))
                for location in sorted(locations)
            ]
        return self._plan

    def _select_sources(self, path: str) -> list[str]:
        """The files to compile on this architecture for a change to `path`."""
        if paths.DEVICE_TREE.fullmatch(path) or paths.DEVICE_TREE_BINDING.fullmatch(path):
            return self._select_boards(path)
        if path.startswith("tools/"):
            return self._select_tool_sources(path)
        if makefiles.is_foreign(path, self._compiler.arch):
            return []
        if paths.UAPI_HEADER.fullmatch(path):
            return self._select_uapi_headers(path)
        if path.startswith("include/") and path.endswith(".lds.h"):
            return [f"{self._arch_directory}kernel/vmlinux.lds.S"]
        if paths.is_handled(path) or self._is_program_source(path):
            return self._select_kbuild_sources(path)
        if paths.SEPARATE_IMAGE.fullmatch(path):
            sources = self._select_kbuild_sources(path)
            reachable_sources = self._compiler.find_objects(sources)
            return [source for source in sources if source not in reachable_sources]
        return []

    def _select_boards(self, path: str) -> list[str]:
        if paths.MAKEFILE.fullmatch(path):
            if not path.startswith(self._arch_directory):
                return []
            names = re.findall(r"[\w.,+/-]+\.dtbo?\b", self._get_added_text(path))
            return [path, *(f"{dirname(path)}/{name}" for name in names)]
        if not self._compiler.read_file(f"{self._arch_directory}boot/dts/Makefile"):
            return []
        index = self._get_index(r"arch/[^/]+/boot/dts/|include/dt-bindings/")
        boards = [
            name for name in (path, *index.list_includers(path)) if name.endswith((".dts", ".dtso"))
        ]
        if not boards and paths.is_handled(path):
            self._plan.unused_paths.add(path)
        boards = [name for name in boards if name.startswith(self._arch_directory)]
        return _select_varied_paths(boards, MAX_BOARD_COUNT)

    def _get_added_text(self, path: str) -> str:
        hunks = (hunk for hunk in self._hunks if hunk.path == path)
        return "\n".join(text for hunk in hunks for _, text in hunk.get_changed_lines("+"))

    def _select_uapi_headers(self, path: str) -> list[str]:
        if self._compiler.config.get("UAPI_HEADER_TEST") != "y":
            return []
        includers = self._get_index(f"({self._arch_directory})?include/uapi/").list_includers(path)
        return [path, *includers[:MAX_INCLUDER_COUNT]]

    def _select_kbuild_sources(self, path: str) -> list[str]:
        if not (path.startswith("arch/") or self._is_first_arch):
            return []
        if path in self._compiler.prepared.record.source_files:
            if paths.is_handled(path) or not (
                path.endswith(".h") or self._compiler.find_objects([path])
            ):
                self._plan.built_paths.add(path)
            return []
        if paths.MAKEFILE.fullmatch(path):
            return [path]
        scope = self._arch_directory if path.startswith("arch/") else f"{dirname(path)}/"
        includers = [
            name
            for name in self._get_index(re.escape(scope)).list_includers(path)
            if name.endswith(_SOURCE_SUFFIXES)
            and (paths.is_handled(name) or dirname(name) == dirname(path))
        ]
        sources = [path] if path.endswith(_SOURCE_SUFFIXES) else []
        sources += _sort_by_proximity(includers, path)[:MAX_INCLUDER_COUNT]
        if not sources and paths.is_handled(path):
            self._plan.unbuilt_reasons[path] = f"needs a source file in {scope} that includes it"
        return sources

    def _select_tool_sources(self, path: str) -> list[str]:
        if paths.GENERATOR_INPUT.fullmatch(path) or path.startswith(_PERF_BPF_DIRECTORY):
            self._plan.unbuilt_reasons[path] = "needs a complete build of the tool that uses it"
            return []
        if not (paths.COMPILER_INPUT.fullmatch(path) or paths.MAKEFILE.fullmatch(path)):
            self._plan.unused_paths.add(path)
            return []
        arch_name = _find_tool_arch(path)
        if arch_name and arch_name != self._compiler.arch.name:
            self._plan.required_arches[path] = arch_name
            return []
        if not (arch_name or self._is_first_arch):
            return []
        if path == f"{SELFTESTS_DIRECTORY}/lib.mk":
            return [f"{SELFTESTS_DIRECTORY}/size/Makefile"]  # the smallest collection
        if path.startswith(f"{PERF_DIRECTORY}/") and basename(path) == "Build":
            stems = re.findall(r"\s([\w/-]+)\.o\b", self._get_added_text(path))
            return [path, *(f"{dirname(path)}/{stem}.c" for stem in stems)]
        if not path.endswith(".h") and self._find_tool_directory(path):
            return [path]
        includers = [
            name
            for name in self._get_index("tools/").list_includers(path)
            if name.endswith(_SOURCE_SUFFIXES)
            and _find_tool_arch(name) in ("", self._compiler.arch.name)
            and self._find_tool_directory(name)
            and not name.startswith(_PERF_BPF_DIRECTORY)
        ]
        includers = _sort_by_proximity(includers, path)
        if not path.startswith(_LARGE_TOOLS):
            includers = [
                name for name in includers if not name.startswith(_LARGE_TOOLS)
            ] or includers
        if not includers:
            self._plan.unused_paths.add(path)
        return includers[:MAX_INCLUDER_COUNT]

    def _is_program_source(self, path: str) -> bool:
        """Whether a Makefile with host programs or user programs may build `path` as one."""
        if not path.endswith((".c", ".h")):
            return False
        text = self._compiler.read_file(f"{dirname(path)}/Makefile")
        if not _PROGRAM_VARIABLE.search(text):
            return False
        assignments = filter(
            None, map(makefiles.ASSIGNMENT.match, makefiles.split_logical_lines(text))
        )
        operands = {assignment: assignment[2].split() for assignment in assignments}
        programs = {
            name
            for assignment, names in operands.items()
            if _PROGRAM_VARIABLE.match(assignment[1])
            for name in names
        }
        members = {
            name
            for assignment, names in operands.items()
            if assignment[1].removesuffix("-objs") in programs
            for name in names
        }
        stem = splitext(basename(path))[0]
        is_sample_header = path.startswith("samples/") and path.endswith(".h")
        return is_sample_header or stem in programs or f"{stem}.o" in members

    def _locate_source(self, source: str) -> _Location | None:
        if paths.UAPI_HEADER.fullmatch(source):
            return BuildSystem.KBUILD, UAPI_DIRECTORY
        if not source.startswith("tools/"):
            directory = next(filter(self._read_kbuild_file, list_ancestors(source)), "")
            return (BuildSystem.KBUILD, directory) if is_safe_path(directory) else None
        directory = self._find_tool_directory(source)
        if not is_safe_path(directory):
            return None
        if directory.startswith("tools/testing/") and _EXTERNAL_MODULE.search(
            self._read_kbuild_file(directory)
        ):
            return BuildSystem.KBUILD, directory
        if source.startswith(f"{SELFTESTS_DIRECTORY}/") or _find_tool_arch(source):
            return BuildSystem.TARGET_TOOL, directory
        return BuildSystem.HOST_TOOL, directory

    def _find_tool_directory(self, path: str) -> str:
        """The nearest directory with a stand-alone Makefile. Empty for files that tools share."""
        if path.startswith(f"{PERF_DIRECTORY}/"):
            return PERF_DIRECTORY
        directories = [
            directory
            for directory in list_ancestors(path)
            if directory not in ("tools", SELFTESTS_DIRECTORY) and self._read_kbuild_file(directory)
        ]
        for directory in directories:
            if SUBTARGETS_VARIABLE.search(self._read_kbuild_file(directory)):
                return directory
        return directories[0] if directories else ""

    def _read_kbuild_file(self, directory: str) -> str:
        read_file = self._compiler.read_file
        return read_file(f"{directory}/Kbuild") or read_file(f"{directory}/Makefile")


def _find_tool_arch(path: str) -> str:
    """The name of the architecture that a directory of `path` is named after, or ""."""
    for directory in dirname(path).split("/"):
        for arch in (*load_arches().values(), *load_compile_only_arches().values()):
            if directory in (arch.name, arch.kernel.source, *arch.aliases):
                return arch.name
    return ""


def _sort_by_proximity(candidates: list[str], path: str) -> list[str]:
    return sorted(candidates, key=lambda name: -len(commonpath([name, path])))


def _select_varied_paths(candidates: list[str], max_count: int) -> list[str]:
    """Take paths from each family in turn. A family is a directory and a name up to its dash."""
    families = defaultdict(list)
    for path in candidates:
        families[dirname(path), basename(path).partition("-")[0]].append(path)
    rounds: Iterator[tuple[str | None, ...]] = zip_longest(*families.values())
    return list(islice((path for row in rounds for path in row if path), max_count))
