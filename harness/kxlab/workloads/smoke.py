"""The boot plans of the smoke tests, the switch counts and the path counts."""

from collections.abc import Iterable

from msgspec.structs import replace

from kxlab.build.kernel_build import KernelBuild
from kxlab.guest import qemu
from kxlab.guest.plan import (
    MACHINE_STEP,
    SMOKE_STEPS,
    SWITCH_COUNT_STEPS,
    BootPlan,
    ExecutionMode,
    TestStep,
)

SMOKE_PLAN, COUNT_PLAN, PATH_PLAN = "smoke", "count", "paths"
PATH_STEP_PREFIX = "path."  # as in rootfs/guest/paths/path.h

# These keep allocator state and random numbers out of the path counts.
_PATH_PARAMETERS = (
    "slub_min_order=5",  # an operation seldom crosses from one slab to the next
    "slub_max_order=5",
    "norandmaps",
)


def create_smoke_plan(kernel: KernelBuild, append: str) -> BootPlan:
    """The smoke tests, on two CPUs wherever the machine and the kernel have them."""
    arch, config = kernel.configuration.arch, kernel.config
    cpus = min(2, arch.qemu.max_cpus) if config.get("SMP") == "y" else 1
    has_sync_core = arch.sync_core.supported and config.get("ARCH_HAS_MEMBARRIER_SYNC_CORE") == "y"
    tracing = {"retry": arch.code.retry, "firmware": arch.code.firmware}
    return BootPlan(
        SMOKE_PLAN,
        (MACHINE_STEP, *SMOKE_STEPS),
        cpus,
        qemu.select_execution_mode(kernel, cpus),
        plugin_options=tuple(f"{name}={value}" for name, value in tracing.items() if value),
        append=append,
        environment=frozendict(KXLAB_SYNC_CORE=str(int(has_sync_core))),
        # A larger kernel needs more memory, and prints nothing for longer while it starts.
        idle_timeout=15 + (kernel.vmlinux.stat().st_size >> 22),
        extra_memory=256 * (kernel.vmlinux.stat().st_size >> 25),
    )


def create_core_plans(kernel: KernelBuild, append: str) -> list[BootPlan]:
    """The first plan has the smoke tests and the last the switch counts. One may have both."""
    smoke = create_smoke_plan(kernel, append)
    if smoke.cpus == 1:
        return [replace(smoke, steps=(MACHINE_STEP, *SWITCH_COUNT_STEPS, *SMOKE_STEPS))]
    count = replace(
        smoke,
        name=COUNT_PLAN,
        steps=(MACHINE_STEP, *SWITCH_COUNT_STEPS),
        cpus=1,
        mode=ExecutionMode.COUNT,
    )
    # A slower CPU finishes timer calibration in fewer instructions, but a large kernel, or one
    # with a higher HZ, would then spend all its time in timer interrupts.
    if not smoke.extra_memory and kernel.config.get("HZ") == "100":
        smoke = replace(smoke, icount_shift=kernel.configuration.arch.qemu.smoke_shift)
    return [smoke, count]


def create_path_plan(kernel: KernelBuild, append: str, names: Iterable[str]) -> BootPlan:
    """The paths `names`, on one CPU."""
    parameters = *_PATH_PARAMETERS, kernel.configuration.arch.qemu.path_append, append
    return replace(
        create_smoke_plan(kernel, " ".join(filter(None, parameters))),
        name=PATH_PLAN,
        steps=(MACHINE_STEP, *(TestStep(PATH_STEP_PREFIX + name) for name in names)),
        cpus=1,
        mode=ExecutionMode.COUNT,
    )
