"""Keeps secrets out of everything that a stream delivers."""

import re
from collections import defaultdict
from functools import partial
from traceback import format_exception, format_exception_only
from typing import Any

from msgspec.structs import replace
from reactivex import abc
from reactivex.subject import Subject

from reactive_chat.domain.errors import ChatError
from reactive_chat.domain.frozen import EMPTY
from reactive_chat.domain.messages import AssistantMessage
from reactive_chat.domain.parts import Part, Reasoning, Refusal, Text, ToolCall, ToolCallDelta
from reactive_chat.domain.reset import rewrite_reset
from reactive_chat.domain.response import DELTA_METADATA, ChatResponse, Generation
from reactive_chat.flux.context import ContextKey, ambient_interceptor
from reactive_chat.flux.delivery import pop_all
from reactive_chat.flux.observer import CallbackObserver, Observer, ignore_signal
from reactive_chat.flux.operators.base import Operator, create_operator
from reactive_chat.flux.runtime.executors import SerialExecutor
from reactive_chat.flux.scheduler import SubscriptionScheduler
from reactive_chat.operators._base import ChunkObserver, ChunkSource
from reactive_chat.operators._masked_calls import mark_masked_calls
from reactive_chat.operators._masked_events import ChunkMasker, EventMasker, mask_stored_events
from reactive_chat.operators._masks import ArgumentsMask, LogprobsMask, TextMask
from reactive_chat.operators._rewrite import rewrite_response, subscribe_rewriting
from reactive_chat.operators._secrets import SecretMasker


def _create_arguments_mask(secrets: SecretMasker) -> ArgumentsMask:
    return ArgumentsMask(secrets.create_matcher(), secrets.mask)


class _CandidateRedactor:
    """Searches each kind of text, and each call's arguments, across the other parts between its deltas."""

    def __init__(self, secrets: SecretMasker) -> None:
        self._secrets = secrets
        kinds = Reasoning, Text, Refusal
        self._texts = {kind: TextMask(secrets.create_matcher(), secrets.mask, kind) for kind in kinds}
        self._text = self._texts[Text]
        self._is_reasoning = False
        self._calls = defaultdict[int, ArgumentsMask](partial(_create_arguments_mask, secrets))
        self._index_by_call_id: dict[str, int] = {}
        self._logprobs: LogprobsMask | None = None

    @property
    def withheld_length(self) -> int:
        return len(self._text.matcher.pending_text) - self._text.emitted_length

    def rewrite(self, generation: Generation, is_last: bool, is_interrupted: bool) -> Generation:
        output, metadata, text = generation.output or AssistantMessage(), generation.metadata, self._text
        content: Any = output.content
        if type(content) is str and not (is_last or text.states or text.emitted_length or self._is_reasoning):
            pieces = text.matcher.feed(content)
            content = pieces[0] if len(pieces) == 1 else "".join([p.text for p in text.build_parts(pieces)])  # type: ignore[union-attr]
        elif (parts := self._rewrite_parts(output.parts, is_last, is_interrupted)) != output.parts:
            is_plain = all(type(part) is Text and not part.state for part in parts)
            content = AssistantMessage(parts).text if is_plain else parts
        if content is not output.content or output.properties is not EMPTY:
            output = AssistantMessage(content, output.properties and self._secrets.scrub(output.properties))
        if metadata is not DELTA_METADATA or is_last:
            if metadata.logprobs or self._logprobs:
                self._logprobs = self._logprobs or LogprobsMask(self._secrets.create_matcher())
                kept = self._logprobs.feed(metadata.logprobs, is_last, is_interrupted)
                # A token's alternatives may also hold a secret.
                clean_entries = [entry for entry in kept if self._secrets.scrub(entry) is entry]
                metadata = replace(metadata, logprobs=clean_entries)
            metadata = self._secrets.scrub(metadata)
        if output is generation.output and metadata is generation.metadata:
            return generation
        return Generation(output, metadata, generation.index)

    def _rewrite_parts(
        self, parts: tuple[Part, ...], is_last: bool, is_interrupted: bool
    ) -> tuple[Part, ...]:
        rewritten: list[Part] = []
        scrub = self._secrets.scrub
        # In the last delta, withheld text is emitted with the last part of its kind, or else first.
        kinds = [next((kind for kind in self._texts if isinstance(part, kind)), None) for part in parts]
        last_positions = {kind: position for position, kind in enumerate(kinds)} if is_last else EMPTY
        for kind, mask in self._texts.items() if is_last else ():
            if kind not in last_positions:
                rewritten += mask.feed("", None, True, is_interrupted)
        for position, part in enumerate(parts):
            if self._is_reasoning and not isinstance(part, Reasoning):
                rewritten += self._texts[Reasoning].emit_buffered_suffix()
            self._is_reasoning = isinstance(part, Reasoning)
            if self._text.matcher.pending_text and isinstance(part, (ToolCall, ToolCallDelta)):
                rewritten += self._text.emit_buffered_suffix()
            if isinstance(part, (Text, Reasoning, Refusal)):
                is_final = is_last and last_positions[kinds[position]] == position  # type: ignore[index]
                mask, state = self._texts[kinds[position]], part.state and scrub(part.state)  # type: ignore[index]
                rewritten += mask.feed(part.text, state, is_final, is_final and is_interrupted)
            elif isinstance(part, ToolCallDelta):
                if part.id or part.name:
                    self._index_by_call_id[part.id] = part.index
                    part = replace(part, id=scrub(part.id), name=scrub(part.name))
                arguments = self._calls[part.index].feed(part.arguments, False, False)
                rewritten.append(part if arguments == part.arguments else replace(part, arguments=arguments))
            elif isinstance(part, ToolCall):
                rewritten += self._flush_call(self._index_by_call_id.pop(part.id, -1), False)
                arguments = _create_arguments_mask(self._secrets).feed(part.arguments, True, False)
                rewritten.append(replace(scrub(replace(part, arguments="")), arguments=arguments))
            elif scrubbed := scrub(part):
                rewritten.append(scrubbed)
        for index in list(self._calls) if is_last else ():
            rewritten += self._flush_call(index, is_interrupted)
        return tuple(rewritten)

    def _flush_call(self, index: int, is_interrupted: bool) -> list[Part]:
        call = self._calls.pop(index, None)
        held = call and call.feed("", True, is_interrupted)
        return [ToolCallDelta(index, arguments=held)] if held else []


class Redactor:
    """One subscription's `redact`. Checkpoints and memory use it to mask what they store."""

    def __init__(self, secrets: SecretMasker) -> None:
        self.masker = secrets
        self._last_metadata = self._last_masked_metadata = ChatResponse().metadata

    def create_rewriter(self) -> _CandidateRedactor:
        return _CandidateRedactor(self.masker)

    def redact_envelope(self, chunk: ChatResponse) -> ChatResponse:
        """Mask what is outside the candidates: metadata and tool results."""
        scrub, metadata = self.masker.scrub, chunk.metadata
        if metadata is not self._last_metadata:
            # A raw event holds a secret's fragments in the provider's own format, so it is always dropped.
            without_raw = metadata if metadata.raw is None else replace(metadata, raw=None)
            is_clean = without_raw == self._last_masked_metadata
            self._last_metadata = metadata
            self._last_masked_metadata = without_raw if is_clean else scrub(without_raw)
        if self._last_masked_metadata is not metadata or chunk.tool_results or chunk.messages:
            messages = tuple([m if isinstance(m, AssistantMessage) else scrub(m) for m in chunk.messages])
            tool_results = scrub(chunk.tool_results)
            metadata = self._last_masked_metadata
            chunk = replace(chunk, metadata=metadata, tool_results=tool_results, messages=messages)
        if chunk._steering:
            chunk = replace(chunk, _steering=scrub(chunk._steering))
        return mark_masked_calls(chunk)

    def subscribe(
        self, source: ChunkSource, observer: Observer[ChatResponse], scheduler: SubscriptionScheduler
    ) -> abc.DisposableBase:
        events = EventMasker(self.masker, self._create_chunk_masker)

        def emit(chunk: ChatResponse) -> None:
            if chunk._tool_events or chunk.tool_results or not chunk.generations:
                for masked in events.mask(self.redact_envelope(chunk)):
                    observer.on_next(masked)
            else:
                observer.on_next(self.redact_envelope(chunk))

        return subscribe_rewriting(self.create_rewriter, self.redact_error, source, observer, scheduler, emit)

    def _create_chunk_masker(self) -> ChunkMasker:
        source, output = Subject[ChatResponse](), list[ChatResponse]()
        observer = CallbackObserver(output.append, ignore_signal, ignore_signal)
        Redactor(self.masker).subscribe(source, observer, SubscriptionScheduler(SerialExecutor()))

        def mask_chunk(chunk: ChatResponse | None) -> list[ChatResponse]:
            source.on_completed() if chunk is None else source.on_next(chunk)
            return list(pop_all(output))

        return mask_chunk

    def redact_response(self, response: ChatResponse, is_interrupted: bool = False) -> ChatResponse:
        rewritten = rewrite_response(response, self.create_rewriter, is_interrupted)
        return Redactor(self.masker).redact_envelope(rewritten)

    def redact_chunks(self, chunks: list[ChatResponse]) -> list[ChatResponse]:
        """Mask all that arrived of one request, keeping the number of chunks."""
        rewriters = defaultdict[int, _CandidateRedactor](self.create_rewriter)

        def mask(generation: Generation) -> Generation:
            is_last = generation is last_generations.get(generation.index)
            is_interrupted = is_last and not generation.metadata.finish_reason
            return rewriters[generation.index].rewrite(generation, is_last, is_interrupted)

        chunks = [rewrite_reset(c, self.redact_error) if c.is_reset else c for c in chunks]
        last_generations = {g.index: g for chunk in chunks if not chunk.is_reset for g in chunk.generations}
        chunks = [
            self.redact_envelope(replace(c, generations=tuple(map(mask, c.generations)))) for c in chunks
        ]
        return mask_stored_events(chunks, self.masker)

    def redact_error(self, error: Exception) -> Exception:
        scrub = self.masker.scrub

        def has_secret(lines: list[str]) -> bool:
            return scrub(lines) is not lines

        for cause in (error.__cause__, error.__context__):
            if cause and (getattr(cause, "partial", None) or has_secret(format_exception(cause))):
                error.__cause__ = error.__context__ = None
        error.args = scrub(error.args)
        for name, value in vars(error).items():
            if isinstance(value, ChatResponse):
                value = self.redact_response(value, is_interrupted=True)
            elif name == "errors" and isinstance(value, tuple):
                value = tuple(map(self.redact_error, value))
            elif not isinstance(value, (int, float)):
                value = scrub(value)
            vars(error)[name] = value
        if not isinstance(error, ChatError) and has_secret([*format_exception_only(error), repr(error)]):
            return ChatError(scrub(f"{type(error).__name__}: {error}"))
        return error


REDACTORS = ContextKey[tuple[Redactor, ...]]("redactors", ())
"""Each downstream `redact`, the nearest last."""


def redact(
    *secrets: str | re.Pattern[str], replacement: str = "[REDACTED]"
) -> Operator[ChatResponse, ChatResponse]:
    """Mask secrets in every part of each chunk, in errors, and in a batch's checkpoint.

    --"Use hun"--"ter2 now"--------stop--|
    --"Use "-----"[REDACTED] now"--stop--|

    Args:
        *secrets: Literal strings, and compiled patterns of bounded length.
        replacement: The text that replaces each secret.

    Returns:
        An operator on chunks.

    Raises:
        ConfigurationError: If no secret is given, or a pattern is unbounded or can match empty text.
    """
    compiled = SecretMasker(secrets, replacement)
    if row := ambient_interceptor.get():  # Created by a batch's row, perhaps for a step that runs later.
        row.add_masker(compiled)

    def subscribe(
        source: ChunkSource, observer: ChunkObserver, scheduler: SubscriptionScheduler
    ) -> abc.DisposableBase:
        if interceptor := scheduler.context.get_interceptor():
            interceptor.add_masker(compiled)
        redactor = Redactor(compiled)
        return redactor.subscribe(source, observer, scheduler.with_appended(REDACTORS, redactor))

    return create_operator(subscribe)
