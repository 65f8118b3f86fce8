"""The format-independent structure of a report.

Section titles are trusted. All other text may come from a patch or a guest, and must be escaped.
"""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from kxlab.model.base import Log, Record

Row = tuple[str, ...]


class Item(Record, frozen=True):
    text: str
    lines: tuple[str, ...] = ()  # displayed verbatim
    notes: tuple[str, ...] = ()  # each is "label: value"
    log: Log | None = None
    path: str = ""  # its location on patched, if it has one
    line_number: int = 0


class Table(Record, frozen=True):
    header: Row
    rows: tuple[Row, ...]
    text_column_count: int = 1  # leading columns that contain text; the rest are numeric


class Section(Record, frozen=True):
    title: str
    items: tuple[Item, ...] = ()
    table: Table | None = None
    note: str = ""
    is_prominent: bool = False  # if true, no format hides or collapses the section


def create_list_section(title: str, items: Iterable[Item | str], limit: int) -> Section:
    """Create a section with `items` truncated to `limit`, and a count of the omitted items."""
    visible_items = [Item(item) if isinstance(item, str) else item for item in items]
    if len(visible_items) > limit + 1:
        visible_items[limit:] = [Item(f"and {len(visible_items) - limit:,} more")]
    return Section(title, tuple(visible_items))


def create_table_section(
    title: str,
    header: Row,
    rows: Sequence[Row],
    limit: int | None = None,
    text_column_count: int = 1,
) -> Section:
    """Create a section with `rows` truncated to `limit`, and a count of the omitted rows."""
    visible_rows = tuple(rows[:limit])
    note = f"and {len(rows) - len(visible_rows):,} more" if len(visible_rows) < len(rows) else ""
    return Section(
        title,
        table=Table(header, visible_rows, text_column_count) if visible_rows else None,
        note=note,
    )


def set_prominence(is_prominent: bool, *sections: Section) -> list[Section]:
    return [replace(section, is_prominent=is_prominent) for section in sections]


def drop_empty_sections(sections: Iterable[Section]) -> list[Section]:
    return [section for section in sections if section.items or section.table or section.note]
