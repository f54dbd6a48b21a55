"""Each protocol can continue a tool conversation that any protocol started."""

import pytest

from reactive_chat import AssistantMessage, ChatResponse, ToolCallDelta, ToolMessage, ToolSpec
from tests.support.protocols import every_protocol, model_for, reply_in

PROTOCOL_PARAMS = {"argvalues": every_protocol(), "ids": lambda protocol: protocol.PREFIX}
TOOLS = [
    ToolSpec("weather", "Today's weather", {"type": "object", "properties": {"city": {"type": "string"}}})
]
NONPORTABLE_IDS = "functions.weather:0", "call|" + "x" * 90


@pytest.mark.parametrize("target", **PROTOCOL_PARAMS)
@pytest.mark.parametrize("source", **PROTOCOL_PARAMS)
def test_tool_conversation_continues_on_another_protocol(server, source, target):
    calls = [
        (id, "weather", {"city": city}) for id, city in zip(NONPORTABLE_IDS, ["Oslo", "Lima"], strict=True)
    ]
    server.reply(reply_in(source, source.tool_answer(*calls)))
    history = [{"role": "system", "content": "Be brief."}]
    # In both rounds the provider reuses the same call ids, and the results are out of order.
    for day in ("today", "tomorrow"):
        history.append(f"The weather {day}?")
        serialized = model_for(source, server).call(history, tools=TOOLS).to_json()
        (message,) = ChatResponse.from_json(serialized).messages
        oslo, lima = message.tool_calls
        history += [message, ToolMessage(f"warm {day}", lima.id), ToolMessage(f"cold {day}", oslo.id)]
        history += [AssistantMessage("Cold, and warm.")] if day == "today" else []

    server.reply(reply_in(target, target.answer("Fine.")))
    assert model_for(target, server).call(history, tools=TOOLS).text == "Fine."
    request = server.requests[-1]
    target.check_request(request)
    assert target.results(request) == ["cold today", "warm today", "cold tomorrow", "warm tomorrow"]
    if source.SECRET:
        assert (source.SECRET.encode() in request.body) == (source is target)


@pytest.mark.parametrize("protocol", **PROTOCOL_PARAMS)
@pytest.mark.parametrize("content", ["", [ToolCallDelta(0, "1", "weather", '{"ci')], ["", "Partly"]])
def test_empty_or_truncated_assistant_message_encodes_as_valid_history(server, protocol, content):
    server.reply(reply_in(protocol, protocol.answer("Fine.")))
    model_for(protocol, server).call(["Hi", AssistantMessage(content), "Go on"])
    protocol.check_request(server.requests[0])
