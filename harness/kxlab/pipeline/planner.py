"""Turns a request into a plan, and the plan into jobs. Nothing is built."""

import math
from collections.abc import Callable, Collection, Sequence
from importlib.metadata import version

from msgspec.structs import replace

from kxlab import rootfs
from kxlab.build.config_selection.selector import SelectedTargets, select_targets
from kxlab.cache import compute_digest
from kxlab.checks.bench import BenchCheck
from kxlab.checks.compile import CompileCheck
from kxlab.checks.protocol import PlanningContext
from kxlab.checks.registry import CHECKS
from kxlab.checks.series import SeriesCheck
from kxlab.checks.syscalls import SyscallsCheck
from kxlab.config.architecture import get_arch
from kxlab.config.settings import Settings
from kxlab.context.host_resources import HostResources
from kxlab.context.job import Job, SeriesCommit
from kxlab.errors import InputError
from kxlab.model.base import Sides
from kxlab.model.plan import PlannedTarget, RunPlan
from kxlab.model.spec import TargetSpec
from kxlab.pipeline import check_selection, target_matrix
from kxlab.pipeline.request import Request
from kxlab.source import history
from kxlab.source.effective_settings import apply_settings
from kxlab.source.patches.files import MAX_PATCHES
from kxlab.source.resolution import ResolvedSources, resolve_sources
from kxlab.workloads import requirements
from kxlab.workloads.options import JobOptions

MAX_SAMPLED_COMMITS = 200
_SERIES_CHECKS = {SeriesCheck.name, CompileCheck.name, BenchCheck.name, SyscallsCheck.name}


def select_sources(request: Request, host: HostResources) -> tuple[ResolvedSources, Settings]:
    """The two sides, and base's settings: a patch cannot change its own budget."""
    selection = resolve_sources(request.source_options, host.source_store, host.clean_tree)
    return apply_settings(
        selection, target_matrix.plan_from_settings, host.source_store, request.bisect
    )


def get_revision_ids(request: Request, selection: ResolvedSources) -> Sides[str]:
    """The commits if they alone define both sides, since those are known without an import."""
    change = selection.change
    if request.head and change.base_commit and not request.prereqs:
        return Sides(change.base_commit, selection.head)
    return Sides(change.base_id, change.patched_id)


def compute_options_id(
    request: Request, settings: Settings, options: JobOptions, candidates: Sequence[TargetSpec]
) -> str:
    return compute_digest(
        version("kxlab"),
        target_matrix.expand_appends(candidates, request),
        target_matrix.plan_objects(request, settings, ()),
        check_selection.select_checks(request, settings),
        check_selection.list_requested_checks(request, settings),
        (options.tests, options.kselftests, options.kunit, options.benches),
    )


def compute_plan(
    request: Request,
    settings: Settings,
    options: JobOptions,
    host: HostResources,
    revision_ids: Sides[str],
    changed_paths: Collection[str],
    load_selection: Callable[[], ResolvedSources],
    *,
    resolve_auto: bool = True,
) -> RunPlan:
    """Every target, those of other shards too.

    Only an `auto` profile needs compilers. If `resolve_auto` is false, its candidates stay in the
    plan, which then cannot be run.
    """
    selected = check_selection.select_checks(request, settings)
    candidates = target_matrix.plan_targets(request, settings)
    selected_targets = SelectedTargets(tuple(candidates), ())
    if resolve_auto and any(spec.auto for spec in candidates):
        selection = load_selection()
        selected_targets = select_targets(
            candidates,
            selection.change.hunks,
            selection.sources.patched,
            host.builder,
            host.create_build_configuration,
        )
    context = PlanningContext(
        target_matrix.expand_appends(selected_targets.specs, request),
        lambda: load_selection().change,
        options,
        check_selection.list_requested_checks(request, settings),
        selected,
        target_matrix.plan_objects(request, settings, changed_paths),
        changed_paths,
        has_chosen_config=bool(request.profile or request.config),
    )
    specs_by_check = {name: check.select_targets(context) for name, check in CHECKS.items()}
    checks_by_spec: dict[TargetSpec, list[str]] = {spec: [] for spec in context.targets}
    for name in selected:
        for spec in specs_by_check[name]:
            checks_by_spec.setdefault(spec, []).append(name)
    targets = tuple(
        PlannedTarget(spec, tuple(names), is_implicit=spec not in context.targets)
        for spec, names in checks_by_spec.items()
        if names
    )
    if not targets:
        raise InputError(f"the checks {', '.join(selected)} have nothing to run on these targets")
    return RunPlan(
        revision_ids=revision_ids,
        options_id=compute_options_id(request, settings, options, candidates),
        targets=targets,
        skipped_checks=tuple(
            n for n, specs in specs_by_check.items() if specs and n not in selected
        ),
        uncovered_hunks=selected_targets.uncovered_hunks,
    )


def create_jobs(
    plan: RunPlan,
    request: Request,
    selection: ResolvedSources,
    options: JobOptions,
    host: HostResources,
) -> list[Job]:
    """The jobs of the request's shard. Raises InputError for one that cannot run."""
    shard = get_arch(request.shard).name if request.shard else ""
    check_names = {name for target in plan.targets for name in target.checks}
    needs_series = request.each_patch or check_names & _SERIES_CHECKS
    series = _load_series(selection, host, request.each_patch) if needs_series else ()
    jobs = []
    for target in (target for target in plan.targets if shard in ("", target.spec.shard)):
        spec = target.spec
        append = spec.append if target_matrix.get_append_axis(request) else options.append
        job_options = replace(options, append=append)
        if target.is_implicit and spec.boot:
            job_options = replace(job_options, benches=(), tests={}, kselftests=(), kunit=())
        job = Job(
            spec,
            selection.sources,
            selection.change.hunks,
            job_options,
            target.checks,
            series,
            request.each_patch,
            is_implicit=target.is_implicit,
        )
        for path in spec.fragments:
            if not any(
                host.source_store.get_file(source, path) for _, source in job.sources.items()
            ):
                raise InputError(f"target {spec.id} names {path}, which the tree lacks")
        if spec.boot:
            requirements.validate_options(options, job.arch)
            rootfs.check_packages(options.root, job.arch, host.cache)
            job.get_userland_options(host.source_store)
        jobs.append(job)
    return jobs


def _load_series(
    selection: ResolvedSources, host: HostResources, needs_all: bool
) -> tuple[SeriesCommit, ...]:
    """Without `needs_all`, a long series is sampled, and a commit that cannot load is left out."""
    revisions = history.list_revisions(selection, host.source_store)
    if needs_all and len(revisions) > MAX_PATCHES:
        raise InputError(
            f"a series may have at most {MAX_PATCHES:,} commits, and this has {len(revisions):,}",
            "`kxlab blame` bisects a range of any length.",
        )
    stride = 1 if needs_all else math.ceil(len(revisions) / MAX_SAMPLED_COMMITS)
    commits: list[SeriesCommit] = []
    for number, revision in enumerate(revisions, 1):
        if (len(revisions) - number) % stride:
            continue
        try:
            source = revision.load_source()
        except InputError as error:
            if not needs_all:
                continue
            location = f'at {revision.commit[:12]} ("{revision.subject}")'
            raise InputError(f"{location}, {error.format_message()}") from error
        skipped = revisions[commits[-1].number if commits else 0 : number - 1]
        commits.append(
            SeriesCommit(
                revision.subject,
                source,
                revision.commit,
                number,
                revision.is_backport,
                is_fix=all(x.is_fix for x in (*skipped, revision)),
                skips_only_backports=bool(skipped) and all(x.is_backport for x in skipped),
            )
        )
    return tuple(commits)
