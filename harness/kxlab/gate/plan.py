"""Computes the gate's plan, its shards, and the cache key that each shard restores."""

from collections.abc import Collection, Sequence
from functools import cache, partial

import msgspec

from kxlab.cache import Cache
from kxlab.config.architecture import get_arch
from kxlab.context.host_resources import open_host_resources
from kxlab.gate import cache_archives
from kxlab.gate.checkout import Checkout
from kxlab.gate.revisions import resolve_base, resolve_head
from kxlab.model.base import Sides
from kxlab.model.plan import RunPlan
from kxlab.model.spec import TargetSpec
from kxlab.pipeline import plan_file, planner, target_matrix
from kxlab.pipeline.request import Request
from kxlab.source.effective_settings import FileReader, load_settings


def create_request(checkout: Checkout, base: str, shard: str, plan_path: str) -> Request:
    """The request that compares HEAD with `base`, whose commits are fetched if necessary."""
    base = resolve_base(checkout, base)
    checkout.fetch_submodules(base)
    head = resolve_head(checkout, base)
    return Request(tree=str(checkout.tree), base=base, head=head, shard=shard, plan=plan_path)


def get_plan(
    checkout: Checkout,
    request: Request,
    *,
    resolve_auto: bool = False,
    assumed_paths: Collection[str] = (),
) -> RunPlan:
    """Load `request.plan`, or else compute the plan. The trees are imported only on demand.

    `assumed_paths` count as changed, besides those that the request changes.
    """
    commits = Sides(request.base, request.head)
    readers = Sides[FileReader](
        *(partial(checkout.read_file, commit) for _, commit in commits.items())
    )
    settings = load_settings(readers, target_matrix.plan_from_settings).settings
    options = target_matrix.create_job_options(request, settings)
    if request.plan:
        return plan_file.load_plan(request, settings, options, commits)
    with Cache() as host_cache, open_host_resources(host_cache) as host:
        load_selection = cache(lambda: planner.select_sources(request, host)[0])
        return planner.compute_plan(
            request,
            settings,
            options,
            host,
            commits,
            [*checkout.list_changed_paths(request.base), *assumed_paths],
            load_selection,
            resolve_auto=resolve_auto,
        )


def list_shard_targets(plan: RunPlan, shard: str) -> list[TargetSpec]:
    """Return the targets of architecture `shard`, or all targets if `shard` is empty."""
    return [t.spec for t in plan.targets if not shard or t.spec.shard == get_arch(shard).name]


def compute_step_outputs(plan: RunPlan, shard: str) -> dict[str, str]:
    specs, commits = list_shard_targets(plan, shard), plan.revision_ids
    shards = list(dict.fromkeys(spec.shard for spec in specs))
    return {
        "base": commits.base,
        "head": commits.patched,
        "toolchains": _format_toolchains(specs),
        # Resolving the profile `auto` needs these in the plan job.
        "auto-toolchains": _format_toolchains([spec for spec in specs if spec.auto]),
        "shards": msgspec.json.encode(shards).decode(),
        **cache_archives.compute_keys("+".join(shards), commits),
    }


def _format_toolchains(specs: Sequence[TargetSpec]) -> str:
    """The arguments with which `just setup` installs every compiler of `specs`."""
    shards = [spec.shard for spec in specs]
    included_arches = {name for shard in shards for name in get_arch(shard).compile_with}
    arches = [spec.arch for spec in specs if spec.arch not in included_arches]
    # Set-up installs the newest clang for an architecture whose objects always need one.
    compilers = [
        spec.cc
        for spec in specs
        if not spec.cc.startswith("gcc") and spec.cc not in get_arch(spec.shard).compile_compilers
    ]
    return " ".join(dict.fromkeys([*shards, *arches, *compilers]))
