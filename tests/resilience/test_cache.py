"""`cached`: what hits, what is stored, and what a hit costs."""

import pickle
import re
import sqlite3
import time
from contextlib import closing
from dataclasses import dataclass
from threading import get_ident

import pytest
from reactivex.subject import Subject
from reactivex.testing import TestScheduler

from reactive_chat import (
    BudgetExceededError,
    ChatClient,
    ChatError,
    ConfigurationError,
    DelegatingChatModel,
    FinishReason,
    InvalidOutputError,
    Media,
    Meter,
    ServerError,
    ToolCall,
    Usage,
    UserMessage,
    advisors,
    batch,
    cached,
    fallback,
    hedge,
    rate_limited,
    tool,
)
from reactive_chat import operators as chat
from reactive_chat.runs import RunManager
from reactive_chat.stores import InProcessStore, SQLiteStore
from reactive_chat.stores.responses import in_process
from reactive_chat.testing import FakeChatModel
from tests.support.openai_chat import DONE, create_mock_model, encode_event, encode_response
from tests.support.server import Reply, wait_until


@dataclass
class Label:
    name: str


def create_models(*replies):
    fake = FakeChatModel(*replies)
    return fake, cached(fake, InProcessStore())


def test_hit_replays_with_fresh_ids_and_no_usage(server, store):
    model = cached(create_mock_model(server.reply(Reply(*encode_response("Hel", "lo")))), store)
    miss, chunks = model.call("Hi"), list(model.stream("Hi"))
    hit = model.call("Hi")
    assert (miss.metadata.is_cached, miss.metadata.usage) == (False, Usage(5, 2))
    assert "is_cached" not in str(miss.to_dict())
    assert (hit.generations, hit.metadata.model) == (miss.generations, "gpt-test")
    assert (hit.metadata.is_cached, hit.metadata.usage) == (True, Usage(0, 0))
    assert [(c.text, c.is_finishing, c.is_terminal) for c in chunks] == [
        ("Hello", False, False),
        ("", True, False),
        ("", False, True),
    ]
    assert all(chunk.metadata.is_cached for chunk in chunks)
    for name in ("run_id", "request_id"):
        assert len({getattr(response.metadata, name) for response in (miss, hit, *chunks)}) == 3
    assert len(server.requests) == 1


def test_default_store_outlives_the_model_and_is_not_pickled(server):
    server.reply(Reply(*encode_response("A private answer")))
    cached(create_mock_model(server)).call("Hi")
    data = pickle.dumps(cached(create_mock_model(server)))
    assert b"private" not in data
    assert pickle.loads(data).call("Hi").metadata.is_cached
    cached(create_mock_model(server)).clear_cache()


def test_clear_cache_deletes_only_that_models_answers(store):
    first, second = (cached(FakeChatModel(text), store) for text in ("One", "Two"))
    assert [first.call("Hi").text, second.call("Hi").text] == ["One", "Two"]
    first.clear_cache()
    assert [model.call("Hi").metadata.is_cached for model in (first, second)] == [False, True]
    store.delete_responses()
    assert not second.call("Hi").metadata.is_cached


def test_store_expires_entries(store):
    store.write_response("short", b"1", 0.01)
    store.write_response("long", b"2", 3600)
    wait_until(lambda: store.read_response("short") is None)
    assert store.read_response("long") == b"2"


def test_expired_entry_is_erased_from_the_file(tmp_path):
    path = tmp_path / "cache.db"
    cached(FakeChatModel("Ephemeral"), path, ttl=0.01).call("Hi")
    assert b"Ephemeral" in path.read_bytes()
    time.sleep(0.02)
    cached(FakeChatModel("Other"), path).call("Hi")
    assert b"Ephemeral" not in path.read_bytes()


def test_ttl_of_the_reader_limits_the_age():
    fake, store, clock = FakeChatModel("Hello"), InProcessStore(), TestScheduler()
    request_counts = []
    for seconds, ttl in [(1, None), (50, 60), (70, 60)]:
        cached(fake, store, ttl).stream("Hi").subscribe(scheduler=clock)
        clock.advance_by(float(seconds))
        request_counts.append(len(fake.prompts))
    cached(fake, store, 60).stream("Hi").subscribe(scheduler=clock)
    clock.advance_by(1.0)
    assert [*request_counts, len(fake.prompts)] == [1, 1, 1, 2]


def test_hit_is_delivered_in_virtual_time():
    _, model = create_models("Hello")
    model.call("Hi")
    clock, thread_ids = TestScheduler(), []
    model.stream("Hi").subscribe(lambda _: thread_ids.append(get_ident()), scheduler=clock)
    clock.advance_by(1.0)
    assert thread_ids == [get_ident()] * 3


def test_in_process_store_evicts_the_least_recently_used(monkeypatch):
    monkeypatch.setattr(in_process, "MAX_BYTES", 25)
    store = InProcessStore()
    for key in "abc":
        store.write_response(key, b"0123456789", None)
        store.read_response("a")
    assert [key for key in "abc" if store.read_response(key)] == ["a", "c"]


@pytest.mark.parametrize(
    ("old", "new"), [(b"Hello", b"Jello"), (b'"version":1', b'"version":2'), (b"{", b"")]
)
def test_invalid_entry_is_a_miss_and_is_replaced(tmp_path, caplog, old, new):
    model = cached(FakeChatModel("Hello"), path := tmp_path / "cache.db")
    assert [model.call("Hi").metadata.is_cached for _ in range(2)] == [False, True]
    with closing(sqlite3.connect(path)) as db, db:
        (entry,) = db.execute("SELECT entry FROM cached_responses").fetchone()
        db.execute("UPDATE cached_responses SET entry = ?", [entry.replace(old, new)])
    assert [(r.text, r.metadata.is_cached) for r in map(model.call, ["Hi"] * 2)] == [
        ("Hello", False),
        ("Hello", True),
    ]
    assert "Cannot read the response cache" in caplog.text


def test_unavailable_store_is_a_miss(tmp_path, caplog):
    assert (
        cached(FakeChatModel("Hello"), SQLiteStore(tmp_path / "missing" / "x.db")).call("Hi").text == "Hello"
    )
    assert "Cannot write to the response cache" in caplog.text


@pytest.mark.parametrize("arguments", [{"ttl": 0}, {"ttl": "1h"}, {"store": {}}, {"store": "redis://host"}])
def test_invalid_argument_is_rejected(arguments):
    with pytest.raises(ConfigurationError, match=next(iter(arguments))):
        cached(FakeChatModel("Hello"), **arguments)


def test_key_has_the_options_and_media_that_are_sent():
    fake, model = create_models("Hello")
    images = [[UserMessage(["Hi", Media("image/png", data)])] for data in (b"1", b"2")]
    requests = [("Hi", {}), ("Hi", {"temperature": 0.5}), ("Hi", {"seed": 1}), *((m, {}) for m in images)]
    for prompt, options in requests * 2:
        model.call(prompt, **options)
    assert len(fake.prompts) == len(requests)
    assert not model.call("Hi", raw=True).metadata.is_cached


def test_key_has_the_prompt_that_a_wrapper_sends():
    class Prefixed(DelegatingChatModel):
        def stream(self, prompt, **options):
            return self.model.stream(self.prefix + prompt, **options)

    wrapper = Prefixed(FakeChatModel(lambda prompt: prompt.messages[0].text))
    model = cached(wrapper, InProcessStore())
    for wrapper.prefix in "ab":
        assert model.call("!").text == wrapper.prefix + "!"


def test_every_candidate_is_replayed(server):
    events = [encode_event(text, "stop", index) for index, text in enumerate("AB")]
    model = cached(create_mock_model(server.reply(Reply(*events, DONE))), InProcessStore())
    miss, hit = model.call("Hi", n=2), model.call("Hi", n=2)
    assert (hit.generations, len(hit.generations), len(server.requests)) == (miss.generations, 2, 1)


def test_hit_is_free_when_the_budget_and_the_rate_limit_are_exhausted():
    records, fake = [], FakeChatModel(("Hello", Usage(900, 100)))
    model = cached(rate_limited(fake, rpm=1), InProcessStore())
    client = ChatClient(model, advisors=[advisors.meter(records.append), advisors.budget(tokens=1000)])
    assert [client.prompt("Hi").call().content() for _ in range(3)] == ["Hello"] * 3
    assert len(records) == 1
    assert list(model.stream("Hi").pipe(chat.accumulate_cost())) == [0]
    with pytest.raises(BudgetExceededError):
        client.prompt("Other").call()


def test_stopped_hit_reports_no_usage():
    _, model = create_models("One two three")
    model.call("Hi")
    response = model.stream("Hi").pipe(chat.stop_at("two"), chat.aggregate()).run()
    assert (response.text, response.metadata.usage) == ("One ", Usage(0, 0))


class TokenLimit(Meter):
    def before(self, attempt):
        return 2


def steer_after_first_chunk(model):
    messages = Subject()
    for index, _ in enumerate(ChatClient(model).prompt("Hi").steer(messages).stream().content()):
        if index == 0:
            messages.on_next("Stop")


def exhaust_budget(model):
    with pytest.raises(BudgetExceededError):
        ChatClient(model, advisors=[advisors.budget(tokens=12)]).prompt("Hi").call()


INTERRUPTIONS = {
    "take": lambda model: model.stream("Hi").take(1).run(),
    "stop_at": lambda model: model.stream("Hi").pipe(chat.stop_at("two")).run(),
    "guard": lambda model: model.stream("Hi").pipe(chat.guard_output(lambda s: "One" not in s)).run(),
    "late guard": lambda model: model.stream("Hi").pipe(chat.guard_output(lambda s: "last" not in s)).run(),
    "meter": lambda model: model.call("Hi", meters=[TokenLimit()]),
    "budget": exhaust_budget,
    "steering": steer_after_first_chunk,
}


@pytest.mark.parametrize("name", INTERRUPTIONS)
def test_interrupted_run_is_not_stored(name):
    _, model = create_models(text := "One two. " + "And more. " * 10 + "The last")
    INTERRUPTIONS[name](model)
    response = model.call("Hi")
    assert (response.text, response.metadata.is_cached) == (text, False)


def test_failed_or_filtered_run_is_not_stored():
    _, model = create_models(("Par", ServerError("Down")), ("Par", FinishReason.CONTENT_FILTER), "Whole")
    with pytest.raises(ChatError):
        model.call("Hi")
    assert [model.call("Hi").text for _ in range(2)] == ["Par", "Whole"]


def test_answer_at_the_requests_own_token_limit_is_stored():
    _, model = create_models("One two three")
    assert [model.call("Hi", max_tokens=1).metadata.is_cached for _ in range(2)] == [False, True]


def test_invalid_output_does_not_fail_forever_and_a_corrected_one_is_free():
    fake, model = create_models("Bad", "Bad", "Bad", '{"name": "x"}')
    request = ChatClient(model).prompt("Hi")
    for retries in (0, 1):
        with pytest.raises(InvalidOutputError):
            request.output(Label, retries=retries).call().entity()
    assert [request.output(Label, retries=1).call().entity() for _ in range(2)] == [Label("x")] * 2
    assert len(fake.prompts) == 4
    assert request.output(Label, retries=0).call().entity() == Label("x")


def test_redacted_answer_is_not_written_to_a_store(tmp_path):
    model = cached(FakeChatModel(("Use hun", "ter2")), path := tmp_path / "cache.db")
    for secret in ("hunter2", re.compile(r"hunter\d")):
        assert (
            model.stream("My question").pipe(chat.redact(secret), chat.aggregate()).run().text
            == "Use [REDACTED]"
        )
    assert b"ter2" not in path.read_bytes()
    assert model.call("My question").text == "Use hunter2"
    assert b"question" not in path.read_bytes()


def test_tools_run_again_and_each_round_is_a_hit():
    fake, model = create_models(ToolCall("call_1", "function", "read_sensor", "{}"), "Done")
    readings = [1, 1, 2]

    def read_sensor() -> int:
        """Read the sensor."""
        return readings.pop(0)

    responses = [ChatClient(model).prompt("Hi").tools(read_sensor).call().chat_response() for _ in range(3)]
    assert [response.metadata.is_cached for response in responses] == [False, True, False]
    assert (readings, len(fake.prompts)) == ([], 3)


def test_approval_of_one_conversation_does_not_apply_to_a_replayed_call():
    fake, model = create_models(ToolCall("call_1", "function", "pay", "{}"), "Paid")
    payments = []

    @tool(needs_approval=True)
    def pay() -> str:
        """Pay."""
        payments.append(1)
        return "ok"

    client = ChatClient(model, advisors=[advisors.memory()])
    ann, bob = (client.prompt().tools(pay).context(conversation_id=name) for name in ("ann", "bob"))
    first, second = (spec.user("Pay").call().chat_response().pending_calls[0] for spec in (ann, bob))
    assert ann.approve(first).call().content() == "Paid"
    with pytest.raises(ChatError):
        bob.approve(first).call()
    assert bob.approve(second).call().content() == "Paid"
    assert (len(payments), len(fake.prompts)) == (2, 2)


@pytest.mark.parametrize("combine", [fallback, lambda *models: hedge(*models, after=60)])
def test_failover_on_either_side(combine):
    down, backup, store = FakeChatModel(ServerError("Down")), FakeChatModel("Backup"), InProcessStore()
    for model in (cached(combine(down, backup), store), combine(cached(down, store), cached(backup, store))):
        assert [model.call("Hi").metadata.is_cached for _ in range(2)] == [False, True]
    assert (len(down.prompts), len(backup.prompts)) == (3, 2)


def test_restarted_answer_is_stored_without_the_failed_text():
    members = FakeChatModel(("Par", ServerError("Down"))), FakeChatModel("Whole")
    model = cached(fallback(*members, recovery="restart"), InProcessStore())
    assert sum(chunk.is_reset for chunk in model.stream("Hi")) == 1
    hit = model.call("Hi")
    assert (hit.text, hit.metadata.is_cached) == ("Whole", True)


def test_nested_caches_fill_both_stores(tmp_path):
    fake, path, store = FakeChatModel("Hello"), tmp_path / "cache.db", InProcessStore()
    cached(cached(cached(fake, path), path), store).call("Hi")
    assert [cached(fake, s).call("Hi").metadata.is_cached for s in (path, store)] == [True, True]


def test_batch_sends_equal_rows_once_and_keeps_its_checkpoint(tmp_path):
    fake, model = create_models("Hello")
    path = tmp_path / "rows.jsonl"
    assert len(list(batch(["Hi"] * 5, model.stream, checkpoint=path))) == 5
    assert len(list(batch(["Hi"] * 5, fake.stream, checkpoint=path))) == 5
    assert len(fake.prompts) == 1


def test_durable_run_is_stored_and_replayed():
    fake, model = create_models("Hello there")
    manager = RunManager()
    for _ in range(2):
        events = manager.attach(manager.start(model.stream("Hi")))
        assert "".join(event.chunk.text for event in events) == "Hello there"
    assert len(fake.prompts) == 1
