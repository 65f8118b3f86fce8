"""Loads the descriptions of system calls. rootfs/syscalls/README.md defines their language."""

import ast
from dataclasses import dataclass, field
from functools import cache
from textwrap import dedent

import msgspec

from kxlab.cache import compute_directory_digest
from kxlab.config.architecture import ROOTFS_DIRECTORY
from kxlab.errors import HostError

DESCRIPTION_DIRECTORY = ROOTFS_DIRECTORY / "syscalls"


class _Table(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    pass


class Resource(_Table, frozen=True):
    parent: str = ""
    normalizer: str = "raw"
    invalid: str = "[-1, 999]"  # an expression for arguments that are no such resource


class Text(_Table, frozen=True):
    """How to compare a file of /proc."""

    keep: str = ""  # if set, only the matches of this pattern count
    volatile_fields: tuple[str, ...] = ()  # only their presence counts
    volatile_patterns: tuple[str, ...] = ()  # the matches of these do not count
    columns: tuple[str, ...] = ()  # the names of the fields, in a file that has none


class Group(_Table, frozen=True):
    """Snippets that work on the same kind of object."""

    name: str
    needs: tuple[str, ...] = ()  # Kconfig options
    weight: int = 1
    setup: tuple[str, ...] = ()
    calls: tuple[str, ...] = ()
    waits: tuple[str, ...] = ()
    queries: tuple[str, ...] = ()


class _File(_Table, frozen=True):
    declarations: str = ""
    resources: dict[str, Resource] = {}
    types: dict[str, str] = {}
    structs: dict[str, dict[str, str]] = {}
    texts: dict[str, Text] = {}
    groups: tuple[Group, ...] = ()


@dataclass
class Descriptions:
    digest: str
    declarations: str = ""
    resources: dict[str, Resource] = field(default_factory=dict)
    types: dict[str, str] = field(default_factory=dict)
    structs: dict[str, dict[str, str]] = field(default_factory=dict)
    texts: dict[str, Text] = field(default_factory=dict)
    groups: list[Group] = field(default_factory=list)

    def list_expressions(self) -> list[str]:
        expressions = [*self.types.values(), *(x.invalid for x in self.resources.values())]
        expressions += (text for fields in self.structs.values() for text in fields.values())
        for group in self.groups:
            expressions += (*group.setup, *group.calls, *group.waits, *group.queries)
        return expressions


@cache
def parse_statements(text: str) -> list[ast.stmt]:
    return ast.parse(dedent(text).strip()).body


@cache
def load_descriptions() -> Descriptions:
    descriptions = Descriptions(compute_directory_digest(DESCRIPTION_DIRECTORY))
    # Other files use the declarations of common.toml.
    paths = sorted(DESCRIPTION_DIRECTORY.glob("*.toml"), key=lambda x: (x.stem != "common", x))
    for path in paths:
        file = msgspec.toml.decode(path.read_bytes(), type=_File)
        known_names = {*descriptions.resources, *descriptions.types, *descriptions.structs}
        if duplicates := known_names & {*file.resources, *file.types, *file.structs}:
            raise HostError(f"{path} redefines {', '.join(sorted(duplicates))}")
        descriptions.declarations += f"{file.declarations}\n"
        descriptions.resources |= file.resources
        descriptions.types |= file.types
        descriptions.structs |= file.structs
        descriptions.texts |= file.texts
        descriptions.groups += file.groups
    return descriptions
