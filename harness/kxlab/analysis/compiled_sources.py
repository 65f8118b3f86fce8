"""Which source files a build read, and which of their lines the preprocessor kept."""

import re
from collections import defaultdict
from collections.abc import Collection
from functools import cache, partial
from posixpath import normpath

from kxlab import process
from kxlab.build import inputs
from kxlab.build.builder import Builder
from kxlab.build.kernel_build import KernelBuild
from kxlab.source.kbuild.preprocessor import Region
from kxlab.source.outline import Outline

type SourceLocation = tuple[str, int]  # a path and a line number
type _Preprocessed = dict[str, list[tuple[int, str]]]  # by path: first line number, and text

_LINE_MARKER = re.compile(r'^# (\d+) "(.*)".*\n', re.MULTILINE)
# A header can keep different lines for each object that includes it.
_MAX_PREPROCESSED_READERS = 4


class CompiledSources:
    def __init__(
        self, kernel: KernelBuild, builder: Builder, preferred_objects: Collection[str]
    ) -> None:
        """`preferred_objects` are preprocessed first, as the most likely users of changed lines."""
        self.kernel, self._builder = kernel, builder
        self._preferred_objects = set(preferred_objects)
        self._readers: inputs.DependentOutputs = {}
        self._preprocessed: dict[str, _Preprocessed | None] = {}
        self.get_outline = cache(
            lambda path: Outline(path, builder.source_store.read_text(kernel.source, path))
        )
        self._list_sources = cache(
            partial(
                inputs.list_source_files,
                kernel.output_directory,
                kernel.metadata.source_mount_point,
            )
        )

    def load_readers(self, paths: Collection[str]) -> None:
        """Find the readers of all `paths` in one pass over the build directory."""
        if new_paths := set(paths) - self._readers.keys():
            readers = inputs.find_dependents(
                self.kernel.output_directory, self.kernel.metadata.source_mount_point, new_paths
            )
            self._readers |= {path: readers.get(path, set()) for path in new_paths}

    def get_readers(self, path: str) -> set[str]:
        """The build outputs that depend on `path`."""
        self.load_readers([path])
        return self._readers[path]

    def find_references(self, name: str, object_path: str = "") -> list[SourceLocation]:
        """The lines that contain the identifier `name`, in the files that the build read.

        With `object_path`, only in the files that were read for that object.
        """
        paths = self._builder.source_store.find_files_with_word(
            self.kernel.source, name, self._list_sources(object_path)
        )
        return [
            (path, line_number)
            for path in paths
            for line_number, line in enumerate(self.get_outline(path).code)
            if name in line
            and re.search(rf"\b{name}\b", line)
            and self.get_outline(path).macros.get(line_number) != name
        ]

    def find_dropped_region(self, path: str, line_number: int) -> Region | None:
        """The outermost region around the line that the preprocessor dropped for every reader."""
        outline = self.get_outline(path)
        dropped = list(outline.get_regions(line_number))
        readers = sorted(
            self.get_readers(path),
            key=lambda x: (x not in self._preprocessed, x not in self._preferred_objects, x),
        )
        for object_path in readers[:_MAX_PREPROCESSED_READERS]:
            if not dropped:
                break
            if object_path not in self._preprocessed:
                self._preprocessed[object_path] = self._preprocess_object(object_path)
            if (output := self._preprocessed[object_path]) is None:
                return None
            active_starts = {
                region.start
                for first_line, text in output.get(path, ())
                for output_line, content in enumerate(text.split("\n"), first_line)
                if content.strip()
                for region in outline.get_regions(output_line)
            }
            dropped = [region for region in dropped if region.start not in active_starts]
        return dropped[0] if dropped else None

    def _preprocess_object(self, object_path: str) -> _Preprocessed | None:
        """None if `object_path` is not the output of a compiler."""
        if not (command := inputs.read_compile_command(self.kernel.output_directory, object_path)):
            return None
        arguments = self._builder.create_read_only_sandbox(self.kernel).wrap_command(
            ["sh", "-c", f"{command} -w -E -dD -dI"]
        )
        parts = _LINE_MARKER.split(process.run_command(arguments, check=False, timeout=300).text)
        source_root, files = f"{self.kernel.metadata.source_mount_point}/", defaultdict(list)
        for line_number, file, text in zip(parts[1::3], parts[2::3], parts[3::3], strict=True):
            files[normpath(file.removeprefix(source_root))].append((int(line_number), text))
        return files
