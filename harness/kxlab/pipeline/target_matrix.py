"""Turns a request and the project's settings into targets, options and a policy."""

from collections.abc import Collection, Sequence
from itertools import product
from pathlib import Path

from msgspec.structs import replace

from kxlab import rootfs as roots
from kxlab.build import kconfig, toolchain
from kxlab.checks.object_targets import OBJECT_TARGET_NAME, plan_object_targets
from kxlab.config.architecture import get_arch, load_arches, parse_arches
from kxlab.config.settings import FILE_NAME, Settings, parse_geometry
from kxlab.errors import InputError
from kxlab.model.policy import Policy
from kxlab.model.spec import Fragment, TargetSpec
from kxlab.pipeline import check_selection
from kxlab.pipeline.request import Request
from kxlab.user_text import decode_user_text, read_user_file
from kxlab.workloads import benchmark_catalog
from kxlab.workloads.options import JobOptions

RUNNERS = ("qemu", "virtme-ng")
AUTO = "auto"
MAX_FILE_BYTES = 16 * 2**20


def plan_targets(request: Request, settings: Settings) -> list[TargetSpec]:
    """Every target, those of other shards too. For the profile auto, the candidates."""
    config = _read_fragment(request.config) if request.config else None
    arches = parse_arches(list(request.arch or settings.arch or ["all"]))
    compilers = [cc.lower() for cc in request.cc or settings.cc or ["gcc"]]
    profiles = request.profile or settings.profile or [kconfig.LEAN]
    # A gate has shards for the default architectures alone.
    allows_any_arch = not (request.arch or settings.arch or request.shard) and bool(request.profile)
    matrix_specs = [
        TargetSpec(arch.name, cc, profile, config=config)
        for arch, cc, profile in product(load_arches().values(), compilers, profiles)
        if arch in arches or (allows_any_arch and _is_auto(profile))
    ]
    arch_order = [arch.name for arch in (*arches, *load_arches().values())]
    matrix_specs.sort(key=lambda spec: arch_order.index(spec.arch))
    named_specs = [replace(spec, arch=get_arch(spec.arch).name) for spec in settings.targets]
    if request.cc or request.profile or request.config:
        named_specs = []
    elif named_specs and not settings.arch:
        matrix_specs = [
            s for s in matrix_specs if request.arch and all(s.arch != n.arch for n in named_specs)
        ]
    if request.arch:
        named_specs = [
            spec for spec in named_specs if any(spec.arch == arch.name for arch in arches)
        ]
    return list(
        {spec.id: spec for spec in map(_normalize_spec, matrix_specs + named_specs)}.values()
    )


def plan_objects(
    request: Request, settings: Settings, changed_paths: Collection[str]
) -> list[TargetSpec]:
    """The targets that only compile objects."""
    if not settings.allmodconfig:
        return []
    if any(spec.name == OBJECT_TARGET_NAME for spec in settings.targets):
        name = f"{OBJECT_TARGET_NAME}.all"  # a name in the settings cannot have a dot
    else:
        name = OBJECT_TARGET_NAME
    named_arches = [spec.arch for spec in settings.targets]
    limiting_arches = request.arch or settings.arch
    arches = parse_arches(list(limiting_arches or named_arches or ["all"]))
    compilers = list(dict.fromkeys(cc.lower() for cc in request.cc or settings.cc))
    return plan_object_targets(name, arches, compilers, () if limiting_arches else changed_paths)


def plan_from_settings(settings: Settings) -> list[TargetSpec]:
    """The targets of a run with no options. Raises InputError for any unknown name."""
    create_policy(Request(), settings)
    create_job_options(Request(), settings)
    check_selection.select_checks(Request(), settings)
    return plan_targets(Request(), settings)


def get_append_axis(request: Request) -> tuple[str, ...]:
    """The values of --append, or () if there are fewer than two distinct ones."""
    values = tuple(dict.fromkeys(" ".join(text.split()) for text in request.append))
    return values if len(values) > 1 else ()


def expand_appends(specs: Sequence[TargetSpec], request: Request) -> list[TargetSpec]:
    """Each of `specs` once per --append. The copies share a build configuration and kernels."""
    values = get_append_axis(request) or ("",)
    return [
        replace(spec, append=text) for spec in specs for text in (values if spec.boot else [""])
    ]


def _is_auto(profile: str) -> bool:
    return any(part.strip().lower() == AUTO for part in profile.split("+"))


def _normalize_spec(spec: TargetSpec) -> TargetSpec:
    toolchain.parse_compiler(spec.cc)
    explicit_parts = [part for part in spec.profile.split("+") if not _is_auto(part)]
    parts = (
        list(dict.fromkeys(kconfig.split_profile("+".join(explicit_parts))))
        if explicit_parts
        else []
    )
    auto = _is_auto(spec.profile)
    suffixes = ["config"] * bool(spec.config) + [AUTO] * auto
    profile = "+".join(parts) or kconfig.LEAN
    name = spec.name or ("+".join(parts + suffixes) if suffixes else "")
    return replace(spec, profile=profile, name=name, auto=auto)


def create_policy(request: Request, settings: Settings) -> Policy:
    budgets = (replace(b, arch=get_arch(b.arch).name) if b.arch else b for b in settings.budgets)
    required = request.require_coverage or settings.require_coverage
    acceptances = check_selection.parse_acceptances(request, settings)
    return Policy(tuple(budgets), request.accept_growth, required, frozendict(acceptances))


def create_job_options(request: Request, settings: Settings) -> JobOptions:
    if settings.rootfs and settings.rootfs not in roots.ROOTFS_NAMES:
        raise InputError(f"{FILE_NAME}: rootfs must be one of {', '.join(roots.ROOTFS_NAMES)}")
    rootfs = request.rootfs or settings.rootfs or "builtin"
    rootfs = (
        rootfs.lower() if rootfs.lower() in roots.ROOTFS_NAMES else str(Path(rootfs).absolute())
    )
    runner = (request.runner or settings.runner or "qemu").lower()
    if runner not in RUNNERS:
        raise InputError(f"unknown runner {runner!r}", f"Known: {', '.join(RUNNERS)}.")
    tests = {Path(name).name: _read_input_file(name) for name in request.tests}
    if len(tests) < len(set(request.tests)):
        raise InputError("two --test files have the same name")
    return JobOptions(
        append=" ".join(request.append or settings.append),
        root=roots.RootSpec(rootfs, request.packages, request.buildroot),
        runner=runner,
        accel=request.accel,
        tests=tests,
        kselftests=request.kselftests,
        kunit=request.kunit,
        benches=benchmark_catalog.load_benchmarks(
            request.benches, request.command, _read_input_file
        ),
        icache=parse_geometry(request.icache, "--icache") if request.icache else settings.icache,
        sandboxed=not request.unconfined,
        quick=request.quick,
    )


def _read_input_file(name: str) -> bytes:
    return read_user_file(name, MAX_FILE_BYTES)


def _read_fragment(name: str) -> Fragment:
    text = decode_user_text(_read_input_file(name), errors="replace")
    fragment = Fragment(Path(name).name, "\n".join(text.splitlines()))
    kconfig.validate_fragment(fragment)
    return fragment
