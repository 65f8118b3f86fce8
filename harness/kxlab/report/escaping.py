"""Escapes untrusted text from patches and guests, for terminals and CI logs."""

import re

# Control characters except tab and newline, zero-width and bidirectional formatting characters,
# and code points that are invalid in XML.
_CONTROL_CHARACTER = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2066-\u2069"
    r"\ud800-\udfff\ufeff\ufffe\uffff]"
)
_LEADING_COMMAND = re.compile(r"(?m)^([^\S\n]*):(?=:)")
_INLINE_COMMAND = re.compile(r"(?i)##(?=(vso)?\[)")


def escape_text(text: str) -> str:
    """Escape terminal control characters and CI runner commands in `text`. Preserve newlines."""
    text = _CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], text)
    return _INLINE_COMMAND.sub("## ", _LEADING_COMMAND.sub(r"\1: ", text))


def escape_line(text: str) -> str:
    """Apply `escape_text`, and also escape newlines and replace tabs with spaces."""
    return escape_text(text.replace("\n", "\\n").replace("\t", " "))
