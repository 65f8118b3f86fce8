"""Renders the size comparison of two kernels as text."""

from kxlab.model.measures import Delta, Size
from kxlab.report import plain
from kxlab.report.formatting import format_number, format_percent_change, format_signed
from kxlab.report.outline import Row, Section, create_table_section, drop_empty_sections

_HEADER = ("base", "patched", "change", "%")


def list_totals(size: Size) -> list[Delta]:
    """Return the totals, omitting those that are 0 on both sides, such as an absent boot image."""
    totals = {
        "code and data": size.bytes,
        "per-CPU part of that": size.percpu,
        "bss": size.bss,
        "kallsyms": size.kallsyms,
        "link padding": size.padding,
        "boot image": size.image,
        "modules": size.module_bytes,
    }
    return [
        Delta(name, sides.base, sides.patched)
        for name, sides in totals.items()
        if sides and (sides.base or sides.patched or sides is size.bytes)
    ]


def list_sections(size: Size, limit: int | None) -> list[Section]:
    tables = (
        ("Sections", "section", size.sections),
        ("Objects", "object", size.objects),
        ("Symbols", "symbol", size.symbols),
        ("Modules", "module", size.modules),
    )
    return drop_empty_sections(
        [
            create_table_section(
                "Size", ("bytes", *_HEADER), [_create_row(delta) for delta in list_totals(size)]
            ),
            *(
                create_table_section(
                    title, (column_name, *_HEADER), [_create_row(delta) for delta in deltas], limit
                )
                for title, column_name, deltas in tables
            ),
        ]
    )


def render_report(size: Size, limit: int | None = 20) -> str:
    """`limit` is the maximum row count of each table of changes; None disables the limit."""
    return plain.render_sections(list_sections(size, limit))


def _create_row(delta: Delta) -> Row:
    percentage = format_percent_change(delta.base, delta.patched)
    return (
        delta.name,
        format_number(delta.base),
        format_number(delta.patched),
        format_signed(delta.growth),
        percentage,
    )
