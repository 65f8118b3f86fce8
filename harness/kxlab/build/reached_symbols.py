"""The symbols that each object of a build reaches before any inlining, as gcc lists them."""

import re
from pathlib import Path

import msgspec

from kxlab.model.base import Record

_INDEX_NAME = ".kxlab-symbols"
_DUMP_SUFFIX = ".symbols"  # as in record_symbols.sh
_SYMBOL_TABLE_HEADING = "\nSymbol table:\n"
# The assembler name, the name in the source, the type and the visibility.
_SYMBOL = re.compile(
    r"^\*?(\S+)/\d+ \((.*)\).*\n  Type: (\w+).*\n(?:  (?!Visibility:).*\n)*  Visibility:(.*)",
    re.MULTILINE,
)
_SYMBOL_HEADING = re.compile(r"^\S+/\d+ \(", re.MULTILINE)


class ReachedSymbols(Record, frozen=True, array_like=True):
    names: frozenset[str]
    # They are emitted, and linked, even from a function that is not reached.
    forced_variables: frozenset[str]


def load_index(output_directory: Path) -> dict[str, ReachedSymbols]:
    """By object. An object that was compiled without a record is left out."""
    if not (file := output_directory / _INDEX_NAME).exists():
        return {}
    return msgspec.msgpack.decode(file.read_bytes(), type=dict[str, ReachedSymbols])


def update_index(output_directory: Path) -> None:
    """Replace the dumps that record_symbols.sh left in `output_directory` by index entries."""
    index = load_index(output_directory)
    for file in output_directory.glob(f"**/*.o{_DUMP_SUFFIX}"):
        object_path = str(file.relative_to(output_directory)).removesuffix(_DUMP_SUFFIX)
        index.pop(object_path, None)
        if symbols := _parse_dump(file.read_text(errors="replace")):
            index[object_path] = symbols
        file.unlink()
    (output_directory / _INDEX_NAME).write_bytes(msgspec.msgpack.encode(index))


def remove_index(output_directory: Path) -> None:
    (output_directory / _INDEX_NAME).unlink(missing_ok=True)


def _parse_dump(text: str) -> ReachedSymbols | None:
    """None if this version of gcc writes another format."""
    table = text.partition(_SYMBOL_TABLE_HEADING)[2].partition("\n;; Function ")[0]
    symbols = _SYMBOL.findall(table)
    if not symbols or len(symbols) != len(_SYMBOL_HEADING.findall(table)):
        return None
    return ReachedSymbols(
        frozenset(name for symbol in symbols for name in symbol[:2]),
        frozenset(
            name
            for _, name, kind, visibility in symbols
            if kind == "variable"
            and "force_output" in visibility
            and "section:.discard" not in visibility
        ),
    )
