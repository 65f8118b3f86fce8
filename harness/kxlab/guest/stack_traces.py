"""Parses the stack traces and register dumps in a kernel report, for every architecture."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

_SYMBOL = r"(?P<symbol>\w[.\w]*)\+0x(?P<offset>[0-9a-f]{1,8})/0x(?P<size>[0-9a-f]{1,8})\b"
SYMBOL = re.compile(_SYMBOL)
# An unreliable frame starts with "?" on x86 and with "(" on s390, and does not match.
_RETURN_ADDRESS = re.compile(rf"\s*(\[<(?P<address>[0-9a-f]{{8,16}})>\] |\[<.*>\] )?{_SYMBOL}")
# The program counter in a register dump of x86, arm64, riscv, s390, sparc, arm and powerpc.
_PROGRAM_COUNTER = re.compile(
    r"([RE]IP: (\w+:)?|e?pc : |Krnl PSW : \w+ (?P<address>[0-9a-f]{16}) \(|TPC: <|PC is at "
    rf"|NIP \[\w+\] ){_SYMBOL}"
)
_MAIN_TITLE = re.compile(r"Call [Tt]race:|stack backtrace:|\s+backtrace( \(crc \w+\))?:")
# KASAN's and SLUB's records of an object, and lockdep's of a lock.
_SECONDARY_TITLE = re.compile(
    r"(Allocated|Freed) (by task|in) |(Second to l|L)ast potentially related|-> #\d|.* at:\s*$"
    r"|Last Breaking-Event-Address|page last (allocated|free)"
)

# Functions that print a report.
_REPORTING_FUNCTIONS = (
    r"dump_(stack|backtrace)\w*|show_(stack|regs)|walk_stackframe|warn(_slowpath_\w+)?|report_bug"
    r"|print_(report|address_description|trailer|\w+_bug|bad_irq_dependency|lock_\w+)"
    r"|(kasan|asan|hwasan|ubsan|kmemleak)_\w+|check_region_inline|(object|slab)_err"
    r"|lockdep_rcu_suspicious|schedule_bug|might_(sleep|resched|fault)"
)
# Functions that act on an object that their caller supplies, so the fault is the caller's.
_LIBRARY_FUNCTIONS = (
    # Allocators.
    r"(kv?|v|devm_k)[mzc]alloc\w*|kv?realloc\w*|(kv?|v)free\w*|kmem_cache_\w+|kv?(mem|str)n?dup\w*"
    r"|v?(mem|strn)dup_user\w*|kv?asprintf\w*|(do_)?slab_(alloc|free|post_alloc|pre_alloc)\w*"
    r"|do_kmalloc_node|(alloc|free)_(frozen_)?pages\w*|prepare_alloc_pages|folio_alloc\w*"
    r"|get_(free_pages|zeroed_page)\w*|pcpu_alloc\w*|create_object|poison_slab_object"
    r"|check_(object|bytes_and_report|slab)|(alloc|free)_debug_processing|free_to_partial_list"
    # Memory and string access.
    r"|(pi_)?mem(cpy|move|set|cmp|chr)(_orig|_erms|_generic)?|(sized_)?str[nls]?(len|cpy|cmp|cat)"
    r"|str[nr]?chr|(arch_|raw_)?copy_(from|to)_user|strncpy_from_user|rep_movs_alternative"
    r"|check_(object_size|heap_object)|usercopy_abort|fortify_(panic|report)"
    r"|list_(add|del_entry)_valid\w*|refcount_warn_saturate"
    # Locks, and other functions that may sleep.
    r"|lock_(acquire|acquired|release|contended|sync)|(mark|validate|register)_(lock|chain)\w*"
    r"|check_(noncircular|prevs?_add|irq_usage|deadlock|wait_context)|mark_(usage|held_locks)"
    r"|lockdep_\w+|trace_hardirqs_\w+|debug_check_no_locks_\w+|assign_lock_key|(spin|rwlock)_bug"
    r"|(do_)?raw_(spin|read|write)_\w*lock\w*|mutex_\w*lock\w*|(down|up)(_(read|write)\w*)?"
    r"|rwsem_\w+|cond_resched|wait_for_completion\w*|synchronize_rcu\w*"
)
_REPORTING_FUNCTION = re.compile(rf"_*({_REPORTING_FUNCTIONS})")
_LIBRARY_FUNCTION = re.compile(rf"_*({_REPORTING_FUNCTIONS}|{_LIBRARY_FUNCTIONS})")

_NAMED_REGISTER = re.compile(
    r"\b(?!g0)(R[A-D]X|R[SD]I|RBP|R\d\d|[xastgoli]\d\d?) ?: ([0-9a-f]{16})\b"
)
_NUMBERED_REGISTERS = re.compile(r"Krnl GPRS:((\s+[0-9a-f]{16}){16})")
_FAULT_ADDRESS = re.compile(r"address:? (?:0x)?([0-9a-f]{8,16})\b")
# List, slab and stack poison.
_POISON_PREFIXES = ("dead", "6b6b6b", "5a5a5a", "fefefe", "aaaaaa")
_MAX_FIELD_OFFSET = 4096


@dataclass(frozen=True)
class StackFrame:
    text: str  # its line in the log
    symbol: str
    offset: int
    size: int
    address: int | None  # at run time, if the log has it
    is_program_counter: bool  # otherwise a return address

    @property
    def function(self) -> str:
        """`symbol` without a suffix such as `.isra.0` or `.cold`."""
        return self.symbol.partition(".")[0]


@dataclass(frozen=True)
class StackTrace:
    title: str  # empty for the stack on which the report happened
    frames: list[StackFrame] = field(default_factory=list)


def parse_frame(line: str) -> StackFrame | None:
    """The frame on `line` of a stack trace, or the program counter of a register dump."""
    program_counter = _PROGRAM_COUNTER.match(line)
    if match := program_counter or _RETURN_ADDRESS.match(line):
        address = int(match["address"], 16) if match["address"] else None
        return _create_frame(match, address, bool(program_counter))
    return None


def find_symbol_reference(line: str) -> StackFrame | None:
    """The first `symbol+offset/size` anywhere in `line`."""
    match = SYMBOL.search(line)
    return _create_frame(match, None, False) if match else None


def _create_frame(
    match: re.Match[str], address: int | None, is_program_counter: bool
) -> StackFrame:
    offset, size = int(match["offset"], 16), int(match["size"], 16)
    return StackFrame(match.string, match["symbol"], offset, size, address, is_program_counter)


def is_stack_title(line: str) -> bool:
    return bool(_MAIN_TITLE.match(line) or _SECONDARY_TITLE.match(line))


def parse_stack_traces(lines: Sequence[str]) -> list[StackTrace]:
    """The stack on which the report in `lines` happened, and then its other stacks."""
    main = current = StackTrace("")
    traces = [main]
    for line in lines:
        frame = parse_frame(line)
        if _MAIN_TITLE.match(line) or (frame and frame.is_program_counter):
            current = main
        elif _SECONDARY_TITLE.match(line):
            current = StackTrace(line)
            traces.append(current)
        if frame and not _repeats_program_counter(current, frame):
            current.frames.append(frame)
    return traces


def _repeats_program_counter(trace: StackTrace, frame: StackFrame) -> bool:
    """Most architectures print the program counter again, at the top of the call trace."""
    return any(
        last.is_program_counter and (last.symbol, last.offset) == (frame.symbol, frame.offset)
        for last in trace.frames[-1:]
    )


def is_reporting_frame(frame: StackFrame) -> bool:
    return bool(_REPORTING_FUNCTION.fullmatch(frame.function))


def is_library_frame(frame: StackFrame) -> bool:
    """Whether `frame` is in a sanitizer, an allocator, a lock or a similar primitive."""
    return bool(_LIBRARY_FUNCTION.fullmatch(frame.function))


def skip_library_frames(frames: Sequence[StackFrame]) -> Sequence[StackFrame]:
    """`frames` from the first that is no library frame. That frame is the report's site."""
    for index, frame in enumerate(frames):
        # A sanitizer calls only its own helpers, whatever their names.
        is_helper = any(map(is_reporting_frame, frames[index + 1 : index + 2]))
        if not (is_library_frame(frame) or is_helper):
            return frames[index:]
    return ()


def find_invalid_pointers(lines: Sequence[str]) -> frozendict[str, str]:
    """The registers that may hold the bad pointer of the oops in `lines`: hex, by gdb's name."""
    text = "\n".join(lines)
    registers: dict[str, str] = {}
    if numbered := _NUMBERED_REGISTERS.search(text):
        registers = {f"r{index}": value for index, value in enumerate(numbered[1].split())}
    for name, value in _NAMED_REGISTER.findall(text):
        # A later dump is that of an interrupted context.
        registers.setdefault(name.lower().replace("r0", "r"), value)
    fault_addresses = [int(address, 16) for address in _FAULT_ADDRESS.findall(text)]

    def is_invalid(value: str) -> bool:
        distances = (abs(int(value, 16) - address) for address in (0, 2**64, *fault_addresses))
        return value.startswith(_POISON_PREFIXES) or min(distances) < _MAX_FIELD_OFFSET

    return frozendict({name: value for name, value in registers.items() if is_invalid(value)})
