"""The queue through which user messages reach a running turn."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from threading import Lock
from typing import TYPE_CHECKING

from reactive_chat.domain.errors import ChatError, ConfigurationError
from reactive_chat.domain.media import Media
from reactive_chat.domain.messages import Message, UserMessage
from reactive_chat.domain.prompt import MessageLike, as_messages
from reactive_chat.flux.context import ContextKey

if TYPE_CHECKING:
    from reactive_chat.operators._redact import Redactor

UNANSWERED = (
    "A steering message was not answered, since an advisor answered the question or awaited next() with a "
    "changed one. Change the question in a separate advisor, which returns next(request)"
)


def as_steering_message(item: MessageLike | Media) -> UserMessage:
    """Raises `ConfigurationError` for another role, and for a blank message, which providers reject."""
    messages = [UserMessage([item])] if isinstance(item, Media) else as_messages([item])
    if not isinstance(message := messages[0], UserMessage):
        raise ConfigurationError(f"A steering message must have the role 'user', got {message.role!r}")
    if not (message.text.strip() or message.media):
        raise ConfigurationError("A steering message must have text or media")
    return message


class SteeringEntry:
    """An accepted message. It passes through the request's advisors, which may change or reject it."""

    def __init__(self, message: UserMessage) -> None:
        self.message = message
        self.stored: Sequence[Message] = ()
        """As `memory()` received it."""
        self.advised = Future[Sequence[Message]]()
        """As the model receives it, or the error that ends the turn."""
        self.turn_start = Future[None]()
        """Resolved once a turn can take the message. It fails if the inbox closes before that."""

    @property
    def is_rejected(self) -> bool:
        return self.advised.done() and self.advised.exception() is not None


class SteeringInbox:
    """Thread-safe. It belongs to the first turn that claims it, and that turn closes it."""

    def __init__(self) -> None:
        self.entries: list[SteeringEntry] = []
        self.listeners: list[Callable[[], object]] = []
        """Called after each new entry, on the caller's thread."""
        self.redactors: Sequence[Redactor] = ()
        """Those downstream of the turn."""
        self._lock = Lock()
        self._advise: Callable[[SteeringEntry], object] | None = None
        self._is_closed = False
        self._deferred: list[SteeringEntry] = []

    def offer(self, message: UserMessage) -> bool:
        """Add `message`, unless the turn has ended. Return whether it was added."""
        return self._add(SteeringEntry(message))

    def submit(self, message: UserMessage) -> None:
        """Add `message` now or, if the inbox is closed, when it is reopened."""
        self._add(SteeringEntry(message), can_defer=True)

    def fail(self, error: Exception) -> None:
        """End the turn with `error`, where a message would have joined it."""
        entry = SteeringEntry(UserMessage(""))
        entry.advised.set_exception(error)
        self._add(entry, can_defer=True)

    def _add(self, entry: SteeringEntry, can_defer: bool = False) -> bool:
        with self._lock:
            if self._is_closed:
                if can_defer:
                    self._deferred.append(entry)
                return False
            self.entries.append(entry)
            advise = self._advise
            if self.listeners:
                entry.turn_start.set_result(None)
        if advise and not entry.is_rejected:
            advise(entry)
        for listener in self.listeners.copy():
            listener()
        return True

    def claim(self, advise: Callable[[SteeringEntry], object]) -> bool:
        """Return False if another turn has the inbox. `advise` must resolve each entry's `advised`."""
        with self._lock:
            if self._advise:
                return False
            self._advise = advise
            self.entries = [SteeringEntry(entry.message) for entry in self.entries if not entry.is_rejected]
            entries = self.entries.copy()
        for entry in entries:
            advise(entry)
        return True

    def release(self) -> None:
        """The turn has failed. A retry may claim the inbox, and then gets the same messages."""
        with self._lock:
            self._advise, self._is_closed = None, True

    def reopen(self) -> None:
        """A turn starts. It may follow another one, as when an advisor retries."""
        with self._lock:
            self._is_closed, deferred, self._deferred = False, self._deferred, []
        self._resolve_turn_starts()
        for entry in deferred:
            self._add(entry, can_defer=True)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        self._resolve_turn_starts()

    def _resolve_turn_starts(self) -> None:
        for start in [entry.turn_start for entry in self.entries]:
            with suppress(InvalidStateError):
                start.set_result(None) if self.listeners else start.set_exception(ChatError(UNANSWERED))

    def close_if_drained(self, taken_count: int) -> bool:
        """Close unless there are more than `taken_count` entries. Return whether there are not."""
        with self._lock:
            is_drained = len(self.entries) <= taken_count
            self._is_closed |= is_drained
            return is_drained

    def when_advised(self, callback: Callable[[], object]) -> None:
        """Call back, on any thread, once every entry has passed through the advisors."""
        if entry := next((entry for entry in self.entries if not entry.advised.done()), None):
            entry.advised.add_done_callback(lambda _: self.when_advised(callback))
        else:
            callback()

    def get_accepted(self) -> list[SteeringEntry]:
        return [entry for entry in self.entries if not entry.is_rejected]

    def redact[M: Message](self, messages: Iterable[M], excluded: Sequence[Redactor] = ()) -> list[M]:
        """Mask messages that do not travel through the stream's own `redact` operators."""
        masked = list(messages)
        for redactor in reversed(self.redactors):
            masked = masked if redactor in excluded else redactor.masker.scrub(masked)
        return masked


STEERING_INBOX = ContextKey[SteeringInbox | None]("steering_inbox", None)
"""Set by a subscriber that steers, such as a `RunManager`. The outermost turn removes it."""
