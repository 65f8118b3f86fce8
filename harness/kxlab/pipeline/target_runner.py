"""Runs the checks of one target on this machine: for its job, or for any other two revisions."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec
from msgspec.structs import replace

from kxlab import output, process
from kxlab.checks.registry import CHECKS
from kxlab.context.builds import TargetImpossible, TargetUnaffected
from kxlab.context.host_resources import HostResources
from kxlab.context.job import Job
from kxlab.context.target_context import TargetContext
from kxlab.context.target_workspace import TargetWorkspace
from kxlab.errors import KxlabError
from kxlab.evaluation.target_assembly import assemble_target
from kxlab.model.base import Sides
from kxlab.model.check_record import INCOMPLETE, CheckRecord
from kxlab.model.events import EventHandler, ProgressEvent
from kxlab.model.policy import Policy
from kxlab.model.result import Target
from kxlab.pipeline import result_cache
from kxlab.source.hunks import diff_sources
from kxlab.source.referenced_prose import mark_referenced_prose
from kxlab.source.store import Source


@dataclass(frozen=True)
class TargetRunner:
    host: HostResources
    policy: Policy
    event_handler: EventHandler
    output_directory: Path

    def open_workspace(self, job: Job) -> TargetWorkspace:
        return TargetWorkspace(job, self.host, self.event_handler, self.output_directory)

    def run_target(self, job: Job) -> Target:
        """Run the job's checks concurrently, so that one's boots overlap another's builds."""
        output.remove_logs(self.output_directory, job.directory_name)
        with self.open_workspace(job) as workspace:
            futures = {
                name: workspace.submit_task(("check", name), partial(_run_check, workspace, name))
                for name in job.checks
            }
            records = {name: process.wait_for_future(future) for name, future in futures.items()}
        return assemble_target(job, records, self.policy)

    def compare_revisions(self, job: Job, before: Source, after: Source, label: str) -> Target:
        """The job's target on two other trees. The name of its log directory ends in `label`.

        `job.series` must be the commits from `before` to `after`, or empty.
        """
        source_store = self.host.source_store
        changed_hunks = mark_referenced_prose(
            diff_sources(before, after, source_store), job.spec.fragments, after, source_store
        )
        job = replace(job, sources=Sides(before, after), hunks=changed_hunks, label=label)
        target = self.run_target(job)
        self.event_handler(ProgressEvent(job.directory_name, "done"))
        return target


def _run_check(workspace: TargetWorkspace, name: str) -> CheckRecord:
    if reason := workspace.job.impossible_reason:
        return CheckRecord(impossible=reason)
    context = TargetContext(workspace, name)
    usage, record = context.usage, CheckRecord()
    with context.catch_missing_result(INCOMPLETE):
        if cached := result_cache.load_cached_result(workspace, name):
            return cached
        try:
            evidence = CHECKS[name].collect_evidence(context)
        except TargetUnaffected as unaffected:
            record = CheckRecord(unaffected=True, coverage=(unaffected.coverage,))
        except TargetImpossible as error:
            return CheckRecord(impossible=str(error))
        else:
            record = CheckRecord(
                evidence=msgspec.json.decode(msgspec.json.encode(evidence)),
                provisional=any(
                    future.result().metadata.is_provisional for future in usage.kernels
                ),
                coverage=tuple(future.result() for future in usage.coverage),
            )
    record = replace(
        record,
        builds=usage.builds,
        boots=usage.boots,
        optional_plans=tuple(usage.optional_plans),
        notes=tuple(usage.notes),
        missing_results=tuple(usage.missing_results),
    )
    # A failure to cache `record`, such as a full disk, does not invalidate it.
    with suppress(KxlabError, OSError):
        result_cache.store_result(context, record)
    return record
