"""What maintainers have accepted, and the comment with which they do so on GitHub and GitLab."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from kxlab.errors import KxlabError
from kxlab.model.base import Record

_COMMAND = re.compile(r"(?m)^/kxlab accept +`?([^\s`]+)`?(.*)")
_MAX_REJECTIONS = 5
_USAGE_NOTE = (
    "A maintainer can accept a finding or a missing result: comment /kxlab accept KEY REASON, "
    "then run the failed job again."
)


class Acceptances(Record, frozen=True):
    reasons: dict[str, str] = {}  # by key
    growth_reason: str = ""  # empty unless all growth is accepted
    notes: tuple[str, ...] = ()  # for the report of a run that does not pass


@dataclass(frozen=True)
class Comment:
    user_name: str
    text: str
    is_edited: bool
    # Returns why this user could not accept anything at the time of the comment, or "".
    explain_rejection: Callable[[], str]


def parse_comments(comments: Iterable[Comment], head: str) -> Acceptances:
    """The valid commands in `comments`, which are oldest first. `head` is the commit under test."""
    reasons, rejections = {}, {}
    for comment in comments:
        if not (commands := _COMMAND.findall(comment.text)):
            continue
        comment_rejection = _verify_comment(comment)
        for key, reason in commands:
            if rejection := comment_rejection or ("" if reason.strip() else "it gives no reason"):
                subject = f"The acceptance of {key} by {comment.user_name}"
                rejections[key] = f"{subject} does not count: {rejection}."
            else:
                reasons[key] = f"{comment.user_name} at {head[:12]}: {reason.strip()}"
    notes = [note for key, note in rejections.items() if key not in reasons]
    return Acceptances(reasons, notes=(*notes[-_MAX_REJECTIONS:], _USAGE_NOTE))


def _verify_comment(comment: Comment) -> str:
    """Why `comment` does not count, or ""."""
    # Other users with write access, such as the author, can edit a maintainer's comment.
    if comment.is_edited:
        return "the comment was edited"
    try:
        return comment.explain_rejection()
    except KxlabError as error:
        return f"it could not be checked ({error})"
