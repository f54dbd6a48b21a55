"""Builds a stack, runs it, and collects everything that a user can observe."""

import asyncio
import contextvars
import inspect
import json
import os
import threading
import time
import uuid
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import batched

import pytest
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from reactivex import operators as ops
from reactivex.subject import ReplaySubject

from reactive_chat import (
    AssistantMessage,
    ChatClient,
    ChatError,
    ChatResponse,
    ToolProgress,
    Usage,
    UserMessage,
    advisors,
    tool,
)
from reactive_chat import operators as chat
from reactive_chat.stores import InProcessStore, RedisStore
from tests.contract.composition.backends import (
    ALL_BACKENDS,
    FAIL,
    INVALID_ANSWER,
    SECRET,
    STALL,
    STOP_STRING,
    TOOL_CALL,
    Script,
)
from tests.contract.composition.tables import (
    COMPONENTS,
    CONSUMERS,
    EARLY_ENDINGS,
    ENDINGS,
    FEATURES,
    STREAM_FEATURES,
)

# The upper bound of every wait, in seconds. Lower it to debug a change that makes many stacks hang.
TIMEOUT = float(os.environ.get("COMPOSITION_TIMEOUT", "30"))
QUESTION = "Refund order 7"
EARLIER_TURN = (UserMessage("Hello"), AssistantMessage("How can I help?"))
VARIABLE_SPAN_ATTRIBUTES = ("run_id", "request_id", "time_to_first_chunk", "server.port")


@dataclass(frozen=True)
class Report:
    summary: str


@dataclass(frozen=True)
class Stack:
    """Keys of the tables. Components apply in order, so the first wrapper is the innermost."""

    components: tuple[str, ...] = ()
    features: tuple[str, ...] = ()
    consumer: str = "for"
    ending: str = "completion"
    backend: str = "fake"
    script: Script = Script()  # noqa: RUF009
    splits_sentences: bool = False

    def __str__(self):
        names = ["+".join(self.components) or "plain", "+".join(self.features), self.consumer, self.ending]
        return "-".join(filter(None, [*names, self.backend, self.splits_sentences and "sentences"]))

    def has_trait(self, trait):
        return any(getattr(COMPONENTS[name], trait) for name in self.components)

    def is_supported(self):
        """Return whether the documentation allows this combination."""
        consumer, features = CONSUMERS[self.consumer], set(self.features)
        positions = [COMPONENTS[name].position for name in self.components]
        needs_stream = {"chunks", "text", "gui"} & set(positions) or features & STREAM_FEATURES
        conflicts = (
            self.ending not in ("completion", "error", *consumer.endings),
            needs_stream and not consumer.is_streaming,
            "gui" in positions and (self.consumer != "subscribe" or positions.count("gui") > 1),
            len(features & {"tools", "approval", "required_tool", "streaming_tool"}) > 1,
            len(features & {"typed_output", "prompted_output"}) > 1,
            # A paused run is resumed by a second request, which a batch row does not send.
            "approval" in features and self.consumer == "batch",
            # `acall` emits nothing before the end, so only the fake model can trigger the cancellation.
            (self.consumer, self.ending, self.backend) == ("acall", "cancel", "http"),
            self.has_trait("buffers_answer") and self.ending != "completion",
        )
        return not any(conflicts)

    def is_comparable(self):
        """Return whether the outcome must equal that of the plain pipeline."""
        is_buffered_error = self.ending == "error" and not CONSUMERS[self.consumer].is_streaming
        changes_item_count = self.has_trait("merges_items") or {"redact", "redact_advisor"} & {*self.features}
        differences = (
            self.has_trait("has_backup") and is_buffered_error,
            self.has_trait("uses_prompt_schema") and "typed_output" in self.features,
            # Its spans have the name that it declares, which is then that of the fallback or hedge.
            "custom" in self.components and self.has_trait("has_backup") and "telemetry" in self.features,
            # The operator that stands for the subscriber races the cancellation from its own thread.
            (self.consumer, self.ending) == ("await", "cancel") and self.has_trait("changes_thread"),
            # As documented, an error discards the items that are buffered behind an older inner stream.
            self.ending == "error" and "inner_sequential@chunks" in self.components,
            self.ending == "take" and changes_item_count,
        )
        return self.is_supported() and not any(differences)


class Resources:
    """Creates files, Redis stores and widgets on demand, so that a test requires only what it uses."""

    def __init__(self, get_fixture):
        self._get_fixture = get_fixture

    def create_path(self):
        return self._get_fixture("tmp_path") / f"{uuid.uuid4().hex}.jsonl"

    def create_redis_store(self):
        return RedisStore(self._get_fixture("redis_url"), prefix=uuid.uuid4().hex)

    @cached_property
    def qt_application(self):
        # PySide6's import hook can break a later first import of this module.
        pytest.importorskip("pydantic.fields")
        widgets = pytest.importorskip("PySide6.QtWidgets")
        return widgets.QApplication.instance() or widgets.QApplication(["test", "-platform", "offscreen"])

    @cached_property
    def qt_widget(self):
        assert self.qt_application
        return pytest.importorskip("PySide6.QtWidgets").QWidget()

    def close(self):
        """Delete the widget on the main thread, since the garbage collector may run on any thread."""
        if "qt_widget" in vars(self):
            pytest.importorskip("shiboken6").delete(self.qt_widget)


class SpanCollector(SpanProcessor):
    def __init__(self):
        self.spans = []

    def on_start(self, span, parent_context=None):
        self.spans.append(span)

    def have_spans_ended(self):
        return all(span.end_time for span in self.spans if span.name != "application")

    def describe_spans(self):
        names = {span.context.span_id: span.name for span in self.spans}
        return [
            {
                "name": span.name,
                "parent": span.parent and names[span.parent.span_id],
                "status": span.status.status_code.name,
                **{k: v for k, v in span.attributes.items() if not k.endswith(VARIABLE_SPAN_ATTRIBUTES)},
            }
            for span in self.spans
        ]


class Run:
    """The state of one execution of a stack. The functions in the tables configure it."""

    timeout = TIMEOUT

    def __init__(self, stack, resources):
        self.stack, self.script, self.resources = stack, stack.script, resources
        self.advisors, self.tools, self.model_options, self.request_options = [], [], {}, {}
        self.chunk_operators, self.text_operators, self.final_operators = [], [], []
        self.store, self.conversation_ids = InProcessStore(), []
        self.span_collector, self.tracer_provider = SpanCollector(), TracerProvider(shutdown_on_exit=False)
        self.tracer_provider.add_span_processor(self.span_collector)
        # What must hold before the outcome is read: some effects follow an early ending asynchronously.
        self.completion_conditions = {"spans ended": self.span_collector.have_spans_ended}
        self.on_end_marker = self.on_stall = lambda: False
        self.model = self.get_requests = self.paused_response = None
        self.budget = self.checkpoint_path = self.entity = self.error = None
        self.items, self.chunks, self.rows, self.meter_records, self.endings = [], [], [], [], {}
        self.executions, self.text_before_executions = [], []
        self.start_conversation("first")
        for name, configure in FEATURES.items():
            if name in stack.features:
                configure(self)
        ENDINGS[stack.ending](self)

    # Features

    def add_tool(self, needs_approval=False, is_streaming=False):
        def refund_order(order: int, key: str) -> str:
            self.executions.append((order, key))
            self.text_before_executions.append("".join(self.items))
            return f"Refunded order {order} with {key}"

        def stream_refund(order: int, key: str):
            yield ToolProgress({"key": key})
            yield from map("".join, batched(refund_order(order, key), 8, strict=False))

        function = stream_refund if is_streaming else refund_order
        self.tools.append(tool(function, name="refund_order", needs_approval=needs_approval))

    def add_meter(self):
        self.advisors.append(advisors.meter(self.meter_records.append))
        self.completion_conditions["metered"] = lambda: len(self.meter_records) >= len(self.get_requests())

    def add_budget(self):
        self.budget = advisors.budget(tokens=10**6)
        self.advisors.append(self.budget)
        self.completion_conditions["budget settled"] = lambda: self.budget.spent().reserved == 0

    def create_on_end(self, position):
        """Return an operator that adds `on_end`, and expects one callback for each stream it applies to."""
        endings = self.endings[position] = []
        streams = []
        self.completion_conditions[f"on_end({position})"] = lambda: len(endings) >= len(streams)

        def add_on_end(source):
            streams.append(source)
            return source.pipe(chat.on_end(endings.append))

        return add_on_end

    def start_conversation(self, conversation_id):
        if conversation_id not in self.conversation_ids:
            self.wait_for_effects()
            self.conversation_ids.append(conversation_id)
            self.store.add_turn(conversation_id, EARLIER_TURN)

    # Endings

    def end_in_consumer(self):
        self.on_end_marker = lambda: True

    def end_with_take_while(self):
        items = []

        def is_before_marker(text):
            items.append(text)
            return self.script.end_marker not in "".join(items)

        self.final_operators.append(ops.take_while(is_before_marker, inclusive=True))

    def end_with_stop_string(self):
        self.chunk_operators.append(chat.stop_at(STOP_STRING))

    def end_with_subject(self):
        signal = ReplaySubject(1)
        self.chunk_operators.append(chat.stop_when(signal))
        self.on_end_marker = lambda: signal.on_next(None)

    def end_with_event(self):
        signal = threading.Event()
        self.chunk_operators.append(chat.stop_when(signal))
        self.on_end_marker = signal.set

    # The model's side

    def get_reply_steps(self, messages, tool_choice):
        """Return the reply to `messages`, which are pairs of role and text."""
        script, ending = self.script, self.stack.ending
        if self.tools and (tool_choice == "required" or all(role != "tool" for role, _ in messages)):
            return [*script.preamble, TOOL_CALL]
        can_retry_output = self.request_options and not CONSUMERS[self.stack.consumer].is_streaming
        if can_retry_output and ("assistant", INVALID_ANSWER) not in messages:
            return [INVALID_ANSWER]
        if ending == "error":
            return [*script.head, FAIL]
        stop_deltas = [" " + STOP_STRING[:2], STOP_STRING[2:] + " hidden"] if ending == "stop_at" else []
        return [*script.head, *stop_deltas, *([STALL] if script.stalls and self.ends_early else script.tail)]

    @property
    def ends_early(self):
        return self.stack.ending in EARLY_ENDINGS

    # The subscriber's side

    def apply_components(self, position, target):
        for name in self.stack.components:
            if COMPONENTS[name].position == position:
                target = COMPONENTS[name].apply(target, self.resources)
        return target

    def build_request(self):
        chain = self.apply_components("advisors", self.advisors)
        client = ChatClient(self.model, system="Be brief.", advisors=chain, tools=self.tools)
        request = client.prompt().context(conversation_id=self.conversation_ids[-1])
        if self.request_options:
            request = request.options(**self.request_options).output(Report)
        if self.paused_response is None:
            return request.user(QUESTION)
        if "memory" not in self.stack.features:
            request = request.user(QUESTION).messages(self.paused_response.messages)
        return request.approve(*self.paused_response.pending_calls)

    def build_chunk_stream(self):
        return self.apply_components("chunks", self.build_request().stream().chat_response())

    def build_text_stream(self):
        to_text = chat.sentences() if self.stack.splits_sentences else chat.extract_text()
        flux = self.build_chunk_stream().pipe(
            *self.chunk_operators, ops.do_action(self.chunks.append), to_text
        )
        flux = self.apply_components("text", flux).pipe(*self.text_operators)
        return self.apply_components("gui", flux).pipe(*self.final_operators)

    def receive(self, text):
        """Record an item that reached the subscriber, and return whether the consumer must end the stream."""
        had_marker = self.script.end_marker in "".join(self.items)
        self.items.append(text)
        return not had_marker and self.script.end_marker in "".join(self.items) and self.on_end_marker()

    def receive_call_result(self, result):
        self.items.append(result.content())
        self.chunks.append(result.chat_response())
        if self.request_options:
            self.entity = result.entity()

    @property
    def uses_gui(self):
        return any(COMPONENTS[name].position == "gui" for name in self.stack.components)

    def wait_for_result(self, future):
        if self.uses_gui:
            self.wait_until(future.done, "stream ended")
        return future.result(TIMEOUT)

    def wait_until(self, condition, description):
        deadline = time.monotonic() + TIMEOUT
        while not condition():
            assert time.monotonic() < deadline, f"Timeout after {TIMEOUT} s: {description} ({self.stack})"
            if self.uses_gui:
                self.resources.qt_application.processEvents()
            time.sleep(0.001)

    def wait_for_effects(self):
        if "memory" in self.stack.features and self.ends_early and self.conversation_ids:
            self.wait_until(self.is_turn_stored, "turn stored")
        for description, condition in list(self.completion_conditions.items()):
            self.wait_until(condition, description)

    def is_turn_stored(self):
        paused_count = 1 + len(self.paused_response.messages) if self.paused_response else 0
        return len(self.store.messages(self.conversation_ids[-1])) > len(EARLIER_TURN) + paused_count

    def consume(self):
        with self.tracer_provider.get_tracer("test").start_as_current_span("application"):
            if "approval" in self.stack.features:
                self.paused_response = call_with_timeout(self.build_chunk_stream().pipe(chat.aggregate()).run)
            try:
                consume = CONSUMERS[self.stack.consumer].consume
                if self.uses_gui:
                    consume(self)
                else:
                    call_with_timeout(consume, self)
            except ChatError as error:
                if self.stack.ending != "error":
                    raise
                self.error = error

    def execute(self):
        with ALL_BACKENDS[self.stack.backend](self) as (model, self.get_requests):
            self.model = self.apply_components("model", model)
            if self.stack.consumer == "batch":
                self.checkpoint_path = self.resources.create_path()
            self.consume()
            self.wait_for_effects()
        return self

    # The outcome

    def get_history(self):
        """Return the messages that the run stored."""
        return list(self.store.messages("first"))[len(EARLIER_TURN) :]

    def get_outcome(self):
        """Return the observable results by name, without ids and timings."""
        usages = {c.metadata.request_id: c.metadata.usage for c in self.chunks if c.metadata.usage}
        spend = self.budget and self.budget.spent()
        return {
            "error": self.error and (type(self.error), self.error.partial and self.error.partial.text),
            "requests": self.get_requests(),
            "text": "".join(self.items),
            "entity": self.entity,
            # A resumed batch row repeats its request id, so `rows` has the usage of a batch.
            "usage": None if self.rows else sum(usages.values(), Usage()),
            "executions": self.executions,
            "history": [list(self.store.messages(name)) for name in self.conversation_ids],
            "rows": self.rows,
            "checkpoint": self.checkpoint_path and describe_checkpoint(self.checkpoint_path),
            "meter_records": [
                (r.provider, r.model, r.usage, r.outcome, r.is_retry, r.is_hedge_loser, dict(r.context))
                for r in self.meter_records
            ],
            "run_count": len({record.run_id for record in self.meter_records}),
            "spend": spend and (spend.tokens, spend.requests, spend.estimated),
            "endings": {
                position: [(ending.status, ending.response.text, ending.usage) for ending in endings]
                for position, endings in self.endings.items()
            },
            "spans": self.span_collector.describe_spans(),
        }


def describe_checkpoint(path):
    """Return the stored content without its keys, which depend on the identity of the outermost model."""
    text = path.read_text()
    lines = [json.loads(line) for line in text.splitlines()[1:] if line.strip()]
    runs = [describe_stored_run(line["run"]) for line in lines if "run" in line]
    return {"has_secret": SECRET in text, "runs": runs}


def describe_stored_run(stored_run):
    responses = [ChatResponse.from_dict(response) for response in stored_run.pop("responses", ())]
    outputs = [generation.output for response in responses for generation in response.generations]
    return stored_run | {
        "secrets": len(stored_run.get("secrets", ())),
        "text": "".join(output.text for output in outputs),
        "tool_calls": [call for output in outputs for call in output.tool_calls],
        "tool_results": [result for response in responses for result in response.tool_results],
        "usage": list({r.metadata.request_id: r.metadata.usage for r in responses}.values()),
    }


def call_with_timeout(function, *args):
    """Call a blocking or async function on a daemon thread, so that a deadlock fails only one test."""
    future = Future()

    def call_function():
        try:
            result = None
            with suppress(asyncio.CancelledError):
                result = function(*args)
                if inspect.iscoroutine(result):
                    result = asyncio.run(result)
            future.set_result(result)
        except BaseException as error:
            future.set_exception(error)

    thread = threading.Thread(target=contextvars.copy_context().run, args=[call_function], daemon=True)
    thread.start()
    thread.join(TIMEOUT)
    assert future.done(), f"Timeout after {TIMEOUT} s: {function} did not return"
    return future.result()


def run_stack(stack, resources):
    return Run(stack, resources).execute()


_plain_outcomes = {}


def get_plain_outcome(stack, resources):
    """Return the outcome of `stack` without its wrappers and boundaries."""
    plain = replace(stack, components=())
    if plain not in _plain_outcomes:
        _plain_outcomes[plain] = run_stack(plain, resources).get_outcome()
    return _plain_outcomes[plain]


def select_consumer(stack, index=0):
    """Return `stack` with a consumer that supports it, or None. Successive indexes rotate the consumers."""
    names = [name for name, consumer in CONSUMERS.items() if consumer.is_streaming and name != "batch"]
    stacks = [other for name in names if (other := replace(stack, consumer=name)).is_supported()]
    return stacks[index % len(stacks)] if stacks else None


def parametrize_stacks(stacks):
    """Parametrize `stack` with the distinct supported stacks."""
    supported = dict.fromkeys(stack for stack in stacks if stack and stack.is_supported())
    parameters = [
        pytest.param(stack, id=str(stack), marks=[pytest.mark.slow] if stack.has_trait("is_slow") else [])
        for stack in supported
    ]
    return pytest.mark.parametrize("stack", parameters)
