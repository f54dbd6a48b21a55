"""Calls a request's meters before it is sent and after it ends."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import AbstractContextManager, ExitStack
from inspect import isawaitable
from threading import Lock
from typing import Any

from msgspec.structs import replace
from reactivex import Observable, abc
from reactivex.disposable import CompositeDisposable, Disposable

from reactive_chat.domain.meter import Attempt, Ending, Meter, Status
from reactive_chat.domain.prompt import Prompt
from reactive_chat.domain.response import ChatResponse
from reactive_chat.execution.assembler import Assembler
from reactive_chat.execution.context_keys import OUTRACED_CHECKS, TOKEN_LIMIT_LISTENERS
from reactive_chat.execution.inherited_meters import RunMeter
from reactive_chat.execution.output_guard import OutputGuard
from reactive_chat.flux import Flux
from reactive_chat.flux.finalizer import Finalizer
from reactive_chat.flux.observer import CallbackObserver, Observer, ignore_signal
from reactive_chat.flux.runtime.executors import log_unhandled_error
from reactive_chat.flux.scheduler import SubscriptionScheduler
from reactive_chat.flux.sink import BufferedSink


class ScopedMeter(RunMeter, ABC):
    @abstractmethod
    def create_scope(self, attempt: Attempt) -> AbstractContextManager[object]:
        """Return a context manager to start the request in, so that its I/O inherits the contextvars."""


class GuardingMeter(RunMeter, ABC):
    @abstractmethod
    def create_guard(self, attempt: Attempt, out: Assembler, scheduler: SubscriptionScheduler) -> OutputGuard:
        """Return the guard of an admitted request that is about to be sent."""


def is_meter_rejection(error: BaseException | None) -> bool:
    """True if a meter raised `error`, so that its request was never sent."""
    return hasattr(error, "_rejected_by_meter")


class MeteredRequest(abc.DisposableBase):
    """Calls `before` of each meter in order, and `after` of each one whose `before` returned."""

    def __init__(
        self,
        attempt: Attempt,
        assembler: Assembler,
        send: Callable[[Prompt, BufferedSink[ChatResponse]], None],
        observer: Observer[ChatResponse],
        scheduler: SubscriptionScheduler,
    ) -> None:
        self._attempt, self._assembler, self._send = attempt, assembler, send
        self._observer, self._scheduler = observer, scheduler
        self._meters: Sequence[Meter] = attempt.prompt.options.meters or ()
        self._admitted_by: list[Meter] = []
        self._ending: Ending | None = None
        self._lock = Lock()
        self._waits = CompositeDisposable()
        self._finalizer = Finalizer(observer, scheduler, self._settle)

    def start(self) -> None:
        if rollback := self._scheduler.executor.rollback:  # So that permits and reservations are returned.
            rollback.cancellations.append(self.dispose)
        self._call_next_meter(None)

    def dispose(self) -> None:
        self._finalizer.dispose()
        # On the executor, so that it cannot interrupt an admission.
        self._scheduler.executor.call(self._waits.dispose)

    def _call_next_meter(self, token_limit: int | None) -> None:
        max_tokens = self._attempt.prompt.options.max_tokens
        if token_limit is not None and (max_tokens is None or token_limit < max_tokens):
            prompt = Prompt.of(self._attempt.prompt, max_tokens=token_limit)
            self._attempt = replace(self._attempt, prompt=prompt)
            for notify in self._scheduler.context.get(TOKEN_LIMIT_LISTENERS):
                notify()
        if self._finalizer.upstream.is_disposed:
            return
        if len(self._admitted_by) == len(self._meters):
            return self._send_request()
        meter = self._meters[len(self._admitted_by)]
        try:
            result = meter.before(self._attempt)
        except Exception as error:
            return self._reject(error)

        def on_admitted(limit: int | None) -> None:
            self._call_next_meter(self._admit(meter, limit))

        if isinstance(result, Observable):
            first: Observable[Any] = Flux.wrap(result).first_or_default()
            self._waits.add(first.subscribe(on_admitted, self._reject, scheduler=self._scheduler))
        elif isawaitable(result):
            admission = self._await_admission(meter, result)
            self._waits.add(Disposable(self._scheduler.spawn(admission, self._call_next_meter, self._reject)))
        else:
            on_admitted(result)

    def _send_request(self) -> None:
        terminate = self._finalizer.terminate
        observer = CallbackObserver(self._observer.on_next, terminate, terminate)
        self._finalizer.upstream.disposable = sink = BufferedSink(observer, self._scheduler)
        with ExitStack() as scopes:
            for meter in self._meters:
                if isinstance(meter, ScopedMeter):
                    scopes.enter_context(meter.create_scope(self._attempt))
                elif isinstance(meter, GuardingMeter):
                    out = self._assembler
                    out.guards += (meter.create_guard(self._attempt, out, self._scheduler),)
            self._send(self._attempt.prompt, sink)

    def _reject(self, error: Exception) -> None:
        vars(error)["_rejected_by_meter"] = True
        self._finalizer.terminate(error)

    async def _await_admission(self, meter: Meter, result: Awaitable[int | None]) -> int | None:
        return self._admit(meter, await result)

    def _admit(self, meter: Meter, token_limit: int | None) -> int | None:
        with self._lock:
            self._admitted_by.append(meter)
            ending = self._ending
        if ending and (pending := self._notify_meters([meter], ending)):  # Disposed during `before`.
            self._scheduler.spawn(pending, ignore_signal, log_unhandled_error, must_finish=True)
        return token_limit

    def _settle(self, error: Exception | None, is_disposed: bool) -> Coroutine[Any, Any, None] | None:
        assembler = self._assembler
        status = Status.COMPLETED if assembler.final_chunks else Status.ERROR if error else Status.CANCELLED
        is_outraced = is_disposed and any(check() for check in self._scheduler.context.get(OUTRACED_CHECKS))
        response = assembler.snapshot()
        ending = Ending(status, response, assembler.get_usage(response), error, is_outraced)
        with self._lock:
            self._ending, meters = ending, self._admitted_by[::-1]
        return self._notify_meters(meters, ending)

    def _notify_meters(self, meters: list[Meter], ending: Ending) -> Coroutine[Any, Any, None] | None:
        """Call each meter's `after`. Errors are only logged, so that a billed response is still delivered."""
        pending = []
        for meter in meters:
            try:
                if isawaitable(result := meter.after(self._attempt, ending)):
                    pending.append(result)
            except Exception as error:
                log_unhandled_error(error)
        return _await_all(pending) if pending else None


async def _await_all(pending: list[Awaitable[None]]) -> None:
    for result in pending:
        try:
            await result
        except Exception as error:
            log_unhandled_error(error)
