"""Law 3: a turn that ends early stores exactly the text that the subscriber received."""

import random
import sys
from dataclasses import replace
from itertools import product

import pytest

from tests.contract.composition.backends import BACKENDS, SECRET, STOP_STRING, Script
from tests.contract.composition.harness import Stack, parametrize_stacks, run_stack, select_consumer
from tests.contract.composition.tables import BOUNDARIES, COMPONENTS, CONSUMERS, EARLY_ENDINGS, WRAPPERS

# The model sends the answer in one burst, so every queue has undelivered text when the subscriber ends.
STALLED_BURST = Script(
    head=tuple(
        delta for number in range(12) for delta in (f"Line {number}", " is", " here. ", "So", " on. ")
    ),
    tail=("The", " last", " line."),
    end_marker="Line 1",
    take_count=2,
    consumer_delay=0.001,
)
# Here the request can complete before the subscriber ends the stream.
COMPLETED_BURST = replace(STALLED_BURST, stalls=False)
# The delay gives a tool that starts too early the time to do so. A correct run does not depend on it.
PREAMBLE = Script(
    preamble=("Let me", " check. ", "One", " moment"),
    head=("It is", " done."),
    tail=(),
    end_marker="moment",
    consumer_delay=0.005,
)
# `take` needs an item count, and `stop_at` does not depend on the subscriber.
SUBSCRIBER_ENDINGS = [name for name in EARLY_ENDINGS if name not in ("take", "stop_at")]
SINGLE_COMPONENTS = [(), *((name,) for name in COMPONENTS)]


def is_observable(stack):
    """Under `await`, an operator stands for the subscriber, and races a cancellation from another thread."""
    return stack and stack.is_supported() and (stack.consumer, stack.ending) != ("await", "cancel")


def parametrize_observable(stacks):
    return parametrize_stacks(filter(is_observable, stacks))


def assert_stored_text_is_received_text(run):
    stored = "".join(message.text for message in run.get_history() if message.role == "assistant")
    received = "".join(run.items)
    assert received
    assert STOP_STRING[:2] not in received
    if run.stack.splits_sentences:  # `sentences()` drops the whitespace between sentences.
        stored, received = "".join(stored.split()), "".join(received.split())
    assert stored == received


def generate_stack(seed):
    generator = random.Random(seed)
    consumer = generator.choice([name for name, c in CONSUMERS.items() if c.is_streaming and name != "batch"])
    stack = Stack(
        features=("memory", *generator.sample(["tools", "telemetry", "budget", "redact_advisor"], 2)),
        consumer=consumer,
        ending=generator.choice(CONSUMERS[consumer].endings),
        backend=generator.choice(["fake", "fake", "http"]),
        script=generator.choice([STALLED_BURST, COMPLETED_BURST]),
        splits_sentences=generator.random() < 0.3,
    )
    for name in generator.choices(list(WRAPPERS), k=generator.randint(0, 2)) + generator.choices(
        list(BOUNDARIES), k=generator.randint(2, 4)
    ):
        extended = replace(stack, components=(*stack.components, name))
        stack = extended if extended.is_supported() else stack
    # `coalesce` may merge a whole burst into one item, and `take` must end before the model stalls.
    return replace(stack, script=replace(stack.script, take_count=1))


@parametrize_observable(
    Stack((), ("memory",), consumer, ending, backend, STALLED_BURST, splits_sentences)
    for consumer, ending, backend, splits_sentences in product(
        CONSUMERS, EARLY_ENDINGS, BACKENDS, [False, True]
    )
    if CONSUMERS[consumer].is_streaming and consumer != "batch" and (backend == "fake" or consumer == "for")
)
def test_each_consumer_stores_the_received_text(stack, resources):
    assert_stored_text_is_received_text(run_stack(stack, resources))


@parametrize_observable(
    select_consumer(Stack(components, ("memory",), ending=ending, script=STALLED_BURST), 2 * (row + column))
    for (row, components), (column, ending) in product(enumerate(SINGLE_COMPONENTS), enumerate(EARLY_ENDINGS))
)
def test_received_text_is_stored_while_the_request_is_open(stack, resources):
    assert_stored_text_is_received_text(run_stack(stack, resources))


@parametrize_observable(
    select_consumer(Stack(components, ("memory",), ending=ending, script=COMPLETED_BURST), 2 * index)
    for index, components in enumerate(SINGLE_COMPONENTS)
    for ending in ["break", "dispose", "take", "stop_at"]
)
def test_received_text_is_stored_although_the_request_completed(stack, resources):
    assert_stored_text_is_received_text(run_stack(stack, resources))


@parametrize_observable(
    select_consumer(
        Stack((name,), ("memory",), ending=ending, script=STALLED_BURST, splits_sentences=True), index
    )
    for index, name in enumerate(BOUNDARIES)
    for ending in ["take", "stop_when"]
)
def test_received_sentences_are_stored(stack, resources):
    assert_stored_text_is_received_text(run_stack(stack, resources))


@parametrize_observable(
    Stack(("share_method@text", splitter), ("memory",), "async_for", ending, backend, STALLED_BURST)
    for splitter, ending, backend in product(
        ["window@chunks", "group_by@chunks"], ["take", "take_while"], BACKENDS
    )
)
def test_text_that_is_queued_after_a_disconnected_share_is_stored(stack, resources):
    assert_stored_text_is_received_text(run_stack(stack, resources))


@pytest.fixture
def frequent_thread_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@parametrize_observable(
    Stack(tuple(names.split()), ("memory",), "run", ending, "fake", COMPLETED_BURST, splits_sentences)
    for names, ending, splits_sentences in [
        ("filter_async@chunks concat_map@chunks map_async@chunks subscribe_on@chunks", "take_while", True),
        ("subscribe_on@chunks subscribe_on_method@text map_async@chunks", "take_while", False),
        ("async_advisor@inner share@text coalesce@advisor share@text", "stop_when_event", True),
    ]
)
@pytest.mark.usefixtures("frequent_thread_switches")
def test_reading_the_history_during_disposal_stores_only_the_received_text(stack, resources):
    for _ in range(10):
        assert_stored_text_is_received_text(run_stack(stack, resources))


@parametrize_observable(map(generate_stack, range(120)))
def test_random_stack_stores_the_received_text(stack, resources):
    assert_stored_text_is_received_text(run_stack(stack, resources))


@parametrize_observable(
    select_consumer(Stack(components, ("memory", "tools"), ending=ending, script=PREAMBLE), index)
    for index, components in enumerate(SINGLE_COMPONENTS)
    for ending in (SUBSCRIBER_ENDINGS if not components else ["break", "dispose", "stop_when"])
)
def test_tool_does_not_start_if_the_subscriber_ends_at_the_last_text_before_it(stack, resources):
    run = run_stack(stack, resources)
    assert run.executions == []
    assert len(run.get_requests()) == 1
    assert_stored_text_is_received_text(run)


@parametrize_observable(
    select_consumer(Stack(components, ("tools",), script=PREAMBLE, splits_sentences=splits_sentences), index)
    for index, components in enumerate(SINGLE_COMPONENTS)
    for splits_sentences in [False, True]
    if not Stack(components).has_trait("buffers_answer")
)
def test_tool_starts_after_the_subscriber_has_received_all_text_before_it(stack, resources):
    run = run_stack(stack, resources)
    assert run.executions == [(7, SECRET)]
    assert [text.replace(" ", "") for text in run.text_before_executions] == ["Letmecheck.Onemoment"]
