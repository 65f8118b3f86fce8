"""Markdown for a pull request: the verdict first, then collapsed details.

GitHub expands mentions, references, links and emoji after it processes backslash escapes, but not
inside code. Every token that does not match `_PLAIN_TOKEN` is therefore put in a code span.
"""

import re
from collections.abc import Iterator

from msgspec.structs import replace

from kxlab.model.result import Result
from kxlab.report import plain, sections, summary
from kxlab.report.escaping import escape_line, escape_text
from kxlab.report.formatting import MISSING, format_verdict, format_verdict_line
from kxlab.report.outline import Item, Row, Section, Table

COMMENT_LIMIT = 65_000  # GitHub's limit is 65,536; the remainder is reserved for a marker
_ITEM_LIMIT = 20
_TRUNCATION_NOTICE = (
    "Shortened to fit. `kxlab report` shows more, and `result.json` has everything.\n\n"
)
_NUMBER_PATTERN = r"[+-]?\d{1,3}(,\d{3})*(\.\d+|/\d{1,3})?%?"
_PLAIN_TOKEN = re.compile(
    # Seven hexadecimal digits may name a commit, and "www." starts a link.
    rf"(?!.*([a-f]{{7}}|www))\(?[a-z]+([-'][a-z]+)*\)?\.?|%"
    rf"|{_NUMBER_PATTERN}|\({_NUMBER_PATTERN}\)",
    re.ASCII | re.IGNORECASE,
)


def render_report(result: Result, limit: int = COMMENT_LIMIT) -> str:
    """Return at most `limit` bytes of UTF-8, provided that the verdict heading fits."""
    all_sections = sections.list_all_sections(result, _ITEM_LIMIT)
    ordered_sections = sorted(all_sections, key=lambda section: not section.is_prominent)
    heading = f"## kxlab {escape_inline(format_verdict_line(result))}\n\n"
    heading += f"{summary.describe_next_step(result)}\n\n"
    blocks = [_render_section(section) for section in ordered_sections]
    if _count_bytes(full_report := heading + "".join(blocks)) <= limit:
        return full_report
    if _count_bytes(heading + _TRUNCATION_NOTICE) > limit / 2:
        heading = f"## kxlab {format_verdict(result)}\n\n"
    remaining_bytes = limit - _count_bytes(heading + _TRUNCATION_NOTICE)
    # Allocate bytes to prominent sections first. Within each group go from shortest
    # to longest, so that unused budget is available to the longer sections.
    for is_prominent in (True, False):
        indexes = [
            index
            for index, section in enumerate(ordered_sections)
            if section.is_prominent is is_prominent
        ]
        for allocated_count, index in enumerate(
            sorted(indexes, key=lambda index: len(blocks[index]))
        ):
            byte_budget = remaining_bytes // (len(indexes) - allocated_count)
            blocks[index] = next(
                (
                    block
                    for block in map(
                        _render_section, _generate_truncations(ordered_sections[index])
                    )
                    if _count_bytes(block) <= byte_budget
                ),
                "",
            )
            remaining_bytes -= _count_bytes(blocks[index])
    return heading + "".join(blocks) + (_TRUNCATION_NOTICE if remaining_bytes >= 0 else "")


def escape_inline(text: str) -> str:
    """Return `text` as one line of Markdown that renders literally."""
    tokens = []
    for token in escape_line(text).split():
        stem = token.rstrip(",:;") or token
        tokens.append(
            token if _PLAIN_TOKEN.fullmatch(stem) else _format_code_span(stem) + token[len(stem) :]
        )
    return " ".join(tokens)


def _count_bytes(text: str) -> int:
    return len(text.encode())


def _create_backtick_delimiter(text: str, min_length: int) -> str:
    return "`" * max([min_length, *(len(run) + 1 for run in re.findall("`+", text))])


def _format_code_span(text: str) -> str:
    delimiter, padding = _create_backtick_delimiter(text, 1), " " if "`" in text else ""
    return f"{delimiter}{padding}{text}{padding}{delimiter}"


def _generate_truncations(section: Section) -> Iterator[Section]:
    """Yield `section`, then progressively shorter truncations of it."""
    yield section
    table = section.table
    entry_count = total_count = max(len(section.items), len(table.rows) if table else 0)
    truncated_items = tuple(
        Item(_truncate_text(item.text), _truncate_lines(item.lines), _truncate_lines(item.notes))
        for item in section.items
    )
    while entry_count:
        omission_note = (
            f"and {total_count - entry_count:,} more. " if entry_count < total_count else ""
        )
        yield replace(
            section,
            items=truncated_items[:entry_count],
            table=table and replace(table, rows=table.rows[:entry_count]),
            note=omission_note + section.note,
        )
        entry_count = entry_count * 3 // 4


def _truncate_lines(lines: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(map(_truncate_text, lines[:5]))


def _truncate_text(text: str) -> str:
    return text if len(text) <= 200 else f"{text[:200]} [cut]"


def _render_section(section: Section) -> str:
    parts = [_render_table(section.table)] if section.table else []
    parts += ["\n".join(map(_render_item, section.items))] if section.items else []
    parts += [escape_inline(section.note)] if section.note else []
    body = "\n\n".join(parts)
    if section.is_prominent:
        return f"### {section.title}\n\n{body}\n\n"
    return f"<details><summary>{section.title}</summary>\n\n{body}\n\n</details>\n\n"


def _render_item(item: Item) -> str:
    entry = "- " + escape_inline(item.text.replace("\n", " "))
    if code := escape_text("\n".join(plain.render_item_details(item))):
        fence = _create_backtick_delimiter(code, 3)
        return "\n  ".join([entry, f"{fence}text", *code.split("\n"), fence])
    return entry


def _render_table(table: Table) -> str:
    def render_row(row: Row) -> str:
        # A pipe character ends a cell even inside a code span.
        cells = (
            cell if cell == MISSING else escape_inline(cell.replace("|", r"\x7c")) for cell in row
        )
        return f"| {' | '.join(cells)} |"

    delimiter_row = "|".join(
        ":--" if index < table.text_column_count else "--:" for index in range(len(table.header))
    )
    return "\n".join([render_row(table.header), f"|{delimiter_row}|", *map(render_row, table.rows)])
