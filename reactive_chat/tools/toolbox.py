"""A request's tools, and the settings with which the loop runs them."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Protocol

import msgspec
from msgspec import UNSET, UnsetType
from msgspec.structs import replace

from reactive_chat._internal.validation import check_count
from reactive_chat.domain.errors import ConfigurationError
from reactive_chat.domain.frozen import EMPTY
from reactive_chat.domain.messages import AssistantMessage, Message, ToolMessage
from reactive_chat.domain.options import ToolSpec
from reactive_chat.domain.parts import ToolCall
from reactive_chat.execution.turn import RoundHook
from reactive_chat.operators._redact import Redactor
from reactive_chat.tools.approval import Decision
from reactive_chat.tools.base import Tool, ToolHook


class ToolRound(msgspec.Struct, frozen=True, eq=False):
    """`request_id` is None for a round that an earlier run paused. `redactors` are those downstream."""

    message: AssistantMessage
    request_id: str | None
    redactors: tuple[Redactor, ...]
    edited_arguments: Mapping[str, str | UnsetType]
    """By call id."""

    def annotate_result(self, result: ToolMessage) -> ToolMessage:
        edited = self.edited_arguments.get(result.tool_call_id)
        return replace(result, edited_arguments=edited) if edited else result


class ToolLog(Protocol):
    """Keeps each call and its result, so that no downstream operator can lose them."""

    async def record(
        self, round: ToolRound, call: ToolCall, proceed: Callable[[], Awaitable[ToolMessage]]
    ) -> ToolMessage:
        """Wraps each call, outside all hooks."""

    def flush(self) -> Future[None]:
        """Write the last round's results. The next request waits for that."""


class Toolbox(msgspec.Struct, frozen=True):
    tools: tuple[Tool, ...] = ()
    run: bool = True
    parallel: bool = True
    max_rounds: int = 20
    hooks: tuple[ToolHook, ...] = ()
    round_hooks: tuple[RoundHook, ...] = ()
    log: ToolLog | None = None
    decisions: Mapping[str, Decision] = EMPTY
    """By the id of a pending call."""
    paused_message: AssistantMessage | None = None
    """The message with the pending calls, from before any advisor could rewrite the history."""

    def __post_init__(self) -> None:
        check_count("max_rounds", self.max_rounds, 0)

    def with_paused_message(self, history: Sequence[Message]) -> Toolbox:
        if not self.decisions:
            return self
        message = next((m for m in reversed(history) if isinstance(m, AssistantMessage)), None)
        return replace(self, paused_message=message)

    def describe_decisions(self) -> list[ToolMessage]:
        """Each denial and edit, as a message for the key of a checkpoint."""
        calls = self.paused_message.tool_calls if self.paused_message else ()
        edits = {c.id: d.get_edited_arguments(c) for c in calls if (d := self.decisions.get(c.id))}
        return [
            ToolMessage(decision.denial_reason or "", id, edited_arguments=edits.get(id, UNSET))
            for id, decision in self.decisions.items()
            if decision.denial_reason is not None or edits.get(id)
        ]


def check_unique_names(specs: Sequence[ToolSpec]) -> None:
    names = [spec.name for spec in specs]
    if len(set(names)) < len(names):
        raise ConfigurationError(f"Two tools are named {max(names, key=names.count)!r}")
