"""Runs a plan on a kernel. After a crash, the remaining tests continue in a new boot."""

import shlex
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import msgspec
from msgspec.structs import replace

from kxlab import process
from kxlab.build.kernel_build import KernelBuild
from kxlab.cache import Cache, compute_digest, compute_directory_digest
from kxlab.guest import programs, qemu, splats, tap
from kxlab.guest.console import Console
from kxlab.guest.plan import BootPlan, ExecutionMode, TestStep
from kxlab.guest.trace import Trace
from kxlab.guest.watchdog import MAX_CONSOLE_BYTES, EmulatorResult, TerminationReason, run_emulator
from kxlab.model.base import Log, Outcome
from kxlab.model.records import Boot, Diagnostic, TestResult
from kxlab.rootfs import RootFilesystem

BUILTIN_ROOTFS = RootFilesystem("builtin", "builtin")

# After this many consecutive boots without a test result, the remaining tests are not run.
_MAX_BOOTS_WITHOUT_RESULT = 2
_MAX_LOG_CHARACTERS = 30_000


@dataclass(frozen=True)
class LaunchCommand:
    """The command that starts an emulator, whose standard output is the kernel's console."""

    command: list[str]
    replay: str
    runner: str
    env: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class LaunchParameters:
    """The inputs from which a `LaunchFactory` creates a `LaunchCommand`."""

    kernel: KernelBuild
    plan: BootPlan
    rootfs: RootFilesystem
    files: Mapping[str, bytes]  # the contents of /kxlab, including init and the plan file
    plugin_arguments: list[str]  # QEMU options that load the plugin
    scratch_directory: Path
    cache: Cache


LaunchFactory = Callable[[LaunchParameters], LaunchCommand]


@dataclass(frozen=True)
class ProblemOrigin:
    """The boot in which a problem first occurred."""

    kernel_key: str
    plan: BootPlan  # without the steps that ran before an earlier crash
    rootfs: RootFilesystem


@dataclass(frozen=True)
class BootArtifacts:
    boot: Boot
    directory: Path
    origins: Mapping[object, ProblemOrigin] = frozendict()  # by `Diagnostic.site`

    @property
    def log_path(self) -> Path:
        return self.directory / "console.log"

    @property
    def data_path(self) -> Path:
        """What the guest sent with emit_data(). It exists only if the plugin was loaded."""
        return self.directory / "data"

    @property
    def trace_paths(self) -> list[Path]:
        return sorted(self.directory.glob("trace.*"))

    @cached_property
    def parsed_traces(self) -> list[Trace]:
        return [Trace(file) for file in self.trace_paths]

    def read_output(self, step_name: str) -> bytes:
        """The complete output of the step `step_name`."""
        outputs = msgspec.msgpack.decode((self.directory / "outputs").read_bytes())
        return bytes(outputs.get(step_name, b""))


def _create_machine(
    kernel: KernelBuild,
    plan: BootPlan,
    rootfs: RootFilesystem,
    files: Mapping[str, bytes],
    cache: Cache,
) -> qemu.VirtualMachine:
    arch, archive = kernel.configuration.arch, programs.build_initramfs(files, rootfs.cpio, cache)
    park_stub = programs.build_park_stub(arch, plan, cache)
    return qemu.VirtualMachine(arch, plan, kernel.image, archive, kernel.dtb, park_stub)


def create_qemu_launch(parameters: LaunchParameters) -> LaunchCommand:
    machine = _create_machine(
        parameters.kernel, parameters.plan, parameters.rootfs, parameters.files, parameters.cache
    )
    command = machine.build_command()
    return LaunchCommand(
        [*command, *parameters.plugin_arguments],
        shlex.join(command),
        qemu.get_display_name(machine.arch),
    )


class GuestRunner:
    def __init__(self, cache: Cache, job_server: process.JobServer, exit_stack: ExitStack) -> None:
        self.cache, self.job_server = cache, job_server
        self._exit_stack = exit_stack  # owns the directories of failed boots, which are not cached
        self.source_digest = compute_directory_digest(
            Path(__file__).parent, programs.GUEST_SOURCE_DIRECTORY, programs.PLUGIN_SOURCE_DIRECTORY
        )

    def run_plan(
        self,
        kernel: KernelBuild,
        plan: BootPlan,
        rootfs: RootFilesystem = BUILTIN_ROOTFS,
        attempt: int = 0,
        runner: LaunchFactory = create_qemu_launch,
    ) -> BootArtifacts:
        """Run `plan` on `kernel`. A passing result is cached for each value of `attempt`."""
        arch = kernel.configuration.arch
        init = programs.build_init(arch, self.cache, self.job_server)
        emulator = arch.qemu, qemu.get_version(arch.qemu.program)
        build_key = kernel.metadata.equivalent_build_key or kernel.key
        key = compute_digest(
            self.source_digest, init.parent.name, emulator, build_key, plan, rootfs.key, attempt
        )
        with self.cache.lock_for_creation("boots", key):
            if directory := self.cache.get_entry("boots", key):
                return BootArtifacts(
                    msgspec.json.decode((directory / "boot").read_bytes(), type=Boot), directory
                )
            directory = self._exit_stack.enter_context(self.cache.create_scratch_directory())
            files = {**plan.files, "init": init.read_bytes()}
            results = self._run_attempt(kernel, plan, rootfs, files, runner, directory)
            boot = results.build_record()
            if boot.outcome is Outcome.PASS:
                (directory / "boot").write_bytes(msgspec.json.encode(boot))
                directory = self.cache.publish_entry("boots", key, directory)
            origins = {
                site: ProblemOrigin(kernel.key, replace(plan, steps=steps), rootfs)
                for site, steps in results.steps_by_site.items()
            }
            return BootArtifacts(boot, directory, origins)

    def create_machine(
        self, kernel: KernelBuild, plan: BootPlan, rootfs: RootFilesystem
    ) -> qemu.VirtualMachine:
        """A machine whose initramfs contains `plan`. The caller starts it."""
        arch = kernel.configuration.arch
        init = programs.build_init(arch, self.cache, self.job_server).read_bytes()
        files = {
            **plan.files,
            "init": init,
            "plan": plan.format_plan_file(arch, plan.steps).encode(),
        }
        return _create_machine(kernel, plan, rootfs, files, self.cache)

    def _run_attempt(
        self,
        kernel: KernelBuild,
        plan: BootPlan,
        rootfs: RootFilesystem,
        files: Mapping[str, bytes],
        runner: LaunchFactory,
        directory: Path,
    ) -> _AttemptResults:
        arch, results = kernel.configuration.arch, _AttemptResults(plan)
        while results.remaining_steps and results.boots_without_result < _MAX_BOOTS_WITHOUT_RESULT:
            steps, plugin_arguments = results.remaining_steps, []
            if plan.trace and plan.mode is not ExecutionMode.KVM:
                plugin_path = programs.build_plugin(qemu.get_version(arch.qemu.program), self.cache)
                trace_path = directory / f"trace.{len(results.launches)}"
                plugin_arguments = qemu.get_plugin_arguments(
                    plugin_path, trace_path, f"data={directory / 'data'}", *plan.plugin_options
                )
            with self.cache.create_scratch_directory() as scratch_directory:
                guest_files = {**files, "plan": plan.format_plan_file(arch, steps).encode()}
                launch = runner(
                    LaunchParameters(
                        kernel,
                        plan,
                        rootfs,
                        guest_files,
                        plugin_arguments,
                        scratch_directory,
                        self.cache,
                    )
                )
                console = Console([step.name for step in steps])
                with self.job_server.acquire_slot():
                    start_time = time.monotonic()
                    emulator_result = run_emulator(
                        launch.command, console, plan.idle_timeout, launch.env
                    )
            results.add_boot(launch, console, emulator_result, time.monotonic() - start_time)
        (directory / "console.log").write_text(results.console_text)
        (directory / "outputs").write_bytes(msgspec.msgpack.encode(results.outputs))
        return results


@dataclass
class _AttemptResults:
    """The accumulated results of the boots of one attempt."""

    plan: BootPlan
    launches: list[LaunchCommand] = field(default_factory=list)
    tests: list[TestResult] = field(default_factory=list)
    cases: list[TestResult] = field(default_factory=list)  # parsed from the steps' TAP output
    problems: list[Diagnostic] = field(default_factory=list)
    steps_by_site: dict[object, tuple[TestStep, ...]] = field(default_factory=dict)
    facts: dict[str, str] = field(default_factory=dict)
    outputs: dict[str, bytearray] = field(default_factory=dict)
    console_text: str = ""
    seconds: float = 0
    boots_without_result: int = 0
    fatal_outcome: Outcome | None = None

    @property
    def remaining_steps(self) -> tuple[TestStep, ...]:
        return self.plan.steps[len(self.tests) :]

    def add_boot(
        self,
        launch: LaunchCommand,
        console: Console,
        emulator_result: EmulatorResult,
        seconds: float,
    ) -> None:
        launched_steps = self.remaining_steps
        self.launches.append(launch)
        self.tests += console.results
        self.facts |= console.facts
        self.outputs |= console.outputs
        self.console_text += emulator_result.console_text
        self.seconds += seconds
        self.cases += self._parse_cases(console)
        problems = console.find_problems()
        if emulator_result.termination_reason is not TerminationReason.FINISHED:
            timed_out = emulator_result.termination_reason in (
                TerminationReason.IDLE_TIMEOUT,
                TerminationReason.TOTAL_TIMEOUT,
            )
            outcome = Outcome.TIMEOUT if timed_out else Outcome.CRASH
            self.fatal_outcome = self.fatal_outcome or outcome
            self.console_text += f"\n{emulator_result.stderr}\n" if emulator_result.stderr else "\n"
            is_user_test = bool(console.running_test) and self.remaining_steps[0].is_user_test
            has_oops = any(splats.is_oops(problem.message) for problem in problems)
            if emulator_result.termination_reason is not TerminationReason.CRASHED and not has_oops:
                problems.append(
                    _describe_termination(console, emulator_result, self.plan.idle_timeout)
                )
            self.boots_without_result = (
                self.boots_without_result + 1 if console.running_test else _MAX_BOOTS_WITHOUT_RESULT
            )
            if console.running_test:
                # A kernel that ran some tests before it crashed is booted again.
                self.boots_without_result = (
                    1 if is_user_test or console.results[1:] else self.boots_without_result
                )
                self.tests.append(console.create_interrupted_result(outcome))
        self.problems = splats.merge_repeats([*self.problems, *problems])
        for problem in problems:
            self.steps_by_site.setdefault(problem.site, launched_steps)

    def _parse_cases(self, console: Console) -> Iterator[TestResult]:
        if self.plan.kunit_suite and len(self.launches) == 1:
            yield from tap.parse_kunit_log(self.plan.kunit_suite, console.kernel_log)
        tap_steps = {step.name for step in self.plan.steps if step.emits_tap}
        for step in console.results:
            if step.name in tap_steps and step.outcome is not Outcome.SKIP:
                output = console.outputs[step.name].decode(errors="replace")
                yield from tap.parse_program_output(step.name, output)

    def build_record(self) -> Boot:
        not_run_tests = [TestResult(step.name, Outcome.NOT_RUN) for step in self.remaining_steps]
        # A failure in a program's TAP output overrides its exit status of 0.
        failed_names = {test.name for test in self.cases if test.outcome is Outcome.FAIL}
        tests = (
            [test for test in self.tests if test.name not in failed_names]
            + self.cases
            + not_run_tests
        )
        is_clean = not self.problems and all(
            t.outcome in (Outcome.PASS, Outcome.SKIP) for t in tests
        )
        return Boot(
            name=self.plan.name,
            outcome=self.fatal_outcome or (Outcome.PASS if is_clean else Outcome.FAIL),
            runner=self.launches[0].runner,
            accel="kvm" if self.plan.mode is ExecutionMode.KVM else "tcg",
            cpus=self.plan.cpus,
            seconds=round(self.seconds, 1),
            log=Log(text=self.console_text[-_MAX_LOG_CHARACTERS:], replay=self.launches[0].replay),
            problems=tuple(self.problems),
            tests=tuple(tests),
            facts=self.facts,
        )


def _describe_termination(
    console: Console, emulator_result: EmulatorResult, idle_timeout: float
) -> Diagnostic:
    reason = {
        TerminationReason.IDLE_TIMEOUT: f"the guest hung: no output for {idle_timeout:g} s",
        TerminationReason.TOTAL_TIMEOUT: "the guest never finished",
        TerminationReason.OUTPUT_LIMIT: (
            f"the guest printed more than {MAX_CONSOLE_BYTES >> 20} MiB"
        ),
        TerminationReason.EXITED: "the machine stopped",
    }[emulator_result.termination_reason]
    phase = "after its tests" if console.started else "before init reported"
    phase = f"in {console.running_test}" if console.running_test else phase
    last_lines = [
        *emulator_result.console_text.splitlines()[-6:],
        *emulator_result.stderr.splitlines()[:3],
    ]
    return Diagnostic(
        f"{emulator_result.termination_reason.value} {phase}",
        f"{reason}, {phase}",
        tuple(line[:200] for line in last_lines),
        test=console.running_test,
    )
