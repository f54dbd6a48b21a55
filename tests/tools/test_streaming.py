"""Tools that are generators or return streams."""

import asyncio
import dataclasses
import threading
import time
from contextlib import closing
from itertools import islice

import pytest
import reactivex
from reactivex import Subject

from reactive_chat import (
    ChatClient,
    ChatResponse,
    Flux,
    Reasoning,
    ToolCall,
    ToolEvent,
    ToolProgress,
    ToolSpec,
    batch,
    fallback,
    tool,
)
from reactive_chat import operators as chat
from reactive_chat.advisors import memory
from reactive_chat.stores import InProcessStore
from reactive_chat.testing import FakeChatModel, record, replay
from reactive_chat.tools import Tool
from tests.support.server import wait_until
from tests.support.streaming_tools import (
    AgentModel,
    build_client,
    describe_messages,
    list_event_data,
    stream_chunks,
)


def create_sync_tool(items, log, **settings):
    def work():
        try:
            for item in items:
                log.append(item)
                yield item
        finally:
            log.append("closed")

    return tool(work, **settings)


def create_async_tool(items, log, **settings):
    async def work():
        with closing(create_sync_tool(items, log)()) as generator:
            for item in generator:
                yield item

    return tool(work, **settings)


def create_flux_tool(items, log, **settings):
    generate = create_async_tool(items, log)
    return tool(lambda: Flux.from_async_iterable(generate()), name="work", **settings)


every_generator = pytest.mark.parametrize("create_tool", [create_sync_tool, create_async_tool])
every_stream = pytest.mark.parametrize("create_tool", [create_sync_tool, create_async_tool, create_flux_tool])


def get_result(chunks):
    [result] = [result for chunk in chunks for result in chunk.tool_results]
    return result


def read_first_event(flux):
    iterator = iter(flux)
    next(chunk for chunk in iterator if chunk.tool_events)
    return iterator


@every_generator
@pytest.mark.parametrize(
    ("items", "expected"),
    [
        (["a", "b"], "ab"),
        ([], ""),
        ([{"n": 1}, {"n": 2}], '{"n":2}'),
        ([{"n": 1}, "a", "b"], "ab"),
        (["a", "b", [1]], "[1]"),
    ],
)
def test_generator_emits_its_items_and_reduces_them(create_tool, items, expected):
    chunks = list(stream_chunks(create_tool(items, [])))
    assert (list_event_data(chunks), get_result(chunks).text) == (items, expected)


@pytest.mark.parametrize(
    ("select", "expected"),
    [
        (lambda stream: stream.content(), "Hi. Bye."),
        (lambda stream: stream.chat_response(), "Hi. Bye."),
        (lambda stream: stream.content().pipe(chat.sentences()), '["Hi.","Bye."]'),
        (lambda stream: Flux.just(ToolProgress(1)).concat(stream.content()), "Hi. Bye."),
        (lambda stream: reactivex.of(1, 2, ToolProgress(3)), "2"),
    ],
)
def test_observable_is_reduced_by_its_kind(select, expected):
    stream = ChatClient(FakeChatModel(("Hi. ", "Bye."))).prompt("x").stream()
    chunks = list(stream_chunks(tool(lambda: select(stream), name="work")))
    assert get_result(chunks).text == expected and len(list_event_data(chunks)) > 1


def test_progress_reaches_only_the_application():
    store, work = InProcessStore(), create_async_tool([ToolProgress("half"), "all", ToolProgress(1)], [])
    request = build_client(work, advisors=[memory(store)]).prompt("Go").context(conversation_id="1")
    events = [event for chunk in request.stream().chat_response() for event in chunk.tool_events]
    assert events == [
        ToolEvent("c0", "work", "half", True),
        ToolEvent("c0", "work", "all"),
        ToolEvent("c0", "work", 1, True),
    ]
    assert describe_messages(store.messages("1"))[2:] == [("tool", "all"), ("assistant", "Done")]


def test_tool_subclass_streams():
    class Counter(Tool):
        spec = ToolSpec("count")

        async def run(self, arguments, context):
            yield "1"
            yield "2"

    chunks = list(stream_chunks(Counter()))
    assert (list_event_data(chunks), get_result(chunks).text) == (["1", "2"], "12")
    assert asyncio.run(create_sync_tool("ab", []).run("{}", {})) == "ab"


@every_stream
def test_stream_waits_for_demand_and_disposal_closes_it(create_tool):
    log = []
    iterator = read_first_event(stream_chunks(create_tool(range(100), log)))
    time.sleep(0.05)
    assert log == [0]
    iterator.close()
    wait_until(lambda: "closed" in log)
    assert log == [0, "closed"]


@every_generator
def test_must_finish_generator_finishes_after_disposal(create_tool):
    log, store = [], InProcessStore()
    client = build_client(create_tool("abc", log, must_finish=True), advisors=[memory(store)])
    read_first_event(client.prompt("Go").context(conversation_id="1").stream().chat_response()).close()
    wait_until(lambda: ("tool", "abc") in describe_messages(store.messages("1")))
    assert log == [*"abc", "closed"]


def test_must_finish_generator_outlasts_a_stalled_subscriber(monkeypatch):
    monkeypatch.setattr("reactive_chat.tools.channel.MAX_MUST_FINISH_PAUSE", 0.01)
    log = []
    iterator = read_first_event(stream_chunks(create_async_tool("abc", log, must_finish=True)))
    wait_until(lambda: "closed" in log)
    assert list_event_data(iterator) == ["b", "c"]


def test_timeout_excludes_the_wait_for_demand():
    iterator = read_first_event(stream_chunks(create_async_tool("ab", [], timeout=0.3)))
    time.sleep(0.4)
    assert get_result(iterator).text == "ab"


def test_timeout_closes_generators():
    closed, release = [], threading.Event()

    @tool(timeout=0.2)
    def blocking():
        try:
            yield "a"
            release.wait(10)
            yield "b"
            closed.append("advanced")
        finally:
            closed.append("blocking")

    @tool(timeout=0.2)
    async def waiting():
        try:
            yield "a"
            await asyncio.Future()
        finally:
            closed.append("waiting")

    results = build_client(blocking, waiting).prompt("Go").call().chat_response().tool_results
    assert all(result.text.startswith("The tool timed out") for result in results)
    release.set()
    wait_until(lambda: closed == ["waiting", "blocking"])


def test_failure_follows_the_earlier_items():
    def work():
        yield "a"
        raise ValueError("internal")

    chunks = list(stream_chunks(work))
    assert (list_event_data(chunks), get_result(chunks).text) == (["a"], "The tool failed.")


@dataclasses.dataclass
class Account:
    password: str


def test_json_has_neither_reasoning_nor_objects():
    cycle = []
    cycle.append(cycle)
    response = ChatClient(FakeChatModel((Reasoning("private"), "Hi"))).prompt("x").call().chat_response()
    items = [{"r": response}, threading.Lock(), cycle, Account("x"), float("nan"), "\udc80", ["\udc80"]]
    chunks = list(stream_chunks(create_async_tool([*map(ToolProgress, items)], [])))
    assert list_event_data(chunks)[0] is items[0]
    restored = list_event_data(ChatResponse.from_json(chunk.to_json()) for chunk in chunks)
    assert restored == [{"r": "Hi"}, "<lock>", "<list>", {"password": "x"}, None, "\\udc80", "<list>"]


def test_redact_masks_events():
    items = [
        "a hun",
        ToolProgress("hunter2!"),
        "ter2 hu",
        ToolProgress(Account("hunter2")),
        ToolProgress([1]),
    ]
    chunks = list(stream_chunks(create_async_tool(items, [])).pipe(chat.redact("hunter2", replacement="*")))
    assert list_event_data(chunks) == ["a ", "*!", "* ", {"password": "*"}, [1], "hu"]
    assert get_result(chunks).text == "a * hu"


def test_redact_masks_the_chunks_and_events_of_a_sub_agent():
    inner = stream_chunks(create_async_tool(["hun", "ter2"], []))
    agent = ChatClient(FakeChatModel((Reasoning("hunt"), Reasoning("er2"), "hun", "ter2 hu"))).prompt("x")
    tools = tool(lambda: inner, name="a"), tool(lambda: agent.stream().chat_response(), name="b")
    chunks = list(stream_chunks(*tools).pipe(chat.redact("hunter2", replacement="*")))
    events = [event for chunk in chunks for event in chunk.tool_events]
    assert list_event_data(event.data for event in events if event.name == "a") == ["*"]
    answer = Flux.from_iterable(e.data for e in events if e.name == "b").pipe(chat.aggregate()).run()
    assert (answer.result.output.reasoning, answer.text) == ("*", "* hu")


def record_and_replay(chunks, directory):
    list(record(AgentModel(chunks), directory / "run.jsonl").stream("Go"))
    return replay(directory / "run.jsonl").stream("Go")


@pytest.mark.parametrize("is_direct", [False, True])
@pytest.mark.parametrize(
    "rebuild",
    [
        lambda chunks, _: chunks.pipe(chat.coalesce(60)),
        lambda chunks, _: chunks.pipe(chat.split_reasoning()),
        lambda chunks, _: chunks.pipe(chat.redact("secret")),
        lambda chunks, _: chunks.pipe(chat.stop_at("END")),
        lambda chunks, _: chunks.pipe(chat.guard_output(lambda _: True)),
        lambda chunks, _: fallback(AgentModel(chunks), FakeChatModel("x"), recovery="continue").stream("Go"),
        record_and_replay,
    ],
)
def test_operators_keep_events_and_the_order_of_messages(rebuild, is_direct, tmp_path):
    items = [ToolProgress(1), "a", ToolProgress(2), "b"]
    source = stream_chunks(create_async_tool(items, [], return_direct=is_direct))
    chunks = list(rebuild(source, tmp_path))
    assert list_event_data(chunks) == ([1, 2] if is_direct else [1, "a", 2, "b"])
    response = Flux.from_iterable(chunks).pipe(chat.aggregate()).run()
    answer = "ab" if is_direct else "Done"
    assert describe_messages(response.messages) == [("assistant", ""), ("tool", "ab"), ("assistant", answer)]


@pytest.mark.parametrize("is_in_model", [False, True])
def test_checkpoint_replays_events(is_in_model, tmp_path):
    log, path = [], tmp_path / "checkpoint.jsonl"
    chunks = stream_chunks(create_async_tool([ToolProgress({"n": 1}), "a", "b"], log))
    if is_in_model:
        chunks = fallback(AgentModel(chunks), FakeChatModel("x")).stream("Go")
    for _ in range(2):
        [row] = batch([1], lambda _: chunks.to_list().map(list_event_data), checkpoint=path)
        assert (row.value, log.count("closed")) == ([{"n": 1}, "a", "b"], 1)


@pytest.mark.parametrize("items", [["a hun", "ter2"], ["hunter2 h", "i"]])
def test_checkpoint_masks_events(items, tmp_path):
    log, path = [], tmp_path / "checkpoint.jsonl"
    chunks = stream_chunks(create_async_tool(items, log)).pipe(chat.redact("hunter2"))
    for _ in range(2):
        [row] = batch([1], lambda _: chunks, checkpoint=path)
        assert (row.value.text, log.count("closed")) == ("Done", 1)
    assert "ter2" not in path.read_text()


@pytest.mark.parametrize(
    "rebuild",
    [
        lambda chunks, _: chunks.pipe(chat.coalesce(60), chat.split_reasoning()),
        lambda chunks, _: chunks.pipe(chat.guard_output(lambda _: True), chat.stop_at("END")),
        lambda chunks, _: fallback(AgentModel(chunks), FakeChatModel("x")).stream("Go"),
        lambda chunks, _: fallback(AgentModel(chunks.pipe(chat.aggregate())), FakeChatModel("x")).stream(
            "Go"
        ),
        record_and_replay,
    ],
)
@pytest.mark.parametrize("is_direct", [False, True])
def test_operators_keep_steering_messages(rebuild, is_direct, tmp_path):
    messages = Subject()

    async def work():
        yield "a"
        messages.on_next("hunter2 too")
        yield "b"

    model = FakeChatModel(ToolCall("c0", "function", "work", "{}"), "Done")
    request = ChatClient(model, tools=[tool(work, return_direct=is_direct)]).prompt("Go").steer(messages)
    chunks = rebuild(request.stream().chat_response(), tmp_path).pipe(chat.redact("hunter2", replacement="*"))
    assert describe_messages(chunks.pipe(chat.aggregate()).run().messages) == [
        ("assistant", ""),
        ("tool", "ab"),
        *[("assistant", "ab")] * is_direct,
        ("user", "* too"),
        ("assistant", "Done"),
    ]


def test_a_generators_return_value_is_its_result():
    def search():
        yield ToolProgress(1)
        yield "Searching"
        return {"hits": 2}

    chunks = list(stream_chunks(search))
    assert (list_event_data(chunks), get_result(chunks).text) == ([1, "Searching"], '{"hits":2}')


@every_generator
def test_a_long_stream_runs_ahead_by_a_bounded_count(create_tool):
    log = []
    with closing(iter(stream_chunks(create_tool(range(10_000), log)))) as chunks:
        received = list_event_data(islice(chunks, 500))
        time.sleep(0.05)
        assert received == log[: len(received)] and len(log) <= len(received) + 66
    wait_until(lambda: "closed" in log)


@pytest.mark.parametrize("call_count", [1, 2])
@pytest.mark.parametrize("is_streaming", [False, True])
@pytest.mark.parametrize("has_hook", [False, True])
def test_guard_output_withholds_the_result_of_a_blocked_answer(call_count, is_streaming, has_hook):
    def add_hook(request, next):
        return next(request.with_tool_hook(lambda call, proceed: proceed()))

    def stream_guarded(text):
        def answer():
            return (word for word in [text]) if is_streaming else text

        tools = [tool(answer, name=f"answer{n}", return_direct=True) for n in range(call_count)]
        chunks = stream_chunks(*tools, advisors=[add_hook] * has_hook)
        return list(chunks.pipe(chat.guard_output(lambda sentence: "password" not in sentence)))

    assert "password" not in repr([c.to_dict() for c in stream_guarded("Hello. The password is blue")])
    response = reactivex.from_iterable(stream_guarded("Hello.")).pipe(chat.aggregate()).run()
    assert [m.role for m in response.messages] == ["assistant", *["tool"] * call_count, "assistant"]
