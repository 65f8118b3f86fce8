"""Decodes what the guest recorded of each program into named observations."""

import errno
import signal
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field

from kxlab.workloads.syscall_programs import texts
from kxlab.workloads.syscall_programs.abi import Abi
from kxlab.workloads.syscall_programs.memory import CallLayout, Region, iterate_task_indices
from kxlab.workloads.syscall_programs.program import Bytes, Call, Pointer, Program
from kxlab.workloads.syscall_programs.snippets import READ_TEXT

RESULT = "result"
UNMOUNT = "umount"
NEVER_RETURNS = "no result (still blocked)"

# As in rootfs/guest/programs/.
_SIGNAL_RECORD, _END_RECORD = 0xFFF0, 0xFFF1
_HEAD_SIZE, _HASH_SIZE = 32, 4
_OUTCOME_HEADER, _RECORD_HEADER = "2I2i", "2Hiq"
_STATUS_STUCK = -1


@dataclass
class Observation:
    """What one call did. The index after the last call stands for unmounting the tmpfs."""

    position: int  # how many calls of the main task had returned before it
    fields: dict[str, str] = field(default_factory=dict)


def _get_format(abi: Abi, layout: str) -> str:
    return ("<" if abi.byte_order == "little" else ">") + layout


def split_outcomes(data: bytes, abi: Abi) -> dict[int, bytes]:
    """The outcome of each program that finished, by its id. Equal bytes mean equal behaviour."""
    header, outcomes, offset = struct.Struct(_get_format(abi, _OUTCOME_HEADER)), {}, 0
    while offset + header.size <= len(data):
        program_id, record_size, _, _ = header.unpack_from(data, offset)
        end = offset + header.size + record_size
        if end <= len(data):
            outcomes[program_id] = data[offset:end]
        offset = end
    return outcomes


def get_subject(call: Call) -> str:
    """The name under which the differences of `call` are grouped."""
    match call.name, call.arguments:
        case name, [Pointer(target=Bytes(data=path)), *_] if name == READ_TEXT:
            return path.rstrip(b"\0").decode()
    return call.name


class OutcomeDecoder:
    def __init__(self, program: Program, abi: Abi) -> None:
        self._abi, self._calls = abi, list(iterate_task_indices(program))
        self._decoded: dict[tuple[int, int, int, bytes], dict[str, str]] = {}

    def decode_outcome(self, outcome: bytes) -> dict[int, Observation]:
        """Observations by the index of the call."""
        header = struct.Struct(_get_format(self._abi, _OUTCOME_HEADER))
        _, _, status, unmount_error = header.unpack_from(outcome)
        observations: dict[int, Observation] = {}
        position, signals = 0, list[str]()
        for index, error, value, data in self._iterate_records(outcome[header.size :]):
            if index == _SIGNAL_RECORD:
                signals.append(self._format_signal(value, error, data))
            elif index < len(self._calls):
                fields = dict(self._decode_call(index, error, value, data))
                fields["signals"], signals = "; ".join(signals) or "none", []
                observations[index] = Observation(position, fields)
                if self._calls[index][1]:
                    fields["returns after"] = f"{position} calls of the main task"
                else:
                    position += 1
        for index, (_, task_index) in enumerate(self._calls):
            if index not in observations:
                result = NEVER_RETURNS if task_index else _describe_exit(status)
                observations[index] = Observation(position, {RESULT: result})
        unmount_result = self._format_error(unmount_error) if unmount_error else "0"
        observations[len(self._calls)] = Observation(position + 1, {RESULT: unmount_result})
        return observations

    def _iterate_records(self, data: bytes) -> Iterator[tuple[int, int, int, bytes]]:
        header, offset = struct.Struct(_get_format(self._abi, _RECORD_HEADER)), 0
        while offset + header.size <= len(data):
            index, size, error, value = header.unpack_from(data, offset)
            if index == _END_RECORD:
                return
            offset += header.size + size
            yield index, error, value, data[offset - size : offset]

    def _decode_call(self, index: int, error: int, value: int, data: bytes) -> dict[str, str]:
        if (key := (index, error, value, data)) in self._decoded:
            return self._decoded[key]
        call, task_index = self._calls[index]
        fields = {RESULT: self._format_error(error) if error else _format_integer(value)}
        if call.name == READ_TEXT and not error:
            fields |= texts.parse_fields(get_subject(call), data.decode(errors="replace"))
        elif data:
            for region in (x for x in CallLayout(call, task_index).regions if x.pointer.is_output):
                size = region.size + region.guard_size
                size = size if region.is_verbatim else min(size, _HEAD_SIZE) + _HASH_SIZE
                fields |= self._decode_region(region, data[:size])
                data = data[size:]
        self._decoded[key] = fields
        return fields

    def _decode_region(self, region: Region, data: bytes) -> dict[str, str]:
        if not region.is_verbatim:
            return {region.name: f"{data[:-_HASH_SIZE].hex()} (hash {data[-_HASH_SIZE:].hex()})"}
        fields, remainder = {}, bytearray(data)
        for each in region.fields:
            start = each.address - region.address
            content = data[start : start + each.size]
            remainder[start : start + len(content)] = bytes(len(content))
            name = f"{region.name}, {each.name}" if each.name else region.name
            if each.size > 8 or isinstance(each.value, Bytes):
                fields[name] = content.hex()
            else:
                fields[name] = _format_integer(int.from_bytes(content, self._abi.byte_order))
        fields[f"{region.name}, other bytes"] = remainder.hex(" ", -8)
        return fields

    def _format_error(self, number: int) -> str:
        names = (x for x in errno.errorcode.values() if self._abi.values.get(x) == number)
        return next(names, f"error {number}")

    def _format_signal(self, number: int, code: int, data: bytes) -> str:
        names = (x.name for x in signal.Signals if self._abi.values.get(x.name) == number)
        details = struct.unpack(_get_format(self._abi, "2q"), data[:16].ljust(16))
        name = next(names, f"signal {number}")
        return f"{name} with si_code {code} ({', '.join(map(_format_integer, details))})"


def _format_integer(value: int) -> str:
    return str(value) if abs(value) < 2**24 else hex(value)


def _describe_exit(status: int) -> str:
    if status == _STATUS_STUCK:
        return NEVER_RETURNS
    if status & 0x7F:
        return f"the process dies of signal {status & 0x7F}"
    return f"the process exits with status {status >> 8}"
