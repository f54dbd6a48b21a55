"""One run under `guard_output`: its unfinished sentences, its verdicts and its closing chunks."""

from collections import defaultdict
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from reactive_chat.domain.frozen import EMPTY
from reactive_chat.domain.messages import AssistantMessage
from reactive_chat.domain.response import (
    ChatResponse,
    ChatResponseMetadata,
    FinishReason,
    Generation,
    GenerationMetadata,
)
from reactive_chat.flux.delivery import NO_RECEIPTS, DeliveryCursor, Receipts
from reactive_chat.operators._guard_filter import filter_response, iterate_sentences
from reactive_chat.operators._guard_text import Piece, SentenceBuffer, build_delta, count_characters
from reactive_chat.operators._run_state import RunState
from reactive_chat.operators._stop_base import StoppableRun

# All `str` items of a stream form one run.
_TEXT_METADATA = ChatResponseMetadata(request_id="guard_output.text")


def build_text_chunk(text: str) -> ChatResponse:
    return ChatResponse((Generation(AssistantMessage(text)),), _TEXT_METADATA)


class GuardedRun(StoppableRun):
    """Passes on each complete sentence, and then the pieces that may be released if its check passes."""

    def __init__(
        self, on_sentence: Callable[[GuardedRun, str], None], on_piece: Callable[[GuardedRun, Piece], None]
    ) -> None:
        super().__init__()
        self._on_sentence, self._on_piece = partial(on_sentence, self), partial(on_piece, self)
        self.buffers = defaultdict[int, SentenceBuffer](
            partial(SentenceBuffer, self._on_sentence, self._on_piece)
        )
        self.verdicts: dict[str, bool] = {}
        self.block_cause: str | None = None
        self.stop_function: Callable[[], None] | None = None
        self.aggregated_response: ChatResponse | None = None
        self.queued_count = 0
        self.cursors: set[DeliveryCursor] = set()
        self.is_interrupted = False
        """Whether the last sentence was ended by a failure, so that an error may follow."""
        self._has_chunks = False

    def add_chunk(self, chunk: ChatResponse, receipts: Receipts) -> None:
        is_first, self._has_chunks = not self._has_chunks, True
        if chunk.messages and is_first:
            self.aggregated_response = chunk
            self.add_whole_chunk(chunk, receipts)
        elif self.state is RunState.STREAMING and not chunk.messages:
            if len(chunk.generations) > 1:
                for generation in chunk.generations[:-1]:
                    self._add_generation(build_delta(chunk, generation), receipts)
                chunk = replace(chunk, generations=chunk.generations[-1:])
            self._add_generation(chunk, receipts)
        elif self.state is RunState.IDLE:
            self.buffers[0].add(Piece(chunk, receipts, 0))
        else:
            # Its metadata may repeat any candidate's text, so it follows all of them.
            generations = [
                self._extract_text(chunk, generation, receipts) for generation in chunk.generations
            ]
            self.add_whole_chunk(replace(chunk, generations=tuple(generations)), receipts)

    def flush(self, *, is_interrupted: bool = False) -> None:
        self.is_interrupted = is_interrupted
        for buffer in self.buffers.values():
            buffer.flush()

    def evict(self) -> None:
        self.flush()

    def has_failed(self) -> bool:
        """A request that has finished may still have chunks in an upstream buffer."""
        if self.state is not RunState.STREAMING or self.is_interrupted or not self.progress:
            return False
        return self.progress.is_run_ended and not self.progress.snapshot().is_finishing

    def has_unfinished_sentence(self) -> bool:
        return any(buffer.pieces for buffer in self.buffers.copy().values())

    def has_unreleased_chunks(self) -> bool:
        return bool(self.queued_count) or self.has_unfinished_sentence()

    def record_final_metadata(self) -> None:
        """Call it before the run is stopped, since the stop's own chunks may start an empty request."""
        has_usage = self.is_request_finished and self.metadata.usage
        metadata = self.metadata if has_usage else self.build_metadata()
        self._final_metadata = replace(metadata, provider_metadata=EMPTY)
        self._final_indexes = sorted(self.finish_reasons) or [0]

    def build_block_chunks(self) -> list[ChatResponse]:
        extras = {"guard_output": self.block_cause}
        finish = GenerationMetadata(FinishReason.CONTENT_FILTER, "guard_output", extras=extras)
        if self.aggregated_response:
            response = filter_response(self.aggregated_response, self.verdicts)
            return [
                replace(response, generations=[replace(g, metadata=finish) for g in response.generations])
            ]
        generations = [Generation(AssistantMessage(), finish, index) for index in self._final_indexes]
        return [ChatResponse(generations, self._final_metadata), ChatResponse((), self._final_metadata)]

    def _add_generation(self, chunk: ChatResponse, receipts: Receipts) -> None:
        """Memory stores candidate 0, whose held text the receipts of the others must not cover."""
        generation = chunk.generations[0]
        length = count_characters(generation.output) if generation.output else 0
        buffer = self.buffers[generation.index]
        buffer.add(Piece(chunk, NO_RECEIPTS if generation.index else receipts, length))
        if generation.metadata.finish_reason:
            buffer.flush()

    def _extract_text(self, chunk: ChatResponse, generation: Generation, receipts: Receipts) -> Generation:
        """Buffer the text of `generation` as a delta of its own, and return what remains."""
        if not (generation.output and (length := count_characters(generation.output))):
            return generation
        text, rest = Piece(build_delta(chunk, generation), receipts, length).split(length)
        self._add_generation(text.chunk, text.receipts)
        return rest.chunk.generations[0]

    def add_whole_chunk(self, chunk: ChatResponse, receipts: Receipts) -> None:
        self.flush()
        for sentence in iterate_sentences(chunk):
            if sentence not in self.verdicts:
                self._on_sentence(sentence)
        self._on_piece(Piece(chunk, receipts, 0))
