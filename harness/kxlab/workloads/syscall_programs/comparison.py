"""Finds the observations in which two kernels differ, and ignores those that vary on one."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kxlab.model.base import Sides
from kxlab.workloads.syscall_programs.abi import Abi
from kxlab.workloads.syscall_programs.outcomes import RESULT, UNMOUNT, OutcomeDecoder, get_subject
from kxlab.workloads.syscall_programs.program import Program

_ABSENT = "absent"


@dataclass(frozen=True)
class Difference:
    program: Program
    call_index: int  # the number of calls, for unmounting the program's tmpfs
    position: int  # how many calls of the main task precede its return on the earlier side
    subject: str
    fields: dict[str, Sides[str]]
    results: Sides[str]  # of the call, equal or not


def find_differences(
    program: Program, outcomes: Sides[Sequence[bytes]], abi: Abi
) -> Iterator[Difference]:
    """`outcomes` has one or more runs of each side, under different disturbances.

    A field differs if each side agrees with itself and not with the other. Once the result of a
    call differs or varies, later calls may only show the consequences, and are not compared.
    """
    if not set(outcomes.base).isdisjoint(outcomes.patched):
        return
    decoder, calls = OutcomeDecoder(program, abi), program.list_calls()
    base = list(map(decoder.decode_outcome, set(outcomes.base)))
    patched = list(map(decoder.decode_outcome, set(outcomes.patched)))
    runs = [*base, *patched]
    positions = {index: min(run[index].position for run in runs) for index in base[0]}
    for index in sorted(positions, key=lambda index: (positions[index], index)):
        if all(run[index].fields == base[0][index].fields for run in runs):
            continue
        fields = {}
        for name in dict.fromkeys(name for run in runs for name in run[index].fields):
            old, new = (
                {run[index].fields.get(name, _ABSENT) for run in x} for x in (base, patched)
            )
            if len(old) == len(new) == 1 and old != new:
                fields[name] = Sides(old.pop(), new.pop())
        if RESULT in fields:
            # A call that fails or blocks has no outputs, which is no further difference.
            fields = {k: v for k, v in fields.items() if _ABSENT not in (v.base, v.patched)}
        results = Sides(base[0][index].fields[RESULT], patched[0][index].fields[RESULT])
        has_diverged = len({run[index].fields[RESULT] for run in runs}) > 1
        if fields and (RESULT in fields or not has_diverged):
            subject = get_subject(calls[index]) if index < len(calls) else UNMOUNT
            yield Difference(program, index, positions[index], subject, fields, results)
        if has_diverged:
            return
