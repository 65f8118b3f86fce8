"""The change under test."""

from kxlab.model.base import Record


class Patch(Record, frozen=True):
    """One patch of a series."""

    name: str  # where it came from, for messages
    subject: str
    diff: bytes  # ready for `git apply -p1`
    reverse: bool = False  # quilt's -R
    same_number_as: str = ""  # an earlier file in its directory with the same NNNN- prefix
    is_backport: bool = False  # its commit message names its upstream commit
    is_fix: bool = False  # it has a Fixes: tag, or is a revert or a backport


class Series(Record, frozen=True):
    patches: tuple[Patch, ...] = ()
    base_commit: str = ""
    prerequisite_ids: tuple[str, ...] = ()  # from `prerequisite-patch-id` lines


class Hunk(Record, frozen=True):
    """A hunk of the diff from base to patched. A binary or mode change is one with no lines."""

    path: str
    header: str = ""  # "@@ -1,2 +1,3 @@ context"
    base_start: int = 0
    patched_start: int = 0
    lines: tuple[str, ...] = ()  # each starts with " ", "+" or "-"
    exempt: bool = False  # comments or documentation

    def get_changed_lines(self, sign: str) -> list[tuple[int, str]]:
        """Line number and text of the added ("+") or removed ("-") lines, on their own side."""
        first_line_number = self.patched_start if sign == "+" else self.base_start
        side_lines = (line for line in self.lines if line[:1] in (" ", sign))
        return [
            (line_number, line[1:])
            for line_number, line in enumerate(side_lines, first_line_number)
            if line[0] == sign
        ]


class Change(Record, frozen=True):
    base: str  # for display: a commit and its subject, or a file name
    base_id: str  # content hashes of the two trees
    patched_id: str
    kernel: str = ""  # base's version, such as 6.12.1
    base_commit: str = ""
    patches: tuple[str, ...] = ()  # subjects
    prereqs: tuple[str, ...] = ()  # subjects of the patches on both sides
    hunks: tuple[Hunk, ...] = ()
    notes: tuple[str, ...] = ()  # for the user: how the two sides were prepared
    missing_prerequisite_ids: tuple[str, ...] = ()  # `prerequisite-patch-id`s that base lacks
    patched_kernel: str = ""  # patched's version
    head_commit: str = ""  # empty unless patched is a commit
