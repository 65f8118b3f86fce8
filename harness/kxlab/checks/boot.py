"""`boot`: the kernel boots and passes the smoke tests, and the hooks still run."""

from msgspec.structs import replace

from kxlab.analysis import hooks
from kxlab.checks.protocol import GuestCheck
from kxlab.context import boots
from kxlab.context.kernel_pair import BootEnvironment
from kxlab.context.target_context import TargetContext
from kxlab.guest import kvm
from kxlab.guest.plan import ExecutionMode
from kxlab.guest.session import BootArtifacts
from kxlab.model.base import Log, Outcome, Record, Sides
from kxlab.model.findings import (
    CheckResult,
    Kind,
    TargetDetails,
    create_finding,
    create_missing_result,
)
from kxlab.model.measures import Hook, HookStatus
from kxlab.model.policy import Policy
from kxlab.workloads import requirements
from kxlab.workloads.options import VIRTME

_PROVED = (HookStatus.PROVED, HookStatus.GUARD_ONLY)


class BootEvidence(Record, frozen=True):
    """The boots themselves are evaluated from the context's log, as for every check."""

    hooks: tuple[Hook, ...]
    log: Log = Log()  # of patched's smoke boot
    crashed: bool = False  # patched did, so the remaining boots were left out


class BootCheck(GuestCheck[BootEvidence]):
    name = "boot"
    evidence_type = BootEvidence

    def collect_evidence(self, context: TargetContext) -> BootEvidence:
        job = context.job
        environment, plans = boots.start_core_boots(context, boots.ALL_CORE_BOOTS)
        kernels, crashed = environment.kernels, False
        runs: Sides[list[BootArtifacts]] = Sides([], [])
        for plan in plans:
            attempts = boots.run_plan(context, environment, plan)
            for side, _ in kernels.list_sides():
                side_attempts = getattr(attempts, side)
                getattr(runs, side).append(boots.find_clean_run(side_attempts) or side_attempts[0])
            if crashed := attempts.patched[-1].boot.outcome in (Outcome.CRASH, Outcome.TIMEOUT):
                break
        context.measure_coverage(kernels, runs.patched[:1])
        uses_kvm = not crashed and _is_kvm_selected(
            context, environment, (runs.base or runs.patched)[0]
        )
        if uses_kvm:
            _boot_under_kvm(context, environment, "kvm")
        if job.options.runner == VIRTME and not job.options.uses_virtme(job.arch):
            context.add_note(f"virtme-ng has no {job.arch.name}, so this target ran under QEMU")
        if not crashed and requirements.needs_userland_kernel(job.options, job.arch):
            with context.catch_missing_result("userland"):
                userland = boots.create_userland_environment(context)
                boots.run_plan(context, userland, userland.plan)
                if uses_kvm and job.options.uses_virtme(job.arch):
                    _boot_under_kvm(context, userland, f"{VIRTME}-kvm")
        context.report_progress("checking the hooks")
        with context.host.job_server.acquire_interpreter_slot():
            base_trace = context.load_trace(kernels.reference, runs.base)
            traces = Sides(base_trace, context.load_trace(kernels.patched, runs.patched))
            hook_results = hooks.verify_hooks(traces, job.hunks, context.host.source_store)
        smoke_log = context.usage.boots[plans[0].name].patched[0].log
        return BootEvidence(hook_results, replace(smoke_log, text=""), crashed)

    def evaluate_target(self, evidence: BootEvidence, policy: Policy) -> CheckResult:
        findings, fixes, missing_results = [], [], []
        if evidence.crashed:
            message = "patched crashed or hung, so not every boot was tried"
            missing_results.append(
                create_missing_result(self.name, "crash", message, secondary=True)
            )
        for hook in evidence.hooks:
            base, patched = hook.evidence.base, hook.evidence.patched
            failure = base if patched.status in _PROVED else patched
            message = f"{hook.name}: {failure.message}"
            finding = create_finding(self.name, hook.name, Kind.TEST, message, log=evidence.log)
            if patched.status is HookStatus.FAILED and base.status in _PROVED:
                findings.append(finding)
            elif patched.status in _PROVED and base.status is HookStatus.FAILED:
                fixes.append(finding)
            elif patched.status is HookStatus.FAILED:
                message += "; it is not proved on base either"
                base_fails = base.status is HookStatus.FAILED
                missing_results.append(
                    create_missing_result(self.name, hook.name, message, base_fails=base_fails)
                )
            elif patched.status is HookStatus.UNSEEN:
                message = f"{hook.name}: no evidence"
                missing_results.append(
                    create_missing_result(self.name, hook.name, message, secondary=True)
                )
        return CheckResult(
            findings=tuple(findings),
            fixes=tuple(fixes),
            missing_results=tuple(missing_results),
            details=TargetDetails(hooks=evidence.hooks),
        )


def _is_kvm_selected(
    context: TargetContext, environment: BootEnvironment, emulated: BootArtifacts
) -> bool:
    """`emulated` is the reference kernel's smoke run. Only a kernel that boots can test KVM."""
    accel, kernel = context.job.options.accel, environment.kernels.reference
    if accel == "kvm":
        return kvm.is_native(context.job.arch)
    may_probe = accel == "auto" and emulated.boot.outcome is Outcome.PASS
    return may_probe and kvm.is_usable(kernel, environment.plan, context.host.guest_runner)


def _boot_under_kvm(context: TargetContext, environment: BootEnvironment, name: str) -> None:
    plan = replace(environment.plan, name=name, mode=ExecutionMode.KVM)
    boots.run_plan(context, environment, plan)
