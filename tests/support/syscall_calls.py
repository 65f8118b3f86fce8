"""Small programs, and their outcomes in the format of the guest's executor."""

import errno
import struct

from kxlab.model.change import Hunk
from kxlab.workloads.syscall_programs.abi import Abi
from kxlab.workloads.syscall_programs.program import Bytes, Call, Number, Pointer, Program

ABI = Abi(
    "little",
    {"SIGSEGV": 11, "EBADF": 9, "EBUSY": 16, "EINVAL": 22, "ENOSYS": errno.ENOSYS},
)
SIGNAL_RECORD = 0xFFF0


def create_call(name, *arguments, variable=0, body=()):
    values = tuple(Number(x) if isinstance(x, int) else x for x in arguments)
    resources = ((variable, "fd"),) if variable else ()
    return Call(name, values, (0, 0), variable=variable, resources=resources, body=body)


def create_string(text):
    return Pointer(Bytes(text.encode() + b"\0"))


def create_program(*calls, program_id=0):
    return Program(program_id, (0,), calls)


def list_call_names(program):
    return [call.name for call in program.list_calls()]


def encode_record(index, value=0, error=0, data=b""):
    return struct.pack("<2Hiq", index, len(data), error, value) + data


def encode_outcome(*records, program_id=0, status=0, unmount_error=0):
    data = b"".join(records)
    return struct.pack("<2I2i", program_id, len(data), status, unmount_error) + data


def encode_results(*results, **header):
    """An outcome in which each call returns its item of `results`, a value or a negative errno."""
    records = (encode_record(i, max(x, 0), max(-x, 0)) for i, x in enumerate(results))
    return encode_outcome(*records, **header)


def create_hunk(path, *lines):
    return Hunk(path, lines=lines)
