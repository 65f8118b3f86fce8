"""A program under construction: its calls so far, and the resources that they define."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from random import Random

from kxlab.workloads.syscall_programs.program import Call, Value

# As in rootfs/guest/programs/programs.h.
MAX_VARIABLES = 512


@dataclass
class Draft:
    random: Random
    groups: Sequence[int]
    # Returns a resource of the given kind, or rarely a wrong value. It may append calls.
    choose_resource: Callable[[Draft, str], Value]
    hints: Sequence[int] = ()  # values from the patch
    is_exact: bool = False  # no wrong arguments: what is generated is meant to succeed
    uses_compat: bool = False
    calls: list[Call] = field(default_factory=list)
    resources: list[tuple[int, str]] = field(default_factory=list)  # variable and kind
    bindings: dict[str, Value] = field(default_factory=dict)  # the current snippet's names
    pending_resources: list[tuple[int, str]] = field(default_factory=list)  # the current call's
    preferred_variables: Sequence[int] = ()  # chosen before others of their kind
    last_variable: int = 0
    depth: int = 0  # of snippets that were started to supply a resource

    def allocate_variable(self, kind: str) -> int:
        self.last_variable = min(self.last_variable + 1, MAX_VARIABLES - 1)
        self.pending_resources.append((self.last_variable, kind))
        return self.last_variable

    def has_chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def should_deviate(self, probability: float) -> bool:
        """Whether to use a value that the description does not list."""
        return not self.is_exact and self.random.random() < probability
