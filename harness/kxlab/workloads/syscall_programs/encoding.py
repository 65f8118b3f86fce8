"""Encodes a program as the words that rootfs/guest/programs/interpreter.c executes."""

import sys
from array import array
from collections.abc import Iterable, Sequence
from enum import IntEnum, auto

from kxlab.workloads.syscall_programs.abi import Abi
from kxlab.workloads.syscall_programs.memory import CallLayout, Region
from kxlab.workloads.syscall_programs.program import Call, Pattern, Program, Reference
from kxlab.workloads.syscall_programs.snippets import PSEUDO_CALLS, SPAWN

NO_CALL = 0xFFFF
_ARGUMENT_COUNT = 6
_FIRST_PSEUDO_KIND = 2
_WORD_MASK = 2**32 - 1


class _Operation(IntEnum):
    WRITE = 0
    PATTERN = auto()
    POISON = auto()
    STORE = auto()
    CALL = auto()
    LOAD = auto()
    NORMALIZE = auto()
    OUTPUT = auto()
    DIGEST = auto()
    COMMIT = auto()
    RETURN = auto()


def encode_program(program: Program, abis: Sequence[Abi]) -> bytes:
    fault_call = NO_CALL if program.fault_call is None else program.fault_call
    encoder = _Encoder(abis)
    words = encoder.encode_task(program.calls, 0)
    encoded = array("I", [len(words), program.id, fault_call, *words])
    if abis[0].byte_order != sys.byteorder:
        encoded.byteswap()
    return encoded.tobytes()


class _Encoder:
    def __init__(self, abis: Sequence[Abi]) -> None:
        self._abis, self._byte_order = abis, abis[0].byte_order
        self._call_count = self._task_count = 0

    def encode_task(self, calls: Iterable[Call], task_index: int) -> list[int]:
        words = []
        for call in calls:
            index, layout, body = self._call_count, CallLayout(call, task_index), []
            self._call_count += 1
            if call.name == SPAWN:
                self._task_count += 1
                body = self.encode_task(call.body, self._task_count)
            for region in layout.regions:
                words += self._encode_input(region)
            words += self._encode_call(layout, index, len(body))
            for region in layout.regions:
                words += _encode_output(region) if region.pointer.is_output else ()
            words += (_Operation.COMMIT, *body)
        return [*words, _Operation.RETURN]

    def _encode_input(self, region: Region) -> list[int]:
        words: list[int] = []
        if region.pointer.is_output:
            words += (_Operation.POISON, region.address, region.size + region.guard_size)
        if not region.pointer.is_input:
            return words
        if not isinstance(region.pointer.target, Pattern):
            content = array("I", region.render_content(self._byte_order) + bytes(-region.size % 4))
            if self._byte_order != sys.byteorder:
                content.byteswap()
            words += (_Operation.WRITE, region.address, region.size, *content)
        for field in region.fields:
            if isinstance(field.value, Pattern):
                words += (_Operation.PATTERN, field.address, field.size, field.value.seed)
            elif isinstance(field.value, Reference):
                words += (_Operation.STORE, field.address, field.size, field.value.variable)
        return words

    def _encode_call(self, layout: CallLayout, index: int, body_word_count: int) -> list[int]:
        call = layout.call
        if call.name in PSEUDO_CALLS:
            kind, number = _FIRST_PSEUDO_KIND + PSEUDO_CALLS.index(call.name), body_word_count
        else:
            kind = int(call.is_compat)
            number = self._abis[kind].get_call_number(call.name) or 0
        reference_mask, arguments = 0, [0] * 2 * _ARGUMENT_COUNT
        for position, argument in enumerate(layout.arguments):
            if isinstance(argument, Reference):
                reference_mask |= 1 << position
                arguments[2 * position] = argument.variable
            else:
                arguments[2 * position] = argument.value & _WORD_MASK
                arguments[2 * position + 1] = argument.value >> 32 & _WORD_MASK
        header = index, kind, number, call.normalizer, call.variable, reference_mask
        return [_Operation.CALL, *header, *arguments]


def _encode_output(region: Region) -> list[int]:
    words: list[int] = []
    for field in region.fields:
        if field.output and field.output.variable:
            words += (_Operation.LOAD, field.address, field.size, field.output.variable)
        if field.output and field.output.normalizer:
            words += (_Operation.NORMALIZE, field.address, field.size, field.output.normalizer)
    operation = _Operation.OUTPUT if region.is_verbatim else _Operation.DIGEST
    return [*words, operation, region.address, region.size + region.guard_size]
