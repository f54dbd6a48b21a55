"""A provider and two web workers, each a process, for the stress test and the benchmark of durable runs."""

import json
import socket
import subprocess
import sys
from contextlib import ExitStack, asynccontextmanager, contextmanager
from typing import NamedTuple

import aiohttp

from tests.benchmarks.runner import ROOT


class Server(NamedTuple):
    url: str
    process: subprocess.Popen


class Event(NamedTuple):
    id: str | None
    name: str
    data: dict


class Cluster(NamedTuple):
    session: aiohttp.ClientSession
    provider: Server
    workers: list[Server]

    async def request_json(self, method, url, **parameters):
        async with self.session.request(method, url, params=parameters, raise_for_status=True) as response:
            return await response.json()

    async def read_events(self, url, last_event_id=None, **parameters):
        """Yield the complete server-sent events of one connection."""
        headers = {"last-event-id": last_event_id} if last_event_id else {}
        async with self.session.get(url, params=parameters, headers=headers) as response:
            assert response.status == 200, (response.status, await response.text())
            pending = b""
            async for data in response.content.iter_any():
                *blocks, pending = (pending + data).split(b"\n\n")
                for block in blocks:
                    fields = dict(line.split(": ", 1) for line in block.decode().split("\n") if ": " in line)
                    if "data" in fields:
                        yield Event(fields.get("id"), fields["event"], json.loads(fields["data"]))


@contextmanager
def _run_server(module, *arguments):
    with socket.create_server(("127.0.0.1", 0), backlog=4096) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        url, descriptor = f"http://127.0.0.1:{listener.getsockname()[1]}", listener.fileno()
        command = [sys.executable, "-m", f"{__name__}.{module}", *map(str, (descriptor, *arguments))]
        process = subprocess.Popen(command, cwd=ROOT, pass_fds=[descriptor])
    with process:
        try:
            yield Server(url, process)
        finally:
            process.kill()


@asynccontextmanager
async def run_cluster(store_url, lease_timeout=10):
    with ExitStack() as stack:
        provider = stack.enter_context(_run_server("provider"))
        arguments = provider.url, store_url, lease_timeout
        workers = [stack.enter_context(_run_server("worker", *arguments)) for _ in range(2)]
        connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout(sock_read=120)
        async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
            yield Cluster(session, provider, workers)
