"""Law 1: a wrapper or boundary that does not change content has no other effect."""

import json
import random
from dataclasses import replace
from itertools import product

import httpx
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider

from reactive_chat import ChatClient, ServerError, ToolCall, advisors, chat_model
from tests.contract.composition.backends import BACKENDS, INVALID_ANSWER, MASK, SECRET, Script, encode_step
from tests.contract.composition.harness import (
    Report,
    Run,
    Stack,
    call_with_timeout,
    get_plain_outcome,
    parametrize_stacks,
    run_stack,
    select_consumer,
)
from tests.contract.composition.tables import (
    BOUNDARIES,
    COMPONENTS,
    CONSUMERS,
    ENDINGS,
    FEATURES,
    OPERATORS,
    WRAPPERS,
)
from tests.support import openai_chat
from tests.support.server import Reply

OBSERVED_FEATURES = ("telemetry", "meter", "budget", "memory", "tools")
WRAPPER_STACKS = [Stack(), *(Stack((name,)) for name in WRAPPERS)]
# More deltas than a bounded queue holds.
LONG_BURST = Script(head=tuple(f"{number} " for number in range(300)), tail=())
NDJSON = "application/x-ndjson"
HEAD = "".join(Script().head)
ANSWER = HEAD + "".join(Script().tail)


def parametrize_comparable(stacks):
    return parametrize_stacks(stack for stack in stacks if stack and stack.is_comparable())


def assert_transparent(stack, resources):
    expected = get_plain_outcome(stack, resources)
    actual = run_stack(stack, resources).get_outcome()
    keys = [key for key in expected if actual[key] != expected[key]]
    assert {key: actual[key] for key in keys} == {key: expected[key] for key in keys}, f"Differences: {keys}"


def generate_stack(seed):
    generator = random.Random(seed)
    consumer = generator.choice(list(CONSUMERS))
    ending = generator.choice(["completion", "error", *CONSUMERS[consumer].endings])
    stack = Stack(consumer=consumer, ending=ending)
    candidates = [
        ("backend", generator.choice(["fake", "fake", "http"])),
        *(("components", name) for name in generator.choices(list(WRAPPERS), k=generator.randint(0, 3))),
        *(("components", name) for name in generator.choices(list(BOUNDARIES), k=generator.randint(1, 4))),
        *(("features", name) for name in generator.sample(list(FEATURES), generator.randint(2, 8))),
    ]
    for field, name in candidates:
        extended = replace(stack, **{field: name if field == "backend" else (*getattr(stack, field), name)})
        stack = extended if extended.is_comparable() else stack
    return stack


# The reference: these tests keep the comparisons below from passing on two equally wrong outcomes.


@parametrize_comparable(
    Stack((), OBSERVED_FEATURES, consumer, ending, backend)
    for consumer, ending, backend in product(CONSUMERS, ENDINGS, BACKENDS)
    if CONSUMERS[consumer].is_streaming and consumer != "batch"
)
def test_plain_pipeline_has_the_documented_outcome(stack, resources):
    outcome = get_plain_outcome(stack, resources)
    text = {"completion": ANSWER, "stop_at": HEAD + " "}.get(stack.ending, HEAD)
    status = {"completion": "completed", "error": "error"}.get(stack.ending, "cancelled")
    assert outcome["text"] == text
    assert outcome["error"] == ((ServerError, HEAD) if stack.ending == "error" else None)
    assert len(outcome["requests"]) == 2
    assert outcome["executions"] == [(7, SECRET)]
    assert [message.role for message in outcome["history"][0][2:]] == [
        "user",
        "assistant",
        "tool",
        "assistant",
    ]
    assert outcome["history"][0][-1].text == text
    assert [record[3] for record in outcome["meter_records"]] == ["completed", status]
    assert outcome["run_count"] == 1
    assert outcome["spend"][0] == sum(record[2].total_tokens for record in outcome["meter_records"])
    assert [(span["name"].split()[0], span["parent"]) for span in outcome["spans"]] == [
        ("application", None),
        ("invoke_agent", "application"),
        ("chat", "invoke_agent"),
        ("execute_tool", "invoke_agent"),
        ("chat", "invoke_agent"),
    ]


@parametrize_comparable(
    Stack((), ("typed_output", "required_tool"), consumer, backend=backend)
    for consumer, backend in product(["call", "acall"], BACKENDS)
)
def test_plain_call_runs_a_required_tool_once_and_retries_invalid_output(stack, resources):
    outcome = get_plain_outcome(stack, resources)
    assert outcome["entity"] == Report(f"Key {SECRET} is refunded.")
    assert outcome["executions"] == [(7, SECRET)]
    assert [INVALID_ANSWER in str(request) for request in outcome["requests"]] == [False, False, True]


@parametrize_comparable(
    Stack((), (feature,), "batch", backend=backend)
    for feature, backend in product(["redact", "redact_advisor"], BACKENDS)
)
def test_plain_batch_stores_masked_text_and_resumes_without_a_request(stack, resources):
    outcome = get_plain_outcome(stack, resources)
    first, resumed = outcome["rows"]
    assert first["value"] == ANSWER.replace(SECRET, MASK)
    assert first["usage"].completion_tokens == 6
    assert (first["resumed"], resumed) == (False, first | {"resumed": True})
    assert len(outcome["requests"]) == 1
    assert [run["text"] for run in outcome["checkpoint"]["runs"]] == [first["value"]]
    assert not outcome["checkpoint"]["has_secret"]


@parametrize_comparable(
    select_consumer(Stack((), ("on_end", "on_end_text"), ending=name)) for name in ENDINGS
)
def test_on_end_reports_the_joined_text_of_a_text_stream(stack, resources):
    outcome = get_plain_outcome(stack, resources)
    ((status, text, _),) = outcome["endings"]["text"]
    is_completed = stack.ending == "completion" or stack.ending.startswith("stop_")
    assert text == outcome["text"]
    assert status == ("completed" if is_completed else "error" if stack.ending == "error" else "cancelled")


# Each component on its own.


@parametrize_comparable(
    select_consumer(Stack((component,), (feature,)), row + column)
    for (row, component), (column, feature) in product(enumerate(COMPONENTS), enumerate(FEATURES))
)
def test_component_is_transparent_to_each_feature(stack, resources):
    assert_transparent(stack, resources)


@parametrize_comparable(
    select_consumer(Stack((component,), OBSERVED_FEATURES, ending=ending), row + column)
    for (row, component), (column, ending) in product(enumerate(COMPONENTS), enumerate(ENDINGS))
)
def test_component_is_transparent_to_each_ending(stack, resources):
    assert_transparent(stack, resources)


@parametrize_comparable(
    Stack((component,), features, consumer, ending)
    for component in COMPONENTS
    for features, consumer, ending in [
        (("required_tool", "typed_output"), "call", "completion"),
        (("required_tool", "prompted_output", "meter", "memory"), "acall", "completion"),
        (OBSERVED_FEATURES, "call", "error"),
        (OBSERVED_FEATURES, "acall", "cancel"),
    ]
)
def test_component_is_transparent_to_call(stack, resources):
    assert_transparent(stack, resources)


@parametrize_comparable(
    Stack((component,), features, "batch", ending)
    for component in COMPONENTS
    for features, ending in [
        (("redact",), "completion"),
        (("redact_advisor", "tools", "meter"), "completion"),
        (("memory", "redact", "tools"), "completion"),
        ((), "stop_at"),
    ]
)
def test_component_is_transparent_to_a_checkpointed_batch(stack, resources):
    assert_transparent(stack, resources)


@parametrize_comparable(
    select_consumer(Stack((component,), OBSERVED_FEATURES, ending=ending, backend="http"), index)
    for index, component in enumerate(COMPONENTS)
    for ending in ["completion", "take_while"]
)
def test_component_is_transparent_over_http(stack, resources):
    assert_transparent(stack, resources)


@parametrize_comparable(
    Stack((f"{first}@text", f"{second}@text"), script=LONG_BURST)
    for first, second in product(OPERATORS, repeat=2)
)
def test_pair_of_operators_delivers_a_long_burst_in_order(stack, resources):
    assert "".join(run_stack(stack, resources).items) == "".join(LONG_BURST.head)


@parametrize_comparable(
    Stack(components, features, consumer, "error")
    for splitter in ["window@chunks", "group_by@chunks"]
    for components in [(splitter,), ("subscribe_on@advisor", splitter, "inner_flat_map@chunks")]
    for features in [("redact",), ("typed_output", "approval", "on_end", "redact")]
    for consumer in ["for", "async_subscribe"]
)
def test_an_error_follows_the_text_that_is_queued_in_a_substream(stack, resources):
    assert_transparent(stack, resources)


@parametrize_comparable(
    [
        Stack(
            ("fallback", "map_async@chunks", "observe_on_method@text", "zip@chunks"),
            ("budget", "on_end"),
            "await",
            "error",
        )
    ]
)
def test_an_error_follows_the_text_that_is_queued_in_zip(stack, resources):
    assert_transparent(stack, resources)


@parametrize_comparable(map(generate_stack, range(200)))
def test_random_stack_is_transparent(stack, resources):
    assert_transparent(stack, resources)


@parametrize_stacks(WRAPPER_STACKS)
def test_chat_span_is_current_during_the_http_request(stack, resources):
    span_names, provider = [], TracerProvider(shutdown_on_exit=False)

    def handle_request(request):
        span_names.append(trace.get_current_span().name)
        content = b"".join(openai_chat.encode_response("Hello"))
        return httpx.Response(200, content=content, headers={"content-type": "text/event-stream"})

    http_client = httpx.AsyncClient(transport=httpx.MockTransport(handle_request))
    model = chat_model(
        "openai:gpt-test", base_url="http://127.0.0.1/v1", api_key="k", http_client=http_client
    )
    model = Run(stack, resources).apply_components("model", model)
    request = ChatClient(model, advisors=[advisors.telemetry(tracer_provider=provider)]).prompt("Hi")
    with provider.get_tracer("test").start_as_current_span("application"):
        assert call_with_timeout(request.acall).content() == "Hello"
    assert span_names == ["chat gpt-test"]


@parametrize_stacks(WRAPPER_STACKS)
def test_tool_loop_works_on_a_provider_without_tool_choice(stack, resources, server):
    def build_reply(message):
        body = {"model": "test", "message": {"role": "assistant", **message}, "done": True}
        return Reply(json.dumps(body | {"done_reason": "stop"}).encode() + b"\n", content_type=NDJSON)

    def get_time() -> str:
        executions.append("get_time")
        return "12:00"

    executions, call = [], {"function": {"name": "get_time", "arguments": {}}}
    server.reply(build_reply({"content": "", "tool_calls": [call]}), build_reply({"content": "Noon."}))
    model = chat_model("ollama:test", base_url=server.url, retries=0)
    model = Run(stack, resources).apply_components("model", model)
    result = call_with_timeout(ChatClient(model, tools=[get_time]).prompt("What time is it?").call)
    assert (result.content(), executions, len(server.requests)) == ("Noon.", ["get_time"], 2)


@parametrize_stacks(WRAPPER_STACKS)
def test_a_preamble_and_an_argument_in_json_text_are_decoded_through_every_wrapper(stack, resources, server):
    def refund_orders(orders: list[int]) -> str:
        executions.append(orders)
        return "Refunded"

    def build_reply(request):
        if any(message["role"] == "tool" for message in request.json["messages"]):
            steps, finish = ["The reports", " follow:\n[", '{"summary": "a"},', '{"summary": "b"}]'], "stop"
        else:
            steps = [ToolCall("call_1", "function", "refund_orders", json.dumps({"orders": "[7, 8]"}))]
            finish = "tool_calls"
        return Reply(*map(encode_step, steps), openai_chat.encode_event(finish=finish), openai_chat.DONE)

    def read_view(view):
        model = openai_chat.create_mock_model(server, retries=0)
        client = ChatClient(Run(stack, resources).apply_components("model", model), tools=[refund_orders])
        stream = client.prompt("Refund orders 7 and 8").output(list[Report], retries=0).stream()
        return call_with_timeout(list, getattr(stream, view)())

    executions, expected = [], [Report("a"), Report("b")]
    server.reply(build_reply)
    assert read_view("entity") == [expected]
    assert read_view("items") == expected
    assert read_view("partials")[-1] == [{"summary": "a"}, {"summary": "b"}]
    assert executions == [[7, 8]] * 3


@parametrize_comparable(
    Stack((component,), OBSERVED_FEATURES, "for", ending, "paused")
    for component, ending in product(COMPONENTS, ["completion", "error", "break", "stop_at"])
    if component != "custom"  # It does not call meters itself, so its whole stream is metered as one request.
)
def test_a_continued_response_is_one_answer_through_every_component(stack, resources):
    outcome = get_plain_outcome(stack, resources)
    expected_text = {"completion": ANSWER, "stop_at": HEAD + " "}.get(stack.ending, HEAD)
    assert outcome["text"] == outcome["history"][0][-1].text == expected_text
    assert len(outcome["requests"]) == len(outcome["meter_records"]) == 4
    assert outcome["executions"] == [(7, SECRET)]
    assert_transparent(stack, resources)
