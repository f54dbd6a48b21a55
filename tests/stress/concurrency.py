"""Many concurrent streams in one process, with default settings."""

import asyncio

from reactive_chat import chat_model, operators
from tests.benchmarks.worker import read_memory_kib
from tests.stress.provider import get_expected_text, run_provider


async def read_streams(model, questions):
    async def read_stream(question):
        return "".join([text async for text in model.stream(question).pipe(operators.extract_text())])

    return await asyncio.gather(*map(read_stream, questions))


def run_check(size, seed):
    questions = [f"wait {seed}-{index}" for index in range(size)]
    with run_provider(barrier_size=size) as url:
        texts = asyncio.run(read_streams(chat_model("openai:m", base_url=url, api_key="k"), questions))
    assert texts == [get_expected_text(question) for question in questions]
    return f"{size:,} concurrent streams returned the expected text. Peak RSS: {read_memory_kib() >> 10} MiB"
