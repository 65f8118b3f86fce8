"""Lists and compiles the objects of one source under one config. Every result is cached."""

import os
import re
import shutil
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from posixpath import dirname, normpath

import msgspec

from kxlab import process
from kxlab.build import inputs, kconfig, logs
from kxlab.build.builder import Builder
from kxlab.build.compiler_identity import hash_programs
from kxlab.build.object_compiler import dependency_cache, inspection, listing
from kxlab.build.object_compiler.listing import DirectoryListing, KbuildObject
from kxlab.build.object_compiler.preparer import PreparedDirectory, select_untracked_inputs
from kxlab.build.workspace import BuildWorkspace, copy_prepared_output
from kxlab.cache import compute_digest
from kxlab.config.architecture import Arch
from kxlab.errors import KxlabError
from kxlab.model.base import Record
from kxlab.model.records import Diagnostic
from kxlab.source.kbuild import makefiles
from kxlab.source.store import Source

_CACHE_KIND = "objects"
_OBJECT_NAME = "object.o"
_HOST_PROGRAM_STEP = re.compile(r"(?m)^  HOST[A-Z]+ ")
_INSPECTION_THREAD_COUNT = os.process_cpu_count() or 1


class MakefileError(KxlabError):
    """make cannot parse a Makefile."""

    def __init__(self, log: str) -> None:
        self.errors = tuple(logs.parse_errors(log))
        super().__init__(f"make cannot list the objects: {self.errors[0].message}")


class CompileOptions(Record, frozen=True):
    use_sparse: bool = False
    traced_paths: tuple[str, ...] = ()  # the files whose active lines are recorded


_DEFAULT_OPTIONS = CompileOptions()


class ObjectRecord(Record, frozen=True):
    ok: bool
    log: str
    errors: tuple[Diagnostic, ...] = ()
    warnings: tuple[Diagnostic, ...] = ()  # of the compiler at W=1, and of objtool
    modpost_warnings: tuple[Diagnostic, ...] = ()
    sparse_warnings: tuple[Diagnostic, ...] = ()
    sparse_identity: str = ""  # empty if sparse did not run
    source_files: frozenset[str] = frozenset()  # its source, and every header that it includes
    active_lines: dict[str, frozenset[int]] = {}


@dataclass(frozen=True)
class CompiledObject:
    kbuild_object: KbuildObject
    record: ObjectRecord
    file: Path  # exists if `record.ok`


@dataclass(frozen=True)
class ObjectCompiler:
    """Thread-safe. If `make prepare` failed, it finds no object."""

    builder: Builder
    prepared: PreparedDirectory
    source: Source

    @property
    def arch(self) -> Arch:
        return self.prepared.configuration.arch

    @property
    def config(self) -> kconfig.Options:
        return self.prepared.config.options

    def read_file(self, path: str) -> str:
        return self.builder.source_store.read_text(self.source, path)

    def list_directories(self, directories: Collection[str]) -> dict[str, DirectoryListing]:
        """What the Makefile of each directory lists. Empty where kbuild does not descend."""
        if not self.prepared.record.ok:
            return dict.fromkeys(directories, DirectoryListing())
        cache = self.builder.cache
        keys = {name: compute_digest(self._key, "listing", name) for name in directories}
        listings: dict[str, DirectoryListing] = {}
        if uncached := [name for name in keys if not cache.get_entry("listings", keys[name])]:
            with self.open_workspace() as workspace:
                goals = listing.list_query_goals(uncached)
                rules = (f"--eval={listing.QUERY_RULE}", "--eval=.NOTPARALLEL:")
                if goals and not self.run_kbuild(workspace, *rules, *goals):
                    raise MakefileError(workspace.log_text)
                listings = listing.parse_listings(workspace.log_text)

        def load_listing(name: str) -> DirectoryListing:
            data = msgspec.msgpack.encode(listings.get(name, DirectoryListing()))
            entry = cache.ensure_entry(
                "listings", keys[name], lambda directory: (directory / "value").write_bytes(data)
            )
            return msgspec.msgpack.decode((entry / "value").read_bytes(), type=DirectoryListing)

        return {name: load_listing(name) for name in keys}

    def find_objects(self, paths: Collection[str]) -> dict[str, list[KbuildObject]]:
        """The config's objects for each source file in `paths`. A file with none is left out."""
        paths = [path for path in paths if not makefiles.is_foreign(path, self.arch)]
        directories = {name for path in paths for name in listing.list_ancestors(path)}
        for path in paths:
            if not makefiles.has_object_rule(path, self.read_file):
                directories.update(self._list_borrowing_directories(path))
        objects_by_stem: dict[str, list[KbuildObject]] = {}
        for directory_listing in self.list_directories(sorted(directories)).values():
            for kbuild_object in directory_listing.objects:
                objects_by_stem.setdefault(kbuild_object.source_stem, []).append(kbuild_object)
        objects = {path: objects_by_stem.get(listing.get_source_stem(path)) for path in paths}
        return {path: found for path, found in objects.items() if found}

    def compile_objects(
        self, objects: Sequence[KbuildObject], options: CompileOptions = _DEFAULT_OPTIONS
    ) -> list[CompiledObject]:
        """Compile `objects` at W=1. The results are in the same order."""
        # Two checks may ask for the same objects at once.
        with self.builder.cache.lock_for_creation(_CACHE_KIND, self._key + self.source.id):
            results = {
                each: cached for each in objects if (cached := self._load_object(each, options))
            }
            if uncached := [each for each in dict.fromkeys(objects) if each not in results]:
                results |= zip(uncached, self._compile_and_store(uncached, options), strict=True)
        return [results[each] for each in objects]

    def compile_by_path(self, object_path: str, use_sparse: bool) -> list[CompiledObject]:
        """The result for `object_path`, or nothing if the config has no such object."""
        objects = self.find_objects([normpath(object_path)]).get(normpath(object_path), [])
        return self.compile_objects(objects, CompileOptions(use_sparse))

    def list_default_warnings(self, object_path: str) -> list[Diagnostic]:
        """The warnings of `object_path` without W=1."""

        def compile_object() -> list[Diagnostic]:
            with self.open_workspace() as workspace:
                workspace.run_make_in_output("-o", "prepare", object_path)
                return logs.parse_warnings(logs.strip_progress_lines(workspace.log_text))

        key = "default warnings", self._key, self.source.id, object_path
        return self.builder.cache.get_or_compute("checks", key, list[Diagnostic], compile_object)

    @contextmanager
    def open_workspace(self, *, with_uapi_headers: bool = False) -> Iterator[BuildWorkspace]:
        """A private, writable copy of the prepared directory, without host programs' objects."""
        configuration = self.prepared.configuration
        with self.builder.cache.create_scratch_directory() as directory:
            copy_prepared_output(
                self.prepared.output_directory, directory, with_uapi_headers=with_uapi_headers
            )
            sandbox = self.builder.create_sandbox(configuration, self.source, directory)
            yield BuildWorkspace(configuration, sandbox, self.builder.job_server, lambda _: None)

    def run_kbuild(self, workspace: BuildWorkspace, *arguments: str) -> bool:
        """Make single targets at W=1, without the seconds that the root Makefile takes to parse."""
        record, source_root = self.prepared.record, str(workspace.sandbox.source_mount_point)
        environment = [
            each.replace(record.source_mount_point, source_root) for each in record.environment
        ]
        # kernel-doc does not depend on the target, and so is run separately.
        return workspace.run_descending_make(environment, "-k", "cmd_checkdoc=", *arguments)

    @cached_property
    def _key(self) -> str:
        untracked_inputs = select_untracked_inputs(self.source, self.builder.source_store)
        return compute_digest(self.prepared.key, self.source.snapshot, untracked_inputs)

    def _list_borrowing_directories(self, path: str) -> list[str]:
        """Directories whose Makefile may list an object for `path`, which is outside them."""
        source_store, snapshot = self.builder.source_store, self.source.snapshot

        def find_makefiles() -> list[str]:
            tree = Source(snapshot, snapshot)
            return [
                name
                for name in source_store.get_manifest(tree)
                if name.endswith(("/Makefile", "/Kbuild"))
                and not name.startswith(("tools/", "scripts/"))
                and re.search(r"\.\./|include \$\(srctree\)/", source_store.read_text(tree, name))
            ]

        key = "borrowing Makefiles", snapshot
        candidates = self.builder.cache.get_or_compute("listings", key, list[str], find_makefiles)
        subsystem = "/".join(path.split("/")[:-1][:3])
        return [
            dirname(name)
            for name in candidates
            if not makefiles.is_foreign(name, self.arch)
            and (name.startswith(f"{subsystem}/") or f"{dirname(path)}/" in self.read_file(name))
        ]

    def _load_object(
        self, kbuild_object: KbuildObject, options: CompileOptions
    ) -> CompiledObject | None:
        """A cached result that has at least what `options` ask for."""
        prefix = compute_digest(self._key, kbuild_object)
        for entry in dependency_cache.find_entries(
            self.builder.cache, _CACHE_KIND, prefix, self.source
        ):
            record = msgspec.msgpack.decode((entry / "record").read_bytes(), type=ObjectRecord)
            if not options.use_sparse:
                record = msgspec.structs.replace(record, sparse_warnings=())
            elif record.ok and record.sparse_identity != _identify_sparse():
                continue
            if record.source_files.intersection(options.traced_paths) <= record.active_lines.keys():
                return CompiledObject(kbuild_object, record, entry / _OBJECT_NAME)
        return None

    def _compile_and_store(
        self, objects: Sequence[KbuildObject], options: CompileOptions
    ) -> list[CompiledObject]:
        cache = self.builder.cache
        with self.open_workspace() as workspace:
            self.run_kbuild(workspace, *(each.path for each in objects))
            workspace.sanitize_output()
            log = workspace.log_text
            outputs: dict[str, list[str]] = {}
            for name, lines in logs.split_by_target(log):
                outputs.setdefault(normpath(name), []).extend(lines)
            has_host_program = bool(_HOST_PROGRAM_STEP.search(log))

            def store_object(kbuild_object: KbuildObject) -> CompiledObject:
                record = self._inspect_object(workspace, kbuild_object.path, outputs, options)
                if not record.ok and normpath(kbuild_object.path) not in outputs:
                    # A generator failed, perhaps for want of a package on the host.
                    return CompiledObject(kbuild_object, record, Path())
                # A generator's sources are not among the object's dependencies. An object that
                # failed, or that objcopy or ld made, has none.
                is_tracked = record.source_files and not (
                    has_host_program or self._has_generated_input(workspace, kbuild_object.path)
                )
                dependencies = record.source_files if is_tracked else None
                with cache.create_scratch_directory() as directory:
                    (directory / "record").write_bytes(msgspec.msgpack.encode(record))
                    if record.ok:
                        file = workspace.sandbox.output_directory / kbuild_object.path
                        shutil.copyfile(file, directory / _OBJECT_NAME)
                    variant = compute_digest(record.sparse_identity, sorted(record.active_lines))
                    prefix = compute_digest(self._key, kbuild_object) + variant
                    entry = dependency_cache.publish_entry(
                        cache, _CACHE_KIND, prefix, self.source, dependencies, directory
                    )
                return CompiledObject(kbuild_object, record, entry / _OBJECT_NAME)

            with ThreadPoolExecutor(_INSPECTION_THREAD_COUNT) as pool:
                return list(pool.map(store_object, objects))

    def _has_generated_input(self, workspace: BuildWorkspace, object_path: str) -> bool:
        """Whether `object_path` depends on a generated file that `make prepare` does not create."""
        sandbox = workspace.sandbox
        paths = inputs.list_generated_files(
            sandbox.output_directory, str(sandbox.output_mount_point), object_path
        )
        return not all((self.prepared.output_directory / path).exists() for path in paths)

    def _inspect_object(
        self,
        workspace: BuildWorkspace,
        path: str,
        outputs: Mapping[str, list[str]],
        options: CompileOptions,
    ) -> ObjectRecord:
        """`outputs` has make's output lines for each target."""
        output_directory = workspace.sandbox.output_directory
        lines = outputs.get(normpath(path))
        if not (output_directory / path).is_file():
            if lines is None:  # a prerequisite failed, or there is no rule
                lines = [
                    line
                    for name, output in outputs.items()
                    for line in output
                    if not name.endswith(".o")
                    or f"'{path}'" in line
                    or listing.get_source_stem(name) == listing.get_source_stem(path)
                ]
            log = "\n".join(lines)
            warnings = tuple(logs.parse_warnings(lines))
            return ObjectRecord(False, log, tuple(logs.parse_errors(log)), warnings)
        mount_point = str(workspace.sandbox.source_mount_point)
        source_files = frozenset(inputs.list_source_files(output_directory, mount_point, path))
        sparse_warnings = []
        if options.use_sparse:
            variables = dict(each.split("=", 1) for each in self.prepared.record.environment)
            sparse_warnings = inspection.run_sparse(
                workspace, path, variables.get("CHECKFLAGS", "")
            )
        return ObjectRecord(
            True,
            "\n".join(lines or ()),
            warnings=tuple(logs.parse_warnings(lines or [])),
            modpost_warnings=tuple(inspection.run_modpost(workspace, path)),
            sparse_warnings=tuple(sparse_warnings),
            sparse_identity=_identify_sparse() if options.use_sparse else "",
            source_files=source_files,
            active_lines=inspection.find_active_lines(
                workspace, path, source_files.intersection(options.traced_paths)
            ),
        )


@lru_cache
def _identify_sparse() -> str:
    return compute_digest(hash_programs([process.find_program("sparse")]))
