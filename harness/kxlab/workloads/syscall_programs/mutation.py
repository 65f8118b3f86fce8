"""Derives programs from one whose call has reached the change, to explore around that call."""

from collections.abc import Sequence
from random import Random

from msgspec.structs import replace

from kxlab.workloads.syscall_programs.draft import Draft
from kxlab.workloads.syscall_programs.generator import ProgramGenerator
from kxlab.workloads.syscall_programs.program import (
    Aggregate,
    Call,
    Output,
    Pointer,
    Program,
    Value,
    iterate_values,
    list_references,
)
from kxlab.workloads.syscall_programs.snippets import SPAWN

_STEP_COUNT = 14
_WAKE_UP_PROBABILITY, _WAKE_UP_ROUNDS = 0.3, 2
_MAX_CALL_COUNT = 150
_MAX_FINAL_QUERIES = 6


def mutate_program(
    generator: ProgramGenerator,
    program: Program,
    call_index: int,
    random: Random,
    hints: Sequence[int],
) -> tuple[Call, ...]:
    """The calls of `program` before the focus `call_index`, then variations of the focus."""
    focus, position = program.list_calls()[call_index], _find_position(program, call_index)
    prefix = replace(program, calls=program.calls[:position])
    groups = [generator.groups[index] for index in program.groups]
    if random.random() < 0.7:
        # Another group's calls rarely work on the focus's objects.
        groups = [
            x for x in groups if focus.origin[0] in (*x.setup, *x.calls, *x.waits, *x.queries)
        ] or groups
    waits = [index for group in groups for index in group.waits]
    tests_wake_ups = bool(waits) and random.random() < _WAKE_UP_PROBABILITY
    if tests_wake_ups:
        prefix = _remove_tasks(prefix, keeps_state=random.random() < 0.5)
    elif position > _MAX_CALL_COUNT // 2 or random.random() < 0.3:
        prefix = _remove_some_calls(prefix, random)
    draft = generator.create_draft(random, program.groups, hints)
    draft.last_variable = max(
        (x for call in program.list_calls() for x, _ in call.resources), default=0
    )
    draft.uses_compat = focus.is_compat
    for call in prefix.calls:
        _append_call(draft, call)
    actions = [index for group in groups for index in (*group.calls, *group.waits)]
    queries = [index for group in groups for index in group.queries]
    if tests_wake_ups:
        blocked_calls = [inner for call in program.calls[:position] for inner in call.body]
        _append_wake_ups(generator, draft, focus, waits, blocked_calls)
    elif random.random() < 0.5:
        for call in program.calls[position : position + random.randint(1, 6)]:
            _append_call(draft, call)
    for _ in range(_STEP_COUNT):
        _append_step(generator, draft, focus, actions)
        if queries and draft.has_chance(0.5):
            generator.append_query(draft, random.choice(queries))
    for index in random.sample(queries, min(len(queries), _MAX_FINAL_QUERIES)):
        generator.append_query(draft, index)
    return tuple(draft.calls)


def _find_position(program: Program, call_index: int) -> int:
    """The position in the main task of the call `call_index`, or of the call that spawns it."""
    for position, call in enumerate(program.calls):
        call_index -= 1 + len(call.body)
        if call_index < 0:
            return position
    raise IndexError(call_index)


def _remove_some_calls(prefix: Program, random: Random) -> Program:
    """Calls that define resources stay, so that later calls still find theirs."""
    calls = enumerate(prefix.list_calls())
    return prefix.remove_calls(
        i for i, call in calls if not call.resources and random.random() < 0.4
    )


def _remove_tasks(prefix: Program, *, keeps_state: bool) -> Program:
    """Without `keeps_state`, the resources are left as they were created."""
    calls = enumerate(prefix.list_calls())
    return prefix.remove_calls(
        index
        for index, call in calls
        if not call.resources and (call.name == SPAWN or not keeps_state)
    )


def _append_wake_ups(
    generator: ProgramGenerator,
    draft: Draft,
    focus: Call,
    waits: Sequence[int],
    blocked_calls: Sequence[Call],
) -> None:
    """Block two tasks on one object, and then make the call `focus`. It may have to wake both."""
    references = list_references(focus)
    related_calls = [x for x in blocked_calls if not set(list_references(x)).isdisjoint(references)]
    draft.preferred_variables = references
    for round_index in range(_WAKE_UP_ROUNDS):
        draft.is_exact = True
        if related_calls and draft.has_chance(0.5):
            call = draft.random.choice(related_calls)
        elif generator.append_snippet(draft, draft.random.choice(waits)):
            call = draft.calls.pop()
        else:
            call = focus
        draft.is_exact = False
        for _ in range(2 if call.name != SPAWN else 0):
            generator.append_task(draft, call)
        _append_call(draft, _vary_call(generator, draft, focus) if round_index else focus)


def _append_call(draft: Draft, call: Call) -> None:
    draft.calls.append(call)
    draft.resources += call.resources


def _append_step(
    generator: ProgramGenerator, draft: Draft, focus: Call, actions: list[int]
) -> None:
    random = draft.random
    [step] = random.choices(("vary", "snippet", "action", "repeat"), (5, 2, 3, 2))
    if step == "vary":
        _append_call(draft, _vary_call(generator, draft, focus))
        if draft.has_chance(0.08):
            generator.move_last_call_to_tasks(draft)
    elif step == "snippet":
        generator.append_action(draft, focus.origin[0])
    elif step == "action" or not draft.calls:
        generator.append_action(draft, random.choice(actions))
    else:
        # Edge-triggered events, counters and caches behave differently the second time.
        for call in draft.calls[-random.randint(1, 4) :]:
            if call.name != SPAWN:
                _append_call(draft, call)


def _vary_call(generator: ProgramGenerator, draft: Draft, call: Call) -> Call:
    """`call` with some of its values sampled again."""
    index = call.origin[0]
    # A pseudo-call is never marked as 32-bit, even in a snippet that only that ABI has.
    snippet = generator.get_snippet(index, call.is_compat) or generator.get_snippet(index, True)
    assert snippet
    fresh = snippet.all_statements[call.origin[1]].sample_call(draft)
    draft.bindings = {}
    pairs = zip(call.arguments, fresh.arguments, strict=True)
    return replace(fresh, arguments=tuple(_cross_values(*pair, draft.random) for pair in pairs))


def _cross_values(old: Value, fresh: Value, random: Random) -> Value:
    match old, fresh:
        case Pointer(target=Aggregate()), Pointer(target=Aggregate()):
            return replace(fresh, target=_cross_values(old.target, fresh.target, random))
        case Aggregate(), Aggregate() if _get_shape(old) == _get_shape(fresh):
            members = (
                replace(new, value=_cross_values(member.value, new.value, random))
                for member, new in zip(old.members, fresh.members, strict=True)
            )
            return replace(fresh, members=tuple(members))
    defines_resource = any(isinstance(x, Output) and x.variable for x in iterate_values([fresh]))
    return fresh if defines_resource or random.random() < 0.4 else old


def _get_shape(aggregate: Aggregate) -> list[tuple[str, int, int]]:
    return [(member.name, member.offset, member.size) for member in aggregate.members]
