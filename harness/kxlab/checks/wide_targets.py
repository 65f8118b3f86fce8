"""The targets whose kernels have the system calls that the lean ones lack.

Their configs are fixed, so that their bases stay cached whatever the patch is.
"""

from msgspec.structs import replace

from kxlab.checks.protocol import PlanningContext
from kxlab.config.architecture import get_arch
from kxlab.model.spec import TargetSpec

WIDE_PROFILE = "wide"
SANITIZER_PROFILE = "wide+sanitize"


def select_wide_targets(context: PlanningContext) -> list[TargetSpec]:
    """One for each booted architecture that is wide by default, or that has the sanitizers."""
    sanitizer = select_sanitizer_target(context)
    return [
        _create_spec(context, spec, WIDE_PROFILE)
        for arch, spec in _get_booted_specs(context).items()
        if get_arch(arch).wide or (sanitizer and arch == sanitizer.arch)
    ]


def select_sanitizer_target(context: PlanningContext) -> TargetSpec | None:
    """On the first booted architecture whose directory the change touches, or else the first."""
    specs = sorted(_get_booted_specs(context).values(), key=lambda x: get_arch(x.arch).order)
    for spec in specs:
        directory = f"arch/{get_arch(spec.arch).kernel.source}/"
        if any(path.startswith(directory) for path in context.changed_paths):
            return _create_spec(context, spec, SANITIZER_PROFILE)
    return _create_spec(context, specs[0], SANITIZER_PROFILE) if specs else None


def _get_booted_specs(context: PlanningContext) -> dict[str, TargetSpec]:
    """Each architecture's first booted target."""
    specs: dict[str, TargetSpec] = {}
    for spec in context.targets:
        if spec.boot:
            specs.setdefault(spec.arch, spec)
    return specs


def _create_spec(context: PlanningContext, booted: TargetSpec, profile: str) -> TargetSpec:
    spec = TargetSpec(booted.arch, booted.cc, profile, append=booted.append)
    if any(other.id == spec.id and other != spec for other in context.targets):
        return replace(spec, name=f"{profile}.fixed")  # a name in the settings cannot have a dot
    return spec
