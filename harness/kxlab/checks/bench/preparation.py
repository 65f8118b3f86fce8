"""Gets a requested benchmark its kernels, its root and its boot plan."""

from msgspec.structs import replace

from kxlab import rootfs
from kxlab.build import kconfig
from kxlab.build.kernel_build import KernelBuild
from kxlab.context import boots, builds
from kxlab.context.kernel_pair import BootEnvironment, KernelPair
from kxlab.context.target_context import TargetContext
from kxlab.errors import KxlabError
from kxlab.guest import programs
from kxlab.guest.plan import MACHINE_STEP, TestStep
from kxlab.model.base import Side
from kxlab.model.spec import Benchmark
from kxlab.workloads import requirements, switch_probe
from kxlab.workloads.options import get_idle_timeout

STEP_PREFIX = "bench:"
# A workload prints nothing while it is measured, and the cache model slows it.
_WORKLOAD_TIMEOUT_FACTOR = 5


class BaseUnavailable(KxlabError):
    """Base fails where patched does not. That is a fix, and leaves nothing to compare."""


def prepare_benchmark(context: TargetContext, benchmark: Benchmark) -> BootEnvironment:
    """The environment's plan has the CPUs for a timing."""
    job, host = context.job, context.host
    root_spec = requirements.get_benchmark_root(job.options, benchmark)
    if reason := rootfs.explain_unavailable(root_spec, job.arch):
        raise KxlabError(reason)
    kernels = _build_kernels(
        context, benchmark, kconfig.parse_config(rootfs.get_kernel_options(root_spec))
    )
    environment = boots.create_environment(context, kernels, root_spec)
    program, path = benchmark.text, f"benches/{benchmark.name}"
    idle_timeout = get_idle_timeout()
    if benchmark.is_c:
        program = programs.build_benchmark(
            job.arch, program, host.cache, host.job_server
        ).read_bytes()
    else:
        idle_timeout *= _WORKLOAD_TIMEOUT_FACTOR
    kernel_cpus = int(kernels.reference.config.get("NR_CPUS", "1"))
    plan = replace(
        environment.plan,
        name=f"bench-{benchmark.name}",
        steps=(
            MACHINE_STEP,
            TestStep(STEP_PREFIX + benchmark.name, f"/kxlab/{path}", is_user_test=True),
        ),
        cpus=min(benchmark.cpus, job.arch.qemu.max_cpus, kernel_cpus),
        environment=frozendict(KXLAB_BENCH=benchmark.name, KXLAB_UNIT=benchmark.unit),
        files=frozendict({path: program}),
        idle_timeout=max(environment.plan.idle_timeout, idle_timeout),
        extra_memory=environment.plan.extra_memory + benchmark.memory,
    )
    return BootEnvironment(kernels, environment.root, plan)


def _build_kernels(
    context: TargetContext, benchmark: Benchmark, root_options: kconfig.Options
) -> KernelPair:
    kernels, options = builds.build_kernels(context), ""
    required = root_options | benchmark.config
    if any(
        kconfig.find_unmet_options(required, kernel.config) for _, kernel in kernels.list_sides()
    ):
        options = requirements.get_benchmark_options(context.job.options, benchmark)
        for _, source in context.job.sources.items():
            config = context.resolve_config(source, options).result()
            if config and (dropped := kconfig.find_unmet_options(benchmark.config, config)):
                raise KxlabError(f"it needs {', '.join(dropped)}, which this config does not allow")
        kernels = builds.build_kernels(context, options)
    if not kernels.base:
        raise BaseUnavailable("base does not build with its options")
    if not benchmark.probe:
        return kernels

    def build_with_probe(side: Side, kernel: KernelBuild) -> KernelBuild:
        source = switch_probe.add_probe(
            kernel.source, benchmark.probe, context.job.arch, context.host.source_store
        )
        probed = context.build_kernel(source, options, f"{side} with the probe").result()
        if not probed.ok:
            log_path = context.save_artifact(
                f"{side}-probe-build.log", probed.entry_directory / "build.log"
            )
            error = next(
                (error.message for error in probed.metadata.build.errors), "the build failed"
            )
            raise KxlabError(
                f"{side} does not build with the probe: {error}", f"The log is {log_path}."
            )
        return probed

    return KernelPair(
        build_with_probe("base", kernels.base), build_with_probe("patched", kernels.patched)
    )
