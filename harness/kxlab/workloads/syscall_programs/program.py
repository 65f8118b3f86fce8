"""A generated program: calls with concrete arguments, for one architecture."""

from collections.abc import Iterable, Iterator
from enum import IntEnum

from msgspec.structs import force_setattr, replace

from kxlab.model.base import Record

NO_VARIABLE = 0


class Normalizer(IntEnum):
    """How the guest rewrites a result that may differ between correct kernels.

    The values are those of rootfs/guest/programs/interpreter.c.
    """

    RAW = 0
    IGNORED = 1
    NONZERO = 2
    TIMESTAMP = 3
    DURATION = 4
    PROCESS_ID = 5
    ADDRESS = 6


class _Node(Record, frozen=True, tag=True, array_like=True, gc=False):
    pass


class Number(_Node, frozen=True):
    value: int
    label: str = ""  # a C expression, if the value is made of named constants
    undescribed: int = 0  # the flags or the command in `value` that the description lacks

    def __post_init__(self) -> None:
        """Arithmetic on boundary values overflows, and msgpack stores at most 64 bits."""
        if not -(2**63) <= self.value < 2**64:
            force_setattr(self, "value", self.value % 2**64)
        if not -(2**63) <= self.undescribed < 2**64:
            force_setattr(self, "undescribed", self.undescribed % 2**64)


class Reference(_Node, frozen=True):
    """The resource that an earlier call returned."""

    variable: int


class Length(_Node, frozen=True):
    """The size of what a neighbouring argument or field points to."""

    in_elements: bool
    delta: int = 0


class Output(_Node, frozen=True):
    """A field that the kernel writes."""

    initial: Value
    normalizer: Normalizer = Normalizer.RAW
    variable: int = NO_VARIABLE  # receives the resource in it


class Bytes(_Node, frozen=True):
    data: bytes


class Pattern(_Node, frozen=True):
    """`size` bytes that the guest computes from `seed`."""

    size: int
    seed: int


class Member(_Node, frozen=True):
    name: str
    offset: int
    size: int
    value: Value


class Aggregate(_Node, frozen=True):
    """A struct, an array, or a single integer in memory."""

    size: int
    members: tuple[Member, ...]


class Pointer(_Node, frozen=True):
    target: Value
    is_input: bool = True
    is_output: bool = False
    accessible_size: int = -1  # if not negative, an unmapped page follows this many bytes


type Value = Number | Reference | Length | Output | Bytes | Pattern | Aggregate | Pointer


class Call(Record, frozen=True, array_like=True):
    name: str
    arguments: tuple[Value, ...]
    origin: tuple[int, int]  # the indices of its snippet, and of its statement in that
    is_compat: bool = False
    variable: int = NO_VARIABLE
    normalizer: Normalizer = Normalizer.RAW
    resources: tuple[tuple[int, str], ...] = ()  # the variables that it defines, and their kinds
    body: tuple[Call, ...] = ()  # what the task that `spawn` starts does


class Program(Record, frozen=True):
    id: int
    groups: tuple[int, ...]  # indices into the descriptions
    calls: tuple[Call, ...]
    fault_call: int | None = None  # the index of a call whose allocations fail, each in one run

    def list_calls(self) -> list[Call]:
        """Those of every task. A call's index in this list identifies it."""
        return [each for call in self.calls for each in (call, *call.body)]

    def remove_calls(self, indices: Iterable[int]) -> Program:
        """The program without these calls, their bodies, and the calls that use their results."""
        removed_indices, removed_variables = set(indices), set[int]()
        next_index = 0

        def filter_calls(calls: tuple[Call, ...], is_removed: bool) -> tuple[Call, ...]:
            nonlocal next_index
            remaining_calls = []
            for call in calls:
                removes_call = (
                    is_removed
                    or next_index in removed_indices
                    or not removed_variables.isdisjoint(list_references(call))
                )
                next_index += 1
                body = filter_calls(call.body, removes_call)
                if removes_call:
                    removed_variables.update(variable for variable, _ in call.resources)
                else:
                    remaining_calls.append(replace(call, body=body))
            return tuple(remaining_calls)

        return replace(self, calls=filter_calls(self.calls, False))


def iterate_values(values: Iterable[Value]) -> Iterator[Value]:
    """`values`, and all that they contain or point to."""
    for value in values:
        yield value
        match value:
            case Pointer():
                yield from iterate_values([value.target])
            case Output():
                yield from iterate_values([value.initial])
            case Aggregate():
                yield from iterate_values(member.value for member in value.members)


def list_references(call: Call) -> list[int]:
    return [x.variable for x in iterate_values(call.arguments) if isinstance(x, Reference)]


def get_size(value: Value) -> int:
    """The bytes that `value` occupies as the target of a pointer."""
    match value:
        case Bytes():
            return len(value.data)
        case Pattern() | Aggregate():
            return value.size
    raise TypeError(f"{value} has no size; wrap it in a type such as u32()")
