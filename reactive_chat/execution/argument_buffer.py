"""Accumulates the arguments of one tool call from incremental, cumulative or repeated fragments."""

from collections.abc import Mapping
from typing import Any

from reactive_chat._internal.lazy_regex import compile_lazily
from reactive_chat.domain.frozen import EMPTY
from reactive_chat.domain.tool_arguments import (
    escape_control_characters,
    is_json_object,
    is_truncated_json,
    normalize_tool_arguments,
    parse_tool_arguments,
)

# In `{":1}`, for example, the brace may be the last character of a string.
_STRING_END = compile_lazily(r'\s*\{\s*"\s*(?:[:,}\]]|$)')


class ArgumentBuffer:
    """A snapshot is a fragment that begins with all text before it, and so replaces that text.

    After `{"a":`, the fragment `{"a":1}` may be a snapshot or a nested object. It is then appended, and
    later fragments or the tool's schema decide.
    """

    def __init__(self) -> None:
        self._fragments: list[str] = []
        # The index of the last fragment that may be a snapshot, and the text length from there on.
        self._snapshot_index = self._length = 0
        self._is_cumulative = False

    def __bool__(self) -> bool:
        return bool(self._fragments)

    def get_text(self) -> str:
        return "".join(self._fragments)

    def replace_text(self, text: str) -> None:
        self._fragments, self._snapshot_index, self._length = [text], 0, len(text)

    def append_fragment(self, fragment: str) -> str:
        """Add `fragment`, and return the part of it that is new."""
        if self._length == 2 and self.is_placeholder() and fragment.lstrip().startswith("{"):
            self.replace_text(fragment)
            return fragment
        if 0 < self._length <= len(fragment):
            previous = "".join(self._fragments[self._snapshot_index :])
            if fragment.startswith(previous) and previous.lstrip().startswith("{"):
                may_be_nested = previous.rstrip().endswith((":", "[", ",")) or _STRING_END.match(fragment)
                if self._is_cumulative or not may_be_nested:
                    self.replace_text(fragment)
                    self._is_cumulative = True
                    return fragment[len(previous) :]
                self._snapshot_index, self._length = len(self._fragments), 0
        self._fragments.append(fragment)
        self._length += len(fragment)
        return fragment

    def is_placeholder(self) -> bool:
        return self._length == 2 and self.get_text() == "{}"

    def is_complete(self) -> bool:
        ends_object = bool(self._fragments) and self._fragments[-1].rstrip().endswith("}")
        return ends_object and normalize_tool_arguments(self.get_text()) is not None

    def is_equivalent(self, arguments: str) -> bool:
        """Return whether `arguments` is the same complete object, whatever its spacing and key order."""
        if not (is_json_object(arguments) and self.is_complete()):
            return False
        text = self.get_text()
        return normalize_tool_arguments(text + arguments) == normalize_tool_arguments(text)

    def build_arguments(self, properties: Mapping[str, Any] = EMPTY) -> str | None:
        """Return the text of a JSON object, or None if the fragments are incomplete, invalid or ambiguous.

        A final snapshot that may also be the nested object of truncated arguments is accepted only if the
        schemas in `properties` exclude a nested object.
        """
        text = self.get_text()
        arguments = normalize_tool_arguments(text)
        if arguments or not 0 < self._snapshot_index == len(self._fragments) - 1:
            return arguments
        keys = parse_tool_arguments(self._fragments[-1]) or ()
        may_be_nested = any(_allows_object(properties.get(key)) for key in keys)
        if may_be_nested and is_truncated_json(escape_control_characters(text)):
            return None
        return normalize_tool_arguments(self._fragments[-1])


def _allows_object(schema: Any) -> bool:
    """Return whether a value of `schema` may be or contain an object."""
    if not isinstance(schema, Mapping):
        return True
    if variants := schema.get("anyOf"):
        return any(map(_allows_object, variants))
    if schema.get("type") == "array":
        return "prefixItems" in schema or _allows_object(schema.get("items"))
    return schema.get("type") not in ("string", "integer", "number", "boolean", "null")
