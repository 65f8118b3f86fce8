"""Builds kernels, incrementally from the closest cached build."""

import re
import time
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from posixpath import basename, dirname

import msgspec

from kxlab import process
from kxlab.build import build_accelerators, inputs, kconfig, logs, reached_symbols, sandbox
from kxlab.build.incremental_base import (
    IncrementalBase,
    IncrementalBaseSelector,
    get_cache_key_prefix,
)
from kxlab.build.kernel_build import (
    BuildConfiguration,
    BuildMetadata,
    BuildRequest,
    KernelBuild,
    read_build_metadata,
    read_config,
)
from kxlab.build.workspace import BuildWorkspace, compute_checksum, copy_output, list_linked_objects
from kxlab.cache import compute_digest, remove_tree
from kxlab.model.base import Log, Outcome
from kxlab.model.records import Build, Diagnostic
from kxlab.source.referenced_prose import find_build_includers
from kxlab.source.store import Source, SourceOverlay, SourceStore
lazy from kxlab.build import elf_comparison  # numpy is slow to load

ProgressCallback = Callable[[str], None]

_QUICK_BUILD_TARGETS = ("<quick>",)  # replaces the make targets in a cache key
_CONFIGURE_STEP = "<config>"
# make parses every Makefile on each run, and can warn about one between any two targets.
_PARSE_MAKEFILES_STEP = "<makefiles>"
_MAKEFILE_DIAGNOSTIC = re.compile(r"(\S*/)?(Makefile|Kbuild)[^/:]*:\d+: ")
_COMPILE_FAILURE = re.compile(r"\*\*\* \[.*: (?!vmlinux\.o)\S+\.o\] Error")


class Builder:
    def __init__(
        self, source_store: SourceStore, job_server: process.JobServer, exit_stack: ExitStack
    ) -> None:
        self.source_store, self.cache, self.job_server = (
            source_store,
            source_store.cache,
            job_server,
        )
        self._exit_stack = exit_stack  # owns the directories of failed builds, which are not cached
        self.base_selector = IncrementalBaseSelector(source_store)

    def register_source(self, source: Source) -> None:
        """Make a cached build of `source` reusable even if a Makefile has changed again since."""
        self.base_selector.register_source(source)

    def get_cached_build(
        self, configuration: BuildConfiguration, source: Source, make_targets: tuple[str, ...] = ()
    ) -> KernelBuild | None:
        self.base_selector.register_source(source)
        key = _compute_build_key(configuration, source, make_targets)
        entry_directory = self.base_selector.get_intact_build(key)
        return (
            KernelBuild(
                key, configuration, source, entry_directory, read_build_metadata(entry_directory)
            )
            if entry_directory
            else None
        )

    def build_kernel(
        self,
        configuration: BuildConfiguration,
        source: Source,
        report_progress: ProgressCallback,
        make_targets: tuple[str, ...] = (),
        base: Source | None = None,
        parent_configuration: BuildConfiguration | None = None,
    ) -> KernelBuild:
        """Build the complete kernel, or only `make_targets`, from which a later build can resume.

        Files in `source` that differ from `base` are untrusted. The first build of `configuration`
        starts from a cached build of `parent_configuration`, which differs only in Kconfig options.
        """
        request = BuildRequest(
            configuration, source, base or source, make_targets, parent_configuration
        )
        return self.build_request(request, report_progress)

    def build_request(
        self, request: BuildRequest, report_progress: ProgressCallback
    ) -> KernelBuild:
        identity = request.configuration, request.source, request.make_targets
        key = _compute_build_key(*identity)
        with self.cache.lock_for_creation("builds", key):
            return self.get_cached_build(*identity) or self._build_and_store(
                key, request, self.base_selector.select_base(request), report_progress
            )

    def build_variant(
        self,
        request: BuildRequest,
        variant: tuple[str, ...],
        select_base: Callable[[], IncrementalBase | None],
        report_progress: ProgressCallback,
    ) -> KernelBuild | None:
        """A build that skips some outdated objects. `variant` names it in the cache.

        None if `select_base` finds no objects to skip.
        """
        configuration, source = request.configuration, request.source
        key = _compute_build_key(configuration, source, variant)
        with self.cache.lock_for_creation("builds", key):
            for make_targets in ((), variant):
                if kernel := self.get_cached_build(configuration, source, make_targets):
                    return kernel
            if not (incremental_base := select_base()):
                return None
            return self._build_and_store(key, request, incremental_base, report_progress)

    def build_quick_kernel(
        self,
        configuration: BuildConfiguration,
        source: Source,
        report_progress: ProgressCallback,
        base: Source,
    ) -> KernelBuild | None:
        """Recompile only the objects with changed code. None if a full build is required."""
        request = BuildRequest(configuration, source, base)
        select_base = partial(self.base_selector.select_quick_base, request)
        kernel = self.build_variant(request, _QUICK_BUILD_TARGETS, select_base, report_progress)
        # An outdated object can cause a link error, but a compile error is conclusive.
        return kernel if kernel and _is_conclusive(kernel.metadata) else None

    def _build_and_store(
        self,
        key: str,
        request: BuildRequest,
        incremental_base: IncrementalBase | None,
        report_progress: ProgressCallback,
    ) -> KernelBuild:
        if request.configuration.sandboxed:
            sandbox.require_sandbox()
        entry_directory = self._exit_stack.enter_context(self.cache.create_scratch_directory())
        objects_only = bool(
            incremental_base and not request.make_targets and incremental_base.only_objects_changed
        )
        metadata = self._run_build(
            request, incremental_base, entry_directory, report_progress, objects_only
        )
        # A few objects are built by a Makefile that is not in one of their parent directories.
        if objects_only and not _is_conclusive(metadata):
            remove_tree(entry_directory / "out")
            metadata = self._run_build(
                request, incremental_base, entry_directory, report_progress, False
            )
        # Only a compiler's error is independent of the objects that the build started from.
        if (
            incremental_base
            and not incremental_base.skipped_objects
            and not request.records_symbols
            and _may_depend_on_incremental_base(metadata)
        ):
            remove_tree(entry_directory / "out")
            incremental_base = None
            metadata = self._run_build(
                request, incremental_base, entry_directory, report_progress, False
            )
        if metadata.build.outcome is Outcome.PASS:
            untrusted_paths = self.source_store.get_changed_paths(request.base, request.source)
            inherited_paths = set(
                incremental_base.metadata.untrusted_paths
                if incremental_base and untrusted_paths
                else ()
            )
            if request.records_symbols:
                untrusted_paths.clear()  # no program that the build ran was compiled from them
            untrusted_paths |= inherited_paths
            metadata = msgspec.structs.replace(
                metadata, untrusted_paths=tuple(sorted(untrusted_paths))
            )
            metadata = _record_quick_build_status(
                metadata, incremental_base, entry_directory / "out"
            )
            metadata = msgspec.structs.replace(
                metadata, checksum=compute_checksum(entry_directory / "out")
            )
            (entry_directory / "state").write_bytes(msgspec.msgpack.encode(metadata))
            entry_directory = self.cache.publish_entry("builds", key, entry_directory)
        return KernelBuild(key, request.configuration, request.source, entry_directory, metadata)

    def resolve_config(
        self, configuration: BuildConfiguration, source: Source, output_directory: Path
    ) -> kconfig.Options:
        """The config that the tree's Kconfig produces for `configuration`. Empty if Kconfig fails.

        Calls with the same `output_directory` compile Kconfig's program only once.
        """
        key = compute_digest("config", configuration.key, source.id)
        if entry := self.cache.get_entry("checks", key):
            return msgspec.json.decode((entry / "config").read_bytes(), type=kconfig.Options)
        if configuration.sandboxed:
            sandbox.require_sandbox()
        build_sandbox = self.create_sandbox(configuration, source, output_directory)
        if not BuildWorkspace(
            configuration, build_sandbox, self.job_server, lambda _: None
        ).configure_kernel()[0]:
            return {}
        config = read_config(output_directory)
        data = msgspec.json.encode(config)
        self.cache.ensure_entry("checks", key, lambda entry: (entry / "config").write_bytes(data))
        return config

    def has_incremental_base(self, configuration: BuildConfiguration, source: Source) -> bool:
        """Whether the cache has a build that can serve as an incremental base."""
        return bool(self.cache.list_keys("builds", get_cache_key_prefix(configuration, source)))

    def create_sandbox(
        self,
        configuration: BuildConfiguration,
        source: Source,
        output_directory: Path,
        modified_paths: Collection[str] = (),
    ) -> sandbox.Sandbox:
        """A sandbox for `source`, in which `modified_paths` are newer than cached output."""
        source_store = self.source_store
        overlay = (
            source_store.get_overlay(source, modified_paths)
            if configuration.sandboxed
            else SourceOverlay(source_store.get_view(source, modified_paths))
        )
        accelerator_directory = (
            build_accelerators.ensure_accelerators(self.cache) if configuration.sandboxed else None
        )
        return sandbox.Sandbox(
            overlay,
            output_directory,
            configuration.sandboxed,
            configuration.toolchain.directories,
            accelerator_directory=accelerator_directory,
        )

    def create_read_only_sandbox(self, kernel: KernelBuild) -> sandbox.Sandbox:
        """A sandbox in which the compiler can read the sources and output of `kernel`."""
        return replace(
            self.create_sandbox(kernel.configuration, kernel.source, kernel.output_directory),
            writable=False,
        )

    def get_source_directory(self, kernel: KernelBuild) -> Path:
        """A directory that contains the source of `kernel`."""
        return self.source_store.get_any_view(kernel.source)

    def find_compatible_build(
        self, configuration: BuildConfiguration, source: Source, base: Source
    ) -> KernelBuild | None:
        """A cached build with the same generated files and host tools as a build of `source`."""
        if kernel := self.get_cached_build(configuration, source):
            return kernel
        incremental_base = self.base_selector.select_base(BuildRequest(configuration, source, base))
        if not (incremental_base and incremental_base.only_objects_changed):
            return None
        return KernelBuild(
            incremental_base.entry_directory.name,
            configuration,
            source,
            incremental_base.entry_directory,
            incremental_base.metadata,
        )

    def is_affected_by(self, kernel: KernelBuild, other_source: Source) -> bool:
        """Whether a build of `other_source` could differ from `kernel`."""
        paths = self.source_store.get_changed_paths(kernel.source, other_source)
        links = self.source_store.get_symlinks(kernel.source) | self.source_store.get_symlinks(
            other_source
        )
        aliases = inputs.find_symlink_aliases(paths, links)
        dependents = inputs.find_dependents_by_basename(
            kernel.output_directory, kernel.metadata.source_mount_point, paths | aliases
        )
        arch = kernel.configuration.arch
        if aliases & dependents.keys():
            return True
        if any(find_build_includers(path, other_source, self.source_store) for path in paths):
            return True
        return any(inputs.may_affect_build(path, arch, links, dependents) for path in paths) or any(
            inputs.may_shadow_header(path, arch, kernel.output_directory, dependents)
            for path in paths
            if not self.source_store.get_file(kernel.source, path)
        )

    def _run_build(
        self,
        request: BuildRequest,
        incremental_base: IncrementalBase | None,
        entry_directory: Path,
        report_progress: ProgressCallback,
        objects_only: bool,
    ) -> BuildMetadata:
        configuration, source, make_targets = (
            request.configuration,
            request.source,
            request.make_targets,
        )
        start_time, output_directory = time.monotonic(), entry_directory / "out"
        warnings = dict(incremental_base.metadata.warnings) if incremental_base else {}
        if incremental_base:
            with self.job_server.acquire_slot():
                copy_output(incremental_base.output_directory, output_directory)
            # make treats an object whose source was deleted as up to date. A stale object that this
            # build does not request must also not appear up to date to a later build.
            _remove_outputs(
                output_directory,
                [
                    path
                    for path in incremental_base.stale_outputs
                    if (output_directory / path).is_file()
                ],
                warnings,
            )
            for path in incremental_base.skipped_objects if incremental_base.is_proved else ():
                (output_directory / path).touch()  # newer than the modified headers
        output_directory.mkdir(exist_ok=True)
        if not objects_only:
            remove_tree(output_directory / build_accelerators.PROBE_CACHE_NAME)
        build_sandbox = self.create_sandbox(
            configuration,
            source,
            output_directory,
            incremental_base.modified_paths if incremental_base else (),
        )
        workspace = BuildWorkspace(configuration, build_sandbox, self.job_server, report_progress)
        if not incremental_base or incremental_base.is_long_build:
            workspace.priority = process.Priority.BULK
        previously_linked = list_linked_objects(output_directory)
        if incremental_base and incremental_base.only_code_changed:
            ok, added_options = True, incremental_base.metadata.build.added
        else:
            ok, added_options = workspace.configure_kernel()
            output_lines = logs.strip_progress_lines(workspace.log_text)
            warnings[_CONFIGURE_STEP] = logs.parse_warnings(
                [item for item in output_lines if ".config:" not in item]
            )
        configure_log_length = len(workspace.log_text)
        config = read_config(output_directory)
        effective_targets = make_targets or _list_default_make_targets(configuration, config)
        missing_options = kconfig.find_unmet_options(
            dict.fromkeys(configuration.kconfig_request.required_options, "y"), config
        )
        make_options: tuple[str, ...] = ()
        if request.records_symbols:
            changed_paths = self.source_store.get_changed_paths(request.base, source)
            workspace.environment = build_accelerators.create_recording_environment(changed_paths)
            make_options = () if objects_only else (f"SHELL={build_accelerators.RECORDING_SHELL}",)
        elif not self.get_cached_build(configuration, request.base):
            # Unless base is known to build, one of its errors must not hide an error of the patch.
            make_options = ("-k",)
        if incremental_base and objects_only:
            ok = workspace.rebuild_objects(
                incremental_base.stale_outputs, *make_options, *effective_targets
            ) and all((output_directory / item).exists() for item in incremental_base.stale_outputs)
        else:
            ok = (
                ok and not missing_options and workspace.run_make(*make_options, *effective_targets)
            )
        workspace.sanitize_output()
        if request.records_symbols and ok:
            reached_symbols.update_index(output_directory)
        else:
            reached_symbols.remove_index(output_directory)
        log_text = workspace.log_text
        _update_warnings(warnings, log_text[configure_log_length:])
        _remove_outputs(
            output_directory,
            previously_linked - list_linked_objects(output_directory) if ok else (),
            warnings,
        )
        for name in () if make_targets else ("vmlinux", configuration.arch.kernel.image):
            if ok and not (output_directory / name).is_file():
                ok, log_text = False, f"{log_text}\nerror: make succeeded but left no {name}\n"
        (entry_directory / "build.log").write_bytes(log_text.encode())
        build = Build(
            Outcome.SKIP if missing_options and config else Outcome.PASS if ok else Outcome.FAIL,
            configuration.toolchain.version,
            round(time.monotonic() - start_time, 1),
            Log(text="\n".join(logs.strip_progress_lines(log_text))[-20_000:]),
            errors=() if ok else tuple(logs.parse_errors(log_text)),
            warnings=tuple(
                logs.deduplicate_diagnostics(
                    warning for diagnostics in warnings.values() for warning in diagnostics
                )
            ),
            dropped=kconfig.find_unmet_options(configuration.kconfig_request.options, config)
            if config
            else (),
            added=added_options,
        )
        source_mount_point = str(build_sandbox.source_mount_point)
        return BuildMetadata(
            source.snapshot,
            source.entries,
            not make_targets,
            source_mount_point,
            warnings,
            build,
            effective_targets,
        )


def _is_conclusive(metadata: BuildMetadata) -> bool:
    return metadata.build.outcome is Outcome.PASS or bool(
        _COMPILE_FAILURE.search(metadata.build.log.text)
    )


def _may_depend_on_incremental_base(metadata: BuildMetadata) -> bool:
    return metadata.build.outcome is Outcome.FAIL and not _is_conclusive(metadata)


def _record_quick_build_status(
    metadata: BuildMetadata, incremental_base: IncrementalBase | None, output_directory: Path
) -> BuildMetadata:
    """Record the objects that a quick build skipped, or that a full build is equivalent to one."""
    if incremental_base and incremental_base.skipped_objects:
        return msgspec.structs.replace(
            metadata,
            skipped_objects=tuple(sorted(incremental_base.skipped_objects)),
            is_derived=incremental_base.is_proved,
        )
    if (
        incremental_base
        and incremental_base.metadata.is_provisional
        and not incremental_base.modified_paths
        and metadata.complete
    ):
        external_objects = {
            item for item in incremental_base.metadata.skipped_objects if item.endswith(".o")
        } - list_linked_objects(output_directory)
        if elf_comparison.are_builds_equivalent(
            incremental_base.output_directory, output_directory, external_objects
        ):
            return msgspec.structs.replace(
                metadata, equivalent_build_key=incremental_base.entry_directory.name
            )
    return metadata


def _compute_build_key(
    configuration: BuildConfiguration, source: Source, make_targets: tuple[str, ...]
) -> str:
    return get_cache_key_prefix(configuration, source) + compute_digest(source.id, make_targets)


def _list_default_make_targets(
    configuration: BuildConfiguration, config: kconfig.Options
) -> tuple[str, ...]:
    return (
        *configuration.arch.kernel.targets,
        *(("modules",) if config.get("MODULES") == "y" else ()),
    )


def _update_warnings(warnings: dict[str, list[Diagnostic]], log: str) -> None:
    """Replace the `warnings` of each target that `log` shows was rebuilt, and retain the others."""
    new_warnings: dict[str, list[Diagnostic]] = {_PARSE_MAKEFILES_STEP: []}
    for output_path, output_lines in logs.split_by_target(log):
        new_warnings.setdefault(output_path, [])
        for warning in logs.parse_warnings(output_lines):
            new_warnings[
                _PARSE_MAKEFILES_STEP
                if _MAKEFILE_DIAGNOSTIC.match(warning.message)
                else output_path
            ].append(warning)
    warnings |= new_warnings
    for output_path in [
        output_path for output_path, diagnostics in warnings.items() if not diagnostics
    ]:
        del warnings[output_path]


def _remove_outputs(
    output_directory: Path, output_paths: Collection[str], warnings: dict[str, list[Diagnostic]]
) -> None:
    """Delete `output_paths`, their .cmd files and their entries in `warnings`."""
    for output_path in output_paths:
        warnings.pop(output_path, None)
        (output_directory / output_path).unlink(missing_ok=True)
        (output_directory / dirname(output_path) / f".{basename(output_path)}.cmd").unlink(
            missing_ok=True
        )
