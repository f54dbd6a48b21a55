"""The part of history normalization that concerns the sequence of roles."""

from collections.abc import Callable, Sequence
from itertools import groupby
from operator import attrgetter

import msgspec
from msgspec.structs import replace

from reactive_chat.domain.messages import AssistantMessage, Message, ToolMessage, UserMessage
from reactive_chat.domain.parts import Part, Text
from reactive_chat.providers.history_parts import classify_part
from reactive_chat.providers.history_rules import HistoryRules

PLACEHOLDER_TEXT = "."
"""Inserted where a protocol requires text from the user and the conversation has none."""


def order_roles(messages: list[Message], rules: HistoryRules, *, is_continuation: bool) -> list[Message]:
    """Merge adjacent messages, and insert a placeholder wherever a message is required."""
    if not all(map(attrgetter("content"), messages)):
        messages = _remove_empty_inputs(messages)
    if rules.separates_results:
        messages = _separate_results(messages, rules.separates_results)
    if rules.alternates:
        messages = _merge_runs(messages, rules)
    if messages and type(messages[0]) is AssistantMessage and rules.alternates and not is_continuation:
        messages.insert(0, UserMessage(PLACEHOLDER_TEXT))
    if messages and type(messages[-1]) is AssistantMessage and rules.strict_reply:
        *parts, last = messages[-1].parts
        if type(last) is Text and last.text[-1].isspace():
            messages[-1] = replace(messages[-1], content=[*parts, replace(last, text=last.text.rstrip())])
    return messages


def _remove_empty_inputs(messages: list[Message]) -> list[Message]:
    """Remove empty user messages. A placeholder replaces a run of them, unless it follows a result."""
    kept: list[Message] = []
    for message_type, run in groupby(messages, type):
        if message_type is not UserMessage:
            kept += run
        elif inputs := [message for message in run if message.content]:
            kept += inputs
        elif not kept or type(kept[-1]) is not ToolMessage:
            kept.append(UserMessage(PLACEHOLDER_TEXT))
    return kept


def _separate_results(messages: list[Message], needs_reply: Callable[[Message], bool]) -> list[Message]:
    """Insert a reply between results and a run of user messages, if any of these `needs_reply`."""
    separated: list[Message] = []
    results_end = 0
    for message in messages:
        if type(message) is not UserMessage:
            results_end = len(separated) + 1 if type(message) is ToolMessage else 0
        elif results_end and needs_reply(message):
            separated.insert(results_end, AssistantMessage("OK"))
            results_end = 0
        separated.append(message)
    return separated


def _merge_runs(messages: list[Message], rules: HistoryRules) -> list[Message]:
    """Merge each run of messages with one role, except results."""
    merged: list[Message] = []
    runs: dict[int, list[Message]] = {}  # By index in `merged`.
    run_type = None
    for message in messages:
        if type(message) is not run_type or run_type is ToolMessage:
            run_type = type(message)
            merged.append(message)
            continue
        run = runs.setdefault(len(merged) - 1, [merged[-1]])
        if rules.strict_reply and _is_reasoning_after_text(message, run[-1], rules):
            merged += UserMessage(PLACEHOLDER_TEXT), message
        else:
            run.append(message)
    for index, run in runs.items():
        merged[index] = merge_messages(run, rules)
    return merged


def _is_reasoning_after_text(message: Message, previous: Message, rules: HistoryRules) -> bool:
    if message.role != "assistant" or classify_part(message.parts[0], rules) != "reasoning":
        return False
    return all(type(part) is Text for part in previous.parts)


def merge_messages(messages: Sequence[Message], rules: HistoryRules) -> Message:
    """Merge messages of one role. Each system message contributes exactly one part."""
    first = messages[0]
    if len(messages) == 1:
        return first
    has_several_names = first.role in rules.named_roles and any(m.name != first.name for m in messages)
    parts: list[Part] = []
    separator = ""
    for message in messages:
        prefix = separator + (f"{message.name}: " if has_several_names and message.name else "")
        for part in [Text(message.text)] if message.role == "system" else message.parts:
            if type(part) is Text:
                part = replace(part, text=prefix + part.text)
                prefix, separator = "", rules.separator
            parts.append(part)
    merged = replace(first, content=parts, name=msgspec.UNSET if has_several_names else first.name)
    is_plain_text = all(type(part) is Text and not part.state for part in parts)
    return replace(merged, content=merged.text) if is_plain_text and rules.separator else merged
