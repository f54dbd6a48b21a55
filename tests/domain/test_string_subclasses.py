"""An instance of a `str` subclass, such as a DataFrame's `numpy.str_`, is sent and stored as text."""

from enum import Enum

import numpy
import pytest

from reactive_chat import (
    AssistantMessage,
    Media,
    Prompt,
    ProviderState,
    Reasoning,
    Refusal,
    SystemMessage,
    Text,
    ToolCall,
    ToolCallDelta,
    ToolMessage,
    ToolSpec,
    UserMessage,
)
from tests.support.protocols import every_protocol, model_for, reply_in


class CustomString(str):
    pass


def create_enum_member(text):
    return Enum("Label", {"MEMBER": text}, type=str).MEMBER


def create_prompt(convert):
    state = ProviderState(convert("other"), {convert("keys"): [convert("value")]})
    call = ToolCall(*map(convert, ("a", "function", "f", "{}")), binding=convert("token"))
    texts = [part_type(convert("Hm"), state) for part_type in (Reasoning, Text, Refusal)]
    delta = ToolCallDelta(1, *map(convert, ("c", "f", "{")))
    dict_call = {"id": "b", "function": {"name": convert("f"), "arguments": {"city": convert("Rome")}}}
    messages = [
        SystemMessage(convert("Be brief"), convert("app")),
        UserMessage([Text(convert("Hi")), Media(convert("image/png"), b"png", name=convert("a.png"))]),
        AssistantMessage([*texts, call, delta], {"tag": convert("x")}, convert("bot")),
        ToolMessage([convert("42")], convert("a"), convert("f"), False, convert("x"), convert('{"a":1}')),
        {"role": convert("assistant"), "tool_calls": [dict_call]},
        {"role": "tool", "tool_call_id": "b", "content": {"weather": convert("Sunny")}},
        {"role": "user", "name": convert("ada"), "content": [{"type": "text", "text": convert("And?")}]},
    ]
    schema = {"type": convert("object"), "properties": {"city": {"enum": [convert("Rome")]}}}
    return Prompt.of(
        messages,
        tools=[ToolSpec(convert("f"), convert("Finds"), schema)],
        tool_choice=convert("auto"),
        extra_body={"tags": [convert("x")]},
        extra_headers={convert("x-tag"): convert("x")},
    )


@pytest.mark.parametrize("protocol", every_protocol())
def test_request_equals_that_of_plain_strings(server, protocol):
    server.reply(reply_in(protocol, protocol.answer("Fine.")))
    model = model_for(protocol, server)
    for convert in (str, numpy.str_):
        model.call(create_prompt(convert))
    expected, actual = server.requests
    assert actual.json == expected.json


@pytest.mark.parametrize("convert", [numpy.str_, CustomString, create_enum_member])
def test_stored_form_equals_that_of_plain_strings(convert):
    assert create_prompt(convert).to_json() == create_prompt(str).to_json()
    for stop, expected in ((convert("End"), ["End"]), ([convert("A"), "B"], ["A", "B"])):
        assert Prompt.of("Hi", stop=stop).to_dict()["options"] == {"stop": expected}
