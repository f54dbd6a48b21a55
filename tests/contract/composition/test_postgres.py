"""Law 1 for a store: memory and budgets give the same outcome on PostgreSQL as in process."""

from dataclasses import replace
from functools import partial

from reactive_chat import advisors
from tests.contract.composition import harness
from tests.contract.composition.harness import Stack, parametrize_stacks, run_stack, select_consumer
from tests.contract.composition.tables import ENDINGS
from tests.support.stores import create_postgres_store

BASE_STACK = Stack(features=("meter", "budget", "memory", "tools"))


@parametrize_stacks(
    select_consumer(replace(BASE_STACK, ending=ending), index) for index, ending in enumerate(ENDINGS)
)
def test_the_outcome_does_not_depend_on_the_store(stack, resources, postgres_url, monkeypatch):
    expected = run_stack(stack, resources).get_outcome()
    store = create_postgres_store(postgres_url)
    monkeypatch.setattr(harness, "InProcessStore", lambda: store)
    monkeypatch.setattr(advisors, "budget", partial(advisors.budget, store=store))
    assert run_stack(stack, resources).get_outcome() == expected
    assert store.conversations() == ["first"]
