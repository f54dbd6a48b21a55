"""Step-by-step expectations on a stream, in virtual time."""

from collections import deque
from collections.abc import Callable
from functools import partial
from math import inf
from traceback import extract_stack
from typing import Any, NamedTuple, NoReturn, Self

from reactivex import Observable
from reactivex.disposable import SingleAssignmentDisposable

from reactive_chat.domain.response import ChatResponse
from reactive_chat.flux import Flux
from reactive_chat.flux.scheduler import SubscriptionScheduler
from reactive_chat.testing.clock import Clock, ClockExecutor

__tracebackhide__ = True  # pytest then reports a failure at the test's own line.
_MAX_HISTORY = 10
unfinished: dict[object, str] = {}
"""The failure message for each verifier that has not reached a terminal step."""


class _Event(NamedTuple):
    time: float
    kind: str
    value: Any = None

    def __str__(self) -> str:
        return "completion" if self.kind == "completion" else f"{self.kind} {self.value!r}"


class _TestSubscriber:
    """Requests one item at a time, so that the stream never runs ahead of the steps."""

    def __init__(self, source: Observable[Any]) -> None:
        self.clock = Clock()
        self.events: deque[_Event] = deque()
        self.is_stepping = True
        self.scheduler = SubscriptionScheduler(ClockExecutor(self.clock))  # type: ignore[arg-type]
        self.scheduler.executor.on_error = partial(self._add_event, "error")
        self.subscription = SingleAssignmentDisposable()
        self.scheduler.executor.post(self._subscribe, Flux.wrap(source))
        self.clock.run_until(self.clock.ready_tasks.empty, 0, inf)

    def _subscribe(self, source: Flux[Any]) -> None:
        callbacks = [partial(self._add_event, kind) for kind in ("item", "error", "completion")]
        self.subscription.disposable = source.subscribe(*callbacks, scheduler=self.scheduler)

    def _add_event(self, kind: str, value: object = None) -> None:
        self.events.append(_Event(self.clock.now, kind, value))
        self.scheduler.demand.paused = self.is_stepping

    def run(self, seconds: float, timeout: float, *, to_next_event: bool) -> bool:
        if to_next_event and self.events:
            return True
        self.is_stepping = to_next_event
        self.scheduler.executor.post(self.scheduler.demand.resume)
        return self.clock.run_until(lambda: to_next_event and self.events, self.clock.now + seconds, timeout)

    def close(self, timeout: float) -> None:
        """Dispose the subscription, and wait for its cleanup callbacks, such as `on_end`."""
        self.scheduler.executor.post(self.subscription.dispose)
        self.clock.run_until(self.clock.is_idle, inf, timeout)
        self.clock.close()


class StepVerifier:
    """Checks a stream step by step. Each step runs when it is called, and returns the verifier.

    A failed step raises `AssertionError`. The last step is `expect_complete`, `expect_error` or `dispose`.

    Args:
        source: The stream to subscribe to.
        timeout: The timeout of each step, in seconds of real time.
        location: The file and line of the `verify()` call, for failure messages.
    """

    def __init__(self, source: Observable[Any], timeout: float, location: str) -> None:
        self._key = object()  # Not `self`, since an entry in `unfinished` would then prevent `__del__`.
        self._timeout = timeout
        self._history: deque[_Event] = deque(maxlen=_MAX_HISTORY)
        self._step = 0
        self._expected = ""
        self._subscriber = _TestSubscriber(source)
        unfinished[self._key] = (
            f"The verify() at {location} was not run to its end."
            " End it with expect_complete(), expect_error() or dispose()"
        )

    @property
    def now(self) -> float:
        """Virtual seconds since the subscription."""
        return self._subscriber.clock.now

    def expect_next(self, item: object, *more: object) -> Self:
        """Expect `item`, and then each of `more`. A function matches any item for which it returns true."""
        for expected in (item, *more):
            description = "an item that passes" if callable(expected) else "item"
            self._begin_step(f"{description} {expected!r}")
            event = self._expect_event("item")
            if not (self._call(expected, event.value) if callable(expected) else event.value == expected):
                self._fail(f"got {event}")
        return self

    def expect_next_count(self, number: int) -> Self:
        """Expect `number` items, of any value."""
        self._begin_step(f"{number} items")
        for _ in range(number):
            self._expect_event("item")
        return self

    def expect_text(self, text: str) -> Self:
        """Expect chunks or strings that join to `text`, however it is split."""
        self._begin_step(f"the text {text!r}")
        deltas, length = [], 0
        while length < len(text):
            event = self._expect_event("item")
            delta = event.value if isinstance(event.value, str) else self._get_chunk(event).text
            deltas.append(delta)
            if not text.startswith(delta, length):
                self._fail(f"got the text {''.join(deltas)!r}")
            length += len(delta)
        return self

    def expect_finish(self, reason: str = "stop") -> Self:
        """Expect a chunk with the finish reason `reason`. Only chunks without text may precede it."""
        self._begin_step(f"the finish reason {str(reason)!r}")
        reasons: list[str] = []
        while not reasons:
            chunk = self._get_chunk(self._expect_event("item"))
            if chunk.text:
                self._fail(f"got more text, {chunk.text!r}")
            reasons = [str(g.metadata.finish_reason) for g in chunk.generations if g.metadata.finish_reason]
        if reasons[0] != reason:
            self._fail(f"got {reasons[0]!r}")
        return self

    def expect_no_event(self, seconds: float) -> Self:
        """Expect no signal for `seconds`. A signal exactly at the deadline belongs to the next step."""
        self._begin_step(f"no event for {seconds:g} s")
        end, events = round(self.now + seconds, 9), self._subscriber.events
        self._run(seconds, to_next_event=True)
        if events and events[0].time < end:
            self._fail(f"got {self._take_event()}")
        return self

    def advance(self, seconds: float) -> Self:
        """Advance the clock by `seconds`. Signals in that interval are queued for the next steps."""
        self._begin_step(f"{seconds:g} s to pass")
        self._run(seconds, to_next_event=False)
        return self

    def then(self, action: Callable[[], object]) -> Self:
        """Call `action` between two steps, for example to set a stop signal."""
        self._begin_step(f"{action!r} to run")
        self._call(action)
        return self

    def expect_complete(self) -> None:
        """Expect completion. A model's empty terminal chunk may precede it."""
        self._begin_step("completion")
        event = self._take_event()
        if isinstance(event.value, ChatResponse) and event.value.result is None:
            event = self._take_event()
        if event.kind != "completion":
            self._fail(f"got {event}")
        self._end()

    def expect_error(self, kind: type[Exception] = Exception, match: str = "") -> Any:
        """Expect an error of type `kind` whose message contains `match`, and return it."""
        self._begin_step(f"error {kind.__name__}" + (f" containing {match!r}" if match else ""))
        event = self._expect_event("error")
        if not (isinstance(event.value, kind) and match in str(event.value)):
            self._fail(f"got {event}")
        self._end()
        return event.value

    def dispose(self) -> None:
        """Dispose the subscription. An error that has already arrived fails this step."""
        self._begin_step("to dispose")
        while self._subscriber.events:
            if (event := self._take_event()).kind == "error":
                self._fail(f"got {event}")
        self._end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if message := unfinished.get(self._key):
            self._end()
            if kind is None:
                raise AssertionError(message)

    def __del__(self) -> None:
        if message := unfinished.get(self._key):
            self._subscriber.subscription.dispose()
            self._subscriber.clock.close()
            raise AssertionError(message)

    def _begin_step(self, expected: str) -> None:
        if self._key not in unfinished:
            raise AssertionError(f"Expected {expected}, but this verifier has ended")
        self._step += 1
        self._expected = expected

    def _call(self, function: Callable[..., object], *args: object) -> object:
        try:
            return function(*args)
        except BaseException:
            self._end()
            raise

    def _run(self, seconds: float, *, to_next_event: bool) -> None:
        if not seconds >= 0:
            self._fail(f"'seconds' must be non-negative, got {seconds!r}")
        if not self._subscriber.run(seconds, self._timeout, to_next_event=to_next_event):
            self._fail(f"it timed out after {self._timeout:g} s of real time")

    def _take_event(self) -> _Event:
        self._run(inf, to_next_event=True)
        self._history.append(self._subscriber.events.popleft())
        return self._history[-1]

    def _expect_event(self, kind: str) -> _Event:
        if (event := self._take_event()).kind != kind:
            self._fail(f"got {event}")
        return event

    def _get_chunk(self, event: _Event) -> ChatResponse:
        if not isinstance(event.value, ChatResponse):
            self._fail(f"got {event}, which is not a ChatResponse")
        return event.value

    def _end(self) -> None:
        unfinished.pop(self._key, None)
        self._subscriber.close(self._timeout)

    def _fail(self, actual: str) -> NoReturn:
        history = "".join(f"\n  {event.time:8.3f} s  {event}" for event in self._history)
        message = f"Step {self._step} expected {self._expected}, but {actual} (at {self.now:g} s){history}"
        cause = self._history[-1].value if self._history and self._history[-1].kind == "error" else None
        self._end()
        raise AssertionError(message) from cause


def verify(source: Observable[Any], *, timeout: float = 10.0) -> StepVerifier:
    """Subscribe to a stream in virtual time, to check it step by step.

    Args:
        source: The stream.
        timeout: The timeout of each step, in seconds of real time.

    Returns:
        A verifier, which must end with `expect_complete`, `expect_error` or `dispose`.

    Raises:
        TypeError: If `source` is not an Observable.
    """
    if not isinstance(source, Observable):
        raise TypeError(f"'source' must be a stream, such as model.stream(...), got {type(source).__name__}")
    caller = extract_stack(limit=2)[0]
    return StepVerifier(source, timeout, f"{caller.filename}:{caller.lineno}")
