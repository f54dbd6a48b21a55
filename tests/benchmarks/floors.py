"""Baseline CPU time per paced chunk, with no library: a socket read, and a handoff to a thread."""

import argparse
import asyncio
import queue
import threading
import time

from .loads import LOADS
from .runner import Runner, measure_medians

REQUEST = b'POST / HTTP/1.1\r\ncontent-length: 10\r\n\r\n"message_0'


class Reader(asyncio.BufferedProtocol):
    """Reads without parsing. If `reads` is a queue, it receives the size of each read."""

    def __init__(self, reads):
        self.reads, self.buffer, self.ended = reads, bytearray(65_536), None

    def get_buffer(self, _):
        return self.buffer

    def buffer_updated(self, size):
        if self.reads:
            self.reads.put(size)
        if self.buffer.endswith(b"0\r\n\r\n", 0, size):
            self.ended.set_result(None)


def drain_queue(reads):
    while reads.get():
        pass


async def measure_chunk_cost(port, load, threaded):
    loop, streams = asyncio.get_running_loop(), []
    for _ in range(load.streams):
        reads = queue.SimpleQueue() if threaded else None
        streams.append(await loop.create_connection(lambda reads=reads: Reader(reads), "127.0.0.1", port))
        if reads:
            threading.Thread(target=drain_queue, args=[reads], daemon=True).start()
    for _ in ("warm-up", "load"):
        start = time.process_time()
        for transport, reader in streams:
            reader.ended = loop.create_future()
            transport.write(REQUEST)
        await asyncio.wait([reader.ended for _, reader in streams])
    cost = time.process_time() - start
    for transport, reader in streams:
        transport.close()
        if reader.reads:
            reader.reads.put(0)
    return cost / load.units


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks.floors", description=__doc__)
    parser.add_argument("--repeat", type=int, default=5)
    parser.add_argument("--quick", action="store_true", help="a small load, to check that it runs")
    arguments = parser.parse_args()
    load = LOADS["paced-100"].reduce_size() if arguments.quick else LOADS["paced-100"]

    def take_sample(threaded):
        with Runner(timeout=None).run_server("openai", load) as origin:
            return asyncio.run(measure_chunk_cost(int(origin.rpartition(":")[2]), load, threaded))

    read_cost, handoff_cost = measure_medians(take_sample, (False, True), arguments.repeat)
    print("| Work | µs a chunk |\n|---|---|")
    print(f"| a read | {read_cost * 1e6:.1f} |\n| a read, handed to a thread | {handoff_cost * 1e6:.1f} |")


if __name__ == "__main__":
    main()
