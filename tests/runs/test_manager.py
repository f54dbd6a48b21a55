"""Starting, attaching to, stopping and steering runs. A second manager stands for another process."""

import asyncio
import pickle
import threading
from contextvars import ContextVar

import pytest
import reactivex
from starlette.exceptions import HTTPException

from reactive_chat import (
    ChatClient,
    ConfigurationError,
    FinishReason,
    Flux,
    InvalidDataError,
    OverloadedError,
    Reasoning,
    ToolCall,
    ToolProgress,
    fallback,
    tool,
)
from reactive_chat.advisors import BudgetExceededError
from reactive_chat.runs import (
    RunConflictError,
    RunEndedError,
    RunLogLimitError,
    RunManager,
    RunNotFoundError,
    ShutdownError,
)
from reactive_chat.stores import InProcessStore
from reactive_chat.testing import FakeChatModel
from tests.runs.support import (
    NEVER,
    build_chunk,
    get_stored_texts,
    join_text,
    read_until_error,
    run_on_new_loop,
    stream_turn,
    wait_for_events,
)
from tests.support.openai_chat import create_mock_model, encode_event, encode_response
from tests.support.server import HANG, Reply, wait_until


def test_attach_replays_every_chunk_from_any_cursor(store):
    @tool
    def look_up():
        """Look up."""
        yield ToolProgress({"percent": 50})
        yield "found"

    call = ToolCall("c1", "function", "look_up", "{}")
    model = FakeChatModel((Reasoning("Hm"), call), tuple(f"{index} " for index in range(300)))
    chunks, manager = [], RunManager(store)
    stream = ChatClient(model, tools=[look_up]).prompt("Hi").stream().chat_response()
    run_id = manager.start(stream.do_action(chunks.append))
    events = list(RunManager(store).attach(run_id))
    assert [(event.cursor, event.chunk) for event in events] == list(enumerate(chunks, 1))
    for after in (0, 1, 63, 64, "65", 256, len(events)):
        assert list(manager.attach(run_id, after)) == events[int(after) :]
    assert (manager.get_status(run_id), len(model.prompts)) == ("completed", 2)


@pytest.mark.parametrize("is_remote", [False, True])
def test_stop_closes_the_connection_and_stores_the_logged_text(store, server, is_remote):
    server.reply(Reply(encode_event("Hel"), encode_event("lo"), HANG))
    manager = RunManager(store)
    other = RunManager(store) if is_remote else manager
    run_id = manager.start(stream_turn(create_mock_model(server), store), key="chat")
    wait_for_events(other, run_id, 2)
    assert other.get_status(run_id) == "running"
    other.stop(run_id)
    assert (other.get_status(run_id), get_stored_texts(store)) == ("stopped", ["Hi", "Hello"])
    assert server.requests[0].client_disconnected.wait(60)
    other.stop(run_id)
    events = list(other.attach(run_id))
    [finishing] = [event.chunk for event in events if event.chunk.is_finishing]
    assert finishing.result.metadata.finish_reason is FinishReason.CANCELLED
    assert finishing.metadata.usage.completion_tokens > 0
    assert (join_text(events), events[-1].chunk.is_terminal) == ("Hello", True)


def test_stop_leaves_a_completed_run_unchanged():
    manager = RunManager()
    events = list(manager.attach(run_id := manager.start(FakeChatModel("Hi").stream("Hi"))))
    manager.stop(run_id)
    assert (manager.get_status(run_id), list(manager.attach(run_id))) == ("completed", events)


def test_stop_does_not_wait_for_a_running_tool():
    started, released = threading.Event(), threading.Event()

    @tool
    def work():
        """Work."""
        started.set()
        return released.wait(60)

    store, model = InProcessStore(), FakeChatModel(ToolCall("c1", "function", "work", "{}"))
    manager = RunManager(store)
    run_id = manager.start(stream_turn(model, store, tools=[work]))
    assert started.wait(60)
    manager.stop(run_id)
    released.set()
    assert manager.get_status(run_id) == "stopped"


def test_a_key_has_one_running_run_and_a_repeated_start_subscribes_to_nothing(store):
    manager, other, model = RunManager(store), RunManager(store), FakeChatModel(("a", NEVER))
    assert other.get_run(7) is None
    run_id = manager.start(model.stream("Hi"), key=7, idempotency_key="first", metadata={"question": "Hi"})
    with pytest.raises(RunConflictError) as conflict:
        other.start(model.stream("Hi"), key="7")
    wait_for_events(other, conflict.value.run_id)
    other.stop(run_id)
    assert other.start(model.stream("Hi"), key=7, idempotency_key="first") == run_id
    run = other.get_run(7)
    assert (run.id, run.status, run.metadata, len(model.prompts)) == (
        run_id,
        "stopped",
        {"question": "Hi"},
        1,
    )
    assert other.start(Flux.just(), key=7) == other.get_run(7).id != run_id


def test_steer_adds_a_message_once(store):
    manager, other, model = RunManager(store), RunManager(store), FakeChatModel(("One", NEVER), "Two")
    run_id = manager.start(stream_turn(model, store), key="chat")
    wait_for_events(other, run_id)
    other.steer(run_id, "Shorter", idempotency_key="message 2")
    other.steer(run_id, "Shorter", idempotency_key="message 2")
    assert join_text(other.attach(run_id)) == "OneTwo"
    assert get_stored_texts(store) == ["Hi", "One", "Shorter", "Two"]
    assert other.start(stream_turn(model, store), key="chat", idempotency_key="message 2") == run_id
    with pytest.raises(RunEndedError, match="completed"):
        other.steer(run_id, "Longer")


def test_steer_waits_for_a_turn_that_begins_later():
    store, trigger, model = InProcessStore(), reactivex.Subject(), FakeChatModel(("One", NEVER))
    manager = RunManager(store)
    run_id = manager.start(Flux.wrap(trigger).take(1).flat_map(lambda _: stream_turn(model, store)))
    threading.Timer(0.05, trigger.on_next, [None]).start()
    manager.steer(run_id, "Shorter")
    manager.stop(run_id)
    assert "Shorter" in get_stored_texts(store)


def test_steer_rejects_a_stream_without_a_turn():
    manager = RunManager()
    run_id = manager.start(Flux.just(build_chunk("a")) + reactivex.never())
    with pytest.raises(ConfigurationError, match="cannot be steered"):
        manager.steer(run_id, "Shorter")
    manager.stop(run_id)


@pytest.mark.parametrize(
    "error",
    [
        OverloadedError("Busy", provider="fake", status=529, retry_after=2),
        BudgetExceededError("Exhausted", retry_after=60),
        ShutdownError("Closing"),
        HTTPException(403, "Not yours", {"x-reason": "owner"}),
        ZeroDivisionError("A bug"),
    ],
    ids=lambda error: type(error).__name__,
)
def test_every_subscriber_gets_the_error_with_the_whole_partial(error):
    manager = RunManager()
    run_id = manager.start(Flux.from_iterable([build_chunk("a")] * 300) + reactivex.throw(error))
    for after in (None, 299, 300):
        events, received = read_until_error(manager.attach(run_id, after))
        assert (type(received), str(received), received.partial.text) == (type(error), str(error), "a" * 300)
        assert len(events) == 300 - (after or 0)
        for name in ("retry_after", "retryable", "headers"):
            assert getattr(received, name, None) == getattr(error, name, None)
    assert manager.get_status(run_id) == "failed"


@pytest.mark.parametrize("failing_index", [0, 1])
def test_the_partial_of_merged_requests_is_that_of_the_failed_one(failing_index):
    scripts = [("a", NEVER), (0.01, "b", NEVER)]
    scripts[failing_index] = (*scripts[failing_index][:-1], 0.03, OverloadedError("Busy"))
    manager = RunManager()
    run_id = manager.start(reactivex.merge(*[FakeChatModel(script).stream("Hi") for script in scripts]))
    assert read_until_error(manager.attach(run_id))[1].partial.text == "ab"[failing_index]


def test_an_api_key_in_a_providers_error_is_not_logged(server):
    api_key, store = "sk-0123456789abcdefghij", InProcessStore()
    server.reply(Reply(encode_event("a"), b'data: {"error": {"message": "Bad %s"}}\n\n' % api_key.encode()))
    model = fallback(create_mock_model(server, api_key=api_key), FakeChatModel("b"), recovery="restart")
    manager = RunManager(store)
    assert any(event.chunk.is_reset for event in list(manager.attach(manager.start(model.stream("Hi")))))
    assert api_key.encode() not in pickle.dumps(store)


def test_the_log_limit_ends_the_request(server):
    server.reply(Reply(*[encode_event("x" * 100)] * 30, HANG))
    store = InProcessStore()
    manager = RunManager(store, max_log_size=2000)
    events, error = read_until_error(
        manager.attach(manager.start(stream_turn(create_mock_model(server), store)))
    )
    assert isinstance(error, RunLogLimitError)
    assert "max_log_size=2000" in str(error)
    assert 0 < len(error.partial.text) < 2000
    assert get_stored_texts(store) == ["Hi", join_text(events)]
    assert server.requests[0].client_disconnected.wait(60)


def test_raw_events_are_not_logged(server):
    server.reply(Reply(*encode_response("a", "b")))
    manager = RunManager()
    events = list(manager.attach(manager.start(create_mock_model(server, raw=True).stream("Hi"))))
    assert (join_text(events), {event.chunk.metadata.raw for event in events}) == ("ab", {None})


@pytest.mark.parametrize("item", ["text", build_chunk("\ud800")], ids=["str", "surrogate"])
def test_an_item_that_cannot_be_logged_fails_the_run(item):
    manager = RunManager()
    with pytest.raises(InvalidDataError):
        list(manager.attach(manager.start(Flux.just(item))))


def test_invalid_arguments_are_rejected():
    manager, spec = RunManager(), ChatClient(FakeChatModel("Hi")).prompt("Hi").stream()
    run_id = manager.start(spec.chat_response())
    calls = [
        (lambda: manager.start(spec), "chat_response"),
        (lambda: manager.start(spec.content()), "chat_response"),
        (lambda: manager.start(spec.chat_response(), key=" "), "key must be"),
        (lambda: manager.start(spec.chat_response(), key="a\0"), "key must be"),
        (lambda: manager.start(spec.chat_response(), idempotency_key="a"), "requires key"),
        (lambda: manager.steer(run_id, " "), "text or media"),
        (lambda: manager.get_status(None), "run_id must be"),
        (lambda: manager.drain(-1), "timeout must be"),
        (lambda: list(manager.attach(run_id, 99)), "past the run's last cursor"),
        (lambda: RunManager("runs.db"), "store must be"),
        (lambda: RunManager(lease_timeout=0), "lease_timeout must be"),
        *[
            (lambda bad=bad: manager.attach(run_id, bad), "after must be")
            for bad in (-1, "x", "٣", 1.0, True)
        ],
    ]
    for call, message in calls:
        with pytest.raises(ConfigurationError, match=message):
            call()
    with pytest.raises(InvalidDataError, match="metadata"):
        manager.start(spec.chat_response(), metadata=object())


@pytest.mark.parametrize("run_id", ["run_" + "0" * 32, "a\0"])
def test_an_unknown_run_is_not_found(store, run_id):
    manager = RunManager(store)
    for call in (
        manager.get_status,
        manager.stop,
        lambda i: manager.steer(i, "Hi"),
        lambda i: manager.attach(i).run(),
    ):
        with pytest.raises(RunNotFoundError):
            call(run_id)


def test_drain_waits_then_stops_and_refuses_new_runs(store):
    manager = RunManager(store)
    endless_id = manager.start(FakeChatModel(("a", NEVER)).stream("Hi"))
    manager.drain(0)
    assert manager.get_status(endless_id) == "stopped"
    with pytest.raises(ShutdownError):
        manager.start(Flux.just())
    manager = RunManager(store)
    short_id = manager.start(FakeChatModel((0.02, "a")).stream("Hi"))
    manager.drain(600)
    assert manager.get_status(short_id) == "completed"


def test_threads_end_when_idle():
    manager, before = RunManager(lease_timeout=1), set(threading.enumerate())
    run_ids = [manager.start(FakeChatModel(("a", NEVER)).stream("Hi")) for _ in range(20)]
    subscriptions = [manager.attach(run_id).subscribe() for run_id in run_ids]
    threads = [t for t in set(threading.enumerate()) - before if t.name.startswith("reactive_chat-run")]
    assert len(threads) == 3
    for subscription in subscriptions:
        subscription.dispose()
    manager.drain(0)
    wait_until(lambda: not any(thread.is_alive() for thread in threads))


@run_on_new_loop
async def test_a_run_uses_its_callers_loop_and_context_and_outlives_its_task(store):
    manager, user, seen = RunManager(store), ContextVar("user"), set()
    model = FakeChatModel(("One", NEVER), ("Two", NEVER))

    async def handle_request():
        user.set("Ada")
        stream = stream_turn(model, store).do_action(
            lambda _: seen.add((user.get(), asyncio.get_running_loop()))
        )
        return await manager.astart(stream, key="chat")

    run_id = await asyncio.create_task(handle_request())
    await manager.attach(run_id).take(1)
    await manager.asteer(run_id, "Shorter")
    await manager.attach(run_id).filter(lambda event: event.chunk.text == "Two").take(1)
    await RunManager(store).astop(run_id)
    await manager.adrain(600)
    assert await manager.aget_status(run_id) == (await manager.aget_run("chat")).status == "stopped"
    assert seen == {("Ada", asyncio.get_running_loop())}


@pytest.mark.parametrize("is_remote", [False, True])
@run_on_new_loop
async def test_blocking_methods_do_not_deadlock_the_producers_loop(store, is_remote, caplog):
    manager, model = RunManager(store), FakeChatModel(("One", NEVER), (NEVER, "Two"))
    other = RunManager(store) if is_remote else manager
    run_id = manager.start(stream_turn(model, store))
    await other.attach(run_id).take(1)
    with pytest.raises(ConfigurationError, match="async for"):
        list(other.attach(run_id))
    other.steer(run_id, "Shorter")
    other.stop(run_id)
    assert (join_text(other.attach(run_id)), get_stored_texts(store)) == ("One", ["Hi", "One", "Shorter"])
    run_id = manager.start(stream_turn(model, store))
    manager.drain(0.01)
    assert "await adrain" in caplog.text
    assert other.get_status(run_id) == "stopped"


def test_a_callback_of_the_run_can_stop_it():
    manager = RunManager()
    stream = (
        FakeChatModel(("a", NEVER)).stream("Hi").do_action(lambda _: manager.stop(manager.get_run("k").id))
    )
    run_id = manager.start(stream, key="k")
    assert list(manager.attach(run_id))[-1].chunk.is_terminal
    assert manager.get_status(run_id) == "stopped"


def test_a_run_fails_when_its_loop_ends(server):
    server.reply(Reply(encode_event("a"), HANG))
    manager = RunManager()

    async def start_run():
        run_id = await manager.astart(create_mock_model(server).stream("Hi"))
        await manager.attach(run_id).take(1)
        return run_id

    _, error = read_until_error(manager.attach(asyncio.run(start_run())))
    assert (type(error), error.partial.text) == (ShutdownError, "a")
