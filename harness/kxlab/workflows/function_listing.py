"""A function's disassembly from a finished run, for `kxlab asm`."""

import os
from functools import partial
from pathlib import Path

from kxlab import process
from kxlab.analysis import code_comparison, disassembly
from kxlab.analysis.symbols import strip_clone_suffix
from kxlab.build.workspace import list_linked_objects
from kxlab.config.architecture import get_arch
from kxlab.errors import InputError
from kxlab.model.result import Target


def diff_disassembly(target: Target, function: str, context_line_count: int) -> list[str] | None:
    """The diff of `function`: empty if the sides are equal, None if neither defines it."""
    name, arch = strip_clone_suffix(function), get_arch(target.arch)
    build_directories = [Path(build.output_directory) for _, build in target.build.items() if build]
    if not all((build_directory / "vmlinux").exists() for build_directory in build_directories):
        recorded = [f.asm for f in target.code.functions if f.name == name] if target.code else []
        if recorded and recorded[0]:
            return list(recorded[0])
        raise InputError(f"the cache no longer has {target.id}'s builds", "Run it again.")
    bodies = []
    for build_directory in build_directories:
        objects = os.fsencode("\0".join(sorted(list_linked_objects(build_directory))))
        command = ["xargs", "-0", "grep", "-lsF", "--", name]
        matching_objects = process.run_command(
            command, cwd=build_directory, input_bytes=objects, check=False
        ).text.split()
        defining_objects = disassembly.find_defining_objects(
            build_directory, matching_objects, name
        )
        disassemble = partial(disassembly.disassemble_object, arch)
        bodies.append(
            disassembly.disassemble_functions(disassemble, build_directory, defining_objects).get(
                name
            )
        )
    if not any(bodies):
        return None
    base, patched = (body or disassembly.FunctionBody() for body in bodies)
    return code_comparison.diff_assembly(base, patched, context_line_count)
