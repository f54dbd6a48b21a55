"""Protocol-independent workloads: the requests and their expected responses."""

import json
import random
from itertools import chain
from typing import NamedTuple

WORDS = (
    " the", " of", " and", " a", " is", " light", " sky", " blue", " scatter", "ing", " wavelength", "s",
    " atmosphere", " molecules", " Rayleigh", " shorter", " because", " more", " than", " 450", " nm", ",",
    ".", ".\n\n", " **", ' "', "\\", "’s", " café", " —", "天空", " 🌤",
)  # fmt: skip
STAGGER_SECONDS = 0.002


class ChatInput(NamedTuple):
    """A request. Each client converts it to its native format before timing starts."""

    messages: list[dict]  # in the Chat Completions format; content is a str, or None beside tool calls
    tools: list[dict]  # each has a name, a description and parameters (a JSON schema)


class Load(NamedTuple):
    """`streams` concurrent callers each send `requests` requests. A response has `chunks` deltas."""

    # CPU is reported per "chunk", per "request", or per "process" from its start.
    # Per "stream" it is memory instead: the server pauses each stream halfway until all are open.
    unit: str
    chunks: int = 1
    streams: int = 1
    requests: int = 1
    interval: float = 0  # seconds between chunks
    messages: int = 1
    tools: int = 0
    tool_rounds: int = 0  # in the history; only the Chat Completions clients convert them

    @property
    def is_cold_start(self):
        return self.unit == "process"

    @property
    def measures_memory(self):
        return self.unit == "stream"

    @property
    def units(self):
        return self.streams * self.requests * (self.chunks if self.unit == "chunk" else 1)

    def supports_protocol(self, protocol):
        return protocol == "openai" or not self.tool_rounds

    def reduce_length(self):
        return self._replace(chunks=max(1, self.chunks // 10), requests=max(1, self.requests // 10))

    def reduce_size(self):
        return self.reduce_length()._replace(streams=max(1, self.streams // 10))

    def create_warm_up(self):
        """Return a short load with the same stream count, so that connections are open before timing."""
        if self.measures_memory:
            return self._replace(unit="request", streams=1)
        return self._replace(requests=0) if self.is_cold_start else self.reduce_length()

    def generate_tokens(self):
        return _generate_tokens(self.chunks, seed=0)

    def build_input(self):
        rounds = [_build_tool_round(index, self.tools) for index in range(self.tool_rounds)]
        text_count = self.messages - sum(map(len, rounds))
        roles = ["assistant" if index % 2 else "user" for index in reversed(range(text_count))]
        if len(roles) > 1:
            roles[0] = "system"
        messages = []
        for index, role in enumerate(roles):
            messages.append({"role": role, "content": _generate_text(index)})
            if role == "user":
                user_index, user_count = index // 2, text_count // 2
                messages += chain.from_iterable(rounds[user_index::user_count] if rounds else ())
        return ChatInput(messages, [_build_tool(index) for index in range(self.tools)])

    def matches_request(self, body):
        """Whether a request's body, in any JSON protocol, contains every message and tool."""
        call_count = sum(map(_count_calls, range(self.tool_rounds)))
        counts = body.count(b'"message_'), body.count(b'"lookup_'), body.count(b'"call_')
        return counts == (self.messages, self.tools + call_count, 2 * call_count)


LOADS = {
    "burst": Load("chunk", chunks=10_000),
    "paced-100": Load("chunk", chunks=100, streams=100, interval=0.02),
    "paced-1000": Load("chunk", chunks=30, streams=1_000, interval=0.1),
    "requests": Load("request", requests=300),
    "history": Load("request", requests=20, messages=1_000, tools=50),
    "tool-history": Load("request", requests=20, messages=1_000, tools=50, tool_rounds=360),
    "startup": Load("process"),
    "memory": Load("stream", chunks=20, streams=5_000, interval=0.01),
}


def _generate_tokens(count, seed):
    return random.Random(seed).choices(WORDS, k=count)


def _generate_text(index, token_count=60):
    return f"message_{index}:" + "".join(_generate_tokens(token_count, seed=index))


def _count_calls(round_index):
    return 1 if round_index % 3 else 2


def _build_tool_round(index, tool_count):
    """Return an assistant message with calls, and their results. Every fourth has text before its calls."""
    has_text = index % 4 == 0
    reply = {
        "role": "assistant",
        "content": _generate_text(index, 15) if has_text else None,
        "tool_calls": [],
    }
    results = []
    for call_index in range(_count_calls(index)):
        call_id = f"call_{index:020x}{call_index:04x}"
        # Each message has exactly one marker for `matches_request` to count.
        query = _generate_text(index, 8).removeprefix("message_" if has_text or call_index else "")
        arguments = json.dumps({"query": query, "limit": 10, "tags": ["sky", "light"]}, ensure_ascii=False)
        function = {"name": f"lookup_{(index + call_index) % tool_count}", "arguments": arguments}
        reply["tool_calls"].append({"id": call_id, "type": "function", "function": function})
        results.append({"role": "tool", "content": _generate_text(index), "tool_call_id": call_id})
    return [reply, *results]


def _build_tool(index):
    return {
        "name": f"lookup_{index}",
        "description": f"Search catalogue {index} and return the records that match best.",
        "parameters": {
            "type": "object",
            "properties": {
                "query": {"type": "string", "description": "Words to look for."},
                "limit": {"type": "integer", "description": "The most records to return."},
                "order": {"type": "string", "enum": ["newest", "oldest", "relevance"]},
                "tags": {"type": "array", "items": {"type": "string"}},
            },
            "required": ["query"],
        },
    }
