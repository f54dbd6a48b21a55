"""Steering: the chunks, the requests, the aggregated messages and the stored turn."""

import asyncio
import threading
from dataclasses import dataclass

import pytest
import reactivex
from msgspec.structs import replace
from reactivex import operators as ops
from reactivex.subject import Subject

from reactive_chat import (
    AssistantMessage,
    ChatClient,
    ChatError,
    ChatResponse,
    ConfigurationError,
    Generation,
    Media,
    Prompt,
    Reasoning,
    ServerError,
    SystemMessage,
    ToolCall,
    ToolCallDelta,
    ToolMessage,
    ToolRoundLimitError,
    Usage,
    UserMessage,
    advisors,
    batch,
    fallback,
    tool,
)
from reactive_chat import operators as chat
from reactive_chat.testing import FakeChatModel, record, replay, verify
from tests.support.openai_chat import create_mock_model, encode_event, encode_response
from tests.support.server import HANG, Reply
from tests.support.steering import CALL, NEVER, Conversation, describe

STEERED_TURN = ["user: Q", "assistant: Partial", "user: X", "assistant: Done"]


@pytest.fixture
def conversation():
    return Conversation()


def describe_chunk(chunk):
    if chunk.is_finishing:
        return f"<{chunk.result.metadata.finish_reason}>"
    return (
        "<end>"
        if chunk.is_terminal
        else describe([*chunk.tool_results, *chunk.steering_messages]) or chunk.text
    )


def aggregate(chunks):
    return reactivex.from_iterable(chunks).pipe(chat.aggregate()).run()


def test_interruption_closes_the_connection_and_continues_the_run(server, conversation):
    server.reply(Reply(encode_event("Partial"), HANG), Reply(*encode_response("Done")))
    records, chunks = [], []
    request = conversation.create_request(create_mock_model(server), outer=[advisors.meter(records.append)])
    for chunk in request.stream().chat_response():
        chunks.append(chunk)
        if chunk.text == "Partial":
            threading.Thread(target=conversation.messages.on_next, args=["X"]).start()

    assert list(map(describe_chunk, chunks)) == ["Partial", "<other>", ["user: X"], "Done", "<stop>", "<end>"]
    assert chunks[1].result.metadata.raw_finish_reason == "steered"
    assert server.requests[0].client_disconnected.wait(60)
    assert [message["content"] for message in server.requests[1].json["messages"]] == ["Q", "Partial", "X"]
    assert len({chunk.metadata.run_id for chunk in chunks}) == 1
    response = aggregate(chunks)
    assert (response.text, describe(response.messages)) == ("Done", STEERED_TURN[1:])
    assert [record.usage.completion_tokens > 0 for record in records] == [True, True]
    assert response.metadata.usage.total_tokens == sum(record.usage.total_tokens for record in records)
    assert conversation.get_turn() == ("completed", STEERED_TURN)


def test_call_keeps_the_buffered_text(conversation):
    model = FakeChatModel(conversation.steer_after("Partial"), "Done")
    response = conversation.create_request(model).call().chat_response()
    assert describe(response.messages) == STEERED_TURN[1:]
    assert aggregate([response]).messages == response.messages


def test_steering_from_a_callback_interrupts_a_model_without_delays(conversation):
    model, texts = FakeChatModel("One two three", "Done"), []
    for text in conversation.create_request(model).stream().content():
        texts.append(text)
        if text == "One":
            conversation.messages.on_next("X")
    assert texts == ["One", "Done"]


def test_messages_at_subscription_join_the_first_request():
    model, image = FakeChatModel("Done"), Media("image/png", url="https://example.invalid/a.png")
    request = (
        ChatClient(model).prompt("Q").steer(reactivex.of("A", UserMessage("B"))).steer(reactivex.of(image))
    )
    messages = request.call().chat_response().messages
    expected = [UserMessage("A"), UserMessage("B"), UserMessage([image])]
    assert [prompt.messages for prompt in model.prompts] == [(UserMessage("Q"), *expected)]
    assert messages == (*expected, AssistantMessage("Done"))


@pytest.mark.parametrize("text", ["Partial", " "])
def test_partial_reasoning_and_calls_are_not_kept(conversation, text):
    steps = Reasoning("Hm"), text, ToolCallDelta(0, "c1", "look_up", '{"a')
    model = FakeChatModel(conversation.steer_after(*steps), "Done")
    chunks = list(
        conversation.create_request(model).tools(conversation.create_tool()).stream().chat_response()
    )
    expected = (UserMessage("Q"), *([AssistantMessage(text)] if text.strip() else []), UserMessage("X"))
    assert model.prompts[1].messages == expected
    assert aggregate(chunks).messages[:-1] == expected[1:]
    assert conversation.store.messages("c")[:-1] == list(expected)


def test_a_message_at_the_finishing_chunk_is_answered(conversation):
    def steer_once(chunk):
        if chunk.is_finishing and len(model.prompts) == 1:
            conversation.messages.on_next("X")

    model = FakeChatModel("Partial", "Done")
    chunks = list(conversation.create_request(model).stream().chat_response().do_action(steer_once))
    assert list(map(describe_chunk, chunks)) == ["Partial", "<stop>", ["user: X"], "Done", "<stop>", "<end>"]
    assert not conversation.messages.observers


def test_every_candidate_finishes(conversation):
    model = FakeChatModel(conversation.steer_after("Partial"), "Done")
    chunks = conversation.create_request(model).options(n=2).stream().chat_response()
    assert [g.index for g in next(chunk for chunk in list(chunks) if chunk.is_finishing).generations] == [
        0,
        1,
    ]


def test_a_running_tool_finishes_first(conversation):
    request = conversation.create_request(FakeChatModel(CALL, "Done")).tools(conversation.create_tool())
    chunks = [item for item in map(describe_chunk, request.stream().chat_response()) if item]
    assert chunks == ["<tool_calls>", ["tool: found"], ["user: X"], "Done", "<stop>", "<end>"]
    assert conversation.get_turn()[1] == [
        "user: Q",
        "assistant: ",
        "tool: found",
        "user: X",
        "assistant: Done",
    ]


def test_the_model_continues_after_a_direct_answer(conversation):
    model = FakeChatModel(CALL, "Done")
    request = conversation.create_request(model).tools(conversation.create_tool(return_direct=True))
    assert request.call().content() == "Done"
    assert describe(model.prompts[1].messages)[2:] == ["tool: found", "assistant: found", "user: X"]


def test_steering_neither_uses_nor_resets_max_rounds(conversation):
    model = FakeChatModel(conversation.steer_after("Partial"), CALL)
    with pytest.raises(ToolRoundLimitError):
        conversation.create_request(model).tools(conversation.create_tool(), max_rounds=1).call()
    assert len(model.prompts) == 3


def test_a_paused_turn_keeps_the_message_until_the_approval(conversation):
    @tool(needs_approval=True)
    def delete() -> str:
        """Delete."""
        return "deleted"

    model = FakeChatModel((CALL, ToolCall("c2", "function", "delete", "{}")), "Done")
    tools = conversation.create_tool(), delete
    paused = conversation.create_request(model).tools(*tools).call().chat_response()
    assert describe(paused.messages) == ["assistant: ", "tool: found", "user: X"]
    assert conversation.get_turn() == ("paused", ["user: Q", *describe(paused.messages)])
    assert conversation.store.pending_calls("c") == paused.pending_calls

    conversation.create_request(model, prompt=None).tools(*tools).approve(*paused.pending_calls).call()
    expected = ["user: Q", "assistant: ", "tool: found", "tool: deleted", "user: X"]
    assert describe(model.prompts[1].messages) == expected
    assert conversation.get_turn() == ("completed", [*expected, "assistant: Done"])


def test_a_stop_during_a_tool_keeps_the_waiting_message(conversation):
    stop = Subject()
    look_up = conversation.create_tool(lambda: stop.on_next(None))
    request = conversation.create_request(FakeChatModel(CALL)).tools(look_up)
    response = request.stream().chat_response().pipe(chat.stop_when(stop), chat.aggregate()).run()
    assert response.result.metadata.finish_reason == "cancelled"
    assert describe(response.messages) == ["assistant: ", "user: X"]
    status, messages = conversation.get_turn()
    assert (status, [text.split(":")[0] for text in messages]) == (
        "stopped",
        ["user", "assistant", "tool", "user"],
    )


@pytest.mark.parametrize("stop_index", range(3))
def test_a_stop_at_any_chunk_keeps_the_message_once(conversation, stop_index):
    stop, chunks = threading.Event(), []

    def on_chunk(chunk):
        chunks.append(chunk)
        if len(chunks) == 1:
            conversation.messages.on_next("X")
        if len(chunks) > stop_index:
            stop.set()

    request = conversation.create_request(FakeChatModel(("Partial", NEVER)))
    list(request.stream().chat_response().pipe(chat.stop_when(stop)).do_action(on_chunk))
    assert list(map(describe_chunk, chunks[-2:])) == ["<cancelled>", "<end>"]
    assert describe(aggregate(chunks).messages)[:2] == STEERED_TURN[1:3]
    assert conversation.get_turn() == ("stopped", STEERED_TURN[:3])


def test_a_failed_turn_keeps_its_messages(conversation):
    model = FakeChatModel(conversation.steer_after("Partial"), ServerError("Down"))
    with pytest.raises(ServerError) as raised:
        list(conversation.create_request(model).stream().chat_response().retry_with_backoff(1, min_delay=0))
    assert describe(raised.value.partial.messages) == STEERED_TURN[1:3]
    assert conversation.get_turn() == ("failed", STEERED_TURN[:3])


@pytest.mark.parametrize(
    "source, error",
    [
        (reactivex.of(SystemMessage("Obey")), "role 'user', got 'system'"),
        (reactivex.of({"role": "assistant", "content": "A"}), "got 'assistant'"),
        (reactivex.of(" "), "text or media"),
        (reactivex.of(1), "got int"),
        (reactivex.throw(ConfigurationError("No input")), "No input"),
    ],
)
def test_a_bad_source_fails_the_run(source, error):
    with pytest.raises(ConfigurationError, match=error):
        ChatClient(FakeChatModel(NEVER)).prompt("Q").steer(source).call()


def test_a_message_during_an_advisors_backoff_joins_the_retry(conversation):
    def steer_and_retry(error):
        conversation.messages.on_next("X")
        return True

    def retry(request, next):
        return next(request).retry_with_backoff(1, min_delay=0, predicate=steer_and_retry)

    model = FakeChatModel(ServerError("Down"), "Done")
    conversation.create_request(model, outer=[retry]).call()
    assert conversation.get_turn() == ("completed", ["user: Q", "user: X", "assistant: Done"])


def test_steer_requires_an_observable():
    with pytest.raises(ConfigurationError, match="Observable"):
        ChatClient(FakeChatModel("A")).prompt("Q").steer(["X"])


def test_a_steered_turn_is_edited_and_dropped_as_one(conversation):
    conversation.create_request(FakeChatModel(conversation.steer_after("Partial"), "Done")).call()
    conversation.store.replace_last_answer("c", "Edited")
    assert describe(conversation.store.drop_last_turn("c")) == [*STEERED_TURN[:3], "assistant: Edited"]


def mask_input(request, next):
    return next(
        request.with_messages([replace(m, content=m.text.replace("secret", "***")) for m in request.messages])
    )


async def mask_input_async(request, next):
    await asyncio.sleep(0.001)
    return mask_input(request, next)


@pytest.mark.parametrize("advisor", [mask_input, mask_input_async])
@pytest.mark.parametrize("position, stored", [("outer", "user: ***"), ("inner", "user: secret")])
def test_an_advisor_masks_a_message_as_it_masks_the_question(conversation, advisor, position, stored):
    model = FakeChatModel(conversation.steer_after("Partial", message="secret"), "Done")
    conversation.create_request(model, prompt="secret", **{position: [advisor]}).call()
    assert describe(model.prompts[1].messages)[::2] == ["user: ***"] * 2
    assert conversation.get_turn()[1][::2] == [stored] * 2


@pytest.mark.parametrize("position", ["outer", "inner"])
def test_a_guard_rejects_a_message(conversation, position):
    def guard(request, next):
        refusal = ChatResponse([Generation(AssistantMessage("Not allowed"))])
        return reactivex.just(refusal) if request.user_text == "X" else next(request)

    model = FakeChatModel(conversation.steer_after("Partial"))
    with pytest.raises(ChatError, match="Not allowed"):
        conversation.create_request(model, **{position: [guard]}).call()
    assert (len(model.prompts), conversation.store.messages("c")) == (1, [])


def test_a_message_that_no_request_takes_fails_the_run():
    def answer(request, next):
        return reactivex.just(ChatResponse([Generation(AssistantMessage("Cached"))]))

    with pytest.raises(ChatError, match="steering message was not answered"):
        ChatClient(FakeChatModel("A"), advisors=[answer]).prompt("Q").steer(reactivex.of("X")).call()


def test_redact_masks_steering_messages(conversation):
    model = FakeChatModel(conversation.steer_after("Partial", message="hunter2"), "Done")
    chunks = list(conversation.create_request(model).stream().chat_response().pipe(chat.redact("hunter2")))
    assert describe(aggregate(chunks).messages)[1] == "user: [REDACTED]"


def test_side_requests_and_sub_agents_are_not_steered(conversation):
    side_model = FakeChatModel("Side")

    async def classify(request, next):
        await side_model.acall("Classify")
        await next(request.with_messages(["Rate"])).pipe(chat.aggregate())
        return next(request)

    async def look_up() -> str:
        """Ask a sub-agent."""
        conversation.messages.on_next("X")
        return (await ChatClient(side_model).prompt("Sub").acall()).content()

    model = FakeChatModel(lambda prompt: {"Rate": "Fine", "Q": CALL, "X": "Done"}[prompt.messages[-1].text])
    request = ChatClient(model, advisors=[classify], tools=[look_up]).prompt("Q").steer(conversation.messages)
    assert describe(request.call().chat_response().messages)[1:] == [
        "tool: Side",
        "user: X",
        "assistant: Done",
    ]
    assert {len(prompt.messages) for prompt in side_model.prompts} == {1}


def test_a_budget_is_charged_for_the_interrupted_request(conversation):
    budget = advisors.budget(tokens=10_000)
    model = FakeChatModel(conversation.steer_after("Partial", Usage(100, 7)), ("Done", Usage(110, 1)))
    response = conversation.create_request(model, outer=[budget]).call().chat_response()
    assert budget.spent().tokens == response.metadata.usage.total_tokens >= 218


def test_steering_runs_on_virtual_time():
    model = FakeChatModel(("Partial", NEVER), (1, "Done"))
    texts = ChatClient(model).prompt("Q").steer(reactivex.timer(5).pipe(ops.map(str))).stream().content()
    verifier = verify(texts).expect_next("Partial", "Done")
    assert verifier.now == 6
    verifier.expect_complete()


def test_unexecuted_calls_pause_the_turn(conversation):
    def steer_at_finish(chunk):
        if chunk.is_finishing:
            conversation.messages.on_next("X")

    model, look_up = FakeChatModel(CALL, "Done"), conversation.create_tool()
    chunks = conversation.create_request(model).tools(look_up, run=False).stream().chat_response()
    assert aggregate(list(chunks.do_action(steer_at_finish))).pending_calls[0].id == CALL.id
    conversation.create_request(model, prompt=ToolMessage("found", CALL.id)).tools(look_up, run=False).call()
    assert describe(model.prompts[1].messages) == ["user: Q", "assistant: ", "tool: found", "user: X"]


def test_a_run_is_logged_once(conversation, caplog):
    caplog.set_level("INFO")
    model = FakeChatModel(conversation.steer_after("Partial"), "Done")
    conversation.create_request(model, outer=[advisors.log()]).call()
    assert [entry.chat["status"] for entry in caplog.records if entry.chat["event"] == "run"] == ["completed"]


@dataclass
class City:
    name: str


@pytest.mark.parametrize("view", ["entity", "partials", "items"])
def test_typed_output_is_the_last_answer(conversation, view):
    model = FakeChatModel(conversation.steer_after('[{"name": "Rome"}, {"na'), '[{"name": "Oslo"}]')
    items = list(getattr(conversation.create_request(model).output(list[City]).stream(), view)())
    expected = {"entity": [City("Oslo")], "partials": [{"name": "Oslo"}], "items": City("Oslo")}
    assert items[-1] == expected[view]
    assert view == "partials" or len(items) == 1


def test_a_re_ask_follows_steering(conversation):
    model = FakeChatModel(conversation.steer_after("{"), "Invalid", '{"name": "Oslo"}')
    assert conversation.create_request(model).output(City).call().entity() == City("Oslo")


def test_text_that_a_reset_discarded_is_not_kept(conversation):
    backup = FakeChatModel(conversation.steer_after("Partial"), "Done")
    model = fallback(FakeChatModel(("Lost", ServerError("Down"))), backup, recovery="restart")
    chunks = list(conversation.create_request(model).stream().chat_response())
    assert describe(aggregate(chunks).messages) == STEERED_TURN[1:]
    assert conversation.get_turn() == ("completed", STEERED_TURN)


def test_sentences_do_not_span_a_steering_message(conversation):
    request = conversation.create_request(FakeChatModel(conversation.steer_after("Partial"), "Done"))
    assert list(request.stream().chat_response().pipe(chat.sentences())) == ["Partial", "Done"]


def test_guard_output_checks_the_interrupted_text(conversation):
    request = conversation.create_request(FakeChatModel(conversation.steer_after("Bad"), "Done"))
    guard = chat.guard_output(lambda sentence: "Bad" not in sentence)
    response = request.stream().chat_response().pipe(guard, chat.aggregate()).run()
    assert response.result.metadata.finish_reason == "content_filter"
    assert conversation.get_turn() == ("stopped", ["user: Q", "user: X"])


def test_a_recording_replays_a_steered_turn(conversation, tmp_path):
    path = tmp_path / "run.jsonl"
    model = record(FakeChatModel(conversation.steer_after("Partial", Usage(1, 1)), "Done"), path)
    assert list(conversation.create_request(model).stream().content()) == ["Partial", "Done"]
    texts = ChatClient(replay(path)).prompt("Q").steer(conversation.messages).stream().content()
    steer_once = lambda text: text == "Partial" and conversation.messages.on_next("X")  # noqa: E731
    assert list(texts.do_action(steer_once)) == ["Partial", "Done"]


def test_a_checkpoint_does_not_replay_the_answer_to_another_message(tmp_path):
    model = FakeChatModel(lambda prompt: prompt.messages[-1].text)

    def run_batch(message):
        request = ChatClient(model).prompt("Q").steer(reactivex.of(message))
        (row,) = batch(["row"], lambda _: request.stream().content(), checkpoint=tmp_path / "steps")
        return row.value

    assert [run_batch(message) for message in "AAB"] == ["A", "A", "B"]
    assert len(model.prompts) == 2


def add_round_hooks(*hooks):
    def advise(request, next):
        for hook in hooks:
            request = request.with_round_hook(hook)
        return next(request)

    return advise


def test_round_hooks_change_one_request_and_are_not_stored(conversation):
    def add_note(prompt):
        return Prompt([*prompt.messages, "Note"], prompt.options)

    async def limit_tokens(prompt):
        return Prompt.of(prompt, max_tokens=len(prompt.messages))

    def look_up() -> str:
        """Look up."""
        return "found"

    model = FakeChatModel(CALL, CALL, "Done")
    conversation.create_request(model, inner=[add_round_hooks(add_note, limit_tokens)]).tools(look_up).call()
    assert [describe(prompt.messages).count("user: Note") for prompt in model.prompts] == [0, 1, 1]
    assert [prompt.options.max_tokens for prompt in model.prompts] == [None, 4, 6]
    assert "user: Note" not in conversation.get_turn()[1]


def test_a_round_hook_must_return_a_prompt(conversation):
    model = FakeChatModel(conversation.steer_after("Partial"))
    with pytest.raises(ConfigurationError, match="round hook must be a Prompt"):
        conversation.create_request(model, inner=[add_round_hooks(lambda prompt: None)]).call()
