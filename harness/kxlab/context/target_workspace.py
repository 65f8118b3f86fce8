"""What all checks of one target share: memoised tasks, and the directory for their logs."""

import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

from kxlab import output, process
from kxlab.context.host_resources import HostResources
from kxlab.context.job import Job
from kxlab.model.events import EventHandler, ProgressEvent

# Tasks wait for each other, so each needs a thread at once. The job server limits the CPUs.
_MAX_THREADS = 1024


class TargetWorkspace:
    def __init__(
        self, job: Job, host: HostResources, event_handler: EventHandler, output_directory: Path
    ) -> None:
        self.job, self.host, self.event_handler = job, host, event_handler
        self.log_directory = output_directory / job.directory_name
        self._executor = ThreadPoolExecutor(_MAX_THREADS)
        self._futures: dict[Hashable, Future[Any]] = {}
        self._artifact_names: set[str] = set()
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        if exception_type:
            with process.cancel_processes():
                self._executor.shutdown()
        else:
            self._executor.shutdown()

    def submit_task[T](self, key: Hashable, task: Callable[[], T]) -> Future[T]:
        """Start `task`, unless one with the same `key` was started before."""
        with self._lock:
            if key not in self._futures:
                self._futures[key] = self._executor.submit(task)
            return self._futures[key]

    def report_progress(self, stage: str, detail: str = "") -> None:
        self.event_handler(ProgressEvent(self.job.directory_name, stage, detail))

    def save_artifact(self, name: str, content: Path | str) -> str:
        """Store a file or a text among the logs. Returns its path from the output directory."""
        path = f"{self.log_directory.name}/{name}"
        with self._lock:
            # Several checks save the log of a build or a boot that they share.
            if name not in self._artifact_names:
                if isinstance(content, Path):
                    output.copy_file(self.log_directory.parent, path, content)
                else:
                    output.write_file(self.log_directory.parent, path, content.encode())
                self._artifact_names.add(name)
        return path
