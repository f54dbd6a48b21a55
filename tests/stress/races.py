"""Emit, complete, stop and dispose from separate threads, with a thread switch interval of 1 µs."""

import logging
import random
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from logging.handlers import BufferingHandler

import reactivex
from reactivex import operators as ops

from reactive_chat import ChatClient, Flux, chat_model, hedge
from reactive_chat import operators as chat
from reactive_chat.advisors import memory, meter
from reactive_chat.runs import RunEndedError, RunManager
from reactive_chat.stores import InProcessStore
from tests.stress.provider import get_expected_deltas, get_expected_text, run_provider
from tests.stress.stages import add_stages
from tests.support.server import wait_until

WORKER_COUNT = 4
TIMEOUT_SECONDS = 120


class ContractObserver:
    """Records contract violations: callbacks that overlap or that follow a terminal event."""

    def __init__(self):
        self.texts, self.endings, self.violations = [], [], []
        self.ended, self._callback_lock = threading.Event(), threading.Lock()

    def _record_event(self, events, event):
        if self.endings or not self._callback_lock.acquire(False):
            return self.violations.append(event)
        events.append(event)
        time.sleep(0)
        return self._callback_lock.release()

    def on_next(self, text):
        self._record_event(self.texts, text)

    def on_error(self, error):
        self.violations.append(error)
        self.ended.set()

    def on_completed(self):
        self._record_event(self.endings, "completed")
        self.ended.set()


def run_concurrently(rng, max_delay, *actions):
    barrier = threading.Barrier(len(actions))

    def run_action(action, delay):
        barrier.wait()
        time.sleep(delay)
        action()

    with ThreadPoolExecutor(len(actions)) as threads:
        list(threads.map(run_action, actions, [rng.random() * max_delay for _ in actions]))


def race_subjects(rng, question, _url, _stage_names):
    """Three threads emit into a shared stream, and two dispose one of its two subscribers."""
    subjects = [reactivex.Subject() for _ in range(3)]
    retained, disposed = ContractObserver(), ContractObserver()
    first, *others = sources = [Flux.wrap(subject) for subject in subjects]
    flattened = Flux.from_iterable(sources).flat_map(lambda source: source)
    merged = rng.choice([Flux.wrap(reactivex.merge(*sources)), first.merge(*others), flattened])
    shared = merged.pipe(ops.share())
    shared.subscribe(retained)
    dispose = shared.subscribe(disposed).dispose
    wait_until(lambda: all(subject.observers for subject in subjects), TIMEOUT_SECONDS)

    def emit_deltas(index):
        for delta in get_expected_deltas(question):
            subjects[index].on_next((index, delta))
        subjects[index].on_completed()

    run_concurrently(
        rng, 0.001, dispose, dispose, *(lambda index=index: emit_deltas(index) for index in range(3))
    )
    assert retained.ended.wait(TIMEOUT_SECONDS), "the retained subscriber received no terminal event"
    for index in range(3):
        assert [delta for source, delta in retained.texts if source == index] == get_expected_deltas(question)
    assert disposed.texts == retained.texts[: len(disposed.texts)]
    return retained, disposed


def race_requests(rng, question, url, stage_names):
    """A real request emits and completes while other threads stop it, dispose it, or both."""
    model, store = chat_model("openai:m", base_url=url, api_key="k"), InProcessStore()
    observer, stop, records, endings = ContractObserver(), reactivex.Subject(), [], []
    model = rng.choice([model, hedge(model, model, after=0.001)])
    client = ChatClient(model, advisors=[memory(store), meter(records.append)])
    chunks = client.prompt(question).context(conversation_id=1).stream().chat_response()
    staged = add_stages(chunks := chunks.pipe(chat.stop_when(stop)), rng, on_stage=stage_names.append)
    texts = staged.pipe(chat.on_end(endings.append), chat.extract_text())
    dispose = texts.subscribe(observer).dispose
    actions = rng.choices([dispose, lambda: stop.on_next(None)], k=2)
    run_concurrently(rng, rng.choice([0.002, 0.02, 0.06]), *actions)
    assert dispose in actions or observer.ended.wait(TIMEOUT_SECONDS), "a stopped stream did not terminate"
    wait_until(lambda: endings, TIMEOUT_SECONDS)
    if staged is not chunks:  # A stage may subscribe and dispose later, on another thread.
        wait_until(lambda: store.messages(1) or not observer.texts, TIMEOUT_SECONDS)
    text, stored = "".join(observer.texts), [message.text for message in store.messages(1)]
    assert get_expected_text(question).startswith(text) and len(endings) == 1
    assert stored[:1] == [question] or (staged is not chunks and not stored), stored
    assert get_expected_text(question).startswith("".join(stored[1:])), stored
    assert len({record.request_id for record in records}) == len(records)
    return (observer,)


def race_runs(rng, question, url, _stage_names):
    """A durable run emits and completes while other threads stop it, steer it and dispose a subscriber."""
    model, store = chat_model("openai:m", base_url=url, api_key="k"), InProcessStore()
    request = ChatClient(model, advisors=[memory(store)]).prompt(question).context(conversation_id=1)
    runs, retained, disposed, accepted = RunManager(store), ContractObserver(), ContractObserver(), []
    run_id = runs.start(request.stream().chat_response())
    texts = runs.attach(run_id).map(lambda event: event.chunk.text)
    texts.subscribe(retained)

    def steer():
        with suppress(RunEndedError):
            runs.steer(run_id, "answer again")
            accepted.append("answer again")

    actions = rng.choices([texts.subscribe(disposed).dispose, lambda: runs.stop(run_id), steer], k=3)
    run_concurrently(rng, rng.choice([0.002, 0.02, 0.06]), *actions)
    assert retained.ended.wait(TIMEOUT_SECONDS), "a run did not terminate"
    assert list(texts) == retained.texts and disposed.texts == retained.texts[: len(disposed.texts)]
    stored = {role: [m.text for m in store.messages(1) if m.role == role] for role in ("user", "assistant")}
    assert stored["user"] == [question, *accepted], (stored, accepted)
    assert "".join(stored["assistant"]) == "".join(retained.texts), (stored, retained.texts)
    runs.drain(TIMEOUT_SECONDS)
    return retained, disposed


def run_check(size, seed):
    def run_race(index):
        scenario, stage_names = (race_subjects, race_requests, race_runs)[index % 3], []
        try:
            return scenario(random.Random(f"{seed} {index}"), f"answer {index}", url, stage_names)
        except Exception as error:
            error.add_note(f"{scenario.__name__} failed: seed {seed}, index {index}, stages {stage_names}")
            for record in log.buffer:  # A missing callback is often the result of a logged error.
                error.add_note(log.format(record))
            raise

    logging.getLogger().addHandler(log := BufferingHandler(size))
    original_interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    with run_provider() as url, ThreadPoolExecutor(WORKER_COUNT) as executor:
        observers = [
            observer for race_observers in executor.map(run_race, range(size)) for observer in race_observers
        ]
    sys.setswitchinterval(original_interval)
    assert not log.buffer, log.format(log.buffer[0])
    violations = [violation for observer in observers for violation in observer.violations]
    assert not violations, violations
    endings = Counter("completed" if observer.endings else "disposed" for observer in observers)
    assert len(endings) == 2, endings
    return f"{size:,} races, {dict(endings)}"
