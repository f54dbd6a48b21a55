"""The answer that a round of `return_direct` tools gives in place of the model."""

from msgspec.structs import replace

from reactive_chat._internal.ids import generate_id
from reactive_chat.domain.messages import AssistantMessage, ToolMessage
from reactive_chat.domain.response import ChatResponse, ChatResponseMetadata, Generation
from reactive_chat.domain.usage import Usage
from reactive_chat.flux.sink import BufferedSink


class DirectAnswer:
    """One more request, which costs nothing: the calls' texts in order, with newlines between them.

    It is the `RequestProgress` of that request. If `is_live`, text is emitted before the round ends.
    """

    candidates, has_content, is_run_ended = 1, False, False

    def __init__(
        self, call_count: int, metadata: ChatResponseMetadata, sink: BufferedSink[ChatResponse], is_live: bool
    ) -> None:
        self.metadata = replace(metadata, request_id=generate_id("req"))
        self.is_live, self._sink = is_live, sink
        self.emitted_texts: list[str] = []
        self._deltas: list[list[str]] = [[] for _ in range(call_count)]
        self._finished_indexes: set[int] = set()
        self._call_index = self._delta_index = 0  # Of the next delta to emit.
        self._has_deltas = False

    def add_text(self, index: int, text: str) -> None:
        self._deltas[index].append(text)
        self._has_deltas = True
        if self.is_live:
            self.flush()

    def add_result(self, index: int, result: ToolMessage) -> None:
        """Text that was emitted stays, also if the result omits it, as it does a sub-agent's first rounds."""
        deltas, streamed = self._deltas[index], "".join(self._deltas[index])
        if result.text.startswith(streamed):
            deltas.append(result.text[len(streamed) :])
        elif not (index == self._call_index and self._delta_index):
            deltas[:] = [result.text]
        self._finished_indexes.add(index)
        self.is_live &= not result.is_error
        if self.is_live and self._has_deltas:
            self.flush()

    def flush(self) -> None:
        while self._call_index < len(self._deltas):
            if self._delta_index < len(deltas := self._deltas[self._call_index]):
                separator = "\n" if self._call_index and not self._delta_index else ""
                self._delta_index += 1
                self._emit(separator + deltas[self._delta_index - 1])
            elif self._call_index in self._finished_indexes:
                self._call_index, self._delta_index = self._call_index + 1, 0
            else:
                return

    def snapshot(self) -> ChatResponse:
        return ChatResponse((Generation(AssistantMessage("".join(self.emitted_texts))),), self.metadata)

    def get_usage(self) -> Usage:
        return Usage(0, 0)

    def _emit(self, text: str) -> None:
        if text:
            if not self.emitted_texts:
                self._sink.enqueue_event(self)
            self.emitted_texts.append(text)
            self._sink.on_next(ChatResponse((Generation(AssistantMessage(text)),), self.metadata))
