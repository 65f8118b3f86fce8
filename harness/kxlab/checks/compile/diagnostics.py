"""Compares the diagnostics of the two sides' objects under one config."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import attrgetter

from msgspec.structs import replace

from kxlab.build import logs
from kxlab.build.object_compiler.compiler import CompiledObject, ObjectRecord
from kxlab.build.object_compiler.inspection import SPARSE_OPTIONS
from kxlab.checks.compile.fault import Fault, Severity
from kxlab.model.base import Sides
from kxlab.model.change import Hunk
from kxlab.model.diagnostic_matching import (
    find_new_diagnostics,
    get_diagnostic_subject,
    select_on_added_lines,
)
from kxlab.model.findings import Kind
from kxlab.model.records import Diagnostic

type _Selector = Callable[[ObjectRecord], Sequence[Diagnostic]]

# Address spaces, which include RCU's, endianness, and a missing `static`.
_SPARSE_FINDING = re.compile(
    r"address space|noderef|__rcu|restricted __(be|le|sum|wsum)|Should it be static"
)
_OBJECT_PREFIX = re.compile(r"^\S+\.o: |(?<=modpost: )\S+: ")


def compare_objects(
    objects: Sides[Sequence[CompiledObject]], hunks: Sequence[Hunk]
) -> Iterator[Fault]:
    """The diagnostics that only one side has. Code may move between any two of `objects`."""
    for diagnostic, compiled in _find_new(objects, attrgetter("errors"), hunks):
        yield create_fault(Kind.BUILD, diagnostic, ("W=1", compiled.kbuild_object.path))
    for diagnostic, compiled in _find_new(objects, attrgetter("warnings"), hunks):
        fault = create_fault(Kind.WARNING, diagnostic, ("W=1", compiled.kbuild_object.path))
        is_inherited = _is_inherited(diagnostic, compiled, objects.base, hunks)
        yield replace(fault, severity=Severity.ADVISORY) if is_inherited else fault
    for diagnostic, compiled in _find_new(objects, attrgetter("modpost_warnings"), hunks):
        path = compiled.kbuild_object.path
        fault = create_fault(Kind.BUILD, diagnostic, (path,))
        yield replace(fault, replay_command=f"cd $O && scripts/mod/modpost {path}")
    for diagnostic, compiled in _find_new(objects, attrgetter("sparse_warnings"), hunks):
        arguments = ("C=2", f"CF={SPARSE_OPTIONS}", compiled.kbuild_object.path)
        fault = create_fault(Kind.WARNING, diagnostic, arguments)
        is_finding = _SPARSE_FINDING.search("\n".join(diagnostic.lines))
        is_inherited = _is_inherited(diagnostic, compiled, objects.base, hunks)
        severity = Severity.STYLE if is_finding and not is_inherited else Severity.ADVISORY
        yield replace(fault, message=f"{fault.message} (sparse)", severity=severity)
    yield from _list_fixes(objects)


def create_fault(kind: Kind, diagnostic: Diagnostic, make_arguments: tuple[str, ...]) -> Fault:
    return Fault(
        kind=kind,
        subject=get_diagnostic_subject(diagnostic),
        message=diagnostic.message,
        lines=diagnostic.lines,
        path=diagnostic.path,
        line=diagnostic.line,
        make_arguments=make_arguments,
    )


def number_repeats(faults: Iterable[Fault]) -> Iterator[Fault]:
    """`faults` with distinct subjects, so that each can be accepted by itself."""
    counts = Counter[str]()
    for fault in faults:
        counts[fault.subject] += 1
        count = counts[fault.subject]
        yield replace(fault, subject=f"{fault.subject} {count}") if count > 1 else fault


def _collect_diagnostics(
    objects: Sequence[CompiledObject], select: _Selector
) -> dict[Diagnostic, CompiledObject]:
    """Each distinct diagnostic, and an object that has it. Keys name no object, which may move."""
    owners = {
        replace(diagnostic, key=_OBJECT_PREFIX.sub("", diagnostic.key)): compiled
        for compiled in reversed(objects)
        for diagnostic in select(compiled.record)
    }
    return {each: owners[each] for each in logs.deduplicate_diagnostics(owners)}


def _find_new(
    objects: Sides[Sequence[CompiledObject]], select: _Selector, hunks: Sequence[Hunk]
) -> Iterator[tuple[Diagnostic, CompiledObject]]:
    patched = _collect_diagnostics(objects.patched, select)
    failed_on_base = {each.kbuild_object.path for each in objects.base if not each.record.ok}
    base = list(_collect_diagnostics(objects.base, select))
    for diagnostic in find_new_diagnostics(base, list(patched), hunks):
        compiled = patched[diagnostic]
        # An error on base hides its later warnings.
        is_comparable = (
            compiled.kbuild_object.path not in failed_on_base
            or diagnostic in compiled.record.errors
        )
        if is_comparable or select_on_added_lines([diagnostic], hunks):
            yield diagnostic, compiled


def _is_inherited(
    diagnostic: Diagnostic,
    compiled: CompiledObject,
    base_objects: Sequence[CompiledObject],
    hunks: Sequence[Hunk],
) -> bool:
    """Whether any includer of an untouched header gets the warning, and base had no includer."""
    text = "\n".join(diagnostic.lines)
    return (
        diagnostic.path.endswith(".h")
        and "inlined from" not in compiled.record.log
        and not any(hunk.path in text for hunk in hunks)
        and not any(diagnostic.path in each.record.source_files for each in base_objects)
    )


def _list_fixes(objects: Sides[Sequence[CompiledObject]]) -> Iterator[Fault]:
    built_paths = {each.kbuild_object.path for each in objects.patched if each.record.ok}
    base_objects = [each for each in objects.base if each.kbuild_object.path in built_paths]
    for kind, select in (
        (Kind.BUILD, attrgetter("errors")),
        (Kind.WARNING, attrgetter("warnings")),
    ):
        remaining = Counter(
            map(get_diagnostic_subject, _collect_diagnostics(objects.patched, select))
        )
        for diagnostic in _collect_diagnostics(base_objects, select):
            fault = create_fault(kind, diagnostic, ())
            remaining[fault.subject] -= 1
            if remaining[fault.subject] < 0:
                yield replace(fault, severity=Severity.FIX)
