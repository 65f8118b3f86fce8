"""Merges the shards of one run into one result, and only then decides the verdict."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from kxlab.checks.registry import CHECKS
from kxlab.errors import InputError
from kxlab.evaluation.acceptance import apply_acceptances
from kxlab.evaluation.verdict import evaluate_run
from kxlab.model.change import Change
from kxlab.model.findings import RUN, MissingResult, create_missing_result
from kxlab.model.policy import Policy
from kxlab.model.result import Result, Target


def merge_shards(
    shards: Mapping[str, Result],
    shard_errors: Sequence[MissingResult] = (),
    accept_growth: str = "",
    acceptances: Mapping[str, str] = frozendict(),
) -> Result:
    """One evaluated result from `shards`, which is keyed by name.

    `shard_errors` say why other shards could not be read. `accept_growth` is a maintainer's reason
    for accepting growth, and `acceptances` has further reasons by key.
    """
    if not shards:
        no_shards = create_missing_result(RUN, "shards", "no shard left a result")
        return create_unjudged_result(shard_errors or [no_shards], acceptances)
    _check_same_run(shards)
    first = next(iter(shards.values()))
    targets = _collect_targets(shards)
    target_ids = dict.fromkeys([*first.planned, *targets])
    policy = replace(
        first.policy,
        accept_growth=accept_growth or first.policy.accept_growth,
        acceptances=frozendict({**acceptances, **first.policy.acceptances}),
    )
    ordered = tuple(targets[name] for name in target_ids if name in targets)
    return evaluate_run(replace(first, policy=policy, targets=ordered), shard_errors)


def create_unjudged_result(
    missing_results: Sequence[MissingResult], acceptances: Mapping[str, str] = frozendict()
) -> Result:
    """A placeholder for a run that produced no result."""
    policy = Policy(acceptances=frozendict(acceptances))
    partition = apply_acceptances((), missing_results, policy)
    return Result(
        verdict=partition.verdict,
        summary="there is no result to judge",
        change=Change("unknown", "", ""),
        policy=policy,
        **vars(partition),
    )


def _get_run_identity(result: Result) -> dict[str, object]:
    change = result.change
    return {
        "versions of kxlab": result.kxlab,
        "changes": (change.base_id, change.patched_id, change.hunks),
        "policies": result.policy,
        "lists of targets": sorted(result.planned),
        "lists of checks": (result.checks, result.skipped_checks),
    }


def _check_same_run(shards: Mapping[str, Result]) -> None:
    (first_name, first), *others = shards.items()
    if unknown := set(first.checks) - CHECKS.keys():
        raise InputError(f"{first_name} has the unknown check {min(unknown)!r}", "Upgrade kxlab.")
    expected = _get_run_identity(first)
    for name, shard in others:
        for description, value in _get_run_identity(shard).items():
            if value != expected[description]:
                raise InputError(
                    f"{first_name} and {name} are of different {description}",
                    "Give every shard the same options, apart from --shard and --out.",
                )


def _collect_targets(shards: Mapping[str, Result]) -> dict[str, Target]:
    targets: dict[str, Target] = {}
    origins: dict[str, str] = {}
    for name, shard in shards.items():
        for target in shard.targets:
            # Choosing one of two attempts could hide the one that failed.
            if target.id in targets:
                raise InputError(
                    f"{target.id} is in both {origins[target.id]} and {name}",
                    "Name one result for each target.",
                )
            targets[target.id], origins[target.id] = target, name
    return targets
