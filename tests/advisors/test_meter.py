"""`meter(fn)`: one record for each request."""

import asyncio
import pickle

import pytest

import reactive_chat as rc
from reactive_chat import ChatClient, Price, ToolCall, Usage
from reactive_chat.advisors import BudgetExceededError, budget, meter
from reactive_chat.testing import FakeChatModel
from tests.support.openai_chat import create_mock_model, encode_event, encode_response
from tests.support.server import HANG, Reply, build_json_reply, wait_until

PRICES = {"openai:gpt-test": Price(1_000_000, 2_000_000)}


@pytest.fixture
def records():
    return []


@pytest.fixture(params=["sync", "async"])
def make_metered_request(request, records):
    async def append_after_delay(record):
        await asyncio.sleep(0.02)
        records.append(record)

    advisor = meter(records.append if request.param == "sync" else append_after_delay, PRICES)
    return lambda model, **client_options: (
        ChatClient(model, advisors=[advisor], **client_options).prompt("Hi").context(user="ann")
    )


def test_record_has_ids_usage_cost_and_outcome(server, make_metered_request, records):
    metadata = (
        make_metered_request(create_mock_model(server.reply(Reply(*encode_response("a", "b")))))
        .call()
        .chat_response()
        .metadata
    )
    [record] = records
    assert (record.run_id, record.request_id) == (metadata.run_id, metadata.request_id)
    assert (record.response_id, record.provider, record.model) == ("chatcmpl-1", "openai", "gpt-test")
    assert (record.context, record.usage, record.cost) == ({"user": "ann"}, Usage(5, 2), 9)
    assert (record.outcome, record.is_retry, record.is_hedge_loser) == ("completed", False, False)
    assert pickle.loads(pickle.dumps(record)) == record


def test_each_retry_has_a_record(server, make_metered_request, records):
    server.reply(build_json_reply({}, 503, {"retry-after": "0"}), Reply(*encode_response("a")))
    make_metered_request(create_mock_model(server)).call()
    assert [(r.outcome, r.is_retry, r.cost) for r in records] == [("error", False, 0), ("completed", True, 7)]
    assert records[0].error.status == 503


def test_each_tool_round_has_a_record_without_cost_for_an_unpriced_model(make_metered_request, records):
    def get_time() -> str:
        return "noon"

    make_metered_request(
        FakeChatModel(ToolCall(id="1", name="get_time", arguments="{}"), "Noon"), tools=[get_time]
    ).call()
    assert [(r.cost, r.is_retry) for r in records] == [(None, False)] * 2
    assert len({r.run_id for r in records}) == 1
    assert len({r.request_id for r in records}) == 2


def test_hedge_loser_has_a_record_with_estimated_usage(server, make_metered_request, records):
    def reply_after_first_request(_):
        while not server.requests:
            yield 0.01
        yield "Hi"

    server.reply(Reply(HANG))
    make_metered_request(
        rc.hedge(create_mock_model(server), FakeChatModel(reply_after_first_request), after=0)
    ).call()
    wait_until(lambda: len(records) == 2)
    winner, loser = sorted(records, key=lambda record: record.is_hedge_loser)
    assert (winner.outcome, winner.is_hedge_loser) == ("completed", False)
    assert (loser.outcome, loser.is_hedge_loser, loser.usage.estimated) == ("cancelled", True, True)
    assert loser.cost == loser.usage.prompt_tokens > 0


def test_record_is_delivered_despite_cancellation_and_loop_shutdown(server, make_metered_request, records):
    request = make_metered_request(create_mock_model(server.reply(Reply(encode_event("Some words"), HANG))))

    async def main():
        task = asyncio.ensure_future(request.acall())
        await asyncio.to_thread(wait_until, lambda: server.requests)
        task.cancel()

    asyncio.run(main())
    wait_until(lambda: records)
    assert [(r.outcome, r.is_hedge_loser, r.usage.estimated) for r in records] == [("cancelled", False, True)]


def test_request_rejected_by_a_budget_has_no_record(make_metered_request, records):
    with pytest.raises(BudgetExceededError):
        make_metered_request(FakeChatModel("Hi")).advisors(budget(tokens=0)).call()
    assert records == []


def test_callback_exception_is_logged_and_the_response_is_returned(caplog):
    client = ChatClient(FakeChatModel("Hi"), advisors=[meter(lambda _: 1 / 0)])
    assert client.prompt("Hi").call().content() == "Hi"
    assert "ZeroDivisionError" in caplog.text
