"""Explains code that was not compiled, and decides whether that leaves the run unjudged."""

from collections.abc import Iterator, Sequence

from kxlab.build.config_selection.kconfig_queries import is_satisfiable_on_any_arch
from kxlab.checks.compile import dead_code, targeted_configs
from kxlab.checks.compile.code_blocks import CodeBlock
from kxlab.config.architecture import find_arches_for_path, get_arch
from kxlab.context.object_selection import ObjectSelection
from kxlab.context.target_context import TargetContext
from kxlab.model.change import Hunk
from kxlab.model.language import Language, detect_language
from kxlab.model.measures import Coverage, CoverageLevel, require_arch
from kxlab.source.kbuild.conditions import require_all, require_any


def explain_block(context: TargetContext, selection: ObjectSelection, block: CodeBlock) -> Coverage:
    """Why the target did not compile `block`. It is a proof if no config can."""
    job, source_store = context.job, context.host.source_store
    paths = targeted_configs.list_compiling_files(selection, block.path)
    owners = find_arches_for_path(block.path)
    if owners and not any(arch.name in job.spec.peer_arches for arch in owners):
        return require_arch(owners[0].name)
    if not paths:
        return _create_coverage("no Makefile lists it, and no source file includes it", False)
    is_included = paths != [block.path]
    if region := dead_code.find_dead_region(source_store, job.sources.patched, block, is_included):
        return _create_coverage(f"no config satisfies {region.description}", False)
    regions = "".join(f", and {region.description}" for region in block.regions)
    for arch in map(get_arch, job.spec.peer_arches):
        if not selection.is_available(block.path, arch):
            continue
        if path := selection.find_buildable_path(arch, paths, block.condition):
            condition = selection.get_file_condition(path, arch)
            requirement = condition if condition.list_option_names() else path
            return _create_coverage(f"needs {requirement}{regions}")
    arch = owners[0] if owners else selection.arch
    file_condition = require_any(*(selection.get_file_condition(path, arch) for path in paths))
    condition = require_all(file_condition, block.condition)
    # A header has more includers than `paths`.
    proof_condition = block.condition if is_included else condition
    if not is_satisfiable_on_any_arch(source_store, job.sources.patched, proof_condition):
        return _create_coverage(f"no config satisfies {proof_condition}", False)
    return _create_coverage(f"needs {condition}, which no architecture of this run offers")


def is_code(hunk: Hunk) -> bool:
    """Whether a compiler, Kconfig or make reads the hunk's file. Scripts and data are not code."""
    language = detect_language(hunk.path)
    if language is Language.KCONFIG:
        return not hunk.path.endswith(".config")
    return language in (Language.C, Language.MAKE) or hunk.path.endswith((".rs", ".dtso"))


def must_be_built(hunk: Hunk) -> bool:
    """True for code, and for documentation that a Makefile, Kconfig or a C file includes."""
    return is_code(hunk) or (detect_language(hunk.path) is Language.PROSE and not hunk.exempt)


def list_unbuilt_subjects(
    locations: Sequence[tuple[Hunk, Coverage]],
) -> Iterator[tuple[str, str]]:
    """The subject and message of each missing result: one for each file, or for each compiler."""
    reasons_by_subject: dict[str, list[str]] = {}
    for hunk, coverage in locations:
        subject = hunk.path
        if hunk.path.endswith(".rs"):
            subject = "rust"
        elif coverage.required_arch:
            subject = "/".join(hunk.path.split("/")[:2])
        reasons_by_subject.setdefault(subject, []).append(coverage.reason)
    for subject, reasons in reasons_by_subject.items():
        hunks = "1 hunk" if len(reasons) == 1 else f"{len(reasons)} hunks"
        yield subject, f"{subject}: {hunks} with code that nothing compiled: {reasons[0]}"


def _create_coverage(reason: str, is_buildable: bool = True) -> Coverage:
    return Coverage(CoverageLevel.NOT_BUILT, reason, is_buildable=is_buildable)
