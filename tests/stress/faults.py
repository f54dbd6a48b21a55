"""Fallback, hedging, a cache, tools, memory, a budget, runs and operators, against a faulty server."""

import asyncio
import random
import tempfile
from collections import Counter
from urllib.request import ProxyHandler, build_opener

import msgspec

from reactive_chat import ChatClient, ChatError, Timeouts, cached, chat_model, fallback, hedge
from reactive_chat import operators as chat
from reactive_chat.advisors import budget, memory, meter
from reactive_chat.runs import RunManager
from reactive_chat.stores import SQLiteStore
from tests.stress.provider import FAULTS, get_expected_text, run_provider
from tests.stress.stages import add_stages

WORKER_COUNT = 32
TIMEOUT_SECONDS = 120


class Pipeline:
    def __init__(self, url, store):
        timeouts = Timeouts(first_content=0.5, idle=0.3)
        first, second, third = (
            chat_model(f"openai:{name}", base_url=url, api_key="k", retries=1, timeouts=timeouts)
            for name in ("first", "second", "third")
        )
        model = fallback(hedge(first, second, after=0.01), third, cool_down=0.1, recovery="restart")
        self.runs = RunManager(store)
        self.store, self.budget = store, budget(tokens=10**12, store=store)
        self.records, self.tool_runs, self.endings = [], Counter(), {}
        advisors = [memory(store), self.budget, meter(self.records.append)]
        self.client = ChatClient(cached(model, store), tools=[self.record_call], advisors=advisors)

    def record_call(self, question: str) -> str:
        self.tool_runs[question] += 1
        return "recorded"

    async def run_request(self, question, rng):
        request, deltas = self.client.prompt(question).context(conversation_id=question), []
        endings = self.endings.setdefault(question, [])
        ended, loop = asyncio.Event(), asyncio.get_running_loop()

        def record_ending(error=None):
            endings.append(error)
            loop.call_soon_threadsafe(ended.set)

        def call_blocking():
            try:
                deltas.append(request.call().content())
            except Exception as error:
                return record_ending(error)
            return record_ending()

        def subscribe():
            chunks.pipe(chat.extract_text()).subscribe(deltas.append, record_ending, record_ending)

        def on_run_event(event):
            deltas.clear() if event.chunk.is_reset else deltas.append(event.chunk.text)

        chunks = add_stages(request.stream().chat_response(), rng)
        if (mode := rng.choice(["loop", "pool", "call", "run"])) == "loop":
            subscribe()
        elif mode == "run":
            self.runs.attach(await self.runs.astart(chunks)).subscribe(
                on_run_event, record_ending, record_ending
            )
        else:
            await asyncio.to_thread(call_blocking if mode == "call" else subscribe)
        await ended.wait()
        text, expected, [error] = "".join(deltas), get_expected_text(question), endings
        assert text == expected if error is None else isinstance(error, ChatError), (question, text, error)
        assert expected.startswith(text), (question, text)
        stored = [message.text for message in await asyncio.to_thread(self.store.messages, question)]
        if error is None:
            assert stored == [question, "", "recorded", expected], stored
        elif self.tool_runs[question]:
            assert stored == [question, "", "recorded", *filter(None, [text])], (stored, text, error)
        else:
            assert stored == []

    async def run_requests(self, size, seed):
        async def run_worker():
            for index in indexes:
                async with asyncio.timeout(TIMEOUT_SECONDS):
                    await self.run_request(f"random {index}", random.Random(f"{seed} {index}"))

        indexes = iter(range(size))
        await asyncio.gather(*(run_worker() for _ in range(WORKER_COUNT)))
        await asyncio.sleep(1)  # Lets a duplicate terminal event or a late request arrive.


def run_check(size, seed):
    with run_provider(seed) as url, tempfile.TemporaryDirectory() as directory:
        pipeline = Pipeline(url, SQLiteStore(f"{directory}/store.db"))
        asyncio.run(pipeline.run_requests(size, seed))
        server_stats = msgspec.json.decode(build_opener(ProxyHandler({})).open(url).read())
        spend = pipeline.budget.spent()
    assert set(map(len, pipeline.endings.values())) == {1} == set(pipeline.tool_runs.values())
    assert server_stats["fault_counts"].keys() >= set(FAULTS)
    metered = Counter(record.context["conversation_id"] for record in pipeline.records)
    unmetered = Counter(server_stats["request_counts"]) - metered
    assert not unmetered, unmetered
    assert spend.tokens == sum(record.usage.total_tokens for record in pipeline.records)
    assert spend.reserved == 0
    assert spend.requests <= len(pipeline.records)
    endings = Counter(type(error).__name__ if error else "completed" for [error] in pipeline.endings.values())
    request_count = sum(server_stats["request_counts"].values())
    return f"{dict(endings)}. Requests: {request_count:,} received, {len(pipeline.records):,} metered"
