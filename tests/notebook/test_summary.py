"""The cost column of `summary`."""

import pandas as pd
import pytest

from reactive_chat import ChatClient, Price, ToolCall, Usage
from reactive_chat.notebook import summary
from reactive_chat.testing import FakeChatModel


def create_tool_request():
    def search() -> str:
        return "found"

    usage = Usage(1_000_000, 0)
    model = FakeChatModel((ToolCall("c", "function", "search", "{}"), usage), ("Done", usage))
    return ChatClient(model, tools=[search]).prompt("Hi")


@pytest.mark.parametrize(
    ("price", "expected", "is_linear"),
    [
        (Price(1, 0), 2, True),
        (Price(1, 0, above={1_500_000: Price(10, 0)}), 2, False),
        (Price(1, 0, request=5), 12, False),
    ],
    ids=["flat", "tier", "fee"],
)
def test_each_tool_round_is_priced_as_a_request(price, expected, is_linear):
    prices = {"fake:*": price}
    assert summary(create_tool_request().stream().chat_response(), prices)["cost"].item() == expected
    cost = summary([create_tool_request().call().chat_response()], prices)["cost"].item()
    assert cost == expected if is_linear else pd.isna(cost)
