"""Chooses the kxlab.toml that a run uses, and rejects a change that makes it invalid."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from msgspec.structs import replace

from kxlab.config import settings
from kxlab.config.settings import FILE_NAME, Settings
from kxlab.errors import InputError
from kxlab.model.base import Sides
from kxlab.model.policy import DEFAULT_BUDGETS
from kxlab.model.spec import TargetSpec
from kxlab.source.referenced_prose import mark_referenced_prose
from kxlab.source.resolution import ResolvedSources
from kxlab.source.store import SourceStore

type FileReader = Callable[[str], bytes | None]
# Raises InputError for an unknown architecture, profile or root file system.
type TargetPlanner = Callable[[Settings], Sequence[TargetSpec]]


@dataclass(frozen=True)
class EffectiveSettings:
    settings: Settings
    base_is_invalid: bool = False


def apply_settings(
    resolved: ResolvedSources, plan_targets: TargetPlanner, source_store: SourceStore, bisect: bool
) -> tuple[ResolvedSources, Settings]:
    """The run's settings, and `resolved` with the config fragments that they name as code."""
    base, patched = resolved.sources.base, resolved.sources.patched
    readers = Sides[FileReader](
        partial(source_store.read_bytes, base), partial(source_store.read_bytes, patched)
    )
    # One commit with an invalid file must not abort a bisection.
    effective = load_settings(readers, plan_targets, check_patched=not bisect)
    fragments = [path for target in effective.settings.targets for path in target.fragments]
    change = resolved.change
    change = replace(
        change, hunks=mark_referenced_prose(change.hunks, fragments, patched, source_store)
    )
    if effective.base_is_invalid:
        note = f"its {FILE_NAME} is invalid, so the patched one applies, with the default budgets"
        change = replace(change, base=f"{change.base} ({note})")
    return dataclasses.replace(resolved, change=change), effective.settings


def load_settings(
    readers: Sides[FileReader], plan_targets: TargetPlanner, *, check_patched: bool = True
) -> EffectiveSettings:
    """Base's settings, so that a change cannot raise its own budget.

    If they are invalid and the change repairs them, patched's settings with the default budgets.
    """
    base_error = _find_error(readers.base, plan_targets)
    patched_error = _find_error(readers.patched, plan_targets)
    if check_patched and patched_error and str(patched_error) != str(base_error):
        raise InputError(
            f"the change leaves {FILE_NAME} invalid: {patched_error}", patched_error.hint
        )
    if base_error and not patched_error:
        repaired = settings.parse_settings(readers.patched(FILE_NAME))
        return EffectiveSettings(replace(repaired, budgets=DEFAULT_BUDGETS), base_is_invalid=True)
    return EffectiveSettings(settings.parse_settings(readers.base(FILE_NAME)))


def _find_error(read_file: FileReader, plan_targets: TargetPlanner) -> InputError | None:
    try:
        for target in plan_targets(settings.parse_settings(read_file(FILE_NAME))):
            for path in target.fragments:
                if read_file(path) is None:
                    return InputError(f"target {target.id} names {path}, which the tree lacks")
    except InputError as error:
        return error
    return None
