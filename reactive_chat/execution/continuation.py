"""Joins a response that was paused or cut, and the requests that continue it, into one answer."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from msgspec.structs import replace

from reactive_chat.domain.aggregation import join_parts
from reactive_chat.domain.citations import join_extras
from reactive_chat.domain.messages import AssistantMessage
from reactive_chat.domain.parts import ToolCallDelta
from reactive_chat.domain.prompt import Prompt
from reactive_chat.domain.response import ChatResponse, ChatResponseMetadata, FinishReason, Generation, Timing
from reactive_chat.domain.usage import Usage, itemize_usage
from reactive_chat.execution.assembler import Assembler

MAX_CONTINUATIONS = 10


class JoinedAnswer(ABC):
    """A request that continues the answer `earlier`, whose requests had `usage`.

    Subscribers see one request, with the first one's id and the summed usage. Meters see each request.

    Attributes:
        first: The request that was published to the event listeners.
    """

    def __init__(self, first: Assembler, earlier: ChatResponse, usage: Usage) -> None:
        self.first, self._earlier, self._usage = first, earlier, itemize_usage(usage)
        self._metadata = self._joined_metadata = earlier.metadata

    def set_request(self, request: Assembler) -> None:
        """Begin an attempt."""
        self._request, self.first.continuation = request, self

    def get_usage(self) -> Usage:
        return self._add_usage(self._request.get_usage())

    @abstractmethod
    def snapshot(self) -> ChatResponse:
        """Aggregate all content so far."""

    def convert_chunk(self, chunk: ChatResponse) -> ChatResponse:
        """Return a chunk of this request as a chunk of the whole answer."""
        generations, metadata = chunk.generations, chunk.metadata
        # Deltas keep sharing one object, which downstream operators compare by identity.
        if metadata is not self._metadata or metadata.usage or metadata.timing:
            self._metadata, self._joined_metadata = metadata, self._join_metadata(metadata)
        if chunk.is_finishing:
            calls = AssistantMessage(self._earlier.generations[0].output.tool_calls)
            generations = [self._join_generation(generations[0], calls)]
        elif generations and generations[0].output.tool_call_deltas:
            generations = [replace(generations[0], output=self._shift_calls(generations[0].output))]
        return replace(chunk, generations=generations, metadata=self._joined_metadata)

    def _add_usage(self, usage: Usage) -> Usage:
        return replace(self._usage + itemize_usage(usage), total_tokens=None)

    def _shift_calls(self, output: AssistantMessage) -> AssistantMessage:
        earlier = self._earlier.generations[0].output
        offset = len(earlier.tool_calls) + len(earlier.tool_call_deltas)
        parts = [
            replace(p, index=p.index + offset) if isinstance(p, ToolCallDelta) else p for p in output.parts
        ]
        return AssistantMessage(parts)

    def _join_generation(self, generation: Generation, prefix: AssistantMessage) -> Generation:
        output = AssistantMessage(join_parts([*prefix.parts, *self._shift_calls(generation.output).parts]))
        metadata = generation.metadata
        reason = metadata.finish_reason
        reason = FinishReason.TOOL_CALLS if reason is FinishReason.STOP and output.tool_calls else reason
        extras = join_extras(self._earlier.generations[0].metadata.extras, metadata.extras)
        return Generation(output, replace(metadata, finish_reason=reason, extras=extras))

    def _join_metadata(self, metadata: ChatResponseMetadata) -> ChatResponseMetadata:
        first, timing, usage = self._earlier.metadata, metadata.timing, metadata.usage
        if timing and first.timing:  # The request has ended, so its usage is final or estimated.
            seconds, first_content = first.timing.total or 0, first.timing.first_content
            if first_content is None and timing.first_content is not None:
                first_content = seconds + timing.first_content
            timing, usage = Timing(first_content, seconds + (timing.total or 0)), self.get_usage()
        elif usage:
            usage = self._add_usage(usage)
        return replace(metadata, id=first.id, request_id=first.request_id, usage=usage, timing=timing)


class Continuation(JoinedAnswer):
    """A request that continues a paused answer.

    Attributes:
        prompt: The request to send.
        count: The number of earlier requests.
        withheld: The earlier chunks of a buffered answer, which are emitted only if all of it succeeds.
    """

    count: int
    withheld: list[ChatResponse]

    def __init__(
        self, previous: Assembler | Continuation, prompt: Prompt, chunks: list[ChatResponse]
    ) -> None:
        if isinstance(previous, Continuation):
            first, self.count = previous.first, previous.count + 1
            self.withheld = [*previous.withheld, *map(previous.convert_chunk, chunks)]
        else:
            first, self.count, self.withheld = previous, 1, chunks
        super().__init__(first, previous.snapshot(), previous.get_usage())
        self.prompt = prompt

    def start(
        self, request: Assembler, emit: Callable[[ChatResponse], None]
    ) -> Callable[[ChatResponse], None]:
        """Begin an attempt, and return the callback for its chunks."""
        self.set_request(request)

        def on_next(chunk: ChatResponse) -> None:
            earlier_chunks, self.withheld = self.withheld, []
            for item in (*earlier_chunks, self.convert_chunk(chunk)):
                emit(item)

        return on_next

    def snapshot(self) -> ChatResponse:
        earlier, current = self._earlier.generations[0], self._request.snapshot()
        generation = self._join_generation(current.generations[0], earlier.output)
        logprobs = (*earlier.metadata.logprobs, *generation.metadata.logprobs)
        generation = replace(generation, metadata=replace(generation.metadata, logprobs=logprobs))
        return ChatResponse(
            (generation,), self._join_metadata(current.metadata), messages=(generation.output,)
        )
