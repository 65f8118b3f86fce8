"""Assigns a run's targets to workers, until each has a result or is aborted."""

import asyncio
import logging
import tempfile
import time
import warnings
from collections.abc import Coroutine, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import distributed
from distributed.comm.core import CommClosedError
from distributed.versions import VersionMismatchWarning

from kxlab import output, process
from kxlab.cache import remove_tree
from kxlab.cluster import access, placement, relay
from kxlab.cluster import messages as m
from kxlab.cluster.artifact_transfer import ArtifactServer
from kxlab.cluster.log_receiver import LogReceiver
from kxlab.cluster.worker_connection import WorkerConnection, WorkerRefused
from kxlab.context.job import Job
from kxlab.errors import HostError, KxlabError
from kxlab.evaluation.target_assembly import assemble_target
from kxlab.model.check_record import INCOMPLETE, CheckRecord
from kxlab.model.events import ProgressEvent, TargetFinishedEvent
from kxlab.model.findings import create_missing_result
from kxlab.model.result import Target
from kxlab.pipeline.request import Request
from kxlab.pipeline.target_runner import TargetRunner

MAX_FAILURES = 3  # per target, and per worker
_STARTUP_TIMEOUT = 20  # seconds for the initial workers to report their capabilities
_POLL_INTERVAL = 0.25  # seconds


def run_on_cluster(request: Request, jobs: Sequence[Job], runner: TargetRunner) -> list[Target]:
    """A result for each of `jobs`. Logs go to `runner.output_directory`."""
    if not jobs:
        return []
    # Relevant Dask failures are reported once, as an event or an error.
    logging.getLogger("distributed").setLevel(logging.CRITICAL)
    warnings.filterwarnings("ignore", category=VersionMismatchWarning)
    with (
        runner.host.cache.create_scratch_directory() as scratch_directory,
        ThreadPoolExecutor(1) as packing_executor,
    ):
        artifact_server = ArtifactServer(runner.host, scratch_directory)
        artifact_server.register_jobs(jobs, runner.policy, request.jobs)
        job_states = [_JobState(job) for job in jobs]
        try:
            _run_in_thread(
                _Dispatcher(job_states, runner, artifact_server, packing_executor).dispatch_jobs(
                    request.scheduler
                )
            )
        finally:
            with process.cancel_processes():
                packing_executor.shutdown(cancel_futures=True)
    return [job_state.result for job_state in job_states if job_state.result]


def _run_in_thread(coroutine: Coroutine[None, None, None]) -> None:
    """Run `coroutine` in a thread, so that a signal's exception cannot interrupt its cleanup."""
    interrupted: Future[None] = Future()

    async def run_until_interrupted() -> None:
        task = asyncio.create_task(coroutine)
        asyncio.wrap_future(interrupted).add_done_callback(lambda _: task.cancel())
        await task

    with ThreadPoolExecutor(1) as executor:
        try:
            process.wait_for_future(executor.submit(asyncio.run, run_until_interrupted()))
        finally:
            interrupted.set_result(None)


@dataclass
class _JobState:
    job: Job
    result: Target | None = None
    failed_workers: list[str] = field(default_factory=list)  # their addresses
    queued_at: float = field(default_factory=time.monotonic)
    last_candidate_at: float = 0  # when a worker was last eligible to run it


@dataclass
class _WorkerState:
    address: str
    slot_count: int
    name: str = ""
    connection: WorkerConnection | None = None
    task: asyncio.Task[None] | None = None
    capabilities: tuple[m.WorkerCapability, ...] = ()  # empty until its agent is ready
    running_jobs: dict[int, LogReceiver] = field(default_factory=dict)
    failure_count: int = 0
    is_refused: bool = False
    last_error: str = ""

    def may_run(self, index: int) -> bool:
        return bool(self.connection) and not (
            self.capabilities and self.capabilities[index].unavailable_reason
        )

    def describe_unavailability(self, index: int) -> str:
        reason = self.capabilities[index].unavailable_reason if self.capabilities else ""
        return f"worker {self.name}: {reason or self.last_error or 'it was not ready'}"


class _Dispatcher:
    def __init__(
        self,
        job_states: Sequence[_JobState],
        runner: TargetRunner,
        artifact_server: ArtifactServer,
        packing_executor: Executor,
    ) -> None:
        self._job_states, self._runner, self._artifact_server, self._packing_executor = (
            job_states,
            runner,
            artifact_server,
            packing_executor,
        )
        self._idle_timeout, self._identity = access.get_cluster_timeout(), relay.compute_identity()
        self._workers: dict[str, _WorkerState] = {}

    async def dispatch_jobs(self, scheduler: str) -> None:
        address = access.normalize_address(scheduler)
        dask_client = await self._connect_to_scheduler(address)
        started_at = time.monotonic()
        try:
            while self._list_unfinished_indices():
                try:
                    slot_counts = await asyncio.wait_for(dask_client.nthreads(), self._idle_timeout)
                except Exception as error:
                    for index in self._list_unfinished_indices():
                        self._abort_job(
                            index, f"lost the scheduler {address}: {self._describe_error(error)}"
                        )
                    break
                self._update_workers(dask_client, slot_counts)
                has_starting_worker = any(
                    w.connection and not (w.capabilities or w.failure_count)
                    for w in self._workers.values()
                )
                if not has_starting_worker or time.monotonic() - started_at > _STARTUP_TIMEOUT:
                    self._assign_jobs(slot_counts)
                await asyncio.sleep(_POLL_INTERVAL)
        finally:
            await self._close_connections(dask_client)

    async def _connect_to_scheduler(self, address: str) -> Any:
        dask_client = distributed.Client(  # type: ignore[no-untyped-call]
            address,
            security=access.load_security(address),
            timeout=self._idle_timeout,
            asynchronous=True,
            set_as_default=False,
            name="kxlab",
        )
        try:
            return await dask_client
        except Exception as error:
            raise HostError(
                f"cannot connect to the scheduler {address}: "
                f"{self._describe_error(error.__cause__ or error)}",
                "Check that it runs, and that one authority signed its certificate and yours.",
            ) from error

    async def _close_connections(self, dask_client: Any) -> None:
        workers = self._workers.values()
        tasks, connections = (
            [w.task for w in workers if w.task],
            [w.connection for w in workers if w.connection],
        )
        for task in tasks:
            task.cancel()
        await asyncio.gather(
            *tasks,
            *(connection.close_connection() for connection in connections),
            return_exceptions=True,
        )
        with suppress(Exception):
            await dask_client.close(timeout=3)

    def _list_unfinished_indices(self) -> list[int]:
        return [index for index, job_state in enumerate(self._job_states) if not job_state.result]

    def _update_workers(self, dask_client: Any, slot_counts: dict[str, int]) -> None:
        """Synchronize with `slot_counts`, by address: workers may join and leave at any time."""
        for worker in self._workers.values():
            if worker.task and worker.connection and worker.address not in slot_counts:
                worker.task.cancel()
                self._handle_worker_failure(worker, ConnectionError("it left the cluster"))
        for address, slot_count in slot_counts.items():
            worker = self._workers.setdefault(address, _WorkerState(address, slot_count, address))
            if not (worker.connection or worker.is_refused):
                worker.connection = WorkerConnection(dask_client, address, self._idle_timeout)
                worker.task = asyncio.create_task(self._serve_worker(worker, worker.connection))

    async def _serve_worker(self, worker: _WorkerState, connection: WorkerConnection) -> None:
        async def get_artifact(request: m.ArtifactRequest) -> Path:
            if request.key:
                self._runner.event_handler(
                    ProgressEvent(f"worker {worker.name}", f"is sent a {request.kind}")
                )
            return await asyncio.wrap_future(
                self._packing_executor.submit(self._artifact_server.get_artifact, request)
            )

        try:
            await connection.open_connection(self._identity)
            worker.name = connection.name
            async with asyncio.TaskGroup() as group:
                group.create_task(connection.process_send_queue(get_artifact))
                async for message in connection.receive_messages():
                    self._handle_message(worker, connection, message)
        except Exception as error:
            if worker.connection is connection:
                worker.name = worker.name if connection.name == worker.address else connection.name
                self._handle_worker_failure(
                    worker, error.exceptions[0] if isinstance(error, ExceptionGroup) else error
                )
            await connection.close_connection()

    def _handle_message(
        self, worker: _WorkerState, connection: WorkerConnection, message: m.ToClient
    ) -> None:
        match message:
            case m.ArtifactRequest():
                connection.send_queue.put_nowait(message)
            case m.ReadyMessage(capabilities) if not worker.capabilities and len(
                capabilities
            ) == len(self._job_states):
                worker.capabilities = capabilities
            case m.ProgressMessage(event) | m.EarlyErrorMessage(event):
                self._runner.event_handler(event)
            case m.LogChunk(index, path, data) if index in worker.running_jobs:
                worker.running_jobs[index].append_chunk(path, data)
            case m.TargetResultMessage(index, target) if (
                index in worker.running_jobs and target.id == worker.running_jobs[index].spec.id
            ):
                log_receiver = worker.running_jobs[index]
                log_receiver.append_chunk(f"{target.id}/worker.txt", f"{worker.name}\n".encode())
                log_receiver.commit_logs(self._runner.output_directory)
                del worker.running_jobs[index]
                self._finish_job(index, target)
            case m.AgentErrorMessage(reason):
                raise HostError(reason)
            case _:
                raise HostError("it sent an unexpected message")

    def _handle_worker_failure(self, worker: _WorkerState, error: Exception) -> None:
        running_jobs, worker.running_jobs = worker.running_jobs, {}
        worker.connection, worker.capabilities, worker.failure_count = (
            None,
            (),
            worker.failure_count + 1,
        )
        worker.is_refused = isinstance(error, WorkerRefused) or worker.failure_count >= MAX_FAILURES
        status = "refused" if isinstance(error, WorkerRefused) else "lost"
        worker.last_error = f"{status}: {self._describe_error(error)}"
        self._runner.event_handler(ProgressEvent(f"worker {worker.name}", worker.last_error))
        for index, log_receiver in running_jobs.items():
            remove_tree(log_receiver.staging_directory)
            job_state = self._job_states[index]
            job_state.failed_workers.append(worker.address)
            job_state.queued_at, job_state.last_candidate_at = time.monotonic(), 0
            if len(job_state.failed_workers) >= MAX_FAILURES:
                self._abort_job(
                    index, f"tried {MAX_FAILURES} times; {worker.describe_unavailability(index)}"
                )
            else:
                self._runner.event_handler(
                    ProgressEvent(log_receiver.spec.id, "waiting for another worker")
                )

    def _assign_jobs(self, slot_counts: dict[str, int]) -> None:
        workers, now = list(self._workers.values()), time.monotonic()
        pending_indices = [
            i
            for i in self._list_unfinished_indices()
            if not any(i in w.running_jobs for w in workers)
        ]
        # Targets with a cached base go first, so that no other target takes their worker's slot.
        pending_indices.sort(
            key=lambda i: not any(w.capabilities and w.capabilities[i].cache_score for w in workers)
        )
        for index in pending_indices:
            job_state = self._job_states[index]
            eligible_workers = [worker for worker in workers if worker.may_run(index)]
            candidates = [
                placement.WorkerCandidate(
                    w.address,
                    w.capabilities[index],
                    len(w.running_jobs),
                    w.slot_count,
                    w.address in job_state.failed_workers,
                )
                for w in eligible_workers
                if w.capabilities
            ]
            if eligible_workers or not job_state.last_candidate_at:
                job_state.last_candidate_at = now
            if selected_address := placement.select_worker(candidates, now - job_state.queued_at):
                self._start_job(index, self._workers[selected_address])
            elif not eligible_workers and (
                self._have_all_workers_declined(slot_counts)
                or now - job_state.last_candidate_at > self._idle_timeout
            ):
                reasons = [worker.describe_unavailability(index) for worker in workers]
                no_worker_reason = f"the cluster had no worker for {self._idle_timeout} s"
                self._abort_job(index, "; ".join([no_worker_reason] * (not slot_counts) + reasons))

    def _have_all_workers_declined(self, slot_counts: dict[str, int]) -> bool:
        """Whether to stop waiting: workers that join later are likely to have the same setup."""
        present_workers = [self._workers[address] for address in slot_counts]
        return bool(present_workers) and all(
            worker.is_refused or worker.capabilities for worker in present_workers
        )

    def _start_job(self, index: int, worker: _WorkerState) -> None:
        assert worker.connection
        target_ids = [job_state.job.spec.id for job_state in self._job_states]
        staging_directory = Path(tempfile.mkdtemp(dir=self._artifact_server.scratch_directory))
        worker.running_jobs[index] = LogReceiver(
            self._job_states[index].job.spec, target_ids, staging_directory
        )
        worker.connection.send_queue.put_nowait(m.StartMessage(index))
        self._runner.event_handler(ProgressEvent(target_ids[index], f"on worker {worker.name}"))

    def _abort_job(self, index: int, reason: str) -> None:
        job, runner = self._job_states[index].job, self._runner
        # An earlier run's logs must not be mistaken for this run's.
        output.remove_logs(runner.output_directory, job.spec.id)
        records = {
            name: CheckRecord(missing_results=(create_missing_result(name, INCOMPLETE, reason),))
            for name in job.checks
        }
        self._finish_job(index, assemble_target(job, records, runner.policy))

    def _finish_job(self, index: int, target: Target) -> None:
        self._job_states[index].result = target
        self._runner.event_handler(TargetFinishedEvent(target))

    def _describe_error(self, error: BaseException) -> str:
        if isinstance(error, KxlabError):
            return error.format_message()
        if isinstance(error, TimeoutError):
            return f"timed out after {self._idle_timeout} s"
        if isinstance(error, CommClosedError):
            return "the connection closed"
        return str(error) or type(error).__name__
