"""Client CPU for a batch of short prompts, compared with the openai SDK under a semaphore.

python -m tests.benchmarks.batch [ROWS]
"""

import asyncio
import os
import subprocess
import sys
import time

from .loads import Load
from .runner import ROOT, Runner, measure_medians

CONCURRENCY = 64
SAMPLE_COUNT = 3
LOAD = Load("request", chunks=5, requests=0)


def prepare_ours(url):
    from reactive_chat import batch, chat_model

    model = chat_model("openai:gpt-test", base_url=url, api_key="key")

    async def run_batch(prompts):
        return [row.value.text async for row in batch(prompts, model.stream, CONCURRENCY, progress=False)]

    return run_batch


def prepare_sdk(url, aiohttp=False):
    import openai

    http_client = openai.DefaultAioHttpClient() if aiohttp else None
    client = openai.AsyncOpenAI(base_url=url, api_key="key", http_client=http_client)
    semaphore = asyncio.Semaphore(CONCURRENCY)

    async def send_request(prompt):
        async with semaphore:
            messages = [{"role": "user", "content": prompt}]
            stream = await client.chat.completions.create(model="gpt-test", messages=messages, stream=True)
            return "".join([chunk.choices[0].delta.content or "" async for chunk in stream if chunk.choices])

    return lambda prompts: asyncio.gather(*map(send_request, prompts))


CLIENTS = {
    "reactive_chat": prepare_ours,
    "openai": prepare_sdk,
    "openai[aiohttp]": lambda url: prepare_sdk(url, aiohttp=True),
}


async def measure_cpu_seconds(name, url, row_count):
    run_batch = CLIENTS[name](url)
    prompts = [f"message_{index}: why is the sky blue?" for index in range(row_count)]
    await run_batch(prompts[:CONCURRENCY])
    start = time.process_time()
    texts = await run_batch(prompts)
    cpu = time.process_time() - start
    if texts != ["".join(LOAD.generate_tokens())] * row_count:
        raise ValueError(f"{name} returned incorrect text")
    return cpu


def take_sample(name, row_count):
    runner = Runner(timeout=None)
    with runner.run_server("openai", LOAD._replace(streams=0)) as origin:
        command = [sys.executable, "-m", __spec__.name, str(row_count), name, f"{origin}/v1"]
        return float(subprocess.check_output(command, cwd=ROOT, env=runner.environment))


def main(row_count):
    seconds = measure_medians(lambda name: take_sample(name, row_count), CLIENTS, SAMPLE_COUNT)
    for name, cpu in zip(CLIENTS, seconds, strict=True):
        print(f"{name:16} {cpu:6.2f} s {cpu / row_count * 1e6:6.0f} µs a row {cpu / seconds[0]:5.1f}x")


if __name__ == "__main__":
    row_count = int(sys.argv[1]) if sys.argv[1:] else 10_000
    if sys.argv[2:]:
        measurement = measure_cpu_seconds(*sys.argv[2:], row_count)
        print(asyncio.new_event_loop().run_until_complete(measurement), flush=True)
        os._exit(0)  # Skips the clients' exit handlers, as the other workers do.
    else:
        main(row_count)
