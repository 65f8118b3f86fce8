"""The terminal report: the verdict, what to do, the findings, and then a summary."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from kxlab.model.result import Result, Verdict
from kxlab.report import conclusions, plain, sections, summary
from kxlab.report.escaping import escape_line, escape_text
from kxlab.report.formatting import format_verdict_line
from kxlab.report.outline import Section

_ITEM_LIMIT, _VERBOSE_ITEM_LIMIT = 5, 20
# For a pass, without its prominent sections. The command adds a line that names report.html.
_MAX_SUMMARY_LINES = 14
_SCREEN_LINES = 24
_SUMMARY_INDENT = " " * 8
_BOLD = "1"
_COLORS = {Verdict.PASS: "32", Verdict.FAIL: "31", Verdict.UNJUDGED: "33"}
_STATUS_WORD = re.compile(
    rf"(?m)(?<=  )({'|'.join(_COLORS)})(?=  )|(?<=: )({'|'.join(_COLORS)})(?= on |;|$)"
)


def render_report(
    result: Result, result_directory: Path | None = None, color: bool = False, verbose: bool = False
) -> str:
    """`result_directory` contains result.json; log paths are relative to it."""

    def apply_style(text: str, style: str) -> str:
        return f"\x1b[{style}m{text}\x1b[0m" if color else text

    def color_statuses(text: str) -> str:
        return _STATUS_WORD.sub(lambda word: apply_style(word[0], _COLORS[Verdict(word[0])]), text)

    def render_section(section: Section) -> str:
        body = plain.render_section_body(section, plain.WIDTH, result_directory)
        text = escape_text("\n".join(body))
        title = apply_style(f"{section.title}:", _BOLD)
        return f"{title}\n{color_statuses(text) if section.table else text}"

    verdict_style = f"{_BOLD};{_COLORS.get(result.verdict, _BOLD)}"
    verdict_line = apply_style(escape_line(format_verdict_line(result)), verdict_style)
    next_step = summary.describe_next_step(result)
    if summary.is_complete_pass(result):
        next_step += " For the cover letter: kxlab report -f text"
    heading = [verdict_line, *plain.wrap_text(next_step, plain.WIDTH)]
    limit = _VERBOSE_ITEM_LIMIT if verbose else _ITEM_LIMIT
    blocks = list(map(render_section, conclusions.list_sections(result, limit)))
    summary_sections = summary.list_sections(result, limit)
    detail_sections = sections.list_detail_sections(result, limit)
    if verbose:
        blocks += map(render_section, [*summary_sections, *detail_sections])
    else:
        prominent_sections = [section for section in detail_sections if section.is_prominent]
        entries = list(_format_summary_entries(summary_sections))
        # A note on the change, such as a hunk that applied elsewhere, must not be truncated.
        if result.verdict is Verdict.PASS and not (prominent_sections or result.change.notes):
            lines = plain.fit_entries(entries, _MAX_SUMMARY_LINES - len(heading), plain.WIDTH)
        else:
            lines = [line for entry in entries for line in entry]
        blocks.append(color_statuses("\n".join(lines)))
        blocks += map(render_section, prominent_sections)
    separator = "\n\n" if len(blocks) > 1 else "\n"
    text = separator.join(["\n".join(heading), *blocks]) + "\n"
    # The first line of a long report scrolls off the screen.
    return f"{text}\n{verdict_line}\n" if text.count("\n") > _SCREEN_LINES else text


def _format_summary_entries(summary_sections: Sequence[Section]) -> Iterator[list[str]]:
    """Yield the lines of each section, with its title on the first. Each check is an entry."""
    for section in summary_sections:
        indent, entries = f"{section.title}: ".ljust(len(_SUMMARY_INDENT)), []
        for item in section.items:
            text = escape_line(item.text)
            entries.append(plain.wrap_text(text, plain.WIDTH, indent, f"{_SUMMARY_INDENT}  "))
            indent = _SUMMARY_INDENT
        if section.title == summary.CHECKS_TITLE:
            yield from entries
        else:
            yield [line for entry in entries for line in entry]
