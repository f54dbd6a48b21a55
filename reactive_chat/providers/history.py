"""Normalizes a conversation for its target provider, whichever providers or front ends produced it.

A turn is a run of assistant messages and the messages up to the next run. Its normal form does not depend on
later turns, because prompt caches and thinking signatures require that earlier messages do not change. The
exceptions are a server-side tool call, whose result may be in a later turn, and a late system message where
only the system prompt can contain it.
"""

import re
from collections.abc import Iterable
from hashlib import sha256
from typing import Any, NamedTuple

from msgspec.structs import replace

from reactive_chat.domain.messages import AssistantMessage, Message, ToolMessage, UserMessage
from reactive_chat.domain.parts import ProviderState, ToolCall
from reactive_chat.domain.prompt import Prompt
from reactive_chat.domain.tool_arguments import is_json_object
from reactive_chat.providers.history_fallbacks import convert_tools_to_text, move_media
from reactive_chat.providers.history_parts import (
    ContentCleaner,
    is_blank,
    repair_arguments,
    repair_tool_name,
)
from reactive_chat.providers.history_reader import HistoryReader
from reactive_chat.providers.history_roles import merge_messages, order_roles
from reactive_chat.providers.history_rules import HistoryRules

_MISSING_RESULT = "This call has no result. It may have taken effect."


class Checkpoint(NamedTuple):
    """All that later turns depend on. It is not modified."""

    call_ids: set[str]
    server_call_ids: set[str]


class Normalizer:
    """Converts the messages of `prompt`, once, to a form that satisfies `rules`, for the provider `origin`.

    Each call has a unique id, a valid name and a JSON object as arguments, and is followed by exactly one
    result. A result without a call becomes user text. A system message in an invalid position is appended to
    the system prompt. There is no blank text and no state of another provider.

    Attributes:
        settings: All that the result depends on in the options of `prompt`.
    """

    def __init__(self, prompt: Prompt, origin: str, rules: HistoryRules) -> None:
        self._messages, self._rules = prompt.messages, rules
        self._tool_names = {tool.name for tool in prompt.options.tools or ()}
        self._has_server_history = any(map((prompt.options.extra_body or {}).get, rules.conversation_fields))
        self.settings = self._tool_names, self._has_server_history
        self._match_id = re.compile(rules.call_id).fullmatch
        self._used_ids: set[str] = set()
        self._system: list[Message] = []
        self._output: list[Message] = []
        self._reader = HistoryReader(prompt.messages)
        self._cleaner = ContentCleaner(self._reader, origin, rules)

    def normalize(self, start: int = 0) -> list[Message]:
        """Return the normal form of the messages from index `start`."""
        rules = self._rules
        self._reader.unread += reversed(self._cleaner.to_base_types(self._messages[start:]))
        self._add_messages()
        output = move_media(self._output, rules) if self._cleaner.has_media else self._output
        if rules.tools_as_text:
            output = [convert_tools_to_text(message, rules) for message in output]
        output = order_roles(output, rules, is_continuation=start > 0 or self._has_server_history)
        return [merge_messages(self._system, rules), *output] if self._system else output

    def is_cacheable(self) -> bool:
        """A cache would retain a copy of all media, in base64, and miss a change of a mutable value."""
        return not (self._cleaner.has_media or self._cleaner.has_mutable_value)

    def create_checkpoint(self) -> Checkpoint | None:
        """Return the state after `normalize`, or None if the next reply could change the result."""
        if not self._output or "assistant" in (self._output[-1].role, self._messages[-1].role):
            return None
        is_final = not self._cleaner.has_unanswered_call
        return Checkpoint(self._used_ids, self._cleaner.server_call_ids) if is_final else None

    def resume(self, checkpoint: Checkpoint, start: int) -> list[Message] | None:
        """Normalize the messages from `checkpoint`, at index `start`. Return None if they change others."""
        self._used_ids, self._cleaner.server_call_ids = map(set.copy, checkpoint)
        added = self.normalize(start)
        firsts = *self._messages[start : start + 1], *added[:1]
        return added if all(message.role == "assistant" for message in firsts) else None

    def _add_messages(self) -> None:
        reader, output, clean = self._reader, self._output, self._cleaner.clean
        unread = reader.unread
        inputs_start = None  # The index in `output` after the last reply and its results.
        while unread:
            message = unread.pop()
            if type(message) is AssistantMessage:
                reader.taken.clear()
                if type(content := message.content) is not str:
                    self._add_replies(message)
                elif not is_blank(content):
                    output.append(message)
                inputs_start = len(output)
            elif type(message) is UserMessage:
                output.append(clean(message))
            elif type(message) is ToolMessage:
                unread.append(message)
                self._insert_orphans(inputs_start)
            elif (message := clean(message)).content:
                self._add_system_message(message, is_leading=inputs_start is None)

    def _add_system_message(self, message: Message, *, is_leading: bool) -> None:
        if self._rules.inline_system and not (is_leading and self._rules.alternates):
            return self._output.append(message)
        # As user text, the message would lose its precedence, and a user could forge it.
        self._system.append(message)
        if not is_leading:  # Otherwise the model would continue the previous reply.
            self._output.append(UserMessage(""))

    def _add_replies(self, first: Message) -> None:
        """Append the turn's replies from `first`, and its results."""
        reader = self._reader
        if reader.unread and type(reader.unread[-1]) is AssistantMessage:
            self._add_run(first)
        else:
            self._add_reply(self._cleaner.clean(first))
        if reader.queues is not None:
            self._insert_orphans(len(self._output))

    def _add_run(self, first: Message) -> None:
        run, unread = [first], self._reader.unread
        while unread and type(unread[-1]) is AssistantMessage:
            run.append(unread.pop())
        run = [reply for reply in map(self._cleaner.clean, run) if reply.content]
        queues = self._reader.extract_results()
        for index, reply in enumerate(run):
            if index + 1 < len(run) and any(type(p) is ToolCall and queues.get(p.id) for p in reply.parts):
                # A front end has split one reply into several messages.
                parts = merge_messages(run[index:], self._rules).parts
                return self._add_reply(
                    replace(reply, content=sorted(parts, key=lambda p: type(p) is ToolCall))
                )
            self._add_reply(reply)

    def _add_reply(self, reply: Message) -> None:
        """Append the cleaned `reply`, and then a result for each of its calls."""
        content: Any = reply.content
        output, index = self._output, len(self._output)
        if content:
            output.append(reply)
        if type(content) is str:
            return
        parts = []
        for part in content:
            if type(part) is ToolCall:
                part = self._pair_call(part)
            elif type(part) is ProviderState:
                kind, call_id = self._rules.classify_state(part.data)
                if kind == "client_call" and (result := self._reader.take_result(call_id)):
                    output.append(self._cleaner.clean(result))
            parts.append(part)
        if tuple(parts) != content:
            output[index] = replace(reply, content=parts)

    def _pair_call(self, call: ToolCall) -> ToolCall:
        """Return `call` in a valid form, and append its result."""
        result = self._reader.take_result(call.id) or ToolMessage(_MISSING_RESULT, call.id, is_error=True)
        while call.id in self._used_ids or not self._match_id(call.id):
            call_id = sha256(f"{call.id} {len(self._used_ids)}".encode(errors="replace")).hexdigest()[:9]
            call, result = replace(call, id=call_id), replace(result, tool_call_id=call_id)
        self._used_ids.add(call.id)
        # The provider accepts the name of a tool that the request defines.
        if call.name not in self._tool_names and (name := repair_tool_name(call.name)) != call.name:
            call = replace(call, name=name)
        if result.edited_arguments or not is_json_object(call.arguments):
            call = replace(call, arguments=repair_arguments(result.edited_arguments or call.arguments))
        if result.name != call.name:
            result = replace(result, name=call.name)
        self._output.append(self._cleaner.clean(result))
        return call

    def _insert_orphans(self, index: int | None) -> None:
        """Insert the turn's results without a call at `index`, which is None before the first reply."""
        answers_server = index is None and self._has_server_history
        orphans: Iterable[Message] = map(
            self._cleaner.clean, self._reader.take_orphans(keeps_duplicates=answers_server)
        )
        if not answers_server:
            orphans = [convert_tools_to_text(orphan, self._rules) for orphan in orphans]
        self._output[index : index or 0] = orphans
