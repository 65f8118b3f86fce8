"""Puts findings on their source lines, as workflow commands of GitHub Actions."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from posixpath import normpath

from kxlab.errors import KxlabError
from kxlab.gate import github
from kxlab.gate.github import PullRequest
from kxlab.model.base import Record
from kxlab.model.change import Hunk
from kxlab.model.findings import Finding, Kind
from kxlab.model.result import Result

MAX_ANNOTATIONS_PER_LEVEL = 10  # GitHub shows no more for one step

_MAX_MESSAGE_LENGTH = 4000
_LOCATION = re.compile(r"([^\s:]+):(\d{1,9}):")
_HUNK_HEADER = re.compile(r"(?m)^@@ -\S+ \+(\d+).*\n")
_DATA_ESCAPES = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
_PROPERTY_ESCAPES = _DATA_ESCAPES | str.maketrans({":": "%3A", ",": "%2C"})


class _ChangedFile(Record, frozen=True):
    filename: str
    patch: str = ""  # absent for a binary or very large diff


def print_annotations(result: Result, pull_request: PullRequest | None) -> None:
    """Print an annotation for each finding that names a source file, up to GitHub's limits."""
    if not os.environ.get("GITHUB_ACTIONS"):
        return
    findings: dict[str, Finding] = {}
    target_ids: dict[str, list[str]] = {}
    for target in result.targets:
        for finding in (finding for finding in target.findings if finding.path):
            findings.setdefault(finding.key, finding)
            target_ids.setdefault(finding.key, []).append(target.id)
    head_hunks = _fetch_hunks(pull_request) if pull_request and findings else []
    changed_paths = {hunk.path for hunk in result.change.hunks}
    annotations = [(_find_location(f, changed_paths), f) for f in findings.values()]
    # Only those in changed files appear in the diff, so they have priority.
    annotations.sort(key=lambda annotation: annotation[0][0] not in changed_paths)
    remaining_counts = dict.fromkeys(("error", "warning"), MAX_ANNOTATIONS_PER_LEVEL)
    for (path, line), finding in annotations:
        level = "warning" if finding.kind is Kind.WARNING else "error"
        if not remaining_counts[level]:
            continue
        remaining_counts[level] -= 1
        properties = {
            "file": path,
            "line": str(_map_line_to_head(path, line, result.change.hunks, head_hunks) or 1),
            "title": f"kxlab {finding.check}",
        }
        footer = f"on {', '.join(target_ids[finding.key])}\nkey: {finding.key}"
        text = "\n".join(dict.fromkeys((finding.message, *finding.lines)))[:_MAX_MESSAGE_LENGTH]
        print(_format_command(level, properties, f"{text}\n{footer}"))


def _format_command(name: str, properties: dict[str, str], message: str) -> str:
    fields = (f"{key}={value.translate(_PROPERTY_ESCAPES)}" for key, value in properties.items())
    return f"::{name} {','.join(fields)}::{message.translate(_DATA_ESCAPES)}"


def _find_location(finding: Finding, changed_paths: Collection[str]) -> tuple[str, int]:
    """For a diagnostic inside a macro, a note has the location in the changed file."""
    locations = [(finding.path, finding.line)]
    matches = filter(None, map(_LOCATION.match, finding.lines))
    locations += ((normpath(match[1]), int(match[2])) for match in matches)
    return next((each for each in locations if each[0] in changed_paths), locations[0])


def _fetch_hunks(pull_request: PullRequest) -> list[Hunk]:
    """The pull request's own diff, or as much of it as the API returns."""
    hunks = []
    with suppress(KxlabError):
        path = f"pulls/{pull_request.number}/files"
        for file in github.open_api().iterate_items(path, _ChangedFile):
            _, *fields = _HUNK_HEADER.split(file.patch)
            for start, body in zip(fields[::2], fields[1::2], strict=True):
                lines = tuple(body.split("\n"))
                hunks.append(Hunk(file.filename, patched_start=int(start), lines=lines))
    return hunks


def _map_line_to_head(
    path: str, line: int, merge_hunks: Sequence[Hunk], head_hunks: Sequence[Hunk]
) -> int:
    """`line` is in the merge commit, but GitHub shows an annotation in the pull request's head."""
    merge_lines = list(_iterate_added_lines(path, merge_hunks))
    head_lines = list(_iterate_added_lines(path, head_hunks))
    if not (line and merge_lines):
        return line
    if [text for _, text in merge_lines] != [text for _, text in head_lines]:
        return line
    index = min(range(len(merge_lines)), key=lambda index: abs(merge_lines[index][0] - line))
    return max(line + head_lines[index][0] - merge_lines[index][0], 0)


def _iterate_added_lines(path: str, hunks: Sequence[Hunk]) -> Iterator[tuple[int, str]]:
    for hunk in hunks:
        if hunk.path == path:
            yield from hunk.get_changed_lines("+")
