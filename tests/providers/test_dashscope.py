"""DashScope's native protocol, with its SDK as the oracle for requests."""

import pytest

from reactive_chat import (
    AssistantMessage,
    ChatError,
    ChatResponse,
    ConfigurationError,
    MalformedStreamError,
    Media,
    SystemMessage,
    ToolMessage,
    ToolSpec,
    TruncatedStreamError,
    Usage,
    UserMessage,
    chat_model,
)
from reactive_chat.domain.parts import Reasoning
from tests.support.protocols.dashscope import answer, check_request, choice, event, results, tool_answer
from tests.support.server import Reply, build_json_reply

CUMULATIVE = {"extra_body": {"parameters": {"incremental_output": False}}}
URL_ERROR = build_json_reply({"code": "InvalidParameter", "message": "url error, please check url!"}, 400)
IMAGE = Media("image/png", b"png")
TOOL = ToolSpec("weather", "Looks outside")
OK = Reply(*answer("ok"))


def make_model(server, *replies, **options):
    url = server.reply(*replies or [OK]).url + "/api/v1"
    return chat_model("dashscope:org/qwen:1", base_url=url, api_key="sk-secret", retries=0, **options)


def assert_request_matches_sdk(server, messages, **parameters):
    from dashscope import Client

    with Client(api_key="sk-secret", base_url=server.url + "/api/v1", protocol="native") as client:
        list(client.chat.completions.create(model="org/qwen:1", messages=messages, stream=True, **parameters))
    actual, sdk_request = server.requests
    check_request(actual)
    assert (actual.path, actual.json) == (sdk_request.path, sdk_request.json)
    assert actual.headers["authorization"] == sdk_request.headers["authorization"]


def get_endpoints(server):
    return [request.path.split("/")[-2].removesuffix("-generation") for request in server.requests]


def test_options_match_the_sdk_request(server):
    shared_options = {
        "temperature": 0.5,
        "top_p": 0.9,
        "top_k": 3,
        "max_tokens": 9,
        "stop": ["x"],
        "seed": 1,
        "n": 2,
    }
    shared_options |= {"presence_penalty": 1.0, "top_logprobs": 2, "parallel_tool_calls": True}
    schema = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}
    schema["additionalProperties"] = False
    model = make_model(server, tools=[TOOL], tool_choice="required", output_schema=schema, **shared_options)
    model.call([SystemMessage("Be brief"), UserMessage("Hi")], reasoning_budget=50)
    function = {"name": "weather", "description": "Looks outside"}
    assert_request_matches_sdk(
        server,
        [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Hi"}],
        tools=[
            {"type": "function", "function": function | {"parameters": {"type": "object", "properties": {}}}}
        ],
        tool_choice={"type": "function", "function": {"name": "weather"}},
        response_format={
            "type": "json_schema",
            "json_schema": {"name": "output", "schema": schema, "strict": True},
        },
        logprobs=True,
        enable_thinking=True,
        thinking_budget=50,
        **shared_options,
    )


def test_media_and_cache_control_match_the_sdk_request(server):
    audio = Media("audio/wav", b"wav")
    make_model(server).call([UserMessage([IMAGE, audio, "What?"])], cache=True)
    content = [
        {"type": "image", "url": "data:image/png;base64,cG5n"},
        {"type": "audio", "data": "d2F2", "format": "wav"},
        {"type": "text", "text": "What?", "cache_control": {"type": "ephemeral"}},
    ]
    assert_request_matches_sdk(server, [{"role": "user", "content": content}])
    assert get_endpoints(server)[0] == "multimodal"


@pytest.mark.parametrize(
    ("effort", "expected"), [("none", (False, None)), ("low", (True, 2048)), ("max", (True, None))]
)
def test_reasoning_effort_maps_to_a_thinking_budget(server, effort, expected):
    make_model(server).call("Hi", reasoning_effort=effort)
    parameters = server.requests[0].json["parameters"]
    assert (parameters["enable_thinking"], parameters.get("thinking_budget")) == expected


@pytest.mark.parametrize(
    ("content", "options", "pattern"),
    [
        ([Media("application/pdf", b"%PDF")], {}, "application/pdf"),
        ("Hi", {"frequency_penalty": 1.0}, "frequency_penalty"),
        ("Hi", {"tools": [TOOL, ToolSpec("time")], "tool_choice": "required"}, "required"),
        ("Hi", {"output_schema": {"type": "object"}}, "output_schema"),
        ("Hi", {"reasoning_effort": "none", "reasoning_budget": 5}, "reasoning_budget"),
    ],
)
def test_unsupported_input_raises_before_sending(server, content, options, pattern):
    with pytest.raises(ConfigurationError, match=pattern):
        make_model(server).call([UserMessage(content)], **options)
    assert not server.requests


def test_text_prompt_falls_back_to_the_multimodal_endpoint(server):
    model = make_model(server, URL_ERROR, Reply(event(choice([{"text": "ok"}], "stop"))))
    assert [model.call("Hi").text, model.call("Hi").text] == ["ok", "ok"]
    assert get_endpoints(server) == ["text", "multimodal", "multimodal"]
    assert server.requests[1].json["input"]["messages"] == [{"role": "user", "content": [{"text": "Hi"}]}]


def test_rejected_image_does_not_change_the_endpoint_for_text(server):
    model = make_model(server, lambda request: URL_ERROR if "multimodal" in request.path else OK)
    with pytest.raises(ChatError, match="url error"):
        model.call([UserMessage([IMAGE, "What?"])])
    assert model.call("Hi").text == "ok"


def test_only_reasoning_from_the_same_origin_is_sent_back(server):
    model = make_model(server, Reply(*tool_answer(("a", "weather", {"x": 1}), ("b", "time", {}))), OK)
    reply = ChatResponse.from_json(model.call("Hi").to_json()).result.output
    history = [UserMessage("Hello"), AssistantMessage([Reasoning("Not ours."), "Yes?"]), UserMessage("Hi")]
    model.call([*history, reply, ToolMessage(["noon", IMAGE], "b"), ToolMessage("rain", "a", is_error=True)])
    request = server.requests[1]
    check_request(request)
    assert results(request) == ["Error: rain", "noon"] and get_endpoints(server) == ["text", "multimodal"]
    assert [
        m["reasoning_content"] for m in request.json["input"]["messages"] if "reasoning_content" in m
    ] == ["Thinking."]


def test_cumulative_events_are_converted_to_deltas(server):
    def make_calls(*arguments):
        return [{"id": f"c{n}", "function": {"name": "f", "arguments": a}} for n, a in enumerate(arguments)]

    outputs = [
        choice(reasoning_content="Hm"),
        choice("a", reasoning_content="Hmm"),
        choice([{"text": "aa"}], reasoning_content=""),
        choice("aa", tool_calls=make_calls('{"x":')),
        choice("aa", tool_calls=make_calls('{"x":{}}', "{")),
        choice("aa", "tool_calls", reasoning_content="Hmm", tool_calls=make_calls('{"x":{}}', '{"y":2}')),
    ]
    model = make_model(server, Reply(*map(event, outputs)), **CUMULATIVE)
    deltas = [chunk.result.output for chunk in model.stream("Hi") if chunk.result]
    assert [d.reasoning for d in deltas if d.reasoning] == ["Hm", "m"]
    assert [d.text for d in deltas if d.text] == ["a", "a"]
    assert [(c.id, c.name, c.arguments) for c in deltas[-1].tool_calls] == [
        ("c0", "f", '{"x":{}}'),
        ("c1", "f", '{"y":2}'),
    ]


def test_modified_cumulative_text_raises(server):
    with pytest.raises(MalformedStreamError, match="modified earlier text"):
        make_model(server, Reply(event({"text": "ab"}), event({"text": "xyz"})), **CUMULATIVE).call("Hi")


def test_null_string_is_not_a_finish_reason(server):
    with pytest.raises(TruncatedStreamError) as caught:
        make_model(server, Reply(event({"text": "a", "finish_reason": "null"}))).call("Hi")
    assert caught.value.partial.text == "a"


def test_usage_counts_the_prompt_once_and_sums_candidate_output(server):
    cache = {"prompt_tokens_details": {"cached_tokens": 1, "cache_creation_input_tokens": 2}}
    events = event(choice("a", "stop"), 2, **cache), event(choice("b", "length", 1), 3, **cache)
    response = make_model(server, Reply(*events)).call("Hi", n=2)
    assert [(g.output.text, g.metadata.finish_reason) for g in response.generations] == [
        ("a", "stop"),
        ("b", "length"),
    ]
    assert response.metadata.usage == Usage(5, 5, 10, 1, 2)


def test_search_results_are_accumulated_and_deduplicated(server):
    page = {"index": 1, "title": "Rain"}
    search_results = [[page], [], [page], []]
    events = [event(choice("a") | {"search_info": {"search_results": pages}}) for pages in search_results]
    response = make_model(server, Reply(*events, event(choice(finish="stop")))).call("Hi")
    assert response.metadata.provider_metadata["search_info"] == {"search_results": [page]}


def test_non_streaming_response_preserves_image_logprobs_and_unknown_blocks(server):
    output = choice([{"text": "a"}, {"image": IMAGE.as_url}, {"ocr_result": {"k": 1}}], "stop")
    output["choices"][0]["logprobs"] = {"content": [{"token": "a", "logprob": -1.0}]}
    result = make_model(server, build_json_reply({"output": output, "usage": None})).call("Hi").result
    assert (result.output.text, result.output.media) == ("a", (IMAGE,))
    assert result.metadata.extras == {"ocr_result": [{"k": 1}]}
    assert result.metadata.logprobs[0]["token"] == "a"


def test_error_payload_without_an_event_type_is_classified(server):
    error = b'data:{"code":"Throttling.RateQuota","message":"Slow down"}\n\n'
    with pytest.raises(ChatError, match="Slow down") as caught:
        make_model(server, Reply(event(choice("a")), error)).call("Hi")
    assert type(caught.value).__name__ == "RateLimitError" and caught.value.partial.text == "a"


def test_translation_models_use_cumulative_decoding(server):
    server.reply(Reply(event(choice("a")), event(choice("ab", "stop"))))
    assert chat_model("dashscope:qwen-mt-plus", base_url=server.url, api_key="k").call("Hi").text == "ab"


@pytest.mark.parametrize("key", ["finish_reason", "fininshed_reason"])
def test_research_model_message_is_decoded_without_choices(server, key):
    events = [event({"message": {"content": "a"}, key: reason}) for reason in ("null", "stop")]
    result = make_model(server, Reply(*events)).call("Hi").result
    assert (result.output.text, result.metadata.finish_reason) == ("aa", "stop")
