"""Runs Kconfig and `make prepare`, and caches both for every source that gives the same result."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import msgspec

from kxlab import process
from kxlab.build import inputs, kconfig, logs, sandbox
from kxlab.build.builder import Builder
from kxlab.build.kernel_build import BuildConfiguration
from kxlab.build.object_compiler import dependency_cache
from kxlab.build.workspace import BuildWorkspace, copy_output
from kxlab.cache import compute_digest, remove_tree
from kxlab.model.base import Record
from kxlab.model.language import Language, detect_language
from kxlab.model.records import Diagnostic
from kxlab.source.store import Manifest, Source, SourceStore

_CACHE_KIND = "prepared"
_CACHE_FORMAT_VERSION = 2
_ENVIRONMENT_FILE = "root.kxlab-environment"
# Some architectures add compiler flags in a recipe of `prepare`, so this rule depends on it. Every
# sub-make gets the rule too, and one without a pattern would become its default goal.
_ENVIRONMENT_RULE = "%.kxlab-environment: prepare ; @env -0 >$@"
_EXPORTED_VARIABLE = re.compile(r"(?!MAKEFLAGS=|MFLAGS=|MAKEOVERRIDES=|PWD=|PATH=)\w+=")
_BUILD_SCRIPT = re.compile(r"[^/]+|scripts/(?!.*\.(pl|py|cocci)$).*|arch/[^/]+/Makefile[^/]*")
_HOST_TOOL_SOURCE = re.compile(r"scripts/|tools/(objtool|arch|include|lib|bpf/resolve_btfids)/")
# `make prepare` reads files other than C in these directories, and in the architecture's.
_PREPARE_DIRECTORIES = ("include/", "kernel/time/", "lib/vdso/", "rust/", "arch/x86/entry/")


class _KconfigError(Exception):
    """Kconfig failed. That is not cached, because the host may lack a package."""


class ResolvedConfig(Record, frozen=True, dict=True):
    text: str  # of .config; empty if Kconfig failed
    log: str

    @cached_property
    def options(self) -> kconfig.Options:
        return kconfig.parse_config(self.text)


class PrepareRecord(Record, frozen=True):
    ok: bool
    log: str
    errors: tuple[Diagnostic, ...] = ()
    warnings: tuple[Diagnostic, ...] = ()
    environment: tuple[str, ...] = ()  # NAME=VALUE, as the root Makefile exports it at W=1
    source_mount_point: str = ""  # as it appears in `environment`
    source_files: frozenset[str] = frozenset()  # the C files and headers that were compiled


@dataclass(frozen=True)
class PreparedDirectory:
    key: str
    configuration: BuildConfiguration
    config: ResolvedConfig
    output_directory: Path  # read-only
    record: PrepareRecord


@dataclass(frozen=True)
class Preparer:
    builder: Builder
    base: Source  # files of another source that differ from it are untrusted
    report_progress: Callable[[str], None]

    def resolve_config(self, configuration: BuildConfiguration, source: Source) -> ResolvedConfig:
        def run_kconfig() -> ResolvedConfig:
            self.report_progress("configuring")
            with (
                self.builder.cache.create_scratch_directory() as directory,
                self._share_host_tools(".config", configuration, source, directory) as workspace,
            ):
                is_configured, _ = workspace.configure_kernel()
                workspace.sanitize_output()
                if not is_configured:
                    raise _KconfigError(workspace.log_text)
                text = (directory / ".config").read_text(errors="replace")
                return ResolvedConfig(text, workspace.log_text)

        entries = {
            path: entry
            for path, entry in source.entries.items()
            if detect_language(path) is Language.KCONFIG or _is_build_script(path)
        }
        key = "kconfig", _CACHE_FORMAT_VERSION, configuration.key, source.snapshot, entries
        try:
            return self.builder.cache.get_or_compute("configs", key, ResolvedConfig, run_kconfig)
        except _KconfigError as error:
            return ResolvedConfig("", log=str(error))

    @contextmanager
    def open_configured_workspace(
        self, configuration: BuildConfiguration
    ) -> Iterator[BuildWorkspace]:
        """A scratch workspace for base that has its .config, and has not run `make prepare`."""
        config = self.resolve_config(configuration, self.base)
        with (
            self.builder.cache.create_scratch_directory() as directory,
            self._share_host_tools(".config", configuration, self.base, directory) as workspace,
        ):
            workspace.write_file(".config", config.text)
            yield workspace
            workspace.sanitize_output()

    def prepare_directory(
        self, configuration: BuildConfiguration, source: Source
    ) -> PreparedDirectory:
        """An output directory after `make prepare`. A failure is a result too."""
        cache, config = self.builder.cache, self.resolve_config(configuration, source)
        if not config.text:
            record = PrepareRecord(False, config.log, tuple(logs.parse_errors(config.log)))
            return PreparedDirectory("", configuration, config, Path(), record)
        base_directory = None
        if source.id != self.base.id:
            base_directory = self.prepare_directory(configuration, self.base)
        prefix = compute_digest(
            _CACHE_FORMAT_VERSION,
            configuration.toolchain.identity,
            configuration.get_make_variables("", ""),
            configuration.sandboxed,
            config.text,
            self._select_untracked_inputs(configuration, source),
        )
        with cache.lock_for_creation(_CACHE_KIND, prefix):
            entry = next(dependency_cache.find_entries(cache, _CACHE_KIND, prefix, source), None)
            if not entry:
                with cache.create_scratch_directory() as directory:
                    record = self._run_prepare(
                        configuration, source, config, base_directory, directory / "out"
                    )
                    if not record.ok:  # the cause may be a package that the host lacks
                        return PreparedDirectory("", configuration, config, Path(), record)
                    (directory / "record").write_bytes(msgspec.msgpack.encode(record))
                    dependencies = self._list_dependencies(record, source, base_directory)
                    entry = dependency_cache.publish_entry(
                        cache, _CACHE_KIND, prefix, source, dependencies, directory
                    )
        record = msgspec.msgpack.decode((entry / "record").read_bytes(), type=PrepareRecord)
        return PreparedDirectory(entry.name, configuration, config, entry / "out", record)

    def _select_untracked_inputs(
        self, configuration: BuildConfiguration, source: Source
    ) -> Manifest:
        """The changed files that `make prepare` may depend on without a record in a .cmd file."""
        directories = (*_PREPARE_DIRECTORIES, f"arch/{configuration.arch.kernel.source}/")
        return {
            path: entry
            for path, entry in select_untracked_inputs(source, self.builder.source_store).items()
            if path.startswith(directories) or _is_build_script(path)
        } | {path: entry for path, entry in source.entries.items() if _is_host_tool(path)}

    def _list_dependencies(
        self, record: PrepareRecord, source: Source, base_directory: PreparedDirectory | None
    ) -> frozenset[str] | None:
        if base_directory and not base_directory.record.ok:
            return None
        if not base_directory:
            return record.source_files
        # A patch's code may have run, and edited the .cmd files.
        changed_paths = self.builder.source_store.get_changed_paths(self.base, source)
        untrusted_paths = {path for path in changed_paths if not path.endswith(".c")}
        return record.source_files | base_directory.record.source_files | untrusted_paths

    def _run_prepare(
        self,
        configuration: BuildConfiguration,
        source: Source,
        config: ResolvedConfig,
        base_directory: PreparedDirectory | None,
        output_directory: Path,
    ) -> PrepareRecord:
        self.report_progress("preparing")
        warnings_of_base: tuple[Diagnostic, ...] = ()
        if base_directory and base_directory.record.ok and configuration.sandboxed:
            copy_output(base_directory.output_directory, output_directory)
            warnings_of_base = base_directory.record.warnings
        output_directory.mkdir(exist_ok=True)
        with self._share_host_tools(
            _ENVIRONMENT_FILE, configuration, source, output_directory
        ) as workspace:
            workspace.write_file(".config", config.text)
            ok = workspace.run_make_in_output(
                "W=1", f"--eval={_ENVIRONMENT_RULE}", _ENVIRONMENT_FILE
            )
            # Kconfig creates an empty file for each option. make needs only those of options that
            # change later, and Kconfig creates these again.
            for file in (output_directory / "include/config").glob("[A-Z0-9]*"):
                if file.resolve().is_relative_to(output_directory.resolve()):
                    remove_tree(file)
            workspace.sanitize_output()
        log = workspace.log_text
        if not ok:
            return PrepareRecord(False, log, tuple(logs.parse_errors(log)))
        variables = (output_directory / _ENVIRONMENT_FILE).read_text(errors="replace").split("\0")
        mount_point = str(workspace.sandbox.source_mount_point)
        warnings = logs.parse_warnings(logs.strip_progress_lines(log))
        if not warnings:
            warnings = list(warnings_of_base)
        return PrepareRecord(
            True,
            log,
            warnings=tuple(logs.deduplicate_diagnostics(warnings)),
            environment=tuple(filter(_EXPORTED_VARIABLE.match, variables)),
            source_mount_point=mount_point,
            source_files=frozenset(inputs.list_source_files(output_directory, mount_point)),
        )

    @contextmanager
    def _share_host_tools(
        self, goal: str, configuration: BuildConfiguration, source: Source, output_directory: Path
    ) -> Iterator[BuildWorkspace]:
        """A workspace with the host programs of an earlier one that made the file `goal`.

        The first workspace of base supplies those for every target, and the others wait for it.
        """
        cache, source_store = self.builder.cache, self.builder.source_store
        if configuration.sandboxed:
            sandbox.require_sandbox()
        modified_paths = source_store.get_changed_paths(self.base, source)
        workspace = BuildWorkspace(
            configuration,
            self.builder.create_sandbox(configuration, source, output_directory, modified_paths),
            self.builder.job_server,
            lambda _: None,
            priority=process.Priority.LOW,
        )
        base_entries = {
            path: entry
            for path, entry in self.base.entries.items()
            if _is_host_tool(path) or not path.endswith(".c")
        }
        key = compute_digest(
            "host tools", goal, self.base.snapshot, base_entries, configuration.sandboxed
        )
        # objtool is specific to an architecture.
        names = {"scripts": "scripts", "tools": f"tools-{configuration.arch.kernel.source}"}
        with cache.lock_for_creation("tools", key):
            entry = cache.get_entry("tools", key)
            if not entry and not modified_paths:
                yield workspace
                if not (output_directory / goal).exists():
                    return
                with cache.create_scratch_directory() as directory:
                    for name, stored_name in names.items():
                        if (output_directory / name).is_dir():
                            copy_output(output_directory / name, directory / stored_name)
                    remove_tree(directory / "scripts/mod")
                    cache.publish_entry("tools", key, directory)
                return
        for name, stored_name in names.items():
            if entry and (entry / stored_name).is_dir() and not (output_directory / name).exists():
                copy_output(entry / stored_name, output_directory / name)
        yield workspace


def select_untracked_inputs(source: Source, source_store: SourceStore) -> Manifest:
    """The changed files of `source` on which a compile may depend without a record in a .cmd file.

    Those are Makefiles, the inputs of generators, and headers that may shadow another.
    """
    snapshot = Source(source.snapshot, source.snapshot)

    def is_untracked(path: str) -> bool:
        language = detect_language(path)
        if language is Language.C:
            return path.endswith(".h") and not source_store.get_file(snapshot, path)
        return language in (Language.MAKE, Language.OTHER)

    return {path: entry for path, entry in source.entries.items() if is_untracked(path)}


def _is_build_script(path: str) -> bool:
    return bool(_BUILD_SCRIPT.fullmatch(path)) and detect_language(path) is not Language.PROSE


def _is_host_tool(path: str) -> bool:
    return bool(_HOST_TOOL_SOURCE.match(path)) and detect_language(path) is Language.C
