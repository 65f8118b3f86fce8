"""Decides whether an addition to the user-space headers explains a difference."""

import re
from enum import IntEnum, auto

from kxlab.workloads.syscall_programs.comparison import Difference
from kxlab.workloads.syscall_programs.outcomes import RESULT
from kxlab.workloads.syscall_programs.patch_constants import AddedInterface

_ERROR_NAME = re.compile(r"E[A-Z0-9]+")


class Intent(IntEnum):
    """Of the differences of one subject, one with the lowest value is reported."""

    UNEXPLAINED = auto()
    ADDED_INTERFACE = auto()  # an advisory
    AMBIGUOUS = auto()  # the call has an added value, but possibly not as a flag or a command


def classify_difference(difference: Difference, interface: AddedInterface) -> Intent:
    calls, base_result = difference.program.list_calls(), difference.results.base
    is_refused = RESULT in difference.fields and _ERROR_NAME.fullmatch(base_result)
    if not is_refused or difference.call_index == len(calls):
        return Intent.UNEXPLAINED
    call = calls[difference.call_index]
    is_added_call = base_result == "ENOSYS" and call.name in interface.call_names
    if is_added_call or interface.is_passed_by(call):
        return Intent.ADDED_INTERFACE
    return Intent.AMBIGUOUS if interface.may_be_passed_by(call) else Intent.UNEXPLAINED
