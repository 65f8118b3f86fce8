"""Generates programs from the descriptions. A seed and an id determine a program."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from random import Random

from msgspec.structs import replace

from kxlab.workloads.syscall_programs.abi import Abi
from kxlab.workloads.syscall_programs.descriptions import load_descriptions
from kxlab.workloads.syscall_programs.draft import Draft
from kxlab.workloads.syscall_programs.expressions import parse_expression
from kxlab.workloads.syscall_programs.program import Call, Program, Reference, Value
from kxlab.workloads.syscall_programs.snippets import (
    SPAWN,
    Snippet,
    SnippetCompiler,
    list_produced_kinds,
)

PROGRAMS_PER_WEIGHT = 4  # in the corpus that every patch gets
_CALLS_PER_PROGRAM = 40  # without the set-up and the final queries
_MAX_FINAL_QUERIES = 8
_MAX_SUPPLY_DEPTH = 2
_MAX_MOVED_CALLS = 3  # each takes up to two of a program's few tasks
# Each starts a task, which has no calls until one is moved to it.
_TASK_SNIPPETS = ("process_id = spawn(THREAD_FLAGS)", "process_id = spawn(SIGCHLD)")
_IDLE_THREAD = 0


@dataclass(frozen=True)
class SnippetGroup:
    """A group of the descriptions, as indices of snippets."""

    setup: tuple[int, ...]
    calls: tuple[int, ...]
    waits: tuple[int, ...]
    queries: tuple[int, ...]


def list_enabled_groups(config: Mapping[str, str]) -> list[int]:
    groups = enumerate(load_descriptions().groups)
    return [index for index, group in groups if all(config.get(x) == "y" for x in group.needs)]


class ProgramGenerator:
    def __init__(self, abis: Sequence[Abi], enabled_groups: Sequence[int]) -> None:
        """`abis` has the 32-bit ABI only if the kernel offers it."""
        self.abis = abis
        self._descriptions = descriptions = load_descriptions()
        self._compilers = [SnippetCompiler(descriptions, x, i > 0) for i, x in enumerate(abis)]
        self.snippet_texts = list(_TASK_SNIPPETS)
        self._snippets: dict[tuple[int, bool], Snippet | None] = {}
        self._producers: dict[str, list[tuple[int, int]]] = defaultdict(list)  # group and snippet
        self.groups = {index: self._index_group(index) for index in enabled_groups}
        self._schedule = [x for x in enabled_groups for _ in range(descriptions.groups[x].weight)]
        self._lineages = {kind: self._list_lineage(kind) for kind in descriptions.resources}
        self._invalid_samplers = {
            kind: self._compilers[0].expression_compiler.compile_expression(
                parse_expression(resource.invalid), is_exact=True
            )
            for kind, resource in descriptions.resources.items()
        }

    @property
    def total_weight(self) -> int:
        return len(self._schedule)

    def get_main_group(self, program_id: int) -> int:
        return self._schedule[program_id % len(self._schedule)]

    def generate_program(self, seed: int, program_id: int) -> Program:
        random = Random(f"{seed} {program_id}")
        group_indices = [self.get_main_group(program_id)]
        if random.random() < 0.25:
            group_indices = list(dict.fromkeys([*group_indices, random.choice(self._schedule)]))
        draft = self.create_draft(random, group_indices)
        groups = [self.groups[index] for index in group_indices]
        draft.is_exact = True
        for index in (index for group in groups for index in group.setup):
            self.append_snippet(draft, index)
        draft.is_exact = False
        if draft.has_chance(0.3):
            # With one thread, the kernel takes no reference to a file during a call.
            self.append_snippet(draft, _IDLE_THREAD)
        draft.uses_compat = len(self.abis) > 1 and draft.has_chance(0.15)
        actions = [index for group in groups for index in (*group.calls, *group.waits)]
        if draft.has_chance(0.4):
            # Few kinds of call make long interactions between them likely.
            actions = random.sample(actions, min(random.randint(3, 8), len(actions)))
        queries = [index for group in groups for index in group.queries]
        call_count = len(draft.calls) + _CALLS_PER_PROGRAM
        assigned = self._list_assigned_actions(program_id)
        random.shuffle(assigned)
        for _ in range(_CALLS_PER_PROGRAM):
            if len(draft.calls) < call_count:
                self.append_action(draft, assigned.pop() if assigned else random.choice(actions))
            if len(draft.calls) < call_count and queries and draft.has_chance(0.3):
                self.append_query(draft, random.choice(queries))
        for index in random.sample(queries, min(len(queries), _MAX_FINAL_QUERIES)):
            self.append_query(draft, index)
        return Program(program_id, tuple(group_indices), tuple(draft.calls))

    def create_draft(
        self, random: Random, groups: Sequence[int], hints: Sequence[int] = ()
    ) -> Draft:
        return Draft(random, groups, self._choose_resource, hints)

    def get_snippet(self, index: int, is_compat: bool) -> Snippet | None:
        if (index, is_compat) not in self._snippets:
            compiler = self._compilers[is_compat]
            self._snippets[index, is_compat] = compiler.compile_snippet(
                self.snippet_texts[index], index
            )
        return self._snippets[index, is_compat]

    def append_snippet(self, draft: Draft, index: int) -> list[Call]:
        """Returns the snippet's own calls. They are the last ones, unless one needed a resource."""
        is_compat = draft.uses_compat and draft.has_chance(0.7)
        snippet = self.get_snippet(index, is_compat) or self.get_snippet(index, False)
        if not snippet and len(self.abis) > 1:
            snippet = self.get_snippet(index, True)
        outer_bindings, draft.bindings = draft.bindings, {}
        calls = []
        for statement in snippet.statements if snippet else ():
            calls.append(statement.sample_call(draft))
            draft.calls.append(calls[-1])
            draft.resources += calls[-1].resources
        draft.bindings = outer_bindings
        return calls

    def append_query(self, draft: Draft, index: int) -> None:
        uses_compat = draft.uses_compat
        draft.is_exact, draft.uses_compat = True, uses_compat and draft.has_chance(0.3)
        self.append_snippet(draft, index)
        draft.is_exact, draft.uses_compat = False, uses_compat

    def append_action(self, draft: Draft, index: int) -> None:
        """A call that may block usually runs in one or two further tasks."""
        is_wait = any(index in self.groups[group].waits for group in draft.groups)
        calls = self.append_snippet(draft, index)
        if calls and draft.has_chance(0.7 if is_wait else 0.02):
            self.move_last_call_to_tasks(draft)

    def move_last_call_to_tasks(self, draft: Draft) -> None:
        call = draft.calls[-1]
        if call.name == SPAWN or sum(each.name == SPAWN for each in draft.calls) > _MAX_MOVED_CALLS:
            return
        draft.calls.pop()
        for _ in range(draft.random.choice((1, 1, 2))):
            self.append_task(draft, call)

    def append_task(self, draft: Draft, call: Call) -> None:
        [spawn] = self.append_snippet(draft, draft.random.randrange(len(_TASK_SNIPPETS)))
        draft.calls[-1] = replace(spawn, body=(call,))

    def _list_assigned_actions(self, program_id: int) -> list[int]:
        """The corpus assigns each action to two programs, since random draws alone miss many."""
        group_index = self.get_main_group(program_id)
        group, weight = self.groups[group_index], self._descriptions.groups[group_index].weight
        round_index, position = divmod(program_id, len(self._schedule))
        ordinal = round_index * weight + position - self._schedule.index(group_index)
        stride = weight * PROGRAMS_PER_WEIGHT // 2
        return [*group.calls, *group.waits][ordinal % stride :: stride]

    def _index_group(self, group_index: int) -> SnippetGroup:
        def add_snippets(texts: Sequence[str]) -> tuple[int, ...]:
            self.snippet_texts += texts
            return tuple(range(len(self.snippet_texts) - len(texts), len(self.snippet_texts)))

        group = self._descriptions.groups[group_index]
        indexed = SnippetGroup(
            *map(add_snippets, (group.setup, group.calls, group.waits, group.queries))
        )
        for index in (*indexed.setup, *indexed.calls):
            for kind in sorted(list_produced_kinds(self.snippet_texts[index], self._descriptions)):
                for ancestor in self._list_lineage(kind):
                    self._producers[ancestor].append((group_index, index))
        return indexed

    def _list_lineage(self, kind: str) -> list[str]:
        """`kind`, and each more general kind that it is."""
        parent = self._descriptions.resources[kind].parent
        return [kind, *self._list_lineage(parent)] if parent else [kind]

    def _choose_resource(self, draft: Draft, kind: str) -> Value:
        random = draft.random
        if draft.should_deviate(0.015):
            return self._invalid_samplers[kind](draft)
        if draft.should_deviate(0.02):
            kind = self._lineages[kind][-1]
        variables = self._list_variables(draft, kind)
        if not variables and draft.depth < _MAX_SUPPLY_DEPTH:
            self._supply_resource(draft, kind)
            variables = self._list_variables(draft, kind)
        if not variables:
            return self._invalid_samplers[kind](draft)
        preferred = [x for x in variables if x in draft.preferred_variables]
        if preferred and draft.has_chance(0.75):
            return Reference(random.choice(preferred))
        unused = [x for x in variables if Reference(x) not in draft.bindings.values()] or variables
        return Reference(random.choice(unused[-2:] if draft.has_chance(0.5) else unused))

    def _list_variables(self, draft: Draft, kind: str) -> list[int]:
        return [variable for variable, each in draft.resources if kind in self._lineages[each]]

    def _supply_resource(self, draft: Draft, kind: str) -> None:
        producers = self._producers[kind]
        if producers := [x for x in producers if x[0] in draft.groups] or producers:
            was_exact = draft.is_exact
            draft.is_exact, draft.depth = True, draft.depth + 1
            self.append_snippet(draft, draft.random.choice(producers)[1])
            draft.is_exact, draft.depth = was_exact, draft.depth - 1
