"""Recorded provider responses, loaded from outside the repository, and their expected results."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

import httpx
import pytest

from reactive_chat import ChatError, ToolCall, ToolCallDelta, chat_model, operators
from reactive_chat.providers.vendors import VENDORS
from tests.support.server import Reply

ROOT = Path(__file__).resolve().parents[3] / "shared" / "recordings"
_PREFIXES = {"openai-chat": "openai"}
_BASE_PATHS = {"openai-chat": "/v1", "openai-responses": "/v1", "dashscope": "/api/v1"}


@dataclass
class Case:
    path: Path

    def __post_init__(self):
        self.metadata = json.loads(self.path.read_bytes())
        self.body = self.path.with_suffix(".body").read_bytes()
        self.protocol = self.path.parent.name
        self.prefix = _PREFIXES.get(self.protocol, self.protocol)
        self.expected = self.metadata["expected"]

    def build_reply(self):
        metadata = self.metadata
        return Reply(
            self.body,
            status=metadata["status"],
            content_type=metadata["content_type"],
            headers=metadata.get("headers"),
        )

    def create_model(self, url, **options):
        if self.metadata.get("incremental_output") is False:
            options["extra_body"] = {"parameters": {"incremental_output": False}}
        base_url = url + _BASE_PATHS.get(self.protocol, "")
        return chat_model(
            f"{self.prefix}:recorded", base_url=base_url, api_key="k-4711", retries=0, **options
        )

    def create_mock_model(self, server, **options):
        return self.create_model(server.reply(self.build_reply()).url, **options)

    def create_chunked_model(self, chunks, **options):
        reply = self.build_reply()
        client = create_chunked_client(chunks, reply.status, reply.headers)
        return self.create_model("http://127.0.0.1", http_client=client, **options)

    def check(self, outcome):
        """Assert that `outcome`, an aggregated response or an error, equals the expected result."""
        expected = self.expected
        if "error" in expected:
            assert isinstance(outcome, ChatError), f"expected an error, got {outcome!r}"
            assert expected["error"]["message_contains"] in str(outcome)
            assert outcome.status == self.metadata["status"]
            return
        if isinstance(outcome, ChatError):
            raise outcome
        for generation, expected_generation in zip(outcome.generations, expected["generations"], strict=True):
            _assert_generation_equal(generation, expected_generation)
        metadata = outcome.metadata
        usage = metadata.usage and {key: getattr(metadata.usage, key) for key in expected.get("usage") or ()}
        _assert_fields_equal(expected, id=metadata.id, model=metadata.model, usage=usage)


def load_cases(protocol="*"):
    """Return a pytest parameter for each recording of `protocol` whose provider is registered."""
    supported_cases = [
        case for case in map(Case, sorted(ROOT.glob(f"{protocol}/*.json"))) if case.prefix in VENDORS
    ]
    skipped_case = pytest.param(None, marks=pytest.mark.skip(reason=f"no recordings found in {ROOT}"))
    return [pytest.param(case, id=f"{case.protocol}/{case.path.stem}") for case in supported_cases] or [
        skipped_case
    ]


def create_chunked_client(chunks, status=200, headers=None):
    """Create an HTTP client that reads the body as exactly these `chunks`; a socket would merge some."""

    async def stream_body():
        for chunk in chunks:
            yield chunk

    transport = httpx.MockTransport(lambda _: httpx.Response(status, headers=headers, content=stream_body()))
    return httpx.AsyncClient(transport=transport, trust_env=False)


def split_randomly(body, max_size, seed=0):
    rng, chunks, start = random.Random(seed), [], 0
    while start < len(body):
        chunks.append(body[start : (start := start + rng.randint(1, max_size))])
    return chunks


def aggregate_or_error(flux):
    """Return the aggregated response of `flux`, or its `ChatError`."""
    try:
        return flux.pipe(operators.aggregate()).run()
    except ChatError as error:
        return error


def _assert_fields_equal(expected, **actual):
    names = actual.keys() & expected.keys()
    actual, expected = ({name: values[name] for name in names} for values in (actual, expected))
    assert actual == expected, f"got {actual}, expected {expected}"


def _assert_generation_equal(generation, expected):
    output, metadata = generation.output, generation.metadata
    _assert_fields_equal(
        expected,
        text=output.text,
        reasoning=output.reasoning,
        refusal=output.refusal,
        finish_reason=metadata.finish_reason,
        raw_finish_reason=metadata.raw_finish_reason,
    )
    if "tool_calls" not in expected:
        return
    calls = [part for part in output.parts if isinstance(part, (ToolCall, ToolCallDelta))]
    assert len(calls) == len(expected["tool_calls"]), f"got {calls}, expected {expected['tool_calls']}"
    for call, expected_call in zip(calls, expected["tool_calls"], strict=True):
        assert call.id and expected_call.get("id") in (None, call.id), f"got {call}, expected {expected_call}"
        arguments = json.loads(call.arguments) if isinstance(call, ToolCall) else "incomplete tool call"
        _assert_fields_equal(expected_call, name=call.name, arguments=arguments, raw_arguments=call.arguments)
