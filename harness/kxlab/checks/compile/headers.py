"""Checks that the touched headers still compile in module code, which vmlinux does not show."""

from concurrent.futures import Future

from kxlab.build import header_probes
from kxlab.build.kernel_build import KernelBuild
from kxlab.context.kernel_pair import KernelPair
from kxlab.context.target_context import TargetContext
from kxlab.model.base import Log
from kxlab.model.records import Diagnostic


def start_probes(
    context: TargetContext, base: KernelBuild, patched: KernelBuild
) -> Future[header_probes.ProbeFailure | None]:
    job, host = context.job, context.host
    paths = job.list_touched_files(host.source_store)
    names = [name for path in paths if (name := header_probes.get_include_name(path, job.arch))]

    def run_probes() -> header_probes.ProbeFailure | None:
        if not names:
            return None
        context.report_progress("checking headers in module code")
        with host.job_server.acquire_slot():
            failures = [
                *header_probes.check_headers(base, patched, host.builder, names),
                *header_probes.check_exports(patched, host.builder, job.hunks),
            ]
        return header_probes.merge_failures(failures) if failures else None

    return context.workspace.submit_task("header probes", run_probes)


def collect_errors(
    context: TargetContext, kernels: KernelPair
) -> tuple[tuple[Diagnostic, ...], Log]:
    failure = start_probes(context, kernels.reference, kernels.patched).result()
    if not failure:
        return (), Log()
    log_path = context.save_artifact("patched-headers.log", failure.text)
    return failure.errors, Log(log_path, replay=failure.replay)
