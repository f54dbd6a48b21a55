"""Unbounded bodies and compression bombs for every protocol, in a process with a memory limit."""

import itertools
import resource
import time
import zlib
from contextlib import contextmanager

from reactive_chat import ChatError
from tests.benchmarks.worker import read_memory_kib
from tests.support.protocols import every_protocol, model_for
from tests.support.server import Reply, Server

HEADROOM_MIB = 512
GZIP_HEADERS = {"content-encoding": "gzip"}


def repeat_forever(prefix, pattern):
    return itertools.chain([prefix], itertools.repeat(pattern * (65_536 // len(pattern))))


def generate_gzip_bomb(pattern):
    """Return an infinite gzip stream, each 64 KiB of which decompresses to about 64 MiB."""
    compressor = zlib.compressobj(9, wbits=31)
    first_block, next_block = (
        compressor.compress(pattern * (1 << 22)) + compressor.flush(zlib.Z_FULL_FLUSH) for _ in range(2)
    )
    return repeat_forever(first_block, next_block)


BODIES = {
    "unbounded line": lambda: Reply(repeat_forever(b'data: {"a": "', b"x")),
    "unbounded event": lambda: Reply(repeat_forever(b"", b"data: " + b"x" * 1000 + b"\n")),
    "unbounded HTML page": lambda: Reply(repeat_forever(b"<html>", b"<p>" + b"x" * 1000 + b"\n")),
    "unbounded error body": lambda: Reply(repeat_forever(b'{"error": "', b"x"), status=500),
    "gzip bomb": lambda: Reply(generate_gzip_bomb(b"x"), headers=GZIP_HEADERS),
    "gzip bomb of short lines": lambda: Reply(generate_gzip_bomb(b"xy\n"), headers=GZIP_HEADERS),
    "gzip bomb in an error body": lambda: Reply(generate_gzip_bomb(b"x"), status=500, headers=GZIP_HEADERS),
    "doubly encoded gzip bomb": lambda: Reply(
        generate_gzip_bomb(b"x"), headers={"content-encoding": "gzip, gzip"}
    ),
    "deeply nested JSON": lambda: Reply(b"data: " + b'{"a":' * 1_000_000 + b"\n\n"),
}


@contextmanager
def limit_memory():
    used_bytes = read_memory_kib("VmData") << 10
    original_limits = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (used_bytes + (HEADROOM_MIB << 20), original_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, original_limits)


def measure_rejection_time(protocol, body_name):
    with Server() as server:
        model, start = model_for(protocol, server.reply(BODIES[body_name]()), retries=0), time.monotonic()
        try:
            model.call("Hi")
        except ChatError as error:
            assert len(str(error)) < 5000
            return time.monotonic() - start, f"{body_name} on {protocol.PREFIX}"
    raise AssertionError(f"Provider {protocol.PREFIX!r} accepted the body {body_name!r}")


def run_check(_size, _seed):
    cases = list(itertools.product(every_protocol(), BODIES))
    with limit_memory():
        seconds, slowest = max(itertools.starmap(measure_rejection_time, cases))
    return (
        f"{len(cases)} bodies rejected within {HEADROOM_MIB} MiB. The slowest took {seconds:.1f} s: {slowest}"
    )
