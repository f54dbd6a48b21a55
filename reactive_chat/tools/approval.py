"""Matches the application's decisions to the pending calls that they were made for."""

from collections.abc import Iterable, Sequence

import msgspec
from msgspec import UNSET, UnsetType
from msgspec.structs import replace

from reactive_chat.domain.errors import ConfigurationError
from reactive_chat.domain.messages import AssistantMessage, Message
from reactive_chat.domain.parts import ToolCall
from reactive_chat.domain.tool_rounds import hash_arguments, split_binding
from reactive_chat.operators._masked_calls import find_masked_arguments, restore_call
from reactive_chat.tools.masked_edits import normalize_arguments, restore_masked_values

DENIAL = "The user did not allow this call."
"""The default reason of a denial. A front end recognizes a denied call by it."""


class Decision(msgspec.Struct, frozen=True):
    """`call` has no name if only its id was given. `denial_reason` is None for an approval."""

    call: ToolCall
    denial_reason: str | None = None
    arguments: str | UnsetType = UNSET

    def check_matches(self, pending: ToolCall | None, earlier: Iterable[Message]) -> None:
        """Raise unless this is about `pending`. `earlier` is read only if either call has no binding."""
        call, (request_id, arguments_hash) = self.call, split_binding(self.call)
        if pending is None:
            raise ConfigurationError(f"No call with the id {call.id!r} is waiting for a decision")
        pending_request_id = split_binding(pending)[0]
        if call.name not in ("", pending.name):
            is_stale = True
        elif request_id and pending_request_id:
            is_stale = request_id != pending_request_id
        else:
            is_same = bool(call.name) and _has_arguments(call, _get_known_arguments(pending))
            reused = [
                c for m in earlier if isinstance(m, AssistantMessage) for c in m.tool_calls if c.id == call.id
            ]
            if reused and (not is_same or _has_arguments(call, [c.arguments for c in reused])):
                raise ConfigurationError(
                    f"The decision on call {call.id!r} is ambiguous, since an earlier call had the same id. "
                    "Nothing ran. Pass the ToolCall from pending_calls, or one restored from its JSON"
                )
            is_stale = not is_same and arguments_hash == hash_arguments(call)
        if is_stale:
            raise ConfigurationError(
                f"The decision on call {call.id!r} is stale: a different call has that id. Nothing ran"
            )

    def get_edited_arguments(self, pending: ToolCall) -> str | UnsetType:
        """The arguments that the approver passed, or set on the call after receiving it."""
        call, arguments_hash = self.call, split_binding(self.call)[1]
        if self.denial_reason is not None or self.arguments or not call.name:
            return self.arguments
        if arguments_hash == hash_arguments(call) or _has_arguments(call, _get_known_arguments(pending)):
            return UNSET
        return call.arguments or "{}"

    def build_approved_call(self, message: AssistantMessage, pending: ToolCall) -> ToolCall:
        """The call to run. An argument that an edit leaves as shown, perhaps masked, is the model's."""
        call, edited = restore_call(message, pending), self.get_edited_arguments(pending)
        if not edited:
            return call
        shown = [*_get_known_arguments(pending), *([self.call.arguments] if self.arguments else [])]
        return replace(call, arguments=restore_masked_values(call, edited, shown))


def _get_known_arguments(pending: ToolCall) -> list[str]:
    return [pending.arguments, *find_masked_arguments(pending.id, split_binding(pending)[0])]


def _has_arguments(call: ToolCall, candidates: Sequence[str]) -> bool:
    """A front end may have parsed and encoded them again."""
    return normalize_arguments(call.arguments) in map(normalize_arguments, candidates)
