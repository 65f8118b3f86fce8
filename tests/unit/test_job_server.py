"""Long builds that hold every job slot starve no other task."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from kxlab.process import JobServer, Priority

TIMEOUT_SECONDS = 30


@pytest.mark.parametrize("priority", [Priority.LOW, Priority.NORMAL])
def test_a_short_make_runs_beside_a_bulk_make_and_another_bulk_make_waits(priority):
    started = {Priority.BULK: threading.Event(), priority: threading.Event()}

    def run_make(make_priority):
        with job_server.acquire_slot(for_make=True, priority=make_priority):
            started[make_priority].set()

    with closing(JobServer(1)) as job_server, ThreadPoolExecutor(2) as pool:
        with job_server.acquire_slot(for_make=True, priority=Priority.BULK):
            futures = [pool.submit(run_make, each) for each in started]
            assert started[priority].wait(TIMEOUT_SECONDS)
            assert not started[Priority.BULK].is_set()
        for future in futures:
            future.result(TIMEOUT_SECONDS)
        assert started[Priority.BULK].is_set()
