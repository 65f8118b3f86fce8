"""A correct kernel never fails a boot, regardless of CPU load.

KXLAB_SOAK_BOOTS sets the boot count per architecture. Boots alternate between a run's plans.
"""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial

import pytest

from kxlab.analysis import boot_comparison, hooks
from kxlab.analysis.execution_trace import ExecutionTrace
from kxlab.analysis.symbols import KernelSymbols
from kxlab.cache import Cache
from kxlab.context.host_resources import open_host_resources
from kxlab.guest.session import BUILTIN_ROOTFS, GuestRunner
from kxlab.model.base import Outcome, Sides
from kxlab.model.measures import HookStatus
from kxlab.model.spec import TargetSpec
from kxlab.pipeline.planner import select_sources
from kxlab.pipeline.request import Request
from kxlab.process import JobServer
from kxlab.source.resolution import DISTRIBUTION_TARBALL
from kxlab.workloads import smoke
from support.kernels import DEFAULT_ARCHES

BOOT_COUNT = int(os.environ.get("KXLAB_SOAK_BOOTS") or 200)
CONCURRENCY = 2 * os.process_cpu_count() + 1


def find_boot_failures(artifacts, kernel, reference_boots, source_store):
    """Return the failure messages for `artifacts`, with `reference_boots` as the base side."""
    failures = boot_comparison.compare_boots(
        Sides(tuple(r.boot for r in reference_boots), (artifacts.boot,)), ()
    )
    messages = [failure.finding.message for failure in failures]
    if messages or artifacts.boot.outcome is not Outcome.PASS:
        return messages or [str(artifacts.boot.outcome)]
    patched_boots = [
        artifacts if other.boot.name == artifacts.boot.name else other for other in reference_boots
    ]
    symbols = KernelSymbols(kernel)
    verified_hooks = hooks.verify_hooks(
        Sides(ExecutionTrace(symbols, reference_boots), ExecutionTrace(symbols, patched_boots)),
        (),
        source_store,
    )
    return [
        f"{hook.name}: {hook.evidence.patched.message}"
        for hook in verified_hooks
        if hook.evidence.patched.status in (HookStatus.FAILED, HookStatus.UNSEEN)
    ]


def run_boot(attempt, *, kernel, references, source_store, job_server, directory):
    """Boot once and return a line per failure. Only the log of a failed boot is retained."""
    plans, reference_boots = zip(*references, strict=True)
    plan = plans[attempt % len(plans)]
    with Cache(directory / "cache") as cache, ExitStack() as exit_stack:
        artifacts = GuestRunner(cache, job_server, exit_stack).run_plan(
            kernel, plan, BUILTIN_ROOTFS, attempt=attempt
        )
        log_path = directory / f"{attempt}-{plan.name}.log"
        lines = [
            f"{log_path}: {message}"
            for message in find_boot_failures(artifacts, kernel, reference_boots, source_store)
        ]
        if lines:
            shutil.copyfile(artifacts.log_path, log_path)
            print(*lines, sep="\n", flush=True)
        cache.discard_entry(artifacts.directory)
    return lines


@pytest.mark.parametrize("arch", DEFAULT_ARCHES)
def test_a_good_kernel_never_fails_a_boot(arch, tmp_path, capsys):
    request = Request(tree=str(DISTRIBUTION_TARBALL), arch=(arch,))
    with (
        Cache() as cache,
        open_host_resources(cache) as host,
        closing(JobServer(CONCURRENCY)) as job_server,
    ):
        source = select_sources(request, host)[0].sources.base
        kernel = host.builder.build_kernel(
            host.create_build_configuration(TargetSpec(arch), source), source, lambda _: None
        )
        plans = smoke.create_core_plans(kernel, append="")
        references = [(plan, host.guest_runner.run_plan(kernel, plan)) for plan in plans]
        assert all(artifacts.boot.outcome is Outcome.PASS for _, artifacts in references)
        run_attempt = partial(
            run_boot,
            kernel=kernel,
            references=references,
            source_store=host.source_store,
            job_server=job_server,
            directory=tmp_path,
        )
        with capsys.disabled(), ThreadPoolExecutor(CONCURRENCY) as pool:
            boot_results = list(pool.map(run_attempt, range(BOOT_COUNT)))
            failed_boots = list(filter(None, boot_results))
            plan_names = ", ".join(plan.name for plan in plans)
            summary = f"{len(boot_results)} boots ({plan_names}), {CONCURRENCY} in parallel"
            print(f"\n{arch}: {len(failed_boots)} failed of {summary}")
    assert boot_results
    assert failed_boots == []
