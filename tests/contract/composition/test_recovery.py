"""Edited approvals and retries with less history work the same through every wrapper and boundary."""

import json

from reactive_chat import AssistantMessage, ContextTooLongError
from tests.contract.composition.backends import SECRET
from tests.contract.composition.harness import QUESTION, Run, Stack, parametrize_stacks, select_consumer
from tests.contract.composition.tables import COMPONENTS

OVERSIZED_TEXT = "x" * 20_000


def parametrize_components(*features):
    return parametrize_stacks(
        select_consumer(Stack((name,), features), n) for n, name in enumerate(COMPONENTS)
    )


class EditingRun(Run):
    def add_tool(self, needs_approval=False):
        super().add_tool(lambda arguments, context: arguments["order"] == 7)

    def build_request(self):
        request = super().build_request()
        if self.paused_response is None:
            return request
        (call,) = self.paused_response.pending_calls
        return request.user("Order 8").approve(call, arguments=json.loads(call.arguments) | {"order": 8})


class OverflowingRun(Run):
    def get_reply_steps(self, messages, tool_choice):
        if any(text == OVERSIZED_TEXT for _, text in messages):
            raise ContextTooLongError("The prompt is too long")
        return super().get_reply_steps(messages, tool_choice)


@parametrize_components("memory", "approval", "redact_advisor")
def test_edited_approval_with_a_user_message(stack, resources):
    run = EditingRun(stack, resources).execute()
    history = run.get_history()
    assert run.executions == [(8, SECRET)]
    assert [message.role for message in history] == ["user", "assistant", "tool", "user", "assistant"]
    assert json.loads(history[1].tool_calls[0].arguments)["order"] == 8
    assert SECRET not in "".join(message.to_json() for message in history)


@parametrize_components("telemetry", "budget", "memory", "tools")
def test_oversized_turn_is_shrunk(stack, resources):
    run = OverflowingRun(stack, resources)
    run.store.add_turn("first", [OVERSIZED_TEXT, AssistantMessage("Too long")])
    run.execute()
    if stack.has_trait("has_backup"):  # The backup model accepts the whole history.
        assert run.executions == [] and "backup" in "".join(run.items)
    else:
        assert run.executions == [(7, SECRET)] and run.script.end_marker in "".join(run.items)
    assert [turn.messages[0].text for turn in run.store.turns("first")][1:] == [OVERSIZED_TEXT, QUESTION]
