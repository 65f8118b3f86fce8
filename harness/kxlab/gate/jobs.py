"""The gate's CI jobs: running one shard, and merging the shards into a verdict."""

import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path

from msgspec.structs import replace

from kxlab import output
from kxlab.cache import Cache
from kxlab.config.architecture import get_arch
from kxlab.errors import KxlabError
from kxlab.gate import (
    annotations,
    cache_archives,
    cache_warming,
    github,
    github_acceptance,
    gitlab_acceptance,
    plan,
    shards,
)
from kxlab.gate.acceptance import Acceptances
from kxlab.gate.checkout import Checkout
from kxlab.gate.comment import PULL_REQUEST_FILE_PREFIX
from kxlab.model.events import EventHandler
from kxlab.model.result import Result, Verdict, encode_result
from kxlab.pipeline.request import Request
from kxlab.pipeline.run import plan_run
from kxlab.report import html, junit, markdown

_REPORT_RENDERERS = frozendict(
    {
        "report.md": markdown.render_report,
        "report.html": html.render_report,
        "report.xml": junit.render_report,
    }
)


def accept_shard_directory(output_directory: Path, shard: str) -> None:
    """Remove the shard's earlier verdict, before anything else can fail."""
    _accept_existing_directory(_get_shard_directory(output_directory, shard))


def accept_merge_directory(output_directory: Path, shard_paths: Sequence[Path]) -> None:
    """Remove the earlier verdict from `output_directory`, before anything else can fail."""
    shards.check_not_inside_shard(shard_paths, output_directory)
    _accept_existing_directory(output_directory)
    output.check_replaceable(output_directory, _REPORT_RENDERERS)


def _accept_existing_directory(directory: Path) -> None:
    if directory.exists():
        output.lock_directory(directory)
        output.remove_verdict(directory)


def _get_shard_directory(output_directory: Path, shard: str) -> Path:
    return output_directory / (get_arch(shard).name if shard else "all")


def run_shard(
    checkout: Checkout,
    request: Request,
    output_directory: Path,
    show_progress: Callable[[Cache], AbstractContextManager[EventHandler]],
    trim_cache: bool,
) -> Result | None:
    """Run `request.shard` in a subdirectory of `output_directory`.

    Return None if the shard has no target, which a fixed CI matrix allows.
    """
    request = replace(request, out=str(_get_shard_directory(output_directory, request.shard)))
    with Cache() as cache:
        archives = cache_archives.RestoredArchives(cache, checkout)
        if not plan.list_shard_targets(plan.get_plan(checkout, request), request.shard):
            return None
        with show_progress(cache) as event_handler, plan_run(request, cache, event_handler) as run:
            for source in archives.built_sources:
                run.runner.host.builder.register_source(source)
            result = run.save_result(run.execute_jobs())
            if request.base == request.head:
                cache_warming.warm_cache(checkout, run)
        saved_paths = archives.select_entries(run) if trim_cache else None
    if saved_paths is not None:
        cache_archives.remove_other_entries(saved_paths)
    return result


def evaluate_shards(shards_directory: Path, output_directory: Path, plan_path: str = "") -> Result:
    """Merge the shards in `shards_directory`, applying the acceptances of maintainers."""
    shard_paths = shards.list_subdirectories(shards_directory)
    accept_merge_directory(output_directory, shard_paths)
    event = github.read_event()
    acceptances = _read_acceptances(event)
    result = shards.collect_shards(shard_paths, output_directory, plan_path, acceptances)
    if result.verdict is not Verdict.PASS:
        notes = (*acceptances.notes, *result.change.notes)
        result = replace(result, change=replace(result.change, notes=notes))
    if pull_request := event.pull_request:
        output.write_file(
            output_directory,
            f"{PULL_REQUEST_FILE_PREFIX}-{pull_request.number}",
            f"{pull_request.head.sha}\n".encode(),
        )
    write_reports(result, output_directory)
    github.add_summary(markdown.render_report(result, limit=github.SUMMARY_LIMIT))
    github.set_outputs({"verdict": result.verdict})
    annotations.print_annotations(result, pull_request)
    return result


def _read_acceptances(event: github.WebhookEvent) -> Acceptances:
    try:
        if os.environ.get("CI_MERGE_REQUEST_IID"):
            return gitlab_acceptance.read_acceptances()
        if pull_request := github.find_pull_request(event):
            return github_acceptance.read_acceptances(pull_request)
    except KxlabError as error:
        return Acceptances(notes=(f"No acceptance counts, because none could be checked: {error}",))
    return Acceptances()


def write_reports(result: Result, output_directory: Path) -> None:
    """Write the reports and the result, or none of them."""
    try:
        for name, render in _REPORT_RENDERERS.items():
            output.write_file(output_directory, name, render(result).encode())
        output.write_file(output_directory, output.RESULT_NAME, encode_result(result))
    except BaseException:
        output.remove_verdict(output_directory)
        raise
