"""Converts one request's deltas into chunks that satisfy the stream contract."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from operator import is_
from typing import TYPE_CHECKING, Any

from msgspec.structs import astuple, replace

from reactive_chat.domain.aggregation import GenerationBuilder
from reactive_chat.domain.errors import MalformedStreamError
from reactive_chat.domain.estimate import estimate_delta, estimate_usage
from reactive_chat.domain.frozen import EMPTY, FrozenDict, freeze
from reactive_chat.domain.media import Media
from reactive_chat.domain.messages import AssistantMessage, ToolMessage
from reactive_chat.domain.options import ToolSpec
from reactive_chat.domain.parts import Part, ProviderState, Reasoning, Refusal, Text
from reactive_chat.domain.response import (
    DELTA_METADATA,
    EMPTY_GENERATIONS,
    ChatResponse,
    ChatResponseMetadata,
    FinishReason,
    Generation,
    GenerationMetadata,
    Timing,
)
from reactive_chat.domain.usage import Usage, build_usage, sanitize_count
from reactive_chat.execution.output_guard import OutputGuard
from reactive_chat.execution.tool_calls import ToolCallAssembler
from reactive_chat.providers.finish_reasons import build_generation_error
from reactive_chat.providers.wire import Logprobs

if TYPE_CHECKING:
    from reactive_chat.execution.continuation import JoinedAnswer

MAX_CANDIDATES = 1024
_UNKNOWN_USAGE = Usage()
_ZERO_USAGE = Usage(0, 0, 0)


class _BuilderMap(dict[int, GenerationBuilder]):
    def __missing__(self, index: int) -> GenerationBuilder:
        if type(index) is not int or not 0 <= index < MAX_CANDIDATES:
            raise MalformedStreamError(f"Invalid candidate index {index!r}; the limit is {MAX_CANDIDATES}")
        return self.setdefault(index, GenerationBuilder())


def _check_text(*values: object) -> None:
    """Decoders pass JSON values unchecked, so they can have any type."""
    for value in values:
        if value is not None and not isinstance(value, str):
            raise TypeError(f"expected str, got {type(value).__name__}")


def _sanitize_usage(usage: Usage) -> Usage:
    """Replace invalid counts, such as -1, with None instead of failing the response."""
    reported = usage.get_counts()
    counts = [count if count is None else sanitize_count(count) for count in reported]
    if all(map(is_, counts, reported, strict=True)):
        return usage
    if tuple(counts[:2]) != reported[:2]:
        counts[2] = None
    return build_usage(counts, usage.estimated, usage.details)


class Assembler:
    """Implements `Deltas` for decoders and `RequestProgress` for operators."""

    continuation: JoinedAnswer | None = None
    """Set if another request continues this one. Operators that have this object see the whole answer."""

    def __init__(self, metadata: ChatResponseMetadata, clock: Callable[[], float], candidates: int) -> None:
        self.candidates = candidates
        self.metadata = metadata
        self.billable = False
        """True once the request is sent, unless the provider rejected it."""
        self.has_content = False
        self.ended = self.is_run_ended = False
        self.final_chunks: tuple[ChatResponse, ...] = ()
        self.keep_alives = 0
        self.raw: Any = None
        self.guards: tuple[OutputGuard, ...] = ()
        self._token_count = self._counted_chunks = 0
        self._clock = clock
        self._start_time = clock()
        self._first_content_seconds: float | None = None
        self._chunks: list[ChatResponse] = []
        self._builders = _BuilderMap()
        self._tools: Sequence[ToolSpec] = ()
        self._calls: dict[int, ToolCallAssembler] = {}
        self._usage: Usage | None = None
        self._usage_changed = False
        self._exact_usage: Usage | None = None
        self._provider_metadata: dict[str, Any] = {}
        self._has_model_name = self._has_failed_generation = False
        # False while chunks can share `metadata` unchanged.
        self._has_pending_metadata = True

    def start(self, tools: Sequence[ToolSpec] | None) -> None:
        """Start timing the request, after any wait for its meters."""
        self._start_time, self._tools = self._clock(), tools or ()

    def identify(self, id: str | None, model: str | None) -> None:
        if (id and not self.metadata.id) or (model and not self._has_model_name):
            _check_text(id, model)
            model = self.metadata.model if self._has_model_name else model
            self._has_model_name = bool(model)
            id, model = self.metadata.id or id or None, model or self.metadata.model
            self.metadata = replace(self.metadata, id=id, model=model)

    def text(self, text: str, index: int = 0, logprobs: Logprobs = ()) -> None:
        if text or logprobs:
            if type(text) is not str:
                _check_text(text)
                text = text or ""
            self._builders[index].deltas.append(text)
            self._emit(text, index, logprobs)

    def part(self, part: Part, index: int = 0, logprobs: Logprobs = ()) -> None:
        if isinstance(part, (Reasoning, Text, Refusal)):
            if not (part.text or part.state or logprobs):
                return
            if type(part.text) is not str:
                _check_text(part.text)
                part = replace(part, text=part.text or "")
        elif isinstance(part, Media):
            _check_text(part.mime_type, part.url, part.name)
        self._builders[index].deltas.append(part)
        self._emit((part,), index, logprobs)

    def tool_call(
        self,
        position: Hashable | None,
        id: str | None,
        name: str | None,
        arguments: str | None,
        index: int = 0,
        state: ProviderState | None = None,
    ) -> None:
        id, name, arguments = id or "", name or "", arguments or ""
        if not type(id) is type(name) is type(arguments) is str:
            _check_text(id, name, arguments)
        if index not in self._calls:
            self._calls[index] = ToolCallAssembler(self._tools)
        if delta := self._calls[index].add(position, id, name, arguments, state):
            self._builders[index].deltas.append(delta)
            self._emit((delta,), index, ())

    def usage(self, usage: Usage) -> None:
        if self._usage is not None and not any(astuple(usage)):  # An all-zero placeholder.
            return
        usage = _sanitize_usage(usage).over(self._usage)
        if usage != self._usage and usage != _UNKNOWN_USAGE:
            self._usage = usage
            self._usage_changed = self._has_pending_metadata = True

    def set_exact_usage(self, usage: Usage) -> None:
        """Set exact counts, for a model that always knows them. Only the closing chunks carry them."""
        self._usage, self._exact_usage = usage, usage

    def finish(self, reason: FinishReason, raw: str | None, index: int = 0) -> None:
        _check_text(raw)
        builder = self._builders[index]
        # The last reason applies, but `stop` after a failure must not make that generation's calls run.
        if not (index in self._calls and build_generation_error(builder.raw_finish_reason or "", None)):
            builder.finish_reason, builder.raw_finish_reason = reason, raw

    def extras(self, extras: Mapping[str, Any], index: int = 0) -> None:
        builder = self._builders[index]
        if extras:
            builder.extras = {**builder.extras, **freeze(extras)}

    def provider_metadata(self, data: Mapping[str, Any]) -> None:
        if not data.items() <= self._provider_metadata.items():  # Most events repeat the same fields.
            self._provider_metadata.update(freeze(data))

    def keep_alive(self) -> None:
        self.keep_alives += 1

    def end(self) -> None:
        self.ended = True

    def _emit(self, content: str | tuple[Part, ...], index: int, logprobs: Logprobs) -> None:
        details = DELTA_METADATA
        if logprobs:
            details = GenerationMetadata(logprobs=[item for item in logprobs if isinstance(item, Mapping)])
            self._builders[index].logprobs += details.logprobs
        metadata = self._consume_metadata() if self._has_pending_metadata else self.metadata
        self._chunks.append(ChatResponse((Generation(AssistantMessage(content), details, index),), metadata))

    def _emit_empty(self, metadata: ChatResponseMetadata, tool_results: Sequence[ToolMessage] = ()) -> None:
        self._chunks.append(ChatResponse(EMPTY_GENERATIONS, metadata, tuple(tool_results)))

    def _consume_metadata(self) -> ChatResponseMetadata:
        if not self.has_content:
            self.has_content = True
            self._first_content_seconds = self._clock() - self._start_time
        usage, raw = self._usage if self._usage_changed else None, self.raw
        self._has_pending_metadata = self._usage_changed = False
        self.raw = None
        return replace(self.metadata, usage=usage, raw=raw) if usage or raw is not None else self.metadata

    def set_raw_event(self, raw: Any) -> None:
        """Attach `raw` to the next chunk. A previous value that is still pending gets its own chunk."""
        if self.raw is not None:
            self._emit_empty(replace(self.metadata, raw=self.raw))
        self.raw, self._has_pending_metadata = raw, True

    def take_chunks(self) -> list[ChatResponse]:
        """Return the chunks created since the last call. Nothing is returned before the first content."""
        if not (self.has_content or self.final_chunks):
            return []
        chunks, self._chunks, self._counted_chunks = self._chunks, [], 0
        return chunks

    def count_output_tokens(self) -> int:
        """Estimate the tokens received so far. It misses chunks that were taken since the last call."""
        for chunk in self._chunks[self._counted_chunks :]:
            for generation in chunk.generations:
                self._token_count += estimate_delta(generation.output)
        self._counted_chunks = len(self._chunks)
        return self._token_count

    def freeze_usage(self, *, is_complete: bool) -> None:
        """Fix the usage of a request that a guard ends. The provider's counts hold if they are complete."""
        usage, reported = self.get_usage(), self.reported_completion_tokens
        if is_complete and reported is not None and self._usage and self._usage.prompt_tokens is not None:
            self._exact_usage = self._usage
        elif not self._exact_usage:
            completion = max(self.count_output_tokens(), reported or 0)
            self._exact_usage = replace(usage, completion_tokens=completion, total_tokens=None)

    @property
    def reported_completion_tokens(self) -> int | None:
        return self._usage.completion_tokens if self._usage else None

    @property
    def is_truncated(self) -> bool:
        return any(builder.finish_reason is FinishReason.LENGTH for builder in self._builders.values())

    @property
    def has_candidates(self) -> bool:
        return bool(self._builders)

    @property
    def all_finished(self) -> bool:
        return bool(self._builders) and all(builder.finish_reason for builder in self._builders.values())

    def check_finish_reasons(self) -> None:
        """Raise if the provider reports that the generation of a candidate failed."""
        for builder in self._builders.values():
            raw = builder.raw_finish_reason if builder.finish_reason is FinishReason.OTHER else None
            if raw and (error := build_generation_error(raw, builder.extras.get("finishMessage"))):
                self._has_failed_generation = True
                raise error

    def close(self) -> None:
        """Append the finishing chunk and the empty terminal chunk of a successful request."""
        generations = tuple([self._build_final_generation(index) for index in sorted(self._builders) or [0]])
        metadata = self._build_final_metadata()
        self.final_chunks = ChatResponse(generations, metadata), ChatResponse((), metadata)
        self._chunks += self.final_chunks

    def _build_final_generation(self, index: int) -> Generation:
        builder, calls = self._builders[index], self._calls.get(index)
        reason = builder.finish_reason or FinishReason.OTHER
        tool_calls = []
        if calls:
            for delta in calls.flush_deltas():
                self.part(delta, index)
            reason = FinishReason.TOOL_CALLS if reason is FinishReason.STOP else reason
            is_truncated = reason is not FinishReason.TOOL_CALLS and bool(builder.finish_reason)
            tool_calls = calls.build_calls(
                is_truncated=is_truncated, has_finished=bool(builder.finish_reason)
            )
            builder.deltas += tool_calls
        builder.finish_reason = reason
        metadata = GenerationMetadata(reason, builder.raw_finish_reason, extras=builder.extras)
        return Generation(AssistantMessage(tuple(tool_calls) or ""), metadata, index)

    def _build_final_metadata(self) -> ChatResponseMetadata:
        timing = Timing(self._first_content_seconds, self._clock() - self._start_time)
        data = FrozenDict(self._provider_metadata) or EMPTY  # The values are frozen already.
        return replace(self.metadata, usage=self._usage, provider_metadata=data, timing=timing, raw=self.raw)

    def snapshot(self) -> ChatResponse:
        """Aggregate all content received so far. Finish reasons are set only if the request succeeded."""
        if self.continuation:
            return self.continuation.snapshot()
        builders = sorted(self._builders.copy().items()) or [(0, GenerationBuilder())]
        generations = [builder.build(index) for index, builder in builders]
        if not self.final_chunks:
            generations = [replace(g, metadata=replace(g.metadata, finish_reason=None)) for g in generations]
        metadata = self.final_chunks[0].metadata if self.final_chunks else self._build_final_metadata()
        return ChatResponse(generations, metadata, messages=[generations[0].output])

    def get_usage(self, snapshot: ChatResponse | None = None) -> Usage:
        """A caller that has just taken a `snapshot` passes it, so that the content is aggregated once."""
        if self.continuation:
            return self.continuation.get_usage()
        if self._exact_usage:
            return self._exact_usage
        is_charged = self.billable or self.has_content or self._usage or self._has_failed_generation
        return estimate_usage(snapshot or self.snapshot()) if is_charged else _ZERO_USAGE
