"""One suite for every ledger, through the public interface, and the example ledger of the docs."""

from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from reactive_chat import BudgetExceededError, ChatClient, StoreError, Usage
from reactive_chat.advisors import budget
from reactive_chat.stores import AccountSnapshot, Ledger
from reactive_chat.testing import FakeChatModel
from tests.e2e.test_docs import ROOT, extract_examples


class JsonLedger(Ledger):
    """Stores each snapshot as JSON. It is not thread-safe."""

    def __init__(self):
        self.rows = {}

    def reserve(self, account, entry_id, request, limit):
        max_tokens = (snapshot := self.get_snapshot(account)).reserve(entry_id, request, limit)
        self.rows[account] = msgspec.json.encode(snapshot)
        return max_tokens

    def settle(self, account, *arguments):
        (snapshot := self.get_snapshot(account)).settle(*arguments)
        self.rows[account] = msgspec.json.encode(snapshot)

    def get_snapshot(self, account):
        return msgspec.json.decode(self.rows.get(account, b"{}"), type=AccountSnapshot)

    def list_account_keys(self, period_key):
        return [account.key for account in self.rows if account.period_key == period_key]


def send_request(limit, user="ann"):
    client = ChatClient(FakeChatModel(("Hi", Usage(5, 20))), advisors=[limit], max_tokens=20)
    try:
        return client.prompt("Hi").context(user=user).call().content()
    except BudgetExceededError:
        return None


def test_a_snapshot_round_trips_through_json():
    limit = budget(tokens=60, per="user", store=JsonLedger())
    assert [send_request(limit) for _ in range(3)] == ["Hi", "Hi", None]
    assert limit.report()["ann"].by_model["fake:fake"].tokens == 50


@pytest.mark.slow
def test_the_documented_ledger_enforces_a_limit_across_threads(tmp_path):
    example, namespace = extract_examples(ROOT / "docs/stores.md")[-1], {}
    exec(example[: example.index("limit = budget")], namespace)
    limit = budget(tokens=250, per="user", store=namespace["ShelfLedger"](tmp_path / "spend"))
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(send_request, [limit] * 16)).count("Hi") == 10
    assert limit.spent(user="ann").tokens == 250


def test_an_exception_of_a_custom_ledger_is_a_store_error():
    limit = budget(tokens=60, per="user", store=(ledger := JsonLedger()))
    ledger.rows = None
    for operation in (lambda: send_request(limit), limit.report, lambda: limit.spent(user="ann")):
        with pytest.raises(StoreError, match="NoneType"):
            operation()


def test_any_text_is_a_separate_budget_key(store):
    limit = budget(tokens=30, per="user", store=store, name="100%\0" * 1000)
    users = ["a", "a\0", "a\ud800", "'; --%s", "é" * 5000, "é" * 5001]
    assert [send_request(limit, user) for user in users * 2] == ["Hi"] * 6 + [None] * 6
    assert {user: spend.tokens for user, spend in limit.report().items()} == dict.fromkeys(users, 25)


def test_a_refused_request_creates_no_account(store):
    limit = budget(tokens=1, per="user", store=store)
    assert (send_request(limit), limit.report()) == (None, {})
