"""Meters observe every request that is sent, including retried, hedged and cancelled ones."""

from collections.abc import Awaitable
from enum import StrEnum
from typing import Protocol

import msgspec

from reactive_chat.domain.prompt import Prompt
from reactive_chat.domain.response import ChatResponse, ChatResponseMetadata
from reactive_chat.domain.usage import Usage


class Status(StrEnum):
    """The outcome of a run or a request."""

    COMPLETED = "completed"
    ERROR = "error"
    CANCELLED = "cancelled"


class Ending(msgspec.Struct, frozen=True):
    """The final state of a run or a request.

    Attributes:
        status: Whether it completed, failed or was cancelled.
        response: The aggregated response, which is partial unless it completed.
        usage: The provider's token counts, or an estimate with `estimated` set.
        error: The exception, if it failed.
        outraced: True if the request was cancelled because another model of a `hedge` answered first.
    """

    status: Status
    response: ChatResponse
    usage: Usage
    error: BaseException | None = None
    outraced: bool = False


class Attempt(msgspec.Struct, frozen=True):
    """A request that is about to be sent.

    Attributes:
        prompt: The messages and options to send.
        provider: The provider's name.
        model: The requested model's name.
        run_id: Identifies the subscription.
        request_id: Identifies this request.
        prompt_estimate: The estimated number of prompt tokens.
        retries: The number of earlier attempts of this request.
        is_patient: True if the caller prefers waiting to being rejected, as a batch does.
    """

    prompt: Prompt
    provider: str
    model: str
    run_id: str
    request_id: str
    prompt_estimate: int
    retries: int = 0
    is_patient: bool = False


class RequestProgress(Protocol):
    """A request in flight. A model publishes it to downstream operators before the first chunk.

    A request that buffers its chunks is published again when its first content arrives.
    """

    candidates: int
    is_run_ended: bool

    @property
    def metadata(self) -> ChatResponseMetadata: ...

    @property
    def has_content(self) -> bool: ...

    def snapshot(self) -> ChatResponse:
        """Return the content received so far, as one aggregated response."""

    def get_usage(self) -> Usage:
        """Return the usage so far, including content that was received but not yet delivered."""


class Meter:
    """Hooks that run before and after each request.

    Override either method, as a function or a coroutine, and pass an instance in the `meters` option.
    """

    def before(self, attempt: Attempt) -> int | Awaitable[int | None] | None:
        """Run before a request is sent. Raise an exception to reject the request.

        Args:
            attempt: The request.

        Returns:
            A limit on the output tokens, or None. An awaitable delays the request. So does an Observable
            of one item, which runs on the subscriber's scheduler and therefore supports virtual time.
        """
        return None

    def after(self, attempt: Attempt, ending: Ending) -> Awaitable[None] | None:
        """Run once for each `before` that returned. The run terminates only after this completes.

        Args:
            attempt: The request that was passed to `before`.
            ending: Its outcome and usage.
        """
        return None
