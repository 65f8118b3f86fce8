"""The warnings that `make W=1` gives for the touched files, and that base does not have."""

import re

from msgspec.structs import replace

from kxlab.build import inputs
from kxlab.build.kernel_build import KernelBuild
from kxlab.build.workspace import list_linked_objects
from kxlab.context.kernel_pair import KernelPair
from kxlab.context.target_context import TargetContext
from kxlab.model.diagnostic_matching import find_new_diagnostics, select_on_added_lines
from kxlab.model.records import Diagnostic

# Beyond one reader of each touched header, this many of the objects whose code it changed.
_MAX_CHANGED_READERS = 3
# Boot code, the vDSO and host tools have rules of their own, and cannot be made singly.
_SPECIAL_OBJECT = re.compile(r"^(tools|scripts)/|/(boot|vdso\w*|rm|pi)/")


def start_touched_objects(context: TargetContext, prepared: KernelBuild) -> None:
    """Start compiling the touched C files early. `find_new_warnings` reuses the future."""
    objects = _list_touched_objects(_find_readers(context, prepared))
    if objects and not context.job.options.quick:
        context.compile_objects(context.job.sources.patched, objects, prepared)


def find_new_warnings(context: TargetContext, kernels: KernelPair) -> list[Diagnostic]:
    base, patched = kernels.base, kernels.patched
    if patched.metadata.is_provisional:
        return []
    readers = _find_readers(context, patched)
    touched_objects = _list_touched_objects(readers)
    header_objects = _select_header_readers(context, kernels, readers, touched_objects)
    batches = [objects for objects in (touched_objects, header_objects) if objects]
    if batches:
        context.report_progress("compiling the touched files with W=1")
    futures = [context.compile_objects(patched.source, objects, patched) for objects in batches]
    warnings = list({w.message: w for future in futures for w in future.result()}.values())
    # The ordinary build's warnings are compared already.
    if not find_new_diagnostics(patched.metadata.build.warnings, warnings, ()):
        return []
    if base:
        objects = [
            name
            for name in touched_objects + header_objects
            if (base.output_directory / name).exists()
        ]
        base_warnings = context.compile_objects(base.source, objects, base).result()
        warnings = find_new_diagnostics(base_warnings, warnings, context.job.hunks)
    else:
        warnings = select_on_added_lines(warnings, context.job.hunks)
    warnings = find_new_diagnostics(patched.metadata.build.warnings, warnings, ())
    return [replace(warning, message=f"{warning.message} (W=1)") for warning in warnings]


def _find_readers(context: TargetContext, kernel: KernelBuild) -> inputs.DependentOutputs:
    paths = context.job.list_touched_files(context.host.source_store)
    readers = inputs.find_dependents(
        kernel.output_directory, kernel.metadata.source_mount_point, paths
    )
    return {
        path: {name for name in outputs if name.endswith(".o") and not _SPECIAL_OBJECT.search(name)}
        for path, outputs in readers.items()
    }


def _list_touched_objects(readers: inputs.DependentOutputs) -> list[str]:
    return sorted({name for path in readers if path.endswith(".c") for name in readers[path]})


def _select_header_readers(
    context: TargetContext,
    kernels: KernelPair,
    readers: inputs.DependentOutputs,
    touched_objects: list[str],
) -> list[str]:
    """Further objects that read the touched headers. A header may have thousands of readers."""
    headers = sorted(path for path in readers if path.endswith(".h"))
    if not headers:
        return []
    linked, changed = (
        list_linked_objects(kernels.patched.output_directory),
        set(context.get_coverage_analyzer(kernels).changed_objects),
    )
    selected = set(touched_objects)
    for header in headers:
        if readers[header] & linked and not readers[header] & selected:
            selected.add(min(readers[header] & linked & changed or readers[header] & linked))
    changed_readers = {name for header in headers for name in readers[header] & changed & linked}
    selected.update(sorted(changed_readers - selected)[:_MAX_CHANGED_READERS])
    return sorted(selected - set(touched_objects))
