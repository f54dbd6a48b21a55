"""A conversation that repeats its message objects sends the same requests as one with new objects."""

import asyncio
import copy
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import chain

import pytest

from reactive_chat import AssistantMessage, SystemMessage, Text, ToolCall, ToolMessage, ToolSpec, UserMessage
from tests.support.protocols import every_protocol, model_for, openai_chat, reply_in
from tests.support.server import wait_until


def create_round(call_id):
    return [AssistantMessage([ToolCall(call_id, name="get.time")]), ToolMessage("Noon", call_id)]


def create_history():
    turns = ([AssistantMessage(f"Answer {index}"), UserMessage(f"Question {index}")] for index in range(20))
    return [SystemMessage("Be brief"), UserMessage("Hi"), *create_round("a"), *chain(*turns)]


@pytest.mark.parametrize("protocol", every_protocol())
def test_repeated_messages_are_sent_as_new_ones(server, protocol):
    server.reply(reply_in(protocol, protocol.answer("Fine.")))
    model, history = model_for(protocol, server), create_history()

    def check_request(*added, **options):
        history.extend(added)
        for messages in (history, [*map(copy.copy, history)]):
            model.call(messages, **options)
        assert server.requests[-2].json == server.requests[-1].json

    check_request()
    check_request(AssistantMessage("Yes"), UserMessage("Why?"), cache=True)
    check_request(*create_round("a"))  # A duplicate id, and no breakpoint of the last request.
    check_request(AssistantMessage(" "), UserMessage("Hello?"))
    check_request(AssistantMessage("Yes"), SystemMessage("Use French"), UserMessage("Again"))
    check_request(*create_round("b")[:1])
    check_request(*create_round("b")[1:])
    history[5] = UserMessage("Edited")
    check_request()
    check_request()
    check_request(tools=[ToolSpec("get.time")])


@pytest.mark.parametrize("index", [1, -1])
def test_text_of_a_dropped_message_is_not_retained(server, index):
    server.reply(reply_in(openai_chat, openai_chat.answer("Fine.")))
    model, history = model_for(openai_chat, server), create_history()
    text = "Private" * len(history)
    reference_count = sys.getrefcount(text)
    history[index] = UserMessage(text)
    for _ in range(3):
        model.call(history)
    assert pickle.loads(pickle.dumps(history)) == history
    del history[index]
    wait_until(lambda: sys.getrefcount(text) == reference_count, 10)


@pytest.mark.parametrize(("base", "field"), [(UserMessage, "content"), (Text, "text")])
def test_change_of_a_mutable_message_or_part_is_sent(server, base, field):
    class Draft(base, frozen=False):
        pass

    server.reply(reply_in(openai_chat, openai_chat.answer("Fine.")))
    model, history = model_for(openai_chat, server), create_history()
    draft = Draft("")
    history[1] = draft if base is UserMessage else UserMessage([draft])
    for text in ("One", "Two", "Three"):
        setattr(draft, field, text)
        model.call(history)
        assert server.requests[-1].json["messages"][1]["content"] in (text, [{"type": "text", "text": text}])


def test_request_that_interrupts_the_encoding_of_another_does_not_deadlock(server):
    server.reply(reply_in(openai_chat, openai_chat.answer("Fine.")))
    model, answers = model_for(openai_chat, server), []

    async def send_request(messages):
        return (await model.acall(messages)).text

    class InterruptingMessage(UserMessage):
        def __getattr__(self, name):
            """Blocks where a signal handler or a finalizer can: while the cache reads the message."""
            answers.append(thread.submit(asyncio.run, send_request(create_history())).result(10))
            raise AttributeError(name)

    with ThreadPoolExecutor(1) as thread:
        model.call([*create_history(), InterruptingMessage("Hi")])
    assert set(answers) == {"Fine."}
