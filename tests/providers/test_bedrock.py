"""Bedrock's requests, responses, framing and credentials, with botocore as the oracle."""

import asyncio
import json
import os
import pickle
import sys
import time

import boto3
import httpx
import pytest
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from botocore.eventstream import EventStreamBuffer

import reactive_chat as rc
from reactive_chat import AssistantMessage, Media, ToolCall, ToolMessage, ToolSpec, UserMessage, chat_model
from tests.support.protocols import bedrock as wire
from tests.support.recordings import aggregate_or_error, create_chunked_client, split_randomly
from tests.support.server import HANG, Reply, build_json_reply

CLAUDE, NOVA = "us.anthropic.claude-sonnet-4-5-20250929-v1:0", "amazon.nova-2-lite-v1:0"
ARN = "arn:aws:bedrock:eu-west-3:123456789012:inference-profile/eu.anthropic.claude-opus-4-6-v1"
TOOL = ToolSpec("look", "Looks.")
TOOL_HISTORY = [
    UserMessage("Hi"),
    AssistantMessage([ToolCall("c1", "function", "look", '{"a":1}')]),
    ToolMessage(["No", Media("image/png", b"png")], "c1", is_error=True),
]


@pytest.fixture(autouse=True)
def clear_aws_environment(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(tmp_path / name))


def make_model(server, *events, name=CLAUDE, api_key="k-4711"):
    server.reply(Reply(*(events or wire.answer("Hi")), content_type=wire.CONTENT_TYPE))
    return chat_model(f"bedrock:{name}", base_url=server.url, api_key=api_key, retries=0)


def capture_body(server, prompt="Hi", name=CLAUDE, **options):
    make_model(server, name=name).call(prompt, **options)
    wire.check_request(server.requests[-1])
    return server.requests[-1].json


def test_request_matches_boto3(server):
    prompt = [rc.SystemMessage("Be brief."), *TOOL_HISTORY]
    capture_body(
        server, prompt, ARN, tools=[TOOL], tool_choice="look", max_tokens=9, stop="x", top_k=3, cache=True
    )
    cache, image = (
        {"cachePoint": {"type": "default"}},
        {"image": {"format": "png", "source": {"bytes": b"png"}}},
    )
    result = {"toolUseId": "c1", "content": [{"text": "No"}, image], "status": "error"}
    spec = {
        "name": "look",
        "description": "Looks.",
        "inputSchema": {"json": {"type": "object", "properties": {}}},
    }
    session = boto3.Session("id", "secret", region_name="eu-west-3")
    response = session.client("bedrock-runtime", endpoint_url=server.url).converse_stream(
        modelId=ARN,
        system=[{"text": "Be brief."}, cache],
        messages=[
            {"role": "user", "content": [{"text": "Hi"}]},
            {
                "role": "assistant",
                "content": [{"toolUse": {"toolUseId": "c1", "name": "look", "input": {"a": 1}}}],
            },
            {"role": "user", "content": [{"toolResult": result}, cache]},
        ],
        inferenceConfig={"maxTokens": 9, "stopSequences": ["x"]},
        toolConfig={"tools": [{"toolSpec": spec}, cache], "toolChoice": {"tool": {"name": "look"}}},
        additionalModelRequestFields={"top_k": 3},
    )
    assert list(response["stream"])[1]["contentBlockDelta"]["delta"] == {"text": "Hi"}
    actual, expected = server.requests
    assert (actual.path, actual.json) == (expected.path, expected.json)


def test_tool_history_is_valid_without_callable_tools(server):
    assert capture_body(server, TOOL_HISTORY)["toolConfig"]["tools"][0]["toolSpec"]["name"] == "look"
    body = capture_body(server, TOOL_HISTORY, NOVA, tools=[TOOL], tool_choice="none")
    assert "toolConfig" not in body and {"text": "No"} in body["messages"][2]["content"]


@pytest.mark.parametrize(
    ("name", "options", "fields"),
    [
        (CLAUDE, {"reasoning_effort": "low"}, {"thinking": {"type": "enabled", "budget_tokens": 2048}}),
        (ARN, {"reasoning_effort": "low"}, {"thinking": {"type": "adaptive", "display": "summarized"}}),
        (
            NOVA,
            {"reasoning_effort": "low"},
            {"reasoningConfig": {"type": "enabled", "maxReasoningEffort": "low"}},
        ),
        ("openai.gpt-oss-20b-1:0", {"reasoning_effort": "low"}, {"reasoning_effort": "low"}),
        (NOVA, {"top_k": 3}, {"inferenceConfig": {"topK": 3}}),
        (
            CLAUDE,
            {"tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False},
            {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}},
        ),
    ],
)
def test_options_map_to_publisher_specific_fields(server, name, options, fields):
    assert capture_body(server, name=name, **options)["additionalModelRequestFields"] == fields


def test_media_and_output_schema_are_encoded(server):
    pdf = Media("application/pdf", b"%PDF", name="a.b.pdf")
    message = UserMessage([pdf, pdf, Media("audio/mpeg", b"a"), Media.of("s3://bucket/v.mp4")])
    body = capture_body(
        server, [message], output_schema={"type": "object", "properties": {"a": {"type": "string"}}}
    )
    first, second, audio, video, text = body["messages"][0]["content"]
    assert (first["document"]["name"], second["document"]["name"]) == ("a b pdf", "a b pdf (2)")
    assert audio["audio"]["format"] == "mp3" and "s3Location" in video["video"]["source"] and text["text"]
    schema = body["outputConfig"]["textFormat"]["structure"]["jsonSchema"]["schema"]
    assert json.loads(schema)["additionalProperties"] is False


@pytest.mark.parametrize(
    ("content", "options", "pattern"),
    [
        ([Media.of("http://127.0.0.1/a.png")], {}, "s3"),
        ([Media("image/tiff", b"a")], {}, "image/tiff"),
        (" ", {}, "empty user message"),
        ("Hi", {"seed": 1}, "seed"),
        ("Hi", {"reasoning_budget": 2000}, "reasoning_budget"),
        ("Hi", {"output_schema": {"type": "object"}}, "output_schema"),
        ("Hi", {"tools": [TOOL], "parallel_tool_calls": False}, "parallel_tool_calls=False"),
    ],
)
def test_unsupported_input_raises_before_sending(server, content, options, pattern):
    with pytest.raises(rc.ConfigurationError, match=pattern):
        make_model(server, name=NOVA).call([UserMessage(content)], **options)
    assert not server.requests


def test_state_round_trips_from_streaming_and_non_streaming_responses(server):
    server_call, server_result = (
        {"toolUseId": "s", "name": "code", "type": "server_tool_use"},
        {"toolUseId": "s", "type": "result"},
    )
    thinking = [
        {"reasoningContent": fragment}
        for fragment in ({"text": "Hm"}, {"signature": "si"}, {"signature": "g"})
    ]
    blocks = [
        {"reasoningContent": {"reasoningText": {"text": "Hm", "signature": "sig"}}},
        {"reasoningContent": {"redactedContent": "YWI="}},
        {"toolUse": server_call | {"input": {"a": 1}}},
        {"toolResult": server_result | {"content": [{"text": "2"}]}},
        {"text": "It is "},
        {"citationsContent": {"content": [{"text": "two"}], "citations": [{"title": "Sums"}]}},
        {"image": {"format": "png", "source": {"bytes": "YWI="}}},
    ]
    model = make_model(
        server,
        *wire.encode_block(0, *thinking),
        *wire.encode_block(
            1, *({"reasoningContent": {"redactedContent": fragment}} for fragment in ("YQ==", "Yg=="))
        ),
        *wire.encode_block(2, {"toolUse": {"input": '{"a":1}'}}, start={"toolUse": server_call}),
        *wire.encode_block(3, {"toolResult": [{"text": "2"}]}, start={"toolResult": server_result}),
        *wire.encode_block(4, {"text": "It is "}, {"novel": 1}),
        wire.event("novel", delta=3),
        *wire.encode_block(5, {"citation": {"title": "Sums"}}, {"text": "two"}),
        *wire.encode_block(6, {"image": {"source": {"bytes": "YWI="}}}, start={"image": {"format": "png"}}),
        *wire.ending(cacheReadInputTokens=100, cacheWriteInputTokens=20),
    )
    streamed = rc.ChatResponse.from_json(model.call("Hi").to_json())
    assert streamed.metadata.usage == rc.Usage(125, 1, 126, 100, 20)
    assert streamed.result.metadata.extras == {"citations": [{"title": "Sums"}]}
    server.reply(build_json_reply({"output": {"message": {"content": blocks}}, "stopReason": "end_turn"}))
    assert model.call("Hi").result.output == streamed.result.output
    history = [UserMessage("Hi"), streamed.result.output, UserMessage("More")]
    _, reply, question = capture_body(server, history)["messages"]
    assert reply["content"] == blocks[:-1] and blocks[-1] in question["content"]  # Only users send images.
    assert "reasoningContent" not in str(capture_body(server, history, NOVA))


def test_parallel_tool_results_are_sent_in_call_order(server):
    reply = make_model(server, *wire.tool_answer(("a", "look", {"x": 1}), ("b", "look", {}))).call("Hi")
    body = capture_body(
        server, [UserMessage("Hi"), *reply.messages, ToolMessage("2", "b"), ToolMessage("1", "a")]
    )
    assert wire.SECRET in str(body) and wire.results(server.requests[-1]) == ["1", "2"]


TEXT_FRAME = wire.answer("Hi")[1]


@pytest.mark.parametrize(
    ("invalid_frame", "error_type", "message"),
    [
        (wire.ERROR_EVENT, rc.ServerError, "It broke"),
        (wire.encode_exception("throttlingException"), rc.RateLimitError, "It broke"),
        (wire.encode_exception("validationException"), rc.BadRequestError, "It broke"),
        (wire.encode_exception("serviceUnavailableException"), rc.OverloadedError, "It broke"),
        (wire.encode_frame({":message-type": "error", ":error-message": "Oh"}), rc.ServerError, "Oh"),
        (TEXT_FRAME[:-1] + bytes([TEXT_FRAME[-1] ^ 1]), rc.MalformedStreamError, "checksum"),
        (b"\1" + TEXT_FRAME[1:], rc.MalformedStreamError, "prelude"),
        (wire.encode_prelude(2**31, 0), rc.MalformedStreamError, "limit"),
        (wire.encode_prelude(0, 0), rc.MalformedStreamError, "headers"),
        (wire.encode_frame({}, raw_headers=b"\5a"), rc.MalformedStreamError, "headers"),
    ],
    ids=range(10),
)
def test_invalid_frame_raises_immediately_after_preceding_events(server, invalid_frame, error_type, message):
    texts = []
    with pytest.raises(error_type, match=message):
        for chunk in make_model(server, TEXT_FRAME + invalid_frame, HANG).stream(
            "Hi", timeouts=rc.Timeouts(idle=30)
        ):
            texts.append(chunk.text)
    assert texts == ["Hi"]


def decode_chunks(chunks):
    client = create_chunked_client(chunks)
    model = chat_model("bedrock:m", base_url="http://127.0.0.1", api_key="k", http_client=client, retries=0)
    return aggregate_or_error(model.stream("Hi"))


def test_body_is_truncated_unless_it_ends_at_a_frame_boundary_after_stop():
    *events, usage = wire.answer("Hi")
    body = b"".join(events) + usage
    complete_sizes = [
        size
        for size in range(len(body) + 1)
        if not isinstance(decode_chunks([body[:size]]), rc.TruncatedStreamError)
    ]
    assert complete_sizes == [len(body) - len(usage), len(body)]


def test_all_header_types_parse_as_in_botocore():
    values = [b"", b"", b"1", b"12", b"1234", b"8" * 8, b"\0\1b", b"\0\1s", b"8" * 8, b"u" * 16]
    raw = b"".join(bytes([1, 97 + kind, kind]) + value for kind, value in enumerate(values))
    encode_frame = wire.encode_frame({":event-type": "contentBlockDelta"}, b'{"delta":{"text":"Hi"}}', raw)
    oracle = EventStreamBuffer()
    oracle.add_data(encode_frame)
    assert (
        decode_chunks([encode_frame, *wire.ending()]).text
        == json.loads(next(oracle).payload)["delta"]["text"]
    )


@pytest.mark.parametrize("page", [b"<html>Sign in</html>", b"Sign in", b'\xef\xbb\xbf{"message": "Sign in"}'])
def test_non_stream_body_is_quoted_in_the_error(page):
    assert "Sign in" in decode_chunks(split_randomly(page, 3)).message


def check_signature(request, url, credentials, region):
    oracle = AWSRequest("POST", url + request.path, data=request.body)
    names = request.headers["authorization"].split("SignedHeaders=")[1].partition(",")[0]
    for name in names.split(";"):
        oracle.headers[name] = request.headers[name]
    timestamp = oracle.context["timestamp"] = request.headers["x-amz-date"]
    date = timestamp[:8]
    signer = SigV4Auth(credentials, "bedrock", region)
    signature = signer.signature(signer.string_to_sign(oracle, signer.canonical_request(oracle)), oracle)
    assert request.headers["authorization"] == (
        f"AWS4-HMAC-SHA256 Credential={credentials.access_key}/{date}/{region}/bedrock/aws4_request, "
        f"SignedHeaders={names}, Signature={signature}"
    )
    assert request.headers.get("x-amz-security-token") == credentials.token


@pytest.mark.parametrize(
    ("name", "region", "token"), [(ARN, "eu-west-3", "a/b+c="), (CLAUDE, "us-west-2", None)]
)
def test_signature_matches_botocore(server, monkeypatch, name, region, token):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "AKID")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "very-secret")
    monkeypatch.setenv("AWS_SESSION_TOKEN", token or "")
    monkeypatch.setenv("AWS_REGION", "us-west-2")
    model = make_model(server, name=name, api_key=None)
    model.call("Hi")
    assert b"very-secret" not in pickle.dumps(model)
    pickle.loads(pickle.dumps(model)).call("Hé")
    for request in server.requests:
        check_signature(request, server.url, Credentials("AKID", "very-secret", token), region)


def test_profile_credentials_refresh_without_blocking_the_event_loop(server, tmp_path):
    expiration = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + 300))
    script = tmp_path / "keys.py"
    script.write_text(
        "import json, os, time; time.sleep(0.2); print(json.dumps(dict("
        f"Version=1, AccessKeyId=str(os.getpid()), SecretAccessKey='s', Expiration='{expiration}')))"
    )
    profile = f"[default]\nregion = ap-south-1\ncredential_process = {sys.executable} {script}\n"
    (tmp_path / "AWS_CONFIG_FILE").write_text(profile)
    model = make_model(server, api_key=None)

    async def count_ticks_during_call():
        call, ticks = asyncio.ensure_future(model.acall("Hi")), 0
        while not server.requests[request_count:] and not call.done():
            ticks += await asyncio.sleep(0.005, 1)
        await call
        return ticks

    for request_count in range(2):
        assert asyncio.run(count_ticks_during_call()) > 8, request_count
    first, second = (request.headers["authorization"].split("/") for request in server.requests)
    assert first[0] != second[0] and first[2] == "ap-south-1"


def test_unexpired_credentials_are_loaded_once(server, tmp_path):
    expiration = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + 3600))
    keys = tmp_path / "keys.json"
    keys.write_text(
        f'{{"Version": 1, "AccessKeyId": "A", "SecretAccessKey": "s", "Expiration": "{expiration}"}}'
    )
    (tmp_path / "AWS_CONFIG_FILE").write_text(
        f"[default]\nregion = ap-south-1\ncredential_process = cat {keys}\n"
    )
    model = make_model(server, api_key=None)
    model.call("Hi")
    keys.unlink()
    model.call("Hi")
    check_signature(server.requests[1], server.url, Credentials("A", "s"), "ap-south-1")


def test_error_names_the_missing_region_credentials_or_extra(server, monkeypatch):
    with pytest.raises(rc.ConfigurationError, match="No AWS region"):
        make_model(server, api_key=None)
    with pytest.raises(rc.AuthenticationError, match="No AWS credentials"):
        make_model(server, name=ARN, api_key=None).call("Hi")
    monkeypatch.setitem(sys.modules, "botocore.session", None)
    with pytest.raises(ImportError, match="aws"):
        make_model(server, name=ARN, api_key=None).call("Hi")
    assert not server.requests


def test_bearer_token_with_a_region_does_not_require_botocore(monkeypatch):
    monkeypatch.setitem(sys.modules, "botocore.session", None)
    monkeypatch.setenv("AWS_BEARER_TOKEN_BEDROCK", "k-4711")
    monkeypatch.setenv("AWS_REGION", "us-west-2")

    def echo_request(request):
        return httpx.Response(
            200, content=b"".join(wire.answer(request.url.host, request.headers["authorization"]))
        )

    client = httpx.AsyncClient(transport=httpx.MockTransport(echo_request), trust_env=False)
    text = chat_model("bedrock:m", http_client=client).call("Hi").text
    assert text == "bedrock-runtime.us-west-2.amazonaws.comBearer k-4711"
