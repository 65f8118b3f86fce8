"""Recognises backports, whose message names their upstream commit, and other fixes."""

import os
import re

from kxlab.source.patches.mail import Mail, MailBody

_ID = r"[0-9a-f]{7,64}"
_COMMIT = rf'{_ID}(?: \(".*"\))?'  # optionally with its subject
_STABLE_MARKER = (
    rf"(?:(?:commit:? )?{_COMMIT} upstream|(?:upstream|mainline)(?: commit)?:? {_COMMIT})\.?"
)
# These forms are not prose, so they may be any line of the message.
_MARKER_LINE = re.compile(
    rf"[\[(] ?{_STABLE_MARKER} ?[\])]\.?"
    rf"|[\[(] ?(?:cherry[- ]?picked|back-?ported) from (?:upstream )?(?:commit )?{_ID}\b.*"
    rf"|(?:git-commit|upstream[- ]commit): {_COMMIT}"
    rf"|origin: (?:(?:upstream|backport), )?(?:commit:|https?://git\.kernel\.org/\S*[/=]){_ID}"
    rf"|upstream-status: backport\b.*\b{_ID}\b.*",
    re.I,
)
# These forms also occur in wrapped sentences, as in "This reverts commit A which is\ncommit B
# upstream.", so they must start a paragraph and end a sentence.
_MARKER_PARAGRAPH = re.compile(
    rf"(?:{_STABLE_MARKER}|(?:cherry[- ]?picked|back-?ported) from commit {_COMMIT}\.?)"
    r"(?:\Z|(?<=\.)\n|(?<=upstream)\n)",
    re.I,
)
_FIX_LINE = re.compile(
    rf"^(?:fixes:[ \t]*(?:commit )?{_ID}\b|this reverts commit\s+{_ID}\b)", re.I | re.M
)
_REVERT_SUBJECT = re.compile(r'(?:\S+: )*Revert:? "', re.I)
_MESSAGE_END = re.compile(r"^(?:---(?:\s|$)|diff -|Index: )", re.M)
_GIT_SHOW_HEADER = re.compile(rf"commit {_ID}.*\n(?:Merge: .*\n)?Author:")


def names_upstream_commit(message: str) -> bool:
    """Whether `message` has an upstream marker. An indented or quoted one is another commit's."""
    lines = [re.sub(r"\s+", " ", line).rstrip() for line in message.split("\n")]
    paragraphs = re.split(r"\n{2,}", "\n".join(lines).strip("\n"))
    return any(map(_MARKER_LINE.fullmatch, lines)) or any(map(_MARKER_PARAGRAPH.match, paragraphs))


def is_fix_message(subject: str, message: str) -> bool:
    """Whether a commit has a Fixes: tag, or is a revert or a backport."""
    is_marked = _FIX_LINE.search(message) or _REVERT_SUBJECT.match(subject)
    return bool(is_marked) or names_upstream_commit(message)


def extract_message(mail: Mail, body: MailBody) -> str:
    """The text of `mail` before the `---` line or the diff."""
    if mail.is_plain_diff:
        text = os.fsdecode(mail.data)
    else:
        # Distributions put Git-commit and Origin among the headers.
        text = os.fsdecode(mail.data.partition(b"\n\n")[0] + b"\n\n" + body.message)
    message = _MESSAGE_END.split(text, maxsplit=1)[0]
    if _GIT_SHOW_HEADER.match(message):
        message = message.replace("\n    ", "\n")
    return message
