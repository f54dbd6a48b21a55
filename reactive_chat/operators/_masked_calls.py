"""Keeps the original arguments of calls that await approval, in case a mask changes the stored ones.

The originals may hold secrets, so they stay in this process. A message with a changed call is marked in
its `properties`, which are stored with it.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence

from msgspec import UNSET
from msgspec.structs import replace

from reactive_chat.domain.errors import ConfigurationError
from reactive_chat.domain.messages import AssistantMessage, Message
from reactive_chat.domain.parts import ToolCall
from reactive_chat.domain.response import ChatResponse

MAX_PENDING_CALLS = 16_384
_MASKED_CALLS = "masked_calls"
# By request id and call id. Each operation on it is atomic.
_original_arguments: OrderedDict[tuple[str | None, str], str] = OrderedDict()
# By call id and masked arguments, for a message that was rebuilt without its mark. The value is a request id.
_masked_calls: OrderedDict[tuple[str, str], str | None] = OrderedDict()


def register_pending_calls(
    is_pending: Callable[[ToolCall], bool], binding_prefix: str, chunk: ChatResponse
) -> ChatResponse:
    """Keep the arguments of the chunk's pending calls, and bind those calls to its request."""
    output, request_id = chunk.result and chunk.result.output, chunk.metadata.request_id
    if not output or type(output.content) is str or not any(map(is_pending, output.tool_calls)):
        return chunk
    parts = list(output.parts)
    for index, part in enumerate(parts):
        if isinstance(part, ToolCall) and is_pending(part):
            _remember(_original_arguments, (request_id, part.id), part.arguments)
            parts[index] = replace(part, binding=binding_prefix + request_id if request_id else UNSET)
    first = replace(chunk.generations[0], output=replace(output, content=parts))
    return replace(chunk, generations=(first, *chunk.generations[1:]))


def mark_masked_message[M](message: M, request_id: str | None) -> M:
    """Mark the pending calls of `message` whose arguments differ from those that the model sent."""
    if not isinstance(message, AssistantMessage):
        return message
    masked = {}
    for call in message.tool_calls:
        if _original_arguments.get((request_id, call.id), call.arguments) != call.arguments:
            masked[call.id] = request_id
            _remember(_masked_calls, (call.id, call.arguments), request_id)
    return replace(message, properties={**message.properties, _MASKED_CALLS: masked}) if masked else message


def mark_masked_calls(chunk: ChatResponse) -> ChatResponse:
    if not (_original_arguments and (chunk.messages or chunk.is_finishing)):
        return chunk
    request_id = chunk.metadata.request_id
    generations = [replace(g, output=mark_masked_message(g.output, request_id)) for g in chunk.generations]
    messages = [mark_masked_message(message, request_id) for message in chunk.messages]
    return replace(chunk, generations=generations, messages=messages)


def remove_marks(messages: Sequence[Message]) -> list[Message]:
    """Marks and bindings have random ids, which would change the key of a recording or checkpoint."""
    return [_remove_marks(m) if isinstance(m, AssistantMessage) and m.tool_calls else m for m in messages]


def _remove_marks(message: AssistantMessage) -> AssistantMessage:
    if _MASKED_CALLS not in message.properties and not any(call.binding for call in message.tool_calls):
        return message
    parts = [replace(part, binding=UNSET) if isinstance(part, ToolCall) else part for part in message.parts]
    return AssistantMessage(parts, {k: v for k, v in message.properties.items() if k != _MASKED_CALLS})


def find_masked_arguments(call_id: str, request_id: str) -> list[str]:
    """The masked forms of a call's arguments that this process has produced."""
    entries = _masked_calls.copy().items()
    return [text for (id, text), request in entries if id == call_id and request_id in (request, "")]


def restore_call(message: AssistantMessage, call: ToolCall) -> ToolCall:
    """`call`, which is one of `message`'s, with the arguments that the model sent."""
    masked = message.properties.get(_MASKED_CALLS, {})
    if call.id not in masked and (call.id, call.arguments) not in _masked_calls:
        return call
    if (arguments := _original_arguments.get((masked.get(call.id), call.id))) is None:
        raise ConfigurationError(
            f"Call {call.id!r} to tool {call.name!r} was not run: its stored arguments are masked, and the "
            "originals are not available. Deny the call, so that the model can repeat it"
        )
    return replace(call, arguments=arguments)


def _remember[K, V](table: OrderedDict[K, V], key: K, value: V) -> None:
    table[key] = value
    if len(table) > MAX_PENDING_CALLS:
        table.popitem(last=False)
