"""The condition that a config must satisfy for a hunk to be compiled."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial

from kxlab.config.architecture import Arch
from kxlab.model.change import Hunk
from kxlab.model.language import Language, detect_language
from kxlab.source.kbuild import makefiles
from kxlab.source.kbuild.conditions import (
    Condition,
    find_option_names,
    require_all,
    require_any,
    require_option,
)
from kxlab.source.kbuild.kconfig import find_defined_options
from kxlab.source.outline import Outline
from kxlab.source.search.include_graph import IncludeGraph
from kxlab.source.store import Source, SourceStore

_MAX_INCLUDERS = 12
_CORE_DIRECTORIES = ("kernel", "mm", "init", "arch", "lib", "fs")


@dataclass(frozen=True)
class HunkCondition:
    """The lines of one hunk that are compiled under the same condition."""

    source_location: str
    path: str
    local_condition: Condition  # from the file's own text, without the Makefiles


class HunkConditionReader:
    def __init__(self, source: Source, source_store: SourceStore) -> None:
        self._include_graph = IncludeGraph(source_store, source)
        self._read_file = cache(partial(source_store.read_text, source))
        self._get_outline = cache(lambda path: Outline(path, self._read_file(path)))
        self._get_includers = cache(self._find_includers)

    def read_conditions(self, hunks: Sequence[Hunk]) -> list[HunkCondition]:
        return [
            HunkCondition(f"{hunk.path}:{line_number}", hunk.path, condition)
            for hunk in hunks
            if not hunk.exempt
            for condition, line_number in self._get_local_conditions(hunk).items()
        ]

    def get_full_condition(self, hunk: HunkCondition, arch: Arch) -> Condition | None:
        condition = self.get_file_condition(hunk.path, arch)
        return condition and require_all(condition, hunk.local_condition)

    def get_file_condition(self, path: str, arch: Arch) -> Condition | None:
        """When `arch` compiles or includes `path`. None for another architecture's file."""
        if makefiles.is_foreign(path, arch):
            return None
        includers = []
        if detect_language(path) is Language.C and not makefiles.has_object_rule(
            path, self._read_file
        ):
            includers = [
                (file, line_number)
                for file, line_number in self._get_includers(path)
                if not makefiles.is_foreign(file, arch)
            ]
        alternatives = [
            require_all(
                makefiles.get_build_condition(file, self._read_file),
                self._get_line_condition(file, line_number),
            )
            for file, line_number in includers[:_MAX_INCLUDERS] or [(path, 0)]
        ]
        return require_any(*alternatives)

    def _get_local_conditions(self, hunk: Hunk) -> dict[Condition, int]:
        """Each condition under which `hunk` has lines, and the first such line's number."""
        language, outline = detect_language(hunk.path), self._get_outline(hunk.path)
        line_numbers, is_deletion = outline.locate_hunk(hunk)
        conditions: dict[Condition, int] = {}
        for line_number in line_numbers:
            names = []
            if language is Language.KCONFIG:
                names = find_defined_options(self._read_file(hunk.path), line_number)[-1:]
            elif language is Language.MAKE and not is_deletion:
                names = find_option_names(outline.code[line_number])
            condition = self._get_line_condition(hunk.path, line_number)
            conditions.setdefault(require_all(condition, *map(require_option, names)), line_number)
        return conditions

    def _get_line_condition(self, path: str, line_number: int) -> Condition:
        regions = self._get_outline(path).get_regions(line_number)
        return require_all(*(region.condition for region in regions))

    def _find_includers(self, path: str) -> list[tuple[str, int]]:
        """The lines of .c and .S files that include `path`, those in _CORE_DIRECTORIES first."""
        ranks = {name: rank for rank, name in enumerate(_CORE_DIRECTORIES)}
        return sorted(
            (
                (file, line_number)
                for file, line_number in self._include_graph.list_includers(path)
                if not file.endswith(".h") and not file.startswith("samples/")
            ),
            key=lambda each: (
                ranks.get(each[0].split("/")[0], len(ranks)),
                each[0].count("/"),
                each,
            ),
        )
