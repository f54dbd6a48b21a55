"""Aggregates deltas into complete messages and responses, in linear time."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from msgspec import UNSET
from msgspec.structs import asdict, replace

from reactive_chat.domain.errors import InvalidDataError
from reactive_chat.domain.frozen import EMPTY
from reactive_chat.domain.late_results import order_late_results
from reactive_chat.domain.messages import AssistantMessage, ToolMessage, UserMessage
from reactive_chat.domain.parts import Part, ProviderState, Reasoning, Refusal, Text, ToolCall, ToolCallDelta
from reactive_chat.domain.response import (
    DELTA_METADATA,
    ChatResponse,
    ChatResponseMetadata,
    Generation,
    GenerationMetadata,
)
from reactive_chat.domain.steering import STEERED, select_kept_output
from reactive_chat.domain.usage import Usage

type _RunMessage = AssistantMessage | ToolMessage | UserMessage

# Most chunks share this default instance.
_EMPTY_METADATA = ChatResponse().metadata
_TEXT_TYPE = frozenset({str})


def join_parts(deltas: Sequence[str | Part]) -> str | tuple[Part, ...]:
    """Concatenate adjacent text deltas, and replace each tool call's deltas with the complete call."""
    if _TEXT_TYPE.issuperset(map(type, deltas)):
        return "".join(deltas)  # type: ignore[arg-type]
    parts: list[Part] = []
    run_type: type[Text | Reasoning | Refusal] = Text
    text_run: list[str] = []
    fragments: dict[int, tuple[int, list[ToolCallDelta]]] = {}
    position_by_id: dict[str, int] = {}

    def flush_text_run(state: ProviderState | None = None) -> None:
        if (text := "".join(text_run)) or state:
            parts.append(run_type(text, state))
        text_run.clear()

    for delta in deltas:
        if isinstance(delta, str):
            if run_type is not Text and delta:
                flush_text_run()
                run_type = Text
            text_run.append(delta)
        elif isinstance(delta, (Text, Reasoning, Refusal)):
            if run_type is not type(delta) and (delta.text or delta.state):
                flush_text_run()
                run_type = type(delta)
            text_run.append(delta.text)
            if delta.state:
                flush_text_run(delta.state)
        elif isinstance(delta, ToolCallDelta):
            if delta.index not in fragments:
                flush_text_run()
                fragments[delta.index] = len(parts), []
                parts.append(delta)
            fragments[delta.index][1].append(delta)
            position_by_id[delta.id] = fragments[delta.index][0]
        elif isinstance(delta, ToolCall) and delta.id in position_by_id:
            parts[position_by_id.pop(delta.id)] = delta
        else:
            flush_text_run()
            parts.append(delta)
    flush_text_run()

    for index, (position, call_deltas) in fragments.items():
        if isinstance(parts[position], ToolCallDelta):
            call_id = next((item.id for item in reversed(call_deltas) if item.id), "")
            name = next((item.name for item in reversed(call_deltas) if item.name), "")
            parts[position] = ToolCallDelta(index, call_id, name, "".join([p.arguments for p in call_deltas]))
    if len(parts) == 1 and isinstance(parts[0], Text) and not parts[0].state:
        return parts[0].text
    return tuple(parts) or ""


class GenerationBuilder:
    """Accumulates the deltas and metadata of one candidate."""

    def __init__(self) -> None:
        self.deltas: list[str | Part] = []
        self.logprobs: list[Mapping[str, Any]] = []
        self.extras = self.properties = EMPTY
        self.finish_reason = DELTA_METADATA.finish_reason
        self.raw_finish_reason = DELTA_METADATA.raw_finish_reason

    def add_metadata(self, metadata: GenerationMetadata) -> None:
        self.logprobs += metadata.logprobs
        if metadata.extras:
            self.extras = {**self.extras, **metadata.extras}
        if metadata.finish_reason:
            self.finish_reason, self.raw_finish_reason = metadata.finish_reason, metadata.raw_finish_reason

    def build(self, index: int) -> Generation:
        metadata = GenerationMetadata(
            self.finish_reason, self.raw_finish_reason, logprobs=tuple(self.logprobs), extras=self.extras
        )
        return Generation(AssistantMessage(join_parts(self.deltas), self.properties), metadata, index)


class ResponseAggregator:
    """Accumulates one run. The last request provides the generations; earlier rounds go to `messages`."""

    def __init__(self) -> None:
        self.metadata = self._last_metadata = _EMPTY_METADATA
        self._builders: dict[int, GenerationBuilder] = {}
        self._results: list[ToolMessage] = []
        self._messages: list[_RunMessage] = []
        self._steering: tuple[UserMessage, ...] = ()
        self._previous_usage: Usage | None = None
        self._has_rounds = self._has_sent_round = self._is_round_copied = False

    def add(self, chunk: ChatResponse) -> None:
        if chunk.metadata is not self._last_metadata:
            self._add_metadata(chunk.metadata)
        for generation in chunk.generations:
            index, output = generation.index, generation.output
            builder = self._builders.get(index) or self._builders.setdefault(index, GenerationBuilder())
            if output is not None:
                if isinstance(output.content, str):
                    builder.deltas.append(output.content)
                else:
                    builder.deltas += output.content
                if output.properties:
                    builder.properties = {**builder.properties, **output.properties}
            if generation.metadata is not DELTA_METADATA:
                builder.add_metadata(generation.metadata)
        if chunk.messages:
            self._add_rounds(chunk)
        elif chunk.tool_results:
            # A run that resumes after an approval emits tool results before any request.
            is_resumed = self.metadata.run_id and not self.metadata.request_id
            (self._messages if is_resumed else self._results).extend(chunk.tool_results)
        elif chunk._reset is not UNSET:  # `is_reset`, without a call for each chunk.
            self._builders = {}
        elif chunk._steering:
            if self.metadata.request_id:
                self._steering += chunk._steering
            else:
                self._messages += chunk._steering

    def _add_rounds(self, response: ChatResponse) -> None:
        """Copy the tool rounds of a response that is already aggregated."""
        messages = list(response.messages)
        if isinstance(messages[-1], UserMessage):  # Its generation may be none of its messages.
            self._messages, self._is_round_copied = self._messages + messages, True
            return
        while messages and isinstance(result := messages[-1], ToolMessage):
            self._results.insert(0, result)
            messages.pop()
        self._messages += messages[:-1]

    def _add_metadata(self, new: ChatResponseMetadata) -> None:
        old, self._last_metadata = self.metadata, new
        if new.run_id and old.run_id and new.run_id != old.run_id:
            raise InvalidDataError("Cannot aggregate chunks from more than one run. Use aggregate_each()")
        if new.request_id and old.request_id and new.request_id != old.request_id:
            self._close_round()
            self.metadata = new
        elif old is _EMPTY_METADATA:
            self.metadata = new
        else:
            updates = {name: item for name, item in asdict(new).items() if item or item == 0}
            if new.usage:
                updates["usage"] = new.usage.over(old.usage)
            if old.provider_metadata:
                updates["provider_metadata"] = {**old.provider_metadata, **new.provider_metadata}
            self.metadata = replace(old, **updates)

    def _close_round(self) -> None:
        self._messages += self._build_round(self._build_generations())
        if self.metadata.usage:
            self._previous_usage = self.metadata.usage + self._previous_usage
        self._has_sent_round |= not self.metadata.is_cached
        self._builders, self._results, self._has_rounds = {}, [], True
        self._steering, self._is_round_copied = (), False

    def _build_generations(self) -> tuple[Generation, ...]:
        return tuple([self._builders[index].build(index) for index in sorted(self._builders)])

    def _build_round(self, generations: tuple[Generation, ...]) -> list[_RunMessage]:
        outputs = [generation.output for generation in generations[:1]]
        is_steered = self._steering or (generations and generations[0].metadata.raw_finish_reason == STEERED)
        if self._is_round_copied:
            outputs = []
        elif is_steered and outputs and not self._results:
            outputs = select_kept_output(generations[0])
        elif self._messages and not any(g.output.content or g.metadata.finish_reason for g in generations):
            outputs = []  # The request that follows the tool results has no output yet.
        calls = outputs[0].tool_calls if outputs and self._results else ()
        positions = {call.id: position for position, call in enumerate(calls)}
        results = sorted(self._results, key=lambda r: positions.get(r.tool_call_id, len(positions)))
        return [*outputs, *results, *self._steering]

    @property
    def has_finished(self) -> bool:
        return any(builder.finish_reason for builder in self._builders.values())

    def build_request(self) -> ChatResponse:
        """Aggregate only the current request."""
        return ChatResponse(self._build_generations(), self.metadata)

    def build(self, request: ChatResponse | None = None) -> ChatResponse:
        """Aggregate the run. If given, `request` replaces the chunks of the current request."""
        request = request or self.build_request()
        metadata = replace(request.metadata, _is_cached=UNSET) if self._has_sent_round else request.metadata
        if self._previous_usage:
            metadata = replace(metadata, usage=self._previous_usage + metadata.usage)
        elif self._has_rounds and metadata.usage and metadata.usage.total_tokens == 0:
            # Zero usage from an unsent request must not turn the earlier rounds' unknown usage into 0.
            metadata = replace(metadata, usage=None)
        messages = (*self._messages, *self._build_round(tuple(request.generations)))
        if len(messages) > 1:
            messages = tuple(order_late_results(messages, request.is_finishing))
        results = tuple([message for message in messages if isinstance(message, ToolMessage)])
        return ChatResponse(request.generations, metadata, results, messages)

    def build_with_failed_request(self, failed: ChatResponse | None) -> ChatResponse:
        """Aggregate the run, ending with the partial response `failed`. No chunk may be added afterwards."""
        if failed and self.metadata.request_id not in (None, failed.metadata.request_id):
            self._close_round()
        return self.build(failed)


def aggregate_chunks(chunks: Iterable[ChatResponse]) -> ChatResponse:
    """Aggregate the chunks of one run into one response."""
    aggregator = ResponseAggregator()
    for chunk in chunks:
        aggregator.add(chunk)
    return aggregator.build()
