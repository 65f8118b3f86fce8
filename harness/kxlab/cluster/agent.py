"""One run's process on a worker. Its standard input is a socket to the relay."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from queue import Queue, SimpleQueue
from typing import NoReturn

import msgspec

from kxlab import output, process
from kxlab.cache import Cache, get_max_size_bytes, walk_directory
from kxlab.cluster import messages as m
from kxlab.cluster.artifact_transfer import ArtifactClient
from kxlab.context.host_resources import HostResources, open_host_resources
from kxlab.context.job import Job
from kxlab.errors import HostError, format_error
from kxlab.model.events import EarlyErrorEvent, Event, ProgressEvent
from kxlab.pipeline import executor, store
from kxlab.pipeline.target_runner import TargetRunner


class ClientConnection:
    """The agent's thread-safe connection to the client."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._send_lock, self._fetch_lock = threading.Lock(), threading.Lock()
        self._chunks: Queue[bytes | None] = Queue(4)
        self.start_requests: SimpleQueue[int | None] = SimpleQueue()  # None ends the run
        threading.Thread(target=self._receive_messages, daemon=True).start()

    def _receive_messages(self) -> None:
        try:
            with suppress(EOFError, OSError):
                while True:
                    match m.decode_to_agent(self._connection.recv_bytes()):
                        case m.StartMessage(index):
                            self.start_requests.put(index)
                        case m.Chunk(data):
                            self._chunks.put(data)
        finally:
            self.start_requests.put(None)
            while True:  # unblocks every later fetch_artifact call
                self._chunks.put(None)

    def send_message(self, message: m.ToClient) -> None:
        data = m.encode_message(message)
        # The job would record an OSError as a missing result, and continue.
        try:
            with self._send_lock:
                self._connection.send_bytes(data)
        except OSError:
            raise process.RunCancelled from None

    def fetch_artifact(self, request: m.ArtifactRequest, path: Path) -> None:
        with self._fetch_lock:
            self.send_message(request)
            chunks = iter(self._read_chunk, b"")
            try:
                with path.open("wb") as file:
                    file.writelines(chunks)
            finally:
                for _ in chunks:  # unread chunks would corrupt the next artifact
                    pass

    def _read_chunk(self) -> bytes:
        if (data := self._chunks.get()) is None:
            raise process.RunCancelled
        return data

    def forward_event(self, event: Event) -> None:
        if isinstance(event, ProgressEvent):
            self.send_message(m.ProgressMessage(event))
        elif isinstance(event, EarlyErrorEvent):
            self.send_message(m.EarlyErrorMessage(event))

    def report_error(self, error: Exception) -> None:
        """Send `error` to the client, which reassigns the targets and closes the connection."""
        self.send_message(m.AgentErrorMessage(format_error(error)))


def serve_run(client: ClientConnection, cache: Cache) -> None:
    with cache.create_scratch_directory() as scratch_directory:
        client.fetch_artifact(m.ArtifactRequest("order"), scratch_directory / "order")
        manifest = msgspec.msgpack.decode(
            (scratch_directory / "order").read_bytes(), type=m.RunManifest
        )
    os.environ.update(manifest.environment)
    with (
        open_host_resources(
            cache, manifest.cpu_count, sandboxed=manifest.get_job(0).options.sandboxed
        ) as host,
        ThreadPoolExecutor(len(manifest.stripped_jobs)) as pool,
    ):
        client.send_message(m.ReadyMessage(compute_capabilities(manifest, host)))
        # Replay commands refer to the configs in this directory, so it outlives the run.
        output_directory = store.create_run_directory()
        try:
            for index in iter(client.start_requests.get, None):
                pool.submit(_run_job, client, manifest, index, host, output_directory / str(index))
        finally:
            with process.cancel_processes():
                pool.shutdown()


def compute_capabilities(
    manifest: m.RunManifest, host: HostResources
) -> tuple[m.WorkerCapability, ...]:
    def refuse_fetch(*_: object) -> NoReturn:
        raise LookupError

    try:
        base = ArtifactClient(host, refuse_fetch).resolve_source(manifest.sources.base)
    except LookupError:
        base = None

    def compute_capability(job: Job) -> m.WorkerCapability:
        try:
            if not (executor.check_host(job, host) and base):
                return m.WorkerCapability()
            configuration = host.create_build_configuration(job.spec, base)
        except HostError as error:
            return m.WorkerCapability(unavailable_reason=str(error))
        return m.WorkerCapability(
            host.builder.has_incremental_base(configuration, base)
            + bool(host.builder.get_cached_build(configuration, base))
        )

    return tuple(
        compute_capability(manifest.get_job(index)) for index in range(len(manifest.stripped_jobs))
    )


def _run_job(
    client: ClientConnection,
    manifest: m.RunManifest,
    index: int,
    host: HostResources,
    output_directory: Path,
) -> None:
    try:
        output_directory.mkdir()
        artifact_client, runner = (
            ArtifactClient(host, client.fetch_artifact),
            TargetRunner(host, manifest.policy, client.forward_event, output_directory),
        )
        job = artifact_client.resolve_job(manifest, index)
        target = executor.run_job(job, runner)
        for entry in walk_directory(output_directory):
            if entry.is_file(follow_symlinks=False) and entry.name != output.MANIFEST_NAME:
                _send_log(client, index, Path(entry.path), output_directory)
        client.send_message(m.TargetResultMessage(index, target))
    except Exception as error:
        client.report_error(error)


def _send_log(client: ClientConnection, index: int, file: Path, output_directory: Path) -> None:
    with file.open("rb") as stream:
        # An empty file is sent as one empty chunk.
        for _ in range(file.stat().st_size // m.CHUNK_BYTES + 1):
            client.send_message(
                m.LogChunk(
                    index, str(file.relative_to(output_directory)), stream.read(m.CHUNK_BYTES)
                )
            )


def main() -> None:
    client = ClientConnection(Connection(0))
    with suppress(process.RunCancelled):
        try:
            max_cache_bytes = get_max_size_bytes()
            with Cache() as cache:
                serve_run(client, cache)
                cache.prune_entries(max_cache_bytes)
        except Exception as error:
            client.report_error(error)


if __name__ == "__main__":
    main()
