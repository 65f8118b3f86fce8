"""Boots a kernel to run generated programs, and continues after one that crashes it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from kxlab.build.kernel_build import KernelBuild
from kxlab.context.kernel_pair import BootEnvironment, KernelPair
from kxlab.context.target_context import TargetContext
from kxlab.guest import splats
from kxlab.guest.plan import MACHINE_STEP, BootPlan, ExecutionMode, TestStep
from kxlab.guest.session import BUILTIN_ROOTFS, BootArtifacts
from kxlab.model.base import Outcome, Record
from kxlab.model.records import Boot
from kxlab.workloads import smoke
from kxlab.workloads.syscall_programs.abi import Abi
from kxlab.workloads.syscall_programs.outcomes import split_outcomes

PROGRAMS_STEP = TestStep("programs")
# Freed and new slab objects hold a pattern, so that uninitialised bytes differ from zero.
_POISON_PARAMETER = "slub_debug=P"
NO_BLOCKS_OPTION, _SAMPLE_OPTION = "blocks=none", "blocks=sample"
_RANGE_MODULUS, _MAX_RANGE_COUNT = 1 << 28, 256  # as in harness/plugin/trace.c
_MAX_CRASH_COUNT = 3
_PROGRAM_NAME = re.compile(r"program-(\d{1,9})")

type EncodedPrograms = Mapping[int, bytes]  # by id, in the order in which they run


class Failure(Record, frozen=True):
    """A crash, a hang or a kernel report."""

    subject: str  # equal for two occurrences of the same failure
    program_id: int | None  # the program that was running, if one was
    batch: tuple[int, ...]  # the ids of the programs in that boot
    is_leak: bool = False


@dataclass
class ProgramRun:
    outcomes: dict[int, bytes] = field(default_factory=dict)  # by id; none after a crash
    boots: list[BootArtifacts] = field(default_factory=list)
    failures: list[Failure] = field(default_factory=list)


def create_program_plan(
    context: TargetContext, kernel: KernelBuild, disturbance: int = 0, *, traces_calls: bool = False
) -> BootPlan:
    """A `disturbance` above 0 changes what no program may depend on, each in its own way."""
    append = f"{context.job.options.append} {_POISON_PARAMETER}"
    plan = smoke.create_smoke_plan(kernel, append if disturbance else f"{append} norandmaps")
    return replace(
        plan,
        name=PROGRAMS_STEP.name,
        steps=(MACHINE_STEP, PROGRAMS_STEP) if traces_calls else (PROGRAMS_STEP,),
        cpus=1,
        mode=ExecutionMode.COUNT,
        icount_shift=plan.icount_shift + (0, 1, -1)[disturbance % 3],
        plugin_options=(*plan.plugin_options, _SAMPLE_OPTION if traces_calls else NO_BLOCKS_OPTION),
        environment=frozendict(
            KXLAB_DISTURBANCE=str(disturbance), KXLAB_MARK_CALLS=str(int(traces_calls))
        ),
        extra_memory=plan.extra_memory + 48 * disturbance,
    )


def add_programs(plan: BootPlan, programs: EncodedPrograms) -> BootPlan:
    return replace(plan, files=frozendict(programs=b"".join(programs.values())))


def run_programs(
    context: TargetContext, kernel: KernelBuild, plan: BootPlan, programs: EncodedPrograms, abi: Abi
) -> ProgramRun:
    environment = BootEnvironment(KernelPair(None, kernel), BUILTIN_ROOTFS, plan)
    run, remaining = ProgramRun(), dict(programs)
    for _ in range(_MAX_CRASH_COUNT):
        artifacts = context.run_guest(kernel, environment, add_programs(plan, remaining)).result()
        boot, outcomes = artifacts.boot, split_outcomes(artifacts.data_path.read_bytes(), abi)
        run.boots.append(artifacts)
        run.outcomes |= {key: outcome for key, outcome in outcomes.items() if key in remaining}
        unfinished = [key for key in remaining if key not in outcomes]
        crashed_id = unfinished[0] if unfinished and _has_started_programs(boot) else None
        run.failures += list_failures(boot, tuple(remaining), crashed_id)
        remaining = {key: remaining[key] for key in unfinished[1:]}
        if crashed_id is None or not remaining:
            break
    return run


def trace_programs(
    context: TargetContext, kernels: KernelPair, plan: BootPlan, programs: EncodedPrograms, abi: Abi
) -> ProgramRun:
    """Run `programs` on patched, and record which of the code around the change they execute."""

    def run_with_options(*options: str) -> ProgramRun:
        retained_options = (x for x in plan.plugin_options if not x.startswith("blocks="))
        traced_plan = replace(plan, plugin_options=(*retained_options, _SAMPLE_OPTION, *options))
        return run_programs(context, kernels.patched, traced_plan, programs, abi)

    analyzer = context.get_coverage_analyzer(kernels)
    symbols = context.load_symbols(kernels.patched)
    with context.host.job_server.acquire_interpreter_slot():
        ranges = analyzer.list_relevant_ranges(symbols)
    if 0 < len(ranges) <= _MAX_RANGE_COUNT:
        text = "+".join(f"{start:x}:{end - start:x}" for start, end in ranges)
        run = run_with_options(f"only={text}")
        if not any(symbols.compute_slide(x.boot.facts) % _RANGE_MODULUS for x in run.boots):
            return run
    return run_with_options()


def _has_started_programs(boot: Boot) -> bool:
    outcomes = (test.outcome for test in boot.tests if test.name == PROGRAMS_STEP.name)
    return next(outcomes, Outcome.NOT_RUN) is not Outcome.NOT_RUN


def list_failures(boot: Boot, batch: tuple[int, ...], crashed_id: int | None) -> list[Failure]:
    failures = []
    for problem in boot.problems:
        name = _PROGRAM_NAME.fullmatch(problem.test)
        program_id = int(name[1]) if name and int(name[1]) in batch else crashed_id
        subject = f"{problem.key} {problem.function}".strip()
        failures.append(Failure(subject, program_id, batch, splats.is_leak(problem.message)))
    if not failures and boot.outcome is not Outcome.PASS:
        failures.append(Failure(boot.outcome, crashed_id, batch))
    return failures
