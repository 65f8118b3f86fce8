"""Inserts a probe around the end of context_switch()."""

import re

from kxlab.config.architecture import Arch
from kxlab.errors import KxlabError
from kxlab.source.outline import Outline
from kxlab.source.store import REGULAR, File, Source, SourceStore

SCHEDULER_CORE_PATH = "kernel/sched/core.c"

_SWITCH = re.compile(r"\s*switch_to\s*\(.*\)\s*;\s*")
_BARRIER = re.compile(r"\s*(barrier\s*\(\)\s*;\s*)?")
_CALL = re.compile(r"\b(?!(?:if|for|while|return|barrier)\b)\w+\s*\(")


def insert_probe(source_text: str, definitions: str) -> str:
    """`source_text` with a probe around everything after switch_to() in the calling function."""
    outline, lines = Outline(SCHEDULER_CORE_PATH, source_text), ["", *source_text.split("\n")]
    switch_line_numbers = [
        line_number for line_number, code in enumerate(outline.code) if _SWITCH.fullmatch(code)
    ]
    function = (
        outline.find_function(switch_line_numbers[0]) if len(switch_line_numbers) == 1 else None
    )
    if not function:
        raise KxlabError(
            f"the probe needs one call of switch_to() in {SCHEDULER_CORE_PATH}, "
            "on a line of its own"
        )
    tail_line_number = switch_line_numbers[0] + 1
    while _BARRIER.fullmatch(outline.code[tail_line_number]):
        tail_line_number += 1
    # With the tail moved to a caller, the probe would show a gain that is not there.
    if not _CALL.search("\n".join(outline.code[tail_line_number : function.last_line])):
        raise KxlabError(f"{function.name}() calls nothing after switch_to(), so there is no tail")
    lines[function.last_line] = "}" + lines[function.last_line]
    lines[tail_line_number] = "{ KXLAB_PROBE;\n" + lines[tail_line_number]
    lines[function.first_line] = f"{definitions}\n{lines[function.first_line]}"
    return "\n".join(lines[1:])


def add_probe(source: Source, probe: str, arch: Arch, source_store: SourceStore) -> Source:
    """Raises KxlabError if the probe cannot be inserted, which is not a finding."""
    counter = arch.get_file_path("arch.h").read_text()
    if "ARCH_COUNTER" not in counter:
        raise KxlabError(f"{arch.name} has no counter for the probe to read")
    definitions = counter.replace("static inline", "static __always_inline") + probe
    text = insert_probe(source_store.read_text(source, SCHEDULER_CORE_PATH), definitions)
    return source_store.derive_source(source, {SCHEDULER_CORE_PATH: File(REGULAR, text.encode())})
