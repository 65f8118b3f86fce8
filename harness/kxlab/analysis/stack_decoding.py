"""Resolves the stacks of a kernel report to source lines, and to a breakpoint for gdb."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

from kxlab.analysis.symbols import Frame, InlineChain, KernelSymbols
from kxlab.guest import splats, stack_traces
from kxlab.guest.stack_traces import StackFrame
from kxlab.model.records import Diagnostic

_MAX_CALLER_DEPTH = 64


class DecodedReport:
    """A report, as the console's parser returns it, and the symbols of the kernel that gave it."""

    def __init__(self, report: Diagnostic, symbols: KernelSymbols) -> None:
        self._report, self._symbols = report, symbols
        self._traces = stack_traces.parse_stack_traces(report.lines)
        self._site_frames = stack_traces.skip_library_frames(self._traces[0].frames)
        self._is_assertion = any(
            splats.WARN.match(line) or splats.BUG.match(line) for line in report.lines
        )

    def format_lines(self, describe_change: Callable[[Frame], str]) -> Iterator[str]:
        """The report's lines, with one line for each function of a frame's inline chain."""
        for line in self._report.lines:
            frame = stack_traces.parse_frame(line)
            if not (frame and (chain := self._get_chain(frame))):
                yield line
                frame = stack_traces.find_symbol_reference(line)
                if frame and splats.LOCK_ACQUISITION.match(line):
                    yield from _format_chain(frame, self._get_chain(frame), describe_change)
            elif not stack_traces.is_reporting_frame(frame) or any(map(describe_change, chain)):
                yield from _format_chain(frame, chain, describe_change)

    def find_slide(self) -> int | None:
        """The kernel's run-time address minus its link address, if the report has an address."""
        for frame in self._traces[0].frames:
            link_address = self._find_link_address(frame)
            if frame.address is not None and link_address is not None:
                return frame.address - link_address
        return None

    def create_gdb_commands(self, slide: int) -> list[str]:
        """Commands that run the guest until the report happens, and then select its frame."""
        location = self._select_breakpoint(slide)
        commands = [f"break {location}"] if location else []
        # If the report does not recur, or its breakpoint is missed, a crash still stops the guest.
        commands += ["break panic", "continue", f"backtrace {_MAX_CALLER_DEPTH}"]
        if self._site_frames and (function := self._get_outer_function(self._site_frames[0])):
            commands.append(f"frame function {function}")
        return commands

    def _select_breakpoint(self, slide: int) -> str:
        """The argument for gdb's `break`, or "". The site itself may run often without a fault."""
        frames, lines = self._traces[0].frames, self._report.lines
        if splats.PANIC.match(self._report.message):
            return ""
        warnings = (stack_traces.find_symbol_reference(x) for x in lines if splats.WARN.match(x))
        dump_indexes = [i for i, x in enumerate(frames) if x.function.startswith("dump_stack")]
        # A report without a function is not identified by its stack, which may be a guess.
        site = self._site_frames[:1] if self._report.function else ()
        callers: Sequence[StackFrame] = ()
        conditions = []
        if warning := next(warnings, None):
            address = self._find_link_address(warning)
            callers = site if stack_traces.is_library_frame(warning) else ()
        elif not frames:
            has_locks = any(map(splats.LOCK_ACQUISITION.match, lines))
            return "lockdep_print_held_locks" if has_locks else ""
        elif frames[0].is_program_counter:
            address = self._find_instruction(frames[0])
            conditions = [
                f"(unsigned long) ${name} == 0x{value}"
                for name, value in self._report.registers.items()
            ]
        elif splats.is_leak(self._report.message):
            allocation, *callers = self._site_frames[:2] or frames[:1]
            address = self._find_link_address(allocation)
        elif dump_indexes:
            address = self._find_symbol_address(frames[dump_indexes[0]])
            callers = [*frames[dump_indexes[-1] + 1 :][:1], *site]
        else:
            address = self._find_link_address(frames[0])
            callers = site
        if address is None:
            return ""
        names = dict.fromkeys(filter(None, map(self._get_outer_function, callers)))
        conditions += (f'$_any_caller_is("{name}", {_MAX_CALLER_DEPTH})' for name in names)
        location = f"*{(address + slide) % 2**64:#x}"
        return f"{location} if {' && '.join(conditions)}" if conditions else location

    def _get_outer_function(self, frame: StackFrame) -> str:
        """The name in the debug information, which gdb uses. A symbol may be an alias of it."""
        chain = self._get_chain(frame)
        return chain[-1].function if chain and chain[-1].function.isidentifier() else ""

    def _get_chain(self, frame: StackFrame) -> InlineChain:
        address = self._find_instruction(frame)
        return () if address is None else self._chains.get(address, ())

    @cached_property
    def _chains(self) -> dict[int, InlineChain]:
        frames = (
            stack_traces.parse_frame(line) or stack_traces.find_symbol_reference(line)
            for line in self._report.lines
        )
        addresses = (self._find_instruction(frame) for frame in frames if frame)
        chains = self._symbols.resolve_inline_chains({x for x in addresses if x is not None})
        return {address: chain for address, chain in chains if chain[0].line}

    def _find_instruction(self, frame: StackFrame) -> int | None:
        """A link address inside the instruction that `frame` was executing."""
        if (address := self._find_link_address(frame)) is None:
            return None
        code = self._symbols.kernel.configuration.arch.code
        if not frame.is_program_counter:
            return address - min(code.return_offset, frame.offset)
        is_trap = self._is_assertion and frame in self._traces[0].frames[:1]
        return address - code.trap_offset if is_trap else address

    def _find_link_address(self, frame: StackFrame) -> int | None:
        address = self._find_symbol_address(frame)
        return None if address is None else address + frame.offset

    def _find_symbol_address(self, frame: StackFrame) -> int | None:
        candidates = self._symbols.functions_by_name.get(frame.symbol)
        if not candidates:
            return self._symbols.elf.find_symbol_address(frame.symbol)
        # Static functions can share a name. The size in the log includes the padding after them.
        return min(candidates, key=lambda x: (x.size > frame.size, abs(frame.size - x.size))).value


def _format_chain(
    frame: StackFrame, chain: Sequence[Frame], describe_change: Callable[[Frame], str]
) -> Iterator[str]:
    for depth, location in enumerate(chain, 1):
        name = f"{location.function} (inlined)"
        if depth == len(chain):
            name = f"{frame.symbol}+{frame.offset:#x}/{frame.size:#x}"
        change = describe_change(location)
        marker = f"  <- {change}" if change else ""
        yield f"  {name} {location.path.removeprefix('/kxlab/out/')}:{location.line}{marker}"
