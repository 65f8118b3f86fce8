"""Checks a series' `prerequisite-patch-id` lines against the preceding patches and commits."""

from collections.abc import Sequence

from kxlab import process
from kxlab.model.change import Series
from kxlab.source.patches.mail import NO_GIT_CONFIG
from kxlab.source.repository.git import Repository

_MAX_COMMITS = 1000
_MAX_LISTED_IDS = 10


def find_missing_prerequisites(
    series: Sequence[Series], repository: Repository | None, base_commit: str
) -> tuple[str, ...]:
    """The ids of the prerequisites that are neither in `series` nor among base's last commits."""
    missing_ids = list(dict.fromkeys(each for part in series for each in part.prerequisite_ids))
    if not missing_ids:
        return ()
    # git patch-id starts a new patch at each commit line.
    separator = b"commit " + b"1" * 40 + b"\n"
    diffs = b"".join(separator + patch.diff for part in series for patch in part.patches)
    missing_ids = _remove_present_ids(missing_ids, diffs)
    if missing_ids and repository and base_commit:
        # Prerequisites come after the base-commit that the series records.
        recorded_bases = [
            repository.find_commit(part.base_commit) for part in series if part.base_commit
        ]
        excluded_commits = [commit for commit in recorded_bases[:1] if commit]
        diffs = _read_commit_diffs(repository, base_commit, excluded_commits)
        missing_ids = _remove_present_ids(missing_ids, diffs)
    return tuple(missing_ids)


def describe_missing_prerequisites(missing_ids: Sequence[str]) -> tuple[str, ...]:
    if not missing_ids:
        return ()
    id_list = ", ".join(missing_ids[:_MAX_LISTED_IDS])
    if len(missing_ids) > _MAX_LISTED_IDS:
        id_list += f" and {len(missing_ids) - _MAX_LISTED_IDS} more"
    return (
        f"the series names prerequisite-patch-id {id_list}, not found in --prereq or in base's "
        "commits: give each prerequisite to --prereq, or a failure may be due to its absence",
    )


def _read_commit_diffs(repository: Repository, head: str, excluded_commits: list[str]) -> bytes:
    """The newest commits of `head` that are not in `excluded_commits`, each with its diff."""
    limits = ("--no-merges", f"--max-count={_MAX_COMMITS}")
    commits = repository.run_command(
        "rev-list", *limits, head, "--not", *excluded_commits, "--"
    ).stdout
    # A partial clone may lack the blobs. Its prerequisites are then reported as not found.
    arguments = ("diff-tree", "--stdin", "--patch", "--full-index")
    return repository.run_command(*arguments, input_bytes=commits, check=False).stdout


def _remove_present_ids(patch_ids: list[str], diffs: bytes) -> list[str]:
    output = process.run_command(
        ["git", "patch-id", "--stable"], env=NO_GIT_CONFIG, input_bytes=diffs
    ).text
    present_ids = {line.split()[0] for line in output.splitlines()}
    return [patch_id for patch_id in patch_ids if patch_id not in present_ids]
