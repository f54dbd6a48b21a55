import asyncio
import contextvars
import dataclasses
import json
import pickle
import subprocess
import sys
import threading
import time
from functools import partial
from types import MethodType
from typing import TYPE_CHECKING, Annotated, Literal

import pytest
import reactivex
from pydantic import AfterValidator, Field
from reactivex import Subject

import reactive_chat as rc
from reactive_chat import ChatClient, ToolCall, ToolContext, ToolError, Usage, tool
from reactive_chat import operators as chat
from reactive_chat.testing import FakeChatModel
from tests.support.protocols import every_protocol, model_for, reply_in
from tests.support.server import TRUNCATE, build_json_reply, wait_until

if TYPE_CHECKING:
    from decimal import Decimal


def make_call(name, id="c1", /, **arguments):
    return ToolCall(id, "function", name, json.dumps(arguments))


def build_request(*calls, tools, **settings):
    return ChatClient(FakeChatModel(calls, "Done")).prompt("Go").tools(*tools, **settings)


def get_tool_results(spec):
    return spec.call().chat_response().tool_results


def add(a: int, b: int = 1):
    return a + b


@tool(timeout=5)
def double(x: int):
    return 2 * x


class Shop:
    """Price it."""

    @tool(name="stock")
    def count(self, item: str):
        return f"3 {item}"

    async def __call__(self, item: str, /):
        return {item: 5}


@pytest.fixture
def executions():
    return []


@pytest.fixture
def note(executions):
    async def note(text: str = ""):
        executions.append(text)
        return "noted"

    return note


@pytest.mark.parametrize(
    "section",
    ["Args:\n    city: Where.", ":param city: Where.", "Parameters\n----------\ncity : str\n    Where."],
)
def test_the_schema_comes_from_signature_and_docstring(section):
    def weather(city: "str", who: ToolContext, schema: Annotated[int, Field(gt=0)] = 1): ...  # noqa: UP037

    weather.__doc__ = f"The weather.\n\n{section}"
    spec = tool(weather).spec
    assert (spec.name, spec.description, spec.parameters["required"]) == (
        "weather",
        "The weather.",
        ("city",),
    )
    assert spec.parameters["properties"] == {
        "city": {"type": "string", "description": "Where."},
        "schema": {"type": "integer", "exclusiveMinimum": 0, "default": 1},
    }
    assert tool(weather).spec.parameters is spec.parameters


def test_only_model_parameters_need_resolvable_annotations():
    def price(rate: Decimal, count: int) -> Decimal:
        return rate * count

    assert [
        r.text
        for r in get_tool_results(build_request(make_call("price", count=3), tools=[partial(price, 2)]))
    ] == ["6"]
    with pytest.raises(rc.ConfigurationError, match="'Decimal' is not defined"):
        build_request(tools=[price]).call()


def test_type_aliases_are_resolved():
    type Caller = ToolContext
    type Maybe[T] = T | None
    type Count = Annotated[int, Field(gt=0)]

    def greet(times: Count, caller: Maybe[Caller]):
        return caller["user"] * times

    request = build_request(make_call("greet", "1", times=2), make_call("greet", "2", times=0), tools=[greet])
    valid, invalid = get_tool_results(request.context(user="Ada"))
    assert (valid.text, invalid.is_error) == ("AdaAda", True)
    assert list(tool(greet).spec.parameters["properties"]) == ["times"]


def test_partial_as_class_attribute_keeps_bound_arguments():
    def search(self, query: str, tenant: str):
        return tenant

    class Index:
        mine = partial(search, tenant="acme")

    calls = make_call("search", "1", query="a"), make_call("search", "2", query="a", tenant="other")
    valid, invalid = get_tool_results(build_request(*calls, tools=[Index().mine]))
    assert (valid.text, invalid.is_error) == ("acme", True)


def test_function_has_a_schema_for_each_way_in_which_it_is_bound():
    def search(tenant: str, query: str):
        pass

    variants = [search, MethodType(search, "acme"), partial(search, query="a")] * 2
    parameters = [list(tool(variant).spec.parameters["properties"]) for variant in variants]
    assert parameters == [["tenant", "query"], ["query"], ["tenant"]] * 2


def test_tools_made_in_a_loop_have_their_own_types():
    tools = []
    for value_type in (str, int):

        @tool
        def keep(value: value_type): ...

        tools.append(keep)
    assert [each.spec.parameters["properties"]["value"]["type"] for each in tools] == ["string", "integer"]


def test_every_kind_of_callable_is_a_tool_and_pickles():
    calls = make_call("double", "1", x=2), make_call("stock", "2", item="a"), make_call("Shop", "3", item="a")
    tools = pickle.loads(pickle.dumps([double, Shop().count, Shop(), tool(partial(add, b=9))]))
    tool_results = get_tool_results(
        build_request(*calls, make_call("add", "4", a=1), make_call("add", "5", a=1, b=0), tools=tools)
    )
    assert [result.text for result in tool_results[:4]] == ["4", "3 a", '{"a":5}', "10"]
    assert tool_results[4].is_error
    assert (double(3), Shop().count("b"), double.__name__, tools[0].timeout) == (6, "3 b", "double", 5)


def test_invalid_tool_definitions_are_rejected():
    def opaque(lock: threading.Thread): ...

    for create, cause in [
        (lambda: tool(lambda: 1).spec, "name="),
        (lambda: tool(opaque).spec, "opaque cannot be a tool"),
        (lambda: tool(add, timout=1), "'timeout'"),
        (lambda: build_request(tools=[add, tool(double, name="add")]), "Two tools"),
    ]:
        with pytest.raises(rc.ConfigurationError, match=cause):
            create()


def test_context_and_contextvars_are_injected_and_hidden_from_the_model():
    variable = contextvars.ContextVar("variable")
    variable.set("v")

    def who(context: ToolContext | None = None):
        return context["user"] + variable.get()

    spec = build_request(make_call("who"), make_call("who", "c2", context={"user": "root"}), tools=[who])
    valid, invalid = get_tool_results(spec.context(user="ann"))
    assert (valid.text, invalid.is_error) == ("annv", True)


def test_arguments_are_validated_and_results_converted():
    @dataclasses.dataclass
    class Point:
        x: int

    image = rc.Media("image/png", b"png")

    def draw(point: Point, colour: Literal["red"] = "red"):
        return [point, image]

    valid, invalid = get_tool_results(
        build_request(
            make_call("draw", point={"x": 1}), make_call("draw", "c2", point={}, colour=1), tools=[draw]
        )
    )
    assert (valid.text, valid.media) == ('{"x":1}', (image,))
    assert "'point.x' is required" in invalid.text
    assert "'colour' must be 'red', got 1" in invalid.text


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"values": "1"}, "'values' must be an array, got '1'"),
        ({"values": [None]}, "'values.0' must be an integer, got None"),
        ({"values": "x" * 100}, "'values' must be an array, got a long str"),
        ({"value": []}, "'values' is required; 'value' is not allowed"),
        ({"values": [0]}, "'values' is invalid (Value error, zero sum), got [0]"),
    ],
)
def test_argument_errors_name_the_tool_parameter_and_value(arguments, expected):
    def reject_zero_sum(values):
        if not sum(values):
            raise ValueError("zero sum")
        return values

    def add(values: Annotated[list[int], AfterValidator(reject_zero_sum)]): ...

    tool_call = ToolCall("c1", "function", "add_values", json.dumps(arguments))
    (result,) = get_tool_results(build_request(tool_call, tools=[tool(add, name="add_values")]))
    assert (result.is_error, result.text) == (True, f"Invalid arguments for tool 'add_values': {expected}")


async def aggregate_async(spec):
    chunks = [chunk async for chunk in spec.stream().chat_response()]
    return await reactivex.of(*chunks).pipe(chat.aggregate())


for_each_protocol = pytest.mark.parametrize(
    "protocol", every_protocol(), ids=lambda protocol: protocol.PREFIX
)
CONSUMERS = {
    "call": lambda spec: spec.call().chat_response(),
    "acall": lambda spec: asyncio.run(spec.acall()).chat_response(),
    "stream": lambda spec: spec.stream().chat_response().pipe(chat.aggregate()).run(),
    "async for": lambda spec: asyncio.run(aggregate_async(spec)),
}


@pytest.mark.parametrize("consumer", CONSUMERS)
@for_each_protocol
def test_tool_loop_on_every_protocol(protocol, consumer, server):
    def crash():
        raise OSError("hunter2")

    rounds = [("c1", "add", {"a": 1}), ("c2", "crash", {})], [("c3", "add", {"a": 5})]
    answers = *(protocol.tool_answer(*calls) for calls in rounds), protocol.answer("Six")
    server.reply(*(reply_in(protocol, *events) for events in answers))
    spec = ChatClient(model_for(protocol, server), tools=[add, crash]).prompt("Go")
    response = CONSUMERS[consumer](spec)
    assert (response.text, response.metadata.usage.prompt_tokens) == ("Six", 15)
    assert [m.role[0] for m in response.messages] == list("attata")
    assert response.tool_results[1].detail == "OSError: hunter2"
    for request in server.requests:
        protocol.check_request(request)
        assert "hunter2" not in json.dumps(request.json)
    first, second, third = protocol.results(server.requests[2])
    assert (first, third, "The tool failed." in second) == ("2", "6", True)


@for_each_protocol
def test_approval_on_every_protocol(protocol, server, note, executions):
    calls = ("c1", "pay", {"text": "yes"}), ("c2", "note", {"text": "free"}), ("c3", "pay", {"text": "no"})
    server.reply(
        reply_in(protocol, *protocol.tool_answer(*calls)), reply_in(protocol, *protocol.answer("Ok"))
    )
    tools = note, tool(note, name="pay", needs_approval=True)
    spec = ChatClient(model_for(protocol, server), tools=tools).prompt("Go")
    paused = rc.ChatResponse.from_json(CONSUMERS["stream"](spec).to_json())
    approved, denied = paused.pending_calls
    done = CONSUMERS["acall"](
        spec.messages(paused.messages).approve(approved).deny(denied, reason="Too dear")
    )
    assert (done.text, done.pending_calls, executions) == ("Ok", (), ["free", "yes"])
    protocol.check_request(server.requests[1])
    first, second, third = protocol.results(server.requests[1])
    assert (first, second, "Too dear" in third) == ("noted", "noted", True)
    assert not protocol.SECRET or protocol.SECRET.encode() in server.requests[1].body
    with pytest.raises(rc.ConfigurationError, match="waiting for a decision"):
        spec.messages(paused.messages, done.messages).approve(approved).call()


@pytest.mark.parametrize("is_batch", [False, True])
@for_each_protocol
def test_a_retried_request_runs_no_tool_twice(protocol, is_batch, server, note, executions):
    tool_events, rate_limited = (
        protocol.tool_answer(("c1", "note", {})),
        build_json_reply({}, 429, {"retry-after": "0.01"}),
    )
    truncated_replies = (
        [] if is_batch else [reply_in(protocol, *tool_events[: -1 - protocol.ENDS_AT], TRUNCATE)]
    )
    server.reply(
        *truncated_replies,
        reply_in(protocol, *tool_events),
        rate_limited,
        reply_in(protocol, *protocol.answer("Ok")),
    )
    spec = ChatClient(model_for(protocol, server, retries=0 if is_batch else 1), tools=[note]).prompt("Go")
    rows = rc.batch([0], lambda _: spec.stream().chat_response())
    response = rows.run().value if is_batch else spec.call().chat_response()
    assert ([m.role[0] for m in response.messages], response.text, len(executions)) == (list("ata"), "Ok", 1)


@for_each_protocol
def test_edge_case_results_can_be_sent_and_stored(protocol, server):
    values = ["", None, rc.FinishReason.STOP, "a\udcff", ["é\udcff"], rc.Media("image/png", b"png")]
    calls = [(f"c{n}", "odd", {"n": n}) for n in range(len(values))]
    server.reply(
        reply_in(protocol, *protocol.tool_answer(*calls)), reply_in(protocol, *protocol.answer("Ok"))
    )
    client = ChatClient(model_for(protocol, server), tools=[tool(lambda n: values[n], name="odd")])
    response = rc.ChatResponse.from_json(client.prompt("Go").call().chat_response().to_json())
    assert [result.text for result in response.tool_results] == [
        "",
        "null",
        "stop",
        r"a\udcff",
        r'["é\udcff"]',
        "",
    ]
    protocol.check_request(server.requests[1])


@pytest.mark.parametrize("consumer", ["call", "stream"])
@pytest.mark.parametrize(
    ("first", "last", "total"),
    [(None, Usage(3, 4), Usage(3, 4)), (Usage(3, 4), None, Usage(3, 4)), (None, None, None)],
)
def test_round_without_usage_does_not_change_the_total(first, last, total, consumer):
    class Model(rc.ChatModel):
        def stream(self, prompt, **options):
            content, usage = ("Done", last) if prompt.messages[1:] else ([make_call("add", a=1)], first)
            metadata = rc.GenerationMetadata("stop" if prompt.messages[1:] else "tool_calls")
            answer = rc.Generation(rc.AssistantMessage(content), metadata)
            return reactivex.just(rc.ChatResponse([answer], rc.ChatResponseMetadata(usage=usage)))

    response = CONSUMERS[consumer](ChatClient(Model(), tools=[add]).prompt("Go"))
    assert (response.text, response.metadata.usage) == ("Done", total)


def test_usage_sums_over_rounds_and_not_over_subscriptions():
    def reply(prompt):
        rounds = len(prompt.messages) // 2
        return [
            (make_call("add", a=1), Usage(10, 1, cached_tokens=4)),
            (make_call("add", a=2), Usage(20, 2)),
            ("Hi", Usage(30, 3)),
        ][rounds]

    flux = ChatClient(FakeChatModel(reply), tools=[add]).prompt("Go").stream().chat_response()
    for _ in range(2):
        assert [usage.total_tokens for usage in flux.pipe(chat.accumulate_usage())] == [11, 33, 66]
        assert flux.pipe(chat.aggregate()).run().metadata.usage == Usage(60, 6, cached_tokens=4)
    assert list(flux.pipe(chat.detect_finish_reason())) == ["tool_calls", "tool_calls", "stop"]
    assert [chunk.result is None for chunk in flux].count(True) == 1


def test_failures_go_back_to_the_model():
    async def slow():
        await asyncio.sleep(30)

    def raise_tool_error():
        raise ToolError("No such city.")

    def raise_stop_iteration():
        next(iter(()))

    async def raise_cancelled():
        raise asyncio.CancelledError

    tools = (
        raise_tool_error,
        raise_stop_iteration,
        raise_cancelled,
        tool(lambda: sys.exit(2), name="exits"),
        tool(slow, timeout=0.01),
        tool(slow, name="kept", timeout=0.01, must_finish=True),
    )
    names = "raise_tool_error", "raise_stop_iteration", "raise_cancelled", "exits", "slow", "kept", "nope"
    response = build_request(*(make_call(name, name) for name in names), tools=tools).call().chat_response()
    prefixes = "No such city.", *["The tool failed."] * 3, *["The tool timed out"] * 2, "There is no tool"
    assert response.text == "Done"
    assert all(
        r.is_error and r.text.startswith(s) for r, s in zip(response.tool_results, prefixes, strict=True)
    )


@pytest.mark.parametrize(("reason", "errors"), [("length", []), ("tool_calls", [True])])
def test_truncated_arguments_never_run(reason, errors, note, executions):
    spec = build_request(
        ToolCall("c1", "function", "note", '{"text": "a'), rc.FinishReason(reason), tools=[note]
    )
    assert ([result.is_error for result in get_tool_results(spec)], executions) == (errors, [])


def test_blocking_calls_of_a_round_run_concurrently():
    barrier = threading.Barrier(3, timeout=5)
    tool_results = get_tool_results(
        build_request(
            *(make_call("meet", id) for id in "abc"), tools=[tool(lambda: barrier.wait(), name="meet")]
        )
    )
    assert sorted(result.text for result in tool_results) == ["0", "1", "2"]


def test_sequential_mode_waits_for_a_timed_out_thread(note, executions, monkeypatch):
    @tool(timeout=0.1)
    def blocking():
        time.sleep(0.5)
        executions.append("blocking")

    spec = partial(
        build_request,
        make_call("blocking"),
        make_call("note", "c2", text="next"),
        tools=[blocking, note],
        parallel=False,
    )
    assert "may still take effect" in get_tool_results(spec())[0].text
    assert executions == ["blocking", "next"]
    monkeypatch.setattr("reactive_chat.tools.call_runner.OVERLAP_WAIT_SECONDS", 0.01)
    assert "was not run" in get_tool_results(spec())[1].text
    assert executions.count("next") == 1


@pytest.mark.parametrize("wrap", [lambda model: model, rc.fallback, partial(rc.rate_limited, concurrency=1)])
@pytest.mark.parametrize("is_model_option", [False, True])
def test_forced_tool_choice_applies_to_the_first_round_only(is_model_option, wrap, server):
    from tests.support.protocols import openai_chat as protocol

    server.reply(
        reply_in(protocol, *protocol.tool_answer(("c1", "add", {"a": 1}))),
        reply_in(protocol, *protocol.answer("2")),
    )
    forced = {"tool_choice": "required"}
    model = wrap(model_for(protocol, server, **(forced if is_model_option else {})))
    ChatClient(model, tools=[add], **({} if is_model_option else forced)).prompt("Go").call()
    assert [request.json["tool_choice"] for request in server.requests] == ["required", "auto"]


def test_return_direct_requires_all_calls_to_be_direct_and_successful():
    tools = tool(add, return_direct=True), double
    response = build_request(make_call("add", a=1), Usage(3, 4), tools=tools).call().chat_response()
    assert (response.text, response.result.metadata.finish_reason, response.metadata.usage) == (
        "2",
        "stop",
        Usage(3, 4),
    )
    assert build_request(make_call("add"), tools=tools).call().content() == "Done"
    assert (
        build_request(make_call("add", a=1), make_call("double", "c2", x=1), tools=tools).call().content()
        == "Done"
    )


def test_round_limit_error_contains_the_messages(note, executions):
    with pytest.raises(rc.ToolRoundLimitError) as exc_info:
        ChatClient(FakeChatModel(make_call("note"))).prompt("Go").tools(note, max_rounds=2).call()
    assert ([m.role[0] for m in exc_info.value.partial.messages], len(executions)) == (list("atata"), 2)


@pytest.mark.parametrize(("deltas", "roles"), [((), "at"), (("Hal",), "ata")])
def test_error_in_a_later_round_contains_earlier_rounds(deltas, roles):
    model = FakeChatModel((make_call("add", a=1), Usage(3, 4)), (*deltas, rc.OverloadedError("busy")))
    with pytest.raises(rc.OverloadedError) as exc_info:
        ChatClient(model, tools=[add]).prompt("Go").call()
    partial_response = exc_info.value.partial
    assert ([m.role[0] for m in partial_response.messages], partial_response.text) == (
        list(roles),
        "".join(deltas),
    )
    assert partial_response.metadata.usage.total_tokens >= 7


def run_python(source, *arguments):
    start = "import asyncio, sys, time\nfrom reactive_chat import *\nfrom reactive_chat.testing import *\n"
    done = subprocess.run(
        [sys.executable, "-c", start + source, *arguments], capture_output=True, text=True, timeout=60
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.split()


def test_approval_survives_a_restart_and_runs_nothing_twice(note, executions):
    calls = make_call("pay", "1"), make_call("note", "2"), make_call("pay", "3")
    paused = (
        build_request(*calls, tools=[note, tool(note, name="pay", needs_approval=True)])
        .call()
        .chat_response()
    )
    assert ([pending.id for pending in paused.pending_calls], len(executions)) == (["1", "3"], 1)
    resume = """
tools = tool(lambda: print("note"), name="note"), tool(lambda: print("pay"), name="pay", needs_approval=True)
model, paused = FakeChatModel("Paid"), ChatResponse.from_json(sys.argv[1])
spec = ChatClient(model, tools=tools).prompt("Go").messages(paused.messages)
whole = spec.approve("1").deny("3").call().chat_response()
print(whole.text, *(m.role for m in whole.messages), len(model.prompts[0].messages))
"""
    assert run_python(resume, paused.to_json()) == ["pay", "Paid", "tool", "tool", "assistant", "5"]


def test_decisions_must_match_the_pending_calls(note, executions):
    history = rc.AssistantMessage([make_call("note", "1"), make_call("note", "2")])
    spec = ChatClient(FakeChatModel("Done"), tools=[note]).prompt("Go").messages(history)
    for invalid in spec.approve("1"), spec.approve("1", "2", "3"), spec.approve("1", "2").tools(run=False):
        with pytest.raises(rc.ConfigurationError):
            invalid.call()
    assert (spec.call().content(), executions) == ("Done", [])


def test_the_loop_can_be_turned_off(note, executions):
    response = build_request(make_call("note"), tools=[note], run=False).call().chat_response()
    assert (response.pending_calls, executions) == ((make_call("note"),), [])


@pytest.mark.parametrize("must_finish", [False, True])
def test_disposal_cancels_tools_unless_must_finish(must_finish, executions):
    async def work():
        executions.append("started")
        try:
            await asyncio.sleep(0.3)
        except asyncio.CancelledError:
            executions.append("cancelled")
            raise
        return "finished"

    async def record(call, proceed):
        executions.append((result := await proceed()).text)
        return result

    spec = build_request(make_call("work"), tools=[tool(work, must_finish=must_finish)])
    subscription = (
        spec.advisors(lambda request, next: next(request.with_tool_hook(record)))
        .stream()
        .content()
        .subscribe()
    )
    wait_until(lambda: executions)
    subscription.dispose()
    wait_until(lambda: len(executions) == 2)
    assert executions[1] == ("finished" if must_finish else "cancelled")


@pytest.mark.parametrize(
    "definition",
    [
        "def pay(): started.append(1); time.sleep(0.3)",
        "async def pay(): started.append(1); await asyncio.sleep(0.3)",
    ],
)
@pytest.mark.parametrize(
    "exit_source",
    ["asyncio.run(main())", "s = flux.subscribe()\nwhile not started: time.sleep(0.01)\ns.dispose()"],
)
def test_must_finish_tool_completes_before_process_exit(definition, exit_source):
    source = f"""
started = []
{definition}; print("paid")
model = FakeChatModel(ToolCall("1", "function", "pay", "{{}}"), "Done")
flux = ChatClient(model, tools=[tool(pay, must_finish=True)]).prompt("Go").stream().content()
async def main():
    flux.subscribe()
    while not started: await asyncio.sleep(0.01)
{exit_source}
"""
    assert run_python(source) == ["paid"]


@pytest.mark.parametrize("chunk_count", [1, 100, 101, 102, 103])
def test_no_tool_starts_after_the_consumer_breaks(chunk_count, note, executions):
    for chunk in (
        build_request(*["x"] * chunk_count, make_call("note"), tools=[note]).stream().chat_response()
    ):
        if chunk.result.metadata.finish_reason:
            time.sleep(0.05)
            break
    assert executions == []


class SubjectSignal(Subject):
    def set(self):
        self.on_next(None)


@pytest.mark.parametrize("after_results", [0, 1, 2])
@pytest.mark.parametrize("signal", [SubjectSignal, threading.Event, asyncio.Event])
def test_no_tool_or_request_starts_after_stop(signal, after_results, note, executions):
    stop, chunks, model = signal(), [], FakeChatModel((make_call("note"), make_call("note", "c2")), "Done")
    spec = ChatClient(model).prompt("Go").tools(tool(note, must_finish=True), parallel=False)
    for chunk in spec.stream().chat_response().pipe(chat.stop_when(stop)):
        chunks.append(chunk)
        if (
            any(c.result and c.result.output.tool_calls for c in chunks)
            and sum(len(c.tool_results) for c in chunks) == after_results
        ):
            stop.set()
    time.sleep(0.05)
    assert (len(executions), len(model.prompts)) == (after_results, 1)
    assert chunks[-2].result.metadata.finish_reason == "cancelled"


@pytest.mark.parametrize("compose", [rc.fallback, partial(rc.hedge, after=0.01)])
def test_no_tool_runs_twice_over_several_models_and_a_checkpoint(compose, note, executions, tmp_path):
    def reply(prompt):
        return (0.03, "Done" if prompt.messages[-1].role == "tool" else make_call("note"))

    model = compose(
        FakeChatModel((0.03, make_call("note")), rc.OverloadedError("busy")), FakeChatModel(reply)
    )
    spec = ChatClient(model, tools=[note]).prompt
    first, second = (
        rc.batch(["Go"], lambda x: spec(x).stream().chat_response(), checkpoint=tmp_path / "rows").run()
        for _ in range(2)
    )
    assert (first.value.text, second.resumed, len(executions)) == ("Done", True, 1)
    assert second.value.messages == first.value.messages
    assert second.value.metadata.usage == first.value.metadata.usage
