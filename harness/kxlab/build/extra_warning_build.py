"""Collects the compiler's warnings for selected objects under `make W=1`."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import msgspec

from kxlab import process
from kxlab.build import build_accelerators, inputs, logs
from kxlab.build.builder import Builder
from kxlab.build.incremental_base import get_cache_key_prefix
from kxlab.build.kernel_build import KernelBuild
from kxlab.build.workspace import BuildWorkspace, copy_prepared_output, list_linked_objects
from kxlab.cache import compute_digest
from kxlab.model.records import Diagnostic
from kxlab.source.store import Source


def collect_warnings(
    builder: Builder, kernel: KernelBuild, source: Source, objects: Sequence[str]
) -> list[Diagnostic]:
    """The W=1 warnings of `objects`.

    `source` may differ from `kernel.source` in C files that only linked objects depend on.
    """
    compute_key, cache = _create_key_function(kernel, source), builder.cache
    entries = {
        object_path: cache.get_entry("checks", compute_key(kernel.output_directory, object_path))
        for object_path in objects
    }
    warnings_by_object = {
        object_path: msgspec.json.decode((entry / "said").read_bytes(), type=list[Diagnostic])
        for object_path, entry in entries.items()
        if entry
    }

    def write_entry(object_path: str, entry_directory: Path) -> None:
        (entry_directory / "said").write_bytes(msgspec.json.encode(warnings_by_object[object_path]))

    if uncached_objects := [
        object_path for object_path in objects if object_path not in warnings_by_object
    ]:
        with cache.create_scratch_directory() as scratch_directory:
            output_directory = scratch_directory / "out"
            lines = _compile_objects(builder, kernel, source, output_directory, uncached_objects)
            for object_path in uncached_objects:
                warnings_by_object[object_path] = logs.parse_warnings(lines[object_path])
                # kbuild does not record what a failed compile read.
                if (output_directory / object_path).exists():
                    cache.ensure_entry(
                        "checks",
                        compute_key(output_directory, object_path),
                        partial(write_entry, object_path),
                    )
    return logs.deduplicate_diagnostics(
        warning for object_path in objects for warning in warnings_by_object[object_path]
    )


def _create_key_function(kernel: KernelBuild, source: Source) -> Callable[[Path, str], str]:
    """A cache key function that ignores edits to C files on which only other objects depend.

    An object's key lists its C files, as recorded in an output directory. Entries are stored under
    the inputs of the actual compilation, so an outdated list causes a cache miss.
    """
    entries, linked, source_root = (
        source.entries,
        list_linked_objects(kernel.output_directory),
        kernel.metadata.source_mount_point,
    )
    dependents = inputs.find_dependents(
        kernel.output_directory, source_root, [path for path in entries if path.endswith(".c")]
    )
    isolated_paths = {path for path, outputs in dependents.items() if outputs <= linked}

    def compute_key(output_directory: Path, object_path: str) -> str:
        object_sources = inputs.list_c_files(output_directory, source_root, object_path)
        relevant_entries = {
            path: entry
            for path, entry in entries.items()
            if path in object_sources or path not in isolated_paths
        }
        return compute_digest(
            "W=1",
            get_cache_key_prefix(kernel.configuration, source),
            source.snapshot,
            relevant_entries,
            object_sources,
            object_path,
        )

    return compute_key


def _compile_objects(
    builder: Builder,
    kernel: KernelBuild,
    source: Source,
    output_directory: Path,
    objects: list[str],
) -> dict[str, list[str]]:
    copy_prepared_output(kernel.output_directory, output_directory)
    sandbox = builder.create_sandbox(kernel.configuration, source, output_directory)
    workspace = BuildWorkspace(
        kernel.configuration,
        sandbox,
        builder.job_server,
        lambda _: None,
        priority=process.Priority.LOW,
    )
    with build_accelerators.use_probe_cache(builder.cache, kernel.key, output_directory):
        workspace.rebuild_objects(objects, "-k", "W=1", *objects)
        workspace.sanitize_output()
    lines_by_object: dict[str, list[str]] = {object_path: [] for object_path in objects}
    for object_path, lines in logs.split_by_target(workspace.log_text):
        # Some configs turn warnings into errors, and W=1 is not meant to be clean.
        downgraded = (
            line.replace(": error: ", ": warning: ").replace("[-Werror=", "[-W") for line in lines
        )
        lines_by_object.setdefault(object_path, []).extend(downgraded)
    return lines_by_object
