"""Runs the checks that generate programs, on the distribution's kernel."""

from contextlib import contextmanager

from kxlab.cache import Cache
from kxlab.config.architecture import get_arch
from kxlab.context.host_resources import open_host_resources
from kxlab.context.job import Job
from kxlab.context.target_context import TargetContext
from kxlab.context.target_workspace import TargetWorkspace
from kxlab.model.spec import TargetSpec
from kxlab.source.resolution import SourceOptions, resolve_sources
from kxlab.workloads.options import JobOptions
from support import kernels


def run_checks(directory, *edits, checks="syscalls", arches="x86_64"):
    return kernels.run_with_edits(directory, *edits, options=["--check", checks, "--arch", arches])


@contextmanager
def open_context(directory, arch, *edits):
    """The context of `syscalls` for the target on which a default run checks `arch`."""
    is_wide = get_arch(arch).wide
    patch = kernels.write_patch(directory / "change.patch", *edits)
    options = SourceOptions(patches=(str(patch),))
    with Cache() as cache, open_host_resources(cache) as host:
        resolved = resolve_sources(options, host.source_store, None)
        spec = TargetSpec(arch, profile="wide" if is_wide else "lean")
        job = Job(spec, resolved.sources, resolved.change.hunks, JobOptions())
        with TargetWorkspace(job, host, lambda _: None, directory) as workspace:
            yield TargetContext(workspace, "syscalls")
