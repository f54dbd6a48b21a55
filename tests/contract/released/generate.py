"""Write the files in this directory with the released code, which is commit 1b01071.

    git worktree add ../released 1b01071
    PYTHONPATH=../released python tests/contract/released/generate.py

Never run it against newer code. The tests import the same scenarios, so this module uses only the public
names of that commit. Its prompts, tool signatures and type names are part of the stored keys.
"""

import json
import sqlite3
import tempfile
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import httpx

import reactive_chat as rc
from reactive_chat import advisors
from reactive_chat import operators as chat
from reactive_chat.stores import SQLiteStore
from reactive_chat.testing import FakeChatModel, record

DIRECTORY = Path(__file__).parent
SECRET = "sk-4417"
ANSWER = f"Key {SECRET} is refunded."
TOOL_CALL = rc.ToolCall("call_1", "function", "refund_order", '{"order": 7}')
PRICES = {"fake:*": rc.Price(input=2, output=8)}


@dataclass
class Invoice:
    total: int


def refund_order(order: int) -> str:
    """Refund an order."""
    return f"Refunded {order}"


# Values

STATE = rc.ProviderState("anthropic", {"signature": "c2lnbmVk"})
USAGE = rc.Usage(30, 12, 42, cached_tokens=8, cache_write_tokens=4, reasoning_tokens=3, estimated=True)
IMAGE = rc.Media("image/png", data=b"\x89PNG\x00", name="chart.png")
TOOL_MESSAGE = rc.ToolMessage(("No such order", IMAGE), "call_1", "refund_order", True, "KeyError: 7")
ASSISTANT_MESSAGE = rc.AssistantMessage(
    (rc.Reasoning("Think", STATE), rc.Text("Héllo 世界", STATE), rc.Refusal("No"), TOOL_CALL),
    {"phase": "final"},
)
OPTIONS = rc.ChatOptions(
    temperature=0.5,
    max_tokens=100,
    stop=["END"],
    reasoning_effort="low",
    tools=[rc.ToolSpec("refund_order", "Refund an order.", {"type": "object"})],
    tool_choice="required",
    output_schema={"type": "object"},
    output_mode="prompt",
    extra_body={"user": "ann"},
    timeouts=rc.Timeouts(1, 2, 3, 4),
)
METADATA = rc.ChatResponseMetadata(
    id="response_1",
    model="gpt-test",
    usage=USAGE,
    provider="openai",
    provider_metadata={"tier": "flex"},
    rate_limit=rc.RateLimit(1, 2, 3.0, 4, 5, 6.0),
    timing=rc.Timing(0.25, 1.5),
    run_id="run_1",
    request_id="request_1",
    prompt_estimate=29,
    attached={"sources": ["returns.md"]},
)
GENERATION = rc.Generation(
    ASSISTANT_MESSAGE, rc.GenerationMetadata(rc.FinishReason.TOOL_CALLS, "tool_use", extras={"rating": 1}), 1
)
VALUES = {
    "usage": USAGE,
    "media": IMAGE,
    "options": OPTIONS,
    "tool_call": TOOL_CALL,
    "tool_message": TOOL_MESSAGE,
    "assistant_message": ASSISTANT_MESSAGE,
    "prompt": rc.Prompt(
        [rc.SystemMessage("Be brief."), rc.UserMessage(("Look", IMAGE)), ASSISTANT_MESSAGE, TOOL_MESSAGE],
        OPTIONS,
    ),
    "chunk": rc.ChatResponse(
        [rc.Generation(rc.AssistantMessage((rc.ToolCallDelta(0, "call_1", "f", '{"a'),)))]
    ),
    "terminal_chunk": rc.ChatResponse((), METADATA),
    "response": rc.ChatResponse([GENERATION], METADATA, [TOOL_MESSAGE], [ASSISTANT_MESSAGE, TOOL_MESSAGE]),
}


# Recordings


def stream_text(model):
    return list(rc.ChatClient(model, system="Be brief.", temperature=0.5).prompt("Hi").stream().content())


def stream_until_error(model):
    try:
        return stream_text(model)
    except rc.ChatError as error:
        return [type(error).__name__, error.partial.text]


def call_with_tools(model, **options):
    response = rc.ChatClient(model, tools=[refund_order], **options).prompt("Refund").call().chat_response()
    return [message.text for message in response.messages]


def stream_with_tools(model):
    return list(rc.ChatClient(model, tools=[refund_order]).prompt("Refund").stream().content())


def call_for_entity(model, tools=()):
    return rc.ChatClient(model, tools=tools).prompt("Total?").output(Invoice).call().entity()


TOOL_TEXTS = ["", "Refunded 7", "Done."]
# Each entry is the recorded model, the function that uses it, and that function's result.
RECORDINGS = {
    "text": (FakeChatModel("Hello there"), stream_text, ["Hello", " there"]),
    "error": (
        FakeChatModel(("Hel", rc.OverloadedError("Busy"))),
        stream_until_error,
        ["OverloadedError", "Hel"],
    ),
    "tools": (FakeChatModel(TOOL_CALL, "Done."), call_with_tools, TOOL_TEXTS),
    "streamed_tools": (FakeChatModel(TOOL_CALL, "Done."), stream_with_tools, ["Done."]),
    "required_tool": (
        FakeChatModel(TOOL_CALL, "Done."),
        lambda model: call_with_tools(model, tool_choice="required"),
        TOOL_TEXTS,
    ),
    "default_required_tool": (
        FakeChatModel(TOOL_CALL, "Done.", tool_choice="required"),
        call_with_tools,
        TOOL_TEXTS,
    ),
    "output_retry": (FakeChatModel("no JSON", '{"total": 3}'), call_for_entity, Invoice(3)),
    "output_validation_retry": (FakeChatModel('{"total": "x"}', '{"total": 3}'), call_for_entity, Invoice(3)),
    "tools_and_output_retry": (
        FakeChatModel(TOOL_CALL, "no JSON", '{"total": 3}'),
        lambda model: call_for_entity(model, [refund_order]),
        Invoice(3),
    ),
}


# Checkpoints


class CustomModel(rc.ChatModel):
    def __init__(self, model):
        self.model = model

    def stream(self, prompt, **options):
        return self.model.stream(prompt, **options)


def create_http_model(requests):
    """The base URL is part of the model's identity, so it is fixed, and a mock transport serves it."""

    def handle_request(request):
        requests.append(request)
        body = json.loads(request.content)
        call = {
            "index": 0,
            "id": "call_1",
            "function": {"name": TOOL_CALL.name, "arguments": TOOL_CALL.arguments},
        }
        needs_call = "tools" in body and body["messages"][-1]["role"] != "tool"
        delta, reason = (
            ({"tool_calls": [call]}, "tool_calls") if needs_call else ({"content": ANSWER}, "stop")
        )
        usage = {"prompt_tokens": 5, "completion_tokens": 4, "total_tokens": 9}
        event = {
            "id": "1",
            "choices": [{"index": 0, "delta": delta, "finish_reason": reason}],
            "usage": usage,
        }
        content = f"data: {json.dumps(event)}\n\ndata: [DONE]\n\n"
        return httpx.Response(200, content=content, headers={"content-type": "text/event-stream"})

    http_client = httpx.AsyncClient(transport=httpx.MockTransport(handle_request))
    return rc.chat_model(
        "openai:gpt-test", base_url="http://127.0.0.1:1/v1", api_key="k", http_client=http_client
    )


def create_fake_model(requests, *replies, **options):
    model = FakeChatModel(*replies, **options)
    model.prompts = requests
    return model


# Each function takes a factory of the fake model, and the list that collects the requests.
MODELS = {
    "plain": lambda create_model, _: create_model(),
    "fallback": lambda create_model, _: rc.fallback(create_model(), FakeChatModel("Backup", name="backup")),
    "hedge": lambda create_model, _: rc.hedge(
        create_model(), FakeChatModel("Backup", name="backup"), after=600
    ),
    "rate_limited": lambda create_model, _: rc.rate_limited(create_model(), rpm=500),
    "custom": lambda create_model, _: rc.fallback(CustomModel(create_model())),
    "http": lambda _, requests: create_http_model(requests),
    "http_fallback": lambda _, requests: rc.fallback(create_http_model(requests)),
}
# Each entry is the fake model's replies, the row's stream, and the row's value.
ROWS = {
    "text": ([ANSWER], lambda request: request.stream().content(), ANSWER),
    "tools": (
        [TOOL_CALL, ANSWER] * 2,
        lambda request: request.tools(refund_order).stream().content(),
        ANSWER,
    ),
    "redact": (
        [ANSWER],
        lambda request: request.stream().chat_response().pipe(chat.redact(SECRET), chat.extract_text()),
        "Key [REDACTED] is refunded.",
    ),
    "stop_at": (
        [ANSWER],
        lambda request: request.stream().chat_response().pipe(chat.stop_at(" is"), chat.extract_text()),
        f"Key {SECRET}",
    ),
    "entity": (
        ["no JSON", '{"total": 3}'] * 2,
        lambda request: request.output(Invoice).stream().entity(),
        Invoice(3),
    ),
}
CHECKPOINTS = [
    *((model, row) for model in MODELS for row in ("text", "tools")),
    *((model, "redact") for model in ("plain", "fallback", "rate_limited", "http")),
    *((model, "entity") for model in ("plain", "fallback", "custom")),
    ("plain", "stop_at"),
]


def run_batch(model_name, row_name, path):
    """Return the rows, and the requests that reached the innermost model."""
    requests, (replies, build_stream, _) = [], ROWS[row_name]
    client = rc.ChatClient(MODELS[model_name](lambda: create_fake_model(requests, *replies), requests))
    rows = rc.batch(
        ["a", "b"], lambda item: build_stream(client.prompt(item)), 1, checkpoint=path, progress=False
    )
    return list(rows), requests


def run_balance_batch(users, path, prompt="My balance?"):
    """Return the rows, and the users for whom the tool ran. The default `prompt` is equal for all users."""

    def get_balance(context: rc.ToolContext) -> str:
        executions.append(context["user"])
        return {"ann": "100", "bob": "7", "eve": "0"}[context["user"]]

    def stream_balance(user):
        return client.prompt(prompt.format(user)).context(user=user).stream().content()

    executions, client = [], rc.ChatClient(BalanceModel(), tools=[get_balance])
    return list(rc.batch(users, stream_balance, 1, checkpoint=path, progress=False)), executions


class BalanceModel(FakeChatModel):
    def __init__(self):
        call = rc.ToolCall("call_1", "function", "get_balance", "{}")
        super().__init__(lambda prompt: prompt.messages[-1].text if len(prompt.messages) > 1 else call)

    def identity(self):
        return "balance"


def run_chain_batch(path):
    """The released code stores the first step's secret unmasked."""

    def stream_chain(item):
        first = model.stream(item).pipe(chat.aggregate())
        return first.flat_map(lambda response: model.stream(response.text)).pipe(chat.redact(SECRET))

    model = FakeChatModel(ANSWER)
    return list(rc.batch(["a"], stream_chain, checkpoint=path, progress=False))


# SQLite stores


def create_conversation(path, model, function=refund_order):
    tools = [rc.tool(function, needs_approval=True)]
    client = rc.ChatClient(model, tools=tools, advisors=[advisors.memory(SQLiteStore(path))])
    return client.prompt().context(conversation_id="ann")


def create_budgets(path):
    store = SQLiteStore(path)
    return (
        advisors.budget(tokens=10_000, store=store, name="total", default_max_tokens=100),
        advisors.budget(money="2.50", per="user", period="day", store=store, prices=PRICES),
    )


def write_conversation(path):
    answer = rc.ChatResponse([rc.Generation(rc.AssistantMessage(ASSISTANT_MESSAGE.parts[:2]))])
    request = create_conversation(path, FakeChatModel(answer, TOOL_CALL))
    request.user("Look", IMAGE).call()
    request.user("Refund").call()


def write_ledger(path):
    client = rc.ChatClient(FakeChatModel(("Hi", rc.Usage(100, 10))), advisors=create_budgets(path))
    for user in "ann", "ann", "bob":
        client.prompt("Hi").context(user=user).call()


def write_database(write, name):
    """Copy the database with `backup`, so that the result is one file with no write-ahead log."""
    with tempfile.TemporaryDirectory() as directory:
        write(Path(directory, name))
        source, target = sqlite3.connect(Path(directory, name)), sqlite3.connect(create_path(name))
        with closing(source), closing(target):
            source.backup(target)


def create_path(name):
    path = DIRECTORY / name
    path.parent.mkdir(exist_ok=True)
    path.unlink(missing_ok=True)
    return path


def main():
    assert not hasattr(rc.ChatResponse, "is_terminal"), f"{rc.__file__} is newer than commit 1b01071"
    for name, value in VALUES.items():
        create_path(f"values/{name}.json").write_text(value.to_json(), encoding="utf-8")
    for name, (model, use_model, expected) in RECORDINGS.items():
        assert use_model(record(model, create_path(f"recordings/{name}.jsonl"))) == expected, name
    usages = {}
    for model_name, row_name in CHECKPOINTS:
        name = f"{model_name}-{row_name}"
        rows, _ = run_batch(model_name, row_name, create_path(f"checkpoints/{name}.jsonl"))
        assert [row.value for row in rows] == [ROWS[row_name][2]] * 2, rows
        usages[name] = [row.usage.total_tokens for row in rows]
    run_balance_batch(["ann", "bob"], create_path("checkpoints/equal_prompts.jsonl"))
    run_balance_batch(["ann", "bob"], create_path("checkpoints/distinct_prompts.jsonl"), "Balance of {}?")
    run_chain_batch(create_path("checkpoints/unmasked_chain.jsonl"))
    write_database(write_conversation, "conversation.sqlite")
    write_database(write_ledger, "ledger.sqlite")
    manifest = {"created_at": datetime.now(UTC).isoformat(), "row_tokens": usages}
    create_path("manifest.json").write_text(json.dumps(manifest) + "\n")


if __name__ == "__main__":
    main()
