"""The assumptions about aiohttp's `StreamReader`, checked against the installed aiohttp."""

import asyncio
from contextlib import asynccontextmanager

import aiohttp
import pytest

from reactive_chat._internal.compat.aiohttp_reader import DirectBodyReader, read_buffered

HEADERS = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"
END = b"0\r\n\r\n"


def encode_chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


@asynccontextmanager
async def open_response():
    """Yield a response that has no body yet, and the server's writer for its connection."""
    writers = []

    async def send_headers(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writers.append(writer)
        writer.write(HEADERS)

    async with (
        await asyncio.start_server(send_headers, "127.0.0.1", 0) as server,
        aiohttp.ClientSession() as session,
        session.get(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}") as response,
    ):
        try:
            yield response, writers[0]
        finally:
            writers[0].close()


def attach_reader(response, on_data):
    connection = response.connection
    return DirectBodyReader(response.content, connection.protocol, connection.transport, on_data)


def test_body_is_delivered_outside_any_task_and_without_flow_control():
    body, tasks = bytearray(), set()

    def on_data(data):
        body.extend(data)
        tasks.add(asyncio.current_task())
        return True

    async def main():
        async with open_response() as (response, writer):
            protocol, reader = response.connection.protocol, attach_reader(response, on_data)
            # More bytes and more HTTP chunks than aiohttp buffers before it pauses the socket.
            writer.write(encode_chunk(b"x" * 20) * 50_000 + END)
            await reader.stopped
            reader.detach()
            assert reader.is_reading and response.content.at_eof()
            assert "data_received" not in vars(protocol)

    asyncio.run(main())
    assert (body, tasks) == (b"x" * 1_000_000, {None})


@pytest.mark.parametrize("detach_first", [True, False])
def test_public_api_resumes_inside_an_http_chunk(detach_first):
    async def main():
        async with open_response() as (response, writer):
            received = []
            reader = attach_reader(response, received.append)  # It returns None, which stops the reader.
            writer.write(b"4\r\nab")
            await reader.stopped
            if detach_first:
                reader.detach()
            writer.write(b"cd\r\n" + encode_chunk(b"ef") + END)
            while not response.content.is_eof():
                await asyncio.sleep(0.001)
            reader.detach()
            assert (received, await response.read()) == ([b"ab"], b"cdef")

    asyncio.run(main())


def test_callback_error_stops_the_reader():
    async def main():
        async with open_response() as (response, writer):
            reader = attach_reader(response, int)
            writer.write(encode_chunk(b"a"))
            await reader.stopped
            reader.detach()
            assert isinstance(reader.error, ValueError) and not reader.is_reading

    asyncio.run(main())


def test_connection_loss_fails_the_stopped_future():
    async def main():
        async with open_response() as (response, writer):
            reader = attach_reader(response, bool)
            writer.close()
            with pytest.raises(aiohttp.ClientPayloadError):
                await reader.stopped
            reader.detach()

    asyncio.run(main())


def test_bytes_received_before_a_connection_error_are_readable():
    async def main():
        async with open_response() as (response, writer):
            writer.write(encode_chunk(b"a") + encode_chunk(b"b"))
            writer.close()
            while not response.content.exception():
                await asyncio.sleep(0.001)
            with pytest.raises(aiohttp.ClientPayloadError):
                await response.content.readany()
            assert [read_buffered(response.content) for _ in range(2)] == [b"ab", b""]

    asyncio.run(main())
