"""Selects few targets that together compile a change. Kconfig confirms each one's options."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from pathlib import Path

from msgspec.structs import replace

from kxlab.build import kconfig, toolchain
from kxlab.build.builder import Builder
from kxlab.build.config_selection.hunk_conditions import HunkCondition, HunkConditionReader
from kxlab.build.config_selection.kconfig_index import load_solver
from kxlab.build.config_selection.solver import Solver
from kxlab.build.kconfig import Options
from kxlab.build.kernel_build import BuildConfiguration
from kxlab.config.architecture import Arch, get_arch, list_arch_directories
from kxlab.errors import HostError
from kxlab.model.change import Hunk
from kxlab.model.language import Language, detect_language
from kxlab.model.spec import Fragment, TargetSpec
from kxlab.source.kbuild.conditions import Condition, require_all
from kxlab.source.kbuild.kconfig import find_defined_options
from kxlab.source.kbuild.makefiles import explain_arch_mismatch
from kxlab.source.store import Source
from kxlab.user_text import read_user_text

MAX_TARGETS, MAX_KCONFIG_RUNS = 8, 200  # for each compiler and profile
_MAX_ROUNDS = 3  # setting an option can reveal a dependency that the solver did not see

type ConfigurationFactory = Callable[[TargetSpec, Source], BuildConfiguration]


@dataclass(frozen=True)
class SelectedTargets:
    specs: tuple[TargetSpec, ...]
    uncovered_hunks: tuple[str, ...]  # each is a source location and the reason


def select_targets(
    specs: Sequence[TargetSpec],
    hunks: Sequence[Hunk],
    source: Source,
    builder: Builder,
    create_configuration: ConfigurationFactory,
) -> SelectedTargets:
    """Replace the `auto` specs of each compiler and profile with targets that compile `hunks`."""

    def get_variant(spec: TargetSpec) -> tuple[str, str]:
        return spec.cc, spec.name

    selected, uncovered = [spec for spec in specs if not spec.auto], list[str]()
    reader = HunkConditionReader(source, builder.source_store)
    for _, group in groupby(sorted((s for s in specs if s.auto), key=get_variant), get_variant):
        with ExitStack() as exit_stack:
            selector = ConfigSelector(
                [
                    _Candidate(spec, source, builder, create_configuration, exit_stack)
                    for spec in group
                ],
                reader,
                _find_changed_options(hunks, "+") - _find_changed_options(hunks, "-"),
                reader.read_conditions(hunks),
            )
            selected += selector.select_targets()
            uncovered += map(selector.explain_uncovered, selector.uncovered)
    return SelectedTargets(tuple(selected), tuple(dict.fromkeys(uncovered)))


def _find_changed_options(hunks: Sequence[Hunk], sign: str) -> set[str]:
    """The options that the added ("+") or removed ("-") lines of Kconfig files define."""
    return {
        name
        for hunk in hunks
        if detect_language(hunk.path) is Language.KCONFIG
        for _, line in hunk.get_changed_lines(sign)
        for name in find_defined_options(line)
    }


@dataclass(eq=False)
class _Candidate:
    """One architecture's target, before any option is selected."""

    spec: TargetSpec
    source: Source
    builder: Builder
    create_configuration: ConfigurationFactory
    exit_stack: ExitStack
    kconfig_run_count: int = 0

    @property
    def arch(self) -> Arch:
        return get_arch(self.spec.arch)

    @cached_property
    def solver(self) -> Solver:
        kernel = self.arch.kernel
        return load_solver(self.builder.source_store, self.source, kernel.source, kernel.arch)

    @cached_property
    def _output_directory(self) -> Path:
        return self.exit_stack.enter_context(self.builder.cache.create_scratch_directory())

    def create_spec(self, options: Options) -> TargetSpec:
        spec = replace(self.spec, auto=False)
        if not options:
            return spec
        user_config = f"{spec.config.text}\n" if spec.config else ""
        fragment = Fragment("auto", user_config + kconfig.render_config(options))
        selected_options = tuple(f"CONFIG_{name}={value}" for name, value in options.items())
        return replace(spec, config=fragment, selected_options=selected_options)

    def resolve_config(self, options: Options) -> Options:
        """Run the tree's Kconfig on `options` in the sandbox. Empty if Kconfig fails."""
        self.kconfig_run_count += 1
        configuration = self.create_configuration(self.create_spec(options), self.source)
        return self.builder.resolve_config(configuration, self.source, self._output_directory)

    @cached_property
    def initial_config(self) -> Options:
        return self.resolve_config({})

    @property
    def is_possible(self) -> bool:
        required = dict.fromkeys(
            self.create_configuration(self.spec, self.source).kconfig_request.required_options, "y"
        )
        return not self.initial_config or not kconfig.find_unmet_options(
            required, self.initial_config
        )

    def get_fixed_options(self, boot: bool) -> Options:
        """The options that must not change: the user's and, if `boot` is set, the guest's."""
        requested, lean = (
            self.create_configuration(spec, self.source).kconfig_request.options
            for spec in (self.spec, TargetSpec(self.spec.arch, self.spec.cc))
        )
        names = {name for name, value in requested.items() if lean.get(name) != value}
        if self.spec.config:
            names |= kconfig.parse_config(self.spec.config.text).keys() & requested
        if boot:
            files = (
                list_arch_directories()[0] / "guest.config",
                *map(self.arch.get_file_path, ("kernel.config", "boot.config")),
            )
            names |= {"MMU", *(k for f in files for k in kconfig.parse_config(read_user_text(f)))}
            names |= {x for x in self.initial_config if x.startswith(("64BIT", "CPU_BIG_ENDIAN"))}
        return {name: self.initial_config.get(name, "n") for name in names}


@dataclass
class ConfigSelector:
    candidates: list[_Candidate]
    reader: HunkConditionReader
    new_options: set[str]  # the options that the change defines
    uncovered: list[HunkCondition]
    targets: list[TargetSpec] = field(default_factory=list)

    def select_targets(self) -> list[TargetSpec]:
        usable = [
            c
            for c in self.candidates
            if not toolchain.explain_unsupported_compiler(c.arch, c.spec.cc)
        ]
        paths = {hunk.path for hunk in self.uncovered}
        required = [
            c for c in usable if any(x.startswith(f"arch/{c.arch.kernel.source}/") for x in paths)
        ]
        ordered = required + [c for c in usable if c not in required and _has_toolchain(c)]
        # Common code is assigned first to the architectures whose own files changed.
        for candidate in required:
            self._add_target(candidate, boot=True, opt_in=False)
        # New options get separate targets, because no budget applies to those.
        for boot, opt_in in ((True, False), (True, True), (False, False), (False, True)):
            for candidate in ordered:
                while self._add_target(candidate, boot, opt_in):
                    pass
        # At least one target is built, because only a build shows what the change affects.
        return self.targets or [(ordered or self.candidates)[0].create_spec({})]

    @property
    def _is_limit_reached(self) -> bool:
        run_count = sum(candidate.kconfig_run_count for candidate in self.candidates)
        return run_count >= MAX_KCONFIG_RUNS or len(self.targets) >= MAX_TARGETS

    def _add_target(self, candidate: _Candidate, boot: bool, opt_in: bool) -> bool:
        """Add a target on `candidate` if it compiles an uncovered hunk. Returns whether it did."""
        conditions = {
            hunk: condition
            for hunk in self.uncovered
            if (condition := self.reader.get_full_condition(hunk, candidate.arch))
        }
        if not conditions or self._is_limit_reached or not candidate.is_possible:
            return False
        boot &= candidate.spec.boot
        if initial_config := candidate.initial_config:
            fixed = candidate.get_fixed_options(boot)
            if not opt_in:
                fixed |= {name: initial_config.get(name, "n") for name in self.new_options}
            distinct = list(dict.fromkeys(conditions.values()))
            options, config = self._select_options(candidate, distinct, fixed)
            covered = {hunk for hunk, each in conditions.items() if each.is_satisfied(config)}
        else:
            # Kconfig failed. Only a build of both sides shows whether the change caused that.
            options, covered = {}, set(conditions)
        if not covered:
            return False
        self.uncovered = [hunk for hunk in self.uncovered if hunk not in covered]
        spec = candidate.create_spec(options)
        target_number = 1 + sum(other.arch == spec.arch for other in self.targets)
        name = f"{spec.name}-{target_number}" if target_number > 1 else spec.name
        opts_in = bool(self.new_options & options.keys())
        self.targets.append(replace(spec, name=name, boot=boot, opts_in=opts_in))
        return True

    def _select_options(
        self, candidate: _Candidate, conditions: list[Condition], fixed: Options
    ) -> tuple[Options, Options]:
        """Options that satisfy as many `conditions` as are compatible, and the resolved config."""
        options, config = Options(), candidate.initial_config
        for condition in conditions:
            required = require_all(*(x for x in conditions if x.is_satisfied(config)), condition)
            requested, resolved = options, config
            for _ in range(_MAX_ROUNDS):
                if not resolved or required.is_satisfied(resolved) or self._is_limit_reached:
                    break
                proposal = candidate.solver.propose_options(required, resolved, fixed | requested)
                if not proposal:
                    break
                requested = requested | proposal
                resolved = candidate.resolve_config(requested)
            if (
                resolved
                and required.is_satisfied(resolved)
                and not kconfig.find_unmet_options(fixed, resolved)
            ):
                options, config = requested, resolved
        return options, config

    def explain_uncovered(self, hunk: HunkCondition) -> str:
        conditions = (self.reader.get_full_condition(hunk, c.arch) for c in self.candidates)
        if not (condition := next(filter(None, conditions), None)):
            mismatch = explain_arch_mismatch(hunk.path, self.candidates[0].arch)
            reason = mismatch.reason if mismatch else "no Makefile builds it"
        elif self._is_limit_reached:
            reason = f"past the limit of {MAX_TARGETS} targets or {MAX_KCONFIG_RUNS} configs"
        else:
            reason = f"no config was found with {condition}"
        return f"{hunk.source_location}: {reason}"


def _has_toolchain(candidate: _Candidate) -> bool:
    try:
        toolchain.find_toolchain(candidate.spec.arch, candidate.spec.cc)
    except HostError:
        return False
    return True
