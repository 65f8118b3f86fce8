"""Lays a call's arguments out in the guest's memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from kxlab.workloads.syscall_programs.program import (
    Aggregate,
    Bytes,
    Call,
    Length,
    Number,
    Output,
    Pattern,
    Pointer,
    Program,
    Reference,
    Value,
    get_size,
)

# As in rootfs/guest/programs/runtime.h: an area for each task, then one that ends the mapping.
DATA_ADDRESS = 0x20000000
DATA_END = 0x20120000
MAX_TASKS = 8
_TASK_AREA_SIZE = 0x20000
MAX_BUFFER_SIZE = _TASK_AREA_SIZE - 0x4000

_GUARD_SIZE = 8  # after an output, to show a write past its end
_MAX_VERBATIM_SIZE = 512

type Scalar = Number | Reference


@dataclass(frozen=True)
class Field:
    name: str
    address: int
    size: int
    value: Scalar | Bytes | Pattern
    output: Output | None


@dataclass
class Region:
    """What one pointer points to. It ends at an unmapped page if the pointer was meant to fault."""

    name: str
    address: int
    size: int
    pointer: Pointer
    guard_size: int
    fields: list[Field] = field(default_factory=list)

    @property
    def is_verbatim(self) -> bool:
        """Whether the guest reports all of it, and not its start and a hash."""
        return isinstance(self.pointer.target, Aggregate) and self.size <= _MAX_VERBATIM_SIZE

    def render_content(self, byte_order: Literal["little", "big"]) -> bytes:
        """Its bytes before the call, with zeros for patterns and resources."""
        content = bytearray(self.size)
        for each in self.fields:
            start = each.address - self.address
            if isinstance(each.value, Number):
                number = each.value.value % 256**each.size
                content[start : start + each.size] = number.to_bytes(each.size, byte_order)
            elif isinstance(each.value, Bytes):
                data = each.value.data[: each.size]
                content[start : start + len(data)] = data
        return bytes(content)


class CallLayout:
    def __init__(self, call: Call, task_index: int) -> None:
        self.call, self.regions = call, list[Region]()
        self._area_address = DATA_ADDRESS + task_index % MAX_TASKS * _TASK_AREA_SIZE
        self._used_size = 0
        self.arguments = [
            self._lower_scalar(
                value, f"argument {index + 1}", _find_neighbour(call.arguments, index)
            )
            for index, value in enumerate(call.arguments)
        ]

    def _lower_scalar(self, value: Value, name: str, neighbour: Pointer | None) -> Scalar:
        match value:
            case Number() | Reference():
                return value
            case Pointer():
                return Number(self._add_region(value, name, neighbour))
            case Output():
                return self._lower_scalar(value.initial, name, neighbour)
            case Length():
                return Number(_measure_target(neighbour, value.in_elements) + value.delta)
        raise TypeError(f"{name} of {self.call.name} is no integer; wrap it in ptr()")

    def _add_region(self, pointer: Pointer, name: str, neighbour: Pointer | None) -> int:
        size = get_size(pointer.target)
        if pointer.accessible_size >= 0:
            size = min(size, pointer.accessible_size)
            region = Region(name, DATA_END - size, size, pointer, 0)
        else:
            padded_size = (size + _GUARD_SIZE + 63) // 64 * 64
            if self._used_size + padded_size > _TASK_AREA_SIZE:
                self._used_size = 0
            region = Region(name, self._area_address + self._used_size, size, pointer, _GUARD_SIZE)
            self._used_size += padded_size
        self.regions.append(region)
        self._add_fields(region, pointer.target, "", region.address, size, neighbour)
        return region.address

    def _add_fields(
        self,
        region: Region,
        value: Value,
        name: str,
        address: int,
        size: int,
        neighbour: Pointer | None,
    ) -> None:
        accessible_size = min(size, region.address + region.size - address)
        if isinstance(value, Aggregate):
            values = [member.value for member in value.members]
            for index, member in enumerate(value.members):
                separator = "." if name and member.name[:1].isidentifier() else ""
                member_name = f"{name}{separator}{member.name}"
                member_neighbour = _find_neighbour(values, index) or neighbour
                member_address = address + member.offset
                self._add_fields(
                    region, member.value, member_name, member_address, member.size, member_neighbour
                )
        elif isinstance(value, Bytes | Pattern) and accessible_size > 0:
            size = min(accessible_size, get_size(value))
            region.fields.append(Field(name, address, size, value, None))
        elif accessible_size == size > 0:
            scalar = self._lower_scalar(value, f"{region.name}, {name}", neighbour)
            output = value if isinstance(value, Output) else None
            region.fields.append(Field(name, address, size, scalar, output))


def _find_neighbour(values: Sequence[Value], index: int) -> Pointer | None:
    """If values[index] may hold a length: the nearest pointer before it, or else after it."""
    if isinstance(values[index], Number | Reference):
        return None
    candidates = (*reversed(values[:index]), *values[index + 1 :])
    return next((value for value in candidates if isinstance(value, Pointer)), None)


def _measure_target(pointer: Pointer | None, in_elements: bool) -> int:
    if not pointer:
        return 0
    if in_elements and isinstance(pointer.target, Aggregate):
        return len(pointer.target.members)
    return get_size(pointer.target)


def iterate_task_indices(program: Program) -> Iterator[tuple[Call, int]]:
    """Each of `program.list_calls()`, with the number of the task that makes it."""
    task_count = 0
    for call in program.calls:
        yield call, 0
        task_count += call.name == "spawn"
        yield from ((inner, task_count) for inner in call.body)
