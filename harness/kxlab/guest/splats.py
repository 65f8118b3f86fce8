"""Recognises splats in the kernel log: warnings, oopses, panics, stalls and sanitizer reports.

A splat can have several headlines, such as an oops and its panic. The first one names it.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from posixpath import normpath

from msgspec.structs import replace

from kxlab.build.sandbox import SOURCE_MOUNT_POINT
from kxlab.guest import stack_traces
from kxlab.guest.stack_traces import SYMBOL, StackFrame, StackTrace
from kxlab.model.diagnostic_matching import get_portable_name
from kxlab.model.records import Diagnostic

PANIC = re.compile(r"Kernel panic\b")
WARN = re.compile(r"WARNING: (CPU: \d+ PID: \d+ )?at |WARNING: \S+:\d+ at ")
BUG = re.compile(r"[Kk]ernel BUG ")
_STALL = re.compile(
    r"(rcu: )?INFO: rcu\w* .*stall|watchdog: BUG|INFO: task .* blocked for"
    r"|(NMI )?(watchdog: )?(CPU\d+: )?Watchdog detected hard LOCKUP"
)
_OOPS = re.compile(
    rf"{BUG.pattern}|Oops\b|Internal error: |Unable to handle kernel|.*\[#\d+\]"
    r"|BUG: (kernel NULL pointer|unable to handle)"
)
_LEAK = re.compile(r"(kmemleak: )?unreferenced object")
_SLAB = re.compile(r"BUG (?P<cache>\S+) \(.*\): (?P<reason>.*)")
_SLAB_OVERWRITE = re.compile(r"\[(?P<reason>[\w ]+ overwritten)\] 0x")
# These comment on an earlier report, if there is one.
_AFTERMATH = re.compile(r"INFO: lockdep|note: .* exited with")
_NON_FATAL = re.compile(
    r"WARNING: |(\[ )?BUG: |UBSAN: |INFO: (trying to register|possible|inconsistent|suspicious)"
    r"|Initramfs unpacking failed|huh, entered softirq"
    r"|.*nobody cared|irq \d+ handler .* enabled interrupts"
)
_HEADLINES = (PANIC, _STALL, _OOPS, _LEAK, _SLAB, _SLAB_OVERWRITE, _AFTERMATH, _NON_FATAL)

_SLEEP = re.compile(r"BUG: sleeping function called from invalid context")
_ATOMIC_SCHEDULE = re.compile(r"BUG: scheduling while atomic")
_KASAN = re.compile(r"BUG: (KASAN|KFENCE): ")
# KASAN reports these accesses, and the access then faults.
_KASAN_FAULT = re.compile(r"BUG: KASAN: (null-ptr-deref|wild-memory-access|user-memory-access)")
_REQUESTED_PANIC = re.compile(r"Kernel panic - not syncing: .*panic_on_(warn|taint)")
# Lockdep reports in which the stack is that of a later check, and a held lock names the site.
_HELD_LOCK = re.compile(r"WARNING: (lock held when returning|.* still has locks held)")
LOCK_ACQUISITION = re.compile(r".*\}, at: ")

_START_MARKER = re.compile(r"-+\[ cut here \]|={10,}")
# The end of a report, or the start of a stack dump that is no report.
_END_MARKER = re.compile(
    r"---\[ end |={66}$|FIX \S+: (Restoring|Marking|Object)|kxlab-program: "
    r"|FAULT_INJECTION: |.*: (page allocation failure|vmalloc error)|SLUB: Unable to allocate"
    r"|.* invoked oom-killer"
)
_BOILERPLATE = re.compile(
    r"\s*$|[-=]{10,}|CPU: \d+ |Hardware name:|Modules linked in|Tainted: |\d+\.\d+\.\d+\S* #\d"
    r"|.*(\\\|/ _|\"@'/|/_\| |\\__U_/)|\s+hex dump|(\s+[0-9a-f]{2}){4}|PGD |tsk->"
)
_REGISTER_DUMP = re.compile(r"pstate: |TSTATE: ")
_SOURCE_LOCATION = re.compile(r" (\S+\.[chS]):(\d+)")
# Task names, each between two fixed texts.
_TASK_NAME = re.compile(
    r"(?P<before>^WARNING: (?=.* still has locks)|while atomic: |INFO: task |^note: | code: "
    r"|on CPU#\d+, |in process |stuck for \d+s! |leaked [\w ]+: |^(?=.*\(\d+\): .*\[#))"
    r".*?(?P<after> still has locks| blocked for| exited with| +pfn:|(?<=\d\)): |$)"
)
_MAX_REPORT_LINES = 1000  # lockdep prints a stack for each lock in a chain
_MAX_HEADER_LINES = 6
_MAX_FRAMES = 20
_MAX_SECONDARY_FRAMES = 6
_MAX_SECONDARY_STACKS = 3

# Bad page, oops, warning and soft lockup.
BAD_TAINTS = 1 << 5 | 1 << 7 | 1 << 9 | 1 << 14


@dataclass
class _Report:
    """Indexes into the log."""

    start: int
    headline_index: int
    end: int  # exclusive
    is_open: bool = True  # the next line of the log may belong to it


def is_splat(line: str) -> bool:
    return any(pattern.match(line) for pattern in _HEADLINES)


def is_fatal(line: str) -> bool:
    """Whether the kernel cannot be expected to continue after `line`."""
    return bool(PANIC.match(line) or _STALL.match(line))


def is_leak(line: str) -> bool:
    return bool(_LEAK.match(line))


def is_oops(line: str) -> bool:
    return bool(_OOPS.match(line))


def find_splats(lines: Sequence[str], tests: Sequence[str] = ()) -> list[Diagnostic]:
    """One diagnostic for each site of a splat in `lines`, which have no timestamps.

    `tests`, if given, has the test or program that was running at each of `lines`.
    """
    splats: list[Diagnostic] = []
    for report in _split_reports(lines):
        headline = lines[report.headline_index].replace(f" {SOURCE_MOUNT_POINT}/", " ")
        splat = _parse_splat(headline, lines[report.start : report.end])
        if _ATOMIC_SCHEDULE.match(headline) and splats and _SLEEP.match(splats[-1].key):
            splat = splats[-1]  # the function that might sleep did
        splats.append(replace(splat, test=tests[report.headline_index] if tests else ""))
    return merge_repeats(splats)


def merge_repeats(problems: Iterable[Diagnostic]) -> list[Diagnostic]:
    """The first of `problems` at each site, with the tests of the others."""
    first_by_site: dict[object, Diagnostic] = {}
    for problem in problems:
        first = first_by_site.setdefault(problem.site, problem)
        tests = dict.fromkeys((*first.other_tests, problem.test, *problem.other_tests))
        other_tests = tuple(test for test in tests if test and test != first.test)
        first_by_site[problem.site] = replace(first, other_tests=other_tests)
    return list(first_by_site.values())


def _split_reports(lines: Sequence[str]) -> list[_Report]:
    reports: list[_Report] = []
    for index, line in enumerate(lines):
        last = reports[-1] if reports else None
        if is_splat(line) and not (last and _continues_report(lines, last, index)):
            # A WARN may print its own message between the marker and its headline.
            earliest = max(index - 3, 0)
            if last:
                earliest = max(earliest, (last.headline_index if last.is_open else last.end) + 1)
            markers = [i for i in range(earliest, index) if _START_MARKER.match(lines[i])]
            start = max(markers, default=index)
            if last:
                last.end = min(last.end, start)
            reports.append(_Report(start, index, index + 1))
        elif last and last.is_open:
            last.is_open = not _END_MARKER.match(line) and index - last.start < _MAX_REPORT_LINES
            last.end = index + last.is_open
    return reports


def _continues_report(lines: Sequence[str], report: _Report, index: int) -> bool:
    """Whether the headline `lines[index]` is a part or a consequence of `report`."""
    first, line = lines[report.headline_index], lines[index]
    # Guests boot with oops=panic, so all that follows an oops comes from a dying kernel.
    if PANIC.match(first) or _OOPS.match(first):
        return True
    if PANIC.match(line):
        return bool(_STALL.match(first) or _REQUESTED_PANIC.match(line)) or any(
            map(is_oops, lines[report.headline_index : index])
        )
    if _AFTERMATH.match(line):
        return True
    if _KASAN_FAULT.match(first):
        return is_oops(line)
    if _STALL.match(first):
        return bool(_STALL.match(line))
    if not report.is_open:
        return False
    earlier_lines = lines[report.headline_index : index]
    if _SLAB_OVERWRITE.match(first) or _SLAB.match(first):
        # SLUB may name several damaged fields, then the cache, and end with a WARN.
        is_part = _SLAB_OVERWRITE.match(line) or _SLAB.match(line) or WARN.match(line)
        return bool(is_part) and not any(map(WARN.match, earlier_lines))
    is_warn_message = len(earlier_lines) == 1 and report.start < report.headline_index
    return is_warn_message and bool(WARN.match(line)) and not WARN.match(first)


def _parse_splat(headline: str, report: Sequence[str]) -> Diagnostic:
    traces = stack_traces.parse_stack_traces(report)
    splat = Diagnostic(_compute_key(headline), headline[:300], _select_excerpt(report, traces))
    if is_fatal(headline) or _ATOMIC_SCHEDULE.match(headline):
        # Only some configs trace a panic. A stall is sampled at an arbitrary instruction, and a
        # task with a wrong preempt count is reported wherever it sleeps next.
        return _set_site(splat, stack_traces.find_symbol_reference(headline), False)
    if _SLAB.match(headline) or _SLAB_OVERWRITE.match(headline):
        return _identify_slab_report(splat, report, traces)
    frames = stack_traces.skip_library_frames(traces[0].frames)
    if is_leak(headline):
        key = "memory leak" + _describe_related_function("called from", frames[1:])
        return _set_site(replace(splat, key=key), _get_first(frames), True)
    if _KASAN.match(headline):
        key = re.sub(r" in \S+.*| on address .*", "", headline)
        key += _describe_related_function("freed by", _find_stack(traces, "Freed "))
        site = _get_first(frames) or stack_traces.find_symbol_reference(headline)
        return _set_site(replace(splat, key=key), site, True)
    if _SLEEP.match(headline):
        # The headline's location is that of might_sleep(), in the function that was called.
        return _set_site(replace(splat, key=_SLEEP.pattern), _get_first(frames), False)
    if WARN.match(headline) or BUG.match(headline):
        return _identify_assertion(splat, report, traces[0])
    if is_oops(headline):
        splat = replace(splat, registers=stack_traces.find_invalid_pointers(report))
    acquisitions = (line for line in report if LOCK_ACQUISITION.match(line))
    lock_site = stack_traces.find_symbol_reference(next(acquisitions, ""))
    site = lock_site if _HELD_LOCK.match(headline) else _get_first(frames)
    site = site or lock_site or stack_traces.find_symbol_reference(headline)
    return _set_location(_set_site(splat, site, False), headline)


def _identify_assertion(splat: Diagnostic, report: Sequence[str], trace: StackTrace) -> Diagnostic:
    """A WARN or a BUG. One in a library function, such as a list check, is its caller's."""
    assertion = stack_traces.find_symbol_reference(splat.message) or _get_first(trace.frames)
    caller = _get_first(stack_traces.skip_library_frames(trace.frames))
    is_warning = bool(WARN.match(splat.message))
    if not (assertion and caller and stack_traces.is_library_frame(assertion)):
        # Without CONFIG_DEBUG_BUGVERBOSE, only the offset separates two WARNs of one function.
        return _set_location(_set_site(splat, assertion, is_warning), splat.message)
    own_messages = (x for x in _select_header(report)[:2] if not is_splat(x))
    if is_warning and (own_message := next(own_messages, "")):
        splat = replace(splat, key=_compute_key(own_message), message=own_message[:300])
    return _set_site(splat, caller, is_warning)


def _identify_slab_report(
    splat: Diagnostic, report: Sequence[str], traces: Sequence[StackTrace]
) -> Diagnostic:
    overwrite = _SLAB_OVERWRITE.match(splat.message)
    summary = next(filter(None, map(_SLAB.match, report)), None)
    reason = next(match["reason"] for match in (overwrite, summary) if match)
    key = _compute_key(f"BUG {summary['cache'] if summary else 'slab'}: {reason}")
    if "overwritten" not in reason:
        frames = stack_traces.skip_library_frames(traces[0].frames)
    else:
        # The damage is found by an unrelated allocation. slab_debug=U records the object's owner.
        freeing_frames = _find_stack(traces, "Freed ") if "Poison" in reason else ()
        frames = freeing_frames or _find_stack(traces, "Allocated ")
    return _set_site(replace(splat, key=key), _get_first(frames), False)


def _set_site(splat: Diagnostic, frame: StackFrame | None, has_offset: bool) -> Diagnostic:
    if not frame:
        return splat
    return replace(splat, function=frame.function, offset=frame.offset if has_offset else 0)


def _set_location(splat: Diagnostic, headline: str) -> Diagnostic:
    if location := _SOURCE_LOCATION.search(headline):
        return replace(splat, path=normpath(location[1]), line=int(location[2][:9]))
    return splat


def _get_first(frames: Sequence[StackFrame]) -> StackFrame | None:
    return frames[0] if frames else None


def _find_stack(traces: Sequence[StackTrace], title_prefix: str) -> Sequence[StackFrame]:
    """The frames of the stack whose title has `title_prefix`, from its site."""
    for trace in traces:
        if trace.title.startswith(title_prefix):
            # SLUB's title names the allocator's caller, and a stack need not follow.
            title_frame = stack_traces.find_symbol_reference(trace.title)
            frames = trace.frames or ([title_frame] if title_frame else [])
            return stack_traces.skip_library_frames(frames)
    return ()


def _describe_related_function(relation: str, frames: Sequence[StackFrame]) -> str:
    """A suffix for a key, in the form that model/diagnostic_matching.py reads."""
    return f" ({relation} {get_portable_name(frames[0].function)})" if frames else ""


def _select_header(report: Sequence[str]) -> list[str]:
    """The lines that describe `report`, before its registers and stacks."""

    def is_description(line: str) -> bool:
        return not (
            stack_traces.parse_frame(line)
            or _REGISTER_DUMP.match(line)
            or (stack_traces.is_stack_title(line) and not line.endswith(") at:"))
        )

    return [line for line in takewhile(is_description, report) if not _BOILERPLATE.match(line)]


def _select_excerpt(report: Sequence[str], traces: Sequence[StackTrace]) -> tuple[str, ...]:
    """The start of `report` and its stacks, without registers and unreliable frames."""

    def list_lines() -> Iterator[str]:
        yield from _select_header(report)[:_MAX_HEADER_LINES]
        main, *others = traces
        if main.frames:
            yield "Call Trace:"
            yield from (frame.text for frame in main.frames[:_MAX_FRAMES])
        relevant_traces = [
            trace for trace in others if trace.frames and not trace.title.startswith("Last Break")
        ]
        for trace in relevant_traces[:_MAX_SECONDARY_STACKS]:
            frames = stack_traces.skip_library_frames(trace.frames) or trace.frames
            yield trace.title
            yield from (frame.text for frame in frames[:_MAX_SECONDARY_FRAMES])

    return tuple(line[:200] for line in list_lines())


def _compute_key(headline: str) -> str:
    # The function that contains a WARN changes with inlining; its file does not.
    key = re.sub(r"( \S+\.[chS]):\d+.*", r"\1", headline)
    key = re.sub(rf" ?{SYMBOL.pattern}.*", "", key)
    key = _TASK_NAME.sub(r"\g<before>\g<after>", key, count=1).removeprefix(": ")
    # What follows the oops count depends on the config.
    key = re.sub(r"(\[#\d+\]).*", r"\1", key)
    key = re.sub(r"(?<=BUG: Dentry ).*(?=still in use)|\(_+ptrval_+\)", "", key)
    return re.sub(r"\b(0x)?[0-9a-f]{6,}\b|0x[0-9a-f]+|\d+", "", key)[:200]
