"""Incrementally serializes tool call arguments, which Vertex streams as values at JSON paths."""

import re
from typing import Any

import msgspec

_PATH_SEGMENT = re.compile(r"""\.([^.\[]+)|\[(\d+)\]|\['((?:[^'\\]|\\.)*)'\]|\["((?:[^"\\]|\\.)*)"\]""")


class ArgumentWriter:
    """Produces the JSON text that follows the opening `{`. Values must arrive in document order."""

    def __init__(self) -> None:
        self.expects_more = False
        """True while the last string value is incomplete."""
        self._path: list[str | int] = []
        # The keys or indexes written so far in each open container, outermost first.
        self._members: list[set[str | int]] = [set()]
        self._in_string = False

    def write_value(self, fragment: dict[str, Any]) -> str:
        path, string = _parse_path(fragment["jsonPath"]), fragment.get("stringValue")
        self.expects_more = bool(fragment.get("willContinue"))
        if self._in_string and path == self._path:
            return _encode_json(string or "")[1:-1]
        if string is None and not fragment.keys() & {"numberValue", "boolValue", "nullValue"}:
            return ""
        text = self._open_path(path)
        self._in_string = string is not None
        if self._in_string:
            return text + _encode_json(string)[:-1]
        return text + _encode_json(fragment.get("numberValue", fragment.get("boolValue")))

    def close(self) -> str:
        return self._close_containers(0) + "}"

    def _close_containers(self, depth: int) -> str:
        """Return the text that closes the current value and every container deeper than `depth`."""
        del self._members[depth + 1 :]
        brackets = ["]" if isinstance(segment, int) else "}" for segment in reversed(self._path[depth + 1 :])]
        return '"' * self._in_string + "".join(brackets)

    def _open_path(self, path: list[str | int]) -> str:
        common_depth, max_depth = 0, min(len(path), len(self._path)) - 1
        while common_depth < max_depth and path[common_depth] == self._path[common_depth]:
            common_depth += 1
        text = self._close_containers(common_depth) + "," * bool(self._path)
        for depth, segment in enumerate(path[common_depth:], common_depth):
            if depth > common_depth:
                text += "[" if isinstance(segment, int) else "{"
                self._members.append(set())
            members = self._members[depth]
            if segment in members or (isinstance(segment, int) and segment != len(members)):
                raise ValueError(f"tool call argument at path {path} is out of order")
            members.add(segment)
            text += "" if isinstance(segment, int) else _encode_json(segment) + ":"
        self._path = path
        return text


def _parse_path(path: str) -> list[str | int]:
    segments = path[1:] if path.startswith("$") else "." + path
    if not segments or _PATH_SEGMENT.sub("", segments):
        raise ValueError(f"invalid jsonPath {path!r:.100} in tool call arguments")
    return [
        int(index) if index else name or _unescape_key(single_quoted or double_quoted)
        for name, index, single_quoted, double_quoted in _PATH_SEGMENT.findall(segments)
    ]


def _unescape_key(name: str) -> str:
    as_json = re.sub(r'\\.|"', lambda match: {"\\'": "'", '"': '\\"'}.get(match[0], match[0]), name)
    return msgspec.json.decode(f'"{as_json}"', type=str)


def _encode_json(value: object) -> str:
    return msgspec.json.encode(value).decode()
