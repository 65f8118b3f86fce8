"""Verifies from a trace that sync_core and finish_arch_post_lock_switch execute when required.

sync_core is identified by its instruction's encoding, so inlining, renaming or moving it has no
effect on the result.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from kxlab.analysis.counts import read_batches
from kxlab.analysis.execution_trace import ExecutionTrace
from kxlab.analysis.symbols import Frame
from kxlab.guest.trace import Instruction
from kxlab.model.base import Sides
from kxlab.model.change import Hunk
from kxlab.model.language import get_code_lines
from kxlab.model.measures import Hook, HookResult, HookStatus
from kxlab.source.store import SourceStore

POST_LOCK_SWITCH = "finish_arch_post_lock_switch"
_UNOBSERVED_RESULT = HookResult(HookStatus.UNSEEN, "its test did not finish")
_SINGLE_CPU_RESULT = HookResult(HookStatus.ABSENT, "this machine has one CPU")


def verify_hooks(
    traces: Sides[ExecutionTrace], hunks: Sequence[Hunk], source_store: SourceStore
) -> tuple[Hook, ...]:
    sync_core = traces.base.kernel.configuration.arch.sync_core
    hook_names = [POST_LOCK_SWITCH, *_find_renamed_hooks(hunks)]
    verifiers: dict[str, Callable[[ExecutionTrace], HookResult]] = {
        "sync_core.switch": _verify_sync_on_switch
    }
    if sync_core.supported:
        verifiers["sync_core.ipi"] = _verify_sync_on_ipi
    if sync_core.deferred:
        verifiers["sync_core.deferred"] = _verify_deferred_sync
    verifiers[POST_LOCK_SWITCH] = lambda trace: _verify_post_lock_switch(
        trace, hook_names, source_store
    )
    return tuple(
        Hook(name, Sides(verify(traces.base), verify(traces.patched)))
        for name, verify in verifiers.items()
    )


def _count_serialisations(trace: ExecutionTrace, test_name: str) -> list[int]:
    """The execution count of the serialising instruction on all CPUs, in each round of a test."""
    sync_core = trace.kernel.configuration.arch.sync_core
    windows = [
        window.filter_by_opcodes(sync_core.opcodes)
        for window in trace.get_windows(f"sync_core.{test_name}")
    ]
    executed = {instruction for window in windows for instruction in window.executions}
    matches = {
        instruction for instruction in executed if re.fullmatch(sync_core.opcodes, instruction.code)
    }
    if sync_core.explicit:
        transfers = sum((window.count_transfers() for window in windows), Counter[Instruction]())
        # x86 also returns from interrupts with iret; only sync_core's continues sequentially.
        matches = {
            instruction
            for instruction in matches
            if 2 * transfers[instruction]
            < sum(window.executions[instruction] for window in windows)
            and trace.symbols.is_code(instruction.address - trace.slide)
        }
    return [sum(window.executions[instruction] for instruction in matches) for window in windows]


def _find_exemption(trace: ExecutionTrace) -> HookResult | None:
    sync_core = trace.kernel.configuration.arch.sync_core
    if trace.kernel.config.get("ARCH_HAS_MEMBARRIER_SYNC_CORE") != "y":
        return HookResult(HookStatus.ABSENT, "membarrier does not offer SYNC_CORE, and refuses it")
    if any(text in trace.facts.get(key, "") for key, text in sync_core.unless.items()):
        return HookResult(HookStatus.ABSENT, sync_core.note)
    return None


def _compare_with_control(
    trace: ExecutionTrace,
    test_name: str,
    control_name: str,
    test_condition: str,
    control_condition: str,
) -> HookResult:
    """The instruction must execute in each round of `test_name`, and not in `control_name`."""
    counts, control_counts = (
        _count_serialisations(trace, test_name),
        _count_serialisations(trace, control_name),
    )
    if not counts or not control_counts:
        return _UNOBSERVED_RESULT
    observed_count, control_count, round_count = sum(counts), sum(control_counts), len(counts)
    name = trace.kernel.configuration.arch.sync_core.instruction
    if observed_count < round_count:
        return HookResult(
            HookStatus.FAILED,
            f"{name} ran {observed_count} times in {round_count} rounds {test_condition}",
        )
    if control_count >= round_count:
        return HookResult(
            HookStatus.FAILED,
            f"{name} ran {control_count} times in {round_count} rounds {control_condition}",
        )
    return HookResult(
        HookStatus.PROVED, f"{name} runs {test_condition}, and not {control_condition}"
    )


def _verify_sync_on_switch(trace: ExecutionTrace) -> HookResult:
    if exemption := _find_exemption(trace):
        return exemption
    if not trace.kernel.configuration.arch.sync_core.explicit:
        return HookResult(HookStatus.ABSENT, "the return from the exception serialises")
    test_condition = "on a registered process's return from idle"
    return _compare_with_control(
        trace, "registered", "unregistered", test_condition, "without registration"
    )


def _has_two_cpus(trace: ExecutionTrace) -> bool:
    return any(run.boot.cpus > 1 for run in trace.boot_artifacts)


def _verify_sync_on_ipi(trace: ExecutionTrace) -> HookResult:
    if exemption := _find_exemption(trace) or (not _has_two_cpus(trace) and _SINGLE_CPU_RESULT):
        return exemption
    ipi_counts, control_counts = (
        _count_serialisations(trace, "ipi"),
        _count_serialisations(trace, "alone"),
    )
    if not ipi_counts or not control_counts:
        return _UNOBSERVED_RESULT
    # If every exception return serialises, timer ticks count too. They cluster in the few rounds in
    # which the other vCPU is scheduled, so this counts rounds, not executions.
    observed_count, call_count = (
        sum(count > min(control_counts) for count in ipi_counts),
        len(ipi_counts),
    )
    # In some rounds a kernel thread runs on the other CPU, and no IPI is required.
    if observed_count < call_count * 3 / 4:
        message = (
            f"the other CPU serialised for {observed_count} of {call_count} expedited membarriers"
        )
        return HookResult(HookStatus.FAILED, message)
    return HookResult(HookStatus.PROVED, "an expedited membarrier makes the other CPU serialise")


def _verify_deferred_sync(trace: ExecutionTrace) -> HookResult:
    if exemption := _find_exemption(trace) or (not _has_two_cpus(trace) and _SINGLE_CPU_RESULT):
        return exemption
    test_condition = "when a CPU that missed a membarrier switches back"
    return _compare_with_control(trace, "deferred", "undisturbed", test_condition, "otherwise")


def _find_renamed_hooks(hunks: Sequence[Hunk]) -> Iterator[str]:
    """The functions called by the added lines of hunks that remove a call to the hook."""
    call_pattern = re.compile(r"\s+(\w+)\([^()]*\);\s*")
    for hunk in hunks:
        removed = (call_pattern.fullmatch(text) for _, text in hunk.get_changed_lines("-"))
        if any(match and match[1] == POST_LOCK_SWITCH for match in removed):
            yield from (
                m[1]
                for _, text in hunk.get_changed_lines("+")
                if (m := call_pattern.fullmatch(text))
            )


def _verify_post_lock_switch(
    trace: ExecutionTrace, hook_names: list[str], source_store: SourceStore
) -> HookResult:
    hook = trace.kernel.configuration.arch.post_lock_switch
    if not hook.present or any(trace.kernel.config.get(option) == "y" for option in hook.unless):
        return HookResult(HookStatus.ABSENT, "it is not defined here")
    if not (batches := read_batches(trace, "switch")):
        return _UNOBSERVED_RESULT
    sample = batches.short_sample
    per_switch_instructions = [
        i
        for i, execution_count in sample.executions.items()
        if execution_count >= sample.operations
    ]
    name_pattern = re.compile(rf"\b({'|'.join(hook_names)})")
    lines_by_path: dict[str, list[str]] = {}

    def is_in_hook(frame: Frame) -> bool:
        """Whether `frame` is in the hook or at a call to it: it may be a macro or out of line."""
        if frame.path not in lines_by_path:
            lines_by_path[frame.path] = get_code_lines(
                frame.path, source_store.read_text(trace.kernel.source, frame.path)
            )
        line = "".join(lines_by_path[frame.path][max(frame.line - 1, 0) : frame.line])
        return bool(name_pattern.match(frame.function) or name_pattern.search(line))

    chains = trace.symbols.resolve_inline_chains(
        [instruction.address - trace.slide for instruction in per_switch_instructions]
    )
    if not any(is_in_hook(frame) for _, chain in chains for frame in chain):
        return HookResult(HookStatus.FAILED, "none of its instructions runs on each switch")
    if not hook.work:
        return HookResult(HookStatus.GUARD_ONLY, f"its guard runs on each switch; {hook.note}")
    if not any(
        re.fullmatch(hook.work, instruction.code) for instruction in per_switch_instructions
    ):
        return HookResult(HookStatus.FAILED, f"it runs, but nothing {hook.note} on each switch")
    return HookResult(HookStatus.PROVED, f"it runs on each switch, and {hook.note}")
