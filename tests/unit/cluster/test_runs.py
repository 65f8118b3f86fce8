"""End-to-end runs on a real cluster. Tests that wait for a timeout are in tests/long."""

import os
import shutil
import signal
import socket
from pathlib import Path

import pytest

import kxlab
from support import cluster as cluster_support
from support import mini

TWO_TARGET_SETTINGS = {"kxlab.toml": mini.format_settings("x86_64", "arm64")}
GROWTH = {"kernel/core.c": mini.CORE_SOURCE + mini.define_array("more", 4096)}
HARMLESS = {"kernel/core.c": mini.CORE_SOURCE.replace("SLICE", "SLICE + 1")}


@pytest.fixture
def cluster(tmp_path):
    with cluster_support.start_cluster(tmp_path) as dask_cluster:
        yield dask_cluster


def prepare_change(tmp_path, changes, base_changes=None):
    tree = mini.create_repository(tmp_path / "linux", base_changes)
    mini.edit_files(tree, changes)
    return "--tree", tree, "--base", "HEAD"


def read_worker_names(output_directory):
    return {
        file.parent.name: file.read_text().strip() for file in output_directory.glob("*/worker.txt")
    }


def test_the_target_of_a_killed_worker_is_reassigned_and_matches_the_local_result(
    cluster, tmp_path
):
    options = prepare_change(tmp_path, GROWTH | cluster_support.PAUSE_BUILD, TWO_TARGET_SETTINGS)
    killed_worker, surviving_worker = (
        cluster.start_worker("killed"),
        cluster.start_worker("survivor"),
    )
    client = cluster.start_run(*options)
    cluster_support.wait_until(
        lambda: (
            cluster_support.find_paused_builds(killed_worker)
            and cluster_support.find_paused_builds(surviving_worker)
        )
    )
    orphans = killed_worker.children(recursive=True)
    killed_worker.kill()
    assert cluster_support.wait_for_exit(orphans)
    cluster_support.resume_builds(surviving_worker, client)
    status, result = cluster.wait_for_run(client)

    local = cluster.start_local_run("local", *options)
    cluster_support.resume_builds(local, local)
    expected_status, expected = cluster.wait_for_run(local, "local")

    assert status == expected_status == 1
    assert [[finding.kind for finding in target.findings][:1] for target in result.targets] == [
        ["size"]
    ] * 2
    assert cluster_support.normalize_result(result) == cluster_support.normalize_result(expected)
    output_directory, names = tmp_path / "client/out", ("x86_64-gcc-mini", "arm64-gcc-mini")
    assert read_worker_names(output_directory) == dict.fromkeys(names, "survivor")
    assert cluster_support.list_log_files(output_directory) == cluster_support.list_log_files(
        tmp_path / "local/out"
    ) | {f"{name}/worker.txt" for name in names}
    config = "arm64-gcc-mini/base.config"
    assert (output_directory / config).read_text() == (tmp_path / "local/out" / config).read_text()
    assert "worker killed: lost" in cluster.read_log("client")
    assert "arm64-gcc-mini: building patched" in cluster.read_log("client")
    assert not (tmp_path / "client/cache/v1/builds").exists()
    assert cluster_support.wait_until(lambda: not surviving_worker.children())


def test_targets_are_assigned_to_the_worker_that_caches_their_base(cluster, tmp_path):
    options = prepare_change(tmp_path, HARMLESS, TWO_TARGET_SETTINGS)
    cluster.start_worker("one"), cluster.start_worker("two")
    first = cluster.run_change(*options)
    assignments = read_worker_names(tmp_path / "out")
    assert (first.status, sorted(assignments.values())) == (0, ["one", "two"])
    assert "is sent a snapshot" in first.stderr

    # With the targets in the other order, round-robin assignment would swap them.
    mini.edit_files(tmp_path / "linux", {"kxlab.toml": mini.format_settings("arm64", "x86_64")})
    mini.run_git(tmp_path / "linux", "commit", "-qm", "Reorder the targets", "kxlab.toml")
    second = cluster.run_change(*options)
    assert (second.status, read_worker_names(tmp_path / "out")) == (0, assignments)
    assert "snapshot" not in second.stderr


def test_each_patch_matches_the_local_patch_results(cluster, tmp_path):
    tree = mini.create_repository(tmp_path / "linux")
    mini.commit_changes(tree, {"kernel/core.c": mini.CORE_SOURCE + "int broken = ;\n"}, "Break it")
    mini.commit_changes(tree, HARMLESS, "Fix it")
    options = "--tree", tree, "--base", "HEAD~2", "--each-patch"
    cluster.start_worker("one")
    run = cluster.run_change(*options)
    (tmp_path / "local").mkdir()
    local = mini.run_change(tmp_path / "local", *options)
    assert (run.status, cluster_support.normalize_result(run.result)) == (
        1,
        cluster_support.normalize_result(local.result),
    )
    finding = run.result.targets[0].findings[0]
    assert "Break it" in finding.message
    assert "error" in (tmp_path / "out" / finding.log.path).read_text()


def test_object_targets_run_on_a_worker_and_match_the_local_result(cluster, tmp_path):
    source = '_Static_assert(sizeof(long) == 8, "a 32-bit break");\n'
    settings = {"kxlab.toml": mini.format_settings("x86_64", allmodconfig=True)}
    options = prepare_change(tmp_path, {"drivers/extra.c": source}, settings)
    cluster.start_worker("one")
    run = cluster.run_change(*options)
    assert {target.id: target.verdict for target in run.result.targets} == {
        "x86_64-gcc-mini": "unaffected",
        "x86_64-gcc-objects": "pass",
        "x86_64-clang-objects": "pass",
        "i386-gcc-objects": "fail",
    }
    assert read_worker_names(tmp_path / "out") == dict.fromkeys(run.result.planned, "one")
    (tmp_path / "local").mkdir()
    local = mini.run_change(tmp_path / "local", *options)
    assert (run.status, cluster_support.normalize_result(run.result)) == (
        1,
        cluster_support.normalize_result(local.result),
    )


def test_incompatible_workers_are_reported_and_get_no_target(cluster, tmp_path):
    options = prepare_change(tmp_path, HARMLESS)
    modified_package = tmp_path / "other/kxlab"
    shutil.copytree(Path(kxlab.__file__).parent, modified_package)
    with (modified_package / "evaluation/verdict.py").open("a") as file:
        file.write("# Not the client's.\n")
    cluster.start_worker("stale", {"PYTHONPATH": str(modified_package.parent)})
    cluster.start_worker("bare", {"KXLAB_X86_64_CROSS_COMPILE": "absent-"})
    run = cluster.run_change(*options)
    [message] = run.result.targets[0].missing_result_messages
    assert (run.status, run.result.verdict) == (3, "unjudged")
    assert "worker stale: refused: its kxlab differs from this one in its code" in message
    assert "worker bare: absent-as is not installed" in message

    # The same code at another path, in the layout of a wheel. The client needs no compiler.
    shutil.copytree(Path(kxlab.__file__).parent, tmp_path / "same/kxlab")
    cluster.start_worker("fit", {"PYTHONPATH": str(tmp_path / "same")})
    run = cluster.run_change(*options, env={"KXLAB_X86_64_CROSS_COMPILE": "absent-"})
    assert (run.status, read_worker_names(tmp_path / "out")) == (0, {"x86_64-gcc-mini": "fit"})
    assert "worker stale: refused" in run.stderr


def test_an_interrupted_run_leaves_the_worker_idle_and_reusable(cluster, tmp_path):
    options = prepare_change(tmp_path, cluster_support.PAUSE_BUILD)
    worker = cluster.start_worker("one")
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        # The timeout exceeds the test's, so only the client's close message stops the agent.
        client = cluster.start_run(*options, env={"KXLAB_CLUSTER_PATIENCE": "3600"})
        cluster_support.wait_until(lambda: cluster_support.find_paused_builds(worker))
        descendants = worker.children(recursive=True)
        client.send_signal(signal_number)
        assert client.wait(120) == 128 + signal_number
        assert cluster_support.wait_for_exit(descendants)
        assert "Traceback" not in cluster.read_log("client")
        assert not (tmp_path / "client/out/result.json").exists()
    assert not os.listdir(tmp_path / "one/cache/v1/tmp")
    mini.edit_files(tmp_path / "linux", {"kernel/Makefile": mini.KERNEL_MAKEFILE} | HARMLESS)
    assert cluster.run_change(*options).status == 0


def test_no_workers_is_unjudged_and_no_scheduler_an_error(cluster, tmp_path):
    options, short_timeout_env = prepare_change(tmp_path, HARMLESS), {"KXLAB_CLUSTER_PATIENCE": "3"}
    run = cluster.run_change(*options, env=short_timeout_env)
    assert (run.status, run.result.targets[0].missing_result_messages) == (
        3,
        ("the cluster had no worker for 3 s",),
    )

    untrusted_run = cluster.run_change(
        *options, env=short_timeout_env | cluster_support.create_tls_settings(tmp_path / "stranger")
    )
    assert (untrusted_run.status, untrusted_run.result) == (3, None)
    assert "certificate verify failed" in untrusted_run.stderr

    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        cluster.address = f"tls://127.0.0.1:{unlistening_socket.getsockname()[1]}"
        run = cluster.run_change(*options, env=short_timeout_env)
    assert (run.status, run.result) == (3, None)
    assert f"cannot connect to the scheduler {cluster.address}" in run.stderr
