"""Retries a rejected request with less history, so that no stored turn can fail every later one."""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from typing import Unpack

from msgspec.structs import replace
from reactivex import abc
from reactivex.disposable import SerialDisposable, SingleAssignmentDisposable

from reactive_chat.domain import errors
from reactive_chat.domain.estimate import estimate_messages, estimate_text
from reactive_chat.domain.media import Media
from reactive_chat.domain.messages import AssistantMessage, Message
from reactive_chat.domain.options import Options
from reactive_chat.domain.prompt import Prompt, PromptLike
from reactive_chat.domain.response import ChatResponse
from reactive_chat.execution.context_keys import create_run, ensure_run_id
from reactive_chat.execution.metering import is_meter_rejection
from reactive_chat.flux import Flux
from reactive_chat.flux.scheduler import SubscriptionScheduler
from reactive_chat.models.base import ChatModel
from reactive_chat.models.delegating import DelegatingChatModel
from reactive_chat.operators._base import ChunkObserver

_MIN_TRUNCATED_TOKENS = 128
_MAX_UNANSWERED_TOKENS = 2048
_OMITTED_RESULT = "[This result was omitted, because the request failed with it.]"
_OMITTED_MEDIA = "[An attachment was omitted, because the request failed with it.]"

type _Step = Callable[[list[Message], list[Message]], tuple[list[Message], list[Message]]]
"""Changes the earlier turns and the current one."""


class ShrinkingModel(DelegatingChatModel):
    """Serves one run, below its tool loop, so no tool runs twice. Later rounds repeat the steps taken."""

    def __init__(self, earlier: Sequence[Message], current: Sequence[Message], model: ChatModel) -> None:
        super().__init__(model)
        self._earlier, self._current = earlier, current
        self._steps: list[_Step] = []

    def stream(self, prompt: PromptLike, **options: Unpack[Options]) -> Flux[ChatResponse]:
        request = Prompt.of(prompt, **options)
        return create_run(self.identity, request, partial(self._start_run, request))

    def _start_run(
        self, prompt: Prompt, observer: ChunkObserver, scheduler: SubscriptionScheduler
    ) -> abc.DisposableBase:
        scheduler, current = ensure_run_id(scheduler), SerialDisposable()

        def send_request() -> None:
            # Assigned first, because the request may fail synchronously and start the next one.
            current.disposable = request = SingleAssignmentDisposable()
            if not current.is_disposed:
                stream = self.model.stream(self._apply_steps(prompt, self._steps))
                callbacks = observer.on_next, on_error, observer.on_completed
                request.disposable = stream.subscribe(*callbacks, scheduler=scheduler)

        def on_error(error: Exception) -> None:
            if not (step := self._find_next_step(prompt, error)):
                return observer.on_error(error)
            logging.getLogger("reactive_chat").warning(
                "Retrying with less history after %s", type(error).__name__
            )
            self._steps.append(step)
            send_request()

        send_request()
        return current

    def _find_next_step(self, prompt: Prompt, error: Exception) -> _Step | None:
        """The mildest step that may avoid `error` and changes what is sent."""
        partial_response = getattr(error, "partial", None)
        if partial_response and any(g.output and g.output.content for g in partial_response.generations):
            return None
        causes = error.errors if isinstance(error, errors.AllModelsFailedError) else (error,)
        sent, steps = self._apply_steps(prompt, self._steps), list[_Step]()
        if any(
            isinstance(cause, errors.ContextTooLongError) or getattr(cause, "status", 0) == 413
            for cause in causes
        ):
            size = estimate_messages(message for message in sent.messages if message.role != "system")
            steps = [partial(_fit_to_size, size >> shift) for shift in range(1, size.bit_length() + 1)]
        elif all(isinstance(cause, errors.BadRequestError | errors.ConfigurationError) for cause in causes):
            steps = [_omit_unanswered_results, _omit_media, _omit_unanswered_turns]
        elif any(isinstance(cause, errors.RateLimitError) or is_meter_rejection(cause) for cause in causes):
            steps = [_truncate_unanswered_results]
        return next((step for step in steps if self._apply_steps(prompt, [*self._steps, step]) != sent), None)

    def _apply_steps(self, prompt: Prompt, steps: Sequence[_Step]) -> Prompt:
        if not steps:
            return prompt
        start = self._find_current_turn(prompt.messages)
        earlier, current = list(prompt.messages[:start]), list(prompt.messages[start:])
        for step in steps:
            earlier, current = step(earlier, current)
        return Prompt([*earlier, *current], prompt.options)

    def _find_current_turn(self, messages: Sequence[Message]) -> int:
        """The index at which it starts, although an inner advisor may have added or rewritten messages."""
        earlier, current = _get_questions(self._earlier), _get_questions(self._current)
        indexes = [index for index, message in enumerate(messages) if message.role == "user"]
        for position, index in reversed(list(enumerate(indexes))):
            if current and messages[index] is current[0]:
                return index
            if earlier and messages[index] is earlier[-1] and indexes[position + 1 :]:
                return indexes[position + 1]
        count = min(len(earlier), len(indexes) - max(len(current), 1))
        return indexes[count] if count > 0 else 0


def _get_questions(messages: Sequence[Message]) -> list[Message]:
    return [message for message in messages if message.role == "user"]


def _split_turns(messages: list[Message]) -> list[list[Message]]:
    """A system message is an item of its own."""
    turns: list[list[Message]] = []
    for message in messages:
        if message.role in ("system", "user") or not turns or turns[-1][0].role == "system":
            turns.append([])
        turns[-1].append(message)
    return turns


def _fit_to_size(
    max_tokens: int, earlier: list[Message], current: list[Message]
) -> tuple[list[Message], list[Message]]:
    """Truncate the outsized messages, and then drop the oldest turns. The current question is kept whole."""
    limit = max(max_tokens // 2, _MIN_TRUNCATED_TOKENS)
    current = [_truncate(m, limit) if m.role == "tool" else m for m in current]
    free_tokens = capacity = max_tokens - estimate_messages(m for m in current if m.role != "system")
    kept: list[list[Message]] = []
    for turn in reversed(_split_turns(earlier)):
        if turn[0].role != "system":
            turn = [_truncate(message, limit) for message in turn]
            # A turn that could never fit displaces no older one.
            if (size := estimate_messages(turn)) > capacity or (free_tokens := free_tokens - size) < 0:
                continue
        kept.append(turn)
    return [message for turn in reversed(kept) for message in turn], current


def _truncate(message: Message, max_tokens: int) -> Message:
    text = message.text
    if (token_count := estimate_text(text)) <= max_tokens:
        return message
    if isinstance(message, AssistantMessage):  # Without a note, which the model would take for its own words.
        return AssistantMessage([text[: len(text) * max_tokens // token_count], *message.tool_calls])
    note = "\n[The rest was omitted, because it is too long.]"
    length = len(text) * (max_tokens - estimate_text(note) - 1) // token_count
    return replace(message, content=[text[:length] + note, *message.media])


def _map_unanswered_results(change: Callable[[Message], Message], earlier: list[Message]) -> list[Message]:
    """No request has succeeded with a result that has no answer, so it is the likeliest cause."""
    changed, is_unanswered = [], True
    for message in reversed(earlier):
        is_unanswered = message.role == "user" or (is_unanswered and message.role != "assistant")
        changed.append(change(message) if is_unanswered and message.role == "tool" else message)
    return changed[::-1]


def _truncate_unanswered_results(
    earlier: list[Message], current: list[Message]
) -> tuple[list[Message], list[Message]]:
    return _map_unanswered_results(lambda m: _truncate(m, _MAX_UNANSWERED_TOKENS), earlier), current


def _omit_unanswered_results(
    earlier: list[Message], current: list[Message]
) -> tuple[list[Message], list[Message]]:
    return _map_unanswered_results(lambda m: replace(m, content=_OMITTED_RESULT), earlier), current


def _omit_unanswered_turns(
    earlier: list[Message], current: list[Message]
) -> tuple[list[Message], list[Message]]:
    """A question may have been stopped before the provider could reject it."""
    turns = [turn for turn in _split_turns(earlier) if turn[-1].role in ("assistant", "system")]
    return [message for turn in turns for message in turn], current


def _omit_media(earlier: list[Message], current: list[Message]) -> tuple[list[Message], list[Message]]:
    """A URL may have expired, or the conversation may have moved to a model without that media type."""

    def omit(message: Message) -> Message:
        note = [] if isinstance(message, AssistantMessage) else [_OMITTED_MEDIA]
        return replace(message, content=[*(p for p in message.parts if not isinstance(p, Media)), *note])

    return [omit(message) if message.media else message for message in earlier], current
