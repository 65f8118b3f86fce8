"""Comparing the outcomes of one program on two kernels."""

import struct
from errno import EBADF, EBUSY, EFAULT, EINVAL
from random import Random

import pytest

from kxlab.model.base import Sides
from kxlab.workloads.syscall_programs.comparison import find_differences
from kxlab.workloads.syscall_programs.outcomes import NEVER_RETURNS, RESULT, split_outcomes
from kxlab.workloads.syscall_programs.program import Aggregate, Member, Number, Pointer
from kxlab.workloads.syscall_programs.texts import FIELD_ORDER, parse_fields
from support.syscall_calls import (
    ABI,
    SIGNAL_RECORD,
    create_call,
    create_program,
    create_string,
    encode_outcome,
    encode_record,
    encode_results,
)

STATUS = "/proc/self/status"
THREE_CALLS = create_program(create_call("open"), create_call("read"), create_call("close"))
STAT = Aggregate(8, (Member("mode", 0, 4, Number(0)), Member("inode", 4, 4, Number(0))))
STAT_CALL = create_call("stat", Pointer(STAT, is_input=False, is_output=True))


def compare_outcomes(program, base, patched):
    return [(x.subject, x.fields) for x in find_differences(program, Sides(base, patched), ABI)]


def encode_stat(mode, inode, guard=bytes(8), index=0):
    return encode_record(index, data=struct.pack("<2I", mode, inode) + guard)


def test_equal_results_under_different_ids_do_not_differ():
    outcomes = [encode_results(3, 0, 0)], [encode_results(3, 0, 0, program_id=1)]
    assert compare_outcomes(THREE_CALLS, *outcomes) == []


def test_comparison_stops_after_a_different_result():
    outcomes = [encode_results(3, 5, 0)], [encode_results(3, -EINVAL, -EBADF)]
    assert compare_outcomes(THREE_CALLS, *outcomes) == [("read", {RESULT: Sides("5", "EINVAL")})]


def test_comparison_stops_after_a_result_that_varies():
    base = [encode_results(3, 5, 0), encode_results(3, 6, 0)]
    assert compare_outcomes(THREE_CALLS, base, [encode_results(3, 7, -EBADF)]) == []


def test_field_that_varies_is_ignored_and_hides_no_other():
    base = [encode_outcome(encode_stat(1, inode)) for inode in (10, 11)]
    patched = [encode_outcome(encode_stat(2, 12))]
    expected = [("stat", {"argument 1, mode": Sides("1", "2")})]
    assert compare_outcomes(create_program(STAT_CALL), base, patched) == expected


def test_comparison_continues_after_different_output_bytes():
    program = create_program(STAT_CALL, create_call("close"))
    base = encode_outcome(encode_stat(1, 1), encode_record(1))
    patched = encode_outcome(encode_stat(1, 1, b"overflow"), encode_record(1, error=EBADF))
    differences = compare_outcomes(program, [base], [patched])
    assert [(subject, *fields) for subject, fields in differences] == [
        ("stat", "argument 1, other bytes"),
        ("close", RESULT),
    ]


def test_task_that_stays_blocked_differs():
    spawn = create_call("spawn", 0, body=(create_call("read"),))
    program = create_program(spawn, create_call("write"), create_call("close"))
    spawned, read, write, close = map(encode_record, range(4))
    base = [encode_outcome(spawned, write, read, close)]
    [(subject, fields)] = compare_outcomes(program, base, [encode_outcome(spawned, write, close)])
    assert (subject, fields[RESULT]) == ("read", Sides("0", NEVER_RETURNS))
    late_wakeup = encode_outcome(spawned, write, close, read)
    [(subject, fields)] = compare_outcomes(program, base, [late_wakeup])
    assert (subject, *fields) == ("read", "returns after")


def test_signal_code_differs():
    base, patched = (
        [
            encode_outcome(
                encode_record(SIGNAL_RECORD, 11, code, bytes(16)), encode_record(0, error=EFAULT)
            )
        ]
        for code in (1, 2)
    )
    signals = Sides("SIGSEGV with si_code 1 (0, 0)", "SIGSEGV with si_code 2 (0, 0)")
    program = create_program(create_call("load", 0))
    assert compare_outcomes(program, base, patched) == [("load", {"signals": signals})]


def test_death_of_the_process_is_the_result_of_its_last_call():
    outcomes = [encode_results(3, 0, 0)], [encode_results(3, status=9)]
    [(subject, fields)] = compare_outcomes(THREE_CALLS, *outcomes)
    assert (subject, fields[RESULT].patched) == ("read", "the process dies of signal 9")


def test_leaked_reference_fails_umount():
    outcomes = [encode_results(3, 0, 0)], [encode_results(3, 0, 0, unmount_error=EBUSY)]
    assert compare_outcomes(THREE_CALLS, *outcomes) == [("umount", {RESULT: Sides("0", "EBUSY")})]


def test_corrupt_records_differ_without_an_exception():
    random, base = Random(0), [encode_results(3, 0, 0)]
    for size in range(100):
        garbage = random.randbytes(size)
        assert split_outcomes(base[0] + garbage, ABI)[0] == base[0]
        assert compare_outcomes(THREE_CALLS, base, [encode_outcome(garbage)])
        truncated = encode_outcome(encode_record(SIGNAL_RECORD, -1, -1, garbage)[:size])
        assert compare_outcomes(THREE_CALLS, base, [truncated])


@pytest.mark.parametrize(
    ("patched_text", "expected_fields"),
    [
        (b"Name:\tsh\nPid:\t99\nUmask:   0022\n", []),
        (b"Name:\tsh\nPid:\t7\nUmask:\t0077\n", ["Umask"]),
        (b"Name:\tsh\nUmask:\t0022\nPid:\t7\n", [FIELD_ORDER]),
        (b"Name:\tsh\nUmask:\t0022\n", [FIELD_ORDER]),
        (b"Name:\t\xff\nPid:\t7\nUmask:\t0022\n", ["Name"]),
    ],
)
def test_proc_file_is_compared_by_field(patched_text, expected_fields):
    program = create_program(create_call("read_text", create_string(STATUS)))
    texts = b"Name:\tsh\nPid:\t7\nUmask:\t0022\n", patched_text
    outcomes = ([encode_outcome(encode_record(0, data=text))] for text in texts)
    differences = compare_outcomes(program, *outcomes)
    assert [(subject, name) for subject, fields in differences for name in fields] == [
        (STATUS, name) for name in expected_fields
    ]


def test_columns_are_named_and_counted():
    fields = parse_fields("/proc/self/stat", "7 (sh) R\n")
    assert (fields["field count"], fields["state"]) == ("3", "R")
    assert "pid" not in fields
    assert parse_fields("/proc/self/stat", "0 " * 60)["field count"] == "60"


def test_repeated_name_keeps_each_value():
    assert parse_fields("/proc/other", "a: 1\na: 2\n") == {
        FIELD_ORDER: "a, a",
        "a": "1",
        "a 2": "2",
    }


def test_keep_and_volatile_patterns_remove_noise():
    def parse_maps(permissions, inode):
        line = f"30000000-30001000 {permissions} 00000000 00:0f {inode} /work/f\n"
        return parse_fields("/proc/self/maps", f"{inode}0000-{inode}1000 r-xp\n{line}")

    assert parse_maps("rw-p", 41) == parse_maps("rw-p", 42) != parse_maps("r--p", 42)
