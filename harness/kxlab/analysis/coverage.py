"""The coverage level of each hunk on one target: not built, built or executed."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, cached_property, lru_cache, partial
from posixpath import dirname, normpath

from kxlab.analysis import disassembly, footprint
from kxlab.analysis.compiled_sources import CompiledSources, SourceLocation
from kxlab.analysis.execution_trace import NO_WORKLOADS, ExecutionTrace, Workloads, merge_workloads
from kxlab.analysis.hunk_effects import HunkEffectAnalyzer
from kxlab.analysis.proximity import NearbyLines, Proximity
from kxlab.analysis.symbols import KernelSymbols
from kxlab.build import inputs, quick_build
from kxlab.build.builder import Builder
from kxlab.build.kernel_build import KernelBuild
from kxlab.build.workspace import list_linked_objects
from kxlab.config.architecture import Arch
from kxlab.elf import Elf
from kxlab.model.base import Sides
from kxlab.model.change import Hunk
from kxlab.model.language import Language, detect_language, get_code_lines
from kxlab.model.measures import Coverage, CoverageLevel, require_settings
from kxlab.source.kbuild import kconfig, makefiles
from kxlab.source.kbuild.conditions import find_option_names, is_enabled
from kxlab.source.outline import Outline
from kxlab.source.referenced_prose import find_build_includers

# By path, line number and function, the workloads that executed an instruction from that line.
type _ExecutedLines = dict[str, dict[int, dict[str, Workloads]]]

NO_CODE_CHANGE = Coverage(CoverageLevel.BUILT, "no code change on this target")
_BUILT = Coverage(CoverageLevel.BUILT)
_SETTING = re.compile(r"(?m)^(# )?CONFIG_\w+(=| is not set)")
_MAX_MACRO_DEPTH, _MAX_MACROS_PER_LEVEL = 3, 20
_MAX_EXPANSION_FILES = 12  # preprocessed in search of a compiled expansion of a macro
_MAX_CACHED_DISASSEMBLIES = 128
_MAX_PADDING_BYTES = 64  # between two functions
_MAX_FILTERED_OBJECTS = 40  # above this count, filtering addresses by symbol saves no time


def get_unaffected_coverage(
    hunks: Sequence[Hunk], arch: Arch, config: Mapping[str, str], read_file: Callable[[str], str]
) -> tuple[Coverage, ...]:
    """The coverage on a target that has `config` on both sides, and reads no other changed file."""

    def get_hunk_coverage(hunk: Hunk) -> Coverage:
        if hunk.exempt:
            return Coverage(CoverageLevel.EXEMPT)
        is_kconfig = detect_language(hunk.path) is Language.KCONFIG
        if is_kconfig and not makefiles.is_foreign(hunk.path, arch):
            return _analyze_kconfig(hunk, read_file(hunk.path), Sides(config, config))
        return makefiles.explain_not_built(hunk.path, arch, config, read_file)

    return tuple(map(get_hunk_coverage, hunks))


def _analyze_kconfig(hunk: Hunk, patched_text: str, configs: Sides[Mapping[str, str]]) -> Coverage:
    line_numbers, _ = Outline(hunk.path, patched_text).locate_hunk(hunk)
    entries = {x for n in line_numbers for x in kconfig.find_defined_options(patched_text, n)[-1:]}
    names = kconfig.find_referenced_options(_get_changed_text(hunk)) | entries
    is_changed = any(configs.base.get(x, "n") != configs.patched.get(x, "n") for x in names)
    if is_changed or any(is_enabled(name, configs.patched) for name in entries):
        return _BUILT
    return _require_options(sorted(entries), "it changes no option")


def _get_changed_text(hunk: Hunk) -> str:
    return "\n".join(line for sign in "+-" for _, line in hunk.get_changed_lines(sign))


def _explain_not_built(path: str, kernel: KernelBuild, read_file: Callable[[str], str]) -> Coverage:
    return makefiles.explain_not_built(path, kernel.configuration.arch, kernel.config, read_file)


class CoverageAnalyzer:
    """Analyses one pair of kernels. All that is independent of boots is computed once."""

    def __init__(
        self,
        hunks: Sequence[Hunk],
        base: KernelBuild | None,
        patched: KernelBuild,
        builder: Builder,
    ) -> None:
        """`base` is None if it failed to build."""
        self._hunks, self._base, self._patched, self._builder = hunks, base, patched, builder
        self._linked_objects = list_linked_objects(patched.output_directory)
        self.changed_objects = (
            footprint.find_changed_objects(Sides(base, patched))
            if base
            else sorted(self._linked_objects)
        )
        paths = {hunk.path for hunk in hunks if not hunk.exempt}
        objects = {re.sub(r"\.[cS]$", ".o", path) for path in paths} & set(self.changed_objects)
        self._sources = CompiledSources(patched, builder, objects or self.changed_objects)
        self._sources.load_readers(paths)
        # Shared with the code diff.
        self.disassemble = lru_cache(_MAX_CACHED_DISASSEMBLIES)(
            partial(disassembly.disassemble_object, patched.configuration.arch)
        )
        self._get_build_coverage = cache(self._analyze_hunk)
        # For each compiled C hunk: its own lines, and the lines that expand its macros.
        self._locations: dict[Hunk, tuple[list[SourceLocation], list[SourceLocation]]] = {}

    def measure_coverage(self, trace: ExecutionTrace | None) -> tuple[Coverage, ...]:
        """`trace` contains boots of the patched kernel, or is None if there are none."""
        executed = self._index_executed_lines(trace) if trace else {}
        return tuple(self._measure_hunk(hunk, executed) for hunk in self._hunks)

    def measure_proximity(self, trace: ExecutionTrace) -> tuple[tuple[Coverage, ...], NearbyLines]:
        """As `measure_coverage`, and the workloads of each executed line near a change of code."""
        executed = self._index_executed_lines(trace)
        coverage = tuple(self._measure_hunk(hunk, executed) for hunk in self._hunks)
        proximities: dict[SourceLocation, Proximity] = {}
        locations = [
            location
            for hunk, (lines, expansions) in self._locations.items()
            if hunk not in self._neutral_hunks
            for location in (*lines, *expansions)
            if location[0] in executed
        ]
        for path in {path for path, _ in locations}:
            proximities |= {(path, line): Proximity.SAME_FILE for line in executed[path]}
        for path, line_number in locations:
            function = self._sources.get_outline(path).find_function(line_number)
            for line in function.lines if function else ():
                proximities[path, line] = Proximity.SAME_FUNCTION
        for path, line_number in locations:
            for line in self._sources.get_outline(path).get_statement_lines(line_number):
                proximities[path, line] = Proximity.CHANGED_LINE
        return coverage, {
            (path, line): (proximity, NO_WORKLOADS.union(*executed[path][line].values()))
            for (path, line), proximity in sorted(proximities.items())
            if line in executed[path]
        }

    def list_relevant_ranges(self, symbols: KernelSymbols) -> list[tuple[int, int]]:
        """The address ranges of patched whose execution can show in a hunk's coverage."""
        names = self._candidate_symbols
        starts = {x.value for x in symbols.elf.functions if names and x.name in names}
        return [
            (start, end)
            for start, end in symbols.get_code_ranges(names)
            if end - start > _MAX_PADDING_BYTES or not starts.isdisjoint(range(start, end))
        ]

    def count_added_code_lines(self) -> int:
        """The number of C and assembly lines that the patch adds and this target compiles.

        Comments, blank lines and conditional directives do not count, nor does a line that the
        patch removes elsewhere, whatever its indentation.
        """
        added, removed = Counter[str](), Counter[str]()
        for hunk in (
            x for x in self._hunks if detect_language(x.path) is Language.C and not x.exempt
        ):
            old_text = "\n".join(line[1:] for line in hunk.lines if line[0] != "+")
            old_code = get_code_lines(hunk.path, old_text)
            removed.update(
                "".join(old_code[n - hunk.base_start].split())
                for n, _ in hunk.get_changed_lines("-")
            )
            if self._get_build_coverage(hunk).level is CoverageLevel.BUILT:
                outline = self._sources.get_outline(hunk.path)
                added.update(
                    "".join(outline.code[line_number].split())
                    for line_number, _ in hunk.get_changed_lines("+")
                    if outline.code[line_number].strip(" \t\r\\")
                    and line_number not in outline.conditionals
                    and not self._sources.find_dropped_region(hunk.path, line_number)
                )
        return (added - removed).total()

    def _measure_hunk(self, hunk: Hunk, executed: _ExecutedLines) -> Coverage:
        coverage = self._get_build_coverage(hunk)
        if hunk in self._neutral_hunks:
            return NO_CODE_CHANGE
        if hunk in self._locations:
            lines, expansions = self._locations[hunk]
            _, is_deletion = self._sources.get_outline(hunk.path).locate_hunk(hunk)
            workloads = self._find_workloads(executed, lines, is_deletion)
            workloads |= self._find_workloads(executed, expansions, False)
            if workloads:
                return Coverage(CoverageLevel.EXECUTED, workloads=tuple(sorted(workloads)))
        return coverage

    @cached_property
    def _neutral_hunks(self) -> set[Hunk]:
        if not self._base:
            return set()
        built = [x for x in self._hunks if self._get_build_coverage(x).level is CoverageLevel.BUILT]
        sources = Sides(CompiledSources(self._base, self._builder, ()), self._sources)
        changes = dict.fromkeys(self._linked_objects, False) | dict.fromkeys(
            self.changed_objects, True
        )
        analyzer = HunkEffectAnalyzer(self._hunks, sources, self.disassemble, changes)
        return {hunk for hunk in built if hunk in self._locations and analyzer.is_neutral(hunk)}

    def _analyze_hunk(self, hunk: Hunk) -> Coverage:
        """Whether `hunk` was built, regardless of its effect and of any boot."""
        base, patched, source_store = self._base, self._patched, self._builder.source_store
        if hunk.exempt:
            return Coverage(CoverageLevel.EXEMPT)
        kind = detect_language(hunk.path)
        if self._sources.get_readers(hunk.path):
            return self._analyze_code(hunk) if kind is Language.C and hunk.lines else _BUILT
        if not source_store.get_file(patched.source, hunk.path):
            # Deleting a file can be what repairs the build of base.
            if not base or inputs.find_dependents(
                base.output_directory, base.metadata.source_mount_point, [hunk.path]
            ):
                return _BUILT
            return _explain_not_built(hunk.path, base, partial(source_store.read_text, base.source))
        if kind is Language.C or makefiles.is_foreign(hunk.path, patched.configuration.arch):
            return _explain_not_built(
                hunk.path, patched, partial(source_store.read_text, patched.source)
            )
        changed_text = _get_changed_text(hunk)
        includers = find_build_includers(hunk.path, patched.source, source_store)
        is_fragment = kind is Language.PROSE and not includers and _SETTING.search(changed_text)
        if is_fragment or Language.KCONFIG in (kind, *map(detect_language, includers)):
            text = source_store.read_text(patched.source, hunk.path)
            return _analyze_kconfig(hunk, text, Sides(base.config if base else {}, patched.config))
        if any(self._is_makefile_evaluated(hunk.path, includer) for includer in includers):
            return _BUILT
        return self._analyze_build_rules(next(iter(includers), hunk.path), changed_text)

    def _is_makefile_evaluated(self, path: str, includer: str) -> bool:
        """Whether make read `path` through `includer`, with every option that it names enabled."""
        config, directory = self._patched.config, dirname(includer)
        read_file = partial(self._builder.source_store.read_text, self._patched.source)
        is_read = directory in ("", "scripts") or any(
            item.startswith(f"{directory}/") for item in self._linked_objects
        )
        return (
            is_read
            and (includer == path or makefiles.is_included(path, read_file(includer), config))
            and all(is_enabled(name, config) for name in find_option_names(read_file(path)))
        )

    def _analyze_build_rules(self, path: str, changed_text: str) -> Coverage:
        """A Makefile or a script is built if it names a linked object or changes one."""
        base, patched, directory = self._base, self._patched, dirname(path)
        linked = self._linked_objects.union(self.changed_objects)
        targets = [
            normpath(f"./{directory}/{x}") for x in makefiles.find_build_targets(changed_text)
        ]
        if detect_language(path) is Language.MAKE and targets:
            is_used = any(f"{x}/".startswith(f"{target}/") for target in targets for x in linked)
        else:
            is_global = re.fullmatch(r"|scripts|arch/\w+", directory)
            objects = {x for x in linked if is_global or x.startswith(f"{directory}/")}
            is_used = not objects.isdisjoint(self.changed_objects) or any(
                inputs.read_compile_command(base.output_directory, x)
                != inputs.read_compile_command(patched.output_directory, x)
                for x in objects
                if base
            )
        disabled = [x for x in find_option_names(changed_text) if not is_enabled(x, patched.config)]
        return _BUILT if is_used else _require_options(disabled, "it changes no object")

    def _analyze_code(self, hunk: Hunk) -> Coverage:
        path, sources, outline = hunk.path, self._sources, self._sources.get_outline(hunk.path)
        dropped = {n: sources.find_dropped_region(path, n) for n in outline.locate_hunk(hunk)[0]}
        active_lines = [line_number for line_number, region in dropped.items() if not region]
        if not active_lines:
            region = next(filter(None, dropped.values()))
            return Coverage(CoverageLevel.NOT_BUILT, f"needs {region.description}")
        macros = {outline.macros[n] for n in active_lines if n in outline.macros}
        lines = [(path, n) for n in active_lines if n not in outline.macros]
        expansions = self._find_expansions(macros)
        self._locations[hunk] = lines, expansions
        files = list(dict.fromkeys(file for file, _ in expansions))[:_MAX_EXPANSION_FILES]
        sources.load_readers(files)
        if lines or any(not sources.find_dropped_region(*x) for x in expansions if x[0] in files):
            return _BUILT
        return Coverage(CoverageLevel.NOT_BUILT, f"no built code uses {', '.join(sorted(macros))}")

    def _find_expansions(self, macros: set[str]) -> list[SourceLocation]:
        """The lines that expand `macros`, directly or through other macros."""
        expansions, visited = [], set(macros)
        for _ in range(_MAX_MACRO_DEPTH):
            enclosing_macros = {
                (path, line_number): self._sources.get_outline(path).macros.get(line_number)
                for name in sorted(macros)[:_MAX_MACROS_PER_LEVEL]
                for path, line_number in self._sources.find_references(name)
            }
            expansions += [location for location, macro in enclosing_macros.items() if not macro]
            macros = set(filter(None, enclosing_macros.values())) - visited
            visited |= macros
        return expansions

    def _find_workloads(
        self, executed: _ExecutedLines, locations: Iterable[SourceLocation], entire_function: bool
    ) -> set[str]:
        """The workloads that executed `locations` or, with `entire_function`, their functions."""
        workloads: set[str] = set()
        for path, line_number in (item for item in locations if item[0] in executed):
            outline = self._sources.get_outline(path)
            function, lines = (
                outline.find_function(line_number),
                outline.get_statement_lines(line_number),
            )
            if function and (entire_function or line_number <= function.body_line):
                lines = function.lines
            for line in lines:
                for name, line_workloads in executed[path].get(line, {}).items():
                    # Debug information sometimes attributes a line to the wrong function.
                    if not function or function.name in ("", name):
                        workloads |= line_workloads
        return workloads

    def _find_containing_objects(self, path: str) -> set[str]:
        """The objects that may contain code from hunks of `path`. Most readers do not."""
        readers = self._sources.get_readers(path) & self._linked_objects
        if len(readers) <= _MAX_FILTERED_OBJECTS:
            return readers
        outline, names = self._sources.get_outline(path), set()
        for hunk in (hunk for hunk in self._hunks if hunk.path == path and not hunk.exempt):
            for line_number in outline.locate_hunk(hunk)[0]:
                function = outline.find_function(line_number)
                if line_number in outline.macros or not (function and function.name):
                    return readers
                names.add(function.name)
        matches = quick_build.find_referencing_objects(
            self._patched.output_directory, readers, names
        )
        return readers if matches is None else matches

    @cached_property
    def _candidate_symbols(self) -> set[str] | None:
        """The symbols that may contain code from a hunk, or None for all of them."""
        paths = {hunk.path for hunk in self._hunks if not hunk.exempt}
        objects = {item for path in paths for item in self._find_containing_objects(path)}
        if len(objects) > _MAX_FILTERED_OBJECTS:
            return None
        files = (Elf(self._patched.output_directory / object_path) for object_path in objects)
        return {
            symbol.name for elf in files for symbol in elf.decode_symbols(elf.loaded_symbol_rows)
        }

    def _index_executed_lines(self, trace: ExecutionTrace) -> _ExecutedLines:
        workloads = trace.find_executed_addresses(
            trace.symbols.get_code_ranges(self._candidate_symbols)
        )
        index: _ExecutedLines = defaultdict(dict)
        for address, chain in trace.symbols.resolve_inline_chains(workloads):
            for function, path, line_number in chain:
                by_function = index[path].setdefault(line_number, {})
                by_function[function] = merge_workloads(
                    by_function.get(function, NO_WORKLOADS), workloads[address]
                )
        return index


def _require_options(names: Sequence[str], default_reason: str) -> Coverage:
    if not names:
        return Coverage(CoverageLevel.NOT_BUILT, default_reason)
    return require_settings(dict.fromkeys(names, "y"))
