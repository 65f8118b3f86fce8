"""Prints a program's calls in the style of strace."""

from kxlab.workloads.syscall_programs.memory import CallLayout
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
    iterate_values,
    list_references,
)

_MAX_VALUE_LENGTH = 90


def format_number(number: Number) -> str:
    if -4096 <= number.value <= 70000:
        return str(number.value)
    return hex(number.value % 2**64)


def format_program(program: Program) -> list[str]:
    """One line for each of `program.list_calls()`. The calls of a further task are indented."""
    used_variables = {x for call in program.list_calls() for x in list_references(call)}
    lines = []
    for call in program.calls:
        lines.append(_format_call(call, used_variables))
        lines += (f"    {_format_call(inner, used_variables)}" for inner in call.body)
    return lines


def _format_call(call: Call, used_variables: set[int]) -> str:
    lowered_arguments = CallLayout(call, 0).arguments
    arguments = (
        _format_value(lowered if isinstance(argument, Length) else argument)
        for argument, lowered in zip(call.arguments, lowered_arguments, strict=True)
    )
    target = f"v{call.variable} = " if call.variable in used_variables else ""
    suffix = " as a 32-bit call" if call.is_compat else ""
    return f"{target}{call.name}({', '.join(arguments)}){suffix}"


def _format_value(value: Value) -> str:
    match value:
        case Number():
            text = value.label or format_number(value)
        case Reference():
            text = f"v{value.variable}"
        case Length():
            text = "its length" + (f" {value.delta:+}" if value.delta else "")
        case Output():
            text = f"new v{value.variable}" if value.variable else _format_value(value.initial)
        case Bytes():
            text = '"' + repr(value.data.removesuffix(b"\0"))[2:-1] + '"'
        case Pattern():
            text = f"<{value.size} bytes>"
        case Aggregate():
            members = (
                f"{x.name}=" * x.name.isidentifier() + _format_value(x.value)
                for x in value.members
                if not x.name.isidentifier() or _format_value(x.value) != "0"
            )
            text = "{" + ", ".join(members) + "}"
        case Pointer():
            text = _format_pointer(value)
    return text if len(text) <= _MAX_VALUE_LENGTH else f"{text[:_MAX_VALUE_LENGTH]}..."


def _format_pointer(pointer: Pointer) -> str:
    has_resource = any(isinstance(x, Output) and x.variable for x in iterate_values([pointer]))
    if pointer.is_input or has_resource or isinstance(pointer.target, Pattern):
        text = _format_value(pointer.target)
    else:
        text = "<output>"
    if pointer.accessible_size >= 0:
        return f"{text} unmapped after {pointer.accessible_size} bytes"
    return text
