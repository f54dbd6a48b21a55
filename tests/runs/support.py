"""Streams, stores and readers for the tests of runs."""

import asyncio
from functools import wraps

from reactive_chat import AssistantMessage, ChatClient, ChatResponse, Generation, StoreError
from reactive_chat.advisors import memory
from reactive_chat.stores import InProcessStore
from tests.support.streams import collect_items

NEVER = 3600
"""A delay in a script that no test waits for."""


def build_chunk(text):
    return ChatResponse([Generation(AssistantMessage(text))])


def stream_turn(model, store, question="Hi", **options):
    client = ChatClient(model, advisors=[memory(store)], **options)
    return client.prompt(question).context(conversation_id="chat").stream().chat_response()


def join_text(events):
    return "".join(event.chunk.text for event in events)


def wait_for_events(manager, run_id, count=1):
    return list(manager.attach(run_id).take(count))


def read_until_error(flux):
    events, error = collect_items(flux)
    assert error is not None, "The run did not fail"
    return events, error


def get_stored_texts(store):
    return [message.text for message in store.messages("chat")]


class UnreliableStore(InProcessStore):
    """`before_append` and `after_append` may block or raise, as a slow or broken connection does."""

    is_blocking = True
    before_append = after_append = before_read = before_history_write = staticmethod(lambda: None)

    def append_entries(self, requests):
        self.before_append()
        counts = super().append_entries(requests)
        self.after_append()
        return counts

    def read_runs(self, requests):
        self.before_read()
        return super().read_runs(requests)

    def append_record(self, *arguments):
        self.before_history_write()
        return super().append_record(*arguments)


def raise_store_error():
    raise StoreError("Connection refused")


def run_on_new_loop(test):
    @wraps(test)
    def run_test(**fixtures):
        asyncio.run(test(**fixtures))

    return run_test
