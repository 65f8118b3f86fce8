"""A self-contained HTML report, with no external resources or scripts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import jinja2

from kxlab.model.change import Hunk
from kxlab.model.language import Language, detect_language
from kxlab.model.measures import CoverageLevel
from kxlab.model.result import Result, Verdict
from kxlab.report import conclusions, detail, formatting, sections, summary
from kxlab.report.escaping import escape_text
from kxlab.report.outline import Item, Section

_ITEM_LIMIT = 50
_MAX_OPEN_FILES = 10  # a larger patch starts with only the files that need attention expanded
_MAX_LISTED_WORKLOADS = 6


@dataclass(frozen=True)
class _Annotation:
    """A finding or an advisory that has a location."""

    anchor: str  # of its entry at the top of the page
    title: str  # of its section
    item: Item


@dataclass(frozen=True)
class _DiffLine:
    number: int | None  # on patched; None for a removed line
    text: str
    annotations: Sequence[_Annotation]


@dataclass(frozen=True)
class _CoverageMark:
    level: CoverageLevel | None  # None is shown without a colour
    label: str
    text: str


@dataclass(frozen=True)
class _HunkView:
    header: str
    lines: Sequence[_DiffLine]
    marks: Sequence[_CoverageMark]


@dataclass(frozen=True)
class _FileView:
    path: str
    hunks: Sequence[_HunkView]
    levels: Sequence[CoverageLevel]  # of each hunk that is not exempt
    annotations: Sequence[_Annotation]
    unplaced_annotations: Sequence[_Annotation]  # those that are on no line of a hunk


def render_report(result: Result) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("kxlab.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    lead_sections = [
        *conclusions.list_sections(result, _ITEM_LIMIT),
        *summary.list_sections(result, _ITEM_LIMIT),
    ]
    files = list(_create_file_views(result, lead_sections))
    page = environment.get_template("page.html").render(
        result=result,
        next_step=summary.describe_next_step(result),
        lead_sections=lead_sections,
        detail_sections=sections.list_detail_sections(result, _ITEM_LIMIT),
        files=files,
        annotated_anchors={each.anchor for file in files for each in file.annotations},
        expands_all_files=len(files) <= _MAX_OPEN_FILES,
        verdicts=list(Verdict),
        detail=detail,
        formatting=formatting,
    )
    return escape_text(page) + "\n"


def _create_file_views(result: Result, lead_sections: Sequence[Section]) -> Iterator[_FileView]:
    annotations_by_path: dict[str, list[_Annotation]] = {}
    for section_index, section in enumerate(lead_sections):
        for item_index, item in enumerate(section.items):
            annotation = _Annotation(f"item-{section_index}-{item_index}", section.title, item)
            annotations_by_path.setdefault(item.path, []).append(annotation)
    hunks = result.change.hunks
    for path, group in groupby(range(len(hunks)), lambda index: hunks[index].path):
        indexes, annotations = list(group), annotations_by_path.get(path, [])
        views = [
            _HunkView(
                hunks[index].header,
                list(_create_diff_lines(hunks[index], annotations)),
                list(_create_coverage_marks(result, index)),
            )
            for index in indexes
        ]
        line_numbers = {line.number for view in views for line in view.lines}
        levels = [each.level for each in result.coverage[indexes[0] : indexes[-1] + 1]]
        yield _FileView(
            path,
            views,
            [level for level in levels if level is not CoverageLevel.EXEMPT],
            annotations,
            [each for each in annotations if each.item.line_number not in line_numbers],
        )


def _create_diff_lines(hunk: Hunk, annotations: Sequence[_Annotation]) -> Iterator[_DiffLine]:
    number = hunk.patched_start
    for text in hunk.lines:
        if text.startswith("-"):
            yield _DiffLine(None, text, ())
        else:
            yield _DiffLine(number, text, [a for a in annotations if a.item.line_number == number])
            number += 1


def _create_coverage_marks(result: Result, index: int) -> Iterator[_CoverageMark]:
    """Where the hunk at `index` was compiled, and whether it ran."""
    if index >= len(result.coverage):
        return
    hunk, coverage = result.change.hunks[index], result.coverage[index]

    def name_targets(*levels: CoverageLevel) -> str:
        return formatting.format_architectures(
            [t for t in result.targets if t.coverage[index:] and t.coverage[index].level in levels]
        )

    if coverage.level is CoverageLevel.EXEMPT:
        yield _CoverageMark(None, "no code", "comments or documentation")
        return
    if coverage.level is CoverageLevel.NOT_BUILT:
        yield _CoverageMark(coverage.level, "not compiled", coverage.reason)
        return
    names = name_targets(CoverageLevel.BUILT, CoverageLevel.EXECUTED)
    yield _CoverageMark(CoverageLevel.BUILT, "compiled", f"on {names}")
    if coverage.level is CoverageLevel.EXECUTED:
        workloads = formatting.join_truncated(coverage.workloads, _MAX_LISTED_WORKLOADS)
        text = f"on {name_targets(CoverageLevel.EXECUTED)}, in {workloads}"
        yield _CoverageMark(coverage.level, "ran", text)
    elif detect_language(hunk.path) is Language.C:
        yield _CoverageMark(None, "did not run", coverage.reason)
