"""Concurrent runs on two workers, with random disconnects and stops, and a worker that is killed."""

import asyncio
import random
import time
from collections import Counter
from contextlib import aclosing, suppress

import aiohttp

from tests.support.cluster import run_cluster
from tests.support.stores import run_postgres, run_redis

DELTA_COUNT = 30
LEASE_TIMEOUT = 10
DISCONNECT_PROBABILITY = 0.1
STOP_PROBABILITY = 0.2
END_EVENTS = "done", "error"


class Scenario:
    def __init__(self, cluster, run_count, seed):
        self.cluster, self.run_count, self.seed = cluster, run_count, seed
        self.victim, self.survivor = cluster.workers
        self.is_killed, self.kill_time = asyncio.Event(), 0
        self.counts, self.error_delays = Counter(), []

    async def kill_worker(self):
        while not (await self.cluster.request_json("GET", self.cluster.provider.url))["all_open"]:
            await asyncio.sleep(0.05)
        self.victim.process.kill()
        self.kill_time = time.monotonic()
        self.is_killed.set()

    async def follow_run(self, path, rng):
        """Read a run to its end as an EventSource does, through either worker."""
        events, last_id = [], None
        while not events or events[-1].name not in END_EVENTS:
            worker = self.survivor if self.is_killed.is_set() else rng.choice(self.cluster.workers)
            self.counts["connections"] += 1
            with suppress(aiohttp.ClientError if worker is self.victim else ()):
                async with aclosing(self.cluster.read_events(worker.url + path, last_id)) as stream:
                    async for event in stream:
                        events.append(event)
                        last_id = event.id or last_id
                        if rng.random() < DISCONNECT_PROBABILITY:
                            break
        return events

    async def stop_run(self, path, delay):
        await self.is_killed.wait()
        await asyncio.sleep(delay)
        await self.cluster.request_json("DELETE", self.survivor.url + path)

    async def check_run(self, index):
        cluster, rng = self.cluster, random.Random(f"{self.seed} {index}")
        producer, question = cluster.workers[index % 2], f"{index} {DELTA_COUNT} 0.3 {self.run_count}"
        path = f"/runs/{await cluster.request_json('POST', f'{producer.url}/runs', question=question)}"
        stops = [self.stop_run(path, rng.random() * 3)] if rng.random() < STOP_PROBABILITY else []
        events, *_ = await asyncio.gather(self.follow_run(path, rng), *stops)
        if producer is self.victim:
            self.error_delays.append(time.monotonic() - self.kill_time)

        assert events == [event async for event in cluster.read_events(self.survivor.url + path)]
        deltas = [event.data["text"] for event in events if event.name == "text"]
        assert [int(delta.split("@")[0]) for delta in deltas] == list(range(len(deltas)))
        ending = [e.data.get("reason", e.name) for e in events if e.name in ("finish", *END_EVENTS)]
        if producer is self.victim:
            assert ending == ["error"], ending
        else:
            is_complete = ending == ["stop", "done"] and len(deltas) == DELTA_COUNT
            assert is_complete or (stops and ending == ["cancelled", "done"]), ending
            assert await cluster.request_json("GET", f"{producer.url}/answers/{index}") == ["".join(deltas)]
        self.counts[ending[0]] += 1


async def check_store(store_url, run_count, seed):
    async with run_cluster(store_url, LEASE_TIMEOUT) as cluster:
        scenario = Scenario(cluster, run_count, seed)
        await asyncio.gather(scenario.kill_worker(), *map(scenario.check_run, range(run_count)))
        state = await cluster.request_json("GET", cluster.provider.url)
    assert state["request_counts"] == dict.fromkeys(map(str, range(run_count)), 1)
    counts = scenario.counts
    return (
        f"{counts['stop']} completed, {counts['cancelled']} stopped, and {counts['error']} failed within "
        f"{max(scenario.error_delays):.1f} s of the kill, over {counts['connections']:,} connections"
    )


def run_check(size, seed):
    with run_redis() as url:
        redis_summary = asyncio.run(check_store(url, size, seed))
    with run_postgres() as url:
        postgres_summary = asyncio.run(check_store(url, size, seed))
    return f"{size:,} runs. Redis: {redis_summary}. PostgreSQL: {postgres_summary}"
