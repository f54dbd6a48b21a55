"""Latency from the server's write to the user's code, minus the latency of a bare socket."""

import argparse
import asyncio
import os
import re
import subprocess
import sys
import time
from statistics import quantiles

from .__main__ import raise_open_file_limit
from .protocols import openai
from .runner import ROOT
from .server import CONTENT_LENGTH, GOLDEN_RATIO

INTERVAL = 0.1
PLACEHOLDER = "@" * 16
TIMESTAMP_PATTERN = re.compile(rb'"content":"([\d.]{16})"')
# Connection setup and teardown delay the first and last chunks, so only the steady state is measured.
EXCLUDED_CHUNK_COUNT = 30


async def run_server(chunks):
    opening, [event], closing = (
        [b"%x\r\n%b\r\n" % (len(data), data) for data in part] for part in openai.encode_events([PLACEHOLDER])
    )
    head = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
    request_count = 0

    async def handle_connection(reader, writer):
        nonlocal request_count
        await reader.readexactly(int(CONTENT_LENGTH.search(await reader.readuntil(b"\r\n\r\n"))[1]))
        request_count += 1
        start_time = (
            time.monotonic() + (request_count * GOLDEN_RATIO * INTERVAL - time.monotonic()) % INTERVAL
        )
        writer.write(b"".join([head, *opening]))
        for index in range(chunks):
            await asyncio.sleep(start_time + index * INTERVAL - time.monotonic())
            writer.write(event.replace(PLACEHOLDER.encode(), b"%016.6f" % time.monotonic()))
        writer.write(b"".join([*closing, b"0\r\n\r\n"]))
        writer.close()

    server = await asyncio.start_server(handle_connection, "127.0.0.1", 0, backlog=4096)
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)


def prepare_bare_socket(port):
    async def send_request(on_timestamp):
        ended = asyncio.Event()

        class Reader(asyncio.Protocol):
            def data_received(self, data):
                for timestamp in TIMESTAMP_PATTERN.findall(data):
                    on_timestamp(timestamp)

            def connection_lost(self, error):
                ended.set()

        transport, _ = await asyncio.get_running_loop().create_connection(Reader, "127.0.0.1", port)
        transport.write(b"POST / HTTP/1.1\r\ncontent-length: 0\r\n\r\n")
        await ended.wait()

    return send_request


def _create_text_stream(port):
    from reactive_chat import chat_model, operators

    model = chat_model("openai:x", base_url=f"http://127.0.0.1:{port}/v1", api_key="k")
    return model.stream("Hi").pipe(operators.skip_empty(), operators.extract_text())


def prepare_ours_async_for(port):
    texts = _create_text_stream(port)

    async def send_request(on_timestamp):
        async for text in texts:
            on_timestamp(text)

    return send_request


def prepare_ours_subscribe(port):
    """Subscribe as synchronous code does: I/O on the background loop, and callbacks on the thread pool."""
    from concurrent.futures import Future

    from reactivex.scheduler import ImmediateScheduler

    texts = _create_text_stream(port)

    async def send_request(on_timestamp):
        ended = Future()
        texts.subscribe(
            on_timestamp, ended.set_exception, lambda: ended.set_result(0), scheduler=ImmediateScheduler()
        )
        await asyncio.wrap_future(ended)

    return send_request


def prepare_openai_aiohttp(port):
    create = openai.create_aiohttp_sdk_client(f"http://127.0.0.1:{port}/v1").chat.completions.create

    async def send_request(on_timestamp):
        async for chunk in await create(model="x", messages=[], stream=True):
            if chunk.choices and chunk.choices[0].delta.content:
                on_timestamp(chunk.choices[0].delta.content)

    return send_request


CLIENTS = {
    client.__name__.removeprefix("prepare_"): client
    for client in (
        prepare_bare_socket,
        prepare_ours_async_for,
        prepare_ours_subscribe,
        prepare_openai_aiohttp,
    )
}


async def measure_delays(client, port, streams, chunks):
    send_request = CLIENTS[client](port)

    async def measure_stream():
        delays = []
        await send_request(lambda timestamp: delays.append(time.monotonic() - float(timestamp)))
        if len(delays) != chunks:
            raise ValueError(f"Expected {chunks} chunks, got {len(delays)}")
        margin = min(EXCLUDED_CHUNK_COUNT, chunks // 3)
        return delays[margin:-margin]

    results = await asyncio.gather(*[measure_stream() for _ in range(streams)])
    delays = [delay for stream_delays in results for delay in stream_delays]
    percentiles = quantiles(delays, n=100)
    print(percentiles[49] * 1e3, percentiles[98] * 1e3, flush=True)
    os._exit(0)  # Skips the peer's warnings about unclosed connections.


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks.delay", description=__doc__)
    parser.add_argument("--streams", type=int, default=1000)
    parser.add_argument("--chunks", type=int, default=120)
    parser.add_argument("--role", choices=["server", *CLIENTS], help=argparse.SUPPRESS)
    parser.add_argument("--port", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    raise_open_file_limit()
    if arguments.role == "server":
        return asyncio.run(run_server(arguments.chunks))
    if arguments.role:
        return asyncio.run(
            measure_delays(arguments.role, arguments.port, arguments.streams, arguments.chunks)
        )

    command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--role"]
    pipes = {"cwd": ROOT, "text": True, "stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    print("| Client | Median, ms | 99th percentile, ms | Added to each |\n|---|---|---|---|")
    baseline = None
    with subprocess.Popen([*command, "server"], **pipes) as server:
        port = server.stdout.readline().strip()
        for client in CLIENTS:
            output = subprocess.run([*command, client, "--port", port], **pipes, check=True, timeout=120)
            median, p99 = results = [float(value) for value in output.stdout.split()]
            baseline = baseline or results
            added = f"{median - baseline[0]:.2f}, {p99 - baseline[1]:.2f}"
            print(f"| {client} | {median:.2f} | {p99:.2f} | {added} |", flush=True)


if __name__ == "__main__":
    main()
