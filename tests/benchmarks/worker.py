"""The client process. It runs one load, checks every answer, and prints its cost and wall seconds.

The startup load includes this module's import time, so imports are kept minimal.
"""

import gc
import json
import os
import sys
import time

from . import protocols
from .clients import ASYNC, get_clients
from .loads import STAGGER_SECONDS, Load


def create_async_driver(prepare):
    import asyncio

    async def prepare_on_loop():
        return prepare()

    async def run_caller(load):
        return [await send_request() for _ in range(load.requests)]

    async def run_callers(load):
        tasks = []
        for _ in range(load.streams):
            tasks.append(asyncio.create_task(run_caller(load)))
            if load.measures_memory:
                await asyncio.sleep(STAGGER_SECONDS)
        return await asyncio.gather(*tasks)

    loop = asyncio.new_event_loop()
    send_request = loop.run_until_complete(prepare_on_loop())
    return lambda load: loop.run_until_complete(run_callers(load))


def create_blocking_driver(prepare):
    from concurrent.futures import ThreadPoolExecutor

    def run_caller(load):
        return [send_request() for _ in range(load.requests)]

    def run_callers(load):
        if load.streams == 1:
            return [run_caller(load)]
        with ThreadPoolExecutor(load.streams) as threads:
            return list(threads.map(run_caller, [load] * load.streams))

    send_request = prepare()
    return run_callers


def check_answers(answers, load):
    expected = "".join(load.generate_tokens())
    for text in (text for texts in answers for text in texts):
        if text != expected:
            actual = f"{len(text)} ending in {text[-20:]!r}"
            raise ValueError(f"Incorrect text: expected {len(expected)} characters, got {actual}")


def read_memory_kib(field="VmHWM"):
    """Read a field of /proc/self/status, by default peak RSS. `ru_maxrss` would include the parent's."""
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith(field))


def measure_load(client, base_url, load):
    create_driver = create_async_driver if client.kind == ASYNC else create_blocking_driver
    run_load = create_driver(lambda: client.prepare(base_url, load.build_input()))
    # process_time counts every thread, from the start of the process.
    clock, cost = read_memory_kib if load.measures_memory else time.process_time, 0
    if not load.is_cold_start:
        check_answers(run_load(load.create_warm_up()), load.create_warm_up())
        gc.collect()
        cost = clock()
    wall = time.perf_counter()
    answers = run_load(load)
    cost, wall = clock() - cost, time.perf_counter() - wall
    check_answers(answers, load)
    return cost, wall


def main(protocol, load, client, origin):
    protocol = protocols.load_protocol(protocol)
    sample = measure_load(get_clients(protocol)[client], origin + protocol.BASE_PATH, Load(*load))
    print(json.dumps(sample), flush=True)


if __name__ == "__main__":
    # os._exit skips the clients' exit handlers, which are slow and print after the error message.
    try:
        main(*json.loads(sys.argv[1]))
    except Exception:
        sys.excepthook(*sys.exc_info())
        os._exit(1)
    os._exit(0)
