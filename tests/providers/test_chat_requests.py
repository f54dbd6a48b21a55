"""Request encoding for Chat Completions."""

import json
import re
from dataclasses import replace

import pytest

from reactive_chat import (
    AssistantMessage,
    ConfigurationError,
    Media,
    ToolCall,
    ToolMessage,
    ToolSpec,
    UserMessage,
    chat_model,
)
from tests.support.protocols.openai_chat import SECRET, answer, check_request, results, tool_answer
from tests.support.server import Reply, build_json_reply

PNG, PDF, WAV = Media("image/png", b"png"), Media("application/pdf", b"pdf"), Media("audio/wav", b"wav")
PDF_URL = Media.of("https://example.com/a.pdf")
TOOLS = [ToolSpec("f"), ToolSpec("g")]


@pytest.fixture
def send_request(server):
    def send_request(vendor, prompt="Hi", **options):
        server.reply(Reply(answer("a")))
        chat_model(f"{vendor}:org/m:free", base_url=f"{server.url}/v1", api_key="").call(prompt, **options)
        return server.requests[-1]

    return send_request


def make_tool_calls(*ids):
    return AssistantMessage([ToolCall(id, "function", "f") for id in ids])


def test_request_with_all_options_validates_against_the_sdk_types(send_request):
    schema = {"type": "object", "properties": {"a": {"type": "string"}}}
    options = {
        "max_tokens": 9,
        "seed": 1,
        "n": 2,
        "top_logprobs": 2,
        "reasoning_effort": "low",
        "cache": True,
    }
    options |= {"tools": TOOLS, "tool_choice": "g", "parallel_tool_calls": False, "output_schema": schema}
    request = send_request("openai", [UserMessage(["Look", "", PNG, PDF, WAV])], **options)
    check_request(request)
    body = request.json
    assert body["model"] == "org/m:free" and body["logprobs"] and body["parallel_tool_calls"] is False
    assert body["messages"][0]["content"][2:] == [
        {
            "type": "file",
            "file": {"filename": "document.pdf", "file_data": "data:application/pdf;base64,cGRm"},
        },
        {"type": "input_audio", "input_audio": {"data": "d2F2", "format": "wav"}},
    ]
    strict = schema | {"additionalProperties": False, "required": ["a"]}
    assert body["response_format"]["json_schema"] == {"name": "output", "schema": strict, "strict": True}


@pytest.mark.parametrize(
    "message",
    [
        {"role": "user", "content": "a", "more": 1},
        {"role": "user", "content": [{"type": "text", "text": "a", "more": 1}]},
        {"role": "user", "content": [{"type": "picture"}]},
        {"role": "tool", "content": "a", "tool_call_id": "1"},
    ],
)
def test_check_request_rejects_invalid_messages(send_request, message):
    request = send_request("openai")
    with pytest.raises((AssertionError, ValueError)):
        check_request(replace(request, body=json.dumps(request.json | {"messages": [message]})))


def test_result_media_follows_all_tool_results_and_errors_are_prefixed(send_request):
    tool_results = [ToolMessage("No", "2", is_error=True), ToolMessage(["Here", PNG], "1")]
    request = send_request("openai", ["Hi", make_tool_calls("1", "2"), *tool_results])
    check_request(request)
    assert results(request) == ["Here", "Error: No"]
    last_message = request.json["messages"][-1]
    assert last_message["role"] == "user" and last_message["content"][1]["image_url"]["url"] == PNG.as_url


def test_generated_image_is_included_in_the_history(send_request):
    request = send_request("openai", ["Draw", AssistantMessage([PNG]), "Bigger"])
    check_request(request)
    assert PNG.as_url.encode() in request.body


@pytest.mark.parametrize(("vendor", "pattern"), [("openai", ".{1,40}"), ("mistral", "[a-zA-Z0-9]{9}")])
def test_call_ids_match_the_vendor_pattern(send_request, vendor, pattern):
    ids = "x" * 41, "call_1"
    request = send_request(
        vendor, ["Hi", make_tool_calls(*ids), *(ToolMessage("ok", id) for id in ids), "More"]
    )
    messages = request.json["messages"]
    sent_ids = [call["id"] for call in messages[1]["tool_calls"]]
    assert all(re.fullmatch(pattern, id) for id in sent_ids) and sent_ids == [
        m["tool_call_id"] for m in messages[2:4]
    ]
    assert [m["role"] for m in messages[4:]] == ["user"]


def test_results_are_separated_from_a_question_only_if_the_server_requires_it(server):
    rejection = {"message": "Unexpected role 'user' after role 'tool'", "code": "3230"}
    server.reply(build_json_reply(rejection, status=400), Reply(tool_answer(("1", "f", {}))))
    model = chat_model("mistral:m", base_url=server.url, api_key="key")
    model.call(["Hi", make_tool_calls("a"), ToolMessage("ok", "a"), "More"])
    roles = [[message["role"] for message in request.json["messages"][2:]] for request in server.requests]
    assert roles == [["tool", "user"], ["tool", "assistant", "user"]]


@pytest.mark.parametrize(("vendor", "expected"), [("openai", ["One", "Two"]), ("vllm", ["One\n\nTwo"])])
def test_adjacent_user_messages_are_joined_unless_the_vendor_accepts_them(send_request, vendor, expected):
    assert [
        message["content"] for message in send_request(vendor, ["One", "Two"]).json["messages"]
    ] == expected


def test_signature_is_sent_only_to_its_origin(server, send_request):
    server.reply(Reply(tool_answer(("1", "f", {"a": 1}))))
    reply = chat_model("openai:m", base_url=server.url, api_key="").call("Hi").result.output
    history = ["Hi", AssistantMessage.from_json(reply.to_json()), ToolMessage("ok", "1")]
    check_request(origin_request := send_request("openai", history))
    assert reply.reasoning == "Thinking." and SECRET.encode() in origin_request.body
    assert SECRET.encode() not in send_request("groq", history).body


def test_placeholder_reasoning_is_added_when_the_vendor_requires_it(server):
    error = {"error": {"message": "The `reasoning_content` in the thinking mode must be passed back"}}
    server.reply(
        lambda r: Reply(answer("a")) if b"reasoning_content" in r.body else build_json_reply(error, 400)
    )
    model = chat_model("deepseek:m", base_url=server.url, api_key="")
    assert model.call(["Hi", make_tool_calls("1"), ToolMessage("ok", "1")]).text == "a"


@pytest.mark.parametrize(
    ("vendor", "options", "fields"),
    [
        ("mistral", {"seed": 1}, {"random_seed": 1}),
        ("vllm", {"top_k": 3, "reasoning_budget": 9}, {"top_k": 3, "thinking_token_budget": 9}),
        ("deepseek", {"reasoning_effort": "none"}, {"thinking": {"type": "disabled"}}),
        ("zai", {"reasoning_effort": "max"}, {"thinking": {"type": "enabled"}, "reasoning_effort": "max"}),
        ("qwen", {"reasoning_budget": 200}, {"enable_thinking": True, "thinking_budget": 200}),
        ("qwen", {"reasoning_budget": 0}, {"enable_thinking": False}),
        ("openrouter", {"reasoning_budget": 9}, {"reasoning": {"max_tokens": 9}}),
        ("openrouter", {"cache": True}, {"cache_control": {"type": "ephemeral"}}),
        ("together", {"top_logprobs": 3}, {"logprobs": 3}),
        ("openai", {"cache": True, "parallel_tool_calls": False, "tool_choice": "none"}, {}),
    ],
)
def test_options_map_to_vendor_specific_fields(send_request, vendor, options, fields):
    assert send_request(vendor, **options).json == send_request(vendor).json | fields


def test_named_tool_choice_is_emulated_with_required_and_one_tool(send_request):
    body = send_request("llamacpp", tools=TOOLS, tool_choice="g").json
    assert ([tool["function"]["name"] for tool in body["tools"]], body["tool_choice"]) == (["g"], "required")


@pytest.mark.parametrize(
    ("vendor", "media", "kind", "value"),
    [
        ("mistral", PDF_URL, "document_url", PDF_URL.url),
        ("mistral", WAV, "input_audio", "d2F2"),
        ("openrouter", PDF_URL, "file", {"filename": "document.pdf", "file_data": PDF_URL.url}),
        ("qwen", WAV, "input_audio", {"data": WAV.as_url, "format": "wav"}),
        ("vllm", WAV, "audio_url", {"url": WAV.as_url}),
    ],
)
def test_media_uses_the_vendor_specific_part_format(send_request, vendor, media, kind, value):
    assert send_request(vendor, [UserMessage([media])]).json["messages"][0]["content"] == [
        {"type": kind, kind: value}
    ]


@pytest.mark.parametrize(
    ("vendor", "part", "options", "pattern"),
    [
        ("openai", PDF_URL, {}, "by URL"),
        ("openai", Media("audio/ogg", b"a"), {}, "audio/ogg"),
        ("openai", Media("video/mp4", b"a"), {}, "video/mp4"),
        ("groq", PDF, {}, "application/pdf"),
        ("openai", "Hi", {"reasoning_budget": 9}, "reasoning_budget"),
        ("openai", "Hi", {"tool_choice": "required"}, "without tools"),
        ("deepseek", "Hi", {"output_schema": {"type": "object"}}, "output_schema"),
        ("zhipu", "Hi", {"tools": TOOLS, "tool_choice": "f"}, "tool_choice"),
    ],
)
def test_unsupported_input_raises_before_sending(server, send_request, vendor, part, options, pattern):
    with pytest.raises(ConfigurationError, match=pattern):
        send_request(vendor, [UserMessage([part])], **options)
    assert not server.requests
