"""The names that a changed file offers to other files, and those that the change can affect."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import PurePosixPath

from kxlab.model.base import Sides
from kxlab.source.search.changed_names import find_changed_names
from kxlab.source.search.declarations import Category, Declaration, parse_declarations
from kxlab.source.search.kernel_files import IDENTIFIER
from kxlab.source.store import Source, SourceStore

_ASSEMBLY_SYMBOL = re.compile(r"\b(?:SYM_\w*FUNC_(?:START|ALIAS)\w*|ENTRY|EXPORT_SYMBOL\w*)\((\w+)")


@dataclass(frozen=True)
class PublicNames:
    defined: frozenset[str]
    functions: frozenset[str]  # the functions and macros that are unlikely to be a local name too
    # 0 for a changed definition, 1 for one that uses a changed definition, and so on.
    distances: frozendict[str, int]


def find_public_names(source_store: SourceStore, sources: Sides[Source], path: str) -> PublicNames:
    """The names of a C file include the wrappers in the header of the same stem."""
    base_text, patched_text = (source_store.read_text(x, path) for _, x in sources.items())
    if path.endswith(".S"):
        symbols = frozenset(_ASSEMBLY_SYMBOL.findall(patched_text))
        return PublicNames(
            symbols, _select_compound_names(symbols), frozendict(dict.fromkeys(symbols, 0))
        )
    declarations = parse_declarations(path, patched_text)
    changes = find_changed_names(parse_declarations(path, base_text), declarations)
    changed_names = {each.declaration.parent_name or each.declaration.name for each in changes}
    if path.endswith(".h"):
        public = [each for each in declarations if each.category is not Category.MEMBER]
        functions = _select_compound_names(x.name for x in public if x.category is Category.CODE)
    else:
        file = PurePosixPath(path)
        wrappers = [
            each
            for header in (str(file.with_suffix(".h")), f"include/linux/{file.stem}.h")
            for each in parse_declarations(header, source_store.read_text(sources.patched, header))
            if each.category is Category.CODE
        ]
        public = [*filter(_is_external_function, declarations), *wrappers]
        functions = frozenset(each.name for each in public)
        declarations += wrappers
    defined = frozenset(each.name for each in public)
    distances = _compute_distances(changed_names, declarations)
    public_distances = frozendict({name: distances[name] for name in defined & distances.keys()})
    return PublicNames(defined, functions, public_distances)


def _select_compound_names(names: Iterable[str]) -> frozenset[str]:
    return frozenset(name for name in names if "_" in name)


def _is_external_function(declaration: Declaration) -> bool:
    """A function's signature contains its name, unlike a macro's."""
    words = IDENTIFIER.findall(declaration.signature)
    is_function = declaration.category is Category.CODE and declaration.name in words
    return is_function and "static" not in words


def _compute_distances(names: set[str], declarations: Iterable[Declaration]) -> dict[str, int]:
    """`names`, and each of `declarations` that uses one of them, directly or transitively."""
    users = defaultdict(set)
    for each in declarations:
        if each.category not in (Category.PROTOTYPE, Category.MEMBER):
            for word in IDENTIFIER.findall(f"{each.signature} {each.body}"):
                users[word].add(each.name)
    distances: dict[str, int] = {}
    distance = 0
    while names:
        distances |= dict.fromkeys(names, distance)
        names = {user for name in names for user in users[name]} - distances.keys()
        distance += 1
    return distances
