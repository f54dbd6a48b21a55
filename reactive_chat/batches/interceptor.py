"""Intercepts a row's runs and tool calls: replays those that are stored, and records the others."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import nullcontext
from copy import copy
from functools import partial, reduce
from itertools import count
from typing import Any

from msgspec import UNSET
from reactivex import abc
from reactivex.disposable import Disposable

from reactive_chat._internal.ids import generate_id
from reactive_chat.batches.live_runs import record_run, watch_tool_loop
from reactive_chat.batches.masking import MaskedRun
from reactive_chat.batches.row_checkpoint import RowCheckpoint
from reactive_chat.batches.row_keys import create_key
from reactive_chat.batches.row_store import Step
from reactive_chat.domain.errors import InvalidDataError
from reactive_chat.domain.estimate import estimate_usage
from reactive_chat.domain.messages import ToolMessage
from reactive_chat.domain.parts import ToolCall
from reactive_chat.domain.prompt import Prompt
from reactive_chat.domain.response import EMPTY_GENERATIONS, ChatResponse, ChatResponseMetadata
from reactive_chat.domain.tool_events import ToolEvent
from reactive_chat.execution.content_key import digest_request, remove_history
from reactive_chat.execution.context_keys import (
    HAS_CHANGED_PROMPT,
    MEMORY_PROMPT,
    METERS,
    REQUEST_CONTEXT,
    MemoryPrompt,
    RunCall,
    RunInterceptor,
    TurnIdentity,
)
from reactive_chat.execution.inherited_meters import INHERITED_METERS
from reactive_chat.execution.object_digest import digest_object
from reactive_chat.execution.object_state import remove_row_position
from reactive_chat.execution.replay import StoredRun, aggregate_requests, replay_run
from reactive_chat.flux import Flux
from reactive_chat.flux.context import (
    INTERCEPTOR,
    SubscriptionContext,
    ambient_interceptor,
    call_with_interceptor,
)
from reactive_chat.flux.flux import map_scheduler
from reactive_chat.flux.scheduler import SubscriptionScheduler
from reactive_chat.operators._base import ChunkObserver
from reactive_chat.operators._redact import REDACTORS
from reactive_chat.operators._secrets import SecretMasker
from reactive_chat.tools.channel import active_channel
from reactive_chat.tools.output import convert_thread_result
from reactive_chat.tools.threads import abandoned_threads

type _Describe = Callable[[Sequence[SecretMasker] | None], object]
"""Returns what identifies a step: exactly if it gets None, and otherwise after masking."""


class StepInterceptor(RunInterceptor):
    """Keys the steps directly inside a row, or inside the step whose key is `key`, by their content."""

    def __init__(self, row: RowCheckpoint, key: str = "", parent: StepInterceptor | None = None) -> None:
        self._row, self._store, self._key, self._parent = row, row.store, key, parent
        self._sequence_numbers = defaultdict[str, set[int]](set)
        self._nested_keys: list[str] = []
        self._request_ids: list[str] = []
        self._item_interceptors: dict[str, StepInterceptor] = {}
        self._events: list[ToolEvent] = []
        self._usage_records: list[ChatResponse] = []
        """The model and usage of each request inside this step. A tool's are stored after its result."""
        self._is_finished = False

    @property
    def _is_open(self) -> bool:
        """False for a background task that has outlived the row or step in which it was created."""
        return not self._is_finished if self._parent else self._row.is_open

    def add_masker(self, masker: SecretMasker) -> None:
        if self._is_open:
            self._row.run_write(partial(self._store.add_masker, masker))

    def scope_to_item(self, item: object) -> StepInterceptor:
        key = create_key(self._key, digest_object(remove_row_position(item)))
        scoped = copy(self)
        scoped._key, scoped._sequence_numbers = key, defaultdict(set)
        return self._item_interceptors.setdefault(key, scoped)  # Equal items share their sequence numbers.

    def identify_turn(self, prompt: Prompt, context: Mapping[str, Any]) -> TurnIdentity | None:
        if not self._is_open:
            return None
        row, store, live_count = self._row, self._store, self._row.live_step_count
        step, release = self._open_step(self._describe_request("turn", prompt, context), ())
        if not (line := store.get_line(step.key)):
            row.require_exact_replay()  # Otherwise memory would store a question with masked text.
        turn_id = step.turn_id = (line and line.turn_id) or generate_id("turn")
        store.add_step(step)
        store.write_steps([step])  # Before memory can store the turn.
        cache = store.keys.turn_records if store.is_from_earlier_run(step.key) else {}
        return TurnIdentity(
            turn_id, cache if line else None, lambda: row.live_step_count == live_count, release
        )

    def intercept_run(
        self, identity: object, prompt: Prompt, live: Flux[ChatResponse], is_tool_loop: bool
    ) -> Flux[ChatResponse]:
        def subscribe(observer: ChunkObserver, scheduler: SubscriptionScheduler) -> abc.DisposableBase:
            try:
                stream = self._select_stream(identity, prompt, live, is_tool_loop, scheduler.context)
            except Exception as error:
                # Deferred, so that an aborted row is disposed before a `retry` subscribes again.
                return Disposable(scheduler.executor.call_later(0, partial(observer.on_error, error)))
            # A downstream callback may block on another stream, or start a task.
            callbacks = observer.on_next, observer.on_error, observer.on_completed
            wrapped: list[Any] = [partial(call_with_interceptor, self, callback) for callback in callbacks]
            return stream.subscribe(*wrapped, scheduler=scheduler)

        return Flux(subscribe) if self._is_open else live

    async def intercept_hooks(self, call: ToolCall, proceed: RunCall) -> ToolMessage:
        step, nested = self._open_call(call)
        if step.run:
            return _get_tool_result(step.run)
        with ambient_interceptor.set(nested):
            return self._save_result(step, nested, await proceed())

    async def intercept_call(self, call: ToolCall, proceed: RunCall, must_finish: bool) -> ToolMessage:
        def save_thread_result(thread: Future[Any]) -> None:
            if not thread.exception() and (output := convert_thread_result(thread.result())) is not None:
                self._save_result(step, nested, ToolMessage(output, call.id, call.name))

        step, nested = self._open_call(call)
        if step.run:
            return _get_tool_result(step.run)
        thread_count = len(abandoned_threads.get([]))
        try:
            with (
                self._store.checkpoint.keep_locked() if must_finish else nullcontext(),
                ambient_interceptor.set(nested),
            ):
                return self._save_result(step, nested, await proceed())
        except asyncio.CancelledError:  # A blocking tool cannot be cancelled, and may still finish.
            for thread in abandoned_threads.get([])[thread_count:]:
                thread.add_done_callback(save_thread_result)
            raise

    def _describe_call(self, call: ToolCall) -> _Describe:
        return lambda maskers: (call.id, call.name, call.arguments if maskers is None else None)

    def _describe_run(self, identity: object, prompt: Prompt, context: SubscriptionContext) -> _Describe:
        return self._describe_request(
            identity, prompt, context.get(REQUEST_CONTEXT), context.get(MEMORY_PROMPT)
        )

    def _describe_request(
        self,
        identity: object,
        prompt: Prompt,
        values: Mapping[str, Any],
        memory: MemoryPrompt = MEMORY_PROMPT.default,
    ) -> _Describe:
        context = self._store.digest_context(values)
        messages = (*memory.own_messages, *remove_history(prompt.messages, memory.history))

        def describe(maskers: Sequence[SecretMasker] | None) -> object:
            masked = reduce(lambda result, masker: masker.scrub(result), reversed(maskers or ()), messages)
            return context, digest_request(identity, Prompt(masked, prompt.options))

        return describe

    def _open_step(
        self, describe: _Describe, downstream: Sequence[SecretMasker]
    ) -> tuple[Step, Callable[[], None]]:
        """Return the step, with its stored run if any, and a function that frees its key for a retry."""
        content = describe(None)
        with self._store.lock:
            # A row may send the same request several times, for several answers.
            used = self._sequence_numbers[create_key(content)]
            used.add(number := next(number for number in count() if number not in used))
            key = create_key(self._key, content, number)
            step = Step(key, lambda maskers: create_key(self._key, describe(maskers), number), downstream)
            self._row.load_step(step)
            enclosing: StepInterceptor | None = self
            while enclosing:
                enclosing._nested_keys.append(step.key)
                enclosing = enclosing._parent
        return step, partial(used.discard, number)

    def _open_call(self, call: ToolCall) -> tuple[Step, StepInterceptor]:
        step, _ = self._open_step(self._describe_call(call), ())
        channel, nested = active_channel.get(), StepInterceptor(self._row, step.key, self)
        if step.run:
            self._row.begin_replay(step, step.run, self._add_usage_records(step.run.responses[1:]))
            for event in step.run.responses[0].tool_events:
                channel.emit(event)
        else:
            self._row.begin_live_step(step)
            channel.event_logs.append(nested._events)
        return step, nested

    def _save_result(self, step: Step, nested: StepInterceptor, result: ToolMessage) -> ToolMessage:
        """Store it at once, after all that has led to it."""
        if not (self._row.abort_error and nested._nested_keys):  # The abort may have failed a nested step.
            events = tuple(nested._events) or UNSET
            response = ChatResponse(EMPTY_GENERATIONS, tool_results=(result,), _tool_events=events)
            step.run = MaskedRun([response, *nested._usage_records])
            self._store.add_step(step)
            self._row.run_write(partial(self._store.flush, only_new=True))
            nested._finish()
        return result

    def _add_usage_records(self, records: list[ChatResponse]) -> list[ChatResponse]:
        self._usage_records += records
        return self._parent._add_usage_records(records) if self._parent else records

    def _meter_run(self, run: StoredRun, context: SubscriptionContext) -> list[ChatResponse]:
        """Return a response for each request of `run` that counts in the row's usage."""
        if not context.get(INHERITED_METERS):
            return aggregate_requests(run.responses) if context.get(METERS) else []
        responses = aggregate_requests(run.responses)
        records = self._add_usage_records(list(map(_create_usage_record, responses)))
        return responses if context.get(METERS) else records

    def _finish(self) -> None:
        """The enclosing step is stored, so the steps inside it are no longer needed."""
        self._is_finished = True
        self._row.run_write(partial(self._store.remove_steps, self._nested_keys))

    def _select_stream(
        self,
        identity: object,
        prompt: Prompt,
        live: Flux[ChatResponse],
        is_tool_loop: bool,
        context: SubscriptionContext,
    ) -> Flux[ChatResponse]:
        row, downstream = self._row, [redactor.masker for redactor in context.get(REDACTORS)]
        step, release = self._open_step(self._describe_run(identity, prompt, context), downstream)
        if not (step.run or self._parent):
            step.run = self._store.legacy.take_run(identity, prompt)
        if step.run:
            row.begin_replay(step, step.run, self._meter_run(step.run, context))
            self._request_ids.append(step.run.responses[-1].metadata.request_id or "")
            return replay_run(step.run, partial(row.restart, step.key))
        if is_tool_loop:
            # Its requests and calls are the steps. A retry gets its key, and so repeats no tool.
            self._store.add_step(step)
            loop = _with_interceptor(live, _ToolLoopInterceptor(row, step.key, self))
            return watch_tool_loop(loop, on_unanswered=release)
        row.begin_live_step(step)
        live = _with_interceptor(live, _ModelInterceptor(row, step.key, self))
        return record_run(live, partial(self._end_live_run, step, release, context), row.unfinished_runs)

    def _end_live_run(
        self, step: Step, release: Callable[[], None], context: SubscriptionContext, run: StoredRun | None
    ) -> None:
        if run is None:
            return release()
        if self._parent:
            self._meter_run(run, context)
        step.run = MaskedRun(run.responses, run.is_partial)
        self._request_ids.append(run.responses[-1].metadata.request_id or "")
        return self._store.add_step(step)


class _ToolLoopInterceptor(StepInterceptor):
    """The loop's key has the content, so a step needs only to name the answers that it follows."""

    _earlier_request_ids: Sequence[str] = ()

    def _describe_call(self, call: ToolCall) -> _Describe:
        earlier = self._earlier_request_ids = sorted(self._request_ids)
        describe = super()._describe_call(call)
        return lambda maskers: (earlier, describe(maskers))

    def _describe_run(self, identity: object, prompt: Prompt, context: SubscriptionContext) -> _Describe:
        if context.get(HAS_CHANGED_PROMPT):
            return super()._describe_run(identity, prompt, context)
        earlier = self._earlier_request_ids
        return lambda _: (earlier, identity)


class _ModelInterceptor(StepInterceptor):
    """A run is stored as a whole, whichever models it tries. But a custom model may run tools."""

    def intercept_run(
        self, identity: object, prompt: Prompt, live: Flux[ChatResponse], is_tool_loop: bool
    ) -> Flux[ChatResponse]:
        return super().intercept_run(identity, prompt, live, is_tool_loop) if is_tool_loop else live


def _with_interceptor(stream: Flux[ChatResponse], interceptor: StepInterceptor) -> Flux[ChatResponse]:
    return map_scheduler(stream, lambda scheduler: scheduler.with_value(INTERCEPTOR, interceptor))


def _create_usage_record(response: ChatResponse) -> ChatResponse:
    model, provider = response.metadata.model, response.metadata.provider
    return ChatResponse((), ChatResponseMetadata(None, model, estimate_usage(response), provider))


def _get_tool_result(run: MaskedRun) -> ToolMessage:
    if not (results := run.responses[0].tool_results):
        raise InvalidDataError("The checkpoint's line for a tool call has no entry in 'tool_results'")
    return results[0]
