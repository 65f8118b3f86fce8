"""Finds the faults that only a link would show, from the symbols of single objects."""

from kxlab.checks.compile.link.comparison import LinkInputs
from kxlab.checks.compile.link.faults import find_link_faults
from kxlab.checks.compile.link.planning import list_provider_conditions, list_users_of_lost_symbols

__all__ = [
    "LinkInputs",
    "find_link_faults",
    "list_provider_conditions",
    "list_users_of_lost_symbols",
]
