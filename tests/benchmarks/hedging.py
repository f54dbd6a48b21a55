"""The effect of `hedge` on time to first content and on request count, with long-tail latency."""

import asyncio
import random
import time
from collections import Counter
from statistics import median, quantiles

from reactive_chat import hedge
from tests.support.openai_chat import create_mock_model, encode_response
from tests.support.server import Reply, Server

PROMPT_COUNT, CONCURRENCY = 1000, 20
TYPICAL_SECONDS, SLOW_SECONDS, SLOW_FRACTION = (0.03, 0.07), (0.5, 1.5), 0.05


def create_long_tail_handler():
    """The delay depends only on the prompt and its attempt number, so runs are reproducible."""
    attempt_counts = Counter()

    def handle_request(request):
        prompt = request.json["messages"][0]["content"]
        attempt_counts[prompt] += 1
        rng = random.Random(f"{prompt}/{attempt_counts[prompt]}")
        delay = rng.uniform(*(SLOW_SECONDS if rng.random() < SLOW_FRACTION else TYPICAL_SECONDS))
        role, *rest = encode_response("Hello")
        return Reply(role, delay, b"".join(rest))

    return handle_request


async def measure_latencies(model, prompts):
    indexes, latencies = iter(range(prompts)), []

    async def run_worker():
        for index in indexes:
            start = time.perf_counter()
            arrivals = [time.perf_counter() async for chunk in model.stream(str(index)) if chunk.text]
            latencies.append(arrivals[0] - start)

    await asyncio.gather(*(run_worker() for _ in range(CONCURRENCY)))
    return latencies


def measure_hedging(after, prompts=PROMPT_COUNT):
    """Return each prompt's seconds to first content, and the number of requests that the server received."""
    with Server() as server:
        model = create_mock_model(server.reply(create_long_tail_handler()))
        if after is not None:
            model = hedge(model, model, after=after)
        return asyncio.run(measure_latencies(model, prompts)), len(server.requests)


def main():
    print(f"{PROMPT_COUNT} prompts, {CONCURRENCY} concurrent. Seconds to first content at the server:")
    print(f"{TYPICAL_SECONDS} typically, {SLOW_SECONDS} for {SLOW_FRACTION:.0%} of requests.\n")
    print("| Model | Median, ms | 99th percentile, ms | Requests |\n|---|---|---|---|")
    for after in None, 0.1, 0.25:
        latencies, request_count = measure_hedging(after)
        name = "alone" if after is None else f"`hedge(after={after})`"
        p99 = quantiles(latencies, n=100)[-1]
        print(f"| {name} | {median(latencies) * 1000:.0f} | {p99 * 1000:.0f} | {request_count} |", flush=True)


if __name__ == "__main__":
    main()
