"""Failures on a real cluster that are detected only after a timeout."""

import pytest

from support import cluster as dask_cluster
from support import mini

SHORT_TIMEOUT_ENV = {"KXLAB_CLUSTER_PATIENCE": "8"}


@pytest.fixture
def cluster(tmp_path):
    with dask_cluster.start_cluster(tmp_path) as running_cluster:
        yield running_cluster


@pytest.fixture
def paused_run(cluster, tmp_path):
    """A client process, and the worker that is blocked in the build of its only target."""
    tree = mini.edit_files(mini.create_repository(tmp_path / "linux"), dask_cluster.PAUSE_BUILD)
    worker = cluster.start_worker("first")
    client = cluster.start_run("--tree", tree, "--base", "HEAD", env=SHORT_TIMEOUT_ENV)
    dask_cluster.wait_until(lambda: dask_cluster.find_paused_builds(worker))
    return client, worker


@pytest.mark.parametrize("method_name", ["kill", "suspend"])
def test_a_lost_scheduler_is_unjudged_and_ends_the_builds(cluster, paused_run, method_name):
    client, worker = paused_run
    descendants = worker.children(recursive=True)
    getattr(cluster.scheduler, method_name)()
    status, result = cluster.wait_for_run(client)
    assert status == 3
    assert (
        result.targets[0]
        .missing_result_messages[0]
        .startswith(f"lost the scheduler {cluster.address}")
    )
    assert dask_cluster.wait_for_exit(descendants)


def test_a_killed_client_ends_the_builds(paused_run):
    client, worker = paused_run
    descendants = worker.children(recursive=True)
    client.kill()
    assert dask_cluster.wait_for_exit(descendants)
    assert worker.poll() is None


def test_losing_the_only_worker_is_unjudged(cluster, paused_run):
    client, worker = paused_run
    worker.kill()
    status, result = cluster.wait_for_run(client)
    assert status == 3
    assert "worker first: lost" in result.targets[0].missing_result_messages[0]


def test_a_suspended_workers_target_is_reassigned_to_a_new_worker(cluster, paused_run, tmp_path):
    client, worker = paused_run
    late_worker = cluster.start_worker("late")
    worker.suspend()
    dask_cluster.resume_builds(late_worker, client)
    assert cluster.wait_for_run(client)[1].targets[0].verdict == "pass"
    assert (tmp_path / "client/out/x86_64-gcc-mini/worker.txt").read_text() == "late\n"
    assert "worker first: lost: timed out after 8 s" in cluster.read_log("client")


def test_a_target_whose_agent_keeps_dying_reaches_the_retry_limit(cluster, paused_run):
    client, worker = paused_run
    for _ in range(3):
        dask_cluster.wait_until(lambda: dask_cluster.find_paused_builds(worker))
        descendants = worker.children(recursive=True)
        for agent in worker.children():
            agent.kill()
        assert dask_cluster.wait_for_exit(descendants)
    status, result = cluster.wait_for_run(client)
    assert status == 3
    assert "tried 3 times" in result.targets[0].missing_result_messages[0]
