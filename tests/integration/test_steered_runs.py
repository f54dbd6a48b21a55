"""Steering through a `RunManager`, and under races with the end of the turn."""

import random
import threading
import time

import pytest

from reactive_chat import ChatClient, fallback, hedge, rate_limited
from reactive_chat import operators as chat
from reactive_chat.runs import RunEndedError, RunManager
from reactive_chat.testing import FakeChatModel
from tests.support.server import wait_until
from tests.support.steering import NEVER, Conversation, describe

STREAMS = {
    "model": lambda model: model.stream("Q"),
    "fallback": lambda model: fallback(model, FakeChatModel("Backup")).stream("Q"),
    "hedge": lambda model: hedge(model, FakeChatModel("Backup"), after=NEVER).stream("Q"),
    "rate_limited": lambda model: rate_limited(model, concurrency=1).stream("Q"),
    "client": lambda model: ChatClient(model).prompt("Q").stream().chat_response(),
}


def aggregate_run(manager, run_id):
    return manager.attach(run_id).map(lambda event: event.chunk).pipe(chat.aggregate()).run()


@pytest.mark.parametrize("name", STREAMS)
def test_a_manager_steers_any_stream_of_a_model(name):
    model, manager = FakeChatModel(("Partial", NEVER), "Done"), RunManager()
    run_id = manager.start(STREAMS[name](model))
    manager.attach(run_id).take(1).run()
    manager.steer(run_id, "X")
    assert describe(aggregate_run(manager, run_id).messages) == [
        "assistant: Partial",
        "user: X",
        "assistant: Done",
    ]


def test_both_sources_steer_one_turn():
    conversation, manager = Conversation(), RunManager()
    model = FakeChatModel(conversation.steer_after("One"), NEVER, "Done")
    run_id = manager.start(conversation.create_request(model).stream().chat_response())
    wait_until(lambda: len(model.prompts) == 2)
    manager.steer(run_id, "Y")
    expected = ["assistant: One", "user: X", "user: Y", "assistant: Done"]
    assert describe(aggregate_run(manager, run_id).messages) == expected
    assert conversation.get_turn() == ("completed", ["user: Q", *expected])


@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 100))]
)
def test_each_accepted_message_is_stored_once_in_order(seed):
    generator, conversation, manager, accepted = random.Random(seed), Conversation(), RunManager(), []
    model = FakeChatModel("a b c d e f g h", delay=0.001)
    run_id = manager.start(conversation.create_request(model).stream().chat_response())
    stopper = threading.Timer(generator.uniform(0, 0.04) if seed % 2 else NEVER, manager.stop, [run_id])
    stopper.start()
    try:
        for index in range(5):
            time.sleep(generator.uniform(0, 0.012))
            manager.steer(run_id, str(index))
            accepted.append(f"user: {index}")
    except RunEndedError:
        pass
    finally:
        stopper.cancel()
    streamed = describe(aggregate_run(manager, run_id).messages)
    stored = describe(conversation.store.messages("c"))
    assert [text for text in streamed if text.startswith("user")] == accepted
    assert stored[1:] == [text for text in streamed if text != "assistant: "]
