"""Runs the KUnit suites that cover the change, in one further build of each side."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePosixPath

from msgspec.structs import replace

from kxlab.build import kconfig
from kxlab.build.config_selection.kconfig_index import compute_kconfig_key
from kxlab.checks.tests import picked
from kxlab.context.kernel_pair import BootEnvironment, KernelPair
from kxlab.context.target_context import TargetContext
from kxlab.guest.plan import BootPlan
from kxlab.guest.trace import BOOT_WORKLOAD
from kxlab.model.base import Outcome
from kxlab.model.change import Hunk
from kxlab.model.language import Language, detect_language
from kxlab.model.measures import CoverageLevel
from kxlab.source.kbuild.makefiles import is_foreign
from kxlab.source.store import REGULAR, File, Source
from kxlab.workloads import kunit_discovery, kunit_selection
from kxlab.workloads.kunit_discovery import SuiteMatch
from kxlab.workloads.kunit_index import SuiteFile

_PLAN_NAME = "picked-kunit"
_VARIANT = "kunit"
# Built-in suites run before init starts, so a trace cannot separate them from the boot.
_WORKLOAD_NAMES = frozendict({BOOT_WORKLOAD: "boot with KUnit"})
_FINISHED_OUTCOMES = (Outcome.PASS, Outcome.FAIL)


def run_suites(context: TargetContext, results: picked.PickedResults) -> None:
    job = context.job
    paths = [
        path
        for path in job.list_touched_files(context.host.source_store)
        if not is_foreign(path, job.arch)
    ]
    matches = [
        match
        for match in kunit_discovery.find_suites(context.host.source_store, job.sources, paths)
        if not is_foreign(match.file.path, job.arch)
    ]
    files, options = _build_suites(context, matches)
    if not files:
        return
    kernels = picked.get_kernels(context, options)
    context.add_note(f"picked the KUnit suites of {', '.join(file.path for file in files)}")
    original = picked.create_environment(context, kernels, _PLAN_NAME)
    environment = _use_patched_tests(context, original, files, options)
    suite_names = [name for file in files for name in file.suite_names]
    plans = [_create_plan(environment, _PLAN_NAME, suite_names)]
    attempts = [picked.run_plan(context, environment, plans[0])]
    if files[1:] and any(run.boot.outcome not in _FINISHED_OUTCOMES for run in attempts[0].base):
        # A suite that crashes base must not hide the suites after it.
        del context.usage.boots[_PLAN_NAME]
        plans = [
            _create_plan(environment, f"{_PLAN_NAME}-{number}", file.suite_names)
            for number, file in enumerate(files, 1)
        ]
        attempts = [picked.run_plan(context, environment, plan) for plan in plans]
    for plan in plans:
        if environment is not original:
            results.regressions += picked.find_regressions(context, plan.name, original, plan)
        picked.note_inconclusive_failures(context, plan.name, results.regressions)
    runs = [each.patched[0] for each in attempts]
    if any(x.name.startswith("kunit:") for run in runs for x in run.boot.tests):
        coverage = context.measure_coverage(kernels, runs, _WORKLOAD_NAMES).result()
        results.has_reached_change |= any(x.level is CoverageLevel.EXECUTED for x in coverage)
    else:
        context.add_note("the KUnit suites ran no case; those marked as slow are left out")


def _build_suites(
    context: TargetContext, matches: Sequence[SuiteMatch]
) -> tuple[list[SuiteFile], str]:
    """The selected files and their options. Those that compile on neither side are dropped."""
    while matches:
        selection = _select_suites(context, matches)
        matches = [match for match in matches if match.file.path in selection.paths]
        if not matches:
            break
        builds = picked.build_kernels(context, _VARIANT, selection.options)
        broken_paths = set(selection.paths)
        for _, build in builds.items():
            broken_paths &= {error.path for error in build.errors}
        if not broken_paths:
            return [match.file for match in matches], selection.options
        _note_dropped_files(context, dict.fromkeys(broken_paths, "it compiles on neither side"))
        matches = [match for match in matches if match.file.path not in broken_paths]
    return [], ""


def _select_suites(
    context: TargetContext, matches: Sequence[SuiteMatch]
) -> kunit_selection.SuiteSelection:
    job, host = context.job, context.host
    base, patched = job.sources.base, job.sources.patched
    # Base's resolved configs stay cached from one edit to the next.
    source = base if compute_kconfig_key(base) == compute_kconfig_key(patched) else patched
    context.report_progress("selecting KUnit suites")
    selection = kunit_selection.select_suites(
        matches,
        host.source_store,
        patched,
        host.create_build_configuration(job.spec, patched),
        lambda options: context.resolve_config(source, options).result(),
    )
    _note_dropped_files(context, selection.drop_reasons)
    return selection


def _note_dropped_files(context: TargetContext, reasons: dict[str, str]) -> None:
    paths_by_reason = defaultdict(list)
    for path, reason in sorted(reasons.items()):
        paths_by_reason[reason].append(path)
    for reason, paths in paths_by_reason.items():
        context.add_note(f"dropped the KUnit suites of {', '.join(paths)}: {reason}")


def _create_plan(environment: BootEnvironment, name: str, suite_names: Sequence[str]) -> BootPlan:
    glob = kunit_selection.create_suite_glob(suite_names)
    # Some cases that are marked as slow take minutes under emulation.
    parameters = f"kunit.enable=1 kunit.filter_glob={glob} kunit.filter=speed>slow"
    plan = environment.plan
    return replace(plan, name=name, append=f"{plan.append} {parameters}".strip(), kunit_suite=glob)


def _use_patched_tests(
    context: TargetContext, original: BootEnvironment, files: Sequence[SuiteFile], options: str
) -> BootEnvironment:
    """`original`, with a base kernel that has patched's version of `files` if that builds."""
    source = _derive_test_source(context, files, options)
    if source.id == context.job.sources.base.id:
        return original
    description = "base with patched's tests"
    kernel = context.build_kernel(source, options, description, extends_main=True).result()
    if not kernel.ok:
        context.add_note("the changed KUnit tests do not build on base, and ran on patched alone")
        return original
    kernels = KernelPair(kernel, original.kernels.patched)
    return BootEnvironment(kernels, original.root, original.plan)


def _derive_test_source(context: TargetContext, files: Sequence[SuiteFile], options: str) -> Source:
    """Base with patched's test code, and with the Makefile and Kconfig hunks that add a test."""
    job, source_store = context.job, context.host.source_store
    base, patched = job.sources.base, job.sources.patched
    paths = kunit_discovery.select_test_paths(job.list_touched_files(source_store), files)
    changes = {path: source_store.get_file(patched, path) for path in paths}
    new_paths = [path for path in paths if not source_store.get_file(base, path)]
    words = [f"{PurePosixPath(path).stem}.o" for path in new_paths]
    words += [*kconfig.parse_config(options), "tests/"] if new_paths else []
    hunks_by_path = defaultdict(list)
    for hunk in job.hunks:
        added_text = "\n".join(text for _, text in hunk.get_changed_lines("+"))
        is_build_file = detect_language(hunk.path) in (Language.MAKE, Language.KCONFIG)
        if is_build_file and any(word in added_text for word in words):
            hunks_by_path[hunk.path].append(hunk)
    for path, hunks in hunks_by_path.items():
        changes[path] = File(
            REGULAR, _apply_hunks(source_store.read_text(base, path), hunks).encode()
        )
    return source_store.derive_source(base, changes)


def _apply_hunks(base_text: str, hunks: Sequence[Hunk]) -> str:
    lines = base_text.split("\n")
    for hunk in reversed(hunks):
        start = max(hunk.base_start - 1, 0)
        end = start + sum(line[0] != "+" for line in hunk.lines)
        lines[start:end] = [line[1:] for line in hunk.lines if line[0] != "-"]
    return "\n".join(lines)
