"""Every protocol accepts the histories that steering produces."""

from reactive_chat import AssistantMessage, ToolMessage, ToolSpec, UserMessage
from tests.providers.test_history_properties import target  # noqa: F401


def test_steered_histories_are_valid(target):  # noqa: F811
    send_history, reply = target
    results = [ToolMessage("found", call.id, call.name) for call in reply.tool_calls]
    for interrupted in [], [AssistantMessage("Partial ")], [reply, *results]:
        history = [UserMessage("Q"), *interrupted, UserMessage("<first>"), UserMessage("<second>")]
        body = str(send_history(history, tools=[ToolSpec("f")]))
        assert body.index("<first>") < body.index("<second>")
