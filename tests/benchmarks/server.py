"""The server process. It prints its port, and serves one client's warm-up and then its measured load."""

import asyncio
import contextlib
import itertools
import json
import re
import ssl
import sys

from . import protocols
from .loads import STAGGER_SECONDS, Load

CONTENT_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)
# Its multiples modulo 1 are evenly distributed for any count.
GOLDEN_RATIO = 0.6180339887
ERROR_BODY = b"The request is missing some of the load's messages or tools."
BAD_REQUEST_RESPONSE = b"HTTP/1.1 400 Bad Request\r\ncontent-length: %d\r\n\r\n%b" % (
    len(ERROR_BODY),
    ERROR_BODY,
)


def encode_response(protocol, load):
    """Encode the response in advance: one HTTP chunk per event, and one write per paced token."""
    opening, writes, closing = (
        [b"%x\r\n%b\r\n" % (len(event), event) for event in events]
        for events in protocol.encode_events(load.generate_tokens())
    )
    headers = "".join(f"{name}: {value}\r\n" for name, value in protocol.HEADERS.items())
    head = f"HTTP/1.1 200 OK\r\n{headers}transfer-encoding: chunked\r\n\r\n".encode()
    writes[0] = b"".join([head, *opening, writes[0]])
    writes[-1] = b"".join([writes[-1], *closing, b"0\r\n\r\n"])
    return writes if load.interval else [b"".join(writes)]


async def send_writes(writer, writes, interval, phase):
    """Write at a fixed `phase` of `interval`, regardless of when the request arrived."""
    clock = asyncio.get_running_loop().time
    next_write_time = clock() + (phase * interval - clock()) % interval if interval else 0
    for data in writes:
        if interval:
            await asyncio.sleep(next_write_time - clock())
            next_write_time += interval
        writer.write(data)
        await writer.drain()


async def run_server(protocol, load, tls):
    warm_up = load.create_warm_up()
    responses = itertools.chain(
        itertools.repeat(encode_response(protocol, warm_up), warm_up.streams * warm_up.requests),
        itertools.repeat(encode_response(protocol, load)),
    )
    phases = itertools.count(step=GOLDEN_RATIO)
    arrivals, all_open = itertools.count(1 - warm_up.streams), asyncio.Event()

    async def send_response(writer, writes):
        if load.measures_memory and (arrival_index := next(arrivals)) > 0:
            half = len(writes) // 2
            await send_writes(writer, writes[:half], 0, 0)
            if arrival_index == load.streams:
                all_open.set()
            await all_open.wait()
            # Completions are staggered too; otherwise peak memory would measure a backlog.
            await asyncio.sleep(0.5 + arrival_index * STAGGER_SECONDS / 2)
            await send_writes(writer, writes[half:], 0, 0)
        else:
            await send_writes(writer, writes, load.interval, next(phases))

    async def handle_connection(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.IncompleteReadError):
            while True:
                length = CONTENT_LENGTH.search(await reader.readuntil(b"\r\n\r\n"))
                if load.matches_request(await reader.readexactly(int(length[1]) if length else 0)):
                    await send_response(writer, next(responses))
                else:
                    writer.write(BAD_REQUEST_RESPONSE)

    server = await asyncio.start_server(handle_connection, "127.0.0.1", 0, ssl=tls, backlog=4096)
    print(server.sockets[0].getsockname()[1], flush=True)
    # Standard input closes when the parent process exits, so the server is never orphaned.
    await asyncio.to_thread(sys.stdin.read)


def main(protocol, load, certificate):
    tls = None
    if certificate:
        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.load_cert_chain(certificate)
    asyncio.new_event_loop().run_until_complete(
        run_server(protocols.load_protocol(protocol), Load(*load), tls)
    )


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]))
