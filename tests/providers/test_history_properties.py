"""Seeded property tests: any damaged history becomes a request that the protocol accepts."""

import json
import random
import re
from functools import cache
from itertools import count

import msgspec
import pytest

from reactive_chat import (
    AssistantMessage,
    Media,
    ProviderState,
    Reasoning,
    Refusal,
    SystemMessage,
    Text,
    ToolCall,
    ToolCallDelta,
    ToolMessage,
    ToolSpec,
    UserMessage,
    chat_model,
)
from tests.support import history_rules
from tests.support.protocols import anthropic, bedrock, dashscope, gemini, ollama, reply_in
from tests.support.protocols import openai_chat as chat
from tests.support.protocols import openai_responses as responses

TARGETS = {
    "openai:m": (chat, chat.check_request, history_rules.check_openai),
    "vllm:m": (chat, None, history_rules.check_template),
    "openai-responses:m": (responses, responses.check_request, history_rules.check_responses),
    "anthropic:claude": (anthropic, anthropic.check_request, history_rules.check_anthropic),
    "bedrock:anthropic.claude": (bedrock, bedrock.check_request, history_rules.check_bedrock),
    "bedrock:meta.llama": (bedrock, bedrock.check_request, history_rules.check_bedrock),
    "gemini:m": (gemini, gemini.check_request, history_rules.check_gemini),
    "ollama:m": (ollama, ollama.check_request, history_rules.check_ollama),
    "dashscope:m": (dashscope, dashscope.check_request, history_rules.check_dashscope),
}
SEEDS = range(30)
IMAGE = Media("image/png", b"png")
CALL_IDS = "a", "b", "", "functions.f:0", "x" * 70
TOOL_NAMES = "f", "f", "weather.get", "", "1st", "get weather<|channel|>", "天气", "n" * 200
ARGUMENTS = '{"a":1}', "{}", "", "null", "[1]", '"{\\"a\\":1}"', '{"a":', '{"a":"\n"}', "text", '{"a":1e999}'
BLANKS = "", " ", "\n\n"


class HistoryGenerator:
    """Each text from a user, an application or a tool has a unique marker, such as `<7>`."""

    def __init__(self, seed, reply):
        self.random, self.counter, self.reply = random.Random(seed), count(), reply

    def make_text(self):
        return f"<{next(self.counter)}>{self.random.choice(BLANKS)}"

    def make_content(self):
        choose, text = self.random.choice, self.make_text
        return choose(
            [text(), text(), choose(BLANKS), [], [choose(BLANKS), text(), " "], [IMAGE], [text(), IMAGE]]
        )

    def make_part(self):
        choose = self.random.choice
        call = ToolCall(choose(CALL_IDS), "function", choose(TOOL_NAMES), choose(ARGUMENTS))
        foreign_state = ProviderState("other", {"signature": "foreign", "type": "thinking"})
        return choose(
            [
                *(call, call, ToolCallDelta(0, choose(CALL_IDS), "f", '{"a'), IMAGE),
                *(Text("Answer "), Text(choose(BLANKS)), Refusal("No"), Text("", foreign_state)),
                *(Reasoning("Hm"), Reasoning("Hm", foreign_state), foreign_state, choose(self.reply.parts)),
            ]
        )

    def make_message(self):
        choose = self.random.choice
        match self.random.randrange(10):
            case 0:
                return SystemMessage(choose([self.make_text(), choose(BLANKS)]))
            case 1 | 2:
                return UserMessage(self.make_content())
            case 3 | 4 | 5:
                return ToolMessage(self.make_content(), choose(CALL_IDS), is_error=choose([True, False]))
            case 6:
                return choose([self.reply, AssistantMessage("Answer "), AssistantMessage(choose(BLANKS))])
        return AssistantMessage([self.make_part() for _ in range(self.random.randrange(5))])

    def make_history(self):
        messages = [self.make_message() for _ in range(self.random.randrange(14))]
        messages.insert(self.random.randint(0, len(messages)), UserMessage(self.make_text()))
        return messages


@pytest.fixture(params=TARGETS)
def target(request, server):
    """Return a function that sends a history and checks the request, and a signed reply of the same model."""
    protocol, check_request, check_rules = TARGETS[request.param]
    model = chat_model(request.param, base_url=server.url + protocol.URL_ENDING, api_key="key")
    server.reply(reply_in(protocol, protocol.tool_answer(("a", "f", {}), ("b", "f", {}))))
    reply = model.call("Hi").result.output
    server.reply(reply_in(protocol, protocol.answer("Fine.")))

    def send_history(history, **options):
        model.call(history, **options)
        if check_request:
            check_request(server.requests[-1])
        check_rules(server.requests[-1].json)
        return server.requests[-1].json

    return send_history, reply


def split_request(body):
    """Return the system field and the list of messages."""
    messages = body.get("messages") or body.get("contents") or body["input"]
    system = body.get("system") or body.get("systemInstruction")
    return system, messages["messages"] if isinstance(messages, dict) else messages


def test_damaged_history_is_valid_and_loses_no_text(target):
    send_history, reply = target
    for seed in SEEDS:
        history = HistoryGenerator(seed, reply).make_history()
        options = [{}, {"tools": [ToolSpec("f")]}, {"tools": [ToolSpec("f")], "tool_choice": "none"}][
            seed % 3
        ]
        body = json.dumps(send_history(history, **options))
        expected = re.findall(r"<\d+>", "".join(message.text for message in history))
        assert sorted(re.findall(r"<\d+>", body)) == sorted(expected), seed
        assert "foreign" not in body, seed


def test_later_turns_do_not_change_earlier_messages(target):
    send_history, reply = target
    for seed in SEEDS:
        generator = HistoryGenerator(seed, reply)
        # DashScope has another format for every message once the prompt has an image.
        history = [UserMessage([IMAGE]), *generator.make_history(), UserMessage("Question")]
        system, messages = split_request(send_history(history))
        # A late system message may be appended to the system prompt.
        history += [AssistantMessage("Answer"), *(m for m in generator.make_history() if m.role != "system")]
        later_system, later_messages = split_request(send_history(history))
        assert (later_system, later_messages[: len(messages)]) == (system, messages), seed


class CustomString(str):
    pass


@cache
def create_subclass(base):
    return msgspec.defstruct("Custom", [("note", str, "")], bases=(base,), frozen=True)


def convert_to_subclass(value):
    fields = msgspec.structs.asdict(value)
    if isinstance(fields.get("content"), tuple):
        fields["content"] = [*map(convert_to_subclass, value.content)]
    for name in ("content", "arguments"):
        if isinstance(fields.get(name), str):
            fields[name] = CustomString(fields[name])
    return create_subclass(type(value))(**fields)


def test_subclasses_are_sent_as_their_base_types(target):
    send_history, reply = target
    results = [ToolMessage("42", call.id) for call in reply.tool_calls]
    for seed in range(4):
        history = [
            UserMessage(["Hi", IMAGE]),
            reply,
            *results,
            AssistantMessage("Answer"),
            UserMessage("And?"),
        ]
        history += HistoryGenerator(seed, reply).make_history()
        assert send_history([*map(convert_to_subclass, history)]) == send_history(history), seed
