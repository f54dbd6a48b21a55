"""A scripted chat model for tests."""

import re
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from threading import Lock
from typing import Any, Unpack

from msgspec.structs import replace

from reactive_chat._internal.ids import generate_id
from reactive_chat.domain.errors import ConfigurationError
from reactive_chat.domain.failure import copy_error
from reactive_chat.domain.messages import AssistantMessage
from reactive_chat.domain.options import Options
from reactive_chat.domain.parts import Part
from reactive_chat.domain.prompt import Prompt
from reactive_chat.domain.response import (
    ChatResponse,
    ChatResponseMetadata,
    FinishReason,
    Generation,
    build_finish,
)
from reactive_chat.domain.usage import Usage
from reactive_chat.execution.exchange import Exchange
from reactive_chat.execution.object_digest import digest_object
from reactive_chat.models.request_model import RequestModel
from reactive_chat.testing.playback import Playback, ScriptEvent

type Step = str | Part | ChatResponse | Usage | float | timedelta | Exception | type[Exception]
type Reply = Step | Iterable[Step] | Callable[[Prompt], Reply]

_WORD_PATTERN = re.compile(r"\s*\S+|\s+")
_SCRIPT_ONLY_TYPES = FinishReason | Usage | int | float | timedelta
_lock = Lock()


class FakeChatModel(RequestModel):
    """A model that returns scripted replies in order, one per request, and then repeats the last.

    Args:
        *replies: Each is a `str` (streamed word by word), an exception, a `ToolCall`, a `ChatResponse`, a
            function from the `Prompt` to a reply, or a script. A script is a tuple of text deltas, other
            parts, a `Usage`, delays in seconds, a `FinishReason` and an exception.
        delay: Seconds to wait before each content chunk. Each such chunk counts as one token.
        provider: The provider name in response metadata.
        name: The model name in response metadata.
        retries: The maximum number of retries. Each retry consumes the next reply.
        **options: Default request options.

    Attributes:
        prompts: The prompt of each request so far, including retries.

    Raises:
        ConfigurationError: There is no reply, or a reply or `delay` is invalid.

    Example:
        model = FakeChatModel("Hello there", ("Par", 0.5, "tial", OverloadedError("Busy")))
    """

    def __init__(
        self,
        *replies: Reply | list[Reply],
        delay: float = 0,
        provider: str = "fake",
        name: str = "fake",
        retries: int = 0,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(provider, name, frozenset(Options.__annotations__), retries, options)
        reply_list: Any = replies
        is_single_list = len(reply_list) == 1 and isinstance(reply_list[0], list)
        if is_single_list and not any(isinstance(item, _SCRIPT_ONLY_TYPES) for item in reply_list[0]):
            reply_list = reply_list[0]
        if not reply_list:
            raise ConfigurationError("FakeChatModel requires at least one reply, as in FakeChatModel('Hi')")
        self._replies = [_normalize_reply(reply) for reply in reply_list]
        self._delay = _to_seconds(delay)
        self._request_count = 0
        self._id = generate_id("fake")
        self.prompts: list[Prompt] = []

    def __repr__(self) -> str:
        return f"<FakeChatModel {self.provider}:{self.name}>"

    def identity(self) -> object:
        return [super().identity(), list(map(self._describe_reply, self._replies))]

    def get_cache_scope(self) -> list[object]:
        """Two lambdas have the same name. A function with a closure is shared with no other instance."""
        functions = filter(callable, self._replies)
        return [self._id if getattr(f, "__closure__", True) else digest_object(f) for f in functions]

    def _describe_reply(self, reply: Any) -> object:
        if callable(reply):
            return f"{reply.__module__}.{getattr(reply, '__qualname__', self._id)}"
        return [step.to_dict() if hasattr(step, "to_dict") else repr(step) for step in reply]

    def perform(self, exchange: Exchange) -> None:
        with _lock:
            reply = self._replies[min(self._request_count, len(self._replies) - 1)]
            self._request_count += 1
            self.prompts.append(exchange.prompt)
        Playback(exchange, self._generate_events(reply, exchange))

    def _generate_events(self, reply: Any, exchange: Exchange) -> Iterator[ScriptEvent]:
        token_count, has_usage, finished = 0, False, set[int]()
        reason, candidates = FinishReason.STOP, set[int]()
        for event in map(_to_event, _expand_reply(reply, exchange.prompt)):
            if isinstance(event, Exception):
                raise copy_error(event)
            if isinstance(event, ChatResponse):
                if any(g.output and g.output.content for g in event.generations):
                    if token_count == exchange.prompt.options.max_tokens:
                        reason, finished = FinishReason.LENGTH, set()
                        break
                    token_count += 1
                    yield self._delay
                has_usage |= event.metadata.usage is not None
                candidates.update(g.index for g in event.generations)
                finished.update(g.index for g in event.generations if g.metadata.finish_reason)
            yield event
        for index in (candidates or {0}) - finished:
            exchange.out.finish(reason, reason.value, index)
        if not has_usage:
            exchange.out.usage(Usage(exchange.out.metadata.prompt_estimate, token_count))


def _is_function(reply: object) -> bool:
    return callable(reply) and not isinstance(reply, type)


def _normalize_reply(reply: Any) -> Any:
    """Convert `reply` to a reusable form, so that an invalid step raises when the model is created."""
    if _is_function(reply):
        return reply
    if isinstance(reply, Iterator):
        raise ConfigurationError("A reply cannot be a single-use iterator. Pass a function that returns one")
    return tuple(map(_to_event, _expand_reply(reply, None)))


def _expand_reply(reply: Any, prompt: Prompt | None) -> Iterable[Any]:
    while _is_function(reply):
        reply = reply(prompt)
    if isinstance(reply, str) and not isinstance(reply, FinishReason):
        return _WORD_PATTERN.findall(reply)
    if isinstance(reply, ChatResponse) and len(reply.generations) == 1:
        generation = reply.generations[0]
        if generation.output and isinstance(generation.output.content, str) and not generation.index:
            first_chunk = ChatResponse((), replace(reply.metadata, usage=None))
            last_chunk = ChatResponse((replace(generation, output=AssistantMessage()),), reply.metadata)
            return [first_chunk, *_WORD_PATTERN.findall(generation.output.content), last_chunk]
    return reply if isinstance(reply, list | tuple | Iterator) else (reply,)


def _to_event(step: Any) -> ScriptEvent | Exception:
    if isinstance(step, ChatResponse | Exception):
        return step
    if isinstance(step, type) and issubclass(step, Exception):
        return step("A scripted failure")
    if isinstance(step, FinishReason):
        return ChatResponse((build_finish(step, step.value),))
    if isinstance(step, Usage):
        return ChatResponse((), ChatResponseMetadata(usage=step))
    if isinstance(step, str | Part | AssistantMessage):
        message = step if isinstance(step, AssistantMessage) else AssistantMessage(step)  # type: ignore[arg-type]
        return ChatResponse((Generation(message),))
    if isinstance(step, int | float | timedelta):
        return _to_seconds(step)
    expected = "a str, Part, ChatResponse, Usage, delay, FinishReason or exception"
    raise ConfigurationError(f"A script step must be {expected}, got {type(step).__name__}")


def _to_seconds(delay: float | timedelta) -> float:
    seconds = delay.total_seconds() if isinstance(delay, timedelta) else delay
    if not (isinstance(seconds, int | float) and seconds >= 0):
        raise ConfigurationError(f"A delay must be a non-negative number of seconds, got {delay!r}")
    return float(seconds)
