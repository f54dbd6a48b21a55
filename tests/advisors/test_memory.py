"""The memory advisor: windows, stopped and failed turns, tools and approval."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from reactivex import operators as ops
from reactivex.subject import Subject

from reactive_chat import (
    AssistantMessage,
    BadRequestError,
    ChatClient,
    ConfigurationError,
    ProviderState,
    Reasoning,
    ServerError,
    StoreError,
    ToolCall,
    ToolMessage,
    chat_model,
    tool,
)
from reactive_chat.advisors import memory
from reactive_chat.operators import extract_text, split_reasoning, stop_at, stop_when
from reactive_chat.stores import InProcessStore
from reactive_chat.testing import FakeChatModel
from tests.support.openai_chat import encode_event, encode_response
from tests.support.server import HANG, Reply, build_json_reply, wait_until

PAY_CALL, LOOKUP_CALL = ToolCall("p", name="pay"), ToolCall("l", name="look_up")


def look_up() -> str:
    return "found"


class Conversation:
    def __init__(self, *replies, store=None, tools=(), **window_options):
        self.model, memory_advisor = FakeChatModel(*replies), memory(store, **window_options)
        self.store = memory_advisor.store
        self.request = ChatClient(self.model, tools=tools, advisors=[memory_advisor]).prompt()
        self.request = self.request.context(conversation_id="a")

    def send_message(self, text):
        return self.request.user(text).call().chat_response()

    def stream_chunks(self, text):
        return self.request.user(text).stream().chat_response()

    @property
    def sent_texts(self):
        return [message.text for message in self.model.prompts[-1].messages]

    @property
    def stored_texts(self):
        return [message.text for message in self.store.messages("a")]


def test_call_and_stream_share_a_history_per_conversation_id(store):
    conversation = Conversation("A", "B b", "C", store=store)
    conversation.send_message("1")
    assert list(conversation.stream_chunks("2").pipe(extract_text())) == ["B", " b"]
    asyncio.run(conversation.request.user("3").acall())
    assert conversation.sent_texts == ["1", "A", "2", "B b", "3"]
    conversation.request.context(conversation_id="b").user("4").call()
    assert conversation.sent_texts == ["4"]


def test_missing_conversation_id_and_duplicate_memory_advisor_are_rejected():
    with pytest.raises(ConfigurationError, match="conversation_id"):
        ChatClient(FakeChatModel("A"), advisors=[memory()]).prompt("Hi").call()
    with pytest.raises(ConfigurationError, match="two memory"):
        Conversation("A").request.advisors(memory()).user("Hi").call()


@pytest.mark.parametrize("limit", [0, -1, 1.5, True])
@pytest.mark.parametrize("name", ["max_messages", "max_tokens"])
def test_window_size_must_be_a_positive_integer(name, limit):
    with pytest.raises(ConfigurationError, match=name):
        memory(**{name: limit})


@pytest.mark.parametrize(
    ("limit", "expected"), [(1, "3"), (2, "3"), (3, "2B3"), (4, "2B3"), (5, "1A2B3"), (None, "1A2B3")]
)
def test_window_sends_complete_turns_and_deletes_no_history(limit, expected):
    conversation = Conversation("A", "B", "C", max_messages=limit)
    for text in "123":
        conversation.send_message(text)
    assert (conversation.sent_texts, conversation.stored_texts) == (list(expected), list("1A2B3C"))


def test_the_current_system_messages_are_always_sent_and_never_stored():
    conversation = Conversation("A", "B", "C", max_messages=3)
    for text in "123":
        conversation.request.system(f"s{text}").messages({"role": "system", "content": "also"}, text).call()
    assert (conversation.sent_texts, conversation.stored_texts) == (
        ["s3", "also", "2", "B", "3"],
        list("1A2B3C"),
    )


def test_max_tokens_limits_the_window():
    conversation = Conversation("x" * 400, "B", "C", max_tokens=60)
    for text in "123":
        conversation.send_message(text)
    assert conversation.sent_texts == list("2B3")


@pytest.mark.parametrize("limit", range(1, 9))
def test_window_never_separates_a_tool_call_from_its_result(limit):
    conversation = Conversation(LOOKUP_CALL, LOOKUP_CALL, "A", "B", tools=[look_up], max_messages=limit)
    conversation.send_message("1")
    conversation.send_message("2")
    full_history = ["1", "", "found", "", "found", "A", "2"]
    assert conversation.sent_texts == (
        full_history if limit >= 7 else ["1", "A", "2"] if limit >= 3 else ["2"]
    )


def test_provider_state_is_resent_only_for_complete_responses(store):
    reasoning = Reasoning("Hm", ProviderState("fake", {"signature": "s"}))
    conversation = Conversation((reasoning, "A"), (reasoning, "B", "b"), "C", store=store)
    first = conversation.send_message("1")
    conversation.stream_chunks("2").pipe(extract_text(), ops.take(1)).run()
    conversation.send_message("3")
    assert conversation.model.prompts[-1].messages[1::2] == (first.result.output, AssistantMessage("B"))
    assert reasoning in first.result.output.parts


@pytest.mark.parametrize("signal_type", [threading.Event, Subject])
@pytest.mark.parametrize("in_callback", [True, False])
def test_stop_when_stores_the_delivered_text(signal_type, in_callback):
    conversation, stop_signal, delivered = Conversation("a b c d e"), signal_type(), []

    def deliver_text(text):
        delivered.append(text)
        if len(delivered) == 2:
            stop_signal.set() if signal_type is threading.Event else stop_signal.on_next(None)

    texts = conversation.stream_chunks("1").pipe(stop_when(stop_signal), extract_text())
    if in_callback:
        texts.pipe(ops.do_action(deliver_text)).run()
    else:
        for text in texts:
            deliver_text(text)
    assert conversation.stored_texts == ["1", "".join(delivered)] == ["1", "a b"]


def test_stop_at_and_break_store_the_delivered_text():
    conversation = Conversation(("a E", "ND b", "c"), "w " * 3000)
    assert "".join(conversation.stream_chunks("1").pipe(stop_at("END"), extract_text())) == "a "
    for number, _ in enumerate(conversation.stream_chunks("2").pipe(extract_text()), 1):
        if number == 1500:
            break
    assert conversation.stored_texts == ["1", "a ", "2", " ".join("w" * 1500)]


def test_new_message_loads_the_cancelled_previous_turn(server, store):
    server.reply(Reply(encode_event("Partial"), HANG), Reply(*encode_response("Next")))
    model = chat_model("openai:test", base_url=f"{server.url}/v1", api_key="key")
    request = ChatClient(model, advisors=[memory(store)]).prompt().context(conversation_id="a")
    text_received, resume = threading.Event(), threading.Event()
    subscription = (
        request.user("1").stream().content().subscribe(lambda _: (text_received.set(), resume.wait(30)))
    )
    assert text_received.wait(30)
    subscription.dispose()  # The on_next callback is still blocked.
    request.user("2").call()
    resume.set()
    assert [message["content"] for message in server.requests[-1].json["messages"]] == ["1", "Partial", "2"]


def test_burst_of_cancelled_turns_stores_each_user_message(store):
    conversation = Conversation(
        lambda prompt: "A" if prompt.messages[-1].text == "3" else (60, "late"), store=store
    )

    async def send_burst():
        for text in "12":
            conversation.stream_chunks(text).subscribe().dispose()
        conversation.send_message("3")  # A blocking call, so the event loop cannot run meanwhile.

    asyncio.run(send_burst())
    assert ["1", "2", "3"] in [
        [message.text for message in prompt.messages] for prompt in conversation.model.prompts
    ]
    assert conversation.stored_texts == ["1", "2", "3", "A"]


def test_failed_turn_is_stored_only_if_a_tool_ran(store):
    conversation = Conversation(
        ("Ha", ServerError), LOOKUP_CALL, ServerError, "A", store=store, tools=[look_up]
    )
    for text in "12":
        with pytest.raises(ServerError):
            conversation.stream_chunks(text).run()
    conversation.send_message("3")
    assert conversation.sent_texts == ["2", "", "found", "3"]


def test_store_error_carries_the_unstored_response():
    class FullStore(InProcessStore):
        def append_record(self, conversation, record):
            raise StoreError("full")

    with pytest.raises(StoreError, match="full") as exc_info:
        Conversation("A", store=FullStore()).send_message("1")
    assert exc_info.value.partial.text == "A"


def test_response_that_fails_validation_is_not_stored():
    conversation = Conversation("no", '{"value": 1}')
    assert conversation.request.user("1").output(dict[str, int]).call().entity() == {"value": 1}
    assert conversation.stored_texts == ["1", '{"value": 1}']


@pytest.mark.parametrize("must_finish", [True, False])
def test_disposal_stores_tool_results(store, must_finish):
    started, resume, lookup_finished = threading.Event(), threading.Event(), threading.Event()

    @tool(must_finish=must_finish)
    def pay() -> str:
        started.set()
        resume.wait(30)
        return "paid"

    conversation = Conversation(("On it", PAY_CALL, LOOKUP_CALL), "A", store=store, tools=[pay, look_up])
    subscription = conversation.stream_chunks("1").subscribe(
        lambda chunk: chunk.tool_results and lookup_finished.set()
    )
    assert started.wait(30)
    assert lookup_finished.wait(30)
    subscription.dispose()
    interrupted_result = "This call was interrupted. It may have taken effect."
    assert conversation.stored_texts == ["1", "On it", "found", interrupted_result]
    completed = threading.Event()
    conversation.stream_chunks("2").subscribe(on_completed=completed.set)
    resume.set()
    assert completed.wait(30)
    assert conversation.sent_texts == [
        "1",
        "On it",
        "found",
        "paid" if must_finish else interrupted_result,
        "2",
    ]


@pytest.fixture
def awaiting_approval(store):
    @tool(needs_approval=True)
    def pay() -> str:
        conversation.payments.append(1)
        return "paid"

    conversation = Conversation(
        ("May I?", PAY_CALL, LOOKUP_CALL), "A", "B", store=store, tools=[pay, look_up]
    )
    conversation.payments, conversation.response = [], conversation.send_message("1")
    return conversation


@pytest.mark.parametrize("resends_history", [True, False])
def test_concurrent_approvals_resume_the_turn_once(awaiting_approval, resends_history):
    request = (
        awaiting_approval.request.messages("1", awaiting_approval.response.messages)
        if resends_history
        else awaiting_approval.request
    )
    with ThreadPoolExecutor(4) as pool:
        approvals = [pool.submit(request.approve(PAY_CALL).call) for _ in range(4)]
    errors = [approval.exception() for approval in approvals if approval.exception()]
    assert [type(error) for error in errors] == [ConfigurationError] * 3
    assert awaiting_approval.payments == [1]
    assert (
        awaiting_approval.stored_texts
        == [*awaiting_approval.sent_texts, "A"]
        == ["1", "May I?", "found", "paid", "A"]
    )
    assert len(awaiting_approval.store.drop_last_turn("a")) == 5


def test_denial_or_caller_supplied_result_resumes_the_turn(awaiting_approval):
    stored_messages = awaiting_approval.store.messages("a")
    awaiting_approval.request.deny(PAY_CALL, reason="No").call()
    assert awaiting_approval.stored_texts == ["1", "May I?", "found", "No", "A"]
    awaiting_approval.store.clear("a")
    awaiting_approval.store.add_turn("a", stored_messages)
    awaiting_approval.request.messages(ToolMessage("Caller's result", "p")).call()
    assert (awaiting_approval.stored_texts, awaiting_approval.payments) == (
        ["1", "May I?", "found", "Caller's result", "B"],
        [],
    )


def test_approval_can_be_retried_if_no_tool_ran(awaiting_approval):
    with pytest.raises(ConfigurationError, match="n must be 1"):
        awaiting_approval.request.approve(PAY_CALL).options(n=2).call()
    assert awaiting_approval.request.approve(PAY_CALL).call().content() == "A"


def test_new_user_message_resolves_the_pending_call_as_not_run(awaiting_approval):
    awaiting_approval.send_message("2")
    roles = [message.role for message in awaiting_approval.model.prompts[-1].messages]
    assert roles == ["user", "assistant", "tool", "tool", "user"]
    assert "not run" in awaiting_approval.sent_texts[3]
    with pytest.raises(ConfigurationError, match="a newer turn followed"):
        awaiting_approval.request.approve(PAY_CALL).call()
    assert not awaiting_approval.payments


def test_anthropic_request_has_alternating_roles_and_every_tool_result(awaiting_approval, server):
    awaiting_approval.store.add_turn("a", "stopped before any text")
    awaiting_approval.store.add_turn("a", ["stopped after a space", AssistantMessage(" ")])
    server.reply(build_json_reply({"error": {"message": "Only the request matters"}}, status=400))
    client = ChatClient(chat_model("anthropic:test", base_url=server.url, api_key="key"), tools=[look_up])
    with pytest.raises(BadRequestError):
        client.prompt("2").advisors(memory(awaiting_approval.store)).context(conversation_id="a").call()
    sent_messages = server.requests[0].json["messages"]
    assert [message["role"] for message in sent_messages] == ["user", "assistant", "user"]
    contents = [block.get("tool_use_id") or block["text"] for block in sent_messages[2]["content"]]
    assert contents == ["p", "l", "stopped before any text", "stopped after a space", "2"]


@pytest.mark.parametrize("signal_type", [threading.Event, Subject])
def test_chunk_dropped_by_a_concurrent_stop_is_not_stored(signal_type):
    conversation, stop_signal = Conversation("a b c d"), signal_type()

    def stop_from_another_thread(chunk):
        if chunk.text == " c":
            with ThreadPoolExecutor(1) as pool:
                pool.submit(
                    stop_signal.set if signal_type is threading.Event else lambda: stop_signal.on_next(None)
                ).result()
                pool.submit(conversation.store.messages, "a").result()

    delivered = "".join(
        conversation.stream_chunks("1").pipe(
            ops.do_action(stop_from_another_thread), stop_when(stop_signal), extract_text()
        )
    )
    assert conversation.stored_texts == ["1", delivered] == ["1", "a b"]


@pytest.mark.parametrize("next_action", ["send_message", "regenerate"])
def test_turn_is_stored_as_soon_as_its_stop_event_is_set(store, next_action):
    conversation, stop_signal, delivered = (
        Conversation("A", ("Partial", 60, "never"), "C", store=store),
        threading.Event(),
        [],
    )
    conversation.send_message("1")
    conversation.stream_chunks("2").pipe(stop_when(stop_signal), extract_text()).subscribe(delivered.append)
    wait_until(lambda: delivered)
    stop_signal.set()
    if next_action == "send_message":
        conversation.send_message("3")
        assert conversation.sent_texts == ["1", "A", "2", "Partial", "3"]
    else:
        assert [message.text for message in store.drop_last_turn("a")] == ["2", "Partial"]


def test_undelivered_turn_is_stored_only_up_to_its_last_tool_result():
    conversation, stop_signal = Conversation(LOOKUP_CALL, "a b c", tools=[look_up]), threading.Event()
    operators = (
        ops.do_action(lambda chunk: chunk.text == " b" and stop_signal.set()),
        ops.filter(lambda c: c.text == " b"),
    )
    assert (
        list(conversation.stream_chunks("1").pipe(*operators, stop_when(stop_signal), extract_text())) == []
    )
    assert conversation.stored_texts == ["1", "", "found"]


def test_stop_string_inside_reasoning_does_not_truncate_stored_text():
    conversation = Conversation("<think>a\n\nb</think>Yes")
    assert (
        "".join(conversation.stream_chunks("1").pipe(split_reasoning(), stop_at("\n\n"), extract_text()))
        == "Yes"
    )
    assert conversation.stored_texts[1].endswith("Yes")
