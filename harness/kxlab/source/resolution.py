"""Resolves the source options to the base and patched sources."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from kxlab.config.architecture import load_arches
from kxlab.errors import InputError
from kxlab.model.base import Record, Sides
from kxlab.model.change import Change, Patch
from kxlab.model.language import Language, detect_language
from kxlab.source import series, tarball_import
from kxlab.source.apply import apply_patches, apply_with_notes
from kxlab.source.build_inputs.untracked import add_build_inputs
from kxlab.source.directory import import_tree, import_tree_pair
from kxlab.source.hunks import diff_sources
from kxlab.source.kernel_version import parse_kernel_version, require_supported_version
from kxlab.source.patches.prerequisites import (
    describe_missing_prerequisites,
    find_missing_prerequisites,
)
from kxlab.source.repository.base_commit import find_fork_point, find_merge_base
from kxlab.source.repository.commit_import import import_commit
from kxlab.source.repository.git import Repository
from kxlab.source.repository.unavailable_submodules import check_omitted_submodules
from kxlab.source.repository.worktree import read_worktree
from kxlab.source.store import Source, SourceStore

DISTRIBUTION_TARBALL = Path("/usr/src/linux-source-6.12.tar.xz")
UNCOMMITTED_SUBJECT = "uncommitted changes"


class SourceOptions(Record, frozen=True):
    """The source options of the command line."""

    tree: str = ""
    base: str = ""
    head: str = ""
    patches: tuple[str, ...] = ()
    prereqs: tuple[str, ...] = ()
    base_only: bool = False  # the patched side will not be used, so the work tree is not read
    bisect: bool = False  # `git bisect run` chose the head


@dataclass(frozen=True)
class ResolvedSources:
    sources: Sides[Source]
    change: Change
    patches: tuple[Patch, ...] = ()  # empty unless the change is a patch series
    prereqs: tuple[Patch, ...] = ()
    repository: Repository | None = None
    head: str = ""  # empty unless the change is a commit range


@dataclass(frozen=True)
class _ImportedSides:
    base: Source
    label: str
    patched: Source | None = None
    subjects: tuple[str, ...] = ()
    base_commit: str = ""
    head_commit: str = ""


def find_enclosing_tree(directory: Path) -> Path | None:
    return next(
        (
            source_root
            for source_root in (directory, *directory.parents)
            if _is_kernel_root(source_root)
        ),
        None,
    )


def _is_kernel_root(directory: Path) -> bool:
    if tarball_import.is_kernel_tree(directory):
        return True
    if not (directory / ".git").exists():
        return False
    # A sparse checkout may lack any of the files that identify a kernel tree.
    names = Repository(directory).read_output("ls-tree", "--name-only", "HEAD").split("\n")
    return {"Makefile", "Kconfig", "arch"} <= set(names)


def resolve_sources(
    options: SourceOptions, source_store: SourceStore, clean_tree: tarball_import.TreeCleaner
) -> ResolvedSources:
    if options.head and options.patches:
        raise InputError("--head and --patch both name the patched side", "Give one of them.")
    patch_series = series.read_series(options.patches, source_store.cache)
    prereq_series = series.read_series(options.prereqs, source_store.cache)
    source_root = Path(options.tree).resolve() if options.tree else find_enclosing_tree(Path.cwd())
    repository = (
        Repository(source_root) if source_root and (source_root / ".git").exists() else None
    )
    all_patches = prereq_series.patches + patch_series.patches
    if repository:
        recorded_base = prereq_series.base_commit or patch_series.base_commit
        imported = _import_from_git(
            repository, options, recorded_base, all_patches, source_store, clean_tree
        )
    else:
        imported = _import_without_git(source_root, options, all_patches, source_store, clean_tree)
    if not source_store.get_file(imported.base, "Kconfig"):
        raise InputError(
            f"{imported.label} is not a kernel tree: it has no Kconfig",
            "Name a kernel tree with --tree DIR.",
        )
    require_supported_version(source_store.read_text(imported.base, "Makefile"), imported.label)
    prereqs = (
        () if source_root else _find_applicable_fixes(imported.base, source_store)
    ) + prereq_series.patches
    missing_ids = find_missing_prerequisites(
        (prereq_series, patch_series), repository, imported.base_commit
    )
    notes = describe_missing_prerequisites(missing_ids)
    base, notes = apply_with_notes(imported.base, prereqs, source_store, notes)
    if imported.patched:
        makefile_text = source_store.read_text(imported.patched, "Makefile")
        require_supported_version(makefile_text, "the patched side")
        patched = apply_patches(imported.patched, prereqs, source_store)
    else:
        patched, notes = apply_with_notes(base, patch_series.patches, source_store, notes)
    check_omitted_submodules(Sides(base, patched), source_store)
    label = imported.label
    if patch_series.base_commit and not repository:
        label += f" (the series was made on {patch_series.base_commit[:12]})"
    change = Change(
        base=label,
        base_id=base.id,
        patched_id=patched.id,
        kernel=parse_kernel_version(source_store.read_text(base, "Makefile")),
        base_commit=imported.base_commit,
        patches=imported.subjects or tuple(patch.subject for patch in patch_series.patches),
        prereqs=tuple(patch.subject for patch in prereqs),
        hunks=diff_sources(base, patched, source_store),
        notes=notes,
        missing_prerequisite_ids=missing_ids,
        patched_kernel=parse_kernel_version(source_store.read_text(patched, "Makefile")),
        head_commit="" if UNCOMMITTED_SUBJECT in imported.subjects else imported.head_commit,
    )
    return ResolvedSources(
        Sides(base, patched),
        change,
        patch_series.patches,
        prereqs,
        repository,
        imported.head_commit,
    )


def _import_from_git(
    repository: Repository,
    options: SourceOptions,
    recorded_base: str,
    patches: Sequence[Patch],
    source_store: SourceStore,
    clean_tree: tarball_import.TreeCleaner,
) -> _ImportedSides:
    # Each name is resolved once, before any slow step: the user may commit meanwhile.
    named_base = repository.find_commit(options.base) if options.base else ""
    head = "" if options.patches else repository.resolve_commit(options.head or "HEAD")
    if options.base and not named_base and Path(options.base).exists():
        commit, label = "", Path(options.base).name
        other_side = import_commit(repository, head, source_store) if head else None
        base = import_tree(
            Path(options.base).resolve(), source_store, clean_tree, patches, other_side
        )
    else:
        commit = _find_base_commit(repository, options, named_base, head, recorded_base)
        label = repository.describe_commit(commit)
        # Before the import, which takes far longer.
        require_supported_version(repository.read_output("show", f"{commit}:Makefile"), label)
        base = import_commit(repository, commit, source_store)
    uses_merge_base = named_base not in ("", commit)
    if uses_merge_base:
        label += f", the merge base of {options.base} and {options.head or 'HEAD'}"
    if options.patches or options.base_only:
        return _ImportedSides(base, label, base_commit=commit)
    patched = committed = import_commit(repository, head, source_store)
    commits = repository.list_commits(commit, head, "--no-merges") if commit else []
    subjects = [subject for _, subject in commits]
    if not options.head:
        patched = _import_worktree(repository, head, Sides(base, committed), source_store)
        subjects += [UNCOMMITTED_SUBJECT] * (patched.id != committed.id)
    # An empty change that the user did not ask for must not pass. `git bisect` does test an
    # ancestor of the good commit, if that is not an ancestor of the bad one.
    if patched.id == base.id and (uses_merge_base or not options.base) and not options.bisect:
        raise InputError(
            f"there is no change to test since {label}",
            "Name the commit before the series, as in --base HEAD~3.",
        )
    return _ImportedSides(base, label, patched, tuple(subjects), commit, head)


def _import_worktree(
    repository: Repository, head: str, sides: Sides[Source], source_store: SourceStore
) -> Source:
    """The commit `head`, whose files are `sides.patched`, with the work tree's changes."""
    changes = read_worktree(repository, head, sides.patched, source_store)
    # Like an untracked file, a hidden edit to a file that is not code counts only if a build reads
    # it. The file is removed so that the search for build inputs decides.
    candidates = {
        path
        for path, file in changes.hidden.items()
        if file and detect_language(path) in (Language.PROSE, Language.OTHER)
    }
    edits = changes.tracked | changes.hidden | dict.fromkeys(candidates)
    paths = [*changes.untracked_paths, *candidates]
    source = source_store.derive_source(sides.patched, edits)
    source = add_build_inputs(source, repository.root, paths, source_store, sides.base)
    restored = {
        path: changes.hidden[path]
        if source_store.get_file(source, path)
        else source_store.get_file(sides.patched, path)
        for path in candidates
    }
    return source_store.derive_source(source, restored)


def _find_base_commit(
    repository: Repository, options: SourceOptions, named_base: str, head: str, recorded_base: str
) -> str:
    """`named_base` is the commit of --base, and `recorded_base` is the series' base-commit."""
    if options.base:
        commit = named_base or repository.resolve_commit(options.base)
        return commit if options.patches else find_merge_base(repository, commit, head)
    if not options.patches:
        return find_fork_point(repository, options.head or "HEAD", head)
    if recorded_base and not repository.find_commit(recorded_base):
        raise InputError(
            f"the series names base-commit {recorded_base[:12]}, which {repository.root} lacks",
            "Fetch that commit, or choose another base, as in --base HEAD.",
        )
    return repository.resolve_commit(recorded_base or "HEAD")


def _import_without_git(
    source_root: Path | None,
    options: SourceOptions,
    patches: Sequence[Patch],
    source_store: SourceStore,
    clean_tree: tarball_import.TreeCleaner,
) -> _ImportedSides:
    if options.head or (options.base and not (source_root and Path(options.base).exists())):
        raise InputError(
            f"{options.head or options.base!r} can only be a git revision, and "
            f"{source_root or 'the current directory'} is not a kernel's git tree",
            "Name one with --tree.",
        )
    if not source_root and not DISTRIBUTION_TARBALL.exists():
        raise InputError(
            "the current directory is not in a kernel tree, "
            "and the distribution's source is not installed",
            "Name a tree with --tree, or install linux-source-6.12.",
        )
    tree_path = source_root or DISTRIBUTION_TARBALL
    # Before the import, which takes far longer.
    if (makefile := Path(options.base or tree_path, "Makefile")).is_file():
        require_supported_version(makefile.read_text(errors="replace"), str(makefile.parent))
    if not options.base:
        return _ImportedSides(
            import_tree(tree_path, source_store, clean_tree, patches), tree_path.name
        )
    base_path = Path(options.base).resolve()
    if options.patches:
        return _ImportedSides(
            import_tree(base_path, source_store, clean_tree, patches), base_path.name
        )
    sides = import_tree_pair(Sides(base_path, tree_path), source_store, clean_tree, patches)
    return _ImportedSides(sides.base, base_path.name, sides.patched, (tree_path.name,))


def _find_applicable_fixes(source: Source, source_store: SourceStore) -> tuple[Patch, ...]:
    """The architectures' build fixes that apply to `source`, the distribution's tree."""
    applicable_patches: list[Patch] = []
    for arch in load_arches().values():
        for file in sorted(arch.get_file_path("fixes").glob("*.patch")):
            patches = series.read_series([str(file)], source_store.cache).patches
            with suppress(InputError):
                source = apply_patches(source, patches, source_store)
                applicable_patches += patches
    return tuple(applicable_patches)
