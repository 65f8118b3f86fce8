"""Saves a plan for the shards of a run, and loads it. A plan file is untrusted input."""

import re
from collections.abc import Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from kxlab.build import kconfig, toolchain
from kxlab.checks.registry import CHECKS
from kxlab.config.architecture import load_arches, load_compile_only_arches
from kxlab.config.settings import Settings
from kxlab.errors import InputError
from kxlab.model.base import Sides
from kxlab.model.plan import PlannedTarget, RunPlan
from kxlab.model.spec import TargetSpec
from kxlab.pipeline import planner, target_matrix
from kxlab.pipeline.request import Request
from kxlab.workloads.options import JobOptions

MAX_PLAN_BYTES = 64 << 20
_TARGET_ID = re.compile(r"\w[\w.+=-]{0,254}", re.ASCII)


def save_plan(plan: RunPlan, path: Path) -> None:
    """Raises InputError if `path` exists and is neither empty nor a plan."""
    try:
        if path.exists() and path.stat().st_size:
            read_plan(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(msgspec.json.format(msgspec.json.encode(plan), indent=1) + b"\n")
    except (OSError, InputError) as error:
        raise InputError(f"cannot write the plan to {path}: {error}") from error


def read_plan(path: Path) -> RunPlan:
    """Decode `path`. Use `load_plan` for a plan that is to be run."""
    try:
        with path.open("rb") as file:
            return msgspec.json.decode(file.read(MAX_PLAN_BYTES), type=RunPlan)
    except OSError as error:
        raise InputError(f"cannot read the plan {path}: {error.strerror}") from error
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InputError(f"{path} is not a kxlab plan: {error}") from error


def load_plan(
    request: Request, settings: Settings, options: JobOptions, revision_ids: Sides[str]
) -> RunPlan:
    """The plan in `request.plan`. Raises InputError unless it is valid for this run."""
    plan = read_plan(Path(request.plan))
    if plan.revision_ids != revision_ids:
        raise InputError(f"{request.plan} is the plan of another change")
    candidates = target_matrix.plan_targets(replace(request, shard=""), settings)
    if plan.options_id != planner.compute_options_id(request, settings, options, candidates):
        raise InputError(
            f"{request.plan} was computed with other options or another version of kxlab",
            "Give the plan and every shard the same options, apart from --shard and --out.",
        )
    target_ids = {target.spec.id for target in plan.targets}
    if not target_ids or len(target_ids) < len(plan.targets):
        raise InputError(f"{request.plan} has no target, or two with the same id")
    for target in plan.targets:
        try:
            _validate_target(target, candidates)
        except InputError as error:
            raise InputError(f"{request.plan}: target {target.spec.id!r}: {error}") from error
    return plan


def _validate_target(target: PlannedTarget, candidates: Sequence[TargetSpec]) -> None:
    spec = target.spec
    if not _TARGET_ID.fullmatch(spec.id):
        raise InputError("the id is not a valid directory name")
    known_arches = {*load_arches(), *(load_compile_only_arches() if spec.objects_only else ())}
    if spec.arch not in known_arches:
        raise InputError(f"unknown architecture {spec.arch!r}")
    if spec.peer_arches and spec.arch not in spec.peer_arches:
        raise InputError("its peer_arches lack its own architecture")
    if not target.checks or not CHECKS.keys() >= set(target.checks):
        raise InputError(f"checks must be one or more of {', '.join(CHECKS)}")
    # `defconfig` becomes an argument of make, and `fragments` are paths.
    allowed = [(each.defconfig, each.fragments) for each in (TargetSpec(spec.arch), *candidates)]
    if (spec.defconfig, spec.fragments) not in allowed:
        raise InputError("its defconfig and fragments are not those of a target in the settings")
    toolchain.parse_compiler(spec.cc)
    kconfig.split_profile(spec.profile)
    if spec.config:
        kconfig.validate_fragment(spec.config)
