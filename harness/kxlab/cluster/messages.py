"""The messages between the client and an agent. `index` refers to a job of the RunManifest."""

from typing import Literal

import msgspec
from msgspec.structs import replace

from kxlab.context.job import Job, SeriesCommit
from kxlab.model.base import Record, Sides
from kxlab.model.change import Hunk
from kxlab.model.events import EarlyErrorEvent, ProgressEvent
from kxlab.model.policy import Policy
from kxlab.model.result import Target
from kxlab.source.store import Source

CHUNK_BYTES = 4 * 2**20


class RunManifest(Record, frozen=True):
    """The description of a whole run, which is sent to every agent."""

    sources: Sides[Source]
    hunks: tuple[Hunk, ...]
    # Without `sources`, `hunks` and `series`, which can be large and are the same for every job.
    stripped_jobs: tuple[Job, ...]
    commits: tuple[SeriesCommit, ...]
    policy: Policy
    cpu_count: int  # 0 for all of the worker's CPUs
    environment: dict[str, str]  # the client's variables that affect a result
    rootfs_keys: dict[str, str]  # the key of --rootfs PATH, by architecture
    buildroot_key: str  # the key of --buildroot

    def get_job(self, index: int) -> Job:
        return replace(
            self.stripped_jobs[index], sources=self.sources, hunks=self.hunks, series=self.commits
        )


class _Message(Record, frozen=True, tag=True):
    pass


class StartMessage(_Message, frozen=True):
    index: int


class Chunk(_Message, frozen=True):
    """A part of a requested artifact. Empty `data` marks the end."""

    data: bytes


class ArtifactRequest(_Message, frozen=True):
    kind: Literal["order", "snapshot", "root", "buildroot"]
    key: str = ""


class WorkerCapability(Record, frozen=True):
    """Whether a worker can run one target, and how much of it is cached there."""

    cache_score: int = 0  # 2 if base's build is cached, 1 if only an incremental base for it is
    unavailable_reason: str = ""  # why it cannot run the target


class ReadyMessage(_Message, frozen=True):
    capabilities: tuple[WorkerCapability, ...]


class ProgressMessage(_Message, frozen=True):
    event: ProgressEvent


class EarlyErrorMessage(_Message, frozen=True):
    event: EarlyErrorEvent


class LogChunk(_Message, frozen=True):
    index: int
    path: str  # relative to the output directory
    data: bytes


class TargetResultMessage(_Message, frozen=True):
    """Sent after the target's last LogChunk."""

    index: int
    target: Target


class AgentErrorMessage(_Message, frozen=True):
    """A fatal error in the agent."""

    reason: str


ToAgent = StartMessage | Chunk
ToClient = (
    ArtifactRequest
    | ReadyMessage
    | ProgressMessage
    | EarlyErrorMessage
    | LogChunk
    | TargetResultMessage
    | AgentErrorMessage
)

encode_message = msgspec.msgpack.encode
decode_to_agent = msgspec.msgpack.Decoder(ToAgent).decode
decode_to_client = msgspec.msgpack.Decoder(ToClient).decode
