"""Names the options that are the likely cause of a fault under a minimal config."""

import re
from collections.abc import Collection, Sequence

from kxlab.build.object_compiler.compiler import ObjectCompiler
from kxlab.checks.compile.fault import Fault
from kxlab.model.change import Hunk
from kxlab.source.kbuild.conditions import is_enabled, require_all
from kxlab.source.outline import Outline


def list_guard_options(
    fault: Fault,
    hunks: Sequence[Hunk],
    source_files: Collection[str],
    compiler: ObjectCompiler,
    reference: ObjectCompiler,
) -> list[str]:
    """The options that guard a declaration which the fault or the changed lines of its file use.

    They are off for `compiler` and on for `reference`. `source_files` may hold the declarations.
    """
    added_text = "\n".join(
        line for hunk in hunks if hunk.path == fault.path for _, line in hunk.get_changed_lines("+")
    )
    quoted_names = re.findall(r"'(\w+)'", fault.message)
    related_lines = (x for x in added_text.split("\n") if any(name in x for name in quoted_names))
    names = {*quoted_names, *re.findall(r"(\w+)\(", "\n".join(related_lines))}
    if not names:
        return []
    declaration = re.compile(rf"(?m)^(?:\S.*)?\b(?:{'|'.join(names)})\b")
    options: set[str] = set()
    for path in source_files:
        text = compiler.read_file(path)
        if not any(name in text for name in names):
            continue
        outline = Outline(path, text)
        for line_number, line in enumerate(outline.code):
            if declaration.match(line):
                condition = require_all(*(x.condition for x in outline.get_regions(line_number)))
                if condition.is_satisfied(reference.config):
                    options.update(condition.list_option_names())
    return sorted(
        f"CONFIG_{name}"
        for name in options
        if is_enabled(name, reference.config) and not is_enabled(name, compiler.config)
    )
