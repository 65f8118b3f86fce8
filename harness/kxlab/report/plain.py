"""Renders sections as plain text of a given width."""

import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from kxlab.report.escaping import escape_line, escape_text
from kxlab.report.outline import Item, Section, Table

WIDTH = 100
_COLUMN_SEPARATOR = "  "
_ELLIPSIS = " ..."


def wrap_text(text: str, width: int, indent: str = "", hanging_indent: str = "") -> list[str]:
    """Apply `indent` only to the first line, so a newline in `text` cannot forge a new entry."""
    lines: list[str] = []
    for part in escape_text(text).split("\n"):
        lines += textwrap.wrap(
            part,
            width,
            initial_indent=hanging_indent if lines else indent,
            subsequent_indent=hanging_indent,
            break_on_hyphens=False,
            break_long_words=False,
        )
    return [escape_text(line) for line in lines]


def fit_entries(entries: Sequence[Sequence[str]], max_lines: int, width: int) -> list[str]:
    """Join `entries`, each a list of lines, into `max_lines` lines.

    The entries get a line each in turn, so earlier ones have priority. A truncated entry ends in
    an ellipsis.
    """
    positions = sorted(
        (line_index, entry_index)
        for entry_index, entry in enumerate(entries)
        for line_index in range(len(entry))
    )
    line_counts = Counter(index for _, index in positions[:max_lines])
    lines: list[str] = []
    for index, entry in enumerate(entries):
        lines += entry[: line_counts[index]]
        if 0 < line_counts[index] < len(entry):
            lines[-1] = f"{lines[-1]} "[: width - len(_ELLIPSIS) + 1].rsplit(" ", 1)[0] + _ELLIPSIS
    return lines


def render_table(table: Table, width: int) -> Iterator[str]:
    """Yield aligned rows. Columns beyond `width` continue below, with the first one repeated."""
    rows = [[escape_line(cell) for cell in row] for row in (table.header, *table.rows)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    column_groups = [[0]]
    for column in range(1, len(widths)):
        required_width = (
            sum(widths[index] + len(_COLUMN_SEPARATOR) for index in column_groups[-1])
            + widths[column]
        )
        if required_width > width and len(column_groups[-1]) > 1:
            column_groups.append([0])
        column_groups[-1].append(column)
    for column_group in column_groups:
        if column_group is not column_groups[0]:
            yield ""
        for row in rows:
            cells = (
                (str.ljust if index < table.text_column_count else str.rjust)(
                    row[index], widths[index]
                )
                for index in column_group
            )
            yield _COLUMN_SEPARATOR.join(cells).rstrip()


def render_item_details(item: Item, result_directory: Path | None = None) -> Iterator[str]:
    """Yield the excerpt, notes, log path and replay command of `item`, unwrapped for pasting."""
    yield from (f"| {part}".rstrip() for line in item.lines for part in line.split("\n"))
    yield from map(escape_line, item.notes)
    if item.log and item.log.path:
        yield f"log: {escape_line(str((result_directory or Path()) / item.log.path))}"
    if item.log and item.log.replay:
        yield "replay:"
        yield from (f"  {line}" for line in item.log.replay.rstrip("\n").split("\n"))


def render_section_body(
    section: Section, width: int, result_directory: Path | None = None
) -> Iterator[str]:
    if section.table:
        yield from (f"  {line}".rstrip() for line in render_table(section.table, width - 2))
    for item in section.items:
        yield from wrap_text(item.text, width, "  ", "      ")
        yield from (
            escape_text(f"    {line}") for line in render_item_details(item, result_directory)
        )
    yield from wrap_text(section.note, width, "  ", "  ")


def render_sections(sections: Iterable[Section], width: int = WIDTH) -> str:
    blocks = (
        "\n".join([f"{section.title}:", *render_section_body(section, width)])
        for section in sections
    )
    return escape_text("\n\n".join(blocks)) + "\n"
