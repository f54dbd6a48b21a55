"""Memory after failures: rejected histories, failing stores, and the record of how a turn ended."""

import asyncio
import threading
from concurrent.futures import Future

import pytest
import reactivex
from msgspec.structs import replace

from reactive_chat import (
    AssistantMessage,
    BadRequestError,
    ChatClient,
    ContextTooLongError,
    FinishReason,
    Flux,
    Media,
    RateLimitError,
    ServerError,
    StoreError,
    ToolCall,
    ToolMessage,
    UserMessage,
    fallback,
    tool,
)
from reactive_chat.advisors import memory
from reactive_chat.operators import aggregate, stop_at, stop_when
from reactive_chat.operators._stop_base import StopOperator
from reactive_chat.stores import InProcessStore, SQLiteStore
from reactive_chat.testing import FakeChatModel
from tests.advisors.test_memory import LOOKUP_CALL, Conversation, look_up
from tests.support.server import wait_until

FETCH_CALL = ToolCall("f", name="fetch_logs")


def count_characters(prompt):
    return sum(
        len(getattr(part, "text", None) or part.arguments) for m in prompt.messages for part in m.parts
    )


def create_limited_reply(max_characters, error_class=ContextTooLongError):
    def create_reply(prompt):
        if count_characters(prompt) > max_characters:
            return error_class("The prompt is too large")
        return FETCH_CALL if prompt.messages[-1].text == "logs" else "ok"

    return create_reply


@pytest.fixture
def fetch_logs():
    def fetch_logs() -> str:
        fetch_logs.call_count += 1
        return "x" * 1_000_000

    fetch_logs.call_count = 0
    return fetch_logs


def test_oversized_result_is_truncated_in_requests_and_stored_whole(store, fetch_logs):
    conversation = Conversation(create_limited_reply(10_000), store=store, tools=[fetch_logs])
    conversation.send_message("first")
    assert conversation.send_message("logs").text == "ok"
    assert conversation.send_message("next").text == "ok"
    *texts, result, answer, question = conversation.sent_texts
    assert (texts, answer, question) == (["first", "ok", "logs", ""], "ok", "next")
    assert result.startswith("xxx") and "omitted" in result
    assert fetch_logs.call_count == 1 and len(conversation.stored_texts[4]) == 1_000_000
    assert len(conversation.model.prompts) < 16


@pytest.mark.parametrize("streams", [False, True])
def test_oldest_turns_are_dropped_and_system_messages_and_the_question_are_not(streams):
    conversation, question = Conversation(create_limited_reply(5000)), "q" * 2000
    for number in range(40):
        conversation.store.add_turn("a", [f"{number:200}", AssistantMessage("a" * 200)])
    conversation.request = conversation.request.system("Be brief.")
    chunks = list(conversation.stream_chunks(question)) if streams else [conversation.send_message(question)]
    system, first, *_, last_question, _, current = conversation.model.prompts[-1].messages
    assert (system.text, first.role, last_question.text.strip()) == ("Be brief.", "user", "39")
    assert current.text == question and len({chunk.metadata.run_id for chunk in chunks}) == 1


def test_oversized_question_fails_and_is_not_stored():
    conversation = Conversation(create_limited_reply(1000))
    conversation.send_message("first")
    with pytest.raises(ContextTooLongError):
        conversation.send_message("q" * 2000)
    assert len(conversation.model.prompts) == 3 and conversation.stored_texts == ["first", "ok"]


def test_fallback_gets_the_whole_history_before_it_is_shrunk():
    small, large = FakeChatModel(create_limited_reply(100)), FakeChatModel(create_limited_reply(3000))
    advisor = memory()
    request = ChatClient(fallback(small, large), advisors=[advisor]).prompt("Hi").context(conversation_id="a")
    for expected_is_whole in True, False:
        advisor.store.add_turn("a", ["q" * 2000, AssistantMessage("a")])
        assert request.call().content() == "ok"
        assert (large.prompts[-1].messages[0].text == "q" * 2000) is expected_is_whole


def test_request_that_has_emitted_text_is_not_repeated():
    conversation = Conversation("first", ("Hel", ContextTooLongError("Too long")))
    conversation.send_message("1")
    with pytest.raises(ContextTooLongError):
        list(conversation.stream_chunks("2"))
    assert len(conversation.model.prompts) == 2


@pytest.mark.parametrize("error_class", [BadRequestError, RateLimitError])
def test_result_that_failed_its_own_turn_does_not_fail_later_ones(fetch_logs, error_class):
    conversation = Conversation(create_limited_reply(10_000, error_class), tools=[fetch_logs])
    with pytest.raises(error_class):
        conversation.send_message("logs")
    assert [conversation.send_message(text).text for text in "12"] == ["ok", "ok"]
    assert "omitted" in conversation.sent_texts[2] and fetch_logs.call_count == 1


def test_stored_media_that_is_rejected_is_omitted():
    def create_reply(prompt):
        return BadRequestError("The URL expired") if any(m.media for m in prompt.messages) else "ok"

    conversation = Conversation(create_reply)
    image = Media.image_url("http://127.0.0.1/cat.png")
    conversation.store.add_turn("a", [UserMessage(["Look", image]), AssistantMessage("A cat")])
    assert conversation.send_message("Hi").text == "ok"
    assert conversation.sent_texts[0].startswith("Look[An attachment was omitted")
    with pytest.raises(BadRequestError):
        conversation.request.user("And this?", image).call()


def test_stopped_question_that_the_provider_rejects_is_omitted():
    conversation = Conversation(
        lambda prompt: (
            BadRequestError("Filtered") if any(m.text == "banned" for m in prompt.messages) else "ok"
        )
    )
    conversation.send_message("1")
    conversation.store.add_turn("a", "banned")
    conversation.send_message("2")
    assert conversation.sent_texts == ["1", "ok", "2"]


def test_result_of_a_subclass_answers_its_call():
    class Result(ToolMessage, frozen=True):
        pass

    conversation = Conversation("ok")
    messages = [UserMessage("1"), AssistantMessage([LOOKUP_CALL]), Result("42", LOOKUP_CALL.id)]
    conversation.request.messages(messages).call().content()
    assert conversation.sent_texts == ["1", "", "42"]
    conversation.send_message("2")
    assert conversation.sent_texts == ["1", "", "42", "ok", "2"]


def test_call_without_a_result_is_answered_anywhere_in_a_turn():
    conversation = Conversation("ok")
    conversation.store.add_turn("a", ["1", AssistantMessage([LOOKUP_CALL]), AssistantMessage("Edited")])
    conversation.send_message("2")
    assert "not run" in conversation.sent_texts[2] and conversation.sent_texts[3:] == ["Edited", "2"]


@pytest.mark.parametrize(
    "answer", ["x" * 50_000, [ToolCall("w", name="write", arguments="1" * 50_000)]], ids=["text", "call"]
)
def test_oversized_assistant_message_displaces_no_other_turn(answer):
    def add_example(request, next):
        return next(request.with_messages(["example", AssistantMessage("shown"), *request.messages]))

    conversation = Conversation(create_limited_reply(10_000))
    conversation.send_message("first")
    conversation.store.add_turn("a", ["second", AssistantMessage(answer)])
    assert conversation.request.advisors(add_example).user("third").call().content() == "ok"
    assert conversation.sent_texts[2:4] == ["first", "ok"] and len(conversation.model.prompts) > 2


@pytest.mark.parametrize("error_class", [BadRequestError, RateLimitError, ServerError])
def test_unrelated_error_is_not_retried(error_class):
    conversation = Conversation(LOOKUP_CALL, "first", error_class("Unrelated"), tools=[look_up])
    conversation.send_message("1")
    with pytest.raises(error_class):
        conversation.send_message("2")
    assert len(conversation.model.prompts) == 3


def test_each_turn_records_how_it_ended(store):
    replies = "a b", ("a", FinishReason.LENGTH), "a b", "a b", "a b", LOOKUP_CALL, ServerError("Down")
    tools = [look_up, tool(lambda: "paid", name="pay", needs_approval=True)]
    conversation = Conversation(*replies, ToolCall("p", name="pay"), store=store, tools=tools)
    store.add_turn("a", "imported")
    conversation.send_message("completed")
    conversation.send_message("length")
    conversation.stream_chunks("take").take(1).run()
    conversation.stream_chunks("stop_at").pipe(stop_at(" b")).run()
    signal = threading.Event()
    conversation.stream_chunks("stop_when").pipe(stop_when(signal)).do_action(lambda _: signal.set()).run()
    with pytest.raises(ServerError):
        conversation.send_message("failed")
    conversation.send_message("paused")
    assert [(turn.messages[0].text, turn.status, turn.finish_reason) for turn in store.turns("a")] == [
        ("imported", None, None),
        ("completed", "completed", "stop"),
        ("length", "completed", "length"),
        ("take", "stopped", None),
        ("stop_at", "stopped", None),
        ("stop_when", "stopped", None),
        ("failed", "failed", None),
        ("paused", "paused", "tool_calls"),
    ]


def test_stop_before_the_first_chunk_stores_no_text_if_the_signal_thread_is_descheduled(monkeypatch):
    start, stop, has_ended = reactivex.subject.ReplaySubject(), reactivex.Subject(), threading.Event()
    has_subscribed, disconnect = threading.Event(), StopOperator._disconnect

    def delay_answer(request, call_next):
        has_subscribed.set()
        answer = call_next(request).finally_action(has_ended.set)
        return Flux.wrap(start).take(1).concat_map(lambda _: answer)

    def disconnect_after_answer(operator):
        """No user code runs between the signal and the disconnection, so only a patch can pause there."""
        monkeypatch.undo()
        start.on_next(None)
        assert has_ended.wait(10)
        disconnect(operator)

    monkeypatch.setattr(StopOperator, "_disconnect", disconnect_after_answer)
    store, chunks = InProcessStore(), []
    client = ChatClient(FakeChatModel("a b c"), advisors=[memory(store), delay_answer])
    request = client.prompt("q").context(conversation_id="a")
    request.stream().chat_response().pipe(stop_when(stop)).subscribe(chunks.append)
    assert has_subscribed.wait(10)
    stop.on_next(None)
    wait_until(lambda: chunks and store.messages("a"))
    assert not any(chunk.text for chunk in chunks)
    assert [message.text for message in store.messages("a")] == ["q"]


def test_turn_is_in_the_store_before_and_after_each_tool(store):
    def read_store() -> str:
        (turn,) = store.turns("a")
        snapshots.append((turn.status, [message.text[:25] for message in turn.messages]))
        return "read"

    snapshots, call = [], ToolCall("r", name="read_store")
    conversation = Conversation(("On it", call), call, "Done", store=store, tools=[read_store])
    conversation.send_message("1")
    assert snapshots == [
        ("unfinished", ["1", "On it", "This call was interrupted"]),
        ("unfinished", ["1", "On it", "read", "", "This call was interrupted"]),
    ]
    assert conversation.stored_texts == ["1", "On it", "read", "", "read", "Done"]


def test_overlapping_turn_does_not_see_a_turn_that_was_written_ahead(store):
    def ask_again() -> str:
        return conversation.send_message("inner").text

    conversation = Conversation(ToolCall("n", name="ask_again"), "A", "B", store=store, tools=[ask_again])
    conversation.send_message("outer")
    assert [message.text for message in conversation.model.prompts[1].messages] == ["inner"]
    conversation.send_message("next")
    assert conversation.sent_texts == ["inner", "A", "outer", "", "A", "B", "next"]


@pytest.mark.parametrize(
    ("edit", "expected"),
    [("clear", []), ("drop_last_turn", []), ("replace_last_answer", ["earlier", "edited"])],
)
def test_edit_of_the_history_leaves_a_running_turn_alone(store, edit, expected):
    def edit_history() -> str:
        getattr(store, edit)("a", *expected[1:])
        return "changed"

    store.add_turn("a", ["earlier", AssistantMessage("answer")])
    conversation = Conversation(ToolCall("e", name="edit_history"), "Done", store=store, tools=[edit_history])
    conversation.send_message("1")
    assert conversation.stored_texts == [*expected, "1", "", "changed", "Done"]


def test_turn_that_was_being_moved_when_its_process_was_killed_is_read_once():
    conversation = Conversation("A")
    conversation.send_message("1")
    conversation.store.append_record("a", *conversation.store.read_records("a", None))
    conversation.send_message("2")
    assert conversation.sent_texts == ["1", "A", "2"] and conversation.stored_texts == ["1", "A", "2", "A"]


def test_result_is_written_ahead_as_an_inner_advisor_masks_it(monkeypatch):
    # So that a slow machine cannot make the result overdue.
    monkeypatch.setattr("reactive_chat.advisors._memory.tool_log._MAX_WRITE_DELAY", 3600)

    class ObservedStore(InProcessStore):
        def replace_record(self, conversation, old, new):
            records.append(new)
            return super().replace_record(conversation, old, new)

    def mask_results(chunk):
        return replace(chunk, tool_results=[replace(r, content="masked") for r in chunk.tool_results])

    def create_answer(_):
        snapshots.append(conversation.stored_texts)
        return "Done"

    records, snapshots = [], []
    conversation = Conversation(LOOKUP_CALL, create_answer, store=ObservedStore(), tools=[look_up])
    request = conversation.request.advisors(lambda request, next: next(request).map(mask_results))
    assert request.user("1").call().content() == "Done"
    assert snapshots == [["1", "", "masked"]] and b"found" not in b"".join(records)


def test_result_is_written_ahead_behind_a_buffering_advisor_while_another_tool_runs(store):
    def wait_for_result() -> str:
        wait_until(lambda: "found" in conversation.stored_texts)
        return "seen"

    calls = LOOKUP_CALL, ToolCall("w", name="wait_for_result")
    conversation = Conversation(calls, "Done", store=store, tools=[look_up, wait_for_result])
    conversation.request.advisors(lambda request, next: next(request).pipe(aggregate())).user("1").call()
    assert conversation.stored_texts == ["1", "", "found", "seen", "Done"]


@pytest.mark.parametrize("must_finish", [False, True])
def test_tool_does_not_start_if_its_turn_is_stopped_during_the_write(fetch_logs, must_finish, tmp_path):
    class StoppingStore(SQLiteStore):
        def append_record(self, conversation, record):
            subscribed.result(10).dispose()
            super().append_record(conversation, record)

    subscribed, store = Future(), StoppingStore(tmp_path / "store.db")
    conversation = Conversation(FETCH_CALL, store=store, tools=[tool(fetch_logs, must_finish=must_finish)])
    subscribed.set_result(conversation.stream_chunks("1").subscribe())
    wait_until(lambda: [turn.status for turn in store.turns("a")] == ["stopped"])
    assert fetch_logs.call_count == 0 and conversation.stored_texts == ["1", ""]


class FailingStore(InProcessStore):
    def __init__(self, method_name, failure_count=1000):
        super().__init__()
        method, remaining = getattr(self, method_name), iter(range(failure_count))

        def fail(*arguments):
            if next(remaining, None) is not None:
                raise OSError("The connection is closed")
            return method(*arguments)

        setattr(self, method_name, fail)


def test_failure_of_a_custom_store_is_a_store_error():
    with pytest.raises(StoreError, match="OSError: The connection is closed") as caught:
        Conversation("answer", store=FailingStore("append_record")).send_message("1")
    assert caught.value.partial.text == "answer" and isinstance(caught.value.__cause__, OSError)
    conversation = Conversation("answer", store=FailingStore("read_records"))
    for operation in conversation.send_message, conversation.store.messages:
        with pytest.raises(StoreError, match="OSError"):
            operation("a")


def test_tool_does_not_run_if_its_turn_cannot_be_written(fetch_logs):
    conversation = Conversation(FETCH_CALL, store=FailingStore("append_record", 1), tools=[fetch_logs])
    with pytest.raises(StoreError) as caught:
        conversation.send_message("1")
    assert caught.value.partial.pending_calls == (FETCH_CALL,)
    assert fetch_logs.call_count == 0 and conversation.stored_texts == []


def test_failed_write_of_a_result_is_repeated_with_the_answer():
    conversation = Conversation(LOOKUP_CALL, "Done", store=FailingStore("replace_record", 1), tools=[look_up])
    assert conversation.send_message("1").text == "Done"
    assert conversation.stored_texts == ["1", "", "found", "Done"]


def test_parallel_calls_share_the_write_that_precedes_them():
    records, stored_counts = [], []

    class ObservedStore(InProcessStore):
        def replace_record(self, conversation, old, new):
            records.append(new)
            return super().replace_record(conversation, old, new)

    async def count_messages() -> str:
        stored_counts.append(len(store.messages("a")))
        return "ok"

    store, calls = ObservedStore(), [ToolCall(str(index), name="count_messages") for index in range(10)]
    client = ChatClient(FakeChatModel(tuple(calls), "Done"), tools=[count_messages], advisors=[memory(store)])
    asyncio.run(client.prompt("Go").context(conversation_id="a").acall())
    assert stored_counts == [12] * 10 and len(records) < 5
