"""Builds both sides of a target for a check that compares them."""

from functools import partial

from msgspec.structs import replace

from kxlab.analysis import coverage
from kxlab.build import kconfig, option_tools
from kxlab.build.kernel_build import KernelBuild
from kxlab.cache import compute_digest
from kxlab.context.kernel_pair import KernelPair
from kxlab.context.target_context import CheckBlocked, TargetContext
from kxlab.context.unaffected import prove_unaffected
from kxlab.model.base import Log, Outcome, Sides
from kxlab.model.check_record import MAIN_VARIANT
from kxlab.model.measures import Coverage
from kxlab.model.records import Build


class TargetUnaffected(Exception):
    """The target's build reads nothing that the patch touches."""

    def __init__(self, hunk_coverage: tuple[Coverage, ...] = ()) -> None:
        self.coverage = hunk_coverage  # includes the options that would build each hunk


class TargetImpossible(Exception):
    """The target's profile needs an option that this kernel does not offer."""


def build_base(context: TargetContext) -> KernelBuild:
    """Base's build, failed or not. Raises TargetUnaffected or TargetImpossible."""
    job, host = context.job, context.host
    if job.changes_only_prose:
        raise TargetUnaffected
    context.usage.uses_toolchain = True
    context.workspace.submit_task("proof", partial(_require_possibly_affected, context)).result()
    base = context.build_kernel(job.sources.base).result()
    if base.metadata.build.outcome is Outcome.SKIP:
        missing_options = (
            name
            for name in base.configuration.kconfig_request.required_options
            if base.config.get(name) != "y"
        )
        options = ", ".join(f"CONFIG_{name}" for name in missing_options)
        raise TargetImpossible(f"this kernel does not offer {options} here")
    context.usage.builds.setdefault(
        MAIN_VARIANT, Sides(describe_build(context, base, "base"), None)
    )

    def require_affected() -> None:
        if (
            base.ok
            and _may_skip_target(context)
            and not host.builder.is_affected_by(base, job.sources.patched)
        ):
            raise _create_unaffected_error(context, base.config)

    context.workspace.submit_task("affected", require_affected).result()
    return base


def _require_possibly_affected(context: TargetContext) -> None:
    """Raises TargetUnaffected where that saves a build of base. A cached one is more precise."""
    job, host = context.job, context.host
    configuration = host.create_build_configuration(job.spec, job.sources.base)
    if not _may_skip_target(context) or host.builder.get_cached_build(
        configuration, job.sources.base
    ):
        return
    if config := prove_unaffected(context):
        raise _create_unaffected_error(context, config)


def _may_skip_target(context: TargetContext) -> bool:
    job, host = context.job, context.host
    # The patch may be to a test, or to code that only a test's options build. A benchmark's
    # figures were asked for in any case.
    if job.get_userland_options(host.source_store) or (job.spec.boot and job.options.benches):
        return False
    base, patched = (host.create_build_configuration(job.spec, x) for _, x in job.sources.items())
    return base.key == patched.key


def _create_unaffected_error(context: TargetContext, config: kconfig.Options) -> TargetUnaffected:
    job = context.job
    read_file = partial(context.host.source_store.read_text, job.sources.patched)
    return TargetUnaffected(
        coverage.get_unaffected_coverage(job.hunks, job.arch, config, read_file)
    )


def build_kernels(context: TargetContext, options: str = "") -> KernelPair:
    """Both sides, plus the Kconfig fragment `options`. Raises CheckBlocked if patched fails."""
    build_base(context)
    variant = f"userland-{compute_digest(options)[:6]}" if options else MAIN_VARIANT
    suffix = f"-{variant}" if options else ""
    kernels, builds = {}, {}
    for side, source in context.job.sources.items():
        description = f"{side} with further options" if options else side
        kernels[side] = context.build_kernel(source, options, description).result()
        builds[side] = describe_build(context, kernels[side], side + suffix)
    context.usage.builds[variant] = Sides(builds["base"], builds["patched"])
    if not kernels["patched"].ok:
        raise CheckBlocked("patched does not build")
    return KernelPair(kernels["base"] if kernels["base"].ok else None, kernels["patched"])


def describe_build(context: TargetContext, kernel: KernelBuild, name: str) -> Build:
    """The build's record, with its log and config saved as NAME-build.log and NAME.config."""
    build, config_file = kernel.metadata.build, kernel.output_directory / ".config"
    log_path = context.save_artifact(f"{name}-build.log", kernel.entry_directory / "build.log")
    replay = ""
    if config_file.exists():
        context.save_artifact(f"{name}.config", config_file)
        request = kernel.configuration.kconfig_request
        for message in option_tools.explain_dropped_options(request, kernel.config):
            context.add_note(message)
        replay = kernel.configuration.format_replay_command(
            context.host.source_store.get_overlay(kernel.source),
            context.workspace.log_directory / f"{name}.config",
            kernel.metadata.make_targets,
        )
    return replace(
        build,
        log=Log(log_path, build.log.text, replay),
        output_directory=str(kernel.output_directory),
    )
