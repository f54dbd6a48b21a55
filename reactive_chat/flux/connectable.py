"""The result of `publish`, `replay` and `multicast`, on which `share` and `cache` are built."""

from collections.abc import Callable
from threading import Lock
from typing import Any, TypeVar

from reactivex import ConnectableObservable, abc
from reactivex.disposable import Disposable
from reactivex.subject import ReplaySubject

from reactive_chat._internal.compat.rxpy_replay import copy_replay_subject
from reactive_chat.flux.flux import Flux, with_kind
from reactive_chat.flux.multicast import MulticastRun
from reactive_chat.flux.scheduler import SubscriptionScheduler

T = TypeVar("T", covariant=True)


class ConnectableFlux(Flux[T], ConnectableObservable[T]):  # type: ignore[type-var]
    """A shared source. It has its own executor, and inherits the context of its first subscriber.

    Args:
        source: The stream to share.
        subject: Receives the items of `source`, and passes them to the subscribers.
        create_subject: Creates the subject of a new run. Without it, a terminated stream stays terminated.
    """

    def __init__(
        self,
        source: abc.ObservableBase[T],
        subject: abc.SubjectBase[Any],
        create_subject: Callable[[], abc.SubjectBase[Any]] | None = None,
    ) -> None:
        ConnectableObservable.__init__(self, source, subject)
        super().__init__(lambda observer, scheduler: self._run.add_subscriber(observer, scheduler))
        if type(subject) is ReplaySubject:
            create_subject = self._copy_subject
        self._create_subject = create_subject
        self._run = MulticastRun(subject)
        self._run_lock = Lock()

    def connect(self, scheduler: abc.SchedulerBase | None = None) -> abc.DisposableBase | None:
        return self._connect(self._run, scheduler)

    def ref_count(self) -> Flux[T]:
        return self._connect_automatically(1, disconnect=True)

    def auto_connect(self, subscriber_count: int = 1) -> Flux[T]:
        if subscriber_count == 0:
            self.connect()
        return self._connect_automatically(subscriber_count, disconnect=False)

    def _connect(self, run: MulticastRun, scheduler: abc.SchedulerBase | None) -> abc.DisposableBase | None:
        def disconnect() -> None:
            with self._run_lock:
                if run.connection is connection:
                    self._clear_connection(run)
            connection.dispose()

        with self._run_lock:
            if run.connection is not None:
                return self.subscription
            connection = run.create_connection(scheduler)
            self.subscription = subscription = Disposable(disconnect)
            self.has_subscription = True
        connection.connect(self.source, run, scheduler)
        return subscription

    def _clear_connection(self, run: MulticastRun) -> None:
        run.connection = None
        if run is self._run:
            self.subscription, self.has_subscription = None, False

    def _copy_subject(self) -> abc.SubjectBase[Any]:
        return copy_replay_subject(self._run.subject)

    def _replace_run(self) -> None:
        if self._create_subject is not None:
            self.subject, self.subscription, self.has_subscription = self._create_subject(), None, False
            self._run = MulticastRun(self.subject)

    def _connect_automatically(self, min_count: int, *, disconnect: bool) -> Flux[T]:
        def subscribe(observer: Any, scheduler: SubscriptionScheduler) -> abc.DisposableBase:
            def dispose() -> None:
                with self._run_lock:
                    run.subscriber_count -= 1
                    if connection := (disconnect and not run.subscriber_count and run.connection):
                        self._clear_connection(run)
                        # The next run must not continue this one's items, unless others still observe them.
                        if not run.is_terminated and run.observer_count <= 1:
                            self._replace_run()
                # Disconnect first: the sink's disposal releases barriers, which could start a tool.
                if connection:
                    connection.dispose()
                sink.dispose()

            with self._run_lock:
                run = self._run
                if run.is_aborted or (disconnect and run.is_terminated and not run.has_history):
                    self._replace_run()
                    run = self._run
                run.subscriber_count += 1
                should_connect = run.subscriber_count == min_count and not run.is_terminated
            sink = run.add_subscriber(observer, scheduler)
            if should_connect:
                self._connect(run, scheduler)
            return Disposable(dispose)

        return with_kind(Flux(subscribe), self._kind)
