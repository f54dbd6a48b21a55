"""`fallback(recovery="continue")`: each protocol's prefix, the joined text, and when it restarts instead."""

import random
import threading
from decimal import Decimal

import pytest
from reactivex import operators as ops

from reactive_chat import (
    AllModelsFailedError,
    AssistantMessage,
    ChatClient,
    OverloadedError,
    Price,
    Reasoning,
    ToolCallDelta,
    ToolSpec,
    Usage,
    UserMessage,
    chat_model,
    fallback,
    rate_limited,
)
from reactive_chat import operators as chat
from reactive_chat.testing import record, replay
from tests.resilience.test_restart import create_failing_model, describe_chunks
from tests.support.openai_chat import encode_event, encode_response
from tests.support.protocols import anthropic, bedrock, dashscope, gemini, ollama, reply_in
from tests.support.server import HANG, TRUNCATE, Reply, Server, build_json_reply
from tests.support.streams import collect_items


@pytest.fixture
def server():
    with Server() as running:
        yield running


def create_backup(server, name="vllm:backup", path="/v1", **options):
    return chat_model(name, base_url=server.url + path, api_key="sk-test-key", retries=0, **options)


def create_model(backup, *steps):
    return fallback(create_failing_model(*(steps or ["The sky", " is "])), backup, recovery="continue")


@pytest.mark.parametrize(
    ("provider", "path", "message_fields", "body_fields"),
    [
        ("deepseek", "/beta", {"prefix": True}, {}),
        ("mistral", "/v1", {"prefix": True}, {}),
        ("moonshot", "/v1", {"partial": True}, {}),
        ("qwen", "/v1", {"partial": True}, {}),
        ("llamacpp", "/v1", {}, {}),
        ("vllm", "/v1", {}, {"continue_final_message": True, "add_generation_prompt": False}),
    ],
)
def test_a_chat_completions_vendor_gets_its_prefix_fields(
    server, provider, path, message_fields, body_fields
):
    server.reply(Reply(*encode_response(" blue.")))
    model = create_model(create_backup(server, f"{provider}:some-model"))
    assert "".join(model.stream("Hi").pipe(chat.extract_text())) == "The sky is blue."
    (request,) = server.requests
    assert request.path == f"{path}/chat/completions"
    assert request.json["messages"][-1] == {"role": "assistant", "content": "The sky is", **message_fields}
    assert body_fields.items() <= request.json.items()


@pytest.mark.parametrize(
    ("protocol", "name", "options", "is_continued"),
    [
        (anthropic, "claude-haiku-4-5", {}, True),
        (anthropic, "claude-haiku-4-5", {"reasoning_effort": "low"}, False),
        (anthropic, "claude-sonnet-4-6", {}, False),
        (anthropic, "claude-opus-5-5", {}, False),
        (bedrock, "us.anthropic.claude-sonnet-4-5-20250929-v1:0", {}, True),
        (bedrock, "us.anthropic.claude-opus-4-6-v1", {}, False),
        (bedrock, "us.amazon.nova-pro-v1:0", {}, True),
        (bedrock, "us.amazon.nova-2-lite-v1:0", {}, False),
        (dashscope, "qwen-plus", {}, True),
        (ollama, "llama3", {}, False),
        (gemini, "gemini-2.5-flash", {}, False),
    ],
)
def test_the_protocol_and_the_model_must_both_accept_a_prefix(server, protocol, name, options, is_continued):
    server.reply(reply_in(protocol, *protocol.answer(" blue.")))
    backup = create_backup(server, f"{protocol.PREFIX}:{name}", protocol.URL_ENDING, **options)
    expected = "The sky is blue." if is_continued else "The sky is | blue."
    assert describe_chunks(create_model(backup).stream("Hi")) == expected
    (request,) = server.requests
    assert ('"The sky is"' in request.body.decode()) == is_continued
    assert (b'"partial":true' in request.body) == (protocol is dashscope)


@pytest.mark.parametrize(
    ("emitted", "generated", "expected"),
    [
        ("The sky", " is blue", "The sky is blue"),
        ("The sky ", "is blue", "The sky is blue"),
        ("The sky ", " is blue", "The sky is blue"),
        ("The sky ", "The sky is blue", "The sky is blue"),
        ("\nThe sky", "The sky is blue", "\nThe sky is blue"),
        ("One.\n", "\n\nTwo.", "One.\n\nTwo."),
        ("One.\n\n", " Two.", "One.\n\nTwo."),
        ("if x:\n  ", "\n    pass", "if x:\n    pass"),
        ("Then\n", "The end", "Then\nThe end"),
        ("Then\n", "The", "Then\nThe"),
        ("Done.", "Done.", "Done."),
        ("Done.", "", "Done."),
        ("#", "# Title", "## Title"),
    ],
)
def test_no_text_is_repeated_or_lost_wherever_the_deltas_are_cut(server, emitted, generated, expected):
    cuts = [random.Random(seed).randrange(len(generated) + 1) for seed in range(3)]
    for deltas in [list(generated), *([generated[:cut], generated[cut:]] for cut in cuts)]:
        server.reply(Reply(*encode_response(*deltas)))
        model = create_model(create_backup(server), emitted)
        assert describe_chunks(model.stream("Hi")) == expected


@pytest.mark.parametrize(
    ("steps", "prompt", "options"),
    [
        (["Old", ToolCallDelta(0, "call_1", "search", '{"q')], "Hi", {}),
        ([Reasoning("Hm")], "Hi", {}),
        (["Old"], "Hi", {"n": 2}),
        (["Old"], "Hi", {"output_schema": {"type": "object"}}),
        (["Old"], "Hi", {"extra_body": {"response_format": {"type": "json_object"}}}),
        (["Old"], "Hi", {"tools": [ToolSpec("f", "", {"type": "object"})], "tool_choice": "required"}),
        (["Old"], [UserMessage("Hi"), AssistantMessage("Well,")], {}),
    ],
)
def test_output_that_a_prefix_cannot_represent_is_restarted(server, steps, prompt, options):
    server.reply(Reply(*encode_response("New")))
    assert describe_chunks(create_model(create_backup(server), *steps).stream(prompt, **options)).endswith(
        "|New"
    )
    assert ["continue_final_message" in request.json for request in server.requests] == [False]


def test_a_schema_in_the_prompt_is_continued(server):
    server.reply(Reply(*encode_response("2]")))
    client = ChatClient(create_model(create_backup(server), "[1,"), output_mode="prompt")
    assert list(client.prompt("Hi").output(list[int]).stream().items()) == [1, 2]


@pytest.mark.parametrize(
    "reply",
    [
        build_json_reply({"error": {"message": "The last message must be the user's"}}, 400),
        Reply(encode_event("The sky over the sea was"), HANG),
    ],
)
def test_a_rejected_or_ignored_prefix_restarts_the_same_model(server, reply):
    def create_stream():
        server.reply(reply, Reply(*encode_response("New")))
        return create_model(create_backup(server), "The sky over the sea is").stream("Hi")

    assert describe_chunks(create_stream()) == "The sky over the sea is|New"
    error = collect_items(create_stream().pipe(chat.extract_text()))[1]
    assert (type(error), error.partial.text) == (OverloadedError, "The sky over the sea is")


def test_subscribers_see_one_request_and_each_part_has_its_own_price(server):
    server.reply(Reply(*encode_response(" blue", ".")))
    stream = create_model(create_backup(server), Reasoning("Hm"), "The sky is").stream("Hi", max_tokens=100)
    assert len({chunk.metadata.request_id for chunk in stream}) == 1
    assert server.requests[0].json["max_tokens"] == 97
    response = stream.pipe(chat.aggregate()).run()
    assert (response.text, response.result.output.reasoning) == ("The sky is blue.", "Hm")
    assert response.metadata.usage.get_counts() == Usage(15, 7).get_counts()
    prices = {"fake:first": Price(1_000_000, 0), "vllm:*": Price(0, 1_000_000)}
    assert stream.pipe(chat.accumulate_cost(prices)).run() == Decimal(12)


def test_a_stop_counts_both_requests(server):
    server.reply(Reply(encode_event(" blue"), HANG))
    signal, endings = threading.Event(), []
    stream = create_model(create_backup(server)).stream("Hi")
    set_signal = ops.do_action(lambda chunk: chunk.text == "blue" and signal.set())
    stream = stream.pipe(chat.on_end(endings.append), chat.stop_when(signal), set_signal, chat.aggregate())
    response = stream.run()
    assert response.text == "The sky is blue"
    assert response.metadata.usage.prompt_tokens == endings[0].usage.prompt_tokens > 10
    assert server.requests[0].client_disconnected.wait(60)


@pytest.mark.parametrize("is_nested", [False, True])
def test_a_continuation_that_fails_is_continued(server, is_nested):
    cut, backup = Reply(encode_event("The sky is blue"), TRUNCATE), create_backup(server)
    server.reply(cut, Reply(*encode_response(" today.")), cut)
    members = [create_model(backup)] if is_nested else [create_failing_model("The sky", " is "), backup]
    response = fallback(*members, backup, recovery="continue").stream("Hi").pipe(chat.aggregate()).run()
    assert [message.text for message in response.messages] == ["The sky is blue today."]
    assert server.requests[1].json["messages"][-1]["content"] == "The sky is blue"
    assert response.metadata.usage.prompt_tokens > 15
    error = collect_items(create_model(backup).stream("Hi"))[1]
    assert (type(error), error.partial.text) == (AllModelsFailedError, "The sky is blue")


def test_the_prefix_passes_through_a_members_wrappers(server, tmp_path):
    server.reply(Reply(*encode_response(" blue.")))
    path = tmp_path / "runs.jsonl"
    backup = fallback(create_backup(server, "openai:gpt-4o"), create_backup(server), recovery="restart")
    assert (
        describe_chunks(create_model(record(rate_limited(backup, rpm=100), path)).stream("Hi"))
        == "The sky is blue."
    )
    assert describe_chunks(create_model(replay(path)).stream("Hi")) == "The sky is blue."
    assert len(server.requests) == 1
