"""Hunks for tests of the comparisons that take a diff."""

import tempfile
from pathlib import Path

from kxlab.model.change import Hunk
from support import mini


def compute_hunks(base_files, patched_changes):
    """Return git's hunks for `patched_changes` applied to `base_files`.

    Both map paths to text. A value of None deletes the file.
    """
    with tempfile.TemporaryDirectory() as name:
        directory = mini.edit_files(Path(name), base_files)
        mini.run_git(directory, "init", "-q")
        mini.commit_changes(directory)
        mini.commit_changes(directory, patched_changes)
        diff = mini.run_git(directory, "diff", "--no-renames", "--no-prefix", "HEAD^", "HEAD")
    hunks = []
    for file_diff in f"\n{diff}".split("\ndiff --git ")[1:]:
        file_header, *hunk_texts = file_diff.split("\n@@ ")
        for text in hunk_texts:
            header, *lines = f"@@ {text}".splitlines()
            starts = (int(span[1:].partition(",")[0]) for span in header.split()[1:3])
            hunks.append(Hunk(file_header.split()[0], header, *starts, tuple(lines)))
    return hunks
