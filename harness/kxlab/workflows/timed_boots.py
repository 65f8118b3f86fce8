"""Times benchmarks under KVM, with exclusive use of the machine."""

import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from msgspec.structs import replace

from kxlab import process
from kxlab.analysis import timing_statistics
from kxlab.context.kernel_pair import BootEnvironment
from kxlab.context.target_context import TargetContext
from kxlab.errors import HostError, InputError
from kxlab.guest import kvm, pinning, qemu
from kxlab.guest.console import Console
from kxlab.guest.plan import BootPlan, ExecutionMode, TestStep
from kxlab.guest.session import create_qemu_launch
from kxlab.guest.watchdog import TerminationReason, run_emulator
from kxlab.model.base import Outcome, Sides
from kxlab.model.timing import DEFAULT_BOOTS, Platform, TimingResult

_IDENTIFY_STEP = TestStep("identify")


def time_benchmarks(
    context: TargetContext,
    environment: BootEnvironment,
    names: Sequence[str],
    boot_count: int = DEFAULT_BOOTS,
    *,
    job_count: int,
    emulate: bool = False,
) -> dict[str, TimingResult]:
    """Boot each side `boot_count` times, and evaluate the benchmarks in `names`.

    `environment.plan` holds the steps, CPUs, variables and timeout, as for counting; its mode and
    plugin are ignored, and KXLAB_TIMED=1 is added. `names` are those that the steps pass to
    bench(), timed_end() or timed_report(). A benchmark whose step skips is omitted, with a note on
    the target. `job_count` is `Request.jobs`, 0 for the default. The caller must hold no job slot.

    Raises HostError if a boot fails, or if KVM does not work and `emulate` is false. With `emulate`
    every verdict is NO_RESULT. The logs are saved in the target's log directory.
    """
    timing_statistics.validate_boot_count(boot_count)
    if environment.runner is not create_qemu_launch:
        raise InputError("a timing runs under plain QEMU", "Leave --runner out.")
    guest_runner, reference = context.host.guest_runner, environment.kernels.reference
    if not emulate and not kvm.is_usable(reference, environment.plan, guest_runner):
        raise HostError(
            f"no {context.job.arch.name} guest boots under KVM here, so nothing was timed",
            "`kxlab bench --export` writes a bundle to time on another machine.",
        )
    plan = create_timed_plan(
        environment.plan, ExecutionMode.EMULATE if emulate else ExecutionMode.KVM
    )
    host_cpus = pinning.select_host_cpus(plan.cpus)
    machines = {
        side: guest_runner.create_machine(kernel, plan, environment.root)
        for side, kernel in environment.kernels.list_sides()
    }
    samples: Sides[list[timing_statistics.Facts]] = Sides([], [])
    requested_names = list(names)
    context.report_progress("waiting for the machine to be idle")
    with _reserve_machine(context, job_count or os.process_cpu_count() or 1):
        for boot_number in range(1, 2 * boot_count + 1):
            side = timing_statistics.get_boot_side(boot_number)
            context.report_progress(f"timing {side}", f"boot {boot_number} of {2 * boot_count}")
            log_name = f"{side}-{plan.name}-timed-{boot_number}.log"
            console = _run_timed_boot(context, machines[side], host_cpus, log_name)
            if boot_number == 1:
                requested_names = _drop_skipped_benchmarks(context, console, requested_names)
            if not requested_names:
                break
            log_hint = f"log: {context.workspace.log_directory / log_name}"
            for name in requested_names:
                if not timing_statistics.has_sample(console.facts, name):
                    raise HostError(f"{side} gave no time for {name}", log_hint)
                reason = timing_statistics.describe_coarse_clock(console.facts, name)
                if reason and not emulate:
                    raise HostError(f"{side} did not time {name}: {reason}", log_hint)
            getattr(samples, side).append(console.facts)
    platform = Platform.EMULATION if emulate else Platform.KVM
    note = f"vCPUs pinned to host CPU {', '.join(map(str, host_cpus))}."
    return {
        name: timing_statistics.evaluate_timing(name, samples, platform, [note])
        for name in requested_names
    }


def create_timed_plan(plan: BootPlan, mode: ExecutionMode) -> BootPlan:
    return replace(
        plan,
        steps=(_IDENTIFY_STEP, *plan.steps),
        mode=mode,
        trace=False,
        environment=plan.environment | {"KXLAB_TIMED": "1"},
    )


def describe_boot_failure(console: Console) -> str:
    """The first kernel report or failed step in `console`, or "". Either invalidates the times."""
    failed = (f"{t.name}: {t.message}" for t in console.results if t.outcome is Outcome.FAIL)
    return next(iter([*(problem.message for problem in console.find_problems()), *failed]), "")


def _drop_skipped_benchmarks(
    context: TargetContext, console: Console, names: list[str]
) -> list[str]:
    """`names` without the benchmarks that were skipped in `console`."""
    skip_messages = [test.message for test in console.results if test.outcome is Outcome.SKIP]
    skipped_names = [
        name
        for name in names
        if skip_messages and not timing_statistics.has_sample(console.facts, name)
    ]
    if skipped_names:
        context.add_note(f"{', '.join(skipped_names)} not timed: {'; '.join(skip_messages)}")
    return [name for name in names if name not in skipped_names]


def _run_timed_boot(
    context: TargetContext, machine: qemu.VirtualMachine, host_cpus: list[int], log_name: str
) -> Console:
    plan = machine.plan
    with context.host.cache.create_scratch_directory() as scratch_directory:
        console = pinning.PinningConsole(
            [step.name for step in plan.steps], host_cpus, scratch_directory
        )
        emulator_run = run_emulator(
            [*machine.build_command(), *console.qemu_options], console, plan.idle_timeout
        )
    context.save_artifact(log_name, emulator_run.console_text + emulator_run.stderr)
    path = context.workspace.log_directory / log_name
    unfinished = (
        "the guest never finished"
        if emulator_run.termination_reason is not TerminationReason.FINISHED
        else ""
    )
    if reason := describe_boot_failure(console) or unfinished:
        raise HostError(
            f"a timed boot failed: {reason}",
            f"log: {path}\nreplay: {shlex.join(machine.build_command())}",
        )
    return console


@contextmanager
def _reserve_machine(context: TargetContext, token_count: int) -> Iterator[None]:
    """Acquire all `token_count` jobserver tokens. The lock stops two timings from deadlocking."""
    read_fd, write_fd = context.host.job_server.fds
    with context.host.cache.lock_for_creation("timings", "machine"), ExitStack() as held_tokens:
        while token_count:
            process.wait_for_descriptors([read_fd])
            with suppress(BlockingIOError):
                tokens = os.read(read_fd, token_count)
                held_tokens.callback(os.write, write_fd, tokens)
                token_count -= len(tokens)
        yield
