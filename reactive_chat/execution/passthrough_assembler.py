"""Forwards the chunks of a custom model, preserving all of their data."""

from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace

from reactive_chat._internal.ids import generate_id
from reactive_chat.domain.errors import ChatError
from reactive_chat.domain.messages import AssistantMessage, ToolMessage, UserMessage
from reactive_chat.domain.parts import Text, ToolCall, ToolCallDelta
from reactive_chat.domain.reset import build_reset, build_reset_error
from reactive_chat.domain.response import (
    EMPTY_GENERATIONS,
    ChatResponse,
    ChatResponseMetadata,
    FinishReason,
    Generation,
)
from reactive_chat.domain.usage import Usage
from reactive_chat.execution.assembler import Assembler


class PassthroughAssembler(Assembler):
    """If the model runs tools itself, each round gets a request id, and meters receive the total usage."""

    def __init__(self, metadata: ChatResponseMetadata, clock: Callable[[], float], candidates: int) -> None:
        super().__init__(metadata, clock, candidates)
        self._streamed_calls: set[tuple[int, str]] = set()
        self._is_round_complete = False
        self._unanswered_ids: set[str] = set()
        self._previous_usage: Usage | None = None
        self._source_ids: set[str | None] = set()

    def can_retract(self, request_id: str | None) -> bool:
        """Whether all content of the current round came from the inner request `request_id`."""
        return self._source_ids <= {request_id}

    def forward_chunk(self, chunk: ChatResponse) -> None:
        if chunk.is_reset:
            return self._forward_reset(chunk)
        # An aggregated response has its earlier rounds in `messages`, and its usage already includes them.
        zero_usage = Usage(0, 0) if chunk.metadata.usage else None
        indexes = [index for index, m in enumerate(chunk.messages) if isinstance(m, AssistantMessage)]
        last_index = indexes[-1] if indexes else 0
        for message in chunk.messages[:last_index]:
            if isinstance(message, ToolMessage):
                self._emit_tool_results([message])
            elif isinstance(message, AssistantMessage):
                self._add_chunk(ChatResponse([Generation(message)], ChatResponseMetadata(usage=zero_usage)))
            else:
                self._emit_without_content(_steering=(message,))
        if self._calls and chunk.text and chunk.metadata.request_id not in self._source_ids:
            self._complete_round()  # A direct answer streams before its call has a result.
        self._add_chunk(chunk)
        if chunk.tool_events:
            self._emit_without_content(_tool_events=chunk.tool_events)
        trailing = chunk.messages[last_index:] or chunk.tool_results
        self._emit_tool_results([message for message in trailing if isinstance(message, ToolMessage)])
        if steering := chunk.steering_messages or [m for m in trailing if isinstance(m, UserMessage)]:
            self._emit_without_content(_steering=tuple(steering))

    def _forward_reset(self, chunk: ChatResponse) -> None:
        if not self.can_retract(chunk.metadata.request_id):
            raise build_reset_error(chunk)
        report_chunk(chunk, self, self._streamed_calls)
        self._consume_metadata()
        if isinstance(error := build_reset_error(chunk), ChatError):
            error.partial = self.snapshot()  # With this request's id.
        self._chunks.append(build_reset(replace(self.metadata, usage=self._usage), error))
        self._start_next_round()
        self._has_model_name, self._provider_metadata = False, {}

    def _add_chunk(self, chunk: ChatResponse) -> None:
        if self._is_round_complete and any(
            g.metadata.finish_reason or (g.output and g.output.content) for g in chunk.generations
        ):
            self._start_next_round()
        if chunk.metadata.raw is not None and chunk.metadata.raw is not self.raw:
            self.set_raw_event(chunk.metadata.raw)
        report_chunk(chunk, self, self._streamed_calls)
        for generation in chunk.generations:
            if generation.output and generation.output.content and len(self._source_ids) < 2:
                self._source_ids.add(chunk.metadata.request_id)
            if generation.output and (properties := generation.output.properties):
                builder = self._builders[generation.index]
                builder.properties = {**builder.properties, **properties}
                output = Generation(AssistantMessage(properties=properties), index=generation.index)
                self._chunks.append(ChatResponse((output,), self.metadata))

    def _emit_tool_results(self, results: Sequence[ToolMessage]) -> None:
        if results:
            self._complete_round()
            self._unanswered_ids -= {result.tool_call_id for result in results}
            self._emit_empty(self._consume_metadata(), results)

    def _emit_without_content(self, **fields: Any) -> None:
        self._complete_round(is_steered="_steering" in fields)
        self._chunks.append(ChatResponse(EMPTY_GENERATIONS, self._consume_metadata(), **fields))

    def _complete_round(self, is_steered: bool = False) -> None:
        """Emit the finishing chunk of a request that tools or steering messages follow."""
        if self._is_round_complete or not (self._calls or (is_steered and self._source_ids)):
            return
        self._is_round_complete, builder = True, self._builders[0]
        reason = builder.finish_reason if is_steered else FinishReason.TOOL_CALLS
        self.finish(reason or FinishReason.STOP, builder.raw_finish_reason)
        generations = tuple([self._build_final_generation(index) for index in sorted(self._builders)])
        self._chunks.append(ChatResponse(generations, self._build_final_metadata()))
        self._unanswered_ids, self.raw = {call.id for call in generations[0].output.tool_calls}, None

    def _start_next_round(self) -> None:
        self._previous_usage = self._usage + self._previous_usage if self._usage else self._previous_usage
        self._usage, self._is_round_complete = None, False
        for state in (self._builders, self._calls, self._streamed_calls, self._source_ids):
            state.clear()
        metadata = self.metadata.with_provider_request_id(None)
        self.metadata = replace(metadata, id=None, request_id=generate_id("req"))

    def close(self) -> None:
        if self._is_round_complete and self._unanswered_ids:  # The finishing chunk was already emitted.
            self.final_chunks = (ChatResponse((), self._build_final_metadata()),)
            self._chunks += self.final_chunks
            return
        if self._is_round_complete:  # Start an empty round, so that the answered calls are not repeated.
            self._start_next_round()
            self._usage = Usage(0, 0) if self._previous_usage else None
            self.finish(FinishReason.STOP, None)
        super().close()

    def get_usage(self, snapshot: ChatResponse | None = None) -> Usage:
        return super().get_usage(snapshot) + self._previous_usage


def report_chunk(chunk: ChatResponse, out: Assembler, streamed_calls: set[tuple[int, str]]) -> None:
    """Report `chunk` to `out` as a decoder would. `streamed_calls` tracks calls that came as deltas."""
    metadata = chunk.metadata
    out.identify(metadata.id, metadata.model)
    if metadata.provider and metadata.provider != out.metadata.provider:
        out.metadata = replace(out.metadata, provider=metadata.provider)
    if metadata.rate_limit and metadata.rate_limit is not out.metadata.rate_limit:
        out.metadata = replace(out.metadata, rate_limit=metadata.rate_limit)
    if metadata.provider_request_id not in (None, out.metadata.provider_request_id):
        out.metadata = out.metadata.with_provider_request_id(metadata.provider_request_id)
    if metadata._is_cached is not out.metadata._is_cached:
        out.metadata = replace(out.metadata, _is_cached=metadata._is_cached)
    out.provider_metadata(metadata.provider_metadata)
    if metadata.usage:
        out.usage(metadata.usage)
    for generation in chunk.generations:
        index, details = generation.index, generation.metadata
        for part in generation.output.parts if generation.output else ():
            if isinstance(part, ToolCallDelta):
                streamed_calls.add((index, part.id))
                out.tool_call(part.index, part.id, part.name, part.arguments, index)
            elif isinstance(part, ToolCall) and (index, part.id) in streamed_calls:
                out.tool_call(None, part.id, None, None, index, part.state)
            elif isinstance(part, ToolCall):
                out.tool_call(object(), part.id, part.name, part.arguments, index, part.state)
            elif isinstance(part, Text) and not part.state:
                out.text(part.text, index)
            else:
                out.part(part, index)
        out.text("", index, details.logprobs)
        out.extras(details.extras, index)
        if details.finish_reason:
            out.finish(details.finish_reason, details.raw_finish_reason, index)
