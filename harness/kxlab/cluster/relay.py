"""The code that runs inside a Dask worker: starts a run's agent, and forwards its messages.

`supervise_agent` is the Dask task. The client calls the other functions with `Client.run`, which
goes through the scheduler, so the client needs no direct connection to a worker.
"""

import asyncio
import os
import socket
import sys
import threading
import time
from dataclasses import dataclass, field
from importlib.metadata import version
from multiprocessing.connection import Connection
from pathlib import Path

from distributed import Worker, secede

import kxlab
from kxlab import process
from kxlab.cache import compute_digest, compute_directory_digest
from kxlab.config.architecture import DATA_DIRECTORY, ROOTFS_DIRECTORY, list_arch_directories

_MAX_REPLY_BYTES = 4 * 2**20  # a reply may exceed it by one message
_CLEANUP_TIMEOUT = 600  # seconds for an agent to remove its scratch directories and prune the cache


@dataclass
class _AgentChannel:
    connection: Connection
    last_contact_at: float = field(default_factory=time.monotonic)
    closed: threading.Event = field(default_factory=threading.Event)


_channels: dict[str, _AgentChannel] = {}


def compute_identity() -> dict[str, str]:
    """The version and digests of this installation's code and data, independent of its path."""
    package_directory = Path(kxlab.__file__).parent
    modules = {
        str(file.relative_to(package_directory)): file.read_bytes()
        for file in package_directory.rglob("*.py")
        if not file.is_relative_to(DATA_DIRECTORY)
    }
    return {
        "version": version("kxlab"),
        "code": compute_digest(
            modules, compute_directory_digest(ROOTFS_DIRECTORY, DATA_DIRECTORY / "plugin")
        ),
        "architectures or profiles": compute_directory_digest(*list_arch_directories()),
    }


async def identify_worker(dask_worker: Worker) -> tuple[str, dict[str, str]]:
    return str(dask_worker.name), await asyncio.to_thread(compute_identity)


def supervise_agent(token: str, idle_timeout: int) -> None:
    """Run an agent until the client closes the connection or is idle for `idle_timeout` seconds."""
    # This thread only waits, and must not keep another run's task from starting.
    secede()  # type: ignore[no-untyped-call]
    command = [sys.executable, "-P", "-m", "kxlab.cluster.agent"]
    relay_socket, agent_socket = socket.socketpair()
    with (
        relay_socket,
        agent_socket,
        process.spawn_process(
            command, env=os.environ, stdin=agent_socket.fileno(), stdout=None, stderr=None
        ) as agent,
    ):
        agent_socket.close()
        channel = _channels[token] = _AgentChannel(Connection(os.dup(relay_socket.fileno())))
        while (
            not channel.closed.wait(1) and time.monotonic() - channel.last_contact_at < idle_timeout
        ):
            pass
        del _channels[token]
        relay_socket.shutdown(socket.SHUT_RDWR)
        process.wait_for_exit(agent, _CLEANUP_TIMEOUT)


def is_open(token: str) -> bool:
    return token in _channels


def close_connection(token: str) -> None:
    if channel := _channels.get(token):
        channel.closed.set()


async def send_message(token: str, message: bytes) -> None:
    await asyncio.to_thread(_refresh_connection(token).send_bytes, message)


async def receive_messages(token: str, timeout: float) -> list[bytes]:
    """The agent's pending messages. Waits up to `timeout` seconds for the first."""
    return await asyncio.to_thread(_read_messages, _refresh_connection(token), timeout)


def _refresh_connection(token: str) -> Connection:
    if not (channel := _channels.get(token)):
        raise ConnectionError("it has given up on this run")
    channel.last_contact_at = time.monotonic()
    return channel.connection


def _read_messages(connection: Connection, timeout: float) -> list[bytes]:
    messages: list[bytes] = []
    try:
        while sum(map(len, messages)) < _MAX_REPLY_BYTES and connection.poll(
            0 if messages else timeout
        ):
            messages.append(connection.recv_bytes())
    except EOFError, OSError:
        if not messages:
            raise ConnectionError("its kxlab process ended") from None
    return messages
