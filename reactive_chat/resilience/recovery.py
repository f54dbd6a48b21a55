"""What `fallback` needs to restart or to continue an answer that failed in mid-stream."""

from msgspec.structs import replace

from reactive_chat.domain.aggregation import ResponseAggregator
from reactive_chat.domain.errors import BadRequestError
from reactive_chat.domain.estimate import estimate_text, estimate_usage
from reactive_chat.domain.messages import AssistantMessage
from reactive_chat.domain.parts import Reasoning, Text
from reactive_chat.domain.prefix import append_prefix
from reactive_chat.domain.prompt import Prompt
from reactive_chat.domain.reset import build_reset
from reactive_chat.domain.response import DELTA_METADATA, ChatResponse, Generation
from reactive_chat.domain.usage import Usage, attribute_usage
from reactive_chat.execution.assembler import Assembler
from reactive_chat.execution.continuation import JoinedAnswer
from reactive_chat.providers.vendors import VENDORS
from reactive_chat.resilience.echo_filter import EchoFilter


class EmittedAnswer(ResponseAggregator):
    """The chunks that the subscriber has, from the first one that it has not been told to discard.

    Attributes:
        requests: The requests that were published to the event listeners, by id.
    """

    def __init__(self) -> None:
        super().__init__()
        self.requests: dict[str | None, Assembler] = {}
        self._has_side_effect = False

    def record_side_effect(self) -> None:
        """A member's own tool loop starts a tool, whose result may never be emitted."""
        self._has_side_effect = True

    @property
    def has_output(self) -> bool:
        return bool(self._builders)

    @property
    def is_recoverable(self) -> bool:
        """False once a request has finished, or the model has run a tool, which must not run twice."""
        return not (self._has_side_effect or self.has_finished or self.build().tool_results)

    def get_usage(self) -> Usage:
        """Return the failed request's usage."""
        request = self.requests.get(self.metadata.request_id)
        return request.get_usage() if request else estimate_usage(self.build_request())

    def build_reset(self, error: Exception) -> ChatResponse:
        return build_reset(replace(self.metadata, usage=self.get_usage(), raw=None), error)

    def create_continuation(self, prompt: Prompt) -> PrefixContinuation | None:
        """Return None unless the answer to `prompt` is one text, which a prefix can represent."""
        request, generations = self.requests.get(self.metadata.request_id), self.build_request().generations
        if not request or request.candidates > 1 or len(generations) > 1:
            return None
        output = generations[0].output
        is_text = output.text.strip() and all(isinstance(part, (Text, Reasoning)) for part in output.parts)
        if not is_text or prompt.messages[-1].role == "assistant":
            return None
        return PrefixContinuation(request, self, prompt)


class PrefixContinuation(JoinedAnswer):
    """Another model's request that completes the emitted text.

    Attributes:
        prompt: The request to send.
    """

    def __init__(self, first: Assembler, emitted: EmittedAnswer, prompt: Prompt) -> None:
        earlier = replace(emitted.build_request(), metadata=first.snapshot().metadata)
        metadata = emitted.metadata
        super().__init__(
            first, earlier, attribute_usage(first.get_usage(), metadata.provider, metadata.model)
        )
        self._emitted, self._text = emitted, earlier.text
        self._filter: EchoFilter | None = None
        self._is_started = False
        # Claude rejects trailing whitespace, and other models tokenize it with the next word.
        self.prompt = append_prefix(prompt, self._text.rstrip())
        if limit := prompt.options.max_tokens:
            self.prompt = Prompt.of(self.prompt, max_tokens=max(limit - estimate_text(self._text), 1))

    def set_request(self, request: Assembler) -> None:
        super().set_request(request)
        self._is_started = True

    def snapshot(self) -> ChatResponse:
        """Aggregate the emitted chunks, since the request's own may have an echo."""
        generations, metadata = self._emitted.build_request().generations, self._emitted.metadata
        metadata = replace(metadata, usage=self.first.get_usage(), timing=self._earlier.metadata.timing)
        return ChatResponse(generations, metadata, messages=[g.output for g in generations])

    def convert_chunks(self, chunk: ChatResponse) -> list[ChatResponse]:
        """Raises `BadRequestError` if the model ignored the prefix."""
        if not self._is_started:
            raise BadRequestError("The model did not pass the prefix to a built-in model")
        self._filter = echo_filter = self._filter or self._create_filter(chunk.metadata.provider)
        chunk = self.convert_chunk(chunk)
        if (generation := chunk.result) is None:
            return [chunk]
        output = generation.output
        if chunk.is_finishing or output.tool_call_deltas:
            if not (text := echo_filter.feed("", is_last=True)):
                return [chunk]
            metadata = replace(chunk.metadata, usage=None, raw=None)
            return [ChatResponse([Generation(AssistantMessage(text))], metadata), chunk]
        if echo_filter.is_done:
            return [chunk]
        parts = [replace(p, text=echo_filter.feed(p.text)) if type(p) is Text else p for p in output.parts]
        if tuple(parts) == output.parts:
            return [chunk]
        content = AssistantMessage(parts).text if isinstance(output.content, str) else parts
        generation = replace(generation, output=replace(output, content=content))
        has_data = (
            content or generation.metadata != DELTA_METADATA or chunk.metadata.usage or chunk.metadata.raw
        )
        return [replace(chunk, generations=[generation])] if has_data else []

    def _create_filter(self, provider: str | None) -> EchoFilter:
        prefix, vendor = self._text.rstrip(), VENDORS.get(provider or "")
        # A prefix such as "#" or "*" is often continued with itself.
        may_echo = len(set(prefix)) > 1 or bool(vendor and vendor.quirks.get("echoes_prefix"))
        return EchoFilter(prefix, self._text[len(prefix) :], may_echo=may_echo)
