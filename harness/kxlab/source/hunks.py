"""The difference between two sources, as hunks."""

import re
from collections.abc import Iterator, Sequence

import msgspec
from unidiff.patch import PatchSet

from kxlab import process
from kxlab.model.change import Hunk
from kxlab.model.language import Language, detect_language, get_code_lines
from kxlab.source.patches.mail import NO_GIT_CONFIG
from kxlab.source.store import Source, SourceStore

_TOKEN = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])'|\s+|.""")


def diff_sources(base: Source, patched: Source, source_store: SourceStore) -> tuple[Hunk, ...]:
    paths = sorted(source_store.get_changed_paths(base, patched))
    texts = [
        (source_store.read_text(base, path), source_store.read_text(patched, path))
        for path in paths
    ]
    hunks_by_index: dict[int, list[Hunk]] = {}
    with source_store.cache.create_scratch_directory() as directory:
        # Files are named by index, so that git quotes no path.
        for side_index, name in enumerate("ab"):
            (directory / name).mkdir()
            for index, text_pair in enumerate(texts):
                (directory / name / str(index)).write_bytes(text_pair[side_index].encode())
        command = ["git", "diff", "--no-index", "--no-renames", "--no-prefix", "a", "b"]
        diff = process.run_command(command, cwd=directory, env=NO_GIT_CONFIG, check=False).text
    for file in PatchSet(diff):
        index = int(file.target_file.rpartition("/")[2])
        hunks_by_index[index] = [
            Hunk(
                paths[index],
                str(hunk).partition("\n")[0],
                hunk.source_start,
                hunk.target_start,
                tuple(
                    line.line_type + line.value.rstrip("\r\n")
                    for line in hunk
                    if line.line_type in "+- "
                ),
            )
            for hunk in file
        ]
    return tuple(
        hunk
        for index, path in enumerate(paths)
        for hunk in _mark_exempt(hunks_by_index.get(index) or [Hunk(path)], *texts[index])
    )


def _mark_exempt(file_hunks: list[Hunk], old_text: str, new_text: str) -> Iterator[Hunk]:
    path = file_hunks[0].path
    file_language = detect_language(path)
    old_lines, new_lines = get_code_lines(path, old_text), get_code_lines(path, new_text)

    def changes_only_comments(hunk: Hunk) -> bool:
        def get_hunk_lines(lines: list[str], start: int, excluded_sign: str) -> list[str]:
            start_index = max(start - 1, 0)
            return lines[
                start_index : start_index + sum(line[0] != excluded_sign for line in hunk.lines)
            ]

        base_lines, patched_lines = (
            get_hunk_lines(old_lines, hunk.base_start, "+"),
            get_hunk_lines(new_lines, hunk.patched_start, "-"),
        )
        return bool(hunk.lines) and _normalize_code(base_lines, file_language) == _normalize_code(
            patched_lines, file_language
        )

    exempt_flags = [
        file_language is Language.PROSE or changes_only_comments(hunk) for hunk in file_hunks
    ]
    # A comment that opens in one hunk and closes in another removes code that neither shows.
    if (
        file_language is not Language.PROSE
        and all(exempt_flags)
        and _normalize_code(old_lines, file_language) != _normalize_code(new_lines, file_language)
    ):
        exempt_flags = [False] * len(exempt_flags)
    for hunk, is_exempt in zip(file_hunks, exempt_flags, strict=True):
        yield msgspec.structs.replace(hunk, exempt=is_exempt)


def _normalize_code(lines: Sequence[str], file_language: Language) -> list[str]:
    if file_language is Language.C:
        lines = [
            _TOKEN.sub(lambda match: " " if match[0].isspace() else match[0], line.strip())
            for line in lines
        ]
    return [line for line in lines if line.strip()]
