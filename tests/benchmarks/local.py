"""Throughput of the local model: `python -m tests.benchmarks.local`.

To measure another checkout, put it first: `PYTHONPATH=OTHER python -P tests/benchmarks/local.py`.
"""

import argparse
import asyncio
import time
from statistics import median

import reactive_chat

TOPICS = "cat", "ship", "king", "storm", "robot", "forest", "doctor", "city"
PROMPTS = [f"Write a very long story about a {topic}." for topic in TOPICS]
# The engine batches only sequences of equal length, so prompts of different lengths are slower.
UNEQUAL_PROMPTS = [prompt + " Add detail." * index for index, prompt in enumerate(PROMPTS)]


async def measure_throughput(model, prompts, max_tokens):
    """Return the completion tokens per second of concurrent requests, including their prefill."""
    start = time.perf_counter()
    responses = await asyncio.gather(*(model.acall(prompt, max_tokens=max_tokens) for prompt in prompts))
    token_count = sum(response.metadata.usage.completion_tokens for response in responses)
    return token_count / (time.perf_counter() - start)


async def run_benchmark(name, repeat_count):
    model, start = reactive_chat.chat_model(name), time.perf_counter()
    await model.acall("Hi", max_tokens=1)
    print(
        f"{reactive_chat.__path__[0]}, {model!r}\nload and first token: {time.perf_counter() - start:.1f} s"
    )
    for label, prompts, max_tokens in [
        ("1 stream of 60 tokens", PROMPTS[:1], 60),
        ("8 streams of 30 tokens", PROMPTS, 30),
        ("8 streams of 30 tokens, unequal prompts", UNEQUAL_PROMPTS, 30),
    ]:
        # A different first word in each repetition, so that the engine's prefix cache has no whole prompt.
        rates = [
            await measure_throughput(model, [f"{len(label)}{index}. {p}" for p in prompts], max_tokens)
            for index in range(repeat_count)
        ]
        print(f"{label}: {median(rates):.1f} tokens/s", flush=True)
    for word_count in 70, 970:  # The template adds 30 tokens.
        start = time.perf_counter()
        response = await model.acall(f"{word_count}" + " word" * word_count, max_tokens=1)
        print(
            f"prompt of {response.metadata.usage.prompt_tokens} tokens: {time.perf_counter() - start:.1f} s"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="local:")
    parser.add_argument("--repeat", type=int, default=3)
    arguments = parser.parse_args()
    asyncio.run(run_benchmark(arguments.model, arguments.repeat))
