"""The latency of durable runs on two workers: python -m tests.benchmarks.runs

A run starts on one worker, and is read and stopped through the other. The baseline streams without a run.
"""

import argparse
import asyncio
import time
import uuid
from statistics import median, quantiles

from tests.support.cluster import run_cluster
from tests.support.stores import run_postgres, run_redis

from .__main__ import raise_open_file_limit

INTERVAL = 0.04


async def read_delays(events, skipped_count):
    """Return the seconds from the provider's write to the client's read, for each later delta."""
    texts = (event.data["text"] async for event in events if event.name == "text")
    return [time.monotonic() - float(text.split("@")[1]) async for text in texts][skipped_count:]


async def start_run(cluster, index, question):
    """Return the run's URL on the worker that does not produce it."""
    run_id = await cluster.request_json("POST", f"{cluster.workers[index % 2].url}/runs", question=question)
    return f"{cluster.workers[1 - index % 2].url}/runs/{run_id}"


async def measure_delays(cluster, run_count, delta_count, is_durable):
    """Return the delays, and the workers' CPU seconds per delta."""

    async def read_answer(index):
        question = f"{uuid.uuid4()} {delta_count} {INTERVAL} 0"
        if is_durable:
            events = cluster.read_events(await start_run(cluster, index, question))
        else:
            events = cluster.read_events(f"{cluster.workers[index % 2].url}/direct", question=question)
        # The first deltas precede the subscriber's connection.
        return await read_delays(events, delta_count // 5)

    async def read_cpu_time():
        return sum([await cluster.request_json("GET", f"{worker.url}/cpu") for worker in cluster.workers])

    start = await read_cpu_time()
    delays = [delay for each in await asyncio.gather(*map(read_answer, range(run_count))) for delay in each]
    return delays, (await read_cpu_time() - start) / (run_count * delta_count)


async def measure_stops(cluster, run_count):
    """Stop one run at a time, and replace it, so that `run_count` runs are always streaming."""
    stop_times = {}

    async def start_endless_run(index):
        question_id = str(uuid.uuid4())
        url = await start_run(cluster, index, f"{question_id} 1000000 {INTERVAL} 0")
        return question_id, url, asyncio.create_task(read_delays(cluster.read_events(url), 0))

    async def stop_run(question_id, url, reader):
        stop_times[question_id] = time.monotonic()
        await cluster.request_json("DELETE", url)
        await reader

    runs = await asyncio.gather(*map(start_endless_run, range(run_count)))
    await asyncio.sleep(1)
    replacements = []
    for index, run in enumerate(runs):
        await stop_run(*run)
        replacements.append(await start_endless_run(index))
    await asyncio.gather(*(stop_run(*run) for run in replacements))
    close_times = (await cluster.request_json("GET", cluster.provider.url))["close_times"]
    return [close_times[question_id] - stop_times[question_id] for question_id, *_ in runs]


def format_latency(samples):
    return f"{median(samples) * 1e3:.1f} / {quantiles(samples, n=100)[98] * 1e3:.1f}"


async def measure_store(url, run_count, delta_count):
    async with run_cluster(url) as cluster:
        await measure_delays(cluster, 4, 5, is_durable=True)
        direct, direct_cpu = await measure_delays(cluster, run_count, delta_count, is_durable=False)
        durable, durable_cpu = await measure_delays(cluster, run_count, delta_count, is_durable=True)
        stops = await measure_stops(cluster, run_count)
    latencies = " | ".join(map(format_latency, (direct, durable, stops)))
    return f"{latencies} | {direct_cpu * 1e6:.0f} | {durable_cpu * 1e6:.0f}"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks.runs", description=__doc__)
    parser.add_argument("--runs", type=int, default=100, help="concurrent runs (default: 100)")
    parser.add_argument("--deltas", type=int, default=250, help="deltas in each run (default: 250)")
    arguments = parser.parse_args()
    raise_open_file_limit()
    print("Latencies are the median / 99th percentile in ms. CPU is both workers', in µs per delta.\n")
    print("| Store | Direct delay | Run delay | Stop | Direct CPU | Run CPU |\n|---|---|---|---|---|---|")
    for name, run_server in ("Redis", run_redis), ("PostgreSQL", run_postgres):
        with run_server() as url:
            print(f"| {name} | {asyncio.run(measure_store(url, arguments.runs, arguments.deltas))} |")


if __name__ == "__main__":
    main()
