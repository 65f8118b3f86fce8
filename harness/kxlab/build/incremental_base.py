"""Selects the cached build on which a new build is based, and the outputs to rebuild."""

import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from kxlab.build import inputs, quick_build, sandbox
from kxlab.build.kernel_build import (
    BuildConfiguration,
    BuildMetadata,
    BuildRequest,
    read_build_metadata,
)
from kxlab.build.workspace import compute_checksum, list_linked_objects
from kxlab.errors import HostError
from kxlab.model.base import Sides
from kxlab.model.language import Language, detect_language
from kxlab.source.referenced_prose import find_build_includers
from kxlab.source.store import LINK, File, Source, SourceStore, find_differing_paths

_MAX_CANDIDATES = 12
_MAX_SHORT_BUILD_OUTPUTS = 30


@dataclass(frozen=True)
class IncrementalBase:
    entry_directory: Path
    metadata: BuildMetadata
    modified_paths: set[str]  # paths that differ from the requested source, and appear new to make
    untrusted_paths: frozenset[str]  # modified paths that a patch changed and that differ from base
    stale_outputs: frozenset[str] = frozenset()  # outputs to rebuild
    skipped_objects: frozenset[str] = frozenset()  # outdated objects that are not rebuilt
    is_proved: bool = False  # that a rebuild of `skipped_objects` would not change them
    has_other_config: bool = False  # kbuild finds the objects that depend on a changed option

    @property
    def output_directory(self) -> Path:
        return self.entry_directory / "out"

    @property
    def only_code_changed(self) -> bool:
        return not self.has_other_config and all(
            detect_language(path) in (Language.C, Language.PROSE) for path in self.modified_paths
        )

    @property
    def is_long_build(self) -> bool:
        return self.has_other_config or len(self.stale_outputs) > _MAX_SHORT_BUILD_OUTPUTS

    @property
    def only_objects_changed(self) -> bool:
        """Whether the changes leave all generated files and host tools unchanged."""
        only_c_files = all(
            path.endswith(".c") or detect_language(path) is Language.PROSE
            for path in self.modified_paths
        )
        return (
            self.metadata.complete
            and not self.has_other_config
            and only_c_files
            and self.stale_outputs <= list_linked_objects(self.output_directory)
        )


def get_cache_key_prefix(configuration: BuildConfiguration, source: Source) -> str:
    """The key prefix of all builds that can be incremental bases for each other."""
    return f"{configuration.arch.name}-{configuration.key}-{source.snapshot[:8]}-"


class IncrementalBaseSelector:
    def __init__(self, source_store: SourceStore) -> None:
        self._source_store, self._cache = source_store, source_store.cache
        self._files: dict[str, File] = {}  # of registered sources, by manifest entry
        self._verified_keys: set[str] = set()

    def get_intact_build(self, key: str) -> Path | None:
        """The cache entry of the build `key`. One whose contents have changed is discarded."""
        entry = self._cache.get_entry("builds", key)
        if entry is None or key in self._verified_keys:
            return entry
        with suppress(HostError):
            if read_build_metadata(entry).checksum == compute_checksum(entry / "out"):
                self._verified_keys.add(key)
                return entry
        self._cache.discard_entry(entry)
        return None

    def register_source(self, source: Source) -> None:
        """Index the changed files of `source`, because build metadata has only their hashes."""
        self._files |= {file.entry: file for file in source.changes.values() if file}

    def select_base(self, request: BuildRequest, key: str = "") -> IncrementalBase | None:
        """The reusable cached build `key`, or the one with the fewest rebuilds for `request`."""
        for candidate, dependents in self._list_reusable_bases(request, count_skipped_objects=True):
            if key and candidate.entry_directory.name != key:
                continue
            stale = {
                output_path
                for path in candidate.modified_paths
                for output_path in dependents.get(path, ())
            }
            return replace(
                candidate, stale_outputs=frozenset({*stale, *candidate.metadata.skipped_objects})
            )
        if parent := request.parent_configuration:
            parent_request = replace(request, configuration=parent, parent_configuration=None)
            if parent_base := self.select_base(parent_request):
                return replace(parent_base, has_other_config=True)
        return None

    def select_quick_base(self, request: BuildRequest) -> IncrementalBase | None:
        """A base with objects that can be skipped although a header changed, or None."""
        for candidate, dependents in self._list_reusable_bases(
            request, count_skipped_objects=False
        ):
            if (
                quick_base := candidate.metadata.complete
                and candidate.only_code_changed
                and self._skip_unaffected_objects(request.source, candidate, dependents)
            ):
                return quick_base if quick_base.skipped_objects else None
        return None

    def _skip_unaffected_objects(
        self, source: Source, candidate: IncrementalBase, dependents: inputs.DependentOutputs
    ) -> IncrementalBase | None:
        source_store, header_texts = self._source_store, {}
        for path in (
            path for path in candidate.modified_paths if path in dependents and path.endswith(".h")
        ):
            old, new = (
                self._get_previous_file(source, candidate, path),
                source_store.get_file(source, path),
            )
            if not (old and new):
                return None
            header_texts[path] = Sides(
                old.data.decode(errors="replace"), source_store.read_text(source, path)
            )

        def search_identifier(identifier: str) -> Mapping[str, str]:
            input_paths = inputs.list_source_files(
                candidate.output_directory, str(sandbox.SOURCE_MOUNT_POINT)
            )
            matching_paths = source_store.find_files_with_word(
                source, identifier, [*input_paths, *candidate.modified_paths]
            )
            return {path: source_store.read_text(source, path) for path in matching_paths}

        if (
            functions := quick_build.find_changed_functions(header_texts, search_identifier)
        ) is None:
            return None
        modified_paths = candidate.modified_paths - header_texts.keys()
        stale = {output_path for path in modified_paths for output_path in dependents.get(path, ())}
        possibly_stale = {
            output_path for path in header_texts for output_path in dependents[path]
        } | set(candidate.metadata.skipped_objects)
        possibly_stale = {
            output_path
            for output_path in possibly_stale - stale
            if os.path.isfile(candidate.output_directory / output_path)
        }
        if (
            referencing_objects := quick_build.find_referencing_objects(
                candidate.output_directory, possibly_stale, functions
            )
        ) is None:
            return None
        skipped = frozenset(possibly_stale - referencing_objects)
        return replace(
            candidate,
            modified_paths=modified_paths,
            stale_outputs=frozenset(stale | referencing_objects),
            skipped_objects=skipped,
        )

    def _list_candidates(self, request: BuildRequest) -> Iterator[IncrementalBase]:
        configuration, source, base = request.configuration, request.source, request.base
        # Without the sandbox, paths differ between builds, and kbuild would use stale ones.
        keys = (
            self._cache.list_keys("builds", get_cache_key_prefix(configuration, source))
            if configuration.sandboxed
            else []
        )
        entries, trusted_entries = source.entries, base.entries
        for key in keys[:_MAX_CANDIDATES]:
            if entry_directory := self._cache.get_entry("builds", key, peek=True):
                try:
                    metadata = read_build_metadata(entry_directory)
                except HostError:
                    continue
                # A complete build that was later only prepared for another source matches neither
                # source.
                if metadata.complete or not (entry_directory / "out/vmlinux").exists():
                    modified_paths = find_differing_paths(metadata.changes, entries)
                    untrusted_paths = modified_paths.intersection(metadata.untrusted_paths)
                    if base.snapshot == source.snapshot:
                        untrusted_paths &= find_differing_paths(metadata.changes, trusted_entries)
                    yield IncrementalBase(
                        entry_directory, metadata, modified_paths, frozenset(untrusted_paths)
                    )

    def _list_reusable_bases(
        self, request: BuildRequest, count_skipped_objects: bool
    ) -> Iterator[tuple[IncrementalBase, inputs.DependentOutputs]]:
        """In order of cost, which includes skipped objects if `count_skipped_objects` is set."""
        candidates = list(self._list_candidates(request))
        complete_first = sorted(
            candidates,
            key=lambda candidate: (
                not candidate.metadata.complete,
                bool(candidate.untrusted_paths),
            ),
        )
        intact = (
            candidate
            for candidate in complete_first
            if self.get_intact_build(candidate.entry_directory.name)
        )
        if not (reference_build := next(intact, None)):
            return
        reference_directory = reference_build.output_directory
        source_root = str(sandbox.SOURCE_MOUNT_POINT)
        dependents = inputs.find_dependents_by_basename(
            reference_directory,
            source_root,
            {path for candidate in candidates for path in candidate.modified_paths},
        )
        object_count = len(list_linked_objects(reference_directory)) or 1

        def estimate_cost(candidate: IncrementalBase) -> tuple[int, int, int]:
            rebuilt_outputs = {
                output_path
                for path in candidate.modified_paths
                for output_path in dependents.get(path, ())
            }
            rebuilt_outputs |= set(
                candidate.metadata.skipped_objects if count_skipped_objects else ()
            )
            unbuilt_count = object_count * (not candidate.metadata.complete)
            return (
                len(rebuilt_outputs) + unbuilt_count,
                len(candidate.metadata.skipped_objects),
                len(candidate.modified_paths),
            )

        for candidate in sorted(candidates, key=estimate_cost):
            if not _may_be_tainted(
                candidate, reference_build, dependents
            ) and self.get_intact_build(candidate.entry_directory.name):
                candidate_dependents = (
                    dependents
                    if candidate.output_directory == reference_directory
                    else inputs.find_dependents_by_basename(
                        candidate.output_directory, source_root, candidate.modified_paths
                    )
                )
                if self._is_reusable(
                    request.configuration, request.source, candidate, candidate_dependents
                ):
                    yield candidate, candidate_dependents

    def _get_previous_file(
        self, source: Source, candidate: IncrementalBase, path: str
    ) -> File | None:
        """The version of `path` in `candidate`. None if it was absent or is not registered."""
        if (entry := candidate.metadata.changes.get(path)) is None:
            return self._source_store.get_file(Source("", source.snapshot), path)
        return self._files.get(entry)

    def _is_reusable(
        self,
        configuration: BuildConfiguration,
        source: Source,
        candidate: IncrementalBase,
        dependents: inputs.DependentOutputs,
    ) -> bool:
        """Whether make, which compares modification times, would detect every difference."""
        for path in candidate.modified_paths:
            old, new = (
                self._get_previous_file(source, candidate, path),
                self._source_store.get_file(source, path),
            )
            previous_entry = candidate.metadata.changes.get(path) or (old and old.entry)
            if (new and new.mode == LINK) or (previous_entry and previous_entry.startswith(LINK)):
                return False
            if not previous_entry and inputs.may_shadow_header(
                path, configuration.arch, candidate.output_directory, dependents
            ):
                return False
            if find_build_includers(path, source, self._source_store):
                return False
            # kbuild tracks changes to commands, but not to rules.
            if detect_language(path) is Language.MAKE and (
                path.startswith("scripts/") or (previous_entry and _may_remove_rules(old, new))
            ):
                return False
        return True


def _may_be_tainted(
    candidate: IncrementalBase,
    reference_build: IncrementalBase,
    dependents: inputs.DependentOutputs,
) -> bool:
    """Whether code from another patch may have run during the build of `candidate`.

    `dependents` is from `reference_build`.
    """

    def detect_languages(paths: Collection[str]) -> set[Language]:
        return set(map(detect_language, paths)) - {Language.PROSE}

    if not detect_languages(candidate.untrusted_paths):
        return False
    if reference_build.untrusted_paths or detect_languages(candidate.untrusted_paths) != {
        Language.C
    }:
        return True
    # Modified Makefiles may have built a program from a file that `reference_build` never read.
    if candidate.untrusted_paths - dependents.keys() and detect_languages(
        candidate.metadata.untrusted_paths
    ) != {Language.C}:
        return True
    dependent_outputs = {
        output_path
        for path in candidate.untrusted_paths
        for output_path in dependents.get(path, ())
    }
    return any(
        inputs.is_host_output(reference_build.output_directory, output_path)
        for output_path in dependent_outputs
    )


def _may_remove_rules(old: File | None, new: File | None) -> bool:
    """`old` is None if its contents are unavailable."""
    old_text, new_text = (file.data.decode(errors="replace") if file else "" for file in (old, new))
    return not old or inputs.may_remove_rules(old_text, new_text)
