"""`fallback(recovery="restart")`, and each consumer of its reset chunk."""

import asyncio
import threading
from decimal import Decimal

import httpx
import pytest
import reactivex
from opentelemetry.sdk.trace import TracerProvider
from reactivex import operators as ops

from reactive_chat import (
    AllModelsFailedError,
    AssistantMessage,
    ChatClient,
    ChatModel,
    ChatResponse,
    ConfigurationError,
    Generation,
    OverloadedError,
    Price,
    Reasoning,
    ServerError,
    Status,
    ToolCall,
    ToolCallDelta,
    Usage,
    advisors,
    fallback,
    hedge,
)
from reactive_chat import operators as chat
from reactive_chat.notebook import show, to_dataframe
from reactive_chat.stores import InProcessStore
from reactive_chat.testing import FakeChatModel, record, replay
from reactive_chat.web import chat_completions_response, sse_response
from tests.contract.composition.harness import SpanCollector
from tests.support.streams import collect_items

ANSWER = "New answer."


def create_failing_model(*steps, name="first"):
    return FakeChatModel((*(steps or ["Old. ", "Text"]), Usage(10, 5), OverloadedError("Busy")), name=name)


@pytest.fixture
def backup():
    return FakeChatModel(("New", " answer.", Usage(20, 2)), name="backup")


@pytest.fixture
def model(backup):
    return fallback(create_failing_model(), backup, recovery="restart")


def describe_chunks(chunks):
    return "".join("|" if chunk.is_reset else chunk.text for chunk in chunks)


def test_an_unknown_recovery_is_rejected(backup):
    with pytest.raises(ConfigurationError, match="Unknown recovery 'retry'"):
        fallback(backup, recovery="retry")


def test_one_reset_separates_two_requests_of_one_run(model):
    chunks = list(model.stream("Hi"))
    (reset,) = [chunk for chunk in chunks if chunk.is_reset]
    assert describe_chunks(chunks) == f"Old. Text|{ANSWER}"
    assert not (reset.is_terminal or reset.is_finishing)
    assert reset.metadata.request_id == chunks[0].metadata.request_id != chunks[-1].metadata.request_id
    assert len({chunk.metadata.run_id for chunk in chunks}) == 1
    assert ChatResponse.from_json(reset.to_json()) == reset
    assert chunks[0].is_reset is False and "reset" not in chunks[0].to_dict()


@pytest.mark.parametrize(
    "operator",
    [
        ops.map(lambda chunk: ChatResponse.from_json(chunk.to_json())),
        chat.skip_empty(),
        chat.coalesce(60),
        chat.redact("Text!"),
        chat.stop_at("Text!"),
        chat.stop_at("TextNew"),
        chat.stop_when(reactivex.never()),
        chat.split_reasoning(),
        advisors.attach(source="test"),
    ],
)
@pytest.mark.parametrize("aggregate", [chat.aggregate(), chat.aggregate_each()])
def test_an_aggregate_has_the_new_text_and_all_usage(model, operator, aggregate):
    (response,) = model.stream("Hi").pipe(operator, aggregate)
    assert [message.text for message in response.messages] == [ANSWER]
    assert (response.text, response.metadata.model) == (ANSWER, "backup")
    assert response.metadata.usage == Usage(30, 7, estimated=True)


def test_an_open_think_tag_ends_at_the_reset(backup):
    model = fallback(create_failing_model("<think>Hm</thi"), backup, recovery="restart")
    assert (
        model.stream("Hi").pipe(chat.split_reasoning(), chat.aggregate()).run().result.output.content
        == ANSWER
    )


def test_each_request_has_its_own_price(model):
    prices = {"fake:first": Price(1_000_000, 0), "fake:backup": Price(0, 1_000_000)}
    assert model.stream("Hi").pipe(chat.accumulate_cost(prices)).run() == Decimal(12)
    assert model.stream("Hi").pipe(chat.accumulate_usage()).run().total_tokens == 37


def test_a_stop_at_the_reset_stores_no_text_and_sends_no_request(model, backup):
    signal, store = threading.Event(), InProcessStore()
    request = ChatClient(model, advisors=[advisors.memory(store)]).prompt("Hi").context(conversation_id="c")
    stop_at_reset = ops.do_action(lambda chunk: chunk.is_reset and signal.set())
    response = (
        request.stream().chat_response().pipe(chat.stop_when(signal), stop_at_reset, chat.aggregate()).run()
    )
    assert (response.text, response.result.metadata.finish_reason) == ("", "cancelled")
    assert response.metadata.usage.total_tokens == 15
    assert [message.text for message in store.messages("c")] == ["Hi"]
    assert not backup.prompts


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("operator", [chat.extract_text(), chat.extract_reasoning(), chat.sentences()])
def test_final_output_gets_the_original_error(backup, operator, is_shared):
    first = create_failing_model(Reasoning("Hm"), "Old. ", "Text")
    stream = fallback(first, backup, recovery="restart").stream("Hi")
    items, error = collect_items((stream.share() if is_shared else stream).pipe(operator))
    assert items and "New" not in "".join(items)
    assert (type(error), error.message, error.partial.text) == (OverloadedError, "Busy", "Old. Text")
    assert not backup.prompts


def test_text_of_rebuilt_chunks_is_not_spliced(model):
    rebuild = ops.map(lambda chunk: ChatResponse([Generation(AssistantMessage(chunk.text.upper()))]))
    texts, error = collect_items(model.stream("Hi").pipe(rebuild, chat.extract_text()))
    assert ("".join(texts), type(error)) == ("OLD. TEXT", OverloadedError)


def test_each_request_has_a_span(model):
    provider, collector = TracerProvider(shutdown_on_exit=False), SpanCollector()
    provider.add_span_processor(collector)
    client = ChatClient(model, advisors=[advisors.telemetry(tracer_provider=provider)])
    list(client.prompt("Hi").stream().chat_response())
    statuses = {span["name"]: span["reactive_chat.status"] for span in collector.describe_spans()}
    assert statuses == {"invoke_agent": "completed", "chat first": "error", "chat backup": "completed"}


def test_a_refused_restart_is_an_error_upstream_too(model):
    endings, store = [], InProcessStore()
    request = ChatClient(model, advisors=[advisors.memory(store)]).prompt("Hi").context(conversation_id="c")
    collect_items(request.stream().chat_response().pipe(chat.on_end(endings.append), chat.extract_text()))
    assert [ending.status for ending in endings] == [Status.ERROR]
    assert not store.messages("c")


@pytest.mark.parametrize(
    ("step", "operator"),
    [
        (Reasoning("Hm"), chat.extract_text()),
        (ToolCallDelta(0, "call_1", "search", '{"q'), chat.extract_text()),
        ("An unfinished sentence", chat.sentences()),
    ],
)
def test_a_consumer_that_emitted_nothing_continues(backup, step, operator):
    model = fallback(create_failing_model(step), backup, recovery="restart")
    assert "".join(model.stream("Hi").pipe(operator)) == ANSWER


def test_text_of_another_run_does_not_prevent_a_restart(backup):
    model = fallback(create_failing_model(Reasoning("Hm")), backup, recovery="restart")
    assert "".join(model.stream("Hi").pipe(ops.repeat(2), chat.extract_text())) == ANSWER * 2


def test_each_subscriber_of_a_shared_stream_has_its_own_outcome(model):
    async def subscribe_twice():
        shared = model.stream("Hi").pipe(ops.publish()).auto_connect(2)
        streams = shared.pipe(chat.extract_text()), shared.pipe(chat.aggregate())
        return await asyncio.gather(*streams, return_exceptions=True)

    error, response = asyncio.run(subscribe_twice())
    assert (type(error), error.partial.text, response.text) == (OverloadedError, "Old. Text", ANSWER)


def test_structured_views():
    def create_views(*steps):
        model = fallback(create_failing_model(*steps), FakeChatModel(("[7,", "8]")), recovery="restart")
        return ChatClient(model).prompt("Hi").output(list[int]).stream()

    assert list(create_views("[1,", "2,").partials())[-2:] == [[7], [7, 8]]
    assert create_views("[1,", "2,").entity().run() == [7, 8]
    assert list(create_views("[1").items()) == [7, 8]
    items, error = collect_items(create_views("[1,", "2,").items())
    assert (items, type(error), error.partial.text) == ([1, 2], OverloadedError, "[1,2,")


def test_several_candidates_are_discarded(backup):
    second_candidate = ChatResponse([Generation(AssistantMessage("Other"), index=1)])
    model = fallback(create_failing_model("Old", second_candidate), backup, recovery="restart")
    assert [g.output.text for g in model.stream("Hi", n=2).pipe(chat.aggregate()).run().generations] == [
        ANSWER
    ]
    assert type(collect_items(model.stream("Hi", n=2).pipe(chat.extract_text(1)))[1]) is OverloadedError


@pytest.mark.parametrize(
    ("compose", "expected"),
    [
        (lambda a, b, c: fallback(a, b, c, recovery="restart"), "A|B|"),
        (lambda a, b, c: fallback(a, FakeChatModel(ServerError), c, recovery="restart"), "A|"),
        (lambda a, b, c: fallback(fallback(a, b, recovery="restart"), c, recovery="restart"), "A|B|"),
        (lambda a, b, c: fallback(a, fallback(b, c, recovery="restart"), recovery="restart"), "A|B|"),
        (lambda a, b, c: fallback(hedge(a, b, after=60), c, recovery="restart"), "A|"),
        (lambda a, b, c: hedge(fallback(a, c, recovery="restart"), b, after=60), "A|"),
        (
            lambda a, b, c: fallback(
                fallback(a, FakeChatModel(ServerError), recovery="restart"), c, recovery="restart"
            ),
            "A|",
        ),
    ],
)
def test_each_failed_output_is_reset_once(backup, compose, expected):
    model = compose(create_failing_model("A"), create_failing_model("B"), backup)
    assert describe_chunks(model.stream("Hi")) == expected + ANSWER


def test_the_last_error_has_no_discarded_text():
    model = fallback(create_failing_model(), create_failing_model("B"), recovery="restart")
    chunks, error = collect_items(model.stream("Hi"))
    assert describe_chunks(chunks) == "Old. Text|B"
    assert (type(error), len(error.errors), error.partial.text) == (AllModelsFailedError, 2, "B")


class FunctionModel(ChatModel):
    def __init__(self, create_stream):
        self._create_stream = create_stream

    def stream(self, prompt, **options):
        return self._create_stream(prompt)


@pytest.mark.parametrize("operator", [ops.map(lambda chunk: chunk), ops.filter(lambda chunk: chunk.text)])
def test_a_member_that_ran_a_tool_is_not_replaced(backup, operator):
    def ping() -> str:
        return "pong"

    inner = FakeChatModel(ToolCall("1", "function", "ping", "{}"), ("Old", ServerError("Failed")))
    client = ChatClient(inner, tools=[ping])
    agent = FunctionModel(lambda prompt: client.prompt(prompt).stream().chat_response().pipe(operator))
    assert type(collect_items(fallback(agent, backup, recovery="restart").stream("Hi"))[1]) is ServerError
    assert not backup.prompts


def test_a_guard_emits_no_unchecked_text_in_a_reset(model):
    chunks = list(model.stream("Hi").pipe(chat.guard_output(lambda sentence: "Text" not in sentence)))
    assert describe_chunks(chunks).endswith(f"|{ANSWER}")
    assert "Text" not in "".join(chunk.to_json() for chunk in chunks)


def test_a_custom_model_does_not_lose_its_own_text(model):
    heading = ChatResponse([Generation(AssistantMessage("Draft: "))])
    custom = FunctionModel(lambda prompt: model.stream(prompt).pipe(ops.start_with(heading)))
    chunks, error = collect_items(fallback(custom).stream("Hi"))
    assert (describe_chunks(chunks), type(error)) == ("Draft: Old. Text", OverloadedError)


def test_a_recording_replays_the_reset(model, tmp_path):
    live = record(model, tmp_path / "runs.jsonl").stream("Hi").pipe(chat.aggregate()).run()
    stream = replay(tmp_path / "runs.jsonl").stream("Hi")
    response = stream.pipe(chat.aggregate()).run()
    assert (response.messages, response.metadata.usage) == (live.messages, live.metadata.usage)
    assert describe_chunks(stream) == f"Old. Text|{ANSWER}"
    assert collect_items(stream.pipe(chat.extract_text()))[1].partial.text == "Old. Text"


def test_the_notebook_discards_the_text_and_shows_the_reset(model):
    assert show(model.stream("Hi")).text == ANSWER
    assert list(to_dataframe(model.stream("Hi"))["kind"]).count("reset") == 1


def fetch_response(app):
    async def send_request():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
            return await client.post("http://127.0.0.1/")

    return asyncio.run(send_request())


def test_sse_has_a_reset_event(model):
    lines = fetch_response(sse_response(model.stream("Hi"))).text.splitlines()
    names = [line.removeprefix("event: ") for line in lines if line.startswith("event: ")]
    assert [name for name in names if name != "usage"] == "text text reset text text finish done".split()


def test_chat_completions_restart_only_without_streaming(model, backup):
    body = fetch_response(chat_completions_response(model.stream("Hi"))).text
    assert "Old. " in body and '"code":"overloaded"' in body and not backup.prompts
    data = fetch_response(chat_completions_response(model.stream("Hi"), stream=False)).json()
    assert (data["choices"][0]["message"]["content"], data["model"]) == (ANSWER, "backup")
    assert data["usage"]["total_tokens"] == 37
