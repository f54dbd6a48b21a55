"""Removes unchecked text from what repeats an answer: aggregated responses, errors and progress."""

import logging
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec
from msgspec.structs import replace

from reactive_chat.domain.aggregation import join_parts
from reactive_chat.domain.errors import ChatError, MalformedStreamError, OutputError
from reactive_chat.domain.frozen import EMPTY
from reactive_chat.domain.messages import AssistantMessage, ToolMessage, UserMessage
from reactive_chat.domain.meter import RequestProgress
from reactive_chat.domain.response import ChatResponse, Generation
from reactive_chat.operators._guard_text import TEXT_PARTS, list_sentences, split_message

type Verdicts = Mapping[str, bool]
"""By sentence, whether a check has passed it."""

# An error's message counts as a quotation if it has this many consecutive characters of a sentence.
_QUOTATION_LENGTH = 12
_REMOVED_MESSAGE = "guard_output removed this message, which may quote unchecked text, and logged it at INFO"


def iterate_sentences(response: ChatResponse) -> Iterator[str]:
    for message in (*response.messages, *(generation.output for generation in response.generations)):
        if isinstance(message, AssistantMessage):
            yield from (sentence for sentence, _ in list_sentences(message))


def iterate_error_sentences(error: BaseException) -> Iterator[str]:
    for nested in _list_errors(error):
        if isinstance(nested, ChatError) and nested.partial:
            yield from iterate_sentences(nested.partial)
        if isinstance(nested, OutputError):
            yield from (sentence for sentence, _ in list_sentences(AssistantMessage(nested.text)))


def remove_raw(response: ChatResponse) -> ChatResponse:
    """A provider's event may hold the text of later chunks."""
    return replace(response, metadata=replace(response.metadata, raw=None))


def filter_response(response: ChatResponse, verdicts: Verdicts) -> ChatResponse:
    """Cut at the first sentence that has not passed. Metadata may repeat what is cut, and is then dropped."""
    if all(map(verdicts.get, iterate_sentences(response))):
        return remove_raw(response)
    outputs = {g.index: _truncate(g.output or AssistantMessage(), verdicts) for g in response.generations}
    messages: list[AssistantMessage | ToolMessage | UserMessage] = []
    for message in response.messages:
        if isinstance(message, AssistantMessage) and not _has_passed(message, verdicts):
            outputs[0] = _truncate(message, verdicts)
            messages.append(outputs[0])
            break
        messages.append(message)
    generations = [Generation(output, index=index) for index, output in outputs.items()]
    results = [message for message in messages if isinstance(message, ToolMessage)]
    metadata = replace(response.metadata, raw=None, provider_metadata=EMPTY)
    return ChatResponse(generations, metadata, results, messages)


def filter_error(error: Exception, verdicts: Verdicts) -> Exception:
    """Change `error` and the errors in it. One of an unknown class is replaced if it quotes the text."""
    errors = _list_errors(error)
    unchecked = {
        sentence for sentence in (*verdicts, *iterate_error_sentences(error)) if not verdicts.get(sentence)
    }
    quotations = {
        sentence[start : start + _QUOTATION_LENGTH]
        for sentence in unchecked
        for start in range(max(1, len(sentence) - _QUOTATION_LENGTH + 1))
        if len(sentence) >= _QUOTATION_LENGTH // 3
    }

    def is_quoting(nested: BaseException) -> bool:
        # A malformed event is quoted although its text reached no chunk.
        if isinstance(nested, MalformedStreamError) or (unchecked and isinstance(nested, OutputError)):
            return True
        text = f"{nested} {nested!r}"
        return any(quotation in text for quotation in quotations) or any(
            map(is_quoting, _get_members(nested))
        )

    quoting = list(filter(is_quoting, errors))
    replacements: dict[int, Exception] = {}
    for nested in quoting:
        logging.getLogger("reactive_chat").info("guard_output removed an error's message: %s", repr(nested))
        if isinstance(nested, ChatError):
            nested.args = (_REMOVED_MESSAGE,)
        else:
            replacements[id(nested)] = ChatError(f"{type(nested).__name__}: {_REMOVED_MESSAGE}")
    for nested in errors:
        if unchecked or quoting:  # A cause, such as a validation error, may hold the text in any form.
            nested.__cause__ = nested.__context__ = None
        if isinstance(nested, ChatError):
            nested.partial = nested.partial and filter_response(nested.partial, verdicts)
            if members := _get_members(nested):
                vars(nested)["errors"] = tuple([replacements.get(id(member), member) for member in members])
        if isinstance(nested, OutputError) and not _has_passed(AssistantMessage(nested.text), verdicts):
            nested.text = _truncate(AssistantMessage(nested.text), verdicts).text
    return replacements.get(id(error), error)


class GuardedProgress(msgspec.Struct):
    """A request's progress, as operators downstream of a guard see it."""

    _request: RequestProgress
    _verdicts: Verdicts
    _has_unreleased_chunks: Callable[[], bool]

    @property
    def is_run_ended(self) -> bool:
        return self._request.is_run_ended and not self._has_unreleased_chunks()

    def snapshot(self) -> ChatResponse:
        return filter_response(self._request.snapshot(), self._verdicts)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._request, name)


def _has_passed(message: AssistantMessage, verdicts: Verdicts) -> bool:
    return all(verdicts.get(sentence) for sentence, _ in list_sentences(message))


def _truncate(message: AssistantMessage, verdicts: Verdicts) -> AssistantMessage:
    """Keep only the text of the leading sentences that have passed."""
    length = 0
    for sentence, end in list_sentences(message):
        if not verdicts.get(sentence):
            break
        length = end
    parts = split_message(message, length)[0].parts
    return AssistantMessage(join_parts([type(p)(p.text) for p in parts if isinstance(p, TEXT_PARTS)]))


def _get_members(error: BaseException) -> tuple[BaseException, ...]:
    if isinstance(error, BaseExceptionGroup):
        return error.exceptions
    return getattr(error, "errors", ()) if isinstance(error, ChatError) else ()


def _list_errors(error: BaseException) -> list[BaseException]:
    """Return `error`, its members and its causes, recursively."""
    errors = [error]
    for nested in errors:
        for other in (*_get_members(nested), nested.__cause__, nested.__context__):
            if other is not None and not any(other is known for known in errors):
                errors.append(other)
    return errors
