"""The client's connection to one worker's agent."""

import asyncio
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from kxlab.cluster import access, relay
from kxlab.cluster import messages as m
from kxlab.errors import HostError, InputError

_LONG_POLL_TIMEOUT = 2  # seconds
_POLL_INTERVAL = 0.25  # seconds between small replies; Dask logs every call
_CLOSE_TIMEOUT = 3  # seconds; a relay that misses the close request times out by itself


class WorkerRefused(HostError):
    """A permanent failure: the worker is not retried in this run."""


class WorkerConnection:
    def __init__(self, dask_client: Any, address: str, idle_timeout: int) -> None:
        self.name = address
        self._dask, self._address, self._idle_timeout = dask_client, address, idle_timeout
        self._token = f"kxlab-{os.urandom(12).hex()}"
        self._task: Any = None  # Dask cancels the task once this future is released
        self.send_queue: asyncio.Queue[m.StartMessage | m.ArtifactRequest] = asyncio.Queue()

    async def open_connection(self, identity: dict[str, str]) -> None:
        try:
            access.normalize_address(self._address)
            # A task that a worker cannot import would break its connection to the scheduler.
            name, worker_identity = await self._call_on_worker(relay.identify_worker)
        except InputError:
            raise WorkerRefused("its address is not encrypted") from None
        except (ImportError, AttributeError) as error:
            raise WorkerRefused(f"it does not have this kxlab: {error}") from None
        self.name = name
        if component := next(
            (key for key in identity if worker_identity.get(key) != identity[key]), None
        ):
            client_value, worker_value = (
                identity[component][:12],
                worker_identity.get(component, "")[:12],
            )
            raise WorkerRefused(
                f"its kxlab differs from this one in its {component}: "
                f"{worker_value}, not {client_value}"
            )
        self._task = self._dask.submit(
            relay.supervise_agent,
            self._token,
            self._idle_timeout,
            key=self._token,
            workers=[self._address],
        )
        async with asyncio.timeout(self._idle_timeout):
            while not await self._call_on_worker(relay.is_open, self._token):
                if self._task.done():
                    await self._task
                await asyncio.sleep(_POLL_INTERVAL)

    async def close_connection(self) -> None:
        if self._task:
            with suppress(Exception):
                await asyncio.wait_for(
                    self._call_on_worker(relay.close_connection, self._token), _CLOSE_TIMEOUT
                )
            self._task = None

    async def receive_messages(self) -> AsyncIterator[m.ToClient]:
        while True:
            batch = await self._call_on_worker(
                relay.receive_messages, self._token, min(_LONG_POLL_TIMEOUT, self._idle_timeout / 4)
            )
            for data in batch:
                yield m.decode_to_client(data)
            if sum(map(len, batch)) < m.CHUNK_BYTES:
                await asyncio.sleep(_POLL_INTERVAL)

    async def process_send_queue(
        self, get_artifact: Callable[[m.ArtifactRequest], Awaitable[Path]]
    ) -> None:
        """Send each StartMessage in `send_queue`, and for each ArtifactRequest its file."""
        while True:
            item = await self.send_queue.get()
            if isinstance(item, m.StartMessage):
                await self._send_message(item)
                continue
            with (await get_artifact(item)).open("rb") as file:
                while data := file.read(m.CHUNK_BYTES):
                    await self._send_message(m.Chunk(data))
            await self._send_message(m.Chunk(b""))

    async def _send_message(self, message: m.ToAgent) -> None:
        await self._call_on_worker(relay.send_message, self._token, m.encode_message(message))

    async def _call_on_worker(self, function: Callable[..., object], *arguments: object) -> Any:
        async with asyncio.timeout(self._idle_timeout):
            replies = await self._dask.run(function, *arguments, workers=[self._address])
        return replies[self._address]
