"""The names whose declarations differ between two versions of a header."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum, auto

from kxlab.source.search.declarations import Declaration


class ChangeKind(IntEnum):
    """In descending order of the risk that a user no longer compiles."""

    REMOVED = auto()  # no header of the patched tree declares the name
    SIGNATURE = auto()  # also a changed condition, or a move to another header
    REMOVED_INCLUDE = auto()
    BODY = auto()
    HEADER = auto()  # any change, for the files that include the header
    ADDED = auto()


@dataclass(frozen=True)
class ChangedName:
    kind: ChangeKind
    declaration: Declaration  # patched's, unless the name was removed


def find_changed_names(
    base_declarations: Iterable[Declaration], patched_declarations: Iterable[Declaration]
) -> list[ChangedName]:
    """Compares one header, so a name that moved to another header is REMOVED."""
    base, patched = _group_by_name(base_declarations), _group_by_name(patched_declarations)
    changed_names = []
    for key in base | patched:
        old_declarations, new_declarations = base.get(key, []), patched.get(key, [])
        if old_declarations == new_declarations:
            continue
        if not new_declarations:
            kind = ChangeKind.REMOVED
        elif not old_declarations:
            kind = ChangeKind.ADDED
        elif _collect_signatures(old_declarations) != _collect_signatures(new_declarations):
            kind = ChangeKind.SIGNATURE
        else:
            kind = ChangeKind.BODY
        changed_names.append(ChangedName(kind, (new_declarations or old_declarations)[0]))
    return changed_names


def _group_by_name(declarations: Iterable[Declaration]) -> dict[tuple[str, str], list[Declaration]]:
    groups = defaultdict(list)
    for declaration in declarations:
        groups[declaration.parent_name, declaration.name].append(declaration)
    return groups


def _collect_signatures(declarations: list[Declaration]) -> set[tuple[str, tuple[str, ...]]]:
    return {(declaration.signature, declaration.conditions) for declaration in declarations}
