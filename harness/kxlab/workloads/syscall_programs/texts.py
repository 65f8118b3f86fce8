"""Splits a file of /proc into named fields."""

import re

from kxlab.workloads.syscall_programs.descriptions import Text, load_descriptions

FIELD_ORDER = "field names"
_NAMED_LINE = re.compile(r"([A-Za-z][\w()/ -]*?)\s*(?::|\s\s)\s*(.*)")


def parse_fields(path: str, text: str) -> dict[str, str]:
    """The fields that must not change, and FIELD_ORDER with the names of all."""
    description = load_descriptions().texts.get(path, Text())
    if description.keep:
        text = "\n".join(match[0] for match in re.finditer(description.keep, text, re.MULTILINE))
    for pattern in description.volatile_patterns:
        text = re.sub(pattern, "*", text, flags=re.MULTILINE)
    if description.columns:
        values = text.split()
        pairs = list(zip(description.columns, values, strict=False))
        summary = {"field count": str(len(values))}
    else:
        pairs = [_parse_line(line) for line in text.splitlines()]
        summary = {FIELD_ORDER: ", ".join(name for name, _ in pairs)}
    fields: dict[str, str] = {}
    for position, (name, value) in enumerate(pairs, 1):
        if name not in description.volatile_fields:
            fields[f"{name} {position}" if name in fields or name == "line" else name] = value
    return summary | fields


def _parse_line(line: str) -> tuple[str, str]:
    match = _NAMED_LINE.fullmatch(line)
    name, value = match.groups() if match else ("line", line)
    return name, " ".join(value.split())
