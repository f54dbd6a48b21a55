"""Joins the streamed fragments of one choice's signed reasoning into the state that is sent back."""

from collections.abc import Iterable
from typing import Any

import msgspec

from reactive_chat.providers.wire import Json

_TEXT_KEYS = {"reasoning.summary": "summary", "thinking": "thinking"}
# Entries of LiteLLM's `provider_specific_fields`: those that describe one event, and incremental lists.
_EVENT_KEYS = frozenset(
    {"thinking_blocks", "reasoningContent", "citation", "compaction_start", "compaction_delta"}
)
_INCREMENTAL_KEYS = frozenset({"thought_signatures", "server_side_tool_invocations"})


class BlockJoiner(msgspec.Struct):
    """Joins fragments into blocks. A block ends with its signature, or where its type or index changes."""

    _blocks: list[tuple[Json, list[str]]] = []

    def add_fragments(self, fragments: Iterable[Json | None]) -> str:
        """Return the new text in `fragments`."""
        return "".join(map(self._add_fragment, filter(None, fragments)))

    def _add_fragment(self, fragment: Json) -> str:
        text = fragment.get(_get_text_key(fragment))
        if self._blocks and _is_same_block(block := self._blocks[-1][0], fragment, text):
            # Some gateways repeat the block's whole text with its signature.
            if fragment.get("signature") and text == "".join(self._blocks[-1][1]):
                text = None
            block.update({key: item for key, item in fragment.items() if item})
        elif "data" not in fragment or all(fragment != block for block, _ in self._blocks):
            self._blocks.append((fragment, []))
        if not isinstance(text, str):
            return ""
        self._blocks[-1][1].append(text)
        return text

    def build_blocks(self) -> list[Json]:
        return [
            block | {_get_text_key(block): "".join(texts)} if texts else block
            for block, texts in self._blocks
        ]


def _get_text_key(block: Json) -> str:
    return _TEXT_KEYS.get(block.get("type", ""), "text")


def _is_same_block(block: Json, fragment: Json, text: object) -> bool:
    if (
        "data" in fragment
        or block.get("type") != fragment.get("type")
        or block.get("index") != fragment.get("index")
    ):
        return False
    old, new = block.get("signature"), fragment.get("signature")
    return not old or old == new or not (text or new)


class ReasoningState(msgspec.Struct):
    text_field: str | None = None
    """The field in which the reasoning text arrived."""
    details: BlockJoiner = msgspec.field(default_factory=BlockJoiner)
    thinking_blocks: BlockJoiner = msgspec.field(default_factory=BlockJoiner)
    content_blocks: BlockJoiner = msgspec.field(default_factory=BlockJoiner)
    opaque_fields: Json = {}
    _provider_fields: Json = {}
    _items: dict[Any, Json] = {}

    def add_provider_fields(self, fields: Json) -> None:
        for key, value in fields.items():
            if key in _INCREMENTAL_KEYS and isinstance(value, list):
                previous = self._provider_fields.setdefault(key, [])
                previous += [item for item in value if item and item not in previous]
            elif value and key not in _EVENT_KEYS:
                self._provider_fields[key] = value

    def add_items(self, items: Iterable[Json | None]) -> None:
        """Add reasoning items of Responses. Each is complete, and replaces an earlier one with its id."""
        for item in filter(None, items):
            self._items[item.get("id") or len(self._items)] = item

    def build_data(self) -> Json:
        """Return the data of the `ProviderState`. The entries of `echo` are fields of the message."""
        details = self.details.build_blocks()
        echo = self.opaque_fields | {
            "reasoning_details": details,
            # Anthropic rejects a block that has no signature.
            "thinking_blocks": [
                block
                for block in self.thinking_blocks.build_blocks()
                if block.get("signature") or block.get("data")
            ],
            "reasoning_items": list(self._items.values()),
            "provider_specific_fields": self._provider_fields,
        }
        data = {
            "reasoning_field": None if details else self.text_field,
            "content_blocks": [
                _build_content_block(block)
                for block in self.content_blocks.build_blocks()
                if block.get("signature")
            ],
            "echo": {key: value for key, value in echo.items() if value},
        }
        return {key: value for key, value in data.items() if value}


def _build_content_block(block: Json) -> Json:
    """Restore the nested form of a signed part of `content`: Mistral's, or else Databricks'."""
    text, signature = block.get(_get_text_key(block), ""), block["signature"]
    if block["type"] == "thinking":
        return {"type": "thinking", "thinking": [{"type": "text", "text": text}], "signature": signature}
    return {"type": "reasoning", "summary": [{"type": "summary_text", "text": text, "signature": signature}]}
