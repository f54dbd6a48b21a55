"""The assumptions about asyncio's `SSLProtocol`, checked against the running Python."""

import asyncio
import gc
import ssl
import tracemalloc
import weakref
from contextlib import asynccontextmanager, closing

import trustme

from reactive_chat._internal.compat.tls_buffer import share_tls_buffer


def run_on_asyncio_loop(coroutine):
    """Ignore `--uvloop`, whose TLS protocol is not modified."""
    with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
        return runner.run(coroutine)


@asynccontextmanager
async def open_echo_connections(count):
    authority, client_context = trustme.CA(), ssl.create_default_context()
    server_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(server_context)
    authority.configure_trust(client_context)

    async def echo(reader, writer):
        with closing(writer):
            while data := await reader.read(65_536):
                writer.write(data)

    async with await asyncio.start_server(echo, "127.0.0.1", 0, ssl=server_context) as server:
        address = server.sockets[0].getsockname()
        connections = [await asyncio.open_connection(*address, ssl=client_context) for _ in range(count)]
        try:
            yield connections
        finally:
            for _, writer in connections:
                writer.close()


def test_connections_free_their_own_buffers_and_receive_their_own_bytes():
    async def round_trip(reader, writer, data):
        writer.write(data)
        assert await reader.readexactly(len(data)) == data

    async def main():
        async with open_echo_connections(5) as connections:
            size_before, _ = tracemalloc.get_traced_memory()
            for _, writer in connections:
                share_tls_buffer(writer.transport)
            assert size_before - tracemalloc.get_traced_memory()[0] > 4 * 200_000
            await asyncio.gather(
                *(round_trip(*streams, bytes([index]) * 600_000) for index, streams in enumerate(connections))
            )
            buffers = {id(writer.transport._ssl_protocol.get_buffer(-1)) for _, writer in connections}
            assert len(buffers) == 1

    tracemalloc.start()
    try:
        run_on_asyncio_loop(main())
    finally:
        tracemalloc.stop()


def test_each_loop_has_its_own_buffer_and_is_not_kept_alive():
    async def main():
        async with open_echo_connections(1) as [(_, writer)]:
            share_tls_buffer(writer.transport)
            return writer.transport._ssl_protocol.get_buffer(-1), weakref.ref(asyncio.get_running_loop())

    (first, loop_reference), (second, _) = run_on_asyncio_loop(main()), run_on_asyncio_loop(main())
    gc.collect()
    assert first.obj is not second.obj and loop_reference() is None
