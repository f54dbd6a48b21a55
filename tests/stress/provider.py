"""A Chat Completions server subprocess. Each question, "<behavior> <id>", determines its response."""

import asyncio
import contextlib
import json
import random
import socket
import struct
import subprocess
import sys
import zlib
from collections import Counter

from tests.benchmarks.runner import ROOT
from tests.benchmarks.server import CONTENT_LENGTH
from tests.support.openai_chat import encode_event, encode_response

FAULTS = "reset", "stall", "half-close", "stale", "429-burst", "random-bytes", "bad-chunk", "bad-gzip"
THROTTLED_REQUEST_COUNT = 8
LAST_CHUNK = b"0\r\n\r\n"


def get_expected_deltas(question):
    return [f"{question}/{index} " for index in range(8)]


def get_expected_text(question):
    return "".join(get_expected_deltas(question))


@contextlib.contextmanager
def run_provider(seed=0, barrier_size=0):
    """Yield the base URL. No "wait" response completes until `barrier_size` of them are open."""
    command = [sys.executable, "-m", __name__, str(seed), str(barrier_size)]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}"
        finally:
            process.kill()


def _encode_head(status="200 OK", *headers):
    return "\r\n".join([f"HTTP/1.1 {status}", "transfer-encoding: chunked", *headers, "", ""]).encode()


def _encode_chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data) if data else b""


def _encode_body(request, question):
    if "tools" in request and request["messages"][-1]["role"] != "tool":
        function = {"name": "record_call", "arguments": json.dumps({"question": question})}
        call = encode_event({"tool_calls": [{"index": 0, "id": "call_1", "function": function}]})
        return b"".join([call, *encode_response(finish="tool_calls")])
    return b"".join(encode_response(*get_expected_deltas(question)))


class _Provider:
    def __init__(self, seed, barrier_size):
        self.seed, self.barrier_size = seed, barrier_size
        self.request_counts, self.fault_counts = Counter(), Counter()
        self.all_open = asyncio.Event()
        self.remaining_throttled = 0

    async def handle_connection(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.IncompleteReadError):
            while not writer.is_closing():
                if length := CONTENT_LENGTH.search(await reader.readuntil(b"\r\n\r\n")):
                    request = json.loads(await reader.readexactly(int(length[1])))
                    await self.send_response(request, reader, writer)
                else:
                    counts = {"request_counts": self.request_counts, "fault_counts": self.fault_counts}
                    writer.write(_encode_head() + _encode_chunk(json.dumps(counts).encode()) + LAST_CHUNK)

    def pick_fault(self, question):
        self.request_counts[question] += 1
        rng = random.Random(f"{self.seed} {question} {self.request_counts[question]}")
        fault = "429" if self.remaining_throttled else rng.choice([*FAULTS, *["none"] * 2 * len(FAULTS)])
        self.remaining_throttled = (
            THROTTLED_REQUEST_COUNT if fault == "429-burst" else max(0, self.remaining_throttled - 1)
        )
        self.fault_counts[fault] += 1
        return fault, rng

    async def send_response(self, request, reader, writer):
        question = [message["content"] for message in request["messages"] if message["role"] == "user"][-1]
        behavior, rng = question.split()[0], random.Random(question)
        if behavior == "random":
            behavior, rng = self.pick_fault(question)
        if behavior in ("429", "429-burst"):
            error_body = _encode_chunk(b'{"error": {"message": "Slow down"}}')
            return writer.write(
                _encode_head("429 Too Many Requests", "retry-after-ms: 20") + error_body + LAST_CHUNK
            )
        body, head = _encode_body(request, question), _encode_head()
        split_offset = rng.randrange(len(body))
        if behavior == "bad-gzip":
            # An invalid block type. Random bits could decode to other text, detected only by the checksum.
            compressor, head = zlib.compressobj(wbits=31), _encode_head("200 OK", "content-encoding: gzip")
            body = compressor.compress(body[:split_offset]) + compressor.flush(zlib.Z_SYNC_FLUSH) + b"\x07"
            split_offset = len(body) - rng.randrange(2)
        if behavior not in FAULTS or rng.random() < 0.8:
            writer.write(head + _encode_chunk(body[:split_offset]))
            remainder = _encode_chunk(body[split_offset:])
        else:
            remainder = head + _encode_chunk(body)  # The fault occurs before the headers are sent.
        await asyncio.sleep(rng.random() * 0.004)
        if behavior == "wait":
            self.barrier_size -= 1
            await self.all_open.wait() if self.barrier_size else self.all_open.set()
        await self.finish_response(behavior, remainder, rng, reader, writer)

    async def finish_response(self, behavior, remainder, rng, reader, writer):
        if behavior == "reset":
            linger = struct.pack("ii", 1, 0)
            writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
            writer.transport.abort()
        elif behavior in ("stall", "half-close"):
            if behavior == "half-close":
                writer.write_eof()
            await reader.read()
            writer.close()
        elif behavior == "random-bytes":
            writer.write(_encode_chunk(rng.randbytes(40) + b"\n\n") + LAST_CHUNK)
        elif behavior == "bad-chunk":
            writer.write(b"zz\r\n" + remainder + LAST_CHUNK)
        else:
            writer.write(remainder + LAST_CHUNK)
            if behavior == "stale":  # Closes the kept-alive connection when the next request arrives.
                await reader.read(1)
                writer.close()


async def _serve(seed, barrier_size):
    server = await asyncio.start_server(
        _Provider(seed, barrier_size).handle_connection, "127.0.0.1", 0, backlog=4096
    )
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.new_event_loop().run_until_complete(_serve(*map(int, sys.argv[1:])))
