"""Solves for few minimal configs that together build what allmodconfig leaves out or hides.

A minimal config enables only what its goals need. Its code is therefore built in, and every option
that the code merely happens to rely on is off.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from posixpath import dirname

from kxlab.build.object_compiler.compiler import CompiledObject
from kxlab.checks.compile.code_blocks import CodeBlock
from kxlab.context.object_selection import ObjectSelection
from kxlab.model.change import Hunk
from kxlab.source.kbuild.conditions import TRUE, Condition, require_all

_MAX_USERS_TRIED = 12  # for a header's block, in search of one that can be built
_MAX_USERS_PER_HEADER = 2
# With more directories than this, they share configs, where one's options can hide another's fault.
_MAX_SEPARATE_DIRECTORIES = 3


class Purpose(IntEnum):
    """Goals with different purposes do not share a config."""

    FILE = 0  # the file, with nothing else
    BLOCK = 1  # a conditional block of the change
    RELATED = 2  # a condition that the changed lines relate to


@dataclass(frozen=True)
class Goal:
    """Compile the source file `path` under `condition`, which includes the file's own."""

    path: str
    condition: Condition
    purpose: Purpose
    block: CodeBlock | None = None


def list_goals(
    selection: ObjectSelection,
    blocks: Sequence[CodeBlock],
    hunks: Sequence[Hunk],
    governed_paths: Collection[str],
    objects: Mapping[str, Sequence[CompiledObject]],
) -> list[Goal]:
    """The goals that this target's architecture owns. `objects` are those of allmodconfig."""
    goals: list[Goal] = []

    def add_goal(
        changed_path: str,
        paths: Sequence[str],
        condition: Condition,
        purpose: Purpose,
        block: CodeBlock | None = None,
    ) -> None:
        owner, path = selection.find_owner(paths, condition, changed_path) or (None, "")
        if owner == selection.arch:
            # The include graph also has files that do not read `changed_path` on this architecture.
            readers = [
                reader
                for reader in paths
                if any(changed_path in each.record.source_files for each in objects.get(reader, ()))
            ]
            path = selection.find_buildable_path(selection.arch, readers, condition) or path
            file_condition = selection.get_file_condition(path, selection.arch)
            goals.append(Goal(path, require_all(file_condition, condition), purpose, block))

    for path in governed_paths:
        add_goal(path, [path], TRUE, Purpose.FILE)
    for block in (block for block in blocks if selection.is_available(block.path)):
        paths = list_compiling_files(selection, block.path)
        for path in paths[:_MAX_USERS_PER_HEADER]:
            add_goal(block.path, [path], TRUE, Purpose.FILE)
        purpose = Purpose.BLOCK if block.regions else Purpose.FILE
        add_goal(block.path, paths, block.condition, purpose, block)
        for condition in block.list_related_conditions(hunks[block.hunk_index]):
            add_goal(block.path, paths, condition, Purpose.RELATED)
    return sorted(dict.fromkeys(goals), key=lambda goal: goal.purpose)


def list_compiling_files(selection: ObjectSelection, path: str) -> list[str]:
    """Source files whose compile reads `path`: its includers if it has any, or else itself."""
    users = selection.list_users(path)
    own_prefix = f"arch/{selection.arch.kernel.source}/"
    own_users = [user for user in users[_MAX_USERS_TRIED:] if user.startswith(own_prefix)]
    itself = [path] if not path.endswith(".h") and selection.may_have_object(path) else []
    return [*itself, *users[:_MAX_USERS_TRIED], *own_users[:_MAX_USERS_TRIED]]


def pack_goals(selection: ObjectSelection, goals: Iterable[Goal]) -> Iterator[list[Goal]]:
    """Groups of `goals` that one config satisfies, by first fit."""
    goals, queries = list(goals), selection.get_queries()
    is_separate = len({dirname(goal.path) for goal in goals}) <= _MAX_SEPARATE_DIRECTORIES
    groups: list[tuple[object, list[Goal]]] = []
    for goal in goals:
        label = goal.purpose, dirname(goal.path) if is_separate else ""
        for group_label, group in groups:
            if group_label == label and queries.is_satisfiable(combine_goals([*group, goal])):
                group.append(goal)
                break
        else:
            groups.append((label, [goal]))
    return (group for _, group in groups)


def combine_goals(goals: Iterable[Goal]) -> Condition:
    return require_all(*(goal.condition for goal in goals))
