"""Selects the matching KUnit suites that one kernel can hold, and the options that build them."""

from collections.abc import Callable, Sequence
from functools import partial

from kxlab.build import kconfig
from kxlab.build.config_selection.hunk_conditions import HunkConditionReader
from kxlab.build.config_selection.kconfig_index import compute_kconfig_key, load_solver
from kxlab.build.kconfig import Options
from kxlab.build.kernel_build import BuildConfiguration
from kxlab.model.base import Record
from kxlab.model.change import Hunk
from kxlab.source.kbuild.conditions import FALSE, TRUE, Condition, require_all
from kxlab.source.store import Source, SourceStore
from kxlab.workloads.kunit_discovery import Relation, SuiteMatch

MAX_SUITE_FILES = 8
_SELECTION_VERSION = 1
# A suite that only calls the changed code is not worth building another subsystem for.
_MAX_USER_OPTIONS = 3
_MAX_ROUNDS = 3  # setting an option can reveal a dependency that the solver did not see
# Each of these recompiles every object, or makes the kernel too slow for a suite.
_DISABLED_OPTIONS = ("MODULES", "KASAN", "KCSAN", "KMSAN", "KFENCE", "FTRACE", "KUNIT_ALL_TESTS")

type ConfigResolver = Callable[[str], Options]  # from a Kconfig fragment; empty if Kconfig fails


class SuiteSelection(Record, frozen=True):
    options: str  # a Kconfig fragment
    paths: tuple[str, ...]  # of the selected suite files
    drop_reasons: dict[str, str]  # by path


def select_suites(
    matches: Sequence[SuiteMatch],
    source_store: SourceStore,
    source: Source,
    configuration: BuildConfiguration,
    resolve_config: ConfigResolver,
) -> SuiteSelection:
    """Earlier `matches` have priority. The result is cached for equal Kconfig files."""
    reader, arch = HunkConditionReader(source, source_store), configuration.arch

    def get_condition(match: SuiteMatch) -> Condition:
        line = Hunk(match.file.path, patched_start=match.file.line_number, lines=("+",))
        conditions = [reader.get_full_condition(x, arch) for x in reader.read_conditions([line])]
        is_compiled = match.changed_path.endswith((".c", ".S"))
        conditions.append(
            reader.get_file_condition(match.changed_path, arch) if is_compiled else TRUE
        )
        return require_all(*(condition or FALSE for condition in conditions))

    candidates = [(x.file.path, x.relation, get_condition(x)) for x in matches]
    key = _SELECTION_VERSION, configuration.key, compute_kconfig_key(source), repr(candidates)
    compute = partial(
        _select_candidates, candidates, source_store, source, configuration, resolve_config
    )
    return source_store.cache.get_or_compute("kconfig-answers", key, SuiteSelection, compute)


def create_suite_glob(suite_names: Sequence[str]) -> str:
    """KUnit takes one glob. It matches `suite_names`, in which "" is any name, and few others."""
    parts = []
    for column in zip(*suite_names, strict=False):
        characters = "".join(sorted(set(column)))
        if not characters.replace("_", "a").isalnum():
            parts.append("?")
        else:
            parts.append(f"[{characters}]" if characters[1:] else characters)
    has_equal_lengths = len(set(map(len, suite_names))) == 1
    return "".join(parts) + ("" if parts and has_equal_lengths else "*")


def _select_candidates(
    candidates: Sequence[tuple[str, Relation, Condition]],
    source_store: SourceStore,
    source: Source,
    configuration: BuildConfiguration,
    resolve_config: ConfigResolver,
) -> SuiteSelection:
    kernel, request = configuration.arch.kernel, configuration.kconfig_request
    solver = load_solver(source_store, source, kernel.source, kernel.arch)
    options, config = Options(), resolve_config("")
    boolean_names = (name for name, value in request.options.items() if value in ("y", "n"))
    fixed = {name: config.get(name, "n") for name in (*boolean_names, *_DISABLED_OPTIONS)}
    paths, drop_reasons, selected_condition = list[str](), {}, TRUE
    for path, relation, condition in candidates:
        if len(paths) == MAX_SUITE_FILES:
            drop_reasons[path] = f"the limit is {MAX_SUITE_FILES} files of suites"
            continue
        required = require_all(selected_condition, condition)
        requested, resolved = options, config
        reason = "no config of this kernel builds it"
        for _ in range(_MAX_ROUNDS):
            if not resolved or required.is_satisfied(resolved):
                break
            proposal = solver.propose_options(
                required, resolved, fixed | requested, allow_unmet_selects=False
            )
            if not proposal:
                break
            if relation is Relation.USER and len(proposal) > _MAX_USER_OPTIONS:
                reason = "it only calls the changed code, and needs another subsystem"
                break
            requested = requested | proposal
            resolved = resolve_config(kconfig.render_config(requested))
        if (
            resolved
            and required.is_satisfied(resolved)
            and not kconfig.find_unmet_options(fixed, resolved)
        ):
            options, config, selected_condition = requested, resolved, required
            paths.append(path)
        else:
            drop_reasons[path] = reason
    fragment = kconfig.render_config(dict(sorted(options.items())))
    return SuiteSelection(fragment, tuple(paths), drop_reasons)
