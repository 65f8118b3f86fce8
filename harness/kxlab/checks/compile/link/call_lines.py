"""Finds the source line of a call that the compiler made by itself, which no line names."""

import re
from collections.abc import Collection

from kxlab import process
from kxlab.build.object_compiler.listing import KbuildObject
from kxlab.checks.compile.link.object_set import ObjectSet

_MAX_RELOCATION_COUNT = 20


def find_call_line(
    objects: ObjectSet, caller: KbuildObject, symbol: str, added_lines: Collection[int]
) -> int:
    """A line of `caller`'s file that refers to `symbol`, one of `added_lines` if possible, or 0."""
    if caller not in objects.symbols:
        return 0
    addr2line = objects.compiler.prepared.configuration.toolchain.addr2line
    location = re.compile(rf"(?m)(?:^|/){re.escape(objects.get_source_path(caller))}:(\d+)")
    lines: list[int] = []
    for section, offset in objects.symbols[caller].list_relocations(symbol)[:_MAX_RELOCATION_COUNT]:
        # With -i, a call in an inlined function also has the line that calls that function.
        arguments = [
            "-i",
            f"--section={section}",
            "-e",
            str(objects.compiled[caller].file),
            hex(offset),
        ]
        output = process.run_command([addr2line, *arguments], check=False).text
        lines += map(int, location.findall(output))
    return next((line for line in lines if line in added_lines), lines[0] if lines else 0)
