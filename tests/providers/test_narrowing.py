"""Content that follows a sequence of plain text events, or accompanies text, is decoded like any other."""

import pytest

from reactive_chat import ChatError
from tests.support.openai_chat import DONE, encode_event
from tests.support.protocols import dashscope, model_for, openai_chat, reply_in

CALL = {"index": 0, "id": "call-1", "type": "function", "function": {"name": "search", "arguments": "{}"}}
SHARED_FIELDS = [
    {"reasoning_content": "Hm"},
    {"tool_calls": [CALL]},
    {"annotations": [{"type": "url_citation"}]},
]
OPENAI_EVENTS = [
    *(encode_event({"content": "c"} | fields) for fields in [*SHARED_FIELDS, {"refusal": "No"}]),
    encode_event({"content": "c", "reasoning_opaque": "state"}),
    encode_event("c", finish="length"),
    encode_event("c", usage={"prompt_tokens": 3, "completion_tokens": 4}),
    encode_event("c", citations=["https://example.com"]),
    encode_event("c", error={"message": "It broke"}),
    encode_event(choices=[{"delta": {"content": "c"}, "logprobs": {"content": [{"token": "c"}]}}]),
    encode_event(choices=[{"delta": {"content": "c"}}, {"index": 1, "delta": {"content": "d"}}]),
]
DASHSCOPE_EVENTS = [
    *(dashscope.event(dashscope.choice(**{"content": "c"} | fields)) for fields in SHARED_FIELDS),
    dashscope.event(dashscope.choice("c", finish="length", index=1)),
    dashscope.event(dashscope.choice("c") | {"search_info": {"search_results": [{"url": "u"}]}}),
    dashscope.event(dashscope.choice("c")).replace(b'{"output"', b'{"code":"InternalError","output"'),
]


def encode_text(protocol, text):
    return dashscope.event(dashscope.choice(text)) if protocol is dashscope else encode_event(text)


def decode_events(server, protocol, events):
    ending = dashscope.event(dashscope.choice(finish="stop")) if protocol is dashscope else DONE
    try:
        response = model_for(protocol, server.reply(reply_in(protocol, *events, ending)), retries=0).call(
            "Hi"
        )
    except ChatError as error:
        return error.message, error.partial.text
    return response.generations, response.metadata.usage, response.metadata.provider_metadata


@pytest.mark.parametrize(
    ("protocol", "event"),
    [*((openai_chat, event) for event in OPENAI_EVENTS), *((dashscope, event) for event in DASHSCOPE_EVENTS)],
)
def test_an_event_has_the_same_effect_after_text_as_after_empty_events(server, protocol, event):
    texts, last_text = [encode_text(protocol, text) for text in "ab"], encode_text(protocol, "e")
    # Alternating text with empty events makes a decoder use its general schema from then on.
    alternating = [
        item for text in "0123456789" for item in (encode_text(protocol, text), encode_text(protocol, ""))
    ]
    expected = decode_events(server, protocol, [*alternating, *texts, event, last_text])
    prefix = encode_text(protocol, "0123456789")
    assert decode_events(server, protocol, [prefix, *texts, event, last_text]) == expected
    assert (
        decode_events(server, protocol, [prefix, *texts, encode_text(protocol, "c"), last_text]) != expected
    )
