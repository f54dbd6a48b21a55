"""`estimate()` leaves out cache hits, and does not change the cache."""

import pytest

from reactive_chat import Flux, batch, cached, compare, fallback
from reactive_chat.stores import InProcessStore, SQLiteStore
from reactive_chat.testing import FakeChatModel
from tests.batches.support import create_echo_model


@pytest.fixture(params=["memory", "file"])
def store(request, tmp_path):
    return InProcessStore() if request.param == "memory" else SQLiteStore(tmp_path / "cache.db")


@pytest.mark.parametrize(
    "ask",
    [
        lambda model, text: model.stream(text),
        lambda model, text: Flux.just(model.call(text)),
        lambda model, text: fallback(model, FakeChatModel("Backup")).stream(text),
    ],
)
def test_hits_are_left_out_and_equal_misses_count_once(store, ask):
    inner = create_echo_model()
    model = cached(inner, store)
    model.call("a")
    rows = batch(["a", "b", "c"], lambda text: ask(model, text), progress=False)
    assert [rows.estimate().request_count for _ in range(2)] == [2, 2]
    assert batch(["b", "b"], model.stream).estimate().request_count == 1
    assert len(inner.prompts) == 1
    assert [row.value.text for row in rows] == ["a!", "b!", "c!"]
    assert (len(inner.prompts), rows.estimate().request_count) == (3, 0)


def test_a_request_that_depends_on_a_hit_is_counted(store):
    model = cached(create_echo_model(), store)
    model.call("abcd" * 10)
    estimate = batch(["abcd" * 10], lambda text: model.stream(model.call(text).text)).estimate()
    assert (estimate.request_count, estimate.prompt_tokens) == (1, 15)


def test_concurrent_misses_of_a_row_all_count(store):
    models = [cached(FakeChatModel("Hi", name=name), store) for name in "abc"]
    assert batch(range(50), lambda n: compare(models, str(n))).estimate().request_count == 150
