"""Whether a kernel's build may read a file, apart from #include directives in common code."""

import re
from dataclasses import dataclass
from functools import cached_property
from posixpath import basename, dirname, normpath

from kxlab.build import kconfig
from kxlab.build.object_compiler.kbuild_inputs import KbuildInputs
from kxlab.build.object_compiler.listing import get_source_stem, list_ancestors
from kxlab.config.architecture import Arch
from kxlab.model.language import Language, detect_language
from kxlab.source.kbuild import makefiles
from kxlab.source.kbuild.makefile_references import is_global_makefile, is_makefile
from kxlab.source.search.include_graph import IncludeGraph
from kxlab.source.search.include_resolution import get_arch_directory
from kxlab.source.search.kernel_files import grep_snapshot
from kxlab.source.store import Source, SourceStore

_TESTING_DIRECTORY = "tools/testing/"
_DEVICE_TREE_PATH = re.compile(r"arch/[^/]+/boot/dts/")
_FILE_NAME = re.compile(r"[\w.+-]+")
_INCLUDED_NAME = re.compile(r'#\s*include\s*[<"](?:[^>"\n]*/)?([^>"\n]+)')
# The group is the directory of a pattern rule's C or assembly prerequisite.
_PATTERN_PREREQUISITE = re.compile(r"(?m)^[^\t=\n][^=\n]*:[^=\n]*?(\S*?)[\w-]*%[\w-]*\.[cS]\b")


def is_device_tree(path: str) -> bool:
    return bool(_DEVICE_TREE_PATH.match(path))


def get_external_directory(path: str, arch: Arch) -> str:
    """tools/testing/ or another architecture's directory, if `path` is in one."""
    if path.startswith(_TESTING_DIRECTORY):
        return _TESTING_DIRECTORY
    name = get_arch_directory(path)
    return f"arch/{name}/" if name not in ("", arch.kernel.source) else ""


@dataclass(frozen=True)
class KernelInputs:
    source_store: SourceStore
    source: Source
    arch: Arch
    config: kconfig.Options
    kbuild_inputs: KbuildInputs

    def may_read(self, path: str) -> bool:
        """For common code, the caller must also ask about each file that includes `path`."""
        if path in self.kbuild_inputs.makefiles or self._is_named_by_makefile(path):
            return True
        if is_device_tree(path):
            return self.builds_device_trees
        if path.endswith(".h") and basename(path) in self._host_program_headers:
            return True
        is_source = path.endswith((".c", ".S"))
        if is_source and get_source_stem(path) in self.kbuild_inputs.source_stems:
            return True
        if directory := get_external_directory(path, self.arch):
            return self._may_read_external_file(path, directory)
        if detect_language(path) is Language.MAKE:
            return self._may_read_makefile(path)
        return is_source and self._may_have_custom_rule(path)

    @cached_property
    def builds_device_trees(self) -> bool:
        kernel = self.arch.kernel
        return (
            bool(kernel.dtb)
            or any("dtb" in target for target in kernel.targets)
            or any(map(is_device_tree, self.kbuild_inputs.makefiles))
            or any("BUILTIN_DTB" in name for name, value in self.config.items() if value == "y")
        )

    @cached_property
    def _makefile_texts(self) -> dict[str, str]:
        """Without comments. Boot code is outside kbuild's descent, so its Makefiles are added."""
        own_directory = f"arch/{self.arch.kernel.source}/"
        paths = self.kbuild_inputs.makefiles | {
            path
            for path in self._manifest_paths
            if path.startswith(own_directory) and is_makefile(path) and not is_device_tree(path)
        }
        return {
            path: "\n".join(makefiles.split_logical_lines(self._read_file(path)))
            for path in paths & self._manifest_paths
        }

    @cached_property
    def _makefile_text(self) -> str:
        return "\n".join(self._makefile_texts.values())

    @cached_property
    def _makefile_words(self) -> set[str]:
        return set(_FILE_NAME.findall(self._makefile_text))

    @cached_property
    def _manifest_paths(self) -> frozenset[str]:
        return frozenset(self.source_store.get_manifest(self.source))

    @cached_property
    def _graph(self) -> IncludeGraph:
        return IncludeGraph(self.source_store, self.source)

    def _read_file(self, path: str) -> str:
        return self.source_store.read_text(self.source, path)

    def _is_named_by_makefile(self, path: str) -> bool:
        """As in a rule's prerequisite, or in the compiler's -include option."""
        name = basename(path)
        if name not in self._makefile_words:
            return False
        if detect_language(path) is Language.C or path in self._makefile_text:
            return True
        return not is_makefile(path) and any(
            name in text for text in self._list_ancestor_makefile_texts(path)
        )

    def _list_ancestor_makefile_texts(self, path: str) -> list[str]:
        directories = list_ancestors(path)
        return [text for name, text in self._makefile_texts.items() if dirname(name) in directories]

    def _may_read_makefile(self, path: str) -> bool:
        """A new Kbuild file replaces the Makefile beside it, and a script reads include/Kbuild."""
        if path.startswith("include/"):
            return True
        return any(dirname(name) == dirname(path) for name in self.kbuild_inputs.makefiles)

    def _may_have_custom_rule(self, path: str) -> bool:
        """Whether a rule may compile the source file `path`, for which kbuild lists no target."""
        if path.startswith(self._pattern_rule_directories):
            return True
        texts = self._list_ancestor_makefile_texts(path)
        stem = re.escape(basename(get_source_stem(path)))
        rule = re.compile(rf"(?m)^(\t.*|[^=\n]*:[^=\n]*)(?<![\w-]){stem}\.")
        if any(map(rule.search, texts)):
            return True
        is_directory_built = any(dirname(x) == dirname(path) for x in self.kbuild_inputs.makefiles)
        return (
            is_directory_built
            and not makefiles.has_object_rule(path, self._read_file)
            and not self._graph.list_includers(path)
        )

    @cached_property
    def _pattern_rule_directories(self) -> tuple[str, ...]:
        """Where pattern rules other than kbuild's find sources. "" stands for any directory."""
        directories = set()
        for path, text in self._makefile_texts.items():
            for prefix in () if is_global_makefile(path) else _PATTERN_PREREQUISITE.findall(text):
                directory = re.sub(r"\$\((src|obj)\)", dirname(path), prefix or "$(src)")
                directory = directory.replace("$(srctree)/", "")
                is_known = directory and "$" not in directory
                directories.add(f"{normpath(directory)}/" if is_known else "")
        return tuple(directories)

    @cached_property
    def _host_program_headers(self) -> set[str]:
        """The base names of what scripts/ includes. The include graph does not cover it."""
        return {
            name
            for path in self._manifest_paths
            if path.startswith("scripts/") and detect_language(path) is Language.C
            for name in _INCLUDED_NAME.findall(self._read_file(path))
        }

    def _may_read_external_file(self, path: str, directory: str) -> bool:
        """arm64 borrows files from arm, for example, and um from x86."""
        if any(name.startswith(directory) for name in self.kbuild_inputs.makefiles):
            return True
        if directory != _TESTING_DIRECTORY:
            operand = re.escape("/".join(path.split("/")[1:3]))
            if re.search(rf"(arch|\.\.)/{operand}\b", self._makefile_text):
                return True
        return path in self._included_external_files

    @cached_property
    def _included_external_files(self) -> set[str]:
        """The external files that other code includes by their path, directly or transitively."""
        pending_paths = [
            path for path in self._list_path_includers() if not self._is_external(path)
        ]
        pending_paths += (
            stem + suffix
            for stem in filter(self._is_external, self.kbuild_inputs.source_stems)
            for suffix in (".c", ".S")
        )
        included_paths: set[str] = set()
        while pending_paths:
            includer = pending_paths.pop()
            operands = " ".join(re.findall(r"#\s*include(.*)", self._read_file(includer)))
            for path in self._graph.list_included_files(includer) - included_paths:
                # In common code, <asm/NAME.h> resolves to the header of every architecture.
                is_named = f"{path.split('/')[1]}/" in operands if "/" in path else False
                if self._is_external(path) and (is_named or self._is_external(includer)):
                    included_paths.add(path)
                    pending_paths.append(path)
        return included_paths

    def _is_external(self, path: str) -> bool:
        return bool(get_external_directory(path, self.arch))

    def _list_path_includers(self) -> list[str]:
        """The files with a directive that may spell out the directory of an external file."""
        snapshot = self.source.snapshot
        names = "|".join(sorted(set(map(get_arch_directory, self._manifest_paths)) - {""}))
        pattern = rf"#[[:blank:]]*include.*((arch|\.\.)/({names})/|{_TESTING_DIRECTORY})"

        def search_snapshot() -> list[str]:
            return grep_snapshot(self.source_store, snapshot, ["-lE"], [pattern]).split("\0")[:-1]

        key = "path includers", snapshot, pattern
        paths = self.source_store.cache.get_or_compute("listings", key, list[str], search_snapshot)
        return [*paths, *(x for x in self.source.changes if detect_language(x) is Language.C)]
