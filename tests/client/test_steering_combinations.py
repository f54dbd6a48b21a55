"""Steering together with advisors that await, re-asks, continuations, spans and checkpoints."""

import pytest
import reactivex

from reactive_chat import (
    ChatClient,
    ChatError,
    ContextTooLongError,
    Usage,
    advisors,
    batch,
    chat_model,
    fallback,
)
from reactive_chat import operators as chat
from reactive_chat.testing import FakeChatModel
from tests.advisors.test_observability import InMemorySdk
from tests.client.test_steering import City
from tests.resilience.test_restart import create_failing_model
from tests.support.openai_chat import encode_event, encode_response
from tests.support.server import HANG, Reply, Server
from tests.support.steering import CALL, Conversation, describe


@pytest.fixture
def conversation():
    return Conversation()


def rewrite(request, next):
    return next(request.with_messages([*request.messages[:-1], request.user_text.lower()]))


async def await_answer(request, next):
    return reactivex.just(await next(request).pipe(chat.aggregate()))


@pytest.mark.parametrize("position", ["outer", "inner"])
def test_an_awaited_rewrite_sends_no_request_for_the_message(conversation, position):
    async def await_rewrite(request, next):
        return reactivex.just(await rewrite(request, next).pipe(chat.aggregate()))

    def reply(_):
        conversation.messages.on_next("X")
        return 0.02, "Answer"

    model = FakeChatModel(reply)
    with pytest.raises(ChatError, match="separate advisor"):
        conversation.create_request(model, **{position: [await_rewrite]}).call()
    assert (len(model.prompts), conversation.get_turn()[1][1:]) == (1, ["assistant: Answer"])


@pytest.mark.parametrize("chain", [[rewrite, await_answer], [await_answer, rewrite]])
def test_separate_advisors_rewrite_and_await(conversation, chain):
    model = FakeChatModel(conversation.steer_after("Partial"), "Done")
    assert conversation.create_request(model, outer=chain).call().content() == "Done"
    assert describe(model.prompts[1].messages) == ["user: q", "assistant: Partial", "user: x"]


def test_an_interrupted_re_ask_keeps_the_rejected_usage(conversation):
    records = []
    model = FakeChatModel(["Invalid", Usage(100, 10)], conversation.steer_after("{"), '{"name": "Oslo"}')
    result = conversation.create_request(model, outer=[advisors.meter(records.append)]).output(City).call()
    assert result.chat_response().metadata.usage.total_tokens == sum(r.usage.total_tokens for r in records)


def test_a_continuation_is_interrupted_as_one_answer(conversation):
    with Server() as server:
        server.reply(Reply(encode_event({"content": " blue"}), HANG), Reply(*encode_response("Done")))
        backup = chat_model("vllm:backup", base_url=server.url + "/v1", api_key="", retries=0)
        model = fallback(create_failing_model("The sky", " is"), backup, recovery="continue")
        for chunk in conversation.create_request(model).stream().chat_response():
            if "blue" in chunk.text:
                conversation.messages.on_next("X")
    assert conversation.get_turn()[1][1:3] == ["assistant: The sky is blue", "user: X"]


def test_a_steered_run_has_one_span_and_one_for_each_request(conversation):
    sdk, model = InMemorySdk(), FakeChatModel(conversation.steer_after("Partial"), "Done")
    conversation.create_request(model, outer=[sdk.make_advisor()]).call()
    assert sdk.get_parent_names("chat fake") == ["invoke_agent"] * 2
    assert sdk.get_parent_names("invoke_agent") == [None]


def test_shrinking_keeps_the_whole_steered_turn(conversation):
    model = FakeChatModel("A", conversation.steer_after("Partial"), ContextTooLongError("Too long"), "Done")
    conversation.create_request(model, prompt="word " * 300).call()
    conversation.create_request(model).call()
    first, *_, question, partial, message = describe(model.prompts[-1].messages)
    assert "omitted" in first and [question, partial, message] == ["user: Q", "assistant: Partial", "user: X"]


def test_a_checkpoint_replays_a_steered_approval(conversation, tmp_path):
    model, look_up = FakeChatModel(CALL, "Done"), conversation.create_tool(needs_approval=True)
    client = ChatClient(model, tools=[look_up], advisors=[advisors.memory(conversation.store)])
    request = client.prompt().context(conversation_id="c")
    request.user("Q").call()
    resumed = request.approve(CALL).steer(conversation.messages).stream().chat_response()
    for _ in range(2):
        [row] = batch([1], lambda _: resumed, checkpoint=tmp_path / "checkpoint.jsonl")
        assert describe(row.value.messages) == ["tool: found", "user: X", "assistant: Done"]
    assert len(model.prompts) == 2
    assert conversation.get_turn()[1][2:] == describe(row.value.messages)
