"""A row's usage, cost, model and finish reason, and the totals in the progress bar."""

from decimal import Decimal

import pytest

import reactive_chat as rc
from reactive_chat import ChatClient, FinishReason, Price, ServerError, ToolCall, Usage, batch
from reactive_chat.testing import FakeChatModel

PRICES = {"fake:small": Price(10**6, 10**6), "fake:large": Price(10**7, 10**7)}


def create_model(name, *replies):
    return FakeChatModel(*replies or [("Hi", Usage(2, 1))], name=name)


def run_row(stream, path=None, **options):
    (row,) = batch(["a"], lambda _: stream, checkpoint=path, prices=PRICES, **options)
    return row


def describe_row(row):
    return row.usage.total_tokens, row.cost, row.model, row.finish_reason


def test_each_request_has_its_own_price_also_when_resumed(tmp_path):
    large = ChatClient(create_model("large", ("Hi", Usage(2, 1), FinishReason.LENGTH)))
    stream = (
        create_model("small").stream("Hi").last().flat_map(lambda _: large.prompt("Hi").stream().content())
    )
    first, second = run_row(stream, tmp_path / "rows"), run_row(stream, tmp_path / "rows")
    assert describe_row(first) == describe_row(second) == (6, 33, "large", "length") and second.resumed


def test_an_unknown_price_makes_the_cost_unknown_unless_the_request_was_free():
    assert run_row(create_model("small").stream("Hi").concat(create_model("other").stream("Hi"))).cost is None
    model = rc.fallback(create_model("other", ServerError("503")), create_model("small"))
    assert describe_row(run_row(ChatClient(model).prompt("Hi").stream().content())) == (3, 3, "small", "stop")


def test_the_model_of_a_hedge_is_its_winner():
    model = rc.hedge(create_model("large", (30, "Hi")), create_model("small"), after=0)
    assert run_row(ChatClient(model).prompt("Hi").stream().content()).model == "small"


def test_built_in_prices_apply():
    model = FakeChatModel(("Hi", Usage(1000, 0)), provider="openai", name="gpt-4o-mini")
    assert run_row(model.stream("Hi")).cost == Decimal("0.00015")


@pytest.mark.parametrize("style", ["stream", "blocking", "awaited"])
def test_sub_agents_count_once_also_when_resumed(style, tmp_path):
    request = ChatClient(create_model("large")).prompt("Hi")

    async def await_answer():
        return (await request.acall()).content()

    def research():
        return request.stream().content() if style == "stream" else request.call().content()

    tool = await_answer if style == "awaited" else research
    call = ToolCall("1", "function", tool.__name__, "{}")
    model = create_model("small", (call, Usage(2, 1)), ServerError("503"), ("Done", Usage(2, 1)))
    stream = ChatClient(model, tools=[tool]).prompt("Hi").stream().content()
    failed, finished, resumed = (run_row(stream, tmp_path / "rows") for _ in range(3))
    assert failed.error and failed.cost == 33 and resumed.resumed
    assert describe_row(finished) == describe_row(resumed) == (9, 36, "small", "stop")


def test_a_request_that_an_async_function_awaits_counts_also_when_resumed(tmp_path):
    async def judge(_):
        return (await create_model("large").acall("Hi")).text

    stream = create_model("small").stream("Hi").last().pipe(rc.operators.map_async(judge))
    first, second = run_row(stream, tmp_path / "rows"), run_row(stream, tmp_path / "rows")
    assert describe_row(first) == describe_row(second) == (6, 33, "small", "stop") and second.resumed


def test_a_cache_hit_is_free(tmp_path, capsys):
    stream = ChatClient(rc.cached(create_model("other"), tmp_path / "cache")).prompt("Hi").stream().content()
    assert describe_row(run_row(stream)) == (3, None, "other", "stop")
    assert describe_row(run_row(stream, progress=True)) == (0, 0, "other", "stop")
    assert ", 0 tokens" in capsys.readouterr().err


def test_the_bar_counts_only_what_this_run_spends(tmp_path, capsys):
    def read_totals(*names):
        options = {"checkpoint": tmp_path / "rows", "prices": PRICES, "progress": True}
        list(batch(names, lambda name: create_model(name).stream("Hi"), **options))
        return capsys.readouterr().err.rpartition("row/s, ")[2].strip("] \n")

    assert read_totals("small") == "$3.00, 3 tokens, 0 failed"
    assert read_totals("small", "large") == "$30.00, 3 tokens, 0 failed, 1 resumed"
    assert read_totals("other") == "cost unknown, 3 tokens, 0 failed"
    assert read_totals("other", "other", "large", "large").startswith("at least $30.00, 6 tokens")
