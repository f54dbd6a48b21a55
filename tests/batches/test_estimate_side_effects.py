"""`estimate()` sends nothing, runs no tool and stores nothing, however `fn` reaches a model."""

import asyncio
import sys
from contextlib import suppress

import pytest
import reactivex
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from reactivex.scheduler import ThreadPoolScheduler

from reactive_chat import (
    ChatClient,
    ChatModel,
    Flux,
    InvalidDataError,
    ServerError,
    ToolCall,
    batch,
    chat_model,
    fallback,
    rate_limited,
    tool,
)
from reactive_chat import operators as chat
from reactive_chat.advisors import budget, log, memory, meter, telemetry
from reactive_chat.stores import InProcessStore, SQLiteStore
from reactive_chat.testing import FakeChatModel, record
from tests.batches.support import Agent, create_echo_model, run_rows


def call_with_retries(model, text):
    for _ in range(3):
        with suppress(Exception):
            return Flux.just(model.call(text))
    return Flux.just("failed")


def create_guarded_client(model):
    async def check_input(request, next):
        await model.acall("Is this allowed?")
        return next(request)

    return ChatClient(model, advisors=[check_input])


ROUTES = {
    "stream": lambda model, text: model.stream(text),
    "client": lambda model, text: ChatClient(model).prompt(text).stream().content(),
    "entity": lambda model, text: ChatClient(model).prompt(text).output(int).stream().entity(),
    "steered": lambda model, text: ChatClient(model).prompt(text).steer(reactivex.never()).stream().content(),
    "call": lambda model, text: Flux.just(model.call(text)),
    "caught call": call_with_retries,
    "iteration": lambda model, text: Flux.just(list(model.stream(text))),
    "await": lambda model, text: Flux.just(text).pipe(chat.map_async(model.acall)),
    "asyncio.run": lambda model, text: Flux.just(asyncio.run(model.acall(text))),
    "advisor": lambda model, text: create_guarded_client(model).prompt(text).stream().content(),
    "advisor in call": lambda model, text: Flux.just(create_guarded_client(model).prompt(text).call()),
    "advisor in a callback's call": lambda model, text: Flux.just(text).map(
        lambda _: create_guarded_client(model).prompt(text).call()
    ),
    "advisor in a coroutine's call": lambda model, text: Flux.just(text).pipe(
        chat.map_async(lambda _: create_guarded_client(model).prompt(text).call())
    ),
    "call in a coroutine": lambda model, text: Flux.just(text).pipe(chat.map_async(model.call)),
    "to_thread": lambda model, text: Flux.just(text).pipe(
        chat.map_async(lambda _: asyncio.to_thread(model.call, text))
    ),
    "call after a timer": lambda model, text: Flux.just(text).delay(0.001).map(model.call),
    "call on a pool": lambda model, text: Flux.just(text).observe_on(ThreadPoolScheduler(1)).map(model.call),
    "subscribe_on": lambda model, text: model.stream(text).subscribe_on(ThreadPoolScheduler(1)),
    "defer": lambda model, text: reactivex.defer(lambda _: model.stream(text)),
    "share": lambda model, text: model.stream(text).share(),
    "retry": lambda model, text: model.stream(text).retry(),
    "catch": lambda model, text: model.stream(text).catch(model.stream("Other")),
    "fallback": lambda model, text: fallback(model, model).stream(text),
}


class CustomModel(ChatModel):
    def __init__(self):
        self.prompts = []

    def stream(self, prompt, **options):
        self.prompts.append(prompt)
        return FakeChatModel("Hi").stream(prompt, **options)


@pytest.mark.parametrize("create_model", [create_echo_model, CustomModel])
@pytest.mark.parametrize("route", ROUTES)
def test_each_route_counts_one_request_and_sends_none(route, create_model, caplog):
    model = create_model()
    estimate = batch(["a", "b"], lambda text: ROUTES[route](model, text)).estimate()
    assert (estimate.request_count, estimate.errors, model.prompts, caplog.text) == (2, {}, [], "")
    assert model.call("Real").text


@pytest.mark.parametrize("route", [route for route in ROUTES if route != "asyncio.run"])
def test_each_route_works_in_the_async_form(route):
    model = create_echo_model()
    estimate = asyncio.run(batch(["a", "b"], lambda text: ROUTES[route](model, text)).aestimate())
    assert (estimate.request_count, estimate.errors, model.prompts) == (2, {}, [])


def test_a_custom_model_that_inherits_stream_or_has_no_base_is_not_called():
    class Mixin:
        def stream(self, prompt, **options):
            raise AssertionError

    class Inheriting(Mixin, ChatModel):
        pass

    assert batch(["a"], Inheriting().stream).estimate().request_count == 1
    assert batch(["a"], lambda t: ROUTES["client"](Mixin(), t)).estimate().request_count == 1


def test_the_local_model_is_not_loaded(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    model, modules = chat_model("local:nobody/missing"), set(sys.modules)
    assert batch(["a"], model.stream).estimate().request_count == 1
    assert not {"torch", "mistralrs", "huggingface_hub"} & (sys.modules.keys() - modules)


def test_a_stream_that_rows_share_still_answers_afterwards():
    shared = create_echo_model().stream("a").cache()
    rows = batch([1, 2], lambda _: shared, progress=False)
    estimate = rows.estimate()
    assert estimate.request_count >= 1
    assert estimate.errors == {}
    assert [row.value.text for row in rows] == ["a!", "a!"]


@pytest.mark.parametrize("is_blocking", [False, True])
def test_advisors_and_wrappers_record_nothing(tmp_path, caplog, is_blocking):
    caplog.set_level("INFO")
    exporter, provider, records = InMemorySpanExporter(), TracerProvider(), []
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    store, limit = SQLiteStore(tmp_path / "chat.db"), budget(tokens=1000)
    model = rate_limited(record(create_echo_model(), tmp_path / "runs.jsonl"), rpm=1, concurrency=1)
    advisors = [telemetry(tracer_provider=provider), log(), memory(store), limit, meter(records.append)]
    client = ChatClient(model, advisors=advisors)

    def ask(text):
        request = client.prompt(text).context(conversation_id=text)
        return Flux.just(request.call()) if is_blocking else request.stream().content()

    assert batch(["a", "b", "c"], ask).estimate().request_count == 3
    assert (exporter.get_finished_spans(), records, caplog.text) == ((), [], "")
    assert (limit.report(), (tmp_path / "runs.jsonl").exists()) == ({}, False)
    assert ask("d").count().run()  # The only permit is still free.
    assert store.conversations() == ["d"]


@pytest.mark.parametrize("is_blocking", [False, True])
def test_a_summarizer_is_counted_and_not_called(caplog, is_blocking):
    store, summarizer = InProcessStore(), FakeChatModel("Summary")
    request = ChatClient(create_echo_model()).prompt("a").context(conversation_id="c")
    for _ in range(4):
        request.advisors(memory(store)).call()
    records = store.read_records("c", None)
    request = request.advisors(memory(store, max_messages=4, compact_with=summarizer))
    rows = batch([1], lambda _: Flux.just(request.call()) if is_blocking else request.stream().content())
    assert rows.estimate().request_count == 1
    assert (summarizer.prompts, store.read_records("c", None), caplog.text) == ([], records, "")


@pytest.mark.parametrize("advisors", [[], [lambda request, next: next(request.with_tool_hook(pytest.fail))]])
def test_an_approved_tool_does_not_run_and_stays_pending(advisors, caplog):
    calls = []

    @tool(needs_approval=True)
    def pay() -> str:
        """Pay."""
        calls.append(1)
        return "Paid"

    model = FakeChatModel(ToolCall("c1", "function", "pay", "{}"), "Done")
    request = ChatClient(model, tools=[pay], advisors=[memory()]).prompt().context(conversation_id="a")
    approval = request.approve(*request.user("Pay").call().chat_response().pending_calls)
    estimate = batch([1], lambda _: approval.advisors(*advisors).stream().content()).estimate()
    assert (calls, estimate.errors, caplog.text) == ([], {}, "")
    assert "tool_rounds" in estimate.unknowns
    assert (approval.call().content(), calls) == ("Done", [1])


def test_a_missing_checkpoint_is_not_created(path):
    assert batch(["a"], create_echo_model().stream, checkpoint=path).estimate().request_count == 1
    assert not path.exists()


@pytest.mark.parametrize("route", ["stream", "client", "call", "await", "advisor", "fallback"])
def test_checkpointed_rows_are_left_out(path, route):
    model = create_echo_model()

    def ask(text):
        return ROUTES[route](model, text)

    run_rows(["a", "b"], ask, path)
    path.write_bytes(content := path.read_bytes() + b'{"row": "interrupted')
    estimate = batch(["c", "b", "a", "a"], ask, checkpoint=path).estimate()
    assert (estimate.request_count, estimate.resumed_count, path.read_bytes()) == (2, 2, content)


def test_a_partial_row_counts_the_request_after_its_replayed_steps(path):
    calls = []

    def search() -> str:
        """Search."""
        calls.append(1)
        return "result " * 400

    agent = Agent(search)
    agent.failure_count = 1
    assert isinstance(run_rows(["a"], agent.stream, path)[0].error, ServerError)
    rows, content = batch(["a"], agent.stream, checkpoint=path, progress=False), path.read_bytes()
    estimate = rows.estimate()
    assert (estimate.request_count, calls, path.read_bytes()) == (1, [1], content)
    assert (
        estimate.prompt_tokens
        == rows.run().usage.prompt_tokens - batch(["a"], agent.stream).estimate().prompt_tokens
    )


def test_a_resumed_row_stores_no_turn_and_masks_nothing_in_the_file(path):
    def ask(store, *operators):
        client = ChatClient(create_echo_model(), advisors=[memory(store)])
        return lambda t: client.prompt(t).context(conversation_id=t).stream().chat_response().pipe(*operators)

    run_rows(["secret"], ask(InProcessStore()), path)
    store, content = InProcessStore(), path.read_bytes()
    estimate = batch(["secret"], ask(store, chat.redact("secret")), checkpoint=path).estimate()
    assert (estimate.resumed_count, store.conversations(), path.read_bytes()) == (1, [], content)


def test_a_checkpoint_that_is_in_use_can_be_read(path):
    rows = batch(["a"], create_echo_model().stream, checkpoint=path, progress=False)
    assert [rows.estimate().resumed_count for _ in rows] == [1]


def test_a_version_1_checkpoint_is_not_migrated(path):
    path.write_bytes(content := b'{"format":"reactive_chat.checkpoint","version":1}\n')
    assert batch(["a"], create_echo_model().stream, checkpoint=path).estimate().request_count == 1
    assert path.read_bytes() == content


def test_another_kind_of_file_is_rejected(path):
    path.write_text("id,text\n")
    with pytest.raises(InvalidDataError, match="not a checkpoint"):
        batch(["a"], create_echo_model().stream, checkpoint=path).estimate()
