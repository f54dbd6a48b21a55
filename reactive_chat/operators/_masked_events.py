"""Masks the items of streaming tools, in which a secret may be split across events."""

from collections import defaultdict
from collections.abc import Callable, Iterator

from msgspec import UNSET
from msgspec.structs import replace

from reactive_chat.domain.messages import AssistantMessage
from reactive_chat.domain.response import EMPTY_GENERATIONS, ChatResponse, Generation
from reactive_chat.domain.tool_events import ToolEvent
from reactive_chat.operators._secrets import SecretMasker

type ChunkMasker = Callable[[ChatResponse | None], list[ChatResponse]]
"""Takes the next chunk of one stream, or None at its end. Returns the masked chunks that are due."""


class EventMasker:
    """A call's text deltas are masked as one stream of chunks, and so are a sub-agent's chunks."""

    def __init__(self, secrets: SecretMasker, create_chunk_masker: Callable[[], ChunkMasker]) -> None:
        self._secrets, self._create_chunk_masker = secrets, create_chunk_masker
        # By run id and call id, and then by an event whose data is the type of the stream's items.
        self._streams: dict[str | None, dict[str, dict[ToolEvent, ChunkMasker]]] = {}

    def mask(self, chunk: ChatResponse) -> list[ChatResponse]:
        """What a call still withholds precedes its result, and is dropped if the run ends without one."""
        calls = self._streams.setdefault(run_id := chunk.metadata.run_id, {})
        events = [masked for event in chunk.tool_events for masked in self._mask_event(event, calls)]
        for result in chunk.tool_results:
            for key, mask_chunk in calls.pop(result.tool_call_id, {}).items():
                events += self._build_events(key, mask_chunk(None))
        if chunk.is_terminal or not calls:
            del self._streams[run_id]
        if chunk.tool_events or not events:
            return [replace(chunk, _tool_events=tuple(events) or UNSET)]
        return [ChatResponse(EMPTY_GENERATIONS, chunk.metadata, _tool_events=tuple(events)), chunk]

    def _mask_event(
        self, event: ToolEvent, calls: dict[str, dict[ToolEvent, ChunkMasker]]
    ) -> list[ToolEvent]:
        data, scrub = event.data, self._secrets.scrub
        if isinstance(data, ChatResponse):
            key = replace(event, data=ChatResponse)
        elif isinstance(data, str) and not event.is_progress:
            key, data = replace(event, data=str), ChatResponse((Generation(AssistantMessage(data)),))
        else:  # An object cannot be changed, so one that shows a secret is replaced with its JSON form.
            serializable, text = event.to_serializable(), repr(data)
            masked = replace(scrub(replace(event, data=None)), data=scrub(serializable.data))
            return [event if masked == serializable and scrub(text) is text else masked]
        streams = calls.setdefault(event.call_id, {})
        mask_chunk = streams.get(key) or streams.setdefault(key, self._create_chunk_masker())
        return self._build_events(key, mask_chunk(data))

    def _build_events(self, key: ToolEvent, chunks: list[ChatResponse]) -> list[ToolEvent]:
        items = [chunk.text for chunk in chunks if chunk.text] if key.data is str else chunks
        return [replace(self._secrets.scrub(key), data=item) for item in items]


def mask_stored_events(chunks: list[ChatResponse], secrets: SecretMasker) -> list[ChatResponse]:
    """The events have JSON data. If a secret is split across a call's texts, the first gets all of them."""
    texts = defaultdict[ToolEvent, list[str]](list)
    for event in (event for chunk in chunks for event in chunk.tool_events if isinstance(event.data, str)):
        texts[replace(event, data=None)].append(event.data)
    masked_texts: dict[ToolEvent, Iterator[str]] = {}
    for key, deltas in texts.items():
        whole, masked = secrets.text("".join(deltas)), list(map(secrets.text, deltas))
        masked_texts[key] = iter(masked if "".join(masked) == whole else [whole])

    def mask_event(event: ToolEvent) -> ToolEvent:
        key, is_text = replace(event, data=None), isinstance(event.data, str)
        data = next(masked_texts[key], "") if is_text else secrets.scrub(event.data)
        return ToolEvent(secrets.text(event.call_id), secrets.text(event.name), data, event.is_progress)

    return [replace(c, _tool_events=tuple(map(mask_event, c.tool_events)) or UNSET) for c in chunks]
