"""Bisects a series or a git range for the patch that introduced one finding."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from kxlab.cache import Cache
from kxlab.context.job import Job, SeriesCommit
from kxlab.errors import InputError
from kxlab.model.events import EventHandler, ProgressEvent
from kxlab.model.findings import CheckResult, Finding
from kxlab.model.result import Result, Target
from kxlab.pipeline.request import Request
from kxlab.pipeline.run import plan_run
from kxlab.pipeline.target_runner import TargetRunner
from kxlab.source import history
from kxlab.source.history import Revision
from kxlab.source.resolution import ResolvedSources
from kxlab.source.store import Source


@dataclass(frozen=True)
class CandidatePatch:
    location: str  # its number in the series, or its commit
    subject: str


@dataclass(frozen=True)
class BisectionResult:
    target: str
    finding: Finding
    candidates: tuple[CandidatePatch, ...]  # several if the revisions between them had no result


def blame_finding(
    request: Request, cache: Cache, event_handler: EventHandler
) -> tuple[Result, BisectionResult | None]:
    """The result of the whole change, and the bisection of one finding if there is any."""
    with plan_run(request, cache, event_handler) as run:
        revisions = history.list_revisions(run.selection, run.runner.host.source_store)
        result = run.save_result(run.execute_jobs())
        failures = [
            (finding, job, target)
            for job, target in zip(run.jobs, result.targets, strict=True)
            for finding in target.findings
        ]
        if not failures:
            return result, None
        # A finding that needs no boot is the fastest to bisect.
        finding, job, target = min(failures, key=lambda failure: failure[0].kind.needs_boot)
        check = next(name for name in job.checks if _has_key(target.checks[name], finding.key))
        search = _FindingSearch(replace(job, checks=(check,)), finding, run.selection, run.runner)
        return result, BisectionResult(
            job.spec.id, finding, search.find_candidates(job.sources.base, revisions)
        )


def bisect_indices(count: int, is_bad: Callable[[int], bool | None]) -> range:
    """The indices that may be the first bad one, given that the last is bad.

    An index for which `is_bad` returns None is skipped.
    """
    good_index, bad_index, skipped = -1, count - 1, set[int]()
    while untested := [index for index in range(good_index + 1, bad_index) if index not in skipped]:
        index = untested[len(untested) // 2]
        if (bad_status := is_bad(index)) is None:
            skipped.add(index)
        elif bad_status:
            bad_index = index
        else:
            good_index = index
    return range(good_index + 1, bad_index + 1)


def has_finding(target: Target, key: str) -> bool | None:
    """Whether a step, run with one check, has the finding `key`. None if that is not known."""
    [result] = target.checks.values()
    # `series` gives a break that no commit has fixed yet the key of `compile`.
    unfixed_key = key.replace("series:", "compile:", 1) if key.startswith("series:") else key
    if _has_key(result, key) or _has_key(result, unfixed_key):
        return True
    # A failed build or a crash, which could hide the finding, leaves a missing result too.
    return None if result.missing_results else False


def _has_key(result: CheckResult, key: str) -> bool:
    return any(finding.key == key for finding in result.findings)


@dataclass(frozen=True)
class _FindingSearch:
    job: Job
    finding: Finding
    selection: ResolvedSources
    runner: TargetRunner

    def find_candidates(
        self, base: Source, revisions: Sequence[Revision]
    ) -> tuple[CandidatePatch, ...]:
        indices = bisect_indices(
            len(revisions), lambda index: self._is_bad(base, revisions[index], index)
        )
        if len(indices) == 1 and (
            branch_candidates := self._search_merged_branches(revisions[indices[0]].commit)
        ):
            return branch_candidates
        return tuple(
            CandidatePatch(
                f"commit {revisions[index].commit[:12]}"
                if revisions[index].commit
                else f"patch {index + 1} of {len(revisions)}",
                revisions[index].subject,
            )
            for index in indices
        )

    def _is_bad(self, base: Source, revision: Revision, index: int) -> bool | None:
        label = revision.commit[:12] or f"patch{index + 1}"
        try:
            source = revision.load_source()
        except InputError:  # a --prereq does not apply here
            bad_status = None
        else:
            earlier_commits = [commit for commit in self.job.series if commit.number <= index]
            is_fix = revision.is_fix and len(earlier_commits) == index
            last_commit = SeriesCommit(
                revision.subject, source, revision.commit, index + 1, revision.is_backport, is_fix
            )
            job = replace(self.job, series=(*earlier_commits, last_commit))
            target = self.runner.compare_revisions(job, base, source, label)
            bad_status = has_finding(target, self.finding.key)
        status = {True: "bad", False: "good", None: "without a result"}[bad_status]
        self.runner.event_handler(ProgressEvent(self.job.spec.id, f"{label} is {status}"))
        return bad_status

    def _search_merged_branches(self, commit: str) -> tuple[CandidatePatch, ...]:
        """The candidates on a branch that `commit` merges, if that branch alone has the finding."""
        repository, source_store = self.selection.repository, self.runner.host.source_store
        if not (commit and repository):
            return ()
        parent_number = 2
        while tip := repository.find_commit(f"{commit}^{parent_number}"):
            parent_number += 1
            branch_commits = repository.list_commits(f"{commit}^", tip, "--first-parent")
            if not (
                branch_commits and (fork := repository.find_commit(f"{branch_commits[0][0]}^"))
            ):
                continue
            try:
                base = history.load_commit_source(self.selection, fork, source_store)
            except InputError:
                continue
            branch = history.list_commit_revisions(self.selection, fork, tip, source_store)
            # The job's series is the first-parent line, of which the branch is no part.
            job = replace(self.job, series=())
            search = _FindingSearch(job, self.finding, self.selection, self.runner)
            if search._is_bad(base, branch[-1], 0):
                return search.find_candidates(base, branch)
        return ()
