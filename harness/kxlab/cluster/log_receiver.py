"""Receives one target's logs from a worker. Their paths are untrusted."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from kxlab import output
from kxlab.cache import remove_tree
from kxlab.errors import HostError
from kxlab.model.spec import TargetSpec

MAX_RECEIVED_BYTES = 4 * 2**30
_MIN_CHUNK_BYTES = 4096  # the minimum charged for a chunk, which also limits empty files


@dataclass
class LogReceiver:
    """Stages the logs. `commit_logs` moves them to the output directory once there is a result."""

    spec: TargetSpec
    target_ids: Collection[str]  # of every target in the run
    staging_directory: Path  # contains no symlinks, so no path can escape it
    _received_bytes: int = 0

    def append_chunk(self, path: str, data: bytes) -> None:
        directory, *subpath = parts = path.split("/")
        # A step of --each-patch has a directory named after its target.
        spec = self.spec
        is_step_directory = directory.startswith(f"{spec.id}-")
        belongs_to_target = directory == spec.id or (
            is_step_directory and directory not in self.target_ids
        )
        if not (belongs_to_target and subpath) or {"", ".", ".."} & set(parts) or "\0" in path:
            raise HostError(f"it sent a log that is not {spec.id}'s: {path[:200]!r}")
        self._received_bytes += max(len(data), _MIN_CHUNK_BYTES)
        if self._received_bytes > MAX_RECEIVED_BYTES:
            raise HostError(
                f"it sent more than {MAX_RECEIVED_BYTES >> 30} GiB of logs for {spec.id}"
            )
        file = self.staging_directory / path
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("ab") as stream:
            stream.write(data)

    def commit_logs(self, output_directory: Path) -> None:
        for directory in list(self.staging_directory.iterdir()):
            output.remove_logs(output_directory, directory.name)
            output.copy_logs(output_directory, directory.name, directory)
            remove_tree(directory)
