"""Confirming and shortening differences, on kernels that are Python functions."""

from errno import EINVAL
from types import SimpleNamespace

import pytest

from kxlab.checks.syscalls import confirmation
from kxlab.checks.syscalls.minimization import Minimizer
from kxlab.model.base import Sides
from kxlab.workloads.syscall_programs.comparison import find_differences
from kxlab.workloads.syscall_programs.patch_constants import find_added_interface
from kxlab.workloads.syscall_programs.program import Number, Reference
from support.syscall_calls import (
    ABI,
    create_call,
    create_hunk,
    create_program,
    encode_results,
    list_call_names,
)

PADDING = (create_call("getpid"),) * 6
NEW_FLAG = create_hunk("include/uapi/linux/fcntl.h", "+#define DUP_NEW 0x8")


def run_program(get_result, program, side, disturbance=0):
    """`get_result` takes a call, the names of the earlier calls, the side and the disturbance."""
    names, calls = list_call_names(program), enumerate(program.list_calls())
    return encode_results(*(get_result(x, names[:index], side, disturbance) for index, x in calls))


def run_both_sides(get_result, program):
    return Sides(*(run_program(get_result, program, side) for side in ("base", "patched")))


@pytest.fixture
def confirm_programs(monkeypatch):
    def run_confirmation(get_result, call_lists, hunks=(), crashes=False):
        def sample_outcomes(_, programs, disturbance, side):
            if crashes and side == "patched":
                return [None] * len(programs)
            return [run_program(get_result, x, side, disturbance) for x in programs]

        monkeypatch.setattr(confirmation._Sampler, "sample_outcomes", sample_outcomes)
        programs = [create_program(*calls, program_id=key) for key, calls in enumerate(call_lists)]
        outcomes = Sides(
            *(
                {x.id: run_program(get_result, x, side) for x in programs}
                for side in ("base", "patched")
            )
        )
        context = SimpleNamespace(job=SimpleNamespace(hunks=hunks), report_progress=lambda *_: None)
        corpus = SimpleNamespace(abis=[ABI])
        return confirmation.confirm_differences(context, None, corpus, programs, outcomes)

    return run_confirmation


def fail_read_after_write(call, earlier_names, side, _):
    return -EINVAL if (side, call.name) == ("patched", "read") and "write" in earlier_names else 0


def test_minimizer_keeps_only_the_necessary_calls():
    program = create_program(
        create_call("open", variable=1),
        *PADDING,
        create_call("write"),
        create_call("write"),
        *PADDING,
        create_call("read", Reference(1)),
        *PADDING,
    )
    outcomes = run_both_sides(fail_read_after_write, program)
    [difference] = find_differences(program, Sides([outcomes.base], [outcomes.patched]), ABI)
    minimizer = Minimizer(difference, ABI, find_added_interface([]))
    for _ in range(4):
        programs = minimizer.propose_programs()
        minimizer.record_outcomes([(x, run_both_sides(fail_read_after_write, x)) for x in programs])
    assert list_call_names(minimizer.best.program) == ["open", "write", "read"]
    assert minimizer.best.call_index == 2
    assert minimizer.propose_programs() == []


def test_each_subject_has_one_shortened_difference(confirm_programs):
    def get_result(call, earlier_names, side, _):
        if call.name == "sync":
            return int(side == "patched")
        return fail_read_after_write(call, earlier_names, side, 0)

    write_and_read = create_call("write"), *PADDING, create_call("read")
    call_lists = [write_and_read, (*PADDING, *write_and_read), (*PADDING, create_call("sync"))]
    differences = confirm_programs(get_result, call_lists)
    assert {x.subject: list_call_names(x.program) for x in differences} == {
        "read": ["write", "read"],
        "sync": ["sync"],
    }
    assert len(differences) == 2


@pytest.mark.parametrize(
    ("noisy_side", "noisy_disturbance"), [("base", 1), ("patched", 1), ("base", 2)]
)
def test_difference_that_a_disturbance_changes_is_dropped(
    confirm_programs, noisy_side, noisy_disturbance
):
    def get_result(_call, _names, side, disturbance):
        return int((side == "patched") != ((side, disturbance) == (noisy_side, noisy_disturbance)))

    assert confirm_programs(get_result, [(create_call("read"),)]) == []


def test_crash_does_not_refute_a_difference(confirm_programs):
    calls = create_call("write"), create_call("read")
    assert len(confirm_programs(fail_read_after_write, [calls], crashes=True)) == 1


def test_noise_in_many_programs_hides_no_difference(confirm_programs):
    def get_result(call, earlier_names, side, disturbance):
        if call.arguments:
            return disturbance + (side == "patched")
        return fail_read_after_write(call, earlier_names, side, disturbance)

    call_lists = [(create_call("read", 1),)] * 80 + [(create_call("write"), create_call("read"))]
    [difference] = confirm_programs(get_result, call_lists)
    assert list_call_names(difference.program) == ["write", "read"]


def accept_any_flag(call, _names, side, _disturbance):
    return -EINVAL if (side, call.name) == ("base", "dup3") else 0


def create_dup3(flag):
    return create_call("dup3", Number(flag, undescribed=flag))


def test_added_flag_hides_no_other_flag(confirm_programs):
    call_lists = [(create_dup3(0x8),)] * 10 + [(*PADDING, create_dup3(0x100), create_dup3(0x8))]
    [difference] = confirm_programs(accept_any_flag, call_lists, [NEW_FLAG])
    assert difference.program.calls == (create_dup3(0x100),)


def test_added_flag_as_a_literal_yields_to_the_advisory(confirm_programs):
    call_lists = [(create_call("dup3", 0x8),), (*PADDING, create_dup3(0x8))]
    [difference] = confirm_programs(accept_any_flag, call_lists, [NEW_FLAG])
    assert difference.program.calls == (create_dup3(0x8),)
