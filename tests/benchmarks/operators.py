"""Each operator's added CPU for a chunk, beside the fastest peer's whole cost for one."""

import argparse
import asyncio
import gc
import sys
import threading
import time
from statistics import median

from reactive_chat import Flux
from reactive_chat import operators as chat
from reactive_chat.domain.response import ChatResponseMetadata, FinishReason
from reactive_chat.domain.usage import Usage
from reactive_chat.execution.assembler import Assembler
from reactive_chat.flux.operators.lookup import find_operator

from . import protocols
from .clients import get_clients
from .loads import LOADS, Load
from .runner import Row, Runner

SIZES = (2_000, 20_000)
LIMIT = 0.25
# The generic operators are compared with RxPY's own, in the module named after their package.
NAMES = [name for name in chat.__all__ if not find_operator(name)]


async def same(item):
    return item


async def accept(_):
    return True


ARGUMENTS = {
    "coalesce": (0.05,),
    "guard_output": (accept,),
    "map_async": (same,),
    "on_end": (id,),
    "redact": ("sk-a-secret-key", "the password"),
    "stop_at": ("\nObservation:", "END"),
    "stop_when": (threading.Event(),),
}


def request_of(size):
    metadata = ChatResponseMetadata(model="gpt-4o-mini", provider="openai", run_id="run", request_id="req")
    request = Assembler(metadata, time.monotonic, 1)
    for token in Load("chunk", size).generate_tokens():
        request.text(token)
    request.usage(Usage(10, size))
    request.finish(FinishReason.STOP, "stop")
    request.close()
    return request, request.take_chunks()


async def seconds_per_chunk(request, chunks, *operators):
    def produce(sink):
        sink.scheduler.context.publish_event(request)
        sink.emit_all(chunks)
        sink.on_completed()

    done = asyncio.get_running_loop().create_future()
    gc.collect()
    start = time.process_time()
    Flux.create(produce).pipe(*operators).subscribe(id, done.set_exception, lambda: done.set_result(None))
    await done
    return (time.process_time() - start) / len(chunks)


async def added_costs(size, repeat):
    stream, costs = request_of(size), {}
    for name in NAMES:
        operator = getattr(chat, name)(*ARGUMENTS.get(name, ()))
        costs[name] = median(
            [
                await seconds_per_chunk(*stream, operator) - await seconds_per_chunk(*stream)
                for _ in range(repeat)
            ]
        )
    return costs


def fastest_peer(protocol, patterns, repeat):
    peers = [c for c in get_clients(protocols.load_protocol(protocol)).values() if c.is_peer]
    rows = [Row(protocol, "burst", LOADS["burst"], c) for c in peers if not patterns or c.name in patterns]
    Runner(60).collect_samples(rows, repeat)
    costs = [(median(s.cost for s in r.samples) / r.load.units, r.client.name) for r in rows if r.samples]
    return min(costs) if costs else sys.exit("No peer gave a sample")


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks.operators", description=__doc__)
    parser.add_argument("--protocol", choices=protocols.list_names(), default="openai")
    parser.add_argument("--peer", nargs="+", help="names (default: all of the protocol's peers)")
    parser.add_argument("--repeat", type=int, default=3, help="samples for each median (default: 3)")
    arguments = parser.parse_args()
    peer, peer_name = fastest_peer(arguments.protocol, arguments.peer, arguments.repeat)
    columns = [asyncio.run(added_costs(size, arguments.repeat)) for size in SIZES]
    print(f"Fastest peer: {peer_name}, {peer * 1e6:.1f} µs a chunk. Limit: {peer * LIMIT * 1e6:.1f} µs.\n")
    print("| Operator |", *(f"µs at {size:,} chunks |" for size in SIZES), "Share of the peer |")
    print("|---|---|---|---|")
    shares = {name: max(column[name] for column in columns) / peer for name in NAMES}
    for name, share in shares.items():
        cells = [f"{column[name] * 1e6:.2f} |" for column in columns]
        print(f"| {name} |", *cells, f"{share:.0%}{', over the limit' if share > LIMIT else ''} |")
    return int(max(shares.values()) > LIMIT)


if __name__ == "__main__":
    sys.exit(main())
