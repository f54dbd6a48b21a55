"""A steered turn has the same requests, response and history through every wrapper and boundary."""

import pytest

from reactive_chat import advisors
from reactive_chat import operators as chat
from reactive_chat.testing import FakeChatModel
from tests.contract.composition.harness import Resources
from tests.contract.composition.tables import COMPONENTS
from tests.support.server import wait_until
from tests.support.steering import CALL, Conversation, describe

NAMES = [
    pytest.param(name, marks=[pytest.mark.slow] * component.is_slow)
    for name, component in COMPONENTS.items()
    if component.position in ("model", "advisors", "chunks")
]
EXPECTED = [
    "user: Q",
    "assistant: Partial",
    "user: Y",
    "assistant: ",
    "tool: found",
    "user: X",
    "assistant: Done",
]


@pytest.mark.parametrize("name", NAMES)
def test_a_component_does_not_change_a_steered_turn(name, request):
    component, conversation, records = COMPONENTS[name], Conversation(), []

    def apply(position, target):
        is_applied = component.position == position
        return component.apply(target, Resources(request.getfixturevalue)) if is_applied else target

    model = FakeChatModel(conversation.steer_after("Partial", message="Y"), CALL, "Done")
    chain = apply("advisors", [advisors.meter(records.append), advisors.memory(conversation.store)])
    spec = conversation.create_request(apply("model", model), chain=chain).tools(conversation.create_tool())
    response = apply("chunks", spec.stream().chat_response()).pipe(chat.aggregate()).run()

    assert [describe(prompt.messages) for prompt in model.prompts] == [
        EXPECTED[:count] for count in (1, 3, 6)
    ]
    assert describe(response.messages) == EXPECTED[1:]
    assert conversation.get_turn() == ("completed", EXPECTED)
    # Behind a thread boundary, the interrupted request is disposed concurrently with the next one.
    wait_until(lambda: len(records) == 3)
    assert sorted(record.outcome for record in records) == ["cancelled", "completed", "completed"]
    assert response.metadata.usage.total_tokens == sum(record.usage.total_tokens for record in records)
