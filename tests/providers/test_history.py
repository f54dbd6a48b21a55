"""How specific faults in a history are repaired, and which histories must remain as they are."""

import json

import pytest

from reactive_chat import (
    AssistantMessage,
    Media,
    ProviderState,
    Reasoning,
    SystemMessage,
    ToolCall,
    ToolMessage,
    ToolSpec,
    UserMessage,
    chat_model,
)
from tests.support.protocols import anthropic, bedrock, dashscope, gemini, ollama, reply_in
from tests.support.protocols import openai_chat as chat
from tests.support.protocols import openai_responses as responses
from tests.support.server import build_json_reply

PROTOCOLS = {module.PREFIX: module for module in (anthropic, bedrock, dashscope, gemini, ollama, responses)}
CALL = AssistantMessage([ToolCall("a", "function", "f")])
RESULT = ToolMessage("42", "a")
ANTHROPIC = "anthropic@127.0.0.1"
SEARCH = ProviderState(ANTHROPIC, {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}})
FOUND = ProviderState(ANTHROPIC, {"type": "web_search_tool_result", "tool_use_id": "s", "content": []})
THINKING = Reasoning("Hm", ProviderState(ANTHROPIC, {"type": "thinking", "signature": "sig"}))
SIGNED_BLOCK = {"type": "thinking", "thinking": "Hm", "signature": "sig"}


@pytest.fixture
def send(server):
    def send_history(name, history, *rejections, **options):
        protocol = PROTOCOLS.get(name.partition(":")[0], chat)
        server.reply(*rejections, reply_in(protocol, protocol.answer("Fine.")))
        chat_model(name, base_url=server.url + protocol.URL_ENDING, api_key="key").call(history, **options)
        return server.requests[-1].json

    return send_history


def get_roles(messages):
    return [message["role"] for message in messages]


def get_block_types(body):
    return [[block["type"] for block in anthropic.get_blocks(turn)] for turn in body["messages"]]


def test_call_without_a_result_gets_an_error_result(send):
    _, _, result, question = send("openai:m", ["Hi", CALL, "Stop"])["messages"]
    assert result["content"].startswith("Error: This call has no result") and question["content"] == "Stop"


def test_result_moves_to_its_call_and_an_exact_duplicate_is_omitted(send):
    messages = send("openai:m", ["Hi", CALL, "Wait", RESULT, RESULT, ToolMessage("43", "a")])["messages"]
    assert [message["content"] for message in messages[2:]] == ["42", "[Result of call a]\n\n43", "Wait"]


@pytest.mark.parametrize(
    "fields",
    [{}, {"id": "a b"}, {"name": "a.b"}, {"arguments": "null"}, {"state": ProviderState("other", {"a": 1})}],
)
def test_round_is_encoded_equally_whether_or_not_its_results_have_names(send, fields):
    call = ToolCall(**{"id": "a", "name": "f"} | fields)
    bodies = []
    for name in (call.name, ""):
        result = ToolMessage("42", call.id, name)
        rounds = [AssistantMessage([call, call]), result, result, *[AssistantMessage([call]), result] * 2]
        bodies += [send("anthropic:m", ["Hi", *rounds[start:]]) for start in (0, 3)]
    assert bodies[:2] == bodies[2:]


def test_reply_that_a_front_end_split_is_joined(send):
    second = AssistantMessage([ToolCall("b", "function", "f")])
    history = ["Hi", CALL, second, AssistantMessage("Looking"), ToolMessage("B", "b"), RESULT]
    messages = send("openai:m", history)["messages"]
    assert [message["content"] for message in messages] == ["Hi", "Looking", "42", "B"]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [("null", {}), ('"{\\"a\\":1}"', {"a": 1}), ("[1]", {"value": [1]}), ('{"a":', {"value": '{"a":'})],
)
def test_arguments_become_an_object(send, arguments, expected):
    history = ["Hi", AssistantMessage([ToolCall("a", "function", "f", arguments)]), RESULT]
    (call,) = send("openai:m", history)["messages"][1]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == expected


@pytest.mark.parametrize(
    ("tools", "expected"), [([], "files_read"), ([ToolSpec("files.read")], "files.read")]
)
def test_name_of_a_defined_tool_is_not_changed(send, tools, expected):
    history = ["Hi", AssistantMessage([ToolCall("a", "function", "files.read")]), RESULT]
    assert (
        send("vllm:m", history, tools=tools)["messages"][1]["tool_calls"][0]["function"]["name"] == expected
    )


def test_system_message_keeps_its_position_or_joins_the_system_prompt(send):
    history = [
        SystemMessage("A"),
        "Hi",
        SystemMessage("B"),
        AssistantMessage("Yes"),
        SystemMessage("C"),
        "So?",
    ]
    assert [block["text"] for block in send("anthropic:m", history)["system"]] == ["A", "B", "C"]
    contents = [message["content"] for message in send("vllm:m", history)["messages"]]
    assert contents == ["A\n\nB\n\nC", "Hi", "Yes", "So?"]
    for name, count in ("groq:m", 2), ("openrouter:openai/gpt-5", 2), ("groq:openai/gpt-oss-20b", 1):
        assert get_roles(send(name, history)["messages"]).count("system") == count
    assert get_roles(send("openai:m", history)["messages"]).count("system") == 3


def test_reply_before_a_final_system_message_is_not_a_prefix(send):
    body = send("anthropic:m", ["Hi", AssistantMessage("Yes"), SystemMessage("Summarize")])
    assert get_roles(body["messages"]) == ["user", "assistant", "user"]


@pytest.mark.parametrize(("name", "expected"), [("anthropic:m", "It is"), ("vllm:m", "It is ")])
def test_assistant_prefix_remains_the_last_message(send, name, expected):
    last = send(name, ["Hi", AssistantMessage("It is ")])["messages"][-1]
    assert (last["role"], anthropic.get_blocks(last)[0]["text"]) == ("assistant", expected)


@pytest.mark.parametrize(
    ("history", "expected"),
    [
        ([AssistantMessage([THINKING, SEARCH])], ["thinking", "server_tool_use"]),
        ([AssistantMessage([SEARCH, *CALL.parts]), RESULT], ["server_tool_use", "tool_use"]),
        (
            [AssistantMessage([SEARCH]), AssistantMessage([FOUND]), "More"],
            ["server_tool_use", "web_search_tool_result"],
        ),
        ([AssistantMessage(["Searching", THINKING, SEARCH]), "Stop"], ["text"]),
        ([AssistantMessage([FOUND, "Found"]), "More"], ["text"]),
    ],
    ids=["paused", "with a client call", "continued", "stopped", "result only"],
)
def test_server_call_is_sent_only_with_its_result_or_while_it_can_resume(send, history, expected):
    assert get_block_types(send("anthropic:claude", ["Hi", *history]))[1] == expected


def test_text_reply_is_not_merged_ahead_of_thinking(send):
    history = ["Hi", AssistantMessage("Hello"), AssistantMessage([THINKING, *CALL.parts]), RESULT]
    assert get_block_types(send("anthropic:claude", history))[3] == ["thinking", "tool_use"]


def test_container_is_sent_only_while_its_turn_is_paused(send):
    paused = [SEARCH, ProviderState(ANTHROPIC, {"container": "c"})]
    assert send("anthropic:claude", ["Hi", AssistantMessage(paused)])["container"] == "c"
    assert "container" not in send("anthropic:claude", ["Hi", AssistantMessage([*paused, FOUND]), "More"])


@pytest.mark.parametrize("field", ["previous_response_id", "conversation"])
def test_result_for_a_call_in_a_server_side_conversation_remains_a_result(send, field):
    items = send("openai-responses:m", [RESULT], extra_body={field: "id"})["input"]
    assert items == [{"type": "function_call_output", "call_id": "a", "output": "42"}]
    assert get_roles(send("openai-responses:m", [RESULT])["input"]) == ["user"]


def test_request_that_cannot_have_tool_blocks_has_the_tool_round_as_text(send):
    body = send("bedrock:m", ["Hi", CALL, RESULT], tool_choice="none")
    assert [turn["content"] for turn in body["messages"][1:]] == [
        [{"text": "[Call a: f({})]"}],
        [{"text": "[Result of call a]"}, {"text": "42"}],
    ]


@pytest.mark.parametrize(
    ("model", "mime_type", "turn_count"),
    [
        ("anthropic.claude", "application/pdf", 5),
        ("anthropic.claude", "image/png", 3),
        ("amazon.nova", "application/pdf", 3),
    ],
)
def test_bedrock_separates_results_from_a_document_for_claude(send, model, mime_type, turn_count):
    history = ["Hi", CALL, RESULT, UserMessage(["More", Media(mime_type, b"data")])]
    assert len(send(f"bedrock:{model}", history)["messages"]) == turn_count


def test_bedrock_moves_an_image_out_of_a_result_for_qwen(send):
    history = ["Hi", CALL, ToolMessage([Media("image/png", b"data")], "a")]
    blocks = send("bedrock:qwen.qwen3-vl", history)["messages"][2]["content"]
    assert [[*block] for block in blocks] == [["toolResult"], ["text"], ["image"]]


def test_bedrock_separates_results_from_a_question_for_llama(send):
    turns = send("bedrock:meta.llama", ["Hi", CALL, RESULT, "More"])["messages"]
    assert [[*block] for turn in turns[2:] for block in turn["content"]] == [
        ["toolResult"],
        ["text"],
        ["text"],
    ]
    assert len(turns) == 5


@pytest.mark.parametrize(
    ("name", "status", "message", "rejected_text"),
    [
        ("openai:m", 400, "System message must be at the beginning.", '"Late"'),
        ("openai-responses:m", 500, "Conversation roles must alternate user/assistant", '"Late"'),
        ("openai-responses:m", 400, "Cannot determine type of 'item'", '"content": "Yes"'),
        ("openai-compatible:m", 400, "The toolConfig field must be defined when using toolUse", "tool_calls"),
        ("openai-compatible:m", 400, "'messages.1' : property 'reasoning' is unsupported", "reasoning"),
        ("openai-compatible:m", 422, '"extra_forbidden","loc":["body","messages",0,"user","name"]', "Ann"),
    ],
)
def test_rejected_history_is_repaired_and_resent(send, server, name, status, message, rejected_text):
    reply = {"role": "assistant", "content": "Yes", "reasoning": "Hm"}
    history = [UserMessage("Hi", name="Ann"), CALL, RESULT, reply, SystemMessage("Late"), "More"]
    send(name, [SystemMessage("First"), *history], build_json_reply({"error": {"message": message}}, status))
    assert [rejected_text in json.dumps(request.json) for request in server.requests] == [True, False]


def test_name_is_sent_where_the_protocol_has_it(send):
    ann, bob = ({"role": "user", "content": "Hi", "name": name} for name in ("Ann Lee", "Bob"))
    assert [message["name"] for message in send("openai:m", [ann, bob])["messages"]] == ["Ann_Lee", "Bob"]
    assert send("vllm:m", [ann, bob])["messages"] == [{"role": "user", "content": "Ann Lee: Hi\n\nBob: Hi"}]
    assert not any("Ann" in json.dumps(send(name, [ann])) for name in ("mistral:m", "anthropic:m"))


def make_dict_history(call_fields=None, **fields):
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}} | (call_fields or {})
    return ["Hi", {"role": "assistant", "content": None, "tool_calls": [call], **fields}, RESULT]


@pytest.mark.parametrize(
    ("name", "expected_keys"),
    [
        ("openai-compatible:m", {"reasoning", "reasoning_details", "thinking_blocks"}),
        ("openrouter:m", {"reasoning", "reasoning_details"}),
        ("deepseek:m", {"reasoning_content"}),
        ("ollama:m", {"thinking"}),
        ("dashscope:m", {"reasoning_content"}),
        *((f"{vendor}:m", set()) for vendor in ("openai", "groq", "mistral")),
    ],
)
def test_reasoning_of_a_dict_is_sent_in_the_fields_that_the_vendor_reads(send, name, expected_keys):
    details = [{"type": "reasoning.text", "text": "Hm", "signature": "sig"}]
    body = send(
        name, make_dict_history(reasoning="Hm", reasoning_details=details, thinking_blocks=[SIGNED_BLOCK])
    )
    reply = body.get("input", body)["messages"][1]
    assert reply.keys() - {"role", "content", "tool_calls"} == expected_keys


@pytest.mark.parametrize(
    "fields",
    [
        {"thinking_blocks": [SIGNED_BLOCK], "reasoning_content": "Hm"},
        {"content": [SIGNED_BLOCK]},
        {
            "reasoning_details": [
                {"type": "reasoning.text", "text": "H", "signature": None, "format": "anthropic-claude-v1"},
                {"type": "reasoning.text", "text": "m", "signature": "sig", "format": "anthropic-claude-v1"},
                {"type": "reasoning.encrypted", "data": "other", "format": "openai-responses-v1"},
            ]
        },
    ],
    ids=["LiteLLM", "content part", "OpenRouter"],
)
def test_signed_thinking_of_a_dict_reaches_only_claude(send, fields):
    history = make_dict_history(**fields)
    assert send("anthropic:claude", history)["messages"][1]["content"][:-1] == [SIGNED_BLOCK]
    expected = {"reasoningContent": {"reasoningText": {"text": "Hm", "signature": "sig"}}}
    assert send("bedrock:anthropic.claude", history)["messages"][1]["content"][:-1] == [expected]
    for name in ("bedrock:amazon.nova", "gemini:m", "openai-responses:m"):
        assert '"sig"' not in json.dumps(send(name, history))


def test_thought_signature_of_a_dict_reaches_only_gemini(send):
    extra_content = {"google": {"thought_signature": "c2ln"}}
    history = make_dict_history({"extra_content": extra_content})
    assert send("gemini:m", history)["contents"][1]["parts"][0]["thoughtSignature"] == "c2ln"
    assert (
        send("openai:gemini-3-pro", history)["messages"][1]["tool_calls"][0]["extra_content"] == extra_content
    )
    assert not any("c2ln" in json.dumps(send(name, history)) for name in ("anthropic:m", "openai:m"))


def test_thought_signature_at_the_top_level_of_a_call_is_sent_back(send):
    history = make_dict_history({"thought_signature": "c2ln"})
    assert send("gemini:m", history)["contents"][1]["parts"][0]["thoughtSignature"] == "c2ln"
    assert send("openai-compatible:m", history)["messages"][1]["tool_calls"][0]["thought_signature"] == "c2ln"


def test_custom_call_is_sent_in_the_form_of_each_protocol(send):
    custom = {"name": "sql", "input": "select 1"}
    history = make_dict_history({"type": "custom", "custom": custom, "function": None})
    assert send("openai:m", history)["messages"][1]["tool_calls"] == [
        {"id": "a", "type": "custom", "custom": custom}
    ]
    assert send("openai-responses:m", history)["input"][1:] == [
        {"type": "custom_tool_call", "call_id": "a", **custom},
        {"type": "custom_tool_call_output", "call_id": "a", "output": "42"},
    ]
    assert send("anthropic:m", history)["messages"][1]["content"][0]["input"] == {"input": "select 1"}


@pytest.mark.parametrize("prefix", [*PROTOCOLS, "openai"])
def test_message_subclass_is_sent_as_its_base_type(send, prefix):
    class Question(UserMessage, frozen=True):
        author_id: int = 0

    class Reply(AssistantMessage, frozen=True):
        pass

    class Result(ToolMessage, frozen=True):
        pass

    history = [Question("Hi", author_id=7), Reply(CALL.content), Result("42", "a"), Question("And?")]
    assert send(f"{prefix}:m", history) == send(f"{prefix}:m", ["Hi", CALL, RESULT, "And?"])


def test_function_call_may_reuse_the_id_of_a_shell_call_that_the_reply_answered(send):
    items = [{"type": item_type, "call_id": "a"} for item_type in ("shell_call", "shell_call_output")]
    reply = AssistantMessage([ProviderState("openai-responses@127.0.0.1", {"item": item}) for item in items])
    body = send("openai-responses:m", ["Hi", reply, "Next", CALL, RESULT])
    assert body["input"][1:3] == items
    assert body["input"][-1] == {"type": "function_call_output", "call_id": "a", "output": "42"}
