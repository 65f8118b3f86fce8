"""Finds the objects that depend on a modified header but contain none of the changed code."""

import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path

from kxlab.build.kernel_build import read_config
from kxlab.model.base import Sides
from kxlab.source import definitions
from kxlab.source.outline import Outline

# With these options, an object lacks the names of its inlined functions in plain text.
_OPAQUE_DEBUG_INFO_OPTION = re.compile(r"DEBUG_INFO_(COMPRESSED(?!_NONE)\w*|SPLIT)|LTO")

IdentifierSearch = Callable[[str], Mapping[str, str]]


def find_changed_functions(
    headers: Mapping[str, Sides[str]], search_identifier: IdentifierSearch
) -> set[str] | None:
    """The changed functions of `headers`, or None if a change has an effect outside them.

    `search_identifier` returns the new text, by path, of the build inputs that contain a name.
    """
    functions, macros = set[str](), set[str]()
    for path, text in headers.items():
        if not (edits := definitions.find_edited_definitions(path, text.base, text.patched)):
            return None
        functions |= edits.functions
        macros |= edits.macros
    for macro in macros:
        macro_pattern = re.compile(rf"\b{macro}\b")
        for path, source in search_identifier(macro).items():
            outline = Outline(path, source)
            for line_number in (
                index for index, line in enumerate(outline.code) if macro_pattern.search(line)
            ):
                function = outline.find_function(line_number)
                if outline.macros.get(line_number) not in macros and not (
                    function and function.name in functions
                ):
                    return None
    return functions


def find_referencing_objects(
    output_directory: Path, outputs: Collection[str], functions: Collection[str]
) -> set[str] | None:
    """The `outputs` whose symbols or debug data name one of `functions`. None if undecidable."""
    if any(
        value == "y" and _OPAQUE_DEBUG_INFO_OPTION.fullmatch(name)
        for name, value in read_config(output_directory).items()
    ):
        return None
    # A clone's name has a suffix after a dot, and a string table merges names with equal endings.
    names = [f"{function}{suffix}".encode() for function in functions for suffix in "\0."]

    def references_function(output_path: str) -> bool:
        data = (output_directory / output_path).read_bytes()
        # Some boot code is compiled without debug data.
        return b".debug_line" not in data or any(name in data for name in names)

    return {
        output_path
        for output_path in outputs
        if output_path.endswith(".o") and references_function(output_path)
    }
