"""Random pipelines that complete, are disposed, fail and time out, on each interface. Nothing may leak."""

import asyncio
import gc
import os
import random
import sys
import threading
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

from reactive_chat import ChatClient, ChatError, ChatTimeoutError, Timeouts, cached, chat_model, fallback
from reactive_chat import operators as chat
from reactive_chat.flux.runtime.event_loops import background_loops
from reactive_chat.runs import RunManager
from tests.benchmarks.worker import read_memory_kib
from tests.stress.provider import get_expected_text, run_provider
from tests.stress.stages import DETACHING_STAGES, STAGES, add_stages

WORKER_COUNT, THREAD_COUNT, ROUND_COUNT = 48, 16, 10
TIMEOUT_SECONDS = 120
RETENTION_SECONDS = 0.5
DURABLE_RUN_PROBABILITY = 0.1
BEHAVIORS = ["answer"] * 6 + ["reset", "random-bytes", "429", "stall"]


class SoakTest:
    def __init__(self, url, seed):
        model = chat_model("openai:m", base_url=url, api_key="k", retries=0)
        wrappers = [cached(model, ttl=RETENTION_SECONDS), fallback(model, model, recovery="restart")]
        self.clients = [ChatClient(model) for model in [model, model, *wrappers]]
        self.runs = RunManager(retention=RETENTION_SECONDS)
        self.rng, self.endings = random.Random(seed), Counter()
        self.executor = ThreadPoolExecutor(THREAD_COUNT)

    async def consume_async(self, texts, deltas, timeout):
        async def consume():
            async for text in texts:
                deltas.append(text)

        await asyncio.wait_for(consume(), timeout)

    async def consume_blocking(self, texts, deltas, timeout):
        def consume():
            for text in texts:
                deltas.append(text)
                if timeout and len(deltas) > timeout * 1000:
                    raise TimeoutError

        await asyncio.wrap_future(self.executor.submit(consume))

    async def consume_with_callbacks(self, texts, deltas, timeout):
        ended = Future()
        ended.set_running_or_notify_cancel()
        callbacks = deltas.append, ended.set_exception, lambda: ended.set_result(None)
        subscription = await asyncio.wrap_future(self.executor.submit(texts.subscribe, *callbacks))
        try:
            await asyncio.wait_for(asyncio.wrap_future(ended), timeout)
        finally:
            subscription.dispose()

    async def run_request(self):
        rng, deltas = self.rng, []
        question = f"{rng.choice(BEHAVIORS)} {rng.random()}"
        timeouts = Timeouts(total=0.02 if question.startswith("stall") else TIMEOUT_SECONDS)
        request = rng.choice(self.clients).prompt(question).options(timeouts=timeouts)
        chunks = add_stages(request.stream().chat_response(), rng, STAGES | DETACHING_STAGES)
        if rng.random() < DURABLE_RUN_PROBABILITY:
            chunks = self.runs.attach(await self.runs.astart(chunks)).map(lambda event: event.chunk)
        texts = chunks.pipe(chat.extract_text())
        consume = rng.choice([self.consume_async, self.consume_blocking, self.consume_with_callbacks])
        try:
            await consume(texts, deltas, rng.choice([None, None, rng.random() ** 2 * 0.05]))
        except ChatError as error:
            self.endings["timed out" if isinstance(error, ChatTimeoutError) else "failed"] += 1
        except TimeoutError:
            self.endings["disposed"] += 1
        else:
            self.endings["completed"] += 1
            assert "".join(deltas) == get_expected_text(question)
        assert get_expected_text(question).startswith("".join(deltas))

    async def run_round(self, request_count):
        async def run_worker():
            for _ in indexes:
                await self.run_request()

        indexes = iter(range(request_count))
        await asyncio.gather(*(run_worker() for _ in range(WORKER_COUNT)))
        async with asyncio.timeout(TIMEOUT_SECONDS):  # Disposed runs finish their cleanup asynchronously.
            while count_tasks() > 1:
                await asyncio.sleep(0.05)
        await asyncio.sleep(2 * RETENTION_SECONDS)
        gc.collect()
        return measure_resources()


def count_tasks():
    return sum(len(asyncio.all_tasks(loop)) for loop in [asyncio.get_running_loop(), *background_loops])


def measure_resources():
    socket_count = 0
    for file in os.scandir("/proc/self/fd"):
        with suppress(OSError):
            socket_count += os.readlink(file).startswith("socket:")
    counts = {"sockets": socket_count, "threads": threading.active_count(), "tasks": count_tasks()}
    return {"MiB": read_memory_kib("VmRSS") >> 10, "allocations": sys.getallocatedblocks()} | counts


async def run_rounds(soak, size):
    return [await soak.run_round(size // ROUND_COUNT) for _ in range(ROUND_COUNT)]


def run_check(size, seed):
    with run_provider() as url:
        soak = SoakTest(url, seed)
        _, early, *_, late = asyncio.run(run_rounds(soak, size))
    # The counts of idle connections and pool threads vary, bounded by the number of workers.
    tolerance = {
        "MiB": 16,
        "allocations": 8_000,
        "sockets": WORKER_COUNT,
        "threads": THREAD_COUNT,
        "tasks": 0,
    }
    changes = ", ".join(f"{name} {early[name]:,} to {late[name]:,}" for name in tolerance)
    assert all(late[name] <= early[name] + tolerance[name] for name in tolerance), changes
    assert len(soak.endings) == 4, soak.endings
    return f"{dict(soak.endings)}. From 20% to 100% of the runs: {changes}"
