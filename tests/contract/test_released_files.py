"""Files that the released version wrote open without loss, and replay or resume without a request."""

import json
import shutil
from datetime import datetime
from decimal import Decimal

import pytest

from reactive_chat import (
    AssistantMessage,
    ChatClient,
    ConfigurationError,
    ToolMessage,
    Usage,
    UserMessage,
)
from reactive_chat.stores import SQLiteStore
from reactive_chat.testing import FakeChatModel, record, replay
from tests.contract.released import generate as released

MANIFEST = json.loads((released.DIRECTORY / "manifest.json").read_text())
STORED_MESSAGES = [
    UserMessage(("Look", released.IMAGE)),
    AssistantMessage(released.ASSISTANT_MESSAGE.parts[:2]),
    UserMessage("Refund"),
    AssistantMessage((released.TOOL_CALL,)),
]


@pytest.fixture
def copy_file(tmp_path):
    return lambda name: shutil.copy(released.DIRECTORY / name, tmp_path)


@pytest.mark.parametrize("name", released.VALUES)
def test_value_decodes_and_encodes_to_the_same_json(name):
    text, expected = (released.DIRECTORY / f"values/{name}.json").read_text("utf-8"), released.VALUES[name]
    assert type(expected).from_json(text) == expected
    assert json.loads(expected.to_json()) == json.loads(text)


@pytest.mark.parametrize("name", released.RECORDINGS)
def test_recording_replays(name, copy_file):
    _, use_model, expected = released.RECORDINGS[name]
    assert use_model(replay(copy_file(f"recordings/{name}.jsonl"))) == expected


def test_recording_accepts_new_runs(copy_file):
    path = copy_file("recordings/text.jsonl")
    record(FakeChatModel("Goodbye"), path).call("Bye")
    assert replay(path).call("Bye").text == "Goodbye"
    assert released.stream_text(replay(path)) == ["Hello", " there"]


@pytest.mark.parametrize(("model_name", "row_name"), released.CHECKPOINTS)
def test_checkpoint_resumes_without_a_request(model_name, row_name, copy_file):
    name = f"{model_name}-{row_name}"
    rows, requests = released.run_batch(model_name, row_name, copy_file(f"checkpoints/{name}.jsonl"))
    assert requests == []
    assert [(row.value, row.error, row.resumed) for row in rows] == [
        (released.ROWS[row_name][2], None, True)
    ] * 2
    assert [row.usage.total_tokens for row in rows] == MANIFEST["row_tokens"][name]


@pytest.mark.parametrize("model_name", released.MODELS)
def test_batch_without_a_checkpoint_reports_its_requests(model_name):
    """The control for `requests == []` above."""
    _, requests = released.run_batch(model_name, "text", None)
    assert len(requests) == 2


def test_conversation_has_all_its_messages(copy_file):
    store = SQLiteStore(copy_file("conversation.sqlite"))
    assert list(store.conversations()) == ["ann"]
    assert list(store.messages("ann")) == STORED_MESSAGES


def test_paused_call_runs_once_when_approved(copy_file):
    def refund_order(order: int) -> str:
        orders.append(order)
        return "Refunded"

    orders, model, path = [], FakeChatModel("Done."), copy_file("conversation.sqlite")
    request = released.create_conversation(path, model, refund_order).approve(released.TOOL_CALL.id)
    assert request.call().content() == "Done."
    with pytest.raises(ConfigurationError):
        request.call()

    expected = [*STORED_MESSAGES, ToolMessage("Refunded", "call_1", "refund_order")]
    assert orders == [7]
    assert [list(prompt.messages) for prompt in model.prompts] == [expected]
    assert list(SQLiteStore(path).messages("ann")) == [*expected, AssistantMessage("Done.")]


def test_ledger_reports_the_stored_spend(copy_file):
    total_budget, daily_budget = released.create_budgets(copy_file("ledger.sqlite"))
    spend = total_budget.spent()
    assert (spend.tokens, spend.requests, spend.reserved, spend.remaining) == (330, 3, 0, 9670)
    report = daily_budget.report(datetime.fromisoformat(MANIFEST["created_at"]))
    assert {user: (spend.cost, spend.requests, list(spend.by_model)) for user, spend in report.items()} == {
        "ann": (Decimal("0.00056"), 2, ["fake:fake"]),
        "bob": (Decimal("0.00028"), 1, ["fake:fake"]),
    }


def test_ledger_adds_new_spend_to_the_stored_spend(copy_file):
    total_budget, _ = released.create_budgets(copy_file("ledger.sqlite"))
    ChatClient(FakeChatModel(("Hi", Usage(60, 10))), advisors=[total_budget]).prompt("Hi").call()
    assert (total_budget.spent().tokens, total_budget.spent().requests) == (400, 4)
