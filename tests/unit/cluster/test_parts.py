"""Unit tests of the cluster modules that open no connection."""

import shutil
import sys
import threading
from contextlib import ExitStack

import msgspec
import pytest
from distributed.config import dask  # with the defaults of distributed

from kxlab import output, process, rootfs
from kxlab.cache import Cache
from kxlab.cluster import access, log_receiver
from kxlab.cluster.artifact_transfer import ArtifactClient, ArtifactServer
from kxlab.cluster.messages import ArtifactRequest, RunManifest, WorkerCapability
from kxlab.cluster.placement import AFFINITY_TIMEOUT, WorkerCandidate, select_worker
from kxlab.config.architecture import get_arch
from kxlab.context.host_resources import open_host_resources
from kxlab.context.job import Job
from kxlab.errors import HostError, InputError
from kxlab.model.policy import Policy
from kxlab.model.spec import TargetSpec
from kxlab.pipeline import target_matrix
from kxlab.pipeline.executor import map_jobs
from kxlab.pipeline.planner import select_sources
from kxlab.pipeline.request import Request
from support import mini


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        ("tls://build.example.org:8786", "tls://build.example.org:8786"),
        (" TLS://Build.example.org:8786/\n", "tls://build.example.org:8786"),
        ("127.0.0.1:8786", "tcp://127.0.0.1:8786"),
        ("tcp://localhost:1", "tcp://localhost:1"),
        ("tcp://[::1]:8786", "tcp://[::1]:8786"),
    ],
)
def test_tls_and_loopback_addresses_are_normalized(address, expected):
    assert access.normalize_address(address) == expected


@pytest.mark.parametrize(
    "host", ["192.0.2.1", "0.0.0.0", "[::]", "build.example.org", "127.0.0.1.example.org"]
)
@pytest.mark.parametrize("scheme", ["", "tcp://"])
def test_an_unencrypted_address_must_be_loopback(scheme, host):
    with pytest.raises(InputError, match="not encrypted"):
        access.normalize_address(f"{scheme}{host}:8786")


@pytest.mark.parametrize(
    "text",
    [
        "localhost",
        "tls://:1",
        "tls://localhost:port",
        "ws://localhost:1",
        "tcp://example.org:1@localhost:1",
        "tls://a/tcp://example.org:1",
        "tls://[:1",
    ],
)
def test_a_malformed_address_is_rejected(text):
    with pytest.raises(InputError, match="not the address"):
        access.normalize_address(text)


def test_tls_needs_certificates_that_load(tmp_path):
    unset_config = {"distributed.comm.tls.ca-file": None}
    with dask.config.set(unset_config), pytest.raises(InputError, match="needs certificates"):
        access.validate_scheduler("tls://127.0.0.1:1")
    missing_files = {
        f"distributed.comm.tls.{key}": str(tmp_path / "no") for key in ("ca-file", "client.cert")
    }
    with dask.config.set(missing_files), pytest.raises(InputError, match="cannot load"):
        access.validate_scheduler("tls://127.0.0.1:1")


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(HostError) as raised:
        access.validate_scheduler("tcp://127.0.0.1:1")
    assert "kxlab[dask]" in raised.value.hint


SPEC = TargetSpec("arm64")
TARGET_ID = SPEC.id
INVALID_LOG_PATHS = [
    "../x",
    "/x",
    f"{TARGET_ID}/../../x",
    f"{TARGET_ID}-/../../x",
    TARGET_ID,
    f"{TARGET_ID}/",
    f"{TARGET_ID}/\0",
    "result.json/x",
]


@pytest.mark.parametrize("path", [*INVALID_LOG_PATHS, "x86_64-gcc-lean/x", f"{TARGET_ID}-2/x"])
def test_a_log_path_outside_the_target_directories_is_rejected(tmp_path, path):
    with pytest.raises(HostError, match=f"not {TARGET_ID}'s"):
        log_receiver.LogReceiver(
            SPEC, [TARGET_ID, f"{TARGET_ID}-2"], tmp_path / "a/b"
        ).append_chunk(path, b"x")
    assert not list(tmp_path.iterdir())


def test_logs_replace_those_of_an_earlier_run(tmp_path):
    output.write_file(tmp_path / "out", f"{TARGET_ID}-patch1/old.log", b"old")
    receiver = log_receiver.LogReceiver(SPEC, [TARGET_ID], tmp_path / "staging")
    for path, data in (("/a.log", b"one "), ("-patch1/b.log", b""), ("/a.log", b"two")):
        receiver.append_chunk(TARGET_ID + path, data)
    receiver.commit_logs(tmp_path / "out")
    assert {
        str(file.relative_to(tmp_path)): file.read_text() for file in tmp_path.rglob("*.log")
    } == {
        f"out/{TARGET_ID}/a.log": "one two",
        f"out/{TARGET_ID}-patch1/b.log": "",
    }


def test_logs_have_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(log_receiver, "MAX_RECEIVED_BYTES", 8192)
    receiver = log_receiver.LogReceiver(SPEC, [TARGET_ID], tmp_path)
    receiver.append_chunk(f"{TARGET_ID}/a", b"x" * 8192)
    with pytest.raises(HostError, match="more than"):
        receiver.append_chunk(f"{TARGET_ID}/b", b"")


def test_select_worker_prefers_cached_builds_free_slots_and_no_failures():
    cold, warm, hot = (
        WorkerCandidate(str(cache_score), WorkerCapability(cache_score), 0, 1)
        for cache_score in range(3)
    )
    busy = WorkerCandidate("busy", WorkerCapability(2), 1, 1)
    assert select_worker([cold, warm, hot], 0) == hot.address
    assert select_worker([cold, busy], 0) is None
    assert select_worker([cold, busy], AFFINITY_TIMEOUT) == cold.address
    assert select_worker([cold, WorkerCandidate("wide", WorkerCapability(), 1, 8)], 0) == "wide"
    failed = WorkerCandidate("failed", WorkerCapability(2), 0, 1, has_failed=True)
    assert (select_worker([failed, cold], 0), select_worker([failed], 0)) == (
        cold.address,
        "failed",
    )


@pytest.fixture
def prepare_transfer(tmp_path):
    """Yield a factory of (Job, ArtifactServer, RunManifest, ArtifactClient), with two caches."""
    tree = mini.create_repository(tmp_path / "linux", {"Documentation/größe.rst": "Size\n"})
    (tree / "link").symlink_to("README")
    (tree / "scripts/kconfig.sh").chmod(0o755)
    mini.commit_changes(tree)
    mini.edit_files(
        tree, {"kernel/core.c": mini.CORE_SOURCE + "int more;\n", "drivers/extra.c": None}
    )

    def create_endpoints(**options):
        request = Request(tree=str(tree), base="HEAD", **options)
        client_host, worker_host = (
            stack.enter_context(open_host_resources(stack.enter_context(Cache(tmp_path / name))))
            for name in ("client", "worker")
        )
        selection, settings = select_sources(request, client_host)
        job = Job(
            TargetSpec("x86_64"),
            selection.sources,
            (),
            target_matrix.create_job_options(request, settings),
        )
        server = ArtifactServer(
            client_host, stack.enter_context(client_host.cache.create_scratch_directory())
        )
        server.register_jobs([job], Policy(), 0)
        manifest = msgspec.msgpack.decode(
            server.get_artifact(ArtifactRequest("order")).read_bytes(), type=RunManifest
        )
        return (
            job,
            server,
            manifest,
            ArtifactClient(
                worker_host,
                lambda artifact_request, path: shutil.copy(
                    server.get_artifact(artifact_request), path
                ),
            ),
        )

    with ExitStack() as stack:
        yield create_endpoints


def test_sources_are_transferred_completely_and_once(prepare_transfer):
    job, server, manifest, client = prepare_transfer()
    received_job = client.resolve_job(manifest, 0)
    assert received_job == job
    assert (
        client.host.source_store.read_bytes(received_job.sources.base, "link")
        == b"A miniature kernel.\n"
    )
    assert ArtifactClient(client.host, fetch_artifact=None).resolve_job(manifest, 0) == job
    with pytest.raises(HostError, match="no part of this run"):
        server.get_artifact(ArtifactRequest("snapshot", "../../etc"))


def test_a_snapshot_that_does_not_match_its_key_is_rejected(prepare_transfer):
    job, server, manifest, client = prepare_transfer()
    readme = server.host.source_store.get_view(job.sources.base) / "README"
    readme.write_text(readme.read_text().upper())
    for _ in range(2):
        with pytest.raises(HostError, match="does not match its key"):
            client.resolve_job(manifest, 0)


def test_a_rootfs_is_transferred_and_verified_by_content(prepare_transfer, tmp_path):
    directory = mini.edit_files(tmp_path / "root-x86_64", {"etc/motd": "Hello\n"})
    job, server, manifest, client = prepare_transfer(rootfs=str(tmp_path / "root-{arch}"))
    arch = get_arch("x86_64")
    expected = rootfs.prepare_rootfs(
        job.options.root, arch, server.host.cache, server.host.job_server
    )
    shutil.rmtree(directory)

    def fetch_truncated(request, path):
        data = server.get_artifact(request).read_bytes()
        path.write_bytes(data[:-1] if request.kind == "root" else data)

    with pytest.raises(HostError, match="received root does not match"):
        ArtifactClient(client.host, fetch_truncated).resolve_job(manifest, 0)
    root = rootfs.prepare_rootfs(
        client.resolve_job(manifest, 0).options.root,
        arch,
        client.host.cache,
        client.host.job_server,
    )
    assert root.key == expected.key
    assert b"Hello" in root.cpio.read_bytes()


def test_a_buildroot_directory_is_transferred_without_its_output(prepare_transfer, tmp_path):
    sources = {"Makefile": "all:\n", "package/pkg-generic.mk": "", "@odd": ""}
    directory = mini.edit_files(tmp_path / "buildroot", sources | {"output/big": "", "dl/big": ""})
    _, _, manifest, client = prepare_transfer(rootfs="buildroot", buildroot=str(directory))
    received_directory = tmp_path / client.resolve_job(manifest, 0).options.root.buildroot
    assert received_directory.is_relative_to(tmp_path / "worker")
    assert {
        str(file.relative_to(received_directory))
        for file in received_directory.rglob("*")
        if file.is_file()
    } == sources.keys()


def test_processes_can_be_spawned_after_a_run_is_cancelled():
    started, exit_statuses = threading.Event(), []

    def run_job(name):
        if name == "failing":
            started.wait()
            raise HostError("the first job failed")
        try:
            with process.spawn_process(["sleep", "3600"]) as child:
                started.set()
                child.wait()
        except process.RunCancelled:
            exit_statuses.append(child.returncode)

    with pytest.raises(HostError, match="the first job"):
        map_jobs(run_job, ["failing", "sleeping"])
    assert exit_statuses == [-9]
    assert process.run_command(["echo", "again"]).text == "again\n"
