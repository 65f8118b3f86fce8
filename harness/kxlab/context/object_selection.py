"""Which source files a target that only compiles objects takes, and which target owns each.

Work that one architecture suffices for belongs to the first of the run that can do it. Text alone
decides that, so shards on different machines agree.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import batched, chain, islice, zip_longest
from posixpath import dirname, normpath

from kxlab.build.config_selection.hunk_conditions import HunkConditionReader
from kxlab.build.config_selection.kconfig_queries import KconfigQueries
from kxlab.build.config_selection.option_changes import list_changed_options
from kxlab.build.object_compiler.compiler import MakefileError, ObjectCompiler
from kxlab.config.architecture import Arch, get_arch
from kxlab.model.base import Sides
from kxlab.model.change import Hunk
from kxlab.model.language import Language, detect_language
from kxlab.model.spec import TargetSpec
from kxlab.source.kbuild import makefiles
from kxlab.source.kbuild.conditions import TRUE, Condition, require_all
from kxlab.source.search.header_users import UserGroup, find_header_users
from kxlab.source.search.tree_search import find_files_with_words
from kxlab.source.store import Source, SourceStore

SOURCE_SUFFIXES = (".c", ".S")

_MAX_GOVERNED_PER_TARGET = 6  # source files for each object or directory that a rule names
_CANDIDATES_PER_USER = 4  # candidates that are tried for each header user that is compiled
_NON_KERNEL_DIRECTORIES = ("tools/", "scripts/", "Documentation/", "usr/")


class ObjectSelection:
    """For the change from `sources.base` to `sources.patched`, whose diff is `hunks`."""

    def __init__(
        self,
        spec: TargetSpec,
        sources: Sides[Source],
        hunks: Sequence[Hunk],
        source_store: SourceStore,
    ) -> None:
        self.arch, self._sources, self._source_store = get_arch(spec.arch), sources, source_store
        self.hunks = [hunk for hunk in hunks if not hunk.exempt]
        peers = spec.peer_arches or (spec.arch,)
        self._claiming_arches = [get_arch(name) for name in peers[: peers.index(spec.arch) + 1]]
        self._reader = HunkConditionReader(sources.patched, source_store)
        self._read_file = cache(partial(source_store.read_text, sources.patched))
        self.get_file_condition = cache(self._get_file_condition)
        self.list_user_groups = cache(partial(find_header_users, self.hunks, sources, source_store))
        self.list_changed_options = cache(
            partial(list_changed_options, self.hunks, sources, source_store)
        )
        self.list_governed_files = cache(self._list_governed_files)

    def get_queries(self, arch: Arch | None = None) -> KconfigQueries:
        return KconfigQueries(self._source_store, self._sources.patched, arch or self.arch)

    def is_available(self, path: str, arch: Arch | None = None) -> bool:
        """Whether `path` is common code, or in the directory of `arch`."""
        return not makefiles.is_foreign(path, arch or self.arch)

    def may_have_object(self, path: str) -> bool:
        """False if the name of the source file's object is in no Makefile."""
        if makefiles.has_object_rule(path, self._read_file):
            return True
        stem = path.rpartition("/")[2].partition(".")[0]
        subsystem = "/".join(path.split("/")[:-1][:2])
        candidates = [
            name for name in self._list_makefiles() if name.startswith((subsystem, "arch/"))
        ]
        return bool(
            self._source_store.find_files_with_word(self._sources.patched, stem, candidates)
        )

    def list_touched_sources(self) -> list[str]:
        """The changed files that kbuild may compile into an object, deleted ones included."""
        paths = dict.fromkeys(hunk.path for hunk in self.hunks)
        return [path for path in paths if is_kernel_source(path)]

    def list_available_groups(self) -> list[UserGroup]:
        """The users of the changed headers that this architecture has."""
        return [group for group in self.list_user_groups() if self.is_available(group.header)]

    def list_users(self, header: str) -> list[str]:
        """The source files that use `header`, the most valuable first."""
        return _interleave_groups(
            group for group in self.list_user_groups() if group.header == header
        )

    def find_owner(
        self, paths: Sequence[str], condition: Condition = TRUE, header: str = ""
    ) -> tuple[Arch, str] | None:
        """The run's first architecture that can build one of `paths` under `condition`, and which.

        Only the architectures up to this target's are considered, and of those only the ones that
        have the file `header`, for whose sake `paths` are compiled.
        """
        if not any(map(self.is_available, paths)):
            return None
        for arch in self._claiming_arches:
            if not self.is_available(header, arch):
                continue
            if path := self.find_buildable_path(arch, paths, condition):
                return arch, path
        return None

    def find_condition_owner(self, condition: Condition) -> Arch | None:
        arches = (x for x in self._claiming_arches if self.get_queries(x).is_satisfiable(condition))
        return next(arches, None)

    def find_buildable_path(self, arch: Arch, paths: Sequence[str], condition: Condition) -> str:
        queries = self.get_queries(arch)
        for path in (path for path in paths if self.is_available(path, arch)):
            if queries.is_satisfiable(require_all(self.get_file_condition(path, arch), condition)):
                return path
        return ""

    def is_owned(self, path: str, header: str = "") -> bool:
        return self.find_owner([path], header=header) == (self.arch, path)

    def select_users(self, compiler: ObjectCompiler, limit: int) -> list[str]:
        """At most `limit` untouched users of changed headers that `compiler`'s config builds."""
        touched_paths = set(self.list_touched_sources())
        candidates = [
            path
            for path in _interleave_groups(self.list_available_groups())
            if self.is_available(path) and path not in touched_paths
        ]
        # The architecture's own files come first, and the users of its own headers.
        own_prefix = f"arch/{self.arch.kernel.source}/"
        own_headers = [
            group for group in self.list_user_groups() if group.header.startswith(own_prefix)
        ]
        own_paths = [path for path in candidates if path.startswith(own_prefix)][: limit // 2]
        own_paths += [path for path in _interleave_groups(own_headers) if path in candidates][
            : limit // 4
        ]
        candidates = list(dict.fromkeys([*own_paths, *candidates]))
        selected: list[str] = []
        for batch in batched(candidates[: limit * _CANDIDATES_PER_USER], limit, strict=False):
            with suppress(MakefileError):  # compiling the Makefile's own objects reports it
                selected += compiler.find_objects(batch)
            if len(selected) >= limit:
                break
        return selected[:limit]

    def _get_file_condition(self, path: str, arch: Arch) -> Condition:
        return self._reader.get_file_condition(path, arch) or TRUE

    def _list_governed_files(self, hunk: Hunk) -> list[str]:
        """The source files whose compile a hunk to a Makefile, a Kconfig file or data may alter."""
        language, directory = detect_language(hunk.path), dirname(hunk.path)
        if language is Language.KCONFIG:
            options = list_changed_options([hunk], self._sources, self._source_store)
            return list(dict.fromkeys(self._list_option_files(options)))
        if language is Language.MAKE:
            text = "\n".join(
                f" {line}" for sign in "+-" for _, line in hunk.get_changed_lines(sign)
            )
            if paths := list(self._list_target_files(directory, text)):
                return list(dict.fromkeys(paths))
            is_global = directory in ("", "scripts") or hunk.path.endswith(".mk")
            return self._list_directory("kernel" if is_global else directory)
        stem = hunk.path.rpartition("/")[2].partition(".")[0]
        if language is Language.OTHER and stem and stem in self._read_file(f"{directory}/Makefile"):
            return [f"{directory}/{stem}.c", *self._list_directory(directory)]
        return []

    def _list_option_files(self, options: Collection[str]) -> Iterator[str]:
        """The files that Makefiles build under `options`, then those that test one."""
        words, patched = [f"CONFIG_{name}" for name in options], self._sources.patched
        makefile_paths = self._list_makefiles()
        for word in words:
            for path in self._source_store.find_files_with_word(patched, word, makefile_paths):
                lines = makefiles.split_logical_lines(self._read_file(path))
                text = "\n".join(line for line in lines if re.search(rf"{word}\b", line))
                yield from self._list_target_files(dirname(path), text)
        for paths in find_files_with_words(self._source_store, patched, words).values():
            yield from islice(filter(is_kernel_source, paths), _MAX_GOVERNED_PER_TARGET)

    def _list_makefiles(self) -> list[str]:
        return [
            path
            for path in self._source_store.get_manifest(self._sources.patched)
            if ("Makefile" in path or "Kbuild" in path)
            and not path.startswith(_NON_KERNEL_DIRECTORIES)
        ]

    def _list_target_files(self, directory: str, makefile_text: str) -> Iterator[str]:
        for target in makefiles.find_build_targets(makefile_text):
            path = normpath(f"./{directory}/{target}")
            if target.endswith("/"):
                yield from self._list_directory(path)
                continue
            for object_path in (path, *makefiles.list_members(path, self._read_file)):
                stem = object_path.removesuffix(".o")
                # The file need not exist: a missing one is an error that a compile shows.
                yield f"{stem}.S" if self._read_file(f"{stem}.S") else f"{stem}.c"

    def _list_directory(self, directory: str) -> list[str]:
        """The source files below `directory` that have a rule, the least nested first."""
        manifest = self._source_store.get_manifest(self._sources.patched)
        paths = [
            path for path in manifest if path.startswith(f"{directory}/") and is_kernel_source(path)
        ]
        paths.sort(key=lambda path: (path.count("/"), path))
        has_rule = partial(makefiles.has_object_rule, read_file=self._read_file)
        return list(islice(filter(has_rule, paths), _MAX_GOVERNED_PER_TARGET))


def is_kernel_source(path: str) -> bool:
    return path.endswith(SOURCE_SUFFIXES) and not path.startswith(_NON_KERNEL_DIRECTORIES)


def interleave_paths(path_lists: Iterable[Sequence[str]]) -> list[str]:
    """The first of each list, then the second of each, and so on, without duplicates."""
    return list(dict.fromkeys(filter(None, chain.from_iterable(zip_longest(*path_lists)))))


def _interleave_groups(groups: Iterable[UserGroup]) -> list[str]:
    return interleave_paths(group.paths for group in groups)
