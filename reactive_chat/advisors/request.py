"""The request that advisors receive and pass on."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, Unpack

import msgspec
from msgspec.structs import force_setattr, replace

from reactive_chat.domain.frozen import EMPTY, FrozenDict
from reactive_chat.domain.messages import Message, SystemMessage, UserMessage
from reactive_chat.domain.options import ChatOptions, Options
from reactive_chat.domain.prompt import MessageLike, Prompt, as_messages
from reactive_chat.execution.steering import SteeringEntry, SteeringInbox
from reactive_chat.execution.turn import RoundHook
from reactive_chat.models.base import ChatModel
from reactive_chat.tools.base import ToolHook
from reactive_chat.tools.toolbox import Toolbox


class ChatRequest(msgspec.Struct, frozen=True):
    """An immutable request, as advisors see it. Each `with_` method returns a changed copy.

    Attributes:
        prompt: The messages and options.
        context: Values for advisors and tools. They are never sent, and may be any object.
        toolbox: The tools, and the settings of the tool loop.
        wrap_model: Applied to the model below the tool loop, so that the wrapper sees each round's request.
        steering: Internal: the turn's inbox, or the steering message that this request carries.
    """

    prompt: Prompt
    context: Mapping[str, Any] = EMPTY
    toolbox: Toolbox = Toolbox()
    wrap_model: Callable[[ChatModel], ChatModel] | None = None
    steering: SteeringInbox | SteeringEntry | None = None

    def __post_init__(self) -> None:
        if type(self.context) is not FrozenDict:
            force_setattr(self, "context", FrozenDict(self.context))

    @property
    def messages(self) -> Sequence[Message]:
        """The prompt's messages."""
        return self.prompt.messages

    @property
    def options(self) -> ChatOptions:
        """The prompt's options."""
        return self.prompt.options

    @property
    def user_text(self) -> str:
        """The text of the last user message."""
        return next((m.text for m in reversed(self.messages) if isinstance(m, UserMessage)), "")

    @property
    def is_steering(self) -> bool:
        """True if this request only carries a steering message. `next` takes it, and emits nothing."""
        return isinstance(self.steering, SteeringEntry)

    def with_messages(self, messages: Sequence[MessageLike]) -> Self:
        """Return a copy with `messages` instead of the current ones."""
        return replace(self, prompt=Prompt(as_messages(messages), self.options))

    def with_system(self, text: str) -> Self:
        """Return a copy with a system message of `text`, after the leading system messages."""
        messages = self.messages
        index = next((i for i, message in enumerate(messages) if message.role != "system"), len(messages))
        return self.with_messages([*messages[:index], SystemMessage(text), *messages[index:]])

    def with_options(self, **options: Unpack[Options]) -> Self:
        """Return a copy with `options` overridden. `meters` are added to the existing ones."""
        return replace(self, prompt=Prompt.of(self.prompt, **options))

    def with_context(self, **context: Any) -> Self:
        """Return a copy with `context` values added, for inner advisors and tools."""
        return replace(self, context=FrozenDict(self.context, **context))

    def with_tool_hook(self, hook: ToolHook) -> Self:
        """Return a copy in which `hook(call, proceed)` wraps each tool call, inside the existing hooks."""
        return replace(self, toolbox=replace(self.toolbox, hooks=(*self.toolbox.hooks, hook)))

    def with_round_hook(self, hook: RoundHook) -> Self:
        """Return a copy in which `hook` may change each request that follows tool results or steering.

        Args:
            hook: A function, plain or async, from the `Prompt` with the whole conversation to the `Prompt`
                to send. It runs after the existing hooks. Its change applies to one request: later rounds
                start from the unchanged conversation, and memory does not store it.
        """
        return replace(self, toolbox=replace(self.toolbox, round_hooks=(*self.toolbox.round_hooks, hook)))

    def __repr__(self) -> str:
        return f"ChatRequest({self.prompt!r}, context keys={list(self.context)})"
