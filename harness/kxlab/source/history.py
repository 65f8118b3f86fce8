"""The revisions between base and patched: one for each patch or commit."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from kxlab.source import apply
from kxlab.source.patches.backports import is_fix_message, names_upstream_commit
from kxlab.source.repository.commit_import import import_commit
from kxlab.source.resolution import UNCOMMITTED_SUBJECT, ResolvedSources
from kxlab.source.store import Source, SourceStore


@dataclass(frozen=True)
class Revision:
    subject: str
    load_source: Callable[[], Source]  # lazy: a bisection loads only a few revisions
    commit: str = ""
    is_backport: bool = False  # its commit message names its upstream commit
    is_fix: bool = False  # it has a Fixes: tag, or is a revert or a backport


def list_revisions(resolved: ResolvedSources, source_store: SourceStore) -> list[Revision]:
    """The revisions, oldest first. The last is the patched side."""
    change, (_, base), (_, patched) = resolved.change, *resolved.sources.items()
    if resolved.patches:
        patch_sources = zip(
            resolved.patches,
            apply.apply_incrementally(base, resolved.patches, source_store),
            strict=True,
        )
        return [
            replace(
                _create_loaded_revision(patch.subject, source),
                is_backport=patch.is_backport,
                is_fix=patch.is_fix,
            )
            for patch, source in patch_sources
        ]
    if not (resolved.repository and change.base_commit):
        return [_create_loaded_revision(f"all changes since {change.base}", patched)]
    revisions = list_commit_revisions(resolved, change.base_commit, resolved.head, source_store)
    if UNCOMMITTED_SUBJECT in change.patches[-1:]:
        revisions.append(_create_loaded_revision(UNCOMMITTED_SUBJECT, patched))
    return revisions


def list_commit_revisions(
    resolved: ResolvedSources, base: str, head: str, source_store: SourceStore
) -> list[Revision]:
    """The first-parent history from `base`, an ancestor of `head`. A merge is one revision."""
    repository = resolved.repository
    assert repository
    commits = repository.list_commits(base, head, "--first-parent")
    # If `base` was merged in, the commits before that merge do not contain all of it.
    start_index = bisect_left(
        commits, True, key=lambda each: not repository.list_commits(each[0], base, "-1")
    )
    messages = repository.read_commit_messages(base, head, "--first-parent")
    return [
        Revision(
            subject,
            partial(load_commit_source, resolved, commit, source_store),
            commit,
            is_backport=names_upstream_commit(messages[commit]),
            is_fix=is_fix_message(subject, messages[commit]),
        )
        for commit, subject in commits[start_index:]
    ]


def load_commit_source(resolved: ResolvedSources, commit: str, source_store: SourceStore) -> Source:
    """The tree of `commit`, with the prerequisite patches applied."""
    assert resolved.repository
    return apply.apply_patches(
        import_commit(resolved.repository, commit, source_store), resolved.prereqs, source_store
    )


def _create_loaded_revision(subject: str, source: Source) -> Revision:
    return Revision(subject, lambda: source)
