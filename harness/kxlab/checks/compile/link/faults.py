"""Compares the link defects of the two sides under one config."""

import shlex
from collections.abc import Collection, Sequence
from posixpath import dirname

from kxlab.checks.compile.fault import Fault, Severity
from kxlab.checks.compile.link.call_lines import find_call_line
from kxlab.checks.compile.link.comparison import Comparison, LinkInputs, create_object_sets
from kxlab.checks.compile.link.defect import Category, Defect
from kxlab.checks.compile.link.duplicates import find_duplicates
from kxlab.checks.compile.link.licenses import find_missing_licenses
from kxlab.checks.compile.link.object_set import ObjectSet
from kxlab.checks.compile.link.planning import find_provider_sites
from kxlab.checks.compile.link.resolver import Resolver, Use, list_uses
from kxlab.checks.compile.link.undefined import UndefinedSymbolExplainer, get_helper_advice
from kxlab.model.base import Sides
from kxlab.model.change import Hunk
from kxlab.model.findings import Kind
from kxlab.source.search.kernel_files import IDENTIFIER
from kxlab.source.search.symbol_providers import Site

_MAX_BASE_CALLER_COUNT = 3  # compiled for each defect, to find it on base
_MAX_REPLAYED_OBJECT_COUNT = 10


def find_link_faults(inputs: LinkInputs) -> list[Fault]:
    """The link errors of patched that base lacks, and those of base that the patch fixes."""
    if not all(compiler.prepared.record.ok for _, compiler in inputs.compilers.items()):
        return []
    sides = create_object_sets(inputs)
    base, patched = sides.base, sides.patched
    comparison, reverse_comparison = Comparison(base, patched), Comparison(patched, base)
    reference = ObjectSet(inputs.reference)
    added_words = {
        word
        for hunk in inputs.hunks
        for _, line in hunk.get_changed_lines("+")
        for word in IDENTIFIER.findall(line)
    }
    resolvers = Sides(
        Resolver(base, UndefinedSymbolExplainer(base, reference, None, ())),
        Resolver(patched, UndefinedSymbolExplainer(patched, reference, base, added_words)),
    )

    uses = comparison.new_uses + comparison.list_endangered_uses()
    if inputs.rules_changed:
        uses += _list_uses_of_changed_providers(comparison)
    defects = _deduplicate_defects(resolvers.patched.find_defects(list(dict.fromkeys(uses))))
    base_defects = resolvers.base.find_defects(_list_base_uses(defects, base))
    new_defects = [
        *(each for each in defects if not _has_counterpart(each, base_defects, patched)),
        *(each for each in find_duplicates(comparison) if each.is_confirmed),
        *find_missing_licenses(comparison, inputs.rules_changed),
    ]
    faults = []
    for defect in new_defects:
        # Where base does not compile, it may have had the defect too.
        is_comparable = not base.has_failed(defect.kbuild_object) or defect.symbol in added_words
        severity = Severity.FINDING if defect.is_confirmed and is_comparable else Severity.ADVISORY
        faults.append(_create_fault(defect, severity, patched, inputs.hunks))
    for defect in _find_fixed_defects(reverse_comparison, resolvers):
        faults.append(_create_fault(defect, Severity.FIX, base, ()))
    return faults


def _list_uses_of_changed_providers(comparison: Comparison) -> list[Use]:
    """The uses of symbols whose providers the Kconfig files or Makefiles build differently."""
    old, new = comparison.old, comparison.new
    uses = list_uses(new, comparison.callers)
    sites = find_provider_sites(new, {use.name for use in uses})

    def get_state(site: Site, objects: ObjectSet) -> object:
        is_active = site.condition.is_satisfied(objects.compiler.config)
        return is_active, objects.find_site_objects([site])

    for objects in (old, new):
        objects.find_site_objects(site for each in sites.values() for site in each)
    changed_names = {
        name
        for name, name_sites in sites.items()
        if any(get_state(site, old) != get_state(site, new) for site in name_sites)
    }
    return [use for use in uses if use.name in changed_names]


def _deduplicate_defects(defects: list[Defect]) -> list[Defect]:
    """Keep the first defect of each category and symbol in a source file."""
    return list({_get_subject(defect): defect for defect in reversed(defects)}.values())[::-1]


def _list_base_uses(defects: Collection[Defect], base: ObjectSet) -> list[Use]:
    """Base's uses of the symbols of `defects`, in the given objects and in their neighbours."""
    callers = []
    for defect in defects:
        caller = defect.kbuild_object
        if defect.category is Category.SECTION_MISMATCH or get_helper_advice(defect.symbol):
            continue
        neighbours = [
            path
            for path in base.search.find_mentions([defect.symbol])[defect.symbol]
            if dirname(path) == dirname(caller.source_stem) and path.endswith(".c")
        ]
        siblings = [each for each in base.find_objects(neighbours) if each.module == caller.module]
        callers += siblings[:_MAX_BASE_CALLER_COUNT]
    base.compile_objects(callers)
    names = {defect.symbol for defect in defects}
    uses = list_uses(base, list(base.symbols)) if names else []
    return [use for use in uses if use.name in names]


def _has_counterpart(defect: Defect, others: Collection[Defect], objects: ObjectSet) -> bool:
    """Whether `others` has `defect` in the same module, or in a file that `objects` renamed."""
    caller = defect.kbuild_object
    return any(
        (other.category, other.symbol) == (defect.category, defect.symbol)
        and (
            other.kbuild_object.module == caller.module
            or not objects.compiler.read_file(objects.get_source_path(other.kbuild_object))
        )
        for other in others
    )


def _find_fixed_defects(reverse: Comparison, resolvers: Sides[Resolver]) -> list[Defect]:
    """Base's defects in the uses of helpers and exports that the patch removes or enables."""
    base, patched = reverse.new, reverse.old
    uses = [
        use
        for use in dict.fromkeys(reverse.new_uses + reverse.list_endangered_uses())
        if use.caller in patched.symbols
        and (get_helper_advice(use.name) or patched.search.find_exports(use.name))
    ]
    defects = _deduplicate_defects(resolvers.base.find_defects(uses))
    defects = [defect for defect in defects if defect.is_confirmed]
    if not defects:
        return []
    names = {defect.symbol for defect in defects}
    remaining_uses = [use for use in list_uses(patched, list(patched.symbols)) if use.name in names]
    remaining_defects = resolvers.patched.find_defects(remaining_uses)
    return [each for each in defects if not _has_counterpart(each, remaining_defects, base)]


def _get_subject(defect: Defect) -> str:
    if defect.category is Category.LICENSE:
        return f"{defect.category}:{defect.kbuild_object.module}"
    return f"{defect.category}:{defect.symbol}:{defect.kbuild_object.source_stem}"


def _create_fault(
    defect: Defect, severity: Severity, objects: ObjectSet, hunks: Sequence[Hunk]
) -> Fault:
    path = objects.get_source_path(defect.kbuild_object)
    added_lines = dict(
        line for hunk in hunks if hunk.path == path for line in hunk.get_changed_lines("+")
    )
    naming_lines = (
        number for number, line in added_lines.items() if defect.symbol in IDENTIFIER.findall(line)
    )
    line_number = next(naming_lines, 0)
    if not line_number and added_lines:
        line_number = find_call_line(objects, defect.kbuild_object, defect.symbol, added_lines)
    replayed_objects = [defect.kbuild_object, *defect.related_objects][:_MAX_REPLAYED_OBJECT_COUNT]
    make_targets = tuple(dict.fromkeys(each.path for each in replayed_objects))
    return Fault(
        kind=Kind.WARNING if defect.category is Category.SECTION_MISMATCH else Kind.BUILD,
        severity=severity,
        subject=_get_subject(defect),
        message=defect.message,
        path=path,
        line=line_number,
        make_arguments=make_targets,
        replay_command=_format_replay_command(defect, make_targets),
    )


def _format_replay_command(defect: Defect, object_paths: Sequence[str]) -> str:
    """A command that prints the symbols which show `defect`."""
    files, symbol = shlex.join(object_paths), shlex.quote(defect.symbol)
    print_modinfo = f"readelf -p .modinfo {files} 2>&1"
    # This format has a column for the section, and shows an export as a symbol of its own.
    print_symbols = (
        f"nm -A -f sysv {files} | grep -E '(:|__export_symbol_|__ksymtab_)'{symbol}' *[|]'"
    )
    match defect.category:
        case Category.LICENSE:
            command = f"{print_modinfo} | grep license= || echo 'missing MODULE_LICENSE()'"
        case Category.NAMESPACE | Category.GPL_ONLY:
            command = (
                f"{print_symbols} && {print_modinfo} | grep -e File: -e license= -e import_ns="
            )
        case _:
            command = print_symbols
    return f'(cd "$O" && {command})'
