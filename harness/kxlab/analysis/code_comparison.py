"""Compares the generated code of two builds, function by function."""

import difflib
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path

from kxlab.analysis import disassembly
from kxlab.analysis.disassembly import FunctionBody
from kxlab.analysis.symbols import KernelSymbols, strip_clone_suffix
from kxlab.model.base import Sides
from kxlab.model.measures import CodeDiff, FunctionChange

MAX_OBJECTS = 700
_MAX_FUNCTIONS = 2000
_MAX_ASM_DIFFS = 60
_MAX_ASM_LINES = 1500


def compare_code(
    symbols: Sides[KernelSymbols],
    changed_objects: list[str],
    disassemble: Callable[[Path], Mapping[str, FunctionBody]],
) -> CodeDiff:
    """Compare the functions in `changed_objects`, and those whose size in vmlinux differs."""
    base_bodies, patched_bodies = (
        disassembly.disassemble_functions(
            disassemble, side.kernel.output_directory, changed_objects[:MAX_OBJECTS]
        )
        for _, side in symbols.items()
    )
    base_sizes, patched_sizes = symbols.base.function_sizes, symbols.patched.function_sizes
    names = {
        name
        for name in base_bodies.keys() | patched_bodies.keys()
        if base_bodies[name] != patched_bodies[name]
    }
    linked_names = base_sizes.keys() | patched_sizes.keys()
    names = names & linked_names | {name for name, _ in base_sizes.items() ^ patched_sizes.items()}
    removed_calls = {
        name: (base_bodies[name].calls - patched_bodies[name].calls) & linked_names
        for name in names
    }
    added_calls = {
        name: (patched_bodies[name].calls - base_bodies[name].calls) & linked_names
        for name in names
    }
    inlined, outlined = (
        _find_inlined_copies(symbols.patched, removed_calls),
        _find_inlined_copies(symbols.base, added_calls),
    )
    names |= inlined.keys() | outlined.keys()
    sorted_names = sorted(
        names, key=lambda name: (-abs(patched_sizes[name] - base_sizes[name]), name)
    )
    changes = []
    for rank, name in enumerate(sorted_names[:_MAX_FUNCTIONS]):
        base_body, patched_body = base_bodies[name], patched_bodies[name]
        changes.append(
            FunctionChange(
                name,
                size=Sides(base_sizes[name], patched_sizes[name]),
                section=Sides(base_body.section, patched_body.section),
                inlined_into=tuple(sorted(inlined.get(name, ()))),
                outlined_from=tuple(sorted(outlined.get(name, ()))),
                calls_gained=tuple(sorted(added_calls.get(name, ()))),
                calls_lost=tuple(sorted(removed_calls.get(name, ()))),
                asm=tuple(diff_assembly(base_body, patched_body)[:_MAX_ASM_LINES])
                if rank < _MAX_ASM_DIFFS
                else (),
            )
        )
    removed_names, added_names = (
        base_sizes.keys() - patched_sizes.keys(),
        patched_sizes.keys() - base_sizes.keys(),
    )
    return CodeDiff(tuple(changes), tuple(sorted(removed_names)), tuple(sorted(added_names)))


def diff_assembly(base: FunctionBody, patched: FunctionBody, context_lines: int = 3) -> list[str]:
    lines = difflib.unified_diff(
        base.lines, patched.lines, "base", "patched", n=context_lines, lineterm=""
    )
    return list(lines)


def _find_inlined_copies(
    symbols: KernelSymbols, callees: dict[str, set[str]]
) -> dict[str, set[str]]:
    """For each callee, the callers that contain an inlined copy. `callees` is keyed by caller."""
    caller_by_address = {
        address: strip_clone_suffix(function.name)
        for function in symbols.elf.functions
        if callees.get(strip_clone_suffix(function.name))
        for address in range(function.value, function.value + function.size, 2)
    }
    callers_by_callee: dict[str, set[str]] = defaultdict(set)
    for address, chain in symbols.resolve_inline_chains(caller_by_address):
        caller = caller_by_address[address]
        for callee in callees[caller].intersection(frame.function for frame in chain):
            callers_by_callee[callee].add(caller)
    return callers_by_callee
