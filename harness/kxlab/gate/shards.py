"""Reads result directories from other jobs. They are untrusted, so no symlink is followed."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from kxlab import output
from kxlab.errors import InputError
from kxlab.evaluation.acceptance import accept_base_failures
from kxlab.evaluation.shard_merge import merge_shards
from kxlab.gate.acceptance import Acceptances
from kxlab.model.findings import RUN, MissingResult, create_missing_result
from kxlab.model.result import Result, load_result
from kxlab.pipeline.plan_file import read_plan

MAX_RESULT_BYTES = 64 << 20


def read_shard_result(directory: Path) -> Result:
    file = directory / "result.json"
    if file.is_symlink() or not file.is_file():
        raise InputError(f"{directory} has no result.json")
    if file.stat().st_size > MAX_RESULT_BYTES:
        raise InputError(f"{file} is larger than {MAX_RESULT_BYTES >> 20} MiB")
    try:
        result = load_result(file)
    except (UnicodeError, RecursionError) as error:
        raise InputError(f"{file} is not a kxlab result: {error}") from error
    if result.provisional or any(target.provisional for target in result.targets):
        raise InputError(f"{file} is provisional: run that shard without --quick")
    return result


def list_subdirectories(directory: Path) -> list[Path]:
    """Return the subdirectories of `directory`, excluding symlinks. It need not exist."""
    return sorted(path for path in directory.glob("*") if path.is_dir() and not path.is_symlink())


def check_not_inside_shard(paths: Sequence[Path], output_directory: Path) -> None:
    """Raise InputError if `output_directory` is inside one of the shards in `paths`."""
    for directory in map(_get_shard_directory, paths):
        if output_directory.resolve().is_relative_to(directory.resolve()):
            raise InputError(f"--out is inside the shard {directory}", "Name another directory.")


def collect_shards(
    paths: Sequence[Path],
    output_directory: Path,
    plan_path: str = "",
    acceptances: Acceptances | None = None,
) -> Result:
    """Merge the shards at `paths`, and copy their logs to `output_directory`.

    Each path is a shard's directory or its result.json. The gate gives `acceptances`, and then a
    failure that base has too is accepted as well.
    """
    results: dict[str, Result] = {}
    missing_results: list[MissingResult] = []
    for directory in map(_get_shard_directory, paths):
        try:
            results[str(directory)] = read_shard_result(directory)
        except InputError as error:
            missing_results.append(
                create_missing_result(RUN, f"shard:{directory.name}", str(error))
            )
    if plan_path:
        missing_results += _find_missing_results(Path(plan_path), results.values())
    if acceptances:
        targets = (target for result in results.values() for target in result.targets)
        reasons = acceptances.reasons | accept_base_failures(targets)
        result = merge_shards(results, missing_results, acceptances.growth_reason, reasons)
    else:
        result = merge_shards(results, missing_results)
    _copy_logs([Path(name) for name in results], output_directory)
    return result


def _find_missing_results(plan_path: Path, results: Collection[Result]) -> Iterator[MissingResult]:
    """The planned results absent from `results`, except those `merge_shards` reports."""
    try:
        plan = read_plan(plan_path)
    except InputError as error:
        yield create_missing_result(RUN, "plan", str(error))
        return
    targets = {target.id: target for result in results for target in result.targets}
    for planned in plan.targets:
        target_id = planned.spec.id
        if target := targets.get(target_id):
            for name in planned.checks:
                if name not in target.checks:
                    message = f"{target_id} has no result of the check {name}"
                    yield create_missing_result(RUN, f"{target_id}:{name}", message)
        elif not any(target_id in result.planned for result in results):
            yield create_missing_result(RUN, f"shard:{target_id}", f"{target_id} has no result")


def _get_shard_directory(path: Path) -> Path:
    return path.parent if path.name == "result.json" else path


def _copy_logs(shards: Sequence[Path], output_directory: Path) -> None:
    """Copy only subdirectories: a shard's reports could be mistaken for the merged reports."""
    log_directories = [directory for shard in shards for directory in list_subdirectories(shard)]
    names = {directory.name for directory in log_directories}
    output.check_replaceable(output_directory, names)
    output.create_directory(output_directory)
    for name in names:
        output.remove_logs(output_directory, name)
    for directory in log_directories:
        output.copy_logs(output_directory, directory.name, directory)
