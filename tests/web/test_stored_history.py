"""What a reloaded page is shown of a stored conversation."""

import json

import pytest

from reactive_chat import ChatClient, ToolCall, operators, tool, web
from reactive_chat.advisors import memory
from reactive_chat.runs import RunManager
from reactive_chat.stores import InProcessStore
from reactive_chat.testing import FakeChatModel


def guard_answer(request, next):
    return next(request).pipe(operators.guard_output(lambda sentence: "secret" not in sentence))


@pytest.mark.parametrize("load_messages", [web.load_ai_sdk_messages, web.load_ag_ui_messages])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("report", "expected_count"), [("Fine. A secret.", 1), ("A secret. Fine.", 0), ("Fine. No more.", 2)]
)
def test_a_blocked_direct_answer_is_not_shown_as_a_tool_result(load_messages, order, report, expected_count):
    store, model = InProcessStore(), FakeChatModel(ToolCall("1", "function", "report", "{}"))
    tools = [tool(lambda: report, name="report", return_direct=True)]
    client = ChatClient(model, tools=tools, advisors=[guard_answer, memory(store)][::order])
    runs = RunManager(store)
    list(runs.attach(runs.start(client.prompt("Hi").context(conversation_id="a").stream().chat_response())))
    page = json.dumps(load_messages(store, "a"))
    assert (page.count("Fine."), "secret" in page) == (expected_count, False)


def test_an_edit_of_an_early_turn_reads_a_linear_number_of_records():
    read_counts = []

    class ObservedStore(InProcessStore):
        def read_records(self, conversation, last):
            read_counts.append(len(records := super().read_records(conversation, last)))
            return records

    store = ObservedStore()
    for index in range(100):
        store.add_turn("a", f"Question {index}")
    message_id = store.turns("a")[1].id
    message = {"id": message_id, "role": "user", "parts": [{"type": "text", "text": "Edited"}]}
    body = web.parse_ai_sdk_request({"message": message, "messageId": message_id})
    client = ChatClient(FakeChatModel("Yes."), advisors=[memory(store)])
    body.apply(client.prompt().context(conversation_id="a")).call()
    assert [message.text for message in store.messages("a")] == ["Question 0", "Edited", "Yes."]
    assert sum(read_counts) < 1000
