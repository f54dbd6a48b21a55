"""CPU of each feature on a scripted model, at two sizes: python -m tests.benchmarks.additions [NAME ...]

A cell is µs for each unit, with the feature / without it. A linear feature costs the same at both sizes.
"""

import asyncio
import json
import sys
import tempfile
from functools import partial
from pathlib import Path

from reactivex import never

from reactive_chat import (
    ChatClient,
    Flux,
    OverloadedError,
    ProviderState,
    Text,
    ToolCall,
    batch,
    cached,
    fallback,
    web,
)
from reactive_chat.advisors import memory
from reactive_chat.operators import aggregate, extract_text, guard_output
from reactive_chat.runs import RunManager
from reactive_chat.stores import InProcessStore, SQLiteStore
from reactive_chat.testing import FakeChatModel, record, replay

from .features.asgi import read_text
from .interfaces import INTERFACES, measure_cell

DIRECTORY = tempfile.TemporaryDirectory()
CHUNKS, CALLS, TURNS = ("chunk", 300, 6000), ("tool call", 10, 200), ("turn", 1000, 20_000)
REQUESTS, WRITES = ("request", 100, 1000), ("request", 10, 100)


def create_path():
    return Path(tempfile.mkdtemp(dir=DIRECTORY.name), "data")


def build_text(word_count):
    return " ".join(f"Word{index}" + "." * (index % 12 == 11) for index in range(word_count))


def build_spec(*replies, prompt="Go", **options):
    return ChatClient(FakeChatModel(*replies), **options).prompt(prompt).context(conversation_id="a")


# A case takes a size and `is_enabled`, and returns its jobs and their joined text.
def stream_chunks(build_job, size, is_enabled):
    model = FakeChatModel(text := build_text(size))
    return [build_job(model) if is_enabled else ChatClient(model).prompt("Go")], text


def send_requests(wrap, size, is_enabled):
    model, prompts = FakeChatModel("Yes."), [f"Question {index}" for index in range(size)]
    return list(map(ChatClient(wrap(model, prompts) if is_enabled else model).prompt, prompts)), "Yes." * size


def warm_up(model, prompts):
    for prompt in prompts:
        model.call(prompt)
    return model


def create_replay(model, prompts):
    warm_up(record(model, path := create_path()), prompts)
    return replay(path)


def record_each(size, is_enabled):
    model, path = FakeChatModel("Yes."), create_path()
    flux = Flux.defer(
        lambda: (record(model, path) if is_enabled else model).stream("Go").pipe(extract_text())
    )
    return [flux] * size, "Yes." * size


class PrefixModel(FakeChatModel):
    def accepts_prefix(self, options):
        return True


def continue_answer(size, is_enabled):
    words = [f" Word{index}" for index in range(size)]
    failing = FakeChatModel((*words[: size // 2], OverloadedError("Busy")))
    second = PrefixModel(lambda prompt: words[size // 2 * (len(prompt.messages) - 1) :])
    model = fallback(failing, second, recovery="continue")
    return [ChatClient(model if is_enabled else FakeChatModel(tuple(words))).prompt("Go")], "".join(words)


def read_citations(size, is_enabled):
    state = ProviderState("anthropic", {"citations": [{"url": "https://example.com", "cited_text": "Yes."}]})
    answer = FakeChatModel((Text("Yes.", state),) * size).stream("Go").pipe(aggregate())
    return [
        answer.map(lambda r: "".join(c.quote for c in r.citations) if is_enabled else r.text)
    ], "Yes." * size


def stream_tool(is_sub_agent, size, is_enabled):
    agent = build_spec(text := build_text(size))

    def search():
        return agent.stream().content() if is_sub_agent else Flux.from_iterable(range(size)).map(lambda _: 1)

    spec = build_spec(ToolCall("1", "function", "search", "{}"), "Done.", tools=[search])
    return ([spec], "Done.") if is_enabled else ([agent], text)


def call_tools(is_parallel, size, is_enabled):
    async def search() -> str:
        return "A result. " * 50

    calls = [ToolCall(f"call_{index}", "function", "search", "{}") for index in range(size)]
    replies = [tuple(calls)] if is_parallel else [("Let", " me", " search.", call) for call in calls]
    spec = build_spec(*replies, "Done.", advisors=[memory()] * is_enabled)
    return [spec.tools(search, max_rounds=size).stream().content().take_last(1)], "Done."


def converse(store, size, is_enabled, **options):
    advisors = [memory(store, max_messages=20, **options)] * is_enabled
    return [build_spec("Yes.", advisors=advisors)] * size, "Yes." * size


def attach_runs(store, run_count, subscriber_count, chunk_count, is_enabled):
    runs, spec = RunManager(store), build_spec(text := build_text(chunk_count))

    def start_run(_):
        if not is_enabled:
            return Flux.from_iterable([spec.stream().chat_response()] * subscriber_count)
        chunks = runs.attach(runs.start(spec.stream().chat_response())).map(lambda event: event.chunk)
        return Flux.from_iterable([chunks] * subscriber_count)

    streams = Flux.from_iterable(range(run_count)).flat_map(start_run)
    texts = streams.flat_map(
        lambda chunks: chunks.pipe(extract_text()).reduce(str.__add__, ""), concurrency=10**4
    )
    return [texts], text * run_count * subscriber_count


def respond(create_response):
    return partial(stream_chunks, lambda model: lambda: read_text(create_response(model.stream("Go"))))


def apply_request(parse, is_stored, size, is_enabled):
    """The unit is an earlier turn, in the store or in the body, of each of 10 requests."""
    store, text = InProcessStore(), build_text(50)
    for _ in range(size // 10 * is_stored):
        store.add_turn("a", [text, {"role": "assistant", "content": text}])
    roles = ["user", "assistant"] * (0 if is_stored else size // 10) + ["user"]
    history = [{"role": role, "content": text} for role in roles]
    parts = {"parts": [{"type": "text", "text": text}]} if parse is web.parse_ai_sdk_request else {}
    messages = [message | parts | {"id": f"m{index}"} for index, message in enumerate(history)]
    body = json.dumps({"threadId": "a", "runId": "r", "messages": messages})
    spec = build_spec("Yes.", prompt=None, advisors=[memory(store)] * is_stored)
    apply = (lambda: parse(body).apply(spec)) if is_enabled else lambda: spec.messages(history)
    return [Flux.defer(lambda: apply().stream().content())] * 10, "Yes." * 10


def run_batch(method, size, is_enabled):
    model, items = FakeChatModel("Yes.", provider="openai", name="gpt-4o-mini"), list(map(str, range(size)))
    rows = batch(
        items, model.stream, progress=False, checkpoint=create_path() if method == "checkpoint" else None
    )

    async def collect():
        if method == "estimate":
            return "Yes." * (await rows.aestimate()).request_count
        return "".join((await asyncio.to_thread(rows.to_polars))["text"])

    job = collect if method in ("estimate", "to_polars") else rows.map(lambda row: row.value.text)
    return [job] if is_enabled else list(map(ChatClient(model).prompt, items)), "Yes." * size


def cache_model(model, prompts=(), path=None):
    return warm_up(cached(model, path or InProcessStore()), prompts)


BATCH_METHODS = "rows", "checkpoint", "estimate", "to_polars"
guard = guard_output(lambda sentence: True)
CASES = {
    "cache miss": (REQUESTS, partial(send_requests, lambda model, _: cache_model(model))),
    "cache miss, long": (CHUNKS, partial(stream_chunks, lambda m: ChatClient(cache_model(m)).prompt("Go"))),
    "cache hit": (REQUESTS, partial(send_requests, cache_model)),
    "cache hit, SQLite": (WRITES, partial(send_requests, lambda m, p: cache_model(m, p, create_path()))),
    "fallback": (REQUESTS, partial(send_requests, lambda m, _: fallback(m, m, recovery="restart"))),
    "fallback, continued": (CHUNKS, continue_answer),
    "guard_output": (CHUNKS, partial(stream_chunks, lambda m: m.stream("Go").pipe(guard, extract_text()))),
    "steer": (CHUNKS, partial(stream_chunks, lambda model: ChatClient(model).prompt("Go").steer(never()))),
    "citations": (("citation", 100, 3000), read_citations),
    "streaming tool": (CHUNKS, partial(stream_tool, False)),
    "sub-agent": (CHUNKS, partial(stream_tool, True)),
    "memory, tool rounds": (CALLS, partial(call_tools, False)),
    "memory, parallel calls": (CALLS, partial(call_tools, True)),
    "memory, SQLite": (WRITES, lambda *arguments: converse(SQLiteStore(create_path()), *arguments)),
    "compaction": (REQUESTS, partial(converse, None, compact_with=FakeChatModel("A summary."))),
    "run": (CHUNKS, partial(attach_runs, None, 1, 1)),
    "run, SQLite": (CHUNKS, lambda *arguments: attach_runs(SQLiteStore(create_path()), 1, 1, *arguments)),
    "runs": (("run", 50, 500), lambda size, is_enabled: attach_runs(None, size, 1, 5, is_enabled)),
    "run subscribers": (("subscriber", 50, 500), lambda size, flag: attach_runs(None, 1, size, 20, flag)),
    **{f.__name__: (CHUNKS, respond(f)) for f in (web.sse_response, web.ai_sdk_response, web.ag_ui_response)},
    "request, AI SDK": (TURNS, partial(apply_request, web.parse_ai_sdk_request, False)),
    "request, AG-UI": (TURNS, partial(apply_request, web.parse_ag_ui_request, False)),
    "request, memory": (TURNS, partial(apply_request, web.parse_ai_sdk_request, True)),
    **{f"batch {method}": (REQUESTS, partial(run_batch, method)) for method in BATCH_METHODS},
    "record": (("request", 300, 3000), record_each),
    "replay": (("request", 300, 3000), partial(send_requests, create_replay)),
}


def print_table(names, scale=1.0):
    print(f"| Feature | Size | {' | '.join(INTERFACES)} |\n{'|---' * (len(INTERFACES) + 2)}|")
    for name, ((unit, *sizes), create_case) in CASES.items():
        if not names or any(map(name.startswith, names)):
            measure_cell(create_case, 4, "async for")  # Loads the modules that are imported on first use.
            for size in (max(4, int(size * scale)) for size in sizes):
                cells = " | ".join(measure_cell(create_case, size, interface) for interface in INTERFACES)
                print(f"| {name} | {size:,} {unit}s | {cells} |", flush=True)


if __name__ == "__main__":
    print_table(sys.argv[1:])
