"""Generating, mutating, encoding and shortening programs. None of them runs here."""

import struct
from collections import Counter
from random import Random

import msgspec
import pytest
from msgspec.structs import replace

from kxlab.context.programs.search import Focus, SearchResult, choose_foci
from kxlab.workloads.syscall_programs.encoding import NO_CALL, encode_program
from kxlab.workloads.syscall_programs.generator import ProgramGenerator
from kxlab.workloads.syscall_programs.listing import format_program
from kxlab.workloads.syscall_programs.mutation import mutate_program
from kxlab.workloads.syscall_programs.outcomes import RESULT, OutcomeDecoder, split_outcomes
from kxlab.workloads.syscall_programs.program import (
    Aggregate,
    Member,
    Number,
    Pointer,
    Program,
    Reference,
    list_references,
)
from support.syscall_calls import create_call, create_program, list_call_names

MAX_PROGRAM_WORDS = 0x20000
EXTREME_HINTS = (5, 4096, -5, 2**63, 2**64 - 1, 2**64)


def test_seed_and_id_determine_a_program(get_generator):
    generator = get_generator("x86_64")
    fresh_generator = ProgramGenerator(generator.abis, list(generator.groups))
    programs = [generator.generate_program(1, key) for key in range(8)]
    assert [fresh_generator.generate_program(1, key) for key in range(7, -1, -1)] == programs[::-1]
    assert generator.generate_program(2, 0) != programs[0]
    mutations = [
        mutate_program(x, programs[0], 9, Random(3), [7]) for x in (generator, fresh_generator)
    ]
    assert mutations[0] == mutations[1]


@pytest.mark.parametrize(
    ("arch_name", "order", "offset"), [("x86_64", "<", 0), ("s390x", ">", 1), ("arm", "<", 2)]
)
def test_programs_and_mutations_encode_list_and_decode(get_generator, arch_name, order, offset):
    generator, random = get_generator(arch_name), Random(0)
    for program_id in range(offset, generator.total_weight, 3):
        program = generator.generate_program(0, program_id)
        check_program(program, generator.abis, order, random)
        for _ in range(2):
            focus_index = random.randrange(len(program.list_calls()))
            calls = mutate_program(generator, program, focus_index, random, EXTREME_HINTS)
            program = Program(program_id, program.groups, calls)
            # The search stores its mutations.
            assert msgspec.msgpack.decode(msgspec.msgpack.encode(program), type=Program) == program
        check_program(program, generator.abis, order, random)


def check_program(program, abis, order, random):
    encoded, call_count = encode_program(program, abis), len(program.list_calls())
    word_count = len(encoded) // 4 - 3
    assert struct.unpack_from(f"{order}3I", encoded) == (word_count, program.id, NO_CALL)
    assert word_count <= MAX_PROGRAM_WORDS
    assert len(format_program(program)) == call_count
    # A corrupt guest may send data of any size for any call.
    sizes = random.choices((0, 3, 36, 200), k=call_count)
    records = b"".join(
        struct.pack(f"{order}2Hiq", index, size, 0, index) + random.randbytes(size)
        for index, size in enumerate(sizes)
    )
    outcome = struct.pack(f"{order}2I2i", program.id, len(records), 0, 0) + records
    assert split_outcomes(outcome + outcome[:-1], abis[0]) == {program.id: outcome}
    observations = OutcomeDecoder(program, abis[0]).decode_outcome(outcome)
    results = [observations[index].fields[RESULT] for index in range(call_count)]
    assert results == list(map(str, range(call_count)))


@pytest.mark.parametrize(
    ("arch_name", "expected"), [("x86_64", b"\4\3\2\1"), ("s390x", b"\1\2\3\4")]
)
def test_memory_has_the_byte_order_of_the_guest(get_generator, arch_name, expected):
    integer = Aggregate(4, (Member("", 0, 4, Number(0x01020304)),))
    program = create_program(create_call("write", 1, Pointer(integer), 4))
    assert expected in encode_program(program, get_generator(arch_name).abis)


def test_number_wraps_at_64_bits():
    assert Number(2**64 + 5).value == 5
    assert Number(-(2**63) - 1).value == 2**63 - 1
    assert Number(-1).value == -1


def test_pseudo_call_of_a_32_bit_snippet_can_be_the_focus(get_generator):
    shared_generator = get_generator("x86_64")
    generator = ProgramGenerator(shared_generator.abis, list(shared_generator.groups))
    generator.snippet_texts.append("ftruncate64(0, 0, 1); delay(1)")
    draft = generator.create_draft(Random(0), [0])
    program = create_program(*generator.append_snippet(draft, len(generator.snippet_texts) - 1))
    assert [call.is_compat for call in program.calls] == [True, False]
    assert "delay" in [call.name for call in mutate_program(generator, program, 1, Random(0), [])]


def test_focus_beyond_the_last_call_is_ignored():
    program = create_program(create_call("getpid"), program_id=7)
    search = SearchResult({7: program}, {}, (), (), ())
    assert search.resolve_foci([Focus(7, 1, 2.0), Focus(7, 0, 1.0)], None) == [(program, 0)]


@pytest.mark.parametrize(
    ("indices", "expected"),
    [
        ([], ["open", "spawn", "dup", "getpid", "write", "sync"]),
        ([0], ["spawn", "getpid", "sync"]),
        ([1], ["open", "sync"]),
        ([3, 5], ["open", "spawn", "dup", "write"]),
    ],
)
def test_remove_calls_removes_bodies_and_users_of_results(indices, expected):
    body = create_call("dup", Reference(1), variable=2), create_call("getpid")
    program = create_program(
        create_call("open", variable=1),
        create_call("spawn", 0, body=body),
        create_call("write", Pointer(Aggregate(4, (Member("fd", 0, 4, Reference(2)),)))),
        create_call("sync"),
    )
    assert list_call_names(program.remove_calls(indices)) == expected


def test_a_frequent_kind_of_call_gets_no_more_mutations_than_a_rare_one():
    frequent = replace(create_call("connect"), origin=(5, 0))
    rare = replace(create_call("shutdown"), origin=(6, 0))
    program = create_program(*[frequent] * 30, rare)
    foci = tuple(Focus(program.id, index, 1) for index in range(31))
    result = SearchResult({program.id: program}, {}, (), foci, ())
    choices = choose_foci(result, None, Random(0), 200)
    counts = Counter(program.calls[index].name for _, index in choices)
    assert 70 < counts["shutdown"] < 130


def test_mutations_block_two_tasks_on_the_object_of_the_focus(get_generator):
    generator = get_generator("x86_64")
    program, index = next(
        (program, index)
        for program in (generator.generate_program(0, x) for x in range(generator.total_weight))
        for index, call in enumerate(program.list_calls())
        if call.name == "shutdown" and list_references(call) and len(program.groups) == 1
    )
    focus, match_count = program.list_calls()[index], 0
    for seed in range(40):
        calls = mutate_program(generator, program, index, Random(seed), [])
        match_count += any(
            third == focus
            and first.body == second.body != ()
            and list_references(first.body[0]) == list_references(focus)
            for first, second, third in zip(calls, calls[1:], calls[2:], strict=False)
        )
    assert match_count >= 4
