"""Builds patched first, and base from it, for a change to inline functions in headers.

make would recompile every object that includes such a header. Base keeps each of patched's objects
that provably reaches no edited function, so it is the kernel that a clean build gives, apart from
debug data and build IDs.
"""

import math
import re
from collections.abc import Collection, Mapping
from dataclasses import replace

from kxlab.build import inputs, reached_symbols
from kxlab.build.builder import Builder, ProgressCallback
from kxlab.build.incremental_base import IncrementalBase
from kxlab.build.kernel_build import BuildConfiguration, BuildRequest, KernelBuild
from kxlab.build.workspace import list_linked_objects
from kxlab.cache import compute_digest
from kxlab.model.base import Sides
from kxlab.model.language import Language, detect_language
from kxlab.source import inline_edits
from kxlab.source.inline_edits import InlineEdits
from kxlab.source.store import LINK, Source

# With these, an object holds more than the functions that it reaches, or debug data is loaded.
_UNPROVABLE_OPTION = re.compile(r"DEBUG_INFO_BTF|GCC_PLUGIN_\w+|GCOV_KERNEL|MODVERSIONS|RUST")
# With these, the code of a function depends on the position of any of its statements.
_POSITION_OPTIONS = ("KASAN", "UBSAN")


def build_derived_base(
    builder: Builder,
    configuration: BuildConfiguration,
    sources: Sides[Source],
    report_progress: Sides[ProgressCallback],
) -> KernelBuild | None:
    """None if base must be built by make alone. Patched may then be in the cache already."""
    if not (header_texts := _read_edited_headers(builder, configuration, sources)):
        return None
    base_request = BuildRequest(configuration, sources.base, sources.base)
    patched_request = BuildRequest(
        configuration, sources.patched, sources.base, records_symbols=True
    )
    if _count_stale_outputs(builder, base_request) < _count_stale_outputs(builder, patched_request):
        return None
    patched = builder.build_request(patched_request, report_progress.patched)
    if not patched.ok:
        return None

    def select_incremental_base() -> IncrementalBase | None:
        incremental_base = builder.base_selector.select_base(base_request, patched.key)
        if not incremental_base:
            return None
        objects = _find_unchanged_objects(builder, patched, sources, header_texts)
        return _withhold_objects(patched, incremental_base, objects, header_texts)

    # Another revision of the patch with the same headers has the same base.
    variant = "<derived>", compute_digest({path: x.patched for path, x in header_texts.items()})
    base = builder.build_variant(
        base_request, variant, select_incremental_base, report_progress.base
    )
    return base if base and base.ok else None


def _count_stale_outputs(builder: Builder, request: BuildRequest) -> float:
    incremental_base = builder.base_selector.select_base(request)
    return len(incremental_base.stale_outputs) if incremental_base else math.inf


def _read_edited_headers(
    builder: Builder, configuration: BuildConfiguration, sources: Sides[Source]
) -> dict[str, Sides[str]]:
    """The changed headers for which a proof may exist. Empty if more than C code has changed."""
    source_store, header_texts = builder.source_store, {}
    if not configuration.sandboxed or "clang" in configuration.toolchain.version:
        return {}
    if sources.base.snapshot != sources.patched.snapshot:
        return {}
    arch_prefix = f"arch/{configuration.arch.kernel.source}/"
    for path in sorted(source_store.get_changed_paths(sources.base, sources.patched)):
        if detect_language(path) is Language.PROSE:
            continue
        files = [source_store.get_file(source, path) for _, source in sources.items()]
        if detect_language(path) is not Language.C or not all(x and x.mode != LINK for x in files):
            return {}
        # Kconfig's program and fixdep run before the build checks its host programs.
        if path.startswith("scripts/"):
            return {}
        is_foreign = path.startswith(("arch/", "tools/")) and not path.startswith(arch_prefix)
        if path.endswith(".h") and not is_foreign:
            texts = Sides(*(source_store.read_text(source, path) for _, source in sources.items()))
            if inline_edits.find_inline_edits(path, texts, {}):
                header_texts[path] = texts
    return header_texts


def _find_unchanged_objects(
    builder: Builder,
    patched: KernelBuild,
    sources: Sides[Source],
    header_texts: Mapping[str, Sides[str]],
) -> set[str]:
    """The linked objects of `patched` that base would compile to the same code and data."""
    if any(
        value != "n" and _UNPROVABLE_OPTION.fullmatch(name)
        for name, value in patched.config.items()
    ):
        return set()
    source_store, output_directory = builder.source_store, patched.output_directory
    source_root = patched.metadata.source_mount_point
    input_paths = inputs.list_source_files(output_directory, source_root)
    edits = _prove_edits(builder, patched, input_paths, header_texts)

    unproved_paths = source_store.get_changed_paths(sources.base, sources.patched) - edits.keys()
    for path, edit in edits.items():
        # One side may fail to compile a call that the other optimises away.
        for name in edit.unpaired_functions:
            users = source_store.find_files_with_word(sources.base, name, input_paths)
            unproved_paths |= set(users) - {path}
    links = source_store.get_symlinks(sources.base)
    unproved_paths |= inputs.find_symlink_aliases([*unproved_paths, *edits], links)
    dependents = inputs.find_dependents(output_directory, source_root, unproved_paths)

    functions = {name for edit in edits.values() for name in edit.functions}
    changes_only_inlining = all(edit.changes_only_inlining for edit in edits.values())
    index, objects = reached_symbols.load_index(output_directory), set[str]()
    candidates = list_linked_objects(output_directory).difference(*dependents.values())
    for path in candidates & index.keys():
        if functions & index[path].names:
            continue
        # A function's static variable has a symbol NAME.N, and may hold a line number.
        symbols = [f"{name}.".encode() for name in index[path].forced_variables]
        data = b"" if changes_only_inlining else (output_directory / path).read_bytes()
        if not any(symbol in data for symbol in symbols):
            objects.add(path)
    return objects


def _prove_edits(
    builder: Builder,
    patched: KernelBuild,
    input_paths: Collection[str],
    header_texts: Mapping[str, Sides[str]],
) -> dict[str, InlineEdits]:
    """For each header with a proof, given the macros of all the files that `patched` read."""
    generated_headers = patched.output_directory.glob("**/generated/**/*.h")
    macros = inline_edits.index_macros(
        [
            *(builder.source_store.read_text(patched.source, path) for path in input_paths),
            *(file.read_text(errors="replace") for file in generated_headers),
        ]
    )
    records_positions = any(patched.config.get(name) == "y" for name in _POSITION_OPTIONS)
    return {
        path: edit
        for path, texts in header_texts.items()
        if (edit := inline_edits.find_inline_edits(path, texts, macros))
        and not (records_positions and edit.moves_declarations)
    }


def _withhold_objects(
    patched: KernelBuild,
    incremental_base: IncrementalBase,
    unchanged_objects: set[str],
    headers: Collection[str],
) -> IncrementalBase | None:
    """`incremental_base`, without rebuilding `unchanged_objects`. None if that saves nothing."""
    # Only base's own compiler run shows whether a warning is new.
    stale_outputs = incremental_base.stale_outputs | {
        path for path in patched.metadata.warnings if (patched.output_directory / path).is_file()
    }
    skipped_objects = (stale_outputs & unchanged_objects) - patched.metadata.warnings.keys()
    dependents = inputs.find_dependents(
        patched.output_directory, patched.metadata.source_mount_point, headers
    )
    # One object for each header shows that base's version compiles.
    for objects in dependents.values():
        if objects <= skipped_objects:
            skipped_objects -= {min(objects)}
    if not skipped_objects:
        return None
    return replace(
        incremental_base,
        stale_outputs=stale_outputs - skipped_objects,
        skipped_objects=skipped_objects,
        is_proved=True,
    )
