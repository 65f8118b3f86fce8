"""Prints a program as a C file that needs only the C library."""

import re
from collections.abc import Iterator, Sequence

from kxlab.config.architecture import ROOTFS_DIRECTORY, Arch
from kxlab.workloads.syscall_programs.abi import Abi
from kxlab.workloads.syscall_programs.listing import format_number, format_program
from kxlab.workloads.syscall_programs.memory import CallLayout, Region, Scalar, iterate_task_indices
from kxlab.workloads.syscall_programs.program import Bytes, Number, Pattern, Program, Reference
from kxlab.workloads.syscall_programs.snippets import READ_TEXT, SPAWN

_RUNTIME_DIRECTORY = ROOTFS_DIRECTORY / "guest" / "programs"
_ARGUMENT_COUNT = 6
# The C expressions for the pseudo-calls, by their arguments.
_PSEUDO_CALLS = {
    "mmap": "(long)mmap((void *){0}, {1}, (int){2}, (int){3}, (int){4}, {5})",
    "load": "access_byte({0}, -1)",
    "store": "access_byte({0}, {1} & 0xff)",
    "delay": "delay({0})",
    READ_TEXT: "print_text((char *){0}, {1}, (char *){2})",
    "install_handler": "install_handler({0}, {1}, {2})",
}


def render_reproducer(
    program: Program, arch: Arch, abis: Sequence[Abi], comment_lines: Sequence[str]
) -> str:
    """`comment_lines` open the file. Call numbers and constants are those of `arch`."""
    bodies: dict[int, list[str]] = {}
    task_count, listing = 0, format_program(program)
    for index, (call, task_index) in enumerate(iterate_task_indices(program)):
        if call.name == SPAWN:
            task_count += 1
            bodies[task_count] = []
        statements = _render_call(CallLayout(call, task_index), index, task_count, abis)
        if index == program.fault_call:
            statements = _add_fault_injection(statements)
        body = bodies.setdefault(task_index, [])
        body += ["", f"/* {_escape_comment(listing[index].strip())} */", *statements]
        if task_count and not task_index:
            body.append("sched_yield();")
    header = [*comment_lines, "", f"For {arch.name}. Build it, and run it as root in a QEMU guest:"]
    header.append(f"    {arch.userland.cc} -static -o reproducer THIS_FILE")
    if program.fault_call is not None:
        header.append(
            "With FAIL_NTH=1, 2, ..., that allocation of the call after arm_fault() fails."
        )
    parts = [
        "\n".join(["/*", *(f" * {_escape_comment(x)}".rstrip() for x in header), " */"]),
        "#define _GNU_SOURCE",
        (_RUNTIME_DIRECTORY / "runtime.h").read_text(),
    ]
    if any(call.is_compat for call in program.list_calls()):
        parts.append(arch.get_file_path("arch.h").read_text())
    parts.append((_RUNTIME_DIRECTORY / "reproducer.h").read_text())
    main_body = bodies.pop(0, [])
    for task_index, body in bodies.items():
        body += ["", "for (;;)", "\tpause();", "return 0;"]
        parts.append(_render_function(f"static int run_task_{task_index}(void *unused)", body))
    parts.append(_render_function("static void run_main_task(void)", main_body))
    return "\n".join(parts)


def _add_fault_injection(statements: Iterator[str]) -> Iterator[str]:
    for statement in statements:
        if statement.startswith("print_result("):
            yield from ('arm_fault(getenv("FAIL_NTH"));', statement, 'arm_fault("0");')
        else:
            yield statement


def _escape_comment(text: str) -> str:
    """`text` as one line of printable ASCII, without comment delimiters and trigraphs."""
    escaped = re.sub(r"[^ -~]", lambda match: ascii(match[0])[1:-1], text)
    return re.sub(r"\*(?=/)|/(?=\*)|\?(?=\?)", r"\g<0> ", escaped)


def _render_function(signature: str, body: Sequence[str]) -> str:
    lines = [f"\t{line}" if line else "" for line in body[1:]]
    return "\n".join([signature, "{", *lines, "}", ""])


def _render_scalar(value: Scalar) -> str:
    return f"v[{value.variable}]" if isinstance(value, Reference) else format_number(value)


def _render_argument(value: Scalar) -> str:
    """A literal that is wider than long would take two of syscall()'s arguments."""
    text = _render_scalar(value)
    if isinstance(value, Reference):
        return text
    return f"(long){text}" if text.startswith("0x") else f"{text}L"


def _render_call(
    layout: CallLayout, index: int, task_count: int, abis: Sequence[Abi]
) -> Iterator[str]:
    call = layout.call
    for region in layout.regions:
        yield from _render_input(region, abis[0])
    arguments = [_render_argument(argument) for argument in layout.arguments]
    arguments += ["0L"] * (_ARGUMENT_COUNT - len(arguments))
    number = abis[call.is_compat].get_call_number(call.name)
    if call.name == SPAWN:
        expression = f"start_task(run_task_{task_count}, {arguments[0]}, {task_count})"
    elif call.name in _PSEUDO_CALLS:
        expression = _PSEUDO_CALLS[call.name].format(*arguments)
    elif call.is_compat:
        expression = f"arch_compat_syscall({number}, (long[]){{ {', '.join(arguments)} }})"
    else:
        expression = f"syscall({number}, {', '.join(arguments)})"
    yield f'print_result("{index + 1} {call.name}", {expression}, &v[{call.variable}]);'
    for region in (region for region in layout.regions if region.pointer.is_output):
        yield f"print_bytes({region.address:#x}, {region.size + region.guard_size});"
        for field in region.fields:
            if field.output and field.output.variable:
                resource = f"*(int{8 * field.size}_t *){field.address:#x}"
                yield f"load_resource({resource}, &v[{field.output.variable}]);"


def _render_input(region: Region, abi: Abi) -> Iterator[str]:
    pointer, padded_size = region.pointer, region.size + region.guard_size
    if pointer.is_output and padded_size:
        yield f"memset((void *){region.address:#x}, 0xa5, {padded_size});"
    if pointer.is_input and region.size:
        yield f"memset((void *){region.address:#x}, 0, {region.size});"
    for field in region.fields if pointer.is_input else ():
        value, address = field.value, f"{field.address:#x}"
        if isinstance(value, Pattern):
            yield f"fill_pattern({address}, {field.size}, {value.seed});"
        elif isinstance(value, Bytes):
            yield _render_copy(address, value.data[: field.size])
        elif field.size in (1, 2, 4, 8):
            comment = f" /* {field.name} */" if field.name else ""
            yield f"STORE(uint{8 * field.size}_t, {address}, {_render_scalar(value)});{comment}"
        elif isinstance(value, Number) and value.value:
            number = value.value % 256**field.size
            yield _render_copy(address, number.to_bytes(field.size, abi.byte_order))


def _render_copy(address: str, data: bytes) -> str:
    text = "".join(map(_escape_byte, data))
    return f'memcpy((void *){address}, "{text}", {len(data)});'


def _escape_byte(byte: int) -> str:
    character = chr(byte)
    return character if " " <= character <= "~" and character not in '"\\?' else f"\\{byte:03o}"
